//! Streams a turn to the terminal, and prompts for its permission requests.

use midwatch_api::event::{Event, Record};
use midwatch_api::ops::Cancel;
use midwatch_api::permission::{PermissionRequest, ToolKind, Verdict};
use midwatch_api::session::SessionSnapshot;
use midwatch_api::{Code, Result, Seq, wait};
use midwatch_config::Home;

use crate::connection::Connection;
use crate::console::{Console, ConsoleInput};
use crate::exit::Exit;
use crate::run_view::StatusLine;
use crate::ui::{self, DIM, Format, Screen, Transcript, Verbosity, apply_style, summary};
use crate::watch::{RunWatcher, WatchUpdate};

/// Shows the turn until it ends, or until it requests a permission and the terminal is not
/// interactive.
pub fn follow_turn(
    console: Console<SessionSnapshot>,
    daemon: Connection,
    snapshot: SessionSnapshot,
    unattended: bool,
    format: Format,
) -> Result<Exit> {
    let permission_mode = match format {
        _ if unattended => PermissionMode::Wait,
        Format::Text if ui::is_interactive() => PermissionMode::Prompt,
        _ => PermissionMode::Exit,
    };
    let mut view = TurnView {
        home: daemon.home.clone(),
        format,
        console,
        transcript: Transcript::new(Screen::for_live_output(), Verbosity::Progress),
        snapshot: snapshot.clone(),
        is_in_followed_turn: false,
        permission_mode,
        prompted_request: None,
    };
    view.print_header();
    let before = Seq(snapshot.turn.first_seq.0.saturating_sub(1));
    view.console.forward_updates(RunWatcher::new(daemon, snapshot, before));
    loop {
        let exit = match view.console.recv_timeout(view.transcript.screen.get_redraw_interval()) {
            Some(ConsoleInput::Update(update)) => match update? {
                WatchUpdate::Event(record) => view.print_event(&record).map(|()| None)?,
                WatchUpdate::Snapshot(snapshot, state) => view.handle_snapshot(*snapshot, state)?,
            },
            Some(ConsoleInput::Interrupt) => view.cancel_turn(),
            Some(ConsoleInput::Line(line)) => view.handle_answer(line.as_deref())?,
            None => None,
        };
        match exit {
            Some(exit) => return Ok(exit),
            None => view.update_spinner(),
        }
    }
}

/// What to do when the agent asks for a permission.
#[derive(Clone, Copy)]
enum PermissionMode {
    Prompt,
    Exit,
    Wait,
}

struct TurnView {
    home: Home,
    format: Format,
    console: Console<SessionSnapshot>,
    transcript: Transcript,
    snapshot: SessionSnapshot,
    /// Whether incoming events belong to the followed turn, and not to a turn queued before it.
    is_in_followed_turn: bool,
    permission_mode: PermissionMode,
    prompted_request: Option<PermissionRequest>,
}

impl TurnView {
    fn print_header(&mut self) {
        let SessionSnapshot { id, agent, permissions, turn, .. } = &self.snapshot;
        if self.format == Format::Text {
            let line = format!(
                "{id} · turn {} · {} · {permissions}",
                turn.number,
                ui::escape_single_line(agent)
            );
            self.transcript.screen.write_line(&apply_style(DIM, line));
        }
    }

    fn print_event(&mut self, record: &Record) -> Result<()> {
        let number = self.snapshot.turn.number;
        self.is_in_followed_turn |= record.event == Event::TurnStarted { turn: number };
        // Show a provider backoff even if the followed turn has not started.
        let is_shown =
            self.is_in_followed_turn || matches!(record.event, Event::TurnBackedOff { .. });
        self.is_in_followed_turn &=
            !matches!(record.event, Event::TurnEnded { turn, .. } if turn == number);
        match self.format {
            Format::Json if is_shown => ui::print_json(record)?,
            Format::Text if is_shown => self.transcript.print_record(record),
            _ => {}
        }
        Ok(())
    }

