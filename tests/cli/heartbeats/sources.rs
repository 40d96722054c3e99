//! Heartbeat tools for agents, wakes caused by notifications, and the heartbeat API.

use midwatch_api::heartbeat::{ListHealth, ListHeartbeats, ListSnapshots, ListWakeStates};
use midwatch_api::ops::Operation;
use midwatch_client::Client;
use midwatch_testkit::{TestEnv, wait_until};
use serde_json::{Value, json};

use super::{
    HeartbeatEnv, POLICY_PATH, QUIET_REPLY_STEP, format_window, with_wake_script, with_wake_steps,
};

fn call_operation<O: Operation>(env: &TestEnv, request: Value) -> Value {
    let mut client = Client::connect(&env.path("../home/run/daemon.sock")).unwrap();
    json!(client.call(&serde_json::from_value::<O>(request).unwrap()).unwrap())
}

/// Returns the output of each tool call of the session `s`.
fn read_tool_outputs(env: &TestEnv) -> Vec<String> {
    env.read_events("s", "tool.ended")
        .iter()
        .map(|event| event["output"].as_str().unwrap().to_owned())
        .collect()
}

#[test]
fn agent_can_read_its_policy_and_request_a_wake_but_needs_approval_to_change_it() {
    let env = with_wake_steps("Old words.", QUIET_REPLY_STEP);
    env.write_file("../home/agents/peer.md", "---\nprovider: scripted\n---");
    env.write_file("../home/agents/peer/HEARTBEAT.md", "Look.");
    env.run_cli(&["run", "go", "--agent", "peer"]).assert_exit_code(0);
    let digest = env.run_json(&["heartbeat", "show", "watch"])["digest"].clone();
    let script = format!(
        r#"[[reply]]
        when = "go"
        steps = [
          {{ mcp = {{ tool = "heartbeat_show" }} }},
          {{ mcp = {{ tool = "heartbeat_show", with = {{ agent = "peer" }} }} }},
          {{ mcp = {{ tool = "heartbeat_wake" }} }},
          {{ mcp = {{ tool = "heartbeat_wake", with = {{ agent = "peer" }} }} }},
          {{ mcp = {{ tool = "heartbeat_propose", with = {{ body = "---\ncron: 1\n---", expect = {digest} }} }} }},
          {{ run = 'echo Draft. | midwatch heartbeat put watch - --expect {digest}' }},
          {{ mcp = {{ tool = "heartbeat_propose", with = {{ body = "New words.", expect = {digest} }} }} }},
        ]"#
    );
    env.write_file("../script.toml", script);
    env.open_watch_session(&["--permissions", "approve-all"]);
    let expected = [
        "Old words.",
        "sees no other policy",
        "session_prompt_active",
        "wake_sent",
        "cannot set `cron`",
        "nothing has changed yet",
        "proposed",
    ];
    let outputs = read_tool_outputs(&env);
    assert!(
        outputs.len() == 7
            && outputs.iter().zip(expected).all(|(output, text)| output.contains(text)),
        "{outputs:#?}"
    );
    assert_eq!(env.read_file(POLICY_PATH).unwrap(), "Old words.");

    let proposal = || {
        let inbox = env.run_json(&["inbox"]);
        let found: Vec<_> = inbox
            .as_array()
            .unwrap()
            .iter()
            .filter(|item| item["kind"] == "policy_change")
            .collect();
        assert!(
            found.len() == 1 && found[0]["summary"].as_str().unwrap().ends_with("New words."),
            "{inbox:#}"
        );
        found[0]["id"].as_str().unwrap().to_owned()
    };
    env.replace_policy("Newer words.");
    env.run_cli(&["answer", &proposal(), "allow"])
        .assert_exit_code(1)
        .assert_stderr_contains("[conflict]");
    env.replace_policy("Old words.");
    env.run_cli(&["answer", &proposal(), "allow"]).assert_exit_code(0);
    assert_eq!(env.read_file(POLICY_PATH).unwrap(), "New words.");
    let actor = json!({ "id": env.run_json(&["status", "s"])["id"], "kind": "agent" });
    assert_eq!(env.run_json(&["heartbeat", "history", "watch"])[0]["actor"], actor);
}

