//! Running a task's check again, in a fresh clone of the repository.

use serde_json::Value;

use crate::chaos_env::{ChaosEnv, text};

/// Takes a repository, a commit and a check. A clone copies only branches, so `--shared` provides
/// the other commits.
const CLONE_AND_CHECK: &str = r#"git clone -q --shared --no-checkout "$1" clone && cd clone &&
git checkout -q --detach "$2" && exec sh -c "$3""#;

/// The result of a task's check on a commit that one of its events names.
pub struct Recheck {
    pub task: String,
    pub event_type: String,
    pub commit: String,
    /// The exit status and the standard error, if the check failed.
    pub failure: Option<String>,
}

/// Runs the check of `task` on each commit that `log` reports as completed or merged. That includes
/// results that were replaced or discarded later.
pub fn recheck_commits(chaos: &ChaosEnv, task: &Value, log: &[Value]) -> Vec<Recheck> {
    let command = text(&task["rules"]["verify"]);
    assert!(!command.is_empty(), "task {} has no check", task["id"]);
    log.iter()
        .filter(|event| matches!(text(&event["type"]), "run.completed" | "task.merged"))
        .map(|event| Recheck {
            task: text(&task["id"]).to_owned(),
            event_type: text(&event["type"]).to_owned(),
            commit: text(&event["commit"]).to_owned(),
            failure: run_in_clone(chaos, text(&event["commit"]), command).err(),
        })
        .collect()
}

fn run_in_clone(chaos: &ChaosEnv, commit: &str, command: &str) -> Result<(), String> {
    // With another `HOME`, the check cannot append to the run's ledger.
    let directory = tempfile::tempdir_in(chaos.test_env.path("../tmp")).unwrap();
    let mut shell = chaos.test_env.build_command("sh", &["-c", CLONE_AND_CHECK, "sh"]);
    shell.arg(chaos.repository_path()).args([commit, command]).current_dir(&directory);
    let output = shell.env("HOME", directory.path()).env("IS_RECHECK", "1").output().unwrap();
    if output.status.success() {
        Ok(())
    } else {
        Err(format!("{} {}", output.status, String::from_utf8_lossy(&output.stderr)))
    }
}
