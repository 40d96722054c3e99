//! Charging usage to tasks, and adding it up over a task tree.

use midwatch_api::{SessionId, TaskId};
use midwatch_budget::ledger;
use midwatch_store::{Abort, Connection};

use crate::scheduler::{ReservedTurns, TreeUsage};
use crate::{Queue, table};

impl Queue<'_> {
    /// Charges `task` with the recorded turns of `session` that are not yet charged to any task.
    pub fn charge_session_usage(&mut self, task: TaskId, session: SessionId) -> Result<(), Abort> {
        if let Some(usage) = ledger::charge_session(self.db, session, task)? {
            self.update_task(task, |task_state| task_state.add_usage(usage))?;
        }
        Ok(())
    }
}

/// Returns the usage of the task tree that contains `task`, and the turns reserved by that tree and
/// by `task`.
pub(crate) fn get_tree_usage(
    db: &Connection,
    task: TaskId,
) -> Result<(TreeUsage, ReservedTurns), Abort> {
    let root = table::list_path_to_root(db, task)?.pop().unwrap_or(task);
    let (mut tree, mut reserved) = (TreeUsage::default(), ReservedTurns::default());
    for id in table::list_subtree(db, root)? {
        let task_state = table::get_task(db, id)?;
        tree.spent += task_state.task.spent;
        tree.budget_multiplier = tree.budget_multiplier.max(task_state.task.budget_multiplier);
        reserved.tree = reserved.tree.saturating_add(task_state.count_reserved_turns());
        if id == task {
            reserved.task = task_state.count_reserved_turns();
        }
    }
    Ok((tree, reserved))
}
