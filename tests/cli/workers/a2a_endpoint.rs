//! A worker's A2A endpoint, on every backend.

use midwatch_testkit::{HttpRequest, wait_until};
use serde_json::{Value, json};

use super::a2a_client::{A2aClient, build_message, build_prompt, get_artifact, get_state};
use super::backend_env::{BackendEnv, expect_string};
use super::on_backends;

on_backends!([local, docker, kubernetes]:
    endpoint_sends_streams_gets_and_lists_tasks,
    endpoint_subscribes_to_and_cancels_tasks,
    permission_request_is_reported_as_input_required,
    invalid_requests_are_rejected_with_json_rpc_error_codes,
);
on_backends!([local]: failed_turn_reports_its_error_and_failed_login_is_auth_required);

fn endpoint_sends_streams_gets_and_lists_tasks(env: &BackendEnv) {
    env.write_agent_script(
        "[[reply]]\nwhen = 'count'\nsteps = [{ stream = { chunks = 20000, text = 'ab ' } }]",
    );
    let worker = env.create_worker("talk");
    let card = HttpRequest::new(&format!("{}/.well-known/agent-card.json", worker.url));
    let card = card.header("X-Forwarded-Host", "other.example").get().json();
    assert_eq!(card["supportedInterfaces"][0]["url"], format!("{}/a2a", worker.url));
    assert_eq!(card["securitySchemes"]["bearer"]["httpAuthSecurityScheme"]["scheme"], "Bearer");

    let hello = build_prompt("hello");
    let first = worker.call("SendMessage", &hello)["task"].clone();
    assert_eq!((get_state(&first), &get_artifact(&first)["text"]), ("COMPLETED", &json!("hello")));
    assert_eq!(
        (&first["contextId"], &first["history"][0]["parts"][0]["text"]),
        (&json!(worker.id), &json!("hello"))
    );
    assert_eq!(worker.call("SendMessage", &hello)["task"], first, "a repeated message is one turn");
    assert_eq!(worker.call("GetTask", &json!({ "id": first["id"] })), first);

    let events: Vec<_> = worker.stream("SendStreamingMessage", &build_prompt("count")).collect();
    let states: Vec<_> = events
        .iter()
        .filter_map(|event| event.get("task").or(event.get("statusUpdate")))
        .map(get_state)
        .collect();
    assert_eq!(states, ["SUBMITTED", "WORKING", "COMPLETED"]);
    let chunks: Vec<_> = events.iter().filter_map(|event| event.get("artifactUpdate")).collect();
    let agent_output: String =
        chunks.iter().map(|chunk| expect_string(&chunk["artifact"]["parts"][0]["text"])).collect();
    assert_eq!(agent_output, "ab ".repeat(20000));
    for (index, chunk) in chunks.iter().enumerate() {
        assert!(
            chunk["append"] == (index > 0) && chunk["lastChunk"] == (index + 1 == chunks.len())
        );
    }

    let page = worker.call("ListTasks", &json!({ "pageSize": 1 }));
    assert_eq!(
        (&page["tasks"][0]["id"], &page["totalSize"]),
        (&events[0]["task"]["id"], &json!(2))
    );
    assert!(page["tasks"][0].get("artifacts").is_none());
    let second_page = worker.call(
        "ListTasks",
        &json!({ "pageToken": page["nextPageToken"], "includeArtifacts": true }),
    );
    assert_eq!(
        (get_artifact(&second_page["tasks"][0]), &second_page["nextPageToken"]),
        (get_artifact(&first), &json!(""))
    );
    assert_eq!(worker.call("ListTasks", &json!({ "status": "TASK_STATE_FAILED" }))["totalSize"], 0);
}

fn build_nonblocking_prompt(text: &str) -> Value {
    let mut params = build_prompt(text);
    params["configuration"] = json!({ "returnImmediately": true });
    params
}

