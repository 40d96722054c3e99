//! The OS's table of processes.

use crate::ProcessId;

#[cfg(any(test, not(target_os = "linux")))]
mod portable;
#[cfg(target_os = "linux")]
mod procfs;

#[cfg(not(target_os = "linux"))]
pub(crate) use portable::{is_runnable, list_entries, read_entry, read_variable};
#[cfg(target_os = "linux")]
pub(crate) use procfs::{is_runnable, list_entries, read_entry, read_variable};

/// A live process.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ProcessEntry {
    pub id: ProcessId,
    /// The parent's pid, or 0 for a process without a parent.
    pub parent_pid: u32,
}

/// Returns `pid` and its ancestors, nearest first, or `None` if one of them has exited.
pub(crate) fn list_ancestry(pid: u32) -> Option<Vec<ProcessId>> {
    let mut current = read_entry(pid)?;
    let mut ancestry = vec![current.id];
    while current.parent_pid > 1 {
        current = match read_entry(current.parent_pid) {
            Some(parent) => parent,
            // The parent is unchanged but unreadable, so it is another user's hidden process.
            None if read_entry(current.id.pid)?.parent_pid == current.parent_pid => break,
            None => return list_ancestry(pid),
        };
        ancestry.push(current.id);
    }
    Some(ancestry)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn the_portable_table_agrees_with_procfs() {
        let pid = std::process::id();
        let parent = std::os::unix::process::parent_id();
        for read_entry in [portable::read_entry, procfs::read_entry] {
            assert_eq!(read_entry(pid).unwrap().parent_pid, parent);
            assert!(read_entry(u32::MAX / 2).is_none());
        }
        for list_entries in [portable::list_entries, procfs::list_entries] {
            assert!(list_entries().iter().any(|entry| entry.id.pid == pid));
        }
        for is_runnable in [portable::is_runnable, procfs::is_runnable] {
            assert!(!is_runnable(u32::MAX / 2));
        }
        assert!(procfs::is_runnable(pid));
        for read_variable in [portable::read_variable, procfs::read_variable] {
            assert_eq!(read_variable(pid, "PATH"), std::env::var_os("PATH"));
        }
    }
}
