//! Recovery of sessions after the daemon, a worker or the CLI is killed.

use midwatch_process::ProcessId;
use midwatch_testkit::{TestEnv, wait_until};

use crate::{SPAWN_ORPHAN_STEP, ScriptedSession, with_agent_script, with_agent_steps};

pub fn get_parent_process(env: &TestEnv, process: ProcessId) -> ProcessId {
    let pid = env.run_shell(&format!("ps -o ppid= -p {}", process.pid()));
    ProcessId::from_pid(pid.trim().parse().unwrap()).unwrap()
}

pub fn kill_and_wait(process: ProcessId) {
    process.kill();
    wait_until("the process to exit", || (!process.is_alive()).then_some(()));
}

/// Kills the daemon and its reaper, so that no daemon runs until the next CLI call.
fn kill_daemon_and_reaper(env: &TestEnv) {
    let daemon = env.ensure_daemon();
    kill_and_wait(get_parent_process(env, daemon));
    kill_and_wait(daemon);
}

fn format_numbered_words(prefix: &str, count: u32) -> String {
    (1..=count).flat_map(|n| [prefix.to_owned(), n.to_string(), " ".into()]).collect()
}

#[test]
fn turn_continues_when_the_daemon_is_killed() {
    let env = with_agent_script(
        r#"[[reply]]
           when = "go"
           steps = [
               { stream = { chunks = 3000, text = "a{n} " } },
               { wait_for = "gate" },
               { stream = { chunks = 3000, text = "b{n} " } },
           ]"#,
    );
    let mut run = env.spawn_session(&[]);
    run.wait_for_output("a3000 ");
    env.run_cli(&["send", "s", "queued", "--detach"]).assert_exit_code(0);
    let mut waiting = env.spawn_cli(&["await", "s"]);
    waiting.wait_for_output("queued behind turn 1");

    kill_and_wait(env.ensure_daemon());
    env.write_file("gate", "");

    waiting.wait_for_exit().assert_exit_code(0);
    let reply = format_numbered_words("a", 3000) + &format_numbered_words("b", 3000);
    assert_eq!(run.wait_for_exit().assert_exit_code(0).stdout, format!("{reply}\n"));
    assert_eq!(env.read_agent_text("s"), reply + "queued");
    let log = env.run_cli(&["logs", "s", "--json"]).parse_json_lines();
    assert!(log.iter().zip(1..).all(|(event, seq)| event["seq"] == seq));
}

