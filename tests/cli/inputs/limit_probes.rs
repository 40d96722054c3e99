//! One probe for each documented limit. A probe gives the real binary an input of a given size.

use std::fs;

use midwatch_api::HumanDuration;
use midwatch_api::limits::{self, Limit};
use serde_json::{Value, json};

use self::Probe::{Declared, Rejected, Truncated};
use super::{LimitedEnv, Outcome, concurrency_probes, merge_fields};

pub enum Probe {
    /// Input over the limit is rejected. The string is the expected error text, in which `{}`
    /// stands for the limit.
    Rejected(&'static str, fn(&LimitedEnv, usize) -> Outcome<()>),
    /// Input over the limit is truncated. The function returns the amount that was retained.
    Truncated(fn(&LimitedEnv, usize) -> usize),
    /// The limit takes too long to reach, so the documented number is compared with the constant.
    Declared(Limit),
}

const OVER_LIMIT_ERROR: &str = "over the limit of {}";
const RUN_COMMAND: &str = "mw run go -a scripted --script ../script.toml";

/// The probes in the order of docs/limits.md, each with the prefix of its table row.
pub const PROBES: &[(&str, Probe)] = &[
    ("A file that you write", Rejected(OVER_LIMIT_ERROR, probe_file_size)),
    ("Nesting in TOML", Rejected("recursion depth", probe_toml_depth)),
    ("Nesting in front matter", Rejected(OVER_LIMIT_ERROR, probe_front_matter_depth)),
    ("A request", Rejected(OVER_LIMIT_ERROR, probe_request_size)),
    (
        "A command, path",
        Rejected(OVER_LIMIT_ERROR, |env, n| {
            env.run_turn(&json!({ "verify": pad_to_length("true #", n) }))
        }),
    ),
    ("An environment", Rejected(OVER_LIMIT_ERROR, probe_environment_size)),
    (
        "A list",
        Rejected(OVER_LIMIT_ERROR, |env, n| env.run_turn(&json!({ "allow": vec!["ls"; n] }))),
    ),
    ("A name", Rejected("1 to {}", |env, n| env.run_turn(&json!({ "name": "é".repeat(n) })))),
    ("A length of time", Truncated(probe_duration_days)),
    ("A page", Truncated(probe_page_size)),
    ("A prompt", Rejected(OVER_LIMIT_ERROR, probe_prompt_size)),
    ("Open turns", Rejected("has {} open", probe_open_turns)),
    ("`--protect`", Rejected(OVER_LIMIT_ERROR, probe_glob_count)),
    ("One message from an agent", Rejected(OVER_LIMIT_ERROR, probe_agent_message_size)),
    ("A command that an agent asks", Rejected("too much to ask", probe_requested_command_size)),
    ("An agent's open requests", Truncated(concurrency_probes::probe_open_requests)),
    ("A tool's output", Truncated(probe_tool_output_size)),
    (
        "A check's output in the log",
        Truncated(|env, n| probe_check_output_size(env, n, "check.ended")),
    ),
    ("A check's output in a prompt", Truncated(|env, n| probe_check_output_size(env, n, "prompt"))),
    (
        "A title",
        Rejected(OVER_LIMIT_ERROR, |env, n| {
            env.add_task(&json!({ "title": "é".repeat(n) })).map(drop)
        }),
    ),
    (
        "A description",
        Rejected(OVER_LIMIT_ERROR, |env, n| {
            env.add_task(&json!({ "description": repeat_x(n) })).map(drop)
        }),
    ),
    ("Metadata", Rejected(OVER_LIMIT_ERROR, probe_metadata_size)),
    ("Follow-ups", Rejected(OVER_LIMIT_ERROR, probe_follow_up_size)),
    ("A task's dependencies", Rejected(OVER_LIMIT_ERROR, probe_dependency_count)),
    ("Tasks within tasks", Rejected(OVER_LIMIT_ERROR, probe_task_depth)),
    ("A plan", Rejected(OVER_LIMIT_ERROR, probe_plan_task_count)),
    ("Schedules", Rejected(OVER_LIMIT_ERROR, probe_schedule_count)),
    ("A lease", Rejected("at most 24h", probe_lease_hours)),
    ("A task's diff", Truncated(probe_diff_size)),
    ("A message on a channel", Rejected("at most {}", probe_channel_message_size)),
    ("Messages on a channel", Rejected("limit of 1000 messages", probe_channel_message_count)),
    (
        "A workflow's input",
        Rejected(OVER_LIMIT_ERROR, |env, n| {
            env.run_workflow_with_input(&format!("\"{}\"", repeat_x(n - 2)))
        }),
    ),
    (
        "Nesting in each",
        Rejected(OVER_LIMIT_ERROR, |env, n| env.run_workflow_with_input(&nest_arrays(n))),
    ),
    ("A schema", Rejected(OVER_LIMIT_ERROR, probe_schema_reference_count)),
    ("A workflow's source", Rejected("over 10000 source files", probe_source_file_count)),
    ("A command's stream", Truncated(probe_command_output_size)),
    ("A workflow's commands at once", Truncated(concurrency_probes::probe_concurrent_commands)),
    (
        "A workflow's agent steps at once",
        Truncated(concurrency_probes::probe_concurrent_agent_steps),
    ),
    ("Answers in", Declared(limits::TEST_ANSWERS)),
    (
        "A wake policy's front matter",
        Rejected(OVER_LIMIT_ERROR, |env, n| env.validate_policy(&pad_to_length("summary: ", n))),
    ),
    ("A wake policy's list", Rejected("{} at most", probe_window_count)),
    ("The output of `wake_if`", Truncated(probe_wake_if_output_size)),
    ("A worker's task", Rejected(OVER_LIMIT_ERROR, probe_worker_task_size)),
    ("One transfer", Declared(limits::TRANSFER)),
];

impl LimitedEnv {
    /// Opens a session with `options`, and waits for its turn to end.
    fn run_turn(&self, options: &Value) -> Outcome<()> {
        let defaults = json!({ "folder": self.path(""), "agent": "scripted", "prompt": "go" });
        let opened = self.call_operation("session.open", &merge_fields(defaults, options))?;
        self.try_shell(&format!("mw await {}", opened["snapshot"]["id"])).map(drop)
    }

