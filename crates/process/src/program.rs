//! Finds this program's executable, even after an upgrade has replaced it.

use std::path::{self, Path, PathBuf};
use std::sync::OnceLock;
use std::{env, io};

static PATHS: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// Records the executable's path. Call it at startup: the OS no longer reports the path once the
/// file is replaced.
pub fn record_executable_path() {
    PATHS.get_or_init(list_executable_paths);
}

/// Returns the current path of this program, or of the version that replaced it.
pub fn find_own_executable() -> io::Result<&'static Path> {
    let mut paths = PATHS.get_or_init(list_executable_paths).iter().map(PathBuf::as_path);
    paths
        .find(|path| path.exists())
        .ok_or_else(|| io::Error::other("the midwatch executable was removed"))
}

/// Returns the candidate paths. The invocation path comes first, because a package manager points
/// that symlink at each new version, and removes the old version.
fn list_executable_paths() -> Vec<PathBuf> {
    let Ok(executable) = env::current_exe() else { return Vec::new() };
    let name = PathBuf::from(env::args_os().next().unwrap_or_default());
    let search_path = if name.components().count() > 1 { None } else { env::var_os("PATH") };
    let search_path = search_path.unwrap_or_default();
    let invocation_path = env::split_paths(&search_path)
        .filter_map(|directory| path::absolute(directory.join(&name)).ok())
        .find(|path| path.exists())
        .filter(|path| path.canonicalize().is_ok_and(|target| target == executable));
    invocation_path.into_iter().chain([executable]).collect()
}
