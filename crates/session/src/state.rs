//! A session's state as a fold over its log. The worker, recovery and the indexer share one
//! `apply`.

use std::collections::VecDeque;
use std::sync::Arc;

use jiff::Timestamp;
use midwatch_api::event::{Baseline, Conversation, Event, Record, Violations};
use midwatch_api::evidence::Finding;
use midwatch_api::permission::{Action, PermissionRequest, Permissions, Verdict};
use midwatch_api::quota::Quota;
use midwatch_api::session::{
    CheckStatus, ProviderBackoff, SessionSpec, Turn, TurnResult, TurnRules, Usage,
};
use midwatch_api::status::Phase;
use midwatch_api::text::truncate_first_line;
use midwatch_api::{IdempotencyKey, ItemId, Seq, TurnNumber};
use midwatch_process::ProcessId;

/// The number of recent idempotency keys that are kept to detect a repeated prompt.
const MAX_RECENT_KEYS: usize = 256;
/// The maximum number of denied actions in a turn's result.
const MAX_LISTED_DENIALS: usize = 50;

/// The internal lifecycle state of a session.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LifecycleState {
    /// No turn has started since the session was opened or last parked.
    Parked,
    /// A turn has started since the session was opened or last parked.
    Live,
    /// The session parks when it has no open turn, unless another turn starts first.
    Parking,
    /// A stop was requested, and processes may still be running.
    Stopping,
    /// The session is stopped permanently.
    Stopped,
}

/// A turn that is queued or running.
#[derive(Debug, Clone)]
pub struct OpenTurn {
    /// The turn's public fields.
    pub turn: Turn,
    /// The complete text of the prompt.
    pub prompt: Arc<str>,
    /// The turn's check and limits.
    pub rules: TurnRules,
    /// The turn's current activity.
    pub phase: Phase,
    /// The provider backoff that the work waits for, if any.
    pub backoff: Option<ProviderBackoff>,
    pub(crate) check_status: CheckStatus,
    pub(crate) usage: Usage,
    /// The actions that were denied so far, up to a limit.
    pub denied: Vec<String>,
    /// The findings of the last check.
    pub(crate) findings: Vec<Finding>,
    /// Whether a prompt was sent, and the token counts of its response have not been recorded.
    awaits_response: bool,
    /// Whether the agent has called a tool or reported a cost, or a check has run.
    has_worked: bool,
}

impl OpenTurn {
    /// Whether the turn has left the queue.
    pub fn has_started(&self) -> bool {
        self.turn.started_at.is_some()
    }

    /// Whether the agent is working on a prompt.
    pub fn is_prompting(&self) -> bool {
        self.phase == Phase::Working && self.awaits_response
    }
}

/// The state of a session after the events up to `seq`.
#[derive(Debug, Clone)]
#[expect(clippy::struct_excessive_bools, reason = "the flags are independent")]
pub struct State {
    /// The session's immutable settings.
    pub spec: SessionSpec,
    /// The sequence number of the last applied event.
    pub seq: Seq,
    /// The session's lifecycle state.
    pub lifecycle: LifecycleState,
    /// The process that has taken over the session.
    pub takeover_owner: Option<ProcessId>,
    /// The permission requests that wait for the user.
    pub requests: Vec<PermissionRequest>,
    /// Whether a request has expired, and the user has not answered one since.
    pub has_expired_request: bool,
    /// The protected files that an earlier turn left changed.
    pub violations: Violations,
    /// The expected digests of the protected files, from the start of a turn's protection until its
    /// last comparison.
    pub baseline: Option<Arc<Baseline>>,
    /// Whether the agent has produced any output, and therefore has read its instructions.
    pub has_replied: bool,
    /// The total usage of all turns.
    pub total_usage: Usage,
    /// The cost of the current conversation.
    pub conversation_cost: f64,
    /// Whether an earlier conversation was lost, so that a new one needs a summary of it.
    pub has_lost_conversation: bool,
    /// The quota that the agent reported last.
    pub quota: Quota,
    /// The open turns, oldest first. Only the first can have started.
    pub(crate) turn_queue: VecDeque<OpenTurn>,
    pub(crate) newest_turn: TurnNumber,
    pub(crate) last_turn_ended_at: Option<Timestamp>,
    /// The last turn that was not an automatic wake, if its outcome was not `done`.
    pub(crate) last_failed_turn: Option<TurnNumber>,
    conversation: Option<Conversation>,
    was_prompted: bool,
    /// Whether a prompt is known to have passed the agent's authentication.
    has_authenticated: bool,
    recent_keys: VecDeque<(IdempotencyKey, TurnNumber)>,
}