    fn add_task(&self, options: &Value) -> Outcome<Value> {
        let request = merge_fields(json!({ "title": "a", "unassigned": true }), options);
        Ok(self.call_operation("task.add", &request)?["task"].take())
    }

    fn import_plan(&self, plan: &str) -> Outcome<()> {
        self.write_file("plan.md", plan);
        self.try_shell("mw task import plan.md --unassigned --global").map(drop)
    }

    pub fn write_workflow(&self, script: &str) {
        self.write_file("flow/workflow.toml", "run = ['sh', 'main.sh']");
        self.write_file("flow/main.sh", format!("set -e\n{script}\n"));
    }

    fn run_workflow_with_input(&self, json: &str) -> Outcome<()> {
        self.write_workflow("midwatch step input --json | tr -d '\\n' | midwatch step done -");
        self.write_file("input.json", json);
        let printed = self.try_shell("mw workflow run flow --input input.json --json")?;
        assert!(printed.contains(json));
        Ok(())
    }

    fn validate_policy(&self, front_matter: &str) -> Outcome<()> {
        self.write_file("policy.md", format!("---\n{front_matter}\n---\nLook.\n"));
        self.try_shell("mw heartbeat validate policy.md").map(drop)
    }

    /// Returns the id of a task's channel. The idempotency key makes every call return the same
    /// one.
    fn ensure_channel(&self) -> Outcome<Value> {
        Ok(self.add_task(&json!({ "folder": self.path(""), "key": "k" }))?["runs"][0]["id"].take())
    }

    fn send_channel_message(&self, channel: &Value, text: &str) -> Outcome<()> {
        let key = midwatch_api::IdempotencyKey::random();
        let request = json!({ "key": key, "channel": channel, "kind": "status", "text": text });
        self.call_operation("channel.send", &request).map(drop)
    }

