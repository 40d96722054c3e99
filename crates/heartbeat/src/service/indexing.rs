//! Updates wake state from a session's events, in the indexing transaction and so exactly once.

use midwatch_api::heartbeat::WakeReply;
use midwatch_api::inbox::{Item, Subject};
use midwatch_api::session::TurnResult;
use midwatch_api::{Code, ItemId, SessionId, WakeId};
use midwatch_config::Hook;
use midwatch_runtime::inbox::{self, Topic};
use midwatch_session::State;
use midwatch_store::Connection;
use midwatch_store::rusqlite::Result;
use midwatch_supervisor::EndedTurn;

use super::health;
use crate::tables::{events, states};
use crate::{is_permanent_failure, reply};

/// The end of a wake's turn.
pub(crate) struct WakeEnded {
    wake: WakeId,
    reply: WakeReply,
    notice: Option<Item>,
}

impl WakeEnded {
    /// Returns `None` if the turn was not a wake.
    pub fn from_turn(EndedTurn { snapshot, last_message }: &EndedTurn) -> Option<Self> {
        let (turn, name) = (&snapshot.turn, snapshot.name.as_ref().unwrap_or(&snapshot.agent));
        let (wake, added_at) = (turn.origin.as_ref()?.wake_event_id, turn.ended_at?);
        let TurnResult { error, denied, .. } = turn.result.as_ref()?;
        let (reply, lines) = match (error, reply::get_notice(last_message)) {
            // The user caused a cancellation, and a provider backoff has its own inbox item.
            (Some(error), _)
                if error.code == Code::Cancelled || error.code.is_temporary_provider_failure() =>
            {
                (WakeReply::Failed, Vec::new())
            }
            (Some(error), _) => {
                let paused = is_permanent_failure(error).then(|| {
                    format!("Its wakes pause until `midwatch send {} …` succeeds.", snapshot.id)
                });
                let failed = format!("{name} was woken, and failed: {error}");
                (
                    WakeReply::Failed,
                    [Some(failed), error.hint.clone(), paused].into_iter().flatten().collect(),
                )
            }
            (None, Some(text)) => {
                let denied = denied.iter().map(|action| format!("denied: {action}"));
                (WakeReply::Notice, [format!("{name}: {text}")].into_iter().chain(denied).collect())
            }
            (None, None) => (WakeReply::Quiet, Vec::new()),
        };
        let (id, subject, session) = (ItemId::random(), Subject::Notice, Some(snapshot.id));
        let item = || Item { id, subject, summary: lines.join("\n"), session, added_at };
        Some(Self { wake, reply, notice: (!lines.is_empty()).then(item) })
    }

    pub fn is_quiet(&self) -> bool {
        self.reply == WakeReply::Quiet
    }

    /// Records the reply, and adds the notice to the inbox if there is one.
    pub fn record_reply(self, db: &Connection, session: SessionId, hooks: &[Hook]) -> Result<()> {
        events::set_reply(db, self.wake, self.reply)?;
        let Some(item) = self.notice else { return Ok(()) };
        // A failure notice is superseded by the next one, or by the user's next prompt. A report
        // stays.
        let topic = match self.reply {
            WakeReply::Failed => Topic::Notices(session),
            _ => Topic::Heartbeat(self.wake.to_string()),
        };
        inbox::close_topic(db, &topic, "superseded")?;
        inbox::add_item(db, hooks, &topic, &item)
    }
}

/// Handles a change of the session's status. Returns whether the scheduler must run a cycle.
pub(crate) fn handle_state_change(db: &Connection, state: &State, hooks: &[Hook]) -> Result<bool> {
    let session = state.spec.id;
    if state.is_stopping_or_stopped() {
        states::unschedule_session(db, session)?;
    }
    health::schedule_report(db, hooks, session)?;
    // A notification, or a claimable run, may have waited for the session to become idle.
    Ok(state.current_turn().is_none() && states::mark_dirty(db, session)?)
}