fn endpoint_subscribes_to_and_cancels_tasks(env: &BackendEnv) {
    env.write_agent_script(
        "[[reply]]\nwhen = 'wait'\nsteps = [{ say = 'begun' }, { wait_for = 'gate' }]",
    );
    let worker = env.create_worker("wait");
    // Closing the stream does not cancel the task.
    let first_update = worker
        .stream("SendStreamingMessage", &build_prompt("wait"))
        .find_map(|event| event.get("artifactUpdate").cloned());
    let running = json!({ "id": first_update.unwrap()["taskId"] });
    let queued = worker.call("SendMessage", &build_nonblocking_prompt("next"))["task"].clone();
    assert_eq!(get_state(&queued), "SUBMITTED");

    let mut subscribers = [(); 2].map(|()| worker.stream("SubscribeToTask", &running));
    for subscriber in &mut subscribers {
        let snapshot = &subscriber.next().unwrap()["task"];
        assert_eq!(
            (get_state(snapshot), &get_artifact(snapshot)["text"]),
            ("WORKING", &json!("begun"))
        );
    }
    let canceled =
        worker.call("SendMessage", &build_nonblocking_prompt("never"))["task"]["id"].clone();
    let last = worker.call("SendMessage", &build_nonblocking_prompt("last"))["task"]["id"].clone();
    worker.call("CancelTask", &json!({ "id": canceled }));
    let get_page =
        |token: &Value| worker.call("ListTasks", &json!({ "pageSize": 1, "pageToken": token }));
    let first = get_page(&json!(""));
    let listed =
        [&first, &get_page(&first["nextPageToken"])].map(|page| page["tasks"][0]["id"].clone());
    assert_eq!(listed, [canceled, last], "the most recently updated task is listed first");

    assert_eq!(get_state(&worker.call("CancelTask", &running)), "CANCELED");
    let [first_events, second_events] = subscribers.map(Iterator::collect::<Vec<_>>);
    assert_eq!(
        (get_state(&first_events.last().unwrap()["statusUpdate"]), &first_events),
        ("CANCELED", &second_events)
    );
    assert_eq!(worker.expect_error_code("SubscribeToTask", &running), -32004);

    let queued = json!({ "id": queued["id"] });
    wait_until("the next turn", || {
        (get_state(&worker.call("GetTask", &queued)) == "COMPLETED").then_some(())
    });
    assert_eq!(worker.expect_error_code("CancelTask", &queued), -32002);
}

/// Asserts that `task` requires input, and returns its permission request.
fn get_permission_request(task: &Value) -> &Value {
    assert_eq!(get_state(task), "INPUT_REQUIRED");
    &task["status"]["message"]["parts"][1]["data"]
}

fn permission_request_is_reported_as_input_required(env: &BackendEnv) {
    env.write_agent_steps(
        "{ run = 'touch first' }, { run = 'touch second' }, { run = 'touch third' }",
    );
    let worker = A2aClient::from_create_reply(&env.run_json(&[
        "worker",
        "create",
        "ask",
        "--script",
        "../script.toml",
        "--folder",
        ".",
    ]));
    let task = worker.send_prompt("go");
    let first = get_permission_request(&task);
    assert_eq!(
        (&first["tool_call"]["command"], &first["options"]),
        (&json!("touch first"), &json!(["allow", "deny"]))
    );
    let build_answer = |request: &Value, option| {
        build_message(
            &json!({ "data": { "request": request["request"], "option": option } }),
            Some(&task["id"]),
        )
    };
    assert_eq!(
        worker.expect_error_code(
            "SendMessage",
            &build_message(&json!({ "text": "yes, if it is safe" }), Some(&task["id"]))
        ),
        -32602
    );
    assert_eq!(worker.expect_error_code("SendMessage", &build_answer(first, "maybe")), -32602);

    let last = worker.stream("SendStreamingMessage", &build_answer(first, "allow")).last().unwrap();
    let second = get_permission_request(last.get("statusUpdate").unwrap_or(&last["task"]));
    assert_eq!(
        worker.expect_error_code("SendMessage", &build_answer(first, "allow")),
        -32602,
        "a request can be answered only once"
    );
    let denial = build_message(&json!({ "text": "No." }), Some(&task["id"]));
    let request = json!({ "jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": denial });
    let with_slash = HttpRequest::new(&format!("{}/a2a/", worker.url)).bearer(&worker.token);
    let task = with_slash.post(&request).json()["result"]["task"].clone();

    // The same request is in the user's inbox, and can be answered there instead.
    let third = expect_string(&get_permission_request(&task)["request"]);
    wait_until("the inbox", || (env.run_json(&["inbox"])[0]["id"] == third).then_some(()));
    env.run_cli(&["answer", &third, "allow"]).assert_exit_code(0);
    env.run_cli(&["await", &worker.id, "--until", "done"]).assert_exit_code(0);
    assert_eq!(env.run_shell("ls"), "first\nthird\n");
    assert_eq!(worker.expect_error_code("SendMessage", &build_answer(second, "allow")), -32004);
}

