//! The kill phase: kills processes at random, and at the crash points named in the product's
//! source.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use fastrand::Rng;

use crate::chaos_env::ChaosEnv;
use crate::observations::{Counters, increment};
use crate::processes::{self, Role};

/// The maximum number of iterations spent waiting for unreached crash points after the last random
/// kill.
const MAX_EXTRA_ITERATIONS: u32 = 1000;

#[derive(Debug, Clone, Copy)]
enum KillTarget {
    One(Role),
    /// The process's reaper is killed first, so nothing cleans up its descendants.
    WithReaper(Role),
    /// Every process at once.
    AllProcesses,
}

const KILL_TARGETS: [KillTarget; 16] = [
    KillTarget::One(Role::Daemon),
    KillTarget::One(Role::Worker),
    KillTarget::One(Role::Driver),
    KillTarget::One(Role::Agent),
    KillTarget::One(Role::Relay),
    KillTarget::One(Role::Program),
    KillTarget::One(Role::Client),
    KillTarget::One(Role::Client),
    KillTarget::One(Role::DaemonReaper),
    KillTarget::One(Role::WorkerReaper),
    KillTarget::One(Role::DriverReaper),
    KillTarget::One(Role::CommandReaper),
    KillTarget::WithReaper(Role::Daemon),
    KillTarget::WithReaper(Role::Worker),
    KillTarget::WithReaper(Role::Driver),
    KillTarget::AllProcesses,
];

pub struct KillPhase<'a> {
    chaos: &'a ChaosEnv,
    rng: Rng,
    min_kills: u64,
    points: Vec<String>,
    enabled_points: BTreeSet<String>,
    extra_iterations: u32,
    pub kills: Counters,
    pub hits: Counters,
}

impl<'a> KillPhase<'a> {
    pub fn new(chaos: &'a ChaosEnv, rng: Rng, min_kills: u64) -> Self {
        let points = if min_kills == 0 { Vec::new() } else { find_failpoint_names("crash_point") };
        let (enabled_points, extra_iterations, kills, hits) = Default::default();
        Self { chaos, rng, min_kills, points, enabled_points, extra_iterations, kills, hits }
    }

    pub fn missed_points(&self) -> Vec<String> {
        self.points.iter().filter(|point| !self.hits.contains_key(*point)).cloned().collect()
    }

    pub fn has_hit_all(&self) -> bool {
        !self.hits.is_empty() && self.missed_points().is_empty()
    }

    pub fn is_finished(&self) -> bool {
        self.count_kills() >= self.min_kills
            && (self.missed_points().is_empty() || self.extra_iterations >= MAX_EXTRA_ITERATIONS)
    }

    fn count_kills(&self) -> u64 {
        self.kills.values().chain(self.hits.values()).sum()
    }

    /// Performs the kills of one round. No crash point is enabled on return.
    pub fn run_kills(&mut self, kills: u64) {
        let round_target = self.count_kills() + kills;
        // Once only crash points remain, another drain phase would add no coverage.
        while !self.is_finished()
            && (self.count_kills() < round_target || self.count_kills() >= self.min_kills)
        {
            self.wait_for_progress();
            self.count_hits(Path::exists);
            self.enable_crash_points();
            if self.count_kills() >= self.min_kills {
                self.extra_iterations += 1;
            } else {
                let target = KILL_TARGETS[self.rng.usize(..KILL_TARGETS.len())];
                if self.kill_target(target) {
                    increment(&mut self.kills, format!("{target:?}"));
                }
            }
        }
        self.count_hits(|path| fs::remove_file(path).is_ok());
        self.enabled_points.clear();
    }

    /// Paces the kills by ledger growth, so that a slow machine gets no more kills per unit of
    /// work.
    fn wait_for_progress(&mut self) {
        let (began, size) = (Instant::now(), self.chaos.ledger.size() + self.rng.u64(..400));
        while self.chaos.ledger.size() < size && began.elapsed() < Duration::from_secs(1) {
            thread::sleep(Duration::from_millis(10));
        }
        thread::sleep(Duration::from_millis(self.rng.u64(..100)));
    }

    fn count_hits(&mut self, is_present: impl Fn(&Path) -> bool) {
        let hit_points = self
            .enabled_points
            .extract_if(.., |point| !is_present(&self.chaos.failpoint_path(point)));
        hit_points.for_each(|point| increment(&mut self.hits, point));
    }

    /// Enables crash points so that each is hit once before any is hit again.
    pub fn enable_crash_points(&mut self) {
        let mut to_enable = self.missed_points();
        if to_enable.is_empty() && self.rng.bool() {
            to_enable.extend(self.rng.choice(&self.points).cloned());
        }
        for point in to_enable.into_iter().filter(|point| self.enabled_points.insert(point.clone()))
        {
            self.chaos.enable_failpoint(&point);
        }
    }

    /// Kills the processes that `target` selects, and returns whether any was alive.
    fn kill_target(&mut self, target: KillTarget) -> bool {
        let all = processes::list_processes(self.chaos);
        let (KillTarget::One(role) | KillTarget::WithReaper(role)) = target else {
            return processes::kill_all(self.chaos, |process| process.role != Role::UserGit);
        };
        let candidates: Vec<_> = all.iter().filter(|process| process.role == role).collect();
        let Some(victim) = self.rng.choice(candidates) else { return false };
        if matches!(target, KillTarget::WithReaper(_)) {
            all.iter()
                .filter(|process| process.id.pid() == victim.parent)
                .for_each(|process| process.id.kill());
        }
        let was_alive = victim.id.is_alive();
        victim.id.kill();
        was_alive
    }
}

/// Returns the string literals that the product's source passes to `function`.
pub fn find_failpoint_names(function: &str) -> Vec<String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (mut paths, mut names) = (vec![root.join("crates"), root.join("src")], BTreeSet::new());
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            for call in fs::read_to_string(path).unwrap().split(&format!("{function}(\"")).skip(1) {
                let name = call.split('"').next().unwrap();
                assert!(names.insert(name.to_owned()), "two failpoints are named {name}");
            }
        }
    }
    assert!(!names.is_empty(), "the source has no {function}");
    names.into_iter().collect()
}
