//! Prints a run's status when a command returns, and the commands that continue the run.

use std::env;
use std::io::{self, IsTerminal};
use std::path::Path;

use midwatch_api::workflow::{WorkflowCompletion, WorkflowSnapshot};
use midwatch_api::{Code, Error, RawJson, Result};
use midwatch_workflow::protocol::StepPayload;
use midwatch_workflow::{RunLogReader, RunPaths, Step};

use crate::exit::Exit;
use crate::run_view::RunView;
use crate::ui::{
    self, DIM, Format, apply_style, escape_control_chars, escape_single_line, summary,
};

pub const DUPLICATE_ANSWER_NOTE: &str = "that answer was recorded already";

/// Prints how the run ended, the `fault` that blocks it, or else its pending request.
pub fn print_attended_status(
    log: &RunLogReader,
    fault: Option<Error>,
    format: Format,
) -> Result<Exit> {
    let (state, run_paths) = (log.state(), log.paths());
    if let Some(ending) = &state.ending {
        return print_ending(&state.snapshot(run_paths, false, None), ending, format);
    } else if let Some(error) = fault {
        ui::print_error(&add_recovery_hint(error, run_paths), format);
        return Ok(Exit::NeedsPerson);
    }
    match state.pending_step().or(state.open_steps().next()) {
        Some(step) => {
            let envelope =
                RawJson::from_value(&state.build_envelope(step.sequence, step.request.clone()));
            print_data(&if format == Format::Json {
                envelope.to_string()
            } else {
                envelope.to_pretty_string()
            });
        }
        None => format.print_result(&state.snapshot(run_paths, true, None), |run| {
            format!("run {}: running", run.id)
        })?,
    }
    state
        .open_steps()
        .for_each(|step| ui::write_stderr(&format!("{}\n", describe_next_action(run_paths, step))));
    Ok(Exit::NeedsPerson)
}

/// Returns the pending requests of an attended run, each with the command that answers it.
pub fn describe_requests(run: &WorkflowSnapshot, log: &RunLogReader) -> Vec<String> {
    if let Some(fault) = run.fault.clone() {
        let Error { message, hint, .. } = add_recovery_hint(fault, log.paths());
        let lines: Vec<_> = [message].into_iter().chain(hint).collect();
        return vec![escape_control_chars(&lines.join("\n  ")).into_owned()];
    }
    let waiting =
        log.state().open_steps().filter(|step| !matches!(step.payload, StepPayload::Command(_)));
    let waiting = waiting.filter(|_| run.progress.pending_permission);
    waiting.map(|step| describe_next_action(log.paths(), step)).collect()
}

/// Prints how an unattended run ended, or else its pending requests.
pub fn print_unattended_status(run: &WorkflowSnapshot, format: Format) -> Result<Exit> {
    if let Some(ending) = &run.completion {
        return print_ending(run, ending, format);
    }
    format.print_result(run, |run| format!("run {}: {}", run.id, run.progress.status))?;
    run.render_requests().iter().for_each(|request| ui::write_stderr(&format!("{request}\n")));
    Ok(Exit::NeedsPerson)
}

fn print_ending(
    run: &WorkflowSnapshot,
    ending: &WorkflowCompletion,
    format: Format,
) -> Result<Exit> {
    if format == Format::Json {
        ui::print_json(run)?;
    } else {
        ui::write_stdout(&format!("run {}: {}\n", run.id, ending.status));
        ending.reason.iter().for_each(|reason| {
            ui::write_stdout(&format!("reason: {}\n", escape_control_chars(reason)));
        });
        ending
            .result
            .iter()
            .for_each(|result| print_data(&format!("result: {}", result.to_compact_string())));
    }
    Ok(ending.status.to_outcome().into())
}

/// Prints `text` unmodified to a pipe or file, and with control characters escaped to a terminal.
fn print_data(text: &str) {
    let text = if io::stdout().is_terminal() { escape_control_chars(text) } else { text.into() };
    ui::write_stdout_plain(&format!("{text}\n"));
}

/// Reports a driver's `error`. An interrupted run exits with `Exit::NeedsPerson`; any other error
/// is returned.
pub fn report_driver_error(error: Error, run_paths: &RunPaths, format: Format) -> Result<Exit> {
    let error = add_recovery_hint(error, run_paths);
    if !matches!(error.code, Code::Interrupted | Code::DriverLost) {
        return Err(error);
    }
    ui::print_error(&error, format);
    Ok(Exit::NeedsPerson)
}

/// Adds a hint to `error` with the command that recovers from it.
pub fn add_recovery_hint(error: Error, run_paths: &RunPaths) -> Error {
    let continue_command = format_command_line("continue", run_paths);
    let hint = match error.code {
        Code::Interrupted => {
            format!(
                "Check the effects of the interrupted command, and then run it again: {continue_command} --rerun"
            )
        }
        Code::DriverLost => format!("To continue: {continue_command}"),
        Code::DigestMismatch => {
            "Undo the edit, or continue with it by adding --accept-new-digest.".into()
        }
        Code::Diverged => format!(
            "Make the program ask for the recorded steps, and then: {continue_command} --accept-new-digest"
        ),
        Code::ProgramFailed | Code::ProgramTimeout | Code::InvalidProgramOutput => {
            format!(
                "The run stays open. Once the cause is fixed: {continue_command} --accept-new-digest"
            )
        }
        _ => return error,
    };
    error.hint(hint)
}

fn describe_next_action(run_paths: &RunPaths, step: &Step) -> String {
    let respond = format!("{} --at {}", format_command_line("respond", run_paths), step.sequence);
    let (action, command_line) = match (&step.payload, step.due_at()) {
        (StepPayload::Question(question), _) if question.options.is_empty() => {
            ("answer".into(), format!("{respond} --value TEXT"))
        }
        (StepPayload::Question(question), _) => (
            format!("answer {}", question.option_values().join(" or ")),
            format!("{respond} --value ANSWER"),
        ),
        (StepPayload::Agent(_), _) => {
            ("give the result".into(), format!("{respond} --result-json JSON"))
        }
        (_, Some(due)) => (
            format!("continue after {}", summary::format_local_time(due)),
            format_command_line("continue", run_paths),
        ),
        _ => ("follow the command".into(), format_command_line("continue", run_paths)),
    };
    format!(
        "{}\n  {}",
        apply_style(
            DIM,
            escape_single_line(&format!("#{} {}: to {action}:", step.sequence, step.request.id))
        ),
        escape_single_line(&command_line)
    )
}

/// Returns a command line for the run that is valid in the current directory.
fn format_command_line(verb: &str, run_paths: &RunPaths) -> String {
    let current_directory = env::current_dir().unwrap_or_default();
    let format_option = |name: &str, path: &Path| match path
        .strip_prefix(&current_directory)
        .unwrap_or(path)
        .to_string_lossy()
    {
        text if text.is_empty() => format!(" {name} ."),
        text => format!(" {name} {}", quote_path(&text)),
    };
    let runs = (!run_paths.workflow.has_default_runs_directory())
        .then(|| format_option("--runs-dir", &run_paths.workflow.runs));
    format!(
        "midwatch workflow {verb} {}{}{}",
        run_paths.id,
        format_option("--skill", &run_paths.workflow.source),
        runs.unwrap_or_default()
    )
}

/// Quotes `path` as one shell word that cannot be parsed as an option.
pub fn quote_path(path: &str) -> String {
    let path = if path.starts_with('-') { format!("./{path}") } else { path.to_owned() };
    shlex::try_quote(&path).unwrap_or_default().into_owned()
}
