//! Encodings, line endings and common typing errors in input files. Each must give the same result
//! as the clean file, or an error that names the cause.

use super::LimitedEnv;

fn encode_with_bom_and_crlf(text: &str) -> Vec<u8> {
    format!("\u{feff}{}", text.replace('\n', "\r\n")).into()
}

fn encode_with_cr(text: &str) -> Vec<u8> {
    text.replace('\n', "\r").into()
}

fn encode_utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

/// Each case has a path, the file's text, a command that reads the file, and the expected output.
const FILE_CASES: [[&str; 4]; 12] = [
    ["prompt", "Fix it.\nThen stop.\n", "run - -a scripted < prompt", "Fix it.\nThen stop.\n"],
    [
        "title",
        "Fix it\nOne.\nTwo.\n",
        "task add - --unassigned --json < title",
        r#""title":"Fix it","description":"One.\nTwo.""#,
    ],
    [
        "../home/agents/a.md",
        "---\nprovider: scripted\n---\nBe\nbrief.\n",
        "run go -a a",
        "Be\nbrief.\n\n---\n\ngo",
    ],
    [
        "policy.md",
        "---\npreferences:\n  min_interval: 1h\n---\nLook.\n",
        "heartbeat validate policy.md --json",
        r#""preferences":{"min_interval":"1h""#,
    ],
    [
        "plan.md",
        "- [ ] One\n  verify: make\n",
        "task import plan.md --unassigned --dry-run --json",
        r#""verify":"make""#,
    ],
    [
        "plan.toml",
        "[[task]]\ntitle = 'One'\nverify = '''\nmake\n'''\n",
        "task import plan.toml --unassigned --dry-run --json",
        r#""verify":"make\n""#,
    ],
    [
        "issues.json",
        "[\n{\"number\": 7, \"title\": \"One\", \"url\": \"https://example.com/7\"}\n]\n",
        "task import - --unassigned --dry-run --json < issues.json",
        r#""name":"issue-7""#,
    ],
    [
        "script.toml",
        "[[reply]]\nsteps = [{ say = '''a\nb''' }]\n",
        "run go -a scripted --script script.toml",
        "a\nb\n",
    ],
    ["flow/workflow.toml", "# Ours\nrun = ['sh', 'main.sh']\n", "workflow run flow", "completed"],
    ["input.json", "{\n\"a\": 1.50\n}\n", "workflow run flow --input input.json", r#"{"a":1.50}"#],
    ["flow/fixtures/input.json", "[\n1\n]\n", "workflow test flow --json", r#""result":[1]"#],
    ["../home/config.toml", "# Mine\ndefault_agent = 'scripted'\n", "run hello", "hello\n"],
];

#[test]
fn each_file_type_accepts_a_bom_and_any_line_ending_and_rejects_utf16() {
    let env = LimitedEnv::new();
    env.write_workflow(r#"midwatch step done "$(midwatch step input --json || echo 0)""#);
    for [path, text, command, expected] in FILE_CASES {
        let command = format!("mw {command}");
        env.write_file(path, encode_utf16(text));
        let error = env.try_shell(&command).unwrap_err();
        assert!(error.contains("not UTF-8"), "{path}: {error}");
        for encode in [encode_with_bom_and_crlf, encode_with_cr] {
            env.write_file(path, encode(text));
            let printed = env.try_shell(&command).unwrap();
            assert!(printed.contains(expected), "{path}: {printed}");
        }
    }
}

#[test]
fn workflow_script_that_would_be_misinterpreted_is_rejected_before_it_starts() {
    let env = LimitedEnv::new();
    // Without the validation, each script would continue past its failed step and complete.
    let script = "set -e\nmidwatch step run test false\nmidwatch step done 1\n";
    for (run, text, cause) in [
        ("'sh', 'main'", script.replace('\n', "\r\n"), "main has carriage returns"),
        ("'/bin/sh', '-u', 'main'", format!("\u{feff}{script}"), "main starts with a byte order"),
        ("'./main'", format!("#!/bin/sh\n{}", script.replace('\n', "\r\n")), "carriage returns"),
        ("'./main'", "#!/usr/bin/env python3\r\nexit(1)\r\n".into(), "carriage returns"),
        ("'python3', 'main'", "\n".into(), "main is empty"),
    ] {
        env.write_file("flow/workflow.toml", format!("run = [{run}]"));
        env.write_file("flow/main", text);
        env.run_cli(&["workflow", "run", "flow"]).assert_exit_code(1).assert_stderr_contains(cause);
    }
    assert!(!env.path("flow/.yield").exists());
}

#[test]
fn invalid_json_is_reported_with_a_specific_syntax_hint() {
    let env = LimitedEnv::new();
    env.write_workflow("midwatch step done 1");
    for (text, line, cause) in [
        ("```json\n{}\n```", 1, "a Markdown fence"),
        ("{\n  // why\n}", 2, "JSON has no comments"),
        ("{\"a\": 1,\n}", 2, "remove the comma"),
        ("[1, 2,]", 1, "remove the comma"),
        ("{'a': 1}", 1, "only double quotes"),
        ("{“a”: 1}", 1, "curly quotes"),
        ("{\"a\": NaN}", 1, "no NaN"),
        ("{\"a\": True}", 1, "true, false and null"),
        ("", 1, "it is empty"),
    ] {
        env.write_file("input.json", text);
        let output =
            env.run_cli(&["workflow", "run", "flow", "--input", "input.json"]).assert_exit_code(2);
        output
            .assert_stderr_contains(&format!("input.json:{line}: this is not JSON"))
            .assert_stderr_contains(cause);
    }
}

#[test]
fn invalid_or_ambiguous_number_in_the_config_is_rejected() {
    let env = crate::create_env();
    for (setting, cause) in [
        ("budget.cost_per_day = nan", "NaN is no amount of money"),
        ("budget.cost_per_task = -1", "-1 is no amount of money"),
        ("limits.turn = '1,500s'", "could mark thousands or a fraction"),
    ] {
        env.write_config_file(setting);
        env.run_cli(&["agents"])
            .assert_exit_code(1)
            .assert_stderr_contains("config.toml:1")
            .assert_stderr_contains(cause);
    }
    env.write_config_file("budget.cost_per_day = 5\nlimits.turn = '1,5h'");
    env.run_cli(&["agents"]).assert_exit_code(0);
}

#[test]
fn config_with_copy_paste_artifacts_is_reported_with_a_syntax_hint() {
    let env = crate::create_env();
    for (config, cause) in [
        ("```toml\nallow = []\n```", "Markdown fence"),
        ("permissions\u{a0}= 'deny-all'", "no-break space"),
        ("default_agent = “claude”", "curly quotes"),
    ] {
        env.write_config_file(config);
        env.run_cli(&["agents"])
            .assert_exit_code(1)
            .assert_stderr_contains("config.toml:1")
            .assert_stderr_contains(cause);
    }
}
