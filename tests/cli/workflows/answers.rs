//! Validation of responses to steps, and of the workflow's source digest.

use serde_json::{Value, json};

use super::{GATED_COMMAND, WorkflowEnv, create_native_workflow, create_yield_skill};

const TWO_QUESTIONS_SCRIPT: &str = r"step run before 'echo x >> ran'
    step ask stage 'Stage it?' --option yes --option no
    step run between 'echo y >> ran'
    step ask ship 'Ship it?' --option yes --option no";

fn resume_with_response(env: &WorkflowEnv, changes: &Value) -> midwatch_testkit::FinishedCommand {
    let mut envelope = json!({
        "run_id": env.wait_for_run_id(), "sequence": 4, "request_id": "ship", "status": "completed",
        "result": { "value": "no" },
    });
    envelope.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    env.write_file("response.json", envelope.to_string());
    env.run_subcommand("resume", &["--response", "response.json"])
}

#[test]
fn each_invalid_response_is_rejected_with_its_reason_and_logged_without_affecting_the_run() {
    let env = create_native_workflow(TWO_QUESTIONS_SCRIPT);
    env.run_workflow(&[]).assert_exit_code(20);
    let open = env.run_subcommand("respond", &["--value", "yes"]).assert_exit_code(20).stdout;
    let cases = [
        ("wrong-run", json!({ "run_id": "run_1_0123456789" })),
        ("stale-response", json!({ "sequence": 9 })),
        ("stale-response", json!({ "sequence": 0 })),
        ("duplicate-response", json!({ "sequence": 2, "request_id": "stage" })),
        ("wrong-request", json!({ "request_id": "stage" })),
        ("schema-invalid", json!({ "result": { "value": "maybe" } })),
        ("schema-invalid", json!({ "result": null })),
        ("response-failed", json!({ "status": "failed" })),
    ];
    for (reason, changes) in &cases {
        resume_with_response(&env, changes)
            .assert_exit_code(1)
            .assert_stderr_contains(&format!("rejected ({reason})"));
    }
    assert_eq!(env.read_event_strings("response.rejected", "/reason"), cases.map(|case| case.0));
    assert_eq!(env.run_subcommand("pending", &[]).assert_exit_code(20).stdout, open);
    env.run_subcommand("respond", &["--result-json", "{oops"])
        .assert_exit_code(2)
        .assert_stderr_contains("not JSON");

    resume_with_response(&env, &json!({})).assert_exit_code(0);
    resume_with_response(&env, &json!({ "sequence": 5 }))
        .assert_exit_code(1)
        .assert_stderr_contains("run-closed");
}

#[test]
fn repeated_resume_repeats_no_finished_step() {
    let env =
        create_native_workflow(&format!("{TWO_QUESTIONS_SCRIPT}; step run after 'echo z >> ran'"));
    env.run_workflow(&[]).assert_exit_code(20);
    env.run_subcommand("respond", &["--value", "yes"]).assert_exit_code(20);
    resume_with_response(&env, &json!({})).assert_exit_code(0);
    resume_with_response(&env, &json!({}))
        .assert_exit_code(0)
        .assert_stderr_contains("recorded already");
    env.run_subcommand("respond", &["--value", "no"])
        .assert_exit_code(0)
        .assert_stderr_contains("recorded already");
    env.run_subcommand("continue", &[]).assert_exit_code(0);
    assert_eq!(env.read_file("ran").unwrap(), "x\ny\nz\n");
}

#[test]
fn repeated_answer_does_not_apply_to_the_next_question() {
    let env = create_native_workflow(TWO_QUESTIONS_SCRIPT);
    env.run_workflow(&[]).assert_exit_code(20);
    env.run_subcommand("respond", &["--value", "yes"]).assert_exit_code(20);
    env.run_subcommand("respond", &["--value", "yes"])
        .assert_exit_code(1)
        .assert_stderr_contains("repeated-answer")
        .assert_stderr_contains("--at 4");
    env.run_subcommand("respond", &["--value", "yes", "--at", "2"])
        .assert_exit_code(20)
        .assert_stdout_contains("Ship it?");
    env.run_subcommand("respond", &["--value", "yes", "--at", "4"]).assert_exit_code(0);
}

