//! The files, namespaces and threads that exist for one sandbox.

use std::path::{Path, PathBuf};
use std::{fs, io};

use parking_lot::Mutex;

use crate::confine::Confinement;
use crate::denial::find_path_denials;
use crate::namespaces::{Mount, NamespaceRequest};
use crate::network::PrivateNetwork;
use crate::temp_directory::TempDirectory;
use crate::{Denial, NamespacePolicy, SandboxPolicy, Substitute};

/// The number of denials after which a sandbox reports no more.
const MAX_DENIALS: usize = 100;

#[derive(Debug)]
pub(crate) struct Resources {
    /// The confinement of each command, apart from what depends on the namespaces.
    confinement: Confinement,
    namespace_policy: Option<NamespacePolicy>,
    /// The copies that are mounted over their originals, if there are namespaces.
    substitutes: Vec<Mount>,
    /// Created for the first command, because many sandboxes run none.
    network: Mutex<Option<PrivateNetwork>>,
    reported_denials: Mutex<Vec<Denial>>,
    temp_directory: TempDirectory,
    /// Holds the sources of mounts and the substitutes. The sandbox cannot write to it.
    backing_directory: TempDirectory,
}

impl Resources {
    pub fn create(policy: SandboxPolicy) -> io::Result<Self> {
        let SandboxPolicy { mut paths, substitutes: files, mut variables, namespaces } = policy;
        let (temp_directory, backing_directory) =
            (TempDirectory::create()?, TempDirectory::create()?);
        paths.writable.push(temp_directory.path().to_owned());
        paths.writable.extend(namespaces.iter().flat_map(|policy| policy.copy_on_write.clone()));
        let mut substitutes = Vec::new();
        for (index, Substitute { path, variable, content }) in files.into_iter().enumerate() {
            let source = backing_directory.path().join(format!("substitute-{index}"));
            fs::write(&source, content)?;
            // With namespaces, the copy is at the original's path.
            let variable = variable.filter(|_| namespaces.is_none());
            variables.extend(variable.map(|name| (name, Some(source.display().to_string()))));
            // A rule applies to an inode. If the original is replaced, which detaches the mount,
            // the new file is denied.
            paths.readable.push(source.clone());
            paths.denied.push(path.clone());
            substitutes.push(Mount { source, target: path });
        }
        Ok(Self {
            confinement: Confinement {
                paths,
                variables,
                namespaces: None,
                bind_mounts: Vec::new(),
            },
            namespace_policy: namespaces,
            substitutes,
            network: Mutex::default(),
            reported_denials: Mutex::default(),
            temp_directory,
            backing_directory,
        })
    }

    pub fn temp_directory(&self) -> &Path {
        self.temp_directory.path()
    }

    pub fn has_namespaces(&self) -> bool {
        self.namespace_policy.is_some()
    }

    /// Returns the confinement of a command. Creates the namespaces if they do not exist yet.
    pub fn build_confinement(&self) -> io::Result<Confinement> {
        let mut confinement = self.confinement.clone();
        let Some(policy) = &self.namespace_policy else { return Ok(confinement) };
        let mut guard = self.network.lock();
        let network = match &mut *guard {
            Some(network) => network,
            none => {
                none.insert(PrivateNetwork::create(self.prepare_mounts(policy)?, &policy.network)?)
            }
        };
        confinement.namespaces = Some(network.namespaces.get_paths());
        confinement.variables.extend(network.list_variables()?);
        Ok(confinement)
    }

    /// Creates the sources of the mounts that `policy` needs, and returns the request for them.
    fn prepare_mounts(&self, policy: &NamespacePolicy) -> io::Result<NamespaceRequest> {
        let get_path = |name: &str| self.backing_directory.path().join(name);
        let (empty_file, empty_directory) = (get_path("empty-file"), get_path("empty-directory"));
        fs::write(&empty_file, "")?;
        fs::create_dir_all(&empty_directory)?;
        let create_mask = |target: &PathBuf| {
            let source =
                if target.metadata().ok()?.is_dir() { &empty_directory } else { &empty_file };
            Some(Mount { source: source.clone(), target: target.clone() })
        };
        let create_overlay = |(index, target): (usize, &PathBuf)| Mount {
            source: get_path(&format!("overlay-{index}")),
            target: target.clone(),
        };
        let substitutes = self.substitutes.iter().filter(|mount| mount.target.exists()).cloned();
        Ok(NamespaceRequest {
            overlays: policy.copy_on_write.iter().enumerate().map(create_overlay).collect(),
            bind_mounts: substitutes.chain(policy.masked.iter().filter_map(create_mask)).collect(),
            forwarded_addresses: Vec::new(),
        })
    }

    pub fn take_denials(&self, output: &str) -> Vec<Denial> {
        let blocked =
            self.network.lock().as_ref().map_or_default(PrivateNetwork::take_blocked_endpoints);
        let path_denials = find_path_denials(&self.confinement.paths, output);
        let mut reported = self.reported_denials.lock();
        let previous_count = reported.len();
        for denial in blocked.into_iter().map(Denial::Connect).chain(path_denials) {
            if reported.len() < MAX_DENIALS && !reported.contains(&denial) {
                reported.push(denial);
            }
        }
        reported[previous_count..].to_vec()
    }
}
