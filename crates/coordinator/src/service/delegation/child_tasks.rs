//! The table of the tasks that a session created, or claimed for a child to do.

use std::path::Path;

use midwatch_api::{SessionId, TaskId};
use midwatch_store::rusqlite::{Params, Result, Row};
use midwatch_store::{Connection, Text};

#[derive(Debug, Clone, Copy)]
pub(crate) struct ChildTask {
    pub task: TaskId,
    /// The parent task, into whose branch this task's work is merged.
    pub parent: Option<TaskId>,
    /// The session that directs the task. `None` while the run of `parent` is unclaimed.
    pub owner: Option<SessionId>,
    /// Whether this is an unassigned task, which belongs to the owner for one claim only.
    pub is_claimed_unassigned: bool,
    /// Whether the task has not ended, and so counts against the owner's budget.
    pub is_live: bool,
}

pub(super) fn insert_child_task(db: &Connection, child: ChildTask, workspace: &Path) -> Result<()> {
    let ChildTask { task, parent, owner, is_claimed_unassigned, is_live } = child;
    let sql =
        "INSERT INTO child_tasks (task, parent, owner, workspace, is_claimed_unassigned, is_live)
               VALUES (?, ?, ?, ?, ?, ?)";
    let workspace = Text(workspace.display());
    let values =
        (Text(task), parent.map(Text), owner.map(Text), workspace, is_claimed_unassigned, is_live);
    db.prepare_cached(sql)?.execute(values).map(drop)
}

pub(super) fn remove_child_task(db: &Connection, task: TaskId) -> Result<()> {
    db.prepare_cached("DELETE FROM child_tasks WHERE task = ?")?.execute([Text(task)]).map(drop)
}

pub(super) fn set_live(db: &Connection, task: TaskId, is_live: bool) -> Result<()> {
    let mut update = db.prepare_cached("UPDATE child_tasks SET is_live = ? WHERE task = ?")?;
    update.execute((is_live, Text(task))).map(drop)
}

/// Sets the owner of all subtasks of `parent`.
pub(super) fn set_subtask_owner(
    db: &Connection,
    parent: TaskId,
    owner: Option<SessionId>,
) -> Result<()> {
    let mut update = db.prepare_cached("UPDATE child_tasks SET owner = ? WHERE parent = ?")?;
    update.execute((owner.map(Text), Text(parent))).map(drop)
}

pub(crate) fn find_by_task(db: &Connection, task: TaskId) -> Result<Option<ChildTask>> {
    Ok(select_rows(db, "task", [Text(task)])?.pop())
}

pub(crate) fn list_subtasks(db: &Connection, parent: TaskId) -> Result<Vec<ChildTask>> {
    select_rows(db, "parent", [Text(parent)])
}

pub(crate) fn list_by_owner(db: &Connection, owner: SessionId) -> Result<Vec<ChildTask>> {
    select_rows(db, "owner", [Text(owner)])
}

/// Returns the rows whose `column` equals `value`, oldest first.
fn select_rows(db: &Connection, column: &str, value: impl Params) -> Result<Vec<ChildTask>> {
    let columns = "task, parent, owner, is_claimed_unassigned, is_live";
    let sql = format!("SELECT {columns} FROM child_tasks WHERE {column} = ? ORDER BY position");
    db.prepare_cached(&sql)?.query_map(value, parse_row)?.collect()
}

fn parse_row(row: &Row<'_>) -> Result<ChildTask> {
    let (Text(task), parent, owner, is_claimed_unassigned, is_live) = row.try_into()?;
    let (parent, owner) = (Option::map(parent, |Text(id)| id), Option::map(owner, |Text(id)| id));
    Ok(ChildTask { task, parent, owner, is_claimed_unassigned, is_live })
}
