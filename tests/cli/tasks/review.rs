//! Inspecting results with `task diff` and `task review`.

use serde_json::json;

use super::{BLOCKING_TITLE, TaskCommands, create_repository, expect_str};

#[test]
fn diff_includes_work_in_progress_and_applies_as_a_git_patch() {
    let env = create_repository();
    let id =
        env.add_agent_task(&format!("$ printf 'two\\r\\n' > file; {}", &BLOCKING_TITLE[2..]), &[]);
    env.wait_for_file("../user/begun");
    assert_eq!(
        env.run_json(&["task", "diff", &id])["files"],
        json!([{"path": "file", "added": 1, "removed": 1}])
    );
    env.write_file("../user/go", "");
    env.await_task(&id, 0);
    env.run_shell(&format!("midwatch task diff {id} | git apply --whitespace=nowarn"));
    assert_eq!(env.run_shell("cat file made"), "two\r\nx\n");
}

#[test]
fn task_output_escapes_terminal_control_sequences() {
    let env = create_repository();
    let id = env
        .run_task_to_completion("$ printf '\\033]0;title\\007' > file # \u{1b}]0;title\u{7}", &[]);
    for command in [&["task", "diff", &id][..], &["task", "show", &id], &["task", "ls"]] {
        let running = midwatch_testkit::RunningCommand::spawn_on_terminal(
            env.build_command("midwatch", command),
        );
        let printed = running.wait_for_exit().assert_exit_code(0).stdout;
        assert!(!printed.contains("\u{1b}]"), "{printed}");
    }
}

#[test]
fn review_accepts_revises_discards_and_skips() {
    let env = create_repository();
    let ids = ["a", "b", "c", "d"].map(|name| {
        env.run_task_to_completion(&format!("$ echo text > {name}"), &["--verify", "true"])
    });
    let mut review = env.spawn_cli(&["task", "review"]);
    review.wait_for_output("I did it.").wait_for_output("still green").wait_for_output("+text");
    review.write_input("what\na\nr\n$ touch more\nd\ns\n");
    review.wait_for_exit().assert_exit_code(0).assert_stdout_contains("[4/4]");

    assert_eq!(env.run_shell("ls"), "a\nfile\n");
    assert_eq!(env.await_task(&ids[1], 0)["result"]["changes"]["files"], json!(["b", "more"]));
    assert_eq!(env.await_task(&ids[2], 12)["worktree"], json!(null));
    let remaining = env.run_json(&["task", "review"]);
    assert_eq!(
        (expect_str(&remaining[0]["id"]), expect_str(&remaining[1]["id"])),
        (&*ids[1], &*ids[3])
    );
}

#[test]
fn edits_to_existing_tests_are_flagged_and_new_tests_are_not() {
    let env = create_repository();
    env.run_shell("mkdir tests; echo a > tests/old; git add .; git commit -qm tests");
    let id = env.run_task_to_completion("$ echo b > tests/old; touch tests/new", &[]);
    assert_eq!(env.show_task(&id)["result"]["edited_tests"], json!(["tests/old"]));
    env.run_task_command(&["ls"]).assert_stdout_contains("unchecked · 2 files · edits tests");
}
