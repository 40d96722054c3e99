//! Enforcing `--protect` across a whole task. A session guards only its own turns; these checks
//! cover every executor and every run.
//!
//! Git has no record of files outside a repository or of git-ignored files, so the task stores
//! their digests as a baseline.

use std::path::Path;
use std::sync::Arc;

use midwatch_api::event::Violations;
use midwatch_api::task::Task;
use midwatch_api::text::truncate_first_line;
use midwatch_api::{Code, Error, Result, SessionId, TaskId};
use midwatch_git::TreeChange;
use midwatch_protect::{ProtectedGlob, ProtectionGuard};
use midwatch_runtime::run_blocking;

use super::TaskService;
use crate::TaskState;
use crate::worktree::{TaskWorktree, WorkSnapshot};

const RESTORE_HINT: &str = "Put them back as they were.";

impl TaskService {
    /// Fails if `snapshot` changes a protected file. If `reverts` is set, those changes are saved
    /// under a ref and reverted, because an agent's next turn would take the changed files as its
    /// baseline.
    pub(super) async fn check_protected_changes(
        self: &Arc<Self>,
        task: &Task,
        worktree: &TaskWorktree,
        snapshot: &WorkSnapshot,
        reverts: bool,
    ) -> Result<()> {
        let Some(base) = &task.spec.base else { return Ok(()) };
        let globs =
            ProtectedGlob::compile_all(&self.get_task_directory(task), &list_relative_globs(task))?;
        let is_protected = |change: &&TreeChange| {
            let path = change.path.strip_prefix(&base.prefix);
            path.is_ok_and(|path| globs.iter().any(|glob| glob.is_match(path)))
        };
        let violations: Vec<_> = snapshot.changes.iter().filter(is_protected).collect();
        let paths: Vec<_> =
            violations.iter().map(|change| change.path.display().to_string()).collect();
        let Err(error) = require_unchanged(&paths) else { return Ok(()) };
        if !reverts {
            return Err(error);
        }
        let saved = self.save_worktree(task, worktree, &[]).await?;
        worktree.revert_changes(&saved, snapshot, &violations).await?;
        let location = saved
            .get_saved_work()
            .map(|(commit, _)| format!(", and commit {commit} has the changes"));
        let message = format!("{error}; they were put back{}", location.unwrap_or_default());
        Err(Error { message, hint: None, ..error })
    }

    /// Records the baseline digests of the protected files, unless the task already has them.
    pub(super) async fn record_protected_baseline(
        self: &Arc<Self>,
        state: TaskState,
    ) -> Result<()> {
        let (task, globs) = (&state.task, &state.task.spec.rules.protect);
        if globs.is_empty() || state.protected_baseline.is_some() {
            return Ok(());
        }
        let mut guard = create_guard(task, &self.get_task_directory(task)).await?;
        let baseline = match task.spec.base {
            Some(_) => run_blocking(move || Ok(guard.get_ignored_files_baseline())).await?,
            None => guard.establish_baseline(None, globs),
        };
        if baseline.globs.is_empty() {
            return Ok(());
        }
        self.update_task(task.id, |state| state.protected_baseline = Some(baseline)).await.map(drop)
    }

    /// Adds to the baseline the protected files that the agent of `session` created. Only the
    /// session can distinguish them from files that its check created.
    pub(super) async fn record_added_protected_files(
        self: &Arc<Self>,
        id: TaskId,
        session: SessionId,
    ) -> Result<()> {
        if self.load_task(id)?.protected_baseline.is_none() {
            return Ok(());
        }
        let violations = self
            .sessions
            .get_or_spawn_supervisor(session)?
            .reconcile(None)
            .await?
            .violations
            .clone();
        let record = move |state: &mut TaskState| {
            let Some(baseline) = &mut state.protected_baseline else { return };
            for (path, _) in
                violations.into_iter().filter(|(_, violation)| violation.expected.is_none())
            {
                baseline.files.entry(path).or_default();
            }
        };
        self.update_task(id, record).await.map(drop)
    }

    /// Fails unless the protected files match the baseline digests. `allows_additions` ignores new
    /// files, which a check may have created.
    pub(super) async fn check_protected_digests(
        &self,
        task: &Task,
        allows_additions: bool,
    ) -> Result<()> {
        let Some(baseline) = self.load_task(task.id)?.protected_baseline else { return Ok(()) };
        let mut guard = create_guard(task, &self.get_task_directory(task)).await?;
        let changed = run_blocking(move || {
            guard.establish_baseline(Some(&baseline), &baseline.globs);
            let mut changed = guard.find_violated_paths();
            changed.retain(|path| !allows_additions || baseline.files.contains_key(path));
            Ok(changed)
        });
        require_unchanged(&changed.await?)
    }
}

/// Creates a guard whose baseline is the current content of the protected files in `directory`.
async fn create_guard(task: &Task, directory: &Path) -> Result<ProtectionGuard> {
    let (directory, globs) = (directory.to_owned(), list_relative_globs(task));
    run_blocking(move || ProtectionGuard::new(directory, &globs, Violations::new())).await
}

/// Returns the task's `--protect` globs. An absolute glob inside the directory where the task was
/// added is made relative to that directory.
pub(super) fn list_relative_globs(task: &Task) -> Vec<String> {
    let root = task.get_checkout().or(task.spec.workspace.as_deref()).unwrap_or(Path::new(""));
    let directory = root.join(task.spec.base.as_ref().map_or(Path::new(""), |base| &base.prefix));
    let to_relative = |glob: &String| match Path::new(glob).strip_prefix(&directory) {
        Ok(relative) if Path::new(glob).is_absolute() => relative.to_string_lossy().into_owned(),
        _ => glob.clone(),
    };
    task.spec.rules.protect.iter().map(to_relative).collect()
}

fn require_unchanged(changed_paths: &[String]) -> Result<()> {
    if changed_paths.is_empty() {
        return Ok(());
    }
    let paths = truncate_first_line(&changed_paths.join(", "), 500);
    Err(Code::ProtectedChanged
        .with_message(format!("protected files have changed: {paths}"))
        .hint(RESTORE_HINT))
}
