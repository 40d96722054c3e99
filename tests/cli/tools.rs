//! The MCP servers: `midwatch mcp` for the user, and the one that a worker serves to its session.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use midwatch_scripted::McpClient;
use midwatch_testkit::{TestEnv, wait_until};
use serde_json::{Value, json};

use crate::timeouts::run_with_increasing_timeout;
use crate::{SPAWN_ORPHAN_STEP, ScriptedSession, with_agent_script, with_agent_steps};

/// An MCP client that panics on an unexpected result.
pub struct ToolClient(pub McpClient);

impl ToolClient {
    pub fn connect_as_user(env: &TestEnv) -> Self {
        Self(McpClient::start(&mut env.build_command("midwatch", &["mcp"])).unwrap())
    }

    /// Connects through the relay that the agent of the live `session` starts.
    pub fn connect_as_session(env: &TestEnv, session: &str) -> Self {
        let status = env.run_json(&["status", session]);
        let socket = env.path(&format!("../home/run/{}.mcp", expect_str(&status["id"])));
        // The socket file exists shortly before the worker listens on it.
        wait_until("the relay's socket", || UnixStream::connect(&socket).ok());
        let mut relay = env.build_command("midwatch", &["__relay", socket.to_str().unwrap()]);
        Self(McpClient::start(&mut relay).unwrap())
    }

    pub fn list_tool_names(&mut self) -> Vec<String> {
        self.0
            .list_tools()
            .unwrap()
            .iter()
            .map(|tool| expect_str(&tool["name"]).to_owned())
            .collect()
    }

    #[track_caller]
    #[expect(clippy::needless_pass_by_value, reason = "every caller has a literal")]
    pub fn call_tool(&mut self, tool: &str, arguments: Value) -> Value {
        serde_json::from_str(&self.0.call_tool(tool, &arguments).unwrap().unwrap()).unwrap()
    }

    /// Asserts that calling `tool` fails with the error `code`, and returns the error message.
    #[track_caller]
    #[expect(clippy::needless_pass_by_value, reason = "every caller has a literal")]
    pub fn assert_call_fails(&mut self, code: &str, tool: &str, arguments: Value) -> String {
        let error = self.0.call_tool(tool, &arguments).unwrap().unwrap_err();
        assert!(error.starts_with(&format!("error[{code}]")), "{error}");
        error
    }
}

#[track_caller]
pub fn expect_str(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}

/// Waits for a prompt to `session` that contains `expected`, and returns the prompt.
#[track_caller]
pub fn wait_for_prompt(env: &TestEnv, session: &str, expected: &str) -> String {
    wait_until(expected, || {
        let turns = env.read_events(session, "turn.queued");
        turns
            .iter()
            .map(|turn| expect_str(&turn["prompt"]).to_owned())
            .find(|prompt| prompt.contains(expected))
    })
}

fn build_spawn_arguments(overrides: Value) -> Value {
    let mut arguments = json!({ "agent": "scripted", "prompt": "count the gulls", "ttl": "10m" });
    arguments
        .as_object_mut()
        .unwrap()
        .extend(serde_json::from_value::<serde_json::Map<_, _>>(overrides).unwrap());
    arguments
}

/// Opens the idle root session `s` with tools, and connects to its MCP server.
fn open_root_session(env: &TestEnv, options: &[&str]) -> ToolClient {
    env.run_session(&[&["--tools"], options].concat()).assert_exit_code(0);
    ToolClient::connect_as_session(env, "s")
}

fn list_sessions(env: &TestEnv) -> Vec<Value> {
    serde_json::from_value(env.run_json(&["ls"])).unwrap()
}

