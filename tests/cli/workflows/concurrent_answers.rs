//! Answers that arrive while a parallel command step is running.

use midwatch_testkit::wait_until;

use super::{GATED_COMMAND, WorkflowEnv, create_native_workflow};

/// Creates a workflow whose command exits only after the parallel question is answered.
fn create_question_gated_workflow() -> WorkflowEnv {
    create_native_workflow(&format!(
        "step run slow '{GATED_COMMAND}' & step ask q Go? --option yes; step run open 'touch gate'; wait"
    ))
}

#[test]
fn response_is_accepted_while_a_parallel_command_runs() {
    let env = create_question_gated_workflow();
    let mut run = env.spawn_workflow(&[]);
    run.wait_for_output("asks: Go?");
    env.run_subcommand("respond", &["--value", "maybe"])
        .assert_exit_code(1)
        .assert_stderr_contains("schema-invalid");
    env.run_subcommand("respond", &["--value", "yes"]).assert_exit_code(0);
    run.wait_for_exit().assert_exit_code(0);
    assert_eq!(
        (env.read_file("ran").unwrap(), env.read_event_data("response.rejected").len()),
        ("x\n".into(), 1)
    );
    env.run_subcommand("replay", &[]).assert_exit_code(0);
}

#[test]
fn inbox_answer_is_accepted_while_a_parallel_command_runs() {
    let env = create_question_gated_workflow();
    env.run_workflow(&["--agent", "scripted", "--detach"]).assert_exit_code(0);
    wait_until("the question", || env.run_json(&["inbox"]).get(0).cloned());
    env.run_cli(&["answer", &env.get_only_inbox_id(), "yes"]).assert_exit_code(0);
    env.run_cli(&["await", &env.wait_for_run_id(), "--until", "done"]).assert_exit_code(0);
}

#[test]
fn agent_step_check_applies_to_a_response_while_a_parallel_command_runs() {
    let env = create_native_workflow(&format!(
        "step run slow '{GATED_COMMAND}' & step agent fix Fix --check 'cat fixed'; step run open 'touch gate'; wait"
    ));
    let mut run = env.spawn_workflow(&[]);
    run.wait_for_output("agent: Fix");
    env.run_subcommand("respond", &["--result-json", "1"])
        .assert_exit_code(1)
        .assert_stderr_contains("check-failed");
    env.write_file("fixed", "");
    env.run_subcommand("respond", &["--result-json", "1"]).assert_exit_code(0);
    run.wait_for_exit().assert_exit_code(0);
}
