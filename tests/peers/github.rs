//! A mock of the subset of GitHub's API that the real `gh` needs for a pull request.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::{env, thread};

use midwatch_testkit::TestEnv;
use serde_json::{Value, json};

pub const REPOSITORY: &str = "http://github.localhost/acme/app";

#[derive(Default)]
struct State {
    /// Each pull request: its creation input, with its current body.
    requests: Vec<Value>,
    /// How many of the next creations succeed, and are then reported as failed.
    lost_replies: u32,
    is_down: bool,
}

#[derive(Clone, Default)]
pub struct GitHub(Arc<Mutex<State>>);

impl GitHub {
    /// Starts the mock, installs a `gh` wrapper that calls it in `test_env`, and adds a bare `origin`
    /// remote.
    pub fn serve(test_env: &TestEnv) -> Self {
        let (github, listener) = (Self::default(), TcpListener::bind("127.0.0.1:0").unwrap());
        // `gh` uses plain HTTP for `github.localhost`, and `HTTP_PROXY` selects the port.
        let (address, peers) =
            (listener.local_addr().unwrap(), env::var("MIDWATCH_PEERS").unwrap());
        let settings = format!(
            "GH_HOST=github.localhost GH_REPO=acme/app GH_TOKEN=dummy GH_TELEMETRY=0 HTTP_PROXY=http://{address}"
        );
        test_env.install_program("gh", &format!(r#"{settings} exec {peers}/gh/bin/gh "$@""#));
        test_env.run_shell(
            "git config --global user.name User && git config --global user.email user@example.com
             git checkout -qb main && git add . && git commit -q --allow-empty -m first
             git clone -q --bare . ../remote.git && git remote add origin $PWD/../remote.git",
        );
        let server = github.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let server = server.clone();
                thread::spawn(move || server.handle_connection(&stream));
            }
        });
        github
    }

    pub fn pull_requests(&self) -> Vec<Value> {
        self.0.lock().unwrap().requests.clone()
    }

    pub fn lose_next_reply(&self) {
        self.0.lock().unwrap().lost_replies += 1;
    }

    pub fn set_down(&self, is_down: bool) {
        self.0.lock().unwrap().is_down = is_down;
    }

    /// Serves one HTTP request. Returns `None` if `gh` disconnected early.
    fn handle_connection(&self, mut stream: &TcpStream) -> Option<()> {
        let mut reader = BufReader::new(stream);
        let head =
            reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let head: Vec<_> = head.map(|line| line.to_lowercase()).collect();
        let length =
            head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length?];
        reader.read_exact(&mut body).ok()?;
        let reply = match self.handle_query(&serde_json::from_slice(&body).unwrap()) {
            Ok(data) => json!({ "data": data }),
            Err(message) => json!({ "errors": [{ "message": message }] }),
        };
        write!(stream, "HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n{reply}").ok()
    }

    fn handle_query(&self, request: &Value) -> Result<Value, String> {
        let mut state = self.0.lock().unwrap();
        let (query, variables) = (request["query"].as_str().unwrap(), &request["variables"]);
        let on_branch = |state: &State, head: &Value| {
            let found = state.requests.iter().filter(|request| request["headRefName"] == *head);
            found.cloned().collect::<Vec<_>>()
        };
        let mut words = query.split(|character: char| !character.is_alphanumeric());
        words.find(|word| ["query", "mutation"].contains(word));
        Ok(match words.next().unwrap() {
            _ if state.is_down => return Err("the service is unavailable".into()),
            "RepositoryInfo" => json!({ "repository": {
                "id": "R_1", "name": "app", "owner": { "login": "acme" }, "hasIssuesEnabled": true,
                "viewerPermission": "WRITE", "defaultBranchRef": { "name": "main" },
            }}),
            "IssueList" => json!({ "repository": { "hasIssuesEnabled": true, "issues": {
                "totalCount": 20, "nodes": (1..=20).map(build_issue).collect::<Vec<_>>(),
            }}}),
            "PullRequestForBranch" => json!({ "repository": {
                "pullRequests": { "nodes": on_branch(&state, &variables["headRefName"]) },
                "defaultBranchRef": { "name": "main" },
            }}),
            "PullRequestByNumber" => {
                let found = state
                    .requests
                    .iter()
                    .find(|request| request["number"] == variables["pr_number"]);
                json!({ "repository": { "pullRequest": found } })
            }
            "PullRequestProjectItems" => json!({ "repository": { "pullRequest": null } }),
            "PullRequestCreate" => {
                let (mut new, number) = (variables["input"].clone(), state.requests.len() + 1);
                if !on_branch(&state, &new["headRefName"]).is_empty() {
                    return Err("A pull request already exists for this branch.".into());
                }
                let (id, url) = (format!("PR_{number}"), format!("{REPOSITORY}/pull/{number}"));
                (new["id"], new["url"]) = (json!(id), json!(url));
                (new["number"], new["state"]) = (json!(number), json!("OPEN"));
                state.requests.push(new);
                if let Some(remaining) = state.lost_replies.checked_sub(1) {
                    state.lost_replies = remaining;
                    return Err("the request timed out".into());
                }
                json!({ "createPullRequest": { "pullRequest": { "id": id, "url": url } } })
            }
            "PullRequestUpdate" => {
                let input = &variables["input"];
                let found = state
                    .requests
                    .iter_mut()
                    .find(|request| request["id"] == input["pullRequestId"]);
                found.unwrap()["body"] = input["body"].clone();
                json!({ "updatePullRequest": { "__typename": "UpdatePullRequestPayload" } })
            }
            other => return Err(format!("the mock does not implement {other}: {query}")),
        })
    }
}

fn build_issue(number: u32) -> Value {
    json!({
        "number": number,
        "title": format!("Mend part {number}"),
        "body": format!("PART-{number} is broken.\n\nverify: true"),
        "url": format!("{REPOSITORY}/issues/{number}"),
    })
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}
