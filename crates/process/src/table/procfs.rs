//! The process table, read from Linux's `/proc`.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;

use super::ProcessEntry;
use crate::ProcessId;

pub(crate) fn read_entry(pid: u32) -> Option<ProcessEntry> {
    let mut stat = [0; 1024];
    let length = File::open(format!("/proc/{pid}/stat")).ok()?.read(&mut stat).ok()?;
    // The command's name comes first, in parentheses, and may hold any byte.
    let after_name = stat[..length].rsplit(|&byte| byte == b')').next()?;
    let mut fields = str::from_utf8(after_name).ok()?.split_ascii_whitespace();
    let (state, parent, threads, started) =
        (fields.next()?, fields.next()?, fields.nth(15)?, fields.nth(1)?);
    // A process whose main thread has exited looks like a zombie while its other threads run.
    if matches!(state, "Z" | "X") && matches!(threads, "0" | "1") {
        return None;
    }
    Some(ProcessEntry {
        id: ProcessId { pid, started: started.parse().ok()? },
        parent_pid: parent.parse().ok()?,
    })
}

pub(crate) fn list_entries() -> Vec<ProcessEntry> {
    let directories = fs::read_dir("/proc").into_iter().flatten().flatten();
    directories
        .filter_map(|directory| read_entry(directory.file_name().to_str()?.parse().ok()?))
        .collect()
}

/// Returns whether a thread of the process `pid` is runnable, or is waiting for disk I/O.
pub(crate) fn is_runnable(pid: u32) -> bool {
    let mut threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.any(|thread| {
        let stat = fs::read(thread.path().join("stat")).unwrap_or_default();
        matches!(stat.rsplit(|&byte| byte == b')').next(), Some([b' ', b'R' | b'D', ..]))
    })
}

/// Returns the variable `name` of the environment that the process `pid` started with.
pub(crate) fn read_variable(pid: u32, name: &str) -> Option<OsString> {
    let mut environment = Vec::with_capacity(8192);
    File::open(format!("/proc/{pid}/environ")).ok()?.read_to_end(&mut environment).ok()?;
    environment
        .split(|&byte| byte == 0)
        .find_map(|pair| pair.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
        .map(|value| OsStr::from_bytes(value).to_owned())
}
