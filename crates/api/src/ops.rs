//! The daemon's operations. Each is one request type, with a reply type and an access level, and is
//! served as `POST /v1/NAME`. A client that lost its connection may retry any of them.

mod session;

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use midwatch_process::ProcessId;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::session::{
    Accepted, Cancel, GetStatus, List, Open, Park, Prompt, ReadLog, Release, SendPrompt,
    SessionOptions, Stop, TakeOver, TakeoverInfo, TurnOptions,
};
use crate::inbox::Item;
use crate::page::{PageRequest, paged};
use crate::{Code, HumanDuration, ItemId, Result, RunId};

/// Clamps the `requested` page size to the maximum of 1000.
pub fn clamp_page_size(requested: u32) -> u32 {
    requested.min(1000)
}

/// Fails with [`Code::Usage`] if `text` is blank or exceeds the prompt size limit.
pub fn check_prompt(text: &str) -> Result<()> {
    if text.trim().is_empty() {
        return Err(Code::Usage.with_message("the prompt is empty"));
    }
    let hint = "Put the text in a file, and name the file in the prompt.";
    crate::limits::PROMPT.check("the prompt", text.len()).map_err(|error| error.hint(hint))
}

/// A request type. Its doc comment is the operation's description in the OpenAPI document and in
/// MCP tools.
pub trait Operation: Serialize + DeserializeOwned + JsonSchema + Send + 'static {
    /// The operation's name in the path `/v1/NAME`.
    const NAME: &'static str;
    /// Who may call the operation.
    const ACCESS: Access;
    /// The reply, or each line of it for an operation that streams.
    type Reply: Serialize + DeserializeOwned + JsonSchema;
}

/// Who may call an operation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Only the user: no descendant process of one of the home's workers.
    Operator,
    /// The user, and any agent for its own session.
    Anyone,
    /// The user, and a session that was granted the operation as a tool.
    Granted,
}

/// Implements [`Operation`] for each request type: `"name": Request => Reply, Access;`.
macro_rules! operations {
    ($($name:literal: $request:ty => $reply:ty, $access:ident;)*) => {$(
        impl $crate::ops::Operation for $request {
            const NAME: &'static str = $name;
            const ACCESS: $crate::ops::Access = $crate::ops::Access::$access;
            type Reply = $reply;
        }
    )*};
}
pub(crate) use operations;

self::operations! {
    "daemon.status": DaemonStatus => DaemonInfo, Anyone;
    "daemon.stop": DaemonStop => (), Operator;
    "resolve": Resolve => Resolved, Anyone;
    "await": AwaitRun => Awaited, Anyone;
    "inbox.list": ListInbox => Vec<Item>, Anyone;
    "inbox.answer": Answer => Answered, Operator;
}

/// Environment variables. They may contain secrets, so they are neither stored nor printed.
#[derive(Default, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Environment(pub BTreeMap<String, String>);

impl Environment {
    /// Returns this process's variables, without the operator's token and any that are not valid
    /// Unicode.
    pub fn from_process() -> Self {
        let pairs = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        Self(pairs.filter(|(name, _)| name != crate::listener::TOKEN_VARIABLE).collect())
    }

    /// Returns the value of the variable `name`.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// Makes `command` run in `directory` with exactly these variables, plus those already set on it.
    pub fn apply(&self, command: &mut std::process::Command, directory: &std::path::Path) {
        let explicit: Vec<_> = command
            .get_envs()
            .filter_map(|(name, value)| Some((name.to_owned(), value?.to_owned())))
            .collect();
        command.current_dir(directory).env_clear().envs(&self.0).envs(explicit);
        command.env("PWD", directory).stdin(std::process::Stdio::null());
    }
}

/// Identifies a stored environment.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct EnvironmentId(pub String);

impl fmt::Debug for Environment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

/// Returns the daemon's process id and version.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct DaemonStatus {}

/// Stops the daemon. Workers keep running.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct DaemonStop {}

/// The daemon's process, version and home.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct DaemonInfo {
    #[serde(flatten)]
    pub process: ProcessId,
    /// The version of the daemon's binary.
    pub version: String,
    /// The daemon's home directory.
    pub home: PathBuf,
    /// The URL of the daemon's TCP port, if one is open.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
}

/// Resolves `target` to a run: an exact id, else the newest run with that name, else a unique id
/// prefix.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Resolve {
    /// An id, a unique prefix of an id, or a name.
    pub target: String,
    /// The caller's working directory. If several tasks have the name, those of its workspace are
    /// preferred.
    #[serde(rename = "folder")]
    pub directory: Option<PathBuf>,
}

/// The run that a target refers to.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Resolved {
    /// The run's id.
    pub id: RunId,
    /// Whether older runs have the same name.
    #[serde(rename = "shadows")]
    pub has_older_matches: bool,
}

/// Waits until a session's turn, a task or a workflow run has ended or needs the user, and returns
/// its status. If `wait` elapses first, the status is `running` or `waiting`, and the work
/// continues.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct AwaitRun {
    /// The run's id, a unique prefix of the id, or its name.
    pub run: String,
    /// The maximum time to wait: 50s by default. With 0s, the current status is returned.
    pub wait: Option<HumanDuration>,
}

/// The status of a run at the end of a wait.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Awaited {
    /// The run's snapshot. Its fields depend on the kind of run.
    pub status: serde_json::Value,
    /// The tail of the agent's output, if a session's turn has ended.
    pub output: Option<String>,
}

/// Lists the open inbox items, oldest first.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct ListInbox {
    #[serde(flatten)]
    pub page: PageRequest<ItemId>,
}

paged! {
    ListInbox => Item, ItemId, |item| item.id;
}

/// Answers an inbox item.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Answer {
    /// An item's id, or a unique prefix.
    pub item: String,
    /// One of the item's valid answers, or free text if it has none.
    pub value: String,
    /// Whether to also allow this command in the workspace in the future.
    #[serde(default)]
    pub always: bool,
    /// Set it when retrying after a lost reply. The request then succeeds if the item already has
    /// this answer.
    #[serde(default)]
    #[serde(rename = "again")]
    pub is_retry: bool,
}

/// An inbox item with the answer that closed it.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Answered {
    #[serde(flatten)]
    pub item: Item,
    /// The answer that was recorded.
    pub answer: String,
    /// The pattern that `always` saved.
    pub saved: Option<String>,
}
