//! Tasks that run a workflow.

use midwatch_testkit::TestEnv;
use serde_json::json;

use super::{TaskCommands, create_repository, expect_str};

/// Returns a repository with a workflow in `../flow` that runs the bash commands `steps`.
pub(super) fn create_repository_with_workflow(steps: &str) -> TestEnv {
    let env = create_repository();
    env.write_file("../flow/workflow.toml", "run = ['bash', 'main.sh']");
    env.write_file(
        "../flow/main.sh",
        format!("set -e\nstep() {{ midwatch step \"$@\"; }}\n{steps}"),
    );
    env
}

#[test]
fn workflow_runs_in_the_worktree_and_its_question_survives_a_daemon_crash() {
    let env = create_repository_with_workflow(
        r#"step run note 'echo once >> ran'
           step require approved test "$(step ask go 'Go on?' --option yes --option no)" = yes
           step agent work "$(step input title)""#,
    );
    let id = env.add_agent_task("$ touch a", &["--workflow", "../flow", "--verify", "test -e a"]);
    assert!(expect_str(&env.await_task(&id, 20)["reason"]).contains("Go on?"));
    env.ensure_daemon().kill();
    env.run_cli(&["answer", &env.get_only_inbox_id(), "yes"]).assert_exit_code(0);
    env.run_cli(&["await", &id, "--until", "done"]).assert_exit_code(0);

    let task = env.show_task(&id);
    assert_eq!((&task["result"]["proof"], &task["spent"]["turns"]), (&json!("fixed"), &json!(1)));
    assert_eq!(
        env.run_shell(&format!("git show {}:ran", expect_str(&task["result"]["commit"]))),
        "once\n"
    );
    assert_eq!(
        env.run_json(&["status", expect_str(&task["runs"][0]["workflow"])])["status"],
        "done"
    );
}

#[test]
fn workflow_failure_fails_the_task_and_task_cancel_kills_the_workflow() {
    let env = create_repository_with_workflow(
        r#"step require 'it is wanted' test "$(step input title)" = wait; step sleep nap 7d"#,
    );
    let failed = env.await_task(&env.add_task(&["no", "--workflow", "../flow"]), 10);
    assert!(expect_str(&failed["reason"]).contains("it is wanted"), "{failed}");
    env.run_task_command(&["add", "a", "--workflow", "nowhere"])
        .assert_exit_code(1)
        .assert_stderr_contains("there is no directory");

    let id = env.add_task(&["wait", "--workflow", "../flow"]);
    let get_run_id = || env.show_task(&id)["runs"][0]["workflow"].as_str().map(str::to_owned);
    let run_id = midwatch_testkit::wait_until("the workflow run", get_run_id);
    env.run_task_command(&["cancel", &id]).assert_exit_code(0);
    assert_eq!(env.run_json(&["status", &run_id])["status"], "killed");
}

#[test]
fn check_starts_only_after_the_workflows_cancelled_agents_have_exited() {
    let env = create_repository_with_workflow(
        "step agent slow '$ trap \"\" TERM; echo $$ > $HOME/slow; sleep 600' &
         step run fast 'until [ -e $HOME/slow ]; do sleep 0.02; done; touch made'; step done null",
    );
    let check = ["--verify", "! kill -0 $(cat $HOME/slow)", "--max-attempts", "1"];
    env.run_task_to_completion("go", &[&["--workflow", "../flow"][..], &check].concat());
}

#[test]
fn looping_workflow_stops_at_the_tasks_turn_budget() {
    let env = create_repository_with_workflow(
        r#"for n in $(seq 50); do step agent "try-$n" again; done"#,
    );
    env.write_task_config("budget.turns_per_task = 3");
    let task = env.await_task(&env.add_agent_task("go", &["--workflow", "../flow"]), 20);
    assert_eq!(task["reason"], "its budget is spent");
    assert_eq!(task["spent"]["turns"], 3);
}

#[test]
fn parallel_workflow_steps_stay_within_the_tasks_turn_budget() {
    let env = create_repository_with_workflow(
        r#"for n in 1 2 3 4; do step agent "try-$n" go --check false & done; wait"#,
    );
    env.write_task_config("budget.turns_per_task = 5");
    let id = env.add_agent_task("go", &["--workflow", "../flow", "--attempts", "9"]);
    let task = env.await_task(&id, 20);
    assert_eq!((&task["spent"]["turns"], &task["failures"]), (&json!(5), &json!(0)));
}
