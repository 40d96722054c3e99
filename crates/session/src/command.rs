//! Pure decisions: the events that a command, the end of a turn or the exit of a worker adds to the
//! log.

use midwatch_api::event::Event;
use midwatch_api::heartbeat::WakeOrigin;
use midwatch_api::ops::{TurnOptions, check_prompt};
use midwatch_api::permission::{Permissions, Verdict};
use midwatch_api::session::{Changes, CheckStatus, TurnResult, TurnRules};
use midwatch_api::status::Phase;
use midwatch_api::{Code, Error, IdempotencyKey, ItemId, Result, TurnNumber};
use midwatch_config::resolve_turn_rules;
use midwatch_process::ProcessId;
use serde::{Deserialize, Serialize};

use crate::{LifecycleState, OpenTurn, State};

/// The maximum number of queued or running turns in a session.
const MAX_OPEN_TURNS: usize = 100;

/// A request to change a session. Every command is idempotent.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    /// Queues a turn, unless `key` has already queued one.
    Prompt { key: IdempotencyKey, text: String, options: TurnOptions },
    /// Starts a wake, which has no check. It is rejected, not queued, if the session is busy.
    Wake {
        key: IdempotencyKey,
        text: String,
        #[serde(rename = "ceiling")]
        max_permissions: Permissions,
        origin: Box<WakeOrigin>,
    },
    /// Cancels `turn`, if it is open.
    Cancel { turn: TurnNumber },
    /// Answers an open permission request.
    Answer { request: ItemId, verdict: Verdict },
    /// Parks the session as soon as it has no open turn.
    Park,
    /// Cancels all open turns and stops the session.
    Stop,
    /// Cancels the running turn, and suspends the queue for the process `owner`.
    TakeOver {
        #[serde(rename = "holder")]
        owner: ProcessId,
    },
    /// Ends a takeover.
    Release,
}

impl State {
    /// Returns the events that record `command`. A worker acts on the resulting state, never on the
    /// command itself.
    pub fn decide_command(&self, command: Command) -> Result<Vec<Event>> {
        let id = self.spec.id;
        match command {
            Command::Prompt { key, .. } | Command::Wake { key, .. }
                if self.find_turn_by_key(key).is_some() =>
            {
                Ok(vec![])
            }
            Command::Prompt { .. } | Command::Wake { .. } | Command::TakeOver { .. }
                if self.is_stopping_or_stopped() =>
            {
                let error = Code::SessionStopped.with_message(format!("session {id} was stopped"));
                Err(error.hint("Open a new one with `midwatch run`."))
            }
            Command::Prompt { .. } if self.turn_queue.len() >= MAX_OPEN_TURNS => {
                let message = format!("session {id} has {MAX_OPEN_TURNS} turns open already");
                Err(Code::QueueFull
                    .with_message(message)
                    .hint(format!("Run `midwatch await {id}`.")))
            }
            Command::Prompt { key, text, options } => {
                self.queue_turn(key, text, resolve_turn_rules(&self.spec.rules, &options)?)
            }
            Command::Wake { .. }
                if self.current_turn().is_some() || self.takeover_owner.is_some() =>
            {
                Err(Code::SessionBusy.with_message(format!("session {id} is busy")))
            }
            Command::Wake { key, text, max_permissions, origin } => {
                let (max_permissions, origin, default_rules) =
                    (Some(max_permissions), Some(origin), self.spec.rules.clone());
                let rules = TurnRules {
                    verify: None,
                    task_check: None,
                    unattended: true,
                    max_permissions,
                    origin,
                    ..default_rules
                };
                self.queue_turn(key, text, rules)
            }
            Command::Cancel { turn } => {
                Ok(self.find_open_turn(turn).into_iter().filter_map(cancel_turn).collect())
            }
            Command::Answer { request, verdict } => {
                if self.requests.iter().any(|pending| pending.id == request) {
                    Ok(vec![Event::PermissionAnswered { id: request, verdict: Some(verdict) }])
                } else {
                    Err(Code::AlreadyAnswered.with_message(format!("{request} is no longer open")))
                }
            }
            Command::Park if self.lifecycle == LifecycleState::Live => {
                Ok(vec![Event::SessionParking])
            }
            Command::Park => Ok(vec![]),
            Command::Stop if self.is_stopping_or_stopped() => Ok(vec![]),
            Command::Stop => {
                let cancels = self.turn_queue.iter().filter_map(cancel_turn);
                Ok([Event::SessionStopping].into_iter().chain(cancels).collect())
            }
            Command::TakeOver { .. } if self.spec.serves_a2a() => Err(Code::Usage
                .with_message(format!("{id} serves A2A callers, and cannot be taken over"))),
            Command::TakeOver { owner } => match self.takeover_owner {
                Some(current) if current == owner => Ok(vec![]),
                Some(other) => Err(Code::TakenOver
                    .with_message(format!("process {} has taken over session {id}", other.pid()))),
                None => {
                    Ok([vec![Event::TakeoverStarted { owner }], self.cancel_current_turn()]
                        .concat())
                }
            },
            Command::Release => {
                Ok(self.takeover_owner.map(|_| Event::TakeoverEnded).into_iter().collect())
            }
        }
    }

