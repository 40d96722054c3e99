//! A turn's time limits, and provider backoff after a rate limit or usage limit.

use std::time::Duration;

use serde_json::json;

use crate::timeouts::run_with_increasing_timeout;
use crate::{ScriptedSession, with_agent_script, with_agent_steps};

#[test]
fn turn_without_output_is_cancelled_as_stalled() {
    let env = with_agent_steps("{ sleep = '1h' }");
    env.write_config_file("limits.stall = '100ms'");
    env.run_session(&[]).assert_exit_code(11).assert_stderr_contains("[stalled]");
    assert_eq!(env.run_json(&["status", "s"])["status"], "timeout");
    assert_eq!(env.run_json(&["inbox"])[0]["kind"], "notice");
}

#[test]
fn tool_call_without_output_has_its_own_timeout() {
    let env = with_agent_steps("{ run = 'sleep 600' }");
    env.write_config_file("limits.tool = '100ms'");
    env.run_session(&["--permissions", "approve-all"])
        .assert_exit_code(11)
        .assert_stderr_contains("a tool call was silent");
}

#[test]
fn turn_timeout_also_applies_during_the_check() {
    with_agent_steps("{ sleep = '1h' }")
        .run_session(&["--timeout", "300ms"])
        .assert_exit_code(11)
        .assert_stderr_contains("[time_limit]");
    with_agent_steps("")
        .run_session(&["--timeout", "1s", "--verify", "sleep 600"])
        .assert_exit_code(11);
}

#[test]
fn waiting_for_a_permission_answer_counts_toward_no_timeout() {
    run_with_increasing_timeout(|seconds| {
        let env = with_agent_steps("{ run = 'true' }");
        env.write_config_file(&format!(
            "limits = {{ stall = '{seconds}s', tool = '{seconds}s', turn = '{seconds}s' }}"
        ));
        let run = env.run_session(&[]);
        if run.code == 11 {
            return false;
        }
        run.assert_exit_code(20);
        let wait = format!("{}ms", seconds * 1000 + 500);
        env.run_cli(&["await", "s", "--until", "done", "--timeout", &wait]).assert_exit_code(124);
        env.run_cli(&["answer", &env.get_only_inbox_id(), "allow"]).assert_exit_code(0);
        let awaited = env.run_cli(&["await", "s"]);
        if awaited.code == 11 {
            return false;
        }
        awaited.assert_exit_code(0);
        true
    });
}

fn build_fail_once_script(message: &str) -> String {
    format!("[[reply]]\nwhen = 'go'\ntimes = 1\nsteps = [{{ fail = '{message}' }}]")
}

#[test]
fn rate_limit_uses_no_attempt_and_the_turn_resumes_at_the_reset_time() {
    let env = with_agent_script(&build_fail_once_script("Rate limit reached. Try again in 30m."));
    let mut run = env.spawn_session(&["--verify", "true", "--attempts", "1"]);
    run.wait_for_output("for a usage limit");
    env.set_clock_offset(Duration::from_mins(30));
    // A request makes the daemon read the clock.
    env.run_cli(&["await", "s"]).assert_exit_code(0);
    run.wait_for_exit().assert_exit_code(0).assert_stderr_contains("for a usage limit");
    assert_eq!(env.run_json(&["status", "s"])["attempt"], 1);
    assert_eq!(env.run_json(&["inbox"]), json!([]));
}

#[test]
fn usage_limit_defers_all_turns_of_its_provider_and_no_other() {
    let env = with_agent_script(&build_fail_once_script("Usage limit reached. Try again in 5h."));
    env.write_config_file("providers.other.command = ['midwatch', 'scripted-agent']");
    env.run_cli(&["run", "x", "-a", "scripted", "--name", "live"]).assert_exit_code(0);
    let mut first = env.spawn_session(&[]);
    first.wait_for_output("for a usage limit");
    assert_eq!(env.run_json(&["status", "s"])["status"], "waiting");

    env.run_cli(&["daemon", "restart"]).assert_exit_code(0);
    let mut new = env.spawn_cli(&["run", "x", "-a", "scripted", "--name", "new"]);
    let mut live = env.spawn_cli(&["send", "live", "y"]);
    new.wait_for_output("for a usage limit");
    live.wait_for_output("for a usage limit");
    assert_eq!(env.read_events("new", "prompt"), [] as [serde_json::Value; 0]);
    assert_eq!(env.read_agent_text("live"), "x");
    env.run_cli(&["run", "x", "-a", "other"]).assert_exit_code(0);

    env.run_cli(&["answer", &env.get_only_inbox_id(), "retry"]).assert_exit_code(0);
    for deferred in [first, new, live] {
        deferred.wait_for_exit().assert_exit_code(0);
    }
}

#[test]
fn persistent_usage_limit_fails_the_turn_after_the_maximum_backoffs() {
    let env = with_agent_steps("{ fail = 'Too many requests' }");
    env.write_config_file("limits = { backoff = '10ms', holds = 2 }");
    env.run_session(&[]).assert_exit_code(10).assert_stderr_contains("[usage_limit]");
    assert_eq!(env.read_events("s", "prompt").len(), 3);
}

#[test]
fn turn_can_be_cancelled_during_provider_backoff() {
    let env = with_agent_steps("{ fail = 'Too many requests' }");
    let mut run = env.spawn_session(&[]);
    run.wait_for_output("for a usage limit").interrupt();
    run.wait_for_exit().assert_exit_code(12);
}