#[test]
fn user_mcp_client_starts_awaits_and_reads_a_session() {
    let env =
        with_agent_steps(r#"{ write = { path = "made", text = "" } }, { say = "it is made" }"#);
    let mut tools = ToolClient::connect_as_user(&env);
    let start = json!({ "prompt": "go", "agent": "scripted", "script": "../script.toml", "verify": "ls made" });
    let id = tools.call_tool("session_start", start)["snapshot"]["id"].clone();
    let ended = tools.call_tool("run_await", json!({ "run": id }));
    assert_eq!(ended["status"]["result"]["proof"], "passed");
    assert_eq!(ended["output"], "it is made\n");
    let log = tools.call_tool("session_log", json!({ "session": id }));
    assert_eq!(
        (&log["events"][0]["type"], &log["more"]),
        (&json!("session.opened"), &json!(false))
    );

    let misspelt = json!({ "prompt": "go", "agent": "scripted", "check": "false" });
    assert!(tools.assert_call_fails("usage", "session_start", misspelt).contains("verify"));
    assert_eq!(list_sessions(&env).len(), 1);
}

#[test]
fn unknown_tool_or_cursor_is_a_protocol_error() {
    let env = crate::create_env();
    let ToolClient(mut client) = ToolClient::connect_as_user(&env);
    for (method, params) in [
        ("tools/call", json!({ "name": "no_such_tool" })),
        ("tools/list", json!({ "cursor": "x" })),
    ] {
        assert_eq!(client.get_error_code(method, &params).unwrap(), Some(-32602), "{method}");
    }
}

#[test]
fn tool_call_cancelled_while_the_daemon_is_down_has_no_effect_and_no_reply() {
    let env = with_agent_script("");
    let mut tools = open_root_session(&env, &[]);
    env.run_cli(&["daemon", "stop"]).assert_exit_code(0);
    tools.0.start_call("spawn", &build_spawn_arguments(json!({ "role": "unwanted" }))).unwrap();
    // The worker answers `tools/list` itself, so each response shows that it has read the preceding
    // messages.
    tools.list_tool_names();
    tools.0.cancel_request(1).unwrap();
    tools.list_tool_names();
    env.ensure_daemon();
    env.run_cli(&["send", "s", "are you there"]).assert_exit_code(0);
    tools.call_tool("spawn", build_spawn_arguments(json!({})));
    assert_eq!(list_sessions(&env).len(), 2);
}

#[test]
fn session_log_tool_paginates_a_long_log() {
    let steps = format!("{{ say = '{}' }}, {{ think = 'x' }},", "word ".repeat(1000));
    let env = with_agent_steps(&steps.repeat(30));
    env.run_session(&[]).assert_exit_code(0);
    let (mut tools, id) =
        (ToolClient::connect_as_user(&env), env.run_json(&["status", "s"])["id"].clone());
    let (mut events, mut pages) = (Vec::new(), 1);
    loop {
        let page = tools.call_tool("session_log", json!({ "session": id, "after": events.len() }));
        events.extend(page["events"].as_array().unwrap().clone());
        if page["more"] == false {
            break;
        }
        pages += 1;
    }
    assert!(pages > 3);
    assert_eq!(events, env.run_cli(&["logs", "s", "--json"]).parse_json_lines());
}

#[test]
fn user_mcp_client_can_answer_the_inbox_only_if_the_config_allows_it() {
    let env = with_agent_steps(r#"{ run = "touch made" }"#);
    env.run_session(&[]).assert_exit_code(20);
    let mut tools = ToolClient::connect_as_user(&env);
    assert_eq!(
        tools.call_tool("run_await", json!({ "run": "s" }))["status"]["pending_permission"],
        true
    );
    let answer =
        json!({ "item": tools.call_tool("inbox_list", json!({}))[0]["id"], "value": "allow" });
    assert!(!tools.list_tool_names().contains(&"inbox_answer".into()));
    tools.assert_call_fails("tool_not_allowed", "inbox_answer", answer.clone());

    env.write_config_file("mcp.answer_inbox = true");
    assert!(tools.list_tool_names().contains(&"inbox_answer".into()));
    tools.call_tool("inbox_answer", answer);
    env.run_cli(&["await", "s"]).assert_exit_code(0);
}

#[test]
fn user_mcp_server_started_inside_a_session_has_only_session_rights() {
    let env = with_agent_steps(r#"{ run = "midwatch mcp < ../requests > ../replies" }"#);
    env.run_shell("mkfifo ../requests ../replies");
    env.run_session(&["--permissions", "approve-all", "--detach"]).assert_exit_code(0);
    let mut pipes = env.build_command("sh", &["-c", "cat ../replies & exec cat > ../requests"]);
    let mut tools = ToolClient(McpClient::start(&mut pipes).unwrap());
    assert_eq!(tools.list_tool_names(), [""; 0]);
    tools.assert_call_fails("tool_not_allowed", "session_start", json!({ "prompt": "go" }));
}

#[test]
fn parent_session_is_prompted_with_the_reply_of_its_child() {
    let env = with_agent_script(
        r#"[[reply]]
           when = "ahoy"
           steps = [{ say = "ahoy" }]
           [[reply]]
           steps = [
             { mcp = { tool = "spawn", keep = "it", with = { agent = "scripted", prompt = "ahoy", ttl = "1m", role = "lookout" } } },
             { say = "{it/session}" },
           ]"#,
    );
    env.run_session(&["--tools"]).assert_exit_code(0);
    let notification = wait_for_prompt(&env, "s", "(lookout) has finished");
    assert!(notification.ends_with("> ahoy"), "{notification}");
    let child = env.run_json(&["status", &env.read_agent_text("s")[..12]]);
    assert_eq!(child["parent"], env.run_json(&["status", "s"])["id"]);
}

#[test]
fn spawn_that_exceeds_the_parent_rights_is_rejected_without_side_effects() {
    let env = with_agent_script("");
    let mut tools = open_root_session(&env, &["--allow", "make *"]);
    for (code, overrides) in [
        ("reserved_role", json!({ "role": " Co-ordinator " })),
        ("wider_permissions", json!({ "permissions": "approve-all" })),
        ("wider_permissions", json!({ "tools": ["inbox_answer"] })),
        ("spawn_budget_spent", json!({ "ttl": "3h" })),
        ("command_not_allowed", json!({ "verify": "touch planted" })),
        ("command_not_allowed", json!({ "verify": "make test; touch planted" })),
        ("unknown_agent", json!({ "agent": "nobody" })),
        ("usage", json!({ "allow": ["*"] })),
    ] {
        tools.assert_call_fails(code, "spawn", build_spawn_arguments(overrides));
    }
    for tool in ["inbox_answer", "session_stop"] {
        tools.assert_call_fails("tool_not_allowed", tool, json!({}));
    }
    assert_eq!((list_sessions(&env).len(), env.read_file("planted")), (1, None));

    let worker = tools.call_tool("spawn", build_spawn_arguments(json!({ "verify": "make test" })));
    let mut worker = ToolClient::connect_as_session(&env, expect_str(&worker["session"]));
    worker.assert_call_fails("tool_not_allowed", "spawn", build_spawn_arguments(json!({})));
    let spawning_child =
        tools.call_tool("spawn", build_spawn_arguments(json!({ "tools": ["spawn"] })));
    let mut spawning_child =
        ToolClient::connect_as_session(&env, expect_str(&spawning_child["session"]));
    spawning_child.assert_call_fails(
        "spawn_too_deep",
        "spawn",
        build_spawn_arguments(json!({ "tools": [] })),
    );
    assert_eq!(list_sessions(&env).len(), 3);
}

#[test]
fn concurrent_spawns_do_not_exceed_max_children() {
    let env = with_agent_script("");
    env.write_config_file("coordinator.max_children = 3");
    let ToolClient(client) = &mut open_root_session(&env, &[]);
    (0..20).for_each(|_| client.start_call("spawn", &build_spawn_arguments(json!({}))).unwrap());
    let errors: Vec<_> = (0..20).filter_map(|_| client.wait_for_output().unwrap().err()).collect();
    assert!(
        errors.iter().all(|error| error.starts_with("error[spawn_budget_spent]")),
        "{errors:?}"
    );
    assert_eq!((errors.len(), list_sessions(&env).len()), (17, 4));
}

#[test]
fn child_is_stopped_when_its_ttl_expires_and_frees_its_slot() {
    let env = with_agent_script("");
    env.write_config_file("coordinator.max_children = 1");
    let mut tools = open_root_session(&env, &[]);
    let first = tools.call_tool("spawn", build_spawn_arguments(json!({ "ttl": "10m" })));
    // A running daemon would extend the ttl by the jump of the clock.
    env.run_cli(&["daemon", "stop"]).assert_exit_code(0);
    env.set_clock_offset(Duration::from_mins(11));
    let is_stopped =
        || env.run_json(&["status", expect_str(&first["session"])])["presence"] == "stopped";
    wait_until("the child to stop", || is_stopped().then_some(()));
    tools.call_tool("spawn", build_spawn_arguments(json!({})));
}

#[test]
fn stopping_a_parent_leaves_no_descendant_session_or_process() {
    let env = with_agent_script("");
    env.write_file(
        "../child.toml",
        format!("[[reply]]\nsteps = [{SPAWN_ORPHAN_STEP}, {{ sleep = '10m' }}]"),
    );
    env.write_config_file(
        "providers.child.command = ['midwatch', 'scripted-agent', '../child.toml']",
    );
    open_root_session(&env, &["--permissions", "approve-all"])
        .call_tool("spawn", build_spawn_arguments(json!({ "agent": "child" })));
    let processes = ["../orphan", "../agent", "../worker"].map(|file| env.wait_for_process(file));

    env.run_cli(&["stop", "s"]).assert_exit_code(0);
    assert!(processes.iter().all(|process| !process.is_alive()));
    let presences: Vec<_> =
        list_sessions(&env).iter().map(|session| session["presence"].clone()).collect();
    assert_eq!(presences, ["stopped", "stopped"]);
}

#[test]
fn tool_call_waiting_for_the_daemon_counts_toward_no_timeout() {
    run_with_increasing_timeout(|seconds| {
        let env = with_agent_steps(
            r#"{ say = "begun" }, { wait_for = "gate" }, { mcp = { tool = "session_describe" } }"#,
        );
        env.write_config_file(&format!("limits.tool = '{seconds}s'"));
        env.run_session(&["--tools", "--detach"]).assert_exit_code(0);
        wait_until("the turn to begin", || {
            env.read_agent_text("s").contains("begun").then_some(())
        });
        env.run_cli(&["daemon", "stop"]).assert_exit_code(0);
        env.write_file("gate", "");
        let read_log = || env.run_shell("cat ../home/sessions/*/log.jsonl");
        wait_until("the call", || {
            read_log().contains(r#""title":"session_describe""#).then_some(())
        });
        // This sleep does not synchronize: it is the downtime that must not count toward `limits.tool`.
        std::thread::sleep(Duration::from_secs(seconds + 1));
        let awaited = env.run_cli(&["await", "s"]);
        if awaited.code == 11 {
            return false;
        }
        awaited.assert_exit_code(0);
        true
    });
}

#[test]
fn tool_call_waits_for_the_daemon_and_applies_exactly_once_across_crashes() {
    let env = with_agent_script("");
    env.write_config_file(
        "coordinator = { max_children = 20, max_active_sessions_per_workspace = 20 }",
    );
    let ToolClient(client) = &mut open_root_session(&env, &[]);
    env.run_cli(&["daemon", "stop"]).assert_exit_code(0);
    for round in 0..8 {
        client.start_call("spawn", &build_spawn_arguments(json!({}))).unwrap();
        let daemon = env.ensure_daemon();
        client.start_call("spawn", &build_spawn_arguments(json!({}))).unwrap();
        // This sleep does not synchronize: it varies the point in the call at which the daemon
        // dies.
        std::thread::sleep(Duration::from_millis(round * round));
        daemon.kill();
        env.ensure_daemon();
        (0..2).for_each(|_| drop(client.wait_for_output().unwrap().unwrap()));
    }
    assert_eq!(list_sessions(&env).len(), 17);
    let count_notifications = || {
        env.read_events("s", "turn.queued")
            .iter()
            .map(|turn| expect_str(&turn["prompt"]).matches("Your child").count())
            .sum::<usize>()
    };
    assert_eq!(
        wait_until("all notifications", || Some(count_notifications())
            .filter(|&count| count >= 16)),
        16
    );
}
