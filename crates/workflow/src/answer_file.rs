//! Submits an answer to a run whose driver is busy, for example with a parallel command.
//!
//! Only the owner of the run's lock may append to its log. The submitter therefore locks the file
//! `ID.answer` and writes the answer to it, and the lock owner appends its verdict. This requires
//! the same file permissions as writing the log.

use std::fs::{self, File};
use std::io::{self, Write};
use std::thread;
use std::time::Duration;

use midwatch_api::workflow::StepResponse;
use midwatch_api::{Context, IdempotencyKey, Result};
use serde::{Deserialize, Serialize};

use crate::{DriverOptions, Run, RunPaths};

const EXTENSION: &str = "answer";
/// The interval between polls for the verdict and for the run's lock.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A line of the answer file. `key` prevents a late verdict for a submitter that has exited from
/// being taken for the next submitter's.
#[derive(Serialize, Deserialize)]
enum AnswerFileLine {
    Answer { key: IdempotencyKey, response: StepResponse, is_checked: bool },
    Verdict { key: IdempotencyKey, is_repeat: Result<bool> },
}

pub(crate) enum SubmitResult {
    /// No driver accepted the answer, and the caller now owns the run's lock.
    Locked(Box<Run>),
    /// The answer is durable.
    Accepted { is_repeat: bool },
}

/// Acquires the run's lock, or has its owner accept `response`. A rejection is returned as the
/// error.
pub(crate) fn submit_answer(
    paths: &RunPaths,
    response: &StepResponse,
    options: DriverOptions,
) -> Result<SubmitResult> {
    if let Some(run) = Run::try_lock(paths, options)? {
        return Ok(SubmitResult::Locked(run.into()));
    }
    let (file, key) = (paths.open_file(EXTENSION)?, IdempotencyKey::random());
    let answer =
        AnswerFileLine::Answer { key, response: response.clone(), is_checked: options.is_checked };
    let written =
        file.lock().and_then(|()| file.set_len(0)).and_then(|()| append_line(&file, &answer));
    written.context("pass the answer to the run's driver")?;
    loop {
        // Try the lock before reading, so that a verdict from its previous owner is not missed.
        match (Run::try_lock(paths, options)?, find_verdict(&read_lines(paths), key)) {
            (_, Some(verdict)) => {
                return verdict.map(|is_repeat| SubmitResult::Accepted { is_repeat });
            }
            (Some(run), None) => return Ok(SubmitResult::Locked(run.into())),
            (None, None) => thread::sleep(POLL_INTERVAL),
        }
    }
}

/// Validates and records a submitted answer, if there is one. Returns whether there was one.
pub(crate) async fn process_submitted_answer(run: &mut Run) -> Result<bool> {
    let is_locked = |file: File| file.try_lock_shared().is_err();
    if !File::open(run.paths.file_path(EXTENSION)).is_ok_and(is_locked) {
        return Ok(false);
    }
    let lines = read_lines(&run.paths);
    let Some(&AnswerFileLine::Answer { key, ref response, is_checked }) = lines.first() else {
        return Ok(false);
    };
    if find_verdict(&lines, key).is_some() {
        return Ok(false);
    }
    let is_repeat = run.accept_concurrent_response(response, is_checked).await;
    let file = run.paths.open_file(EXTENSION)?;
    append_line(&file, &AnswerFileLine::Verdict { key, is_repeat })
        .context("reply to an answer")
        .map(|()| true)
}

fn find_verdict(lines: &[AnswerFileLine], expected_key: IdempotencyKey) -> Option<Result<bool>> {
    lines.iter().find_map(|line| match line {
        AnswerFileLine::Verdict { key, is_repeat } if *key == expected_key => {
            Some(is_repeat.clone())
        }
        _ => None,
    })
}

/// Returns the complete lines of the answer file.
fn read_lines(paths: &RunPaths) -> Vec<AnswerFileLine> {
    let bytes = fs::read(paths.file_path(EXTENSION)).unwrap_or_default();
    serde_json::Deserializer::from_slice(&bytes).into_iter().map_while(Result::ok).collect()
}

fn append_line(mut file: &File, line: &AnswerFileLine) -> io::Result<()> {
    file.write_all((serde_json::to_string(line)? + "\n").as_bytes())
}
