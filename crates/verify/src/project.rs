//! A task's project: where its files come from, and how its commands are isolated.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use midwatch_api::{Context, Result, TaskId};
use midwatch_config::{Config, Home, Workspace};
use midwatch_git::Git;
use midwatch_process::Owner;
use midwatch_sandbox::{Sandbox, SandboxPolicy};
use midwatch_setup::Checkout;
use sha2::{Digest, Sha256};

use crate::history::SpecDigest;
use crate::{Preparation, Shell, copy};

/// A task's check, and the conditions under which it runs.
#[derive(Debug, Clone)]
pub struct CheckSpec {
    /// The task that the check belongs to.
    pub task: TaskId,
    /// `None` if the task has no check.
    pub command: Option<String>,
    /// The task's workspace, which selects the settings and the pooled checkouts.
    pub workspace: PathBuf,
    /// The subdirectory of a checkout in which the check runs.
    pub prefix: PathBuf,
    /// Globs of the files that the check must not change, relative to that subdirectory.
    pub protected_globs: Vec<String>,
    /// How the check and setup are isolated.
    pub isolation: Isolation,
}

/// Where the code that a task's agent wrote may run.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Isolation {
    /// Directly on the host.
    None,
    /// On the host, in the sandbox.
    Sandbox,
    /// On the host, in the sandbox with a private network and no secret variables.
    Confined,
    /// A container of this backend.
    Container(String),
}

/// The inputs for preparing a checkout for one task.
#[derive(Debug, Clone)]
pub struct Project {
    /// The task's check.
    pub spec: CheckSpec,
    /// The runner of the user's checkout, with the user's unmodified environment.
    pub source: Git,
    /// The config that supplies the workspace's settings and the limits.
    pub config: Config,
    /// The Midwatch home directory.
    pub home: Home,
}

impl Project {
    /// Returns the runner of the user's checkout, made safe for work on the worktree at `root`.
    pub async fn open_repository(&self, root: &Path) -> Result<Git> {
        match self.build_sandbox_policy(root) {
            Some(policy) => Box::pin(self.source.harden_for_worktree(root, policy)).await,
            None => Ok(self.source.clone()),
        }
    }

    /// Returns the policy of the commands in `directory`, or `None` if they have no sandbox.
    fn build_sandbox_policy(&self, directory: &Path) -> Option<SandboxPolicy> {
        let (config, home, environment) = (&self.config, &self.home, self.source.environment());
        match self.spec.isolation {
            Isolation::Sandbox => Some(config.build_sandbox_policy(home, directory, environment)),
            Isolation::Confined => Some(config.build_confined_policy(home, directory, environment)),
            Isolation::None | Isolation::Container(_) => None,
        }
    }

    /// Returns whether this project's check may run beside others of its workspace.
    pub(crate) fn allows_parallel_checks(&self) -> bool {
        let is_private =
            self.spec.isolation == Isolation::Confined && !self.config.has_shared_ports();
        self.get_settings().parallel_checks.unwrap_or(is_private)
    }

    /// Returns how to prepare the checkout that `git` runs in. `owner` marks its commands.
    pub fn plan_preparation(&self, git: &Git, owner: Owner) -> Preparation {
        let Workspace { setup, copy, .. } = self.get_settings();
        let directory = git.at(&self.spec.prefix).directory().to_owned();
        Preparation {
            checkout: self.describe_checkout(git.directory()),
            git: git.clone(),
            source: self.get_template(),
            shell: self.create_shell(directory, owner, git.get_sandbox()),
            setup,
            copy,
            is_containerized: matches!(self.spec.isolation, Isolation::Container(_)),
        }
    }

    /// Returns the config's settings for the task's workspace.
    pub fn get_settings(&self) -> Workspace {
        self.config.get_workspace_settings(&self.spec.workspace)
    }

    /// Returns a shell for `directory`, which is in no repository.
    pub(crate) fn create_plain_shell(&self, directory: &Path) -> Result<Shell> {
        let policy = self.build_sandbox_policy(directory);
        let sandbox = Sandbox::new(policy).context("create a temporary directory")?;
        Ok(self.create_shell(
            directory.to_owned(),
            Owner::new(self.home.worktrees_directory()),
            sandbox,
        ))
    }

    pub(crate) async fn compute_digest(&self) -> Result<SpecDigest> {
        let CheckSpec { command, workspace, prefix, isolation, .. } = &self.spec;
        let (settings, environment) = (self.get_settings(), self.source.environment());
        let checkout = self.describe_checkout(self.source.directory());
        let copied = copy::select_files(&self.get_template(), &settings.copy).await?.files;
        let describe_file = |path: &PathBuf| {
            let metadata = checkout.source.join(path).metadata().ok();
            (path.clone(), metadata.map(|file| (file.len(), file.mtime(), file.mtime_nsec())))
        };
        let inputs = (
            (command, workspace, prefix, isolation, &settings.setup),
            (environment.get("PATH"), checkout.compute_fingerprint(environment)),
            copied.iter().map(describe_file).collect::<Vec<_>>(),
        );
        Ok(SpecDigest(hex::encode(Sha256::digest(format!("{inputs:?}")))))
    }

    /// Returns the runner of the checkout that has the ignored files and the installed dependencies.
    fn get_template(&self) -> Git {
        self.source.at(self.get_settings().prepare_from.unwrap_or_default())
    }

    fn describe_checkout(&self, root: &Path) -> Checkout {
        Checkout {
            source: self.get_template().directory().to_owned(),
            root: root.to_owned(),
            prefix: self.spec.prefix.clone(),
            is_confined: matches!(self.spec.isolation, Isolation::Sandbox | Isolation::Confined),
        }
    }

    fn create_shell(&self, directory: PathBuf, owner: Owner, sandbox: Sandbox) -> Shell {
        let (environment, timeout) = (self.source.environment().clone(), self.config.limits.check);
        Shell { directory, environment, owner, sandbox, secret_files: Vec::new(), timeout }
    }
}
