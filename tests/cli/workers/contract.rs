//! The contract that a worker meets on every backend.

use std::collections::HashSet;
use std::{fs, thread};

use midwatch_testkit::wait_until;
use serde_json::json;

use super::a2a_client::{A2aClient, build_prompt, get_artifact, get_state};
use super::backend_env::{BackendEnv, expect_string, run_engine_command};
use super::on_backends;
use crate::ScriptedSession;

on_backends!([local, docker, kubernetes]:
    twenty_concurrent_creates_produce_one_worker_and_one_token,
    worker_and_token_survive_loss_of_the_daemon_and_its_database,
    token_is_never_stored_and_authenticates_only_its_own_worker,
    turn_continues_without_the_daemon_and_its_log_is_complete,
    killed_worker_fails_its_turn_and_the_next_turn_gets_a_new_worker,
    failed_create_leaves_no_resources,
    agent_calls_its_tools_through_the_relay,
    worker_of_another_home_is_neither_listed_nor_stopped,
);

fn twenty_concurrent_creates_produce_one_worker_and_one_token(env: &BackendEnv) {
    let (controller, task) = (A2aClient::for_controller(env), "Fix \"it\" / $(now) ✓\nplease");
    let request = json!({ "operation": "create", "create": { "task": task } });
    let replies: Vec<_> = thread::scope(|scope| {
        let calls: Vec<_> =
            (0..20).map(|_| scope.spawn(|| controller.send_control_request(&request))).collect();
        calls
            .into_iter()
            .map(|call| get_artifact(&call.join().unwrap())["data"]["create"].clone())
            .collect()
    });
    let (created, reused): (Vec<_>, Vec<_>) =
        replies.iter().partition(|reply| reply["reused"] == false);
    assert_eq!(created.len(), 1, "{replies:#?}");
    assert!(
        reused.iter().all(|reply| reply["token"] == "" && reply["worker"] == created[0]["worker"])
    );

    let worker = A2aClient::from_create_reply(created[0]);
    let mut expected = json!({
        "worker_id": worker.id, "task": task, "a2a_url": worker.url, "backend": env.backend, "state": "running",
    });
    assert_eq!(env.list_workers(), [expected.clone()]);
    assert_eq!(env.list_sessions(), [worker.id.as_str()]);
    assert_eq!(get_artifact(&worker.send_prompt("hello"))["text"], "hello");

    expected["state"] = "stopped".into();
    assert_eq!(env.run_json(&["worker", "stop", &worker.id]), json!({ "worker": expected }));
    assert_eq!((env.list_workers().len(), env.list_resources(&worker.id)), (0, String::new()));
    env.run_cli(&["worker", "stop", &worker.id])
        .assert_exit_code(2)
        .assert_stderr_contains("there is no worker");
    assert_ne!(env.create_worker(task).token, worker.token);
}

fn agent_calls_its_tools_through_the_relay(env: &BackendEnv) {
    env.write_agent_steps(
        "{ mcp = { tool = 'session_describe', keep = 'me' } }, { say = '{me}' },
         { mcp = { tool = 'inbox_answer' } }",
    );
    env.run_session(&["--tools"]).assert_exit_code(0);
    let id = expect_string(&env.run_json(&["status", "s"])["id"]);
    assert!(env.read_agent_text("s").contains(&id), "the daemon identifies the calling session");
    assert!(
        expect_string(&env.read_events("s", "tool.ended")[1]["output"])
            .contains("tool_not_allowed")
    );
}

fn worker_and_token_survive_loss_of_the_daemon_and_its_database(env: &BackendEnv) {
    let (worker, _unused) = (env.create_worker("one"), env.create_worker("two"));
    let before = env.list_workers();
    env.kill_daemon();
    env.run_shell("rm ../home/midwatch.db*");
    assert_eq!(get_artifact(&worker.send_prompt("while it is dead"))["text"], "while it is dead");

    assert_eq!(env.list_workers(), before);
    assert_eq!(get_artifact(&worker.send_prompt("afterwards"))["text"], "afterwards");
    assert_eq!(env.run_json(&["worker", "create", "one"])["reused"], true);
    env.run_cli(&["send", &worker.id, "!"]).assert_exit_code(0);
    assert_eq!(env.read_agent_text(&worker.id), "while it is deadafterwards!");
    env.run_cli(&["worker", "stop", &worker.id]).assert_exit_code(0);
    assert_eq!(env.list_workers(), before[1..]);
}

