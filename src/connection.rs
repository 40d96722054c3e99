//! The client connection to the daemon, which starts the daemon on first use and reconnects after a
//! restart.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::OpenOptionsExt;
use std::process::Stdio;
use std::thread;
use std::time::{Duration, Instant};

use midwatch_api::ops::{Answer, Answered, GetStatus, Operation, Resolve, Resolved};
use midwatch_api::page::Paged;
use midwatch_api::session::SessionSnapshot;
use midwatch_api::{Code, Context, Result, RunId, SessionId};
use midwatch_auth::require_operator;
use midwatch_client::{Client, ReplyStream};
use midwatch_config::Home;
use midwatch_process::reaper::ExitPolicy;

use crate::{paths, ui};

/// The total time that a call spends on reconnecting. Time spent connected does not count, so a
/// long call outlasts several restarts of the daemon.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

pub struct Connection {
    pub home: Home,
    client: Option<Client>,
}

impl Connection {
    /// Connects on the first call.
    pub fn new(home: Home) -> Self {
        Self { home, client: None }
    }

    pub fn open() -> Result<Self> {
        Home::locate().map(Self::new)
    }

    /// Calls an operation, and retries if the daemon exits during the call.
    pub fn call<O: Operation>(&mut self, request: &O) -> Result<O::Reply> {
        let (reply, client) =
            self.call_with_reconnect(|mut client| Ok((client.call(request)?, client)))?;
        self.client = Some(client);
        Ok(reply)
    }

    /// Returns the first `limit` entries, starting at the page in `request`. Prints a note if there
    /// are more.
    pub fn list<O: Paged>(&mut self, mut request: O, limit: u32) -> Result<Vec<O::Entry>> {
        let mut entries = Vec::new();
        loop {
            let remaining = limit.saturating_sub(entries.len().try_into().unwrap_or(u32::MAX));
            request.page().limit = Some(remaining.saturating_add(1));
            let page = self.call(&request)?;
            let is_last = page.len() < request.page().get_page_size() as usize;
            request.page().before = page.last().and_then(O::id);
            entries.extend(page);
            if ui::truncate_to_limit(&mut entries, limit)
                || is_last
                || request.page().before.is_none()
            {
                return Ok(entries);
            }
        }
    }

    pub fn list_all<O: Paged>(&mut self, request: O) -> Result<Vec<O::Entry>> {
        self.list(request, u32::MAX)
    }

    /// Answers an inbox item. A retry is flagged, because the daemon may have recorded the answer
    /// before it exited.
    pub fn answer_item(&mut self, item: &str, value: &str, always: bool) -> Result<Answered> {
        let is_retry = Cell::new(false);
        self.call_with_reconnect(|mut client| {
            let (item, value) = (item.to_owned(), value.to_owned());
            client.call(&Answer { item, value, always, is_retry: is_retry.replace(true) })
        })
    }

    pub fn stream<O: Operation>(&mut self, request: &O) -> Result<ReplyStream<O::Reply>> {
        self.call_with_reconnect(|client| client.stream(request))
    }

    /// Resolves `target`, which is an id, an id prefix or a name, to a run.
    pub fn resolve_run(&mut self, target: &str) -> Result<RunId> {
        let Resolved { id, has_older_matches: is_ambiguous } = self.call(&Resolve {
            target: target.to_owned(),
            directory: paths::get_current_directory().ok(),
        })?;
        if is_ambiguous {
            ui::print_note(&format!("several runs are named `{target}`; using the newest, {id}"));
        }
        Ok(id)
    }

    /// Resolves `target` to a session.
    pub fn resolve_session(&mut self, target: &str) -> Result<SessionId> {
        let id = self.resolve_run(target)?;
        id.as_session().ok_or_else(|| {
            let hint = format!(
                "`midwatch cancel {id}` ends it, and `midwatch status {id}` names its sessions."
            );
            Code::Usage.with_message(format!("{id} is not a session")).hint(hint)
        })
    }

