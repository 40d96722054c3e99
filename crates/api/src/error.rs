//! The error that users and programs see.

use std::fmt::Display;
use std::io::{self, ErrorKind};

use rustix::io::Errno;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A result whose error type is [`Error`] by default.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error with a stable code, a message, and an optional hint on how to recover.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// The stable, machine-readable kind of the error.
    pub code: Code,
    /// What failed, and why.
    pub message: String,
    /// A suggestion on how to recover.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
}

impl Error {
    /// Returns the error for a `file` whose `format` is newer than `supported`.
    pub fn newer_format(file: &std::path::Path, format: u32, supported: u32) -> Self {
        let message = format!(
            "a newer version of Midwatch wrote {}: it has format {format}, and this version knows {supported}",
            file.display()
        );
        Code::NewerFormat.with_message(message).hint("Upgrade Midwatch. The file is untouched.")
    }

    /// Returns the same error with `code` as its code.
    #[must_use]
    pub fn with_code(self, code: Code) -> Self {
        Self { code, ..self }
    }

    /// Attaches a suggestion on how to recover.
    #[must_use]
    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }
}

/// A stable name for each kind of error, and for each reason why a turn did not succeed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Code {
    // The request
    Usage,
    UnknownId,
    AmbiguousId,
    UnknownAgent,
    Unauthorized,
    Forbidden,
    AlreadyAnswered,
    SessionStopped,
    TakenOver,
    QueueFull,
    Unusable,
    // An agent's tools
    UnknownTool,
    ToolNotAllowed,
    ForeignChannel,
    ForeignRun,
    ReservedRole,
    SpawnTooDeep,
    SpawnBudgetSpent,
    WiderPermissions,
    CommandNotAllowed,
    SessionBusy,
    // A change to a wake policy
    AgentNotFound,
    Invalid,
    NoPolicy,
    PathEscape,
    ReadOnly,
    RevisionNotFound,
    // The user's files and machine
    InvalidConfig,
    InvalidAgentFile,
    InvalidScript,
    InvalidHome,
    Io,
    Storage,
    DamagedDatabase,
    DamagedLog,
    NewerFormat,
    DaemonRunning,
    DaemonUnreachable,
    WorkerUnreachable,
    EngineUnreachable,
    EngineRefused,
    // The agent
    AgentMissing,
    AgentCrashed,
    AgentUnresponsive,
    AgentProtocol,
    AgentError,
    AgentGaveUp,
    AgentRefused,
    LoginRequired,
    AccountError,
    UsageLimit,
    ProviderUnavailable,
    QuotaReserved,
    ContextFull,
    ReloadFailed,
    // Tasks
    WrongStatus,
    NotClaimed,
    NotHolder,
    LeaseExpired,
    RunFinished,
    RunFailed,
    NoChange,
    NoChangeNeeded,
    AgentBlocked,
    InputRequired,
    Findings,
    ChangesRequested,
    Conflict,
    Unmerged,
    Git,
    InvalidPlan,
    // The turn
    CheckFailed,
    CheckInconclusive,
    ProtectedChanged,
    NotReturned,
    SetupFailed,
    Interrupted,
    Stalled,
    TimeLimit,
    Cancelled,
    // A workflow, and its run
    InvalidWorkflow,
    Diverged,
    ProgramFailed,
    ProgramTimeout,
    InvalidProgramOutput,
    DriverLost,
    StepBudgetSpent,
    // A response to a workflow's step
    DigestMismatch,
    RunClosed,
    WrongRun,
    NoPendingOperation,
    DuplicateResponse,
    StaleResponse,
    WrongRequest,
    NotAnswerable,
    ResponseFailed,
    RepeatedAnswer,
    SchemaInvalid,
    /// A code from a newer version.
    #[serde(other)]
    Unknown,
}

impl Code {
    /// Creates an [`Error`] with this code and `message`.
    pub fn with_message(self, message: impl Into<String>) -> Error {
        Error { code: self, message: message.into(), hint: None }
    }

    /// Whether the provider cannot serve any turn for now, so that the work is not at fault.
    pub fn is_provider_failure(self) -> bool {
        self.is_temporary_provider_failure()
            || self.is_credential_failure()
            || matches!(self, Self::AgentMissing | Self::QuotaReserved)
    }

    /// Whether the provider fails for a reason that ends without the user's intervention.
    pub fn is_temporary_provider_failure(self) -> bool {
        matches!(self, Self::UsageLimit | Self::ProviderUnavailable)
    }

    /// Whether the provider rejects the agent's login or its account.
    pub fn is_credential_failure(self) -> bool {
        matches!(self, Self::LoginRequired | Self::AccountError)
    }

    /// Whether the request itself is invalid, as opposed to a failure while executing it.
    pub fn is_usage_error(self) -> bool {
        matches!(self, Self::Usage | Self::UnknownId | Self::AmbiguousId | Self::UnknownAgent)
            || matches!(self, Self::AgentNotFound | Self::RevisionNotFound)
    }
}

/// Like [`Context`], for I/O on a path, a program or an address that the caller supplied.
pub trait InputContext<T> {
    /// Maps the error to "cannot `action`: cause". The code is [`Code::Unusable`] if the supplied
    /// value caused the error, and [`Code::Io`] otherwise.
    fn input_context(self, action: impl Display) -> Result<T>;
}

impl<T> InputContext<T> for io::Result<T> {
    fn input_context(self, action: impl Display) -> Result<T> {
        use ErrorKind::{
            AddrInUse, AddrNotAvailable, AlreadyExists, ArgumentListTooLong, InvalidFilename,
            InvalidInput, IsADirectory, NotADirectory, NotFound, PermissionDenied,
            ReadOnlyFilesystem,
        };
        let code = match self.as_ref().map_err(io::Error::kind) {
            Err(
                AddrInUse | AddrNotAvailable | AlreadyExists | ArgumentListTooLong
                | InvalidFilename | InvalidInput | IsADirectory | NotADirectory | NotFound
                | PermissionDenied | ReadOnlyFilesystem,
            ) => Code::Unusable,
            // A symlink loop (`ELOOP`) has no stable `ErrorKind`.
            _ if self.as_ref().err().and_then(Errno::from_io_error) == Some(Errno::LOOP) => {
                Code::Unusable
            }
            _ => Code::Io,
        };
        self.context(action).map_err(|error| error.with_code(code))
    }
}

/// Converts a low-level error into an [`Error`] that names the failed action.
pub trait Context<T> {
    /// Maps the error to "cannot `action`: cause", with [`Code::Io`].
    fn context(self, action: impl Display) -> Result<T>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn context(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| Code::Io.with_message(format!("cannot {action}: {cause}")))
    }
}
