//! Recovery from a corrupt or missing database or log.

mod journal;

use std::fs;
use std::os::unix::fs::FileExt;

use midwatch_store::{Connection, Select};
use midwatch_testkit::{ActiveWorkFixture, TestEnv, wait_until};
use serde_json::{Value, json};

use crate::{ScriptedSession, create_env, with_agent_script};

const DATABASE: &str = "../home/midwatch.db";
const JOURNAL: &str = "../home/midwatch.journal.jsonl";
const PAGE_SIZE: u64 = 4096;

pub(crate) fn corrupt_database_range(env: &TestEnv, offset: u64, length: u64) {
    let file = fs::File::options().write(true).open(env.path(DATABASE)).unwrap();
    file.write_all_at(&vec![0xa5; length.try_into().unwrap()], offset).unwrap();
}

/// Stops the daemon and checkpoints the WAL, so that the main file contains the whole database.
pub(crate) fn stop_and_open_database(env: &TestEnv) -> Connection {
    env.run_cli(&["daemon", "stop"]).assert_exit_code(0);
    let db = Connection::open(env.path(DATABASE)).unwrap();
    db.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
    db
}

pub(crate) fn list_leaf_pages(db: &Connection, table: &str) -> Vec<u32> {
    let sql = "SELECT pageno FROM dbstat WHERE name = ? AND pagetype = 'leaf' ORDER BY path";
    db.select_column(sql, [table]).unwrap()
}

pub(crate) fn corrupt_page(env: &TestEnv, page: u32) {
    corrupt_database_range(env, u64::from(page - 1) * PAGE_SIZE, PAGE_SIZE);
}

fn read_inbox_summaries(env: &TestEnv) -> String {
    let items = env.run_json(&["inbox"]);
    items.as_array().unwrap().iter().map(|item| item["summary"].as_str().unwrap()).collect()
}

#[test]
fn corrupt_database_header_is_rejected_unmodified_and_repair_loses_nothing() {
    let fixture = ActiveWorkFixture::new(create_env());
    let turns_before = fixture.run_json(&["usage"])[0]["turns"].as_u64().unwrap();
    drop(stop_and_open_database(&fixture));
    corrupt_database_range(&fixture, 0, 100);
    let damaged = fs::read(fixture.path(DATABASE)).unwrap();
    fixture.release_work();

    fixture
        .run_cli(&["await", "s"])
        .assert_exit_code(1)
        .assert_stderr_contains("damaged_database")
        .assert_stderr_contains("midwatch daemon repair");
    fixture
        .run_cli(&["doctor"])
        .assert_exit_code(1)
        .assert_stdout_contains("midwatch daemon repair");
    assert!(fs::read(fixture.path(DATABASE)).unwrap() == damaged);

    let repaired = fixture.run_json(&["daemon", "repair"]);
    assert_eq!(repaired["incomplete"], json!([]));
    assert!(
        fs::read(format!("{}/midwatch.db", repaired["kept"].as_str().unwrap())).unwrap() == damaged
    );
    fixture.assert_runs_complete(&["s", "w", "t"]);
    let days = fixture.run_json(&["usage"]);
    let turns = days.as_array().unwrap().iter().map(|day| day["turns"].as_u64().unwrap());
    assert_eq!(turns.sum::<u64>(), turns_before + 4);
}

#[test]
fn repair_without_schema_pages_recovers_tasks_and_does_not_confuse_tables() {
    for (is_vacuumed, expected_task_count) in [(false, 1), (true, 0)] {
        let env = with_agent_script("");
        env.run_session(&[]).assert_exit_code(0);
        env.run_cli(&["task", "add", "Stay", "--unassigned"]).assert_exit_code(0);
        stop_and_open_database(&env)
            .execute_batch(if is_vacuumed { "VACUUM" } else { "" })
            .unwrap();
        corrupt_database_range(&env, 0, 2 * PAGE_SIZE);
        // Leave the journal with its format header and no rows.
        env.write_file(JOURNAL, "{\"format\":3}\n");
        env.run_cli(&["daemon", "repair"]).assert_exit_code(0).assert_stdout_contains("sessions");
        assert_eq!(env.run_json(&["task", "ls"]).as_array().unwrap().len(), expected_task_count);
        env.run_cli(&["send", "s", "again"]).assert_exit_code(0);
        env.run_cli(&["doctor"]).assert_stdout_contains("no damage");
    }
}

