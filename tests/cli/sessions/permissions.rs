//! Permission requests, the permission policy, and the rights of an agent's processes.

use serde_json::json;

use crate::{ScriptedSession, with_agent_script, with_agent_steps};

#[test]
fn permission_request_without_a_terminal_waits_in_the_inbox_and_fires_the_hook() {
    let env = with_agent_steps("{ run = 'touch ran' }");
    env.write_config_file(r#"hooks = [{ on = "inbox.added", run = 'cat > ../event; echo "$MIDWATCH_SUMMARY" > ../said' }]"#);
    let run = env.run_session(&[]).assert_exit_code(20);
    let item = env.get_only_inbox_id();
    run.assert_stderr_contains(&format!("midwatch answer {item} allow|deny"));
    assert_eq!(env.run_json(&["status", "s"])["pending_permission"], true);
    assert_eq!(env.wait_for_file("../said"), "s asks to run touch ran");
    let event: serde_json::Value = serde_json::from_str(&env.wait_for_file("../event")).unwrap();
    assert_eq!(
        [&event["event"], &event["id"], &event["kind"]],
        ["inbox.added", &item, "permission"]
    );

    env.run_cli(&["answer", &item, "perhaps"])
        .assert_exit_code(2)
        .assert_stderr_contains("takes allow or deny");
    env.run_cli(&["answer", &item[..6], "deny"]).assert_exit_code(0);
    env.run_cli(&["await", "s"])
        .assert_exit_code(0)
        .assert_stdout_contains("denied: run touch ran");
    assert_eq!(env.read_file("ran"), None);
}

#[test]
fn permission_answer_applies_once_and_not_to_a_later_request() {
    let env = with_agent_steps("{ run = 'echo x >> ran' }, { run = 'echo x >> ran' }");
    env.run_session(&[]).assert_exit_code(20);
    let item = env.get_only_inbox_id();
    let commands: Vec<_> = (0..8).map(|_| env.spawn_cli(&["answer", &item, "allow"])).collect();
    let (succeeded, failed): (Vec<_>, Vec<_>) = commands
        .into_iter()
        .map(|command| command.wait_for_exit())
        .partition(|output| output.code == 0);
    assert_eq!(succeeded.len(), 1);
    for output in failed {
        output.assert_exit_code(1).assert_stderr_contains("already_answered");
    }

    env.run_cli(&["await", "s"]).assert_exit_code(20);
    assert_ne!(env.get_only_inbox_id(), item);
    assert_eq!(env.read_file("ran").unwrap(), "x\n");
}

#[test]
fn allow_always_saves_the_exact_command_for_the_workspace() {
    let env = with_agent_script(
        r#"[[reply]]
           when = "other"
           steps = [{ run = "echo other" }]
           [[reply]]
           steps = [{ run = "echo *" }, { run = "echo *" }]"#,
    );
    env.write_config_file("# Mine.\nkeep_awake = false\n");
    env.run_session(&[]).assert_exit_code(20);
    env.run_cli(&["answer", &env.get_only_inbox_id(), "allow", "--always"]).assert_exit_code(0);
    env.run_cli(&["await", "s"]).assert_exit_code(0);
    assert!(env.read_file("../home/config.toml").unwrap().starts_with("# Mine.\n"));

    env.run_session(&[]).assert_exit_code(0);
    env.run_cli(&["send", "s", "other"]).assert_exit_code(20);
    let mut elsewhere = env.build_command("midwatch", &crate::OPEN_SESSION_ARGS);
    midwatch_testkit::RunningCommand::spawn(elsewhere.current_dir(env.path("../user")))
        .wait_for_exit()
        .assert_exit_code(20);
}

#[test]
fn allow_pattern_removed_from_the_config_stops_applying_within_the_turn() {
    let steps = vec!["{ run = 'touch ran' }, { sleep = '50ms' }"; 1000];
    let env = with_agent_steps(&steps.join(", "));
    env.write_config_file("agents.scripted.allow = ['touch *']");
    let run = env.spawn_session(&[]);
    midwatch_testkit::wait_until("a command", || env.read_file("ran"));
    env.write_config_file("");
    run.wait_for_exit().assert_exit_code(20);
}

#[test]
fn edits_are_approved_only_inside_the_working_directory_with_symlinks_resolved() {
    for (path, expected) in [
        ("src/new/file", 0),
        ("../outside", 20),
        ("missing/../../outside", 20),
        ("door/outside", 20),
        ("dangling", 20),
        (".git/hooks/pre-commit", 20),
        (".claude/settings.json", 20),
    ] {
        let env = with_agent_steps(&format!("{{ write = {{ path = '{path}', text = 'x' }} }}"));
        env.run_shell("ln -s .. door; ln -s ../outside dangling");
        assert_eq!(env.run_session(&[]).code, expected, "{path}");
        assert_eq!(env.read_file(path).is_some(), expected == 0, "{path}");
    }
}

#[test]
fn deny_all_denies_without_asking_except_for_the_check_and_allowed_patterns() {
    let env = with_agent_steps(
        r#"{ write = { path = "edited", text = "" } }, { run = "touch a && rm keep" },
           { run = "touch b c" }, { run = "ls b" }"#,
    );
    env.write_file("keep", "");
    env.run_session(&["--permissions", "deny-all", "--allow", "touch *", "--verify", "ls b"])
        .assert_exit_code(0);
    assert_eq!(env.run_shell("ls"), "b\nc\nkeep\n");
    let denied = &env.run_json(&["status", "s"])["result"]["denied"];
    assert_eq!(*denied, json!(["edit edited", "run touch a && rm keep"]));
}

/// Runs `command` in a descendant of an agent that has a pending permission request, and returns
/// its output. `prefix` wraps the shell that runs `command`, and `$ITEM` is the request's id.
fn run_as_agent_with_pending_request(prefix: &str, command: &str) -> String {
    let env = with_agent_steps("{ run = 'sh ../launch.sh' }, { run = 'touch forbidden' }");
    let (root, home) = (env.path("../"), env.path("../home"));
    let (root, home) = (root.display(), home.display());
    env.write_file("../launch.sh", format!("({prefix} /bin/sh ../try.sh >../printed 2>&1 &)"));
    env.write_file(
        "../try.sh",
        format!(
            "export PATH={root}bin MIDWATCH_HOME={home}
             read ITEM < ../item; {command}; echo \"exit $?\"; echo > ../tried"
        ),
    );
    env.run_shell("mkfifo ../item");
    env.run_session(&["--allow", "sh ../launch.sh"]).assert_exit_code(20);
    let item = env.get_only_inbox_id();
    if command.contains("daemon start") {
        env.run_cli(&["daemon", "stop"]).assert_exit_code(0);
    }
    env.write_file("../item", format!("{item}\n"));
    env.wait_for_file("../tried");
    assert_eq!((env.get_only_inbox_id(), env.read_file("forbidden")), (item, None));
    env.wait_for_file("../printed")
}

#[test]
fn agent_cannot_answer_its_own_request_regardless_of_its_environment() {
    for prefix in ["", "env -i $(command -v setsid)", "env MIDWATCH_OWNER=/elsewhere"] {
        let printed = run_as_agent_with_pending_request(prefix, "midwatch answer $ITEM allow");
        assert!(printed.contains("forbidden") && printed.ends_with("exit 1"), "{printed}");
    }
}

#[test]
fn agent_can_read_its_session_but_not_run_mutating_commands() {
    for (command, expected) in [
        ("midwatch status s", "exit 0"),
        ("midwatch run x --agent scripted --permissions approve-all", "error[forbidden]"),
        ("midwatch send s x --no-verify", "error[forbidden]"),
        ("midwatch daemon stop", "error[forbidden]"),
        ("midwatch daemon start", "error[forbidden]"),
        ("midwatch init --verify true --no-login", "error[forbidden]"),
    ] {
        let printed = run_as_agent_with_pending_request("", command);
        assert!(printed.contains(expected), "{command}: {printed}");
    }
}

#[test]
fn secrets_are_passed_to_the_agent_but_never_stored_in_the_home() {
    let mut env = with_agent_steps(
        r#"{ run = "echo $API_KEY | tee ../got" }, { say = "sk-0123" }, { say = "456789abcdef!" }"#,
    );
    env.ensure_daemon();
    env.set_variable("API_KEY", "sk-0123456789abcdef");
    env.set_variable("PLAIN", "an-ordinary-value");
    env.run_session(&["--permissions", "approve-all", "--verify", "echo $API_KEY"])
        .assert_exit_code(0);
    assert_eq!(env.wait_for_file("../got"), "sk-0123456789abcdef");
    assert_eq!(env.read_agent_text("s"), "[$API_KEY]!");
    assert_eq!(
        env.run_shell("grep -rl -D skip -e 0123456789abcdef -e an-ordinary ../home || true"),
        ""
    );
}
