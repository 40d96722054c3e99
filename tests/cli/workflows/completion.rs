//! A program's exit completes its run only if the program has finished its steps.

use super::create_native_workflow;

#[test]
fn program_without_steps_completes_its_run_only_explicitly() {
    let env = create_native_workflow("main() { step run a true; }");
    env.run_workflow(&[])
        .assert_exit_code(1)
        .assert_stderr_contains("without taking a step")
        .assert_stderr_contains("The run stays open");
    assert_eq!(env.read_event_data("run.completed").len(), 0);
    env.write_script("step run a true");
    env.run_subcommand("continue", &["--accept-new-digest"]).assert_exit_code(0);

    create_native_workflow("true")
        .run_workflow(&["--agent", "scripted"])
        .assert_exit_code(20)
        .assert_stderr_contains("without taking a step");
    create_native_workflow("step done null").run_workflow(&[]).assert_exit_code(0);
    create_native_workflow("step require 'all is well' true").run_workflow(&[]).assert_exit_code(0);
}

#[test]
fn program_that_exits_with_a_background_step_does_not_complete_its_run() {
    let wait_for_question =
        r#"step run b 'until grep -q "ask_use[r]" flow/.yield/runs/*.jsonl; do sleep 0.02; done'"#;
    for script in [
        "step run a true; step ask q Go? &".to_owned(),
        "step run a true; step run q 'sleep 600' &".to_owned(),
        format!("step ask q Go? & {wait_for_question}"),
    ] {
        let env = create_native_workflow(&script);
        env.run_workflow(&[])
            .assert_exit_code(1)
            .assert_stderr_contains("without waiting for the step `q`");
        assert_eq!(env.read_event_data("run.completed").len(), 0);
    }
    create_native_workflow(&format!("step ask q Go? & {wait_for_question}; step done 1"))
        .run_workflow(&[])
        .assert_exit_code(0);
}
