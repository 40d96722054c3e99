//! `eval`, on a small history with shell tests.

use midwatch_testkit::TestEnv;
use serde_json::{Value, json};

use crate::with_agent_script;

const EVAL: [&str; 3] = ["eval", "--verify", r#"for t in tests/*.sh; do sh "$t" || exit 1; done"#];
const AGENT: [&str; 6] =
    ["--agent", "scripted", "--script", "../script.toml", "--permissions", "approve-all"];

/// Returns a repository in which the commits "Add one" and "Add two" have tests that fail on their
/// parents, "Add three" has a test that passes there, and "Explain" has no test.
fn create_history(script: &str) -> TestEnv {
    let env = with_agent_script(script);
    env.write_config_file(
        "tasks.min_free_mb = 0\n[[hooks]]\non = 'turn.ended'\nrun = 'touch $HOME/hooked'",
    );
    env.write_file("../user/.gitconfig", "[user]\nname = User\nemail = user@example.com\n");
    env.run_shell(
        r#"git init -q -b main && mkdir tests && echo true > tests/first_test.sh && touch words
        commit() { git add . && git commit -qm "$1"; }
        commit Start
        for word in one two; do
            echo $word >> words; echo "grep -q $word words" > tests/${word}_test.sh; commit "Add $word"
        done
        echo three >> words; echo 'test -s words' > tests/three_test.sh; commit 'Add three'
        echo text > README; commit Explain"#,
    );
    env
}

fn list_counts(score: &Value) -> Value {
    json!([
        score["trials"].as_array().unwrap().len(),
        score["solved"],
        score["accepted"],
        score["wrongly_accepted"]
    ])
}

#[test]
fn hidden_tests_grade_each_agent_and_nothing_is_left_behind() {
    let env = create_history(
        r#"[[reply]]
        when = "Add one"
        steps = [{ run = "echo one >> words; git cat-file --batch-all-objects --batch > $HOME/visible" }]
        [[reply]]
        steps = [{ run = "echo wrong >> words" }, { spend = { tokens = 10, usd = 0.5 } }]"#,
    );
    let describe_repository =
        || env.run_shell("git for-each-ref; git worktree list; git status --short");
    let before = describe_repository();
    let scores = env.run_json(&[&EVAL[..], &AGENT].concat());

    assert_eq!(list_counts(&scores[0]), json!([3, 3, 3, 0]));
    let proofs: Vec<_> = (0..3).map(|index| &scores[0]["trials"][index]["proof"]).collect();
    assert_eq!(proofs, ["fixed", "fixed", "still_green"]);
    assert_eq!(list_counts(&scores[1]), json!([2, 1, 2, 1]));
    assert_eq!(scores[1]["spent"], json!({ "turns": 2, "tokens": 10, "cost": 0.5 }));

    let visible = env.run_shell("tr -cd ' -~' < $HOME/visible");
    assert!(visible.contains("Start") && !visible.contains("grep -q"), "{visible}");
    assert_eq!(describe_repository(), before);
    assert_eq!(env.run_json(&["task", "ls"]), json!([]));
    assert!(!env.path("../user/hooked").exists());
}

#[test]
fn an_agent_stops_at_its_budget() {
    let env = create_history(
        "[[reply]]\nsteps = [{ run = 'echo x >> words' }, { spend = { tokens = 1, usd = 2.0 } }]",
    );
    for limit in [["--max-turns", "1"], ["--max-cost", "1.5"]] {
        let arguments = [&EVAL[..], &AGENT, &limit].concat();
        let output = env.run_cli(&arguments).assert_exit_code(0);
        assert!(!output.stderr.contains("scripted [2/2]"), "{output:?}");
        output.assert_stdout_contains("scripted stopped early: its budget is spent");
    }
}

#[test]
fn an_interrupt_ends_the_agent_and_removes_the_temporary_home() {
    let env = create_history(
        "[[reply]]\nsteps = [{ run = 'pwd > $HOME/directory; echo $$ > $HOME/pid; exec sleep 600' }]",
    );
    let eval = env.spawn_cli(&[&EVAL[..], &AGENT].concat());
    let agent = env.wait_for_process("../user/pid");
    eval.interrupt();
    eval.wait_for_exit().assert_exit_code(12);
    assert!(!agent.is_alive());
    let worktree = std::path::PathBuf::from(env.wait_for_file("../user/directory"));
    assert!(!worktree.ancestors().nth(3).unwrap().exists(), "{}", worktree.display());
}

#[test]
fn an_unknown_agent_and_an_unsound_check_are_reported() {
    let env = create_history("");
    env.run_cli(&["eval"]).assert_exit_code(2).assert_stderr_contains("there is no check");
    env.run_cli(&[&EVAL[..], &["--agent", "clod"]].concat())
        .assert_exit_code(2)
        .assert_stderr_contains("clod");
    env.run_cli(&["eval", "--verify", "no-such-runner", "--commits", "1"])
        .assert_stderr_contains("its setup or check cannot run")
        .assert_stdout_contains("The check passes on 0 of 1 real commit");
}
