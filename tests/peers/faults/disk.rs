//! A disk that is full or read-only.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use midwatch_testkit::{ActiveWorkFixture, TestEnv, wait_until};
use serde_json::json;

use super::{mount, with_mount_namespace};

const FULL: &str = "No space left on device";
const READ_ONLY: &str = "Read-only file system";

/// A small tmpfs mounted on the home of a `TestEnv`. It must be dropped after the `TestEnv`.
struct Disk(PathBuf);

impl Disk {
    fn mount_on_home(test_env: &TestEnv) -> Self {
        let home = test_env.path("../home");
        mount(&["-t", "tmpfs", "-o", "size=24m,mode=700", "tmpfs", home.to_str().unwrap()]);
        Self(home)
    }

    fn fill(&self) {
        let error = fs::write(self.0.join("filler"), vec![0; 25 << 20]).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::StorageFull);
    }

    fn free(&self) {
        fs::remove_file(self.0.join("filler")).unwrap();
    }

    /// Bind-mounts the home read-only. Open files stay writable; Linux refuses a read-only remount
    /// while any are open.
    fn make_read_only(&self) {
        let home = self.0.to_str().unwrap();
        mount(&["--bind", "-o", "ro", home, home]);
    }

    fn unmount(&self) -> bool {
        Command::new("umount").arg("--lazy").arg(&self.0).output().unwrap().status.success()
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        while self.unmount() {}
        let _ = fs::remove_dir_all(self.0.parent().unwrap());
    }
}

#[track_caller]
fn assert_none_done(test_env: &TestEnv, runs: &[&str]) {
    for run in runs {
        assert_eq!(test_env.run_json(&["status", run])["status"], "running", "{run}");
    }
}

#[test]
fn full_disk_is_reported_and_all_work_resumes_when_space_is_freed() {
    with_mount_namespace(|test_env| {
        let disk = Disk::mount_on_home(&test_env);
        let active_work = ActiveWorkFixture::new(test_env);
        active_work.open_heartbeat_session("1s");
        active_work
            .write_config_with_defaults("[[hooks]]\non = 'inbox.added'\nrun = 'cat >> $HOME/told'");
        active_work
            .run_cli(&["schedule", "add", "* * * * * *", "Tick", "--unassigned", "--draft"])
            .assert_exit_code(0);
        let mut waiting = active_work.spawn_cli(&["await", "s"]);

        disk.fill();
        active_work.release_work();
        let item = active_work.wait_for_inbox_item(FULL);
        waiting.wait_for_output(FULL);
        assert!(active_work.wait_for_file("../user/told").contains(FULL));
        assert_none_done(&active_work, &["s", "w", "t"]);
        active_work
            .run_cli(&["answer", item["id"].as_str().unwrap(), "dismiss"])
            .assert_exit_code(2)
            .assert_stderr_contains("closes when the storage error is resolved");
        for command in [&["run"][..], &["task", "add"], &["worker", "create"]] {
            let options = ["Late", "--agent", "scripted", "--name", "late"];
            active_work
                .run_cli(&[command, &options].concat())
                .assert_exit_code(1)
                .assert_stderr_contains("space");
        }
        active_work.run_cli(&["doctor"]).assert_exit_code(1).assert_stdout_contains(FULL);

        let history = || active_work.run_json(&["schedule", "ls"])[0]["history"].clone();
        let (woken, fired) = (active_work.count_lines("woken"), history());
        disk.free();
        active_work.assert_runs_complete(&["s", "w", "t"]);
        waiting.wait_for_exit().assert_exit_code(0);
        active_work.wait_for_lines("woken", woken + 2);
        wait_until("the schedule", || (history() != fired).then_some(()));
        wait_until("the item to close", || {
            (active_work.run_json(&["inbox"]) == json!([])).then_some(())
        });
        assert_eq!(active_work.run_json(&["task", "show", "t"])["failures"], 0);
        active_work.run_cli(&["status", "late"]).assert_exit_code(2);
        assert_eq!(fs::read_dir(active_work.path("../home/sessions")).unwrap().count(), 5);
    });
}

#[test]
fn daemon_crash_on_a_full_disk_loses_no_work() {
    with_mount_namespace(|test_env| {
        let disk = Disk::mount_on_home(&test_env);
        let active_work = ActiveWorkFixture::new(test_env);
        disk.fill();
        active_work.release_work();
        active_work.ensure_daemon().kill();
        active_work.wait_for_inbox_item(FULL);
        assert_none_done(&active_work, &["s", "w", "t"]);
        disk.free();
        active_work.assert_runs_complete(&["s", "w", "t"]);
    });
}

#[test]
fn full_or_read_only_home_at_startup_is_reported_and_recovers() {
    with_mount_namespace(|test_env| {
        let (disk, test_env) = (Disk::mount_on_home(&test_env), test_env);
        let run = || test_env.run_cli(&["run", "Hello", "--agent", "scripted"]);
        // The first iteration covers a new home, and the second an existing one.
        for _ in 0..2 {
            disk.make_read_only();
            run()
                .assert_exit_code(1)
                .assert_stderr_contains(READ_ONLY)
                .assert_stderr_contains(disk.0.to_str().unwrap());
            disk.unmount();
            test_env.run_shell("rm -f ../home/midwatch.db-shm");
            disk.fill();
            run()
                .assert_exit_code(1)
                .assert_stderr_contains(FULL)
                .assert_stderr_contains(disk.0.to_str().unwrap());
            disk.free();
            run().assert_exit_code(0);
            test_env.run_cli(&["daemon", "stop"]).assert_exit_code(0);
        }
        assert_eq!(test_env.run_json(&["ls"]).as_array().unwrap().len(), 2);
    });
}

#[test]
fn read_only_home_does_not_consume_task_attempts() {
    with_mount_namespace(|test_env| {
        let disk = Disk::mount_on_home(&test_env);
        let active_work = ActiveWorkFixture::new(test_env);
        let add = ["task", "add", "Hello", "--name", "next", "--agent", "scripted", "--after", "t"];
        active_work
            .run_cli(&[&add[..], &["--allow-empty", "--max-attempts", "1"]].concat())
            .assert_exit_code(0);

        disk.make_read_only();
        active_work.release_work();
        active_work.wait_for_inbox_item(READ_ONLY);
        active_work
            .run_cli(&["run", "Hello", "--agent", "scripted"])
            .assert_exit_code(1)
            .assert_stderr_contains(READ_ONLY);
        assert_ne!(active_work.run_json(&["status", "next"])["status"], "done");

        disk.unmount();
        active_work.assert_runs_complete(&["s", "w", "t", "next"]);
    });
}

#[test]
fn attended_workflow_waits_for_disk_space_and_repeats_no_step() {
    with_mount_namespace(|test_env| {
        let (disk, test_env) = (Disk::mount_on_home(&test_env), test_env);
        test_env.write_file("flow/workflow.toml", "run = ['sh', 'main.sh']");
        test_env.write_file(
            "flow/main.sh",
            "midwatch step run big 'echo x >> ran; until [ -e go ]; do sleep 0.05; done; seq 300000' |
             tail -n 1 > last",
        );
        let mut run =
            test_env.spawn_cli(&["workflow", "run", "flow", "--runs-dir", "../home/runs"]);
        test_env.wait_for_file("ran");
        disk.fill();
        test_env.write_file("go", "");
        run.wait_for_output(FULL);
        disk.free();
        run.wait_for_exit().assert_exit_code(0);
        assert_eq!(
            [test_env.wait_for_file("ran"), test_env.wait_for_file("flow/last")],
            ["x", "300000"]
        );
    });
}
