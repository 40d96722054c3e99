//! Rotation of the daemon's log file.

use std::fs::{self, File};
use std::io;
use std::path::Path;

const MAX_BYTES: u64 = 4 << 20;

/// If `log` exceeds 4 MiB, moves its content to `NAME.1`, which it overwrites.
///
/// The file is truncated instead of renamed, since the daemon, its reaper and its hooks have it
/// open.
pub fn rotate_log(log: &Path) -> io::Result<()> {
    if fs::metadata(log)?.len() > MAX_BYTES {
        fs::copy(log, log.with_added_extension("1"))?;
        File::create(log)?;
    }
    Ok(())
}
