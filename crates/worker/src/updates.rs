//! Translates the agent's `session/update` notifications into events.

use midwatch_acp::Payload;
use midwatch_acp::schema::{
    ContentBlock, ContentChunk, Notice, NoticeSeverity, SessionNotification, SessionUpdate,
};
use midwatch_api::Result;
use midwatch_api::event::Event;
use midwatch_api::quota::Quota;
use midwatch_api::session::{Cost, Usage};
use midwatch_api::text::truncate_first_line;
use midwatch_session::State;
use serde_json::Value;

use crate::prompt_outcome::PromptHints;
use crate::quota::parse_quota;
use crate::recorder::{Recorder, TextKind};
use crate::tools::ToolCallTracker;

/// The notification with which Claude and Codex report their quotas.
pub(crate) const QUOTA_METHOD: &str = "quota/status_update";

/// The maximum number of agent warnings and protocol warnings that a worker logs.
const MAX_WARNINGS: u32 = 10;

pub(crate) struct UpdateTranslator {
    pub tool_calls: ToolCallTracker,
    pub hints: PromptHints,
    /// The mode that the agent has switched to since the worker last set one.
    pub reported_mode: Option<String>,
    /// The last reported cost of the conversation. Agents report totals, and the log stores
    /// increments.
    pub reported_cost: f64,
    /// The quota that this worker's agents reported last.
    quota: Quota,
    /// Whether `quota` has changed since it was last logged.
    is_quota_pending: bool,
    warning_count: u32,
}

impl UpdateTranslator {
    pub fn new(state: &State) -> Self {
        let tool_calls = ToolCallTracker::new(state.spec.directory.clone());
        Self {
            tool_calls,
            hints: PromptHints::default(),
            reported_mode: None,
            reported_cost: state.conversation_cost,
            quota: Quota::default(),
            is_quota_pending: false,
            warning_count: 0,
        }
    }

    /// Records an update, and returns whether it counts as agent activity.
    pub fn handle_update(&mut self, params: &Payload, recorder: &mut Recorder) -> Result<bool> {
        // Update kinds that are newer than the ACP types fail to decode, and are ignored.
        let Ok(SessionNotification { update, .. }) = params.decode() else { return Ok(false) };
        self.record_pending_quota(recorder)?;
        let event = match update {
            SessionUpdate::AgentMessageChunk(chunk) => {
                let text = get_chunk_text(&chunk);
                let ids = self.hints.message_id.as_ref().zip(chunk.message_id.as_ref());
                if ids.is_some_and(|(old, new)| old != new) {
                    recorder.append_text(TextKind::Text, "\n\n")?;
                }
                self.hints.record_text(text, chunk.message_id.clone());
                return recorder.append_text(TextKind::Text, text).map(|()| true);
            }
            SessionUpdate::AgentThoughtChunk(chunk) => {
                if chunk.meta.as_ref().is_some_and(|meta| meta.contains_key("retry")) {
                    self.hints.record_retry();
                }
                return recorder
                    .append_text(TextKind::Thought, get_chunk_text(&chunk))
                    .map(|()| true);
            }
            SessionUpdate::SessionInfoUpdate(info) => {
                let meta = Value::from(info.meta.unwrap_or_default());
                if meta["codex"]["threadStatus"]["type"] == "systemError" {
                    self.hints.record_model_error();
                }
                return Ok(false);
            }
            SessionUpdate::Notice(Notice { severity, title, .. })
                if severity != NoticeSeverity::Info =>
            {
                return self
                    .record_warning(truncate_first_line(&title, 500), recorder)
                    .map(|()| false);
            }
            SessionUpdate::CurrentModeUpdate(update) => {
                self.reported_mode = Some(update.current_mode_id.to_string());
                return Ok(false);
            }
            SessionUpdate::ToolCall(call) => {
                self.hints.record_tool_call();
                self.tool_calls.apply_update(call.into())
            }
            SessionUpdate::ToolCallUpdate(update) => {
                self.hints.has_acted = true;
                self.tool_calls.apply_update(update)
            }
            SessionUpdate::Plan(_) | SessionUpdate::CompactionUpdate(_) => {
                self.hints.has_acted = true;
                None
            }
            SessionUpdate::UsageUpdate(usage) => {
                let usage_event =
                    usage.cost.and_then(|cost| self.update_cost(cost.amount, cost.currency));
                return usage_event
                    .map_or(Ok(()), |event| recorder.record([event]))
                    .map(|()| false);
            }
            _ => return Ok(false),
        };
        if let Some(Event::ToolEnded { output, .. }) = &event {
            self.hints.last_tool_output.clone_from(output);
        }
        event.map_or(Ok(()), |event| recorder.record([event])).map(|()| true)
    }

    /// Stores the reported quota, which is logged with the next update or the prompt's response.
    pub fn handle_quota_update(&mut self, params: &Payload) {
        let quota = parse_quota(&params.decode().unwrap_or_default());
        self.is_quota_pending |= quota != self.quota;
        self.quota = quota;
    }

    pub fn record_pending_quota(&mut self, recorder: &mut Recorder) -> Result<()> {
        if std::mem::take(&mut self.is_quota_pending) {
            recorder.record([Event::Quota(self.quota.clone())])?;
        }
        Ok(())
    }

    pub fn warn_invalid_output(&mut self, sample: &str, recorder: &mut Recorder) -> Result<()> {
        self.record_warning(
            format!("ignored output of the agent that is not ACP: {sample}"),
            recorder,
        )
    }

    fn record_warning(&mut self, message: String, recorder: &mut Recorder) -> Result<()> {
        self.warning_count = self.warning_count.saturating_add(1);
        if self.warning_count <= MAX_WARNINGS { recorder.record_warning(message) } else { Ok(()) }
    }

    /// Stores the cumulative cost `total`, and returns a usage event for the increment, if any.
    fn update_cost(&mut self, total: f64, currency: String) -> Option<Event> {
        // The sum of the logged increments can differ from the agent's total by a rounding error.
        const EPSILON: f64 = 1e-9;
        let previous_total = std::mem::replace(&mut self.reported_cost, total);
        // A lower total means that the agent restarted its count, as some do after a reload.
        let amount = if total < previous_total - EPSILON { total } else { total - previous_total };
        let cost = (amount > EPSILON).then_some(Cost { amount, currency })?;
        Some(Event::Usage(Usage { tokens: None, cost: Some(cost) }))
    }
}

fn get_chunk_text(chunk: &ContentChunk) -> &str {
    match &chunk.content {
        ContentBlock::Text(content) => &content.text,
        ContentBlock::ResourceLink(link) => &link.uri,
        ContentBlock::Image(_) => "[image]",
        _ => "[attachment]",
    }
}
