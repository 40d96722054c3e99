//! Heartbeats among 10,000 parked sessions, each in a workspace with an agent and a policy of its own.

use std::thread::{self, sleep};
use std::time::Duration;
use std::{fs, iter};

use midwatch_testkit::{TestEnv, wait_until};
use serde_json::Value;

use crate::measure::{self, Memory, capture_output};
use crate::report::{Measurement, print_measurement, print_with_limit};

const SESSION_COUNT: usize = 10_000;
const SMALL_SESSION_COUNT: usize = 100;
const POLICY: &str = "---
summary: Mind the build.
preferences:
  min_interval: 12h
  active_hours: [{timezone: Europe/Oslo, start: 0:00, end: 24:00}]
---
- Is the last build green?
";
/// A policy that is due every second. Each time costs a read, a decision and a record, but starts
/// no agent.
const FREQUENT_POLICY: &str = "---\npreferences: {min_interval: 1s}\n---\n# Nothing yet\n";
const SAMPLE_DURATION: Duration = Duration::from_secs(5);

struct Bench(TestEnv);

/// Times `heartbeat validate` on a short and a long policy.
pub fn measure_validation() {
    let test_env = crate::create_env();
    let mut validate =
        test_env.build_command("midwatch", &["heartbeat", "validate", "HEARTBEAT.md"]);
    for (size, lines) in [("a short policy", 0), ("32 KB", 1200)] {
        test_env.write_file(
            "HEARTBEAT.md",
            POLICY.to_owned() + &"- Is the queue still empty?\n".repeat(lines)[..lines * 26],
        );
        let elapsed = measure::measure_command(101, &mut validate);
        print_with_limit(
            &format!("`heartbeat validate`, {size} with a zone"),
            elapsed,
            Duration::from_millis(5),
        );
    }
}

/// Measures the daemon's CPU time and memory with 10,000 wake policies.
pub fn run() {
    let bench = Bench(crate::create_env());
    bench.0.write_config_file(
        "limits.idle = '0s'\nheartbeat = { min_interval = '1s', wake_cooldown = '0s' }",
    );
    bench.open_sessions(0..SMALL_SESSION_COUNT);
    print_measurement(
        "The daemon's CPU per decision, with 100 of 100 sessions due each second",
        bench.measure_decision_cost(SMALL_SESSION_COUNT),
    );
    bench.open_sessions(SMALL_SESSION_COUNT..SESSION_COUNT);
    bench.measure_idle("after opening them");

    bench.0.run_cli(&["daemon", "restart"]).assert_exit_code(0);
    print_measurement(
        "The daemon's CPU to start, and read 10,000 policies again",
        bench.wait_until_idle(),
    );
    bench.measure_idle("after a restart");
    for due in [10, 100, 1000] {
        let measure =
            format!("The daemon's CPU per decision, with {due} of 10,000 due each second");
        print_measurement(&measure, bench.measure_decision_cost(due));
    }
    let command = |verb| {
        let mut command = bench.0.build_command("midwatch", &["heartbeat", verb, "a0"]);
        command.current_dir(bench.0.path("0"));
        command
    };
    print_measurement("`heartbeat status`", measure::measure_command(41, &mut command("status")));
    let wake = || {
        bench.wait_until_idle();
        measure::measure_time(|| assert!(capture_output(&mut command("wake")).starts_with("sent")))
    };
    print_measurement(
        "`heartbeat wake`, until a parked session has the prompt and a worker",
        measure::measure_median(9, wake),
    );
}

impl Bench {
    fn write_agent_file(&self, number: usize, file: &str, text: &str) {
        self.0.write_file(&format!("{number}/.midwatch/agents/a{number}/{file}"), text);
    }

    fn open_sessions(&self, numbers: std::ops::Range<usize>) {
        let open = |number: usize| {
            self.write_agent_file(number, "AGENT.md", "---\nprovider: scripted\n---\nKeep watch.");
            self.write_agent_file(number, "HEARTBEAT.md", POLICY);
            let mut run =
                self.0.build_command("midwatch", &["run", "go", "--agent", &format!("a{number}")]);
            let directory = self.0.path(&number.to_string());
            capture_output(run.env("PWD", &directory).current_dir(directory));
        };
        thread::scope(|scope| {
            for thread_index in 0..2 {
                let numbers = numbers.clone().skip(thread_index).step_by(2);
                scope.spawn(|| numbers.for_each(open));
            }
        });
        self.wait_until_idle();
    }

    fn measure_idle(&self, when: &str) {
        let daemon = self.0.ensure_daemon().pid();
        let before = self.wait_until_idle();
        sleep(SAMPLE_DURATION);
        let idle = format!("The daemon's CPU in 5 s with 10,000 parked sessions, {when}");
        print_with_limit(
            &idle,
            read_cpu_time(daemon).saturating_sub(before),
            Duration::from_micros(100),
        );
        let memory = Measurement::megabytes(Memory::Peak.read_megabytes(daemon));
        print_with_limit(&format!("Its peak RSS, {when}"), memory, Measurement::megabytes(50.0));
    }

    /// Waits until the daemon is idle, and returns its total CPU time.
    fn wait_until_idle(&self) -> Duration {
        let daemon = self.0.ensure_daemon().pid();
        wait_until("the daemon to become idle", || {
            let before = read_cpu_time(daemon);
            sleep(Duration::from_millis(500));
            Some(before).filter(|&before| before == read_cpu_time(daemon))
        })
    }

    fn measure_decision_cost(&self, due: usize) -> Duration {
        let daemon = self.0.ensure_daemon().pid();
        (0..due).for_each(|number| self.write_agent_file(number, "HEARTBEAT.md", FREQUENT_POLICY));
        sleep(Duration::from_secs(3));
        let newest =
            || self.0.run_json(&["heartbeat", "events", "--limit", "1"])[0]["event_id"].clone();
        let (first, before) = (newest(), read_cpu_time(daemon));
        sleep(SAMPLE_DURATION);
        let (spent, last) = (read_cpu_time(daemon).saturating_sub(before), newest());
        (0..due).for_each(|number| self.write_agent_file(number, "HEARTBEAT.md", POLICY));
        self.wait_until_idle();
        spent
            / u32::try_from(
                self.list_events_before(&last).take_while(|id| *id != first).count() + 1,
            )
            .unwrap()
    }

    fn list_events_before(&self, event: &Value) -> impl Iterator<Item = Value> {
        let page = |before: &Value| {
            let list = ["heartbeat", "events", "--limit", "1000", "--before", before.as_str()?];
            Some(
                self.0
                    .run_json(&list)
                    .as_array()?
                    .iter()
                    .map(|event| event["event_id"].clone())
                    .collect::<Vec<_>>(),
            )
        };
        iter::successors(page(event), move |ids| page(ids.last()?)).flatten()
    }
}

/// Returns the CPU time of all threads of `pid`, with nanosecond resolution.
fn read_cpu_time(pid: u32) -> Duration {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let stats =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
    stats.map(|stat| Duration::from_nanos(stat.split(' ').next().unwrap().parse().unwrap())).sum()
}
