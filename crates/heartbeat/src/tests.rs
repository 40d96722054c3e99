//! Tests that need no daemon: policy parsing, the wake decision, and a year on a simulated clock.

mod decisions;
mod long_runs;
mod policies;
mod simulation;

use jiff::Timestamp;
use midwatch_api::SessionId;
use midwatch_api::heartbeat::{HeartbeatSettings, Policy, Preferences, Window};
use serde_json::json;

use crate::{Content, HealthInputs, Source, resolve};

fn parse_policy_with_config(config: HeartbeatSettings, file: impl AsRef<[u8]>) -> Policy {
    resolve(
        &Source::for_file("/somewhere/HEARTBEAT.md".as_ref()),
        &Content::from_reader(file.as_ref()),
        config,
    )
}

fn parse_policy(file: impl AsRef<[u8]>) -> Policy {
    parse_policy_with_config(HeartbeatSettings::default(), file)
}

/// Returns the health inputs of a parked session whose only turn is done.
fn parked_session_inputs(id: SessionId) -> HealthInputs {
    let snapshot = json!({
        "id": id, "kind": "session", "status": "done", "pending_permission": false,
        "agent": "watch", "folder": "/", "permissions": "approve-edits", "presence": "parked",
        "requests": [], "turn": 1, "title": "go", "attempt": 1, "first_seq": 1, "seq": 9,
        "queued_at": Timestamp::UNIX_EPOCH, "spent": {},
        "result": { "outcome": "done", "proof": "unchecked", "usage": {}, "denied": [] },
    });
    HealthInputs {
        snapshot: serde_json::from_value(snapshot).unwrap(),
        is_prompting: false,
        connection: None,
    }
}

/// A reference implementation of the window rule that uses calendar times instead of offsets.
fn is_allowed(preferences: &Preferences, time: Timestamp) -> bool {
    let is_in = |window: &Window| {
        let local_time = window.timezone.to_datetime(time);
        let minute = i64::from(local_time.hour()) * 60 + i64::from(local_time.minute());
        let (start, end) = (window.start.as_seconds() / 60, window.end.as_seconds() / 60);
        if start < end { start <= minute && minute < end } else { start <= minute || minute < end }
    };
    (preferences.active_hours.is_empty() || preferences.active_hours.iter().any(is_in))
        && !preferences.quiet_windows.iter().any(is_in)
}