fn invalid_requests_are_rejected_with_json_rpc_error_codes(env: &BackendEnv) {
    let worker = env.create_worker("refuse");
    let with_field = |field: &str, value: Value| {
        let mut params = build_prompt("x");
        params["message"][field] = value;
        params
    };
    for (method, params, code) in [
        ("SendMessage", json!({}), -32602),
        ("SendMessage", build_prompt(" "), -32602),
        ("SendMessage", build_prompt(&"x".repeat((1 << 20) + 1)), -32602),
        ("SendMessage", with_field("contextId", json!("another")), -32602),
        ("SendMessage", with_field("messageId", json!("")), -32602),
        ("SendMessage", with_field("role", json!("ROLE_UNSPECIFIED")), -32602),
        ("SendMessage", with_field("parts", json!([])), -32602),
        ("SendMessage", build_message(&json!({ "url": "file:///x" }), None), -32005),
        ("SendMessage", build_message(&json!({ "text": "x" }), Some(&json!("none"))), -32001),
        ("GetTask", json!({ "id": "none" }), -32001),
        ("GetTask", json!({ "id": "none", "historyLength": -1 }), -32602),
        ("ListTasks", json!({ "pageSize": 101 }), -32602),
        ("ListTasks", json!({ "pageSize": 0 }), -32602),
        ("ListTasks", json!({ "pageToken": "7" }), -32602),
        ("GetExtendedAgentCard", json!({}), -32004),
        ("CreateTaskPushNotificationConfig", json!({}), -32003),
        ("message/send", build_prompt("x"), -32009),
        ("Unknown", json!({}), -32601),
    ] {
        assert_eq!(worker.expect_error_code(method, &params), code, "{method}");
    }
    let get_error_code =
        |request: HttpRequest, body: &str| request.post(body).json()["error"]["code"].clone();
    assert_eq!(get_error_code(worker.build_request(), "{"), -32700);
    assert_eq!(get_error_code(worker.build_request(), "[]"), -32600);
    let list = r#"{"jsonrpc": "2.0", "id": 1, "method": "ListTasks"}"#;
    assert_eq!(get_error_code(worker.build_request().header("A2A-Version", "0.3"), list), -32009);
    assert_eq!(
        get_error_code(worker.build_request().header("A2A-Version", "1.0"), list),
        Value::Null
    );
    let oversized = worker.build_request().post(&" ".repeat((8 << 20) + 1));
    assert_eq!(oversized.status, 413);
    assert!(oversized.text().contains("over the limit of 8 MiB"));
    assert_eq!(worker.call("ListTasks", &json!({}))["totalSize"], 0);
}

fn failed_turn_reports_its_error_and_failed_login_is_auth_required(env: &BackendEnv) {
    env.write_agent_script("[[reply]]\nwhen = 'crash'\nsteps = [{ exit = 3 }]\n[[reply]]\nwhen = 'log in'\nsteps = [{ fail = 'Authentication required' }]");
    let worker = env.create_worker("fail");
    let crashed = worker.send_prompt("crash");
    assert_eq!(get_state(&crashed), "FAILED");
    assert_eq!(crashed["status"]["message"]["parts"][1]["data"]["error"]["code"], "agent_crashed");
    assert_eq!(get_state(&worker.send_prompt("hello")), "COMPLETED");
    let blocked = worker.send_prompt("log in");
    assert_eq!(get_state(&blocked), "AUTH_REQUIRED");
    assert_eq!(get_state(&worker.call("CancelTask", &json!({ "id": blocked["id"] }))), "CANCELED");
}
