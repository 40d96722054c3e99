//! Tasks that meet a limit of their provider: on its usage, capacity, account or context.

use midwatch_api::{HumanDuration, clock};
use serde_json::{Value, json};

use super::{TaskCommands, create_repository_with_script, expect_str};

const OVERLOAD: &str = "API Error: 529 Overloaded";
const USAGE_LIMIT_SCRIPT: &str = "[[reply]]\nsteps = [{ run = 'touch half' }, { fail = 'Usage limit reached. Try again in 5h.' }]";

#[test]
fn usage_limit_that_resets_after_the_stop_time_ends_the_session() {
    let env = create_repository_with_script(USAGE_LIMIT_SCRIPT);
    let task = env.await_task(&env.add_agent_task("go", &["--stop-at", "1h"]), 20);
    assert_eq!(
        (&task["reason"], &task["failures"]),
        (&json!("no turn may start after its stop time"), &json!(0))
    );
    assert_eq!(env.run_json(&["status", expect_str(&task["session"])])["status"], "killed");
}

#[test]
fn fallback_agent_runs_the_task_during_a_provider_backoff() {
    let env = create_repository_with_script(USAGE_LIMIT_SCRIPT);
    env.write_file("../rest.toml", "[[reply]]\nsteps = [{ run = 'ls >> seen' }]");
    let format_provider = |name: &str, script| {
        format!(
            "providers.{name}.command = ['midwatch', 'scripted-agent', '{}']\n",
            env.path(script).display()
        )
    };
    env.write_task_config(
        &[format_provider("first", "../script.toml"), format_provider("second", "../rest.toml")]
            .concat(),
    );
    let add_task =
        |agents| env.add_task(&["go", "--agent", agents, "--permissions", "approve-all"]);

    let task = env.await_task(&add_task("first,second"), 0);
    assert_eq!(
        (&task["failures"], &task["result"]["changes"]["files"]),
        (&json!(0), &json!(["half", "seen"]))
    );
    let later = env.await_task(&add_task("first,second"), 0);
    assert_eq!(
        later["result"]["changes"]["files"],
        json!(["seen"]),
        "the first was not even tried"
    );
    env.wait_for_reason(&add_task("first"), "first waits for a usage limit");
}

#[test]
fn attempts_that_hit_a_usage_limit_count_toward_the_cost_budget() {
    let env = create_repository_with_script(
        "[[reply]]\nsteps = [{ spend = { tokens = 10, usd = 1.0 } }, { fail = 'usage limit reached' }]",
    );
    env.write_task_config("limits.backoff = '20ms'\nbudget.cost_per_task = 1.5");
    env.write_file("../flow/workflow.toml", "run = ['midwatch', 'step', 'agent', 'work', 'go']");
    for options in [&[][..], &["--workflow", "../flow"]] {
        let task = env.await_task(&env.add_agent_task("spend", options), 20);
        assert_eq!(task["reason"], "its budget is spent");
        assert!(task["spent"]["cost"].as_f64().unwrap() < 20.0, "{task}");
    }
}

#[test]
fn each_provider_failure_passes_the_task_to_the_next_agent_and_uses_no_turn() {
    let env = create_repository_with_script("[[reply]]\nsteps = [{ run = 'touch done' }]");
    let failures = [
        ("overloaded", format!("fail = '{OVERLOAD}'"), "provider_unavailable"),
        ("unpaid", "say = 'Credit balance is too low'".into(), "account_error"),
        ("expired", "fail = 'OAuth session expired'".into(), "login_required"),
    ];
    let providers = failures.each_ref().map(|(name, step, _)| {
        let script = format!("../{name}.toml");
        env.write_file(&script, format!("[[reply]]\nsteps = [{{ {step} }}]"));
        let path = env.path(&script).display().to_string();
        format!("providers.{name}.command = ['midwatch', 'scripted-agent', '{path}']\n")
    });
    let working = env.path("../script.toml").display().to_string();
    env.write_task_config(&format!(
        "limits.backoff = '1h'\n{}providers.working.command = ['midwatch', 'scripted-agent', '{working}']",
        providers.concat()
    ));
    let agents = "overloaded,unpaid,expired,working";
    let id = env.add_task(&["go", "--agent", agents, "--permissions", "approve-all"]);
    let task = env.await_task(&id, 0);
    assert_eq!((&task["failures"], &task["spent"]["turns"]), (&json!(0), &json!(1)));
    let inbox = env.run_json(&["inbox"]);
    let causes: Vec<_> = inbox.as_array().unwrap().iter().map(|item| &item["cause"]).collect();
    assert_eq!(causes, failures.map(|(_, _, cause)| cause));
}

