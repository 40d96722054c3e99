//! The id of a run of any kind, as accepted by `await`, `status`, `logs` and `cancel`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::SessionId;

/// The id of a session, a task or a workflow run. The id's prefix identifies its kind.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(untagged)]
pub enum RunId {
    #[strum(transparent)]
    Session(SessionId),
    #[strum(transparent)]
    Task(crate::TaskId),
    #[strum(transparent)]
    Workflow(crate::workflow::WorkflowRunId),
}

impl RunId {
    /// Returns the session id, if the run is a session.
    pub fn as_session(&self) -> Option<SessionId> {
        if let Self::Session(id) = self { Some(*id) } else { None }
    }
}
