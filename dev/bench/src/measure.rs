//! Measurement of durations and memory.

use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// Returns the wall-clock duration of `work`.
pub fn measure_time<T>(work: impl FnOnce() -> T) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

/// Returns the median of `count` samples, after one discarded warm-up sample.
pub fn measure_median(count: usize, mut sample: impl FnMut() -> Duration) -> Duration {
    sample();
    let mut samples: Vec<_> = (0..count).map(|_| sample()).collect();
    samples.sort();
    samples[count / 2]
}

/// Runs `command`, which must succeed, and returns its stdout.
pub fn capture_output(command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Returns the median of `count` run times of `command`, from start to exit.
pub fn measure_command(count: usize, command: &mut Command) -> Duration {
    measure_median(count, || measure_time(|| capture_output(command)))
}

/// A memory metric from `/proc`.
#[derive(Clone, Copy)]
pub enum Memory {
    /// The resident set size (RSS).
    Resident,
    /// The proportional set size (PSS): each shared page is split among the processes that share
    /// it.
    Proportional,
    /// The peak resident set size.
    Peak,
}

impl Memory {
    /// Reads this metric for the process `pid`, in MB.
    pub fn read_megabytes(self, pid: u32) -> f64 {
        let (file, field) = match self {
            Self::Resident => ("smaps_rollup", "Rss:"),
            Self::Proportional => ("smaps_rollup", "Pss:"),
            Self::Peak => ("status", "VmHWM:"),
        };
        let text = fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
        let line = text.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0
    }
}

/// Returns the pids whose command line contains `word` and whose environment contains `marker`.
pub fn find_processes(word: &str, marker: &str) -> Vec<u32> {
    let file_contains = |pid: u32, file: &str, text: &str| {
        let content = fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
        String::from_utf8_lossy(&content).contains(text)
    };
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|&pid| file_contains(pid, "cmdline", word) && file_contains(pid, "environ", marker))
        .collect()
}
