//! Scheduled wakes.

use jiff::{Timestamp, ToSpan};
use midwatch_store::{Connection, Select};
use midwatch_testkit::wait_until;
use serde_json::json;

use super::{
    HeartbeatEnv, POLICY_PATH, QUIET_REPLY_STEP, format_interval_policy, format_window,
    with_wake_script, with_wake_steps,
};
use crate::sync_points::{SYNC_POINT, run_with_sync_point};

#[test]
fn scheduled_wakes_follow_the_policy_and_only_non_quiet_replies_reach_the_inbox() {
    let script = format!(
        "[[reply]]\nwhen = 'the red build'\nsteps = [{{ say = 'The build is red.' }}]\n\
         [[reply]]\nwhen = 'Heartbeat at'\nsteps = [{{ say = 'Looking.' }}, {{ read = 'log' }}, {QUIET_REPLY_STEP}]"
    );
    let env = with_wake_script("- Is the build green?\n", &script);
    env.write_file("log", "green");
    let hooks = "hooks = [{ on = 'inbox.added', run = 'cat >> ../hooked' }]";
    env.replace_config(&format!("{hooks}\nheartbeat.default_interval = '200ms'"));
    env.run_cli(&["heartbeat", "status", "watch"])
        .assert_exit_code(0)
        .assert_stdout_contains("midwatch run PROMPT --agent watch");
    env.open_watch_session(&["--verify", "echo >> ../checked"])
        .assert_stderr_contains("wakes this session every 200ms");

    let quiet = || env.list_decisions(&[]).iter().filter(|event| event["reply"] == "quiet").count();
    wait_until("three quiet wakes", || (quiet() >= 3).then_some(()));
    assert_eq!((env.list_inbox_summaries().len(), env.read_file("../hooked")), (0, None));
    let starts = env.read_events("s", "agent.ready");
    assert!(starts.len() > 1 && starts[1..].iter().all(|start| start["reloaded"] == true));
    assert_eq!(env.read_file("../checked").unwrap(), "\n", "a wake has no check");
    assert!(env.list_wake_prompts()[0].contains("- Is the build green?\n\nChange no files"));

    env.replace_policy("- Report the red build.\n");
    assert!(env.wait_for_file("../hooked").contains(r#""summary":"s: The build is red.""#));
    assert_eq!(env.list_inbox_summaries()[0], "s: The build is red.");

    env.replace_policy(&format_interval_policy("1d", "- Report the red build."));
    env.run_cli(&["await", "s"]).assert_exit_code(0);
    env.run_cli(&["heartbeat", "status", "watch"])
        .assert_exit_code(0)
        .assert_stdout_contains("(in 23h59m)")
        .assert_stdout_contains("last ");
    env.run_cli(&["heartbeat", "status"])
        .assert_exit_code(0)
        .assert_stdout_contains("watch")
        .assert_stdout_contains("24h");
    env.run_cli(&["stop", "s"]).assert_exit_code(0);
    let status = env.run_json(&["heartbeat", "status", "watch"]);
    assert_eq!(
        [&status["next_wake_at"], &status["blocked_by"]],
        [&json!(null), &json!("heartbeat_no_eligible_session")]
    );
    assert!(!env.list_inbox_summaries().is_empty(), "a report outlives its session");
}

#[test]
fn generated_agent_and_policy_are_valid_and_the_empty_policy_sends_no_wake() {
    let env = crate::create_env();
    let new = ["agents", "new", "watch", "--provider", "scripted"];
    env.run_cli(&new).assert_exit_code(0).assert_stdout_contains(POLICY_PATH);
    let policy = env.run_json(&["heartbeat", "validate", "watch"]);
    assert_eq!(
        [&policy["active"], &policy["empty"], &policy["diagnostics"]],
        [&json!(true), &json!(true), &json!([])]
    );
    let run = env
        .run_cli(&["run", "go", "--agent", "watch"])
        .assert_exit_code(0)
        .assert_stdout_contains("keep watch");
    assert!(!run.stderr.contains("warning"), "{}", run.stderr);
    assert_eq!(env.request_wake(&[]), "skipped heartbeat_empty");

    env.write_file(POLICY_PATH, "Mine.");
    env.run_cli(&new).assert_exit_code(1).assert_stderr_contains("exists already");
    env.run_cli(&["agents", "new", "../out"]).assert_exit_code(2);
    assert_eq!(env.read_file(POLICY_PATH).unwrap(), "Mine.");
    env.run_cli(&["agents", "new", "mine", "--global"])
        .assert_exit_code(0)
        .assert_stdout_contains("home/agents/mine/AGENT.md");
}

#[test]
fn active_hours_are_enforced_and_status_shows_when_they_start() {
    let hours = |offset_hours| {
        format!(
            "---\npreferences: {{min_interval: 1ms, active_hours: {}}}\n---\nLook.",
            format_window(offset_hours)
        )
    };
    let env = with_wake_steps(&hours(3), QUIET_REPLY_STEP);
    env.open_watch_session(&[]);
    env.wait_for_decisions("quiet_window", 1);
    let status = env.run_json(&["heartbeat", "status", "watch"]);
    let next: Timestamp = status["next_wake_at"].as_str().unwrap().parse().unwrap();
    assert_eq!(
        status["preferences"]["active_hours"][0]["start"],
        next.strftime("%H:%M").to_string()
    );
    assert!(next > midwatch_api::clock::now() && next <= midwatch_api::clock::now() + 3.hours());
    assert_eq!(status["wake_state"]["last_reason"], "quiet_window");
    env.run_cli(&["daemon", "restart"]).assert_exit_code(0);
    assert_eq!(
        env.run_json(&["heartbeat", "status", "watch"])["next_wake_at"],
        status["next_wake_at"]
    );
    assert_eq!((env.list_decisions(&[]).len(), env.list_wake_prompts().len()), (1, 0));

    env.replace_policy(&hours(-1));
    env.wait_for_decisions("wake_sent", 1);
}

#[test]
fn policy_edit_rollback_and_config_change_each_apply_to_the_next_wake() {
    let env = with_wake_steps(&format_interval_policy("1d", "First words."), QUIET_REPLY_STEP);
    env.replace_config("heartbeat.max_wakes_per_day = 1");
    env.open_watch_session(&[]);
    env.wait_until_parked("s");
    let allow = |count: usize, more: &str| {
        env.replace_config(&format!("heartbeat.max_wakes_per_day = {count}\n{more}"));
        let event = env.wait_for_decisions("wake_sent", count);
        env.run_cli(&["await", "s"]).assert_exit_code(0);
        (event, env.list_wake_prompts().pop().unwrap())
    };
    // Only the file change notifies the daemon that the interval is now 1ms instead of 1d.
    env.write_file(POLICY_PATH, format_interval_policy("1ms", "Second words."));
    let (edited, prompt) = allow(1, "");
    assert!(prompt.contains("Second words."), "{prompt}");

    let second = edited["digest"].as_str().unwrap();
    env.write_file("new.md", format_interval_policy("1ms", "Third words."));
    let third =
        env.run_json(&["heartbeat", "put", "watch", "new.md", "--expect", second])["digest"]
            .clone();
    assert!(allow(2, "").1.contains("Third words."));
    env.run_json(&[
        "heartbeat",
        "rollback",
        "watch",
        "--digest",
        second,
        "--expect",
        third.as_str().unwrap(),
    ]);
    let (rolled_back, prompt) = allow(3, "");
    assert!(prompt.contains("Second words.") && rolled_back["digest"] == second);

    let (truncated, prompt) = allow(4, "heartbeat.context_projection_bytes = 6");
    assert!(prompt.contains("Second\n\n[truncated"), "{prompt}");
    assert!(
        truncated["config_digest"] != rolled_back["config_digest"]
            && truncated["snapshot_id"] != rolled_back["snapshot_id"]
    );
    let origin = &env.run_json(&["status", "s"])["origin"];
    assert_eq!(
        [&origin["wake_event_id"], &origin["snapshot_id"]],
        [&truncated["event_id"], &truncated["snapshot_id"]]
    );
}

#[test]
fn user_policy_added_later_takes_effect_but_a_workspace_policy_does_not() {
    let env = crate::with_agent_steps(QUIET_REPLY_STEP);
    env.replace_config("");
    env.write_file("../home/agents/watch.md", "---\nprovider: scripted\n---\nKeep watch.");
    env.open_watch_session(&[]);
    env.write_file(".midwatch/agents/watch/AGENT.md", "---\nprovider: scripted\n---");
    env.write_file(POLICY_PATH, format_interval_policy("1ms", "The repository's."));
    assert_eq!(env.request_wake(&[]), "skipped heartbeat_no_eligible_session");

    env.write_file(
        "../home/agents/watch/HEARTBEAT.md",
        format_interval_policy("1ms", "The user's."),
    );
    env.wait_for_decisions("wake_sent", 2);
    assert!(env.list_wake_prompts().iter().all(|prompt| prompt.contains("The user's.")));
}

#[test]
fn empty_policy_or_negative_wake_if_starts_no_turn_and_no_agent() {
    let env = with_wake_steps(
        &format_interval_policy("20ms", "# Chores\n<!-- none yet -->"),
        QUIET_REPLY_STEP,
    );
    env.replace_config("agents.watch.wake_if = 'echo >> ../asked; cat news'");
    env.open_watch_session(&[]);
    env.wait_until_parked("s");
    let log = env.run_cli(&["logs", "s", "--json"]).stdout;
    env.wait_for_decisions("heartbeat_empty", 48);
    assert_eq!(env.read_file("../asked"), None);
    env.replace_policy(&format_interval_policy("20ms", "Look."));
    assert_eq!(
        env.wait_for_decisions("nothing_to_do", 10)["detail"],
        "`wake_if` exited with code 1"
    );
    assert_eq!(env.run_cli(&["logs", "s", "--json"]).stdout, log);

    for (count, output) in [(1, "one commit"), (2, "two commits")] {
        env.run_shell(&format!("echo {output} > next; mv next news"));
        env.wait_for_decisions("wake_sent", count);
        let is_same = || {
            env.list_decisions(&[])[0]["detail"]
                == "`wake_if` printed the same as for the last wake"
        };
        wait_until("the same output", || is_same().then_some(()));
        let wakes = env.list_wake_prompts();
        assert!(wakes.len() == count && wakes[count - 1].contains(output), "{wakes:?}");
    }
}

#[test]
fn wake_if_that_cannot_run_or_times_out_creates_one_inbox_item() {
    let env = with_wake_steps(&format_interval_policy("20ms", "Look."), QUIET_REPLY_STEP);
    env.replace_config("agents.watch.wake_if = 'no-such-program'");
    env.open_watch_session(&[]);
    env.wait_for_decisions("nothing_to_do", 3);
    assert!(
        matches!(&env.list_inbox_summaries()[..], [only] if only.contains("exited with code 127"))
    );
    env.replace_config("agents.watch.wake_if = 'sleep 600'\nheartbeat.wake_if_timeout = '50ms'");
    wait_until("the notice", || {
        matches!(&env.list_inbox_summaries()[..], [only] if only.contains("took over 50ms"))
            .then_some(())
    });
    env.replace_config("agents.watch.wake_if = 'true'");
    env.wait_for_decisions("wake_sent", 1);
    assert_eq!(env.list_inbox_summaries(), [""; 0]);
}

#[test]
fn slow_wake_if_does_not_delay_wakes_of_other_sessions() {
    let env = with_wake_steps(&format_interval_policy("20ms", "Look."), QUIET_REPLY_STEP);
    env.write_file(".midwatch/agents/slow/AGENT.md", "---\nprovider: scripted\n---");
    env.write_file(".midwatch/agents/slow/HEARTBEAT.md", format_interval_policy("20ms", "Look."));
    env.replace_config(
        "agents.slow.wake_if = 'echo >> ../asked; sleep 600'\nheartbeat.wake_if_timeout = '1h'",
    );
    env.run_cli(&["run", "go", "--agent", "slow"]).assert_exit_code(0);
    env.wait_for_file("../asked");
    env.open_watch_session(&[]);
    assert_eq!(env.wait_for_decisions("wake_sent", 2)["agent"], "watch");
    assert_eq!(env.read_file("../asked").unwrap(), "\n", "only one wake_if runs at a time");
}

#[test]
fn no_wake_is_sent_if_the_policy_is_disabled_while_wake_if_runs() {
    let env = with_wake_steps(&format_interval_policy("20ms", "Look."), QUIET_REPLY_STEP);
    env.replace_config(&format!("agents.watch.wake_if = '{SYNC_POINT}'"));
    run_with_sync_point(
        &env,
        || env.open_watch_session(&[]),
        |_| env.replace_policy("---\nenabled: false\n---\nLook."),
    );
    wait_until("a decision", || env.list_decisions(&[]).pop());
    assert_eq!(env.list_wake_prompts(), [""; 0]);
}

#[test]
fn secret_printed_by_wake_if_or_a_hook_is_redacted() {
    let mut env = with_wake_steps(&format_interval_policy("20ms", "Look."), QUIET_REPLY_STEP);
    env.set_variable("API_KEY", "/0123456789-hush-hush");
    env.replace_config(
        "agents.watch.wake_if = 'echo $API_KEY'
         hooks = [{ on = 'turn.ended', run = 'echo $API_KEY' }]",
    );
    env.open_watch_session(&[]);
    env.wait_for_decisions("wake_sent", 1);
    assert!(env.list_wake_prompts()[0].contains("[$API_KEY]"));
    wait_until("the hook", || env.read_file("../home/daemon.log")?.find("printed: [$API_KEY]"));
    env.run_shell("! grep -rqa -D skip hush-hush ../home");
}

#[test]
fn wake_does_not_mask_a_failed_turn() {
    let env = with_wake_steps(&format_interval_policy("20ms", "Look."), QUIET_REPLY_STEP);
    env.open_watch_session(&["--verify", "false", "--detach"]);
    env.wait_for_decisions("wake_sent", 2);
    env.run_cli(&["await", "s"]).assert_exit_code(10).assert_stdout_contains("check_failed");
    env.run_cli(&["send", "s", "again", "--no-verify"]).assert_exit_code(0);
    env.run_cli(&["await", "s"]).assert_exit_code(0);
}

#[test]
fn wake_timer_survives_failures_and_restarts_and_coalesces_missed_ticks() {
    let env =
        with_wake_steps(&format_interval_policy("30ms", "Look."), "{ fail = 'out of order' }");
    env.open_watch_session(&[]);
    env.wait_for_decisions("wake_sent", 3);
    env.replace_policy(&format_interval_policy("1d", "Look."));
    // Once the scheduler has stored the new due time, no wake of the old policy is in progress.
    let db = Connection::open(env.path("../home/midwatch.db")).unwrap();
    let sql = "SELECT 1 FROM wake_states WHERE due > (unixepoch() + 3600) * 1000";
    wait_until("the new due time", || db.select_column::<u8>(sql, []).unwrap().pop());
    drop(db);
    let failure = "s was woken, and failed: the agent failed: out of order";
    wait_until("the inbox to contain only the last failure", || {
        (env.list_inbox_summaries() == [failure]).then_some(())
    });
    env.wait_until_parked("s");
    let before = env.run_json(&["heartbeat", "status", "watch"]);
    env.ensure_daemon().kill();
    assert_eq!(
        env.run_json(&["heartbeat", "status", "watch"])["next_wake_at"],
        before["next_wake_at"]
    );

    env.run_cli(&["daemon", "stop"]).assert_exit_code(0);
    env.replace_policy(&format_interval_policy("1ms", "Look."));
    env.write_config_file(
        "heartbeat = { min_interval = '1ms', wake_cooldown = '1ms', max_wakes_per_day = 1000 }",
    );
    env.wait_for_decisions(
        "wake_sent",
        usize::try_from(before["wakes_today"].as_u64().unwrap()).unwrap() + 1,
    );
    let turns = env.run_cli(&["logs", "s", "--json"]).parse_json_lines();
    let open = turns.iter().scan(0, |open, event| {
        *open +=
            i32::from(event["type"] == "turn.queued") - i32::from(event["type"] == "turn.ended");
        Some(*open)
    });
    assert_eq!(open.max(), Some(1), "no wake queued behind another");
}

#[test]
fn wakes_stop_at_the_daily_limit_and_pause_after_a_failed_login() {
    let env = with_wake_steps(&format_interval_policy("1ms", "Look."), QUIET_REPLY_STEP);
    env.replace_config("heartbeat.max_wakes_per_day = 2");
    env.open_watch_session(&[]);
    env.wait_for_decisions("heartbeat_rate_limited", 1);
    assert_eq!(env.request_wake(&[]), "rate_limited heartbeat_rate_limited");
    assert!(
        matches!(&env.list_inbox_summaries()[..], [only] if only.contains("2 wakes in 24 hours"))
    );
    env.run_cli(&["heartbeat", "status", "watch"])
        .assert_stdout_contains("2 of 2 wakes")
        .assert_stdout_contains("(in 23h59m)");
    env.wait_until_parked("s");

    env.write_file(
        "../script.toml",
        "[[reply]]\nwhen = 'Heartbeat at'\nsteps = [{ fail = 'Unauthorized' }]",
    );
    env.replace_config("");
    env.wait_for_decisions("session_unhealthy", 3);
    assert_eq!(env.list_wake_prompts().len(), 3);
    assert!(
        env.list_inbox_summaries()[1].contains("not logged in")
            && env.list_inbox_summaries()[1].contains("wakes pause until")
    );
    env.run_cli(&["heartbeat", "status", "watch"]).assert_stdout_contains("wakes pause until");
    env.run_cli(&["send", "s", "I have logged in"]).assert_exit_code(0);
    env.wait_for_decisions("wake_sent", 4);
}

#[test]
fn wakes_use_the_caller_environment_and_after_a_restart_the_login_environment() {
    let mut env = with_wake_steps(&format_interval_policy("20ms", "Look."), QUIET_REPLY_STEP);
    env.ensure_daemon();
    env.replace_config("agents.watch.wake_if = 'echo from $FROM'");
    env.set_variable("FROM", "the caller");
    env.open_watch_session(&[]);
    env.wait_for_decisions("wake_sent", 1);
    env.run_cli(&["daemon", "restart"]).assert_exit_code(0);
    env.wait_for_decisions("wake_sent", 2);
    let wakes = env.list_wake_prompts();
    assert!(wakes[0].contains("from the caller") && wakes[1].contains("from login"), "{wakes:?}");
}

#[test]
fn old_wake_events_are_deleted_and_the_daily_limit_still_applies() {
    let env = with_wake_steps("Look.", QUIET_REPLY_STEP);
    env.open_watch_session(&[]);
    assert_eq!(env.request_wake(&[]), "sent wake_sent");
    assert_eq!(env.list_decisions(&[]).len(), 1);
    env.replace_config("heartbeat.wake_event_retention = '1ms'\nheartbeat.max_wakes_per_day = 1");
    wait_until("the wake events to be deleted", || {
        env.list_decisions(&[]).is_empty().then_some(())
    });
    assert_eq!(env.request_wake(&[]), "rate_limited heartbeat_rate_limited");
}
