//! Queries on the task tables. Every query uses an index.

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use midwatch_api::page::PageRequest;
use midwatch_api::task::ops::RetainedWork;
use midwatch_api::task::{Assignee, Blocker, Priority, Task, TaskSpec, TaskStatus};
use midwatch_api::{Code, Seq, TaskId, clock};
use midwatch_store::rusqlite::{OptionalExtension, Params, Result, Row};
use midwatch_store::{Abort, Connection, Json, PageQuery, Select, Text};
use strum::VariantNames;

use crate::{Credential, TaskState};

/// The prefix of the partition keys of unassigned tasks.
const UNASSIGNED_PREFIX: &str = "unassigned\n";
const ASSIGNED_PREFIX: &str = "assigned\n";

/// Returns the value of the `workspace` column for `workspace`, which is empty for a global task.
pub fn to_workspace_key(workspace: Option<&Path>) -> String {
    workspace.map_or_default(|path| path.to_string_lossy().into_owned())
}

/// Returns the value of the `partition_key` column. Tasks with the same key get the same
/// assignee, so the scheduler examines only the first task of each partition.
fn build_partition_key(spec: &TaskSpec) -> String {
    let workspace_key = to_workspace_key(spec.workspace.as_deref());
    match &spec.assignee {
        Assignee::Unassigned => format!("{UNASSIGNED_PREFIX}{workspace_key}"),
        // The parent task can affect the scheduler's decision.
        assignee => format!("{ASSIGNED_PREFIX}{workspace_key}\n{assignee:?} {:?}", spec.parent),
    }
}

pub(crate) fn insert_task(db: &Connection, task: &Task) -> Result<()> {
    let sql = "INSERT INTO tasks (id, workspace, key, name, parent, rank, status, state)
               VALUES (?, ?, ?, ?, ?, ?, '', '')";
    let TaskSpec { key, name, parent, priority, workspace, after, .. } = &task.spec;
    let (workspace_key, rank) = (to_workspace_key(workspace.as_deref()), to_rank(*priority));
    db.prepare_cached(sql)?.execute((
        Text(task.id),
        workspace_key,
        key,
        name,
        parent.map(Text),
        rank,
    ))?;
    after.iter().try_for_each(|dependency| {
        let mut insert = db.prepare_cached("INSERT INTO task_dependencies VALUES (?, ?)")?;
        insert.execute((Text(dependency), Text(task.id))).map(drop)
    })
}

/// Returns the value of the `rank` column, in whose ascending order tasks are claimed.
fn to_rank(priority: Priority) -> u8 {
    Priority::Urgent as u8 - priority as u8
}

/// Updates the columns that copy an editable part of the specification of `task`.
pub(crate) fn update_spec_columns(db: &Connection, task: &Task) -> Result<()> {
    let TaskSpec { key, name, priority, .. } = &task.spec;
    let sql = "UPDATE tasks SET key = ?, name = ?, rank = ? WHERE id = ?";
    db.prepare_cached(sql)?.execute((key, name, to_rank(*priority), Text(task.id))).map(drop)
}

