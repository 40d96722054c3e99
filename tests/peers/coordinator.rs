//! Midwatch's tools in each real agent, and the official MCP client.

use std::path::Path;
use std::sync::mpsc;
use std::{env, thread};

use midwatch_scripted_model::{Conversation, Peer, Reply};
use midwatch_testkit::{RunningCommand, TestEnv};
use serde_json::{Value, json};

use crate::fixture::{AgentFixture, for_each_peer};

for_each_peer!(
    agent_calls_tools_without_permission_requests_before_and_after_reload,
    agent_coordinates_two_workers
);

/// Returns the word that follows the last `label` in `text`.
fn find_word_after<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    text.rsplit_once(label)?.1.split([' ', ',', '\n']).next()
}

/// The model script for a coordinator that creates two subtasks, and for the workers that run them.
fn run_coordinator_script(worktrees: &Path, conversation: &Conversation) -> Reply {
    let create = |half: &str| {
        conversation.call_tool("task_create", json!({ "title": format!("Write the half: {half}") }))
    };
    let is_offered = conversation.prompt().contains("A run is waiting");
    let (half, claimed_run) = (
        find_word_after(conversation.prompt(), "\nWrite the half: "),
        find_word_after(conversation.prompt(), "You have claimed run "),
    );
    match (half, claimed_run, conversation.tool_results.len()) {
        (Some(half), _, 0) => {
            conversation.call_tool("channel_send", json!({ "kind": "status", "text": half }))
        }
        (Some(half), _, 1) => {
            let path =
                worktrees.join(find_word_after(&conversation.text, "- task: ").unwrap()).join(half);
            Reply::Write { path, content: format!("{half}\n") }
        }
        (None, Some(run), 0) => conversation.call_tool("run_complete", json!({ "run": run })),
        (None, None, 0) if is_offered => conversation.call_tool("run_claim_next", json!({})),
        (None, None, 1) => create("left"),
        (None, None, 2) => create("right"),
        _ => Reply::Say("Over.".into()),
    }
}

/// Enables the coordinator, adds a task, and returns the task id.
fn add_coordinated_task(fixture: &AgentFixture) -> String {
    let agent = fixture.peer.name();
    fixture.write_config_file(&format!(
        "default_agent = '{agent}'\ncoordinator.enabled = true\ntasks.min_free_mb = 0"
    ));
    fixture.run_shell(
        "git -c user.name=User -c user.email=user@example.com commit -q --allow-empty -m first",
    );
    fixture
        .run_cli(&["task", "add", "Write both halves", "--verify", "cat left right"])
        .assert_exit_code(0)
        .stdout
        .trim()
        .into()
}

fn assert_each_call_applied_once(fixture: &AgentFixture, id: &str) {
    let task = fixture.run_json(&["task", "show", id]);
    assert_eq!(task["result"]["proof"], "fixed", "{task:#}");
    assert_eq!(task["result"]["changes"]["files"], json!(["left", "right"]));
    let count = |list: &Value| list.as_array().unwrap().len();
    let tree = &task["tree"];
    assert_eq!(
        [&task["runs"], &tree["tasks"], &tree["sessions"], &tree["messages"]].map(count),
        [1, 3, 3, 2],
        "{task:#}"
    );
    let tool_results =
        fixture.model.requests().into_iter().flat_map(|request| request.tool_results);
    assert_eq!(
        tool_results.filter(|result| result.contains("error[")).collect::<Vec<_>>(),
        [""; 0]
    );

    fixture
        .run_cli(&["stop", tree["sessions"][0]["session"].as_str().unwrap()])
        .assert_exit_code(0);
    assert_eq!(fixture.list_session_processes(), [""; 0]);
}

fn agent_coordinates_two_workers(peer: Peer) {
    let fixture = AgentFixture::new(peer, |test_env| {
        let worktrees = test_env.path("../home/worktrees");
        move |conversation: &Conversation| run_coordinator_script(&worktrees, conversation)
    });
    let id = add_coordinated_task(&fixture);
    fixture.run_cli(&["await", &id]).assert_exit_code(0);
    assert_each_call_applied_once(&fixture, &id);
}

