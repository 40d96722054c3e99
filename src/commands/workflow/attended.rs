//! Runs whose steps the caller answers. They need no daemon.

use std::io::{self, BufRead, BufReader};
use std::process::Child;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use midwatch_api::workflow::{StepAnswer, StepResponse};
use midwatch_api::{Code, Context, Error, HumanDuration, Result, clock};
use midwatch_process::ProcessId;
use midwatch_workflow::driver::{self, DriverAction, DriverRequest, DriverResponse};
use midwatch_workflow::protocol::{Question, StepPayload};
use midwatch_workflow::{DriverOptions, RunLogReader, RunPaths, Step};
use signal_hook::consts::SIGINT;
use signal_hook::flag;

use super::progress::{POLL_INTERVAL, ProgressPrinter};
use super::report;
use crate::exit::Exit;
use crate::ui::{
    self, Format, WARNING_STYLE, apply_style, escape_control_chars, escape_single_line, summary,
};

/// The longest workflow sleep that the command waits for when the terminal is not interactive.
const MAX_NONINTERACTIVE_SLEEP: Duration = Duration::from_mins(1);

/// Starts drivers for one run, and prints their progress.
pub struct AttendedRunner {
    pub reader: RunLogReader,
    options: DriverOptions,
    format: Format,
    progress_printer: ProgressPrinter,
    /// While this is set, Ctrl-C terminates the process; otherwise it sets `is_interrupted`.
    is_idle: Arc<AtomicBool>,
    is_interrupted: Arc<AtomicBool>,
}

impl AttendedRunner {
    pub fn new(reader: RunLogReader, options: DriverOptions, format: Format) -> Result<Self> {
        let (is_idle, is_interrupted) = (Arc::new(AtomicBool::new(true)), Arc::default());
        flag::register_conditional_default(SIGINT, is_idle.clone())
            .and_then(|_| flag::register(SIGINT, Arc::clone(&is_interrupted)))
            .context("watch for Ctrl-C")?;
        let (progress_printer, runs) =
            (ProgressPrinter::new(reader.paths(), format)?, reader.paths().workflow.runs.clone());
        crate::disk_space::warn_when_disk_full(|| Some(runs));
        Ok(Self { reader, options, format, progress_printer, is_idle, is_interrupted })
    }

    /// Advances the run until it ends or reaches a step that this process cannot answer or wait
    /// for.
    pub fn run_until_blocked(mut self, mut action: DriverAction) -> Result<Exit> {
        let is_interactive = self.format == Format::Text && ui::is_interactive();
        loop {
            match self.run_driver(action) {
                // A cancellation kills the driver, and then immediately closes the run.
                Err(Error { code: Code::DriverLost | Code::Interrupted, .. })
                    if self.was_cancelled()? =>
                {
                    break;
                }
                Err(error) => {
                    return report::report_driver_error(error, self.reader.paths(), self.format);
                }
                Ok(()) => {}
            }
            // These overrides apply only to the first driver.
            (self.options.overrides.accept_new_digest, self.options.overrides.rerun) =
                (false, false);
            let state = self.reader.state();
            let remaining = state
                .next_due_at()
                .map(|due| (due, HumanDuration::between(clock::now(), due).as_duration()));
            action = match (state.pending_step(), remaining) {
                (Some(Step { sequence, payload: StepPayload::Question(question), .. }), _)
                    if is_interactive =>
                {
                    let Some(value) = prompt_for_answer(question) else { break };
                    DriverAction::Advance(Some(StepResponse::new(
                        *sequence,
                        StepAnswer::Value(value),
                    )))
                }
                (None, Some((due, remaining)))
                    if is_interactive || remaining <= MAX_NONINTERACTIVE_SLEEP =>
                {
                    ui::print_note(&format!(
                        "the run sleeps until {}",
                        summary::format_local_time(due)
                    ));
                    thread::sleep(remaining);
                    DriverAction::Advance(None)
                }
                _ => break,
            };
        }
        report::print_attended_status(&self.reader, None, self.format)
    }

