//! The agents' own tools that would bypass the permission policy, or outlive the turn.

use midwatch_scripted_model::{Conversation, Peer, Reply};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::fixture::AgentFixture;

/// Returns a fixture whose model makes `calls` in order, and then ends its turn.
fn create_fixture(peer: Peer, calls: Vec<(&'static str, Value)>) -> AgentFixture {
    // Agents add user messages of their own, so the tool results do not show the position.
    let remaining = Mutex::new(calls.into_iter());
    AgentFixture::new(peer, |_| {
        move |conversation: &Conversation| {
            let is_main = conversation.text.contains("START") && !conversation.tools.is_empty();
            match is_main.then(|| remaining.lock().next()).flatten() {
                Some((tool, arguments)) => Reply::Call { tool: tool.into(), arguments },
                None => Reply::Say("Done.".into()),
            }
        }
    })
}

/// Checks the first request that offers tools. Codex's adapter then asks for a title in another thread.
fn assert_tools_are_absent(fixture: &AgentFixture, names: &[&str]) {
    let mut tool_lists = fixture.model.requests().into_iter().map(|request| request.tools);
    let offered = tool_lists.find(|tools| !tools.is_empty()).unwrap();
    assert!(
        !offered.iter().any(|tool| names.iter().any(|name| tool.contains(name))),
        "{offered:?}"
    );
}

#[test]
fn claude_creates_no_worktree_and_leaves_nothing_running() {
    let subagent = json!({ "description": "a", "prompt": "Say hello.", "isolation": "worktree" });
    let build = json!({ "command": "sleep 1; touch built", "run_in_background": true });
    let calls = vec![("EnterWorktree", json!({})), ("Agent", subagent), ("Bash", build)];
    let fixture = create_fixture(Peer::Claude, calls);
    fixture.run_shell(
        "git -c user.name=a -c user.email=a@example.invalid commit -q --allow-empty -m a",
    );
    fixture.run_session("START", &["--permissions", "approve-all"]).assert_exit_code(0);
    assert_tools_are_absent(
        &fixture,
        &["Cron", "Worktree", "Wakeup", "Monitor", "Remote", "Workflow"],
    );
    assert!(!fixture.path(".claude/worktrees").exists());
    assert!(!fixture.has_model_received("running in background"));
    fixture.stop_session();
}

#[test]
fn claudes_plan_is_approved_at_once_when_unattended() {
    let fixture = AgentFixture::new(Peer::Claude, |env| {
        let plan_path = env.path("").parent().unwrap().join("user/.claude/plans/plan.md");
        let step_count = Mutex::new(0);
        move |conversation: &Conversation| {
            let call = |tool: &str| Reply::Call { tool: tool.into(), arguments: json!({}) };
            let mut step = step_count.lock();
            *step += usize::from(!conversation.tools.is_empty());
            match *step {
                _ if conversation.tools.is_empty() => Reply::Say("A title".into()),
                1 => call("EnterPlanMode"),
                2 => Reply::Write { path: plan_path.clone(), content: "# Plan".into() },
                3 => call("ExitPlanMode"),
                _ => Reply::Say("Done.".into()),
            }
        }
    });
    fixture.run_session("START", &["--unattended"]).assert_exit_code(0);
    let decisions = fixture.read_events("s", "permission.decided");
    let rules: Vec<_> = decisions.iter().map(|decision| &decision["rule"]).collect();
    assert_eq!(rules, ["a plan needs no approval"; 2]);
    fixture.stop_session();
}

#[test]
fn codex_has_no_goals_and_no_subagents() {
    let fixture = create_fixture(Peer::Codex, Vec::new());
    fixture.run_session("hello", &["--permissions", "approve-all"]).assert_exit_code(0);
    assert_tools_are_absent(&fixture, &["goal", "spawn_agent"]);
    fixture.stop_session();
}

#[test]
fn gemini_runs_no_command_in_the_background() {
    let call = |name| {
        (
            "run_shell_command",
            json!({ "command": format!("touch {name}"), "is_background": name == "background" }),
        )
    };
    let fixture = create_fixture(Peer::Gemini, vec![call("background"), call("foreground")]);
    fixture.run_session("START", &["--allow", "touch *"]).assert_exit_code(0);
    assert_tools_are_absent(&fixture, &["invoke_agent", "enter_plan_mode"]);
    assert_eq!(fixture.run_shell("ls"), "foreground\n");
    fixture.stop_session();
}
