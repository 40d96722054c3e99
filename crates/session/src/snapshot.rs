//! The public snapshot of a session, derived from its state.

use midwatch_api::session::{RunKind, SessionSnapshot, SessionStatus, Turn};
use midwatch_api::status::{Outcome, Phase, Progress, RawStatus};
use midwatch_api::{Seq, TurnNumber};

use crate::{LifecycleState, State};

impl State {
    /// Returns the number of the turn that was queued last.
    pub fn newest_turn(&self) -> TurnNumber {
        self.newest_turn
    }

    /// Returns the turn that a snapshot shows by default: the last open turn, or else the newest. A
    /// turn that was cancelled while queued therefore does not hide a running turn.
    pub fn get_default_turn(&self) -> TurnNumber {
        self.turn_queue.back().map_or(self.newest_turn, |open| open.turn.number)
    }

    /// Returns when the last turn ended, if no turn is open.
    pub fn idle_since(&self) -> Option<jiff::Timestamp> {
        self.last_turn_ended_at.filter(|_| self.turn_queue.is_empty())
    }

    /// Returns the turns that are queued or running, oldest first.
    pub fn open_turns(&self) -> impl Iterator<Item = &Turn> {
        self.turn_queue.iter().map(|open| &open.turn)
    }

    /// Returns the session's public lifecycle status.
    pub fn get_status(&self) -> SessionStatus {
        match self.lifecycle {
            LifecycleState::Stopped => SessionStatus::Stopped,
            _ if self.takeover_owner.is_some() => SessionStatus::TakenOver,
            LifecycleState::Parked if self.turn_queue.is_empty() => SessionStatus::Parked,
            _ => SessionStatus::Live,
        }
    }

    /// Returns the snapshot of an A2A worker's session that has had no turn. Its status is
    /// `waiting`, unless the session was stopped.
    pub fn build_initial_snapshot(&self, opened_at: jiff::Timestamp) -> SessionSnapshot {
        let turn = Turn {
            number: TurnNumber::default(),
            title: self.spec.task.clone().unwrap_or_default(),
            origin: None,
            verify: None,
            attempt: 0,
            first_seq: Seq::default(),
            queued_at: opened_at,
            started_at: None,
            ended_at: None,
            result: None,
        };
        let (raw, status) = match self.lifecycle {
            LifecycleState::Stopped => (RawStatus::Ended(Outcome::Killed), SessionStatus::Stopped),
            _ => (RawStatus::Waiting, SessionStatus::Live),
        };
        let progress = Progress::from_raw_status(raw, None, false);
        SessionSnapshot { progress, status, ..self.build_snapshot(turn) }
    }

    /// Returns the snapshot for `turn`. A queued turn reports the requests and the backoff of the
    /// current turn, which block it.
    pub fn build_snapshot(&self, turn: Turn) -> SessionSnapshot {
        let blocking_turn = self.current_turn().filter(|_| turn.result.is_none());
        let requests = blocking_turn.map_or_default(|_| self.requests.clone());
        let backoff = blocking_turn.and_then(|open| open.backoff);
        let is_waiting = backoff.is_some() || self.takeover_owner.is_some();
        let phase = self.find_open_turn(turn.number).map(|open| open.phase);
        let (raw, phase) = match &turn.result {
            Some(result) => (RawStatus::Idle, Some(Phase::Ended(result.outcome))),
            None if is_waiting => (RawStatus::Waiting, phase),
            None => (RawStatus::Running, phase),
        };
        SessionSnapshot {
            id: self.spec.id,
            kind: RunKind::Session,
            progress: Progress::from_raw_status(raw, phase, !requests.is_empty()),
            name: self.spec.name.clone(),
            agent: self.spec.agent.clone(),
            directory: self.spec.directory.clone(),
            permissions: self.spec.permissions,
            status: self.get_status(),
            total_usage: self.total_usage.clone(),
            parent: self.spec.lineage.as_ref().and_then(|lineage| lineage.parent),
            role: self.spec.lineage.as_ref().map(|lineage| lineage.role.clone()),
            requests,
            backoff,
            queued_behind: blocking_turn
                .map(|open| open.turn.number)
                .filter(|&first| first != turn.number),
            after_failure: self.last_failed_turn.filter(|_| turn.is_automatic_wake()),
            turn,
            seq: self.seq,
        }
    }
}
