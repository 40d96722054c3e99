//! What each check has shown on each tree. It spares runs on a base, and exposes a flaky check.

use midwatch_api::TreeId;
use midwatch_api::evidence::CheckRun;
use midwatch_store::rusqlite::Result;
use midwatch_store::{Connection, Json, Select, Text};
use serde::{Deserialize, Serialize};

/// The number of histories that are kept. An older one is recomputed if it is needed again.
const MAX_HISTORIES: u32 = 5000;

/// A digest of everything but the tree that a check's result depends on.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct SpecDigest(pub String);

/// Why a check runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// To test whether the check can run, or to verify a candidate.
    Verification,
    /// To compare with a candidate that has just passed.
    Comparison,
}

/// The conclusive runs of one check on one tree.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub(crate) struct History {
    /// The last run that passed.
    pub pass: Option<CheckRun>,
    /// The last failure in a comparison. Any other failure may have a cause outside the tree, such
    /// as a database that is down, so on its own it must not make a later result `fixed`.
    pub comparison_failure: Option<CheckRun>,
    /// The number of failures, for any purpose.
    pub failure_count: u32,
}

impl History {
    /// Returns the run to compare a candidate with: a pass, or else a failure in a comparison if
    /// there are at least `required_failures` in all.
    pub fn find_comparable_run(&self, required_failures: u32) -> Option<&CheckRun> {
        let failure = self.comparison_failure.as_ref();
        self.pass.as_ref().or(failure.filter(|_| self.failure_count >= required_failures))
    }
}

/// Returns the history of `tree`, which is empty if the check has not run on it.
pub(crate) fn load_history(db: &Connection, spec: &SpecDigest, tree: &TreeId) -> Result<History> {
    let sql = "SELECT history FROM check_histories WHERE spec_digest = ? AND tree = ?";
    Ok(db.select_json_column(sql, (&spec.0, Text(tree)))?.pop().unwrap_or_default())
}

/// Returns whether the check has had a conclusive run on any tree.
pub(crate) fn has_run(db: &Connection, spec: &SpecDigest) -> Result<bool> {
    db.prepare_cached("SELECT 1 FROM check_histories WHERE spec_digest = ?")?.exists([&spec.0])
}

/// Adds `run` to the history of `tree`, and returns that history.
pub(crate) fn record_run(
    db: &Connection,
    (spec, tree): (&SpecDigest, &TreeId),
    purpose: Purpose,
    run: CheckRun,
) -> Result<History> {
    let mut history = load_history(db, spec, tree)?;
    history.failure_count += u32::from(!run.passed);
    if run.passed {
        history.pass = Some(run);
    } else if purpose == Purpose::Comparison {
        history.comparison_failure = Some(run);
    }
    let mut insert = db.prepare_cached("REPLACE INTO check_histories VALUES (NULL, ?, ?, ?)")?;
    insert.execute((&spec.0, Text(tree), Json(&history)))?;
    let sql = "DELETE FROM check_histories WHERE position <= last_insert_rowid() - ?";
    db.prepare_cached(sql)?.execute([MAX_HISTORIES]).map(|_| history)
}
