//! Limits on the tools, permissions, sandbox and budgets of a coordinator and its children.

use serde_json::{Value, json};

use super::{
    CoordinatorCommands, TaskCommands, create_coordinated_repository,
    create_coordinated_repository_with_script, expect_str, format_blocking_title,
};
use crate::tools::ToolClient;

#[test]
fn coordinator_and_worker_have_only_the_tools_of_their_roles() {
    let env = create_coordinated_repository("");
    env.add_coordinated_task(&[]);
    let (_, mut coordinator) = env.wait_for_coordinator();
    let shared_tools = "session_describe channel_list channel_receive channel_send";
    let coordinator_tools = "run_claim_next run_renew run_complete run_fail run_release spawn";
    assert_eq!(
        coordinator.list_tool_names().join(" "),
        format!("{shared_tools} task_create task_show {coordinator_tools}")
    );
    let run = coordinator.claim_next_run();
    for tool in ["inbox_answer", "task_add", "session_stop"] {
        coordinator.assert_call_fails("tool_not_allowed", tool, json!({}));
    }

    let mut worker =
        env.wait_for_worker(&coordinator.create_task(&format_blocking_title("never", "")));
    assert_eq!(worker.list_tool_names().join(" "), format!("{shared_tools} task_show"));
    worker.assert_call_fails("tool_not_allowed", "run_complete", json!({ "run": run }));
    worker.assert_call_fails("tool_not_allowed", "task_create", json!({ "title": "a grandchild" }));
    let description = coordinator.call_tool("session_describe", json!({}));
    assert_eq!((&description["holds"], &description["children"]), (&json!([run]), &json!(1)));
}

#[test]
fn tool_calls_beyond_the_tasks_permissions_are_rejected_without_side_effects() {
    let env = create_coordinated_repository("agents.boss.allow = ['rm *']");
    env.run_shell("touch test.sh && git add test.sh && git commit -qm test");
    env.add_coordinated_task(&[
        "--permissions",
        "approve-edits",
        "--allow",
        "make *",
        "--verify",
        "sh test.sh",
    ]);
    let foreign = env.add_task(&["a script's", "--unassigned"]);
    let leased = env.run_json(&["task", "next"])["run_id"].clone();
    let (_, mut coordinator) = env.wait_for_coordinator();
    coordinator.assert_call_fails("not_claimed", "task_create", json!({ "title": "too early" }));
    let run = coordinator.claim_next_run();
    let get_state = || {
        let tasks: Vec<Value> = serde_json::from_value(env.run_json(&["task", "ls"])).unwrap();
        (tasks, env.run_json(&["ls"]).as_array().unwrap().len())
    };
    let before = get_state();

    let child_request = |field: &str, value: &str| json!({ "agent": "scripted", "prompt": "x", "ttl": "1m", field: value });
    for (code, tool, arguments) in [
        ("not_holder", "run_complete", json!({ "run": leased })),
        ("not_holder", "run_fail", json!({ "run": leased, "reason": "x" })),
        ("not_holder", "run_release", json!({ "run": leased })),
        ("not_holder", "run_renew", json!({ "run": leased })),
        ("not_holder", "task_create", json!({ "title": "x", "run": leased })),
        ("foreign_channel", "channel_receive", json!({ "channel": leased })),
        (
            "foreign_channel",
            "channel_send",
            json!({ "channel": leased, "kind": "status", "text": "x" }),
        ),
        ("foreign_run", "task_show", json!({ "task": foreign })),
        ("foreign_run", "task_create", json!({ "title": "x", "after": [foreign] })),
        ("reserved_role", "spawn", child_request("role", "COORDINATOR")),
        ("wider_permissions", "spawn", child_request("permissions", "approve-all")),
        ("wider_permissions", "task_create", json!({ "title": "x", "permissions": "approve-all" })),
        ("wider_permissions", "task_create", json!({ "title": "x", "agent": "boss" })),
        ("command_not_allowed", "spawn", child_request("verify", "touch $HOME/planted")),
        (
            "command_not_allowed",
            "task_create",
            json!({ "title": "x", "verify": "make && touch $HOME/planted" }),
        ),
    ] {
        coordinator.assert_call_fails(code, tool, arguments);
    }
    assert_eq!((get_state(), env.read_file("../user/planted")), (before, None));

    for verify in ["make part", "sh test.sh"] {
        let subtask = coordinator
            .call_tool("task_create", json!({ "title": "x", "run": run, "verify": verify }));
        assert_eq!(
            env.show_task(expect_str(&subtask["task"]))["options"]["permissions"],
            "approve-edits"
        );
    }
}

#[test]
fn concurrent_subtasks_and_spawns_share_one_session_limit() {
    let env = create_coordinated_repository("coordinator.max_active_sessions_per_workspace = 4");
    env.add_coordinated_task(&[]);
    let (_, mut coordinator) = env.wait_for_coordinator();
    coordinator.claim_next_run();
    let (ToolClient(client), blocking_title) =
        (&mut coordinator, format_blocking_title("never", ""));
    for _ in 0..10 {
        client.start_call("task_create", &json!({ "title": blocking_title })).unwrap();
        client
            .start_call(
                "spawn",
                &json!({ "agent": "scripted", "prompt": blocking_title, "ttl": "1h" }),
            )
            .unwrap();
    }
    let errors: Vec<_> = (0..20).filter_map(|_| client.wait_for_output().unwrap().err()).collect();
    assert!(
        errors.iter().all(|error| error.starts_with("error[spawn_budget_spent]")),
        "{errors:?}"
    );
    assert_eq!(
        (errors.len(), &coordinator.call_tool("session_describe", json!({}))["children"]),
        (17, &json!(3))
    );
}

