//! A session's output on a terminal, in a pipe and as JSON.

use midwatch_testkit::RunningCommand;

use crate::{OPEN_SESSION_ARGS, ScriptedSession, with_agent_steps};

#[test]
fn permission_requests_are_prompted_inline_on_a_terminal() {
    let env =
        with_agent_steps("{ wait_for = 'gate' }, { run = 'touch yes' }, { run = 'touch no' }");
    let mut run =
        RunningCommand::spawn_on_terminal(env.build_command("midwatch", &OPEN_SESSION_ARGS));
    run.wait_for_output("s working").write_input("n\n");
    env.write_file("gate", "");
    run.wait_for_output("run touch yes\r\n  Allow it?").write_input("y\n");
    run.wait_for_output("run touch no\r\n  Allow it?").write_input("n\n");
    run.wait_for_exit().assert_exit_code(0).assert_stdout_contains("\x1b[32m✓ done");
    assert_eq!(env.run_shell("ls"), "gate\nyes\n");
}

#[test]
fn terminal_prompt_is_withdrawn_when_the_request_is_answered_elsewhere() {
    let env = with_agent_steps("{ run = 'true' }");
    let mut run =
        RunningCommand::spawn_on_terminal(env.build_command("midwatch", &OPEN_SESSION_ARGS));
    run.wait_for_output("Allow it?");
    env.run_cli(&["answer", &env.get_only_inbox_id(), "allow"]).assert_exit_code(0);
    run.wait_for_exit().assert_exit_code(0).assert_stdout_contains("closed elsewhere");
}

#[test]
fn piped_output_has_only_the_reply_on_stdout_and_no_styling() {
    let env = with_agent_steps(
        r#"{ think = "hm" }, { say = "Look" }, { say = "ing." }, { run = "true" }, { say = "Done." }"#,
    );
    let run = env.run_session(&["--allow", "true"]).assert_exit_code(0);
    assert_eq!(run.stdout, "Looking.\nDone.\n");
    let lines: Vec<_> = run.stderr.lines().collect();
    assert_eq!((lines.len(), lines[1]), (4, "  • run true"), "{lines:#?}");
    assert!(
        lines[3].starts_with("  next: midwatch send s_") && !run.stderr.contains(['\x1b', '\r'])
    );
}

#[test]
fn agent_escape_sequences_never_reach_the_terminal() {
    let escape_sequences = r"\u001b]0;EVIL\u0007\u009b2J\u202e";
    let env = with_agent_steps(&format!(
        r#"{{ say = "{escape_sequences}" }}, {{ run = "echo {escape_sequences}" }}"#
    ));
    env.run_session(&["--verify", r"printf '\033]0;EVIL\007'; false"]).assert_exit_code(20);
    let assert_escaped = |arguments: &[&str]| {
        let shown = RunningCommand::spawn_on_terminal(env.build_command("midwatch", arguments))
            .wait_for_exit()
            .stdout;
        assert!(shown.contains("EVIL"), "{shown}");
        assert!(
            !shown.contains("\x1b]") && !shown.contains(['\x07', '\u{9b}', '\u{202e}']),
            "{shown:?}"
        );
    };
    for arguments in [&["inbox"][..], &["status", "s"], &["await", "s"], &["logs", "s"]] {
        assert_escaped(arguments);
    }
    assert_escaped(&["answer", &env.get_only_inbox_id(), "deny"]);
}

#[test]
fn json_output_is_an_event_stream_that_ends_with_the_status() {
    let lines = with_agent_steps("{ say = 'hi' }")
        .run_session(&["--json"])
        .assert_exit_code(0)
        .parse_json_lines();
    let types: Vec<_> = lines.iter().map(|line| line["type"].as_str().unwrap()).collect();
    assert_eq!(types, ["turn.started", "agent.ready", "prompt", "text", "turn.ended", "status"]);
    let status = &lines[5];
    assert_eq!([&status["kind"], &status["status"], &status["phase"]], ["session", "done", "done"]);
    assert_eq!(status["pending_permission"], false);
}

#[test]
fn stalled_or_closed_output_pipe_does_not_block_or_end_the_turn() {
    // The text is over 1 MiB, which is more than a pipe buffers.
    let text = "a line of some length. ".repeat(15);
    let env = with_agent_steps(&format!("{{ stream = {{ chunks = 4000, text = '{text}' }} }}"));
    let open = OPEN_SESSION_ARGS.join(" ");
    let stalled = format!("midwatch {open} | (head -c 1 > begun; echo >> begun; sleep 600)");
    let _stalled = RunningCommand::spawn(&mut env.build_command("sh", &["-c", &stalled]));
    env.wait_for_file("begun");
    env.run_cli(&["await", "s"]).assert_exit_code(0);

    env.run_shell(&format!("midwatch {open} | head -c 1"));
    env.run_cli(&["await", "s"]).assert_exit_code(0);
}