#[test]
fn tool_calls_apply_once_when_the_daemon_is_killed_between_calls() {
    let (ask_for_kill, asked) = mpsc::channel::<Option<mpsc::Sender<()>>>();
    let stop_killing = ask_for_kill.clone();
    let fixture = AgentFixture::new(Peer::Claude, |test_env| {
        let worktrees = test_env.path("../home/worktrees");
        move |conversation: &Conversation| {
            let (done, killed) = mpsc::channel();
            drop(ask_for_kill.send(Some(done)));
            // `recv` fails once the killer thread has stopped.
            let _ = killed.recv();
            run_coordinator_script(&worktrees, conversation)
        }
    });
    let fixture = fixture.with_own_login_shell();
    let id = add_coordinated_task(&fixture);
    let kills = thread::scope(|scope| {
        let kill = |done: mpsc::Sender<()>| {
            fixture.ensure_daemon().kill();
            done.send(()).unwrap();
        };
        let killer =
            scope.spawn(move || asked.into_iter().map_while(|done| done).map(kill).count());
        let awaited = fixture.run_cli(&["await", &id, "--timeout", "55s"]);
        stop_killing.send(None).unwrap();
        awaited.assert_exit_code(0);
        killer.join().unwrap()
    });
    assert!(kills >= 11, "{kills}");
    assert_each_call_applied_once(&fixture, &id);
}

#[test]
fn official_python_mcp_client_starts_and_awaits_work() {
    let python = Path::new(&env::var_os("MIDWATCH_PEERS").unwrap()).join("python/mcp/bin/python");
    let client = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/peers/mcp/client.py");
    for handshake in ["auto", "legacy"] {
        let test_env = TestEnv::new(env!("CARGO_BIN_EXE_midwatch"));
        test_env.write_config_file("tasks.min_free_mb = 0");
        test_env
            .write_file("flow/workflow.toml", "run = ['sh', '-c', 'midwatch step run one true']");
        let mut command =
            test_env.build_command("env", &[python.to_str().unwrap(), client, handshake]);
        let report =
            RunningCommand::spawn(&mut command).wait_for_exit().assert_exit_code(0).parse_json();
        assert!(report["tools"].as_array().unwrap().contains(&json!("task_add")));
        assert_eq!(report["session"]["status"]["result"]["proof"], "passed");
        assert_eq!(report["session"]["output"], "ahoy\n");
        assert_eq!(
            [&report["task"]["status"]["status"], &report["workflow"]["status"]["status"]],
            ["done"; 2],
            "{report:#}"
        );
        assert!(report["refusal"].as_str().unwrap().starts_with("error[tool_not_allowed]"));
    }
}

fn agent_calls_tools_without_permission_requests_before_and_after_reload(peer: Peer) {
    let fixture = AgentFixture::new(peer, |_| {
        |conversation: &Conversation| match conversation.tool_results.len() {
            0 => conversation.call_tool("session_describe", json!({})),
            1 => conversation.call_tool(
                "spawn",
                json!({ "agent": "x", "prompt": "x", "ttl": "1m", "role": "coordinator" }),
            ),
            _ => Reply::Say(format!(
                "I am the {}. {}",
                conversation.parse_json_result(0)["role"],
                conversation.tool_results[1]
            )),
        }
    });
    fixture.write_config_file("limits.idle = '0s'");
    fixture
        .run_session("Who are you?", &["--tools"])
        .assert_exit_code(0)
        .assert_stdout_contains(r#"I am the "lead""#)
        .assert_stdout_contains("[reserved_role]");
    fixture.wait_until_parked("s");
    fixture
        .run_cli(&["send", "s", "And now?"])
        .assert_exit_code(0)
        .assert_stdout_contains(r#"I am the "lead""#);
    fixture.stop_session();
}
