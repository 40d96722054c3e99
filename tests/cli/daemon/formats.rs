//! Compatibility with a home of each released format, as recorded by `tests/formats/record`.

mod open_tasks;

use std::fs;
use std::path::Path;

use midwatch_store::{Connection, Select};
use midwatch_testkit::{TestEnv, wait_until};
use serde_json::{Value, json};

use super::storage_faults::{
    corrupt_database_range, corrupt_page, list_leaf_pages, stop_and_open_database,
};
use crate::create_env;

/// The directory that contained the home and its workspace when they were recorded.
const RECORDED_ROOT: &str = "/tmp/midwatch-format";

fn unpack_recorded_home(format: u32) -> TestEnv {
    let env = create_env();
    let record = format!("{}/tests/formats/{format}", env!("CARGO_MANIFEST_DIR"));
    let root = env.path("../work").parent().unwrap().display().to_string();
    for file in env.run_shell(&format!("cd '{record}' && find . -type f")).lines() {
        let text = fs::read_to_string(Path::new(&record).join(file)).unwrap();
        env.write_file(&format!("../{file}"), text.replace(RECORDED_ROOT, &root));
    }
    open_database(&env).execute_batch(&env.read_file("../home/midwatch.sql").unwrap()).unwrap();
    env.write_file("../user/.gitconfig", "[user]\nname = User\nemail = user@example.com\n");
    env.run_shell("git init -q -b main && git fast-import --quiet < ../work.export");
    env
}

fn open_database(env: &TestEnv) -> Connection {
    Connection::open(env.path("../home/midwatch.db")).unwrap()
}

/// Runs the list `command`, and returns the sorted values of `field`.
fn list_field_values(env: &TestEnv, command: &[&str], field: &str) -> Vec<String> {
    let text = |entry: &Value| entry[field].as_str().unwrap_or_default().to_owned();
    let mut texts: Vec<_> = env.run_json(command).as_array().unwrap().iter().map(text).collect();
    texts.sort();
    texts
}

fn answer_inbox_item(env: &TestEnv, kind: &str, answer: &str) {
    let items = env.run_json(&["inbox"]);
    let item = items.as_array().unwrap().iter().find(|item| item["kind"] == kind).unwrap();
    env.run_cli(&["answer", item["id"].as_str().unwrap(), answer]).assert_exit_code(0);
}

#[test]
fn format_1_home_migrates_to_the_current_schema() {
    let schema = |env: TestEnv| -> Vec<String> {
        env.ensure_daemon();
        let sql = "SELECT sql FROM sqlite_schema WHERE sql NOT NULL ORDER BY name";
        open_database(&env).select_column(sql, []).unwrap()
    };
    assert_eq!(
        schema(unpack_recorded_home(1)),
        schema(create_env()),
        "a change to the schema is a new format"
    );
}

#[test]
fn format_1_home_opens_with_all_its_data() {
    let env = unpack_recorded_home(1);
    for kind in ["notice", "question", "task"] {
        assert!(
            list_field_values(&env, &["inbox"], "kind")
                .iter()
                .any(|listed_kind| listed_kind == kind),
            "{kind}"
        );
    }
    let sessions = list_field_values(&env, &["ls"], "id");
    assert_eq!(sessions.len(), 4);
    for session in &sessions {
        let events =
            env.run_cli(&["logs", session, "--json"]).assert_exit_code(0).parse_json_lines();
        assert!(events.len() > 5 && events.iter().all(|event| event["type"] != "Unknown"));
    }
    env.run_cli(&["await", "failed"]).assert_exit_code(10).assert_stdout_contains("check_failed");

    assert_recorded_tasks_exist(&env);
    assert_eq!(list_field_values(&env, &["heartbeat", "history", "watch"], "id").len(), 2);
    env.run_cli(&["heartbeat", "status", "watch"]).assert_exit_code(0);
    env.run_cli(&["logs", "half"]).assert_exit_code(0).assert_stdout_contains("Go on?");

    assert!(list_field_values(&env, &["heartbeat", "events"], "reply").contains(&"notice".into()));
    assert!(!env.read_file("../home/daemon.log").unwrap().contains("ERROR"));
}

