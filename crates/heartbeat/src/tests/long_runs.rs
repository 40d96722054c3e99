//! Simulates days and years of wakes with random daemon crashes.

use std::ops::Range;

use jiff::{SignedDuration, Timestamp, ToSpan};
use midwatch_api::heartbeat::{Policy, WakeReason, WakeSource, WakeSubject};
use midwatch_api::{IdempotencyKey, SessionId};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::is_allowed;
use super::simulation::{AGENT, CrashPoint, Simulation};
use crate::{TargetSelector, WakeNotification};

/// 2027-01-01, 00:00 UTC.
const START: Timestamp = Timestamp::constant(1_798_761_600, 0);
const DAY: SignedDuration = SignedDuration::from_hours(24);

fn format_policy(preferences: &str) -> String {
    format!("---\npreferences: {{{preferences}}}\n---\nLook.")
}

/// Simulates a year, and returns the time ranges in which no daemon was running.
async fn simulate_year(
    simulation: &mut Simulation,
    sessions: &[SessionId],
) -> Vec<Range<Timestamp>> {
    let mut rng = TestRng::from_seed(RngAlgorithm::ChaCha, &[6; 32]);
    let (mut outages, mut random_below) = (Vec::new(), |bound: u32| rng.next_u32() % bound);
    while simulation.state().now < START + DAY * 365 {
        let crashes = [CrashPoint::BeforePrompt, CrashPoint::AfterPrompt];
        simulation.state().crash = crashes.get(random_below(60) as usize).copied();
        let next = simulation.run_cycle().await;
        let now = simulation.state().now;
        simulation.state().crash = None;
        match (next, random_below(40)) {
            (None, _) | (_, 0) => {
                let minutes =
                    if random_below(4) == 0 { random_below(3 * 24 * 60) } else { random_below(10) };
                outages.push(now..now + i64::from(minutes).minutes());
                simulation.state().now = now + i64::from(minutes).minutes();
                simulation.restart().await;
            }
            (Some(next), 1..=4) => {
                simulation.state().now =
                    next.min(now + i64::from(random_below(120)).minutes()).max(now);
                simulation.request_wake(sessions[random_below(2) as usize % sessions.len()]).await;
            }
            (Some(next), _) => simulation.state().now = next.max(now),
        }
    }
    outages
}

/// Checks the wakes of `session` at every minute of the year. All simulated times are whole
/// minutes.
fn assert_wake_invariants(
    policy: &Policy,
    wakes: &[(Timestamp, SessionId, WakeSource)],
    outages: &[Range<Timestamp>],
    session: SessionId,
) {
    let (cooldown, cap) =
        (policy.config.wake_cooldown, policy.config.max_wakes_per_day.get() as usize);
    let (mut last, mut session_wakes) =
        (None, wakes.iter().filter(|wake| wake.1 == session).peekable());
    for now in START.series(1.minutes()).take(365 * 24 * 60) {
        let is_due = policy.preferences.min_interval.add_to(last.unwrap_or(START)) <= now;
        let is_past_cooldown = last.is_none_or(|last| cooldown.add_to(last) <= now);
        let count_last_day = || {
            wakes.partition_point(|wake| wake.0 <= now)
                - wakes.partition_point(|wake| wake.0 <= now - DAY)
        };
        if let Some(&(_, _, source)) = session_wakes.next_if(|wake| wake.0 == now) {
            assert!(is_allowed(&policy.preferences, now), "a wake outside its hours, at {now}");
            assert!(is_past_cooldown, "a wake within the cooldown, at {now}");
            assert!(count_last_day() <= cap, "a wake over the cap, at {now}");
            assert!(is_due || source == WakeSource::Manual, "a wake within the interval, at {now}");
            assert!(session_wakes.peek().is_none_or(|next| next.0 > now), "two wakes at {now}");
            last = Some(now);
        } else if is_due
            && is_past_cooldown
            && is_allowed(&policy.preferences, now)
            && count_last_day() < cap
        {
            assert!(
                outages.iter().any(|outage| outage.contains(&now)),
                "a wake is missing at {now}"
            );
        }
    }
}

async fn check_year(config: &str, preferences: &str, workspace_count: usize) -> Simulation {
    let mut simulation = Simulation::new(START, config, &format_policy(preferences));
    let mut sessions = Vec::new();
    for index in 0..workspace_count {
        sessions.push(simulation.open_session(format!("/{index}")).await);
    }
    let outages = simulate_year(&mut simulation, &sessions).await;
    let engine = simulation.engine();
    let policy = engine.load_policy(&engine.find_source("/".as_ref(), AGENT).unwrap());
    let state = simulation.state();
    let wakes = state
        .prompts
        .iter()
        .map(|(at, prompt)| (*at, prompt.session.unwrap(), prompt.origin.source));
    let wakes: Vec<_> = wakes.collect();
    assert!(policy.valid && wakes.len() > 600 && outages.len() > 50, "{} wakes", wakes.len());
    for session in sessions {
        assert_wake_invariants(&policy, &wakes, &outages, session);
    }
    // Crashes have neither added nor lost an event, and only about a week of events is retained.
    let events = simulation.list_events();
    let sent = events.iter().filter(|event| event.reason == WakeReason::WakeSent);
    let since_first = state.prompts.iter().filter(|(at, _)| *at >= events[0].at);
    assert!(sent.map(|event| event.at).eq(since_first.map(|(at, _)| *at)));
    assert!(state.now.duration_since(events[0].at) < DAY * 12);
    drop(state);
    simulation
}

