//! The status of a run, and the single mapping from internal to public status.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::string_enum::string_enum;

string_enum! {
    /// The four ways in which a run ends.
    pub enum Outcome {
        Done,
        Failed,
        Timeout,
        Killed,
    }
}

/// The internal status that a run reports.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RawStatus {
    /// Work is in progress.
    Running,
    /// No work is in progress. The phase says whether the run has ended.
    Idle,
    /// The run waits for the user, a provider or a queue.
    Waiting,
    /// The run cannot continue. It is reported as failed.
    Blocked,
    /// The run has ended with this outcome.
    Ended(Outcome),
    /// The status is not known. It is reported as running.
    Unknown,
}

/// The public status of a run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Status {
    Running,
    Waiting,
    #[serde(untagged)]
    #[strum(transparent)]
    Ended(Outcome),
}

/// The current activity of a run, in more detail than its status.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Phase {
    Queued,
    Starting,
    Working,
    Checking,
    #[serde(rename = "held")]
    #[strum(serialize = "held")]
    BackingOff,
    Cancelling,
    #[serde(untagged)]
    #[strum(transparent)]
    Ended(Outcome),
}

/// The status fields that the snapshots of all kinds of run share. `await` reads only these.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Progress {
    /// Whether the run is running or waiting, or else its outcome.
    pub status: Status,
    /// The run's current activity, if known.
    pub phase: Option<Phase>,
    /// Whether the user has to answer a request.
    pub pending_permission: bool,
}

impl Progress {
    /// Maps the internal status `raw` and `phase` to the public status.
    pub fn from_raw_status(raw: RawStatus, phase: Option<Phase>, pending_permission: bool) -> Self {
        let (status, phase) = match (raw, phase) {
            // The run is still cleaning up, so clients must not see a terminal phase yet.
            (RawStatus::Running, Some(Phase::Ended(_))) => (Status::Running, None),
            (RawStatus::Idle, Some(Phase::Ended(outcome))) | (RawStatus::Ended(outcome), _) => {
                (Status::Ended(outcome), phase)
            }
            (RawStatus::Running | RawStatus::Idle | RawStatus::Unknown, _) => {
                (Status::Running, phase)
            }
            (RawStatus::Waiting, _) => (Status::Waiting, phase),
            (RawStatus::Blocked, _) => (Status::Ended(Outcome::Failed), phase),
        };
        Self { status, phase, pending_permission }
    }

    /// Whether the run has ended, with any outcome.
    pub fn is_complete(self) -> bool {
        matches!(self.status, Status::Ended(_))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_progress(
        raw: RawStatus,
        phase: Option<Phase>,
        expected: (&str, Option<Phase>, bool),
    ) {
        let progress = Progress::from_raw_status(raw, phase, false);
        let status = progress.status.to_string();
        assert_eq!((status.as_str(), progress.phase, progress.is_complete()), expected);
        let json = serde_json::to_value(progress).unwrap();
        assert_eq!(json["status"], status);
        assert_eq!(serde_json::from_value::<Progress>(json).unwrap(), progress);
    }

    #[test]
    fn every_raw_status_and_phase_maps_to_expected_progress() {
        let active_phases = [None, Some(Phase::Working)];
        for phase in active_phases {
            assert_progress(RawStatus::Running, phase, ("running", phase, false));
            assert_progress(RawStatus::Idle, phase, ("running", phase, false));
        }
        for (outcome, name) in [
            (Outcome::Done, "done"),
            (Outcome::Failed, "failed"),
            (Outcome::Timeout, "timeout"),
            (Outcome::Killed, "killed"),
        ] {
            let ended = Some(Phase::Ended(outcome));
            assert_progress(RawStatus::Running, ended, ("running", None, false));
            assert_progress(RawStatus::Idle, ended, (name, ended, true));
            for phase in active_phases.into_iter().chain([ended, Some(Phase::Ended(Outcome::Done))])
            {
                assert_progress(RawStatus::Ended(outcome), phase, (name, phase, true));
                assert_progress(RawStatus::Waiting, phase, ("waiting", phase, false));
                assert_progress(RawStatus::Blocked, phase, ("failed", phase, true));
                assert_progress(RawStatus::Unknown, phase, ("running", phase, false));
            }
        }
    }
}
