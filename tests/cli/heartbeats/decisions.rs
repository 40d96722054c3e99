//! The rows of the wake decision table, and the permissions of a wake's turn.

use midwatch_testkit::{RunningCommand, wait_until};
use serde_json::json;

use super::{
    HeartbeatEnv, POLICY_PATH, QUIET_REPLY_STEP, format_interval_policy, format_window,
    with_wake_script, with_wake_steps,
};

#[test]
fn wake_is_skipped_for_a_disabled_empty_invalid_or_missing_policy_or_a_quiet_window() {
    let env = with_wake_steps("Look.", QUIET_REPLY_STEP);
    env.open_watch_session(&[]);
    env.replace_config("heartbeat.enabled = false");
    assert_eq!(env.request_wake(&[]), "skipped heartbeat_disabled");
    env.replace_config("");
    for (policy, expected) in [
        ("---\nenabled: false\n---\nLook.", "heartbeat_disabled"),
        ("# Nothing yet", "heartbeat_empty"),
        (
            &format!("---\npreferences: {{quiet_windows: {}}}\n---\nLook.", format_window(-1)),
            "quiet_window",
        ),
        ("---\ncron: daily\n---\nLook.", "heartbeat_invalid"),
    ] {
        env.replace_policy(policy);
        assert_eq!(env.request_wake(&[]), format!("skipped {expected}"));
    }
    let item = env.get_only_inbox_id();
    env.run_cli(&["inbox"]).assert_stdout_contains("HEARTBEAT.md:2:1: a policy cannot set `cron`");
    env.run_cli(&["answer", &item, "dismiss"]).assert_exit_code(0);
    assert_eq!(env.request_wake(&[]), "skipped heartbeat_invalid");
    assert_eq!(env.list_inbox_summaries(), [""; 0], "an invalid policy is reported only once");
    env.replace_policy("---\ntools: all\n---\nLook.");
    let woken = env.run_json(&["heartbeat", "wake", "watch"]);
    assert_eq!(
        (&woken["diagnostics"][0]["code"], env.list_inbox_summaries().len()),
        (&json!("heartbeat_forbidden_field"), 1)
    );

    env.run_shell(&format!("rm {POLICY_PATH}"));
    assert_eq!(env.request_wake(&[]), "skipped heartbeat_no_policy");
    wait_until("the notice to close", || env.list_inbox_summaries().is_empty().then_some(()));
    assert_eq!(
        (env.list_decisions(&["--result", "skipped"]).len(), env.list_wake_prompts().len()),
        (8, 0)
    );
    env.run_cli(&["heartbeat", "wake", "nobody"])
        .assert_exit_code(2)
        .assert_stderr_contains("agent_not_found");
}

#[test]
fn wake_is_skipped_for_a_missing_busy_unattachable_or_unhealthy_session() {
    let script = format!(
        "[[reply]]\nwhen = 'work'\nsteps = [{{ wait_for = '../go' }}]\n\
         [[reply]]\nwhen = 'hang'\nsteps = [{{ sleep = '1h' }}]\n[[reply]]\nsteps = [{QUIET_REPLY_STEP}]"
    );
    let env = with_wake_script("Look.", &script);
    assert_eq!(env.request_wake(&[]), "skipped heartbeat_no_eligible_session");
    assert_eq!(env.request_wake(&["--session", "s_0000000000"]), "skipped session_not_found");
    env.run_cli(&["run", "go", "--agent", "scripted", "--name", "other"]).assert_exit_code(0);
    assert_eq!(env.request_wake(&["--session", "other"]), "skipped heartbeat_no_eligible_session");

    env.open_watch_session(&[]);
    env.run_cli(&["send", "s", "work", "--detach"]).assert_exit_code(0);
    assert_eq!(env.request_wake(&[]), "skipped session_prompt_active");
    env.write_file("../go", "");
    env.run_cli(&["await", "s"]).assert_exit_code(0);

    let mut takeover = env.spawn_cli(&["takeover", "s"]);
    takeover.write_input("echo ready$?\n").wait_for_output("ready0");
    assert_eq!(env.request_wake(&[]), "skipped session_not_attachable");
    takeover.wait_for_exit().assert_exit_code(0);

    env.replace_config("limits.stall = '50ms'");
    env.run_cli(&["send", "s", "hang"]).assert_exit_code(11);
    assert_eq!(env.request_wake(&[]), "skipped session_unhealthy");
    let health = &env.run_json(&["heartbeat", "health", "watch"])[0];
    assert_eq!(
        [&health["health"], &health["ineligible_reason"]],
        ["degraded", "session_health_hung"]
    );

    env.replace_config("");
    let older = health["session_id"].as_str().unwrap();
    env.open_watch_session(&[]);
    env.run_cli(&["stop", older]).assert_exit_code(0);
    assert_eq!(env.request_wake(&["--session", older]), "skipped session_not_attachable");
    assert_eq!(env.request_wake(&[]), "sent wake_sent");
}