#[track_caller]
fn assert_recorded_tasks_exist(env: &TestEnv) {
    for task in ["unmerged", "waiting", "leased"] {
        env.run_cli(&["logs", task]).assert_exit_code(0).assert_stdout_contains("added");
    }
    assert_eq!(env.run_json(&["task", "show", "unmerged"])["spent"]["cost"], 0.5);
    assert_eq!(list_field_values(env, &["schedule", "ls"], "cron"), ["@yearly"]);
}

#[test]
fn format_1_home_gets_a_complete_journal() {
    let env = unpack_recorded_home(1);
    env.ensure_daemon();
    env.run_cli(&["daemon", "stop"]).assert_exit_code(0);
    env.run_shell("rm ../home/midwatch.db*");
    assert_recorded_tasks_exist(&env);
}

#[test]
fn corrupt_format_1_database_is_salvaged_and_migrated() {
    let env = unpack_recorded_home(1);
    let page = list_leaf_pages(&open_database(&env), "wake_events")[0];
    corrupt_page(&env, page);
    corrupt_database_range(&env, 0, 100);
    assert_eq!(env.run_json(&["daemon", "repair"])["incomplete"], json!(["wake_events"]));
    assert_recorded_tasks_exist(&env);
    assert_eq!(open_database(&env).select_column::<u32>("PRAGMA user_version", []).unwrap(), [3]);
}

#[test]
fn migrated_database_is_salvaged_without_its_schema() {
    let env = unpack_recorded_home(1);
    env.ensure_daemon();
    drop(stop_and_open_database(&env));
    corrupt_page(&env, 1);
    env.run_cli(&["daemon", "repair"]).assert_exit_code(0);
    assert_recorded_tasks_exist(&env);
    env.run_cli(&["doctor"]).assert_stdout_contains("no damage");
}

#[test]
fn format_1_task_commits_get_refs() {
    let env = unpack_recorded_home(1);
    let task = env.run_json(&["task", "show", "unmerged"]);
    let [base, result] =
        [&task["base"], &task["result"]].map(|field| field["commit"].as_str().unwrap());
    let has_refs = |refs: &String| refs.contains(&format!("bases/{base}")) && refs.contains(result);
    wait_until("the refs", || {
        Some(env.run_shell("git for-each-ref refs/midwatch")).filter(has_refs)
    });
}

#[test]
fn format_1_sessions_workflow_runs_and_tasks_continue() {
    let env = unpack_recorded_home(1);
    env.run_cli(&["send", "chat", "Third"]).assert_exit_code(0);
    // The session has tools, so a notification can come between the two prompts.
    let agent_text = env.read_agent_text("chat");
    assert!(
        agent_text.split_once("Again").is_some_and(|(_, rest)| rest.contains("Third")),
        "{agent_text}"
    );

    answer_inbox_item(&env, "question", "yes");
    env.run_cli(&["await", "half"]).assert_exit_code(0);
    assert_eq!(env.read_file("../user/ran").unwrap(), "yes\n");

    answer_inbox_item(&env, "task", "allow");
    env.run_cli(&["await", "waiting"]).assert_exit_code(0);
    env.run_cli(&["task", "merge", "unmerged"]).assert_exit_code(0);
    assert_eq!(env.read_file("greeting").unwrap(), "hello\n");

    // Retry, because a scheduled wake may be in progress.
    wait_until("a wake", || (env.run_cli(&["heartbeat", "wake", "watch"]).code == 0).then_some(()));
    env.run_cli(&["await", "watch"]).assert_exit_code(0);
    assert!(env.read_events("watch", "turn.ended").len() > 2);
}

#[test]
fn format_1_workflow_log_continues_without_its_home() {
    let mut env = unpack_recorded_home(1);
    env.set_variable("MIDWATCH_HOME", env.path("../another"));
    let on_run = |verb, options: &[&str]| {
        let run = ["workflow", verb, "run_", "--skill", "../flow", "--runs-dir", "../attended"];
        env.run_cli(&[&run, options].concat())
    };
    on_run("pending", &[]).assert_exit_code(20).assert_stdout_contains("Go on?");
    on_run("respond", &["--value", "no"]).assert_exit_code(0);
    assert_eq!(env.read_file("../user/ran").unwrap(), "no\n");
    on_run("replay", &[]).assert_exit_code(0);
}
