//! The isolated environment of one test.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use midwatch_process::{Owner, ProcessId, ProcessTree};
use serde_json::Value;
use tempfile::TempDir;

use crate::{FinishedCommand, RunningCommand, wait_until};

/// The system programs that tests may use. `PATH` contains no others, so a test cannot start an
/// agent that the user has installed.
const SYSTEM_PROGRAMS: &str = "awk basename bash cat chmod cp cut date dirname env find git grep head ln ls \
                     mkdir mkfifo mktemp mv printf ps readlink rm sed seq setsid sh sleep sort \
                     tail tee touch tr true uname wc yes";

/// A temporary directory with its own `PATH`, `HOME`, `MIDWATCH_HOME` and workspace. Dropping it
/// kills the processes that were started in it, and deletes the directory.
pub struct TestEnv {
    root: PathBuf,
    variables: BTreeMap<String, OsString>,
    _directory: TempDir,
}

impl TestEnv {
    /// Creates the environment. `binary` is the path of the `midwatch` under test.
    pub fn new(binary: &str) -> Self {
        // On macOS, the default temporary directory's path is too long for a Unix socket.
        let directory = tempfile::Builder::new().prefix("midwatch-").tempdir_in("/tmp").unwrap();
        let root = directory.path().canonicalize().unwrap();
        for name in ["bin", "user", "work", "home", "tmp"] {
            fs::create_dir(root.join(name)).unwrap();
        }
        symlink(binary, root.join("bin/midwatch")).unwrap();
        for tool in SYSTEM_PROGRAMS.split_whitespace() {
            let candidates =
                ["/usr/bin", "/bin", "/usr/local/bin"].map(|prefix| Path::new(prefix).join(tool));
            if let Some(path) = candidates.iter().find(|path| path.exists()) {
                symlink(path, root.join("bin").join(tool)).unwrap();
            }
        }
        let variables = [
            ("PATH", root.join("bin")),
            ("HOME", root.join("user")),
            ("TMPDIR", root.join("tmp")),
            ("MIDWATCH_HOME", root.join("home")),
            ("SHELL", root.join("bin/login-shell")),
        ];
        let variables = variables.map(|(name, path)| (name.to_owned(), path.into())).into();
        let env = Self { root, variables, _directory: directory };
        // A real login shell would read the machine's profile, which resets `PATH`.
        env.install_program("login-shell", r#"[ "$1" = -l ] && shift; FROM=login exec sh "$@""#);
        env
    }

    /// Resolves `path` relative to the workspace. `../home` is `MIDWATCH_HOME`, and `../user` is
    /// `HOME`.
    pub fn path(&self, path: &str) -> PathBuf {
        path.strip_prefix("../")
            .map_or_else(|| self.root.join("work").join(path), |relative| self.root.join(relative))
    }

    /// Writes `content` to `path`, and creates its parent directories.
    pub fn write_file(&self, path: &str, content: impl AsRef<[u8]>) {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    /// Returns the text of `path`, or `None` if the file cannot be read.
    pub fn read_file(&self, path: &str) -> Option<String> {
        fs::read_to_string(self.path(path)).ok()
    }

    /// Waits until the file at `path` ends with a newline, and returns its text without that
    /// newline.
    #[track_caller]
    pub fn wait_for_file(&self, path: &str) -> String {
        wait_until(path, || Some(self.read_file(path)?.strip_suffix('\n')?.to_owned()))
    }

    /// Sets the wall clock of all processes of the home `offset` ahead of the system's. A running
    /// daemon notices at its next operation, as it does after the machine has slept.
    pub fn set_clock_offset(&self, offset: Duration) {
        // The rename keeps a reader from seeing an empty file, which would set the clock back.
        self.write_file("../home/traps/next-offset", offset.as_secs().to_string());
        let [from, to] =
            ["next", "clock"].map(|name| self.path(&format!("../home/traps/{name}-offset")));
        fs::rename(from, to).unwrap();
    }

    /// Replaces the home's `config.toml` with `toml`.
    pub fn write_config_file(&self, toml: &str) {
        self.write_file("../home/config.toml", toml);
    }

    /// Installs the shell `script` on `PATH` as the program `name`.
    pub fn install_program(&self, name: &str, script: &str) {
        // A child process writes the file. If this process did, another test's fork could inherit
        // the descriptor, and executing the file would fail with `ETXTBSY`.
        let path = self.root.join("bin").join(name);
        assert!(!path.is_symlink(), "writing {name} would overwrite the target of its symlink");
        let mut writer = Command::new("/bin/sh");
        writer.args(["-c", r#"printf '#!/bin/sh\n%s\n' "$1" > "$0""#]).arg(&path).arg(script);
        assert!(writer.status().unwrap().success());
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }

    /// Sets an environment variable for all commands that are started afterwards.
    pub fn set_variable(&mut self, variable: &str, value: impl Into<OsString>) {
        self.variables.insert(variable.to_owned(), value.into());
    }

    /// Builds a command for `program` on the test's `PATH`, with the test's workspace and
    /// environment variables.
    pub fn build_command(&self, program: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(self.root.join("bin").join(program));
        command.args(arguments).current_dir(self.path("")).env_clear().envs(&self.variables);
        Owner::new(self.root.clone()).tag_command(&mut command);
        command
    }

    /// Spawns `midwatch` with `arguments`, without waiting for it.
    pub fn spawn_cli(&self, arguments: &[&str]) -> RunningCommand {
        RunningCommand::spawn(&mut self.build_command("midwatch", arguments))
    }

    /// Runs `midwatch` with `arguments`, and waits for it to exit.
    #[track_caller]
    pub fn run_cli(&self, arguments: &[&str]) -> FinishedCommand {
        self.spawn_cli(arguments).wait_for_exit()
    }

    /// Runs `script` with `sh`, asserts that it succeeds, and returns its standard output.
    #[track_caller]
    pub fn run_shell(&self, script: &str) -> String {
        RunningCommand::spawn(&mut self.build_command("sh", &["-c", script]))
            .wait_for_exit()
            .assert_exit_code(0)
            .stdout
    }

    /// Runs `midwatch` with `arguments` and `--json`, asserts that it succeeds, and parses its
    /// output.
    #[track_caller]
    pub fn run_json(&self, arguments: &[&str]) -> Value {
        self.run_cli(&[arguments, &["--json"]].concat()).assert_exit_code(0).parse_json()
    }

    /// Returns the events of type `kind` in the log of `session`.
    pub fn read_events(&self, session: &str, kind: &str) -> Vec<Value> {
        let mut events =
            self.run_cli(&["logs", session, "--json"]).assert_exit_code(0).parse_json_lines();
        events.retain(|event| event["type"] == kind);
        events
    }

    /// Returns the concatenated text of all agent messages in `session`.
    pub fn read_agent_text(&self, session: &str) -> String {
        self.read_events(session, "text")
            .iter()
            .map(|event| event["text"].as_str().unwrap())
            .collect()
    }

    /// Asserts that the inbox has exactly one item, and returns its id.
    #[track_caller]
    pub fn get_only_inbox_id(&self) -> String {
        let inbox = self.run_json(&["inbox"]);
        assert_eq!(inbox.as_array().unwrap().len(), 1, "{inbox:#}");
        inbox[0]["id"].as_str().unwrap().to_owned()
    }

    /// Waits until `session` is parked, which means that its worker has exited.
    #[track_caller]
    pub fn wait_until_parked(&self, session: &str) {
        let is_parked = || self.run_json(&["status", session])["presence"] == "parked";
        wait_until("the session to park", || is_parked().then_some(()));
    }

    /// Starts the daemon unless it is running, and returns its process identity.
    pub fn ensure_daemon(&self) -> ProcessId {
        serde_json::from_value(self.run_json(&["daemon", "start"])).unwrap()
    }

    /// Waits for a command to write a pid to `path`, and returns that process, which must still be
    /// running.
    #[track_caller]
    pub fn wait_for_process(&self, path: &str) -> ProcessId {
        ProcessId::from_pid(self.wait_for_file(path).parse().unwrap()).unwrap()
    }

    /// Removes the key of stored secrets from shared memory, as a reboot does.
    pub fn remove_boot_key(&self) {
        if let Some(path) = self.read_file("../home/run/boot-key.path") {
            let _ = fs::remove_file(path);
        }
    }
}

impl Drop for TestEnv {
    fn drop(&mut self) {
        // Kill the daemon first, or it would restart the workers.
        let _ = ProcessTree::new([], Some(Owner::new(self.root.clone()))).terminate(Duration::ZERO);
        self.remove_boot_key();
        let _ = ProcessTree::new([], Some(Owner::new(self.path("../home/workflows"))))
            .terminate(Duration::ZERO);
        for session in fs::read_dir(self.path("../home/sessions")).into_iter().flatten().flatten() {
            let _ =
                ProcessTree::new([], Some(Owner::new(session.path()))).terminate(Duration::ZERO);
        }
    }
}
