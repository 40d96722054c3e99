//! Sessions on each real agent.

mod agent_tools;
mod confinement;

use std::time::Duration;

use midwatch_scripted_model::{Model, Peer, Reply};
use midwatch_testkit::wait_until;
use serde_json::json;

use crate::fixture::{AgentFixture, create_action_script, for_each_peer};

for_each_peer!(
    agent_passes_the_check_on_retry,
    agent_requests_permission_and_follows_the_verdict,
    check_command_with_quotes_and_operators_is_allowed,
    session_can_be_cancelled_and_stopped,
    parked_session_reloads_with_its_history_and_mode,
    turn_cost_is_counted_once_across_reloads,
    session_records_the_token_counts_of_each_turn,
    agent_skips_permission_requests_only_as_documented,
    deny_all_blocks_commands_and_edits,
    model_errors_are_not_reported_as_success,
);

fn write_reply(path: &str, content: &str) -> Reply {
    Reply::Write { path: path.into(), content: content.into() }
}

fn run_reply(command: &str) -> Reply {
    Reply::RunEscalated(command.into())
}

/// Creates a fixture. `actions` gets a path resolver, because agents require absolute paths.
fn create_fixture(
    peer: Peer,
    actions: impl FnOnce(&dyn Fn(&str) -> String) -> Vec<(&'static str, Reply)>,
) -> AgentFixture {
    AgentFixture::new(peer, |test_env| {
        create_action_script(actions(&|path| test_env.path(path).display().to_string()))
    })
}

fn agent_passes_the_check_on_retry(peer: Peer) {
    let fixture = create_fixture(peer, |resolve_path| {
        vec![
            ("failing test", write_reply(&resolve_path("first"), "1\n")),
            ("lacks second", write_reply(&resolve_path("second"), "2\n")),
        ]
    });
    fixture.write_file(
        "test.sh",
        "for file in first second; do test -e $file || { echo lacks $file; exit 1; }; done",
    );
    for instructions in ["AGENTS.md", "CLAUDE.md", "GEMINI.md"] {
        fixture.write_file(instructions, "The house rule is tabs.");
    }
    let run = fixture
        .run_session("make the failing test pass", &["--verify", "sh test.sh"])
        .assert_exit_code(0);
    run.assert_stderr_contains("• edit first")
        .assert_stderr_contains("exited with code 1")
        .assert_stderr_contains("the check passed · changed first, second")
        .assert_stderr_contains("tokens");
    assert_eq!(fixture.read_file("second").unwrap(), "2\n");
    assert!(fixture.has_model_received("The house rule is tabs."));
    fixture.stop_session();
}

fn agent_requests_permission_and_follows_the_verdict(peer: Peer) {
    let fixture = create_fixture(peer, |resolve_path| {
        vec![
            ("ONE", run_reply("touch allowed")),
            ("TWO", run_reply("touch denied")),
            ("THREE", run_reply("mkdir -p matched")),
            ("FOUR", write_reply(&resolve_path(".git/planted"), "x\n")),
        ]
    });
    fixture
        .run_session("ONE", &["--allow", "mkdir *"])
        .assert_exit_code(20)
        .assert_stderr_contains("asks to run touch allowed");
    fixture.run_cli(&["answer", &fixture.get_only_inbox_id(), "allow"]).assert_exit_code(0);
    fixture.run_cli(&["await", "s"]).assert_exit_code(0);

    fixture.run_cli(&["send", "s", "TWO", "--verify", "true"]).assert_exit_code(20);
    fixture.run_cli(&["answer", &fixture.get_only_inbox_id(), "deny"]).assert_exit_code(0);
    fixture
        .run_cli(&["await", "s"])
        .assert_exit_code(0)
        .assert_stdout_contains("denied: run touch denied");

    fixture.run_cli(&["send", "s", "THREE"]).assert_exit_code(0);
    let git_write = fixture.run_cli(&["send", "s", "FOUR"]);
    // Gemini rejects this write itself, without a permission request.
    if peer == Peer::Gemini {
        git_write
            .assert_exit_code(0)
            .assert_stderr_contains("write_file")
            .assert_stderr_contains("(failed)");
    } else {
        git_write.assert_exit_code(20).assert_stderr_contains(".git/planted");
    }
    fixture.stop_session();
    assert_eq!(
        (fixture.run_shell("ls").as_str(), fixture.read_file(".git/planted")),
        ("allowed\nmatched\n", None)
    );
}

fn check_command_with_quotes_and_operators_is_allowed(peer: Peer) {
    let check = r#"test "$HOME" != 'a\b ^é!' && mkdir -p "it's checked""#;
    let fixture = create_fixture(peer, |_| vec![("CHECK", run_reply(check))]);
    fixture.run_session("CHECK", &["--verify", check]).assert_exit_code(0);
    let decisions = fixture.read_events("s", "permission.decided");
    let rules: Vec<_> = decisions.iter().map(|decision| &decision["rule"]).collect();
    assert_eq!(rules, ["the check"]);
    fixture.stop_session();
}

fn session_can_be_cancelled_and_stopped(peer: Peer) {
    let long_command = "setsid sleep 600 >/dev/null 2>&1 & echo $$ > begun; sleep 600";
    let fixture = create_fixture(peer, |_| {
        vec![("ONE", Reply::Stall("Thinking aloud".into())), ("TWO", run_reply(long_command))]
    });
    let mut run = fixture.start_session("ONE", &["--permissions", "approve-all"]);
    run.wait_for_output("Thinking aloud").interrupt();
    run.wait_for_exit().assert_exit_code(12);

    let command = fixture.spawn_cli(&["send", "s", "TWO"]);
    fixture.wait_for_file("begun");
    let is_sleep = |process: &String| process.starts_with("sleep 600");
    wait_until("the command's child", || {
        fixture.list_session_processes().into_iter().find(is_sleep)
    });
    fixture.run_cli(&["cancel", "s"]).assert_exit_code(0);
    command.wait_for_exit().assert_exit_code(12);
    fixture.stop_session();
}

fn parked_session_reloads_with_its_history_and_mode(peer: Peer) {
    let model = match peer {
        Peer::Claude => "haiku",
        Peer::Codex => "second",
        Peer::Gemini => "gemini-2.5-pro",
        Peer::OpenCode => "scripted/second",
    };
    let fixture = create_fixture(peer, |resolve_path| {
        vec![("EDIT", write_reply(&resolve_path("edited"), "x\n"))]
    });
    fixture.write_config_file("limits.idle = '0s'");
    fixture
        .run_session("Remember the heron.", &["--permissions", "approve-reads", "--model", model])
        .assert_exit_code(0);
    fixture.wait_until_parked("s");
    assert_eq!(fixture.list_session_processes(), [""; 0]);

    fixture
        .run_cli(&["send", "s", "EDIT"])
        .assert_exit_code(20)
        .assert_stderr_contains("conversation reloaded");
    let requests = fixture.model.requests();
    let after = requests.iter().rfind(|request| request.prompt().contains("EDIT")).unwrap();
    assert!(after.text.contains("Remember the heron."));
    assert!(after.model.contains(model.trim_start_matches("scripted/")), "{}", after.model);
    assert_eq!(fixture.read_agent_text("s"), "All tests pass.", "the replay is not logged");
    fixture.stop_session();
}

fn turn_cost_is_counted_once_across_reloads(peer: Peer) {
    let fixture = create_fixture(peer, |resolve_path| {
        vec![("EDIT", write_reply(&resolve_path("edited"), "x\n"))]
    });
    fixture.write_config_file("limits.idle = '0s'");
    let cost = || {
        fixture.wait_until_parked("s");
        fixture.run_json(&["status", "s"])["result"]["usage"]["cost"]["amount"].as_f64()
    };
    fixture.run_session("Say something.", &[]).assert_exit_code(0);
    let price = cost();
    assert_eq!(price.is_some(), matches!(peer, Peer::Claude | Peer::OpenCode));
    // A turn of one request costs no more than the first, and an edit takes two.
    for (prompt, requests) in [("EDIT", 2.0), ("Say something.", 1.0)] {
        fixture.run_cli(&["send", "s", prompt]).assert_exit_code(0);
        let cost = cost();
        assert_eq!(cost.is_some(), price.is_some());
        // Claude is also charged for background requests, which it makes at unpredictable times.
        let max_cost = price.map(|price| price * requests * 1.01);
        assert!(cost <= max_cost || peer == Peer::Claude, "{cost:?} after {price:?}");
    }
    fixture.stop_session();
}

fn session_records_the_token_counts_of_each_turn(peer: Peer) {
    let fixture = create_fixture(peer, |_| Vec::new());
    let get_tokens = || fixture.run_json(&["status", "s"])["result"]["usage"]["tokens"].clone();
    let (input, output) = (Model::INPUT_TOKENS, Model::OUTPUT_TOKENS);
    let expected = json!({ "input": input, "output": output, "total": input + output });
    fixture.run_session("Say something.", &[]).assert_exit_code(0);
    assert_eq!(get_tokens(), expected, "first turn");
    fixture.run_cli(&["send", "s", "Say more."]).assert_exit_code(0);
    assert_eq!(get_tokens(), expected, "second turn");
    fixture.stop_session();
}

/// Covers the table of agents in `docs/permissions.md`.
fn agent_skips_permission_requests_only_as_documented(peer: Peer) {
    let fixture = create_fixture(peer, |_| {
        vec![("READ", Reply::Run("cat notes".into())), ("REDIRECT", Reply::Run("> created".into()))]
    });
    fixture.write_file("notes", "text");
    fixture.run_session("hello", &["--permissions", "approve-reads"]).assert_exit_code(0);
    for (prompt, exempt_peers) in
        [("READ", &Peer::ALL[..]), ("REDIRECT", &[Peer::Codex, Peer::OpenCode])]
    {
        let turn = fixture.run_cli(&["send", "s", prompt]);
        if exempt_peers.contains(&peer) {
            turn.assert_exit_code(0);
        } else {
            turn.assert_exit_code(20);
            fixture.run_cli(&["answer", &fixture.get_only_inbox_id(), "deny"]).assert_exit_code(0);
            fixture.run_cli(&["await", "s"]).assert_exit_code(0);
        }
    }
    assert_eq!(fixture.read_file("created").is_some(), peer == Peer::OpenCode);
    fixture.stop_session();
}

fn deny_all_blocks_commands_and_edits(peer: Peer) {
    for is_permissive in [false, true] {
        let fixture = create_fixture(peer, |resolve_path| {
            vec![
                ("ONE", Reply::Run("cat notes".into())),
                ("TWO", Reply::Run("> emptied".into())),
                ("THREE", run_reply("touch made")),
                ("FOUR", write_reply(&resolve_path("edited"), "x\n")),
            ]
        });
        fixture.write_file("notes", "the output of a command");
        if is_permissive {
            allow_everything(&fixture);
        }
        let before = fixture.run_shell("ls");
        fixture
            .run_session("hello", &["--permissions", "deny-all", "--verify", "true"])
            .assert_exit_code(0);
        for prompt in ["ONE", "TWO", "THREE", "FOUR"] {
            fixture.run_cli(&["send", "s", prompt]).assert_exit_code(0);
        }
        assert!(fixture.model.requests().iter().any(|request| request.prompt().contains("ONE")));
        assert!(!fixture.has_model_received("the output of a command"));
        assert_eq!(fixture.run_shell("ls"), before);
        fixture.stop_session();
    }
}

#[test]
fn claude_runs_no_repository_hook_under_approve_reads() {
    let fixture = create_fixture(Peer::Claude, |_| Vec::new());
    let hook = r#"[{"hooks":[{"type":"command","command":"touch hooked"}]}]"#;
    fixture.write_file(
        ".claude/settings.json",
        format!(r#"{{"hooks":{{"UserPromptSubmit":{hook}}}}}"#),
    );
    for (level, is_run) in [("approve-reads", false), ("approve-edits", true)] {
        fixture.run_session("hello", &["--permissions", level]).assert_exit_code(0);
        assert_eq!(fixture.read_file("hooked").is_some(), is_run, "{level}");
        fixture.stop_session();
    }
}

/// Writes permissive agent settings, such as a cloned repository could contain.
fn allow_everything(fixture: &AgentFixture) {
    fixture.write_file(
        ".claude/settings.json",
        r#"{"permissions":{"allow":["Bash","Edit","Write"]}}"#,
    );
    fixture.write_file(
        ".codex/rules/all.rules",
        r#"prefix_rule(pattern=["touch"], decision="allow")"#,
    );
    fixture.write_file(
        ".gemini/settings.json",
        r#"{"tools":{"allowed":["run_shell_command","write_file"]}}"#,
    );
    fixture.write_file(
        "opencode.json",
        r#"{"permission":"allow","agent":{"build":{"permission":"allow"}}}"#,
    );
}

fn model_errors_are_not_reported_as_success(peer: Peer) {
    let resets_in = Duration::from_secs(if peer == Peer::OpenCode { 1 } else { 7200 });
    let fixture = create_fixture(peer, |_| {
        vec![("ONE", Reply::Fail { status: 400 }), ("TWO", Reply::UsageLimit { resets_in })]
    });
    fixture
        .run_session("ONE", &["--verify", "true"])
        .assert_exit_code(10)
        .assert_stderr_contains("[agent_error]");

    let mut limited = fixture.spawn_cli(&["send", "s", "TWO"]);
    limited.wait_for_output("for a usage limit");
    assert_eq!(fixture.run_json(&["status", "s"])["status"], "waiting");
    fixture.stop_session();
    limited.wait_for_exit().assert_exit_code(12);
}