#[test]
fn mcp_client_needs_approval_to_change_a_policy() {
    let env = with_wake_steps("Old words.", QUIET_REPLY_STEP);
    let expect = env.run_json(&["heartbeat", "show", "watch"])["digest"].clone();
    for (answer, expected_policy) in [("deny", Some("Old words.".to_owned())), ("allow", None)] {
        let client = json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": { "name": "test", "version": "1" } });
        let tool = json!({ "name": "heartbeat_propose", "arguments": { "agent": "watch", "expect": expect } });
        let mut server = env.spawn_cli(&["mcp"]);
        server.write_input(&format!(
            "{}\n",
            json!({ "jsonrpc": "2.0", "id": 1, "method": "initialize", "params": client })
        ));
        server
            .wait_for_output("serverInfo")
            .write_input("{\"jsonrpc\":\"2.0\",\"method\":\"notifications/initialized\"}\n");
        server.write_input(&format!(
            "{}\n",
            json!({ "jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": tool })
        ));
        server.wait_for_output("proposed");
        server.wait_for_exit();
        env.run_cli(&["inbox"]).assert_stdout_contains("asks to remove the wake policy of watch");
        env.run_cli(&["answer", &env.get_only_inbox_id(), answer]).assert_exit_code(0);
        assert_eq!(env.read_file(POLICY_PATH), expected_policy);
    }
    assert_eq!(env.run_json(&["heartbeat", "history", "watch"])[0]["actor"]["kind"], "extension");
}

const SPAWN_CHILD_SCRIPT: &str = r#"[[reply]]
    when = "has finished"
    steps = [{ say = "HEARTBEAT_OK" }]
    [[reply]]
    when = "go"
    steps = [{ mcp = { tool = "spawn", with = { agent = "scripted", role = "helper", prompt = "the herring", ttl = "1h" } } }]"#;

#[test]
fn child_notification_waits_for_active_hours_and_arrives_as_a_wake() {
    let hours = |offset_hours| {
        format!("---\npreferences: {{active_hours: {}}}\n---\nLook.", format_window(offset_hours))
    };
    let env = with_wake_script(&hours(3), SPAWN_CHILD_SCRIPT);
    env.open_watch_session(&["--tools", "--permissions", "approve-all"]);
    let reentries =
        |reason| env.list_decisions(&["--source", "harness_reentry", "--reason", reason]);
    wait_until("the notification", || reentries("quiet_window").pop());
    env.ensure_daemon().kill();
    assert_eq!(env.run_json(&["status", "s"])["turn"], 1);

    env.replace_policy(&hours(-1));
    let sent = wait_until("the wake", || reentries("wake_sent").pop());
    assert_eq!(sent["child_session_id"], env.run_json(&["ls"])[0]["id"]);
    assert!(
        matches!(&env.list_wake_prompts()[..], [only] if only.contains("the herring") && only.contains("Look."))
    );
}

#[test]
fn child_notification_is_a_plain_prompt_when_no_policy_is_active() {
    let env = with_wake_script(
        &format!("---\npreferences: {{active_hours: {}}}\n---\nLook.", format_window(3)),
        SPAWN_CHILD_SCRIPT,
    );
    env.open_watch_session(&["--tools", "--permissions", "approve-all"]);
    wait_until("the notification", || env.list_decisions(&["--reason", "quiet_window"]).pop());
    env.replace_policy("---\nenabled: false\n---\nLook.");
    let notification =
        wait_until("the prompt", || env.read_events("s", "turn.queued").get(1).cloned());
    assert!(
        notification["prompt"].as_str().unwrap().contains("the herring")
            && env.list_wake_prompts().is_empty()
    );
}

const INIT_REPOSITORY: &str =
    "git init -q; git -c user.name=t -c user.email=t@t.invalid commit -qm first --allow-empty";
const TASK_AGENT_SCRIPT: &str = "[[reply]]\nwhen = 'News from'\nsteps = [{ say = 'HEARTBEAT_OK' }]\n\
                       [[reply]]\nwhen = 'Mend it'\nsteps = [{ write = { path = 'mended', text = 'x' } }]";

