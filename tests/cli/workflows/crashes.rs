//! Killed callers and drivers, and truncated or edited run logs.

use midwatch_process::ProcessId;

use super::{GATED_COMMAND, create_native_workflow};

#[test]
fn driver_finishes_and_records_a_command_after_its_caller_is_killed() {
    let env = create_native_workflow(&format!("step run slow '{GATED_COMMAND}'; step ask q Go?"));
    let mut caller = env.spawn_workflow(&[]);
    env.wait_for_file("shell");
    caller.wait_for_output(&env.wait_for_run_id()).process_id().kill();
    // The caller's pipes close when it dies, so a program that reads them to the end is not
    // blocked.
    caller.wait_for_exit().assert_exit_code(137);
    env.run_subcommand("pending", &[])
        .assert_exit_code(20)
        .assert_stderr_contains("follow the command");
    let following = env.spawn_subcommand("continue", &[]);
    env.write_file("gate", "");
    following.wait_for_exit().assert_exit_code(20).assert_stdout_contains("Go?");
    assert_eq!(env.read_step_results()[0]["stdout"], "finished\n");
    assert_eq!(env.read_file("ran").unwrap(), "x\n");
}

#[test]
fn command_of_a_killed_driver_is_killed_and_repeats_only_with_rerun() {
    let env = create_native_workflow(&format!("step run slow '{GATED_COMMAND}'"));
    let run = env.spawn_workflow(&[]);
    let shell = env.wait_for_process("shell");
    env.wait_for_process("driver").kill();
    run.wait_for_exit().assert_exit_code(20);
    assert!(!shell.is_alive());

    env.write_file("gate", "");
    env.run_subcommand("pending", &[]).assert_exit_code(20).assert_stderr_contains("--rerun");
    env.run_subcommand("continue", &[])
        .assert_exit_code(20)
        .assert_stderr_contains("`slow` was interrupted");
    env.run_cli(&["workflow", "ls", "flow"]).assert_stdout_contains("needs you");
    assert_eq!(env.read_file("ran").unwrap(), "x\n");
    env.run_subcommand("continue", &["--rerun"]).assert_exit_code(0);
    assert_eq!(env.read_file("ran").unwrap(), "x\nx\n");
}

#[test]
fn retry_safe_command_reruns_automatically_after_its_first_process_is_killed() {
    let env = create_native_workflow(&format!("step run --retry-safe slow '{GATED_COMMAND}'"));
    let run = env.spawn_workflow(&[]);
    let (shell, driver) = (env.wait_for_process("shell"), env.wait_for_process("driver"));
    let reaper = env.run_shell(&format!("ps -o ppid= -p {}", driver.pid()));
    ProcessId::from_pid(reaper.trim().parse().unwrap()).unwrap().kill();
    driver.kill();
    run.wait_for_exit().assert_exit_code(20);
    assert!(shell.is_alive(), "the shell must survive, because its reaper is dead");

    let resumed = env.spawn_subcommand("continue", &[]);
    midwatch_testkit::wait_until("the second start", || {
        (env.read_file("ran")? == "x\nx\n").then_some(())
    });
    assert!(!shell.is_alive());
    env.write_file("gate", "");
    resumed.wait_for_exit().assert_exit_code(0);
}

#[test]
fn ctrl_c_kills_the_command_and_leaves_the_run_open() {
    let env = create_native_workflow(&format!("step run slow '{GATED_COMMAND}'"));
    let run = env.spawn_workflow(&[]);
    let shell = env.wait_for_process("shell");
    run.interrupt();
    run.wait_for_exit().assert_exit_code(20).assert_stderr_contains("workflow continue");
    assert!(!shell.is_alive() && env.read_step_results().is_empty());
}

#[test]
fn cancel_kills_a_live_driver_and_its_command() {
    let env = create_native_workflow(&format!("step run slow '{GATED_COMMAND}'"));
    let run = env.spawn_workflow(&[]);
    let shell = env.wait_for_process("shell");
    env.run_subcommand("cancel", &[]).assert_exit_code(0);
    assert!(!shell.is_alive());
    run.wait_for_exit().assert_exit_code(12);
    env.run_subcommand("continue", &["--rerun"]).assert_exit_code(12);
}

#[test]
fn log_truncated_after_any_event_resumes_to_the_same_result() {
    let env = create_native_workflow(
        r#"step run a 'echo a >> ran' & step run b 'echo b >> ran' & wait
           step require 'so far so good' true
           step sleep nap 1ms
           answer=$(step ask q Go? --json); step done "$answer""#,
    );
    env.run_workflow(&[]).assert_exit_code(20);
    let end = env.run_subcommand("respond", &["--value", "yes"]).assert_exit_code(0).stdout;
    let log = env.read_file(&env.get_log_path()).unwrap();
    let lines: Vec<_> = log.split_inclusive('\n').collect();
    for cut in 2..=lines.len() {
        // Keep half of the next line, as a torn write does.
        let torn = lines.get(cut).map_or("", |line| &line[..line.len() / 2]);
        env.write_file(&env.get_log_path(), lines[..cut].concat() + torn);
        env.write_file("ran", "");
        let finished = env.read_event_strings("operation.completed", "/request_id");
        let mut last = env.run_subcommand("continue", &[]);
        if last.stderr.contains("was interrupted") {
            assert_eq!(env.read_file("ran").unwrap(), "");
            last = env.run_subcommand("continue", &["--rerun"]);
        }
        if last.code == 20 {
            last = env.run_subcommand("respond", &["--value", "yes"]);
        }
        assert_eq!(last.assert_exit_code(0).stdout, end, "after event {cut}");
        assert_eq!(env.read_event_data("requirement.passed").len(), 1);
        for id in ["a", "b"] {
            let starts = env.read_file("ran").unwrap().matches(id).count();
            assert_eq!(
                starts,
                usize::from(!finished.contains(&id.into())),
                "{id} after event {cut}"
            );
        }
    }
}

#[test]
fn last_log_line_without_a_newline_is_accepted() {
    let env = create_native_workflow("step ask q Go?");
    env.run_workflow(&[]).assert_exit_code(20);
    env.write_file(&env.get_log_path(), env.read_file(&env.get_log_path()).unwrap().trim_end());
    env.run_subcommand("respond", &["--value", "yes"]).assert_exit_code(0);
}

#[test]
fn edited_log_line_is_detected_and_the_log_can_still_be_inspected() {
    let env = create_native_workflow("step run tests 'exit 1' || true; step ask q Go?");
    env.run_workflow(&[]).assert_exit_code(20);
    let log = env.read_file(&env.get_log_path()).unwrap();
    env.write_file(&env.get_log_path(), log.replace(r#""exit_code":1"#, r#""exit_code":0"#));
    env.run_subcommand("respond", &["--value", "yes"])
        .assert_exit_code(1)
        .assert_stderr_contains(".jsonl:4: the log is damaged");
    env.run_subcommand("inspect", &[])
        .assert_exit_code(1)
        .assert_stdout_contains("asks: Go?")
        .assert_stderr_contains("was edited");
}
