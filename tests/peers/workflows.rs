//! Workflows in Python and JavaScript, the examples, and a real agent on an unattended run.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use midwatch_scripted_model::{Conversation, Peer, Reply};
use midwatch_testkit::{FinishedCommand, TestEnv};
use serde_json::{Value, json};

use crate::fixture::{AgentFixture, for_each_peer};

pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");

pub fn get_peers_directory() -> PathBuf {
    env::var_os("MIDWATCH_PEERS").expect("use tests/peers/run").into()
}

/// Creates an environment with Node, Python, Yield and `extra_directories` on its `PATH`, and no
/// agent.
pub fn create_env_with_languages(extra_directories: &[&Path]) -> TestEnv {
    let mut test_env = TestEnv::new(env!("CARGO_BIN_EXE_midwatch"));
    let default_directories = [
        test_env.path("../bin"),
        get_peers_directory().join("python/yield/bin"),
        get_peers_directory().join("node/bin"),
    ];
    let path =
        default_directories.iter().map(PathBuf::as_path).chain(extra_directories.iter().copied());
    test_env.set_variable("PATH", env::join_paths(path).unwrap());
    test_env
}

/// Runs a `workflow` command on the only run of the workflow in `flow`.
pub fn run_workflow_command(test_env: &TestEnv, verb: &str, options: &[&str]) -> FinishedCommand {
    test_env.run_cli(&[&["workflow", verb, "run_", "--skill", "flow"], options].concat())
}

fn create_workflow(name: &str, text: &str) -> TestEnv {
    let test_env = create_env_with_languages(&[]);
    let interpreter = if name == "main.py" { "python" } else { "node" };
    test_env.write_file("flow/workflow.toml", format!("run = ['{interpreter}', '{name}']"));
    test_env.write_file(&format!("flow/{name}"), text);
    test_env
}

fn create_python_workflow(body: &str) -> TestEnv {
    create_workflow(
        "main.py",
        &format!("import midwatch\n@midwatch.workflow\ndef main(ctx):\n{body}"),
    )
}

fn create_javascript_workflow(body: &str) -> TestEnv {
    create_workflow(
        "main.mjs",
        &format!(
            "import {{ workflow }} from 'midwatch'; await workflow(async (ctx) => {{ {body} }});"
        ),
    )
}

const RUN: [&str; 3] = ["workflow", "run", "flow"];

