//! schemathesis, against the OpenAPI document that the daemon serves.

use std::env;
use std::path::Path;

use midwatch_testkit::{RunningCommand, TestEnv};
use serde_json::json;

/// Operations that would stop the daemon, change its port, or block for the duration of a run.
const EXCLUDED_OPERATIONS: &str =
    r"^(daemon\.(stop|listen)|await|changes|session\.watch|.*\.log)(\.events)?$";
const CHECKS: &str = "not_a_server_error,status_code_conformance,content_type_conformance,\
                      response_schema_conformance,ignored_auth";

#[test]
fn schemathesis_finds_no_server_error_and_no_mismatch() {
    let mut test_env = TestEnv::new(env!("CARGO_BIN_EXE_midwatch"));
    test_env.write_file("../home/agents/watcher/AGENT.md", "---\nprovider: scripted\n---\nWatch.");
    test_env.write_file("../home/agents/watcher/HEARTBEAT.md", "Look at the build.");
    test_env.run_cli(&["workflow", "init", "flow", "--language", "shell"]).assert_exit_code(0);
    test_env.write_file("flow/main.sh", "midwatch step ask name 'Which name?'");
    let start =
        |words: &[&str]| test_env.run_cli(words).assert_exit_code(0).stdout.trim().to_owned();
    let real = json!({
        "session": start(&["run", "hello", "--agent", "watcher", "--verify", "true", "--detach"]),
        "task": start(&["task", "add", "wait", "--unassigned"]),
        "run": start(&["workflow", "run", "flow", "--agent", "scripted", "--detach"]),
        "agent": "watcher",
        "folder": test_env.path(""),
    });
    let daemon = test_env.run_json(&["daemon", "start", "--listen", "127.0.0.1:0"]);
    let [url, token] = ["url", "token"].map(|field| daemon[field].as_str().unwrap());

    let peers = env::var_os("MIDWATCH_PEERS").expect("use tests/peers/run");
    let program = Path::new(&peers).join("python/openapi/bin/schemathesis");
    test_env.set_variable("REAL_VALUES", real.to_string());
    test_env.set_variable("SCHEMATHESIS_HOOKS", "hooks");
    test_env
        .set_variable("PYTHONPATH", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/peers/openapi"));
    test_env.set_variable("PYTHONDONTWRITEBYTECODE", "1");
    let mut command = test_env.build_command("env", &[program.to_str().unwrap(), "run"]);
    command.arg(format!("{url}/openapi.json")).arg(format!("-HAuthorization: Bearer {token}"));
    command.args(["--checks", CHECKS, "--exclude-operation-id-regex", EXCLUDED_OPERATIONS]);
    command.args(["--phases=fuzzing", "--max-examples=15", "--seed=1", "--no-shrink"]);
    command.args(["--suppress-health-check=all", "--request-timeout=50", "--warnings=off"]);
    RunningCommand::spawn(&mut command)
        .wait_for_exit()
        .assert_exit_code(0)
        .assert_stdout_contains("passed");
}
