//! The `workflow` subcommands `init`, `test`, `register` and `prune`.

use serde_json::json;

use super::{create_native_workflow, create_yield_skill};
use crate::create_env;

#[test]
fn init_template_passes_its_own_test_and_keeps_existing_files() {
    let env = create_env();
    env.run_cli(&["workflow", "init", "new"])
        .assert_exit_code(0)
        .assert_stdout_contains("workflow test new");
    env.run_cli(&["workflow", "test", "new"])
        .assert_exit_code(0)
        .assert_stdout_contains("reached completed");
    assert!(!env.path("new/.yield").exists());
    env.run_cli(&["workflow", "init", "new", "--language", "python"])
        .assert_exit_code(2)
        .assert_stderr_contains("already");

    env.write_file("old/main.sh", "mine");
    env.run_cli(&["workflow", "init", "old"])
        .assert_exit_code(0)
        .assert_stderr_contains("keeping old/main.sh");
    assert_eq!(env.read_file("old/main.sh").unwrap(), "mine");
}

#[test]
fn workflow_test_reads_answers_input_and_hooks_from_the_fixtures() {
    let env = create_native_workflow(
        r#"step agent fix "$(step input)" --check 'grep -x 1.0 fixed && test -e set-up'
           step sleep soak 7d; step require agreed test "$(step ask q Go?)" = yes"#,
    );
    let hooks = json!({
        "version": 1, "scratch": true, "setup": [["touch", "set-up"]],
        "after_response": { "fix": ["sh", "-c", "cat > fixed"] },
        "teardown": [["sh", "-c", "echo $YIELD_FIXTURE >> $MIDWATCH_WORKFLOW/../torn-down"]],
    });
    env.write_file("flow/fixtures/test.json", hooks.to_string());
    env.write_file("flow/fixtures/input.json", r#""Fix it""#);
    for (responses, code, expected_stdout, expected_stderr) in [
        (r#"{"fix": 1.0}"#, 1, "", "no answer for the step `q`"),
        (r#"{"fix": 1.0, "q": {"value": "no"}}"#, 1, "reached requirement_failed: agreed", ""),
        (r#"{"fix": 1.0, "q": "yes"}"#, 0, "reached completed", "agent: Fix it"),
    ] {
        env.write_file("flow/fixtures/responses.json", responses);
        env.run_cli(&["workflow", "test", "flow"])
            .assert_exit_code(code)
            .assert_stdout_contains(expected_stdout)
            .assert_stderr_contains(expected_stderr);
    }
    assert_eq!(
        (env.read_file("torn-down").unwrap().as_str(), env.read_file("fixed")),
        ("1\n1\n1\n", None)
    );
    env.run_cli(&["workflow", "test", "flow", "--keep-run"]).assert_exit_code(0);
    env.run_subcommand("replay", &[]).assert_exit_code(0);
}

#[test]
fn register_writes_a_working_skill_and_does_not_overwrite_a_foreign_one() {
    let env = create_env();
    env.run_shell(
        "git init -q; midwatch workflow init 'my flows/tidy-up' --description 'Tidies: \"all\"'",
    );
    let register = |options: &[&str]| {
        env.run_cli(&[&["workflow", "register", "my flows/tidy-up"], options].concat())
    };
    env.write_file(".cursor/skills/tidy-up/SKILL.md", "mine");
    register(&[])
        .assert_exit_code(1)
        .assert_stderr_contains(".cursor/skills/tidy-up/SKILL.md was not made for this workflow");
    assert!(!env.path(".claude").exists());

    let yield_header =
        "<!-- generated-by: yskill; source: my flows/tidy-up; digest: x; version: 0.6.0 -->";
    env.write_file(".cursor/skills/tidy-up/SKILL.md", yield_header);
    register(&[]).assert_exit_code(0);
    register(&["--agent", "auto,goose"])
        .assert_exit_code(0)
        .assert_stdout_contains(".goose/skills")
        .assert_stdout_contains(".agents/skills");
    register(&["--agent", "vim"]).assert_exit_code(2).assert_stderr_contains("windsurf");
    let text = env.read_file(".claude/skills/tidy-up/SKILL.md").unwrap();
    assert!(
        text.starts_with("---\nname: \"tidy-up\"\ndescription: \"Tidies: \\\"all\\\"\"\n---\n"),
        "{text}"
    );
    let start = text.lines().find(|line| line.starts_with("midwatch workflow run")).unwrap();
    assert!(env.run_shell(&format!("{start} || [ $? = 20 ]")).contains("agent_task"));
}

#[test]
fn yield_skill_is_registered_with_the_description_from_its_front_matter() {
    let env = create_yield_skill("finish true");
    env.run_cli(&["workflow", "register", "flow"])
        .assert_exit_code(1)
        .assert_stderr_contains("description");
    env.write_file(
        "flow/SKILL.md",
        "\u{feff}---\r\nname: flow\r\ndescription: >\r\n  Does\r\n  it\r\n---\r\n",
    );
    env.run_cli(&["workflow", "register", "flow", "--agent", "codex"]).assert_exit_code(0);
    assert!(
        env.read_file(".agents/skills/flow/SKILL.md").unwrap().contains("description: \"Does it\"")
    );
}

#[test]
fn prune_removes_all_files_of_old_finished_runs_and_no_others() {
    let env = create_native_workflow("[ -e ../ends ] || step ask q Go?; step done null");
    env.run_workflow(&[]).assert_exit_code(20);
    env.write_file("ends", "");
    (0..3).for_each(|_| drop(env.run_workflow(&[]).assert_exit_code(0)));
    let ids = || {
        env.run_json(&["workflow", "ls", "flow"])
            .as_array()
            .unwrap()
            .iter()
            .map(|run| run["id"].clone())
            .collect::<Vec<_>>()
    };
    let all = ids();
    let prune = |options: &[&str]| {
        env.run_json(&[&["workflow", "prune", "flow", "--older-than"], options].concat())
    };
    assert_eq!(prune(&["1h"]), json!([]));
    assert_eq!(prune(&["0s", "--dry-run"]), json!(all[1..]));
    assert_eq!(prune(&["0s", "--keep-last", "1"]), json!(all[1..3]));
    assert_eq!(ids(), [all[0].clone(), all[3].clone()]);
    assert_eq!(env.run_shell("ls flow/.yield/runs | wc -l").trim(), "6");
}
