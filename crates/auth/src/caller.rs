//! The rights of a process that calls the daemon or a worker.

use midwatch_api::{Code, Result, SessionId};
use midwatch_config::Home;
use midwatch_process::Owner;

/// The identity of a calling process, which determines its access rights.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    /// The user: a process that belongs to no session.
    Operator,
    /// A process under this session's worker.
    Session(SessionId),
    /// A process that cannot be identified, and so has no rights.
    Unidentified,
}

impl Caller {
    /// Identifies the process `pid` by its ancestors, which its own environment cannot change.
    pub fn identify(home: &Home, pid: Option<i32>) -> Self {
        match pid.map(|pid| Owner::find_for_process(pid.cast_unsigned(), home.path())) {
            Some(Ok(None)) => Self::Operator,
            Some(Ok(Some(owner))) => {
                let session = owner.path().file_name().and_then(|name| name.to_str()?.parse().ok());
                session.map_or(Self::Unidentified, Self::Session)
            }
            Some(Err(_)) | None => Self::Unidentified,
        }
    }

    /// Returns the session that the caller works for, if any.
    pub fn as_session(self) -> Option<SessionId> {
        if let Self::Session(session) = self { Some(session) } else { None }
    }

    /// Returns whether the caller is the user, or works for `session`.
    pub fn may_see(self, session: SessionId) -> bool {
        [Self::Operator, Self::Session(session)].contains(&self)
    }
}

/// Fails with [`Code::Forbidden`], naming `action`, unless the current process is the
/// operator's.
pub fn require_operator(home: &Home, action: &str) -> Result<()> {
    match Caller::identify(home, Some(std::process::id().cast_signed())) {
        Caller::Operator => Ok(()),
        _ => Err(Code::Forbidden.with_message(format!("an agent's process may not {action}"))),
    }
}
