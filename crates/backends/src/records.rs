//! One small file per worker, written before the worker can act and removed after it has exited.

use std::fs;
use std::path::PathBuf;

use midwatch_api::{Context, Result, SessionId};
use midwatch_config::Home;
use serde::de::DeserializeOwned;

/// The record files of one backend's workers.
pub struct WorkerRecords {
    directory: PathBuf,
    /// The backend's name, which is also the extension of the files.
    pub(crate) backend: &'static str,
}

impl WorkerRecords {
    pub(crate) fn new(home: &Home, backend: &'static str) -> Self {
        Self { directory: home.runtime_directory(), backend }
    }

    /// Lists the workers that have a record.
    pub fn list_ids(&self) -> Result<Vec<SessionId>> {
        let files = fs::read_dir(&self.directory).context("list the workers")?;
        let paths = files.filter_map(|file| Some(file.ok()?.path()));
        let record_paths = paths
            .filter(|path| path.extension().is_some_and(|extension| extension == self.backend));
        Ok(record_paths.filter_map(|path| path.file_stem()?.to_str()?.parse().ok()).collect())
    }

    /// Whether `worker` has a record.
    pub fn contains(&self, worker: SessionId) -> bool {
        self.get_path(worker).exists()
    }

    pub(crate) fn get_path(&self, worker: SessionId) -> PathBuf {
        self.directory.join(format!("{worker}.{}", self.backend))
    }

    pub(crate) fn read<T: DeserializeOwned>(&self, worker: SessionId) -> Option<T> {
        serde_json::from_slice(&fs::read(self.get_path(worker)).ok()?).ok()
    }

    pub(crate) fn remove(&self, worker: SessionId) -> Result<()> {
        match fs::remove_file(self.get_path(worker)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            removed => removed.context(format_args!("remove {}", self.get_path(worker).display())),
        }
    }
}
