//! Tasks of format 1 in states that the recorded home lacks. Each test patches the row of the
//! recorded task `unmerged` to what a daemon of that format stores in such a state.

use midwatch_testkit::TestEnv;
use serde_json::{Value, json};

use super::{open_database, unpack_recorded_home};

const TASK: &str = "t_16e9ddvrse";
const TOKEN: &str = "recorded-token";
const TOKEN_DIGEST: &str = "96dcd29bf442f4b510c4e6a88e095d3f9b492825";

/// Returns the recorded home, with the task's worktree checked out.
fn unpack_with_worktree() -> TestEnv {
    let env = unpack_recorded_home(1);
    env.run_shell(&format!("git worktree add -q ../home/worktrees/{TASK} midwatch/greet-{TASK}"));
    env
}

/// Sets each JSON path of the task's entry to its value, and the columns that mirror the entry.
fn patch_task(env: &TestEnv, lease_owner: Option<&str>, fields: &[(&str, Value)]) {
    let database = open_database(env);
    for (path, value) in fields {
        let sql = "UPDATE tasks SET entry = json_set(entry, '$.' || ?, json(?)) WHERE id = ?";
        database.execute(sql, (path, value.to_string(), TASK)).unwrap();
    }
    let sql = "UPDATE tasks SET holder = ?, status = entry ->> '$.task.status',
                   has_worktree = entry ->> '$.task.worktree' NOT NULL,
                   is_unmerged = entry ->> '$.task.status' = 'completed', rests_since = NULL
               WHERE id = ?";
    database.execute(sql, (lease_owner, TASK)).unwrap();
}

fn claim_run(env: &TestEnv, lease_owner: &str, fields: &[(&str, Value)]) {
    let claim = [
        ("task.status", json!("in_progress")),
        ("task.result", json!(null)),
        ("task.runs[0].status", json!("claimed")),
        ("task.runs[0].ended_at", json!(null)),
    ];
    patch_task(env, Some(lease_owner), &[&claim, fields].concat());
}

/// Commits the file `newer` to `main`, and returns the commit.
fn advance_main(env: &TestEnv) -> String {
    let script = "touch newer && git add newer && git commit -qm newer && git rev-parse HEAD";
    env.run_shell(script).trim_end().to_owned()
}

#[track_caller]
fn wait_for_result(env: &TestEnv) -> Value {
    env.run_cli(&["await", TASK]).assert_exit_code(0);
    env.run_json(&["task", "show", TASK])["result"].clone()
}

#[test]
fn format_1_lease_can_be_completed_by_the_first_command_after_the_upgrade() {
    let env = unpack_with_worktree();
    let lease = [
        ("task.assignee", json!("unassigned")),
        ("task.runs[0].claimant", json!("token")),
        ("task.runs[0].lease_until", json!("2999-01-01T00:00:00Z")),
        ("claims.lease", json!({ "digest": TOKEN_DIGEST, "length": "24h" })),
        ("reserved", json!(0)),
    ];
    claim_run(&env, TOKEN_DIGEST, &lease);
    env.run_cli(&["task", "complete", &format!("{TASK}.1"), "--token", TOKEN]).assert_exit_code(0);
    assert_eq!(wait_for_result(&env)["proof"], "fixed");
}

#[test]
fn format_1_claimed_run_performs_its_pending_rebase_and_completes() {
    let env = unpack_with_worktree();
    let tip = advance_main(&env);
    let fields = [
        ("attendance", json!("k_zzd6eha5fy7dsjhb")),
        ("footing", json!(tip)),
        ("due_move", json!("alone")),
    ];
    claim_run(&env, "daemon", &fields);
    let result = wait_for_result(&env);
    assert_eq!(
        (&result["start"], &result["changes"]["files"]),
        (&json!(tip), &json!(["greeting"]))
    );
}

#[test]
fn format_1_paused_task_reopened_by_a_merge_starts_on_the_merge_target() {
    let env = unpack_with_worktree();
    let tip = advance_main(&env);
    let fields = [
        ("task.status", json!("blocked")),
        ("task.gates", json!(["paused"])),
        ("task.onto", json!(tip)),
    ];
    patch_task(&env, None, &fields);
    env.run_cli(&["task", "start", TASK]).assert_exit_code(0);
    assert_eq!(wait_for_result(&env)["start"], tip);
}

#[test]
fn format_1_completed_task_with_pending_cleanup_accepts_a_follow_up() {
    let env = unpack_with_worktree();
    patch_task(&env, Some("daemon"), &[("attendance", json!("k_zzd6eha5fy7dsjhb"))]);
    env.run_cli(&["send", TASK, "Again"]).assert_exit_code(0);
    assert_eq!(env.run_json(&["task", "show", TASK])["spent"]["turns"], 2);
}

#[test]
fn format_1_result_that_fails_its_check_in_a_clean_checkout_is_not_merged() {
    let env = unpack_with_worktree();
    env.write_file(".git/info/exclude", "ignored\n");
    env.write_file(&format!("../home/worktrees/{TASK}/ignored"), "");
    patch_task(&env, None, &[("task.rules.verify", json!("test -e ignored"))]);
    env.run_cli(&["task", "merge", TASK]).assert_stdout_contains("sent back");
    assert_eq!(env.read_file("greeting"), None);
}

#[test]
fn format_1_task_without_a_worktree_keeps_its_branch_name() {
    let longest_word = "a".repeat(40);
    for (title, slug) in [
        (
            "Fix THE  long_title/with, 12 more words than fit",
            "fix-the-long-title-with-12-more-words-",
        ),
        ("Größe — İ!", "gr-e-"),
        (&format!("{longest_word} b"), &format!("{longest_word}-")),
        (&format!("{longest_word}a b"), ""),
    ] {
        let env = unpack_recorded_home(1);
        patch_task(&env, None, &[("task.title", json!(title)), ("task.worktree", json!(null))]);
        // A newly generated branch name would avoid the prefix of this remote branch.
        env.run_shell("git update-ref refs/remotes/origin/midwatch main");
        env.run_cli(&["send", TASK, "Again"]).assert_exit_code(0);
        let task = env.run_json(&["task", "show", TASK]);
        assert_eq!(task["worktree"]["branch"], format!("midwatch/{slug}{TASK}"));
    }
}
