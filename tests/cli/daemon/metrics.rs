//! The Prometheus endpoint, and the spans in the log.

use midwatch_testkit::HttpRequest;

use crate::with_agent_steps;

#[test]
fn metrics_report_the_queue_the_inbox_stages_turns_and_cost() {
    let env = with_agent_steps("{ spend = { tokens = 1, usd = 0.25 } }, { run = 'touch result' }");
    let agent = ["--agent", "scripted", "--script", "../script.toml"];
    let options = ["--permissions", "approve-all", "--verify", "test -f result"];
    let task = env
        .run_cli(&[&["task", "add", "work"], &agent[..], &options].concat())
        .assert_exit_code(0)
        .stdout;
    env.run_cli(&["await", task.trim()]).assert_exit_code(0);
    env.run_cli(&["task", "add", "queued", "--unassigned"]).assert_exit_code(0);
    env.run_cli(&["task", "add", "gated", "--unassigned", "--needs-approval"]).assert_exit_code(0);

    let daemon = env.run_json(&["daemon", "start", "--listen", "127.0.0.1:0"]);
    let [url, token] = ["url", "token"].map(|field| daemon[field].as_str().unwrap());
    let create_request = || HttpRequest::new(&format!("{url}/metrics"));
    assert_eq!(create_request().get().status, 401);

    let metrics = create_request().bearer(token).get().text();
    for expected in [
        r#"midwatch_tasks{status="ready"} 1"#,
        r#"midwatch_tasks{status="in_progress"} 0"#,
        "midwatch_inbox_items 1",
        r#"midwatch_task_stage_duration_seconds_count{stage="verifying"} 1"#,
        r#"midwatch_turns_total{agent="scripted"} 1"#,
        r#"midwatch_cost_dollars_total{agent="scripted"} 0.25"#,
    ] {
        assert!(metrics.lines().any(|line| line == expected), "no `{expected}` in\n{metrics}");
    }
}

#[test]
fn log_lines_name_their_operation_or_task_stage() {
    let env = with_agent_steps("{ run = 'echo invalid > ../home/config.toml' }");
    let add = ["task", "add", "work", "--agent", "scripted", "--script", "../script.toml"];
    let task = env.run_cli(&[&add[..], &["--permissions", "approve-all"]].concat()).stdout;
    env.run_cli(&["await", task.trim()]).assert_exit_code(20);
    env.run_cli(&["task", "cancel", task.trim()]).assert_exit_code(0);

    // Each read of the invalid config logs a warning.
    let log = env.read_file("../home/daemon.log").unwrap();
    for span in [format!("task_stage{{run={}.1 stage=", task.trim()), "operation{name=".into()] {
        assert!(log.contains(&span), "no `{span}` in\n{log}");
    }
}
