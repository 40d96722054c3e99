//! Issues as tasks of the real agents, and pull requests through the real `gh`.

use midwatch_scripted_model::{Peer, Reply};
use midwatch_testkit::TestEnv;
use serde_json::json;

use crate::fixture::{AgentFixture, for_each_peer};
use crate::github::{GitHub, text};

/// Creates a repository on the GitHub mock, whose scripted agent appends a line to `notes` in each
/// turn.
fn set_up_repository() -> (TestEnv, GitHub) {
    let test_env = TestEnv::new(env!("CARGO_BIN_EXE_midwatch"));
    test_env.run_shell("git init -q");
    test_env.write_config_file("tasks.backoff = 0");
    test_env.write_file("../script.toml", "[[reply]]\nsteps = [{ run = 'echo line >> notes' }]");
    let github = GitHub::serve(&test_env);
    (test_env, github)
}

fn run_task_to_completion(test_env: &TestEnv, name: &str, options: &str) {
    test_env.run_shell(&format!(
        "midwatch task add --name {name} --agent scripted --script ../script.toml --permissions approve-all \
         --verify true {options} -- '--{name} $(touch x) #1' && midwatch await {name}"
    ));
}

#[test]
fn pull_request_stacks_on_its_dependency_and_is_updated_on_republish() {
    let (test_env, github) = set_up_repository();
    run_task_to_completion(&test_env, "lower", "");
    run_task_to_completion(&test_env, "upper", "--after lower");
    assert_eq!(
        test_env.run_shell("git -C ../remote.git branch"),
        "* main\n",
        "no branch is pushed before `task pr`"
    );

    github.lose_next_reply();
    test_env
        .run_cli(&["task", "pr", "--all"])
        .assert_exit_code(0)
        .assert_stdout_contains("/pull/1")
        .assert_stdout_contains("/pull/2");
    let [lower, upper] = &github.pull_requests()[..] else { panic!("expected two pull requests") };
    assert_eq!(
        (&lower["title"], &upper["baseRefName"]),
        (&json!("--lower $(touch x) #\u{200b}1"), &lower["headRefName"])
    );

    test_env.run_cli(&["send", "upper", "more"]).assert_exit_code(0);
    let commit = test_env.run_json(&["task", "pr", "upper"])["result"]["commit"].clone();
    assert!(text(&github.pull_requests()[1]["body"]).contains(text(&commit)));
    let head = text(&upper["headRefName"]);
    assert_eq!(
        test_env.run_shell(&format!("git -C ../remote.git rev-parse {head}")).trim(),
        commit
    );

    test_env.run_shell(&format!("git -C ../remote.git branch -f {head} main"));
    test_env.run_cli(&["send", "upper", "more"]).assert_exit_code(0);
    test_env
        .run_cli(&["task", "pr", "upper"])
        .assert_exit_code(1)
        .assert_stderr_contains("someone else has changed");
    test_env.run_cli(&["task", "clean", "lower"]).assert_exit_code(0);
    test_env.run_shell(&format!("git rev-parse {}", text(&lower["headRefName"])));
}

#[test]
fn pull_request_is_based_on_the_remote_and_failure_creates_an_inbox_item() {
    let (test_env, github) = set_up_repository();
    test_env.run_shell("touch private; git add .; git commit -qm unpushed");
    github.set_down(true);
    run_task_to_completion(&test_env, "a", "--pr");
    test_env
        .run_cli(&["task", "ls"])
        .assert_stdout_contains("no pull request")
        .assert_stdout_contains("the service is unavailable");

    github.set_down(false);
    test_env.run_cli(&["answer", &test_env.get_only_inbox_id(), "retry"]).assert_exit_code(0);
    let head = github.pull_requests()[0]["headRefName"].clone();
    assert_eq!(
        test_env.run_shell(&format!("git -C ../remote.git ls-tree --name-only {}", text(&head))),
        "notes\n"
    );
    assert_eq!(test_env.run_json(&["inbox"]), json!([]));
}

for_each_peer!(issue_text_is_no_command_and_attaches_no_file);

fn issue_text_is_no_command_and_attaches_no_file(peer: Peer) {
    let fixture = AgentFixture::new(peer, |_| |_: &_| Reply::Say("It is fine.".into()));
    fixture.write_file("../user/private.txt", "PRIVATE-CONTENT");
    fixture
        .run_shell("git -c user.name=A -c user.email=a@example.com commit -qm first --allow-empty");
    let body = format!("See @{} and @~/private.txt", fixture.path("../user/private.txt").display());
    let title = "/logout returns 500";
    let issue =
        json!([{ "number": 7, "title": title, "body": body, "url": "https://example.com/7" }]);
    fixture.write_file("../issues.json", issue.to_string());
    let options = ["--agent", peer.name(), "--allow-empty", "--no-login-check"];
    fixture
        .run_cli(&[&["task", "import", "../issues.json"], &options[..]].concat())
        .assert_exit_code(0);
    fixture.run_cli(&["await", "issue-7"]).assert_exit_code(0);
    assert!(fixture.has_model_received(title));
    assert!(!fixture.has_model_received("PRIVATE-CONTENT"));
}
