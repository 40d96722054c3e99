//! Running a turn's check.

use std::path::Path;

use midwatch_api::event::Check;
use midwatch_api::evidence::Finding;
use midwatch_api::feedback::{Rejection, format_retry_prompt};
use midwatch_api::ops::Environment;
use midwatch_api::session::SessionSpec;
use midwatch_api::{Context, Result, TreeId};
use midwatch_config::find_checkout_root;
use midwatch_evidence::{Change, Observations};
use midwatch_git::Git;
use midwatch_process::{CapturedStreams, SupervisedChild};
use midwatch_sandbox::Sandbox;

/// How many bytes of a check's output are stored in the log.
const MAX_LOGGED_OUTPUT_BYTES: usize = 64 * 1024;

/// Starts a check, or a setup command.
pub(crate) fn spawn_command(
    command: &str,
    directory: &Path,
    sandbox: &Sandbox,
) -> Result<SupervisedChild> {
    let spawn = || {
        let mut shell = sandbox.build_shell_command(command)?;
        shell.current_dir(directory).env("PWD", directory);
        SupervisedChild::spawn(shell, CapturedStreams::StdoutAndStderr, MAX_LOGGED_OUTPUT_BYTES)
    };
    spawn().context(format_args!("run the check in {}", directory.display()))
}

/// Stores the files of the repository around `directory` as a git tree. Returns `None` outside a
/// repository and if git fails; no outcome depends on this record.
pub(crate) async fn record_tree(
    directory: &Path,
    workspace: &Path,
    sandbox: &Sandbox,
) -> Option<TreeId> {
    let root = Some(find_checkout_root(directory)).filter(|root| root.join(".git").exists())?;
    let git = Git::new(root, Environment::from_process().into());
    let Some(temp_root) = sandbox.temp_directory() else { return git.create_snapshot().await.ok() };
    let (temp_directory, workspace_git) =
        (tempfile::tempdir_in(temp_root).ok()?, git.at(workspace));
    git.with_sandbox(sandbox.clone())
        .create_sandboxed_snapshot(temp_directory.path(), &workspace_git)
        .await
        .ok()
}

/// Returns the findings on a turn that changed the tree `initial` into that of the passed `check`.
/// `has_failed` says whether the check has also failed on that tree.
pub(crate) async fn list_findings(
    spec: &SessionSpec,
    initial: &TreeId,
    check: &Check,
    has_failed: bool,
) -> Result<Vec<Finding>> {
    let Some(tree) = &check.tree else { return Ok(Vec::new()) };
    let root = find_checkout_root(&spec.directory);
    // An agent can write the repository's settings, and a lazy fetch would run a transport of its choice.
    let git = Git::new(&spec.workspace, Environment::from_process().into())
        .with_variable("GIT_ALLOW_PROTOCOL", "");
    let prefix = spec.directory.strip_prefix(root).unwrap_or(root);
    let analysis =
        Change::load(&git, initial, tree).await?.analyze(check.command.as_deref(), prefix).await?;
    Ok(Observations { analysis, is_flaky: has_failed, ..Observations::default() }
        .assess()
        .1
        .findings)
}

/// Returns the retry prompt that describes why `check` failed.
pub(crate) fn build_retry_prompt(check: &Check, attempt: u32, max_attempts: u32) -> String {
    let rejection = if check.violated_paths.is_empty() {
        Rejection::CheckFailed { output: &check.output }
    } else {
        Rejection::ProtectedFilesChanged
    };
    format_retry_prompt(&check.describe_result(), rejection, attempt, max_attempts)
}
