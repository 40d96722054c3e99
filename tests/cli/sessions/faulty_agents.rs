//! Agents that are missing, crash, hang or print invalid output.

use midwatch_testkit::{FinishedCommand, TestEnv};
use serde_json::json;

use crate::{SPAWN_ORPHAN_STEP, ScriptedSession, create_env, with_agent_script, with_agent_steps};

/// Runs one turn with the shell `script` as the agent, and `limits` as the config's `limits` table.
fn run_shell_agent(env: &TestEnv, script: &str, limits: &str) -> FinishedCommand {
    env.install_program("agent", script);
    env.write_config_file(&format!("providers.mine.command = ['agent']\nlimits = {{ {limits} }}"));
    env.run_cli(&["run", "go", "--agent", "mine", "--name", "s"])
}

#[test]
fn missing_agent_is_reported_with_a_hint_and_opens_no_session() {
    let env = create_env();
    let run = env.run_cli(&["run", "go", "--agent", "claude"]).assert_exit_code(1);
    run.assert_stderr_contains("`claude-agent-acp`")
        .assert_stderr_contains("midwatch init --install claude");
    env.run_cli(&["run", "go", "--agent", "clod"])
        .assert_exit_code(2)
        .assert_stderr_contains("claude, codex");
    env.run_cli(&["run", "go"]).assert_exit_code(1).assert_stderr_contains("midwatch init");
    assert_eq!(env.run_json(&["ls"]), json!([]));
}

#[test]
fn agent_that_exits_at_startup_is_reported_with_its_stderr() {
    let run = run_shell_agent(&create_env(), "echo bad option >&2; exit 7", "");
    run.assert_exit_code(10)
        .assert_stderr_contains("exited with code 7")
        .assert_stderr_contains("bad option");
}

#[test]
fn agent_that_never_responds_is_killed_at_the_start_timeout() {
    let env = create_env();
    let run = run_shell_agent(&env, "echo Usage: agent; exec sleep 600", "start = '1s'");
    run.assert_exit_code(10).assert_stderr_contains("did not start within 1s");
    env.wait_until_parked("s");
}

#[test]
fn agent_that_prints_only_non_acp_output_is_killed() {
    run_shell_agent(&create_env(), "yes nonsense", "")
        .assert_exit_code(10)
        .assert_stderr_contains("does not speak ACP");
}

#[test]
fn agent_with_an_unsupported_protocol_version_is_rejected() {
    let script =
        r#"read l; echo '{"jsonrpc":"2.0","id":1,"result":{"protocolVersion":2}}'; read l"#;
    run_shell_agent(&create_env(), script, "")
        .assert_exit_code(10)
        .assert_stderr_contains("speaks ACP version 2");
}

#[test]
fn agent_crash_fails_the_turn_keeps_its_text_and_leaks_no_process() {
    let env = with_agent_script(&format!(
        "[[reply]]\nwhen = 'go'\nsteps = [{SPAWN_ORPHAN_STEP}, {{ wait_for = 'gate' }}, {{ say = 'half' }}, {{ exit = 3 }}]"
    ));
    let run = env.spawn_session(&["--permissions", "approve-all", "--verify", "true"]);
    let orphan = env.wait_for_process("../orphan");
    env.write_file("gate", "");
    run.wait_for_exit().assert_exit_code(10).assert_stderr_contains("exited with code 3");
    assert!(!orphan.is_alive());
    env.run_cli(&["send", "s", " again"]).assert_exit_code(0);
    assert_eq!(env.read_agent_text("s"), "half again");
}

