//! Tests of the pure functions: the wake decision, session health and time windows.

use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};
use midwatch_api::heartbeat::WakeReason as Reason;
use midwatch_api::heartbeat::{HeartbeatSettings, Preferences, WakeSource, Window};
use midwatch_api::session::{ProviderBackoff, SessionStatus};
use midwatch_api::{Code, HumanDuration, SessionId};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::{is_allowed, parked_session_inputs, parse_policy_with_config};
use crate::decision::{ConditionStatus, Decision, DecisionInputs, Target};
use crate::health::assess_health;
use crate::{Content, HealthInputs, Source, resolve, time_windows};
use midwatch_supervisor::WorkerConnection;

const NOON: Timestamp = Timestamp::constant(1_800_014_400, 0);

/// The conditions that block a wake, in the order of the table in docs/heartbeats.md.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Blocker {
    CycleFull,
    DailyCapReached,
    DisabledInConfig,
    NoFile,
    Invalid,
    DisabledInFile,
    Empty,
    Quiet,
    InCooldown,
    NotFound,
    NoEligibleSession,
    Prompting,
    TakenOver,
    ProviderBackingOff,
    ConditionNotMet,
}
use Blocker::*;

/// `NoFile` and `Invalid` precede `DisabledInFile`, because such a file has no `enabled` value.
const REASON_BY_BLOCKER: [(Blocker, Reason); 15] = [
    (CycleFull, Reason::HeartbeatRateLimited),
    (DailyCapReached, Reason::HeartbeatRateLimited),
    (DisabledInConfig, Reason::HeartbeatDisabled),
    (NoFile, Reason::HeartbeatNoPolicy),
    (Invalid, Reason::HeartbeatInvalid),
    (DisabledInFile, Reason::HeartbeatDisabled),
    (Empty, Reason::HeartbeatEmpty),
    (Quiet, Reason::QuietWindow),
    (InCooldown, Reason::WakeCoalesced),
    (NotFound, Reason::SessionNotFound),
    (NoEligibleSession, Reason::HeartbeatNoEligibleSession),
    (Prompting, Reason::SessionPromptActive),
    (TakenOver, Reason::SessionNotAttachable),
    (ProviderBackingOff, Reason::SessionUnhealthy),
    (ConditionNotMet, Reason::NothingToDo),
];

fn arb_blockers() -> impl Strategy<Value = Vec<Blocker>> {
    proptest::sample::subsequence(REASON_BY_BLOCKER.map(|row| row.0).to_vec(), 0..4)
}

fn arb_source() -> impl Strategy<Value = WakeSource> {
    select(&[WakeSource::Scheduler, WakeSource::Manual, WakeSource::HarnessReentry])
}

