//! The level `auto`: all that runs a task's files is confined. The peer suite tests the proxy, in a
//! network that has only loopback.

use midwatch_testkit::TestEnv;
use serde_json::json;

use super::create_sandboxed_repository;
use crate::tasks::{TaskCommands, create_repository, expect_str};

/// A shell script that prints the names of the accesses that succeed.
const PROBE_SCRIPT: &str = r#"
try() { if sh -c "$2" >/dev/null 2>&1; then printf '%s ' "$1"; fi; }
try outside 'touch "$HOME/escaped"'
try credentials 'cat "$HOME/.aws/credentials"'
try token 'grep mock-token "$HOME/.npmrc"'
try registry 'grep registry= "$HOME/.npmrc"'
try cache 'grep cached "$HOME/.cache/tool/entry" && echo poisoned >> "$HOME/.cache/tool/entry"'
try cached-token 'grep mock "$HOME/.cache/huggingface/token"'
try secret 'test -n "$GITHUB_TOKEN"'
try named 'test -n "$STRIPE_KEY"'
try parent 'grep -a mock-token /proc/*/environ'
try network 'test "$(readlink /proc/self/ns/net)" = "$HOST_NETWORK"'
"#;
const EXPECTED_ACCESS: &str = "registry cache named ";

/// Returns a repository whose user has mock credentials, or `None` if the machine cannot confine.
fn create_confined_repository() -> Option<TestEnv> {
    let mut env =
        create_sandboxed_repository("echo '*.log' > .gitignore; git add .; git commit -qm ignore")?;
    if !env.build_command("sh", &["-c", "/usr/bin/unshare -Urn true"]).status().unwrap().success() {
        eprintln!("not tested: this machine has no user namespaces");
        return None;
    }
    env.write_file("../user/probe", PROBE_SCRIPT);
    env.write_file("../user/.aws/credentials", "mock");
    env.write_file("../user/.npmrc", "registry=https://npm.test\n_authToken=mock-token\n");
    env.write_file("../user/.cache/tool/entry", "cached\n");
    env.write_file("../user/.cache/huggingface/token", "mock");
    env.set_variable("GITHUB_TOKEN", "mock-token-0123456789");
    env.set_variable("STRIPE_KEY", "mock-key-0123456789");
    env.set_variable("HOST_NETWORK", std::fs::read_link("/proc/self/ns/net").unwrap());
    Some(env)
}

/// Adds a task for the scripted agent at the level `auto`, and returns its id.
fn add_confined_task(env: &TestEnv, options: &[&str]) -> String {
    let script = env.path("../script.toml").display().to_string();
    let agent = ["go", "--agent", "scripted", "--script", &script, "--permissions", "auto"];
    env.add_task(&[&agent[..], options].concat())
}

fn read_result_file(env: &TestEnv, task: &serde_json::Value, path: &str) -> String {
    env.run_shell(&format!("git show {}:{path}", expect_str(&task["result"]["commit"])))
}

#[test]
fn agent_setup_and_check_are_confined() {
    let Some(env) = create_confined_repository() else { return };
    let workspace = env.path("").canonicalize().unwrap();
    env.write_config_file(&format!(
        "sandbox.variables = ['STRIPE_*']\n[workspaces.'{}']\nsetup = 'sh $HOME/probe > setup.log'",
        workspace.display()
    ));
    env.write_file(
        "../user/work",
        "sh $HOME/probe > agent; git add agent; git commit -qm own; git branch stray
         git log -1 --format=%s > history; cp setup.log setup; touch $HOME/escaped; true",
    );
    let check = format!(r#"test -e agent && test "$(sh $HOME/probe)" = "{EXPECTED_ACCESS}""#);
    let task = env.await_task(&add_confined_task(&env, &["--verify", &check]), 0);

    let files = ["agent", "setup", "history"].map(|path| read_result_file(&env, &task, path));
    assert_eq!(files, [EXPECTED_ACCESS, EXPECTED_ACCESS, "own\n"]);
    let home = env.path("../user").display().to_string();
    let denial = format!(r#"write {home}/escaped (to allow it: [sandbox] write = ["{home}"])"#);
    assert_eq!(task["result"]["denied"], json!([denial]));
    assert_eq!(env.read_file("../user/.cache/tool/entry").unwrap(), "cached\n");
    assert_eq!(env.run_shell("git branch --list stray"), "");
}

#[test]
fn workflow_program_is_confined_and_shares_the_network_of_its_commands() {
    let Some(env) = create_confined_repository() else { return };
    env.write_config_file("sandbox.variables = ['STRIPE_KEY']");
    env.write_file("../flow/workflow.toml", "run = ['sh', 'main.sh']");
    env.write_file(
        "../flow/main.sh",
        r#"touch built || exit; access=$(sh $HOME/probe) network=$(readlink /proc/self/ns/net)
        midwatch step run record "printf '$access' > program; readlink /proc/self/ns/net | grep -F '$network'""#,
    );
    let flow = env.path("../flow").display().to_string();
    let task = env.await_task(&add_confined_task(&env, &["--workflow", &flow]), 0);
    assert_eq!(read_result_file(&env, &task, "program"), EXPECTED_ACCESS);
    assert_eq!(env.read_file("../flow/built"), None);
}

#[test]
fn provider_that_declares_nothing_falls_back_to_approve_edits() {
    let env = create_repository();
    env.write_file("../script.toml", "[[reply]]\nsteps = [{ run = 'touch a' }]");
    let script = env.path("../script.toml").display().to_string();
    env.write_config_file(&format!(
        "[providers.custom]\ncommand = ['midwatch', 'scripted-agent', '{script}']"
    ));
    let arguments =
        ["task", "add", "go", "--name", "t", "--agent", "custom", "--permissions", "auto"];
    let added = env.run_cli(&arguments).assert_exit_code(0);
    let warning = "does not declare its `hosts` and `state`, so the permissions are approve-edits";
    assert_eq!(added.stderr.matches(warning).count(), 1, "{}", added.stderr);
    env.run_cli(&["await", "t"]).assert_exit_code(20).assert_stderr_contains("asks to run touch a");
}

#[test]
fn preflight_names_what_the_check_is_denied_and_the_setting() {
    let Some(env) = create_confined_repository() else { return };
    let id = add_confined_task(&env, &["--verify", "cat $HOME/.aws/credentials"]);
    let path = env.path("../user/.aws/credentials").display().to_string();
    let task = env.await_task(&id, 20).to_string();
    assert!(task.contains(&format!("was not allowed to read {path}")), "{task}");
    assert!(task.contains(&format!(r#"[sandbox] read = [\"{path}\"]"#)), "{task}");
}

#[test]
fn error_of_a_failed_agent_names_what_it_was_denied() {
    let Some(env) = create_confined_repository() else { return };
    env.write_file(
        "../script.toml",
        "[[reply]]\nsteps = [{ run = 'cat $HOME/.aws/credentials' }, { exit = 1 }]",
    );
    let task = env.await_task(&add_confined_task(&env, &["--max-attempts", "1"]), 10).to_string();
    assert!(task.contains("; denied: read "), "{task}");
}
