//! Secrets stay out of the home, hooks, commits and pull requests. Each mock secret contains `MOCK`.

use midwatch_testkit::TestEnv;

use super::workflows::create_repository_with_workflow;
use super::{TaskCommands, create_repository_with_script, expect_str};

/// Returns a token that only its shape identifies.
fn create_token() -> String {
    format!("ghp_MOCK{}", "a1".repeat(16))
}

/// Adds a remote, a `gh` that records its input, a hook, and secrets in variables and in a copied file.
fn add_secrets_and_sinks(env: &mut TestEnv) {
    // The daemon must learn of the secrets from the task, not from its own environment.
    env.ensure_daemon();
    env.run_shell(
        "echo private.yml > .gitignore && git add . && git commit -qm ignore
         git clone -q --bare . ../remote && git remote add origin ../remote",
    );
    env.install_program("gh", r#"{ echo "$*"; cat; } >> $HOME/gh; echo https://example.com/1"#);
    env.write_file("private.yml", "mail:\n  password: MOCK-file-01\n");
    env.write_workspace_config(
        "copy = ['private.yml']\n[[hooks]]\non = 'inbox.added'\nrun = 'cat >> $HOME/hook'",
    );
    env.set_variable("DB_PASSWORD", "MOCK-pw-01");
    env.set_variable("DATABASE_URL", "db://app:MOCK-url-01@db.invalid/app");
    env.write_file("../user/token", create_token());
}

/// Asserts that no mock secret is in the home outside its checkouts, in the remote, or in the input of
/// `gh` and the hook.
#[track_caller]
fn assert_no_leak(env: &TestEnv) {
    let leaks = env.run_shell(
        "git -C ../remote cat-file --batch-all-objects --batch > ../user/remote
         grep -rals -D skip --exclude-dir=worktrees --exclude-dir=checkouts MOCK \
             ../home ../user/remote ../user/gh ../user/hook || true",
    );
    assert_eq!(leaks, "");
}

#[test]
fn secrets_that_a_check_prints_and_an_agent_quotes_reach_no_sink() {
    let token = create_token();
    let (start, end) = token.split_at(20);
    let mut env = create_repository_with_script(&format!(
        r#"[[reply]]
           steps = [{{ run = "cat private.yml; echo two > file" }}, {{ say = "{start}" }},
                    {{ think = "pause" }}, {{ sleep = "300ms" }}, {{ say = "{end} MOCK-pw" }},
                    {{ spend = {{ tokens = 1, usd = 0.0 }} }}, {{ say = "-01 MOCK-url-01 MOCK-file-01" }}]"#
    ));
    add_secrets_and_sinks(&mut env);
    let check =
        "cat private.yml $HOME/token; echo \" $DB_PASSWORD $DATABASE_URL\"; grep -q two file";
    let id = env.run_task_to_completion("fix it", &["--pr", "--verify", check]);

    let account = "[GitHub token] [$DB_PASSWORD] [$DATABASE_URL] [$password]";
    let commit = expect_str(&env.show_task(&id)["result"]["commit"]).to_owned();
    assert!(env.run_shell(&format!("git -C ../remote show -s {commit}")).contains(account));
    let body = env.read_file("../user/gh").unwrap();
    assert!(body.contains(account) && body.contains("db://[$DATABASE_URL]@"), "{body}");

    env.add_task(&["b", "--unassigned", "--max-attempts", "1"]);
    let claim = env.run_json(&["task", "next"]);
    let (run, lease) = (expect_str(&claim["run_id"]), expect_str(&claim["token"]));
    env.run_task_command(&["fail", run, "--token", lease, "--reason", "MOCK-pw-01 MOCK-file-01"]);
    assert!(env.wait_for_file("../user/hook").contains("[$DB_PASSWORD] [$password]"));
    assert_no_leak(&env);
}

#[test]
fn work_with_a_secret_goes_back_to_the_agent_and_its_history_is_not_pushed() {
    let mut env = create_repository_with_script(
        r#"[[reply]]
           when = "contains a secret"
           steps = [{ write = { path = "feedback", text = "{prompt}" } },
                    { run = "mv feedback $HOME; rm backup data.bin token" }]
           [[reply]]
           steps = [{ run = """mv private.yml backup; cp $HOME/token token; cp old moved
                               { head -c 262140 /dev/zero; echo $DB_PASSWORD; } > data.bin
                               git add -A; git commit -qm "use $DATABASE_URL" """ }]"#,
    );
    env.write_file("old", format!("ghp_{}", "b2".repeat(18)));
    add_secrets_and_sinks(&mut env);
    let task = env.show_task(&env.run_task_to_completion("fix it", &["--pr"]));

    let feedback = env.read_file("../user/feedback").unwrap();
    for leak in ["[$password] in backup", "[$DB_PASSWORD] in data.bin", "[GitHub token] in token"] {
        assert!(feedback.contains(leak), "{feedback}");
    }
    assert_eq!((&task["failures"], &task["spent"]["turns"]), (&0.into(), &2.into()));
    let commit = expect_str(&task["pull_request"]["pushed"]);
    assert_eq!(
        env.run_shell(&format!("git -C ../remote diff --name-only main {commit}")),
        "moved\n"
    );
    assert_no_leak(&env);
}

#[test]
fn result_is_not_pushed_if_it_has_a_secret_that_was_unknown_when_it_was_checked() {
    let mut env = super::create_repository();
    add_secrets_and_sinks(&mut env);
    let id = env.run_task_to_completion("$ printf %s-late-01 $(echo KCOM | tr KCOM MOCK) > a", &[]);
    env.set_variable("LATE_TOKEN", "MOCK-late-01");
    env.run_task_command(&["pr", &id]).assert_stderr_contains("[$LATE_TOKEN] in a");
    assert_eq!(env.run_shell("git -C ../remote branch"), "* main\n");
}

#[test]
fn workflow_records_no_secret() {
    let mut env = create_repository_with_workflow(
        r#"echo $DB_PASSWORD
           step run long 'cat private.yml $HOME/token; head -c 1100000 /dev/zero' > /dev/null
           step block "$DATABASE_URL""#,
    );
    add_secrets_and_sinks(&mut env);
    let id = env.add_task(&["a", "--workflow", "../flow", "--max-attempts", "1"]);
    assert!(expect_str(&env.await_task(&id, 10)["reason"]).contains("db://[$DATABASE_URL]@"));
    let output = env.run_shell("cd ../home/workflow-runs; cat *.out; head -n 2 *.stdout");
    assert!(output.contains("[$DB_PASSWORD]\nmail:\n  password: [$password]"), "{output}");
    assert_no_leak(&env);
}
