//! Measures how CPU time scales with input size, at 1, 10 and 100 times a base size.

use std::time::Duration;

use midwatch_api::IdempotencyKey;
use midwatch_api::channel::{ChannelId, MessageKind, SendMessage};
use midwatch_api::overview::ParseMarkdown;
use midwatch_api::task::ops::{ClaimNext, CompleteRun, LeaseRef};
use midwatch_client::Client;
use midwatch_testkit::{RunningCommand, TestEnv};
use serde_json::json;

use crate::report::{self, Measurement};

/// Bash's `times` counts only children that it has waited for, so the daemon runs as its child.
const TIMING_SCRIPT: &str = r#"set -e
exec 3< <(exec midwatch daemon run --announce); daemon=$!; read -u 3
eval "$0" > /dev/null; echo ready; read || true
midwatch daemon stop > /dev/null; wait $daemon; times"#;
const IMPORT: &str = "midwatch task import plan --unassigned --global";
const TURN: &str = "midwatch run - -a scripted --script script --name s < prompt; midwatch stop s";
const FLOW: &str = "midwatch workflow run flow";

/// Writes an input of the given size, and returns the command that processes it.
type Prepare = fn(&TestEnv, usize) -> &'static str;
/// Calls the daemon directly, where starting a process for each call would hide the call's cost.
type Calls = fn(&mut Client, usize);

const NO_CALLS: Calls = |_, _| {};

/// The name, base size, input builder and direct calls of each job.
const JOBS: &[(&str, usize, Prepare, Calls)] = &[
    (
        "Tasks side by side, imported and done",
        50,
        |test_env, n| prepare_graph(test_env, n, |_| 0..0),
        drain_queue,
    ),
    (
        "Tasks in a chain",
        50,
        |test_env, n| prepare_graph(test_env, n, |task| task.saturating_sub(1)..task),
        drain_queue,
    ),
    (
        "Tasks after one",
        50,
        |test_env, n| prepare_graph(test_env, n, |task| 0..task.min(1)),
        drain_queue,
    ),
    (
        "Tasks in a tree",
        50,
        |test_env, n| prepare_graph(test_env, n, |task| task / 2..(task / 2 + 1).min(task)),
        drain_queue,
    ),
    ("Tasks before one", 10, prepare_fan_in, drain_queue),
    ("Edges, each task after all before it", 100, prepare_dense_graph, drain_queue),
    ("Tasks in a cycle, refused", 50, prepare_cycle, NO_CALLS),
    ("Tasks in TOML, as a dry run", 50, prepare_toml_plan, NO_CALLS),
    ("Issues in JSON", 50, prepare_issues, NO_CALLS),
    (
        "Kilobytes of a prompt",
        10,
        |test_env, n| prepare_turn(test_env, &"word ".repeat(n * 200), ""),
        NO_CALLS,
    ),
    ("Chunks of a reply", 1000, prepare_chunks, NO_CALLS),
    ("Permission rules", 50, prepare_rules, NO_CALLS),
    ("Parts of a command", 100, prepare_compound_command, NO_CALLS),
    ("Workspaces in the config", 50, prepare_workspaces, NO_CALLS),
    ("Keys of an agent file", 200, prepare_agent_keys, NO_CALLS),
    ("Lines of a wake policy", 200, prepare_policy, NO_CALLS),
    ("Steps of a workflow", 10, prepare_steps, NO_CALLS),
    ("Lines that a step prints", 20_000, prepare_step_output, NO_CALLS),
    ("Items of a workflow's input", 1000, prepare_workflow_input, NO_CALLS),
    ("Files in a diff", 20, prepare_diff, NO_CALLS),
    ("Messages on a channel", 10, |_, _| "midwatch task add a --unassigned", send_messages),
    ("Paragraphs of Markdown", 100, |_, _| "", parse_markdown),
];

