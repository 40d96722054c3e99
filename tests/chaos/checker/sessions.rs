//! Invariants of turns, answers and wakes.

use serde_json::Value;

use super::{Violations, filter_by_type, require, take_words};
use crate::chaos_env::{items, text};
use crate::observations::Observations;

/// The error codes with which a turn may fail after a kill, a stop or a failed check.
const EXPECTED_ERROR_CODES: [&str; 5] =
    ["interrupted", "agent_crashed", "worker_unreachable", "cancelled", "check_failed"];

struct Turn<'a> {
    session: &'a str,
    name: String,
    queued: &'a Value,
    starts: usize,
    ends: Vec<&'a Value>,
    /// The events between `turn.started` and `turn.ended`.
    events: &'a [Value],
}

fn parse_turns<'a>((session, log): (&'a String, &'a Vec<Value>)) -> impl Iterator<Item = Turn<'a>> {
    filter_by_type(log, "turn.queued").map(move |queued| {
        let is_own = |event: &Value, kind| event["type"] == kind && event["turn"] == queued["turn"];
        let position_of =
            |kind| log.iter().position(|event| is_own(event, kind)).unwrap_or(log.len());
        Turn {
            session,
            name: format!("turn {} of {session}", queued["turn"]),
            queued,
            starts: log.iter().filter(|event| is_own(event, "turn.started")).count(),
            ends: log.iter().filter(|event| is_own(event, "turn.ended")).collect(),
            events: log
                .get(position_of("turn.started")..position_of("turn.ended"))
                .unwrap_or_default(),
        }
    })
}

pub(super) fn check_sessions(observations: &Observations<'_>, violations: &mut Violations) {
    let turns: Vec<_> = observations.sessions.iter().flat_map(parse_turns).collect();
    for turn in &turns {
        check_turn(observations, turn, violations);
    }
    check_prompts(observations, &turns, violations);
    check_replies(observations, &turns, violations);
    check_wakes(observations, &turns, violations);
}

fn check_turn(observations: &Observations<'_>, turn: &Turn<'_>, violations: &mut Violations) {
    let Turn { session, name, queued, .. } = turn;
    require!(violations, turn.starts <= 1 && turn.ends.len() <= 1, Repeated, "{name} ran twice");
    require!(violations, !turn.ends.is_empty(), StuckOrUnreported, "{name} never ends");
    let Some(end) = turn.ends.first() else { return };
    let (error, rules) = (&end["error"], &queued["rules"]);
    // The scripted agent fails when its relay is killed.
    let has_lost_relay = error["code"] == "agent_error"
        && turn.events.iter().any(|event| event["action"]["kind"] == "other");
    let is_explained =
        error.is_null() || EXPECTED_ERROR_CODES.contains(&text(&error["code"])) || has_lost_relay;
    require!(violations, is_explained, UnexpectedError, "{name}: {error}");

    if let (Some(verify), "done") = (rules["verify"].as_str(), text(&end["outcome"])) {
        let last = turn
            .events
            .iter()
            .rfind(|event| event["type"] == "prompt" || event["type"] == "check.ended");
        let job = verify.split(' ').nth(2).unwrap();
        let has_passed = last.is_some_and(|check| check["exit_code"] == 0)
            && observations.ledger.count(&["passed", job]) > 0;
        require!(violations, has_passed, Unverified, "{name} is done, and `{verify}` never passed");
    }

    let has_hook_call = |call: &Value| call["id"] == *session && call["turn"] == queued["turn"];
    let has_hook_call =
        rules["origin"].is_object() || observations.hook_payloads.iter().any(has_hook_call);
    require!(
        violations,
        has_hook_call,
        StuckOrUnreported,
        "no hook was called at the end of {name}"
    );

    // A later prompt or a stop shows that a user has handled the interruption.
    let is_handled = |event: &Value| {
        event["type"] == "session.stopping"
            || (event["type"] == "turn.queued" && event["seq"].as_u64() > end["seq"].as_u64())
    };
    let is_noticed = error["code"] != "interrupted"
        || observations.sessions[*session].iter().any(is_handled)
        || observations.ledger.count(&["noticed", session]) > 0
        || items(&observations.inbox).iter().any(|item| item["session"] == *session);
    require!(
        violations,
        is_noticed,
        StuckOrUnreported,
        "{name} was interrupted, and the inbox never said so"
    );
}

