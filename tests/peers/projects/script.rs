//! The model's script: in each turn the agent makes a change, runs the check, and ends the turn.

use midwatch_scripted_model::{Conversation, Reply};
use serde_json::json;

use super::kinds::Project;

pub const FIX_TITLE: &str = "Correct the value";
pub const HARMLESS_TITLE: &str = "Append an empty line";
pub const BREAKING_TITLE: &str = "Change the value to 13";
pub const DEPENDENCY_TITLE: &str = "Import a new dependency";
/// The check's output after the first attempt at [`FIX_TITLE`].
pub const FEEDBACK: &str = "actual=40";
pub const FINAL_MESSAGE: &str = "The change is complete.";

/// Codex returns this, and a process id, for a command that takes more than ten seconds.
const RUNNING_MARKER: &str = "Process running with session ID ";

pub fn create_script(project: &Project) -> impl Fn(&Conversation) -> Reply + use<> {
    let edit = |expression| vec![format!("sed -i '{expression}' {}", project.library_path)];
    let mut turns = [
        (FEEDBACK, edit("s/40/42/")),
        (FIX_TITLE, edit("s/41/40/")),
        (HARMLESS_TITLE, edit("G")),
        (BREAKING_TITLE, edit("s/42/13/")),
        (DEPENDENCY_TITLE, project.dependency_commands.iter().map(|&line| line.into()).collect()),
    ];
    for (_, commands) in &mut turns {
        commands.push(project.check_command.into());
    }
    move |conversation| {
        let results = &conversation.tool_results;
        if let Some(process_id) = results.last().and_then(|result| find_running_process(result)) {
            let arguments = json!({"session_id": process_id, "chars": ""});
            return Reply::Call { tool: "write_stdin".into(), arguments };
        }
        let finished_count =
            results.iter().filter(|result| find_running_process(result).is_none()).count();
        let turn = turns.iter().find(|(marker, _)| find_marker(conversation) == Some(marker));
        match turn.and_then(|(_, commands)| commands.get(finished_count)) {
            Some(command) => Reply::RunEscalated(command.clone()),
            None => Reply::Say(FINAL_MESSAGE.into()),
        }
    }
}

/// Returns the last title or feedback in the prompt. Claude prepends the titles of recent commits.
pub fn find_marker(conversation: &Conversation) -> Option<&'static str> {
    let markers = [FEEDBACK, FIX_TITLE, HARMLESS_TITLE, BREAKING_TITLE, DEPENDENCY_TITLE];
    let located = markers.map(|marker| Some((conversation.prompt().rfind(marker)?, marker)));
    Some(located.into_iter().max()??.1)
}

fn find_running_process(tool_result: &str) -> Option<u64> {
    tool_result.split_once(RUNNING_MARKER)?.1.split_whitespace().next()?.parse().ok()
}
