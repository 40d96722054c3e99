//! The `heartbeat` subcommands `put`, `delete`, `rollback` and `history`.

use midwatch_testkit::TestEnv;
use serde_json::{Value, json};

use super::{HeartbeatEnv, POLICY_PATH, QUIET_REPLY_STEP, with_wake_steps};

fn get_policy_digest(env: &TestEnv) -> String {
    env.run_json(&["heartbeat", "show", "watch"])["digest"].as_str().unwrap().to_owned()
}

/// Returns the policy's revisions, newest first, each as `"{operation} {actor} {body}"`.
fn list_revisions(env: &TestEnv) -> Vec<String> {
    let line = |revision: &Value| {
        [&revision["operation"], &revision["actor"]["kind"], &revision["body"]]
            .map(|field| field.as_str().unwrap_or("-"))
            .join(" ")
    };
    env.run_json(&["heartbeat", "history", "watch"]).as_array().unwrap().iter().map(line).collect()
}

#[test]
fn every_policy_revision_is_stored_and_can_be_rolled_back() {
    let env = with_wake_steps("By hand.", QUIET_REPLY_STEP);
    let first = get_policy_digest(&env);
    env.write_file("new.md", "\u{feff}New.\r\n");
    let put = env.run_json(&["heartbeat", "put", "watch", "new.md", "--expect", &first]);
    assert_eq!(
        (&put["previous_digest"], env.read_file(POLICY_PATH)),
        (&json!(first), env.read_file("new.md"))
    );
    assert_eq!(put["snapshot_id"], env.run_json(&["heartbeat", "show", "watch"])["snapshot_id"]);

    env.write_file(POLICY_PATH, "---\nbroken");
    env.run_cli(&["heartbeat", "delete", "watch", "--expect", &get_policy_digest(&env)])
        .assert_exit_code(0);
    let absent = env.run_json(&["heartbeat", "show", "watch"]);
    assert_eq!([&absent["present"], &absent["valid"], &absent["active"]], [false, true, false]);
    env.run_cli(&["heartbeat", "rollback", "watch", "--revision", put["id"].as_str().unwrap()])
        .assert_exit_code(0);
    assert_eq!(env.read_file(POLICY_PATH), env.read_file("new.md"));
    env.run_cli(&[
        "heartbeat",
        "rollback",
        "watch",
        "--digest",
        &first[..19],
        "--expect",
        &get_policy_digest(&env),
    ])
    .assert_exit_code(0);

    let expected = [
        "rollback user By hand.",
        "rollback user \u{feff}New.\r\n",
        "delete user -",
        "write system ---\nbroken",
        "write user \u{feff}New.\r\n",
        "write system By hand.",
    ];
    assert_eq!(list_revisions(&env), expected);
    let page = env.run_json(&[
        "heartbeat",
        "history",
        "watch",
        "--limit",
        "1",
        "--before",
        put["id"].as_str().unwrap(),
    ]);
    assert_eq!((page.as_array().unwrap().len(), &page[0]["digest"]), (1, &json!(first)));
}

#[test]
fn rejected_policy_change_reports_its_cause_and_changes_nothing() {
    let env = with_wake_steps("By hand.", QUIET_REPLY_STEP);
    let (current, other) = (get_policy_digest(&env), format!("sha256:{}", "0".repeat(64)));
    let bomb = ('a'..='y').zip('b'..='z').map(|(a, b)| format!("{b}: &{b} [*{a}, *{a}, *{a}]\n"));
    env.write_file("bomb.md", format!("---\na: &a [x]\n{}---\nLook.", bomb.collect::<String>()));
    env.write_file("good.md", "Good.");
    env.write_file("long.md", "x".repeat(32 * 1024 + 1));
    std::fs::File::create(env.path("huge.md")).unwrap().set_len(1 << 40).unwrap();
    env.run_shell("mkfifo pipe.md");
    for (arguments, exit, code, cause) in [
        (&["put", "watch", "good.md"][..], 1, "conflict", &*current),
        (&["put", "watch", "good.md", "--expect", &other], 1, "conflict", &current),
        (&["put", "watch", "good.md", "--expect", "sha256:"], 1, "conflict", &current),
        (&["delete", "watch"], 1, "conflict", &current),
        (
            &["put", "watch", "bomb.md", "--expect", &current],
            1,
            "invalid",
            "expanded document exceeds the size limit",
        ),
        (
            &["put", "watch", "long.md", "--expect", &current],
            1,
            "invalid",
            "heartbeat_oversized_body",
        ),
        (
            &["put", "watch", "huge.md", "--expect", &current],
            1,
            "invalid",
            "heartbeat_oversized_body",
        ),
        (&["put", "watch", "pipe.md", "--expect", &current], 1, "invalid", "this is not a file"),
        (&["put", "nobody", "good.md"], 2, "agent_not_found", "agents new nobody"),
        (&["put", "../watch", "good.md"], 1, "path_escape", "is a path"),
        (&["delete", "scripted"], 1, "no_policy", "there is no"),
        (
            &["rollback", "watch", "--revision", "hr_0", "--expect", &current],
            2,
            "revision_not_found",
            "history",
        ),
        (
            &["rollback", "watch", "--digest", &other, "--expect", &current],
            2,
            "revision_not_found",
            "history",
        ),
    ] {
        let output = env
            .run_cli(&[&["heartbeat", "--json"], arguments].concat())
            .assert_exit_code(exit)
            .assert_stdout_contains(cause);
        assert_eq!(output.parse_json()["error"]["code"], code, "{arguments:?}");
    }
    assert_eq!(
        (env.read_file(POLICY_PATH).unwrap(), list_revisions(&env)),
        ("By hand.".into(), vec![])
    );
    assert_eq!(
        env.run_shell("ls -A .midwatch/agents/watch ../home/agents"),
        "../home/agents:\n\n.midwatch/agents/watch:\nAGENT.md\nHEARTBEAT.md\n"
    );
}

