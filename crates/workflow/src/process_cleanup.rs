//! Kills the processes that a run has started. Its reaper does so too, but may have been killed.

use std::fs;
use std::process::Command;

use midwatch_api::{Context, Result};
use midwatch_process::reaper::GRACE_PERIOD;
use midwatch_process::{Owner, ProcessTree};

use crate::RunPaths;

/// The extension of a marker file that exists while the run may have processes. Its absence avoids
/// a scan of all processes.
const BUSY_MARKER: &str = "busy";

impl RunPaths {
    /// Tags `command` and its descendants as processes of this run. `label` distinguishes it from
    /// the run's other commands.
    pub(crate) fn tag_process(&self, label: &str, command: &mut Command) -> Owner {
        // If the marker cannot be created, as on a full disk, cleanup relies on the reaper alone.
        let _ = self.open_file(BUSY_MARKER);
        let owner = Owner::new(self.workflow.runs.join(self.id.to_string()).join(label));
        owner.tag_command(command);
        owner
    }

    /// Cleans up after the previous driver, if it was killed. The caller must hold the run's lock.
    pub(crate) fn clean_up_after_crash(&self) -> Result<()> {
        if self.file_path(BUSY_MARKER).exists() {
            self.remove_scratch_directories();
        }
        self.kill_orphans()
    }

    /// Kills all processes that any driver of this run tagged. The caller must hold the run's lock.
    pub(crate) fn kill_orphans(&self) -> Result<()> {
        let (marker, owner) =
            (self.file_path(BUSY_MARKER), Owner::new(self.workflow.runs.join(self.id.to_string())));
        if !marker.exists() {
            return Ok(());
        }
        let killed = ProcessTree::from_owner_prefix(owner)
            .terminate(GRACE_PERIOD)
            .and_then(|()| fs::remove_file(marker));
        killed.context(format_args!("kill the remaining processes of {}", self.id))
    }
}