    /// Calls `add` once for each new item, until `count` items exist.
    fn create_up_to(&self, count: usize, mut add: impl FnMut(usize) -> Outcome<()>) -> Outcome<()> {
        (self.created_count.get()..count)
            .try_for_each(|n| add(n).map(|()| self.created_count.set(n + 1)))
    }

    /// Counts the characters from [`format_tilde_command`] in the last event of type `kind`.
    fn count_logged_tildes(&self, kind: &str) -> usize {
        self.read_events("s", kind).pop().unwrap().to_string().matches('~').count()
    }
}

fn repeat_x(count: usize) -> String {
    "x".repeat(count)
}

fn pad_to_length(start: &str, length: usize) -> String {
    start.to_owned() + &repeat_x(length - start.len())
}

fn nest_arrays(depth: usize) -> String {
    "[".repeat(depth) + &"]".repeat(depth)
}

pub fn generate_lines(count: usize, line: impl Fn(usize) -> String) -> String {
    (0..count).map(|n| line(n) + "\n").collect()
}

/// Returns a command that prints `count` tildes, and contains none itself.
fn format_tilde_command(count: usize) -> String {
    format!(r#"head -c {count} /dev/zero | tr "\0" "\176""#)
}

fn probe_file_size(env: &LimitedEnv, size: usize) -> Outcome<()> {
    env.write_file("../script.toml", pad_to_length("#", size));
    env.try_shell(RUN_COMMAND).map(drop)
}

fn probe_toml_depth(env: &LimitedEnv, depth: usize) -> Outcome<()> {
    env.write_file(
        "../other/config.toml",
        format!("[backends.docker]\nown = {}", nest_arrays(depth)),
    );
    env.try_shell("MIDWATCH_HOME=../other mw agents").map(drop)
}

fn probe_front_matter_depth(env: &LimitedEnv, depth: usize) -> Outcome<()> {
    let text = format!("---\nprovider: scripted\nhooks: {}\n---\n", nest_arrays(depth - 1));
    env.write_file("../home/agents/a.md", text);
    env.try_shell("mw run go -a a").map(drop)
}

fn probe_request_size(env: &LimitedEnv, size: usize) -> Outcome<()> {
    env.call_operation("inbox.list", &format!("{{{}}}", " ".repeat(size - 2))).map(drop)
}

fn probe_environment_size(env: &LimitedEnv, size: usize) -> Outcome<()> {
    const VARIABLE_SIZE: usize = 1 << 16;
    let variable = |n| {
        (
            format!("V{n:02}"),
            json!(repeat_x(VARIABLE_SIZE + (size % VARIABLE_SIZE) * usize::from(n == 0) - 4)),
        )
    };
    env.run_turn(
        &json!({ "environment": Value::Object((0..size / VARIABLE_SIZE).map(variable).collect()) }),
    )
}

fn probe_duration_days(env: &LimitedEnv, count: usize) -> usize {
    let task = env.add_task(&json!({ "timeout": format!("{count}d") })).unwrap();
    let stored: HumanDuration = serde_json::from_value(task["rules"]["timeout"].clone()).unwrap();
    (stored.as_duration().as_secs() / 86_400).try_into().unwrap()
}

fn probe_page_size(env: &LimitedEnv, count: usize) -> usize {
    let tasks =
        vec![json!({ "title": "a", "unassigned": true }); count - env.created_count.replace(count)];
    env.call_operation("task.import", &json!({ "tasks": tasks })).unwrap();
    env.call_operation("task.list", &json!({ "limit": count })).unwrap().as_array().unwrap().len()
}

fn probe_prompt_size(env: &LimitedEnv, size: usize) -> Outcome<()> {
    env.write_file("prompt", repeat_x(size));
    env.try_shell("mw run - -a scripted < prompt").map(|echoed| assert_eq!(echoed.len(), size + 1))
}

fn probe_open_turns(env: &LimitedEnv, count: usize) -> Outcome<()> {
    if env.created_count.get() == 0 {
        env.write_file("../script.toml", "[[reply]]\nsteps = [{ sleep = '1h' }]");
        env.create_up_to(1, |_| {
            env.try_shell(&format!("{RUN_COMMAND} --name s --detach")).map(drop)
        })?;
    }
    let request = json!({ "session": env.run_json(&["status", "s"])["id"], "prompt": "more" });
    env.create_up_to(count, |_| env.call_operation("session.send", &request).map(drop))
}

fn probe_glob_count(env: &LimitedEnv, count: usize) -> Outcome<()> {
    env.write_file("f0", "");
    env.run_turn(&json!({ "protect": (0..count).map(|n| format!("f{n}")).collect::<Vec<_>>() }))
}

fn probe_agent_message_size(env: &LimitedEnv, size: usize) -> Outcome<()> {
    let start = r#"{"jsonrpc":"2.0","method":"_padding""#;
    let spaces = format!(r"head -c {} /dev/zero | tr '\0' ' '", size - start.len() - 1);
    env.install_program(
        "agent",
        &format!("printf '{start}'; {spaces}; echo }}; exec mw scripted-agent"),
    );
    env.write_config_file("providers.mine.command = ['agent']");
    env.try_shell("mw run go -a mine").map(drop)
}

fn probe_requested_command_size(env: &LimitedEnv, size: usize) -> Outcome<()> {
    env.write_file(
        "../script.toml",
        format!("[[reply]]\nsteps = [{{ run = '{}' }}]", repeat_x(size)),
    );
    env.try_shell(&format!("{RUN_COMMAND} --name s >/dev/null 2>&1; test $? = 20"))
        .map(drop)
        .map_err(|_| env.read_events("s", "permission.decided")[0]["rule"].to_string())
}

fn probe_tool_output_size(env: &LimitedEnv, size: usize) -> usize {
    env.write_file(
        "../script.toml",
        format!("[[reply]]\nsteps = [{{ run = '{}' }}]", format_tilde_command(size)),
    );
    env.try_shell(&format!("{RUN_COMMAND} --name s --permissions approve-all")).unwrap();
    env.count_logged_tildes("tool.ended")
}

fn probe_check_output_size(env: &LimitedEnv, size: usize, event: &str) -> usize {
    env.try_shell(&format!(
        "{RUN_COMMAND} --name s --attempts 2 --verify '{}; false'",
        format_tilde_command(size)
    ))
    .unwrap_err();
    env.count_logged_tildes(event)
}

fn probe_metadata_size(env: &LimitedEnv, size: usize) -> Outcome<()> {
    env.add_task(&json!({ "metadata": { "k": repeat_x(size - 1) } })).map(drop)
}

fn probe_follow_up_size(env: &LimitedEnv, size: usize) -> Outcome<()> {
    let task = env.add_task(&json!({}))?["id"].take();
    let send = |size| {
        env.call_operation("task.send", &json!({ "task": task, "text": repeat_x(size) })).map(drop)
    };
    send(size / 2).and_then(|()| send(size - size / 2))
}

fn probe_dependency_count(env: &LimitedEnv, count: usize) -> Outcome<()> {
    let first = generate_lines(count, |n| format!("- [ ] t\n  id: t{n}"));
    env.import_plan(&format!(
        "{first}- [ ] last\n{}",
        generate_lines(count, |n| format!("  after: t{n}"))
    ))
}

fn probe_task_depth(env: &LimitedEnv, depth: usize) -> Outcome<()> {
    let add = |parent, _| Ok(env.add_task(&json!({ "parent": parent }))?["id"].take());
    (0..depth).try_fold(Value::Null, add).map(drop)
}

fn probe_plan_task_count(env: &LimitedEnv, count: usize) -> Outcome<()> {
    env.import_plan(&generate_lines(count, |n| format!("- [ ] t{n}")))
}

fn probe_schedule_count(env: &LimitedEnv, count: usize) -> Outcome<()> {
    let task = json!({ "title": "a", "unassigned": true });
    let request = json!({ "cron": "0 0 29 2 *", "zone": "UTC", "task": task });
    env.create_up_to(count, |_| env.call_operation("schedule.add", &request).map(drop))
}

fn probe_lease_hours(env: &LimitedEnv, hours: usize) -> Outcome<()> {
    env.add_task(&json!({}))?;
    env.try_shell(&format!("mw task next --lease {hours}h")).map(drop)
}

fn probe_diff_size(env: &LimitedEnv, size: usize) -> usize {
    env.try_shell("git init -q && git -c user.name=a -c user.email=a@b commit -qm a --allow-empty")
        .unwrap();
    let task = env.add_task(&json!({ "folder": env.path("") })).unwrap()["id"].take();
    let claim = env.call_operation("task.next", &json!({})).unwrap();
    fs::write(format!("{}/file", claim["folder"].as_str().unwrap()), repeat_x(size)).unwrap();
    env.call_operation("task.diff", &json!({ "task": task })).unwrap()["patch"]
        .as_str()
        .unwrap()
        .len()
}

fn probe_channel_message_size(env: &LimitedEnv, size: usize) -> Outcome<()> {
    env.send_channel_message(&env.ensure_channel()?, &repeat_x(size))
}

fn probe_channel_message_count(env: &LimitedEnv, count: usize) -> Outcome<()> {
    let channel = env.ensure_channel()?;
    env.create_up_to(count, |_| env.send_channel_message(&channel, "a"))
}

fn probe_schema_reference_count(env: &LimitedEnv, count: usize) -> Outcome<()> {
    env.write_workflow("midwatch step agent a Count --schema schema.json");
    let reference_to = |n| json!({ "$ref": format!("#/$defs/{n}") });
    let chain =
        (1..count).map(|n| (n.to_string(), reference_to(n - 1))).chain([("0".into(), json!({}))]);
    let schema =
        merge_fields(reference_to(count - 1), &json!({ "$defs": Value::Object(chain.collect()) }));
    env.write_file("flow/schema.json", schema.to_string());
    env.write_file("flow/fixtures/responses.json", r#"{"a": 1}"#);
    env.try_shell("mw workflow test flow").map(drop)
}

fn probe_source_file_count(env: &LimitedEnv, count: usize) -> Outcome<()> {
    env.write_workflow("midwatch step done 1");
    env.write_file("empty", "");
    let link = |n| fs::hard_link(env.path("empty"), env.path(&format!("flow/{n}")));
    env.create_up_to(count - 2, |n| link(n).map_err(|error| error.to_string()))?;
    env.try_shell("mw workflow run flow").map(drop)
}

fn probe_command_output_size(env: &LimitedEnv, size: usize) -> usize {
    env.write_workflow(&format!(
        "midwatch step run a '{}' > ../printed",
        format_tilde_command(size)
    ));
    env.try_shell("mw workflow run flow").unwrap();
    env.read_file("printed").unwrap().matches('~').count()
}

fn probe_window_count(env: &LimitedEnv, count: usize) -> Outcome<()> {
    let windows = generate_lines(count, |_| "  - {timezone: UTC, start: 1, end: 2}".into());
    env.validate_policy(&format!("preferences:\n  active_hours:\n{windows}"))
}

fn probe_wake_if_output_size(env: &LimitedEnv, size: usize) -> usize {
    let (agent, settings) =
        (format!("a{size}"), "heartbeat = { min_interval = '1s', wake_cooldown = 0 }");
    env.write_config_file(&format!(
        "{settings}\nagents.{agent}.wake_if = '{}'",
        format_tilde_command(size)
    ));
    env.write_file(&format!("../home/agents/{agent}/AGENT.md"), "---\nprovider: scripted\n---\n");
    let policy = "---\npreferences: {min_interval: 1s}\n---\nLook.";
    env.write_file(&format!("../home/agents/{agent}/HEARTBEAT.md"), policy);
    env.try_shell(&format!("mw run go -a {agent} --name s")).unwrap();
    midwatch_testkit::wait_until("a wake", || {
        Some(env.count_logged_tildes("turn.queued")).filter(|&count| count > 0)
    })
}

fn probe_worker_task_size(env: &LimitedEnv, size: usize) -> Outcome<()> {
    env.call_operation("worker.create", &json!({ "task": repeat_x(size), "agent": "scripted" }))
        .map(drop)
}
