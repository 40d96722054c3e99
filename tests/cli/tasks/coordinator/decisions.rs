//! Each reason for starting or not starting a coordinator.

use midwatch_store::Connection;
use midwatch_testkit::{TestEnv, wait_until};

use super::{CoordinatorCommands, TaskCommands, create_coordinated_repository, expect_str};

/// Stops the daemon, executes `sql` and starts the daemon again, to simulate corruption or elapsed
/// time.
fn edit_database_offline(env: &TestEnv, sql: &str) {
    env.run_cli(&["daemon", "stop"]).assert_exit_code(0);
    let home = midwatch_config::Home::open(&env.path("../home")).unwrap();
    Connection::open(home.database_path()).unwrap().execute_batch(sql).unwrap();
    env.ensure_daemon();
}

#[test]
fn default_agent_runs_global_tasks_and_tasks_with_the_coordinator_disabled() {
    let env = create_coordinated_repository("");
    let global = env.add_coordinated_task(&["--global"]);
    assert_eq!(env.wait_for_decisions(&global, 1), ["task_run_enqueued global_scope"]);
    env.await_task(&global, 0);

    let config = env.read_file("../home/config.toml").unwrap();
    env.write_config_file(&format!(
        "{config}\nworkspaces.{:?}.coordinator.enabled = false",
        env.path("")
    ));
    let local = env.add_coordinated_task(&["--allow-empty"]);
    assert_eq!(env.wait_for_decisions(&local, 1), ["task_run_enqueued disabled"]);
    env.await_task(&local, 0);
    assert_eq!(env.list_active_sessions("coordinator"), [""; 0]);
}

#[test]
fn task_with_an_explicit_agent_or_unassigned_gets_no_coordinator_decision() {
    let env = create_coordinated_repository("");
    let ids =
        [env.add_task(&["anyone's", "--unassigned"]), env.add_agent_task("$ touch made", &[])];
    env.await_task(&ids[1], 0);
    assert!(ids.iter().all(|id| env.wait_for_decisions(id, 0).is_empty()));
    assert_eq!(env.list_active_sessions("coordinator"), [""; 0]);
}

#[test]
fn blocked_run_starts_no_coordinator_and_is_declined_after_cancellation() {
    let env = create_coordinated_repository("");
    let config = env.read_file("../home/config.toml").unwrap();
    env.write_config_file(&config.replace("min_free_mb = 0", "min_free_mb = 9000000000000"));
    let id = env.add_coordinated_task(&[]);
    env.wait_for_reason(&id, "of disk is free");
    env.run_task_command(&["cancel", &id]).assert_exit_code(0);
    assert_eq!(env.wait_for_decisions(&id, 1), ["task_run_enqueued non_executable_run"]);
    assert_eq!(env.list_active_sessions("coordinator"), [""; 0]);
}

#[test]
fn missing_workspace_gets_no_coordinator() {
    let env = create_coordinated_repository("");
    let add_command = "mkdir ../other && cd ../other && midwatch task add x --draft --max-attempts 1 && rm -r ../other";
    let id = env.run_shell(add_command);
    env.run_task_command(&["start", id.trim()]).assert_exit_code(0);
    assert_eq!(env.wait_for_decisions(id.trim(), 1), ["task_run_enqueued missing_workspace"]);
}

#[test]
fn restart_reuses_the_coordinator_and_declines_runs_with_corrupt_records() {
    let env = create_coordinated_repository("");
    let [intact, without_channel, mismatched] = [0; 3].map(|_| env.add_coordinated_task(&[]));
    env.wait_for_decisions(&mismatched, 1);
    let corruption_sql = format!(
        "DELETE FROM channels WHERE id = '#{without_channel}.1';
         UPDATE coordinator_decisions SET decision = NULL, run = '{intact}.7' WHERE task = '{mismatched}'"
    );
    edit_database_offline(&env, &corruption_sql);
    assert_eq!(
        env.wait_for_decisions(&intact, 2),
        ["task_run_enqueued bootstrap", "recovery existing_coordinator"]
    );
    assert_eq!(
        env.wait_for_decisions(&without_channel, 2)[1],
        "recovery missing_coordination_channel"
    );
    assert_eq!(env.wait_for_decisions(&mismatched, 1)[0], "task_run_enqueued task_run_mismatch");
    assert_eq!(env.list_active_sessions("coordinator").len(), 1);
}

#[test]
fn expired_coordinator_is_stopped_and_replaced() {
    let env = create_coordinated_repository("");
    let id = env.add_coordinated_task(&[]);
    let (first_id, mut coordinator) = env.wait_for_coordinator();
    let run = coordinator.claim_next_run();
    edit_database_offline(&env, "UPDATE timers SET due = 0 WHERE timer LIKE '%expiry%'");
    wait_until("the coordinator to stop", || {
        (!env.list_active_sessions("coordinator").contains(&first_id)).then_some(())
    });
    assert_eq!(env.wait_for_coordinator().1.claim_next_run(), run);
    assert_eq!(env.show_task(&id)["failures"], 0);
}

#[test]
fn failing_pre_spawn_hook_denies_the_coordinator_and_creates_an_inbox_item() {
    let env = create_coordinated_repository(
        "hooks = [{ on = 'coordinator.pre_spawn', run = 'cat > asked; test -e leave' }]",
    );
    let id = env.add_coordinated_task(&[]);
    let denied = env.await_task(&id, 20);
    assert_eq!(env.wait_for_decisions(&id, 1), ["task_run_enqueued denied"]);
    assert_eq!(
        (expect_str(&denied["runs"][0]["status"]), env.list_active_sessions("coordinator").len()),
        ("queued", 0)
    );
    assert!(env.read_file("../home/asked").unwrap().contains(&format!(r##""channel":"#{id}.1""##)));

    env.write_file("../home/leave", "");
    env.run_cli(&["answer", &env.get_only_inbox_id(), "start"]).assert_exit_code(0);
    assert_eq!(env.wait_for_decisions(&id, 2)[1], "task_run_enqueued bootstrap");
}

#[test]
fn coordinator_that_cannot_start_leaves_the_run_queued() {
    let env = create_coordinated_repository("coordinator.max_restarts = 1");
    env.write_config_file(
        &env.read_file("../home/config.toml").unwrap().replace("'boss'", "'nobody'"),
    );
    let id = env.add_coordinated_task(&[]);
    assert_eq!(env.await_task(&id, 20)["runs"][0]["status"], "queued");
    assert_eq!(
        env.wait_for_decisions(&id, 3)[..2],
        ["task_run_enqueued failed", "coordinator_stopped failed"]
    );
    env.run_task_command(&["show", &id]).assert_stdout_contains("there is no agent `nobody`");
}

#[test]
fn coordinator_ttl_out_of_range_is_rejected() {
    for ttl in ["59s", "25h"] {
        let env = create_coordinated_repository(&format!("coordinator.ttl = '{ttl}'"));
        env.run_task_command(&["add", "x"])
            .assert_exit_code(1)
            .assert_stderr_contains("from 1m to 24h");
    }
}
