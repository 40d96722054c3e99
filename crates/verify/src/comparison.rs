//! Collecting the evidence on a verified candidate, by comparing it with its base.

use std::time::Duration;

use midwatch_api::evidence::{CheckRun, Evidence};
use midwatch_api::task::BaseComparison;
use midwatch_api::{CommitId, Context, HumanDuration, Result, TreeId};
use midwatch_evidence::{Change, Observations};

use crate::history::{self, History, Purpose};
use crate::pool::Resource;
use crate::{ContainerRunner, Verified, Verifier};

/// A regression test may hang without its fix. It has failed once it has run this many times as long
/// as the check on the result, and [`HANG_MARGIN`] more.
const HANG_FACTOR: u32 = 10;
const HANG_MARGIN: Duration = Duration::from_secs(30);

/// The files that a candidate is compared with.
#[derive(Clone, Copy)]
enum Subject {
    Base,
    /// The base's code with the candidate's tests, on which reaching `timeout` is a failure.
    BaseWithTests {
        timeout: HumanDuration,
    },
}

impl Subject {
    /// Returns the run of `history` to compare with. A failure of the base needs a confirmation.
    fn find_run(self, history: &History) -> Option<&CheckRun> {
        history.find_comparable_run(match self {
            Self::Base => 2,
            Self::BaseWithTests { .. } => 1,
        })
    }
}

impl<R: ContainerRunner> Verifier<'_, R> {
    /// Analyses the change that was `verified`, and runs the check on its base, without and with its
    /// tests. `message` is the author's last message. A tree with a known result is not run again.
    pub async fn collect_evidence(
        &self,
        verified: &Verified,
        message: &str,
    ) -> Result<(BaseComparison, Evidence)> {
        let candidate =
            verified.candidate().ok_or("there is no commit").context("collect evidence")?;
        let (git, spec, base) = (&self.project.source, &self.project.spec, candidate.base());
        let change = Change::load(git, base, candidate.commit()).await?;
        let mut observations = Observations {
            analysis: change.analyze(spec.command.as_deref(), &spec.prefix).await?,
            message,
            result: verified.check_run().cloned(),
            is_flaky: verified.pass().is_some_and(|pass| pass.has_failed_before),
            ..Observations::default()
        };
        let Some(command) = verified.command() else { return Ok(observations.assess()) };

        let base_tree = git.get_tree(base).await?;
        let history = self.compare_tree(base, &base_tree, command, Subject::Base).await?;
        observations.is_flaky |= history.pass.is_some() && history.comparison_failure.is_some();
        observations.base = Subject::Base.find_run(&history).cloned();

        if observations.base.is_some() && !observations.analysis.changed_tests.is_empty() {
            let tree = change.apply_tests(git, &base_tree, &[]).await?;
            let commit = git.create_reproducible_commit(&tree, &[base], "Add the tests").await?;
            let duration = verified.pass().map_or_default(|pass| pass.duration);
            let subject =
                Subject::BaseWithTests { timeout: (duration * HANG_FACTOR + HANG_MARGIN).into() };
            observations.base_with_tests = subject
                .find_run(&self.compare_tree(&commit, &tree, command, subject).await?)
                .cloned();
        }
        Ok(observations.assess())
    }

    /// Runs the check on `commit` until the history of its `tree` has a comparable run, or until a
    /// run is inconclusive. Returns that history.
    async fn compare_tree(
        &self,
        commit: &CommitId,
        tree: &TreeId,
        command: &str,
        subject: Subject,
    ) -> Result<History> {
        let digest = self.project.compute_digest().await?;
        let load_history = || self.store.read(|db| history::load_history(db, &digest, tree));
        let is_known = |history: &History| subject.find_run(history).is_some();
        let history = load_history()?;
        if is_known(&history) {
            return Ok(history);
        }
        let _guard =
            self.pool.lock(Resource::BaseCheck(digest.clone()), self.project.spec.task).await;
        let mut history = load_history()?;
        while !is_known(&history) {
            let execution = match subject {
                Subject::Base => self.execute_on_commit(commit, command, None).await?,
                Subject::BaseWithTests { timeout } => self
                    .execute_on_commit(commit, command, Some(timeout))
                    .await?
                    .count_timeout_as_failure(),
            };
            let Ok(run) = execution.into_check_run() else { break };
            history =
                self.record_run(digest.clone(), tree.clone(), Purpose::Comparison, run).await?;
        }
        Ok(history)
    }
}
