//! End-to-end tests of the real binary. Each test has its own home and daemon.

mod architecture;
mod daemon;
mod eval;
mod heartbeats;
mod inputs;
mod interface;
mod overview;
mod packaging;
mod sessions;
mod setup;
mod sync_points;
mod tasks;
mod timeouts;
mod tools;
mod usage_errors;
mod workers;
mod workflows;

use midwatch_testkit::{FinishedCommand, RunningCommand, TestEnv};

fn create_env() -> TestEnv {
    TestEnv::new(env!("CARGO_BIN_EXE_midwatch"))
}

/// Creates an environment whose scripted agent executes `steps` for every prompt.
fn with_agent_steps(steps: &str) -> TestEnv {
    with_agent_script(&format!("[[reply]]\nsteps = [{steps}]"))
}

/// Creates an environment with `script` as the scripted agent's `../script.toml`.
fn with_agent_script(script: &str) -> TestEnv {
    let env = create_env();
    env.write_file("../script.toml", script);
    env
}

/// Opens the session `s` on the scripted agent, with the prompt `go`.
trait ScriptedSession {
    fn spawn_session(&self, options: &[&str]) -> RunningCommand;

    #[track_caller]
    fn run_session(&self, options: &[&str]) -> FinishedCommand {
        self.spawn_session(options).wait_for_exit()
    }
}

const OPEN_SESSION_ARGS: [&str; 8] =
    ["run", "go", "--agent", "scripted", "--script", "../script.toml", "--name", "s"];

impl ScriptedSession for TestEnv {
    fn spawn_session(&self, options: &[&str]) -> RunningCommand {
        self.spawn_cli(&[&OPEN_SESSION_ARGS, options].concat())
    }
}

/// An agent step that writes the pids of the agent, its worker and an orphaned grandchild to files.
/// The grandchild has its own Unix session and an empty environment, and ignores SIGTERM.
const SPAWN_ORPHAN_STEP: &str = r#"{ run = """
echo $PPID > ../agent; ps -o ppid= -p $PPID | tr -d ' ' > ../worker
(env -i $(command -v setsid) /bin/sh -c 'trap "" TERM; echo $$ > ../orphan; exec /bin/sleep 600' >/dev/null 2>&1 &)
""" }"#;
