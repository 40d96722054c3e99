//! Replacing the binary while work is active, and files written by a newer version.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use midwatch_store::Connection;
use midwatch_testkit::{ActiveWorkFixture, TestEnv};

use crate::{ScriptedSession, create_env, with_agent_script};

const BINARY_PATH: &str = env!("CARGO_BIN_EXE_midwatch");

/// Runs the shell command `installer` in the test's `bin` directory. `$1` is a copy of the binary,
/// made unique by appending `version`.
fn install_binary(env: &TestEnv, version: &str, installer: &str) {
    let copy = format!("cp {BINARY_PATH} ../{version} && echo {version} >> ../{version}");
    env.run_shell(&format!("cd ../bin && {copy} && set -- ../{version} && {installer}"));
}

fn assert_upgrade_preserves_work(installer: &str) {
    let env = create_env();
    install_binary(&env, "old", installer);
    let fixture = ActiveWorkFixture::new(env);
    let (old, workers) = (fixture.ensure_daemon(), fixture.run_json(&["worker", "ls"]));
    let mut waiting = fixture.spawn_cli(&["await", "s"]);
    waiting.wait_for_output("working");

    install_binary(&fixture, "new", installer);
    // The old client starts the next daemon.
    fixture.run_cli(&["daemon", "stop"]).assert_exit_code(0);
    let new = midwatch_testkit::wait_until("a new daemon", || {
        let status = fixture.run_cli(&["daemon", "status", "--json"]);
        (status.code == 0).then(|| status.parse_json()["pid"].clone())
    });
    assert!(!old.is_alive());
    if cfg!(target_os = "linux") {
        assert_eq!(fixture.run_shell(&format!("tail -c 4 /proc/{new}/exe")), "new\n");
    }
    assert_eq!(fixture.run_json(&["worker", "ls"]), workers);
    fixture.assert_runs_complete(&["s", "w", "t"]);
    waiting.wait_for_exit().assert_exit_code(0);
}

#[test]
fn new_daemon_adopts_active_work_after_the_binary_is_replaced() {
    assert_upgrade_preserves_work("mv $1 midwatch");
}

#[test]
fn new_daemon_adopts_active_work_after_the_symlink_moves_and_the_old_binary_is_removed() {
    assert_upgrade_preserves_work(
        "ln -s $1 next && mv next midwatch && { [ $1 = ../old ] || rm ../old; }",
    );
}

fn read_files_recursively(directory: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            files.extend(read_files_recursively(&path));
        } else {
            files.insert(path.clone(), fs::read(path).unwrap_or_default());
        }
    }
    files
}

#[track_caller]
fn assert_newer_format_rejected(env: &TestEnv, directory: &str, format: u32, commands: &[&[&str]]) {
    let before = read_files_recursively(&env.path(directory));
    for command in commands {
        let output = env.run_cli(command).assert_exit_code(1);
        // The diagnosis is the result of `doctor`, and an error of every other command.
        let message = if command[0] == "doctor" { output.stdout } else { output.stderr };
        assert!(message.contains("a newer version of Midwatch wrote"), "{command:?}: {message}");
        assert!(message.contains(&format!("format {format}")), "{command:?}: {message}");
        assert!(
            read_files_recursively(&env.path(directory)) == before,
            "{command:?} changed {directory}"
        );
    }
}

fn with_parked_session() -> TestEnv {
    let env = with_agent_script("");
    env.write_config_file("limits.idle = '0s'");
    env.run_session(&[]).assert_exit_code(0);
    env.wait_until_parked("s");
    env.run_cli(&["daemon", "stop"]).assert_exit_code(0);
    env
}

#[test]
fn database_of_a_newer_format_is_rejected_unmodified() {
    let env = with_parked_session();
    // The connection stays open, so that a write-ahead log exists, which must not be modified
    // either.
    let db = Connection::open(env.path("../home/midwatch.db")).unwrap();
    db.execute_batch("PRAGMA user_version = 4; PRAGMA wal_checkpoint; CREATE TABLE new (it)")
        .unwrap();
    assert_home_rejected(&env);
}

#[test]
fn journal_of_a_newer_format_is_rejected_unmodified() {
    let env = with_parked_session();
    env.run_shell(
        r#"cd ../home; rm midwatch.db*; printf '{"format":4}\n[1,' > midwatch.journal.jsonl"#,
    );
    assert_home_rejected(&env);
}

#[track_caller]
fn assert_home_rejected(env: &TestEnv) {
    env.run_shell("rm -r ../home/daemon.log ../home/daemon.key ../home/run/*");
    let commands: [&[&str]; 6] = [
        &["ls"],
        &crate::OPEN_SESSION_ARGS,
        &["daemon", "start"],
        &["daemon", "run"],
        &["daemon", "repair"],
        &["doctor"],
    ];
    assert_newer_format_rejected(env, "../home", 4, &commands);
}

#[test]
fn session_log_of_a_newer_format_is_rejected_unmodified() {
    let env = with_parked_session();
    // In a log of the current format, the incomplete last line would be removed as a torn write.
    env.run_shell(
        r#"cd ../home/sessions/*; sed -i 's/"format":1,"spec"/"format":2,"plan"/' log.jsonl
           printf '{"seq' >> log.jsonl"#,
    );
    assert_newer_format_rejected(
        &env,
        "../home/sessions",
        2,
        &[&["send", "s", "more"], &["stop", "s"]],
    );
}

#[test]
fn workflow_log_of_a_newer_format_is_rejected_unmodified() {
    let env = create_env();
    env.write_file("flow/workflow.toml", "run = ['midwatch', 'step', 'ask', 'q', 'Go?']");
    env.run_cli(&["workflow", "run", "flow"]).assert_exit_code(20);
    env.run_shell(
        r#"cd flow/.yield/runs; rm *.lock *.out; sed -i 's/"format":1/"format":2/' *.jsonl
           printf '{"seq' >> $(ls *.jsonl)"#,
    );
    let on_run = |verb| ["workflow", verb, "run_", "--skill", "flow"];
    let respond = [&on_run("respond")[..], &["--value", "yes"]].concat();
    let [resume, cancel, replay, pending] = ["continue", "cancel", "replay", "pending"].map(on_run);
    assert_newer_format_rejected(&env, "flow", 2, &[&respond, &resume, &cancel, &replay, &pending]);
    env.run_cli(&["workflow", "prune", "flow", "--older-than", "0s"])
        .assert_exit_code(0)
        .assert_stderr_contains("removed 0");
}
