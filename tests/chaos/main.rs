//! The chaos run: every subsystem works in one home while its processes are killed, and a checker
//! then verifies the product's invariants. See docs/reliability.md.

// The tests read `/proc`, and only a debug build has crash points.
#![cfg(all(target_os = "linux", debug_assertions))]

mod chaos_env;
mod checker;
mod clients;
mod fault_injection;
mod kill_phase;
mod ledger;
mod observations;
mod processes;
mod programs;
mod recheck;
mod recovery;
mod run;

use std::env;

use crate::run::ChaosConfig;

/// Every run must increment these counters, or a rule has examined nothing of that kind.
const REQUIRED_COUNTERS: [&str; 10] = [
    "rechecked commits: run.completed",
    "rechecked commits: task.merged",
    "files by agent: ignored",
    "files by agent: not ignored",
    "files by user: ignored",
    "files by user: not ignored",
    "files recovered from: the user's branch",
    "files recovered from: a ref",
    "tasks: resolved",
    "tasks: unignored",
];

#[test]
fn invariants_hold_at_every_crash_point_and_under_random_kills() {
    run_chaos(1, 80);
}

#[test]
fn the_files_of_a_nested_repository_are_recovered_from_the_archive() {
    let report =
        ChaosConfig { clients: &[clients::results::discard_work], ..ChaosConfig::default() }.run();
    assert!(report.violations.is_empty(), "{report}");
    assert!(report.get_count("files recovered from: the archive") > 0, "{report}");
}

#[test]
#[ignore = "it takes about a second for each kill"]
fn long_run() {
    let read_env_number = |name| env::var(name).expect(name).parse().expect(name);
    run_chaos(read_env_number("SEED"), read_env_number("KILLS"));
}

fn run_chaos(seed: u64, kills: u64) {
    let report = ChaosConfig { seed, kills, ..ChaosConfig::default() }.run();
    println!("{report}");
    assert!(report.violations.is_empty(), "an invariant was violated");
    assert_eq!(report.missed_points, [""; 0], "these crash points were never reached");
    for counter in REQUIRED_COUNTERS {
        assert!(report.get_count(counter) > 0, "the counter `{counter}` is 0");
    }
}
