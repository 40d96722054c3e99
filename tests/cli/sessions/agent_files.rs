//! `AGENT.md` files, and the config settings that apply to a session.

use midwatch_testkit::TestEnv;

use crate::create_env;

const USER_AGENT_FILE: &str = "../home/agents/helper/AGENT.md";
const WORKSPACE_AGENT_FILE: &str = ".midwatch/agents/helper/AGENT.md";
const RUN_ARGS: [&str; 6] = ["run", "go", "--agent", "helper", "--name", "s"];

fn format_agent_file(front_matter: &str, body: &str) -> String {
    format!("---\nprovider: scripted\n{front_matter}\n---\n{body}\n")
}

fn get_permissions(env: &TestEnv) -> String {
    env.run_json(&["status", "s"])["permissions"].as_str().unwrap().to_owned()
}

#[test]
fn instructions_precede_the_first_prompt_and_the_workspace_agent_file_takes_precedence() {
    let env = create_env();
    env.write_file(USER_AGENT_FILE, format_agent_file("", "Be brief."));
    assert_eq!(env.run_cli(&RUN_ARGS).assert_exit_code(0).stdout, "Be brief.\n\n---\n\ngo\n");
    assert_eq!(env.run_cli(&["send", "s", "more"]).stdout, "more\n");

    env.write_file(
        WORKSPACE_AGENT_FILE,
        format_agent_file("description: Helps\ncolor: red", "Be kind."),
    );
    env.run_cli(&RUN_ARGS)
        .assert_exit_code(0)
        .assert_stdout_contains("Be kind.")
        .assert_stderr_contains("does not act on `color`");
    assert_eq!(env.run_json(&["agents"])[0]["description"], "Helps");
}

#[test]
fn workspace_agent_file_can_narrow_permissions_but_not_widen_them() {
    let env = create_env();
    env.write_file(WORKSPACE_AGENT_FILE, format_agent_file("permissions: approve-all", ""));
    env.run_cli(&RUN_ARGS).assert_exit_code(0).assert_stderr_contains("cannot widen permissions");
    assert_eq!(get_permissions(&env), "approve-edits");

    env.write_file(USER_AGENT_FILE, format_agent_file("permissions: approve-reads", ""));
    env.run_cli(&RUN_ARGS).assert_exit_code(0);
    assert_eq!(get_permissions(&env), "approve-reads");

    env.write_file(WORKSPACE_AGENT_FILE, format_agent_file("permissions: deny-all", ""));
    env.run_cli(&RUN_ARGS).assert_exit_code(0);
    assert_eq!(get_permissions(&env), "deny-all");

    env.write_config_file("agents.helper.permissions = 'approve-all'");
    env.run_cli(&RUN_ARGS).assert_exit_code(0);
    assert_eq!(get_permissions(&env), "approve-all");
}

#[test]
fn agent_file_with_a_foreign_tools_key_runs_read_only_with_a_warning() {
    let env = create_env();
    env.write_config_file("default_agent = 'scripted'");
    env.write_file(
        "../home/agents/helper.md",
        "---\nname: helper\ntools: Read, Grep\n---\nReview.",
    );
    env.run_cli(&RUN_ARGS)
        .assert_exit_code(0)
        .assert_stderr_contains("so this agent runs with approve-reads");
    assert_eq!(get_permissions(&env), "approve-reads");
}

#[test]
fn invalid_agent_file_is_reported_with_line_and_cause() {
    let env = create_env();
    env.write_file(USER_AGENT_FILE, format_agent_file("permissions: everything", ""));
    env.run_cli(&RUN_ARGS)
        .assert_exit_code(1)
        .assert_stderr_contains("helper/AGENT.md:3: `everything` is not one of");
    env.run_cli(&["doctor"]).assert_exit_code(1).assert_stdout_contains("helper/AGENT.md:3");

    let levels = ('a'..='y').zip('b'..='z').map(|(a, b)| format!("{b}: &{b} [*{a}, *{a}, *{a}]\n"));
    env.write_file(
        USER_AGENT_FILE,
        format_agent_file(&format!("a: &a [x]\n{}", levels.collect::<String>()), ""),
    );
    env.run_cli(&RUN_ARGS).assert_exit_code(1).assert_stderr_contains("invalid_agent_file");
}

#[test]
fn agent_file_symlink_that_leaves_the_workspace_is_rejected() {
    let env = create_env();
    env.write_file("../user/secret", format_agent_file("", "private"));
    env.run_shell(&format!(
        "mkdir -p $(dirname {WORKSPACE_AGENT_FILE}); ln -s $HOME/secret {WORKSPACE_AGENT_FILE}"
    ));
    env.run_cli(&RUN_ARGS).assert_exit_code(1).assert_stderr_contains("leaves the workspace");
}

#[test]
fn workspace_settings_apply_in_subdirectories() {
    let env = create_env();
    env.run_shell("git init -q; mkdir sub; ln -s ../work ../user/app");
    env.write_config_file(
        "\u{feff}[workspaces.'~/app/']\r\ndefault_agent = 'scripted'\r\nverify = 'test $MINE = 1 || exit 9'",
    );
    let printed = env.run_shell("cd sub; MINE=2 midwatch run go --attempts 1 2>&1 || true");
    assert!(printed.contains("exited with code 9"), "{printed}");
}
