//! The state machine of `await`. Only a snapshot changes its state; events only trigger a new
//! snapshot.

use crate::status::{Outcome, Progress, Status};

/// The state of the awaited run, according to its latest snapshot.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// The run is in progress.
    #[default]
    Active,
    /// The run waits for the user's answer.
    PendingPermission,
    /// The run has ended with this outcome.
    Ended(Outcome),
}

/// An input of the state machine.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Input {
    /// A new snapshot of the run.
    Snapshot(Progress),
    /// An event after which a snapshot may differ.
    Lifecycle,
    /// Events may have been missed, as after a lost connection.
    Lagged,
    /// Any other event.
    Output,
}

/// What the caller must do after a transition.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    /// Keep waiting.
    Continue,
    /// Fetch a new snapshot.
    Resnapshot,
    /// Stop waiting.
    Exit,
}

impl State {
    /// Returns the next state and the action for `input`.
    pub fn apply_input(self, input: Input) -> (Self, Action) {
        match input {
            Input::Snapshot(Progress { status: Status::Ended(outcome), .. }) => {
                (Self::Ended(outcome), Action::Exit)
            }
            Input::Snapshot(Progress { pending_permission: true, .. }) => {
                (Self::PendingPermission, Action::Exit)
            }
            Input::Snapshot(_) => (Self::Active, Action::Continue),
            Input::Lifecycle | Input::Lagged => (self, Action::Resnapshot),
            Input::Output => (self, Action::Continue),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OUTCOMES: [Outcome; 4] =
        [Outcome::Done, Outcome::Failed, Outcome::Timeout, Outcome::Killed];

    fn list_states() -> impl Iterator<Item = State> {
        [State::Active, State::PendingPermission].into_iter().chain(OUTCOMES.map(State::Ended))
    }

    #[test]
    fn snapshot_determines_state_regardless_of_previous_state() {
        for state in list_states() {
            let apply_snapshot = |status, pending_permission| {
                state.apply_input(Input::Snapshot(Progress {
                    status,
                    phase: None,
                    pending_permission,
                }))
            };
            for status in [Status::Running, Status::Waiting] {
                assert_eq!(apply_snapshot(status, false), (State::Active, Action::Continue));
                assert_eq!(apply_snapshot(status, true), (State::PendingPermission, Action::Exit));
            }
            for (outcome, pending) in
                OUTCOMES.into_iter().flat_map(|outcome| [(outcome, false), (outcome, true)])
            {
                let expected = (State::Ended(outcome), Action::Exit);
                assert_eq!(apply_snapshot(Status::Ended(outcome), pending), expected);
            }
        }
    }

    #[test]
    fn no_event_changes_the_state_or_ends_the_wait() {
        for state in list_states() {
            assert_eq!(state.apply_input(Input::Lifecycle), (state, Action::Resnapshot));
            assert_eq!(state.apply_input(Input::Lagged), (state, Action::Resnapshot));
            assert_eq!(state.apply_input(Input::Output), (state, Action::Continue));
        }
    }
}
