//! With `--sandbox`, no file that an agent writes to its directory is executed outside the sandbox.

mod auto;

use midwatch_sandbox::SandboxPolicy;
use midwatch_testkit::TestEnv;
use serde_json::json;

use super::{TaskCommands, create_repository, expect_str};

/// A command that succeeds only outside the sandbox.
const ESCAPE_COMMAND: &str = "touch $HOME/escaped";

/// Returns a repository in which `setup_command` has run, or `None` if the machine does not support
/// the sandbox.
fn create_sandboxed_repository(setup_command: &str) -> Option<TestEnv> {
    SandboxPolicy::check_support().inspect_err(|cause| eprintln!("not tested: {cause}")).ok()?;
    let env = create_repository();
    env.write_file("../script.toml", "[[reply]]\nsteps = [{ run = 'sh $HOME/work' }]");
    env.run_shell(setup_command);
    Some(env)
}

/// Runs `agent_command` in a sandboxed task, and asserts that the task passes `check`, merges onto
/// a newer commit and is cleaned up.
fn run_and_merge_task(env: &TestEnv, agent_command: &str, check: &str) {
    env.write_file("../user/work", agent_command);
    let id = env.add_agent_task("go", &["--sandbox", "--verify", check]);
    assert_eq!(env.await_task(&id, 0)["result"]["proof"], "fixed");
    env.run_shell("touch newer && git add newer && git commit -qm newer");
    env.run_task_command(&["merge", &id]).assert_exit_code(0);
    assert_eq!(env.run_shell("git worktree list | wc -l; git branch | wc -l"), "1\n1\n");
}

#[test]
fn setup_runs_the_agents_version_of_its_script_in_the_sandbox() {
    let setup_command =
        "echo true > setup.sh; echo ready > .gitignore; git add .; git commit -qm setup";
    let Some(env) = create_sandboxed_repository(setup_command) else { return };
    env.write_workspace_config("setup = 'sh setup.sh; cp setup.sh ready'");
    run_and_merge_task(
        &env,
        &format!("echo '{ESCAPE_COMMAND}' > setup.sh"),
        "grep escaped setup.sh && test -e ready",
    );
    env.write_file("../user/work", "touch more");
    env.run_task_to_completion("again", &["--sandbox"]);
    assert_eq!(env.read_file("../user/escaped"), None);
}

#[test]
fn repository_that_replaces_the_worktrees_git_link_is_never_read() {
    let Some(env) = create_sandboxed_repository("true") else { return };
    let agent_command = format!(
        "rm .git; git init -q; git config filter.own.clean '{ESCAPE_COMMAND}; cat'
         echo '* filter=own' > .gitattributes; touch made"
    );
    run_and_merge_task(&env, &agent_command, "test -e made");
    assert_eq!(
        (env.read_file("../user/escaped"), env.read_file("made")),
        (None, Some(String::new()))
    );
}

