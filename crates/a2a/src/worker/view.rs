//! Folds log records into the A2A status of one turn.

use std::time::UNIX_EPOCH;

use a2a::{Message, Part, Role, TaskState, TaskStatus};
use jiff::Timestamp;
use midwatch_api::event::{Event, Record};
use midwatch_api::permission::{PermissionRequest, Verdict};
use midwatch_api::session::{ProviderBackoff, TurnResult};
use midwatch_api::status::Outcome;
use midwatch_api::{Code, IdempotencyKey, ItemId, Seq, SessionId, TurnNumber};
use serde_json::json;

use crate::rpc::format_error;

#[derive(Clone)]
pub(super) struct TurnView {
    pub session: SessionId,
    pub turn: TurnNumber,
    pub key: IdempotencyKey,
    pub first_seq: Seq,
    pub requests: Vec<PermissionRequest>,
    /// The request that was answered or expired last.
    pub last_closed_request: Option<ItemId>,
    phase: TurnPhase,
    /// The sequence number and time of the last status change.
    last_change: (Seq, Timestamp),
}

#[derive(Clone)]
enum TurnPhase {
    Queued,
    Running,
    BackingOff(ProviderBackoff, Option<String>),
    Ended(Box<TurnResult>),
}

pub(super) enum TurnChange<'a> {
    Text(&'a str),
    Status,
}

impl TurnView {
    /// Returns the view of the turn that `record` queues, if it is a `TurnQueued` record.
    pub fn from_queued_record(session: SessionId, record: &Record) -> Option<Self> {
        let &Event::TurnQueued { turn, key, .. } = &record.event else { return None };
        let (requests, last_change) = (Vec::new(), (record.seq, record.at));
        Some(Self {
            session,
            turn,
            key,
            first_seq: record.seq,
            requests,
            last_closed_request: None,
            phase: TurnPhase::Queued,
            last_change,
        })
    }

    pub fn apply<'a>(&mut self, record: &'a Record) -> Option<TurnChange<'a>> {
        match (&self.phase, &record.event) {
            (_, Event::TurnStarted { turn }) if *turn == self.turn => {
                self.phase = TurnPhase::Running;
            }
            (_, Event::TurnEnded { turn, result }) if *turn == self.turn => {
                self.phase = TurnPhase::Ended(result.clone());
            }
            // Turns run one at a time, so any other event belongs to the running turn.
            (TurnPhase::Queued | TurnPhase::Ended(_), _) => return None,
            (_, Event::Text { text }) => return Some(TurnChange::Text(text)),
            (_, Event::TurnBackedOff { backoff, provider_error }) => {
                self.phase = TurnPhase::BackingOff(*backoff, provider_error.clone());
            }
            (_, Event::TurnResumed) => self.phase = TurnPhase::Running,
            (_, Event::PermissionRequested(request)) => self.requests.push(request.clone()),
            (_, Event::PermissionAnswered { id, .. } | Event::PermissionExpired { id }) => {
                self.requests.retain(|request| request.id != *id);
                self.last_closed_request = Some(*id);
            }
            _ => return None,
        }
        self.last_change = (record.seq, record.at);
        Some(TurnChange::Status)
    }

    pub fn task_id(&self) -> String {
        format!("{}-{}", self.session, self.turn)
    }

    pub fn state(&self) -> TaskState {
        match &self.phase {
            TurnPhase::Queued => TaskState::Submitted,
            TurnPhase::BackingOff(ProviderBackoff { cause: Code::LoginRequired, .. }, _) => {
                TaskState::AuthRequired
            }
            TurnPhase::Running if !self.requests.is_empty() => TaskState::InputRequired,
            TurnPhase::Running | TurnPhase::BackingOff(..) => TaskState::Working,
            TurnPhase::Ended(result) => {
                match (result.outcome, result.error.as_ref().map(|error| error.code)) {
                    (Outcome::Done, _) => TaskState::Completed,
                    (Outcome::Killed, _) => TaskState::Canceled,
                    (_, Some(Code::AgentRefused)) => TaskState::Rejected,
                    (Outcome::Failed | Outcome::Timeout, _) => TaskState::Failed,
                }
            }
        }
    }

    /// Returns the time of the last status change, and its sequence number as a tiebreaker.
    pub fn get_sort_key(&self) -> (i128, u64) {
        (self.last_change.1.as_nanosecond(), self.last_change.0.0)
    }

    /// Whether the turn has ended or is waiting for the client.
    pub fn is_terminal_or_interrupted(&self) -> bool {
        !matches!(self.state(), TaskState::Submitted | TaskState::Working)
    }

    pub fn to_task_status(&self) -> TaskStatus {
        let parts: Vec<_> = match &self.phase {
            TurnPhase::Queued => Vec::new(),
            TurnPhase::Running => self.requests.iter().flat_map(build_permission_parts).collect(),
            TurnPhase::BackingOff(backoff, provider_error) => {
                let cause = provider_error
                    .as_ref()
                    .map_or_default(|provider_error| format!(": {provider_error}"));
                vec![Part::text(format!(
                    "waiting for {} until {}{cause}",
                    backoff.describe_cause(),
                    backoff.until
                ))]
            }
            TurnPhase::Ended(result) => {
                let reason = result.error.iter().map(|error| Part::text(format_error(error)));
                reason.chain([Part::data(json!(result))]).collect()
            }
        };
        TaskStatus {
            state: self.state(),
            message: (!parts.is_empty()).then(|| self.build_message(Role::Agent, parts)),
            timestamp: Some((UNIX_EPOCH + self.last_change.1.as_duration().unsigned_abs()).into()),
        }
    }

    pub fn build_message(&self, role: Role, parts: Vec<Part>) -> Message {
        Message {
            message_id: format!("{}-{}", self.task_id(), self.last_change.0),
            context_id: Some(self.session.to_string()),
            task_id: Some(self.task_id()),
            ..Message::new(role, parts)
        }
    }
}

