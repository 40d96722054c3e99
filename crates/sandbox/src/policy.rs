//! What a sandboxed program and its descendants may do.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use crate::namespaces::{NamespaceRequest, Namespaces};
use crate::{HostPattern, UpstreamProxies, platform};

/// The description from which a [`Sandbox`](crate::Sandbox) is created.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SandboxPolicy {
    /// The paths that may be accessed.
    #[serde(flatten)]
    pub paths: PathRules,
    /// The files that are read in place of denied ones.
    #[serde(default)]
    pub substitutes: Vec<Substitute>,
    /// The variables to replace or, with `None`, to remove. No value may be secret.
    #[serde(default)]
    pub variables: BTreeMap<String, Option<String>>,
    /// The private view of the network and the files, if the sandbox has one.
    pub namespaces: Option<NamespacePolicy>,
}

/// What a sandbox's own namespaces contain.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NamespacePolicy {
    /// What may be reached from the private network.
    pub network: NetworkPolicy,
    /// The directories that may be modified, and whose changes are discarded with the sandbox.
    pub copy_on_write: Vec<PathBuf>,
    /// The files, directories and sockets that appear empty.
    pub masked: Vec<PathBuf>,
}

/// The destinations outside a private network.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NetworkPolicy {
    /// The destinations that the proxy connects to. One on the loopback interface is also forwarded
    /// from the same address in the private network.
    pub allowed: Vec<HostPattern>,
    /// The destinations whose denial is not worth a report.
    pub unreported: Vec<HostPattern>,
    /// The user's own proxies.
    pub upstream: UpstreamProxies,
}

/// The paths that a program may access. It may read all but `denied`.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct PathRules {
    /// The paths that may not be read.
    #[serde(rename = "closed")]
    pub denied: Vec<PathBuf>,
    /// The paths under `denied` that may be read nevertheless.
    pub readable: Vec<PathBuf>,
    /// The only paths that may be modified.
    pub writable: Vec<PathBuf>,
    /// The paths under `writable` that may not be modified.
    #[serde(rename = "sealed")]
    pub read_only: Vec<PathBuf>,
    /// The Unix sockets outside `writable` that may be connected to.
    pub sockets: Vec<PathBuf>,
}

/// The content that a program reads in place of a file.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Substitute {
    /// The original file, which may not be read.
    pub path: PathBuf,
    /// The variable that makes the program read another file, if it has one.
    pub variable: Option<String>,
    /// The content, which holds no secret.
    pub content: String,
}

impl SandboxPolicy {
    /// Lets programs change `directory` for as long as the sandbox exists. It has no effect without
    /// namespaces, or if `directory` overlaps a path that has a rule of its own.
    pub fn add_disposable_directory(&mut self, directory: &Path) {
        let Some(NamespacePolicy { copy_on_write, .. }) = &mut self.namespaces else { return };
        let PathRules { denied, writable, .. } = &self.paths;
        let overlaps = |path: &PathBuf| path.starts_with(directory) || directory.starts_with(path);
        if !writable.iter().chain(&*copy_on_write).any(overlaps)
            && !denied.iter().any(|path| path.starts_with(directory))
            && !std::env::temp_dir().starts_with(directory)
        {
            copy_on_write.push(directory.to_owned());
        }
    }

    /// Fails if this machine does not support the sandbox.
    pub fn check_support() -> io::Result<()> {
        platform::check_landlock_support()
    }

    /// Fails if this machine does not support a sandbox with namespaces. Only an attempt shows that,
    /// because a security module may allow a user namespace and deny its capabilities.
    pub fn check_namespace_support() -> io::Result<()> {
        static HAS_SUCCEEDED: OnceLock<()> = OnceLock::new();
        if HAS_SUCCEEDED.get().is_none() {
            Self::check_support()?;
            Namespaces::create(&NamespaceRequest::default())?;
            HAS_SUCCEEDED.get_or_init(|| ());
        }
        Ok(())
    }
}
