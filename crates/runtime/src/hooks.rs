//! Runs the user's hooks. A call is stored in the transaction of the event that causes it, and
//! deleted after it has run, so a crash can repeat a call but never lose one.

use std::convert::Infallible;
use std::io;
use std::process::Stdio;
use std::time::Duration;

use midwatch_api::Result;
use midwatch_api::text::{describe_exit, truncate_first_line};
use midwatch_config::{Home, Hook, HookEvent};
use midwatch_process::{CapturedStreams, SupervisedChild, crash_point, was_killed};
use midwatch_redact::{Fields, get_redactor};
use midwatch_sandbox::Sandbox;
use midwatch_store::rusqlite::{self, OptionalExtension};
use midwatch_store::{Connection, Durability, Json, WatchedTable};
use serde::Serialize;
use serde_json::Value;

use crate::{RETRY_DELAY, Runtime};

const HOOK_TIMEOUT: Duration = Duration::from_mins(1);
/// The maximum number of retries of a hook that was killed by a signal.
const MAX_RETRIES_AFTER_KILL: u32 = 3;

const MAX_LOGGED_OUTPUT_BYTES: usize = 8 * 1024;

#[derive(Serialize)]
struct HookInput<'a, T> {
    event: HookEvent,
    #[serde(flatten)]
    subject: &'a T,
}

/// Stores a call of each of `hooks` that subscribes to `event`, with `subject` as its input.
pub fn enqueue_calls(
    db: &Connection,
    hooks: &[Hook],
    event: HookEvent,
    subject: &impl Serialize,
) -> rusqlite::Result<()> {
    for hook in hooks.iter().filter(|hook| hook.on == event) {
        let mut insert =
            db.prepare_cached("INSERT INTO hook_calls (command, input) VALUES (?, ?)")?;
        insert.execute((&hook.run, Json(HookInput { event, subject })))?;
    }
    Ok(())
}

/// Runs the `hooks` that subscribe to `event` in order, until one fails. Returns its error message.
pub async fn run_until_failure(
    home: &Home,
    hooks: &[Hook],
    event: HookEvent,
    subject: &impl Serialize,
) -> Option<String> {
    let input = serde_json::json!(HookInput { event, subject }).to_string();
    for Hook { run, .. } in hooks.iter().filter(|hook| hook.on == event) {
        if let Some(failure) = run_with_retries(home, run, input.clone()).await {
            return Some(failure);
        }
    }
    None
}

/// Runs all `hooks` that subscribe to `event` and logs their failures, without storing the calls.
/// For use during a storage outage.
pub(crate) async fn run_unqueued(
    home: &Home,
    hooks: &[Hook],
    event: HookEvent,
    subject: &impl Serialize,
) {
    for hook in hooks.chunks(1) {
        if let Some(failure) = run_until_failure(home, hook, event, subject).await {
            tracing::warn!("{failure}");
        }
    }
}

/// Runs `command`, again if it is killed. Returns an error message if it fails.
async fn run_with_retries(home: &Home, command: &str, input: String) -> Option<String> {
    let mut result = run_command(home, command, input.clone()).await;
    for _ in 0..MAX_RETRIES_AFTER_KILL {
        if result.as_ref().is_ok_and(|code| code.is_some_and(was_killed)) {
            result = run_command(home, command, input.clone()).await;
        }
    }
    let cause = match result {
        Ok(Some(0)) => return None,
        Ok(code) => format!("it {}", describe_exit(code)),
        Err(error) => error.to_string(),
    };
    Some(format!("the hook `{command}` failed: {cause}"))
}

/// Executes the stored calls, one at a time and in order.
pub async fn run_queue(runtime: &Runtime) -> Infallible {
    let mut calls = runtime.store.subscribe_to_writes(WatchedTable::HookCalls);
    loop {
        if let Err(error) = drain_queue(runtime).await {
            tracing::error!("cannot run hooks: {error}");
        }
        calls.wait_for_write().await;
    }
}

async fn drain_queue(runtime: &Runtime) -> Result<()> {
    while let Some((position, command, input)) = runtime.store.read(find_oldest_call)? {
        match run_with_retries(&runtime.home, &command, input).await {
            None => tracing::info!("ran the hook `{command}`"),
            Some(failure) => tracing::warn!("{failure}"),
        }
        crash_point("hook.ran");
        let remove = move |db: &Connection| {
            db.execute("DELETE FROM hook_calls WHERE position = ?", [position])
        };
        // If the row stayed, the hook would run again, and later calls would wait for the next
        // insert.
        while runtime.store.write(Durability::Derived, remove).await.is_err() {
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }
    Ok(())
}

fn find_oldest_call(db: &Connection) -> rusqlite::Result<Option<(i64, String, String)>> {
    let sql = "SELECT position, command, input FROM hook_calls ORDER BY position LIMIT 1";
    db.prepare_cached(sql)?.query_row([], |row| row.try_into()).optional()
}

/// Runs `command` with `input`, without its secrets, on stdin. Returns its exit code, or `None` on
/// timeout.
async fn run_command(home: &Home, command: &str, input: String) -> io::Result<Option<i32>> {
    let input = get_redactor().redact_json(&input, Fields::All).into_owned();
    let mut shell = Sandbox::default().build_shell_command(command)?;
    shell.stdin(Stdio::piped()).current_dir(home.path()).env(Home::VARIABLE, home.path());
    // `summary` is also passed as a variable, so that a notification hook needs no JSON parser.
    let event: Value = serde_json::from_str(&input)?;
    let summary =
        event["summary"].as_str().map(|text| truncate_first_line(text, 500).replace('\0', ""));
    shell.envs(summary.map(|summary| ("MIDWATCH_SUMMARY", summary)));
    let mut hook =
        SupervisedChild::spawn(shell, CapturedStreams::StdoutAndStderr, MAX_LOGGED_OUTPUT_BYTES)?;
    hook.write_stdin(input + "\n");
    let (code, output) = hook.wait_with_output(HOOK_TIMEOUT).await;
    if !output.bytes.is_empty() {
        let printed = get_redactor().redact_output(&output);
        tracing::info!("the hook `{command}` printed: {}", printed.trim_end());
    }
    Ok(code)
}