#[test]
fn policy_symlink_that_escapes_the_root_is_neither_read_nor_written() {
    let env = with_wake_steps("Look.", QUIET_REPLY_STEP);
    env.open_watch_session(&[]);
    env.write_file("../user/watch/AGENT.md", "");
    env.write_file("../user/watch/HEARTBEAT.md", "private");
    env.write_file("good.md", "Good.");
    for link in [
        format!("ln -sf $HOME/watch/HEARTBEAT.md {POLICY_PATH}"),
        format!("ln -sf $HOME/watch/missing {POLICY_PATH}"),
        "rm -r .midwatch/agents/watch; ln -s ../../../user/watch .midwatch/agents/watch".into(),
    ] {
        env.run_shell(&link);
        let output = env
            .run_cli(&["heartbeat", "validate", "watch", "--json"])
            .assert_exit_code(1)
            .assert_stdout_contains("heartbeat_path_escape");
        assert!(!output.stdout.contains("private"));
        env.run_cli(&["heartbeat", "put", "watch", "good.md"])
            .assert_exit_code(1)
            .assert_stderr_contains("[path_escape]");
        env.run_cli(&["heartbeat", "delete", "watch"])
            .assert_exit_code(1)
            .assert_stderr_contains("[path_escape]");
        assert_eq!(env.request_wake(&[]), "skipped heartbeat_invalid");
    }
    assert_eq!(
        env.run_shell("cat $HOME/watch/*; ls $HOME/watch"),
        "privateAGENT.md\nHEARTBEAT.md\n"
    );
}

#[test]
fn exactly_one_concurrent_put_with_the_same_digest_succeeds() {
    let env = with_wake_steps("By hand.", QUIET_REPLY_STEP);
    let expected = get_policy_digest(&env);
    let put = |number| {
        env.write_file(&format!("{number}.md"), format!("Number {number}."));
        env.spawn_cli(&[
            "heartbeat",
            "put",
            "watch",
            &format!("{number}.md"),
            "--expect",
            &expected,
            "--json",
        ])
    };
    let all: Vec<_> = (0..50).map(put).collect();
    let (succeeded, failed): (Vec<_>, Vec<_>) = all
        .into_iter()
        .map(|command| command.wait_for_exit().parse_json())
        .partition(|reply| reply["error"].is_null());
    assert!(
        succeeded.len() == 1 && failed.iter().all(|reply| reply["error"]["code"] == "conflict")
    );
    let body = env.read_file(POLICY_PATH).unwrap();
    assert_eq!(succeeded[0]["body"], body);
    assert_eq!(
        list_revisions(&env),
        [format!("write user {body}"), "write system By hand.".into()]
    );
}

#[test]
fn built_in_agent_policy_resolves_like_a_file_and_is_read_only() {
    let env = crate::create_env();
    env.write_config_file("default_agent = 'scripted'");
    env.run_cli(&["agents"]).assert_exit_code(0).assert_stdout_contains("lookout");
    let policy = env.run_json(&["heartbeat", "show", "lookout"]);
    assert_eq!(
        [&policy["resource"]["kind"], &policy["active"]],
        [&json!("agent.heartbeat"), &json!(true)]
    );
    let digest = policy["digest"].as_str().unwrap();
    env.write_file("good.md", "Good.");
    for change in [
        &["put", "lookout", "good.md"][..],
        &["delete", "lookout"],
        &["rollback", "lookout", "--digest", digest],
    ] {
        env.run_cli(&[&["heartbeat"], change, &["--expect", digest]].concat())
            .assert_exit_code(1)
            .assert_stderr_contains("[read_only]");
    }
    env.run_cli(&["run", "the logs", "--agent", "lookout", "--name", "s"])
        .assert_exit_code(0)
        .assert_stderr_contains("every 4h");
    env.run_cli(&["heartbeat", "wake", "lookout"])
        .assert_exit_code(0)
        .assert_stdout_contains("sent: turn 2");
    assert!(env.list_wake_prompts()[0].contains(policy["summary"].as_str().unwrap()));

    env.run_cli(&["agents", "new", "lookout"]).assert_exit_code(0);
    env.run_cli(&["heartbeat", "put", "lookout", "good.md", "--expect", digest])
        .assert_exit_code(0);
}
