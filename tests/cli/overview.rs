//! The overview that `midwatch` prints without arguments, and the pagination of lists.

use crate::{ScriptedSession, with_agent_script, with_agent_steps};

#[test]
fn overview_shows_inbox_items_then_running_sessions_then_verified_results() {
    let env = with_agent_script(
        "[[reply]]\nwhen = 'go'\nsteps = [{ write = { path = 'a', text = \"new\\n\" } }]",
    );
    env.run_cli(&[]).assert_exit_code(0).assert_stdout_contains("Nothing has run yet");
    env.run_cli(&["run", "prove it", "--agent", "scripted", "--verify", "true"])
        .assert_exit_code(0);
    env.run_session(&["--permissions", "approve-reads"])
        .assert_exit_code(20)
        .assert_stderr_contains("+new");

    let shown = env.run_cli(&[]).assert_exit_code(0).stdout;
    let order = ["Needs you (1)", "+new", "Running", "needs you", "Finished", "`true` passed"];
    assert!(order.map(|text| shown.find(text).expect(text)).is_sorted(), "{shown}");

    env.run_cli(&["cancel", "s"]).assert_exit_code(0);
    let overview = env.run_json(&[]);
    assert_eq!(overview["running"], serde_json::json!([]));
    assert_eq!(overview["finished"][0]["status"], "killed");
}

#[test]
fn list_spans_multiple_pages_and_reports_truncation() {
    let env = with_agent_steps("");
    let plan: Vec<_> = (0..1500).map(|number| format!("- [ ] task {number}\n")).collect();
    env.write_file("plan.md", plan.concat());
    env.run_cli(&["task", "import", "plan.md", "--unassigned", "--needs-approval"])
        .assert_exit_code(0);
    for list in [&["task", "ls"][..], &["inbox"]] {
        let first = |limit| {
            env.run_cli(&[list, &["--json", "--limit", limit]].concat()).assert_exit_code(0)
        };
        let (all, truncated) =
            (first("1500"), first("1001").assert_stderr_contains("more than 1001"));
        assert_eq!(all.stderr, "");
        let (all, truncated) = (all.parse_json(), truncated.parse_json());
        let [all, truncated] = [&all, &truncated].map(|value| value.as_array().unwrap());
        let ids: std::collections::BTreeSet<_> =
            all.iter().map(|entry| entry["id"].as_str()).collect();
        assert_eq!((ids.len(), &truncated[..]), (1500, &all[..1001]));
    }
    assert_eq!(env.run_json(&[])["inbox_count"], 1500);
}
