//! Resuming the tasks of a database that was salvaged, or restored from its journal.

use std::sync::Arc;

use midwatch_api::task::{Blocker, TaskSpec, TaskStatus};
use midwatch_api::{Result, TaskId, clock};
use midwatch_runtime::timer::Timer;
use midwatch_store::{Abort, Select, may_have_lost_tasks};

use super::{TaskService, inbox_items};
use crate::{Queue, schedule, table};

impl TaskService {
    /// Sets the timers of all tasks and schedules, which are not journalled, and removes references
    /// to lost tasks. If the journal was incomplete, it also adds missing inbox items.
    pub async fn restore_tasks(self: &Arc<Self>) -> Result<()> {
        let service = self.clone();
        self.change_tasks(move |queue| {
            let (db, now) = (queue.db, clock::now());
            let may_lack_items = may_have_lost_tasks(db)?;
            for id in db.select_text_column("SELECT id FROM tasks ORDER BY position", [])? {
                remove_missing_dependencies(queue, id)?;
                if !may_lack_items {
                    continue;
                }
                let state = table::get_task(db, id)?;
                if state.task.status == TaskStatus::Failed {
                    // The failed task's item may be lost or dismissed, so each dependent task gets
                    // its own.
                    queue.mark_dependency_failed(id)?;
                } else if !state.task.status.has_ended() {
                    inbox_items::ensure_inbox_item(&service, db, state)?;
                }
            }
            table::find_next_due_time(db)?.map_or(Ok(()), |due| Timer::TasksDue.set(db, due))?;
            Ok(schedule::list_all_schedules(db)?
                .iter()
                .try_for_each(|schedule| Timer::Schedule(schedule.id).set(db, now))?)
        })
        .await
    }
}

/// Removes the dependencies and the parent of task `id` that no longer exist. A task that loses one
/// needs approval.
fn remove_missing_dependencies(queue: &mut Queue<'_>, id: TaskId) -> Result<(), Abort> {
    let TaskSpec { parent, after, .. } = table::get_task(queue.db, id)?.task.spec;
    for referenced in after.into_iter().chain(parent) {
        if table::find_status(queue.db, referenced)?.is_none() {
            queue.update_task(id, |state| {
                let task = &mut state.task;
                task.spec.after.retain(|&dependency| dependency != referenced);
                task.spec.parent.take_if(|parent_id| *parent_id == referenced);
                task.waiting_for.remove(&referenced);
                task.failed_dependencies.remove(&referenced);
                state.add_blocker(Blocker::Approval);
            })?;
        }
    }
    Ok(())
}
