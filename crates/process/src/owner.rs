//! Tags that record which session or run a process belongs to.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::table;

const VARIABLE: &str = "MIDWATCH_OWNER";

/// A tag that a reaper and its descendants inherit in their environment: the path of their owner,
/// such as a session's directory in the home.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Owner(PathBuf);

impl Owner {
    /// Returns the tag for the owner at `path`.
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    /// Returns the path that identifies the owner.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Sets the tag in the environment of `command`. Call it after setting the rest of the
    /// environment.
    pub fn tag_command(&self, command: &mut Command) {
        command.env(VARIABLE, &self.0);
    }

    /// Returns the owner inside `home` of the process `pid`, if any. The outermost tag among its
    /// ancestors decides, so a process can neither drop its owner nor claim another.
    ///
    /// Fails if the process has exited, because an unidentified caller must get no rights.
    pub fn find_for_process(pid: u32, home: &Path) -> io::Result<Option<Self>> {
        let ancestry = table::list_ancestry(pid)
            .ok_or_else(|| io::Error::other("the calling process has exited"))?;
        let mut tags = ancestry.iter().rev().filter_map(|process| Self::read_tag(process.pid));
        Ok(tags.find(|owner| owner.0.starts_with(home)))
    }

    pub(crate) fn read_tag(pid: u32) -> Option<Self> {
        table::read_variable(pid, VARIABLE).map(|path| Self(path.into()))
    }
}