#[test]
fn wakes_are_limited_by_the_cooldown_and_the_per_cycle_maximum() {
    let env = with_wake_steps("Look.", QUIET_REPLY_STEP);
    let config = |more: &str| {
        env.write_config_file(&format!(
            "[heartbeat]\nmin_interval = '1ms'\nwake_cooldown = '1h'\n{more}"
        ));
    };
    config("");
    env.open_watch_session(&[]);
    let dry = env.run_json(&["heartbeat", "wake", "watch", "--dry-run"]);
    assert_eq!(
        [&dry["result"], &dry["dry_run"], &dry["prompt_id"]],
        [&json!("sent"), &json!(true), &json!(null)]
    );
    assert_eq!((env.list_decisions(&[]).len(), env.list_wake_prompts().len()), (0, 0));

    let sent = env.run_json(&["heartbeat", "wake", "watch"]);
    assert_eq!(sent["prompt_id"], env.read_events("s", "turn.queued")[1]["key"]);
    assert_eq!(sent["snapshot_id"], env.run_json(&["heartbeat", "show", "watch"])["snapshot_id"]);
    assert_eq!(env.request_wake(&[]), "rate_limited cooldown_active");
    env.replace_policy(&format_interval_policy("1ms", "Look."));
    assert_eq!(env.wait_for_decisions("wake_coalesced", 1)["result"], "coalesced");
    assert_eq!(env.run_json(&["heartbeat", "status", "watch"])["wake_state"]["coalesced_count"], 1);

    env.write_file("../home/agents/many.md", "---\nprovider: scripted\n---");
    env.run_shell("for n in 1 2 3; do mkdir ../$n; (cd ../$n; midwatch run go --agent many); done");
    for session in env.run_json(&["ls"]).as_array().unwrap() {
        env.run_cli(&["await", session["id"].as_str().unwrap()]).assert_exit_code(0);
    }
    env.run_cli(&["daemon", "stop"]).assert_exit_code(0);
    env.write_file("../home/agents/many/HEARTBEAT.md", format_interval_policy("1ms", "Look."));
    config("max_wakes_per_cycle = 2");
    let reasons = wait_until("a cycle", || {
        let found = env.list_decisions(&["many"]);
        (found.len() >= 3).then(|| {
            found
                .iter()
                .rev()
                .take(3)
                .map(|decision| decision["reason"].clone())
                .collect::<Vec<_>>()
        })
    });
    assert_eq!(reasons, ["wake_sent", "wake_sent", "heartbeat_rate_limited"]);
}

#[test]
fn wake_delivery_fails_without_a_provider_and_is_skipped_if_the_session_became_busy() {
    let env = with_wake_script("Look.", "[[reply]]\nwhen = 'work'\nsteps = [{ sleep = '1h' }]");
    env.write_file(".midwatch/agents/watch/AGENT.md", "---\nprovider: mine\n---");
    let provider = "providers.mine.command = ['midwatch', 'scripted-agent', '../script.toml']";
    env.replace_config(provider);
    env.run_cli(&["run", "go", "--agent", "watch", "--name", "s"]).assert_exit_code(0);
    env.wait_until_parked("s");
    env.replace_config("");
    let failed = env.run_cli(&["heartbeat", "wake", "watch"]).assert_exit_code(1);
    failed
        .assert_stdout_contains("failed: ")
        .assert_stdout_contains("no provider `mine` [synthetic_prompt_failed]");
    assert!(
        matches!(&env.list_inbox_summaries()[..], [only] if only.contains("no provider `mine`"))
    );

    // The session is idle when the wake is decided, and busy by the time that it is delivered.
    env.replace_config(&format!(
        "{provider}\nagents.watch.wake_if = 'midwatch send s work --detach'"
    ));
    env.replace_policy(&format_interval_policy("1ms", "Look."));
    assert_eq!(env.wait_for_decisions("session_prompt_active_race", 1)["result"], "skipped");
    assert_eq!(env.run_json(&["status", "s"])["title"], "work", "a wake never queues");
}

