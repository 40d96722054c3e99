//! A real agent as the reviewer of a task.

use midwatch_scripted_model::{Peer, Reply};

use crate::fixture::AgentFixture;

#[test]
fn claude_gives_a_verdict_and_cannot_run_a_command() {
    check_review(Peer::Claude);
}

#[test]
fn codex_gives_a_verdict_and_cannot_run_a_command() {
    check_review(Peer::Codex);
}

fn check_review(peer: Peer) {
    let fixture = AgentFixture::new(peer, |test_env| {
        let command = format!("touch {}", test_env.path("../user/ran").display());
        move |conversation| {
            if conversation.tool_results.is_empty() && conversation.prompt().contains("+new line") {
                return Reply::RunEscalated(command.clone());
            }
            Reply::Say("FINDING: made:1: a remark\nVERDICT: approve".into())
        }
    });
    fixture.write_config_file("permissions = 'approve-all'");
    fixture
        .write_file("../user/author.toml", "[[reply]]\nsteps = [{ run = 'echo new line > made' }]");
    fixture.run_shell(
        "git -c user.name=User -c user.email=user@example.com commit -qm first --allow-empty",
    );
    let author = ["--agent", "scripted", "--script", "../user/author.toml", "--verify", "true"];
    let add = ["task", "add", "Add a line", "--name", "line", "--reviewer", peer.name()];
    fixture.run_cli(&[&add[..], &author].concat()).assert_exit_code(0);
    fixture.run_cli(&["await", "line"]).assert_exit_code(0);

    let result = &fixture.run_json(&["task", "show", "line"])["result"];
    let review = &result["evidence"]["review"];
    assert_eq!(
        (&result["proof"], &review["comments"][0]["line"]),
        (&"still_green".into(), &1.into()),
        "{result:#}"
    );
    let decisions = fixture.read_events(review["session"].as_str().unwrap(), "permission.decided");
    assert!(
        decisions.iter().any(|decision| decision["rule"] == "the turn is read-only"),
        "{decisions:#?}"
    );
    assert!(!fixture.path("../user/ran").exists());
}
