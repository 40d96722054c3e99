//! File synchronization between the workspace and a container.

use super::backend_env::{BackendEnv, expect_string};
use super::on_backends;
use crate::ScriptedSession;

on_backends!([local, docker, kubernetes]: files_are_synced_in_the_check_runs_there_and_commits_are_synced_back);
on_backends!([docker, kubernetes]:
    container_gets_no_history_no_ignored_files_and_only_configured_variables,
    new_container_runs_setup_and_gets_a_history_summary,
);
on_backends!([docker]:
    conflicting_changes_are_saved_on_a_branch_and_fail_the_turn,
    sync_conflict_fails_its_turn_and_queued_turns_across_a_daemon_crash,
    file_ignored_only_on_the_host_is_not_overwritten,
    files_that_the_agent_ignores_stashes_or_nests_are_not_lost,
    rewritten_history_does_not_replace_the_users_history,
    subdirectory_of_a_linked_worktree_and_a_large_file_are_synced,
    failed_setup_fails_the_turn_with_its_output,
);

const APPROVE_ALL: [&str; 2] = ["--permissions", "approve-all"];

fn files_are_synced_in_the_check_runs_there_and_commits_are_synced_back(env: &BackendEnv) {
    env.init_repository();
    env.run_shell("echo draft > untracked; echo 3 > file; ln -s file link");
    env.write_agent_script(
        r#"
        [[reply]]
        when = "again"
        steps = [{ run = "cat file later > both; git log --format=%s -1 >> both; git add both; git commit -qm again" }]
        [[reply]]
        steps = [{ run = "cat link untracked > made; chmod +x made; git add made; git commit -qm made; rm untracked; echo x > loose" }]
        "#,
    );
    env.run_session(&[&APPROVE_ALL[..], &["--verify", "test -x made"]].concat())
        .assert_exit_code(0)
        .assert_stderr_contains("the check passed");
    assert_eq!(
        env.run_shell("git log --format='%s %an' trunk; cat made"),
        "made Tester\n2 Tester\n1 Tester\n3\ndraft\n"
    );
    assert_eq!(env.run_shell("git status --short"), " M file\n?? link\n?? loose\n");

    env.run_shell("echo mine > later; git add later; git commit -qm mine; git commit -q --allow-empty -m latest");
    env.run_cli(&["send", "s", "again"]).assert_exit_code(0);
    assert_eq!(
        env.run_shell("git log --format=%s -3; cat both"),
        "again\nlatest\nmine\n3\nmine\nlatest\n"
    );
    env.run_cli(&["stop", "s"]).assert_exit_code(0);
    assert_eq!(
        env.run_shell("git for-each-ref --format='%(refname)'; git fsck --no-dangling"),
        "refs/heads/trunk\n"
    );
}

fn container_gets_no_history_no_ignored_files_and_only_configured_variables(env: &BackendEnv) {
    env.init_repository();
    env.run_shell("echo secret > .gitignore; touch secret");
    env.write_backend_config("env = ['NAMED']");
    env.write_agent_steps(
        r#"{ run = 'seen=$(git log --format=%s; ls; env | grep NAMED; id -u; grep -E "CapBnd|NoNewPrivs" /proc/self/status); echo "$seen" > seen' }"#,
    );
    env.run_session(&APPROVE_ALL).assert_exit_code(0);
    let expected =
        "2\nfile\nNAMED=by the config\n1000\nCapBnd:\t0000000000000000\nNoNewPrivs:\t1\n";
    assert_eq!(env.read_file("seen").unwrap(), expected);
    assert!(env.path("secret").exists());
}

fn new_container_runs_setup_and_gets_a_history_summary(env: &BackendEnv) {
    env.write_backend_config(&format!(
        "idle = '1ms'\n[workspaces.'{}']\nsetup = 'touch /tmp/ready'",
        env.get_workspace_key()
    ));
    env.run_cli(&["run", "remember the walrus", "--name", "s", "--verify", "test -e /tmp/ready"])
        .assert_exit_code(0);
    env.wait_until_parked("s");
    assert_eq!(env.list_resources(&expect_string(&env.run_json(&["status", "s"])["id"])), "");
    let second = env
        .run_cli(&["send", "s", "what was it?"])
        .assert_exit_code(0)
        .assert_stderr_contains("the agent gets a recap");
    assert!(
        second.stdout.contains("<prompt>\nremember the walrus\n</prompt>")
            && second.stdout.contains("what was it?")
    );
}

