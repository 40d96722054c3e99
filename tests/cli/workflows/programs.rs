//! Workflow programs that crash, violate the protocol or change, and their output across replays.

use std::net::TcpListener;

use super::{create_native_workflow, create_yield_skill};
use crate::timeouts::run_with_increasing_timeout;

const ASK_STEP: &str = r#"step q ask_user '{"question":"Go?"}'"#;

#[test]
fn skill_that_crashes_hangs_or_prints_invalid_output_leaves_its_run_resumable() {
    for (fault, code, expected) in [
        ("echo oops >&2; exit 3", "subprocess_failed", "oops\n"),
        ("kill -9 $$", "subprocess_failed", "code 137"),
        ("sleep 600", "execution_timeout", "no step within 1s"),
        ("echo '{\"type\": garbage'; exit", "invalid_program_output", "no yield.v1 message"),
        ("step q guess {}", "invalid_program_output", "no yield.v1 message"),
        ("step q ask_user {}", "invalid_program_output", "missing field `question`"),
    ] {
        let env = create_yield_skill(&format!("[ -e mended ] || {{ {fault}; }}; finish true"));
        let limit = if fault.contains("sleep") { "1s" } else { "1m" };
        env.run_workflow(&["--program-timeout", limit])
            .assert_exit_code(1)
            .assert_stderr_contains(expected)
            .assert_stderr_contains("The run stays open");
        assert_eq!(env.read_event_strings("execution.failed", "/code"), [code]);
        env.write_file("flow/mended", "");
        env.run_subcommand("continue", &[]).assert_exit_code(0);
    }
}

#[test]
fn native_program_that_crashes_or_hangs_loses_no_step() {
    let run_scenario = |fault: &str, seconds: u64, expected: &str| {
        let env = create_native_workflow(&format!(
            "step run a 'echo x >> ran'; echo noise; [ -e ../mended ] || {fault}"
        ));
        env.write_file(
            "flow/workflow.toml",
            format!("run = ['bash', 'main.sh']\nprogram_timeout = '{seconds}s'"),
        );
        let failed = env.run_workflow(&[]).assert_exit_code(1).assert_stderr_contains(expected);
        if !failed.stderr.contains("noise") {
            return false;
        }
        env.write_file("mended", "");
        env.run_subcommand("continue", &["--program-timeout", "1m"]).assert_exit_code(0);
        assert_eq!(env.read_file("ran").unwrap(), "x\n");
        assert_eq!(
            env.read_file(&env.get_log_path().replace(".jsonl", ".out")).unwrap(),
            "noise\nnoise\n"
        );
        true
    };
    assert!(run_scenario("exit 3", 60, "exited with code 3"), "stderr lacks the program's output");
    run_with_increasing_timeout(|seconds| {
        run_scenario("sleep 600", seconds, &format!("no step within {seconds}s"))
    });
}

#[test]
fn running_command_is_recorded_even_if_its_program_dies() {
    let env = create_native_workflow(
        r#"step run slow "kill -9 $$; while kill -0 $$; do sleep 0.02; done 2>/dev/null; echo finished""#,
    );
    env.run_workflow(&[]).assert_exit_code(1).assert_stderr_contains("code 137");
    assert_eq!(env.read_step_results()[0]["stdout"], "finished\n");
}

#[test]
fn native_program_cannot_catch_its_suspension() {
    let env = create_native_workflow(
        "trap 'touch ../caught' EXIT TERM HUP; step ask q Go? || touch ../caught",
    );
    env.run_workflow(&[]).assert_exit_code(20);
    assert_eq!(env.read_file("caught"), None);
}