/// Prints the worst growth factor of each job per tenfold increase in size.
pub fn run() {
    for &(name, base_size, prepare, calls) in JOBS {
        // Shorter runs are noisier, so they are repeated more often.
        let min_cpu_time = |(factor, runs)| {
            (0..runs).map(|_| measure_cpu_time(base_size * factor, prepare, calls)).min().unwrap()
        };
        let times = [(1, 3), (10, 2), (100, 1)].map(min_cpu_time);
        let [small, middle, large] = times.map(Measurement::from);
        let growth_factors = times.array_windows().map(|[less, more]| more.div_duration_f64(*less));
        report::print_with_limit(
            &format!("{name}, from {base_size}: {small}, {middle}, {large}"),
            Measurement::ratio(growth_factors.fold(0.0, f64::max)),
            // Linear growth is 10x; the extra 10% allows for noise and for index depth.
            Measurement::ratio(11.0),
        );
    }
}

/// The user and system time of the command, the daemon and their children together.
fn measure_cpu_time(size: usize, prepare: Prepare, calls: Calls) -> Duration {
    let test_env = crate::create_env();
    let command = prepare(&test_env, size);
    let mut timed =
        RunningCommand::spawn(&mut test_env.build_command("bash", &["-c", TIMING_SCRIPT, command]));
    timed.wait_for_output("ready\n");
    calls(&mut Client::connect(&test_env.path("../home/run/daemon.sock")).unwrap(), size);
    let printed = timed.wait_for_exit().assert_exit_code(0).stdout;
    let parse = |time: &str| time.parse::<midwatch_api::HumanDuration>().unwrap().as_duration();
    printed.lines().last().unwrap().split(' ').map(parse).sum()
}

fn generate_lines(count: usize, line: impl Fn(usize) -> String) -> String {
    (0..count).map(|n| line(n) + "\n").collect()
}

fn prepare_graph(
    test_env: &TestEnv,
    tasks: usize,
    after: impl Fn(usize) -> std::ops::Range<usize>,
) -> &'static str {
    let item = |task| {
        let after = after(task).map(|earlier| format!("\n  after: t{earlier}"));
        [format!("- [ ] Task {task}\n  id: t{task}")].into_iter().chain(after).collect()
    };
    test_env.write_file("plan", generate_lines(tasks, item));
    IMPORT
}

fn prepare_fan_in(test_env: &TestEnv, tasks: usize) -> &'static str {
    prepare_graph(test_env, tasks + 1, |task| 0..if task == tasks { tasks } else { 0 })
}

fn prepare_dense_graph(test_env: &TestEnv, edges: usize) -> &'static str {
    prepare_graph(test_env, (2 * edges).isqrt(), |task| 0..task)
}

fn prepare_cycle(test_env: &TestEnv, tasks: usize) -> &'static str {
    prepare_graph(test_env, tasks, |task| (task + 1) % tasks..(task + 1) % tasks + 1);
    "midwatch task import plan --unassigned 2>&1 | grep cycle"
}

fn prepare_toml_plan(test_env: &TestEnv, tasks: usize) -> &'static str {
    test_env.write_file(
        "plan",
        generate_lines(tasks, |n| format!("[[task]]\ntitle = 'Task'\nid = 't{n}'")),
    );
    "midwatch task import plan --agent scripted --dry-run"
}

fn prepare_issues(test_env: &TestEnv, count: usize) -> &'static str {
    let issue = |n| json!({ "number": n, "title": "A", "url": format!("https://example.com/{n}") });
    test_env.write_file("plan", json!((0..count).map(issue).collect::<Vec<_>>()).to_string());
    IMPORT
}

fn drain_queue(daemon: &mut Client, _: usize) {
    while let Some(claim) = daemon.call(&ClaimNext::default()).unwrap() {
        let held = LeaseRef { run: claim.run_id, token: claim.token, key: None };
        daemon.call(&CompleteRun { lease_ref: held, summary: String::new() }).unwrap();
    }
}

/// With no steps, the agent echoes the prompt.
fn prepare_turn(test_env: &TestEnv, prompt: &str, steps: &str) -> &'static str {
    test_env.write_file("prompt", prompt);
    test_env.write_file("script", format!("[[reply]]\nwhen = 'go'\nsteps = [{steps}]"));
    TURN
}