#[test]
fn turn_that_ends_without_a_daemon_is_indexed_and_fires_hooks_after_restart() {
    let env = with_agent_steps(r#"{ wait_for = "gate" }"#);
    env.write_config_file("[[hooks]]\non = 'turn.ended'\nrun = 'cat >> ../ended'");
    env.run_session(&["--detach", "--verify", "echo ran > checked"]).assert_exit_code(0);
    kill_daemon_and_reaper(&env);
    env.write_file("gate", "");
    env.wait_for_file("checked");

    env.run_cli(&["await", "s"]).assert_exit_code(0);
    assert!(env.wait_for_file("../ended").contains(r#""status":"done""#));
}

#[test]
fn pending_permission_can_be_answered_after_the_daemon_is_killed() {
    let env = with_agent_steps("{ run = 'echo ran >> proof' }");
    env.run_session(&[]).assert_exit_code(20);
    let item = env.get_only_inbox_id();
    kill_daemon_and_reaper(&env);

    assert_eq!(env.get_only_inbox_id(), item);
    env.run_cli(&["answer", &item, "allow"]).assert_exit_code(0);
    env.run_cli(&["await", "s"]).assert_exit_code(0);
    assert_eq!(env.read_file("proof").unwrap(), "ran\n");
}

#[test]
fn prompts_run_exactly_once_while_the_daemon_is_killed_repeatedly() {
    let env = with_agent_script("");
    env.write_config_file("limits.idle = '0s'");
    env.run_session(&[]).assert_exit_code(0);
    std::thread::scope(|scope| {
        let sender = scope.spawn(|| {
            (1..=30).for_each(|n| {
                drop(env.run_cli(&["send", "s", &format!("p{n} "), "-d"]).assert_exit_code(0));
            });
        });
        while !sender.is_finished() {
            kill_and_wait(env.ensure_daemon());
        }
    });
    env.run_cli(&["await", "s"]).assert_exit_code(0);
    let ends = env.read_events("s", "turn.ended");
    assert_eq!(ends.iter().find(|end| end["outcome"] != "done"), None);
    assert_eq!(env.read_agent_text("s"), format!("go{}", format_numbered_words("p", 30)));
}

/// Starts a session with one running turn and one queued prompt. Returns its worker, its agent and
/// the agent's orphan.
fn start_running_turn() -> (TestEnv, [ProcessId; 3]) {
    let env = with_agent_script(&format!(
        r#"[[reply]]
           when = "go"
           steps = [{SPAWN_ORPHAN_STEP}, {{ sleep = "1h" }}]
           [[reply]]
           steps = [{{ run = "echo ${{FROM:-caller}} > environment" }}]"#
    ));
    env.run_session(&["--detach", "--permissions", "approve-all"]).assert_exit_code(0);
    let processes = ["../worker", "../agent", "../orphan"].map(|file| env.wait_for_process(file));
    env.run_cli(&["send", "s", "queued", "--detach"]).assert_exit_code(0);
    (env, processes)
}

#[track_caller]
fn assert_recovered(env: &TestEnv, dead_processes: &[ProcessId], environment: &str) {
    env.run_cli(&["await", "s"]).assert_exit_code(0);
    let first = &env.read_events("s", "turn.ended")[0];
    assert_eq!([&first["outcome"], &first["error"]["code"]], ["failed", "interrupted"]);
    assert!(dead_processes.iter().all(|process| !process.is_alive()));
    assert_eq!(env.wait_for_file("environment"), environment);
    assert_eq!(env.run_json(&["inbox"])[0]["kind"], "notice");
}

#[test]
fn killed_worker_fails_its_turn_leaks_no_process_and_loses_no_prompt() {
    let (env, processes @ [worker, ..]) = start_running_turn();
    kill_and_wait(worker);
    assert_recovered(&env, &processes, "caller");
    env.run_cli(&["answer", &env.get_only_inbox_id(), "dismiss"]).assert_exit_code(0);
    assert_eq!(env.run_json(&["inbox"]), serde_json::json!([]));
}

#[test]
fn worker_that_died_with_the_daemon_is_detected_at_startup() {
    let (env, processes @ [worker, _, orphan]) = start_running_turn();
    kill_daemon_and_reaper(&env);
    kill_and_wait(worker);
    wait_until("the reaper to kill the orphan", || (!orphan.is_alive()).then_some(()));
    assert_recovered(&env, &processes, "login");
}

#[test]
fn worker_descendants_are_found_by_their_owner_variable_when_the_reaper_is_dead() {
    let env = with_agent_steps(
        r#"{ run = "ps -o ppid= -p $PPID | tr -d ' ' > ../worker; sleep 600 & echo $! > ../child; wait" }"#,
    );
    let run = env.spawn_session(&["--permissions", "approve-all"]);
    let [worker, child] = ["../worker", "../child"].map(|file| env.wait_for_process(file));
    kill_and_wait(get_parent_process(&env, worker));
    kill_and_wait(worker);
    run.wait_for_exit().assert_exit_code(10).assert_stderr_contains("interrupted");
    assert!(!child.is_alive());
}

#[test]
fn protected_file_changed_before_a_crash_fails_the_next_turn() {
    let env = with_agent_script(
        r#"[[reply]]
           when = "go"
           steps = [{ write = { path = "test.sh", text = "" } }, { run = "kill -9 $(ps -o ppid= -p $PPID)" }]"#,
    );
    env.write_file("test.sh", "exit 1");
    let rules = ["--verify", "sh test.sh", "--protect", "test.sh", "--permissions", "approve-all"];
    env.run_session(&rules).assert_exit_code(10).assert_stderr_contains("interrupted");
    env.run_cli(&["send", "s", "again", "--attempts", "1"])
        .assert_exit_code(10)
        .assert_stderr_contains("protected_changed");
}

#[test]
fn turn_continues_when_the_cli_is_killed() {
    let env =
        with_agent_steps(r#"{ say = "begun" }, { wait_for = "gate" }, { say = " and ended" }"#);
    let mut run = env.spawn_session(&[]);
    kill_and_wait(run.wait_for_output("begun").process_id());
    env.write_file("gate", "");
    assert_eq!(
        env.run_cli(&["await", "s", "--print-output"]).assert_exit_code(0).stdout,
        "begun and ended\n"
    );
}

#[test]
fn session_log_with_a_torn_write_accepts_new_turns() {
    let env = with_agent_script("");
    env.write_config_file("limits.idle = '0s'");
    env.run_session(&[]).assert_exit_code(0);
    env.wait_until_parked("s");
    env.run_shell(r#"for log in ../home/sessions/*/log.jsonl; do printf '{"seq":9' >> $log; done"#);
    env.run_cli(&["send", "s", " on"]).assert_exit_code(0);
    assert_eq!(env.read_agent_text("s"), "go on");
}
