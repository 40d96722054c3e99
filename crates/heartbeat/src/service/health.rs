//! Reports changes of a session's health to the `session.health` hook.

use std::sync::Arc;

use jiff::Timestamp;
use midwatch_api::heartbeat::{Activity, HealthCondition};
use midwatch_api::{Result, SessionId, clock};
use midwatch_config::{Hook, HookEvent};
use midwatch_runtime::hooks;
use midwatch_runtime::timer::Timer;
use midwatch_store::rusqlite::{self, OptionalExtension};
use midwatch_store::{Connection, Durability, Json, Text};
use serde::{Deserialize, Serialize};

use super::HeartbeatService;

/// The last health of a session that was reported to the hook.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct LastReported {
    state: Activity,
    health: HealthCondition,
    at: Timestamp,
}

impl HeartbeatService {
    /// Queues the hooks if the health of `session` differs from the last report, at most once per
    /// `session_health_hook_min_interval`.
    pub async fn report_health(self: &Arc<Self>, session: SessionId) -> Result<()> {
        let engine = self.create_engine(self.runtime.load_config());
        let Some(health) = engine.load_health(session)? else { return Ok(()) };
        let (settings, hooks, now) = (engine.config.heartbeat, engine.config.hooks, clock::now());
        let job = move |db: &Connection| {
            let sql = "SELECT last_reported FROM health_reports WHERE session = ?";
            let report = db.query_row(sql, [Text(session)], |row| row.get(0)).optional()?;
            let report: Option<LastReported> = report.map(|Json(report)| report);
            if report
                .is_none_or(|report| (report.state, report.health) != (health.state, health.health))
            {
                let earliest = report
                    .map(|report| settings.session_health_hook_min_interval.add_to(report.at));
                if let Some(later) = earliest.filter(|&earliest| earliest > now) {
                    return Timer::Health(session).set(db, later);
                }
                hooks::enqueue_calls(db, &hooks, HookEvent::SessionHealth, &health)?;
                let report =
                    Json(LastReported { state: health.state, health: health.health, at: now });
                db.execute("REPLACE INTO health_reports VALUES (?, ?)", (Text(session), report))?;
            }
            // No event marks a session as stale, so set a timer for that time.
            let detached_since =
                health.last_connected_at.filter(|_| health.state == Activity::Detached);
            let stale_at =
                detached_since.map(|since| settings.session_health_stale_after.add_to(since));
            stale_at.filter(|&at| at > now).map_or(Ok(()), |at| Timer::Health(session).set(db, at))
        };
        self.runtime.store.write(Durability::Derived, job).await
    }
}

/// Resets the report times after the clock was set back, so that the next report is not delayed.
pub(super) fn reset_report_times(db: &Connection) -> rusqlite::Result<()> {
    let sql = "UPDATE health_reports SET last_reported = json_set(last_reported, '$.at', ?)";
    db.execute(sql, [Text(Timestamp::UNIX_EPOCH)]).map(drop)
}

/// Schedules a health report for `session`, if a `session.health` hook is configured.
pub(super) fn schedule_report(
    db: &Connection,
    hooks: &[Hook],
    session: SessionId,
) -> rusqlite::Result<()> {
    let has_hook = hooks.iter().any(|hook| hook.on == HookEvent::SessionHealth);
    if has_hook { Timer::Health(session).set(db, clock::now()) } else { Ok(()) }
}
