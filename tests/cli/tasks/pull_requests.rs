//! Opening pull requests with `--pr`.

use super::{TaskCommands, create_repository};

#[test]
fn follow_up_to_a_merged_pull_request_opens_a_new_one() {
    let env = create_repository();
    env.run_shell("git clone -q --bare . ../remote && git remote add origin ../remote");
    env.install_program(
        "gh",
        r#"case "$*" in
           "pr create"*) echo "$7" >> $HOME/bases; echo "https://example.com/$(grep -c . $HOME/bases)";;
           "pr view https://example.com/1 "*) echo MERGED;;
           esac"#,
    );
    let first = env.run_task_to_completion("$ touch a", &["--pr"]);
    env.run_task_to_completion("$ touch b", &["--pr", "--after", &first]);
    env.run_shell("git -C ../remote branch -D $(git -C ../remote branch --list '*touch-a*')");
    env.run_cli(&["send", &first, "$ touch a2"]).assert_exit_code(0);
    assert_eq!(env.show_task(&first)["pull_request"]["url"], "https://example.com/3");
    assert_eq!(env.read_file("../user/bases").unwrap(), "main\nmain\nmain\n");
}

#[test]
fn task_add_rejects_pr_without_gh_or_a_remote() {
    let env = create_repository();
    let add = || env.run_task_command(&["add", "a", "--unassigned", "--pr"]).assert_exit_code(1);
    add().assert_stderr_contains("cli.github.com");
    env.install_program("gh", "true");
    add().assert_stderr_contains("needs the remote `origin`");
}
