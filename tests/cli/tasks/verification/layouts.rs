//! Repository layouts: sparse checkouts, bare repositories, filters, copied files and non-git
//! directories.

use serde_json::json;

use super::{
    BARRIER, TaskCommands, VerificationCommands, assert_contains, create_plain_directory,
    create_verification_repository, expect_str, get_result_commit,
};

/// Commands that leave only `web/` and the top-level files checked out.
const SPARSE_LAYOUTS: [&str; 3] = [
    "git sparse-checkout set web",
    "git sparse-checkout set --sparse-index web",
    r"git config core.sparseCheckout true; printf '/*\n!/*/\n/web/\n' > .git/info/sparse-checkout; git read-tree -mu HEAD",
];

#[test]
fn sparse_checkout_commits_files_outside_its_cone_and_deletes_none() {
    for layout in SPARSE_LAYOUTS {
        let env = create_verification_repository();
        env.commit_changes("mkdir web api; touch web/index api/index");
        env.run_shell(layout);
        let check = "test -e api/index && test -e shared/index";
        let id = env.run_task_to_completion(
            "$ mkdir shared; echo 1 | tee shared/index > shared/draft",
            &["--verify", check],
        );
        env.run_cli(&["send", &id, "$ echo 2 >> shared/index; rm shared/draft"])
            .assert_exit_code(0);
        assert_eq!(env.show_task(&id)["result"]["changes"]["files"], json!(["shared/index"]));
        env.run_task_command(&["merge", &id]).assert_exit_code(0);
        assert_eq!(env.run_git("show main:shared/index"), "1\n2", "{layout}");
        assert_eq!(env.run_shell("ls"), "file\nweb\n", "{layout}");
    }
}

#[test]
fn conflict_outside_the_sparse_cone_is_visible_to_the_agent() {
    for layout in SPARSE_LAYOUTS {
        let env = create_verification_repository();
        env.commit_changes("mkdir web api; touch web/index api/index api/other");
        env.commit_changes("git switch -qc upstream; echo user > api/index");
        env.run_shell(&format!("git switch -q main; {layout}"));
        let id = env.run_task_to_completion("$ mkdir -p api; echo task > api/index", &[]);
        env.run_git("merge -q upstream");
        env.set_feedback_command("grep -q '^<<<' api/index && echo both > api/index");
        assert_ne!(env.run_task_command(&["merge", &id]).code, 0);
        env.merge_after_rework(&id);
        assert_eq!(env.run_git("show main:api/index main:api/other"), "both", "{layout}");
        env.run_git("read-tree -mu HEAD");
        assert_eq!(env.run_shell("ls"), "file\nweb\n", "{layout}");
    }
}

#[test]
fn bare_repository_with_sibling_worktrees_copies_from_and_merges_into_the_current_one() {
    for (git_directory, link) in
        [(".bare", "echo 'gitdir: ./.bare' > .git"), ("project.git", "true")]
    {
        let env = create_verification_repository();
        env.run_shell(&format!(
            "set -e; mkdir ../project; cd ../project; git clone -q --bare ../work {git_directory}; {link}
             git -C {git_directory} worktree add -q ../main main
             git -C {git_directory} worktree add -q ../topic
             echo main > main/.env; echo topic > topic/.env; cp ../script.toml ."
        ));
        let run_in_topic =
            |command: &str| env.run_shell(&format!("cd ../project/topic; {command}"));
        let id = run_in_topic(
            "midwatch task add '$ cp .env added' --draft --verify 'grep -q topic .env' \
             --agent scripted --script ../script.toml --permissions approve-all",
        );
        let id = id.trim_end();
        env.write_task_config(&format!(
            "[workspaces.{}]\ncopy = ['.env']",
            env.show_task(id)["workspace"]
        ));
        env.run_task_command(&["start", id]).assert_exit_code(0);
        env.await_task(id, 0);
        assert!(!run_in_topic("midwatch doctor 2>&1; true").contains("no effect"));
        assert_eq!(run_in_topic(&format!("midwatch task merge {id} >&2; cat added")), "topic\n");
        assert!(!env.path("../project/main/added").exists());
    }
}

