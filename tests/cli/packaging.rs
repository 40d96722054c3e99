//! System integration: shell completions, man pages, service files and the config schema.

use crate::{ScriptedSession, create_env, with_agent_steps};

#[test]
fn bash_completes_commands_and_their_options() {
    let env = create_env();
    let complete = |words: &str| {
        let script = format!(
            r#"eval "$(midwatch completions bash)"; COMP_WORDS=(midwatch {words})
               COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
               _midwatch midwatch "${{COMP_WORDS[COMP_CWORD]}}" ""; echo "${{COMPREPLY[@]}}""#
        );
        env.write_file("complete", script);
        env.run_shell("bash complete")
    };
    assert_eq!(complete("takeo"), "takeover\n");
    assert_eq!(complete("run --veri"), "--verify\n");
}

#[test]
fn each_command_has_a_man_page_with_its_examples() {
    let env = create_env();
    env.run_cli(&["man", "pages"]).assert_exit_code(0);
    assert!(env.read_file("pages/midwatch-daemon-install.1").unwrap().contains("systemd"));
    assert!(!env.run_shell("ls pages").contains("help"));
    let page = env.read_file("pages/midwatch-run.1").unwrap();
    assert!(page.contains("Examples:") && !page.contains('\x1b'), "{page}");
}

#[cfg(target_os = "linux")]
#[test]
fn service_install_stops_the_daemon_without_interrupting_turns() {
    let env = with_agent_steps("{ wait_for = 'gate' }");
    env.install_program("systemctl", r#"echo "$*" >> calls"#);
    env.run_session(&["--detach"]).assert_exit_code(0);
    let before = env.ensure_daemon();

    env.run_cli(&["daemon", "install"]).assert_exit_code(0);
    let file = "../user/.config/systemd/user/midwatch.service";
    assert!(env.read_file(file).unwrap().contains("\nKillMode=process\n"));
    assert!(env.read_file("calls").unwrap().ends_with("--user enable --now midwatch.service\n"));
    assert!(!before.is_alive());

    env.run_cli(&["daemon", "uninstall"]).assert_exit_code(0);
    assert_eq!(env.read_file(file), None);
    env.write_file("gate", "");
    env.run_cli(&["await", "s"]).assert_exit_code(0);
}

#[test]
fn service_file_escapes_special_characters_in_paths() {
    let mut env = create_env();
    env.set_variable("MIDWATCH_HOME", env.path("../a \"b\" 5% <&"));
    let print = |manager| env.run_cli(&["daemon", "install", "--print", "--manager", manager]);
    print("systemd").assert_exit_code(0).assert_stdout_contains(r#"/a \"b\" 5%% <&""#);
    print("launchd")
        .assert_exit_code(0)
        .assert_stdout_contains(r#"/a "b" 5% &lt;&amp;</string>"#)
        .assert_stdout_contains("AbandonProcessGroup");
}

#[test]
fn config_schema_lists_defaults_and_forbids_unknown_keys() {
    let schema = create_env().run_cli(&["schema", "config"]).assert_exit_code(0).parse_json();
    assert_eq!(schema["additionalProperties"], false);
    assert_eq!(schema["definitions"]["Limits"]["properties"]["stall"]["default"], "15m");
}
