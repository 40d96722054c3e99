//! Command steps with large or binary output, secrets, timeouts or background processes.

use midwatch_process::ProcessId;
use serde_json::json;

use super::create_native_workflow;
use crate::timeouts::run_with_increasing_timeout;

#[test]
fn large_command_output_is_saved_to_a_file_and_the_result_keeps_its_head_and_tail() {
    let env = create_native_workflow(
        r"step run flood 'echo first; yes 123456789 | head -c 100000000; echo last' >/dev/null
           step run peak 'grep -s VmHWM /proc/$PPID/status || true'",
    );
    env.run_workflow(&[]).assert_exit_code(0);
    let results = env.read_step_results();
    let stdout = results[0]["stdout"].as_str().unwrap();
    assert!(
        stdout.starts_with("first\n") && stdout.ends_with("last\n") && stdout.len() < 1_100_000
    );
    let note = stdout.lines().find(|line| line.contains("bytes left out")).unwrap();
    let output_path = note.split_once(" is in ").unwrap().1.trim_end_matches(']');
    assert_eq!(std::fs::metadata(output_path).unwrap().len(), 100_000_011);
    if cfg!(target_os = "linux") {
        let peak = results[1]["stdout"].as_str().unwrap().split_whitespace().nth(1).unwrap();
        assert!(peak.parse::<u32>().unwrap() < 60_000, "{peak} kB");
    }
}

#[test]
fn secret_printed_by_a_command_is_redacted_in_the_log() {
    let mut env = create_native_workflow("step run leak 'echo $MY_TOKEN; echo $MY_TOKEN >&2'");
    env.0.set_variable("MY_TOKEN", "sk-0123456789abc");
    env.run_workflow(&[]).assert_exit_code(0);
    let result = &env.read_step_results()[0];
    assert_eq!([&result["stdout"], &result["stderr"]], ["[$MY_TOKEN]\n"; 2]);
}

#[test]
fn command_timeout_kills_the_process_tree_before_the_run_continues() {
    run_with_increasing_timeout(|seconds| {
        let env = create_native_workflow(&format!(
            r#"step run slow --timeout {seconds}s '
                   echo begun
                   (setsid sh -c "trap \"\" TERM; echo \$\$ > orphan; exec sleep 600" &)
                   sleep 600' || echo "code $?"
               step run look 'ps -o stat= -p "$(cat orphan)" | grep -v Z || echo gone'"#
        ));
        env.run_workflow(&[]).assert_exit_code(0).assert_stderr_contains("code 124");
        if env.read_file("orphan").is_none_or(|pid| pid.is_empty()) {
            return false;
        }
        let results = env.read_step_results();
        assert_eq!(
            results[0],
            json!({ "exit_code": -1, "stdout": "begun\n", "stderr": "", "timed_out": true })
        );
        assert_eq!(results[1]["stdout"], "gone\n");
        true
    });
}

#[test]
fn background_child_causes_no_timeout_and_lives_until_the_driver_exits() {
    let env = create_native_workflow(
        r#"step run serve 'sh -c "until [ -e ping ]; do sleep 0.02; done; echo hi; touch pong; exec sleep 600" & echo $!'
           step run use 'touch ping; until [ -e pong ]; do sleep 0.02; done'"#,
    );
    env.run_workflow(&[]).assert_exit_code(0);
    let served = &env.read_step_results()[0];
    assert_eq!((&served["exit_code"], served.get("timed_out")), (&json!(0), None));
    assert_eq!(
        ProcessId::from_pid(served["stdout"].as_str().unwrap().trim().parse().unwrap()),
        None
    );
}

#[test]
fn signal_exit_and_invalid_utf8_are_recorded_as_in_yield() {
    let env = create_native_workflow(r#"step run odd 'printf "a\342\202b"; kill -9 $$' || true"#);
    env.run_workflow(&[]).assert_exit_code(0);
    assert_eq!(
        env.read_step_results(),
        [json!({ "exit_code": -1, "stdout": "a\u{fffd}\u{fffd}b", "stderr": "" })]
    );
}

#[test]
fn command_can_neither_take_a_step_nor_start_the_daemon() {
    let env =
        create_native_workflow("step run a 'midwatch step ask q Go?' || step run b 'midwatch ls'");
    env.run_workflow(&[])
        .assert_exit_code(10)
        .assert_stderr_contains("A step cannot take steps")
        .assert_stderr_contains("would end with the run");
}
