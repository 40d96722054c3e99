//! Unattended runs, which the daemon advances.

use std::time::Duration;

use midwatch_testkit::{FinishedCommand, RunningCommand, wait_until};
use serde_json::json;

use super::{GATED_COMMAND, WorkflowEnv, create_native_workflow, create_yield_skill};

impl WorkflowEnv {
    /// Spawns the unattended run `w`, with `script` as the scripted agent's replies.
    pub(super) fn spawn_unattended(&self, script: &str, options: &[&str]) -> RunningCommand {
        self.write_file("../script.toml", script);
        self.spawn_workflow(
            &[&["--agent", "scripted", "--script", "../script.toml", "--name", "w"], options]
                .concat(),
        )
    }

    #[track_caller]
    pub(super) fn start_detached(&self, script: &str) {
        self.spawn_unattended(script, &["--detach", "--permissions", "approve-all"])
            .wait_for_exit()
            .assert_exit_code(0);
    }

    #[track_caller]
    pub(super) fn await_run(&self) -> FinishedCommand {
        self.run_cli(&["await", "w"])
    }

    /// Kills the daemon, and waits for its reaper to restart it.
    pub(super) fn kill_daemon(&self) {
        let old = self.ensure_daemon();
        old.kill();
        wait_until("a new daemon", || (self.ensure_daemon() != old).then_some(()));
    }

    /// Waits until the run `w` is suspended in the sleep step `nap`.
    fn wait_for_sleep_step(&self) {
        wait_until("the sleep step", || {
            let status = self.run_json(&["status", "w"]);
            (status["status"] == "waiting" && status["open"][0]["id"] == "nap").then_some(())
        });
    }

    fn list_prompts(&self, session: &str) -> Vec<String> {
        self.read_events(session, "turn.queued")
            .iter()
            .map(|turn| turn["prompt"].as_str().unwrap().into())
            .collect()
    }
}