#[test]
fn losing_database_and_journal_preserves_sessions_workflow_runs_and_task_worktrees() {
    for (damage, needs_repair) in
        [("rm midwatch.db*", false), ("head -c 6000 midwatch.db > cut; mv cut midwatch.db", true)]
    {
        let fixture = ActiveWorkFixture::new(create_env());
        fixture.write_config_with_defaults(
            "[[hooks]]\non = 'turn.ended'\nrun = 'grep -o Hello >> $HOME/hooked'",
        );
        let task = fixture.run_json(&["task", "show", "t"]);
        drop(stop_and_open_database(&fixture));
        fixture.run_shell(&format!("rm {JOURNAL}; cd ../home; {damage}"));
        if needs_repair {
            fixture
                .run_cli(&["ls"])
                .assert_exit_code(1)
                .assert_stderr_contains("midwatch daemon repair");
            fixture
                .run_cli(&["daemon", "repair"])
                .assert_exit_code(0)
                .assert_stdout_contains("check_histories,")
                .assert_stdout_contains(" tasks,");
        }

        let notice = fixture.wait_for_inbox_item("4 sessions and 1 workflow run are back");
        assert!(notice["summary"].as_str().unwrap().contains(task["id"].as_str().unwrap()));
        assert!(notice["summary"].as_str().unwrap().contains("no complete journal"));
        fixture.run_cli(&["await", "t"]).assert_exit_code(2);
        assert_eq!(fixture.count_lines("hooked"), 0, "a turn that had ended called its hook again");
        fixture.assert_runs_complete(&["s", "w"]);
        assert_eq!(fixture.read_events("flow/talk", "turn.queued").len(), 2);
        let [branch, path] =
            ["branch", "path"].map(|field| task["worktree"][field].as_str().unwrap());
        fixture.run_shell(&format!("git rev-parse {branch} && test -s {path}/made"));
    }
}

#[test]
fn database_deleted_while_the_daemon_runs_is_fully_restored() {
    let fixture = ActiveWorkFixture::new(create_env());
    for (files, name) in [("midwatch.db*", "one"), ("midwatch.db-wal", "two")] {
        fixture.run_shell(&format!("rm ../home/{files}"));
        fixture.run_cli(&["task", "add", name, "--name", name, "--unassigned"]).assert_exit_code(0);
        let daemon = fixture.ensure_daemon();
        daemon.kill();
        wait_until("the daemon to exit", || (!daemon.is_alive()).then_some(()));
        fixture.run_cli(&["task", "show", name]).assert_exit_code(0);
    }
    fixture.run_shell("rm ../home/midwatch.db");
    fixture.run_cli(&["daemon", "restart"]).assert_exit_code(0);
    fixture.assert_runs_complete(&["s", "w", "t"]);
    assert_eq!(read_inbox_summaries(&fixture), "");
}

