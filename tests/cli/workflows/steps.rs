//! The normal behavior of each step type in a native workflow.

use midwatch_testkit::RunningCommand;
use serde_json::json;

use super::create_native_workflow;

#[test]
fn run_suspends_at_each_step_that_needs_a_response_and_prints_the_respond_command() {
    let env = create_native_workflow(
        r#"here=$(step run where 'echo x >> ran; basename "$PWD"')
           plan=$(step agent plan "Plan for $here, $(step input who)" --schema plan.json)
           ok=$(step ask go "Apply $plan?" --option yes --option no)
           step require 'it was approved' test "$ok" = yes
           step done "$plan""#,
    );
    env.write_file("flow/plan.json", r#"{"type":"object","required":["n"]}"#);
    env.write_file("input.json", "\u{feff}{\"who\": \"me\"}\r\n");
    let first = env.run_workflow(&["--input", "input.json"]).assert_exit_code(20);
    let id = env.wait_for_run_id();
    assert!(first.stderr.starts_with(&id), "{}", first.stderr);
    assert_eq!(
        first.parse_json()["request"]["payload"],
        json!({ "instruction": "Plan for work, me" })
    );
    assert_eq!(env.run_subcommand("pending", &[]).assert_exit_code(20).stdout, first.stdout);

    let command = first.stderr.lines().next_back().unwrap().replace("JSON", r#"'{"n": 1}'"#);
    assert!(env.run_shell(&format!("{command} || [ $? = 20 ]")).contains(r#"Apply {\"n\":1}?"#));
    let last = env.run_subcommand("respond", &["--value", "yes"]).assert_exit_code(0);
    assert_eq!(last.stdout, format!("run {id}: completed\nresult: {{\"n\":1}}\n"));
    env.run_subcommand("replay", &[])
        .assert_exit_code(0)
        .assert_stdout_contains("retraces 3 steps");
    env.run_subcommand("inspect", &[])
        .assert_exit_code(0)
        .assert_stdout_contains("#1 where  → exit 0: work")
        .assert_stdout_contains("✓ it was approved");
    assert_eq!(env.read_file("ran").unwrap(), "x\n");
    assert!(!env.path("../home/midwatch.db").exists(), "no daemon was needed");
    assert_eq!(env.run_shell("git init -q; git status --short -uall flow/.yield"), "");
}

#[test]
fn failed_step_or_requirement_fails_the_run() {
    for (script, reason) in [
        ("step run build 'echo broken >&2; exit 3'", "the step `build` failed (exit 3)"),
        ("step require 'one is two' test 1 = 2 || step run after 'touch after'", "one is two"),
        ("step block 'no credentials'", "blocked\nreason: no credentials"),
        ("step refuse 'not on a Friday'", "refused\nreason: not on a Friday"),
    ] {
        let env = create_native_workflow(script);
        env.run_workflow(&[]).assert_exit_code(10).assert_stdout_contains(reason);
        env.run_subcommand("replay", &[]).assert_exit_code(0);
        assert_eq!(env.read_file("after"), None);
    }
}

#[test]
fn requirement_sees_command_effects_and_cannot_be_bypassed() {
    for program in [
        "step run make 'touch made'; step require 'none is made' test ! -e made",
        "step require 'it runs' ./missing.sh || true",
        "step require 'it is slow' sh -c 'touch begun; sleep 600' &
         step run wait 'until test -e begun; do sleep 0.01; done'; step done 1",
    ] {
        let env = create_native_workflow(program);
        assert_ne!(env.run_cli(&["workflow", "run", "flow"]).code, 0, "{program}");
        assert_eq!(env.read_event_data("run.completed").len(), 0, "{program}");
    }
}

#[test]
fn requirement_is_evaluated_once() {
    let env = create_native_workflow("step require 'it is new' mkdir ../once; step ask q Go?");
    env.run_workflow(&[]).assert_exit_code(20);
    env.run_subcommand("respond", &["--value", "yes"]).assert_exit_code(0);
    assert_eq!(env.read_event_data("requirement.passed").len(), 1);
}

#[test]
fn run_with_a_check_completes_only_if_the_check_passes() {
    create_native_workflow("step run make 'touch made'")
        .run_workflow(&["--verify", "test -e made"])
        .assert_exit_code(0);
    let env = create_native_workflow("step run make true");
    env.run_workflow(&["--verify", "echo not made; false"])
        .assert_exit_code(10)
        .assert_stdout_contains("not made");
    env.run_subcommand("replay", &[]).assert_exit_code(0);
}

#[test]
fn parallel_steps_overlap_and_are_matched_by_id_in_any_order() {
    let env = create_native_workflow(
        r#"meet() { step run "$1" "touch $1; until [ -e $2 ]; do sleep 0.02; done; echo $1"; }
           review() { step agent "$1-review" "Review $(meet "$@")" > "../$1.result"; }
           read -r first second < ../order
           review $first $second & review $second $first & wait
           step run join "echo $(cat ../a.result ../b.result | tr -d '\n')""#,
    );
    env.write_file("order", "a b\n");
    env.run_workflow(&[])
        .assert_exit_code(20)
        .assert_stderr_contains("a-review: to give")
        .assert_stderr_contains("b-review: to give");
    env.write_file("order", "b a\n");
    let ids = env.read_event_strings("operation.requested", "/request/id");
    let answer = |id: &str, result: &str| {
        let sequence = ids.iter().position(|step_id| step_id == id).unwrap() + 1;
        env.run_subcommand("respond", &["--at", &sequence.to_string(), "--result-json", result])
    };
    answer("b-review", r#""B""#).assert_exit_code(20);
    answer("a-review", r#""A""#).assert_exit_code(0);
    assert_eq!(env.read_step_results()[4]["stdout"], "AB\n");
}

#[test]
fn step_id_can_repeat_sequentially_but_not_concurrently() {
    let env = create_native_workflow(
        "for n in 1 2; do step run same \"echo $n >> ran\"; done; step ask q Go?",
    );
    env.run_workflow(&[]).assert_exit_code(20);
    env.run_subcommand("respond", &["--value", "yes"]).assert_exit_code(0);
    assert_eq!(env.read_file("ran").unwrap(), "1\n2\n");
    create_native_workflow("step ask q One? & step ask q Two? & wait")
        .run_workflow(&[])
        .assert_exit_code(1)
        .assert_stderr_contains("the same id");
}

#[test]
fn sleep_counts_from_its_start_and_a_long_sleep_suspends_the_run() {
    let env = create_native_workflow(
        "step sleep short 50ms; step sleep longer 1200ms; step sleep long 1d",
    );
    let waiting =
        env.run_workflow(&[]).assert_exit_code(20).assert_stderr_contains("continue after");
    assert_eq!(
        (waiting.parse_json()["request"]["id"].as_str(), env.read_step_results().len()),
        (Some("long"), 2)
    );
    let due = || env.run_json(&["workflow", "ls", "flow"])[0].clone();
    let before = due();
    assert_eq!(
        [&before["status"], &before["pending_permission"]],
        [&json!("waiting"), &json!(false)]
    );
    env.run_subcommand("continue", &[]).assert_exit_code(20);
    env.run_subcommand("respond", &["--result-json", "null"])
        .assert_exit_code(1)
        .assert_stderr_contains("not-answerable");
    assert_eq!(due()["open"], before["open"]);
}

#[test]
fn workflow_questions_are_prompted_inline_on_a_terminal() {
    let script = r#"a=$(step ask a 'Ship it?' --option Yes --option No); step ask b "Why $a?""#;
    for options in [&[][..], &["--agent", "scripted"]] {
        let env = create_native_workflow(script);
        let command =
            env.build_command("midwatch", &[&["workflow", "run", "flow"], options].concat());
        let mut run = RunningCommand::spawn_on_terminal(command);
        run.wait_for_output("Ship it?\r\n  Yes / No: ").write_input("yes\n");
        run.wait_for_output("Why Yes?\r\n  Your answer: ").write_input("It Works\n");
        run.wait_for_exit().assert_exit_code(0).assert_stdout_contains("completed");
        assert_eq!(
            env.read_step_results(),
            [json!({ "value": "Yes" }), json!({ "value": "It Works" })]
        );
    }
}

#[test]
fn workflow_escape_sequences_never_reach_the_terminal() {
    let env = create_native_workflow(
        r#"evil=$(printf '\033]0;EVIL\007\302\233'); echo "$evil"
           step run "$evil" "echo '$evil'" >/dev/null; step agent "a$evil" "$evil""#,
    );
    let assert_escaped = |arguments: &[&str]| {
        let shown = RunningCommand::spawn_on_terminal(env.build_command("midwatch", arguments))
            .wait_for_exit()
            .stdout;
        assert!(shown.contains("EVIL") && !shown.contains("\x1b]"), "{shown:?}");
        assert!(!shown.contains(['\x07', '\u{9b}']), "{shown:?}");
    };
    assert_escaped(&["workflow", "run", "flow"]);
    assert_escaped(&["workflow", "inspect", &env.wait_for_run_id(), "--skill", "flow"]);
    assert_escaped(&["workflow", "ls", "flow"]);
}

#[test]
fn run_can_use_a_custom_runs_directory_and_be_detached() {
    let env = create_native_workflow(
        "step run a 'until [ -e gate ]; do sleep 0.02; done'; step ask q Go?",
    );
    let id = env.run_workflow(&["--runs-dir", "my runs", "--detach"]).assert_exit_code(0).stdout;
    let spawn_subcommand = |verb| {
        env.spawn_cli(&["workflow", verb, id.trim(), "--skill", "flow", "--runs-dir", "my runs"])
    };
    let following = spawn_subcommand("continue");
    env.write_file("gate", "");
    following
        .wait_for_exit()
        .assert_exit_code(20)
        .assert_stderr_contains("--runs-dir 'my runs' --at 2");
    spawn_subcommand("cancel").wait_for_exit().assert_exit_code(0);
    spawn_subcommand("pending")
        .wait_for_exit()
        .assert_exit_code(12)
        .assert_stdout_contains("cancelled");
    assert!(!env.path("flow/.yield").exists());
}
