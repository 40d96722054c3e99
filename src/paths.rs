//! Absolute paths for requests, because the daemon has a different working directory.

use std::env;
use std::path::{self, PathBuf};

use midwatch_api::{Context, Result};

const ERROR_CONTEXT: &str = "find the current directory";

pub fn get_current_directory() -> Result<PathBuf> {
    env::current_dir().context(ERROR_CONTEXT)
}

pub fn make_absolute(path: PathBuf) -> Result<PathBuf> {
    path::absolute(path).context(ERROR_CONTEXT)
}