    /// Runs one driver, and returns once it and all its descendants have exited.
    pub fn run_driver(&mut self, action: DriverAction) -> Result<()> {
        self.is_idle.store(false, Ordering::SeqCst);
        let mut reaper = spawn_driver(self.reader.paths(), action, self.options)?;
        let (sender, responses) = mpsc::channel();
        let lines =
            reaper.stdout.take().into_iter().flat_map(|output| BufReader::new(output).lines());
        thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| sender.send(line)));
        let mut result = Err(driver::driver_lost_error());
        loop {
            match responses.recv_timeout(POLL_INTERVAL).map(|line| serde_json::from_str(&line)) {
                Ok(Ok(DriverResponse::Accepted { is_repeat: true })) => {
                    ui::print_note(report::DUPLICATE_ANSWER_NOTE);
                }
                Ok(Ok(DriverResponse::Finished(finished))) => result = finished,
                Err(RecvTimeoutError::Disconnected) => break,
                _ => {}
            }
            if self.is_interrupted.swap(false, Ordering::SeqCst) {
                ProcessId::from_pid(reaper.id()).inspect(|reaper| reaper.terminate());
                result = Err(Code::DriverLost.with_message("the run was interrupted"));
            }
            // The driver may be repairing a torn write at the end of the log. A persistent error is
            // reported by the call after the loop.
            let _ = self.print_new_output();
        }
        reaper.wait().context("wait for the driver")?;
        self.is_idle.store(true, Ordering::SeqCst);
        let print_result = self.print_new_output();
        self.progress_printer.flush();
        result.and(print_result)
    }

    fn was_cancelled(&mut self) -> Result<bool> {
        self.reader.paths().wait_for_cancel();
        self.print_new_output().map(|()| self.reader.state().ending.is_some())
    }

    fn print_new_output(&mut self) -> Result<()> {
        while let Some(entry) = self.reader.next_entry()? {
            self.progress_printer.print_entry(&entry);
        }
        self.progress_printer.print_new_lines();
        Ok(())
    }
}

fn spawn_driver(
    run_paths: &RunPaths,
    action: DriverAction,
    options: DriverOptions,
) -> Result<Child> {
    let mut reaper = driver::build_command(run_paths)?.spawn().context("start a driver")?;
    let request = serde_json::to_vec(&DriverRequest {
        paths: run_paths.clone(),
        action,
        options,
        sandbox_policy: None,
    })
    .context("encode the driver request")?;
    // A write error means that the driver has exited, which the caller detects from the missing
    // response.
    let _ = reaper.stdin.take().map(|mut input| io::Write::write_all(&mut input, &request));
    Ok(reaper)
}

pub fn start_detached(
    run_paths: &RunPaths,
    options: DriverOptions,
    format: Format,
) -> Result<Exit> {
    let mut reaper = spawn_driver(run_paths, DriverAction::Advance(None), options)?;
    // After its first response, the driver holds the lock, so the run's status is running.
    let first_line = reaper.stdout.take().and_then(|output| BufReader::new(output).lines().next());
    if let Some(Ok(DriverResponse::Finished(Err(error)))) =
        first_line.and_then(Result::ok).map(|line| serde_json::from_str(&line))
    {
        return Err(error);
    }
    format
        .print_result(&super::inspect::load_snapshot(run_paths)?, |run| run.id.to_string())
        .map(|()| Exit::Done)
}

pub fn replay_run(run_paths: &RunPaths, format: Format) -> Result<Exit> {
    let mut runner =
        AttendedRunner::new(RunLogReader::open(run_paths)?, DriverOptions::default(), format)?;
    runner.run_driver(DriverAction::Replay)?;
    let run = super::inspect::load_snapshot(run_paths)?;
    let steps =
        midwatch_api::text::format_count(run.finished_step_count + run.open_steps.len(), "step");
    format
        .print_result(&run, |_| format!("replay: deterministic; the program retraces {steps}"))?;
    Ok(Exit::Done)
}

/// Prompts until the answer to `question` is valid. Returns `None` at the end of the input.
fn prompt_for_answer(question: &Question) -> Option<String> {
    ui::write_stderr(&format!(
        "{} {}\n",
        apply_style(WARNING_STYLE, "?"),
        escape_control_chars(&question.question)
    ));
    for choice in &question.options {
        choice.label.iter().for_each(|label| {
            ui::write_stderr(&format!(
                "  {}: {}\n",
                escape_single_line(&choice.value),
                escape_single_line(label)
            ));
        });
    }
    let values = question.option_values();
    loop {
        print_options_prompt(&values);
        let line = io::stdin().lines().next()?.ok()?;
        if let Some(value) =
            midwatch_api::inbox::match_answer(&values, &line).filter(|value| !value.is_empty())
        {
            return Some(value);
        }
    }
}

pub fn print_options_prompt(options: &[impl std::borrow::Borrow<str>]) {
    let choices = if options.is_empty() {
        "Your answer".into()
    } else {
        escape_single_line(&options.join(" / "))
    };
    ui::print_prompt(&choices);
}
