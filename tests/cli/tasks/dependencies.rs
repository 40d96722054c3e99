//! Dependencies between tasks (`--after`).

use serde_json::json;

use super::{TaskCommands, create_repository, expect_str};

#[test]
fn merge_requires_transitive_dependencies_behind_an_empty_task() {
    let env = create_repository();
    let first = env.run_task_to_completion("$ touch a", &[]);
    let review = env.run_task_to_completion("look", &["--after", &first, "--allow-empty"]);
    let last = env.run_task_to_completion("$ touch c", &["--after", &review]);
    env.run_task_command(&["merge", &last])
        .assert_exit_code(1)
        .assert_stderr_contains(&format!("builds on {first}"));
}

#[test]
fn conflicts_between_dependency_results_go_to_the_agent() {
    let env = create_repository();
    let [a, b, c] = ["a", "b", "c"].map(|name| {
        let command = format!("$ echo {name} >> file; printf '{name}\\0' > binary; touch {name}");
        env.run_task_to_completion(&command, &[])
    });
    let options = ["--after", &a, "--after", &b, "--after", &c, "--max-attempts", "1"];
    let dependent = env.add_agent_task("$ touch d", &options);
    env.await_task(&dependent, 10);
    let prompts = env.read_file("../user/prompts").unwrap();
    assert!(prompts.contains("conflict markers in binary.task-version, file,"), "{prompts}");

    // The conflicts are not lost with the worktree.
    env.run_shell(&format!("rm -r ../home/worktrees/{dependent}"));
    let resolution = "$ grep -v '^[<=>]' file | sort -o file; rm binary.task-version";
    env.run_cli(&["send", &dependent, resolution]).assert_exit_code(0);
    let commit = env.show_task(&dependent)["result"]["commit"].clone();
    let commit = expect_str(&commit);
    assert_eq!(env.run_shell(&format!("git show {commit}:file")), "a\nb\nc\none\n");
    assert_eq!(
        env.run_shell(&format!("git ls-tree --name-only {commit}")),
        "a\nb\nbinary\nc\nfile\n"
    );
    assert_eq!(env.run_shell(&format!("git log -m --format=%s -G'^<<<' {commit}")), "");
}

#[test]
fn dependent_of_a_canceled_task_needs_attention() {
    let env = create_repository();
    let first = env.add_agent_task("$ touch a", &["--draft"]);
    let second = env.add_agent_task("$ cp a b", &["--after", &first]);
    env.run_task_command(&["cancel", &first]).assert_exit_code(0);
    env.await_task(&second, 20);
    let item = env.get_only_inbox_id();
    let late = env.add_agent_task("$ cp a c", &["--after", &first]);
    env.await_task(&late, 20);

    env.run_cli(&["answer", &item, "retry"]).assert_exit_code(0);
    env.await_task(&second, 0);
    env.await_task(&late, 0);
    assert_eq!(env.run_json(&["inbox"]), json!([]));
}

#[test]
fn task_is_based_on_the_results_of_all_its_dependencies() {
    let env = create_repository();
    let a = env.add_agent_task("$ touch a", &["--draft"]);
    let b = env.add_agent_task("$ touch b", &[]);
    let c = env
        .add_agent_task("$ cat a b > c", &["--after", &a, "--after", &b, "--verify", "ls a b c"]);
    env.await_task(&b, 0);
    assert_eq!(env.show_task(&c)["reason"], format!("it comes after {a} (draft)"));
    env.run_task_command(&["start", &a]).assert_exit_code(0);
    assert_eq!(env.await_task(&c, 0)["result"]["changes"]["files"], json!(["c"]));
    assert_eq!(env.read_events(&c, "run.queued").len(), 1);
}

#[test]
fn dependent_of_a_dismissed_failure_needs_attention() {
    let env = create_repository();
    let first = env.add_agent_task(
        "$ touch a",
        &["--verify", "ls $HOME/go", "--max-attempts", "1", "--draft"],
    );
    let second = env.add_agent_task("$ touch b", &["--after", &first]);
    env.run_task_command(&["start", &first]).assert_exit_code(0);
    env.await_task(&first, 10);
    env.run_cli(&["answer", &env.get_only_inbox_id(), "dismiss"]).assert_exit_code(0);
    env.await_task(&second, 20);
    env.write_file("../user/go", "");
    env.run_cli(&["answer", &env.get_only_inbox_id(), "retry"]).assert_exit_code(0);
    env.await_task(&second, 0);
}