    /// Resolves `target` to a task.
    pub fn resolve_task(&mut self, target: &str) -> Result<midwatch_api::TaskId> {
        let id = self.resolve_run(target)?;
        let RunId::Task(task) = id else {
            return Err(Code::Usage.with_message(format!("{id} is not a task")));
        };
        Ok(task)
    }

    pub fn resolve_tasks(&mut self, targets: &[String]) -> Result<Vec<midwatch_api::TaskId>> {
        targets.iter().map(|target| self.resolve_task(target)).collect()
    }

    /// Returns the snapshot of the newest turn of the session that `target` resolves to.
    pub fn get_session_snapshot(&mut self, target: &str) -> Result<SessionSnapshot> {
        let session = self.resolve_session(target)?;
        self.call(&GetStatus { session, turn: None })
    }

    fn call_with_reconnect<T>(&mut self, attempt: impl Fn(Client) -> Result<T>) -> Result<T> {
        let mut disconnected_duration = Duration::ZERO;
        loop {
            let connect_start = Instant::now();
            let client = self.client.take().map_or_else(|| self.connect(), Ok);
            disconnected_duration += connect_start.elapsed();
            match client.and_then(&attempt) {
                Err(error)
                    if matches!(error.code, Code::DaemonUnreachable | Code::DaemonRunning) =>
                {
                    if disconnected_duration > RECONNECT_TIMEOUT {
                        return Err(
                            error.hint(format!("See {}.", self.home.daemon_log_path().display()))
                        );
                    }
                    thread::sleep(RETRY_INTERVAL);
                    disconnected_duration += RETRY_INTERVAL;
                }
                result => return result,
            }
        }
    }

    fn connect(&self) -> Result<Client> {
        let connect = || Client::connect(&self.home.daemon_socket());
        if let Ok(client) = connect() {
            return Ok(client);
        }
        require_operator(&self.home, "start the daemon")?;
        if std::env::var_os(midwatch_workflow::driver::RUN_VARIABLE).is_some() {
            let hint = "Run `midwatch daemon start` ahead of the workflow.";
            let message = "a daemon that a workflow's step started would end with the run";
            return Err(Code::Forbidden.with_message(message).hint(hint));
        }
        midwatch_store::require_known_format(&self.home.database_path())?;
        // Among concurrent callers, the lock holder starts the daemon and the others connect.
        let _lock = acquire_start_lock(&self.home)?;
        if let Ok(client) = connect() {
            return Ok(client);
        }
        let first_line = spawn_daemon(&self.home).context(format_start_context(&self.home))?;
        let unreachable = |cause: &dyn std::error::Error| {
            Code::DaemonUnreachable.with_message(format!("the daemon did not start: {cause}"))
        };
        serde_json::from_str::<Result<()>>(&first_line).map_err(|cause| unreachable(&cause))??;
        connect().map_err(|cause| unreachable(&cause))
    }
}

/// Prevents other processes from starting the daemon until the returned file is dropped.
pub fn acquire_start_lock(home: &Home) -> Result<File> {
    let lock = File::create(home.runtime_directory().join("start.lock"));
    lock.and_then(|lock| lock.lock().map(|()| lock)).context(format_start_context(home))
}

fn format_start_context(home: &Home) -> String {
    format!("start the daemon in {}", home.path().display())
}

/// Spawns the daemon, and returns its first output line, which reports whether it is listening.
fn spawn_daemon(home: &Home) -> io::Result<String> {
    let log = File::options().create(true).append(true).mode(0o600).open(home.daemon_log_path())?;
    let (output, writer) = io::pipe()?;
    let mut reaper = ExitPolicy::Restart.build_command(midwatch_process::find_own_executable()?)?;
    reaper.args(["daemon", "run", "--announce"]).current_dir("/").env(Home::VARIABLE, home.path());
    reaper.env_remove(midwatch_api::listener::TOKEN_VARIABLE);
    // The reaper outlives this process, so it is not waited for.
    reaper.stdin(Stdio::null()).stdout(writer).stderr(log).spawn()?;
    drop(reaper);
    BufReader::new(output).lines().next().unwrap_or_else(|| Ok(String::new()))
}
