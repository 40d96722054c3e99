//! Running one task's check on commits.

use std::path::Path;
use std::time::Instant;

use midwatch_api::event::Violations;
use midwatch_api::evidence::CheckRun;
use midwatch_api::text::truncate_first_line;
use midwatch_api::{Code, CommitId, HumanDuration, Result, TreeId};
use midwatch_config::check_writable;
use midwatch_git::{Candidate, CheckoutExtent};
use midwatch_process::{Owner, is_fault_enabled};
use midwatch_protect::ProtectionGuard;
use midwatch_store::{Durability, Store};
use tokio::sync::OwnedMutexGuard;

use crate::execution::Execution;
use crate::history::{self, History, Purpose, SpecDigest};
use crate::pool::Resource;
use crate::preparation::append_denials;
use crate::result::Pass;
use crate::{
    CheckResult, CheckoutPool, CommandOutput, Failure, Isolation, Project, Shell, Verified,
    run_blocking,
};

/// How often a check is started before interruptions make it inconclusive.
const MAX_INTERRUPTED_RUNS: usize = 3;

/// Runs a command in a container that has a copy of a directory's checkout.
pub trait ContainerRunner: Sync {
    /// Runs the workspace's `setup` and then `command`. Fails with [`Code::SetupFailed`] if `setup`
    /// does.
    fn run_in_container(
        &self,
        directory: &Path,
        command: &str,
    ) -> impl Future<Output = Result<CommandOutput>> + Send;
}

/// Runs one task's check. A check that cannot run is a result, not an error. Each method can be
/// cancelled.
pub struct Verifier<'a, R> {
    /// The task's check and its settings.
    pub project: &'a Project,
    /// The database that has the history of checks.
    pub store: &'a Store,
    /// The checkouts in which the check runs.
    pub pool: &'a CheckoutPool,
    /// Runs the check if the isolation is [`Isolation::Container`].
    pub container_runner: R,
}

