//! Tasks and workflow steps behave the same on every backend.

use midwatch_testkit::wait_until;

use super::backend_env::{BackendEnv, expect_string};
use super::on_backends;

on_backends!([local, docker, kubernetes]:
    task_is_set_up_verified_and_committed_on_the_workers_backend,
    task_whose_worker_is_killed_is_retried,
    workflow_commands_and_agent_steps_see_each_others_files,
);

const TASK_ADD_ARGUMENTS: [&str; 7] =
    ["task", "add", "go", "--script", "../script.toml", "--permissions", "approve-all"];

fn task_is_set_up_verified_and_committed_on_the_workers_backend(env: &BackendEnv) {
    env.init_repository();
    env.run_shell(
        r"printf '.env\nplace\n' > .gitignore; git add .; git commit -qm 3; echo copied > .env",
    );
    env.write_backend_config(&format!(
        "[tasks]\nmin_free_mb = 0\n[workspaces.'{}']\ncopy = ['.env']\nsetup = 'pwd > place'",
        env.get_workspace_key()
    ));
    env.write_agent_steps(
        "{ run = 'cat .env > first; git add first; git commit -qm own; cp place second' }",
    );
    let check = "touch litter; test -e place && grep copied first";
    let id = expect_string(
        &env.run_json(&[&TASK_ADD_ARGUMENTS[..], &["--verify", check]].concat())["id"],
    );
    env.run_cli(&["await", &id]).assert_exit_code(0);

    let task = env.run_json(&["task", "show", &id]);
    assert_eq!(task["result"]["proof"], "fixed", "{task:#}");
    assert_eq!(task["result"]["changes"]["files"], serde_json::json!(["first", "second"]));
    let commit = expect_string(&task["result"]["commit"]);
    assert_eq!(
        env.run_shell(&format!("git log --format=%s {commit}; git status --short")),
        "go\nown\n3\n2\n1\n"
    );
    let is_in_container =
        env.run_shell(&format!("git show {commit}:second")) == "/tmp/midwatch/work\n";
    assert_eq!(is_in_container, env.backend != "local");
    assert_eq!(env.read_file(&format!("../home/worktrees/{id}/place")).is_none(), is_in_container);
    // The new commits force the merge to run the check again.
    env.run_shell("git commit -q --allow-empty -m 4; echo 5 > file; git commit -qam 5");
    env.run_cli(&["task", "merge", &id]).assert_exit_code(0);
    assert_eq!(env.run_shell("cat first file"), "copied\n5\n");
    assert!(!is_in_container || env.run_shell("find ../home/worktrees -name place").is_empty());
    wait_until("all workers to stop", || env.list_workers().is_empty().then_some(()));
}

fn workflow_commands_and_agent_steps_see_each_others_files(env: &BackendEnv) {
    env.init_repository();
    env.write_file("flow/workflow.toml", "run = ['sh', 'main.sh']");
    env.write_file(
        "flow/main.sh",
        "set -e
         for n in 1 2; do
           midwatch step run \"before-$n\" \"echo $n >> given\"
           midwatch step agent \"copy-$n\" Copy --check \"grep -x $n taken && pwd > checked\"
           midwatch step run \"after-$n\" 'cat taken >> seen'
         done
         midwatch step done true",
    );
    env.write_agent_steps("{ run = 'cp given taken' }, { say = 'true' }");
    let options = ["--agent", "scripted", "--backend", env.backend];
    env.run_cli(&[&["workflow", "run", "flow"], &TASK_ADD_ARGUMENTS[3..], &options].concat())
        .assert_exit_code(0);
    assert_eq!(env.read_file("seen").unwrap(), "1\n1\n2\n");
    assert_eq!(env.read_file("checked").unwrap() == "/tmp/midwatch/work\n", env.backend != "local");
}

fn task_whose_worker_is_killed_is_retried(env: &BackendEnv) {
    env.init_repository();
    env.write_backend_config("[tasks]\nmin_free_mb = 0\nbackoff = 0");
    env.write_agent_script(
        "[[reply]]\nwhen = 'interrupted'\nsteps = [{ run = 'touch mended' }]\n\
         [[reply]]\nsteps = [{ say = 'begun' }, { wait_for = 'gate' }]",
    );
    let id = expect_string(&env.run_json(&TASK_ADD_ARGUMENTS)["id"]);
    let worker = wait_until("the agent to begin", || {
        let worker = expect_string(&env.list_workers().first()?["worker_id"]);
        (env.read_agent_text(&worker) == "begun").then_some(worker)
    });
    env.kill_worker(&worker);
    env.run_cli(&["await", &id]).assert_exit_code(0);
    let task = env.run_json(&["task", "show", &id]);
    assert_eq!(task["runs"][0]["error"]["code"], "interrupted", "{task:#}");
    assert_eq!(task["result"]["changes"]["files"][0], "mended");
}
