//! The process table where there is no `/proc`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use sysinfo::{
    Pid, Process, ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System, UpdateKind,
};

use super::ProcessEntry;
use crate::ProcessId;

pub(crate) fn read_entry(pid: u32) -> Option<ProcessEntry> {
    let pid = Pid::from_u32(pid);
    to_live_entry(load_processes(ProcessesToUpdate::Some(&[pid]), UpdateKind::Never)?.process(pid)?)
}

pub(crate) fn list_entries() -> Vec<ProcessEntry> {
    let system = load_processes(ProcessesToUpdate::All, UpdateKind::Never);
    system.iter().flat_map(|system| system.processes().values()).filter_map(to_live_entry).collect()
}

/// Returns whether the process `pid` is running or ready to run.
pub(crate) fn is_runnable(pid: u32) -> bool {
    let pid = Pid::from_u32(pid);
    let system = load_processes(ProcessesToUpdate::Some(&[pid]), UpdateKind::Never);
    system.is_some_and(|system| {
        system.process(pid).is_some_and(|process| process.status() == ProcessStatus::Run)
    })
}

/// Returns the variable `name` of the environment that the process `pid` started with.
pub(crate) fn read_variable(pid: u32, name: &str) -> Option<OsString> {
    let pid = Pid::from_u32(pid);
    let system = load_processes(ProcessesToUpdate::Some(&[pid]), UpdateKind::Always)?;
    let mut pairs = system.process(pid)?.environ().iter();
    pairs
        .find_map(|pair| pair.as_bytes().strip_prefix(name.as_bytes())?.strip_prefix(b"="))
        .map(|value| OsStr::from_bytes(value).to_owned())
}

fn load_processes(selection: ProcessesToUpdate<'_>, environment: UpdateKind) -> Option<System> {
    let mut system = System::new().ok()?;
    let fields = ProcessRefreshKind::nothing().without_tasks().with_environ(environment);
    system.refresh_processes_specifics(selection, true, fields);
    Some(system)
}

fn to_live_entry(process: &Process) -> Option<ProcessEntry> {
    (process.status() != ProcessStatus::Zombie).then(|| ProcessEntry {
        id: ProcessId { pid: process.pid().as_u32(), started: process.start_time() },
        parent_pid: process.parent().map_or(0, Pid::as_u32),
    })
}
