//! [`RunView`] for a session, whose snapshot describes one of its turns.

use std::fmt::Display;

use midwatch_api::event::{Record, collect_reply};
use midwatch_api::ops::{Cancel, GetStatus, ReadLog};
use midwatch_api::session::SessionSnapshot;
use midwatch_api::status::Progress;
use midwatch_api::{Result, Seq};

use super::{RecordStream, RunView};
use crate::connection::Connection;
use crate::ui::{self, Screen, Transcript, Verbosity, escape_single_line, summary};

impl RunView for SessionSnapshot {
    type Record = Record;

    fn id(&self) -> impl Display {
        self.id
    }

    fn progress(&self) -> Progress {
        self.progress
    }

    fn seq(&self) -> Seq {
        self.seq
    }

    fn get_record_seq(record: &Record) -> Seq {
        record.seq
    }

    fn is_lifecycle(record: &Record) -> bool {
        record.event.is_lifecycle()
    }

    fn refresh(&self, daemon: &mut Connection) -> Result<Self> {
        daemon.call(&GetStatus { session: self.id, turn: self.get_turn_number() })
    }

    fn fetch_latest(&self, daemon: &mut Connection) -> Result<Self> {
        daemon.call(&GetStatus { session: self.id, turn: None })
    }

    fn fetch_overriding_work(&self, daemon: &mut Connection) -> Result<Option<Self>> {
        let status = |turn| daemon.call(&GetStatus { session: self.id, turn: Some(turn) });
        self.get_overriding_turn().map(status).transpose()
    }

    fn read_log(
        &self,
        daemon: &mut Connection,
        after: Seq,
        follow: bool,
    ) -> Result<RecordStream<Record>> {
        Ok(Box::new(daemon.stream(&ReadLog { session: self.id, after, follow })?))
    }

    fn create_printer(_: bool) -> impl FnMut(&Record) -> Result<()> {
        let mut transcript = Transcript::new(Screen::for_log_output(), Verbosity::Full);
        move |record| {
            transcript.print_record(record);
            Ok(())
        }
    }

    fn describe(&self) -> String {
        let Self { id, status: session_status, agent, permissions, turn, .. } = self;
        let name = self.name.as_ref().map_or_default(|name| format!(" ({name})"));
        let fields = ui::render_fields([
            ("session", Some(format!("{id}{name}, {session_status}"))),
            ("agent", Some(format!("{agent}, {permissions}"))),
            ("folder", Some(self.directory.display().to_string())),
            ("turn", self.get_turn_number().map(|number| format!("{number}: {}", turn.title))),
            ("check", turn.verify.clone()),
        ]);
        let status_line = if self.progress.is_complete() {
            self.render_summary()
        } else {
            let age = summary::format_age(turn.queued_at);
            format!("{} for {age}: {}", self.progress.status, self.render_summary())
        };
        [vec![fields, status_line], self.render_requests()].concat().join("\n")
    }

    fn render_summary(&self) -> String {
        self.turn.result.as_ref().map_or_else(
            || escape_single_line(&summary::describe_activity(self)),
            |result| summary::render_turn_result(result, summary::get_turn_duration(&self.turn)),
        )
    }

    fn render_requests(&self) -> Vec<String> {
        let render = |request| {
            format!(
                "{}\n{}",
                summary::render_request(request),
                summary::render_answer_hint(request)
            )
        };
        self.requests.iter().map(render).collect()
    }

    /// Returns all of the agent's text in the turn.
    fn read_output(&self, daemon: &mut Connection) -> Result<String> {
        collect_reply(self.turn.number, self.read_log(daemon, self.turn.first_seq, false)?)
    }

    fn cancel(&self, daemon: &mut Connection) -> Result<(Self, String)> {
        let session = self.id;
        let Some(turn) = self.queued_behind.or(self.get_turn_number()) else {
            let line =
                format!("{session} has had no turn; `midwatch stop {session}` ends the worker");
            return Ok((self.clone(), line));
        };
        let after = daemon.call(&Cancel { session, turn })?;
        let tense = if self.progress.is_complete() { "had ended already" } else { "has ended" };
        let line = format!("{session}: turn {turn} {tense}: {}", summary::format_status(&after));
        Ok((after, line))
    }
}