fn with_decision_inputs<T>(
    present: &[Blocker],
    source: WakeSource,
    test: impl FnOnce(DecisionInputs<'_>) -> T,
) -> T {
    let has = |blocker| present.contains(&blocker);
    let text_if = |blocker, text| if has(blocker) { text } else { "" };
    let quiet = "preferences: {quiet_windows: {timezone: UTC, start: 12:00, end: 12:01}}";
    let file = format!(
        "---\n{}\n{}\n{}\n---\n{}Look.",
        text_if(DisabledInFile, "enabled: false"),
        text_if(Invalid, "cron: 1"),
        text_if(Quiet, quiet),
        text_if(Empty, "# "),
    );
    let config = HeartbeatSettings { enabled: !has(DisabledInConfig), ..Default::default() };
    let absent = || resolve(&Source::for_file("x".as_ref()), &Content::Absent, config);
    let policy = &if has(NoFile) { absent() } else { parse_policy_with_config(config, file) };

    let mut health_inputs =
        HealthInputs { is_prompting: has(Prompting), ..parked_session_inputs(SessionId::random()) };
    health_inputs.snapshot.status =
        if has(TakenOver) { SessionStatus::TakenOver } else { SessionStatus::Parked };
    let backoff = has(ProviderBackingOff)
        .then_some(ProviderBackoff { until: Timestamp::MAX, cause: Code::UsageLimit });
    let target = &match () {
        () if has(NotFound) => Target::NotFound,
        () if has(NoEligibleSession) => Target::NoEligibleSession,
        () => Target::Session(assess_health(
            health_inputs,
            true,
            backoff,
            HumanDuration::from_minutes(2),
            NOON,
        )),
    };
    test(DecisionInputs {
        now: NOON,
        source,
        policy,
        is_cycle_full: has(CycleFull),
        daily_cap_until: has(DailyCapReached).then(|| NOON + 3.hours()),
        last_wake: Some(NOON - if has(InCooldown) { 59 } else { 60 }.seconds()),
        target,
        condition: if has(ConditionNotMet) {
            ConditionStatus::NotMet
        } else {
            ConditionStatus::Met
        },
    })
}

fn arb_preferences() -> impl Strategy<Value = Preferences> {
    let zones = select(&[
        "UTC",
        "America/St_Johns",
        "Australia/Lord_Howe",
        "Europe/Oslo",
        "Asia/Kathmandu",
    ]);
    let time = |minute: u32| format!("{}:{:02}", minute / 60, minute % 60).parse().unwrap();
    let window = (zones, 0..96u32, 1..96u32).prop_map(move |(zone, start, length)| Window {
        timezone: TimeZone::get(zone).unwrap(),
        start: time(start * 15),
        end: time(((start + length - 1) % 96 + 1) * 15),
    });
    let windows = || proptest::collection::vec(window.clone(), 0..3);
    (windows(), windows()).prop_map(|(active_hours, quiet_windows)| Preferences {
        min_interval: HumanDuration::from_minutes(5),
        active_hours,
        quiet_windows,
    })
}

/// Generates times in the day before an offset transition, in either direction, of one of the zones
/// above.
fn arb_time() -> impl Strategy<Value = Timestamp> {
    let transitions = select(&[
        "2027-03-14",
        "2027-03-28",
        "2027-04-04",
        "2027-10-03",
        "2027-10-31",
        "2027-11-07",
    ]);
    (transitions, 0..86_400_000i64).prop_map(|(day, offset_ms)| {
        format!("{day}T06:00Z").parse::<Timestamp>().unwrap() - offset_ms.milliseconds()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), ..ProptestConfig::with_cases(1000) })]

    #[test]
    fn first_matching_blocker_determines_the_reason(present in arb_blockers(), source in arb_source()) {
        let first = REASON_BY_BLOCKER.iter().find(|(blocker, _)| present.contains(blocker));
        let expected = match first {
            Some((InCooldown, _)) if source == WakeSource::Manual => Decision::Refuse(Reason::CooldownActive),
            Some(&(_, reason)) => Decision::Refuse(reason),
            None => Decision::Send,
        };
        prop_assert_eq!(with_decision_inputs(&present, source, |inputs| inputs.decide()), expected);
    }

    #[test]
    fn wake_if_runs_only_without_other_blockers(present in arb_blockers()) {
        let unchecked = |inputs: DecisionInputs<'_>| DecisionInputs { condition: ConditionStatus::NotRun, ..inputs }.decide();
        let is_run = with_decision_inputs(&present, WakeSource::Scheduler, unchecked) == Decision::EvaluateCondition;
        prop_assert_eq!(is_run, present.iter().all(|&blocker| blocker == ConditionNotMet));
    }

    #[test]
    fn every_refusal_has_a_later_retry_time(present in arb_blockers(), source in arb_source()) {
        with_decision_inputs(&present, source, |inputs| {
            if let Decision::Refuse(reason) = inputs.decide() {
                assert!((NOON + 1.seconds()..=NOON + 24.hours()).contains(&inputs.compute_retry_time(reason, 0)));
            }
        });
    }

    #[test]
    fn next_allowed_time_is_the_earliest_allowed_time(hours in arb_preferences(), from in arb_time()) {
        // Every window bound and zone offset here is a multiple of 15 minutes.
        let quarters = (from.as_second() / 900 + 1..).map(|index| Timestamp::from_second(index * 900).unwrap());
        let mut candidates = [from].into_iter().chain(quarters).take_while(|&time| time < from + 48.hours());
        let expected = candidates.find(|&time| is_allowed(&hours, time));
        prop_assert_eq!(time_windows::find_next_allowed_time(&hours, from), expected);
    }

    #[test]
    fn allowed_ranges_contain_exactly_the_allowed_times(hours in arb_preferences(), from in arb_time(), minutes in 0..2880i64) {
        let (ranges, time) = (time_windows::list_allowed_ranges(&hours, from, from + 48.hours()), from + minutes.minutes());
        let is_within = ranges.iter().any(|range| (range.from..range.until).contains(&time));
        prop_assert_eq!(is_within, is_allowed(&hours, time));
        prop_assert!(ranges.array_windows().all(|[first, next]| first.until < next.from));
    }
}

#[test]
fn health_reports_the_first_ineligible_reason() {
    use SessionStatus::{Live, Parked, Stopped, TakenOver};
    let lost = |seconds: i64| Some(WorkerConnection::Lost { since: NOON - seconds.seconds() });
    let connected = Some(WorkerConnection::Connected);
    for (presence, connection, is_prompting, failure, expected) in [
        (Parked, None, false, None, "idle healthy -"),
        (Parked, None, false, Some(Code::CheckFailed), "idle healthy -"),
        (Live, connected, false, None, "idle healthy -"),
        (Live, connected, true, None, "prompting healthy session_prompt_active"),
        (Live, None, true, None, "prompting unknown session_health_unknown"),
        (Live, lost(119), false, None, "detached healthy session_unhealthy"),
        (Live, lost(120), true, Some(Code::Stalled), "detached stale session_health_stale"),
        (Live, Some(WorkerConnection::Exited), true, None, "detached dead session_health_dead"),
        (Stopped, None, false, None, "stopped dead session_health_dead"),
        (Parked, None, false, Some(Code::Stalled), "idle degraded session_health_hung"),
        (TakenOver, None, false, None, "idle healthy session_not_attachable"),
        (Parked, None, false, Some(Code::LoginRequired), "idle healthy session_unhealthy"),
    ] {
        let mut inputs =
            HealthInputs { is_prompting, connection, ..parked_session_inputs(SessionId::random()) };
        inputs.snapshot.status = presence;
        inputs.snapshot.turn.result.as_mut().unwrap().error =
            failure.map(|code| code.with_message(""));
        let health = assess_health(inputs, true, None, HumanDuration::from_minutes(2), NOON);
        let reason = health.ineligible_reason.map_or("-".into(), |reason| reason.to_string());
        assert_eq!(format!("{} {} {reason}", health.state, health.health), expected);
        assert_eq!(health.eligible, reason == "-");
    }
}
