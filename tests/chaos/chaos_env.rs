//! The test environment: one home with a repository, agent scripts and a workflow, and a CLI
//! wrapper.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use midwatch_testkit::{RunningCommand, TestEnv};
use serde_json::Value;

use crate::checker::{Violation, ViolationKind};
use crate::ledger::Ledger;
use crate::{processes, programs};

const AGENT: &str = r#"[[reply]]
when = "Review a change"
steps = [{ sleep = "50ms" }, { say = "VERDICT: approve" }]
[[reply]]
when = "Heartbeat at"
steps = [{ sleep = "50ms" }, { say = "HEARTBEAT_OK" }]
[[reply]]
steps = [{ write = { path = ".prompt", text = "{prompt}" } }, { run = "act" }, { say = "Done." }]"#;

const COORDINATOR: &str = r#"[[reply]]
when = "no work is in progress"
steps = [
  { mcp = { tool = "session_describe", keep = "me" } },
  { mcp = { tool = "run_complete", with = { run = "{me/holds/0}" } } },
]
[[reply]]
when = "A run is waiting"
steps = [
  { mcp = { tool = "run_claim_next" } },
  { mcp = { tool = "task_create", with = { title = "part", verify = "check 1" } } },
  { mcp = { tool = "task_create", with = { title = "part", verify = "check 1" } } },
]"#;

/// The sleep step is long enough for the run's driver to exit.
const WORKFLOW: &str = r#"set -e
saw() { echo "saw $MIDWATCH_RUN.$1 $2" >> "$HOME/ledger"; }
step() { midwatch step run "$1" "work $MIDWATCH_RUN.$1 $MIDWATCH_RUN.$1" $2; saw "$1"; }
job=$(midwatch step input title)
step first --retry-safe
step beside --retry-safe & beside=$!
step risky
wait $beside
midwatch step agent mend "$job" --check "check 1 $job"
midwatch step sleep nap 1500ms
answer=$(midwatch step ask gate "Go on?")
saw gate "$answer"
step last --retry-safe
"#;

const CONFIG: &str = r#"default_agent = "scripted"
keep_awake = false
limits.idle = "200ms"
tasks = { backoff = "100ms", min_free_mb = 0, concurrency = 6 }
budget.turns_per_day = 1000000
heartbeat = { min_interval = "1s", wake_cooldown = "0s", max_wakes_per_day = 1000000 }
coordinator = { enabled = true, agent = "boss", backoff = "100ms" }
providers.boss.command = ["midwatch", "scripted-agent", "../user/coordinator.toml"]
hooks = [{ on = "turn.ended", run = "cat >> ../user/hooked" }]
"#;

const WAKE_POLICY: &str = "---\npreferences:\n  min_interval: 1s\n---\nLook around.\n";

pub struct ChaosEnv {
    pub test_env: TestEnv,
    pub ledger: Ledger,
    id_counter: AtomicU32,
    drain_timeout: Duration,
    drain_start: Mutex<Option<Instant>>,
    violations: Mutex<Vec<Violation>>,
}

/// A client has recorded a violation, and aborts.
pub struct Aborted;

pub type ClientResult<T = ()> = Result<T, Aborted>;

/// The result of one CLI call.
#[derive(Debug)]
pub enum CliResult {
    Done(Value),
    /// The command failed with one of the expected error codes.
    ExpectedError(String),
    Killed,
}

impl ChaosEnv {
    pub fn new(drain_timeout: Duration) -> Self {
        let test_env = TestEnv::new(env!("CARGO_BIN_EXE_midwatch"));
        for (name, script) in programs::ALL {
            test_env.install_program(name, script);
        }
        for (path, text) in [
            ("../home/config.toml", CONFIG),
            ("../home/agents/watch/AGENT.md", "---\nprovider: scripted\n---\nKeep watch."),
            ("../home/agents/watch/HEARTBEAT.md", WAKE_POLICY),
            ("../user/agent.toml", AGENT),
            ("../user/coordinator.toml", COORDINATOR),
            ("../user/flow/workflow.toml", "run = ['sh', 'main.sh']"),
            ("../user/flow/main.sh", WORKFLOW),
            ("../user/.gitconfig", "[user]\nname = User\nemail = user@example.com\n"),
            (".gitignore", ".prompt\n*.log\n*.gen\n"),
        ] {
            test_env.write_file(path, text);
        }
        test_env
            .run_shell("mkdir ../home/traps; git init -q -b main; git add .; git commit -qm first");
        let ledger = Ledger::create(test_env.path("../user/ledger"));
        let (jobs, drain_start, violations) = Default::default();
        Self { test_env, ledger, id_counter: jobs, drain_timeout, drain_start, violations }
    }

