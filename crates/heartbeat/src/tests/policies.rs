//! Tests of parsing `HEARTBEAT.md`.

use midwatch_api::HumanDuration;
use midwatch_api::heartbeat::{HeartbeatSettings, Policy};
use midwatch_config::AgentPackage;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{parse_policy, parse_policy_with_config};

const FULL_POLICY: &str = r#"---
version: 1
enabled: true
summary: Mind the docs site.
preferences:
  min_interval: 90m
  active_hours:
    - {timezone: Asia/Kolkata, start: "09:00", end: "24:00"}
  quiet_windows:
    - timezone: UTC
      start: "23:30"
      end: "01:00"
context:
  include: [site/links.txt]
---
- Are any links broken?
- Is the sitemap fresh?
"#;

/// Asserts that each item of `expected` is a prefix of the corresponding diagnostic.
#[track_caller]
fn assert_diagnostics_with_config(
    config: HeartbeatSettings,
    file: impl AsRef<[u8]>,
    expected: &[&str],
) {
    let policy = parse_policy_with_config(config, file);
    let actual = policy.diagnostics.iter().map(|diagnostic| {
        let code = diagnostic.code.to_string().replace("heartbeat_", "");
        format!(
            "{} {code}: {}",
            diagnostic.format_location().replace("HEARTBEAT.md", ""),
            diagnostic.message
        )
    });
    let actual: Vec<_> = actual.collect();
    let is_match =
        actual.iter().zip(expected).all(|(actual, expected)| actual.starts_with(expected));
    assert!(is_match && actual.len() == expected.len(), "{actual:#?}");
}

#[track_caller]
fn assert_diagnostics(file: impl AsRef<[u8]>, expected: &[&str]) {
    assert_diagnostics_with_config(HeartbeatSettings::default(), file, expected);
}

fn with_front_matter(yaml: &str) -> String {
    format!("---\n{yaml}\n---\nLook.")
}

fn with_quiet_window(fields: &str) -> String {
    with_front_matter(&format!("preferences:\n  quiet_windows:\n  - {{{fields}}}"))
}

#[test]
fn equivalent_encodings_and_spellings_parse_identically() {
    let baseline = parse_policy(FULL_POLICY);
    assert!(baseline.active && !baseline.empty && baseline.diagnostics.is_empty());
    assert_eq!(baseline.preferences.min_interval, HumanDuration::from_minutes(90));
    assert_eq!(baseline.preferences.active_hours[0].to_string(), "09:00-24:00 Asia/Kolkata");
    assert_eq!(baseline.preferences.quiet_windows[0].to_string(), "23:30-01:00 UTC");
    assert_eq!(baseline.guidance, "- Are any links broken?\n- Is the sitemap fresh?");
    for text in [
        format!("\u{feff}{FULL_POLICY}"),
        format!("\n \n{FULL_POLICY}\n\n"),
        FULL_POLICY.replace('\n', "\r\n"),
        FULL_POLICY.replace('\n', "\r"),
        FULL_POLICY.replace("---", "---  "),
        FULL_POLICY.replace(": ", ":\u{a0}"),
        FULL_POLICY.replace('"', ""),
        FULL_POLICY.replace('"', "'").replace("true", "'yes'").replace(": 1\n", ": \"1\"\n"),
        FULL_POLICY
            .replace("\"09:00\"", "9:00")
            .replace("\"23:30\"", "11:30 PM")
            .replace("\"01:00\"", "1"),
        FULL_POLICY.replace("min_interval: 90m", "Min-Interval :   1h 30m # often"),
        FULL_POLICY.replace("Asia/Kolkata", "asia/kolkata").replace("true", "True"),
        FULL_POLICY.replace("[site/links.txt]", "site/links.txt"),
        FULL_POLICY.replace("    - {", "    {"),
    ] {
        let variant = parse_policy(&text);
        assert_ne!(variant.digest, baseline.digest);
        assert_eq!(Policy { digest: baseline.digest.clone(), ..variant }, baseline, "{text:?}");
    }
}