/// Stores `task_state` and appends its unsaved events.
pub(crate) fn update_task(db: &Connection, task_state: &TaskState) -> Result<()> {
    let sql = "UPDATE tasks SET status = ?, partition_key = ?, lease_owner = ?, due = ?,
                   is_unmerged = ?, has_worktree = ?, has_pending_effect = ?, idle_since = ?,
                   is_history_deleted = false, state = ? WHERE id = ?";
    let task = &task_state.task;
    let partition_key = task_state.is_claimable().then(|| build_partition_key(&task.spec));
    let owner =
        task_state.get_lease_owner().or(task_state.get_run_state().map(|_| Credential::Daemon));
    // Round up, so that the task is never selected before its due time.
    let due = task_state.get_due_time().map(|due| due.as_millisecond() + 1);
    let owner = owner.map(|credential| credential.to_column_value());
    let idle_since =
        (task.status.has_ended() && owner.is_none()).then(|| task_state.now.as_millisecond());
    let (is_unmerged, has_worktree) = (task.is_unmerged(), task.worktree.is_some());
    let values = (
        Text(task.status),
        partition_key,
        owner,
        due,
        is_unmerged,
        has_worktree,
        task_state.has_pending_effect() || task.is_publishing,
        idle_since,
        Json(task_state),
        Text(task.id),
    );
    db.prepare_cached(sql)?.execute(values)?;
    crate::gc::record_executors(db, task_state)?;
    let sql = "INSERT INTO task_events VALUES ((SELECT position FROM tasks WHERE id = ?), ?, ?)";
    let mut append = db.prepare_cached(sql)?;
    task_state.unsaved_events.iter().try_for_each(|record| {
        append.execute((Text(task.id), record.seq.0.cast_signed(), Json(record))).map(drop)
    })
}

/// Returns the task `id`, if it exists.
pub fn find_task(db: &Connection, id: TaskId) -> Result<Option<TaskState>> {
    Ok(query_task_states(db, "SELECT state FROM tasks WHERE id = ?", [Text(id)])?.pop())
}

/// Returns the task `id`. Fails with `UnknownId` if it does not exist.
pub fn get_task(db: &Connection, id: TaskId) -> Result<TaskState, Abort> {
    let found = find_task(db, id)?;
    let unknown = || Code::UnknownId.with_message(format!("there is no task `{id}`"));
    Ok(found.ok_or_else(|| unknown().hint("`midwatch task ls` lists them."))?)
}

/// Returns the status of the task `id`, if it exists, without parsing its state.
pub fn find_status(db: &Connection, id: TaskId) -> Result<Option<TaskStatus>> {
    Ok(db.select_text_column("SELECT status FROM tasks WHERE id = ?", [Text(id)])?.pop())
}

/// Returns the title of the task whose id is `id`, if it exists.
pub(crate) fn find_title(db: &Connection, id: &str) -> Result<Option<String>> {
    Ok(db.select_column("SELECT state ->> '$.task.title' FROM tasks WHERE id = ?", [id])?.pop())
}

/// Returns the task of `workspace` whose deduplication key is `key`, if any.
pub fn find_by_key(
    db: &Connection,
    workspace: Option<&Path>,
    key: &str,
) -> Result<Option<TaskState>> {
    let sql = "SELECT state FROM tasks WHERE workspace = ? AND key = ?";
    Ok(query_task_states(db, sql, (to_workspace_key(workspace), key))?.pop())
}

/// Returns the tasks of `workspace` whose key starts with `prefix`, which ends in `#`.
pub(crate) fn list_keys(
    db: &Connection,
    workspace: &str,
    prefix: &str,
) -> Result<Vec<(TaskId, String)>> {
    // `$` follows `#`, so the index finds the range.
    let end = format!("{}$", prefix.strip_suffix('#').unwrap_or(prefix));
    let mut select = db
        .prepare_cached("SELECT id, key FROM tasks WHERE workspace = ? AND key >= ? AND key < ?")?;
    select
        .query_map((workspace, prefix, end), |row| row.try_into().map(|(Text(id), key)| (id, key)))?
        .collect()
}

/// Returns the two newest tasks named `name`, in the workspace with the key `workspace_key` or else
/// in all workspaces.
pub fn list_by_name(
    db: &Connection,
    name: &str,
    workspace_key: Option<&str>,
) -> Result<Vec<TaskState>> {
    let sql = "SELECT state FROM tasks WHERE name = ?1 AND (?2 IS NULL OR workspace = ?2)
               ORDER BY position DESC LIMIT 2";
    query_task_states(db, sql, (name, workspace_key))
}