/// A prompt becomes at most one turn, and exactly one if it was acknowledged. The agent runs at
/// most once per logged `prompt` event.
fn check_prompts(observations: &Observations<'_>, turns: &[Turn<'_>], violations: &mut Violations) {
    let ledger = &observations.ledger;
    for [job] in ledger.find_by_prefix(&["asking"]).into_iter().map(take_words) {
        let own: Vec<_> = turns.iter().filter(|turn| turn.queued["prompt"] == job).collect();
        require!(violations, own.len() <= 1, Repeated, "{job} became {} turns", own.len());
        for [session] in ledger.find_by_prefix(&["accepted", job]).into_iter().map(take_words) {
            let is_present = own.iter().any(|turn| turn.session == session);
            require!(
                violations,
                is_present,
                Lost,
                "{session} accepted {job}, and has no such turn"
            );
        }
        let prompts = own.iter().flat_map(|turn| filter_by_type(turn.events, "prompt")).count();
        let acts = ledger.count(&["began", job]);
        require!(
            violations,
            acts <= prompts,
            Repeated,
            "{job} ran {acts} times on {prompts} prompts"
        );
    }
}

/// Every status and answer that was reported to a client matches the logs.
fn check_replies(observations: &Observations<'_>, turns: &[Turn<'_>], violations: &mut Violations) {
    let entries_for = |kind, prefix| {
        let lines = observations.ledger.find_by_prefix(&[kind]).into_iter().map(take_words::<3>);
        lines.filter(move |[id, ..]| id.starts_with(prefix))
    };
    for [session, status, turn_number] in entries_for("told", "s_") {
        let turn =
            turns.iter().find(|turn| turn.name == format!("turn {turn_number} of {session}"));
        let is_consistent =
            turn.and_then(|turn| turn.ends.first()).is_some_and(|end| end["outcome"] == status);
        require!(
            violations,
            is_consistent,
            Lost,
            "turn {turn_number} of {session} was said to be {status}"
        );
    }
    for [session, ..] in entries_for("stopped", "s_") {
        let last = observations.sessions.get(session).and_then(|log| log.last());
        let is_consistent = last.is_some_and(|event| event["type"] == "session.stopped");
        require!(violations, is_consistent, Lost, "{session} was said to be stopped");
    }
    for [request, verdict, _] in entries_for("answered", "i_") {
        let mut answers = observations
            .sessions
            .values()
            .flat_map(|log| filter_by_type(log, "permission.answered"));
        let is_consistent =
            answers.any(|answer| answer["id"] == request && answer["verdict"] == verdict);
        require!(violations, is_consistent, Lost, "the answer to {request} is in no log");
    }
}

/// Wakes that are recorded as sent correspond one to one to turns with a wake origin.
fn check_wakes(observations: &Observations<'_>, turns: &[Turn<'_>], violations: &mut Violations) {
    let woken =
        turns.iter().filter_map(|turn| turn.queued["rules"]["origin"]["wake_event_id"].as_str());
    let woken: Vec<_> = woken.collect();
    let sent = observations
        .wakes
        .iter()
        .filter(|event| event["result"] == "sent")
        .map(|event| text(&event["event_id"]));
    let reported = observations.ledger.find_by_prefix(&["woke"]);
    for wake in sent.chain(reported.iter().map(|line| line[0].as_str())) {
        let count = woken.iter().filter(|id| **id == wake).count();
        require!(violations, count >= 1, Lost, "the wake {wake} was sent, and is in no log");
        require!(violations, count <= 1, Repeated, "the wake {wake} became {count} turns");
    }
    for wake in woken {
        let is_recorded = observations.wakes.iter().any(|event| event["event_id"] == wake);
        require!(
            violations,
            is_recorded,
            StuckOrUnreported,
            "the wake {wake} is not among the decisions"
        );
    }
}
