//! An end-to-end batch of tasks with a real agent, the real `gh` and default settings, except for
//! the timeout of a permission request.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use midwatch_scripted_model::{Conversation, Peer, Reply};
use midwatch_testkit::wait_until;
use serde_json::{Value, json};

use crate::fixture::AgentFixture;
use crate::github::{GitHub, REPOSITORY, text};

const NEVER_PASSES: u32 = 1;
const REQUESTS_PERMISSION: u32 = 2;
const CHANGES_NOTHING: u32 = 3;
const HITS_USAGE_LIMIT: u32 = 6;
const FAILS_FIRST: [u32; 3] = [4, 11, 17];

/// Returns the model script, which selects its behavior by issue number.
fn create_script() -> impl Fn(&Conversation) -> Reply + Send + Sync {
    let has_hit_limit = AtomicBool::new(false);
    move |conversation| {
        let Some((_, rest)) = conversation.text.split_once("PART-") else {
            return Reply::Say("OK".into());
        };
        let issue_number: u32 = rest.split(' ').next().unwrap().parse().unwrap();
        let write = |content: &str| Reply::Write {
            path: format!("part-{issue_number}").into(),
            content: content.into(),
        };
        let is_retry = conversation.text.contains("is wrong");
        let was_denied = conversation.prompt().contains("without it");
        match (issue_number, conversation.tool_results.len()) {
            (CHANGES_NOTHING, _) => Reply::Say("I cannot tell what is broken.".into()),
            (HITS_USAGE_LIMIT, 0) if !has_hit_limit.swap(true, Ordering::Relaxed) => {
                Reply::UsageLimit { resets_in: Duration::from_secs(2) }
            }
            (REQUESTS_PERMISSION, 0) if !was_denied => Reply::Run("touch /deployed".into()),
            (REQUESTS_PERMISSION, 1) if !was_denied => write("right\n"),
            (NEVER_PASSES, 0) => write("wrong\n"),
            (_, 0) if FAILS_FIRST.contains(&issue_number) && !is_retry => write("wrong\n"),
            (_, 0) => write("right\n"),
            _ => Reply::Say("It is mended. Closes #99.".into()),
        }
    }
}

#[test]
fn imported_issues_produce_draft_pull_requests_or_inbox_items() {
    let fixture = AgentFixture::new(Peer::Claude, |_| create_script()).with_own_login_shell();
    fixture.write_config_file("limits.answer = '1s'");
    fixture.write_file("test.sh", "! grep -ls wrong part-* | sed 's/$/ is wrong/' | grep .");
    let github = GitHub::serve(&fixture);
    // After the crash, the daemon gets the agent's credentials from the login shell.
    fixture.install_program(
        "login-shell",
        &format!("{}\nshift; exec sh \"$@\"", fixture.run_shell("export -p | grep -v OWNER")),
    );
    let import = "gh issue list --json number,title,body,url |
                  midwatch task import - --agent claude --verify 'sh test.sh' --pr";
    let ids = fixture.run_shell(import);
    assert_eq!(ids.lines().count(), 20);

    for opened in 1..=7 {
        wait_until("a pull request", || (github.pull_requests().len() >= opened).then_some(()));
    }
    fixture.ensure_daemon().kill();
    let deadline = Instant::now() + Duration::from_mins(15);
    for id in ids.lines() {
        let has_ended = |task: Value| {
            ["completed", "failed", "needs_attention"].contains(&text(&task["status"]))
        };
        while !has_ended(fixture.run_json(&["task", "show", id])) {
            assert!(Instant::now() < deadline, "{}", fixture.run_cli(&["task", "ls"]).stdout);
            fixture.run_cli(&["await", id, "--until", "done", "--timeout", "5s"]);
        }
    }

    let task_list = fixture
        .run_cli(&["task", "ls"])
        .assert_stdout_contains("18 proven, 1 failed, 1 waiting for you")
        .stdout;
    let line = |issue_number| {
        task_list.lines().find(|line| line.contains(&format!("Mend part {issue_number} "))).unwrap()
    };
    assert!(
        line(NEVER_PASSES).contains("after 3 attempts, `sh test.sh` exited with code 1"),
        "{task_list}"
    );
    assert!(
        line(CHANGES_NOTHING).contains("it changed nothing, and said: I cannot tell"),
        "{task_list}"
    );
    assert!(line(REQUESTS_PERMISSION).contains("1 denial"), "{task_list}");
    let needs: Vec<_> = fixture
        .run_json(&["inbox"])
        .as_array()
        .unwrap()
        .iter()
        .map(|item| item["need"].clone())
        .collect();
    assert_eq!(
        needs.iter().filter_map(Value::as_str).collect::<BTreeSet<_>>(),
        ["empty", "failed"].into()
    );

    let requests = github.pull_requests();
    assert_eq!(requests.len(), 18);
    for issue_number in
        (1..=20).filter(|issue_number| ![NEVER_PASSES, CHANGES_NOTHING].contains(issue_number))
    {
        let task = fixture.run_json(&["task", "show", &format!("issue-{issue_number}")]);
        let request =
            requests.iter().find(|request| request["url"] == task["pull_request"]["url"]).unwrap();
        assert_eq!((&request["draft"], &request["baseRefName"]), (&json!(true), &json!("main")));
        let (body, commit) = (text(&request["body"]), text(&task["result"]["commit"]));
        assert!(
            body.starts_with(&format!("Closes {REPOSITORY}/issues/{issue_number}\n")),
            "{body}"
        );
        assert!(
            body.contains(commit) && body.contains("```\nIt is mended. Closes #99.\n```"),
            "{body}"
        );
        let head = text(&request["headRefName"]);
        let pushed = fixture.run_shell(&format!(
            "cd ../remote.git; git rev-parse {head}; git show {head}:part-{issue_number}"
        ));
        assert_eq!(pushed, format!("{commit}\nright\n"));
        let turns = if FAILS_FIRST.contains(&issue_number) { 2 } else { 1 };
        assert_eq!(
            (&task["failures"], &task["spent"]["turns"]),
            (&json!(0), &json!(turns)),
            "{task:#}"
        );
    }
    let waiting_events = fixture.read_events(&format!("issue-{HITS_USAGE_LIMIT}"), "run.waiting");
    assert_eq!(waiting_events[0]["hold"]["cause"], "usage_limit");
    assert_eq!(fixture.run_shell("git status --porcelain; git log --format=%s"), "first\n");
    wait_until("every agent to end", || fixture.list_session_processes().is_empty().then_some(()));
}
