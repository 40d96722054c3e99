//! Finds and terminates all descendants of a process.

use std::collections::{HashMap, HashSet};
use std::io;
use std::time::Duration;

use crate::identity::wait_until;
use crate::{Owner, ProcessId, table};

/// How long a process may take to exit after SIGKILL. Freeing gigabytes of memory takes time.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

/// A set of root processes, all processes with an owner's tag, and the descendants of both. The
/// calling process and its ancestors are never terminated.
#[derive(Debug, Clone)]
pub struct ProcessTree {
    roots: HashSet<ProcessId>,
    owner: Option<Owner>,
    /// Whether a tag also matches if its path is under the owner's path.
    includes_nested_owners: bool,
}

impl ProcessTree {
    /// Returns the tree of `roots` and of the processes that are tagged with exactly `owner`.
    pub fn new(roots: impl IntoIterator<Item = ProcessId>, owner: Option<Owner>) -> Self {
        Self { roots: roots.into_iter().collect(), owner, includes_nested_owners: false }
    }

    /// Returns the tree of the processes of `owner`, and of each owner whose path is under it.
    pub fn from_owner_prefix(owner: Owner) -> Self {
        Self { includes_nested_owners: true, ..Self::new([], Some(owner)) }
    }

    /// Returns the tree of `owner` for a caller that belongs to it. It includes the orphans that
    /// the caller's reaper adopted.
    pub fn from_own_ancestry(owner: Owner) -> Self {
        let mut roots = table::list_ancestry(std::process::id()).unwrap_or_default();
        roots.retain(|process| Owner::read_tag(process.pid).as_ref() == Some(&owner));
        Self::new(roots, Some(owner))
    }

    /// Sends SIGTERM to every member and SIGKILL after `grace_period`, and blocks until all have
    /// exited. Fails if one survives.
    pub fn terminate(mut self, grace_period: Duration) -> io::Result<()> {
        let excluded = table::list_ancestry(std::process::id()).unwrap_or_default();
        let mut signaled = HashSet::new();
        let mut members = Vec::new();
        let mut signal_members = |signal: &mut dyn FnMut(ProcessId)| {
            members = self.collect_members();
            members.retain(|member| !excluded.contains(member));
            members.iter().copied().for_each(signal);
            members.is_empty()
        };
        let mut terminate_once = |member: ProcessId| {
            if signaled.insert(member) {
                member.terminate();
            }
        };
        if wait_until(grace_period, || signal_members(&mut terminate_once))
            || wait_until(KILL_TIMEOUT, || signal_members(&mut ProcessId::kill))
        {
            return Ok(());
        }
        let pids: Vec<_> = members.iter().map(|member| member.pid.to_string()).collect();
        Err(io::Error::other(format!(
            "these processes did not exit after SIGKILL: {}",
            pids.join(", ")
        )))
    }

    /// Returns whether no member is runnable at this moment.
    pub fn is_idle(mut self) -> bool {
        !self.collect_members().iter().any(|member| table::is_runnable(member.pid))
    }

    fn has_owner_tag(&self, process: ProcessId) -> bool {
        let tags =
            self.owner.as_ref().and_then(|owner| Some((owner, Owner::read_tag(process.pid)?)));
        tags.is_some_and(|(owner, tag)| {
            tag == *owner || self.includes_nested_owners && tag.path().starts_with(owner.path())
        })
    }

    /// Returns the live members. Each becomes a root, so that it is still found once it is
    /// orphaned.
    fn collect_members(&mut self) -> Vec<ProcessId> {
        let mut found = Vec::new();
        let mut children: HashMap<u32, Vec<ProcessId>> = HashMap::new();
        for entry in table::list_entries() {
            if self.roots.contains(&entry.id) || self.has_owner_tag(entry.id) {
                found.push(entry.id);
            } else {
                children.entry(entry.parent_pid).or_default().push(entry.id);
            }
        }
        let mut index = 0;
        while let Some(member) = found.get(index) {
            found.extend(children.remove(&member.pid).unwrap_or_default());
            index += 1;
        }
        self.roots.extend(&found);
        found
    }
}