#[test]
fn plain_checklist_is_valid_and_uses_the_default_interval() {
    let plain = parse_policy("- look at the logs\n\n---\n\n- and the queue");
    assert!(plain.active && !plain.empty && plain.diagnostics.is_empty());
    assert_eq!(plain.preferences.min_interval, HumanDuration::from_minutes(30));
    let digest = "sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    assert_eq!(parse_policy("abc").digest.unwrap().0, digest);
    for yaml in ["", "# a comment", "preferences:", "preferences: {active_hours: null}"] {
        assert_diagnostics(with_front_matter(yaml), &[]);
    }
    assert_eq!(
        parse_policy(with_front_matter("summary: Note: this")).summary.unwrap(),
        "Note: this"
    );
    let disabled = parse_policy(with_front_matter("enabled: no"));
    assert!(disabled.valid && disabled.enabled && !disabled.active);
    assert!(
        AgentPackage::ALL
            .iter()
            .map(|package| parse_policy(package.heartbeat))
            .all(|parsed| parsed.active && !parsed.empty)
    );
}

#[test]
fn a_file_of_headings_comments_and_bare_markup_is_empty() {
    for text in [
        "",
        "# Chores\n\n<!--\nPut chores here.\n\n- like this\n-->\n\n## Now\n\n<!-- none -->\n",
        "# Chores\n\n# Leave this empty for no wakes.\n#\n#   - check: disk\n#tight",
        "```markdown\n# Chores\n```\n~~~\n~~~",
        "- \n* [ ]\n+ [x]\n1.\n2) [ ]\n>\n***",
        "Chores\n======\n\u{a0}\n",
        "Chores\n------\n- [ ]\n[//]: # (none yet)",
        "---\nsummary: Only a summary\n---\n",
    ] {
        assert!(parse_policy(text).empty && parse_policy(text).valid, "{text:?}");
    }
    for text in [
        "x",
        "- [ ] x",
        "<!-- a --> look <!-- b -->",
        "<!-- look",
        "```\nmake\n```",
        "#12?",
        "#alerts: any red?",
        "Check mail\n---",
        "1. 看",
    ] {
        assert!(!parse_policy(text).empty, "{text:?}");
    }
}

#[test]
fn all_diagnostics_are_reported_with_their_locations() {
    let yaml = "sumary: x\ncron: '* * * * *'\nenabled: maybe\nactive_hours: []\n\
                preferences:\n  every: 5m\n  min_interval: 1m\ncontext: {include: [[a]], x: 1}";
    assert_diagnostics(
        with_front_matter(yaml),
        &[
            ":2:1 unsupported_field: unknown key `sumary`; did you mean `summary`?",
            ":3:1 forbidden_field: a policy cannot set `cron`; a fixed time belongs to `midwatch sch",
            ":4:10 invalid_field_type: `enabled` must be true or false",
            ":5:1 unsupported_field: unknown key `active_hours`; did you mean `active_hours`, under",
            ":7:3 unsupported_field: unknown key `every`; did you mean `min_interval`?",
            ":9:21 invalid_field_type: `include[0]` must be text",
            ":9:27 unsupported_field: unknown key `x`; the keys here are include",
            ":8:17 preference_clamped: the config's minimum is 5m",
        ],
    );
    assert_eq!(
        parse_policy(with_front_matter(yaml)).diagnostics[5].field.as_deref(),
        Some("context.include[0]")
    );
    for key in ["lease", "tools", "permissions", "model", "command", "wake_if"] {
        assert_diagnostics(with_front_matter(&format!("{key}: x")), &[":2:1 forbidden_field"]);
    }
    assert_diagnostics(
        with_front_matter("version: 2"),
        &[":2:10 invalid_field_type: `version` must be 1"],
    );
    assert_diagnostics(with_front_matter("preferences: 5m"), &[":2:14 invalid_field_type"]);
    for interval in ["soon", "45", "0s", "-5m"] {
        assert_diagnostics(
            with_front_matter(&format!("preferences: {{min_interval: {interval}}}")),
            &[":2:29 invalid_min_interval"],
        );
    }
}

