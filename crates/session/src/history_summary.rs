//! Summarizes a session's log for an agent whose conversation was lost.

use std::collections::VecDeque;
use std::path::Path;

use midwatch_api::Result;
use midwatch_api::event::Event;
use midwatch_api::text::{format_code_block, truncate_first_line, truncate_to_tail};

use crate::{Follower, State};

/// How much of the start of the first prompt is included. It usually states the task.
const MAX_FIRST_PROMPT_BYTES: usize = 16 * 1024;
/// How much of the start of each later prompt is included.
const MAX_PROMPT_BYTES: usize = 4096;
/// How much of the end of each reply is included.
const MAX_REPLY_BYTES: usize = 2048;
/// The summary includes the first turn and this many of the most recent turns.
const RECENT_TURN_COUNT: usize = 8;
/// The number of the most recent tool calls that are listed.
const RECENT_ACTION_COUNT: usize = 30;

/// Returns the text that introduces the current turn's prompt to a new conversation: the earlier
/// prompts and replies in the log at `log_path`, and the agent's latest actions.
pub fn summarize_history(log_path: &Path) -> Result<String> {
    let (mut follower, mut summary) = (Follower::open(log_path)?, HistorySummary::default());
    while let Some((record, _)) = follower.apply_next_record()? {
        summary.apply_event(&record.event, follower.state());
    }
    Ok(summary.render())
}

#[derive(Default)]
struct HistorySummary {
    /// The prompt and reply of each included turn. The last is the current turn.
    turns: Vec<(String, String)>,
    actions: VecDeque<String>,
}

impl HistorySummary {
    /// Applies `event`, after which the session has `state`.
    fn apply_event(&mut self, event: &Event, state: &State) {
        match event {
            Event::TurnStarted { .. } => {
                let prompt = state.current_turn().map_or("", |turn| &turn.prompt);
                let max_bytes =
                    if self.turns.is_empty() { MAX_FIRST_PROMPT_BYTES } else { MAX_PROMPT_BYTES };
                let prompt = &prompt[..prompt.floor_char_boundary(max_bytes)];
                self.turns.push((prompt.to_owned(), String::new()));
                if self.turns.len() > 1 + RECENT_TURN_COUNT {
                    self.turns.remove(1);
                }
            }
            Event::Text { text } => self.append_to_reply(text),
            Event::ToolEnded { action, ok, .. } => {
                if self.actions.len() == RECENT_ACTION_COUNT {
                    self.actions.pop_front();
                }
                let suffix = if *ok { "" } else { " (failed)" };
                self.actions.push_back(truncate_first_line(&action.to_string(), 200) + suffix);
                self.append_to_reply("\n");
            }
            _ => {}
        }
    }

    fn append_to_reply(&mut self, text: &str) {
        if let Some((_, reply)) = self.turns.last_mut() {
            reply.push_str(text);
        }
    }

    fn render(mut self) -> String {
        let shorten_reply = |reply: &str| truncate_to_tail(reply.trim(), MAX_REPLY_BYTES);
        let current_reply = self.turns.pop().map_or_default(|(_, reply)| shorten_reply(&reply));
        let render_section = |heading: &str, text: &str| {
            (!text.is_empty()).then(|| format!("{heading}\n\n{}", format_code_block(text)))
        };
        let mut sections = vec![
            "You are taking over a conversation whose context was lost. Its work is in the files: \
             inspect them, and continue from their state instead of starting again."
                .to_owned(),
        ];
        sections.extend(self.turns.iter().map(|(prompt, reply)| {
            format!("<prompt>\n{prompt}\n</prompt>\n<reply>\n{}\n</reply>", shorten_reply(reply))
        }));
        sections.extend(render_section(
            "The latest tool calls, oldest first:",
            &Vec::from(self.actions).join("\n"),
        ));
        sections.extend(render_section("The reply to the current prompt so far:", &current_reply));
        sections.push("The current prompt follows.".into());
        sections.join("\n\n")
    }
}
