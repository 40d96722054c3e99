//! The rules in a task's prompt, the `OUTCOME` line, and the account of a change.

use serde_json::json;

use super::{TaskCommands, create_repository, create_repository_with_script, expect_str};

#[test]
fn each_prompt_states_the_rules_and_how_to_end() {
    let env = create_repository_with_script("");
    let options = ["--verify", "test -e made", "--attempts", "2", "--max-attempts", "1"];
    let permissions = ["--agent", "scripted", "--allow", "make *", "--protect", "file"];
    let id = env.add_task(&[&["Make it"], &options[..], &permissions].concat());
    let session = env.await_task(&id, 10)["session"].clone();
    // The agent echoes each prompt.
    let prompts = env.read_agent_text(expect_str(&session));
    for rule in [
        "Nobody is present",
        "You may run `test -e made`, `make *`",
        "must not change: file",
        "needs a regression test",
        "`OUTCOME: needs_input`",
    ] {
        assert_eq!(prompts.matches(rule).count(), 2, "{rule} in {prompts}");
    }
}

#[test]
fn giving_up_ends_the_attempts_and_completes_nothing() {
    for (outcome, code) in [("blocked", "agent_blocked"), ("no_change", "no_change_needed")] {
        let steps = format!(
            r#"[{{ run = "echo x > notes" }}, {{ say = "The reason.\nOUTCOME: {outcome}" }}]"#
        );
        let env = create_repository_with_script(&format!("[[reply]]\nsteps = {steps}"));
        let task = env.await_task(&env.add_agent_task("Fix it", &["--verify", "true"]), 20);
        assert_eq!((&task["status"], &task["result"]), (&json!("needs_attention"), &json!(null)));
        assert_eq!(
            (&task["runs"][0]["error"]["code"], &task["spent"]["turns"]),
            (&json!(code), &json!(1))
        );
        env.run_cli(&["inbox"]).assert_stdout_contains("The reason.");
    }
}

#[test]
fn a_question_is_answered_in_the_inbox_with_any_text() {
    let env = create_repository_with_script(
        r#"[[reply]]
        when = "The user answers: retry"
        steps = [{ run = "echo retry > made" }, { say = "It retries.\nOUTCOME: done" }]
        [[reply]]
        steps = [{ say = "Two ways exist.\nShould it retry or fail?\nOUTCOME: needs_input" }]"#,
    );
    let id = env.add_agent_task("Handle the error", &["--verify", "test -e made"]);
    env.await_task(&id, 20);
    env.run_cli(&["inbox"]).assert_stdout_contains("Should it retry or fail?");
    env.run_cli(&["answer", &env.get_only_inbox_id(), "retry"]).assert_exit_code(0);
    assert_eq!(env.await_task(&id, 0)["result"]["summary"], "It retries.");
    assert_eq!(env.run_json(&["inbox"]), json!([]));
}

#[test]
fn the_commit_message_has_the_account_of_all_attempts_and_follow_ups() {
    let env = create_repository_with_script(
        r#"[[reply]]
        when = "The check failed"
        steps = [{ run = "echo b > b" }, { say = "Fixed the check failure." }]
        [[reply]]
        when = "Add c"
        steps = [{ run = "echo c > c" }, { say = "Done.\nSUMMARY: Adds a, b and c. Fixes #7, @octocat." }]
        [[reply]]
        steps = [{ run = "echo a > a" }, { say = "Adds a." }]"#,
    );
    let id = env.run_task_to_completion("Add files", &["--verify", "test -e b"]);
    let read_message = || {
        let commit = env.show_task(&id)["result"]["commit"].clone();
        env.run_shell(&format!("git log -1 --format=%b {}", expect_str(&commit)))
    };
    assert!(read_message().starts_with("Adds a.\n\nFixed the check failure.\n\nTask:"));
    env.run_cli(&["send", &id, "Add c"]).assert_exit_code(0);
    assert!(
        read_message().starts_with("Adds a, b and c. Fixes #\u{200b}7, @\u{200b}octocat.\n\nTask:")
    );
}

#[test]
fn a_secret_in_a_claimants_summary_stays_out_of_the_commit() {
    let mut env = create_repository();
    let id = env.add_task(&["Deploy", "--unassigned"]);
    let claim = env.run_json(&["task", "next"]);
    env.run_shell(&format!("echo x > {}/made", expect_str(&claim["folder"])));
    env.set_variable("DEPLOY_TOKEN", "0123456789abcdef");
    let [run, token] = ["run_id", "token"].map(|field| expect_str(&claim[field]));
    env.run_task_command(&[
        "complete",
        run,
        "--token",
        token,
        "--summary",
        "Used 0123456789abcdef",
    ])
    .assert_exit_code(0);
    env.run_task_command(&["merge", &id]).assert_exit_code(0);
    assert!(env.run_shell("git log -1 --format=%b").starts_with("Used [$DEPLOY_TOKEN]"));
}

#[test]
fn a_claimant_can_give_up_in_its_summary() {
    let env = create_repository();
    let id = env.add_task(&["Deploy", "--unassigned", "--allow-empty"]);
    let claim = env.run_json(&["task", "next"]);
    let [run, token] = ["run_id", "token"].map(|field| expect_str(&claim[field]));
    env.run_task_command(&[
        "complete",
        run,
        "--token",
        token,
        "--summary",
        "No key.\nOUTCOME: blocked",
    ])
    .assert_exit_code(20);
    assert_eq!(env.show_task(&id)["reason"], "the agent is blocked: No key.");
}
