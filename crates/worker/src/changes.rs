//! Detects the files that a turn changed by comparing their metadata. Works outside a repository
//! too.

#![expect(clippy::disallowed_methods, reason = "file times come from the system's clock")]

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use midwatch_api::session::Changes;
use midwatch_protect::list_unignored_files;
use tokio::task::JoinHandle;

use crate::run_blocking;

/// How many files are scanned before the prompt is sent. The rest are scanned in the background.
const SYNC_SCAN_FILE_COUNT: usize = 200;
/// A directory with this many files or more is not compared.
const MAX_FILES: usize = 200_000;

#[derive(Debug, PartialEq, Eq)]
struct FileMetadata {
    ctime: Option<Timestamp>,
    size: u64,
    inode: u64,
}

type MetadataByPath = BTreeMap<String, FileMetadata>;

fn scan_directory(directory: &Path) -> impl Iterator<Item = (String, FileMetadata)> + Send + use<> {
    list_unignored_files(directory).take(MAX_FILES).map(|(path, file)| {
        let nanoseconds = file.ctime_nsec().try_into().unwrap_or_default();
        let ctime = Timestamp::new(file.ctime(), nanoseconds).ok();
        (path, FileMetadata { ctime, size: file.len(), inode: file.ino() })
    })
}

/// The file metadata of a directory at the start of a turn.
pub(crate) struct ChangeTracker {
    directory: PathBuf,
    started_at: Timestamp,
    initial_files: MetadataByPath,
    background_scan: Option<JoinHandle<MetadataByPath>>,
}

impl ChangeTracker {
    pub fn start(directory: &Path) -> Self {
        let (started_at, mut walk) = (Timestamp::now(), scan_directory(directory));
        let initial_files: MetadataByPath = walk.by_ref().take(SYNC_SCAN_FILE_COUNT).collect();
        let scan = (initial_files.len() == SYNC_SCAN_FILE_COUNT)
            .then(|| tokio::task::spawn_blocking(|| walk.collect()));
        Self { directory: directory.to_owned(), started_at, initial_files, background_scan: scan }
    }

    /// Returns the files that changed since `start`, or `None` if the directory is too large or a
    /// scan fails.
    pub async fn collect_changes(self) -> Option<Changes> {
        let Self { directory, started_at, initial_files: mut before, background_scan } = self;
        if let Some(background_scan) = background_scan {
            before.append(&mut background_scan.await.ok()?);
        }
        if before.len() >= MAX_FILES {
            return None;
        }
        run_blocking(move || {
            compare_metadata(before, scan_directory(&directory), started_at..=Timestamp::now())
        })
        .await
        .ok()
    }
}

fn compare_metadata(
    mut before: MetadataByPath,
    after: impl Iterator<Item = (String, FileMetadata)>,
    turn_interval: std::ops::RangeInclusive<Timestamp>,
) -> Changes {
    // A file may have changed before the background scan reached it. Its ctime then lies within
    // `turn_interval`.
    let mut is_changed = |(path, current): &(String, FileMetadata)| {
        before.remove(path).as_ref() != Some(current)
            || current.ctime.is_some_and(|ctime| turn_interval.contains(&ctime))
    };
    let mut files: Vec<_> = after.filter(&mut is_changed).map(|(path, _)| path).collect();
    files.extend(before.into_keys());
    files.sort_unstable();
    Changes::from_paths(files.iter())
}
