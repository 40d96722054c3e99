//! Locates, reads and writes a policy file without following links out of its root directory.

use std::fs;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use midwatch_api::heartbeat::{DiagnosticCode, HeartbeatSettings, Resource, ResourceKind};
use midwatch_api::{Code, Context, Error, Result};
use midwatch_config::{AgentPackage, AgentScope, Home, is_plain_name, replace_file};

/// The name of the policy file in an agent's directory.
pub const FILE_NAME: &str = "HEARTBEAT.md";

/// Exceeds the size of any valid file, with any line endings. Reading stops at this limit.
const MAX_BYTES: usize = 3 * HeartbeatSettings::MAX_SIZE;

/// The content at a policy's path.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Content {
    /// The file does not exist.
    Absent,
    /// The bytes of the file.
    Bytes(Vec<u8>),
    /// The file cannot be read: the diagnostic's code and message.
    Unreadable(DiagnosticCode, String),
}

impl Content {
    /// Reads `input`. An I/O error or oversized input results in [`Content::Unreadable`].
    pub fn from_reader(input: impl Read) -> Self {
        let mut bytes = Vec::new();
        match input.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes) {
            Ok(..=MAX_BYTES) => Self::Bytes(bytes),
            Ok(_) => Self::Unreadable(
                DiagnosticCode::HeartbeatOversizedBody,
                "the file is far over the limit, which is 1 MiB at most".into(),
            ),
            Err(cause) => Self::from_io_error(&cause),
        }
    }

    /// Reads the file at `path`. A missing file results in [`Content::Unreadable`].
    pub fn from_file(path: &Path) -> Self {
        midwatch_config::open_file(path)
            .map_or_else(|cause| Self::from_io_error(&cause), Self::from_reader)
    }

    /// Returns the bytes of the file, or `None` if it is absent or unreadable.
    pub fn bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Bytes(bytes) => Some(bytes),
            Self::Absent | Self::Unreadable(..) => None,
        }
    }

    fn from_io_error(cause: &io::Error) -> Self {
        Self::Unreadable(
            DiagnosticCode::HeartbeatParserIo,
            format!("cannot read the file: {cause}"),
        )
    }
}

/// The location of one policy. The file need not exist.
#[derive(Debug, Clone)]
pub struct Source {
    /// The agent that the policy belongs to, or `None` for a standalone file.
    pub agent: Option<String>,
    /// The path of the policy file.
    pub path: PathBuf,
    /// The path that diagnostics show, which is never absolute.
    pub(crate) display_path: PathBuf,
    storage: Storage,
}

#[derive(Debug, Clone)]
enum Storage {
    /// A file that must resolve inside this directory, because its text is sent to a model.
    Directory(PathBuf),
    Package(&'static AgentPackage),
    /// A file at a path that the user specified.
    Standalone,
}

impl Source {
    /// Returns the policy source of `agent`, which must have passed [`Source::check_name`].
    pub fn for_agent(home: &Home, scope: AgentScope, workspace: &Path, agent: &str) -> Self {
        let (path, base, storage) =
            match (scope.agents_directory(home, workspace), AgentPackage::find_by_name(agent)) {
                (None, Some(package)) => {
                    (package.display_path(FILE_NAME), Path::new(""), Storage::Package(package))
                }
                (Some(agents), _) if scope == AgentScope::Workspace => (
                    agents.join(agent).join(FILE_NAME),
                    workspace,
                    Storage::Directory(workspace.into()),
                ),
                _ => {
                    let path = home.agents_directory().join(agent).join(FILE_NAME);
                    (path, home.path(), Storage::Directory(home.agents_directory()))
                }
            };
        let display_path = path.strip_prefix(base).unwrap_or(&path).to_owned();
        Self { agent: Some(agent.to_owned()), path, display_path, storage }
    }

    /// Returns the source of a standalone file that belongs to no agent.
    pub fn for_file(path: &Path) -> Self {
        let name = path.file_name().filter(|_| path.is_absolute());
        let display_path = name.map_or(path, Path::new).to_owned();
        Self { agent: None, path: path.to_owned(), display_path, storage: Storage::Standalone }
    }