#[test]
fn agent_that_ignores_cancellation_is_killed() {
    let env =
        with_agent_steps(&format!("{SPAWN_ORPHAN_STEP}, {{ say = 'deaf' }}, {{ hang = '1h' }}"));
    env.write_config_file("limits.cancel = '100ms'");
    let mut run = env.spawn_session(&["--permissions", "approve-all"]);
    run.wait_for_output("deaf");
    let processes = ["../agent", "../orphan"].map(|file| env.wait_for_process(file));
    env.run_cli(&["cancel", "s"]).assert_exit_code(0);
    assert!(processes.iter().all(|process| !process.is_alive()));
    run.wait_for_exit().assert_exit_code(12).assert_stderr_contains("ignored the cancel");
}

#[test]
fn non_json_lines_and_unknown_messages_do_not_fail_the_turn() {
    let env = with_agent_steps(
        r#"{ say = "a" }, { print = "debug: here" }, { say = "b" }, { print = "[1, 2]" },
           { print = '{"jsonrpc":"2.0","id":1,"method":"fs/write_text_file","params":{}}' },
           { print = '{"jsonrpc":"2.0","method":"session/update","params":{"update":{"sessionUpdate":"new"}}}' },
           { print = '{"jsonrpc":"2.0","id":99,"result":{"stopReason":"end_turn"}}' }, { say = "c" }"#,
    );
    env.run_session(&[]).assert_exit_code(0).assert_stderr_contains("not ACP: debug: here");
    assert_eq!(env.read_agent_text("s"), "abc");
}

/// Returns the script of an agent that replies with one chunk of `bytes` bytes.
fn build_large_reply_script(bytes: usize) -> String {
    format!(
        r#"reply() {{ echo '{{"jsonrpc":"2.0","id":'$1',"result":'$2'}}'; }}
           read l; reply 1 '{{"protocolVersion":1}}'; read l; reply 2 '{{"sessionId":"c"}}'; read l
           printf %s '{{"jsonrpc":"2.0","method":"session/update","params":{{"sessionId":"c","update":'
           printf %s '{{"sessionUpdate":"agent_message_chunk","content":{{"type":"text","text":"'
           head -c {bytes} /dev/zero | tr '\0' x; echo '"}}}}}}}}'
           reply 3 '{{"stopReason":"end_turn"}}'; read l"#
    )
}

#[test]
fn agent_message_of_20_mb_is_delivered_and_one_over_the_limit_is_rejected() {
    let run = run_shell_agent(&create_env(), &build_large_reply_script(20_000_000), "")
        .assert_exit_code(0);
    assert_eq!(run.stdout.len(), 20_000_001);
    run_shell_agent(&create_env(), &build_large_reply_script(40_000_000), "")
        .assert_exit_code(10)
        .assert_stderr_contains("limit of 32 MiB");
}

#[test]
fn model_error_fails_the_turn_even_if_the_check_would_pass() {
    let error_update = r#"{"jsonrpc":"2.0","method":"session/update","params":{"sessionId":"c","update":{"sessionUpdate":"session_info_update","_meta":{"codex":{"threadStatus":{"type":"systemError"}}}}}}"#;
    for steps in [
        format!("{{ print = '{error_update}' }}, {{ say = 'HTTP 400' }}"),
        "{ fail = 'HTTP 400' }".into(),
    ] {
        with_agent_steps(&steps)
            .run_session(&["--verify", "true"])
            .assert_exit_code(10)
            .assert_stderr_contains("the agent failed: HTTP 400");
    }
}

#[test]
fn failed_login_fails_the_turn_immediately_with_a_hint() {
    let env = create_env();
    env.install_program(
        "codex-acp",
        r#"read l; echo '{"jsonrpc":"2.0","id":1,"result":{"protocolVersion":1}}'; read l
           echo '{"jsonrpc":"2.0","id":2,"error":{"code":-32000,"message":"No key"}}'; read l"#,
    );
    env.run_cli(&["run", "go"])
        .assert_exit_code(10)
        .assert_stderr_contains("[login_required]")
        .assert_stderr_contains("codex login");
    env.run_cli(&["doctor", "--login"]).assert_exit_code(1).assert_stdout_contains("codex login");
}
