//! A task's environment, and its wait for the variables that a reboot has lost.

use midwatch_api::ops::EnvironmentId;
use midwatch_api::task::{Blocker, TaskEvent};

use super::TaskState;

impl TaskState {
    /// Returns whether the task is blocked until its environment is complete.
    pub fn is_waiting_for_environment(&self) -> bool {
        self.task.blockers.contains(&Blocker::Environment)
    }

    /// Blocks the task until it has the variables `missing`, and requeues its run without counting a
    /// failure.
    pub fn wait_for_environment(&mut self, missing: Vec<String>) {
        self.task.missing_variables = missing;
        self.add_blocker(Blocker::Environment);
        self.release();
    }

    /// Ends the wait of [`wait_for_environment`](Self::wait_for_environment).
    pub fn resume_with_environment(&mut self) {
        self.remove_blocker(Blocker::Environment);
    }

    /// Replaces the task's environment with `id`, in which the variables `changed` differ.
    pub fn set_environment(&mut self, id: Option<EnvironmentId>, changed: Vec<String>) {
        self.task.spec.environment_id = id;
        if !changed.is_empty() {
            self.record_event(TaskEvent::EnvironmentChanged { variables: changed });
        }
    }
}