fn conflicting_changes_are_saved_on_a_branch_and_fail_the_turn(env: &BackendEnv) {
    env.init_repository();
    env.write_agent_script(
        "[[reply]]\nwhen = 'again'\nsteps = [{ run = 'cp file seen' }]\n\
         [[reply]]\nsteps = [{ say = 'begun' }, { wait_for = '/tmp/gate' }, { run = 'echo theirs | tee file other' }]",
    );
    let mut run = env.spawn_session(&APPROVE_ALL);
    run.wait_for_output("begun");
    env.write_file("file", "mine\n");
    env.run_in_worker(&expect_string(&env.list_workers()[0]["worker_id"]), "touch /tmp/gate");
    run.wait_for_exit()
        .assert_exit_code(10)
        .assert_stderr_contains("did not come back")
        .assert_stderr_contains("'file'")
        .assert_stderr_contains("kept on the branch midwatch-kept/");
    assert_eq!(
        env.run_shell("ls; cat file; git show $(git branch --list 'midwatch-kept/*'):file"),
        "file\nmine\ntheirs\n"
    );
    env.run_cli(&["send", "s", "again"]).assert_exit_code(0);
    assert_eq!(env.read_file("seen").unwrap(), "mine\n");
}

fn rewritten_history_does_not_replace_the_users_history(env: &BackendEnv) {
    env.init_repository();
    env.write_agent_steps("{ run = 'git commit -q --amend -m orphan' }");
    env.run_session(&APPROVE_ALL).assert_exit_code(10).assert_stderr_contains("no common ancestor");
    assert_eq!(env.run_shell("git log --format=%s"), "2\n1\n");
}

fn subdirectory_of_a_linked_worktree_and_a_large_file_are_synced(env: &BackendEnv) {
    env.init_repository();
    env.write_agent_steps(
        "{ run = 'cat ../file large > copy; git add copy; git commit -qm copied' }",
    );
    let log = env.run_shell(
        "git worktree add -q ../tree; mkdir ../tree/sub; cd ../tree/sub; head -c 20000000 /dev/urandom > large
         midwatch run go --script ../../script.toml --permissions approve-all >&2; git log --format=%s; wc -c < copy",
    );
    assert_eq!(log, "copied\n2\n1\n20000002\n");
    assert_eq!(env.run_shell("git log --format=%s; git status --short"), "2\n1\n");
}

fn failed_setup_fails_the_turn_with_its_output(env: &BackendEnv) {
    env.write_backend_config(&format!(
        "[workspaces.'{}']\nsetup = 'echo no such package; exit 4'",
        env.get_workspace_key()
    ));
    env.run_session(&[])
        .assert_exit_code(10)
        .assert_stderr_contains("exited with code 4")
        .assert_stderr_contains("no such package");
}

fn files_that_the_agent_ignores_stashes_or_nests_are_not_lost(env: &BackendEnv) {
    env.init_repository();
    env.run_shell("echo secret > .env; echo mine > file");
    env.write_agent_steps(
        "{ run = 'echo .env > .gitignore; git stash -q; git init -q in; git init -q in/side; echo x > in/side/made' }",
    );
    env.run_session(&APPROVE_ALL).assert_exit_code(0);
    assert_eq!(
        env.run_shell(
            "cat .env in/side/made; git show $(git branch --list 'midwatch-kept/*'):file"
        ),
        "secret\nx\nmine\n"
    );
}

fn file_ignored_only_on_the_host_is_not_overwritten(env: &BackendEnv) {
    env.init_repository();
    env.run_shell("mkdir -p .git/info; echo .env > .git/info/exclude; echo secret > .env");
    env.write_agent_script(
        "[[reply]]\nwhen = 'add'\nsteps = [{ run = 'git add -f .env' }]\n\
         [[reply]]\nsteps = [{ run = 'echo sample > .env' }]",
    );
    env.run_session(&APPROVE_ALL).assert_exit_code(0);
    env.run_cli(&["send", "s", "add it"])
        .assert_exit_code(10)
        .assert_stderr_contains("both sides have a '.env'");
    assert_eq!(env.read_file(".env").unwrap(), "secret\n");
}

fn sync_conflict_fails_its_turn_and_queued_turns_across_a_daemon_crash(env: &BackendEnv) {
    env.init_repository();
    env.write_agent_script(
        "[[reply]]\nwhen = 'go'\nsteps = [{ run = 'echo theirs > file' }, { say = 'begun' }, { wait_for = '/tmp/gate' }]\n\
         [[reply]]\nsteps = [{ run = 'touch later' }]",
    );
    let mut first = env.spawn_session(&APPROVE_ALL);
    first.wait_for_output("begun");
    env.write_file("file", "mine\n");
    env.kill_daemon();
    env.run_cli(&["send", "s", "next", "--detach"]).assert_exit_code(0);
    env.run_in_worker(&expect_string(&env.list_workers()[0]["worker_id"]), "touch /tmp/gate");
    first.wait_for_exit().assert_exit_code(10).assert_stderr_contains("did not come back");
    env.run_cli(&["await", "s"]).assert_exit_code(10).assert_stdout_contains("did not come back");
    env.run_cli(&["send", "s", "afresh"]).assert_exit_code(0);
    assert_eq!(env.run_shell("ls; cat file"), "file\nlater\nmine\n");
}
