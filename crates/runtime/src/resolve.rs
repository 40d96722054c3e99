//! Resolves an id, an id prefix or a name to a run.

use std::cmp::Reverse;

use jiff::Timestamp;
use midwatch_api::ops::Resolved;
use midwatch_api::workflow::WorkflowRunId;
use midwatch_api::{Code, Error, Result, RunId};

/// The candidate runs for one target string.
#[derive(Default)]
pub struct RunMatches {
    /// The first few runs whose ids start with the target.
    pub by_prefix: Vec<RunId>,
    /// The newest two runs whose name is the target, each with its start time.
    pub by_name: Vec<(Timestamp, RunId)>,
    /// The runs that have that name in different workspaces, which make the name ambiguous.
    pub ambiguous: Vec<RunId>,
}

impl RunMatches {
    /// Adds the matches among the runs of another kind.
    pub fn extend(&mut self, other: Self) {
        self.by_prefix.extend(other.by_prefix);
        self.by_name.extend(other.by_name);
        self.ambiguous.extend(other.ambiguous);
    }

    /// Returns the run that `target` refers to: an exact id, else the newest run with that name,
    /// else the only id with that prefix.
    pub fn select_run(self, target: &str) -> Result<Resolved> {
        let Self { by_prefix: prefixed, by_name: mut named, ambiguous: rivals } = self;
        named.sort_by_key(|&(started_at, _)| Reverse(started_at));
        let exact = prefixed.iter().find(|id| id.to_string() == target);
        match (exact, &named[..], &prefixed[..]) {
            (Some(id), ..) | (None, [], [id]) => Ok(Resolved { id: id.clone(), has_older_matches: false }),
            (None, [(_, id), ..], _) if rivals.contains(id) => {
                let ids: Vec<_> = rivals.iter().map(ToString::to_string).collect();
                let message = format!("`{target}` names tasks of several workspaces: {}", ids.join(", "));
                Err(Code::AmbiguousId.with_message(message).hint("Give an id, or run this in one of them."))
            }
            (None, [(_, id), older @ ..], _) => {
                Ok(Resolved { id: id.clone(), has_older_matches: !older.is_empty() })
            }
            (None, [], []) if target.parse::<WorkflowRunId>().is_ok() => {
                Err(Code::UnknownId.with_message(format!("the daemon does not run `{target}`")).hint(
                    "If it was started without --agent, use `midwatch workflow inspect ID --skill DIR`.",
                ))
            }
            (None, [], []) => Err(Code::UnknownId
                .with_message(format!("there is no session, task or workflow run `{target}`"))
                .hint("`midwatch ls`, `midwatch task ls` and `midwatch workflow ls` list them.")),
            (None, [], several) => Err(ambiguous_prefix_error(target, several.iter())),
        }
    }
}

/// Returns the error for a `prefix` that matches all of `ids`.
pub fn ambiguous_prefix_error(prefix: &str, ids: impl Iterator<Item = impl ToString>) -> Error {
    let ids: Vec<_> = ids.map(|id| id.to_string()).collect();
    let message = format!("`{prefix}` is the start of several ids, such as {}", ids.join(", "));
    Code::AmbiguousId.with_message(message).hint("Give more of the id.")
}
