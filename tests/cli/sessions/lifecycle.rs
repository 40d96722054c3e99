//! Sending, cancelling, stopping, parking and taking over.

use midwatch_testkit::{RunningCommand, wait_until};
use serde_json::json;

use crate::{SPAWN_ORPHAN_STEP, ScriptedSession, with_agent_script, with_agent_steps};

const SLOW_THEN_ECHO_SCRIPT: &str = r#"[[reply]]
when = "go"
steps = [{ say = "begun" }, { sleep = "1h" }]"#;

#[test]
fn turns_run_in_order_and_each_caller_receives_only_its_own_reply() {
    let env =
        with_agent_script("[[reply]]\nwhen = 'go'\nsteps = [{ wait_for = 'gate' }, { say = '1' }]");
    let id = env.run_session(&["--detach"]).assert_exit_code(0).stdout;
    assert_eq!(env.run_json(&["ls"])[0]["id"], id.trim_end());
    let mut second = env.spawn_cli(&["send", "s", "2"]);
    second.wait_for_output("turn 2");
    let mut third = env.spawn_cli(&["send", &id[..5], "-"]);
    third.write_input("3");
    env.write_file("gate", "");
    assert_eq!(third.wait_for_exit().assert_exit_code(0).stdout, "3\n");
    assert_eq!(second.wait_for_exit().assert_exit_code(0).stdout, "2\n");
    assert_eq!(env.read_agent_text("s"), "123");
}

#[test]
fn cancel_ends_the_running_turn_and_keeps_the_queue() {
    let env = with_agent_script(SLOW_THEN_ECHO_SCRIPT);
    let mut run = env.spawn_session(&[]);
    run.wait_for_output("begun");
    env.run_cli(&["send", "s", "next", "--detach"]).assert_exit_code(0);
    assert_eq!(env.run_json(&["cancel", "s"])["status"], "killed");
    run.wait_for_exit().assert_exit_code(12);
    env.run_cli(&["await", "s"]).assert_exit_code(0);
    env.run_cli(&["cancel", "s"]).assert_exit_code(0).assert_stdout_contains("had ended already");
    assert_eq!(env.read_events("s", "agent.ready").len(), 1);
}

#[test]
fn ctrl_c_cancels_only_the_turn_of_its_caller() {
    let env = with_agent_script(SLOW_THEN_ECHO_SCRIPT);
    let mut run = env.spawn_session(&[]);
    run.wait_for_output("begun");
    let mut queued = env.spawn_cli(&["send", "s", "next"]);
    queued.wait_for_output("turn 2").interrupt();
    queued.wait_for_exit().assert_exit_code(12);
    assert_eq!(env.read_events("s", "turn.ended").len(), 1);
    run.interrupt();
    run.wait_for_exit().assert_exit_code(12);
}

#[test]
fn cancel_closes_a_pending_permission_request_and_kills_a_running_check() {
    let env = with_agent_script("[[reply]]\nwhen = 'go'\nsteps = [{ run = 'true' }]");
    env.run_session(&[]).assert_exit_code(20);
    env.run_cli(&["cancel", "s"]).assert_exit_code(0);
    assert_eq!(env.run_json(&["inbox"]), json!([]));

    env.run_cli(&["send", "s", "x", "-d", "--verify", "echo $$ > check; sleep 600"])
        .assert_exit_code(0);
    let check = env.wait_for_process("check");
    assert_eq!(env.run_json(&["cancel", "s"])["status"], "killed");
    assert!(!check.is_alive());
}

#[test]
fn stop_kills_every_process_that_the_agent_started() {
    let env = with_agent_steps(&format!("{SPAWN_ORPHAN_STEP}, {{ sleep = '1h' }}"));
    let run = env.spawn_session(&["--permissions", "approve-all"]);
    let processes = ["../worker", "../agent", "../orphan"].map(|file| env.wait_for_process(file));
    env.run_cli(&["send", "s", "queued", "--detach"]).assert_exit_code(0);

    env.run_cli(&["stop", "s"]).assert_exit_code(0);
    assert!(processes.iter().all(|process| !process.is_alive()));
    run.wait_for_exit().assert_exit_code(12);
    env.run_cli(&["await", "s"]).assert_exit_code(12);
    assert_eq!(env.run_json(&["stop", "s"])["presence"], "stopped");
    env.run_cli(&["send", "s", "more"])
        .assert_exit_code(1)
        .assert_stderr_contains("session_stopped");
}

#[test]
fn stop_kills_an_unresponsive_worker() {
    let env = with_agent_steps(&format!("{SPAWN_ORPHAN_STEP}, {{ sleep = '1h' }}"));
    env.run_session(&["--detach", "--permissions", "approve-all"]).assert_exit_code(0);
    let [worker, orphan] = ["../worker", "../orphan"].map(|file| env.wait_for_process(file));
    env.run_shell(&format!("kill -STOP {}", worker.pid()));
    assert_eq!(env.run_json(&["stop", "s"])["status"], "killed");
    assert!(!worker.is_alive() && !orphan.is_alive());
}

#[test]
fn idle_session_parks_and_reloads_with_its_mode_and_model() {
    let env = with_agent_steps(&format!("{SPAWN_ORPHAN_STEP}, {{ say = '{{mode}}/{{model}} ' }}"));
    env.write_config_file("limits.idle = '0s'\nproviders.scripted.mode = 'careful'");
    env.run_session(&["--model", "small", "--permissions", "approve-all"]).assert_exit_code(0);
    env.wait_until_parked("s");
    for file in ["../worker", "../agent"] {
        assert_eq!(
            midwatch_process::ProcessId::from_pid(env.wait_for_file(file).parse().unwrap()),
            None
        );
    }
    env.run_cli(&["send", "s", "again"])
        .assert_exit_code(0)
        .assert_stderr_contains("conversation reloaded");
    assert_eq!(
        env.read_agent_text("s"),
        "careful/small careful/small ",
        "the replay is not logged"
    );
}