#[test]
fn queued_task_run_wakes_an_idle_session_when_active_hours_start() {
    let hours = |offset_hours| {
        format!("---\npreferences: {{active_hours: {}}}\n---\nLook.", format_window(offset_hours))
    };
    let claim = "[[reply]]\nwhen = 'waiting for someone to claim'\ntimes = 1\nsteps = [{ mcp = { tool = 'run_claim_next' } }]";
    let env = with_wake_script(&hours(3), &format!("{claim}\n{TASK_AGENT_SCRIPT}"));
    env.run_shell(INIT_REPOSITORY);
    env.replace_config("agents.watch.wake_if = 'false'");
    env.open_watch_session(&["--tools"]);
    let task = env
        .run_cli(&["task", "add", "Mend it", "--unassigned"])
        .assert_exit_code(0)
        .stdout
        .trim()
        .to_owned();
    assert_eq!(env.wait_for_decisions("quiet_window", 1)["task_id"], task);
    assert_eq!(env.run_json(&["status", "s"])["turn"], 1);

    env.replace_policy(&hours(-1));
    env.run_cli(&["await", &task]).assert_exit_code(0);
    assert!(env.wait_for_decisions("wake_sent", 1)["run_id"].as_str().unwrap().starts_with(&task));
}

#[test]
fn wake_with_tools_can_delegate_edits_to_a_task_but_not_to_a_child_session() {
    let steps = "{ mcp = { tool = 'spawn', with = { agent = 'scripted', prompt = 'x', ttl = '1h', permissions = 'approve-edits' } } }, \
                 { mcp = { tool = 'task_create', with = { title = 'Mend it' } } }";
    let env = with_wake_script(
        "Look.",
        &format!("[[reply]]\nwhen = 'asked for a wake'\nsteps = [{steps}]\n{TASK_AGENT_SCRIPT}"),
    );
    env.run_shell(INIT_REPOSITORY);
    env.open_watch_session(&["--tools"]);
    assert_eq!(env.request_wake(&[]), "sent wake_sent");
    let notification = wait_until("the notification", || {
        env.list_decisions(&["--source", "harness_reentry", "--result", "sent"]).pop()
    });
    assert!(read_tool_outputs(&env)[0].contains("wider_permissions"));
    let task = env.run_json(&["task", "show", notification["task_id"].as_str().unwrap()]);
    assert_eq!((&task["status"], env.read_file("mended")), (&json!("completed"), None));
}

#[test]
fn heartbeat_api_lists_each_policy_with_its_active_hours_and_wakes() {
    let env = with_wake_steps(
        &format!("---\npreferences: {{active_hours: {}}}\n---\nLook.", format_window(-1)),
        QUIET_REPLY_STEP,
    );
    env.run_cli(&["agents", "new", "later"]).assert_exit_code(0);
    env.run_cli(&["run", "no policy", "--agent", "scripted"]).assert_exit_code(0);
    for _ in 0..2 {
        env.open_watch_session(&[]);
        assert_eq!(env.request_wake(&[]), "sent wake_sent");
        env.run_cli(&["await", "s"]).assert_exit_code(0);
    }
    let session = env.run_json(&["status", "s"])["id"].clone();
    let all = call_operation::<ListHeartbeats>(&env, json!({ "folder": env.path("") }));
    let [later, watch] = &all.as_array().unwrap()[..] else { panic!("{all:#}") };
    assert_eq!([&later["agent"], &later["blocked_by"]], ["later", "heartbeat_empty"]);
    assert_eq!(
        (&watch["wake_state"]["session_id"], watch["allowed"].as_array().unwrap().len()),
        (&session, 15)
    );
    assert_eq!([&watch["wakes"][0]["reply"], &watch["wakes"][1]["reply"]], ["quiet", "quiet"]);
    assert_eq!(call_operation::<ListHeartbeats>(&env, json!({ "before": session })), json!([]));

    let count = |list: Value| list.as_array().unwrap().len();
    assert_eq!(count(call_operation::<ListWakeStates>(&env, json!({ "reason": "wake_sent" }))), 2);
    assert_eq!(
        count(call_operation::<ListWakeStates>(
            &env,
            json!({ "agent": "watch", "before": session })
        )),
        1
    );
    assert_eq!(
        count(call_operation::<ListHealth>(&env, json!({ "eligible": true, "before": session }))),
        2
    );
    assert_eq!(count(call_operation::<ListHealth>(&env, json!({ "state": "stopped" }))), 0);
    let snapshots = call_operation::<ListSnapshots>(&env, json!({ "digest": watch["digest"] }));
    assert_eq!(
        (count(snapshots.clone()), &snapshots[0]["snapshot_id"]),
        (1, &watch["snapshot_id"])
    );
}
