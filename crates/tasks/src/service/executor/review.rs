//! The review of a verified commit: one turn of a new session, in a checkout of that commit.

use std::path::{Path, PathBuf};

use midwatch_api::evidence::{Review, ReviewComment};
use midwatch_api::ops::{Open, Prompt, SessionOptions, TurnOptions};

use midwatch_api::{CommitId, Result, SessionId, TurnNumber};
use midwatch_git::{Candidate, CheckoutExtent, Git};
use midwatch_process::crash_point;
use midwatch_supervisor::index;
use midwatch_verify::Project;

use super::RunExecutor;
use crate::review;
use crate::run::Input;

impl RunExecutor<'_> {
    /// Has the task's reviewer review `candidate`, unless it has done so. A review that fails has no verdict.
    pub(super) async fn request_review(self, candidate: &Candidate) -> Result<Input> {
        let agent = self.get_task().spec.reviewer.clone().unwrap_or_default();
        let project = self.load_project().await?;
        let mut review = Review::without_verdict(agent, candidate.commit().clone());
        match self.run_review(&project, candidate, &mut review).await {
            Err(error) if self.service.runtime.is_outage(&error) => return Err(error),
            Err(error) => review.error = Some(error.message),
            Ok(()) => {}
        }
        self.end_review().await?;
        Ok(Input::Reviewed(review))
    }

    /// Stops the current review's session if it was opened, charges the task with its usage, and
    /// removes its checkout.
    pub(super) async fn end_review(self) -> Result<()> {
        let (service, id, root) = (self.service, self.get_task().id, self.get_review_checkout());
        if let Some(session) = self.find_review_session().await? {
            service.sessions.stop_session(session).await?;
            service.change_tasks(move |queue| queue.charge_session_usage(id, session)).await?;
        }
        if root.exists() {
            // A missing repository must not keep the run from ending.
            let removal = async { self.load_project().await?.source.discard_worktree(&root).await };
            removal.await.unwrap_or_else(|error| {
                tracing::warn!("{id}: cannot remove its review's checkout: {error}");
            });
        }
        Ok(())
    }

    async fn run_review(
        self,
        project: &Project,
        candidate: &Candidate,
        review: &mut Review,
    ) -> Result<()> {
        let session = match self.find_review_session().await? {
            Some(session) => session,
            None => self.open_review_session(project, candidate, &review.agent).await?,
        };
        review.session = Some(session);
        crash_point("task.review_requested");
        let sessions = &self.service.sessions;
        let mut snapshot = sessions.get_snapshot(session, Some(TurnNumber(1)))?;
        while !snapshot.progress.is_complete() {
            self.service.enforce_cost_limit(self.get_task().id, &snapshot).await?;
            snapshot = sessions.wait_for_turn_change(session, TurnNumber(1), snapshot.seq).await?;
        }
        if let Some(error) = snapshot.turn.result.and_then(|result| result.error) {
            return Err(error);
        }
        let reply = self.read_final_message(session, TurnNumber(1)).await?;
        for comment in review::parse_comments(&reply) {
            if cites_existing_line(&project.source, &review.commit, &comment).await? {
                review.comments.push(comment);
            }
        }
        review.verdict = review::parse_verdict(&reply);
        Ok(())
    }

    async fn open_review_session(
        self,
        project: &Project,
        candidate: &Candidate,
        agent: &str,
    ) -> Result<SessionId> {
        let (task, root) = (self.get_task(), self.get_review_checkout());
        let repository = project.open_repository(&root).await?;
        repository.add_worktree(&root, CheckoutExtent::Full, candidate.commit()).await?;
        let patch = project.source.diff(candidate.base(), candidate.commit()).await?.patch;
        let options = SessionOptions {
            name: Some(format!("review of {}", task.id)),
            ..review::derive_session_options(agent, &task.spec.options)
        };
        let prompt = Prompt {
            key: self.run_state.get_review_key(),
            text: review::render_prompt(self.task_state, &patch),
            rules: TurnOptions {
                no_verify: true,
                unattended: true,
                read_only: true,
                timeout: task.spec.rules.timeout,
                retry_until: task.spec.stop_at,
                ..TurnOptions::default()
            },
            environment: (**project.source.environment()).clone(),
        };
        Ok(self
            .service
            .sessions
            .open_session(Open { directory: root, options, prompt })
            .await?
            .snapshot
            .id)
    }

    async fn find_review_session(self) -> Result<Option<SessionId>> {
        self.service.runtime.find_by_key(self.run_state.get_review_key(), index::find_by_key).await
    }

    fn get_review_checkout(self) -> PathBuf {
        self.service
            .runtime
            .home
            .checkouts_directory()
            .join(format!("review-{}", self.get_task().id))
    }
}

async fn cites_existing_line(
    git: &Git,
    commit: &CommitId,
    comment: &ReviewComment,
) -> Result<bool> {
    let path = Path::new(&comment.path);
    let is_inside =
        path.components().all(|component| matches!(component, std::path::Component::Normal(_)));
    if !is_inside || comment.path.is_empty() || comment.path.contains('\0') {
        return Ok(false);
    }
    let content = git.read_file(&git.get_tree(commit).await?, path).await?.unwrap_or_default();
    let line_count = content.split_inclusive(|&byte| byte == b'\n').count();
    Ok((1..=line_count).contains(&(comment.line as usize)))
}
