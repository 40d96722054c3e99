//! The agent's last message in a turn, accumulated from the log in bounded memory.

use midwatch_api::event::Event;

/// How many bytes of a message are retained. The log has the rest.
const MAX_BYTES: usize = 8 * 1024;

/// The text that follows the turn's last prompt or tool call. Earlier text is narration.
#[derive(Debug, Default, Clone)]
pub struct LastMessage {
    text: String,
    is_superseded: bool,
    is_truncated: bool,
}

impl LastMessage {
    /// Applies the next event of a session's log.
    pub fn apply_event(&mut self, event: &Event) {
        match event {
            Event::TurnStarted { .. } => *self = Self::default(),
            Event::Prompt { .. } | Event::ToolStarted { .. } => self.is_superseded = true,
            Event::Text { text } if self.is_superseded && text.trim().is_empty() => {}
            Event::Text { text } => {
                if self.is_superseded {
                    *self = Self::default();
                }
                let capacity = if self.is_truncated { 0 } else { MAX_BYTES - self.text.len() };
                self.text.push_str(&text[..text.floor_char_boundary(capacity)]);
                self.is_truncated |= text.len() > capacity;
            }
            _ => {}
        }
    }

    /// Returns the message, or its first 8 KiB.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// Returns whether the message is longer than [`as_str`](Self::as_str).
    pub fn is_truncated(&self) -> bool {
        self.is_truncated
    }
}
