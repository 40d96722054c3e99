//! Disables, at every permission level, the agents' own tools that act without a permission request
//! or after their turn has ended. A check would otherwise run on unfinished work, and a budget would
//! not see what is spent.

use midwatch_api::ops::Environment;
use serde_json::{Value, json};

/// Claude's tools that create worktrees, schedule prompts, keep running in the background, or reach
/// other sessions.
const CLAUDE_TOOLS: [&str; 11] = [
    "CronCreate",
    "CronDelete",
    "CronList",
    "EnterWorktree",
    "ExitWorktree",
    "ListAgents",
    "Monitor",
    "RemoteTrigger",
    "ScheduleWakeup",
    "SendMessage",
    "Workflow",
];

/// With these, Claude's commands and sub-agents end before its turn does.
const CLAUDE_SWITCHES: [&str; 2] =
    ["CLAUDE_CODE_DISABLE_BACKGROUND_TASKS", "CLAUDE_CODE_DISABLE_CRON"];

/// A long build cannot move to the background, so it needs more than Claude's 2 and 10 minutes.
const CLAUDE_TIMEOUTS: [(&str, &str); 2] =
    [("BASH_DEFAULT_TIMEOUT_MS", "600000"), ("BASH_MAX_TIMEOUT_MS", "3000000")];

/// Gemini's rules. A sub-agent's requests never reach the client, so its turn would hang, and the
/// request to leave plan mode cannot be told from any other.
pub(super) const GEMINI_RULES: &str = r#"[[rule]]
toolName = ["invoke_agent", "enter_plan_mode"]
decision = "deny"
priority = 999

[[rule]]
toolName = "run_shell_command"
argsPattern = '"is_background":true'
decision = "deny"
denyMessage = "Run the command in the foreground. To start a server, end the command with &."
priority = 999
"#;

/// Sets Claude's variables in `environment`. A timeout of the user's, also in `inherited`, is kept.
pub(super) fn set_claude_variables(environment: &mut Environment, inherited: &Environment) {
    environment.0.extend(CLAUDE_SWITCHES.map(|name| (name.to_owned(), "1".to_owned())));
    for (name, default) in CLAUDE_TIMEOUTS {
        let value = inherited.get(name).unwrap_or(default);
        environment.0.entry(name.to_owned()).or_insert_with(|| value.to_owned());
    }
}

/// Returns Claude's session options. A sub-agent can create a worktree too, through `isolation`.
pub(super) fn build_claude_options() -> Value {
    let tools: Vec<_> = CLAUDE_TOOLS.into_iter().chain(["Agent(isolation:*)"]).collect();
    json!({ "disallowedTools": tools })
}

/// Returns Codex's settings. A goal makes it prompt itself, and its sub-agents outlive the turn.
pub(super) fn build_codex_settings() -> Value {
    json!({ "features": { "goals": false, "multi_agent": false } })
}

/// Sets OpenCode's variables in `environment`.
pub(super) fn set_opencode_variables(environment: &mut Environment) {
    environment.0.insert("OPENCODE_EXPERIMENTAL_BACKGROUND_SUBAGENTS".into(), "false".into());
}