#[tokio::test]
async fn overnight_windows_apply_across_dst_transitions_for_a_year() {
    let preferences = "min_interval: 2h10m, active_hours: {timezone: Europe/Oslo, start: 22:00, end: 6:00}, \
                 quiet_windows: {timezone: Europe/Oslo, start: 1:00, end: 2:30}";
    check_year("heartbeat.wake_cooldown = '45m'", preferences, 1).await;
}

#[tokio::test]
async fn a_year_in_zones_with_half_hour_offsets_and_a_half_hour_of_dst() {
    let preferences = "min_interval: 7h, active_hours: [{timezone: Australia/Lord_Howe, start: 2:15, end: 9:00}, \
                 {timezone: Asia/Kolkata, start: 18:00, end: 24:00}], \
                 quiet_windows: {timezone: America/St_Johns, start: 12:00, end: 14:10}";
    check_year("heartbeat.wake_cooldown = '8h'", preferences, 1).await;
}

#[tokio::test]
async fn a_year_of_abandoned_sessions_stays_under_the_daily_cap() {
    let preferences =
        "min_interval: 5h, quiet_windows: {timezone: America/New_York, start: 23:00, end: 7:00}";
    let simulation = check_year("heartbeat.max_wakes_per_day = 3", preferences, 2).await;
    let notices = &simulation.state().notices;
    assert!((100..=366).contains(&notices.len()), "{} notices", notices.len());
    assert!(notices[0].contains("3 wakes in 24 hours"));
}

#[tokio::test]
async fn empty_policy_or_failing_wake_if_sends_no_wake_for_a_day() {
    for (config, policy, reason, expected_run_count) in [
        ("agents.watch.wake_if = 'true'", "# Chores\n- [ ]", WakeReason::HeartbeatEmpty, 0),
        ("agents.watch.wake_if = 'false'", "Look.", WakeReason::NothingToDo, 48),
    ] {
        let simulation = Simulation::new(START, config, policy);
        simulation.open_session("/".into()).await;
        simulation.run_until(START + DAY + 1.seconds()).await;
        let reasons: Vec<_> = simulation.list_events().iter().map(|event| event.reason).collect();
        assert_eq!(reasons, [reason; 48]);
        let state = simulation.state();
        assert_eq!(
            (state.prompts.len(), state.notices.len(), state.condition_run_count),
            (0, 0, expected_run_count)
        );
    }
}

#[tokio::test]
async fn excess_wakes_are_spread_over_cycles_and_deferred_once_each() {
    let simulation = Simulation::new(START, "heartbeat.max_wakes_per_cycle = 10", "Look.");
    for index in 0..45 {
        simulation.open_session(format!("/{index}")).await;
    }
    simulation.run_until(START + 40.minutes()).await;
    let minutes: Vec<_> = simulation
        .state()
        .prompts
        .iter()
        .map(|entry| entry.0.duration_since(START).as_mins())
        .collect();
    assert_eq!(minutes, (0..45).map(|index| 30 + index / 10).collect::<Vec<_>>());
    assert_eq!(simulation.list_events().len(), 45 + 35);
}

#[tokio::test]
async fn notifications_wait_for_the_window_and_survive_crashes() {
    let preferences = "min_interval: 30d, active_hours: {timezone: UTC, start: 9:00, end: 17:00}";
    let mut simulation = Simulation::new(START, "", &format_policy(preferences));
    let session = simulation.open_session("/".into()).await;
    let build_notification = |text: &str| WakeNotification {
        key: IdempotencyKey::random(),
        source: WakeSource::HarnessReentry,
        text: text.into(),
        subject: WakeSubject::default(),
    };
    let notifications =
        [build_notification("First is done."), build_notification("Second is done.")];
    for notification in notifications.iter().chain(&notifications) {
        simulation.engine().notify_session(session, notification.clone()).await.unwrap();
        simulation
            .run_until(simulation.state.lock().map(|state| state.now).unwrap() + 1.hours())
            .await;
    }
    simulation.run_until(START + 9.hours()).await;
    for crash in [CrashPoint::BeforePrompt, CrashPoint::AfterPrompt] {
        simulation.state().crash = Some(crash);
        assert_eq!(simulation.run_cycle().await, None);
        simulation.restart().await;
    }
    simulation.engine().notify_session(session, notifications[0].clone()).await.unwrap();
    simulation.run_until(START + DAY * 2).await;
    assert_eq!(simulation.count_prompts_from(WakeSource::HarnessReentry), 1);
    let status = simulation
        .engine()
        .load_status("/".into(), AGENT, TargetSelector::Named(Some(session)))
        .unwrap();
    assert_eq!(status.next_wake_at, Some(START + 9.hours() + DAY * 30));
    let (at, prompt) = &simulation.state().prompts[0];
    assert_eq!(*at, START + 9.hours());
    assert!(prompt.text.contains("First is done.\n\nSecond is done.\n\nLook."), "{}", prompt.text);
}