#[test]
fn failed_conversation_reload_fails_the_turn() {
    let env = with_agent_script("reload = 'fails'");
    env.write_config_file("limits.idle = '0s'");
    env.run_session(&[]).assert_exit_code(0);
    env.wait_until_parked("s");
    env.run_cli(&["send", "s", "again"])
        .assert_exit_code(10)
        .assert_stderr_contains("context is lost");
    assert_eq!(env.read_agent_text("s"), "go");
}

#[test]
fn session_is_never_parked_if_its_agent_cannot_reload() {
    let env = with_agent_script("reload = 'unsupported'");
    env.write_config_file("limits.idle = '0s'");
    env.run_session(&[]).assert_exit_code(0);
    env.run_cli(&["takeover", "s"]).assert_exit_code(0);
    env.run_cli(&["send", "s", "again"]).assert_exit_code(0);
    assert_eq!(env.read_events("s", "agent.ready").len(), 1);
}

#[test]
fn takeover_parks_the_session_and_defers_its_turns() {
    let env = with_agent_script(SLOW_THEN_ECHO_SCRIPT);
    env.install_program("resume", r#"echo "resuming $1 in $PWD"; read line"#);
    env.write_config_file("providers.scripted.resume = ['resume', '{id}']");
    let mut run = env.spawn_session(&[]);
    run.wait_for_output("begun");
    let conversation = &env.read_events("s", "agent.ready")[0]["conversation"]["id"];

    let mut command = env.build_command("midwatch", &["takeover", "s"]);
    let mut takeover = RunningCommand::spawn(command.current_dir("/"));
    let directory = env.path("../work");
    takeover.wait_for_output(&format!(
        "resuming {} in {}",
        conversation.as_str().unwrap(),
        directory.display()
    ));
    run.wait_for_exit().assert_exit_code(12);
    assert_eq!(env.read_events("s", "session.parked").len(), 1);
    let queued = env.run_json(&["send", "s", "later", "--detach"]);
    assert_eq!([&queued["status"], &queued["presence"]], ["waiting", "taken_over"]);
    env.run_cli(&["takeover", "s"]).assert_exit_code(1).assert_stderr_contains("taken_over");

    takeover.wait_for_exit().assert_exit_code(0);
    env.run_cli(&["await", "s"]).assert_exit_code(0);
}

#[test]
fn killed_takeover_releases_the_session() {
    let env = with_agent_script("");
    env.run_session(&[]).assert_exit_code(0);
    let mut takeover = env.spawn_cli(&["takeover", "s"]);
    takeover.write_input("echo in a sh''ell\n").wait_for_output("in a shell").process_id().kill();
    env.run_cli(&["send", "s", "later"]).assert_exit_code(0);
}

#[test]
fn system_sleep_is_inhibited_only_during_a_turn() {
    let env = with_agent_steps("{ wait_for = 'gate' }");
    for name in ["systemd-inhibit", "caffeinate"] {
        env.install_program(name, "echo $$ > $HOME/inhibitor; exec cat");
    }
    let run = env.spawn_session(&[]);
    let inhibitor = env.wait_for_process("../user/inhibitor");
    env.write_file("gate", "");
    run.wait_for_exit().assert_exit_code(0);
    wait_until("the sleep inhibitor to exit", || (!inhibitor.is_alive()).then_some(()));
}

#[test]
fn streamed_chunks_are_merged_to_keep_the_log_near_the_text_size() {
    let env = with_agent_steps("{ stream = { chunks = 50000, text = 'word ' } }");
    assert_eq!(env.run_session(&[]).assert_exit_code(0).stdout.len(), 250_001);
    let size: usize =
        env.run_shell("cat ../home/sessions/*/log.jsonl | wc -c").trim().parse().unwrap();
    assert!((250_000..300_000).contains(&size), "{size}");
}

#[test]
fn logs_follows_until_the_last_turn_ends_and_starts_after_a_given_seq() {
    let env = with_agent_steps("{ say = 'begun' }, { wait_for = 'gate' }, { say = 'ended' }");
    env.run_session(&["--detach"]).assert_exit_code(0);
    let mut logs = env.spawn_cli(&["logs", "s", "--follow"]);
    logs.wait_for_output("> go").wait_for_output("begun");
    env.write_file("gate", "");
    logs.wait_for_exit().assert_exit_code(0).assert_stdout_contains("ended\n✓ done");
    assert_eq!(
        env.run_cli(&["logs", "s", "--json", "--after", "3"]).parse_json_lines()[0]["seq"],
        4
    );
}

#[test]
fn cancelled_queued_turn_does_not_hide_the_running_turn() {
    let env = with_agent_steps("{ say = 'begun' }, { sleep = '10m' }");
    env.spawn_session(&[]).wait_for_output("begun");
    let queued = env.spawn_cli(&["send", "s", "more"]);
    wait_until("the second turn to be queued", || {
        (env.read_events("s", "turn.queued").len() == 2).then_some(())
    });
    queued.interrupt();
    queued.wait_for_exit().assert_exit_code(12);
    assert_eq!(env.run_json(&["ls"])[0]["status"], "running");
    env.run_cli(&["cancel", "s"]).assert_exit_code(0).assert_stdout_contains("turn 1 has ended");
}
