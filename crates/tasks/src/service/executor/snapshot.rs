//! Committing submitted work as a candidate for verification.

use std::time::SystemTime;

use midwatch_api::session::Changes;
use midwatch_api::{Error, Result};
use midwatch_git::Candidate;
use midwatch_process::crash_point;
use midwatch_verify::Failure;

use super::RunExecutor;
use crate::outgoing;
use crate::run::{Executor, Input, Submission};
use crate::service::LockKind;
use crate::service::secrets::LeakScanner;
use crate::worktree::{TaskWorktree, format_commit_message};

impl RunExecutor<'_> {
    pub(super) async fn create_snapshot(self, mut submission: Submission) -> Result<Input> {
        let (service, task, executor) = (self.service, self.get_task(), self.run_state.executor);
        let project = self.load_project().await?;
        let _guard =
            service.acquire_lock(LockKind::Worktree, &service.get_worktree_path(task.id)).await;
        let worktree = service.open_worktree(&project, task).await?;
        if executor == Executor::Coordinator {
            if let Some(worktree) = &worktree {
                service.merge_subtasks(task, worktree).await?;
            }
            service.runtime.store.read(|db| service.require_subtasks_merged(db, task.id))??;
        }
        // Only an agent's session can distinguish the files that the agent added from those that an
        // earlier check created.
        service.check_protected_digests(task, executor != Executor::Script).await?;

        let Some(worktree) = worktree else {
            let has_no_changes =
                submission.changes.as_ref().is_some_and(|changes| changes.count == 0);
            submission.is_empty = task.spec.workspace.is_some()
                && has_no_changes
                && !self.task_state.may_have_changed_files;
            submission.is_unchanged = has_no_changes && self.is_follow_up();
            return Ok(Input::Snapshotted(submission, None));
        };
        let scanner = LeakScanner::load(service, &project).await?;
        let candidate = match self.commit_work(&worktree, &scanner, &mut submission).await? {
            Ok(candidate) => candidate,
            Err(leak) => return Ok(Input::TurnRejected(create_leak_feedback(leak))),
        };
        crash_point("task.committed");
        Ok(Input::Snapshotted(submission, Some(candidate)))
    }

    /// Creates the candidate, and describes it in `submission`. The inner error names the secrets in
    /// the work.
    async fn commit_work(
        self,
        worktree: &TaskWorktree,
        scanner: &LeakScanner,
        submission: &mut Submission,
    ) -> Result<Result<Candidate, Error>> {
        let (task, git) = (self.get_task(), &worktree.git);
        if self.run_state.executor.has_sessions() {
            git.remove_stale_locks(&worktree.state.branch, SystemTime::now()).await?;
        }
        let (snapshot, ignored_files) =
            tokio::try_join!(worktree.create_snapshot(), git.list_authored_ignored_files())?;
        let reverts_violations = self.run_state.executor != Executor::Script;
        self.service.check_protected_changes(task, worktree, &snapshot, reverts_violations).await?;
        let mut candidate = worktree.create_candidate(task, &snapshot).await?;

        let previous = task.result.as_ref().and_then(|work| work.commit.as_ref());
        // Record these commits now: the user may drop them from their branch before the result is
        // published.
        let known_commits = previous.into_iter().chain([candidate.base()]).cloned().collect();
        let user_commits =
            outgoing::list_user_commits(git, candidate.commit(), known_commits).await?;
        if !user_commits.is_empty() {
            self.service
                .update_task(task.id, |task_state| task_state.user_commits.extend(user_commits))
                .await?;
        }
        let start = &worktree.state.start;
        if scanner.find_leak_error(git, start, candidate.commit()).await?.is_some() {
            // A secret that the agent has removed since is only in its own commits, so drop those.
            let message = format_commit_message(task);
            let squashed = git.create_commit(&snapshot.tree, &[start], &message).await?;
            if let Some(leak) = scanner.find_leak_error(git, start, &squashed).await? {
                return Ok(Err(leak));
            }
            candidate = git.pin_candidate(task.id, squashed, start.clone()).await?;
        }
        submission.is_unchanged = self.is_follow_up() && previous == Some(candidate.commit());
        submission.is_empty = snapshot.changes.is_empty();
        submission.changes = Some(snapshot.summarize_changes());
        submission.edited_tests = snapshot.list_edited_tests();
        submission.ignored_files = Changes::from_paths(ignored_files.iter());
        Ok(Ok(candidate))
    }

    fn is_follow_up(self) -> bool {
        self.get_task().result.is_some() && !self.task_state.delivered_instructions().is_empty()
    }
}

fn create_leak_feedback(leak: Error) -> Failure {
    let output = Some(leak.message.clone());
    let hint = "Remove each secret from the files; the history is cleaned for you. Read a real one \
                from the environment, and assemble a test's mock token at run time.";
    Failure { error: leak.hint(hint), output }
}