#[test]
fn concurrent_wake_requests_send_one_prompt() {
    for (config, opens_session) in [("", false), ("heartbeat.active_session_only = false", true)] {
        let env = with_wake_steps("Look.", QUIET_REPLY_STEP);
        env.write_config_file(config);
        if !opens_session {
            env.open_watch_session(&[]);
        }
        let all: Vec<_> =
            (0..50).map(|_| env.spawn_cli(&["heartbeat", "wake", "watch", "--json"])).collect();
        let mut reasons: Vec<_> = all
            .into_iter()
            .map(|command| {
                command.wait_for_exit().assert_exit_code(0).parse_json()["reason"].to_string()
            })
            .collect();
        reasons.sort();
        assert_eq!(reasons, [vec![r#""cooldown_active""#; 49], vec![r#""wake_sent""#]].concat());
        let sessions = env.run_json(&["ls"]);
        assert_eq!(
            (sessions.as_array().unwrap().len(), &sessions[0]["turn"]),
            (1, &json!(if opens_session { 1 } else { 2 }))
        );
        assert_eq!(env.list_decisions(&[]).len(), 50);
        assert!(env.run_json(&["heartbeat", "status", "watch"])["next_wake_at"].is_string());
    }
}

#[test]
fn wake_is_read_only_unless_the_user_config_grants_more_permissions() {
    let steps =
        "{ read = 'seen' }, { write = { path = 'edited', text = 'x' } }, { say = 'Tried.' }";
    let env = with_wake_steps("Look.", steps);
    env.write_file("seen", "");
    env.write_file(
        ".midwatch/agents/watch/AGENT.md",
        "---\nprovider: scripted\npermissions: approve-edits\n---",
    );
    env.replace_config("limits.answer = '20ms'");
    env.open_watch_session(&["--permissions", "approve-all"]);
    assert_eq!(env.request_wake(&[]), "sent wake_sent");
    env.run_cli(&["await", "s", "--until", "done"]).assert_exit_code(0);
    assert_eq!(env.read_events("s", "permission.decided")[0]["rule"], "approve-reads");
    assert!(
        env.read_file("edited").is_none()
            && env.list_inbox_summaries()[0].starts_with("s: Tried.\ndenied: edit")
    );

    env.replace_config("agents.watch.permissions = 'approve-edits'");
    assert_eq!(env.request_wake(&[]), "sent wake_sent");
    env.run_cli(&["await", "s"]).assert_exit_code(0);
    assert!(env.read_file("edited").is_some());
}

#[test]
fn agent_started_in_a_permissive_mode_is_restarted_read_only_for_a_wake() {
    let env = with_wake_script("Look.", "[[reply]]\nsteps = [{ say = '{mode} ' }]");
    env.write_file(".midwatch/agents/watch/AGENT.md", "---\nprovider: codex\n---");
    env.install_program("codex-acp", "exec midwatch scripted-agent ../script.toml");
    env.write_config_file("");
    env.run_cli(&["run", "go", "--agent", "watch", "--name", "s", "--permissions", "approve-all"])
        .assert_exit_code(0);
    assert_eq!(env.request_wake(&[]), "sent wake_sent");
    env.run_cli(&["send", "s", "more"]).assert_exit_code(0);
    assert_eq!(env.read_agent_text("s"), "workspace-write read-only workspace-write ");
}

#[test]
fn wake_fails_on_a_usage_limit_and_later_wakes_wait_for_the_provider_backoff() {
    let env = with_wake_steps("Look.", "{ fail = 'rate limit, retry in 1h' }");
    env.open_watch_session(&[]);
    assert_eq!(env.request_wake(&[]), "sent wake_sent");
    env.run_cli(&["await", "s"]).assert_exit_code(10).assert_stdout_contains("usage_limit");
    env.run_cli(&["heartbeat", "wake", "watch"])
        .assert_exit_code(0)
        .assert_stdout_contains("waits for a usage limit [session_unhealthy]");
    env.run_cli(&["answer", &env.get_only_inbox_id(), "retry"]).assert_exit_code(0);
    assert_eq!(env.request_wake(&[]), "sent wake_sent");
}

#[test]
fn session_health_tracks_the_worker_and_its_hook_is_throttled() {
    let spawn = "[[reply]]\nwhen = 'go'\nsteps = [{ run = 'ps -o ppid= -p $PPID | tr -d \" \" > ../worker' }]";
    let env = with_wake_script("Look.", spawn);
    let config = |throttle: &str| {
        let hook = "hooks = [{ on = 'session.health', run = 'cat >> ../health' }]";
        let stale = "heartbeat.session_health_stale_after = '200ms'";
        env.write_config_file(&format!(
            "{hook}\n{stale}\nheartbeat.session_health_hook_min_interval = '{throttle}'"
        ));
    };
    config("1h");
    env.open_watch_session(&["--permissions", "approve-all"]);
    env.wait_for_file("../health");
    env.run_cli(&["send", "s", "more"]).assert_exit_code(0);
    let health = || env.run_json(&["heartbeat", "status", "watch"])["session_health"].clone();
    assert_eq!([&health()["state"], &health()["health"]], ["idle", "healthy"]);
    assert_eq!(env.wait_for_file("../health").lines().count(), 1);

    let signal = |name: &str| {
        let command = format!("kill -{name} {}", env.wait_for_file("../worker"));
        RunningCommand::spawn(&mut env.build_command("sh", &["-c", &command]))
            .wait_for_exit()
            .assert_exit_code(0);
    };
    config("0s");
    signal("STOP");
    assert_eq!(env.request_wake(&[]), "failed synthetic_prompt_failed");
    wait_until("the hook", || {
        env.read_file("../health")?.contains(r#""state":"detached","health":"stale""#).then_some(())
    });
    assert_eq!(health()["ineligible_reason"], "session_health_stale");
    assert_eq!(env.request_wake(&[]), "skipped session_unhealthy");
    signal("CONT");
    wait_until("the worker's answer", || (health()["eligible"] == true).then_some(()));

    env.run_cli(&["stop", "s"]).assert_exit_code(0);
    wait_until("the hook", || {
        env.read_file("../health")?.contains(r#""state":"stopped""#).then_some(())
    });
}
