//! Starting, stopping and restarting the daemon, and its handling of the home.

use std::collections::HashSet;

use midwatch_testkit::wait_until;

use crate::{ScriptedSession, create_env, with_agent_script, with_agent_steps};

#[test]
fn concurrent_starts_create_one_daemon() {
    let env = create_env();
    let calls: Vec<_> = (0..20).map(|_| env.spawn_cli(&["daemon", "start", "--json"])).collect();
    let pids: HashSet<_> = calls
        .into_iter()
        .map(|call| call.wait_for_exit().assert_exit_code(0).parse_json()["pid"].as_u64())
        .collect();
    assert_eq!(pids.len(), 1);
    assert_eq!(env.read_file("../home/daemon.log").unwrap().lines().count(), 1);
    env.run_cli(&["daemon", "run"]).assert_exit_code(1).assert_stderr_contains("daemon_running");
}

#[test]
fn reaper_restarts_a_crashed_daemon_but_not_a_stopped_one() {
    let env = create_env();
    env.run_cli(&["daemon", "status"]).assert_exit_code(1).assert_stderr_contains("not running");
    let first = env.ensure_daemon();
    first.kill();
    wait_until("a new daemon", || {
        let status = env.run_cli(&["daemon", "status", "--json"]);
        (status.code == 0 && status.parse_json()["pid"] != first.pid()).then_some(())
    });
    env.run_cli(&["daemon", "stop"]).assert_exit_code(0);
    env.run_cli(&["daemon", "stop"]).assert_exit_code(0).assert_stdout_contains("was not running");
}

#[test]
fn daemon_restart_does_not_interrupt_turns() {
    let env = with_agent_steps("{ say = 'begun' }, { wait_for = 'gate' }");
    let mut run = env.spawn_session(&[]);
    run.wait_for_output("begun");
    let before = env.ensure_daemon();
    env.run_cli(&["daemon", "restart"]).assert_exit_code(0);
    assert!(!before.is_alive());
    env.write_file("gate", "");
    run.wait_for_exit().assert_exit_code(0);
}

#[test]
fn home_path_too_long_for_a_socket_is_rejected_and_not_created() {
    let mut env = create_env();
    let home = env.path(&"long".repeat(30));
    env.set_variable("MIDWATCH_HOME", &home);
    env.run_cli(&["ls"])
        .assert_exit_code(1)
        .assert_stderr_contains("too long for a Unix socket")
        .assert_stderr_contains("MIDWATCH_HOME");
    assert!(!home.exists());
}

#[test]
fn corrupt_database_is_reported_and_not_modified() {
    let env = create_env();
    let garbage = "not a database ".repeat(100);
    env.write_file("../home/midwatch.db", &garbage);
    env.run_cli(&["ls"]).assert_exit_code(1).assert_stderr_contains("midwatch.db");
    assert_eq!(env.read_file("../home/midwatch.db").unwrap(), garbage);
}

#[test]
fn home_is_inaccessible_to_other_users() {
    let env = with_agent_script("");
    env.run_session(&[]).assert_exit_code(0);
    let open = env.run_shell(r"find ../home/* -prune \( -perm -004 -o -perm -040 -o -perm -001 \)");
    assert_eq!(open, "");
}

#[test]
fn invalid_config_is_reported_with_line_and_cause_and_does_not_affect_running_turns() {
    let env = with_agent_steps("{ wait_for = 'gate' }");
    env.run_session(&["--detach"]).assert_exit_code(0);
    for (config, expected) in [
        ("\n\ndefault_agent = claude", "config.toml:3: "),
        ("[limits]\nstal = '1m'", "config.toml:2: unknown field `stal`"),
        ("[limits]\r\nstall = 'soon'", "config.toml:2: `soon` is not a length of time"),
        ("[providers.mine]\ncommand = []", "config.toml:2: a command starts with"),
        ("[[hooks]]\non = 'inbox'\nrun = 'x'", "config.toml:2: unknown variant `inbox`"),
        ("[workspaces.app]", "config.toml:1: the workspace `app` must be an absolute path"),
    ] {
        env.write_config_file(config);
        env.run_session(&[]).assert_exit_code(1).assert_stderr_contains(expected);
        env.run_cli(&["send", "s", "x"]).assert_exit_code(1).assert_stderr_contains(expected);
        env.run_cli(&["doctor"]).assert_exit_code(1).assert_stdout_contains(expected);
    }
    env.write_file("gate", "");
    env.run_cli(&["await", "s"]).assert_exit_code(0);
}

#[test]
fn large_daemon_log_is_rotated() {
    let env = create_env();
    let old = "an old line\n".repeat(400_000);
    env.write_file("../home/daemon.log", &old);
    env.ensure_daemon();
    assert_eq!(env.read_file("../home/daemon.log.1").unwrap(), old);
    assert_eq!(env.read_file("../home/daemon.log").unwrap().lines().count(), 1);
}