#[test]
fn encrypted_file_is_plaintext_for_the_agent_and_check_and_encrypted_in_commits() {
    let env = create_verification_repository();
    // Like git-crypt, `cipher` finds its key through the current worktree's git directory.
    env.install_program(
        "cipher",
        "test -e $(git rev-parse --git-dir)/git-crypt/keys/default && tr a-z n-za-m",
    );
    env.write_file(".git/git-crypt/keys/default", "");
    env.commit_changes(
        "for key in clean smudge; do git config filter.git-crypt.$key cipher; done
         git config filter.git-crypt.required true
         echo '*.secret filter=git-crypt' > .gitattributes; echo abc > old.secret",
    );
    let id = env.run_task_to_completion(
        "$ cp old.secret new.secret",
        &["--verify", "grep -qs abc new.secret"],
    );
    env.commit_changes("touch other");
    env.run_task_command(&["merge", &id]).assert_exit_code(0);
    assert_eq!(env.run_shell("cat new.secret; git cat-file blob main:new.secret"), "abc\nnop\n");
    assert!(env.path(".git/git-crypt/keys/default").exists());
}

#[test]
fn branch_named_midwatch_blocks_no_task() {
    for command in ["git branch midwatch", "git push -q origin main:midwatch"] {
        let env = create_verification_repository();
        env.add_remote();
        env.run_shell(command);
        let task = env.show_task(&env.run_task_to_completion("$ touch added", &["--pr"]));
        assert_eq!(task["pull_request"]["pushed"], get_result_commit(&task));
    }
}

#[test]
fn copy_accepts_globs_and_directories_and_reports_an_unmatched_entry() {
    let env = create_verification_repository();
    env.commit_changes("echo '*.local' >> .gitignore; mkdir app; touch app/index");
    env.run_shell(
        "mkdir -p build/certs/deep; touch build/certs/deep/key build/other app/a.local b.local",
    );
    env.write_workspace_config("copy = ['build/certs', '**/*.local', 'absent.*']");
    let check = "ls build/certs/deep/key app/a.local b.local && test ! -e build/other";
    let id = env.run_task_to_completion(&format!("$ {check} && touch added"), &["--verify", check]);
    env.run_task_command(&["show", &id]).assert_stdout_contains("`absent.*` matches no file");
    assert_eq!(env.show_task(&id)["result"]["changes"]["files"], json!(["added"]));
}

#[test]
fn check_gets_the_users_version_of_a_copied_file() {
    let env = create_verification_repository();
    env.write_file(".env", "user\n");
    env.write_workspace_config("copy = ['.env']");
    env.run_task_to_completion(
        "$ echo agent > .env; touch added",
        &["--verify", "grep -q user .env"],
    );
    assert_eq!(env.read_file(".env").unwrap(), "user\n");
}

#[test]
fn tasks_that_share_a_directory_outside_git_run_serially() {
    for directory in [".", "inner"] {
        let env = create_plain_directory();
        env.run_shell("mkdir inner; touch $HOME/hold");
        let first = env.add_agent_task(&format!("$ {BARRIER}"), &["--verify", "true"]);
        env.wait_for_file("../user/held");
        let second = env.run_shell(&format!(
            "cd {directory}; midwatch task add '$ touch added' --agent scripted \
             --script $HOME/../script.toml --permissions approve-all"
        ));
        let waiting = env.show_task(second.trim_end());
        assert_eq!(waiting["status"], "ready", "{directory}");
        assert_contains(expect_str(&waiting["reason"]), "directory");
        env.run_shell("rm $HOME/hold");
        assert_contains(expect_str(&env.await_task(&first, 20)["reason"]), "changed nothing");
        env.await_task(second.trim_end(), 0);
    }
}