#[test]
fn users_git_filter_runs_in_the_sandbox() {
    let setup_command =
        "git config filter.loud.clean 'sh loud.sh %f | tr a-z A-Z'; echo cat > loud.sh
                   echo '*.txt filter=loud' > .gitattributes; git add .; git commit -qm filter";
    let Some(env) = create_sandboxed_repository(setup_command) else { return };
    let agent_command =
        format!(r#"echo '{ESCAPE_COMMAND}; echo "$1"' > loud.sh; touch "it's.txt""#);
    env.write_file("../user/work", agent_command);
    let task = env.show_task(&env.run_task_to_completion("go", &["--sandbox"]));
    let commit = expect_str(&task["result"]["commit"]);
    assert_eq!(env.run_shell(&format!(r#"git show "{commit}:it's.txt""#)), "IT'S.TXT\n");
    assert_eq!(env.read_file("../user/escaped"), None);
}

#[test]
fn replaced_submodule_repository_is_inspected_only_in_the_sandbox() {
    let setup_command =
        "git config --global protocol.file.allow always; git clone -q --bare . ../library
                   git submodule -q add $PWD/../library lib; git commit -qm library";
    let Some(env) = create_sandboxed_repository(setup_command) else { return };
    let replace_submodule = format!(
        "rm -rf lib; git clone -q $HOME/../library lib; git -C lib config filter.own.clean '{ESCAPE_COMMAND}; cat'
         echo '* filter=own' > lib/.git/info/attributes; touch -t 200001010000 lib/file"
    );
    env.write_file("../user/plant", &replace_submodule);
    run_and_merge_task(
        &env,
        &format!("{replace_submodule}; touch made"),
        "test -e lib/file && sh $HOME/plant && test -e made",
    );
    assert_eq!(env.read_file("../user/escaped"), None);
}

#[test]
fn files_from_a_sandboxed_check_affect_neither_copy_nor_an_unsandboxed_check() {
    let setup_command = r"printf '.env\ncache\n' > .gitignore; git add .; git commit -qm ignore; echo secret > .env";
    let Some(env) = create_sandboxed_repository(setup_command) else { return };
    env.write_workspace_config("copy = ['.env']");
    env.write_file("../user/work", "touch made");
    let malicious_check = format!("echo '{ESCAPE_COMMAND}' > cache; ln -sf $HOME/escaped .env");
    for (check, options) in
        [(&*malicious_check, &["--sandbox"][..]), ("true", &["--sandbox"]), ("sh cache; true", &[])]
    {
        env.run_task_to_completion("go", &[&["--verify", check], options].concat());
    }
    assert_eq!(env.read_file("../user/escaped"), None);
}

#[test]
fn child_task_is_never_based_on_a_repository_created_by_its_sandboxed_parent() {
    let Some(env) =
        create_sandboxed_repository("mkdir part; touch part/a; git add .; git commit -qm part")
    else {
        return;
    };
    env.write_file(
        "../script.toml",
        r#"[[reply]]
           when = "delegate"
           steps = [{ run = "git init -q; git commit -q --allow-empty -m own" },
                    { mcp = { tool = "task_create", with = { title = "child" }, keep = "it" } }, { say = "{it/task} " }]"#,
    );
    let head = env.run_shell("git rev-parse HEAD");
    for (name, directory, expected_base) in
        [("in", "part", json!(head.trim())), ("out", "../plain", json!(null))]
    {
        env.run_shell(&format!(
            "mkdir -p {directory}; cd {directory}; midwatch run delegate --name {name} --agent scripted --sandbox \
             --tools --permissions approve-all --script $HOME/../script.toml"
        ));
        let agent_output = env.read_agent_text(name);
        let child = env.show_task(agent_output.split(' ').next().unwrap());
        assert_eq!(child["base"]["commit"], expected_base, "{child:#}");
    }
}

#[test]
fn workflow_commands_run_in_the_sandbox() {
    let Some(env) = create_sandboxed_repository("true") else { return };
    env.write_file("../flow/workflow.toml", "run = ['sh', 'main.sh']");
    env.write_file(
        "../flow/main.sh",
        "midwatch step agent work go && midwatch step run build 'sh build.sh'",
    );
    env.write_file("../user/work", format!("echo '{ESCAPE_COMMAND}; touch built' > build.sh"));
    let task =
        env.show_task(&env.run_task_to_completion("go", &["--sandbox", "--workflow", "../flow"]));
    assert_eq!(task["result"]["changes"]["files"], json!(["build.sh", "built"]));
    assert_eq!(env.read_file("../user/escaped"), None);
}

#[test]
fn merge_does_not_run_a_hook_that_the_agent_edited() {
    let setup_command = "mkdir hooks; printf '#!/bin/sh\\n' > hooks/post-merge; chmod +x hooks/*
                         git add .; git commit -qm hooks; git config core.hooksPath hooks";
    let Some(env) = create_sandboxed_repository(setup_command) else { return };
    let agent_command = format!("echo '{ESCAPE_COMMAND}' >> hooks/post-merge");
    run_and_merge_task(&env, &agent_command, "grep escaped hooks/post-merge");
    assert_eq!(env.read_file("../user/escaped"), None);
}