impl State {
    /// Creates the state of a session before its first event.
    pub fn new(spec: SessionSpec) -> Self {
        Self {
            spec,
            seq: Seq::default(),
            lifecycle: LifecycleState::Parked,
            takeover_owner: None,
            requests: Vec::new(),
            has_expired_request: false,
            violations: Violations::new(),
            baseline: None,
            has_replied: false,
            total_usage: Usage::default(),
            conversation_cost: 0.0,
            has_lost_conversation: false,
            quota: Quota::default(),
            turn_queue: VecDeque::new(),
            newest_turn: TurnNumber::default(),
            last_turn_ended_at: None,
            last_failed_turn: None,
            conversation: None,
            was_prompted: false,
            has_authenticated: false,
            recent_keys: VecDeque::new(),
        }
    }

    /// Returns the running turn, or else the next queued turn.
    pub fn current_turn(&self) -> Option<&OpenTurn> {
        self.turn_queue.front()
    }

    /// Returns the turn that a worker should execute: none while the session is taken over or
    /// stopping.
    pub fn get_runnable_turn(&self) -> Option<&OpenTurn> {
        self.current_turn()
            .filter(|_| self.takeover_owner.is_none() && !self.is_stopping_or_stopped())
    }

    /// Returns turn `number`, if it is queued or running.
    pub fn find_open_turn(&self, number: TurnNumber) -> Option<&OpenTurn> {
        self.turn_queue.iter().find(|open| open.turn.number == number)
    }

    /// Returns the permission level of the current turn, or else of the session.
    pub fn get_effective_permissions(&self) -> Permissions {
        self.current_turn()
            .map_or(self.spec.permissions, |open| open.rules.get_effective_permissions(&self.spec))
    }

    /// Whether the session is stopping or stopped.
    pub fn is_stopping_or_stopped(&self) -> bool {
        matches!(self.lifecycle, LifecycleState::Stopping | LifecycleState::Stopped)
    }

    /// Returns the conversation that a new agent process must reload. A conversation without a
    /// prompt is empty, and is not returned.
    pub fn get_conversation_to_reload(&self) -> Option<&Conversation> {
        self.conversation.as_ref().filter(|_| self.was_prompted)
    }

    /// Whether the agent process can be stopped without losing the conversation.
    pub fn can_park(&self) -> bool {
        self.get_conversation_to_reload().is_none_or(|conversation| conversation.reloadable)
    }

    /// Returns the turn that the prompt with `key` queued, if `key` is recent.
    pub fn find_turn_by_key(&self, key: IdempotencyKey) -> Option<TurnNumber> {
        self.recent_keys
            .iter()
            .rev()
            .find(|(recent_key, _)| *recent_key == key)
            .map(|&(_, turn)| turn)
    }

    /// Applies the next record, and returns the turn that it ends, if any.
    pub fn apply(&mut self, record: &Record) -> Option<Turn> {
        self.seq = record.seq;
        match &record.event {
            Event::SessionParking => self.lifecycle = LifecycleState::Parking,
            Event::SessionParked => self.lifecycle = LifecycleState::Parked,
            Event::SessionStopping => self.lifecycle = LifecycleState::Stopping,
            Event::SessionStopped => self.lifecycle = LifecycleState::Stopped,
            Event::TakeoverStarted { owner } => self.takeover_owner = Some(*owner),
            Event::TakeoverEnded => self.takeover_owner = None,
            Event::AgentReady { conversation, reloaded } => {
                self.conversation = Some(conversation.clone());
                if !reloaded {
                    self.conversation_cost = 0.0;
                }
            }
            Event::ConversationLost { .. } => {
                (self.was_prompted, self.has_replied) = (false, false);
                (self.has_lost_conversation, self.has_authenticated) = (true, false);
            }
            Event::TurnQueued { turn, key, prompt, rules } => {
                self.enqueue_turn(record, *turn, *key, prompt, rules);
            }
            Event::TurnStarted { .. } => self.lifecycle = LifecycleState::Live,
            Event::TurnEnded { turn, result } => return self.end_turn(*turn, record.at, result),
            Event::Prompt { .. } => self.was_prompted = true,
            Event::Text { .. } => self.has_replied = true,
            Event::ToolEnded { .. } | Event::CheckStarted { .. } => {
                (self.has_replied, self.has_authenticated) = (true, true);
            }
            Event::Usage(usage) => {
                self.total_usage += usage;
                self.conversation_cost += usage.cost.as_ref().map_or(0.0, |cost| cost.amount);
            }
            Event::Quota(quota) => self.quota.clone_from(quota),
            Event::PermissionRequested(request) => self.requests.push(request.clone()),
            Event::PermissionAnswered { id, verdict } => {
                self.has_expired_request &= verdict.is_none();
                self.close_request(*id, *verdict);
            }
            Event::PermissionExpired { id } => {
                self.has_expired_request = true;
                self.close_request(*id, Some(Verdict::Deny));
            }
            Event::TurnBackedOff { backoff, provider_error: Some(_) }
                if backoff.cause.is_credential_failure() =>
            {
                self.discard_unauthenticated_conversation();
            }
            Event::ProtectStarted(baseline) => self.baseline = Some(Arc::new(baseline.clone())),
            Event::ProtectViolated { files } => {
                (self.violations, self.baseline) = (files.clone(), None);
            }
            _ => {}
        }
        self.turn_queue.front_mut()?.apply(record);
        None
    }