#[test]
fn corrupt_page_without_a_journal_loses_only_its_rows_and_blocks_dependent_tasks() {
    let env = create_env();
    let task = |n| format!("[[task]]\nid = 'k{n}'\ntitle = 'Number {n}'\n");
    let chain = (1..60).map(|n| format!("{}after = ['k{}']\n", task(n), n - 1));
    env.write_file("plan.toml", task(0) + &chain.collect::<String>());
    env.run_cli(&["task", "import", "plan.toml", "--unassigned"]).assert_exit_code(0);
    let db = stop_and_open_database(&env);
    let page = list_leaf_pages(&db, "tasks")[3];
    let lost: u32 = db
        .query_row("SELECT ncell FROM dbstat WHERE pageno = ?", [page], |row| row.get(0))
        .unwrap();
    drop(db);
    corrupt_page(&env, page);

    let listing = ["task", "ls", "--limit", "100"];
    env.run_cli(&listing).assert_exit_code(1).assert_stderr_contains("midwatch daemon repair");
    wait_until("a notice", || {
        read_inbox_summaries(&env).contains("database is damaged").then_some(())
    });
    env.run_cli(&["daemon", "stop"]).assert_exit_code(0);
    env.run_shell(&format!("rm {JOURNAL}"));
    assert_eq!(env.run_json(&["daemon", "repair"])["incomplete"], json!(["tasks"]));

    let tasks = env.run_json(&listing);
    let tasks = tasks.as_array().unwrap();
    assert_eq!(tasks.len(), 60 - lost as usize);
    let count = |predicate: fn(&Value) -> bool| tasks.iter().filter(|task| predicate(task)).count();
    assert_eq!(count(|task| task["status"] == "ready"), 1);
    assert_eq!(count(|task| task["gates"] == json!(["approval"])), 1);
    assert!(read_inbox_summaries(&env).contains("needs approval"));
    env.run_cli(&["task", "add", "Another", "--unassigned"]).assert_exit_code(0);
}

#[test]
fn inbox_items_on_a_corrupt_page_are_recreated() {
    let env = with_agent_script("[[reply]]\nsteps = [{ run = 'echo x >> ran' }]");
    env.write_file("flow/workflow.toml", "run = ['midwatch', 'step', 'ask', 'q', 'Go?']");
    env.run_session(&[]).assert_exit_code(20);
    env.run_cli(&["workflow", "run", "flow", "--agent", "scripted", "--name", "w"])
        .assert_exit_code(20);
    let page = list_leaf_pages(&stop_and_open_database(&env), "inbox")[0];
    corrupt_page(&env, page);

    env.run_cli(&["inbox"]).assert_exit_code(1).assert_stderr_contains("midwatch daemon repair");
    env.run_cli(&["daemon", "repair"]).assert_exit_code(0).assert_stdout_contains("inbox");
    for (kind, answer) in [("permission", "allow"), ("question", "yes")] {
        let item = wait_until(kind, || {
            let items = env.run_json(&["inbox"]);
            items.as_array().unwrap().iter().find(|item| item["kind"] == kind).cloned()
        });
        env.run_cli(&["answer", item["id"].as_str().unwrap(), answer]).assert_exit_code(0);
    }
    env.run_cli(&["await", "s"]).assert_exit_code(0);
    env.run_cli(&["await", "w"]).assert_exit_code(0);
    assert_eq!(env.read_file("ran").unwrap(), "x\n");
}

const LOG_CORRUPTION_COMMANDS: [&str; 5] = [
    "sed -i '4s/.*/garbage/' log.jsonl",
    "sed -i 4d log.jsonl",
    "sed -i '3,$d' log.jsonl",
    "echo garbage > log.jsonl",
    "rm log.jsonl",
];

#[test]
fn corrupt_session_log_stops_the_session_and_no_old_result_is_reused() {
    for damage in LOG_CORRUPTION_COMMANDS {
        let env = with_agent_script("");
        env.write_config_file("limits.idle = '0s'");
        env.run_session(&["--verify", "echo x >> checked"]).assert_exit_code(0);
        env.run_cli(&["send", "s", "second"]).assert_exit_code(0);
        env.wait_until_parked("s");
        let corrupt_log =
            env.run_shell(&format!("cd ../home/sessions/*; {damage}; cat log.jsonl || true"));

        env.run_cli(&["send", "s", "third", "--verify", "false"]).assert_exit_code(1);
        wait_until(damage, || {
            read_inbox_summaries(&env).contains("log.jsonl is damaged").then_some(())
        });
        env.run_cli(&["stop", "s"]).assert_exit_code(0);
        let status = env.run_json(&["status", "s"]);
        assert_eq!(json!([status["turn"], status["status"]]), json!([2, "done"]), "{damage}");
        assert_eq!(env.read_file("checked").unwrap(), "x\nx\n", "{damage}");
        let log = env.run_cli(&["logs", "s", "--json"]).assert_exit_code(0).parse_json_lines();
        assert!(log.iter().zip(1..).all(|(event, seq)| event["seq"] == seq));
        assert_eq!(
            env.run_shell("cat ../home/sessions/*/log.jsonl.damaged-* || true"),
            corrupt_log
        );
    }
}

