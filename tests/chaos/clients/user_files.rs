//! A user who writes files in a task's worktree.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, thread};

use fastrand::Rng;

use crate::chaos_env::{ChaosEnv, ClientResult};
use crate::recovery::format_content;

/// Writes files as soon as the task `id` has a worktree, and again after a random delay.
pub(super) fn write_during_run(chaos: &ChaosEnv, rng: &mut Rng, id: &str) -> ClientResult {
    let worktree = chaos.wait_until(&format!("{id} gets no worktree"), || {
        Ok(find_worktree(chaos, id)?.ok_or_else(|| "`worktree` is null".to_owned()))
    })?;
    write_files(chaos, id, &worktree, &["log", "txt"]);
    thread::sleep(Duration::from_millis(rng.u64(..500)));
    write_files(chaos, id, &worktree, &["log", "txt"]);
    Ok(())
}

/// Writes an ignored file, and in half of all calls one that is not ignored, if `id` has a worktree.
pub(super) fn write_after_run(chaos: &ChaosEnv, rng: &mut Rng, id: &str) -> ClientResult {
    if let Some(worktree) = find_worktree(chaos, id)? {
        write_files(chaos, id, &worktree, &["log", "txt"][..rng.usize(1..=2)]);
    }
    Ok(())
}

/// Writes a file in an ignored nested repository, which makes a removal archive the worktree.
pub(super) fn write_nested_repository(chaos: &ChaosEnv, id: &str) -> ClientResult {
    if let Some(worktree) = find_worktree(chaos, id)? {
        let mut git = chaos.test_env.build_command("git", &["init", "-q", "nested.gen"]);
        // The process may be killed, and the directory is then an ordinary one or missing.
        let _ = git.current_dir(&worktree).output();
        write_files(chaos, id, &worktree.join("nested.gen"), &["log"]);
    }
    Ok(())
}

/// Writes one new file for each of `extensions`, unless `directory` is missing.
pub(super) fn write_files(chaos: &ChaosEnv, id: &str, directory: &Path, extensions: &[&str]) {
    for extension in extensions {
        let name = format!("user-{id}-{}.{extension}", chaos.next_number());
        if fs::write(directory.join(&name), format_content(&name) + "\n").is_ok() {
            chaos.ledger.append(&["wrote", &name]);
        }
    }
}

fn find_worktree(chaos: &ChaosEnv, id: &str) -> ClientResult<Option<PathBuf>> {
    let task = chaos.run_with_retry(&format!("task show {id}"))?;
    Ok(task["worktree"]["path"].as_str().map(PathBuf::from))
}
