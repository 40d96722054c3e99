//! An invalid API request must cause a client error, never a server error.

use midwatch_api::IdempotencyKey;
use serde_json::{Value, json};

use super::{LimitedEnv, merge_fields};

/// Returns valid requests that set each field that reaches the OS, git or a deadline.
fn build_valid_requests(env: &LimitedEnv) -> Vec<(&'static str, Value)> {
    env.write_workflow("midwatch step done 1");
    env.write_file("../home/agents/a/AGENT.md", "---\nprovider: scripted\n---\n");
    env.write_file("file", "");
    env.try_shell("git init -q && git -c user.name=a -c user.email=a@b commit -qm a --allow-empty")
        .unwrap();
    let (directory, environment) = (env.path(""), json!({ "PATH": env.path("../bin"), "A": "a" }));
    let context = json!({ "folder": directory, "environment": environment });
    let turn =
        json!({ "agent": "a", "model": "m", "verify": "true", "timeout": "1h", "attempts": 1 });
    let task = json!({ "title": "a", "base": "HEAD", "key": "k", "issue": "i", "draft": true });
    let task = merge_fields(
        task,
        &json!({ "folder": directory, "agent": "a", "stop_at": "2100-01-01T00:00:00Z" }),
    );
    let draft = env.call_operation("task.add", &task).unwrap()["task"]["id"].take();
    let policy = json!({ "agent": "a", "folder": directory });
    vec![
        ("session.open", merge_fields(merge_fields(json!({ "prompt": "go" }), &turn), &context)),
        ("worker.create", merge_fields(json!({ "task": "t", "agent": "a" }), &context)),
        ("task.add", merge_fields(task.clone(), &context)),
        (
            "task.add",
            merge_fields(json!({ "title": "a", "workflow": "flow", "draft": true }), &context),
        ),
        ("task.list", json!({ "folder": directory, "limit": 1 })),
        ("task.log", json!({ "task": draft, "after": 0 })),
        ("task.next", json!({ "folder": directory, "lease": "1h" })),
        (
            "schedule.add",
            json!({ "cron": "0 0 29 2 *", "zone": "UTC", "condition": "a", "task": task }),
        ),
        ("workflow.start", merge_fields(json!({ "source": "flow", "runs": "runs" }), &context)),
        ("heartbeat.put", merge_fields(json!({ "body": "Look." }), &policy)),
        ("heartbeat.status", policy),
        ("heartbeat.list", json!({ "folder": directory, "days": 1, "limit": 1 })),
        ("usage", json!({ "days": 1 })),
        ("resolve", json!({ "target": draft })),
    ]
}

/// Returns the JSON pointer of each string and number in `value`, prefixed with `pointer`.
fn list_leaf_pointers(value: &Value, pointer: &str) -> Vec<String> {
    match value {
        Value::Object(fields) => fields
            .iter()
            .flat_map(|(name, field)| list_leaf_pointers(field, &format!("{pointer}/{name}")))
            .collect(),
        Value::String(_) | Value::Number(_) => vec![pointer.to_owned()],
        _ => Vec::new(),
    }
}

#[test]
fn no_field_value_causes_a_server_error() {
    let env = LimitedEnv::new();
    let (daemon, examples, file) =
        (env.ensure_daemon(), build_valid_requests(&env), env.path("file"));
    let texts =
        ["a\0b".into(), "x".repeat(300), "x".repeat(140_000), "9999-12-30T00:00:00Z".into()];
    let texts = texts.map(Value::String).into_iter().chain([json!(file), json!(file.join("a"))]);
    let (texts, numbers) = (texts.collect(), vec![json!(0), json!(u32::MAX), json!(u64::MAX)]);

    let mut server_errors = Vec::new();
    for (operation, example) in examples {
        let post = |mut request: Value| {
            if operation == "workflow.start" {
                request["key"] = json!(IdempotencyKey::random());
            }
            env.post_operation(operation, &request)
        };
        let (status, reply) = post(example.clone());
        assert_eq!(status, 200, "{operation}: {reply}");
        for pointer in list_leaf_pointers(&example, "") {
            let is_text = example.pointer(&pointer).unwrap().is_string();
            for value in if is_text { &texts } else { &numbers } {
                let mut request = example.clone();
                request.pointer_mut(&pointer).unwrap().clone_from(value);
                if let (500.., error) = post(request) {
                    server_errors.push(format!("{operation} {pointer}: {error:.300}"));
                }
            }
        }
    }
    assert!(server_errors.is_empty(), "{server_errors:#?}");
    assert_eq!(env.ensure_daemon(), daemon);
}

#[test]
fn validation_error_names_the_field_and_omits_environment_values() {
    let env = LimitedEnv::new();
    env.write_workflow("midwatch step done 1");
    env.write_file("file", "");
    env.run_shell("ln -s circle circle");
    let start =
        json!({ "key": IdempotencyKey::random(), "source": "flow", "folder": env.path("") });
    for (fields, cause) in [
        (json!({ "environment": { "KEY": "secret\0" } }), r#"the variable \"KEY\" has a NUL"#),
        (json!({ "rules": { "verify": "a\0" } }), "`verify` has a NUL character"),
        (json!({ "runs": "file/runs" }), "file/runs: Not a directory"),
        (json!({ "runs": "circle/runs" }), "unusable"),
    ] {
        let error = env
            .call_operation("workflow.start", &merge_fields(start.clone(), &fields))
            .unwrap_err();
        assert!(error.contains(cause) && !error.contains("secret"), "{error}");
    }
    let open = json!({ "folder": env.path("file"), "agent": "scripted", "prompt": "go" });
    assert!(env.call_operation("session.open", &open).unwrap_err().contains("not a directory"));
    assert_eq!(env.try_shell("mw workflow ls --json; mw ls --json").unwrap(), "[]\n[]\n");
}