impl<R: ContainerRunner> Verifier<'_, R> {
    /// Runs the check on a clean checkout of `candidate`.
    pub async fn verify_candidate(&self, candidate: &Candidate) -> Result<CheckResult> {
        let Some(command) = &self.project.spec.command else {
            return Ok(CheckResult::Passed(Verified::without_check(Some(candidate.clone()))));
        };
        let start = Instant::now();
        let execution = self.execute_on_commit(candidate.commit(), command, None).await?;
        let duration = start.elapsed();
        let (mut base, mut changed_paths) = (None, Vec::new());
        if execution.is_ambiguous() && candidate.commit() != candidate.base() {
            base = Some(self.execute_on_commit(candidate.base(), command, None).await?);
            let changes = self.project.source.list_changes(candidate.base(), candidate.commit());
            changed_paths.extend(changes.await?.into_iter().map(|change| change.path));
        }
        let mut has_failed_before = false;
        if let Ok(run) = execution.clone().into_check_run() {
            let (digest, tree) = tokio::try_join!(
                self.project.compute_digest(),
                self.project.source.get_tree(candidate.commit())
            )?;
            has_failed_before =
                self.record_run(digest, tree, Purpose::Verification, run).await?.failure_count > 0;
        }
        let certify = |run| {
            Verified::new(
                Some(candidate.clone()),
                command,
                Pass { run, duration, has_failed_before },
            )
        };
        Ok(execution.into_check_result(base.as_ref(), &changed_paths, certify))
    }

    /// Runs the check in `directory`, for a task that is in no repository.
    pub async fn verify_directory(&self, directory: &Path) -> Result<CheckResult> {
        let Some(command) = &self.project.spec.command else {
            return Ok(CheckResult::Passed(Verified::without_check(None)));
        };
        let _guard = self.wait_for_other_checks().await;
        let shell = self.project.create_plain_shell(directory)?;
        let start = Instant::now();
        let execution = self.retry_interruptions(|| self.run_check(&shell, command)).await?;
        let to_pass = |run| Pass { run, duration: start.elapsed(), has_failed_before: false };
        Ok(execution.into_check_result(None, &[], |run| Verified::new(None, command, to_pass(run))))
    }

    /// Returns why setup or the check cannot run on `base`, or `None` if both can. After they have
    /// run on any commit, they are not run again.
    pub async fn run_preflight(&self, base: &CommitId) -> Result<Option<Failure>> {
        let spec = &self.project.spec;
        let Some(command) = &spec.command else { return Ok(None) };
        let digest = match self.project.compute_digest().await {
            Ok(digest) => digest,
            Err(error) => return Ok(Execution::NotStarted(error.into()).into_check_run().err()),
        };
        let has_run = || self.store.read(|db| history::has_run(db, &digest));
        if has_run()? {
            return Ok(None);
        }
        let _guard = self.pool.lock(Resource::BaseCheck(digest.clone()), spec.task).await;
        if has_run()? {
            return Ok(None);
        }
        let run = match self.execute_on_commit(base, command, None).await?.into_preflight_run() {
            Ok(run) => run,
            Err(failure) => return Ok(Some(failure)),
        };
        let tree = self.project.source.get_tree(base).await?;
        self.record_run(digest, tree, Purpose::Verification, run).await.map(|_| None)
    }

    /// Adds `run` to the history of `tree`, and returns that history.
    pub(crate) async fn record_run(
        &self,
        digest: SpecDigest,
        tree: TreeId,
        purpose: Purpose,
        run: CheckRun,
    ) -> Result<History> {
        let record = move |db: &_| history::record_run(db, (&digest, &tree), purpose, run);
        self.store.write(Durability::Derived, record).await
    }

    /// Runs setup and `command` on `commit`. `timeout` lowers the time limit of `command`.
    pub(crate) async fn execute_on_commit(
        &self,
        commit: &CommitId,
        command: &str,
        timeout: Option<HumanDuration>,
    ) -> Result<Execution> {
        let _guard = self.wait_for_other_checks().await;
        self.retry_interruptions(|| Box::pin(self.execute_in_checkout(commit, command, timeout)))
            .await
    }

    async fn wait_for_other_checks(&self) -> Option<OwnedMutexGuard<()>> {
        if self.project.allows_parallel_checks() {
            return None;
        }
        let spec = &self.project.spec;
        Some(self.pool.lock(Resource::Workspace(spec.workspace.clone()), spec.task).await)
    }

    async fn retry_interruptions<F: Future<Output = Result<Execution>>>(
        &self,
        execute: impl Fn() -> F,
    ) -> Result<Execution> {
        let mut run_count = 0;
        loop {
            let execution = match execute().await {
                Err(error) if error.code == Code::Storage => return Err(error),
                Err(error) if error.code == Code::SetupFailed => {
                    Execution::SetupFailed(error.into())
                }
                Err(error) => Execution::NotStarted(error.into()),
                Ok(execution) => execution,
            };
            run_count += 1;
            if !matches!(execution, Execution::Passed(_)) {
                // The caller waits for disk space, and then starts over.
                check_writable(self.project.home.path())?;
            }
            if !execution.may_be_transient() || run_count == MAX_INTERRUPTED_RUNS {
                return Ok(execution);
            }
        }
    }

    async fn execute_in_checkout(
        &self,
        commit: &CommitId,
        command: &str,
        timeout: Option<HumanDuration>,
    ) -> Result<Execution> {
        let project = self.project;
        let lease = self.pool.acquire(&project.spec.workspace, &project.spec.isolation).await?;
        let (repository, owner) =
            (project.open_repository(&lease.root).await?, Owner::new(lease.root.clone()));
        let git = repository.at(&lease.root).with_owner(owner.clone());
        let preparation = project.plan_preparation(&git, owner);

        let mut caches = project.get_settings().cache;
        caches.extend(preparation.checkout.find_cache_directories(project.source.environment()));
        // Without a `.git` file, git would act on whatever repository contains the home.
        if !lease.root.join(".git").is_file()
            || git.reset_disposable_worktree(commit, &caches).await.is_err()
        {
            repository.add_worktree(&lease.root, CheckoutExtent::Full, commit).await?;
        }
        let report = preparation.run().await?;
        if let Some(setup) = report.failed_command {
            return Ok(Execution::from_failed_setup(&setup));
        }
        git.guard_stash(None).await?;
        let secret_files =
            report.copied_files.iter().map(|file| preparation.checkout.source.join(file)).collect();
        let shell = preparation.create_shell();
        let timeout = timeout.map_or(shell.timeout, |timeout| timeout.min(shell.timeout));
        self.run_check(
            &Shell { secret_files, timeout, ..shell },
            &preparation.redirect_command(command),
        )
        .await
    }

    /// The check runs the agent's code, so it fails if it changes a protected file.
    async fn run_check(&self, shell: &Shell, command: &str) -> Result<Execution> {
        let spec = &self.project.spec;
        let (directory, globs) = (shell.directory.clone(), spec.protected_globs.clone());
        let mut guard = None;
        if !globs.is_empty() {
            guard = Some(
                run_blocking(move || ProtectionGuard::new(directory, &globs, Violations::new()))
                    .await?,
            );
        }
        let (mut output, denials) = match spec.isolation {
            Isolation::None | Isolation::Sandbox => (shell.run_check(command).await?, Vec::new()),
            Isolation::Confined => append_denials(shell, shell.run_check(command).await?),
            Isolation::Container(_) => {
                let output = self.container_runner.run_in_container(&shell.directory, command);
                (output.await?, Vec::new())
            }
        };
        if let Some(mut guard) = guard {
            let paths = run_blocking(move || Ok(guard.find_paths_violated_by_check())).await?;
            if !paths.is_empty() {
                let paths = truncate_first_line(&paths.join(", "), 500);
                let message = format!("the check changed protected files: {paths}");
                return Ok(Execution::Failed(
                    Code::ProtectedChanged.with_message(message).into(),
                    None,
                ));
            }
        }
        if is_fault_enabled("pass-checks") {
            output.exit_code = Some(0);
        }
        Ok(Execution::from_check(&output).attribute_to_denials(&denials))
    }
}