#[test]
fn skill_that_skips_or_repeats_a_step_is_stopped_with_that_cause() {
    let command = r#"step c run_command '{"command":"echo x >> ran"}'"#;
    for (script, cause, ran) in [
        (format!("({ASK_STEP}) >/dev/null; taken=1; {command}"), "swallowed its suspension", None),
        (format!("({ASK_STEP}); finish true"), "swallowed its suspension", None),
        (format!("rest=; {command}"), "asks for step 1 again", Some("x\n".to_owned())),
    ] {
        let env = create_yield_skill(&script);
        env.run_workflow(&[]).assert_exit_code(1).assert_stderr_contains(cause);
        assert_eq!(env.read_file("flow/ran"), ran);
    }
}

#[test]
fn skill_may_print_debug_text_and_large_requests() {
    let env = create_yield_skill(
        r#"echo 'debug {"type":"note"} {'; printf 'no newline'
           grep -q request_id $YIELD_JOURNAL || step big agent_task "{\"instruction\":\"$(yes x | head -n 200000 | tr -d '\n')\"}"
           finish true; echo trailing"#,
    );
    let request =
        env.run_workflow(&[]).assert_exit_code(20).assert_stderr_contains("debug {").parse_json();
    assert_eq!(request["request"]["payload"]["instruction"].as_str().unwrap().len(), 200_000);
    env.run_subcommand("respond", &["--result-json", "1"])
        .assert_exit_code(0)
        .assert_stderr_contains("trailing");
}

#[test]
fn skill_that_completes_after_a_failed_requirement_is_blocked() {
    let env = create_yield_skill("finish false");
    env.run_workflow(&[])
        .assert_exit_code(10)
        .assert_stdout_contains("this requirement failed: it works");
    assert_eq!(env.read_event_strings("run.blocked", "/cause"), ["completion_unproven"]);
}