fn token_is_never_stored_and_authenticates_only_its_own_worker(env: &BackendEnv) {
    let controller = A2aClient::for_controller(env);
    let created = controller
        .send_control_request(&json!({ "operation": "create", "create": { "task": "one" } }));
    let (worker, other) = (
        A2aClient::from_create_reply(&get_artifact(&created)["data"]["create"]),
        env.create_worker("two"),
    );
    let task = worker.send_prompt("hello");

    let engine_metadata = match env.backend {
        "docker" => run_engine_command(&format!(
            "docker inspect {0}; docker logs {0} 2>&1",
            env.list_resources(&worker.id)
        )),
        "kubernetes" => run_engine_command("kubectl get pods,secrets,configmaps,events -A -o json"),
        _ => String::new(),
    };
    let read_lossy =
        |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
    let processes = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    let processes =
        processes.filter(|process| read_lossy(process.join("cmdline")).contains("midwatch"));
    let mut sources = vec![
        processes
            .flat_map(|process| ["cmdline", "environ"].map(|file| read_lossy(process.join(file))))
            .collect(),
        env.run_shell("find ../home ../tmp -type f -exec cat {} +"),
        json!(env.list_workers()).to_string(),
        worker.call("GetTask", &json!({ "id": task["id"] })).to_string(),
    ];
    if env.backend != "local" {
        sources.extend([
            engine_metadata,
            env.run_in_worker(&worker.id, "find /tmp -type f -exec cat {} +"),
        ]);
    }
    for (index, source) in sources.iter().enumerate() {
        assert!(source.contains(&worker.id), "source {index} lacks the worker's id");
        assert!(
            !source.contains(&worker.token) && !source.contains(&controller.token),
            "source {index} contains a token"
        );
    }
    assert_eq!(controller.expect_error_code("GetTask", &json!({ "id": created["id"] })), -32001);

    for (server, token_owner) in [(&other, &worker), (&controller, &worker), (&worker, &controller)]
    {
        let response = A2aClient { token: token_owner.token.clone(), ..server.clone() }
            .post("SendMessage", &build_prompt("x"));
        assert_eq!(response.status, 401);
        assert!(response.text().contains("the bearer token is missing or wrong"));
    }
}

fn turn_continues_without_the_daemon_and_its_log_is_complete(env: &BackendEnv) {
    // The text is over 3 MiB, so a container sends its log in several batches.
    let padding = "x".repeat(110);
    env.write_agent_steps(&format!(
        "{{ say = 'begun ' }}, {{ wait_for = 'gate' }}, \
         {{ stream = {{ chunks = 30000, text = 'line {{n}} {padding} ' }} }}, \
         {{ write = {{ path = 'made', text = 'meanwhile' }} }}"
    ));
    let id = expect_string(
        &env.run_session(&["--detach", "--verify", "touch checked", "--json"])
            .assert_exit_code(0)
            .parse_json()["id"],
    );
    wait_until("the turn to begin", || (env.read_agent_text("s") == "begun ").then_some(()));
    env.kill_daemon();
    env.run_in_worker(&id, "touch gate; until [ -e checked ]; do sleep 0.1; done");

    env.run_cli(&["await", "s"]).assert_exit_code(0);
    let log = env.run_cli(&["logs", "s", "--json"]).assert_exit_code(0).parse_json_lines();
    assert!(log.iter().zip(1..).all(|(event, seq)| event["seq"] == seq));
    let agent_output = env.read_agent_text("s");
    let numbers: HashSet<_> =
        agent_output.split(' ').filter_map(|word| word.parse::<u32>().ok()).collect();
    assert_eq!((numbers.len(), agent_output.matches("line").count()), (30_000, 30_000));
    assert_eq!(env.read_file("made").unwrap(), "meanwhile");
}

fn killed_worker_fails_its_turn_and_the_next_turn_gets_a_new_worker(env: &BackendEnv) {
    env.write_agent_script("[[reply]]\nwhen = 'again'\nsteps = [{ say = 'anew' }]\n[[reply]]\nsteps = [{ say = 'begun' }, { wait_for = 'gate' }]");
    let mut run = env.spawn_session(&[]);
    run.wait_for_output("begun");
    let id = expect_string(&env.list_workers()[0]["worker_id"]);
    env.kill_worker(&id);
    run.wait_for_exit().assert_exit_code(10).assert_stderr_contains("interrupted");
    assert_eq!((env.list_workers().len(), env.list_resources(&id)), (0, String::new()));
    env.run_cli(&["send", "s", "again"]).assert_exit_code(0).assert_stdout_contains("anew");
    env.run_cli(&["stop", "s"]).assert_exit_code(0);
    assert_eq!(env.list_resources(&id), "");
}

fn failed_create_leaves_no_resources(env: &BackendEnv) {
    env.write_backend_config("[providers.absent]\ncommand = ['absent-agent']");
    let request =
        json!({ "operation": "create", "create": { "task": "doomed", "agent": "absent" } });
    let failed = A2aClient::for_controller(env).send_control_request(&request);
    assert_eq!(get_state(&failed), "FAILED");
    assert!(
        expect_string(&failed["status"]["message"]["parts"][0]["text"])
            .contains("needs `absent-agent`")
    );
    assert_eq!((env.list_workers().len(), env.list_sessions().len()), (0, 0));
    assert_eq!(env.run_shell("find ../home/run -name 's_*'"), "");
    // The resource name derived from the task is available again.
    assert_ne!(env.create_worker("doomed").token, "");
}

fn worker_of_another_home_is_neither_listed_nor_stopped(env: &BackendEnv) {
    let other_env = BackendEnv::new(env.backend);
    let (own_worker, foreign_worker) =
        (env.create_worker("same task"), other_env.create_worker("same task"));
    let ids: Vec<_> =
        env.list_workers().iter().map(|worker| expect_string(&worker["worker_id"])).collect();
    assert_eq!(ids, [own_worker.id.as_str()]);
    env.run_cli(&["worker", "stop", &foreign_worker.id])
        .assert_exit_code(2)
        .assert_stderr_contains("there is no worker");
    env.run_cli(&["worker", "stop", &own_worker.id]).assert_exit_code(0);
    assert_eq!(get_artifact(&foreign_worker.send_prompt("still here"))["text"], "still here");
}