#[test]
fn agent_steps_become_turns_questions_go_to_the_inbox_and_timers_fire() {
    let env = create_native_workflow(
        r#"plan=$(step agent plan 'Make a plan' --schema plan.json --context '{"n":1}')
           ok=$(step ask go "Apply $plan?" --option Yes --option No)
           step sleep nap 1h
           step done "[$plan, \"$ok\"]""#,
    );
    env.write_file("flow/plan.json", r#"{"required":["steps"]}"#);
    env.write_config_file("[[hooks]]\non = 'workflow.ended'\nrun = 'cat > ../work/hooked'");
    let reply = r#"[[reply]]
        steps = [{ say = 'Is it {"steps": 0}?' }, { read = "flow/plan.json" }, { say = 'So: {"steps": 2}.' }]"#;
    env.spawn_unattended(reply, &[])
        .wait_for_exit()
        .assert_exit_code(20)
        .assert_stderr_contains(r#"w asks: Apply {"steps":2}?"#)
        .assert_stderr_contains("Yes|No");
    assert!(env.list_prompts("flow/plan")[0].contains("\"required\""));

    let status = env.run_json(&["status", "w"]);
    assert_eq!([&status["kind"], &status["status"]], ["workflow", "waiting"]);
    env.await_run().assert_exit_code(20);
    let item = env.get_only_inbox_id();
    env.run_cli(&["answer", &item, "maybe"])
        .assert_exit_code(2)
        .assert_stderr_contains("takes Yes or No");
    env.run_cli(&["answer", &item, "yes"]).assert_exit_code(0);
    env.run_cli(&["answer", &item, "no"])
        .assert_exit_code(1)
        .assert_stderr_contains("closed already");
    let followed = env.spawn_cli(&["logs", "w", "--follow"]);
    env.wait_for_sleep_step();
    env.set_clock_offset(Duration::from_hours(1));
    assert_eq!(
        env.run_cli(&["await", "w", "--print-output"]).assert_exit_code(0).stdout,
        "[{\"steps\":2},\"Yes\"]\n"
    );
    followed
        .wait_for_exit()
        .assert_exit_code(0)
        .assert_stdout_contains("nap  → done")
        .assert_stdout_contains("completed");
    assert!(env.wait_for_file("hooked").contains(r#""status":"done""#));
    env.wait_until_parked("flow/plan");
    env.run_cli(&["workflow", "ls"]).assert_exit_code(0).assert_stdout_contains("completed");
    env.run_cli(&["workflow", "replay", "w"]).assert_exit_code(0);
}

#[test]
fn killing_the_daemon_at_any_stage_repeats_no_step_and_no_turn() {
    let env = create_native_workflow(&format!(
        "step run slow '{GATED_COMMAND}'; step agent work Work; step ask q Go?; step sleep nap 1h
         step run last 'echo y >> ran'"
    ));
    env.start_detached(
        "[[reply]]\nsteps = [{ run = 'echo x >> turns' }, { wait_for = 'go' }, { say = 'did' }]",
    );
    let waiting = env.spawn_cli(&["await", "w", "--until", "done"]);
    env.wait_for_file("shell");
    env.kill_daemon();
    env.write_file("gate", "");
    env.wait_for_file("turns");
    env.kill_daemon();
    env.write_file("go", "");
    env.await_run().assert_exit_code(20);
    let item = env.get_only_inbox_id();
    env.kill_daemon();
    env.run_cli(&["answer", &item, "Sure"]).assert_exit_code(0);
    env.wait_for_sleep_step();
    env.kill_daemon();
    env.set_clock_offset(Duration::from_hours(1));
    // A request makes the daemon read the clock.
    env.await_run().assert_exit_code(0);
    waiting.wait_for_exit().assert_exit_code(0);
    assert_eq!([env.read_file("ran").unwrap(), env.read_file("turns").unwrap()], ["x\ny\n", "x\n"]);
    assert_eq!(env.run_json(&["ls"]).as_array().unwrap().len(), 1);
    assert_eq!(env.read_step_results()[1..3], [json!("did"), json!({ "value": "Sure" })]);
}

#[test]
fn parallel_agent_steps_work_at_once_while_a_command_runs() {
    let env = create_native_workflow(
        r"step run wait 'until [ -e a ] && [ -e b ]; do sleep 0.02; done' &
           step agent a 'Be a' --agent claude & step agent b 'Be b' & wait",
    );
    env.start_detached(
        "[[reply]]\nwhen = 'Be a'\nsteps = [{ run = 'touch a' }, { wait_for = 'b' }]
         [[reply]]\nsteps = [{ run = 'touch b' }, { wait_for = 'a' }]",
    );
    env.await_run().assert_exit_code(0);
}

#[test]
fn agent_steps_share_a_conversation_by_session_name_and_always_in_a_skill() {
    let env = create_native_workflow(
        "step agent a One --session s; step agent b Two; step agent c Three --session s",
    );
    env.spawn_unattended("", &[]).wait_for_exit().assert_exit_code(0);
    assert_eq!(
        [env.list_prompts("flow/s"), env.list_prompts("flow/b")],
        [vec!["One", "Three"], vec!["Two"]]
    );

    let env = create_yield_skill(
        r#"for n in 1 2; do step a agent_task '{"instruction":"Go"}'; done; finish true"#,
    );
    env.write_file("input.json", r#""the ticket""#);
    env.spawn_unattended("", &["--input", "input.json"]).wait_for_exit().assert_exit_code(0);
    let prompts = env.list_prompts("flow/a");
    assert!(prompts.len() == 2 && prompts[0].contains("the ticket"), "{prompts:?}");
}

#[test]
fn schema_invalid_result_is_retried_three_times_and_then_goes_to_the_inbox() {
    let env = create_native_workflow("step agent count Count --schema n.json --session s");
    env.write_file("flow/n.json", r#"{"type":"integer"}"#);
    env.start_detached(
        "[[reply]]\ntimes = 5\nsteps = [{ say = 'many' }]\n[[reply]]\nsteps = [{ say = '7' }]",
    );
    env.await_run()
        .assert_exit_code(20)
        .assert_stderr_contains("schema-invalid")
        .assert_stderr_contains("retry|cancel");
    let prompts = env.list_prompts("flow/s");
    assert!(prompts.len() == 4 && prompts[3].contains("want integer"), "{prompts:?}");
    env.kill_daemon();
    env.run_cli(&["answer", &env.get_only_inbox_id(), "retry"]).assert_exit_code(0);
    env.await_run().assert_exit_code(0);
    assert_eq!((env.read_step_results(), env.list_prompts("flow/s").len()), (vec![json!(7)], 6));
}

#[test]
fn agent_step_retries_until_its_check_passes_or_fails_the_run() {
    let script =
        "[[reply]]\nwhen = 'check failed'\nsteps = [{ write = { path = 'fixed', text = '' } }]";
    let env = create_native_workflow(
        "step agent fix Fix --check 'echo x >> checks; cat fixed'; step agent other Chat",
    );
    env.write_config_file(&format!(
        "[workspaces.{:?}]\nverify = 'false'",
        env.path("../work").to_str().unwrap()
    ));
    env.spawn_unattended(script, &[]).wait_for_exit().assert_exit_code(0);
    assert_eq!(env.read_file("checks").unwrap(), "x\nx\n");

    let env =
        create_native_workflow("step agent fix Fix --check false; step run after 'touch after'");
    env.spawn_unattended("", &["--attempts", "2"])
        .wait_for_exit()
        .assert_exit_code(10)
        .assert_stdout_contains("the step `fix` failed");
    assert_eq!(env.read_file("after"), None);
}

#[test]
fn user_can_answer_an_agent_step_but_agents_and_commands_cannot_answer_a_question() {
    let env = create_native_workflow(
        r"step ask gate Ship? & step agent work Work &
           step run sly 'until midwatch workflow respond $MIDWATCH_RUN --skill flow --at 2 --value yes 2>&1 |
                             grep forbidden; do sleep 0.02; done' & wait",
    );
    env.start_detached(
        "[[reply]]\nsteps = [
            { run = 'midwatch workflow respond run_ --skill flow --at 2 --value yes 2> said' }, { wait_for = 'never' }]",
    );
    assert!(env.wait_for_file("said").contains("forbidden"));
    env.run_cli(&["workflow", "respond", "w", "--at", "3", "--result-json", "1"])
        .assert_exit_code(20);
    env.run_cli(&["await", "flow/work"]).assert_exit_code(12);
    env.run_cli(&["workflow", "respond", "w", "--value", "no"]).assert_exit_code(0);
    assert_eq!(env.run_json(&["inbox"]), json!([]));
}

#[test]
fn agent_permission_request_is_reported_by_its_workflow_run() {
    let env = create_native_workflow("step agent work Work");
    env.spawn_unattended("[[reply]]\nsteps = [{ run = 'touch allowed' }]", &["--detach"])
        .wait_for_exit()
        .assert_exit_code(0);
    env.await_run().assert_exit_code(20).assert_stderr_contains("touch allowed");
    env.run_cli(&["answer", &env.get_only_inbox_id(), "allow"]).assert_exit_code(0);
    env.run_cli(&["await", "w", "--until", "done"]).assert_exit_code(0);
}

#[test]
fn cancel_ends_the_commands_agents_and_questions_of_a_run() {
    let env = create_native_workflow(&format!(
        "step run slow '{GATED_COMMAND}' & step agent work Work & step ask q Go? & wait"
    ));
    env.start_detached(
        "[[reply]]\nsteps = [{ run = 'echo $PPID > agent' }, { wait_for = 'never' }]",
    );
    let processes = ["shell", "driver", "agent"].map(|file| env.wait_for_process(file));
    env.await_run().assert_exit_code(20);
    env.run_cli(&["cancel", "w"])
        .assert_exit_code(0)
        .assert_stdout_contains("has ended: cancelled");
    assert_eq!(processes.map(midwatch_process::ProcessId::is_alive), [false; 3]);
    env.await_run().assert_exit_code(12);
    env.run_cli(&["cancel", "w"]).assert_exit_code(0).assert_stdout_contains("had ended already");
    assert_eq!(env.run_json(&["inbox"]), json!([]));
}

#[test]
fn interrupted_command_goes_to_the_inbox_unless_it_is_retry_safe() {
    let env = create_native_workflow(&format!(
        "step run --retry-safe safe '[ -e once ] || {{ touch once; kill -9 $PPID; sleep 600; }}'
         step run slow '{GATED_COMMAND}'"
    ));
    env.start_detached("");
    env.wait_for_process("driver").kill();
    env.await_run().assert_exit_code(20).assert_stderr_contains("`slow` was interrupted");
    env.write_file("gate", "");
    env.run_cli(&["answer", &env.get_only_inbox_id(), "retry"]).assert_exit_code(0);
    env.await_run().assert_exit_code(0);
    assert_eq!(env.read_file("ran").unwrap(), "x\nx\n");
}

#[test]
fn source_edit_blocks_a_finished_turn_without_repeating_it() {
    let env = create_native_workflow("step agent work Work");
    env.start_detached("[[reply]]\nsteps = [{ run = 'echo true >> flow/main.sh' }]");
    env.await_run().assert_exit_code(20).assert_stderr_contains("--accept-new-digest");
    env.run_cli(&["workflow", "continue", "w", "--accept-new-digest"]).assert_exit_code(0);
    assert_eq!(env.list_prompts("flow/work").len(), 1);
}

#[test]
fn agent_step_loop_stops_at_its_budget_until_the_user_allows_more() {
    let env = create_native_workflow("while true; do step agent again Again --session s; done");
    env.write_config_file("budget.agent_steps_per_workflow = 2");
    env.start_detached("");
    for (turns, answer) in [(2, "retry"), (4, "cancel")] {
        env.await_run().assert_exit_code(20).assert_stderr_contains("has taken 2 agent steps");
        assert_eq!(env.list_prompts("flow/s").len(), turns);
        env.run_cli(&["answer", &env.get_only_inbox_id(), answer]).assert_exit_code(0);
    }
    env.await_run().assert_exit_code(12);
}

#[test]
fn run_whose_log_was_deleted_fails_with_a_notice() {
    let env = create_native_workflow("step ask q Go?");
    env.spawn_unattended("", &[]).wait_for_exit().assert_exit_code(20);
    env.run_shell("rm -r flow/.yield");
    env.kill_daemon();
    env.run_cli(&["await", "w", "--until", "done"])
        .assert_exit_code(10)
        .assert_stdout_contains("log was removed");
    assert_eq!(env.run_json(&["inbox"])[0]["kind"], "notice");
}

#[test]
fn unknown_agent_or_backend_is_rejected_before_the_run_starts() {
    let env = create_native_workflow("true");
    env.run_workflow(&["--agent", "nobody"]).assert_exit_code(2).assert_stderr_contains("nobody");
    assert_ne!(
        env.run_workflow(&["--agent", "scripted", "--backend", "moon"])
            .assert_stderr_contains("moon")
            .code,
        0
    );
    env.run_workflow(&["--model", "big"])
        .assert_exit_code(2)
        .assert_stderr_contains("need --agent");
    assert!(!env.path("flow/.yield").exists());
}
