//! Leases of scripts that claim tasks with `task next`.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use midwatch_api::ops::Operation;
use midwatch_api::task::ops::{
    ClaimNext, CompleteRun, ImportTasks, LeaseRef, ListTasks, NewTask, ReadTaskLog,
};
use midwatch_api::task::{TaskEvent, TaskStatus};
use midwatch_api::{Code, IdempotencyKey, Seq};
use midwatch_client::Client;
use midwatch_testkit::{FinishedCommand, TestEnv, wait_until};
use serde_json::{Value, json};

use super::claimed_task::ClaimedTask;
use super::{BLOCKING_COMMAND, TaskCommands, create_repository, expect_str};
use crate::create_env;

fn claim_next(env: &TestEnv, options: &[&str]) -> Value {
    env.run_json(&[&["task", "next"], options].concat())
}

/// Runs `task {subcommand}` with the run id and the token of `claim`.
fn run_lease_command(
    env: &TestEnv,
    subcommand: &str,
    claim: &Value,
    options: &[&str],
) -> FinishedCommand {
    let arguments =
        [subcommand, expect_str(&claim["run_id"]), "--token", expect_str(&claim["token"])];
    env.run_task_command(&[&arguments, options].concat())
}

#[test]
fn tasks_are_claimed_by_priority_and_then_by_age() {
    let env = create_env();
    for (title, priority) in [("d", "low"), ("b", "medium"), ("a", "urgent"), ("c", "medium")] {
        let scope = if title == "c" { "--global" } else { "--allow-empty" };
        env.add_task(&[title, "--unassigned", "--priority", priority, scope]);
    }
    env.run_shell("mkdir ../other && cd ../other && midwatch task add e --unassigned");
    let titles: String =
        (0..4).map(|_| expect_str(&claim_next(&env, &[])["title"]).to_owned()).collect();
    assert_eq!(titles, "abcd");
    env.run_task_command(&["next"]).assert_exit_code(3);
    assert_eq!(claim_next(&env, &["--anywhere"])["title"], "e");
}

#[test]
fn each_invalid_lease_state_has_its_own_error_code() {
    let env = create_env();
    let id = env.add_task(&["a", "--unassigned"]);
    let expired = claim_next(&env, &["--lease", "1ms"]);
    env.wait_for_reason(&id, "someone to claim it");
    let released = claim_next(&env, &[]);
    run_lease_command(&env, "release", &released, &[]).assert_exit_code(0);
    run_lease_command(&env, "renew", &released, &[])
        .assert_exit_code(1)
        .assert_stderr_contains("[not_claimed]");

    let current = claim_next(&env, &[]);
    assert_eq!(current["run_id"], expired["run_id"]);
    for subcommand in ["renew", "complete", "fail", "release"] {
        run_lease_command(&env, subcommand, &expired, &[])
            .assert_exit_code(1)
            .assert_stderr_contains("[lease_expired]");
        run_lease_command(&env, subcommand, &released, &[])
            .assert_exit_code(1)
            .assert_stderr_contains("[not_holder]");
    }
    env.run_task_command(&["renew", &format!("{id}.9"), "--token", "x"])
        .assert_exit_code(2)
        .assert_stderr_contains("[unknown_id]");
    run_lease_command(&env, "renew", &current, &["--lease", "25h"])
        .assert_exit_code(2)
        .assert_stderr_contains("at most 24h");
    run_lease_command(&env, "complete", &current, &[]).assert_exit_code(0);
    run_lease_command(&env, "complete", &current, &[])
        .assert_exit_code(1)
        .assert_stderr_contains("[run_finished]");
    assert_eq!(env.show_task(&id)["failures"], 1, "an expiry is an attempt, and a release is not");
    env.run_shell(&format!("! grep -rq {} ../home", expect_str(&current["token"])));
}

#[test]
fn expired_lease_fails_the_task_across_a_daemon_restart() {
    let env = create_env();
    let id = env.add_task(&["a", "--unassigned", "--max-attempts", "1"]);
    claim_next(&env, &["--lease", "10m"]);
    let killed = env.ensure_daemon();
    killed.kill();
    wait_until("a new daemon", || (env.ensure_daemon() != killed).then_some(()));
    // A running daemon would extend the lease by the jump of the clock.
    env.run_cli(&["daemon", "stop"]).assert_exit_code(0);
    env.set_clock_offset(Duration::from_mins(11));
    env.await_task(&id, 10);
    env.run_cli(&["inbox"]).assert_stdout_contains("let the lease expire");
}

#[test]
fn complete_runs_the_check_and_a_failed_check_keeps_the_lease() {
    let env = create_repository();
    let id = env.add_task(&["a", "--unassigned", "--verify", "echo looking; test -e done"]);
    let first = claim_next(&env, &[]);
    run_lease_command(&env, "complete", &first, &[])
        .assert_exit_code(10)
        .assert_stderr_contains("looking");
    run_lease_command(&env, "fail", &first, &["--reason", "too hard"]).assert_exit_code(0);

    let second = claim_next(&env, &[]);
    assert!(expect_str(&second["prompt"]).contains("The last attempt failed: too hard"));
    std::fs::write(format!("{}/done", expect_str(&second["folder"])), "").unwrap();
    run_lease_command(&env, "complete", &second, &[])
        .assert_exit_code(0)
        .assert_stdout_contains("fixed");
    let commit = expect_str(&env.show_task(&id)["result"]["commit"]).to_owned();
    assert_eq!(env.run_shell(&format!("git diff --name-only main {commit}")), "done\n");
}

