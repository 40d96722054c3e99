//! The paths of a workflow and of its runs' files.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{self, Path, PathBuf};

use midwatch_api::workflow::WorkflowRunId;
use midwatch_api::{Code, Context, InputContext, Result};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

/// The subdirectory of a workflow's directory that contains its runs by default.
const STATE_DIRECTORY: &str = ".yield";
/// The default temporary directory of macOS has too long a path for a Unix socket.
const SCRATCH_ROOT: &str = "/tmp";

/// A workflow's directory and the directory of its runs. Both paths are absolute.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkflowPaths {
    /// The directory that contains the workflow's manifest.
    pub source: PathBuf,
    /// The directory that contains the files of the workflow's runs.
    pub runs: PathBuf,
}

/// Locates one run. Each of its files is named by its id and an extension.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunPaths {
    /// The workflow that the run belongs to.
    #[serde(rename = "site")]
    pub workflow: WorkflowPaths,
    /// The run's id, which is the stem of its file names.
    pub id: WorkflowRunId,
}

impl WorkflowPaths {
    /// Resolves the paths without creating anything. `runs` defaults to `.yield/runs` in `source`.
    pub fn new(source: &Path, runs: Option<&Path>) -> Result<Self> {
        let directory = source.canonicalize().ok().filter(|path| path.is_dir());
        let source = directory.ok_or_else(|| {
            Code::InvalidWorkflow
                .with_message(format!("there is no directory {}", source.display()))
        })?;
        let runs =
            runs.map(path::absolute).transpose().input_context("resolve the runs directory")?;
        Ok(Self { runs: runs.unwrap_or_else(|| Self::default_runs_directory(&source)), source })
    }

    fn default_runs_directory(source: &Path) -> PathBuf {
        source.join(STATE_DIRECTORY).join("runs")
    }

    /// Whether `runs` is the default directory for `source`.
    pub fn has_default_runs_directory(&self) -> bool {
        self.runs == Self::default_runs_directory(&self.source)
    }

    /// Returns the runs, sorted by id.
    pub fn list_runs(&self) -> Result<Vec<RunPaths>> {
        let files = self.list_file_names()?.into_iter();
        let ids = files.filter_map(|name| name.strip_suffix(".jsonl")?.parse().ok());
        Ok(ids.map(|id| self.run_paths(id)).collect())
    }

    /// Returns the run whose id is `target`, or the only run whose id starts with `target`.
    pub fn find_run(&self, target: &str) -> Result<RunPaths> {
        if let Some(paths) = target.parse().ok().map(|id| self.run_paths(id))
            && paths.log_path().exists()
        {
            return Ok(paths);
        }
        let mut matches = self.list_runs()?;
        matches.retain(|paths| !target.is_empty() && paths.id.to_string().starts_with(target));
        match (matches.pop(), matches.pop()) {
            (Some(paths), None) => Ok(paths),
            (Some(_), Some(_)) => Err(Code::AmbiguousId
                .with_message(format!("`{target}` is the start of several runs' ids"))
                .hint("Give more of the id.")),
            (None, _) => Err(Code::UnknownId
                .with_message(format!("there is no run `{target}` in {}", self.runs.display()))
                .hint(
                    "Name the workflow's directory with --skill; `midwatch workflow ls` lists runs.",
                )),
        }
    }

    /// Returns the paths of run `id`, which need not exist.
    pub fn run_paths(&self, id: WorkflowRunId) -> RunPaths {
        RunPaths { workflow: self.clone(), id }
    }

    /// Removes the files of the runs in `ids`. Logs go last, so that a run is still listed after a
    /// crash.
    pub fn remove_runs(&self, ids: &[WorkflowRunId]) -> Result<()> {
        let (mut files, ids) = (self.list_file_names()?, ids.iter().collect::<HashSet<_>>());
        files.retain(|name| {
            name.split_once('.')
                .and_then(|(id, _)| id.parse::<WorkflowRunId>().ok())
                .is_some_and(|id| ids.contains(&id))
        });
        files.sort_by_key(|name| {
            Path::new(name).extension().is_some_and(|extension| extension == "jsonl")
        });
        let remove =
            |name| fs::remove_file(self.runs.join(name)).context(format_args!("remove {name}"));
        files.iter().try_for_each(remove)
    }

    /// Durably creates the runs directory, with a `.gitignore` that excludes it from git.
    pub(crate) fn create_runs_directory(&self) -> Result<()> {
        let create = || {
            let is_new = !self.runs.exists();
            if is_new {
                DirBuilder::new().recursive(true).mode(0o700).create(&self.runs)?;
                self.runs
                    .ancestors()
                    .take(2)
                    .try_for_each(midwatch_journal::sync_parent_directory)?;
            }
            // A directory that the user created may contain other files, which must not be ignored.
            let ignore = self.runs.join(".gitignore");
            if is_new || (self.has_default_runs_directory() && !ignore.exists()) {
                fs::write(ignore, "*\n")?;
            }
            io::Result::Ok(())
        };
        create().input_context(format_args!("create {}", self.runs.display()))
    }

    fn list_file_names(&self) -> Result<Vec<String>> {
        let entries = match fs::read_dir(&self.runs) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            read => read.context(format_args!("read {}", self.runs.display()))?,
        };
        let mut names: Vec<_> =
            entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
        names.sort();
        Ok(names)
    }
}

impl RunPaths {
    /// Returns the path of the run's log.
    pub fn log_path(&self) -> PathBuf {
        self.file_path("jsonl")
    }

    /// Opens the file with all of the program's output, for reading and appending.
    pub fn open_output(&self) -> Result<File> {
        self.open_file("out")
    }

    /// Whether a process currently holds the run's lock.
    pub fn is_locked(&self) -> bool {
        let probe = File::open(self.file_path("lock")).map(|lock| lock.try_lock_shared());
        matches!(probe, Ok(Err(TryLockError::WouldBlock)))
    }

    /// Blocks until no cancel of the run is in progress. A cancel holds a lock on the output file.
    pub fn wait_for_cancel(&self) {
        // If locking fails, the only effect is that the caller sees the cancel later.
        let _ = self.open_output().map(|output| output.lock_shared());
    }

    pub(crate) fn file_path(&self, extension: &str) -> PathBuf {
        self.workflow.runs.join(format!("{}.{extension}", self.id))
    }

    /// Opens one of the run's files for appending.
    pub(crate) fn open_file(&self, extension: &str) -> Result<File> {
        let path = self.file_path(extension);
        let opened = File::options().read(true).append(true).create(true).mode(0o600).open(&path);
        opened.context(format_args!("open {}", path.display()))
    }

    /// Creates a private temporary directory for one execution of the program.
    pub(crate) fn create_scratch_directory(&self) -> io::Result<TempDir> {
        let private = fs::Permissions::from_mode(0o700);
        tempfile::Builder::new()
            .prefix(&self.scratch_prefix())
            .permissions(private)
            .tempdir_in(SCRATCH_ROOT)
    }

    /// Removes the scratch directories that a killed driver left. The caller must hold the run's
    /// lock.
    pub(crate) fn remove_scratch_directories(&self) {
        let (entries, prefix) =
            (fs::read_dir(SCRATCH_ROOT).into_iter().flatten().flatten(), self.scratch_prefix());
        for directory in
            entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix))
        {
            // Ignore a failure: a remaining directory only uses disk space.
            let _ = fs::remove_dir_all(directory.path());
        }
    }

    fn scratch_prefix(&self) -> String {
        format!("midwatch-{}-", self.id)
    }
}