fn build_permission_parts(PermissionRequest { id, action }: &PermissionRequest) -> [Part; 2] {
    let data =
        json!({ "request": id, "tool_call": action, "options": [Verdict::Allow, Verdict::Deny] });
    [Part::text(format!("The agent asks to {action}\nAnswer `allow` or `deny`.")), Part::data(data)]
}

#[cfg(test)]
mod tests {
    use midwatch_api::ops::TurnOptions;
    use midwatch_api::permission::Action;
    use midwatch_session::{Command, OpenTurn, State};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn create_session_state() -> State {
        let rules = json!({ "protect": [], "attempts": 1, "timeout": "1m", "unattended": false, "checks_alone": false });
        let spec = json!({
            "id": SessionId::random(), "agent": "a", "provider": "a", "backend": "local",
            "folder": "/", "workspace": "/", "permissions": "deny-all", "allow": [], "rules": rules,
        });
        State::new(serde_json::from_value(spec).unwrap())
    }

    /// Returns the events of the next action of the client, the agent or the worker, selected by
    /// `choice`.
    fn generate_events(state: &State, choice: u32) -> Vec<Event> {
        let decide = |command| state.decide_command(command).unwrap();
        let is_running = state.current_turn().is_some_and(OpenTurn::has_started);
        match (choice, state.current_turn(), state.requests.first()) {
            (0 | 1, ..) => decide(Command::Prompt {
                key: IdempotencyKey::random(),
                text: "go".into(),
                options: TurnOptions::default(),
            }),
            (10.., ..) => decide(Command::Cancel { turn: TurnNumber(choice - 9) }),
            (_, None, _) => Vec::new(),
            (_, Some(open_turn), _) if !is_running => {
                vec![Event::TurnStarted { turn: open_turn.turn.number }]
            }
            (2, _, Some(request)) => {
                decide(Command::Answer { request: request.id, verdict: Verdict::Allow })
            }
            (3 | 4, ..) => vec![Event::PermissionRequested(PermissionRequest {
                id: ItemId::random(),
                action: Action::default(),
            })],
            (5, ..) => state.finish_turn(state.get_cancellation_error(), None),
            (6, ..) => state.finalize_after_exit(),
            (_, Some(open_turn), _) => {
                vec![Event::Text { text: open_turn.turn.number.to_string() }]
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

        #[test]
        fn each_task_matches_its_turn_and_receives_only_its_own_text(
            choices in prop::collection::vec(0..14u32, 0..80),
        ) {
            let (mut state, mut views) = (create_session_state(), Vec::<TurnView>::new());
            for choice in choices {
                for event in generate_events(&state, choice) {
                    let record = Record { seq: state.seq.next(), at: Timestamp::UNIX_EPOCH, event };
                    state.apply(&record);
                    for view in &mut views {
                        if let Some(TurnChange::Text(text)) = view.apply(&record) {
                            prop_assert_eq!(text, view.turn.to_string());
                        }
                    }
                    views.extend(TurnView::from_queued_record(state.spec.id, &record));
                }
                for view in &views {
                    let expected = state.find_open_turn(view.turn).map(|turn| match turn.has_started() {
                        true if state.requests.is_empty() => TaskState::Working,
                        true => TaskState::InputRequired,
                        false => TaskState::Submitted,
                    });
                    prop_assert_eq!(Some(view.state()).filter(|task_state| !task_state.is_terminal()), expected);
                }
            }
        }
    }
}