#[test]
fn session_log_truncated_while_its_worker_runs_fails_the_turn() {
    let env = with_agent_script("[[reply]]\nsteps = [{ say = 'begun' }, { wait_for = 'gate' }]");
    let mut run = env.spawn_session(&[]);
    run.wait_for_output("begun");
    env.run_shell(": > $(ls ../home/sessions/*/log.jsonl); touch gate");
    wait_until("a notice", || read_inbox_summaries(&env).contains("is damaged").then_some(()));
    let status = env.run_json(&["status", "s"]);
    assert_eq!(status["presence"], "stopped");
    // The worker may already have ended the turn. The status then follows the `turn.ended` event.
    assert!(status["status"] == "failed" || !env.read_events("s", "turn.ended").is_empty());
    assert!([0, 10].contains(&run.wait_for_exit().code));
}

#[test]
fn session_log_that_lost_only_unsynced_events_accepts_new_turns() {
    let env = with_agent_script("");
    env.write_config_file("limits.idle = '0s'");
    env.run_session(&[]).assert_exit_code(0);
    env.wait_until_parked("s");
    env.run_shell("sed -i '$d' ../home/sessions/*/log.jsonl");
    env.run_cli(&["send", "s", " on"]).assert_exit_code(0);
    assert_eq!(
        (env.read_agent_text("s").as_str(), read_inbox_summaries(&env).as_str()),
        ("go on", "")
    );
}

#[test]
fn corrupt_logs_fail_sessions_and_workflow_runs_and_tasks_are_retried() {
    let fixture = ActiveWorkFixture::new(create_env());
    fixture.write_config_with_defaults("tasks.backoff = 0");
    let first = fixture.run_json(&["task", "show", "t"])["session"].clone();
    fixture.run_cli(&["daemon", "stop"]).assert_exit_code(0);
    fixture.run_shell("sed -i '3s/.*/garbage/' ../home/sessions/*/log.jsonl ../home/runs/*.jsonl");

    fixture.run_cli(&["await", "s"]).assert_exit_code(10).assert_stdout_contains("damaged_log");
    fixture
        .run_cli(&["await", "w", "--until", "done"])
        .assert_exit_code(10)
        .assert_stdout_contains("the log is damaged");
    fixture.wait_for_lines("begun", 5);
    fixture.write_file("../user/go", "");
    fixture.run_cli(&["await", "t"]).assert_exit_code(0);
    let task = fixture.run_json(&["task", "show", "t"]);
    assert_eq!(task["runs"][0]["error"]["code"], "damaged_log");
    assert_ne!(task["session"], first);
}

#[test]
fn workflow_log_truncated_at_a_line_boundary_repeats_no_step() {
    let env = create_env();
    env.write_file("flow/workflow.toml", "run = ['sh', 'main.sh']");
    env.write_file("flow/main.sh", "midwatch step run a 'echo x >> ran'; midwatch step ask q Go?");
    env.run_cli(&["workflow", "run", "flow", "--agent", "scripted", "--name", "w"])
        .assert_exit_code(20);
    let item = env.get_only_inbox_id();
    env.run_shell("sed -i '3,$d' flow/.yield/runs/*.jsonl");
    env.run_cli(&["answer", &item, "yes"]).assert_exit_code(1);
    env.run_cli(&["await", "w", "--until", "done"])
        .assert_exit_code(10)
        .assert_stdout_contains("log is truncated");
    assert_eq!(env.read_file("ran").unwrap(), "x\n");
}