#[test]
fn one_program_gives_the_same_log_in_all_three_languages() {
    let [shell, python, javascript] =
        ["'bash', 'main.sh'", "'python', 'main.py'", "'node', 'main.mjs'"].map(|run| {
            let test_env = create_env_with_languages(&[]);
            test_env.run_shell(&format!("cp -R '{ROOT}/tests/peers/conformance' flow"));
            test_env.write_file("flow/workflow.toml", format!("run = [{run}]"));
            test_env.write_file("input.json", r#"{"who":"you"}"#);
            test_env.run_cli(&[&RUN[..], &["--input", "input.json"]].concat()).assert_exit_code(20);
            run_workflow_command(&test_env, "respond", &["--at", "4", "--result-json", "2"])
                .assert_exit_code(20);
            run_workflow_command(&test_env, "respond", &["--result-json", r#""<ß>""#])
                .assert_exit_code(20)
                .assert_stdout_contains("<ß> 2?");
            run_workflow_command(&test_env, "respond", &["--value", "yes"]).assert_exit_code(0);
            run_workflow_command(&test_env, "replay", &[]).assert_exit_code(0);
            let mut events = run_workflow_command(&test_env, "inspect", &["--json"])
                .parse_json_lines()
                .split_off(2);
            for event in &mut events {
                event.as_object_mut().unwrap().remove("at");
                event["data"]
                    .as_object_mut()
                    .unwrap()
                    .retain(|key, _| key != "run_id" && key != "skill");
            }
            events
        });
    assert_eq!(shell.len(), 18);
    assert_eq!(shell, python);
    assert_eq!(shell, javascript);
}

#[test]
fn each_workflow_template_passes_its_own_test() {
    for language in ["python", "javascript"] {
        let test_env = create_env_with_languages(&[]);
        test_env.run_cli(&["workflow", "init", "flow", "--language", language]).assert_exit_code(0);
        test_env.run_cli(&["workflow", "test", "flow"]).assert_exit_code(0);
    }
}

#[test]
fn exception_handlers_do_not_run_on_suspension_or_failed_requirement() {
    for test_env in [
        create_python_workflow(
            "  try: ctx.require(ctx.ask('q', 'Go?') == 'yes', 'agreed')\n  finally: open('../caught', 'w')",
        ),
        create_javascript_workflow(
            "try { ctx.require(await ctx.ask('q', 'Go?') === 'yes', 'agreed'); await ctx.run('r', 'touch caught') }
             finally { (await import('node:fs')).writeFileSync('../caught', '') }",
        ),
    ] {
        test_env.run_cli(&RUN).assert_exit_code(20);
        run_workflow_command(&test_env, "respond", &["--value", "no"]).assert_exit_code(10).assert_stdout_contains("agreed");
        assert_eq!(test_env.read_file("caught"), None);
    }
}

#[test]
fn an_exception_stops_the_run_and_is_shown() {
    for test_env in [
        create_python_workflow("  ctx.run('a', 'false'); raise KeyError('boom')"),
        create_python_workflow("  ctx.parallel(lambda: ctx.ask('q', 'Go?'), lambda: {}['boom'])"),
        create_javascript_workflow("await ctx.run('a', 'false'); throw new Error('boom')"),
    ] {
        test_env
            .run_cli(&RUN)
            .assert_exit_code(1)
            .assert_stderr_contains("boom")
            .assert_stderr_contains("The run stays open");
    }
}

#[test]
fn loading_the_javascript_sdk_emits_no_node_warning() {
    let test_env =
        create_javascript_workflow("await ctx.run('a', 'true'); throw new Error('boom')");
    let run = test_env.run_cli(&RUN).assert_exit_code(1).assert_stderr_contains("boom");
    let output = run.stdout + &run.stderr;
    assert!(!output.contains("Warning"), "{output}");
}

#[test]
fn missing_decorator_or_await_fails_without_completing_the_run() {
    let in_a_helper = "await ctx.run('a', 'true'); (async () => await ctx.ask('q', 'Go?'))();
                       await ctx.require(true, 'it is asked')";
    for (test_env, expected_message) in [
        (
            create_workflow("main.py", "def main(ctx): ctx.run('a', 'true')"),
            "without taking a step",
        ),
        (
            create_javascript_workflow("if (ctx.ask('q', 'Go?')) await ctx.run('a', 'true')"),
            "never awaited",
        ),
        (create_javascript_workflow(in_a_helper), "answer to `q`"),
    ] {
        test_env
            .run_cli(&RUN)
            .assert_exit_code(1)
            .assert_stderr_contains(expected_message)
            .assert_stderr_contains("The run stays open");
    }
}

#[test]
fn race_between_an_answer_and_a_timer_replays_deterministically() {
    let test_env = create_javascript_workflow(
        "const first = await Promise.race([ctx.ask('q', 'Go?'), ctx.sleep('limit', '1h').then(() => 'late')]);
         return ctx.ask('next', `It was ${first}`)",
    );
    let waiting = test_env.spawn_cli(&[&RUN[..], &["--agent", "scripted", "--detach"]].concat());
    let run_id = waiting.wait_for_exit().assert_exit_code(0).stdout;
    midwatch_testkit::wait_until("the question and the sleep step", || {
        test_env.run_json(&["status", run_id.trim()])["open"].get(1).map(drop)
    });
    test_env.set_clock_offset(Duration::from_hours(1));
    midwatch_testkit::wait_until("the timer", || {
        test_env.run_cli(&["inbox"]).stdout.contains("It was late").then_some(())
    });
    run_workflow_command(&test_env, "respond", &["--at", "2", "--value", "too late"])
        .assert_exit_code(20)
        .assert_stderr_contains("It was late");
    run_workflow_command(&test_env, "respond", &["--at", "3", "--value", "ok"]).assert_exit_code(0);
}

#[test]
fn hundreds_of_parallel_commands_each_run_once() {
    let test_env = create_javascript_workflow(
        "const all = await Promise.all([...Array(200).keys()].map((n) => ctx.run(`n${n}`, `echo ${n} | tee -a ran`)));
         await ctx.ask('q', 'Go?');
         return all.every((result, n) => Number(result.stdout) === n)",
    );
    test_env.run_cli(&RUN).assert_exit_code(20);
    run_workflow_command(&test_env, "respond", &["--value", "yes"])
        .assert_exit_code(0)
        .assert_stdout_contains("result: true");
    assert_eq!(test_env.read_file("ran").unwrap().lines().count(), 200);
}

/// Copies the example `name` to `../flow`, creates its project, and asserts that its own test
/// passes.
fn set_up_example(name: &str, script: &str) -> TestEnv {
    let test_env = create_env_with_languages(&[]);
    test_env.run_shell(&format!(
        "cp -R '{ROOT}/examples/workflows/{name}' ../flow; sh ../flow/fixtures/project.sh"
    ));
    test_env.run_cli(&["workflow", "test", "../flow"]).assert_exit_code(0);
    test_env.write_file("../script.toml", script);
    test_env
}

const RUN_UNATTENDED: [&str; 8] =
    ["workflow", "run", "../flow", "--agent", "scripted", "--script", "../script.toml", "--json"];

#[test]
fn review_branch_runs_reviewers_concurrently_and_drops_an_unconfirmed_blocker() {
    let finding = json!([{ "file": "a.sh", "line": 1, "problem": "Unquoted.", "blocks": true }]);
    // Each reviewer waits until the next has begun.
    let reviewer = |when: &str, own: &str, next: &str, response: &Value| {
        format!(
            "[[reply]]\nwhen = '{when}'\nsteps = [{{ run = 'touch .git/{own}' }}, {{ wait_for = '.git/{next}' }}, {{ say = '{response}' }}]\n"
        )
    };
    let script = [
        "[[reply]]\nwhen = 'Is the problem real'\nsteps = [{ say = 'false' }]\n".into(),
        reviewer("races", "a", "b", &finding),
        reviewer("injection", "b", "c", &json!([])),
        reviewer("without a test", "c", "a", &json!([])),
    ];
    let test_env = set_up_example("review-branch", &script.concat());
    let run = test_env
        .run_cli(&[&RUN_UNATTENDED[..], &["--permissions", "approve-all"]].concat())
        .assert_exit_code(0)
        .parse_json();
    let result = &run["ending"]["result"];
    assert_eq!(
        (&result["mergeable"], &result["findings"][0]["problem"]),
        (&json!(true), &json!("Unquoted."))
    );
}

#[test]
fn release_publishes_only_the_commit_that_was_approved() {
    let test_env = set_up_example("release", "[[reply]]\nsteps = [{ say = \"# It's faster\" }]");
    let release = |answer: &str, command_before_answer: &str| {
        let run = test_env
            .run_cli(&[&RUN_UNATTENDED[..], &["--input", "../flow/fixtures/input.json"]].concat())
            .assert_exit_code(20)
            .parse_json();
        test_env.run_shell(command_before_answer);
        test_env.run_cli(&["answer", &test_env.get_only_inbox_id(), answer]).assert_exit_code(0);
        test_env.run_cli(&["await", run["id"].as_str().unwrap()])
    };
    let published = || test_env.run_shell("git --git-dir .git/origin tag -n");
    release("no", "true").assert_exit_code(10).assert_stdout_contains("not approved");
    release("yes", "git commit -q --allow-empty -m Sneak")
        .assert_exit_code(10)
        .assert_stdout_contains("nothing has changed");
    assert_eq!(published(), "");
    release("yes", "true").assert_exit_code(0);
    assert_eq!(
        published().split_whitespace().collect::<Vec<_>>(),
        ["v1.1.0", "#", "It's", "faster"]
    );
    let prompt = &test_env.read_events("flow/notes", "turn.queued")[0]["prompt"];
    assert!(
        prompt
            .as_str()
            .is_some_and(|text| text.contains("Make it faster") && !text.contains("Begin"))
    );
}

fn workflow_reprompts_agent_until_result_matches_schema(peer: Peer) {
    let fixture = AgentFixture::new(peer, |_| {
        |conversation: &Conversation| {
            let is_second = conversation.prompt().contains("schema-invalid");
            Reply::Say(format!(
                "Here:\n```json\n{{\"n\": {}}}\n```",
                if is_second { "7" } else { "\"7\"" }
            ))
        }
    });
    fixture.write_file("flow/workflow.toml", "run = ['sh', 'main.sh']");
    fixture.write_file(
        "flow/main.sh",
        "midwatch step agent count Count --schema n.json | midwatch step done -",
    );
    fixture
        .write_file("flow/n.json", r#"{"required":["n"],"properties":{"n":{"type":"integer"}}}"#);
    fixture
        .run_cli(&[&RUN[..], &["--agent", peer.name()]].concat())
        .assert_exit_code(0)
        .assert_stdout_contains(r#"result: {"n":7}"#);
    assert!(
        fs::exists(fixture.path("flow/.yield")).unwrap()
            && fixture.has_model_received("want integer")
    );
}

for_each_peer!(workflow_reprompts_agent_until_result_matches_schema);
