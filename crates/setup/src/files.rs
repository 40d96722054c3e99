//! File reads for toolchain detection. A missing, special, oversized or malformed file is treated
//! as absent.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use serde::de::DeserializeOwned;

/// The read limit, which exceeds the size of any realistic manifest or lockfile.
const MAX_FILE_BYTES: u64 = 64 << 20;

/// An entry of a directory.
pub struct DirectoryEntry {
    pub name: String,
    /// False for a symlink to a directory.
    pub is_directory: bool,
}

impl DirectoryEntry {
    /// Whether the entry is neither hidden nor a directory of installed or compiled modules.
    pub fn may_contain_project(&self) -> bool {
        !self.name.starts_with('.') && !["node_modules", "__pycache__"].contains(&&*self.name)
    }
}

/// Returns the entries of `directory` that have Unicode names, sorted by name.
pub fn list_directory(directory: &Path) -> Vec<DirectoryEntry> {
    let mut entries: Vec<_> = (fs::read_dir(directory).into_iter().flatten().flatten())
        .filter_map(|entry| {
            let is_directory = entry.file_type().ok()?.is_dir();
            Some(DirectoryEntry { name: entry.file_name().into_string().ok()?, is_directory })
        })
        .collect();
    entries.sort_by(|left, right| left.name.cmp(&right.name));
    entries
}

/// Returns the files under `directory`, recursively. All paths are relative to `top`.
pub fn list_files(
    top: &Path,
    directory: &Path,
    should_enter: &dyn Fn(&Path, &DirectoryEntry) -> bool,
) -> Vec<PathBuf> {
    let mut files = Vec::new();
    let mut pending = vec![directory.to_owned()];
    while let Some(directory) = pending.pop() {
        for entry in list_directory(&top.join(&directory)) {
            let path = directory.join(&entry.name);
            if !entry.is_directory {
                files.push(path);
            } else if should_enter(&path, &entry) {
                pending.push(path);
            }
        }
    }
    files
}

/// Returns the first `max_bytes` of the regular file at `path`.
pub fn read_start(path: &Path, max_bytes: u64) -> Option<Vec<u8>> {
    // Opening a FIFO would block, and some files of /proc that report no size never end.
    let metadata = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
    let mut bytes = Vec::new();
    File::open(path).ok()?.take(max_bytes.min(metadata.len())).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

/// Returns up to `MAX_FILE_BYTES` of the regular file at `path`.
pub fn read_bytes(path: &Path) -> Option<Vec<u8>> {
    read_start(path, MAX_FILE_BYTES)
}

/// Returns the contents of `path`, or `None` if they are not UTF-8.
pub fn read_text(path: &Path) -> Option<String> {
    String::from_utf8(read_bytes(path)?).ok()
}

/// Parses the JSON file at `path`, or returns `None` if it is not a valid `T`.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&read_bytes(path)?).ok()
}

/// Reads a TOML file as a JSON value, which unlike a TOML value can be indexed by a missing key.
pub fn read_toml(path: &Path) -> serde_json::Value {
    read_text(path).and_then(|text| toml::from_str(&text).ok()).unwrap_or_default()
}

/// Returns a line that changes when the file or directory at `path` is modified or replaced.
pub fn describe_version(path: &Path) -> Option<String> {
    let metadata = fs::metadata(path).ok()?;
    let (seconds, nanoseconds) = (metadata.mtime(), metadata.mtime_nsec());
    Some(format!("{} {} {seconds}.{nanoseconds:09}\n", path.display(), metadata.ino()))
}

/// Whether `path` has one of the file name `extensions`.
pub fn has_extension(path: impl AsRef<Path>, extensions: &[&str]) -> bool {
    path.as_ref().extension().is_some_and(|actual| extensions.iter().any(|name| actual == *name))
}

/// Whether `path` is relative and has no `..`, so that it stays under any directory it is joined to.
pub fn is_contained(path: &Path) -> bool {
    path.components().all(|component| matches!(component, Component::Normal(_) | Component::CurDir))
}

/// Removes `.` and `..` from the absolute `path`, without reading the file system.
pub fn normalize_path(path: &Path) -> PathBuf {
    let mut normalized = PathBuf::new();
    for component in path.components() {
        if component == Component::ParentDir {
            normalized.pop();
        } else {
            normalized.push(component);
        }
    }
    normalized
}
