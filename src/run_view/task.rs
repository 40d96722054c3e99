//! [`RunView`] for a task, whose snapshot covers all its runs.

use std::fmt::Display;

use midwatch_api::status::Progress;
use midwatch_api::task::ops::{GetTaskStatus, ReadTaskLog, TaskAction};
use midwatch_api::task::{TaskRecord, TaskSnapshot, TaskStatus};
use midwatch_api::{Result, Seq};

use super::{RecordStream, RunView};
use crate::commands::task::build_action_request;
use crate::connection::Connection;
use crate::ui::{self, DIM, apply_style, escape_single_line, summary, task as task_text};

impl RunView for TaskSnapshot {
    type Record = TaskRecord;

    fn id(&self) -> impl Display {
        self.id
    }

    fn progress(&self) -> Progress {
        self.progress
    }

    fn seq(&self) -> Seq {
        self.seq
    }

    fn get_record_seq(record: &TaskRecord) -> Seq {
        record.seq
    }

    fn refresh(&self, daemon: &mut Connection) -> Result<Self> {
        daemon.call(&GetTaskStatus { task: self.id })
    }

    fn read_log(
        &self,
        daemon: &mut Connection,
        after: Seq,
        follow: bool,
    ) -> Result<RecordStream<TaskRecord>> {
        Ok(Box::new(daemon.stream(&ReadTaskLog { task: self.id, after, follow })?))
    }

    fn create_printer(_: bool) -> impl FnMut(&TaskRecord) -> Result<()> {
        |record| {
            let time = apply_style(DIM, summary::format_local_time(record.at));
            ui::write_stdout(&format!(
                "{time} {}\n",
                escape_single_line(&task_text::describe_event(&record.event))
            ));
            Ok(())
        }
    }

    fn describe(&self) -> String {
        task_text::describe_task(&self.task, None)
    }

    fn render_summary(&self) -> String {
        match self.task.status {
            // Omit the status, because the caller prints `running` before this text.
            TaskStatus::InProgress => escape_single_line(&task_text::describe_outcome(&self.task)),
            _ => task_text::render_status(&self.task),
        }
    }

    fn render_requests(&self) -> Vec<String> {
        task_text::render_requests(&self.task)
    }

    fn read_output(&self, _: &mut Connection) -> Result<String> {
        Ok(self.task.result.as_ref().map_or_default(|work| format!("{}\n", work.summary)))
    }

    fn cancel(&self, daemon: &mut Connection) -> Result<(Self, String)> {
        let task = daemon.call(&build_action_request(self.id, TaskAction::Cancel))?;
        let line = task_text::render_status_line(&task);
        Ok((task.into(), line))
    }
}
