//! The `await` command, and the resolution of run ids and names.

use crate::{ScriptedSession, with_agent_script, with_agent_steps};

const GATED_SCRIPT: &str = r#"
[[reply]]
when = "second"
steps = [{ wait_for = "second" }, { fail = "boom" }]
[[reply]]
when = "go"
steps = [{ wait_for = "first" }, { say = "one" }]"#;

#[test]
fn await_ignores_a_turn_that_is_queued_later() {
    let env = with_agent_script(GATED_SCRIPT);
    env.run_session(&["--detach"]).assert_exit_code(0);
    let mut waiting = env.spawn_cli(&["await", "s", "--print-output"]);
    waiting.wait_for_output("running");
    env.run_cli(&["send", "s", "second", "--detach"]).assert_exit_code(0);
    env.write_file("first", "");
    assert_eq!(waiting.wait_for_exit().assert_exit_code(0).stdout, "one\n");
}

#[test]
fn await_does_not_return_when_an_earlier_turn_ends() {
    let env = with_agent_script(GATED_SCRIPT);
    env.run_session(&["--detach"]).assert_exit_code(0);
    env.run_cli(&["send", "s", "second", "--detach"]).assert_exit_code(0);
    let mut waiting = env.spawn_cli(&["await", "s"]);
    waiting.wait_for_output("queued behind");
    env.write_file("first", "");
    waiting.wait_for_output("running: working");
    env.write_file("second", "");
    waiting.wait_for_exit().assert_exit_code(10).assert_stdout_contains("boom");
}

#[test]
fn await_timeout_does_not_affect_the_run() {
    let env = with_agent_script(GATED_SCRIPT);
    env.run_session(&["--detach"]).assert_exit_code(0);
    env.run_cli(&["await", "s", "--timeout", "50ms"]).assert_exit_code(124);
    env.write_file("first", "");
    env.run_cli(&["await", "s"]).assert_exit_code(0);
    env.run_cli(&["await", "s", "--timeout", "0"]).assert_exit_code(0);
}

#[test]
fn await_until_done_reports_each_permission_request_once_and_keeps_waiting() {
    let env = with_agent_steps("{ run = 'echo one' }, { run = 'echo two' }");
    env.run_session(&[]).assert_exit_code(20);
    env.run_cli(&["await", "s"]).assert_exit_code(20).assert_stderr_contains("run echo one");
    let mut waiting = env.spawn_cli(&["await", "s", "--until", "done"]);
    for command in ["run echo one", "run echo two"] {
        waiting.wait_for_output(command);
        env.run_cli(&["answer", &env.get_only_inbox_id(), "allow"]).assert_exit_code(0);
    }
    assert_eq!(waiting.wait_for_exit().assert_exit_code(0).stderr.matches("asks to").count(), 2);
}

#[test]
fn await_waits_for_all_or_any_of_several_runs() {
    let env = with_agent_script(GATED_SCRIPT);
    env.run_session(&["--detach"]).assert_exit_code(0);
    let other =
        ["run", "second", "-a", "scripted", "--script", "../script.toml", "--name", "t", "-d"];
    env.run_cli(&other).assert_exit_code(0);
    let all = env.spawn_cli(&["await", "s", "t", "--json"]);
    env.write_file("first", "");
    env.run_cli(&["await", "s", "t", "--any"]).assert_exit_code(0);
    env.write_file("second", "");
    let lines = all.wait_for_exit().assert_exit_code(10).parse_json_lines();
    let ended = lines.iter().filter(|line| !line["result"].is_null());
    let mut statuses: Vec<_> = ended.map(|line| line["status"].as_str().unwrap()).collect();
    statuses.sort_unstable();
    assert_eq!(statuses, ["done", "failed"]);
}

#[test]
fn exact_id_takes_precedence_over_a_name_and_a_name_resolves_to_the_newest_session() {
    let env = with_agent_script("");
    let open = |name: &str| {
        env.run_json(&["run", "x", "-a", "scripted", "-d", "--name", name])["id"].clone()
    };
    let (first, second) = (open("twin"), open("twin"));
    open(first.as_str().unwrap());
    assert_eq!(env.run_json(&["status", first.as_str().unwrap()])["id"], first);
    let by_name =
        env.run_cli(&["status", "twin", "--json"]).assert_stderr_contains("using the newest");
    assert_eq!(by_name.parse_json()["id"], second);
    env.run_cli(&["await", "s_"]).assert_exit_code(2).assert_stderr_contains("ambiguous_id");
}

#[test]
fn unknown_id_is_a_usage_error() {
    let env = with_agent_script("");
    env.run_session(&[]).assert_exit_code(0);
    for command in ["await", "status", "logs", "cancel", "stop", "takeover"] {
        for id in ["nope", "", "../..", "s_0123456789"] {
            let error = env
                .run_cli(&[command, id, "--json"])
                .assert_exit_code(2)
                .assert_stdout_contains("there is no session");
            assert_eq!(error.parse_json()["error"]["code"], "unknown_id");
        }
    }
    env.run_cli(&["send", "nope", "x"]).assert_exit_code(2);
    env.run_cli(&["answer", "nope", "allow"]).assert_exit_code(2);
}
