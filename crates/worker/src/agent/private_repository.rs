//! A repository of the agent's own, so that `git add`, `commit` and `stash` work in a task's worktree
//! although the user's repository is read-only. The result is made from the worktree's files, so
//! this repository is disposable.

use std::io;
use std::path::Path;
use std::process::Stdio;

use midwatch_sandbox::Sandbox;
use tokio::process::Command;

/// It runs in the sandbox, because it follows pointers that an agent could have replaced.
const SCRIPT: &str = include_str!("private_repository.sh");

/// Returns `sandbox` with the `.git` file of the worktree at `root` pointing at a new private
/// repository.
pub(crate) async fn add_private_repository(sandbox: Sandbox, root: &Path) -> io::Result<Sandbox> {
    let Some(temp_directory) = sandbox.temp_directory() else { return Ok(sandbox) };
    let directory = tempfile::tempdir_in(temp_directory)?.keep();
    let mut shell = Command::from(sandbox.build_command("/bin/sh")?);
    shell.args(["-c", SCRIPT, "sh"]).arg(&directory).current_dir(root);
    let output = shell.stdin(Stdio::null()).kill_on_drop(true).output().await?;
    if !output.status.success() {
        return Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim().to_owned()));
    }
    Ok(sandbox.with_mount(directory.join("pointer"), root.join(".git")))
}