/// Returns up to five task ids that start with `prefix`.
pub fn list_ids_with_prefix(db: &Connection, prefix: &str) -> Result<Vec<TaskId>> {
    db.select_text_column(
        "SELECT id FROM tasks WHERE id >= ?1 AND id < ?1 || '~' LIMIT 5",
        [prefix],
    )
}

/// Which tasks to list.
#[derive(Debug, Default, Clone, Copy)]
pub struct TaskFilter<'a> {
    /// Selects one workspace, by the key that [`to_workspace_key`] returns.
    pub workspace_key: Option<&'a str>,
    /// Selects tasks with this status.
    pub status: Option<TaskStatus>,
    /// Selects the direct subtasks of this task.
    pub parent: Option<TaskId>,
    /// Selects tasks that have an unmerged result, or a worktree.
    pub retained_work: Option<RetainedWork>,
}

/// Returns the tasks that match `filter`, newest first. Returns all of them if `page` is `None`.
pub fn list_tasks(
    db: &Connection,
    filter: TaskFilter<'_>,
    page: Option<PageRequest<TaskId>>,
) -> Result<Vec<TaskState>> {
    let retained_condition = filter.retained_work.map(|retained| match retained {
        RetainedWork::Unmerged => "is_unmerged",
        RetainedWork::Worktree => "has_worktree",
    });
    // The unary `+` makes SQLite use the status index, which also covers the workspace.
    let workspace_condition =
        if filter.status.is_some() { "+workspace = ?" } else { "workspace = ?" };
    page.map_or_else(PageQuery::unpaginated, |page| PageQuery::new("tasks", "id", page))
        .with_condition(retained_condition)
        .with_bound_condition(workspace_condition, filter.workspace_key)
        .with_bound_condition("status = ?", filter.status)
        .with_bound_condition("parent = ?", filter.parent)
        .select_rows(db, "SELECT state FROM tasks", read_task_state)
}

/// Returns the `limit` tasks that completed or failed most recently.
pub fn list_recently_ended(db: &Connection, limit: u32) -> Result<Vec<TaskState>> {
    let sql = "SELECT state FROM tasks INDEXED BY tasks_by_end
               WHERE status IN ('completed', 'failed')
               ORDER BY state ->> '$.task.runs[#-1].ended_at' DESC LIMIT ?";
    query_task_states(db, sql, [limit])
}

/// Returns whether any task of `workspace` is blocked by `blocker`.
pub fn has_blocked_task(
    db: &Connection,
    workspace: Option<&Path>,
    blocker: Blocker,
) -> Result<bool> {
    let sql = "SELECT 1 FROM tasks, json_each(state, '$.task.gates')
               WHERE status = 'blocked' AND +workspace = ? AND value = ? ->> '$'";
    db.prepare_cached(sql)?.exists((to_workspace_key(workspace), Json(blocker)))
}

/// Returns `root`, followed by all its descendants.
pub fn list_subtree(db: &Connection, root: TaskId) -> Result<Vec<TaskId>> {
    let sql = "WITH RECURSIVE tree (id) AS
                   (SELECT ? UNION ALL SELECT tasks.id FROM tasks JOIN tree ON parent = tree.id)
               SELECT id FROM tree";
    db.select_text_column(sql, [Text(root)])
}

/// Returns `id`, followed by its ancestors from the parent to the root.
pub fn list_path_to_root(db: &Connection, id: TaskId) -> Result<Vec<TaskId>> {
    let sql = "WITH RECURSIVE line (id) AS
                   (SELECT ? UNION ALL SELECT parent FROM tasks JOIN line USING (id))
               SELECT id FROM line WHERE id IS NOT NULL";
    db.select_text_column(sql, [Text(id)])
}

pub(crate) fn list_dependents(db: &Connection, id: TaskId) -> Result<Vec<TaskId>> {
    db.select_text_column(
        "SELECT dependent FROM task_dependencies WHERE dependency = ?",
        [Text(id)],
    )
}