fn prepare_chunks(test_env: &TestEnv, count: usize) -> &'static str {
    prepare_turn(test_env, "go", &format!("{{ stream = {{ chunks = {count}, text = 'word ' }} }}"))
}

fn prepare_rules(test_env: &TestEnv, count: usize) -> &'static str {
    test_env.write_config_file(&format!(
        "allow = [{}'true *']",
        generate_lines(count, |n| format!("'tool{n} * -v',"))
    ));
    prepare_turn(test_env, "go", &"{ run = 'true a && true b' },".repeat(10))
}

fn prepare_compound_command(test_env: &TestEnv, parts: usize) -> &'static str {
    test_env.write_config_file("allow = ['true *']");
    prepare_turn(test_env, "go", &format!("{{ run = '{}true' }}", "true \"a\"; ".repeat(parts)))
}

fn prepare_workspaces(test_env: &TestEnv, count: usize) -> &'static str {
    test_env.write_config_file(&generate_lines(count, |n| {
        format!("[workspaces.'~/app{n}']\nverify = 'make'")
    }));
    prepare_turn(test_env, "go", "")
}

fn prepare_agent_keys(test_env: &TestEnv, count: usize) -> &'static str {
    let keys = generate_lines(count, |n| format!("key{n}: a"));
    test_env.write_file("../home/agents/a.md", format!("---\nprovider: scripted\n{keys}---\n"));
    "midwatch agents 2>&1"
}

fn prepare_policy(test_env: &TestEnv, count: usize) -> &'static str {
    test_env.write_config_file("heartbeat.max_body_bytes = 1048576");
    test_env.write_file(
        "policy.md",
        generate_lines(count, |n| format!("- Look at `job{n}`. <!-- off -->")),
    );
    "midwatch heartbeat validate policy.md"
}

fn prepare_workflow(test_env: &TestEnv, script: &str) -> &'static str {
    test_env.write_file("flow/workflow.toml", "run = ['sh', '-e', 'main.sh']");
    test_env.write_file("flow/main.sh", script);
    FLOW
}

fn prepare_steps(test_env: &TestEnv, count: usize) -> &'static str {
    prepare_workflow(test_env, &generate_lines(count, |n| format!("midwatch step run s{n} true")))
}

fn prepare_step_output(test_env: &TestEnv, count: usize) -> &'static str {
    prepare_workflow(test_env, &format!("midwatch step run print 'seq {count}' > /dev/null"))
}

fn prepare_workflow_input(test_env: &TestEnv, count: usize) -> &'static str {
    prepare_workflow(test_env, "midwatch step input --json | midwatch step done -");
    test_env.write_file("input.json", json!(vec![json!({ "a": "<b>" }); count]).to_string());
    "midwatch workflow run flow --input input.json"
}

fn prepare_diff(test_env: &TestEnv, files: usize) -> &'static str {
    test_env.run_shell(
        "git init -q && git -c user.name=a -c user.email=a@b commit -qm a --allow-empty",
    );
    for file in 0..files {
        test_env.write_file(
            &format!("../new/{file}"),
            generate_lines(50, |n| format!("line {n} of {file}")),
        );
    }
    "midwatch task add a --unassigned --name a; midwatch task next
     mv ../new $(git worktree list | awk 'NR == 2 { print $1 }'); midwatch task diff a"
}

fn send_messages(daemon: &mut Client, count: usize) {
    let channel = daemon.call(&ClaimNext::default()).unwrap().map(|claim| ChannelId(claim.run_id));
    for _ in 0..count {
        let (key, kind, text) = (IdempotencyKey::random(), MessageKind::Status, "Halfway.".into());
        daemon
            .call(&SendMessage { key, channel, kind, text, correlation: None, to: None })
            .unwrap();
    }
}

fn parse_markdown(daemon: &mut Client, count: usize) {
    let text = "> - *a **b** [c](https://example.com) `d` [e *f\n\n".repeat(count);
    daemon.call(&ParseMarkdown { texts: vec![text] }).unwrap();
}
