//! Follow-ups: reopening a completed task with `send`.

use serde_json::json;

use super::{TaskCommands, create_repository, expect_str};

#[test]
fn follow_up_result_excludes_files_that_the_check_created() {
    let env = create_repository();
    let id = env.run_task_to_completion("$ touch first", &["--verify", "touch report"]);
    env.run_cli(&["send", &id, "$ touch second"]).assert_exit_code(0);
    assert_eq!(env.show_task(&id)["result"]["changes"]["files"], json!(["first", "second"]));
}

#[test]
fn follow_up_keeps_the_result_after_a_reset_or_removal_of_the_worktree() {
    for command in [
        "git reset -q HEAD~",
        "b=$(git branch --show-current); cd $OLDPWD; git worktree remove $OLDPWD; git branch -qD $b",
    ] {
        let env = create_repository();
        let id = env.run_task_to_completion("$ touch first", &[]);
        env.run_shell(&format!("cd ../home/worktrees/{id}; {command}"));
        env.run_cli(&["send", &id, "$ touch second"]).assert_exit_code(0);
        assert_eq!(env.show_task(&id)["result"]["changes"]["files"], json!(["first", "second"]));
    }
}

#[test]
fn stale_follow_up_is_rebased_onto_its_previously_merged_work() {
    let env = create_repository();
    let first = env.run_task_to_completion("$ touch a", &[]);
    let second = env.run_task_to_completion("$ touch b", &["--after", &first]);
    env.run_task_command(&["merge", &first, &second]).assert_exit_code(0);
    env.run_cli(&["send", &second, "$ mv b c"]).assert_exit_code(0);
    env.run_cli(&["send", &first, "$ touch a2"]).assert_exit_code(0);
    env.run_task_command(&["retry", &second]).assert_exit_code(0);
    env.await_task(&second, 0);
    env.run_task_command(&["merge", &first, &second]).assert_exit_code(0);
    assert_eq!(env.run_shell("ls"), "a\na2\nc\nfile\n");
}

#[test]
fn send_reopens_a_completed_task_in_its_session_and_marks_dependents_stale() {
    let env = create_repository();
    let a = env.run_task_to_completion("$ echo 1 > a", &["--verify", "cat a >> $HOME/checked"]);
    let b = env.run_task_to_completion("$ cp a b", &["--after", &a]);
    let c = env.run_task_to_completion("$ cp b c", &["--after", &b]);
    let session = env.show_task(&a)["session"].clone();

    env.run_cli(&["send", &a, "$ echo 2 > a"])
        .assert_exit_code(0)
        .assert_stdout_contains("I did it.");
    assert_eq!(env.show_task(&a)["session"], session);
    assert_eq!(env.read_file("../user/checked").unwrap(), "1\n2\n");
    assert_eq!([&a, &b, &c].map(|id| env.show_task(id)["stale"].clone()), [false, true, true]);

    env.run_task_command(&["retry", &b]).assert_exit_code(0);
    let rebased = env.await_task(&b, 0);
    assert_eq!(
        (&rebased["stale"], &rebased["result"]["changes"]["files"]),
        (&json!(false), &json!(["b"]))
    );
    assert_eq!(
        env.run_shell(&format!("git show {}:a", expect_str(&rebased["result"]["commit"]))),
        "2\n"
    );
}
