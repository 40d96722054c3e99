//! Wall-clock jumps and system suspend. libfaketime sets the wall clock of the test's processes,
//! and does not change their monotonic clock.

use std::cell::Cell;
use std::fs;
use std::path::PathBuf;

use jiff::{SignedDuration, Timestamp};
use midwatch_testkit::{ActiveWorkFixture, TestEnv, wait_until};
use serde_json::{Value, json};

use super::{mount, with_mount_namespace};

const MINUTE: SignedDuration = SignedDuration::from_mins(1);
const HOUR: SignedDuration = SignedDuration::from_hours(1);
const DAY: SignedDuration = SignedDuration::from_hours(24);
const YEAR: SignedDuration = SignedDuration::from_hours(24 * 365);

struct FakeClock {
    file: PathBuf,
    offset: Cell<SignedDuration>,
}

impl FakeClock {
    fn install(test_env: &mut TestEnv) -> Self {
        // Without shared memory, the library takes no lock that a killed process could keep.
        mount(&["-t", "tmpfs", "-o", "ro", "tmpfs", "/dev/shm"]);
        let library =
            format!("/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH);
        assert!(fs::exists(&library).unwrap(), "install libfaketime");
        let clock = Self { file: test_env.path("../clock"), offset: Cell::default() };
        clock.jump(SignedDuration::ZERO);
        let mut variables = vec![
            ("LD_PRELOAD", library),
            ("FAKETIME_TIMESTAMP_FILE", clock.file.display().to_string()),
        ];
        let switches = ["FAKETIME_NO_CACHE", "FAKETIME_DONT_FAKE_MONOTONIC", "NO_FAKE_STAT"];
        variables.extend(switches.map(|switch| (switch, "1".to_owned())));
        // A new daemon gets the environment of existing work from a login shell.
        let profile: Vec<_> =
            variables.iter().map(|(name, value)| format!("{name}={value}")).collect();
        test_env.install_program(
            "login-shell",
            &format!(r#"shift; {} exec sh "$@""#, profile.join(" ")),
        );
        for (name, value) in variables {
            test_env.set_variable(name, value);
        }
        clock
    }

    fn jump(&self, delta: SignedDuration) {
        self.offset.set(self.offset.get() + delta);
        let next = self.file.with_extension("next");
        fs::write(&next, format!("{:+}\n", self.offset.get().as_secs())).unwrap();
        fs::rename(next, &self.file).unwrap();
    }

    /// Simulates a suspend: stops every process that reads this clock, advances it by `time`, and
    /// resumes them.
    fn suspend(&self, time: SignedDuration) {
        let signal = |name| {
            let script = r#"grep -ls "$0" /proc/[0-9]*/environ | cut -d/ -f3 | xargs kill -s "$1""#;
            let mut shell = std::process::Command::new("sh");
            shell.args(["-c", script]).arg(&self.file).arg(name).output().unwrap();
        };
        signal("STOP");
        self.jump(time);
        signal("CONT");
    }

    /// Asserts that `time` is between now and `limit` from now, with a tolerance of one minute.
    #[track_caller]
    fn assert_within(&self, time: &Value, limit: SignedDuration) {
        let remaining = self.duration_until(time);
        assert!(remaining > -MINUTE && remaining <= limit + MINUTE, "{time} is {remaining:#} away");
    }

    fn duration_until(&self, time: &Value) -> SignedDuration {
        let time: Timestamp = time.as_str().unwrap().parse().unwrap();
        time.duration_since(midwatch_api::clock::now() + self.offset.get())
    }
}

/// Active work, plus one timer of each kind: backoff, lease, schedule, sleep, usage limit and wake.
struct TimerFixture {
    active_work: ActiveWorkFixture,
    claim: Value,
}

impl TimerFixture {
    fn start(test_env: TestEnv) -> Self {
        let active_work = ActiveWorkFixture::new(test_env);
        active_work.open_heartbeat_session("1h");
        active_work.write_config_with_defaults("tasks.backoff = '1h'");
        let claim = |name| {
            active_work
                .run_cli(&["task", "add", name, "--name", name, "--unassigned", "--global"])
                .assert_exit_code(0);
            active_work.run_json(&["task", "next", "--lease", "1h"])
        };
        let act_successfully =
            |verb, claim: &Value| run_lease_action(&active_work, verb, claim).assert_exit_code(0);
        act_successfully("fail", &claim("backoff"));
        let claim = claim("leased");

        // The schedule is due in half an hour, so that it fires only after a clock jump.
        let cron = (midwatch_api::clock::now() + MINUTE * 30).strftime("%-M * * * *").to_string();
        active_work
            .run_cli(&["schedule", "add", &cron, "Tick", "--tz", "UTC", "--unassigned", "--draft"])
            .assert_exit_code(0);
        active_work
            .write_file("../nap/workflow.toml", "run = ['midwatch', 'step', 'sleep', 'nap', '1h']");
        active_work
            .run_cli(&["workflow", "run", "../nap", "--agent", "scripted", "--name", "nap", "-d"])
            .assert_exit_code(0);
        active_work.write_file(
            "../limited.toml",
            "[[reply]]\ntimes = 1\nsteps = [{ fail = 'Usage limit reached. Try again in 1h.' }]",
        );
        active_work.write_config_with_defaults("tasks.backoff = '1h'\nproviders.other.command = ['midwatch', 'scripted-agent', '../limited.toml']");
        active_work
            .run_cli(&["run", "Hello", "--agent", "other", "--name", "held", "--detach"])
            .assert_exit_code(0);
        for run in ["nap", "held"] {
            wait_until(run, || {
                (active_work.run_json(&["status", run])["status"] == "waiting").then_some(())
            });
        }
        Self { active_work, claim }
    }

    fn get_last_run(&self, task: &str) -> Value {
        self.active_work.run_json(&["task", "show", task])["runs"]
            .as_array()
            .unwrap()
            .last()
            .unwrap()
            .clone()
    }

    fn count_firings(&self) -> usize {
        self.active_work.run_json(&["schedule", "ls"])[0]["history"].as_array().unwrap().len()
    }

    /// Asserts that every timer that was due within an hour fires once, and that the lease has not
    /// expired.
    #[track_caller]
    fn assert_all_timers_fired(&self, clock: &FakeClock) {
        let Self { active_work, claim } = self;
        run_lease_action(active_work, "renew", claim).assert_exit_code(0);
        active_work.run_cli(&["await", "nap"]).assert_exit_code(0);
        active_work.run_cli(&["await", "held", "--until", "done"]).assert_exit_code(0);
        wait_until("the backoff", || {
            self.get_last_run("backoff")["not_before"].is_null().then_some(())
        });
        wait_until("the schedule", || (self.count_firings() > 0).then_some(()));
        active_work.wait_for_lines("woken", 1);
        active_work.assert_runs_complete(&["s", "w", "t"]);
        assert_eq!([self.count_firings(), active_work.count_lines("woken")], [1, 1]);
        clock.assert_within(&active_work.run_json(&["schedule", "ls"])[0]["next_at"], HOUR);
    }

    #[track_caller]
    fn assert_timers_rescheduled(&self, clock: &FakeClock) {
        let active_work = &self.active_work;
        clock.assert_within(&self.get_last_run("leased")["lease_until"], HOUR);
        clock.assert_within(&self.get_last_run("backoff")["not_before"], HOUR);
        clock.assert_within(&active_work.run_json(&["schedule", "ls"])[0]["next_at"], HOUR);
        clock.assert_within(
            &active_work.run_json(&["heartbeat", "status", "watch"])["next_wake_at"],
            HOUR,
        );
        wait_until("the sleep step to restart", || {
            let nap = active_work.run_json(&["status", "nap"]);
            (nap["status"] == "waiting" && clock.duration_until(&nap["open"][0]["due"]) <= HOUR)
                .then_some(())
        });
        active_work.run_cli(&["await", "held", "--until", "done"]).assert_exit_code(0);
        assert_eq!([self.count_firings(), active_work.count_lines("woken")], [0, 0]);
    }
}

fn run_lease_action(
    test_env: &TestEnv,
    verb: &str,
    claim: &Value,
) -> midwatch_testkit::FinishedCommand {
    let [run, token] = ["run_id", "token"].map(|field| claim[field].as_str().unwrap());
    test_env.run_cli(&["task", verb, run, "--token", token])
}

#[test]
fn suspend_keeps_turns_and_leases_and_fires_due_timers_once() {
    with_mount_namespace(|mut test_env| {
        let clock = FakeClock::install(&mut test_env);
        let timers = TimerFixture::start(test_env);
        clock.suspend(HOUR * 8);
        timers.assert_all_timers_fired(&clock);
    });
}

#[test]
fn backward_clock_jump_reschedules_timers() {
    with_mount_namespace(|mut test_env| {
        let clock = FakeClock::install(&mut test_env);
        let timers = TimerFixture::start(test_env);
        clock.jump(-YEAR);
        timers.assert_timers_rescheduled(&clock);
        clock.jump(YEAR * 5);
        timers.assert_all_timers_fired(&clock);
    });
}

#[test]
fn backward_clock_jump_while_daemon_is_stopped_reschedules_timers() {
    with_mount_namespace(|mut test_env| {
        let clock = FakeClock::install(&mut test_env);
        let timers = TimerFixture::start(test_env);
        timers.active_work.run_cli(&["daemon", "stop"]).assert_exit_code(0);
        clock.jump(-YEAR);
        timers.assert_timers_rescheduled(&clock);
    });
}

#[test]
fn small_backward_clock_jump_does_not_fire_a_schedule_twice() {
    with_mount_namespace(|mut test_env| {
        let clock = FakeClock::install(&mut test_env);
        let cron = (midwatch_api::clock::now() + MINUTE * 30).strftime("%-M %-H * * *").to_string();
        test_env
            .run_cli(&["schedule", "add", &cron, "Tick", "--tz", "UTC", "--unassigned"])
            .assert_exit_code(0);
        let schedule = || test_env.run_json(&["schedule", "ls"])[0].clone();
        clock.jump(HOUR);
        let fired_schedule = wait_until("a task", || {
            Some(schedule()).filter(|schedule| schedule["history"] != json!([]))
        });
        clock.jump(-HOUR);
        assert_eq!(schedule(), fired_schedule);
    });
}

#[test]
fn forward_clock_jump_defers_garbage_collection_for_a_month() {
    with_mount_namespace(|mut test_env| {
        let clock = FakeClock::install(&mut test_env);
        test_env.write_file(
            "../home/agents/watch/AGENT.md",
            "---\nprovider: scripted\n---\nKeep watch.",
        );
        test_env.run_cli(&["run", "Hello", "--agent", "watch", "--name", "s"]).assert_exit_code(0);
        test_env.run_cli(&["heartbeat", "wake", "watch"]).assert_stdout_contains("HEARTBEAT.md");
        let decisions = || test_env.run_json(&["heartbeat", "events"]).as_array().unwrap().len();
        test_env.run_cli(&["stop", "s"]).assert_exit_code(0);
        let db = midwatch_store::Connection::open(test_env.path("../home/midwatch.db")).unwrap();
        let read_gc_history =
            || db.query_row("SELECT history FROM gc_state", [], |row| row.get::<_, String>(0));
        let run_gc_after = |time| {
            let before = read_gc_history().unwrap();
            clock.jump(time);
            test_env.run_cli(&["ls"]).assert_exit_code(0);
            wait_until("a GC run", || (read_gc_history().unwrap() != before).then_some(()));
        };

        run_gc_after(YEAR * 10);
        (0..2).for_each(|_| run_gc_after(DAY + MINUTE));
        assert_eq!(decisions(), 1);
        (0..25).for_each(|_| run_gc_after(DAY + MINUTE));
        wait_until("the decision to be deleted", || (decisions() == 0).then_some(()));
        test_env.run_cli(&["status", "s"]).assert_exit_code(0);
        (0..3).for_each(|_| run_gc_after(DAY + MINUTE));
        wait_until("the session to be deleted", || {
            (test_env.run_cli(&["status", "s"]).code == 2).then_some(())
        });
    });
}