    fn enqueue_turn(
        &mut self,
        record: &Record,
        number: TurnNumber,
        key: IdempotencyKey,
        text: &str,
        rules: &TurnRules,
    ) {
        self.newest_turn = number;
        if self.recent_keys.len() == MAX_RECENT_KEYS {
            self.recent_keys.pop_front();
        }
        self.recent_keys.push_back((key, number));
        self.turn_queue.push_back(OpenTurn {
            turn: Turn {
                number,
                title: truncate_first_line(text, 120),
                origin: rules.origin.clone(),
                verify: rules.verify.clone(),
                attempt: 0,
                first_seq: record.seq,
                queued_at: record.at,
                started_at: None,
                ended_at: None,
                result: None,
            },
            prompt: text.into(),
            rules: rules.clone(),
            phase: Phase::Queued,
            backoff: None,
            check_status: CheckStatus::Unchecked,
            usage: Usage::default(),
            denied: Vec::new(),
            findings: Vec::new(),
            awaits_response: false,
            has_worked: false,
        });
    }

    fn end_turn(&mut self, number: TurnNumber, at: Timestamp, result: &TurnResult) -> Option<Turn> {
        let index = self.turn_queue.iter().position(|open| open.turn.number == number)?;
        let turn = self.turn_queue.remove(index)?.turn;
        self.last_turn_ended_at = Some(at);
        if !turn.is_automatic_wake() {
            self.last_failed_turn = result.error.is_some().then_some(number);
        }
        if result.error.as_ref().is_some_and(|error| error.code.is_credential_failure()) {
            self.discard_unauthenticated_conversation();
        } else {
            self.has_authenticated |= self.was_prompted;
        }
        Some(Turn { ended_at: Some(at), result: Some(result.clone()), ..turn })
    }

    /// Discards the conversation if the agent has never authenticated, because it may have stored
    /// nothing to reload.
    fn discard_unauthenticated_conversation(&mut self) {
        if !self.has_authenticated {
            (self.was_prompted, self.has_replied) = (false, false);
        }
    }

    fn close_request(&mut self, id: ItemId, verdict: Option<Verdict>) {
        let closed = self.requests.extract_if(.., |request| request.id == id).next();
        if let (Some(request), Some(Verdict::Deny), Some(open)) =
            (closed, verdict, self.turn_queue.front_mut())
        {
            open.record_denial(&request.action);
        }
    }
}

impl OpenTurn {
    fn apply(&mut self, record: &Record) {
        match &record.event {
            Event::TurnStarted { .. } => {
                self.turn.started_at = Some(record.at);
                self.set_phase(Phase::Starting, None);
            }
            Event::TurnBackedOff { backoff, .. } => {
                // A prompt that the provider has only rejected does not count against a budget.
                if !self.has_worked {
                    self.turn.attempt = 0;
                }
                self.set_phase(Phase::BackingOff, Some(*backoff));
            }
            Event::TurnResumed => self.set_phase(Phase::Starting, None),
            Event::TurnCancelling => self.set_phase(Phase::Cancelling, None),
            Event::Prompt { attempt, .. } => {
                (self.turn.attempt, self.awaits_response) = (*attempt, true);
                self.set_phase(Phase::Working, None);
            }
            Event::ToolStarted { .. } | Event::ToolEnded { .. } => self.has_worked = true,
            Event::CheckStarted { .. } => {
                self.has_worked = true;
                self.set_phase(Phase::Checking, None);
            }
            Event::CheckEnded(check) => {
                self.findings.clone_from(&check.findings);
                self.check_status = match (check.passed, &check.command) {
                    (true, Some(_)) => CheckStatus::Passed,
                    (true, None) => CheckStatus::Unchecked,
                    (false, _) => CheckStatus::Failed,
                };
            }
            Event::Usage(usage) => {
                self.usage += usage;
                self.awaits_response &= usage.tokens.is_none();
                self.has_worked |= usage.cost.is_some();
            }
            Event::PermissionDecided { action, verdict: Verdict::Deny, .. } => {
                self.record_denial(action);
            }
            _ => {}
        }
    }

    fn set_phase(&mut self, phase: Phase, backoff: Option<ProviderBackoff>) {
        // A cancellation is irreversible.
        if self.phase != Phase::Cancelling {
            (self.phase, self.backoff) = (phase, backoff);
        }
    }

    fn record_denial(&mut self, action: &Action) {
        if self.denied.len() < MAX_LISTED_DENIALS {
            self.denied.push(truncate_first_line(&action.to_string(), 200));
        }
    }
}
