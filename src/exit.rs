//! The exit codes.

use std::process::ExitCode;

use midwatch_api::Error;
use midwatch_api::status::Outcome;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Done = 0,
    Error = 1,
    Usage = 2,
    NothingToClaim = 3,
    Failed = 10,
    TimedOut = 11,
    Killed = 12,
    NeedsPerson = 20,
    WaitTimedOut = 124,
}

impl Exit {
    pub fn from_error(error: &Error) -> Self {
        if error.code.is_usage_error() { Self::Usage } else { Self::Error }
    }
}

impl From<Outcome> for Exit {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Done => Self::Done,
            Outcome::Failed => Self::Failed,
            Outcome::Timeout => Self::TimedOut,
            Outcome::Killed => Self::Killed,
        }
    }
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(exit as u8)
    }
}
