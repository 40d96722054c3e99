//! The ids of workflow runs, in Yield's format.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Code, Error, clock};

/// The id of a workflow run: `run_`, its start time in Unix seconds, `_` and ten hexadecimal
/// digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct WorkflowRunId(u64, u64);

impl WorkflowRunId {
    const RANDOM_BITS: u32 = 40;

    /// Generates an id from the current time and 40 random bits.
    pub fn random() -> Self {
        let random = getrandom::u64().expect("the OS provides random numbers");
        Self(clock::now().as_second().unsigned_abs(), random >> (64 - Self::RANDOM_BITS))
    }
}

impl FromStr for WorkflowRunId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let (second, random) = text.strip_prefix("run_")?.split_once('_')?;
            let id = Self(second.parse().ok()?, u64::from_str_radix(random, 16).ok()?);
            (id.to_string() == text).then_some(id)
        };
        parse()
            .ok_or_else(|| Code::UnknownId.with_message(format!("`{text}` is not the id of a run")))
    }
}

impl TryFrom<String> for WorkflowRunId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<WorkflowRunId> for String {
    fn from(id: WorkflowRunId) -> Self {
        id.to_string()
    }
}

impl fmt::Display for WorkflowRunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "run_{}_{:010x}", self.0, self.1)
    }
}

impl fmt::Debug for WorkflowRunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