#[test]
fn front_matter_applies_below_a_comment() {
    let policy = parse_policy("# Title\n<!-- a -->\n---\nenabled: false\n---\nLook.");
    assert!(policy.valid && !policy.active);
}

#[test]
fn foreign_key_is_a_warning_unless_it_may_be_a_setting() {
    assert_diagnostics(
        with_front_matter("hunter2: x"),
        &[":2:1 foreign_field_ignored: the unknown key is"],
    );
    for yaml in ["read_when: [always]", "title: Checks", "metadata: {author: me, version: 2}"] {
        assert_diagnostics(with_front_matter(yaml), &[":2:1 foreign_field_ignored"]);
        assert!(parse_policy(with_front_matter(yaml)).valid, "{yaml}");
    }
    for yaml in [
        "enabeld: false",
        "paused: true",
        "every: 2h",
        "maxRunsPerDay: 3",
        "DAILY_BUDGET: 5",
        "activeHours: {start: 9}",
        "heartbeat: {every: 2h}",
        "jobs: [{cron: '0 9 * * *'}]",
    ] {
        assert_diagnostics(with_front_matter(yaml), &[":2:1 unsupported_field"]);
    }
    assert_diagnostics(
        with_front_matter("preferences: {months: [1]}"),
        &[":2:15 unsupported_field"],
    );
}

#[test]
fn a_window_needs_a_zone_and_two_different_times() {
    for zone in ["Mars/Olympus", "'+02:00'", "Etc/Unknown", "../../etc/passwd"] {
        assert_diagnostics(
            with_quiet_window(&format!("timezone: {zone}, start: 1, end: 2")),
            &[":4:16 invalid_timezone"],
        );
    }
    assert_diagnostics(
        with_quiet_window("start: 1:00"),
        &[":4:5 invalid_timezone", ":4:5 invalid_time_window"],
    );
    assert_diagnostics(
        with_quiet_window("timezone: UTC, start: 9:00, end: 9am"),
        &[":4:5 invalid_time_window: equal"],
    );
    assert_diagnostics(
        with_quiet_window("timezone: UTC, start: 24:00, end: 9:75"),
        &[":4:28 invalid_time_window", ":4:40 invalid_time_window"],
    );
    assert_diagnostics(
        with_quiet_window("timezone: UTC, start: 9.30, end: 11"),
        &[":4:28 invalid_time_window"],
    );
    assert_diagnostics(with_quiet_window("timezone: UTC, start: 0:00, end: 24:00"), &[]);
    assert_diagnostics(
        with_front_matter("preferences: {active_hours: [9, 17]}"),
        &[":2:30 invalid_field_type"; 2].map(|prefix| &prefix[..3]),
    );
    let shared = "preferences:\n  active_hours: &day {timezone: UTC, start: 9, end: 17}\n  quiet_windows: *day";
    assert_diagnostics(with_front_matter(shared), &[]);
}

