//! `heartbeat validate`, and variations in how policy, agent and config files are saved.

use midwatch_testkit::RunningCommand;
use serde_json::json;

use super::{HeartbeatEnv, POLICY_PATH, QUIET_REPLY_STEP, with_wake_steps};
use crate::create_env;

const INVALID_POLICY: &str = "---\nsumary: hunter2\npreferences: {min_interval: 5s}\n---\nLook.\n";

#[test]
fn validate_needs_no_daemon_and_quotes_the_policy_only_on_a_terminal() {
    let env = create_env();
    env.write_file("wrong.md", INVALID_POLICY);
    let path = env.path("wrong.md").display().to_string();
    let piped = env
        .run_cli(&["heartbeat", "validate", &path])
        .assert_exit_code(1)
        .assert_stdout_contains("invalid, with 1 error");
    let expected = "\
        error[heartbeat_unsupported_field]: wrong.md:2:1: unknown key `sumary`; did you mean `summary`?\n\
        warning[heartbeat_preference_clamped]: wrong.md:3:29: the config's minimum is 5m, so that applies\n";
    assert_eq!(piped.stderr, expected);
    let command = env.build_command("midwatch", &["heartbeat", "validate", "wrong.md"]);
    RunningCommand::spawn_on_terminal(command)
        .wait_for_exit()
        .assert_exit_code(1)
        .assert_stdout_contains("sumary: hunter2")
        .assert_stdout_contains("^^^^^^");

    let mut piped = env.spawn_cli(&["heartbeat", "validate", "-", "--json"]);
    piped.write_input(INVALID_POLICY);
    let policy = piped.wait_for_exit().assert_exit_code(1).parse_json();
    assert_eq!(
        ["enabled", "present", "valid", "active"].map(|flag| policy[flag].clone()),
        [true, true, false, false]
    );
    let first = json!({
        "code": "heartbeat_unsupported_field", "severity": "error", "field": "sumary",
        "message": "unknown key `sumary`; did you mean `summary`?",
        "section": "frontmatter", "source_path": "HEARTBEAT.md", "line": 2, "column": 1,
    });
    assert_eq!(policy["diagnostics"][0], first);

    env.run_cli(&["heartbeat", "validate", "missing.md"])
        .assert_exit_code(1)
        .assert_stderr_contains("heartbeat_parser_io");
    env.run_cli(&["heartbeat", "validate", "nobody"])
        .assert_exit_code(2)
        .assert_stderr_contains("no agent `nobody`");
    env.run_cli(&["heartbeat", "validate", "scripted"])
        .assert_exit_code(0)
        .assert_stdout_contains("there is no such file");
    assert!(!env.path("../home/midwatch.db").exists());
}

#[test]
fn validate_reports_each_unsupported_front_matter_key() {
    let env = create_env();
    env.write_file("other.md", "---\n# Tuning\nbatch_ms: 100\nlevels:\n  low: 9.5\nactive_hours: null\n---\n# Notes\nEdit the above.");
    let policy = env
        .run_cli(&["heartbeat", "validate", "other.md", "--json"])
        .assert_exit_code(1)
        .parse_json();
    let fields: Vec<_> = policy["diagnostics"]
        .as_array()
        .unwrap()
        .iter()
        .map(|diagnostic| diagnostic["field"].clone())
        .collect();
    assert_eq!(fields, ["active_hours", "batch_ms", "levels"], "the error precedes the warnings");
}

#[test]
fn agent_policy_and_config_files_parse_the_same_regardless_of_formatting() {
    let env = with_wake_steps("", QUIET_REPLY_STEP);
    let resolved = |save: fn(&str) -> String| {
        env.write_file(
            ".midwatch/agents/watch/AGENT.md",
            save("---\nprovider: \"scripted\"\n---\nKeep watch.\n"),
        );
        env.write_file(
            POLICY_PATH,
            save("---\npreferences:\n  min_interval: \"1h\"\n---\nOne.\nTwo.\n"),
        );
        env.write_config_file(&save(
            "[heartbeat]\nmin_interval = \"2h\"\nwake_cooldown = \"0s\"\nmax_wakes_per_day = 9\n",
        ));
        let reply = env.open_watch_session(&[]).stdout;
        assert_eq!(env.request_wake(&[]), "sent wake_sent");
        let policy = env.run_json(&["heartbeat", "show", "watch"]);
        let prompt = env.list_wake_prompts()[0].split_once('\n').unwrap().1.to_owned();
        (reply, prompt, policy["preferences"].clone(), policy["config_digest"].clone())
    };
    let clean = resolved(str::to_owned);
    assert_eq!(clean.2["min_interval"], "2h");
    assert_eq!(resolved(|text| format!("\u{feff}{}", text.replace('\n', "\r\n"))), clean);
    assert_eq!(
        resolved(|text| text.replace('\n', "\r").replace('9', "'9'").replace('"', "'")),
        clean
    );
    assert_eq!(
        resolved(|text| format!(
            "\n{}",
            text.replace(": ", " :  ").replace("\"2h\"", "\"120 minutes\"")
        )),
        clean
    );
}

#[test]
fn invalid_heartbeat_setting_is_reported_with_its_line() {
    let env = with_wake_steps("Look.", QUIET_REPLY_STEP);
    for (setting, cause) in [
        ("max_body_bytes = 1048577", "from 1 to 1048576 bytes"),
        ("min_interval = '0s'", "longer than zero"),
        ("max_wakes_per_day = 0", "nonzero"),
        ("cooldown = '1m'", "unknown field `cooldown`"),
    ] {
        env.write_config_file(&format!("[heartbeat]\n{setting}"));
        env.run_cli(&["heartbeat", "validate", "watch"])
            .assert_exit_code(1)
            .assert_stderr_contains("config.toml:2")
            .assert_stderr_contains(cause);
    }
}
