//! The `schedule` command.

use clap::{Args, Subcommand};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use midwatch_api::ops::Environment;
use midwatch_api::schedule::{
    self, AddSchedule, FiringOutcome, ListSchedules, RemoveSchedule, ScheduleSpec,
};
use midwatch_api::text::truncate_first_line;
use midwatch_api::{Code, Result, ScheduleId};

use super::sessions::LimitArgs;
use super::task::{TaskArgs, TaskText};
use crate::connection::Connection;
use crate::exit::Exit;
use crate::ui::{self, Format};

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Schedule {
    /// Add a task each time that a cron expression fits, unless the last one has not ended
    Add(Box<Add>),
    /// List schedules, with what came of their last time
    #[command(alias = "list")]
    Ls(LimitArgs),
    /// Remove a schedule; the tasks that it added stay
    Rm {
        /// A schedule's id, a unique prefix of it, or its name
        id: String,
    },
}

#[derive(Args)]
pub struct Add {
    /// Minute, hour, day, month and weekday, such as '0 2 * * 1-5'; or @daily and the like
    cron: String,
    #[command(flatten)]
    text: TaskText,
    /// A shell command that must succeed for the task to be added; the task is told its output
    #[arg(long = "if", value_name = "CMD")]
    condition: Option<String>,
    /// The time zone, such as Europe/Paris [default: this machine's]
    #[arg(long, visible_alias = "timezone", value_name = "ZONE")]
    tz: Option<String>,
    #[command(flatten)]
    options: TaskArgs,
}

impl Schedule {
    pub fn run(self, format: Format) -> Result<Exit> {
        let daemon = &mut Connection::open()?;
        match self {
            Self::Add(command) => command.run(daemon, format)?,
            Self::Ls(LimitArgs { limit }) => {
                let empty_message = "there are no schedules; add one with `midwatch schedule add`";
                format.print_list(
                    &daemon.list(ListSchedules::default(), limit)?,
                    empty_message,
                    |schedules| {
                        ui::render_table(
                            ["ID", "CRON", "ZONE", "NEXT", "TITLE", "LAST TIME"],
                            schedules.iter().map(render_row),
                        )
                    },
                )?;
            }
            Self::Rm { id } => {
                let removed = daemon.call(&RemoveSchedule { schedule: id })?;
                format.print_result(&removed, |schedule| format!("{} is removed", schedule.id))?;
            }
        }
        Ok(Exit::Done)
    }
}

impl Add {
    fn run(self, daemon: &mut Connection, format: Format) -> Result<()> {
        let Self { cron, text, condition, tz, options } = self;
        let zone = tz.or_else(|| TimeZone::system().iana_name().map(str::to_owned));
        let zone = zone.ok_or_else(|| {
            Code::Usage.with_message("this machine's time zone has no name; give --tz")
        })?;
        let (stop_at, task) = (options.stop_at, text.into_task(options.into_template(daemon)?)?);
        let spec = ScheduleSpec { cron, zone, condition, stop_at, task };
        let request = AddSchedule {
            id: Some(ScheduleId::random()),
            spec,
            environment: Environment::from_process(),
        };
        let added = daemon.call(&request)?;
        ui::print_note(&format!(
            "its first time is {}",
            format_schedule_time(&added, added.next_at)
        ));
        format.print_result(&added, |schedule| schedule.id.to_string())
    }
}

fn render_row(schedule: &schedule::Schedule) -> [String; 6] {
    let last = schedule.history.last().map(|firing| match &firing.outcome {
        FiringOutcome::Added(task) => format!("added {task}"),
        FiringOutcome::Skipped(reason) => format!("skipped: {reason}"),
        FiringOutcome::Failed(error) => format!("failed: {error}"),
    });
    [
        schedule.id.to_string(),
        schedule.spec.cron.clone(),
        schedule.spec.zone.clone(),
        format_schedule_time(schedule, schedule.next_at),
        truncate_first_line(&schedule.spec.task.title, 40),
        truncate_first_line(last.as_deref().unwrap_or("-"), 160),
    ]
}

/// Formats `time` in the time zone of `schedule`.
fn format_schedule_time(schedule: &schedule::Schedule, time: Option<Timestamp>) -> String {
    let zone = TimeZone::get(&schedule.spec.zone).unwrap_or(TimeZone::UTC);
    time.map_or("never".into(), |timestamp| {
        timestamp.to_zoned_datetime(zone).strftime("%a %F %H:%M").to_string()
    })
}
