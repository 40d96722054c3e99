//! Assembles a tool call from its updates. Each agent spreads the fields over messages differently.

use std::collections::BTreeMap;
use std::path::PathBuf;

use midwatch_acp::schema::{
    self, ContentBlock, ToolCallContent, ToolCallStatus, ToolCallUpdate, ToolCallUpdateFields,
};
use midwatch_api::event::Event;
use midwatch_api::permission::{Action, ToolKind};
use midwatch_api::text::{truncate_first_line, truncate_to_tail};
use serde_json::Value;

use crate::diff;

/// The keys of a tool's input that name a file or a directory.
const PATH_KEYS: [&str; 7] =
    ["file_path", "filePath", "filepath", "notebook_path", "path", "cwd", "workdir"];
/// The directories of system shells. A shell in another directory may be a file that the agent
/// wrote.
const SHELL_DIRECTORIES: [&str; 5] =
    ["/bin/", "/usr/bin/", "/usr/local/bin/", "/opt/homebrew/bin/", "/run/current-system/sw/bin/"];
/// How many bytes of a tool's output are stored in the log.
const MAX_OUTPUT_BYTES: usize = 4096;
/// The maximum number of tracked calls, which bounds memory if an agent never ends them.
const MAX_OPEN_CALLS: usize = 1000;

#[derive(Debug, Default)]
struct ToolCallState {
    action: Action,
    has_input: bool,
    is_start_recorded: bool,
    output: String,
    /// The tail of a command's output that Codex streams in `_meta`.
    streamed_output: String,
}

/// Tracks the tool calls that have not ended.
#[derive(Debug)]
pub(crate) struct ToolCallTracker {
    directory: PathBuf,
    open_calls: BTreeMap<String, ToolCallState>,
    /// The output of the call that ended last, until it is taken.
    pub last_output: String,
}