    fn queue_turn(
        &self,
        key: IdempotencyKey,
        prompt: String,
        rules: TurnRules,
    ) -> Result<Vec<Event>> {
        check_prompt(&prompt)?;
        Ok(vec![Event::TurnQueued { turn: self.newest_turn.next(), key, prompt, rules }])
    }

    /// Returns the events that end the current turn. The outcome is `done` only if the turn's
    /// check, if any, has passed.
    pub fn finish_turn(&self, error: Option<Error>, changes: Option<Changes>) -> Vec<Event> {
        let mut events = self.close_pending_requests();
        events.extend(self.current_turn().map(|turn| {
            let is_unverified = turn.check_status == CheckStatus::Failed
                || (turn.rules.verify.is_some() && turn.check_status != CheckStatus::Passed);
            let check_failed_error = || Code::CheckFailed.with_message("the check has not passed");
            build_turn_ended_event(
                turn,
                error.or_else(|| is_unverified.then(check_failed_error)),
                changes,
            )
        }));
        events
    }

    /// Returns the events that close the open permission requests without a verdict.
    pub fn close_pending_requests(&self) -> Vec<Event> {
        let ids = self.requests.iter().map(|request| request.id);
        ids.map(|id| Event::PermissionAnswered { id, verdict: None }).collect()
    }

    /// Returns the events to append after all of the session's processes have exited: they end a
    /// started turn, and park or stop the session.
    pub fn finalize_after_exit(&self) -> Vec<Event> {
        let mut events = match self.current_turn() {
            Some(turn) if turn.phase == Phase::Cancelling => {
                self.finish_turn(Some(cancelled_error()), None)
            }
            Some(turn) if turn.has_started() => {
                let error = Code::Interrupted
                    .with_message("the turn was interrupted: its worker or the machine went down")
                    .hint(format!("Continue with `midwatch send {} \"continue\"`.", self.spec.id));
                self.finish_turn(Some(error), None)
            }
            _ => self.close_pending_requests(),
        };
        events.extend(match self.lifecycle {
            LifecycleState::Live | LifecycleState::Parking => Some(Event::SessionParked),
            LifecycleState::Stopping => Some(Event::SessionStopped),
            LifecycleState::Parked | LifecycleState::Stopped => None,
        });
        events
    }

    /// Returns the events that mark the running turn as being cancelled.
    pub fn cancel_current_turn(&self) -> Vec<Event> {
        self.current_turn()
            .filter(|turn| turn.has_started())
            .and_then(cancel_turn)
            .into_iter()
            .collect()
    }

    /// Returns the cancellation error, if the running turn is being cancelled.
    pub fn get_cancellation_error(&self) -> Option<Error> {
        self.current_turn()
            .filter(|turn| turn.phase == Phase::Cancelling)
            .map(|_| cancelled_error())
    }
}

fn cancelled_error() -> Error {
    Code::Cancelled.with_message("the turn was cancelled")
}

/// Returns the event that cancels `open_turn`. A queued turn ends immediately; a started turn is
/// ended by its worker.
fn cancel_turn(open_turn: &OpenTurn) -> Option<Event> {
    match open_turn.phase {
        Phase::Cancelling => None,
        _ if open_turn.has_started() => Some(Event::TurnCancelling),
        _ => Some(build_turn_ended_event(open_turn, Some(cancelled_error()), None)),
    }
}

fn build_turn_ended_event(
    open_turn: &OpenTurn,
    error: Option<Error>,
    changes: Option<Changes>,
) -> Event {
    let result = TurnResult {
        outcome: TurnResult::derive_outcome(error.as_ref()),
        error,
        check_status: open_turn.check_status,
        changes,
        usage: open_turn.usage.clone(),
        denied: open_turn.denied.clone(),
        findings: open_turn.findings.clone(),
    };
    Event::TurnEnded { turn: open_turn.turn.number, result: Box::new(result) }
}
