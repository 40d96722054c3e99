//! What the services share to restore a lost database from the logs in the home.

use std::path::Path;
use std::str::FromStr;
use std::{fs, io};

use midwatch_api::{Context, Result};

/// The outcome of restoring one kind of run from its logs.
#[derive(Default)]
pub struct RestoreOutcome {
    /// The number of runs that were restored.
    pub restored_count: usize,
    /// An error message for each run that could not be restored.
    pub errors: Vec<String>,
}

/// Returns the sorted file names in `directory` that parse as a `T`. A missing directory has none.
pub fn list_ids_in_directory<T: FromStr + Ord>(directory: &Path) -> Result<Vec<T>> {
    let files = match fs::read_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        read => read.context(format_args!("read {}", directory.display()))?,
    };
    let mut ids: Vec<_> =
        files.filter_map(|file| file.ok()?.file_name().to_str()?.parse().ok()).collect();
    ids.sort();
    Ok(ids)
}