/// Returns the tasks whose runs `owner` has claimed. For the daemon, this includes runs that are
/// being cleaned up.
pub fn list_claimed_by(db: &Connection, owner: &Credential) -> Result<Vec<TaskId>> {
    db.select_text_column("SELECT id FROM tasks WHERE lease_owner = ?", [owner.to_column_value()])
}

/// Returns the tasks that have an effect to execute, or a pull request to publish.
pub fn list_with_pending_effect(db: &Connection) -> Result<Vec<TaskId>> {
    db.select_text_column("SELECT id FROM tasks WHERE has_pending_effect", [])
}

/// Returns the number of tasks in each status that is not final.
pub fn count_open(db: &Connection) -> Result<Vec<(TaskStatus, u32)>> {
    let mut select = db.prepare_cached("SELECT count(*) FROM tasks WHERE status = ?")?;
    let statuses = TaskStatus::VARIANTS.iter().filter_map(|name| name.parse::<TaskStatus>().ok());
    statuses
        .filter(|status| !status.has_ended())
        .map(|status| Ok((status, select.query_row([Text(status)], |row| row.get(0))?)))
        .collect()
}

/// A task that is running in a directory outside git.
#[derive(Debug, Clone, Copy)]
pub struct DirectoryUser {
    /// The task that uses the directory.
    pub task: TaskId,
    /// Whether the run is claimed by the daemon or a session, as opposed to a token.
    pub is_daemon: bool,
}

/// Returns another task that is running in `task`'s directory, or in an ancestor or descendant of
/// that directory. Returns `None` if `task` has its own worktree. A coordinator's task shares its
/// directory with its subtasks.
pub fn find_directory_user(db: &Connection, task: &Task) -> Result<Option<DirectoryUser>> {
    let Some(directory) = task.spec.workspace.as_deref().filter(|_| task.spec.base.is_none())
    else {
        return Ok(None);
    };
    let ancestors = list_path_to_root(db, task.id)?;
    let conflicts = |other: &TaskState| {
        let is_coordinated = matches!(other.get_lease_owner(), Some(Credential::Session(_)));
        let overlaps = |path: &Path| path.starts_with(directory) || directory.starts_with(path);
        other.task.id != task.id
            && other.task.spec.base.is_none()
            && other.task.spec.workspace.as_deref().is_some_and(overlaps)
            && !(is_coordinated && ancestors.contains(&other.task.id))
    };
    let sql = "SELECT state FROM tasks INDEXED BY tasks_by_lease_owner
               WHERE lease_owner IS NOT NULL AND workspace != ''";
    let users =
        query_task_states(db, sql, [])?.into_iter().filter(conflicts).map(|other| DirectoryUser {
            task: other.task.id,
            is_daemon: !matches!(other.get_lease_owner(), Some(Credential::Token(_))),
        });
    Ok(users.max_by_key(|user| user.is_daemon))
}

/// Returns every workspace that has a task.
pub fn list_workspaces(db: &Connection) -> Result<Vec<PathBuf>> {
    db.select_text_column("SELECT DISTINCT workspace FROM tasks WHERE workspace != ''", [])
}

/// Moves the row of `task` to `workspace`. The caller must update the task's state to match.
pub fn set_workspace(db: &Connection, task: TaskId, workspace: &Path) -> Result<()> {
    let mut update = db.prepare_cached("UPDATE tasks SET workspace = ? WHERE id = ?")?;
    update.execute((to_workspace_key(Some(workspace)), Text(task))).map(drop)
}

pub(crate) fn list_due_tasks(db: &Connection, now: Timestamp) -> Result<Vec<TaskId>> {
    db.select_text_column(
        "SELECT id FROM tasks WHERE due <= ? ORDER BY due LIMIT 256",
        [now.as_millisecond()],
    )
}

/// Returns the tasks that have a lease or a retry backoff.
pub(crate) fn list_with_due_time(db: &Connection) -> Result<Vec<TaskId>> {
    db.select_text_column("SELECT id FROM tasks WHERE due IS NOT NULL", [])
}

