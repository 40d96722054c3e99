//! Turns that run with `--unattended`.

use serde_json::json;

use crate::{ScriptedSession, create_env, with_agent_script};

#[test]
fn unanswered_permission_request_is_denied_and_the_agent_is_prompted_to_continue() {
    let env = with_agent_script(
        r#"[[reply]]
           when = "go on with the task"
           steps = [{ run = "touch second" }, { say = "did without" }]
           [[reply]]
           steps = [{ run = "touch first" }]"#,
    );
    env.write_config_file("limits.answer = '50ms'");
    env.run_session(&["--unattended"])
        .assert_exit_code(0)
        .assert_stderr_contains("as nobody answered");
    let denied = &env.run_json(&["status", "s"])["result"]["denied"];
    assert_eq!(*denied, json!(["run touch first", "run touch second"]));
    assert_eq!(
        env.read_events("s", "permission.requested").len(),
        1,
        "later requests are denied without asking"
    );
    assert_eq!(
        (env.read_agent_text("s"), env.run_json(&["inbox"])),
        ("did without".into(), json!([]))
    );

    env.run_cli(&["send", "s", "a person is back"]).assert_exit_code(20);
}

#[test]
fn missing_program_or_failed_login_defers_an_unattended_turn_and_uses_no_attempt() {
    let env = create_env();
    let run = ["run", "go", "--agent", "codex", "--verify", "true", "--attempts", "1"];
    let mut unattended = env.spawn_cli(&[&run[..], &["--unattended"]].concat());
    unattended.wait_for_output("for a missing program");

    env.install_program(
        "codex-acp",
        r#"[ -e $HOME/login ] && exec midwatch scripted-agent
           read l; echo '{"jsonrpc":"2.0","id":1,"error":{"code":-32000,"message":"No key"}}'; read l"#,
    );
    env.run_cli(&["answer", &env.get_only_inbox_id(), "retry"]).assert_exit_code(0);
    unattended.wait_for_output("for a login");
    env.run_cli(&["inbox"]).assert_stdout_contains("codex login");
    env.run_cli(&run).assert_exit_code(10).assert_stderr_contains("[login_required]");

    env.write_file("../user/login", "");
    env.run_cli(&["answer", &env.get_only_inbox_id(), "retry"]).assert_exit_code(0);
    unattended.wait_for_exit().assert_exit_code(0);
}
