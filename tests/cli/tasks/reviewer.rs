//! `--reviewer`: a second session that reviews the verified commit.

use midwatch_testkit::{TestEnv, wait_until};
use serde_json::{Value, json};

use super::{TaskCommands, create_repository_with_script, expect_str};

const OPTIONS: [&str; 4] = ["--verify", "true", "--reviewer", "scripted"];

/// Returns a repository whose author appends a line to `made` in each turn, and whose reviewer has
/// `reviewer_replies`.
fn create_reviewed_repository(reviewer_replies: &str) -> TestEnv {
    let author = r#"[[reply]]
        steps = [{ run = "echo line >> made" }, { say = "Added a line." }]"#;
    create_repository_with_script(&format!("{reviewer_replies}\n{author}"))
}

fn format_reply(when: &str, steps: &str) -> String {
    format!("[[reply]]\nwhen = {when:?}\nsteps = [{steps}]\n")
}

fn get_review(task: &Value) -> &Value {
    &task["result"]["evidence"]["review"]
}

#[test]
fn the_author_revises_until_the_reviewer_approves_that_commit() {
    let comments = r#"{ say = "FINDING: made:1: add another\nFINDING: made:9: no such line\nFINDING: ../x:1: outside\nVERDICT: request_changes" }"#;
    let env = create_reviewed_repository(
        &(format_reply("+line\n+line", r#"{ say = "VERDICT: approve" }"#)
            + &format_reply("Review a change", comments)),
    );
    env.write_workspace_config("reviewer = 'scripted'");
    let task = env.show_task(&env.run_task_to_completion("Add lines", &OPTIONS[..2]));
    assert_eq!(
        (&task["result"]["proof"], &task["spent"]["turns"]),
        (&json!("still_green"), &json!(4))
    );
    assert_eq!(get_review(&task)["verdict"], "approve");
    assert_eq!(get_review(&task)["commit"], task["result"]["commit"]);
    let log = env.run_cli(&["logs", expect_str(&task["session"]), "--json"]).stdout;
    assert!(
        log.contains("made:1: add another")
            && !log.contains("no such line")
            && !log.contains("outside"),
        "{log}"
    );
    assert_eq!(env.run_shell("git worktree list | grep -c review- || true"), "0\n");
}

#[test]
fn the_author_gets_two_rounds_at_most_and_only_within_the_budget() {
    for (turn_limit, expected_turns) in [(30, 6), (2, 2), (1, 1)] {
        let rejection = r#"{ say = "FINDING: made:1: wrong\nVERDICT: request_changes" }"#;
        let env = create_reviewed_repository(&format_reply("Review a change", rejection));
        env.write_task_config(&format!("budget.turns_per_task = {turn_limit}"));
        let task = env.show_task(&env.run_task_to_completion("Add lines", &OPTIONS));
        assert_eq!(
            (&task["result"]["proof"], &task["spent"]["turns"]),
            (&json!("flagged"), &json!(expected_turns))
        );
        assert_eq!(env.run_json(&["inbox"])[0]["need"], "findings");
    }
}

#[test]
fn no_verdict_is_no_approval() {
    for steps in [r#"{ say = "Looks good to me." }"#, r#"{ fail = "it broke" }"#] {
        let env = create_reviewed_repository(&format_reply("Review a change", steps));
        let id = env.run_task_to_completion("Add lines", &OPTIONS);
        assert_eq!(env.show_task(&id)["result"]["proof"], "flagged");
        env.run_task_command(&["show", &id]).assert_stdout_contains("scripted gave no verdict");
    }
}

#[test]
fn the_reviewer_can_only_read_even_if_the_user_allows_everything() {
    let steps = r#"{ read = "made" }, { run = "touch $HOME/ran" }, { write = { path = "made", text = "x" } }"#;
    let env = create_reviewed_repository(&format_reply("Review a change", steps));
    env.write_task_config("permissions = 'approve-all'\nallow = ['touch *']");
    env.write_file(
        "../script.toml",
        format_reply("was denied", r#"{ say = "VERDICT: approve" }"#)
            + &env.read_file("../script.toml").unwrap(),
    );
    let task = env.show_task(&env.run_task_to_completion("Add lines", &OPTIONS));
    let decisions =
        env.read_events(expect_str(&get_review(&task)["session"]), "permission.decided");
    let verdicts: Vec<_> = decisions.iter().map(|event| expect_str(&event["verdict"])).collect();
    assert_eq!(verdicts, ["allow", "deny", "deny"]);
    assert!(!env.path("../user/ran").exists());
}

#[test]
fn a_crash_during_the_review_does_not_repeat_it() {
    let env = create_reviewed_repository(&format_reply(
        "Review a change",
        r#"{ say = "VERDICT: approve" }"#,
    ));
    env.write_file("../home/traps/task.review_requested", "");
    let task = env.show_task(&env.run_task_to_completion("Add lines", &OPTIONS));
    assert_eq!(
        (&get_review(&task)["verdict"], &task["spent"]["turns"]),
        (&json!("approve"), &json!(2))
    );
    assert!(!env.path("../home/traps/task.review_requested").exists());
    assert_eq!(env.run_json(&["ls"]).as_array().unwrap().len(), 2);
}

#[test]
fn after_a_pause_the_author_still_gets_the_comments() {
    let rejection = r#"{ wait_for = "GO" }, { say = "FINDING: made:1: add another\nVERDICT: request_changes" }"#;
    let env = create_reviewed_repository("");
    let replies = format_reply("+line\n+line", r#"{ say = "VERDICT: approve" }"#)
        + &format_reply(
            "Review a change",
            &rejection.replace("GO", env.path("../user/go").to_str().unwrap()),
        );
    env.write_file("../script.toml", replies + &env.read_file("../script.toml").unwrap());
    let id = env.add_agent_task("Add lines", &OPTIONS);
    wait_until("the review", || {
        (env.show_task(&id)["runs"][0]["stage"] == "awaiting_review").then_some(())
    });
    env.run_task_command(&["pause", &id]).assert_exit_code(0);
    env.write_file("../user/go", "");
    env.run_task_command(&["start", &id]).assert_exit_code(0);
    assert_eq!(get_review(&env.await_task(&id, 0))["verdict"], "approve");
}

#[test]
fn the_reviewer_sees_all_follow_ups() {
    let env = create_reviewed_repository(&format_reply(
        "Review a change",
        r#"{ say = "{prompt}\nVERDICT: approve" }"#,
    ));
    let id = env.run_task_to_completion("Add lines", &OPTIONS);
    for follow_up in ["First wish", "Second wish"] {
        env.run_cli(&["send", &id, follow_up]).assert_exit_code(0);
    }
    let prompt = env.read_agent_text(expect_str(&get_review(&env.show_task(&id))["session"]));
    assert!(prompt.contains("Add lines\n\nFirst wish\n\nSecond wish"), "{prompt}");
}