    fn handle_snapshot(
        &mut self,
        snapshot: SessionSnapshot,
        state: wait::State,
    ) -> Result<Option<Exit>> {
        self.snapshot = snapshot;
        if self
            .prompted_request
            .take_if(|request| !self.snapshot.requests.contains(request))
            .is_some()
        {
            self.transcript.screen.write_line(&apply_style(DIM, "(closed elsewhere)"));
        }
        match (state, self.permission_mode) {
            (wait::State::Ended(outcome), _) => self.print_final_status(outcome.into()),
            (wait::State::PendingPermission, PermissionMode::Exit) => {
                self.print_final_status(Exit::NeedsPerson)
            }
            (wait::State::PendingPermission, PermissionMode::Prompt)
                if self.prompted_request.is_none() =>
            {
                self.prompted_request = self.snapshot.requests.first().cloned();
                self.prompt_for_permission();
                Ok(None)
            }
            _ => Ok(None),
        }
    }

    fn print_final_status(&mut self, exit: Exit) -> Result<Option<Exit>> {
        let (snapshot, screen) = (&self.snapshot, &mut self.transcript.screen);
        if self.format == Format::Json {
            screen.finish_line();
            ui::print_json(&StatusLine { snapshot, output: None })?;
        } else if let Some(result) = &snapshot.turn.result {
            screen.write_line(&summary::render_turn_result(
                result,
                summary::get_turn_duration(&snapshot.turn),
            ));
            screen.write_line(&summary::suggest_next_command(snapshot, result.outcome));
        } else {
            for request in &snapshot.requests {
                screen.write_line(&summary::render_request(request));
                screen.write_line(&summary::render_answer_hint(request));
            }
        }
        Ok(Some(exit))
    }

    fn prompt_for_permission(&mut self) {
        let Some(request) = &self.prompted_request else { return };
        self.transcript.screen.write_line(&summary::render_request(request));
        let always = if request.action.kind == ToolKind::Run { ", [a]lways" } else { "" };
        ui::print_prompt(&format!("Allow it? [y]es, [n]o{always}"));
        self.console.read_line();
    }

    fn handle_answer(&mut self, line: Option<&str>) -> Result<Option<Exit>> {
        let Some(request) = &self.prompted_request else { return Ok(None) };
        let Some(line) = line else { return self.print_final_status(Exit::NeedsPerson) };
        let (verdict, always) = match line.trim().to_lowercase().as_str() {
            "y" | "yes" | "allow" => (Verdict::Allow, false),
            "n" | "no" | "deny" => (Verdict::Deny, false),
            "a" | "always" if request.action.kind == ToolKind::Run => (Verdict::Allow, true),
            _ => {
                self.prompt_for_permission();
                return Ok(None);
            }
        };
        let item = request.id.to_string();
        self.prompted_request = None;
        match Connection::new(self.home.clone()).answer_item(&item, &verdict.to_string(), always) {
            Err(error) if error.code == Code::AlreadyAnswered => ui::print_note(&error.message),
            result => drop(result?),
        }
        Ok(None)
    }

    fn cancel_turn(&mut self) -> Option<Exit> {
        (self.permission_mode, self.prompted_request) = (PermissionMode::Wait, None);
        if self.format == Format::Text {
            self.transcript
                .screen
                .write_line(&apply_style(DIM, "\ncancelling; Ctrl-C again to stop waiting"));
        }
        let request = Cancel { session: self.snapshot.id, turn: self.snapshot.turn.number };
        let mut daemon = Connection::new(self.home.clone());
        self.console.spawn_background(move || daemon.call(&request).map(drop));
        None
    }

    fn update_spinner(&mut self) {
        if self.prompted_request.is_none() && self.format == Format::Text {
            let activity = self.transcript.activity.clone();
            self.transcript.screen.draw_spinner(
                &activity.unwrap_or_else(|| summary::describe_activity(&self.snapshot)),
            );
        }
    }
}
