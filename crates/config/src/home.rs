//! The home: the directory that contains all of one user's Midwatch state.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{self, Path, PathBuf};
use std::{env, io};

use midwatch_api::{Code, Context, Result, SessionId};
use midwatch_process::{MAX_SOCKET_PATH, Owner};

/// The canonical path of a home. Its methods define the directory layout.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Home(PathBuf);

impl Home {
    /// The environment variable that overrides the home's path.
    pub const VARIABLE: &str = "MIDWATCH_HOME";

    /// Opens `$MIDWATCH_HOME`, else `~/.midwatch`.
    pub fn locate() -> Result<Self> {
        let configured =
            env::var_os(Self::VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from);
        let path =
            configured.or_else(|| Some(env::home_dir()?.join(".midwatch"))).ok_or_else(|| {
                Code::InvalidHome
                    .with_message("there is no home directory")
                    .hint("Set MIDWATCH_HOME.")
            })?;
        Self::open(&path)
    }

    /// Opens the home at `path`, and creates it if it is new.
    pub fn open(path: &Path) -> Result<Self> {
        let to_error = |cause: io::Error| {
            let message = format!("cannot use {} as the home: {cause}", path.display());
            Code::InvalidHome
                .with_message(message)
                .hint("Set MIDWATCH_HOME to a writable directory.")
        };
        if !path.exists() {
            Self(path::absolute(path).map_err(to_error)?).check_socket_path_length()?;
            create_private_directory(path).map_err(to_error)?;
        }
        let home = Self(path.canonicalize().map_err(to_error)?);
        home.check_socket_path_length()?;
        create_private_directory(&home.runtime_directory()).map_err(to_error)?;
        Ok(home)
    }

    fn check_socket_path_length(&self) -> Result<()> {
        let length = self.worker_socket(SessionId::random()).as_os_str().len();
        if length <= MAX_SOCKET_PATH {
            return Ok(());
        }
        let (home, excess) = (self.0.display(), length - MAX_SOCKET_PATH);
        let message = format!("the home's path is too long for a Unix socket: {home}");
        let hint = format!("Set MIDWATCH_HOME to a path that is at least {excess} bytes shorter.");
        Err(Code::InvalidHome.with_message(message).hint(hint))
    }

    /// Returns the root directory of the home.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Returns the path of `config.toml`.
    pub fn config_path(&self) -> PathBuf {
        self.0.join("config.toml")
    }

    /// Returns the directory of the user's agent files.
    pub fn agents_directory(&self) -> PathBuf {
        self.0.join("agents")
    }

    /// Creates [`agents_directory`](Self::agents_directory) if it is missing, and returns it.
    pub fn create_agents_directory(&self) -> Result<PathBuf> {
        create_private_directory(&self.agents_directory())
            .map(|()| self.agents_directory())
            .context("create the agents directory")
    }

    /// Returns the directory in which `init` installs adapters.
    pub fn adapters_directory(&self) -> PathBuf {
        self.0.join("adapters")
    }

    /// Returns the parent of the tasks' working directories.
    pub fn worktrees_directory(&self) -> PathBuf {
        self.0.join("worktrees")
    }

    /// Returns the directory of the checkouts in which tasks' checks run.
    pub fn checkouts_directory(&self) -> PathBuf {
        self.0.join("checkouts")
    }

    /// Returns the directory for removed task directories whose files no commit could hold.
    pub fn archive_directory(&self) -> PathBuf {
        self.0.join("archive")
    }

    /// Returns the directory of the logs of tasks' workflow runs.
    pub fn task_workflow_runs_directory(&self) -> PathBuf {
        self.0.join("workflow-runs")
    }

    /// Returns the directory with a copy of each unattended workflow run's database record.
    pub fn workflows_directory(&self) -> PathBuf {
        self.0.join("workflows")
    }

    /// Returns the path of the SQLite database.
    pub fn database_path(&self) -> PathBuf {
        self.0.join("midwatch.db")
    }

    /// Returns the path of the daemon's diagnostic log.
    pub fn daemon_log_path(&self) -> PathBuf {
        self.0.join("daemon.log")
    }

    /// Returns the path of the daemon's key.
    pub fn key_path(&self) -> PathBuf {
        self.0.join("daemon.key")
    }

    /// Returns the directory of sockets, locks and labels, which are valid only while their process
    /// runs.
    pub fn runtime_directory(&self) -> PathBuf {
        self.0.join("run")
    }

    /// Returns the path of the Unix socket on which the daemon serves HTTP.
    pub fn daemon_socket(&self) -> PathBuf {
        self.runtime_directory().join("daemon.sock")
    }

    /// Returns the path of the file that describes the daemon's TCP listener, while it has one.
    pub fn listener_path(&self) -> PathBuf {
        self.runtime_directory().join("listener.json")
    }

    /// Returns the path of the Unix socket on which the worker of session `id` listens.
    pub fn worker_socket(&self, id: SessionId) -> PathBuf {
        self.runtime_directory().join(format!("{id}.sock"))
    }

    /// Returns the path of the Unix socket on which the worker of session `id` serves MCP.
    pub fn relay_socket(&self, id: SessionId) -> PathBuf {
        self.worker_socket(id).with_extension("mcp")
    }

    /// Returns the parent of all session directories.
    pub fn sessions_directory(&self) -> PathBuf {
        self.0.join("sessions")
    }

    /// Returns the directory of session `id`.
    pub fn session_directory(&self, id: SessionId) -> PathBuf {
        self.sessions_directory().join(id.to_string())
    }

    /// Returns the path of the event log of session `id`.
    pub fn session_log_path(&self, id: SessionId) -> PathBuf {
        self.session_directory(id).join("log.jsonl")
    }

    /// Returns the working directory of session `id` if its worker was created without one.
    pub fn default_working_directory(&self, id: SessionId) -> PathBuf {
        self.session_directory(id).join("work")
    }

    /// Durably creates the directory of session `id`.
    pub fn create_session_directory(&self, id: SessionId) -> Result<()> {
        let directory = self.session_directory(id);
        create_private_directory(&directory)
            .and_then(|()| {
                directory.ancestors().take(2).try_for_each(midwatch_journal::sync_parent_directory)
            })
            .context(format_args!("create {}", directory.display()))
    }

    /// Fails if a component of `directory` inside a worktree is a symlink, because a sandbox would
    /// grant write access to its target.
    pub fn require_no_symlinks(&self, directory: &Path) -> Result<()> {
        let Ok(relative_path) = directory.strip_prefix(self.worktrees_directory()) else {
            return Ok(());
        };
        let mut ancestors =
            relative_path.ancestors().filter(|ancestor| ancestor.components().count() > 1);
        match ancestors.find(|ancestor| self.worktrees_directory().join(ancestor).is_symlink()) {
            Some(link) => Err(Code::Conflict
                .with_message(format!("the directory {} has become a link", link.display()))),
            None => Ok(()),
        }
    }

    /// Returns the owner tag of all processes of session `id`.
    pub fn session_owner(&self, id: SessionId) -> Owner {
        Owner::new(self.session_directory(id))
    }

    /// Returns the owner tag of all processes of unattended workflow runs. It grants no rights.
    pub fn workflows_owner(&self) -> Owner {
        Owner::new(self.workflows_directory())
    }
}

fn create_private_directory(directory: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)
}
