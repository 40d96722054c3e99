//! Queries on the `schedules` table.

use std::path::Path;

use jiff::Timestamp;
use midwatch_api::ScheduleId;
use midwatch_api::page::PageRequest;
use midwatch_api::schedule::Schedule;
use midwatch_store::{Connection, Json, PageQuery, Select, Text, rusqlite};

/// Inserts or replaces `schedule`.
pub fn upsert_schedule(db: &Connection, schedule: &Schedule) -> rusqlite::Result<()> {
    let sql = "INSERT INTO schedules (id, schedule) VALUES (?, ?)
               ON CONFLICT DO UPDATE SET schedule = excluded.schedule";
    db.prepare_cached(sql)?.execute((Text(schedule.id), Json(schedule))).map(drop)
}

/// Returns the schedule `id`, if it exists.
pub fn find_schedule(db: &Connection, id: ScheduleId) -> rusqlite::Result<Option<Schedule>> {
    Ok(db.select_json_column("SELECT schedule FROM schedules WHERE id = ?", [Text(id)])?.pop())
}

/// Returns one page of schedules, newest first.
pub fn list_schedules(
    db: &Connection,
    page: PageRequest<ScheduleId>,
) -> rusqlite::Result<Vec<Schedule>> {
    PageQuery::new("schedules", "id", page).select_json_column(db, "SELECT schedule FROM schedules")
}

/// Returns the number of schedules.
pub fn count_schedules(db: &Connection) -> rusqlite::Result<u32> {
    db.query_row("SELECT count(*) FROM schedules", [], |row| row.get(0))
}

/// Returns up to five schedules whose name is `target`, or whose id starts with `target`.
pub fn find_by_name_or_id_prefix(db: &Connection, target: &str) -> rusqlite::Result<Vec<Schedule>> {
    let sql = "SELECT schedule FROM schedules
               WHERE ?1 != '' AND (instr(id, ?1) = 1 OR schedule ->> '$.task.name' = ?1) LIMIT 5";
    db.select_json_column(sql, [target])
}

/// Returns the next due time of each schedule that has one.
pub fn list_due_times(db: &Connection) -> rusqlite::Result<Vec<(ScheduleId, Timestamp)>> {
    let sql = "SELECT id, schedule ->> 'next_at' AS next FROM schedules WHERE next NOT NULL";
    let unwrap_row = |(Text(id), Text(next))| (id, next);
    db.prepare(sql)?.query_map([], |row| row.try_into().map(unwrap_row))?.collect()
}

/// Returns every schedule, in no particular order.
pub fn list_all_schedules(db: &Connection) -> rusqlite::Result<Vec<Schedule>> {
    db.select_json_column("SELECT schedule FROM schedules", [])
}

/// Points each schedule whose tasks are added under `previous` at the same path under `current`.
pub fn relocate_all(db: &Connection, previous: &Path, current: &Path) -> rusqlite::Result<()> {
    for mut schedule in list_all_schedules(db)? {
        let directory = schedule.spec.task.directory.as_deref();
        if let Some(relative) = directory.and_then(|path| path.strip_prefix(previous).ok()) {
            schedule.spec.task.directory = Some(current.join(relative).components().collect());
            upsert_schedule(db, &schedule)?;
        }
    }
    Ok(())
}

/// Deletes the schedule `id`, if it exists.
pub fn delete_schedule(db: &Connection, id: ScheduleId) -> rusqlite::Result<()> {
    db.execute("DELETE FROM schedules WHERE id = ?", [Text(id)]).map(drop)
}
