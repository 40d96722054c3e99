//! Tasks and schedules survive the loss of either the database or its journal.

use midwatch_testkit::{ActiveWorkFixture, TestEnv};
use serde_json::{Value, json};

use super::{JOURNAL, corrupt_page, list_leaf_pages, read_inbox_summaries, stop_and_open_database};
use crate::create_env;

const SCRIPT: &str = "[[reply]]
steps = [{ write = { path = 'file', text = 'text' } }, { spend = { tokens = 10, usd = 0.5 } }]";

const TASKS: [&str; 5] = ["unmerged", "leased", "queued", "dependent", "unapproved"];

/// Creates a home with each of [`TASKS`], a schedule, and another that was removed.
fn create_home() -> TestEnv {
    let env = create_env();
    env.write_config_file("tasks.min_free_mb = 0");
    env.write_file("../script.toml", SCRIPT);
    env.write_file("../user/.gitconfig", "[user]\nname = User\nemail = user@example.com\n");
    env.run_shell("git init -q -b main && git commit -q --allow-empty -m first");
    env.run_shell(
        "set -e
         midwatch task add Write --name unmerged --verify 'test -s file' \
             --agent scripted --script ../script.toml --permissions approve-all
         midwatch await unmerged
         midwatch task add Lease --name leased --unassigned
         midwatch task next --lease 24h
         midwatch task add Queue --name queued --unassigned
         midwatch task add Depend --name dependent --unassigned --after queued
         midwatch task add Approve --name unapproved --unassigned --needs-approval
         midwatch schedule add @yearly Keep --name kept --unassigned
         midwatch schedule add @yearly Remove --name removed --unassigned
         midwatch schedule rm removed",
    );
    env
}

/// Returns everything that the CLI reports about the tasks and schedules.
fn read_state(env: &TestEnv) -> Value {
    let read_events =
        |task| env.run_cli(&["logs", task, "--json"]).assert_exit_code(0).parse_json_lines();
    let mut items = env.run_json(&["inbox"]);
    items.as_array_mut().unwrap().retain(|item| item["kind"] == "task");
    json!({
        "tasks": TASKS.map(|task| env.run_json(&["task", "show", task])),
        "events": TASKS.map(read_events),
        "schedules": env.run_json(&["schedule", "ls"]),
        "usage": env.run_json(&["usage", "--by", "task"]),
        "items": items,
    })
}

fn delete_database(env: &TestEnv) {
    env.run_cli(&["daemon", "stop"]).assert_exit_code(0);
    env.run_shell("rm ../home/midwatch.db*");
}

#[test]
fn repair_restores_tasks_and_schedules_whichever_table_is_corrupt() {
    let env = create_home();
    let expected = read_state(&env);
    for table in [
        "tasks",
        "task_events",
        "schedules",
        "turn_usage",
        "journal_state",
        "inbox",
        "sqlite_schema",
    ] {
        let page = list_leaf_pages(&stop_and_open_database(&env), table)[0];
        corrupt_page(&env, page);
        let incomplete = env.run_json(&["daemon", "repair"])["incomplete"].clone();
        assert!(!incomplete.as_array().unwrap().contains(&json!("tasks")), "{table}");
        assert_eq!(read_state(&env), expected, "{table}");
    }
}

#[test]
fn deleted_database_is_restored_from_the_journal_and_its_tasks_continue() {
    let env = create_home();
    let expected = read_state(&env);
    delete_database(&env);
    assert_eq!(read_state(&env), expected);
    let notice = read_inbox_summaries(&env);
    assert!(notice.contains("5 tasks and 1 schedule") && !notice.contains("journal"), "{notice}");

    env.run_cli(&["task", "merge", "unmerged"]).assert_exit_code(0);
    assert_eq!(env.read_file("file").unwrap(), "text");
    env.run_cli(&["task", "cancel", "queued"]).assert_exit_code(0);
    assert_ne!(env.run_json(&["task", "show", "dependent"]), expected["tasks"][3]);
}

#[test]
fn running_task_completes_after_the_database_is_deleted() {
    let fixture = ActiveWorkFixture::new(create_env());
    delete_database(&fixture);
    fixture.ensure_daemon();
    fixture.assert_runs_complete(&["s", "w", "t"]);
}

#[test]
fn outdated_database_catches_up_with_the_journal() {
    let env = create_env();
    env.ensure_daemon();
    drop(stop_and_open_database(&env));
    env.run_shell("cp ../home/midwatch.db ../outdated.db");
    env.run_cli(&["task", "add", "Stay", "--name", "late", "--unassigned"]).assert_exit_code(0);
    delete_database(&env);
    env.run_shell("cp ../outdated.db ../home/midwatch.db");
    env.run_cli(&["task", "show", "late"]).assert_exit_code(0);
}

#[test]
fn corrupt_journal_loses_nothing_and_is_rewritten() {
    let env = create_home();
    let expected = read_state(&env);
    for damage in ["rm $1", "head -c 3000 $1 > ../cut; mv ../cut $1", "sed -i 1d $1", ": > $1"] {
        env.run_cli(&["daemon", "stop"]).assert_exit_code(0);
        env.run_shell(&format!("set -- {JOURNAL}; {damage}"));
        assert_eq!(read_state(&env), expected, "{damage}");
        delete_database(&env);
        assert_eq!(read_state(&env), expected, "{damage}");
    }
}

#[test]
fn journal_deleted_while_the_daemon_runs_is_rewritten() {
    let env = create_env();
    env.run_cli(&["task", "add", "Stay", "--name", "early", "--unassigned"]).assert_exit_code(0);
    env.run_shell(&format!("rm {JOURNAL}"));
    delete_database(&env);
    env.run_cli(&["task", "show", "early"]).assert_exit_code(0);
}

#[test]
fn doctor_reports_a_corrupt_journal_and_repair_rewrites_it() {
    let env = create_env();
    env.run_cli(&["task", "add", "Stay", "--name", "kept", "--unassigned"]).assert_exit_code(0);
    env.run_cli(&["daemon", "stop"]).assert_exit_code(0);
    env.run_shell(&format!("sed -i s/Stay/Gone/ {JOURNAL}"));
    env.run_cli(&["doctor"])
        .assert_exit_code(1)
        .assert_stdout_contains("midwatch.journal.jsonl is damaged");
    env.run_cli(&["daemon", "repair"])
        .assert_exit_code(0)
        .assert_stdout_contains("Every row was saved");
    env.run_cli(&["doctor"]).assert_stdout_contains("no damage");
    assert_eq!(env.run_json(&["task", "show", "kept"])["title"], "Stay");
}