impl ToolCallTracker {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, open_calls: BTreeMap::new(), last_output: String::new() }
    }

    pub fn has_open_calls(&self) -> bool {
        !self.open_calls.is_empty()
    }

    /// Merges the `update` of a permission request into its tool call, and returns the call's
    /// action.
    pub fn resolve_action(&mut self, update: ToolCallUpdate) -> Action {
        let id = update.tool_call_id.to_string();
        let was_reported = self.open_calls.contains_key(&id);
        let call = self.merge_fields(&id, update.fields);
        let action = call.action.clone();
        // A call that appears only in a permission request may never be reported as ended, so it is
        // not tracked.
        if was_reported {
            self.track_call(id, call);
        }
        action
    }

    /// Applies `update`, and returns the resulting event, if any.
    pub fn apply_update(&mut self, update: ToolCallUpdate) -> Option<Event> {
        let (id, status) = (update.tool_call_id.to_string(), update.fields.status);
        let mut call = self.merge_fields(&id, update.fields);
        let meta = Value::from(update.meta.unwrap_or_default());
        if let Some(chunk) = meta["terminal_output_delta"]["data"].as_str() {
            call.streamed_output =
                truncate_to_tail(&(call.streamed_output + chunk), MAX_OUTPUT_BYTES);
        }
        if let Some(status @ (ToolCallStatus::Completed | ToolCallStatus::Failed)) = status {
            // What a successful read returns is a file's content, and no error message.
            if call.action.kind == ToolKind::Run || status == ToolCallStatus::Failed {
                self.last_output = format!("{}\n{}", call.output, call.streamed_output);
            }
            return Some(build_ended_event(id, call, status == ToolCallStatus::Completed));
        }
        // The first update often contains only a placeholder title.
        let has_details = call.action.command.is_some()
            || !call.action.paths.is_empty()
            || status == Some(ToolCallStatus::InProgress);
        let started = (has_details && !call.is_start_recorded).then(|| Event::ToolStarted {
            call: id.clone(),
            action: truncate_command(Action { diff: None, ..call.action.clone() }),
        });
        call.is_start_recorded |= has_details;
        self.track_call(id, call);
        started
    }

    /// Ends all open calls as failed, and returns their events.
    pub fn end_open_calls(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.open_calls)
            .into_iter()
            .map(|(id, call)| build_ended_event(id, call, false))
            .collect()
    }

    fn track_call(&mut self, id: String, call: ToolCallState) {
        if self.open_calls.len() < MAX_OPEN_CALLS {
            self.open_calls.insert(id, call);
        }
    }

    fn merge_fields(&mut self, id: &str, fields: ToolCallUpdateFields) -> ToolCallState {
        let mut call = self.open_calls.remove(id).unwrap_or_default();
        let action = &mut call.action;
        action.kind = fields.kind.map_or(action.kind, convert_tool_kind);
        call.has_input |= fields.raw_input.is_some();
        if action.title.is_empty() {
            // A call that the agent itself refuses has no title, but its id names the tool.
            action.title = truncate_first_line(id, 500);
        }
        if let Some(title) = fields.title {
            action.title = truncate_first_line(&title, 500);
            // Gemini sends no input, and uses the command as the title.
            if action.kind == ToolKind::Run && !call.has_input {
                action.command = Some(title);
            }
        }
        let input = fields.raw_input.unwrap_or_default();
        action.command = extract_command(&input).or(action.command.take());

        let content = fields.content.unwrap_or_default();
        let location_paths = fields.locations.into_iter().flatten().map(|location| location.path);
        let input_paths = PATH_KEYS.iter().filter_map(|key| input[key].as_str().map(PathBuf::from));
        let is_described_command = action.kind == ToolKind::Run
            && !call.has_input
            && fields.status == Some(ToolCallStatus::Pending);
        let descriptions =
            content.iter().filter(|_| is_described_command).filter_map(get_content_text);
        let content_paths = content.iter().filter_map(get_diff_path);
        let content_paths = content_paths.chain(descriptions.flat_map(list_described_directories));
        for path in location_paths.chain(input_paths).chain(content_paths) {
            let is_working_directory = action.kind == ToolKind::Run && path == self.directory;
            let path = path.strip_prefix(&self.directory).map_or(path.clone(), |relative| {
                if relative.is_empty() { ".".into() } else { relative.to_owned() }
            });
            if !is_working_directory && !action.paths.contains(&path) {
                action.paths.push(path);
            }
        }

        action.diff = diff::render_diff(&content, &self.directory).or(action.diff.take());

        let content_text =
            content.iter().filter_map(get_content_text).collect::<Vec<_>>().join("\n");
        let raw =
            fields.raw_output.map(|raw| raw.as_str().map_or_else(|| raw.to_string(), Into::into));
        if let Some(output) = Some(content_text).filter(|text| !text.is_empty()).or(raw) {
            call.output = truncate_to_tail(&output, MAX_OUTPUT_BYTES);
        }
        call
    }
}

fn build_ended_event(
    call: String,
    ToolCallState { action, output, .. }: ToolCallState,
    ok: bool,
) -> Event {
    Event::ToolEnded { call, action: truncate_command(action), ok, output }
}

/// Truncates the command of `action` for the transcript, because it may embed an entire file.
fn truncate_command(mut action: Action) -> Action {
    if let Some(command) =
        action.command.as_mut().filter(|command| command.len() > MAX_OUTPUT_BYTES)
    {
        command.truncate(command.floor_char_boundary(MAX_OUTPUT_BYTES));
        command.push('…');
    }
    action
}

fn convert_tool_kind(kind: schema::ToolKind) -> ToolKind {
    use schema::ToolKind::{Delete, Edit, Execute, Fetch, Move, Read, Search};
    match kind {
        Read | Search => ToolKind::Read,
        Edit | Delete | Move => ToolKind::Edit,
        Execute => ToolKind::Run,
        Fetch => ToolKind::Fetch,
        _ => ToolKind::Other,
    }
}

/// Returns the command line in a tool's `input`, without the shell invocation that the agent wraps
/// it in. Permission patterns are matched against the result.
fn extract_command(input: &Value) -> Option<String> {
    match &input["command"] {
        // Codex, the only agent that sends `cwd`, joins its shell's argv into one string.
        Value::String(command)
            if input["cwd"].is_string()
                && let Some(script) = unwrap_shell_command(command) =>
        {
            Some(script)
        }
        Value::String(command) => Some(command.clone()),
        Value::Array(argv) => {
            let argv = argv.iter().map(Value::as_str).collect::<Option<Vec<_>>>()?;
            get_shell_script(&argv).map(str::to_owned).or_else(|| shlex::try_join(argv).ok())
        }
        _ => None,
    }
}

