//! The checkouts in which checks run.
//!
//! A checkout is reused so that build caches stay warm. Only one check uses it at a time.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use midwatch_api::{Context, Result, TaskId};
use midwatch_git::Git;
use midwatch_process::{Owner, ProcessTree};
use midwatch_store::KeyedMutex;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::sync::OwnedMutexGuard;

use crate::history::SpecDigest;
use crate::{Isolation, run_blocking};

/// How long an abandoned process has to exit after SIGTERM.
const TERMINATION_GRACE: Duration = Duration::from_secs(2);

/// The checkouts under one directory.
#[derive(Debug)]
pub struct CheckoutPool {
    directory: PathBuf,
    locks: KeyedMutex<Resource>,
    waiting_tasks: Mutex<HashSet<TaskId>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Resource {
    Checkout(PathBuf),
    /// The right to run a check in a workspace whose checks run one at a time.
    Workspace(PathBuf),
    /// The right to run one check on a base, whose result all waiters then share.
    BaseCheck(SpecDigest),
}

/// Exclusive use of a checkout's directory, in which no process runs.
pub(crate) struct CheckoutLease {
    pub root: PathBuf,
    _guard: OwnedMutexGuard<()>,
}

impl CheckoutPool {
    /// Returns a pool whose checkouts are created in `directory`.
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, locks: KeyedMutex::default(), waiting_tasks: Mutex::default() }
    }

    /// Returns whether a check of `task` is waiting for another task's check.
    pub fn is_waiting(&self, task: TaskId) -> bool {
        self.waiting_tasks.lock().contains(&task)
    }

    /// Terminates the checks that an earlier daemon left running.
    pub async fn end_all_processes(&self) -> Result<()> {
        end_processes(&self.directory).await
    }

    /// Removes the checkouts of `workspace` that are not in use.
    pub async fn remove_idle(&self, workspace: &Path, repository: &Git) -> Result<()> {
        let prefix = get_name_prefix(workspace);
        for entry in fs::read_dir(&self.directory).into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with(&prefix)
                && let Some(_guard) = self.locks.try_lock(Resource::Checkout(entry.path()))
            {
                repository.discard_worktree(&entry.path()).await?;
            }
        }
        Ok(())
    }

    /// Locks `resource`. While it waits for the lock, `task` is reported as waiting.
    pub(crate) async fn lock(&self, resource: Resource, task: TaskId) -> OwnedMutexGuard<()> {
        struct Waiting<'a>(&'a CheckoutPool, TaskId);
        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.waiting_tasks.lock().remove(&self.1);
            }
        }
        self.waiting_tasks.lock().insert(task);
        let _waiting = Waiting(self, task);
        self.locks.lock(resource).await
    }

    /// Takes the first free checkout of `workspace`. Checks with different `isolation` share none,
    /// because a confined check can write code into a cache that a later check runs.
    pub(crate) async fn acquire(
        &self,
        workspace: &Path,
        isolation: &Isolation,
    ) -> Result<CheckoutLease> {
        let isolation = match isolation {
            Isolation::None => "local",
            Isolation::Sandbox => "sandbox",
            Isolation::Confined => "confined",
            Isolation::Container(_) => "container",
        };
        let (prefix, mut index) = (get_name_prefix(workspace), 0);
        let lease = loop {
            let root = self.directory.join(format!("{prefix}{isolation}-{index}"));
            if let Some(guard) = self.locks.try_lock(Resource::Checkout(root.clone())) {
                break CheckoutLease { root, _guard: guard };
            }
            index += 1;
        };
        // A cancelled check is signalled but not awaited, so its processes may still be running.
        end_processes(&lease.root).await.map(|()| lease)
    }
}

/// Ends the processes whose owner is `directory`, or a path below it.
async fn end_processes(directory: &Path) -> Result<()> {
    if !directory.exists() {
        return Ok(());
    }
    let processes = ProcessTree::from_owner_prefix(Owner::new(directory.to_owned()));
    run_blocking(|| processes.terminate(TERMINATION_GRACE).context("end an earlier check")).await
}

fn get_name_prefix(workspace: &Path) -> String {
    let digest = Sha256::digest(workspace.as_os_str().as_encoded_bytes());
    format!("check-{}-", hex::encode(&digest[..6]))
}