#[test]
fn outage_that_outlasts_the_backoffs_of_a_turn_is_not_a_failure() {
    let env =
        create_repository_with_script(&format!("[[reply]]\nsteps = [{{ fail = '{OVERLOAD}' }}]"));
    env.write_task_config("limits = { backoff = '10ms', holds = 1 }\nbudget.turns_per_task = 2");
    let task = env.await_task(&env.add_agent_task("go", &[]), 20);
    assert_eq!((&task["reason"], &task["failures"]), (&json!("its budget is spent"), &json!(0)));
}

#[test]
fn full_context_continues_in_a_new_conversation_with_a_summary() {
    let env = create_repository_with_script(
        "[[reply]]\nwhen = 'taking over'\nsteps = [{ write = { path = 'seen', text = 'x' } }, { say = '{prompt}' }]\n\
         [[reply]]\nsteps = [{ run = 'touch half' }, { say = 'One file is left.' }, { fail = 'Prompt is too long' }]",
    );
    let options = ["--verify", "test -e half -a -e seen", "--attempts", "1"];
    let task = env.await_task(&env.add_agent_task("feed the walrus", &options), 0);
    assert_eq!((&task["failures"], &task["spent"]["turns"]), (&json!(0), &json!(1)));
    let session = expect_str(&task["session"]);
    assert_eq!(env.read_events(session, "agent.ready")[1]["reloaded"], false);
    let prompts = env.read_events(session, "prompt");
    for expected in ["touch half", "One file is left.", "feed the walrus"] {
        assert!(expect_str(&prompts[1]["text"]).contains(expected), "{expected}");
    }
}

#[test]
fn prompt_that_fills_a_new_conversation_fails_its_run_and_gets_a_new_session() {
    let env = create_repository_with_script("[[reply]]\nsteps = [{ fail = 'Prompt is too long' }]");
    let task = env.await_task(&env.add_agent_task("go", &["--max-attempts", "2"]), 10);
    assert_eq!(task["runs"][0]["error"]["code"], "context_full");
    assert_ne!(task["runs"][0]["session"], task["runs"][1]["session"]);
}

/// Returns a step that reports a five-hour window of which `percent` are used.
fn format_quota_step(percent: u8) -> String {
    let resets_at = HumanDuration::from_minutes(180).add_to(clock::now());
    let meter = json!({"meterId": "five_hour", "usedPercent": percent, "resetsAt": resets_at});
    let params = json!({"pools": [{"poolId": "plan", "meters": [meter]}]});
    let notification = json!({"jsonrpc": "2.0", "method": "quota/status_update", "params": params});
    format!("{{ print = '{notification}' }}")
}

#[test]
fn quota_reserve_interrupts_unattended_work_and_is_left_to_the_user() {
    let env = create_repository_with_script(&format!(
        "[[reply]]\nwhen = 'walrus'\ntimes = 1\nsteps = [{}, {{ say = 'Working.' }}, {{ sleep = '1h' }}]\n\
         [[reply]]\nsteps = [{}, {{ write = {{ path = 'done', text = 'x' }} }}]",
        format_quota_step(80),
        format_quota_step(85),
    ));
    env.write_task_config("budget.quota_reserve_percent = 20");
    let id = env.add_agent_task("walrus", &[]);
    env.wait_for_reason(&id, "it waits for its quota to reset");
    assert_eq!(env.run_json(&["usage", "--quota"])[0]["meters"][0]["used_percent"], 80);
    env.run_cli(&["usage"]).assert_stdout_contains("plan: five_hour  80%");
    env.run_cli(&["run", "morning", "-a", "scripted"]).assert_exit_code(0);

    env.run_cli(&["answer", &env.get_only_inbox_id(), "retry"]).assert_exit_code(0);
    assert_eq!(env.await_task(&id, 0)["failures"], 0);
    assert_eq!(env.run_json(&["inbox"]), json!([]), "the answer lasts until the reset");
}

#[test]
fn reset_time_of_an_earlier_prompt_is_kept_and_shown_with_its_date() {
    let env = create_repository_with_script(&format!(
        "[[reply]]\nwhen = 'The check failed'\nsteps = [{{ fail = 'Usage limit reached' }}]\n\
         [[reply]]\nsteps = [{}, {{ run = 'touch half' }}]",
        format_quota_step(100),
    ));
    let id = env.add_agent_task("go", &["--verify", "test -e done"]);
    env.wait_for_reason(&id, "for a usage limit");
    let resets_at: Value = env.run_json(&["usage", "--quota"])[0]["meters"][0]["resets_at"].take();
    assert_eq!(env.run_json(&["inbox"])[0]["until"], resets_at);
    env.run_cli(&["inbox"]).assert_stdout_contains(&expect_str(&resets_at)[..10]);
}