#[test]
fn malformed_file_is_rejected_without_quoting_its_content() {
    let bomb = ('a'..='y').zip('b'..='z').map(|(a, b)| format!("{b}: &{b} [*{a}, *{a}, *{a}]\n"));
    for (file, expected) in [
        ("\n---\nsummary: hunter2\n".into(), ":2:1 malformed_frontmatter: the front matter has no"),
        (with_front_matter("enabled: hunter2: x"), ":2:17 malformed_frontmatter"),
        (with_front_matter("summary: *hunter2"), ":2:10 malformed_frontmatter"),
        (with_front_matter("summary: hunter2\nsummary: b"), ":3:1 malformed_frontmatter"),
        (
            with_front_matter("summary: hunter2\nSummary: b"),
            ":3:1 malformed_frontmatter: `summary` is given twice",
        ),
        (with_front_matter("enabled: !!bool hunter2"), ":2:"),
        (
            with_front_matter("hunter2"),
            ":2:1 invalid_field_type: the front matter must be keys with values",
        ),
        (
            with_front_matter("hunter2_max: x"),
            ":2:1 unsupported_field: unknown key; the keys here are version,",
        ),
        (
            with_front_matter(&format!("summary: {}", "hunter2".repeat(3000))),
            ":1:1 malformed_frontmatter",
        ),
        (with_front_matter(&format!("a: &a [hunter2]\n{}", bomb.collect::<String>())), ":"),
        (with_front_matter(&"[".repeat(5000)), ":2:"),
    ] {
        assert_diagnostics(&file, &[expected]);
        let policy = parse_policy(&file);
        assert!(policy.present && !policy.valid && !policy.active && policy.digest.is_some());
        let diagnostics = serde_json::to_string(&policy.diagnostics).unwrap();
        assert!(
            !diagnostics.contains("hunter2") && !diagnostics.contains("/somewhere"),
            "{diagnostics}"
        );
    }
    for bytes in [&b"caf\xe9"[..], b"\xff\xfeL\0", b"L\0o\0"] {
        assert_diagnostics(bytes, &[" parser_io: this is not UTF-8"]);
    }
}

#[test]
fn config_limits_the_settings_of_a_file() {
    let small_limits =
        HeartbeatSettings { max_body_bytes: 9, context_projection_bytes: 5, ..Default::default() };
    assert_diagnostics_with_config(
        small_limits,
        "ééééé",
        &[" oversized_body: the body has 10 bytes"],
    );
    assert_diagnostics_with_config(small_limits, "éééé\r\n", &[" truncated"]);
    let projection = parse_policy_with_config(small_limits, "éééé").projection;
    assert_eq!((projection.text.as_str(), projection.truncated), ("éé", true));
    assert_diagnostics("x".repeat(4 << 20), &[" oversized_body"]);

    let windows_disabled =
        HeartbeatSettings { allow_active_hours_preferences: false, ..Default::default() };
    assert_diagnostics_with_config(
        windows_disabled,
        FULL_POLICY,
        &[":8:5 preference_ignored", ":10:5 preference_ignored"],
    );
    let policy = parse_policy_with_config(windows_disabled, FULL_POLICY);
    assert!(policy.active && policy.preferences.quiet_windows.is_empty());
    assert_ne!(policy.config_digest, super::parse_policy(FULL_POLICY).config_digest);
}

#[test]
fn html_comments_are_omitted_from_the_projection() {
    let text = "<!-- old:\n- deploy\n-->\n- Is `<!-- toc -->` there?<!-- why -->";
    assert_eq!(parse_policy(text).projection.text, "- Is `<!-- toc -->` there?");
}

#[test]
fn settings_in_the_body_get_a_warning() {
    let text =
        "# Chores\n\ntasks:\n\n- name: sweep\n  cron: 0 6 * * *\n<!--\ncron: no\n-->\nTasks: many";
    assert_diagnostics(text, &[":3:1 body_setting_ignored", ":6:3 body_setting_ignored"]);
    assert_diagnostics(
        "Some text.\n---\nenabled: false\n---\nLook.",
        &[":3:1 body_setting_ignored: `enabled:` in"],
    );
    assert_diagnostics(
        with_front_matter("version: 1") + "\ntasks:",
        &[":5:1 body_setting_ignored"],
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

    #[test]
    fn corrupted_file_never_panics(offset in 0..FULL_POLICY.len(), removed in 0..20usize, junk in r#"[-:&*!\[\]{}"'\n\t é<>#]{0,6}"#) {
        let policy = parse_policy(format!("{}{junk}{}", &FULL_POLICY[..offset], &FULL_POLICY[FULL_POLICY.len().min(offset + removed)..]));
        prop_assert!(policy.valid || (!policy.active && !policy.diagnostics.is_empty()));
    }
}