    /// Creates and returns the directory `name` in the user's home, outside any repository.
    pub fn create_directory(&self, name: &str) -> PathBuf {
        let directory = self.test_env.path(&format!("../user/{name}"));
        fs::create_dir_all(&directory).unwrap();
        directory
    }

    pub fn repository_path(&self) -> PathBuf {
        self.test_env.path("")
    }

    pub fn failpoint_path(&self, name: &str) -> PathBuf {
        self.test_env.path("../home/traps").join(name)
    }

    pub fn enable_failpoint(&self, name: &str) {
        fs::write(self.failpoint_path(name), "").unwrap();
    }

    pub fn next_number(&self) -> u32 {
        self.id_counter.fetch_add(1, Ordering::Relaxed)
    }

    /// Runs `midwatch --json` with `command_line`, split as `sh` would. An error is recorded as a
    /// violation unless its code is in `expected`.
    pub fn run_cli(
        &self,
        directory: &Path,
        command_line: &str,
        expected: &[&str],
    ) -> ClientResult<CliResult> {
        let arguments = shlex::split(command_line).unwrap();
        let mut command = self.test_env.build_command("midwatch", &[]);
        let output =
            RunningCommand::spawn(command.args(&arguments).arg("--json").current_dir(directory))
                .wait_for_exit();
        let lines = output.stdout.lines().chain(output.stderr.lines());
        let mut objects = lines.filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let error = objects
            .rfind(|value| value.as_object().is_some_and(|object| object.keys().eq(["error"])));
        let mut printed = serde_json::Deserializer::from_str(&output.stdout).into_iter().flatten();
        match (output.code, error.as_ref().map(|error| text(&error["error"]["code"]))) {
            (137, _) => Ok(CliResult::Killed),
            (_, Some(code)) if expected.contains(&code) => {
                Ok(CliResult::ExpectedError(code.to_owned()))
            }
            (0, None) if arguments[0] == "logs" => {
                Ok(CliResult::Done(printed.collect::<Vec<Value>>().into()))
            }
            (0 | 3 | 10..=12 | 20 | 124, None) => {
                Ok(CliResult::Done(printed.next().unwrap_or_default()))
            }
            _ => Err(self.record_violation(
                ViolationKind::UnexpectedError,
                format!("`{}`: {output:?}", arguments.join(" ")),
            )),
        }
    }

    /// Runs the command in the repository, and retries while the client is killed.
    pub fn run_with_retry(&self, command_line: &str) -> ClientResult<Value> {
        loop {
            if let CliResult::Done(value) =
                self.run_cli(&self.repository_path(), command_line, &[])?
            {
                return Ok(value);
            }
        }
    }

    /// Polls until `attempt` returns `Ok`. Its `Err` describes the current state, for the timeout
    /// message.
    pub fn wait_until<T>(
        &self,
        description: &str,
        mut attempt: impl FnMut() -> ClientResult<Result<T, String>>,
    ) -> ClientResult<T> {
        loop {
            match attempt()? {
                Ok(value) => return Ok(value),
                Err(_) if self.sleep_before_retry() => {}
                Err(state) => {
                    return Err(self.record_violation(
                        ViolationKind::StuckOrUnreported,
                        format!("{description}: {state}"),
                    ));
                }
            }
        }
    }

    /// Sleeps for one poll interval. Returns `false` once the drain timeout has expired.
    pub fn sleep_before_retry(&self) -> bool {
        thread::sleep(Duration::from_millis(100));
        self.drain_start.lock().unwrap().is_none_or(|since| since.elapsed() < self.drain_timeout)
    }

    pub fn set_kill_phase(&self, is_kill_phase: bool) {
        *self.drain_start.lock().unwrap() = (!is_kill_phase).then(Instant::now);
    }

    pub fn is_kill_phase(&self) -> bool {
        self.drain_start.lock().unwrap().is_none()
    }

    pub fn record_violation(&self, kind: ViolationKind, detail: String) -> Aborted {
        self.violations.lock().unwrap().push(Violation { kind, detail });
        Aborted
    }

    pub fn get_violations(&self) -> Vec<Violation> {
        self.violations.lock().unwrap().clone()
    }

    /// Copies the environment's files to a directory that outlasts the test, and returns its path.
    pub fn save_artifacts(&self, seed: u64) -> PathBuf {
        let kept = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("chaos-{seed}"));
        let _ = fs::remove_dir_all(&kept);
        fs::create_dir_all(&kept).unwrap();
        Command::new("cp").arg("-a").arg(self.test_env.path("../.")).arg(&kept).status().unwrap();
        kept
    }
}

impl Drop for ChaosEnv {
    fn drop(&mut self) {
        while processes::kill_all(self, |_| true) {}
    }
}

/// Returns the text of a JSON string, or an empty string for any other value.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Returns the items of a JSON array, or an empty slice for any other value.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
