//! Fuzzes single-line values: times, ids, names and JSON.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use midwatch_api::channel::ChannelId;
use midwatch_api::heartbeat::ClockTime;
use midwatch_api::permission::Permissions;
use midwatch_api::schedule::StopAt;
use midwatch_api::text::{truncate_first_line, truncate_to_tail};
use midwatch_api::{HumanDuration, IdempotencyKey, RawJson, RunId, add_go_escapes};
use midwatch_fuzz::Fuzzer;
use midwatch_tasks::schedule::Cron;
use serde_json::{Value, json};

/// Parses `text`, and asserts that the value's `Display` output parses to an equal value.
fn round_trip<T: FromStr + Display + PartialEq + Debug>(text: &str) -> Option<T> {
    let value: T = text.parse().ok()?;
    assert_eq!(value.to_string().parse().ok().as_ref(), Some(&value));
    Some(value)
}

/// A fixed time, one hour before daylight saving time starts in Oslo.
fn now() -> Timestamp {
    "2026-03-29T00:00:00Z".parse().unwrap()
}

#[test]
fn fuzzed_durations_round_trip() {
    let seeds = ["90s", "1h30m", "2 days", "1.5", "PT1H", "1w 2d, 01:02:03", "250ms"];
    Fuzzer::new(&seeds, "s¦m¦h¦d¦w¦mo¦y¦ns¦µs¦.¦,¦:¦-¦+¦ago¦inf¦nan¦e9¦P¦T¦9").fuzz_text(|text| {
        round_trip::<HumanDuration>(text)
            .inspect(|duration| assert!(duration.add_to(now()) < Timestamp::MAX))
            .is_some()
    });
}

#[test]
fn fuzzed_times_of_day_lie_within_the_day() {
    let seeds = ["9:00", "21:30:00", "24:00", "12 am", "5:30PM"];
    Fuzzer::new(&seeds, ":¦am¦pm¦00¦12¦24¦60¦.¦+").fuzz_text(|text| {
        round_trip::<ClockTime>(text)
            .inspect(|&time| assert!(time <= ClockTime::END_OF_DAY))
            .is_some()
    });
}

#[test]
fn fuzzed_stop_times_resolve_to_their_next_occurrence() {
    let zone = TimeZone::get("Europe/Oslo").unwrap();
    let seeds = ["02:30", "8h", "2026-04-01T06:00:00+02:00"];
    Fuzzer::new(&seeds, ":¦h¦d¦T¦Z¦-¦+¦60¦24¦9999¦[UTC]").fuzz_text(|text| {
        let Some(time) = round_trip::<StopAt>(text) else { return false };
        let wait = HumanDuration::between(now(), time.resolve_time(now(), &zone));
        let within_a_day = HumanDuration::from_seconds(1)..=HumanDuration::from_minutes(24 * 60);
        assert!(!matches!(time, StopAt::Clock(_)) || within_a_day.contains(&wait));
        true
    });
}

#[test]
fn fuzzed_cron_expressions_yield_increasing_times() {
    let seeds =
        ["0 2 * * 1-5", "*/15 9-17 1,15 JAN-jun *", "30 0 0 L * *", "@daily", "0 0 * * 5#3"];
    Fuzzer::new(&seeds, "*¦/¦-¦,¦L¦W¦#¦?¦+¦@¦SUN¦0¦7¦31¦60¦ 2").cases(500).fuzz_text(|text| {
        let Ok(cron) = Cron::new(text, "Europe/Oslo") else { return false };
        let times = std::iter::successors(Some(now()), |&time| cron.find_next_occurrence(time));
        assert!(times.take(4).is_sorted_by(|earlier, later| earlier < later));
        true
    });
}

#[test]
fn fuzzed_ids_and_names_are_safe_in_a_path() {
    let seeds = [
        "s_0123456789",
        "t_abcdefghjk",
        "k_0123456789abcdef",
        "run_1799069003_046dcfde9b",
        "#t_abcdefghjk.2",
        "approve-reads",
    ];
    Fuzzer::new(&seeds, "s_¦t_¦run_¦_¦.¦..¦/¦#¦+¦A¦u").fuzz_text(|text| {
        if midwatch_config::is_plain_name(text) {
            assert_eq!(std::path::Path::new(text).file_name().unwrap(), text);
        }
        let run = serde_json::from_value::<RunId>(json!(text)).ok().map(|id| id.to_string());
        let id = run.or_else(|| Some(round_trip::<IdempotencyKey>(text)?.to_string()));
        if let Some(id) = &id {
            assert_eq!(id, text);
            assert!(id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_'));
        }
        id.is_some()
            || round_trip::<ChannelId>(text).is_some()
            || round_trip::<Permissions>(text).is_some()
    });
}

#[test]
fn fuzzed_text_is_truncated_at_character_boundaries() {
    Fuzzer::new(&["Fix the café's 𝄞 test\nThen stop."], "…¦\n").fuzz_text(|text| {
        let first = truncate_first_line(text, 12);
        assert!(first.chars().count() <= 13 && !first.contains('\n'));
        assert!(text.trim_start().starts_with(first.trim_end_matches('…')));
        assert!(
            text.len() <= 12
                || text.ends_with(truncate_to_tail(text, 12).split_once('\n').unwrap().1)
        );
        true
    });
}

#[test]
fn fuzzed_json_round_trips_through_every_format() {
    fn compute_depth(value: &Value) -> usize {
        let deepest = |inner: Option<usize>| 1 + inner.unwrap_or_default();
        match value {
            Value::Array(items) => deepest(items.iter().map(compute_depth).max()),
            Value::Object(fields) => deepest(fields.values().map(compute_depth).max()),
            _ => 0,
        }
    }
    let seeds =
        [r#"{ "a" : [1.50, "x \\u003c \u003c <"], "b\"[": {"c": null} }"#, r#"" \u2028é ""#];
    Fuzzer::new(&seeds, crate::JSON).fuzz_text(|text| {
        let Some(json) = round_trip::<RawJson>(text) else { return false };
        for form in
            [add_go_escapes(json.to_string()), json.to_pretty_string(), json.to_compact_string()]
        {
            assert_eq!(form.parse::<RawJson>().unwrap(), json);
        }
        if let Ok(value) = serde_json::from_str::<Value>(text) {
            assert_eq!(json.decode::<Value>().unwrap(), value);
            // For a duplicate key, `value` keeps only the last entry.
            assert!(json.measure_depth() >= compute_depth(&value));
            assert_eq!(RawJson::from_value(&value).measure_depth(), compute_depth(&value));
        }
        true
    });
}
