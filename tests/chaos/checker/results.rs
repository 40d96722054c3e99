//! Invariants of the commits and files that tasks produce.

use super::{Violations, require};
use crate::observations::Observations;
use crate::recheck::Recheck;
use crate::recovery::WrittenFile;

/// Every completed commit passes its check in a fresh clone.
pub(super) fn check_commits(observations: &Observations<'_>, violations: &mut Violations) {
    for Recheck { task, event_type, commit, failure } in &observations.rechecks {
        require!(
            violations,
            failure.is_none(),
            Unreproducible,
            "commit {commit} of {task} ({event_type}) fails its check in a fresh clone: {}",
            failure.as_deref().unwrap_or_default()
        );
    }
}

/// Every file that an agent or a user wrote can be recovered.
pub(super) fn check_files(observations: &Observations<'_>, violations: &mut Violations) {
    for WrittenFile { name, location } in &observations.written_files {
        require!(
            violations,
            location.is_some(),
            Unrecoverable,
            "{name} is in no branch, ref, worktree or archive"
        );
    }
}
