//! `init`, `doctor`, and the README's first command.

use midwatch_testkit::{RunningCommand, TestEnv};

use crate::create_env;

/// Creates an environment with a mock `claude`, and a mock `npm` that installs the scripted agent
/// as its adapter.
fn with_mock_claude() -> TestEnv {
    let env = create_env();
    env.install_program("claude", "");
    env.install_program("node", "echo v26.0.0");
    env.install_program("adapter", "exec midwatch scripted-agent");
    env.install_program(
        "npm",
        r#"echo "$@" > $HOME/npm; while [ "$1" != --prefix ]; do shift; done
           mkdir -p $2/node_modules/.bin; cp $PATH/adapter $2/node_modules/.bin/claude-agent-acp"#,
    );
    env
}

#[test]
fn non_interactive_init_installs_only_the_requested_adapters() {
    let env = with_mock_claude();
    env.run_cli(&["init"])
        .assert_exit_code(0)
        .assert_stderr_contains("midwatch init --install claude");
    assert_eq!(env.read_file("../user/npm"), None);

    env.run_cli(&["init", "--install", "claude", "--verify", "echo checked"])
        .assert_exit_code(0)
        .assert_stderr_contains("logged in");
    assert!(env.wait_for_file("../user/npm").ends_with("claude-agent-acp@0.119.2"));
    env.run_cli(&["run", "go"])
        .assert_exit_code(0)
        .assert_stderr_contains("claude")
        .assert_stderr_contains("`echo checked` passed");
    env.run_cli(&["init", "--agent", "clod", "--no-login"]).assert_exit_code(2);
}

#[test]
fn init_installs_no_adapter_below_the_minimum_node_version() {
    let env = with_mock_claude();
    env.install_program("node", "echo v25.9.0");
    let init = env.run_cli(&["init", "--install", "claude"]);
    init.assert_exit_code(1).assert_stderr_contains("Node.js 26 or newer, and this is v25.9.0");
    assert_eq!(env.read_file("../user/npm"), None);
}

#[test]
fn interactive_init_prompts_with_suggested_defaults() {
    let env = with_mock_claude();
    env.write_file("Cargo.toml", "");
    env.install_program("cargo", "");
    for notifier in ["notify-send", "osascript"] {
        env.install_program(notifier, r#"echo "$@" > $HOME/notified"#);
    }
    let mut init = RunningCommand::spawn_on_terminal(env.build_command("midwatch", &["init"]));
    init.wait_for_output("Install it?").write_input("y\n");
    init.wait_for_output("Default agent [claude").write_input("\n");
    init.wait_for_output("fresh checkout").write_input("make deps\n");
    init.wait_for_output("[cargo test").write_input("\n");
    init.wait_for_output("Notify you").write_input("y\n");
    init.wait_for_exit().assert_exit_code(0);
    assert!(env.read_file("../home/config.toml").unwrap().contains(r#"setup = "make deps""#));
    env.run_cli(&["run", "go"]).assert_exit_code(0).assert_stderr_contains("`cargo test` passed");

    env.write_file("../script.toml", "[[reply]]\nsteps = [{ run = 'echo $(touch pwned)' }]");
    env.run_cli(&crate::OPEN_SESSION_ARGS).assert_exit_code(20);
    assert!(env.wait_for_file("../user/notified").ends_with("s asks to run echo $(touch pwned)"));
}

#[test]
fn doctor_reports_missing_programs_with_install_commands() {
    let env = create_env();
    env.run_cli(&["doctor"])
        .assert_exit_code(0)
        .assert_stdout_contains("npm install -g opencode-ai@");

    env.write_config_file("default_agent = 'gemini'");
    env.run_cli(&["doctor"])
        .assert_exit_code(1)
        .assert_stdout_contains("npm install -g @google/gemini-cli@");
    env.install_program("gemini", "");
    env.install_program("node", "echo v25.9.0");
    env.run_cli(&["doctor"])
        .assert_exit_code(0)
        .assert_stdout_contains("Node.js 26 or newer, and this is v25.9.0");
    assert_eq!(env.run_json(&["doctor"])["ok"], true);
}

#[test]
fn demo_script_fails_its_check_once_and_then_passes() {
    let mut env = create_env();
    env.set_variable("MIDWATCH_BIN", env!("CARGO_BIN_EXE_midwatch"));
    let demo = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/demo.sh");
    let run = RunningCommand::spawn(&mut env.build_command("sh", &[demo]))
        .wait_for_exit()
        .assert_exit_code(0);
    run.assert_stderr_contains("`sh test.sh` exited with code 1")
        .assert_stderr_contains("the check passed · changed greet.sh");
}
