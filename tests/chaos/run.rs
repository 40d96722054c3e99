//! A run is a series of rounds. Each has a kill phase, and then a drain phase in which all work
//! must end.
//!
//! The drain phase has no kills, because a kill could unblock stuck work and hide a bug.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::chaos_env::ChaosEnv;
use crate::checker::{self, Violation, ViolationKind};
use crate::clients::{self, Client};
use crate::kill_phase::KillPhase;
use crate::observations::{Counters, Observations};
use crate::processes::{self, Role};

const KILLS_PER_ROUND: u64 = 80;

pub struct ChaosConfig {
    pub seed: u64,
    /// The minimum number of kills. If nonzero, the run also continues until each crash point is
    /// hit.
    pub kills: u64,
    pub clients: &'static [Client],
    /// The maximum duration of a drain phase.
    pub drain_timeout: Duration,
    pub fault: Option<&'static str>,
}

impl Default for ChaosConfig {
    fn default() -> Self {
        let drain_timeout = Duration::from_mins(3);
        Self { seed: 1, kills: 0, clients: clients::ALL, drain_timeout, fault: None }
    }
}

pub struct Report {
    pub violations: Vec<Violation>,
    /// The crash points that were enabled but never hit.
    pub missed_points: Vec<String>,
    kills: Counters,
    hits: Counters,
    work: Counters,
    heading: String,
}

impl ChaosConfig {
    pub fn run(self) -> Report {
        let (began, mut rng) = (Instant::now(), Rng::with_seed(self.seed));
        let chaos = ChaosEnv::new(self.drain_timeout);
        self.fault.inspect(|name| chaos.enable_failpoint(name));
        let mut kill_phase = KillPhase::new(&chaos, rng.fork(), self.kills);
        let mut rounds = 0;
        let work = with_inbox_responder(&chaos, || {
            while rounds == 0 || (!kill_phase.is_finished() && chaos.get_violations().is_empty()) {
                self.run_round(&chaos, &mut kill_phase, &mut rng);
                rounds += 1;
            }
            collect_and_check(&chaos)
        });
        let (violations, seconds) = (chaos.get_violations(), began.elapsed().as_secs());
        let mut heading = format!("seed {}: {rounds} rounds in {seconds} s", self.seed);
        if !violations.is_empty() && self.fault.is_none() {
            heading = format!(
                "{heading}; its files are in {}",
                chaos.save_artifacts(self.seed).display()
            );
        }
        Report {
            violations,
            missed_points: kill_phase.missed_points(),
            kills: kill_phase.kills,
            hits: kill_phase.hits,
            work,
            heading,
        }
    }

    fn run_round(&self, chaos: &ChaosEnv, kill_phase: &mut KillPhase<'_>, rng: &mut Rng) {
        // Concurrent work can also unblock stuck work, so later rounds have fewer clients.
        let mut clients = self.clients.to_vec();
        let mut kills = KILLS_PER_ROUND;
        if kill_phase.has_hit_all() {
            rng.shuffle(&mut clients);
            clients.truncate(rng.usize(2..=clients.len()));
            kills = rng.u64(1..=kills);
        }
        // Some crash points, such as a coordinator's start, may be reached only once, by the first
        // job.
        kill_phase.enable_crash_points();
        chaos.set_kill_phase(true);
        thread::scope(|scope| {
            for client in clients {
                let mut rng = rng.fork();
                scope.spawn(
                    move || while client(chaos, &mut rng).is_ok() && chaos.is_kill_phase() {},
                );
            }
            kill_phase.run_kills(kills);
            chaos.set_kill_phase(false);
        });
        await_processes(chaos);
    }
}

/// Runs `work` while another thread answers inbox items.
fn with_inbox_responder<T: Send>(chaos: &ChaosEnv, work: impl FnOnce() -> T + Send) -> T {
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) && clients::answer_inbox(chaos).is_ok() {
                chaos.sleep_before_retry();
            }
        });
        let outcome = scope.spawn(work).join();
        is_over.store(true, Ordering::Relaxed);
        outcome.unwrap()
    })
}

/// Waits for every process except the daemon and its reaper to exit, and reports those that do not.
fn await_processes(chaos: &ChaosEnv) {
    let mut remaining = processes::list_processes(chaos);
    remaining.retain(|process| !matches!(process.role, Role::Daemon | Role::DaemonReaper));
    while !remaining.is_empty() && chaos.sleep_before_retry() {
        remaining.retain(|process| process.id.is_alive());
    }
    for process in remaining.iter().filter(|process| process.id.is_alive()) {
        chaos.record_violation(
            ViolationKind::LeakedProcess,
            format!("`{}` still runs for {}", process.command, process.owner),
        );
    }
}

fn collect_and_check(chaos: &ChaosEnv) -> Counters {
    loop {
        let Ok(observations) = Observations::collect(chaos) else { return Counters::new() };
        let violations = checker::check_invariants(&observations);
        // No client waits for hooks or for the requests of killed clients, so those may still be
        // running.
        let may_be_pending =
            violations.iter().any(|violation| violation.kind == ViolationKind::StuckOrUnreported);
        if !(may_be_pending && chaos.get_violations().is_empty() && chaos.sleep_before_retry()) {
            for Violation { kind, detail } in violations {
                chaos.record_violation(kind, detail);
            }
            return observations.count_work();
        }
    }
}

impl Report {
    /// Returns whether a violation of the kind `kind` has `substring` in its detail.
    pub fn has_violation(&self, kind: ViolationKind, substring: &str) -> bool {
        let mut violations = self.violations.iter();
        violations.any(|violation| violation.kind == kind && violation.detail.contains(substring))
    }

    /// Returns the value of the work counter `name`, or 0 if it was never incremented.
    pub fn get_count(&self, name: &str) -> u64 {
        self.work.get(name).copied().unwrap_or_default()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.heading)?;
        let named_counters = [("random kills", &self.kills), ("kills at crash points", &self.hits)];
        for (name, tally) in named_counters {
            writeln!(f, "{} {name}: {tally:?}", tally.values().sum::<u64>())?;
        }
        writeln!(f, "work: {:#?}", self.work)?;
        self.violations
            .iter()
            .try_for_each(|violation| writeln!(f, "{:?}: {}", violation.kind, violation.detail))
    }
}
