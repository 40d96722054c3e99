//! How each real agent reports its provider's failures, and how a turn recovers from them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use midwatch_scripted_model::{Peer, ProviderError, Reply};
use midwatch_testkit::wait_until;
use serde_json::Value;

use crate::fixture::{AgentFixture, for_each_peer};

for_each_peer!(turn_outlasts_provider_failures_in_one_attempt);

/// Waits until the turn of the session `s` is in its `count`th backoff, and returns that event.
fn wait_for_backoff(fixture: &AgentFixture, count: usize) -> Value {
    wait_until("the backoff", || {
        let status = fixture.run_json(&["status", "s"]);
        assert!(status["result"].is_null(), "{status}");
        let events = fixture.read_events("s", "turn.held").into_iter();
        let event = events.filter(|event| event["hit"].is_string()).nth(count - 1);
        event.filter(|_| !fixture.run_json(&["inbox"])[0].is_null())
    })
}

fn turn_outlasts_provider_failures_in_one_attempt(peer: Peer) {
    let resets_in = Duration::from_hours(5);
    let mut failures = vec![
        (Reply::Reject(ProviderError::Overloaded), "provider_unavailable"),
        (Reply::Reject(ProviderError::CreditSpent), "account_error"),
        (Reply::Reject(ProviderError::LoginRejected), "login_required"),
    ];
    let reports_quota = matches!(peer, Peer::Claude | Peer::Codex);
    failures.extend(reports_quota.then_some((Reply::UsageLimit { resets_in }, "usage_limit")));

    let failure_index = Arc::new(AtomicUsize::new(0));
    let (model_failures, model_index) = (failures.clone(), failure_index.clone());
    // OpenCode compacts a full conversation by itself, with a summary that the model writes.
    let summary_marker = if peer == Peer::OpenCode { "Scripted" } else { "taking over" };
    let fixture = AgentFixture::new(peer, |_| {
        move |conversation| match conversation.prompt() {
            prompt if prompt.contains("BLOCK") => Reply::SafetyBlock,
            _ if conversation.text.contains(summary_marker) => {
                Reply::Say("API Error: 529 is now retried, as is a usage limit.".into())
            }
            _ => match model_failures.get(model_index.load(Ordering::SeqCst)) {
                Some((reply, _)) => reply.clone(),
                None => Reply::Reject(ProviderError::ContextFull),
            },
        }
    });
    fixture.write_config_file("limits.backoff = '10m'");
    let options = ["--unattended", "--verify", "true", "--attempts", "1", "--detach"];
    fixture.run_session("Feed the walrus.", &options).assert_exit_code(0);
    for (index, (_, expected_cause)) in failures.iter().enumerate() {
        let backoff = wait_for_backoff(&fixture, index + 1);
        assert_eq!(backoff["cause"], *expected_cause, "{backoff}");
        if *expected_cause == "usage_limit" {
            let quota = fixture.run_json(&["usage", "--quota"]);
            assert_eq!(quota[0]["meters"][0]["resets_at"], backoff["until"], "{quota}");
        }
        failure_index.store(index + 1, Ordering::SeqCst);
        fixture.run_cli(&["answer", &fixture.get_only_inbox_id(), "retry"]).assert_exit_code(0);
    }
    fixture.run_cli(&["await", "s"]).assert_exit_code(0);
    let restart_count = fixture.read_events("s", "conversation.lost").len();
    assert_eq!(restart_count, usize::from(peer != Peer::OpenCode));

    fixture
        .run_cli(&["send", "s", "BLOCK"])
        .assert_exit_code(10)
        .assert_stderr_contains("[agent_refused]");
    fixture.stop_session();
}