#[test]
fn invalid_schema_is_rejected_when_its_step_is_issued_and_no_reference_is_fetched() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let env = create_native_workflow("step agent a Go --schema ../schema.json");
    env.write_file("other.json", "{}");
    for (schema, cause) in [
        (r#"{"type":"strng"}"#.to_owned(), "does not compile"),
        (r#"{"pattern":"("}"#.to_owned(), "does not compile"),
        (r#"{"$ref":"other.json"}"#.to_owned(), "refers to other.json"),
        (format!(r#"{{"$ref":"file://{}"}}"#, env.path("other.json").display()), "refers to file:"),
        (format!(r#"{{"$ref":"http://{}/s"}}"#, server.local_addr().unwrap()), "refers to http:"),
    ] {
        env.write_file("schema.json", schema);
        env.run_workflow(&[]).assert_exit_code(1).assert_stderr_contains(cause);
    }
    server.set_nonblocking(true).unwrap();
    assert!(server.accept().is_err());
    assert_eq!(env.read_event_data("operation.requested"), [] as [serde_json::Value; 0]);
}

#[test]
fn markup_unicode_and_number_literals_replay_verbatim() {
    let value = r#"{"z":"<é> & 😀","a":[123456789012345678901234567890,1.0,1e-7,0.10]}"#;
    let env = create_native_workflow(&format!(
        r#"result=$(step agent a 'Is <é> & ß?' --context '{value}'); step ask q "$result"; step done "$result""#
    ));
    env.run_workflow(&[])
        .assert_exit_code(20)
        .assert_stdout_contains("[123456789012345678901234567890,1.0,1e-7,0.10]");
    env.run_subcommand("respond", &["--result-json", value]).assert_exit_code(20);
    env.run_subcommand("respond", &["--value", "<&>"])
        .assert_exit_code(0)
        .assert_stdout_contains(&format!("result: {value}"));
    env.run_subcommand("replay", &[]).assert_exit_code(0);
}

#[test]
fn replay_divergence_stops_the_run_and_shows_both_steps() {
    let recorded = "step run a 'echo one'; step run b true; step ask q Go?";
    for (edited, expected) in [
        (recorded.replace("one", "two"), "echo two"),
        ("step run b true; step run a 'echo one'".into(), r#"asks: {"id":"b""#),
        ("true".into(), "asks: for no more steps"),
    ] {
        let env = create_native_workflow(recorded);
        env.run_workflow(&[]).assert_exit_code(20);
        env.write_script(&edited);
        env.run_subcommand("continue", &["--accept-new-digest"])
            .assert_exit_code(1)
            .assert_stderr_contains("echo one")
            .assert_stderr_contains(expected);
        assert_eq!(
            (env.read_event_data("replay.diverged").len(), env.read_step_results().len()),
            (1, 2)
        );
        env.write_script(recorded);
        env.run_subcommand("continue", &["--accept-new-digest"]).assert_exit_code(20);
        env.run_subcommand("pending", &[]).assert_exit_code(20).assert_stdout_contains("Go?");
        env.run_subcommand("respond", &["--value", "yes"]).assert_exit_code(0);
    }
}

#[test]
fn replay_detects_a_different_ending_without_side_effects() {
    let env = create_native_workflow("step done 1");
    env.run_workflow(&[]).assert_exit_code(0);
    let log = env.read_file(&env.get_log_path());
    for edited in ["step done 2", "step run new 'touch new'"] {
        env.write_script(edited);
        env.run_subcommand("replay", &[])
            .assert_exit_code(1)
            .assert_stderr_contains("the end differs");
    }
    assert_eq!((env.read_file(&env.get_log_path()), env.read_file("new")), (log, None));
}

#[test]
fn mistyped_directory_or_manifest_is_an_error_and_creates_nothing() {
    let env = create_native_workflow("true");
    env.run_shell("mkdir empty");
    env.write_file("flow/workflow.toml", "run = ['bash', 'main.sh']\nsorces = []");
    let before = env.run_shell("find . | sort");
    for (arguments, cause) in [
        (&["run", "flwo"][..], "there is no directory flwo"),
        (&["run", "empty"], "has no workflow.toml or skill.json"),
        (&["run", "flow"], "workflow.toml:2: unknown field `sorces`"),
        (
            &["respond", "run_1_0123456789", "--value", "x", "--skill", "flwo"],
            "there is no directory",
        ),
        (&["continue", "../../x", "--skill", "flow"], "there is no run"),
        (&["ls", "empty"], "has no workflow.toml"),
    ] {
        assert_ne!(
            env.run_cli(&[&["workflow"], arguments].concat()).assert_stderr_contains(cause).code,
            0
        );
    }
    assert_eq!(env.run_shell("find . | sort"), before);
}

#[test]
fn program_output_is_printed_once_across_replays() {
    let env = create_native_workflow(
        "echo one; step run a 'echo two'; step ask p First?; echo three >&2; step ask q Next?; echo four",
    );
    env.run_workflow(&[]).assert_exit_code(20).assert_stderr_contains("one\n");
    assert!(!env.run_subcommand("continue", &[]).assert_exit_code(20).stderr.contains("one\n"));
    let second = env
        .run_subcommand("respond", &["--value", "a"])
        .assert_exit_code(20)
        .assert_stderr_contains("three\n");
    assert!(!second.stderr.contains("one\n"), "{}", second.stderr);
    env.run_subcommand("respond", &["--value", "b"])
        .assert_exit_code(0)
        .assert_stderr_contains("four\n");
    env.run_subcommand("replay", &[]).assert_exit_code(0);
    let output = env.read_file(&env.get_log_path().replace(".jsonl", ".out")).unwrap();
    assert_eq!(output, "one\ntwo\na\nthree\nb\nfour\n");
}

#[test]
fn program_that_fails_during_replay_shows_its_output() {
    let env =
        create_native_workflow("[ ! -e ../broken ] || { echo boom; exit 3; }; step ask q Go?");
    env.run_workflow(&[]).assert_exit_code(20);
    env.write_file("broken", "");
    env.run_subcommand("continue", &[]).assert_exit_code(1).assert_stderr_contains("boom");
}