/// Returns the earliest time at which a lease expires or a retry backoff ends.
pub fn find_next_due_time(db: &Connection) -> Result<Option<Timestamp>> {
    let mut select = db.prepare_cached("SELECT min(due) FROM tasks WHERE due IS NOT NULL")?;
    let due: Option<i64> = select.query_row([], |row| row.get(0))?;
    Ok(due.and_then(|due| Timestamp::from_millisecond(due).ok()))
}

/// Returns the unassigned task to claim next. If `workspace` is given, only global tasks and tasks
/// of that workspace are considered.
pub fn find_next_unassigned(db: &Connection, workspace: Option<&Path>) -> Result<Option<TaskId>> {
    let heads = if workspace.is_some() {
        let partition_keys =
            [None, workspace].map(|path| format!("{UNASSIGNED_PREFIX}{}", to_workspace_key(path)));
        let head = |key: &String| find_partition_head(db, key, &format!("{key}\u{1}")).transpose();
        partition_keys.iter().filter_map(head).collect::<Result<_>>()?
    } else {
        list_partition_heads(db, UNASSIGNED_PREFIX)?
    };
    Ok(heads.into_iter().min().map(|head| head.id))
}

/// Returns the first claimable task of each partition that has an assignee, in claim order.
pub fn list_next_assigned(db: &Connection) -> Result<Vec<TaskId>> {
    let mut heads = list_partition_heads(db, ASSIGNED_PREFIX)?;
    heads.sort_unstable();
    Ok(heads.into_iter().map(|head| head.id).collect())
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct PartitionHead {
    rank: u8,
    position: i64,
    id: TaskId,
    partition_key: String,
}

/// Returns the first task of each partition whose key starts with `prefix`, with one index lookup
/// per partition.
fn list_partition_heads(db: &Connection, prefix: &str) -> Result<Vec<PartitionHead>> {
    let (mut heads, mut from, end) =
        (Vec::new(), prefix.to_owned(), format!("{prefix}{}", char::MAX));
    while let Some(head) = find_partition_head(db, &from, &end)? {
        from = format!("{}\u{1}", head.partition_key);
        heads.push(head);
    }
    Ok(heads)
}

fn find_partition_head(db: &Connection, from: &str, to: &str) -> Result<Option<PartitionHead>> {
    let sql = "SELECT rank, position, id, partition_key FROM tasks
               WHERE partition_key >= ? AND partition_key < ?
               ORDER BY partition_key, rank, position LIMIT 1";
    let row = db.prepare_cached(sql)?.query_row([from, to], |row| row.try_into()).optional()?;
    Ok(row.map(|(rank, position, Text(id), partition_key)| PartitionHead {
        rank,
        position,
        id,
        partition_key,
    }))
}

/// Returns up to 256 events of the task `id` that follow `after`, each as a line of JSON. An old
/// task's events may have been garbage collected.
pub fn list_events(db: &Connection, id: TaskId, after: Seq) -> Result<Vec<(Seq, String)>> {
    let sql = "SELECT seq, record FROM task_events
               WHERE task = (SELECT position FROM tasks WHERE id = ?) AND seq > ?
               ORDER BY seq LIMIT 256";
    let after = i64::try_from(after.0).unwrap_or(i64::MAX);
    let event = |(seq, line): (i64, String)| (Seq(seq.cast_unsigned()), line);
    db.prepare_cached(sql)?.query_map((Text(id), after), |row| row.try_into().map(event))?.collect()
}

fn query_task_states(db: &Connection, sql: &str, values: impl Params) -> Result<Vec<TaskState>> {
    db.prepare_cached(sql)?.query_map(values, read_task_state)?.collect()
}

fn read_task_state(row: &Row<'_>) -> Result<TaskState> {
    let Json::<TaskState>(mut task_state) = row.get(0)?;
    task_state.now = clock::now();
    Ok(task_state)
}
