//! Builds commands for code that an agent controls: the agent, its checks, and anything that runs
//! its files.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use midwatch_process::reaper::ExitPolicy;

use crate::namespaces::Mount;
use crate::resources::Resources;
use crate::{Denial, SandboxPolicy};

/// The environment variables that tell programs the directory for temporary files.
const TEMP_DIRECTORY_VARIABLES: [&str; 2] = ["TMPDIR", "CLAUDE_CODE_TMPDIR"];

/// A sandbox policy with a private temporary directory and, if the policy asks for them, namespaces.
/// Clones share both. The default imposes no restrictions.
#[derive(Debug, Default, Clone)]
pub struct Sandbox {
    resources: Option<Arc<Resources>>,
    /// The writable paths and the mounts that apply only to the commands of this clone.
    extra_writable: Vec<PathBuf>,
    extra_mounts: Vec<Mount>,
}

impl Sandbox {
    /// Creates a sandbox for `policy`, with a writable temporary directory. `None` disables
    /// sandboxing.
    pub fn new(policy: Option<SandboxPolicy>) -> io::Result<Self> {
        let resources = policy.map(Resources::create).transpose()?;
        Ok(Self { resources: resources.map(Arc::new), ..Self::default() })
    }

    /// Returns the private temporary directory, or `None` if sandboxing is disabled.
    pub fn temp_directory(&self) -> Option<&Path> {
        self.resources.as_deref().map(Resources::temp_directory)
    }

    /// Returns whether the sandbox has namespaces, and so a private network.
    pub fn has_namespaces(&self) -> bool {
        self.resources.as_deref().is_some_and(Resources::has_namespaces)
    }

    /// Returns this sandbox with `path` writable too.
    #[must_use]
    pub fn with_writable_path(mut self, path: &Path) -> Self {
        self.extra_writable.push(path.to_owned());
        self
    }

    /// Returns this sandbox with `source` mounted read-only at `target`.
    #[must_use]
    pub fn with_mount(mut self, source: PathBuf, target: PathBuf) -> Self {
        self.extra_mounts.push(Mount { source, target });
        self
    }

    /// Returns the connections that were blocked since the last call, and the denied paths that
    /// the error messages in `output` name. Each denial is returned only once.
    pub fn take_denials(&self, output: &str) -> Vec<Denial> {
        self.resources.as_deref().map_or_default(|resources| resources.take_denials(output))
    }

    /// Returns a command that runs `program` in the sandbox, without a reaper. The first call
    /// creates the namespaces. The proxy stops when the last clone of the sandbox is dropped.
    pub fn build_command(&self, program: impl AsRef<OsStr>) -> io::Result<Command> {
        let Some(resources) = self.resources.as_deref() else { return Ok(Command::new(program)) };
        let mut confinement = resources.build_confinement()?;
        confinement.paths.writable.extend_from_slice(&self.extra_writable);
        confinement.bind_mounts.extend_from_slice(&self.extra_mounts);
        let mut command = confinement.build_command(program)?;
        command.envs(TEMP_DIRECTORY_VARIABLES.map(|name| (name, resources.temp_directory())));
        Ok(command)
    }

    /// Returns a command that runs the shell `script` under a reaper, with a null standard input.
    pub fn build_shell_command(&self, script: &str) -> io::Result<Command> {
        let mut shell = self.build_supervised_command("/bin/sh")?;
        shell.arg("-c").arg(script).stdin(Stdio::null());
        Ok(shell)
    }

    /// Returns a command that runs `program` in the sandbox, under a reaper that is outside it.
    pub fn build_supervised_command(&self, program: &str) -> io::Result<Command> {
        let inner = self.build_command(program)?;
        let mut command = ExitPolicy::KillDescendants.build_command(inner.get_program())?;
        command.args(inner.get_args());
        command.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
        Ok(command)
    }
}
