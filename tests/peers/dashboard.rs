//! The dashboard in real Chromium. The scenarios are in `browser/scenarios.js`.

use std::env;
use std::path::Path;

use midwatch_testkit::{RunningCommand, TestEnv};

fn run_scenario(scenario: &str) {
    let mut test_env = TestEnv::new(env!("CARGO_BIN_EXE_midwatch"));
    let peers = env::var_os("MIDWATCH_PEERS").expect("use tests/peers/run");
    std::os::unix::fs::symlink(Path::new(&peers).join("bin/node"), test_env.path("../bin/node"))
        .unwrap();
    test_env.set_variable("SYSTEM_PATH", env::var_os("PATH").unwrap());
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/peers/browser/scenarios.js");
    RunningCommand::spawn(&mut test_env.build_command("node", &[script, scenario]))
        .wait_for_exit()
        .assert_exit_code(0);
}

macro_rules! scenarios {
    ($($name:ident),* $(,)?) => {$(
        #[test]
        fn $name() {
            run_scenario(stringify!($name));
        }
    )*};
}

scenarios!(
    answering_a_permission_request_resumes_the_turn,
    transcript_survives_a_daemon_restart_without_losing_text,
    agent_output_is_never_rendered_as_markup,
    login_link_is_single_use_and_the_token_does_not_leak,
    task_can_be_approved_reviewed_and_merged,
    workflow_question_can_be_answered_on_the_timeline,
    wakes_are_rendered_and_a_worker_can_be_stopped,
    long_transcript_opens_at_the_end_and_loads_earlier_events,
);
