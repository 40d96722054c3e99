//! Wakes on each real agent.

use midwatch_scripted_model::{Conversation, Peer, Reply};
use serde_json::json;

use crate::fixture::{AgentFixture, for_each_peer};

for_each_peer!(wake_keeps_history_and_tools_and_denies_edits);

/// Under `approve-all` the agent starts in a mode without permission requests, which a wake must
/// override.
fn wake_keeps_history_and_tools_and_denies_edits(peer: Peer) {
    let fixture = AgentFixture::new(peer, |test_env| {
        let directory = test_env.path("");
        let write = move |name| Reply::Write { path: directory.join(name), content: "x\n".into() };
        move |conversation: &Conversation| {
            // After an interrupted turn, an agent resends that prompt together with the next.
            let markers = ["the heron", "Check the tide", "was denied", "EDIT"];
            let marker =
                markers.into_iter().max_by_key(|marker| conversation.prompt().rfind(marker));
            match (marker, conversation.tool_results.len()) {
                (Some("Check the tide"), 0) => conversation.call_tool("heartbeat_show", json!({})),
                (Some("Check the tide"), 1) => write("by-the-wake"),
                (Some("EDIT"), 0) => write("by-the-user"),
                _ => Reply::Say("HEARTBEAT_OK".into()),
            }
        }
    });
    fixture.write_file(&format!("../home/agents/{}/HEARTBEAT.md", peer.name()), "Check the tide.");
    fixture.write_config_file("limits.answer = '50ms'");
    fixture
        .run_session("Remember the heron.", &["--permissions", "approve-all"])
        .assert_exit_code(0);

    fixture
        .run_cli(&["heartbeat", "wake", peer.name()])
        .assert_exit_code(0)
        .assert_stdout_contains("sent: turn 2");
    fixture
        .run_cli(&["await", "s", "--until", "done"])
        .assert_exit_code(0)
        .assert_stdout_contains("denied: edit");
    let requests = fixture.model.requests();
    let shown = requests
        .iter()
        .find(|request| request.tool_results.iter().any(|result| result.contains("hs_")));
    assert!(shown.is_some_and(|conversation| conversation.text.contains("the heron")));
    assert_eq!(
        fixture.read_events("s", "permission.requested").len(),
        1,
        "only the edit is asked about"
    );
    assert_eq!(fixture.run_json(&["heartbeat", "events"])[0]["reply"], "quiet");
    assert_eq!(fixture.run_json(&["inbox"]), json!([]));

    fixture.run_cli(&["send", "s", "EDIT"]).assert_exit_code(0);
    assert_eq!(fixture.run_shell("ls"), "by-the-user\n");
    fixture.stop_session();
}