    /// Fails with `PathEscape` or `AgentNotFound` unless `agent` is a valid agent name.
    pub fn check_name(agent: &str) -> Result<()> {
        if is_plain_name(agent) {
            Ok(())
        } else if agent.contains('/') || agent == ".." {
            Err(Code::PathEscape
                .with_message(format!("`{agent}` is a path, and not an agent's name")))
        } else {
            Err(Code::AgentNotFound.with_message(format!("`{agent}` is not an agent's name")))
        }
    }

    /// Reads the policy's current content.
    pub fn read(&self) -> Content {
        match &self.storage {
            Storage::Package(package) => Content::Bytes(package.heartbeat.into()),
            Storage::Directory(_) if self.escapes_root() => Content::Unreadable(
                DiagnosticCode::HeartbeatPathEscape,
                "a link leads out of the workspace or the home's agents".into(),
            ),
            Storage::Directory(_) if is_missing(&self.path) => Content::Absent,
            Storage::Directory(_) | Storage::Standalone => Content::from_file(&self.path),
        }
    }

    pub(crate) fn resource(&self) -> Option<Resource> {
        let Storage::Package(package) = self.storage else { return None };
        Some(Resource {
            kind: ResourceKind::AgentHeartbeat,
            id: format!("midwatch/{}/heartbeat", package.name),
            agent: package.name.into(),
            source_path: self.path.clone(),
            body: package.heartbeat.into(),
        })
    }

    /// Returns the current content, or an error if the policy is built in or unreadable.
    pub(crate) fn read_for_update(&self) -> Result<Content> {
        if let Storage::Package(AgentPackage { name, .. }) = self.storage {
            let hint = format!("For a copy of your own, run `midwatch agents new {name}`.");
            return Err(Code::ReadOnly.with_message(format!("`{name}` is built in")).hint(hint));
        }
        match self.read() {
            Content::Unreadable(problem, cause) => Err(self.unreadable_file_error(problem, &cause)),
            content => Ok(content),
        }
    }

    /// Atomically replaces the file, or removes it if `body` is `None`. It is durable on return.
    pub(crate) fn write(&self, body: Option<&str>) -> Result<()> {
        let (path, directory) = (&self.path, self.path.parent().unwrap_or(&self.path));
        let Some(body) = body else {
            let removed =
                fs::remove_file(path).and_then(|()| midwatch_journal::sync_parent_directory(path));
            return removed.context(format_args!("remove {}", path.display()));
        };
        fs::create_dir_all(directory)
            .and_then(|()| midwatch_journal::sync_parent_directory(directory))
            .context(format_args!("create {}", directory.display()))?;
        replace_file(path, body.as_bytes(), 0o644)
    }

    /// Whether a symbolic link leads out of the root directory. A dangling link counts, because its
    /// target could be created anywhere later.
    fn escapes_root(&self) -> bool {
        let Storage::Directory(root) = &self.storage else { return false };
        let mut ancestors_below_root = self.path.ancestors().take_while(|path| path != root);
        ancestors_below_root.any(Path::is_symlink) && {
            let existing = self.path.ancestors().find(|path| !is_missing(path));
            let canonical = existing.and_then(|path| path.canonicalize().ok());
            !canonical
                .zip(root.canonicalize().ok())
                .is_some_and(|(canonical, root)| canonical.starts_with(root))
        }
    }

    fn unreadable_file_error(&self, problem: DiagnosticCode, cause: &str) -> Error {
        let is_escape = problem == DiagnosticCode::HeartbeatPathEscape;
        (if is_escape { Code::PathEscape } else { Code::Invalid })
            .with_message(format!("{}: {cause}", self.path.display()))
            .hint("Midwatch replaces only what it can keep a copy of. Move it away by hand.")
    }
}

fn is_missing(path: &Path) -> bool {
    let kind = path.symlink_metadata().err().map(|error| error.kind());
    matches!(kind, Some(ErrorKind::NotFound | ErrorKind::NotADirectory))
}