#[test]
fn coordinator_may_read_but_is_immediately_denied_writes_and_commands() {
    let script = r#"[[reply]]
        steps = [{ read = "file" }, { write = { path = "file", text = "two" } }, { run = "touch made" }, { sleep = "1h" }]"#;
    let env = create_coordinated_repository_with_script(script, "allow = ['touch *']");
    env.add_coordinated_task(&[]);
    let (id, _) = env.wait_for_coordinator();
    let verdicts = midwatch_testkit::wait_until("three permission decisions", || {
        let decided = env.read_events(&id, "permission.decided");
        (decided.len() == 3)
            .then(|| decided.iter().map(|event| event["verdict"].clone()).collect::<Vec<_>>())
    });
    assert_eq!(verdicts, ["allow", "deny", "deny"]);
    assert_eq!(env.run_shell("git status --short"), "");
}

#[test]
fn sandbox_applies_to_all_children_and_to_the_parents_check() {
    if let Err(cause) = midwatch_sandbox::SandboxPolicy::check_support() {
        return eprintln!("not tested: {cause}");
    }
    // With `.git` writable, the root session needs no mount namespace.
    let env = create_coordinated_repository("sandbox.write = ['~/../work/.git']");
    let escape_command = "touch $HOME/outside; touch inside";
    env.write_file(
        "../script.toml",
        format!("[[reply]]\nsteps = [{{ run = '{escape_command}' }}]"),
    );
    let id = env.add_coordinated_task(&["--sandbox", "--verify", "touch $HOME/outside; ls inside"]);
    let (_, mut coordinator) = env.wait_for_coordinator();
    let run = json!({ "run": coordinator.claim_next_run() });
    env.await_task(&coordinator.create_task("part"), 0);
    coordinator.call_tool("run_complete", run);
    env.await_task(&id, 0);

    crate::ScriptedSession::run_session(
        &env,
        &["--tools", "--sandbox", "--permissions", "approve-all"],
    )
    .assert_exit_code(0);
    let spawn_request = json!({ "agent": "scripted", "prompt": "go", "ttl": "1m" });
    let child = ToolClient::connect_as_session(&env, "s").call_tool("spawn", spawn_request);
    env.run_cli(&["await", expect_str(&child["session"])]).assert_exit_code(0);
    assert_eq!(env.read_events(expect_str(&child["session"]), "tool.ended")[0]["ok"], true);
    let unassigned =
        env.add_task(&["lent", "--unassigned", "--verify", "touch $HOME/outside; ls inside"]);
    ToolClient::connect_as_session(&env, "s").claim_next_run();
    assert_eq!(env.await_task(&unassigned, 0)["result"]["proof"], "fixed");
    assert_eq!(env.read_file("../user/outside"), None);
}

#[test]
fn sandboxed_agent_can_call_its_tools() {
    if let Err(cause) = midwatch_sandbox::SandboxPolicy::check_support() {
        return eprintln!("not tested: {cause}");
    }
    let env = crate::with_agent_steps(
        "{ mcp = { tool = 'session_describe', keep = 'me' } }, { say = '{me/role}' }",
    );
    crate::ScriptedSession::run_session(&env, &["--tools", "--sandbox"]).assert_exit_code(0);
    assert_eq!(env.read_agent_text("s"), "lead");
}

#[test]
fn spawned_session_attempts_are_limited_by_the_tasks_remaining_turns() {
    let env = create_coordinated_repository("budget.turns_per_task = 2");
    let parent = env.add_coordinated_task(&["--attempts", "6"]);
    let (_, mut coordinator) = env.wait_for_coordinator();
    coordinator.claim_next_run();
    let spawn_request =
        json!({ "agent": "scripted", "prompt": "x", "ttl": "5m", "verify": "false" });
    let session = coordinator.call_tool("spawn", spawn_request.clone())["session"].take();
    env.run_cli(&["await", expect_str(&session)])
        .assert_exit_code(10)
        .assert_stdout_contains("after 2 attempts");
    let is_charged = || (env.show_task(&parent)["spent"]["turns"] == 2).then_some(());
    midwatch_testkit::wait_until("the turns to be charged", is_charged);
    coordinator.assert_call_fails("spawn_budget_spent", "spawn", spawn_request);
}

#[test]
fn spawned_session_stops_retrying_usage_limits_at_the_tasks_cost_budget() {
    let env = create_coordinated_repository("limits.backoff = '20ms'\nbudget.cost_per_task = 1.5");
    env.write_file(
        "../script.toml",
        "[[reply]]\nsteps = [{ spend = { tokens = 10, usd = 1.0 } }, { fail = 'usage limit reached' }]",
    );
    let parent = env.add_coordinated_task(&[]);
    let (_, mut coordinator) = env.wait_for_coordinator();
    coordinator.claim_next_run();
    coordinator.call_tool("spawn", json!({ "agent": "scripted", "prompt": "x", "ttl": "5m" }));
    let task = env.await_task(&parent, 20);
    assert!(task["spent"]["cost"].as_f64().unwrap() < 20.0, "{task}");
}

#[test]
fn coordinated_tree_needs_attention_when_its_turn_budget_is_exhausted() {
    let endless_script = r#"[[reply]]
        steps = [{ mcp = { tool = "run_claim_next" } }, { mcp = { tool = "task_create", with = { title = "$ true" } } }]"#;
    let env =
        create_coordinated_repository_with_script(endless_script, "budget.turns_per_tree = 4");
    let id = env.add_coordinated_task(&[]);
    let task = env.await_task(&id, 20);
    let turn_counts = task["tree"]["tasks"]
        .as_array()
        .unwrap()
        .iter()
        .map(|member| member["spent"]["turns"].as_u64().unwrap());
    assert_eq!((expect_str(&task["reason"]), turn_counts.sum()), ("its budget is spent", 4_u64));
}
