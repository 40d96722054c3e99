//! Tests the engine as a library against truncated and edited logs.

#![expect(clippy::unwrap_used, reason = "a panic is how a test fails")]

use std::fs;

use midwatch_api::ops::Environment;
use midwatch_api::workflow::{AdvanceOptions, CompletionStatus, StepAnswer};
use midwatch_api::{Code, Result};
use midwatch_workflow::{
    CreateRunParams, DriverOptions, Run, RunLogReader, RunPaths, WorkflowPaths, bind_answer,
};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tempfile::TempDir;

const MANIFEST: &str =
    r#"{"version":1,"yield_version":"0.6.0","language":"go","run":["sh","main.sh"]}"#;
const PROGRAM: &str = r#"
step a run_command '{"command":"echo a >> ran"}'
step q ask_user '{"question":"Go?"}'
step b run_command '{"command":"echo b >> ran"}'
finish true"#;

/// Returns the directory, the paths and the log of a completed run.
fn create_completed_run() -> (TempDir, RunPaths, Vec<u8>) {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("skill.json"), MANIFEST).unwrap();
    fs::write(directory.path().join("main.sh"), [include_str!("skill.sh"), PROGRAM].concat())
        .unwrap();
    let workflow_paths = WorkflowPaths::new(directory.path(), None).unwrap();
    let paths = midwatch_workflow::create_run(
        &workflow_paths,
        CreateRunParams::default(),
        &Environment::default(),
    )
    .unwrap();
    run_to_end(&paths, AdvanceOptions::default()).unwrap();
    let log = fs::read(paths.log_path()).unwrap();
    (directory, paths, log)
}

fn run_to_end(paths: &RunPaths, overrides: AdvanceOptions) -> Result<()> {
    let mut run = Run::lock(paths, DriverOptions { overrides, ..DriverOptions::default() })?;
    run.advance()?;
    if run.state().pending_step().is_some() {
        run.accept_response(Some(&bind_answer(run.state(), StepAnswer::Value("yes".into()))))?;
        run.advance()?;
    }
    let ending = run.state().ending.clone().unwrap();
    assert_eq!(
        (ending.status, ending.result.unwrap().as_str()),
        (CompletionStatus::Completed, "3")
    );
    Ok(())
}

#[test]
fn truncated_log_resumes_to_the_same_ending_without_repeating_finished_steps() {
    let (directory, paths, log) = create_completed_run();
    let line_ends: Vec<_> = (1..=log.len()).filter(|&end| log[end - 1] == b'\n').collect();
    let (ran, torn) = (directory.path().join("ran"), paths.log_path().with_added_extension("torn"));
    assert_eq!(line_ends.len(), 10);
    // Truncate after each event, and at each byte from the request of the last command on.
    for length in line_ends[..5].iter().copied().chain(line_ends[5]..=log.len()) {
        fs::write(paths.log_path(), &log[..length]).unwrap();
        fs::write(&ran, "").and(fs::write(&torn, "")).unwrap();
        // A line that lacks only its newline is valid.
        let line_count = line_ends.iter().filter(|&&end| end <= length + 1).count();
        let result = run_to_end(&paths, AdvanceOptions::default()).map_err(|error| error.code);
        let (expected, commands) = match line_count {
            1 => (Err(Code::DamagedLog), ""),
            2 => (Ok(()), "a\nb\n"),
            3 | 7 => (Err(Code::Interrupted), ""),
            4..=6 => (Ok(()), "b\n"),
            _ => (Ok(()), ""),
        };
        assert_eq!(
            (result, fs::read_to_string(&ran).unwrap().as_str()),
            (expected, commands),
            "at {length}"
        );
        let torn_bytes = fs::read(&torn).unwrap();
        assert_eq!(
            torn_bytes.strip_suffix(b"\n").unwrap_or_default(),
            &log[line_ends[line_count - 1].min(length)..length]
        );
        if result == Err(Code::Interrupted) && line_ends.contains(&length) {
            run_to_end(&paths, AdvanceOptions { rerun: true, ..AdvanceOptions::default() })
                .unwrap();
        }
        if line_count > 1 {
            // The hashes of the appended lines continue the chain.
            RunLogReader::open(&paths).unwrap();
        }
    }
}

#[test]
fn any_edit_of_a_recorded_line_is_detected() {
    let (_directory, paths, log) = create_completed_run();
    // Exclude the last hash: no later line covers it, and a line without a hash is accepted as
    // Yield's.
    let covered = log.len() - r#","hash":"0123456789abcdef0123456789abcdef"}"#.len() - 1;
    let config =
        Config { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Config::default() };
    let edits = (0..covered, b' '..=b'~');
    let outcome = TestRunner::new(config).run(&edits, |(offset, byte)| {
        prop_assume!(log[offset] != byte);
        let mut edited = log.clone();
        edited[offset] = byte;
        fs::write(paths.log_path(), edited).unwrap();
        prop_assert_eq!(
            RunLogReader::open(&paths).map(drop).map_err(|error| error.code),
            Err(Code::DamagedLog)
        );
        Ok(())
    });
    outcome.unwrap();
}
