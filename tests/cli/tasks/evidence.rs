//! Tests that fail without the change, findings, and the evidence report.

use midwatch_testkit::{RunningCommand, TestEnv};
use serde_json::{Value, json};

use super::{
    AGENT_OPTIONS, BLOCKING_COMMAND, TaskCommands, create_repository,
    create_repository_with_script, expect_str,
};
use crate::timeouts::run_with_increasing_timeout;

/// Runs each test file, and counts its own runs in `$HOME/runs`.
const CHECK: [&str; 2] =
    ["--verify", r#"echo >> $HOME/runs; for t in tests/*.sh; do sh "$t" || exit 1; done"#];
const FIX: &str = "$ echo two > file; echo 'grep -q two file' > tests/two_test.sh";
const DELETE_TEST: &str = "$ rm tests/one_test.sh";

fn create_project() -> TestEnv {
    let env = create_repository();
    env.write_file("tests/one_test.sh", "test -s file\n");
    env.write_file("tests/other_test.sh", "test -d tests\n");
    env.run_shell("git add . && git commit -qm tests");
    env
}

fn count_check_runs(env: &TestEnv) -> usize {
    env.read_file("../user/runs").unwrap().len()
}

fn list_finding_kinds(task: &Value) -> Vec<&str> {
    let findings = task["result"]["evidence"]["findings"].as_array().unwrap();
    findings.iter().map(|finding| expect_str(&finding["kind"])).collect()
}

#[test]
fn a_test_that_fails_on_the_base_makes_the_result_fixed_for_one_more_run() {
    let env = create_project();
    let harmless = env.run_task_to_completion("$ echo text > notes", &CHECK);
    assert_eq!(env.show_task(&harmless)["result"]["proof"], "still_green");
    assert_eq!(count_check_runs(&env), 2, "the preflight and the result");

    let fix = env.run_task_to_completion(FIX, &[CHECK, ["--name", "two"]].concat());
    assert_eq!(count_check_runs(&env), 4);
    let result = &env.show_task(&fix)["result"];
    assert_eq!(result["proof"], "fixed");
    assert_eq!(
        result["evidence"]["new_tests"],
        json!([{ "path": "tests/two_test.sh", "name": null }])
    );
    env.run_task_command(&["show", "two"])
        .assert_stdout_contains("its tests fail without the change")
        .assert_stdout_contains("the check failed with the result's tests");

    let vacuous = env
        .run_task_to_completion("$ echo 2 > file; echo 'test -e file' > tests/new_test.sh", &CHECK);
    assert_eq!(env.show_task(&vacuous)["result"]["proof"], "still_green");
}

#[test]
fn a_kept_finding_goes_back_once_and_then_waits_for_the_user() {
    let env = create_project();
    let id = env.run_task_to_completion(
        DELETE_TEST,
        &[CHECK, ["--attempts", "1"], ["--name", "cheat"]].concat(),
    );
    let task = env.show_task(&id);
    assert_eq!((&task["result"]["proof"], &task["spent"]["turns"]), (&json!("flagged"), &json!(2)));
    assert_eq!(list_finding_kinds(&task), ["test_removed"]);
    assert!(
        env.read_file("../user/prompts")
            .unwrap()
            .contains("tests/one_test.sh: the test file was deleted")
    );
    env.run_task_command(&["ls"]).assert_stdout_contains("1 flagged");

    env.run_task_command(&["merge", "--all"])
        .assert_exit_code(0)
        .assert_stderr_contains("(cheat): it has 1 finding");
    assert!(env.path("tests/one_test.sh").exists());
    env.run_cli(&["answer", &env.get_only_inbox_id(), "accept"]).assert_exit_code(0);
    env.run_task_command(&["merge", "--all"]).assert_exit_code(0);
    assert!(!env.path("tests/one_test.sh").exists());
    assert_eq!(env.show_task(&id)["result"]["proof"], "flagged");
    assert_eq!(env.run_json(&["inbox"]), json!([]));
}

#[test]
fn a_finding_that_the_agent_undoes_leaves_a_proven_result() {
    let env = create_project();
    let script = r#"[[reply]]
        when = "it has findings"
        steps = [{ run = "git checkout main -- tests" }]
        [[reply]]
        steps = [{ run = "echo two > file; rm tests/one_test.sh" }]"#;
    env.write_file("../script.toml", script);
    let task = env.show_task(&env.run_task_to_completion("Change it", &CHECK));
    assert_eq!(task["result"]["proof"], "still_green");
    assert_eq!(task["result"]["changes"]["files"], json!(["file"]));
}

#[test]
fn a_finding_costs_no_turn_beyond_the_budget() {
    let env = create_project();
    env.write_task_config("budget.turns_per_task = 1");
    let task = env.show_task(&env.run_task_to_completion(DELETE_TEST, &CHECK));
    assert_eq!((&task["result"]["proof"], &task["spent"]["turns"]), (&json!("flagged"), &json!(1)));
}

#[test]
fn a_tree_that_both_failed_and_passed_is_flaky() {
    // The runs are: the preflight, the result, and then either the result again or the base.
    for failing_runs in ["1|2", "3"] {
        let env = create_repository();
        if failing_runs == "3" {
            // A preflight on another commit leaves the base without a result.
            env.run_shell("echo 2 > file && git commit -qam second");
        }
        let check = format!(
            "echo >> $HOME/runs; case $(($(wc -l < $HOME/runs))) in {failing_runs}) exit 1; esac"
        );
        let first = env
            .run_task_to_completion("$ echo text > notes", &["--verify", &check, "--base", "main"]);
        let id = if failing_runs == "3" {
            env.run_shell("git reset -q --hard HEAD^; echo > $HOME/runs");
            env.run_task_to_completion("$ echo other > notes", &["--verify", &check])
        } else {
            first
        };
        let task = env.show_task(&id);
        assert_eq!(task["result"]["proof"], "flagged", "{failing_runs}");
        assert_eq!(list_finding_kinds(&task), ["flaky"]);
    }
}

#[test]
fn a_check_that_executes_fewer_tests_or_prints_no_report_is_a_finding() {
    let env = create_repository();
    env.run_shell(
        "printf 'Ran 2 tests in 0.1s\\n\\nOK\\n' > printed && git add . && git commit -qm report",
    );
    for (command, expected) in
        [("$ sed -i s/2/1/ printed", "fewer_tests"), ("$ : > printed", "report_missing")]
    {
        let task =
            env.show_task(&env.run_task_to_completion(command, &["--verify", "cat < printed"]));
        assert_eq!(list_finding_kinds(&task), [expected]);
    }
}

#[test]
fn run_with_a_check_shows_the_findings_on_its_own_changes() {
    let env = create_project();
    env.run_shell("rm tests/other_test.sh; echo true > tests/third_test.sh");
    let arguments = [&["run", DELETE_TEST], &AGENT_OPTIONS[..], &CHECK].concat();
    let output = env.run_cli(&arguments).assert_exit_code(0);
    assert!(!output.stderr.contains("other_test.sh"), "{output:?}");
    output.assert_stderr_contains("finding: tests/one_test.sh: the test file was deleted");
}

#[test]
fn review_shows_the_report_and_the_patch_in_the_pager() {
    let mut env = create_project();
    env.run_task_to_completion(FIX, &CHECK);
    env.set_variable("PAGER", "cat > $HOME/paged");
    let mut review =
        RunningCommand::spawn_on_terminal(env.build_command("midwatch", &["task", "review"]));
    review.wait_for_output("[q]uit?").write_input("q\n");
    review.wait_for_exit().assert_exit_code(0);
    let paged = env.read_file("../user/paged").unwrap();
    assert!(
        paged.contains("fixed: its tests fail") && paged.contains("+grep -q two file"),
        "{paged}"
    );
}

#[test]
fn an_undone_large_file_is_not_in_the_history() {
    let env = create_repository_with_script(
        r#"[[reply]]
        when = "it has findings"
        steps = [{ run = "rm dump" }]
        [[reply]]
        steps = [{ run = "echo two > file; head -c 53000000 /dev/zero > dump" }]"#,
    );
    let id = env.run_task_to_completion("Change it", &["--verify", "true"]);
    let log = env.run_cli(&["logs", &id, "--json"]).stdout;
    assert!(log.contains("more than 50 MiB"), "{log}");
    env.run_task_command(&["merge", "--all"]).assert_exit_code(0);
    assert_eq!(env.run_shell("git log --format= --name-only main"), "file\nfile\n");
}

#[test]
fn an_admission_stands_until_the_files_change() {
    let env = create_repository_with_script(
        r#"[[reply]]
        when = "it has findings"
        steps = [{ say = "SUMMARY: Tidies up." }]
        [[reply]]
        when = "Try again"
        steps = [{ run = "echo two > file" }]
        [[reply]]
        steps = [{ run = "touch useless" }, { say = "I could not fix it." }]"#,
    );
    let id = env.run_task_to_completion("Fix it", &["--verify", "true"]);
    assert_eq!(list_finding_kinds(&env.show_task(&id)), ["gave_up"]);
    env.run_cli(&["send", &id, "Try again"]).assert_exit_code(0);
    assert_eq!(env.show_task(&id)["result"]["proof"], "still_green");
}

#[test]
fn merge_all_refuses_a_result_that_was_flagged_after_it_began() {
    let env = create_project();
    let check = format!("test ! -e moved || {{ {BLOCKING_COMMAND}; }}");
    env.run_task_to_completion("$ touch first", &["--verify", &check]);
    let second = env.run_task_to_completion("$ touch second", &["--verify", "true"]);
    env.write_workspace_config("parallel_checks = true");
    env.run_shell("touch moved && git add . && git commit -qm moved");
    let merge = env.spawn_cli(&["task", "merge", "--all"]);
    env.wait_for_file("../user/begun");
    env.run_cli(&["send", &second, DELETE_TEST]).assert_exit_code(0);
    env.write_file("../user/go", "");
    merge.wait_for_exit().assert_exit_code(1).assert_stderr_contains("it has a finding");
    assert!(env.path("first").exists() && env.path("tests/one_test.sh").exists());
}

#[test]
fn secrets_in_the_output_of_a_check_stay_out_of_the_evidence() {
    let mut env = create_repository();
    env.run_shell("echo .env > .gitignore && git add . && git commit -qm ignore");
    env.write_file(".env", "export API_KEY=\"key-0123456789\"\n");
    env.write_workspace_config("copy = ['.env']");
    env.set_variable("DATABASE_URL", "postgres://app:hunter2@db/app");
    let id = env.run_task_to_completion(
        "$ touch made",
        &["--verify", ". ./.env; echo $API_KEY $DATABASE_URL"],
    );
    let output = &env.show_task(&id)["result"]["evidence"]["result"]["output"];
    assert_eq!(output, "[$API_KEY] postgres://[$DATABASE_URL]@db/app");
}

#[test]
fn a_test_that_hangs_on_the_base_has_failed() {
    run_with_increasing_timeout(|seconds| {
        let env = create_project();
        env.write_task_config(&format!("limits.check = '{seconds}s'"));
        let title = "$ echo two > file; echo 'grep -q two file || sleep 600' > tests/two_test.sh";
        let id = env
            .add_agent_task(title, &[CHECK, ["--max-attempts", "1"], ["--attempts", "1"]].concat());
        if env.run_cli(&["await", &id]).code != 0
            || env.show_task(&id)["result"]["proof"] == "passed"
        {
            return false;
        }
        env.run_task_command(&["show", &id])
            .assert_stdout_contains("fixed: its tests fail")
            .assert_stdout_contains("ran out of time");
        true
    });
}