/// Repeats `request` until a daemon replies. The reaper restarts a killed daemon.
fn call_with_retry<O: Operation>(env: &TestEnv, request: &O) -> O::Reply {
    wait_until("a daemon", || {
        match Client::connect(&env.path("../home/run/daemon.sock")).ok()?.call(request) {
            Err(error) if error.code == Code::DaemonUnreachable => None,
            reply => Some(reply.unwrap()),
        }
    })
}

#[test]
fn sixteen_clients_complete_a_thousand_tasks_exactly_once_across_daemon_crashes() {
    const TASK_COUNT: usize = 1000;
    let (env, completed_count) = (create_env(), AtomicUsize::new(0));
    let mut daemon = env.ensure_daemon();
    let task = |n| NewTask { title: format!("job {n}"), unassigned: true, ..NewTask::default() };
    let tasks = (0..TASK_COUNT).map(task).collect();
    call_with_retry(&env, &ImportTasks { tasks, dry_run: false, environment: <_>::default() });

    let run_client = || {
        let mut claimed_ids = Vec::new();
        let new_claim_request =
            || ClaimNext { key: Some(IdempotencyKey::random()), ..ClaimNext::default() };
        while let Some(claim) = call_with_retry(&env, &new_claim_request()) {
            let lease = LeaseRef {
                run: claim.run_id,
                token: claim.token,
                key: Some(IdempotencyKey::random()),
            };
            call_with_retry(&env, &CompleteRun { lease_ref: lease, summary: String::new() });
            claimed_ids.push(claim.task_id);
            completed_count.fetch_add(1, Ordering::Relaxed);
        }
        claimed_ids
    };
    let completed_ids: Vec<_> = thread::scope(|scope| {
        let clients: Vec<_> = (0..16).map(|_| scope.spawn(run_client)).collect();
        for threshold in (50..TASK_COUNT - 50).step_by(75) {
            wait_until("progress", || {
                (completed_count.load(Ordering::Relaxed) >= threshold).then_some(())
            });
            daemon.kill();
            daemon = wait_until("a new daemon", || {
                Some(env.ensure_daemon()).filter(|current| *current != daemon)
            });
        }
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
    });
    assert_eq!(
        (completed_ids.len(), BTreeSet::from_iter(&completed_ids).len()),
        (TASK_COUNT, TASK_COUNT)
    );

    let listed_tasks = call_with_retry(
        &env,
        &ListTasks {
            page: midwatch_api::page::PageRequest::with_limit(1000),
            ..ListTasks::default()
        },
    );
    assert_eq!(listed_tasks.len(), TASK_COUNT);
    for task in listed_tasks {
        assert_eq!((task.status, task.failure_count), (TaskStatus::Completed, 0));
        let client = Client::connect(&env.path("../home/run/daemon.sock")).unwrap();
        let log = client.stream(&ReadTaskLog { task: task.id, after: Seq(0), follow: false });
        let is_claim_or_end = |event: &TaskEvent| {
            matches!(event, TaskEvent::RunClaimed { .. } | TaskEvent::RunCompleted { .. })
        };
        assert_eq!(
            log.unwrap().map(|record| record.unwrap().event).filter(is_claim_or_end).count(),
            2
        );
    }
}

#[test]
fn edit_while_the_check_is_queued_is_neither_checked_nor_committed() {
    let env = create_repository();
    let slow = ClaimedTask::new(&env, &["--verify", BLOCKING_COMMAND, "--allow-empty"]);
    let claimed = ClaimedTask::new(&env, &["--verify", "grep good file"]);
    let first = env.spawn_cli(&slow.get_complete_arguments());
    env.wait_for_file("../user/begun");
    claimed.run_in_worktree("echo good > file");
    let second = env.spawn_cli(&claimed.get_complete_arguments());
    env.wait_for_reason(&claimed.id, "waits for another check");
    claimed.run_in_worktree("echo bad > file");
    env.write_file("../user/go", "");
    first.wait_for_exit().assert_exit_code(0);
    second.wait_for_exit().assert_exit_code(0);
    env.run_task_command(&["diff", &claimed.id]).assert_stdout_contains("+good");
    assert_eq!(claimed.run_in_worktree("cat file"), "bad\n");
}

#[test]
fn claiming_script_cannot_complete_work_that_depends_on_ignored_files() {
    let env = create_repository();
    let claimed = ClaimedTask::new(&env, &["--verify", "test -e built"]);
    claimed.run_in_worktree("echo built > .gitignore; touch built");
    claimed
        .complete()
        .assert_exit_code(10)
        .assert_stderr_contains("without these files that git ignores: built");
    claimed.run_in_worktree("rm .gitignore");
    claimed.complete().assert_exit_code(0);
}

#[test]
fn lease_is_suspended_during_a_check_that_survives_its_caller_and_the_daemon() {
    let env = create_repository();
    let claimed = ClaimedTask::new(&env, &["--verify", &format!("{BLOCKING_COMMAND}; false")]);
    let get_lease = || env.show_task(&claimed.id)["runs"][0]["lease_until"].clone();
    let complete_command = env.spawn_cli(&claimed.get_complete_arguments());
    env.wait_for_file("../user/begun");
    assert_eq!(get_lease(), json!(null));
    complete_command.process_id().kill();
    env.ensure_daemon().kill();
    env.write_file("../user/go", "");
    let lease = wait_until("the lease to resume", || get_lease().as_str()?.parse().ok());
    assert!(midwatch_api::clock::now().duration_until(lease).as_mins() < 5);
    assert_eq!(env.read_events(&claimed.id, "run.rejected").len(), 1);
}
