//! Behavior that ACP allows but that the built-in agents rarely show. Each agent here is a shell
//! script.

use midwatch_testkit::{FinishedCommand, TestEnv, wait_until};
use serde_json::{Value, json};

/// Shell functions for a mock agent. `hear` reads and records a message from Midwatch, `reply` does
/// that and responds to it, and `update` sends a `session/update` notification.
const AGENT_PRELUDE: &str = r#"
hear() { read -r line; printf '%s\n' "$line" >> ../heard; }
say() { printf '{"jsonrpc":"2.0",%s}\n' "$1"; }
reply() { hear; id=${line#*'"id":'}; say '"id":'"${id%%,*},$1"; }
update() { say '"method":"session/update","params":{"sessionId":"c","update":{"sessionUpdate":'"$1"'}}'; }
end() { say '"id":'"$1"',"result":{"stopReason":"end_turn"}'; }
reply '"result":{"protocolVersion":1}'"#;

const REPLY_NEW_SESSION: &str = r#"reply '"result":{"sessionId":"c"}'"#;

fn run_mock_agent(script: &str, provider: &str, options: &[&str]) -> (TestEnv, FinishedCommand) {
    let env = crate::create_env();
    env.install_program("agent", &format!("{AGENT_PRELUDE}\n{script}\nhear"));
    env.write_config_file(&format!("[providers.mine]\ncommand = ['agent']\n{provider}"));
    let run = env.run_cli(&[&["run", "go", "--agent", "mine", "--name", "s"], options].concat());
    (env, run)
}

fn read_received_messages(env: &TestEnv) -> Vec<Value> {
    env.read_file("../heard")
        .unwrap()
        .lines()
        .filter_map(|line| serde_json::from_str(line).ok())
        .collect()
}

#[test]
fn model_is_set_with_the_config_option_id_that_the_agent_advertises() {
    let option = json!({
        "id": "brain", "name": "Brain", "category": "model", "type": "select", "currentValue": "a", "options": [],
    });
    let script = format!(
        r#"reply '"result":{{"sessionId":"c","configOptions":[{option}]}}'
           reply '"result":null'; hear; end 4"#
    );
    let (env, run) = run_mock_agent(&script, "", &["--model", "b"]);
    run.assert_exit_code(0);
    assert_eq!(
        read_received_messages(&env)[2]["params"],
        json!({ "sessionId": "c", "configId": "brain", "value": "b" })
    );
}

#[test]
fn mode_changed_by_the_agent_is_restored_before_the_next_prompt() {
    let script = format!(
        r#"{REPLY_NEW_SESSION}; reply '"result":{{}}'; hear
           update '"current_mode_update","currentModeId":"free"'; end 4
           reply '"result":{{"stopReason":"end_turn"}}'; hear; end 6"#
    );
    let (env, run) = run_mock_agent(&script, "mode = 'ask'", &[]);
    run.assert_exit_code(0);
    env.run_cli(&["send", "s", "again"]).assert_exit_code(0);
    assert_eq!(read_received_messages(&env)[4]["params"]["modeId"], "ask");
}

#[test]
fn agent_messages_are_separated_by_id_and_non_usd_cost_is_ignored() {
    let script = format!(
        r#"{REPLY_NEW_SESSION}; hear
           for part in 1:a 1:b 2:c; do
             update '"agent_message_chunk","messageId":"'${{part%:*}}'","content":{{"type":"text","text":"'${{part#*:}}'"}}'
           done
           update '"usage_update","used":1,"size":9,"cost":{{"amount":40,"currency":"credits"}}'; end 3"#
    );
    let (env, run) = run_mock_agent(&script, "", &[]);
    run.assert_exit_code(0);
    assert_eq!(env.read_agent_text("s"), "ab\n\nc");
    let day = &env.run_json(&["usage"])[0];
    assert_eq!((&day["turns"], &day["cost"]), (&json!(1), &json!(0.0)));
}

#[test]
fn tool_call_keeps_its_title_after_a_permission_request_with_only_its_id() {
    let script = format!(
        r#"{REPLY_NEW_SESSION}; hear; update '"tool_call","toolCallId":"t","title":"Look it up","kind":"fetch"'
           say '"id":"q","method":"session/request_permission","params":{{"sessionId":"c","toolCall":{{"toolCallId":"t"}},"options":[{{"optionId":"y","name":"Yes","kind":"allow_once"}}]}}'
           hear; update '"tool_call_update","toolCallId":"t","status":"completed"'; end 3"#
    );
    let (env, run) = run_mock_agent(&script, "", &["--permissions", "approve-all"]);
    run.assert_exit_code(0);
    assert!(env.read_events("s", "tool.ended")[0].to_string().contains("Look it up"));
}

#[test]
fn conversation_that_the_agent_lost_is_not_prompted_again() {
    let script =
        format!(r#"{REPLY_NEW_SESSION}; reply '"error":{{"code":-32002,"message":"No session"}}'"#);
    let (env, run) = run_mock_agent(&script, "", &[]);
    run.assert_exit_code(10).assert_stderr_contains("No session");
    env.run_cli(&["send", "s", "again"])
        .assert_exit_code(10)
        .assert_stderr_contains("[reload_failed]");
}

#[test]
fn request_with_null_id_is_answered_and_malformed_error_fails_the_turn() {
    let script = format!(
        r#"{REPLY_NEW_SESSION}; hear; say '"id":null,"method":"_own/question"'; hear; say '"id":3,"error":"out of ink"'"#
    );
    let (env, run) = run_mock_agent(&script, "", &[]);
    run.assert_exit_code(10)
        .assert_stderr_contains("[agent_error]")
        .assert_stderr_contains("out of ink");
    assert_eq!(read_received_messages(&env)[3]["error"]["code"], -32601);
}

#[test]
fn cost_that_is_reported_between_turns_is_counted_once() {
    let script = format!(
        r#"{REPLY_NEW_SESSION}; hear; end 3
           until [ -e ../gate ]; do sleep 0.02; done
           update '"usage_update","used":1,"size":9,"cost":{{"amount":2,"currency":"USD"}}'; hear; end 4"#
    );
    let (env, run) = run_mock_agent(&script, "", &[]);
    run.assert_exit_code(0);
    env.write_file("../gate", "");
    let get_day = || env.run_json(&["usage"])[0].take();
    wait_until("the cost", || (get_day()["cost"] == 2.0).then_some(()));
    env.run_cli(&["send", "s", "again"]).assert_exit_code(0);
    let day = get_day();
    assert_eq!((&day["cost"], &day["turns"]), (&json!(2.0), &json!(2)));
}
