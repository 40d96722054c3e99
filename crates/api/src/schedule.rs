//! Schedules, each of which adds a task whenever its cron expression matches.

use std::fmt;
use std::str::FromStr;

use jiff::civil::Time;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::heartbeat::ClockTime;
use crate::ops::{Environment, operations};
use crate::page::{PageRequest, paged};
use crate::schema::DateTime;
use crate::task::ops::NewTask;
use crate::{HumanDuration, ScheduleId, TaskId};

operations! {
    "schedule.add": AddSchedule => Schedule, Operator;
    "schedule.list": ListSchedules => Vec<Schedule>, Operator;
    "schedule.remove": RemoveSchedule => Schedule, Operator;
}

/// A schedule, with its next due time and its recent history.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Schedule {
    /// The schedule's id.
    pub id: ScheduleId,
    #[serde(flatten)]
    pub spec: ScheduleSpec,
    /// The next due time, or `null` if no future time matches.
    #[schemars(with = "Option<DateTime>")]
    pub next_at: Option<Timestamp>,
    /// The task that the schedule added last.
    pub last_task: Option<TaskId>,
    /// The last 20 firings, oldest first.
    pub history: Vec<Firing>,
}

/// When a schedule fires, and the task that it adds.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ScheduleSpec {
    /// A cron expression: five fields, six with the seconds first, or an alias such as `@daily`.
    pub cron: String,
    /// An IANA name, such as `Europe/Paris`.
    pub zone: String,
    /// A shell command that must succeed for a task to be added.
    pub condition: Option<String>,
    /// The stop time of each added task. It is resolved per task, in the schedule's time zone.
    pub stop_at: Option<StopAt>,
    /// The task that is added at each firing.
    pub task: NewTask,
}

/// One occasion on which a schedule was due.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Firing {
    /// When the schedule was due.
    #[schemars(with = "DateTime")]
    pub due: Timestamp,
    #[serde(flatten)]
    pub outcome: FiringOutcome,
}

/// The outcome of a firing: the added task, or why no task was added.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FiringOutcome {
    /// This task was added.
    Added(TaskId),
    /// No task was added, for this reason.
    Skipped(String),
    /// The firing failed with this error message.
    Failed(String),
}

/// Adds a schedule. Its first task is added at the next matching time.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct AddSchedule {
    /// The new schedule's id. A request that is repeated with the same id adds one schedule.
    pub id: Option<ScheduleId>,
    #[serde(flatten)]
    pub spec: ScheduleSpec,
    /// The environment variables for the commands that this request causes to run.
    #[serde(default)]
    pub environment: Environment,
}

/// Lists the schedules, newest first.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct ListSchedules {
    #[serde(flatten)]
    pub page: PageRequest<ScheduleId>,
}

paged! {
    ListSchedules => Schedule, ScheduleId, |schedule| schedule.id;
}

/// Removes a schedule. The tasks that it added are kept.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct RemoveSchedule {
    /// The schedule's id, a unique prefix of the id, or the name of its tasks.
    pub schedule: String,
}

/// A time of day such as `06:00`, a duration such as `8h`, or an RFC 3339 timestamp.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub enum StopAt {
    /// The next occurrence of this local time of day.
    Clock(Time),
    /// This long after the task is added.
    After(HumanDuration),
    /// This instant.
    Timestamp(Timestamp),
}

impl StopAt {
    /// Returns the stop time relative to `now`. A time of day means its next occurrence in `zone`.
    pub fn resolve_time(self, now: Timestamp, zone: &TimeZone) -> Timestamp {
        match self {
            Self::Clock(time) => {
                let today = zone.to_datetime(now).date();
                let occurrence_after_days = |days: i32| {
                    zone.to_timestamp(today.saturating_add(days.days()).to_datetime(time))
                };
                [0, 1]
                    .into_iter()
                    .flat_map(occurrence_after_days)
                    .find(|&timestamp| timestamp > now)
                    .unwrap_or(Timestamp::MAX)
            }
            Self::After(duration) => duration.add_to(now),
            Self::Timestamp(timestamp) => timestamp,
        }
    }
}

impl FromStr for StopAt {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        // A number without a unit could be an hour or seconds, so it is rejected.
        let parse_clock = || text.parse::<ClockTime>().ok().filter(|_| text.parse::<u8>().is_err());
        let parsed = parse_clock()
            .map(|time| Self::Clock(Time::MIN.wrapping_add(time.as_seconds().seconds())));
        let parsed = parsed.or_else(|| HumanDuration::parse_with_unit(text).map(Self::After));
        parsed.or_else(|| text.parse().ok().map(Self::Timestamp)).ok_or_else(|| {
            format!(
                "`{text}` is neither a time of day, such as 06:00, nor a length of time, such as 8h"
            )
        })
    }
}

impl fmt::Display for StopAt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Clock(time) => time.strftime("%H:%M").fmt(f),
            Self::After(duration) => duration.fmt(f),
            Self::Timestamp(timestamp) => timestamp.fmt(f),
        }
    }
}

impl TryFrom<String> for StopAt {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<StopAt> for String {
    fn from(time: StopAt) -> Self {
        time.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stop_time_resolves_to_next_wall_clock_occurrence() {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        // Daylight saving time starts during this night.
        let now = "2027-03-27T21:00:00Z".parse().unwrap();
        for (text, expected) in [
            ("6:00", "2027-03-28T04:00:00Z"),
            ("23:30", "2027-03-27T22:30:00Z"),
            ("8h", "2027-03-28T05:00:00Z"),
            ("2027-04-01T00:00:00Z", "2027-04-01T00:00:00Z"),
        ] {
            let time: StopAt = text.parse().unwrap();
            assert_eq!(time.resolve_time(now, &zone).to_string(), expected);
            assert_eq!(time.to_string().parse(), Ok(time));
        }
        for text in ["6", "25:00", "soon", ""] {
            assert!(text.parse::<StopAt>().is_err(), "{text}");
        }
    }
}