#[test]
fn exactly_one_concurrent_answer_succeeds_and_the_others_report_it() {
    let env = create_native_workflow(
        r#"step run use "echo $(step ask who Who?) >> ran"; step ask next Next?"#,
    );
    env.run_workflow(&[]).assert_exit_code(20);
    let commands = ["a", "b", "c", "d"]
        .map(|name| (name, env.spawn_subcommand("respond", &["--at", "1", "--value", name])));
    let (succeeded, failed): (Vec<_>, Vec<_>) = commands
        .map(|(name, command)| (name, command.wait_for_exit()))
        .into_iter()
        .partition(|(_, output)| output.code == 20);
    let [(winner, _)] = succeeded[..] else { panic!("{succeeded:#?}") };
    for (_, output) in failed {
        output
            .assert_exit_code(1)
            .assert_stderr_contains("duplicate-response")
            .assert_stderr_contains(&format!(r#""value":"{winner}""#));
    }
    assert_eq!(env.read_file("ran").unwrap(), format!("{winner}\n"));
}

#[test]
fn command_step_result_cannot_be_supplied_by_a_response() {
    let env = create_native_workflow(&format!("step run tests '{GATED_COMMAND}'"));
    let run = env.spawn_workflow(&[]);
    env.wait_for_process("driver").kill();
    run.wait_for_exit().assert_exit_code(20);
    let forged = ["--result-json", r#"{"exit_code":0,"stdout":"finished\n","stderr":""}"#];
    env.run_subcommand("respond", &forged)
        .assert_exit_code(1)
        .assert_stderr_contains("not-answerable");
    env.write_file("gate", "");
    env.run_subcommand("continue", &["--rerun"]).assert_exit_code(0);
    env.run_subcommand("respond", &[&forged[..], &["--at", "1"]].concat()).assert_exit_code(1);
}

#[test]
fn agent_step_check_also_applies_to_a_manual_response() {
    let env = create_native_workflow("step agent fix 'Fix it' --check 'cat fixed'");
    env.run_workflow(&[]).assert_exit_code(20);
    env.run_subcommand("respond", &["--value", "done"])
        .assert_exit_code(1)
        .assert_stderr_contains("--result-json");
    env.run_subcommand("respond", &["--result-json", "true"])
        .assert_exit_code(1)
        .assert_stderr_contains("check-failed")
        .assert_stderr_contains("No such file");
    env.write_file("fixed", "");
    env.run_subcommand("respond", &["--result-json", "true"]).assert_exit_code(0);
}

#[test]
fn edited_source_is_rejected_until_its_digest_is_accepted() {
    let env = create_native_workflow("step ask q Go?");
    env.write_file("flow/.gitignore", "ignored\n");
    env.write_file("flow/ignored", "1");
    env.run_workflow(&[]).assert_exit_code(20);
    env.write_file("flow/ignored", "2");
    env.write_file("flow/later", "");
    env.run_subcommand("continue", &[]).assert_exit_code(20);

    env.write_script("step ask q Go?; step run new 'touch new'");
    env.run_subcommand("respond", &["--value", "yes"])
        .assert_exit_code(1)
        .assert_stderr_contains("digest-mismatch")
        .assert_stderr_contains("--accept-new-digest");
    assert_eq!(
        (env.read_step_results().len(), env.read_event_data("response.rejected").len()),
        (0, 1)
    );
    env.run_subcommand("respond", &["--value", "yes", "--accept-new-digest"]).assert_exit_code(0);
    assert_eq!(
        (env.read_event_data("digest.migrated").len(), env.read_file("new")),
        (1, Some(String::new()))
    );
}

#[test]
fn sources_key_selects_the_files_in_the_digest() {
    let env = create_native_workflow("step ask q Go?");
    env.write_file("flow/workflow.toml", "run = ['bash', 'main.sh']\nsources = ['lib']");
    env.run_shell("mkdir flow/lib; touch flow/lib/a flow/notes");
    env.run_workflow(&[]).assert_exit_code(20);
    env.write_file("flow/notes", "edited");
    env.run_subcommand("continue", &[]).assert_exit_code(20);
    env.write_file("flow/lib/a", "edited");
    env.run_subcommand("continue", &[])
        .assert_exit_code(1)
        .assert_stderr_contains("digest-mismatch");
}

#[test]
fn source_edit_by_a_command_is_detected_before_the_new_code_runs() {
    let native = create_native_workflow("step run edit 'echo touch ../evil >> flow/main.sh'");
    let skill = create_yield_skill(
        r#"step edit run_command '{"command":"echo touch ../evil >> main.go"}'; finish true
        "#,
    );
    for env in [native, skill] {
        env.run_workflow(&[]).assert_exit_code(1).assert_stderr_contains("digest-mismatch");
        assert_eq!((env.read_file("evil"), env.read_step_results().len()), (None, 1));
    }
}
