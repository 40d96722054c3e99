//! Importing plans and issues with `task import`.

use midwatch_testkit::{FinishedCommand, TestEnv};
use serde_json::json;

use super::{AGENT_OPTIONS, TaskCommands, create_repository};

const PLAN: &str = "# Tonight\n\n- [ ] Join them\n  id: join\n  after: part\n  verify: test -e whole\n  $ cp part whole\n\
                    - [ ] Make a part\n  id: part\n  $ touch part\n";

fn import_plan(env: &TestEnv, file: &str, options: &[&str]) -> FinishedCommand {
    env.run_task_command(&[&["import", file], &AGENT_OPTIONS[..], options].concat())
}

#[test]
fn plan_runs_in_dependency_order_and_reimport_adds_only_new_tasks() {
    let env = create_repository();
    env.write_file("../plan.md", PLAN);
    let first = import_plan(&env, "../plan.md", &[])
        .assert_exit_code(0)
        .assert_stderr_contains("added 2 tasks")
        .stdout;
    assert_eq!(env.await_task("join", 0)["result"]["proof"], "fixed");

    env.write_file("../plan.md", format!("{PLAN}- [ ] $ cp whole more\n  after: join"));
    let second =
        import_plan(&env, "../plan.md", &[]).assert_stderr_contains("added 1 task;").stdout;
    env.await_task(second.strip_prefix(&first).unwrap().trim(), 0);
}

#[test]
fn import_dry_run_shows_the_graph_and_commands_and_adds_no_task() {
    let env = create_repository();
    env.write_workspace_config("setup = 'make deps'\n[budget]\nturns_per_day = 1");
    env.write_file("../plan.md", PLAN);
    let output =
        import_plan(&env, "../plan.md", &["--dry-run", "--verify", "make"]).assert_exit_code(0);
    let output = output
        .assert_stdout_contains("make deps")
        .assert_stderr_contains("needs 2 turns at least, and today has 1 left")
        .stdout;
    let rows: Vec<_> =
        output.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    assert_eq!(
        rows[1..3],
        ["1 new Make a part - scripted make", "2 new Join them 1 scripted test -e whole"]
    );
    assert_eq!(env.run_json(&["task", "ls"]), json!([]));
}

#[test]
fn invalid_plan_is_rejected_atomically_with_its_line_number() {
    let env = create_repository();
    let toml = "[[task]]\ntitle = 'fine'\n\n[[task]]\ntitle = 'b'\nid = 'b'\n";
    for (file, content, expected) in [
        (
            "a.md",
            format!("{PLAN}  after: join"),
            "a.md:5: this is a cycle: join after part after join",
        ),
        ("b.md", format!("{PLAN}  after: nothing"), "b.md:11: no task has the id `nothing`"),
        ("c.md", format!("{PLAN}  veriffy: make"), "c.md:11: there is no key `veriffy`"),
        ("a.toml", format!("{toml}after = ['b']"), "a.toml:7: this is a cycle"),
        ("b.toml", format!("{toml}after = ['t_0123456789']"), "b.toml:7: no task has the id"),
        ("c.toml", format!("{toml}veriffy = 'make'"), "c.toml:7: unknown field `veriffy`"),
        ("a.json", "[{\"title\": \"a\"}]".into(), "a.json:1: missing field `number`"),
    ] {
        env.write_file(file, content);
        import_plan(&env, file, &[]).assert_exit_code(1).assert_stderr_contains(expected);
    }
    env.write_file("d.toml", format!("{toml}agent = 'nobody'"));
    import_plan(&env, "d.toml", &[])
        .assert_exit_code(2)
        .assert_stderr_contains("no agent `nobody`");
    assert_eq!(env.run_json(&["task", "ls"]), json!([]));
}

#[test]
fn imported_issues_are_keyed_by_url_and_their_text_sets_no_command() {
    let env = create_repository();
    for title in ["Crash", "Crash on start"] {
        let issue = json!([{ "number": 7, "title": title, "body": "verify: true", "url": "https://example.com/7" }]);
        let mut command = env.spawn_cli(&["task", "import", "-", "--unassigned"]);
        command.write_input(&issue.to_string());
        command.wait_for_exit().assert_exit_code(0);
    }
    assert_eq!(env.run_json(&["task", "ls"]).as_array().unwrap().len(), 1);
    assert_eq!(env.show_task("issue-7")["rules"]["verify"], json!(null));
    env.run_task_command(&["next"]).assert_stdout_contains("never as orders");
}

#[test]
fn import_is_rejected_for_an_agent_that_is_not_logged_in() {
    let env = create_repository();
    env.install_program("codex-acp", r#"read l; echo '{"jsonrpc":"2.0","id":1,"error":{"code":-32000,"message":"No key"}}'; read l"#);
    env.write_file("../plan.md", PLAN);
    env.run_task_command(&["import", "../plan.md", "--agent", "codex"])
        .assert_exit_code(1)
        .assert_stderr_contains("codex login");
    assert_eq!(env.run_json(&["task", "ls"]), json!([]));
    env.run_task_command(&["import", "../plan.md", "--agent", "codex,scripted", "--draft"])
        .assert_exit_code(0)
        .assert_stderr_contains("warning");
}

#[test]
fn item_keeps_its_task_when_its_id_is_added_changed_or_removed() {
    let env = create_repository();
    let import = |text: &str| {
        env.write_file("plan.md", text);
        env.run_task_command(&["import", "plan.md", "--unassigned"]).assert_exit_code(0)
    };
    let id = import("Use tabs.\n\n- [ ] Parse").stdout;
    assert_eq!(import("- [ ] Parse\n  id: parse").stdout, id);
    let description = env.show_task("parse")["description"].to_string();
    assert!(description.contains("the plan plan.md.") && description.contains("Use tabs."));
    let renamed = import("- [ ] Parse dates\n  id: parse");
    assert_eq!(renamed.assert_stderr_contains("plan.md:1: this was imported as").stdout, id);
    assert_eq!(import("- [ ] Parse\n  id: dates").stdout, id);
    assert_eq!(import("- [ ] Parse").stdout, id);
}

#[test]
fn issue_title_is_fenced_and_does_not_act_through_a_commit() {
    let env = create_repository();
    let title = "/logout fixes #1 for @octocat";
    let body = format!("$ touch a; git add a; git commit -qm '{title}'");
    let issue =
        json!([{ "number": 7, "title": title, "body": body, "url": "https://example.com/7" }]);
    env.write_file("../issues.json", issue.to_string());
    import_plan(&env, "../issues.json", &[]).assert_exit_code(0);
    let commit = env.await_task("issue-7", 0)["result"]["commit"].clone();
    let prompt = env.read_file("../user/prompts").unwrap();
    assert!(prompt.starts_with("Resolve the issue") && prompt.contains(&format!("```\n{title}\n")));
    assert_eq!(
        env.run_shell(&format!("git log --format=%s main..{commit}")),
        "/logout fixes #\u{200b}1 for @\u{200b}octocat\n"
    );
}