/// Returns `SCRIPT` if `command` is `SHELL -c SCRIPT` in canonical quoting. Any other quoting may
/// contain an operator or an expansion that `SCRIPT` would show as literal text.
fn unwrap_shell_command(command: &str) -> Option<String> {
    let argv = shlex::split(command)?;
    let argv: Vec<_> = argv.iter().map(String::as_str).collect();
    let script = get_shell_script(&argv)?;
    (shlex::try_join(argv).ok()? == command).then(|| script.to_owned())
}

/// Returns `SCRIPT` if `argv` is `SHELL -c SCRIPT` or `SHELL -lc SCRIPT`, for a system shell.
fn get_shell_script<'a>(argv: &[&'a str]) -> Option<&'a str> {
    let [program, "-c" | "-lc", script] = *argv else { return None };
    let name = SHELL_DIRECTORIES.iter().find_map(|directory| program.strip_prefix(directory));
    matches!(name.unwrap_or(program), "sh" | "bash" | "zsh").then_some(script)
}

/// Returns the working directory in Gemini's description of a command, `[in DIRECTORY] (REASON)`.
/// Both parts may contain brackets, so each possible reading is returned.
fn list_described_directories(description: &str) -> impl Iterator<Item = PathBuf> {
    let rest = description.strip_prefix("[in ").unwrap_or_default();
    rest.match_indices(']').map(|(end, _)| PathBuf::from(&rest[..end]))
}

fn get_diff_path(content: &ToolCallContent) -> Option<PathBuf> {
    match content {
        ToolCallContent::Diff(diff) => Some(diff.path.clone()),
        _ => None,
    }
}

fn get_content_text(content: &ToolCallContent) -> Option<&str> {
    match content {
        ToolCallContent::Content(schema::Content {
            content: ContentBlock::Text(block), ..
        }) => Some(&block.text),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn extract_codex_command(command: &str) -> Option<String> {
        extract_command(&json!({ "command": command, "cwd": "/work" }))
    }

    #[test]
    fn a_system_shell_invocation_is_unwrapped() {
        for (command, expected) in [
            ("/bin/bash -lc 'cargo test'", "cargo test"),
            ("/usr/bin/zsh -c ls", "ls"),
            (r#"/bin/sh -c "echo 'a b'""#, "echo 'a b'"),
            ("/bin/bash -lc \"bash -c 'ls -l'\"", "bash -c 'ls -l'"),
        ] {
            assert_eq!(extract_codex_command(command).as_deref(), Some(expected));
        }
        let argv = json!({ "command": ["bash", "-lc", "cargo test"] });
        assert_eq!(extract_command(&argv).as_deref(), Some("cargo test"));
    }

    #[test]
    fn an_invocation_that_may_run_more_than_its_script_is_not_unwrapped() {
        for command in [
            "/work/bash -lc 'cargo test'",
            "/bin/../work/bash -lc 'cargo test'",
            "/bin/bash -lc 'cargo test' && reboot",
            r#"/bin/bash -lc "cargo test '$(reboot)'""#,
            r#"/bin/bash -lc 'cargo test "';reboot;'"'"#,
            "/bin/bash -lc 'cargo test",
        ] {
            assert_eq!(extract_codex_command(command).as_deref(), Some(command));
        }
    }

    #[test]
    fn directory_in_the_description_of_a_command_is_its_path() {
        let text = json!({ "type": "text", "text": "[in src] (list)" });
        let update = json!({
            "toolCallId": "1", "kind": "execute", "status": "pending", "title": "ls",
            "content": [{ "type": "content", "content": text }],
        });
        let mut tracker = ToolCallTracker::new("/work".into());
        let action = tracker.resolve_action(serde_json::from_value(update).unwrap());
        assert_eq!(action.to_string(), "run ls (in src)");
    }

    #[test]
    fn a_shell_invocation_without_cwd_is_the_models_own_command() {
        let command = "/bin/sh -c 'make test'";
        assert_eq!(extract_command(&json!({ "command": command })).as_deref(), Some(command));
    }
}
