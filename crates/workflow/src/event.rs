//! The events of a run's log, as defined by `yield.v1`. In a skill's log, Midwatch adds only
//! fields.

use std::path::PathBuf;

use midwatch_api::text::truncate_first_line;
use midwatch_api::workflow::WorkflowRunId;
use midwatch_api::{Code, Error, RawJson, Sequence, add_go_escapes};
use serde::{Deserialize, Serialize};

use crate::protocol::{Envelope, Request, Requirement, Skill, digest};

/// The version of the format in which logs are written.
pub(crate) const FORMAT: u32 = 1;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "type", content = "data")]
pub(crate) enum Event {
    #[serde(rename = "run.opened")]
    Opened {
        run_id: WorkflowRunId,
        skill_name: String,
        input_digest: String,
        supervisor_version: String,
        experiment: Option<RawJson>,
    },
    #[serde(rename = "run.initialization_failed")]
    InitializationFailed { code: String },
    #[serde(rename = "run.started")]
    Started(Box<RunBinding>),
    #[serde(rename = "operation.requested")]
    Requested(Envelope),
    #[serde(rename = "operation.completed")]
    Completed { sequence: Sequence, request_id: String, result: RawJson, result_digest: String },
    #[serde(rename = "response.rejected")]
    Rejected { reason: String, detail: String },
    #[serde(rename = "digest.migrated")]
    Migrated {
        from: String,
        to: String,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        sources: Vec<PathBuf>,
    },
    #[serde(rename = "replay.diverged")]
    Diverged(Divergence),
    #[serde(rename = "execution.failed")]
    Failed {
        code: FailureCode,
        #[serde(default)]
        detail: String,
    },
    #[serde(rename = "requirement.passed")]
    RequirementPassed(Requirement),
    #[serde(rename = "requirement.failed")]
    RequirementFailed(Requirement),
    /// The program is done, and the run's check waits for its agents to end. Native workflows only.
    #[serde(rename = "run.closing")]
    Closing { result: Option<RawJson> },
    #[serde(rename = "run.completed")]
    RunCompleted { result: Option<RawJson>, requirements: usize },
    #[serde(rename = "run.blocked")]
    Blocked {
        reason: String,
        cause: BlockCause,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        by: Option<ClosedBy>,
    },
    #[serde(rename = "run.refused")]
    Refused { reason: String },
}

/// The source, input and settings that a run is bound to at its start.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct RunBinding {
    pub run_id: WorkflowRunId,
    pub skill: Skill,
    #[serde(default)]
    pub input_digest: String,
    #[serde(default)]
    pub source_digest: String,
    /// Identifies which files the digest covers. It is empty in the oldest logs.
    #[serde(default)]
    pub source_digest_profile: String,
    #[serde(default)]
    pub supervisor_version: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub required_yield_version: Option<String>,
    pub experiment: Option<RawJson>,
    #[serde(default, rename = "midwatch")]
    pub settings: RunSettings,
}

/// Midwatch's additions to Yield's `run.started` event.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct RunSettings {
    /// The version of the log's format. Yield's own logs have none.
    pub format: u32,
    /// The working directory of commands and agents. `None` means the workflow's directory.
    #[serde(rename = "folder")]
    pub working_directory: Option<PathBuf>,
    pub input: Option<RawJson>,
    /// A shell command that must pass for the run to complete.
    pub verify: Option<String>,
    /// Whether the daemon performs the steps.
    pub unattended: bool,
    /// The files in a native workflow's digest.
    pub sources: Vec<PathBuf>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Divergence {
    pub sequence: Sequence,
    pub expected_digest: String,
    pub got_digest: String,
    #[serde(default)]
    pub detail: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FailureCode {
    SubprocessFailed,
    InvalidProgramOutput,
    ExecutionTimeout,
    CommandExecutionFailed,
    #[serde(other)]
    ExecutionFailed,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum BlockCause {
    Blocked,
    RequirementFailed,
    CompletionUnproven,
}

/// What closed a run that its program did not close.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ClosedBy {
    Cancel,
    Check,
}

impl Event {
    /// Creates the event that records the `result` of a step.
    pub fn completed(sequence: Sequence, request: &Request, result: RawJson) -> Self {
        let result_digest = digest(add_go_escapes(result.to_string()));
        Self::Completed { sequence, request_id: request.id.clone(), result, result_digest }
    }

    /// Creates the event for a rejected response. Yield cannot read a log with an unknown reason,
    /// so a skill's log gets the closest reason that Yield knows, with the exact one in `detail`.
    pub fn rejected(error: &Error, is_native: bool) -> Self {
        let logged_code = match error.code {
            code if is_native => code,
            Code::NotAnswerable => Code::WrongRequest,
            Code::RepeatedAnswer => Code::DuplicateResponse,
            Code::ResponseFailed | Code::CheckFailed => Code::SchemaInvalid,
            code => code,
        };
        let prefix = if logged_code == error.code {
            String::new()
        } else {
            format_rejection_reason(error.code) + ": "
        };
        Self::Rejected {
            reason: format_rejection_reason(logged_code),
            detail: prefix + &error.message,
        }
    }

    /// Creates the event that records whether `requirement` passed.
    pub fn from_requirement(requirement: Requirement) -> Self {
        if requirement.passed {
            Self::RequirementPassed(requirement)
        } else {
            Self::RequirementFailed(requirement)
        }
    }
}

/// Returns the kebab-case rejection reason for `code`.
pub(crate) fn format_rejection_reason(code: Code) -> String {
    code.to_string().replace('_', "-")
}

impl FailureCode {
    const CODES: [(Self, Code); 4] = [
        (Self::SubprocessFailed, Code::ProgramFailed),
        (Self::InvalidProgramOutput, Code::InvalidProgramOutput),
        (Self::ExecutionTimeout, Code::ProgramTimeout),
        (Self::CommandExecutionFailed, Code::Interrupted),
    ];

    /// Returns the failure code for an error code, or `ExecutionFailed` if none corresponds.
    pub fn from_code(code: Code) -> Self {
        Self::CODES.iter().find(|pair| pair.1 == code).map_or(Self::ExecutionFailed, |pair| pair.0)
    }

    /// Converts the failure to an error. `detail` is empty in events that Yield wrote.
    pub fn to_error(self, detail: &str) -> Error {
        let code = Self::CODES.iter().find(|pair| pair.0 == self).map_or(Code::Io, |pair| pair.1);
        code.with_message(if detail.is_empty() { "the program failed" } else { detail })
    }
}

impl Divergence {
    /// Describes the difference at step `sequence`. `None` means the end of the log for `recorded`,
    /// and the end of the program for `actual`.
    pub fn between(
        sequence: Sequence,
        recorded: Option<&Request>,
        actual: Option<&Request>,
    ) -> Self {
        let show = |request: Option<&Request>, fallback: &str| {
            request.map_or(fallback.into(), |request| {
                truncate_first_line(&RawJson::from_value(request).to_display_text(), 2000)
            })
        };
        Self {
            sequence,
            expected_digest: recorded.map_or_else(|| digest(""), Request::digest),
            got_digest: actual.map_or_else(|| digest(""), Request::digest),
            detail: format!(
                "the log has:      {}\nthe program asks: {}",
                show(recorded, "no more steps"),
                show(actual, "for no more steps")
            ),
        }
    }

    /// Converts the divergence to a `Diverged` error.
    pub fn to_error(&self) -> Error {
        let detail = self.detail.replace('\n', "\n  ");
        Code::Diverged
            .with_message(format!("step {} differs from the record\n  {detail}", self.sequence))
    }
}
