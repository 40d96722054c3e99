//! Workflow runs that the daemon executes.

use std::collections::HashSet;

use midwatch_api::inbox::{Item, Subject};
use midwatch_api::ops::Environment;
use midwatch_api::workflow::{
    Advance, AdvanceOptions, Cancel, Start, StepResponse, WorkflowSnapshot,
};
use midwatch_api::{Code, Result, Seq};
use midwatch_workflow::{RunLogReader, WorkflowPaths};

use super::attended::print_options_prompt;
use super::progress::{POLL_INTERVAL, ProgressPrinter};
use super::report;
use crate::connection::Connection;
use crate::console::{Console, ConsoleInput};
use crate::exit::Exit;
use crate::run_view::workflow::{render_question, render_request};
use crate::ui::{self, DIM, Format, apply_style};
use crate::watch::{RunWatcher, WatchUpdate};

pub fn start_run(request: &Start, detach: bool, format: Format) -> Result<Exit> {
    let mut daemon = Connection::open()?;
    let started = daemon.call(request)?;
    started.warnings.iter().for_each(|warning| ui::print_warning(warning));
    let run = started.snapshot;
    if detach {
        return format.print_result(&run, |run| run.id.to_string()).map(|()| Exit::Done);
    }
    super::print_run_header(run.id, &run.source);
    let run_paths = WorkflowPaths { source: run.source.clone(), runs: run.runs_directory.clone() }
        .run_paths(run.id);
    follow_run(
        daemon,
        run,
        Seq::default(),
        ProgressPrinter::from_start(&run_paths, format)?,
        format,
    )
}

pub fn advance_run(
    log: &RunLogReader,
    response: Option<StepResponse>,
    options: AdvanceOptions,
    format: Format,
) -> Result<Exit> {
    let (mut daemon, progress_printer) =
        (Connection::open()?, ProgressPrinter::new(log.paths(), format)?);
    let request = Advance {
        run: log.paths().id,
        response,
        options,
        environment: Some(Environment::from_process()),
    };
    let advanced =
        daemon.call(&request).map_err(|error| report::add_recovery_hint(error, log.paths()))?;
    if advanced.is_repeat {
        ui::print_note(report::DUPLICATE_ANSWER_NOTE);
    }
    let last_seq = log.state().seq.min(advanced.snapshot.seq);
    follow_run(daemon, advanced.snapshot, last_seq, progress_printer, format)
}

/// Prints the run's progress until it ends or, if the terminal is not interactive, until it needs a
/// person.
fn follow_run(
    mut daemon: Connection,
    mut run: WorkflowSnapshot,
    last_seq: Seq,
    mut progress_printer: ProgressPrinter,
    format: Format,
) -> Result<Exit> {
    let mut prompter =
        Prompter { console: Console::new()?, prompted_item: None, already_printed: HashSet::new() };
    prompter.console.forward_updates(RunWatcher::new(
        Connection::new(daemon.home.clone()),
        run.clone(),
        last_seq,
    ));
    let is_interactive = format == Format::Text && ui::is_interactive();
    loop {
        match prompter.console.recv_timeout(POLL_INTERVAL) {
            Some(ConsoleInput::Update(update)) => match update? {
                WatchUpdate::Event(entry) => progress_printer.print_entry(&entry),
                WatchUpdate::Snapshot(snapshot, _) => {
                    run = *snapshot;
                    progress_printer.flush();
                    // A permission request is denied after a timeout, so it does not block the run.
                    let is_blocked = run
                        .requests
                        .iter()
                        .any(|item| !matches!(item.subject, Subject::Permission { .. }));
                    if run.progress.is_complete() || (is_blocked && !is_interactive) {
                        return report::print_unattended_status(&run, format);
                    }
                    prompter.handle_snapshot(&run, is_interactive);
                }
            },
            Some(ConsoleInput::Line(Some(line))) => prompter.submit_answer(&mut daemon, &line)?,
            Some(ConsoleInput::Line(None)) => return report::print_unattended_status(&run, format),
            Some(ConsoleInput::Interrupt) => {
                ui::write_stderr(&format!(
                    "\n{}\n",
                    apply_style(DIM, "cancelling; Ctrl-C again to stop waiting")
                ));
                return report::print_unattended_status(
                    &daemon.call(&Cancel { run: run.id })?,
                    format,
                );
            }
            None => progress_printer.print_new_lines(),
        }
    }
}

/// Prompts the user with a run's requests, one at a time.
struct Prompter {
    console: Console<WorkflowSnapshot>,
    prompted_item: Option<Item>,
    already_printed: HashSet<String>,
}

impl Prompter {
    fn handle_snapshot(&mut self, run: &WorkflowSnapshot, is_interactive: bool) {
        if self.prompted_item.take_if(|item| !run.requests.contains(item)).is_some() {
            ui::write_stderr(&format!("{}\n", apply_style(DIM, "(closed elsewhere)")));
        }
        let sessions = run.open_steps.iter().filter_map(|step| {
            let line = format!(
                "#{} {}  is with {}",
                step.sequence,
                ui::escape_single_line(&step.id),
                step.session?
            );
            Some(apply_style(DIM, line))
        });
        let requests = run.requests.iter().filter(|_| !is_interactive).map(render_request);
        let new_lines =
            sessions.chain(requests).filter(|line| self.already_printed.insert(line.clone()));
        new_lines.for_each(|line| ui::write_stderr(&format!("{line}\n")));
        if is_interactive && self.prompted_item.is_none() {
            self.prompted_item = run
                .requests
                .iter()
                .find(|item| self.already_printed.insert(item.id.to_string()))
                .cloned();
            self.prompted_item
                .iter()
                .for_each(|item| ui::write_stderr(&format!("{}\n", render_question(item))));
            self.prompt_for_answer();
        }
    }

    fn prompt_for_answer(&mut self) {
        let Some(item) = &self.prompted_item else { return };
        print_options_prompt(&item.subject.list_answers());
        self.console.read_line();
    }

    fn submit_answer(&mut self, daemon: &mut Connection, value: &str) -> Result<()> {
        let Some(item) = self.prompted_item.as_ref().map(|item| item.id.to_string()) else {
            return Ok(());
        };
        let is_blank = value.trim().is_empty();
        match (!is_blank).then(|| daemon.answer_item(&item, value, false)) {
            Some(Ok(_)) => self.prompted_item = None,
            Some(Err(error)) if error.code == Code::DaemonUnreachable => return Err(error),
            Some(Err(error)) => ui::print_note(&error.message),
            None => {}
        }
        self.prompt_for_answer();
        Ok(())
    }
}
