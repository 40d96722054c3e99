//! Turn and cost budgets of tasks, task trees and days, and the `usage` report.

use serde_json::json;

use super::{
    AGENT_OPTIONS, BLOCKING_COMMAND, TaskCommands, create_repository,
    create_repository_with_script, expect_str,
};

#[test]
fn task_stops_at_its_turn_budget_and_start_renews_the_budget() {
    let env = create_repository();
    env.write_task_config("budget.turns_per_task = 4");
    let id = env.add_agent_task("$ touch a", &["--verify", "false", "--max-attempts", "9"]);
    let task = env.await_task(&id, 20);
    assert_eq!(
        (&task["spent"]["turns"], &task["reason"]),
        (&json!(4), &json!("its budget is spent"))
    );
    env.run_cli(&["answer", &env.get_only_inbox_id(), "start"]).assert_exit_code(0);
    assert_eq!(env.await_task(&id, 20)["spent"]["turns"], 8);
}

#[test]
fn daily_cost_budget_blocks_the_queue_and_usage_reports_the_cost() {
    let env = create_repository_with_script(
        "[[reply]]\nsteps = [{ run = 'touch a' }, { spend = { tokens = 10, usd = 0.5 } }]",
    );
    env.write_task_config("budget.cost_per_day = 1");
    env.run_cli(&[&["run", "not a task"], &AGENT_OPTIONS[..]].concat()).assert_exit_code(0);
    env.run_shell("rm a");
    let completed = [(); 2].map(|()| env.run_task_to_completion("spend", &[]));
    let blocked = env.add_agent_task("spend", &[]);
    env.wait_for_reason(&blocked, "today's budget is spent");
    midwatch_testkit::wait_until("an inbox item", || env.run_json(&["inbox"]).get(0).cloned());

    let day = &env.run_json(&["usage"])[0];
    assert_eq!((&day["turns"], &day["cost"]), (&json!(3), &json!(1.5)));
    assert_eq!(env.run_json(&["usage", "--by", "agent"])[0]["group"], "scripted");
    let by_task = env
        .run_cli(&["usage", "--by", "task"])
        .assert_stdout_contains(&format!("{} spend", completed[1]));
    assert_eq!(by_task.stdout.lines().count(), 4, "a heading, two tasks and the total");

    env.write_task_config("");
    env.run_task_command(&["start", &blocked]).assert_exit_code(0);
    env.await_task(&blocked, 0);
    assert_eq!(env.run_json(&["inbox"]), json!([]));
}

#[test]
fn concurrent_subtasks_stay_within_the_tree_turn_budget() {
    let env = create_repository();
    env.write_task_config("budget.turns_per_tree = 5");
    let parent = env.add_task(&["whole", "--unassigned", "--draft"]);
    let options = ["--parent", &parent, "--verify", "false", "--draft"];
    let subtasks = [(); 4].map(|()| env.add_agent_task("$ touch a", &options));
    env.run_task_command(&["start", &parent]).assert_exit_code(0);
    let turns = subtasks.map(|id| env.await_task(&id, 20)["spent"]["turns"].as_u64().unwrap());
    assert_eq!(turns.iter().sum::<u64>(), 5);
}

#[test]
fn runs_stay_within_the_daily_and_per_task_cost_budgets() {
    let env = create_repository_with_script(
        "[[reply]]\nsteps = [{ run = 'touch a' }, { spend = { tokens = 10, usd = 0.5 } }]",
    );
    env.write_task_config("budget.cost_per_day = 1");
    let parent = env.add_task(&["whole", "--unassigned", "--draft"]);
    let subtasks = [(); 4].map(|()| env.add_agent_task("spend", &["--parent", &parent, "--draft"]));
    env.run_task_command(&["start", &parent]).assert_exit_code(0);
    env.wait_for_reason(&subtasks[3], "today's budget is spent");
    assert_eq!(env.run_json(&["usage"])[0]["cost"], 1.0);

    env.write_task_config("budget.cost_per_task = 1");
    let task = env.await_task(&env.add_agent_task("spend", &["--verify", "false"]), 20);
    assert_eq!((&task["spent"]["cost"], &task["failures"]), (&json!(1.0), &json!(0)));
}

#[test]
fn cost_limit_ends_a_running_turn_but_not_finished_work() {
    let spend = "{ write = { path = 'a', text = '' } }, { spend = { tokens = 10, usd = 5.0 } }";
    let env = create_repository_with_script(&format!(
        "[[reply]]\nwhen = 'endless'\nsteps = [{spend}, {{ sleep = '1h' }}]\n[[reply]]\nsteps = [{spend}]"
    ));
    env.write_task_config("budget.cost_per_task = 1");
    let task = env.await_task(&env.add_agent_task("endless", &[]), 20);
    assert_eq!((&task["spent"]["cost"], &task["failures"]), (&json!(5.0), &json!(0)));
    env.await_task(&env.add_agent_task("finite", &[]), 0);
}

#[test]
fn each_run_is_charged_when_the_agent_resets_its_cost_counter() {
    let env = create_repository_with_script(
        "[[reply]]\nsteps = [{ spend = { tokens = 10, usd = 1.0 } }]",
    );
    let id = env
        .add_agent_task("spend", &["--verify", "false", "--attempts", "1", "--max-attempts", "1"]);
    for cost in [1.0, 2.0, 3.0] {
        let task = env.await_task(&id, 10);
        assert_eq!(task["spent"]["cost"], cost);
        env.wait_until_parked(expect_str(&task["session"]));
        env.run_task_command(&["retry", &id]).assert_exit_code(0);
    }
}

#[test]
fn subtask_added_later_shares_the_renewed_tree_budget() {
    let env = create_repository();
    env.write_task_config("budget.turns_per_tree = 2");
    let parent = env.add_agent_task("$ touch tried", &["--verify", "test -e b"]);
    env.await_task(&parent, 20);
    env.run_cli(&["send", &parent, "$ touch b", "--detach"]).assert_exit_code(0);
    env.run_task_command(&["start", &parent]).assert_exit_code(0);
    env.await_task(&parent, 0);
    env.run_task_to_completion("$ touch c", &["--parent", &parent]);
}

#[test]
fn concurrent_runs_share_the_remaining_daily_turn_budget() {
    let env = create_repository();
    env.write_task_config("budget.turns_per_day = 4");
    let options = ["--verify", "false", "--max-attempts", "1"];
    let [a, b, c] =
        [(); 3].map(|()| env.add_agent_task(&format!("$ {BLOCKING_COMMAND}"), &options));
    env.wait_for_reason(&c, "reserved for runs");
    env.write_file("../user/go", "");
    env.await_task(&a, 10);
    // Task `b` has used one of its three attempts, so it has not failed.
    for id in [&b, &c] {
        env.wait_for_reason(id, "today's budget is spent");
    }
    assert_eq!([a, b].map(|id| env.show_task(&id)["spent"]["turns"].clone()), [3, 1]);
}
