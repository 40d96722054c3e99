//! [`RunView`] for a workflow run.

use std::fmt::Display;

use jiff::tz::TimeZone;
use midwatch_api::inbox::Item;
use midwatch_api::status::{Progress, Status};
use midwatch_api::text::format_count;
use midwatch_api::workflow::{
    Cancel, GetStatus, OpenStep, ReadLog, StepKind, WorkflowEvent, WorkflowSnapshot,
};
use midwatch_api::{HumanDuration, Result, Seq};

use super::{RecordStream, RunView};
use crate::connection::Connection;
use crate::ui::{
    self, DIM, WARNING_STYLE, apply_style, escape_control_chars, escape_single_line, summary,
};

impl RunView for WorkflowSnapshot {
    type Record = WorkflowEvent;

    fn id(&self) -> impl Display {
        self.id
    }

    fn progress(&self) -> Progress {
        self.progress
    }

    fn seq(&self) -> Seq {
        self.seq
    }

    fn get_record_seq(entry: &WorkflowEvent) -> Seq {
        entry.seq
    }

    fn refresh(&self, daemon: &mut Connection) -> Result<Self> {
        daemon.call(&GetStatus { run: self.id })
    }

    fn read_log(
        &self,
        daemon: &mut Connection,
        after: Seq,
        follow: bool,
    ) -> Result<RecordStream<WorkflowEvent>> {
        let follow = follow.then_some(self.revision);
        Ok(Box::new(daemon.stream(&ReadLog { run: self.id, after, follow })?))
    }

    /// Prints each event with its time and, if at least 100 ms, the time since the previous event.
    fn create_printer(_: bool) -> impl FnMut(&WorkflowEvent) -> Result<()> {
        let (zone, mut last) = (TimeZone::system(), None);
        move |entry| {
            let gap = last
                .replace(entry.at)
                .map(|last| HumanDuration::between(last, entry.at).as_duration());
            let gap = gap
                .filter(|gap| gap.as_millis() >= 100)
                .map(|gap| format!("+{}", summary::format_duration(gap)));
            let time = entry.at.to_zoned_datetime(zone.clone()).strftime("%a %H:%M:%S").to_string();
            let text = escape_control_chars(&entry.text).replace('\n', &format!("\n{:24}", ""));
            ui::write_stdout(&format!(
                "{} {text}\n",
                apply_style(DIM, format_args!("{time} {:>7} ", gap.unwrap_or_default()))
            ));
            Ok(())
        }
    }

    fn describe(&self) -> String {
        let name = self.name.as_ref().map_or_default(|name| format!(" ({name})"));
        let fields = ui::render_fields([
            ("run", Some(format!("{}{name}", self.id))),
            ("workflow", Some(self.source.display().to_string())),
            ("folder", Some(self.directory.display().to_string())),
        ]);
        let status_line = match self.completion {
            Some(_) => self.render_summary(),
            None => format!(
                "{} after {}: {}",
                self.progress.status,
                format_count(self.finished_step_count, "step"),
                self.render_summary()
            ),
        };
        [vec![fields, status_line], self.render_requests()].concat().join("\n")
    }

    fn render_summary(&self) -> String {
        let (Some(ending), Some(ended_at), Status::Ended(outcome)) =
            (&self.completion, self.ended_at, self.progress.status)
        else {
            return escape_single_line(&describe_activity(self));
        };
        let ((style, mark), elapsed) = (
            summary::get_outcome_symbol(outcome),
            HumanDuration::between(self.started_at, ended_at),
        );
        let head = apply_style(style, format_args!("{mark} {outcome}"));
        let reason = ending.reason.as_ref().filter(|reason| **reason != ending.status.to_string());
        let reason = reason.map_or_default(|reason| {
            format!("\n  {}: {}", ending.status, escape_control_chars(reason))
        });
        format!(
            "{head} in {} · {}{reason}",
            summary::format_duration(elapsed.as_duration()),
            format_count(self.finished_step_count, "step")
        )
    }

    fn render_requests(&self) -> Vec<String> {
        self.requests.iter().filter(|_| self.completion.is_none()).map(render_request).collect()
    }

    /// Returns the program's result.
    fn read_output(&self, _: &mut Connection) -> Result<String> {
        let result = self.completion.as_ref().and_then(|ending| ending.result.as_ref());
        Ok(result.map_or_default(|result| result.to_display_text() + "\n"))
    }

    fn cancel(&self, daemon: &mut Connection) -> Result<(Self, String)> {
        let after = daemon.call(&Cancel { run: self.id })?;
        let line = describe_cancellation(self, &after);
        Ok((after, line))
    }
}

/// Renders the confirmation of `cancel` from the snapshots `before` and `after` it.
pub(super) fn describe_cancellation(before: &WorkflowSnapshot, after: &WorkflowSnapshot) -> String {
    let tense = if before.progress.is_complete() { "had ended already" } else { "has ended" };
    format!("{} {tense}: {}", after.id, format_status(after))
}

/// Returns a short status for a table cell.
pub fn format_status(run: &WorkflowSnapshot) -> String {
    match &run.completion {
        Some(ending) => ending.status.to_string(),
        None if run.progress.pending_permission => "needs you".into(),
        None => run.progress.status.to_string(),
    }
}

/// Describes what an unfinished run is doing or waiting for.
pub fn describe_activity(run: &WorkflowSnapshot) -> String {
    let describe_step = |step: &OpenStep| match (step.kind, step.session, step.due) {
        (StepKind::RunCommand, ..) => format!("{} runs {}", step.id, step.title),
        (StepKind::AskUser, ..) => format!("{} waits for an answer", step.id),
        (_, Some(session), _) => format!("{} is with {session}", step.id),
        (.., Some(due)) => format!("{} sleeps until {}", step.id, summary::format_local_time(due)),
        _ => format!("{} waits for an agent", step.id),
    };
    match (&run.fault, &run.open_steps[..]) {
        (Some(fault), _) => format!("stopped: {fault}"),
        (None, []) if run.completion.is_some() => "ending".into(),
        (None, []) => "running its program".into(),
        (None, open) => open.iter().map(describe_step).collect::<Vec<_>>().join("; "),
    }
}

pub fn render_question(item: &Item) -> String {
    format!(
        "{} {}",
        apply_style(WARNING_STYLE, "?"),
        escape_control_chars(&item.summary).replace('\n', "\n    ")
    )
}

/// Renders `item` in full, with the command that answers it.
pub fn render_request(item: &Item) -> String {
    format!(
        "{}\n{}",
        render_question(item),
        apply_style(
            DIM,
            format_args!(
                "  The run waits for: {}",
                escape_single_line(&item.format_answer_command())
            )
        )
    )
}
