//! Workers: the processes or containers that host sessions, and optionally serve A2A.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::limits::WORKER_TASK;
use crate::ops::{Environment, SessionOptions, TurnOptions};
use crate::string_enum::string_enum;
use crate::{Code, Result, SessionId};

/// The backend whose workers are processes on the daemon's machine.
pub const LOCAL_BACKEND: &str = "local";

crate::ops::operations! {
    "worker.create": CreateWorker => CreatedWorker, Operator;
    "worker.list": ListWorkers => WorkerList, Operator;
    "worker.stop": StopWorker => StoppedWorker, Operator;
}

/// Fails with [`Code::Usage`] if the worker's `task` is blank or exceeds its size limit.
pub fn check_task(task: &str) -> Result<()> {
    if task.trim().is_empty() {
        return Err(Code::Usage.with_message("the task is empty"));
    }
    let hint = "The task only identifies the work. Send the prompt to the worker.";
    WORKER_TASK.check("the task", task.len()).map_err(|error| error.hint(hint))
}

/// Starts a worker that serves A2A, unless `task` already has one, and replies when the worker
/// responds.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CreateWorker {
    /// The idempotency key. A request that is repeated with the same key returns the token again,
    /// so choose it at random.
    pub key: Option<crate::IdempotencyKey>,
    /// Free text that identifies the work. It is not sent to the agent as a prompt.
    pub task: String,
    /// The agent's working directory. By default, a new empty directory.
    #[serde(rename = "folder")]
    pub directory: Option<PathBuf>,
    #[serde(flatten)]
    pub options: SessionOptions,
    /// The rules of each of the worker's turns.
    #[serde(flatten)]
    pub rules: TurnOptions,
    /// The agent's environment variables. By default, the daemon's.
    pub environment: Option<Environment>,
}

/// A worker that was created or reused.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct CreatedWorker {
    /// The worker's state after the request.
    pub worker: Worker,
    /// The worker's bearer token. It is empty if another request created the worker.
    pub token: String,
    /// Whether the task already had this worker.
    pub reused: bool,
}

/// Lists this home's workers on all backends, including those of ordinary sessions.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ListWorkers {}

/// The workers of this home.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct WorkerList {
    /// The workers on all backends.
    pub workers: Vec<Worker>,
}

/// Stops a worker and its session, and replies when the worker is removed.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StopWorker {
    /// The id of the worker to stop.
    pub worker_id: String,
}

/// The worker that was stopped.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct StoppedWorker {
    /// The worker's state after the request.
    pub worker: Worker,
}

/// A worker on one of the backends.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Worker {
    /// The id of the worker's session.
    pub worker_id: SessionId,
    /// The text that identifies the work. For the worker of an ordinary session, the session's id.
    pub task: String,
    /// The A2A endpoint. It is empty for the worker of an ordinary session, which does not serve
    /// A2A.
    pub a2a_url: String,
    /// The name of the backend that runs the worker.
    pub backend: String,
    /// Whether the worker responds.
    pub state: WorkerState,
}

string_enum! {
    /// The observed state of a worker.
    pub enum WorkerState {
        /// The worker responds.
        Running,
        /// This request removed the worker.
        Stopped,
        /// The worker exists, but does not respond.
        Unknown,
    }
}
