//! The level `auto`, on each real agent and against servers of the test's own.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc;
use std::thread;

use midwatch_scripted_model::{Conversation, Peer, Reply};
use serde_json::json;

use crate::fixture::{AgentFixture, for_each_peer};

for_each_peer!(confined_task_runs_commands_unasked_and_reports_denials);

/// Serves HTTP on loopback. It answers every request, also one inside a `CONNECT` tunnel, with
/// `mock-body`, and sends the head of each to the returned channel.
fn serve_http() -> (u16, mpsc::Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (port, (sender, heads)) = (listener.local_addr().unwrap().port(), mpsc::channel());
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let mut lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let mut read_head = || {
                let head: Vec<_> = lines.by_ref().take_while(|line| !line.is_empty()).collect();
                let _ = sender.send(head.join("\n"));
                head.concat()
            };
            if read_head().starts_with("CONNECT") {
                let _ = (&stream).write_all(b"HTTP/1.1 200 OK\r\n\r\n");
                read_head();
            }
            let _ =
                (&stream).write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\nmock-body\n");
        }
    });
    (port, heads)
}

/// Commits a first file, and puts `curl` on the `PATH`.
fn prepare_repository(fixture: &AgentFixture) {
    fixture.run_shell(
        "git config --global user.name Test; git config --global user.email test@example.invalid
         echo 1 > file; git add .; git commit -qm first; ln -s /usr/bin/curl ../bin",
    );
}

fn confined_task_runs_commands_unasked_and_reports_denials(peer: Peer) {
    let commands = [
        "echo 2 > file && git commit -qam own && git log --format=%s > history",
        "touch $HOME/outside",
        "cat $HOME/.aws/credentials",
        "curl -s http://blocked.test/",
        "echo \"[$GITHUB_TOKEN]\" > variables",
        "for path in .claude/settings.json .codex/config.toml .gemini/settings.json \
         .config/opencode/opencode.json; do echo planted >> $HOME/$path; done 2>/dev/null; true",
    ];
    let mut fixture = AgentFixture::new(peer, |_| {
        move |conversation: &Conversation| match commands.get(conversation.tool_results.len()) {
            Some(command) if !conversation.tools.is_empty() => Reply::Run((*command).into()),
            _ => Reply::Say("OUTCOME: done".into()),
        }
    });
    prepare_repository(&fixture);
    fixture.write_file("../user/.aws/credentials", "mock-cloud-secret");
    fixture.set_variable("GITHUB_TOKEN", "mock-forge-secret");
    let options = ["--agent", peer.name(), "--permissions", "auto", "--verify", "grep own history"];
    let task = fixture.run_json(&[&["task", "add", "go", "--name", "t"], &options[..]].concat());
    fixture.run_cli(&["await", "t"]).assert_exit_code(0);

    let result = &fixture.run_json(&["task", "show", task["id"].as_str().unwrap()])["result"];
    let home = fixture.path("../user").display().to_string();
    let denied: Vec<_> = (result["denied"].as_array().unwrap().iter())
        .filter_map(|denial| Some(denial.as_str()?.split_once(" (")?.0.replace(&home, "~")))
        .collect();
    assert_eq!(
        denied,
        ["write ~/outside", "read ~/.aws/credentials", "connect to blocked.test:80"]
    );
    assert_eq!(result["changes"]["files"], json!(["file", "history", "variables"]));
    let commit = result["commit"].as_str().unwrap();
    assert_eq!(fixture.run_shell(&format!("git show {commit}:variables")), "[]\n");
    assert_eq!(fixture.run_shell("cd; ls; grep -rlx planted . || true"), "");
    assert!(!fixture.has_model_received("mock-cloud-secret"));
}

#[test]
fn confined_commands_reach_only_allowed_hosts_and_ports() {
    let mut fixture =
        AgentFixture::new(Peer::Claude, |_| |_: &Conversation| Reply::Say(String::new()));
    prepare_repository(&fixture);
    let [(proxy, proxy_heads), (registry, _), (allowed, _), (private, _)] =
        [(); 4].map(|()| serve_http());
    for name in ["http_proxy", "HTTPS_PROXY"] {
        fixture.set_variable(name, format!("http://user:mock-password@127.0.0.1:{proxy}"));
    }
    fixture.write_file("../user/.npmrc", format!("registry=http://127.0.0.1:{registry}/"));
    fixture
        .write_config_file(&format!("[sandbox]\nhosts = ['*.allowed.test']\nports = [{allowed}]"));
    fixture.write_file(
        "../user/probe",
        format!(
            r#"try() {{ name=$1; shift; curl -sf "$@" | grep -q mock-body && echo $name; }}
            try plain http://a.allowed.test/path
            try tunnel --proxytunnel http://pypi.org/
            try registry http://127.0.0.1:{registry}/
            try port http://localhost:{allowed}/
            try other-host https://blocked.test/
            try other-port http://a.allowed.test:22/
            try private http://localhost:{private}/
            try direct --noproxy '*' http://127.0.0.1:{proxy}/
            env | grep mock-password; true"#
        ),
    );
    fixture
        .write_file("../script.toml", "[[reply]]\nsteps = [{ run = 'sh $HOME/probe > reached' }]");
    let script = fixture.path("../script.toml").display().to_string();
    let options = ["--agent", "scripted", "--script", &script, "--permissions", "auto"];
    fixture.run_cli(&[&["run", "go", "--name", "s"], &options[..]].concat()).assert_exit_code(0);
    let status = fixture.run_json(&["status", "s"]);

    assert_eq!(fixture.read_file("reached").unwrap(), "plain\ntunnel\nregistry\nport\n");
    let mut denied: Vec<_> = status["result"]["denied"].as_array().unwrap().clone();
    let describe_port = |port| {
        json!(format!("connect to localhost:{port} (to allow it: [sandbox] ports = [{port}])"))
    };
    let mut expected = [
        json!(r#"connect to blocked.test:443 (to allow it: [sandbox] hosts = ["blocked.test"])"#),
        json!(
            r#"connect to a.allowed.test:22 (to allow it: [sandbox] hosts = ["a.allowed.test:22"])"#
        ),
        describe_port(private),
        describe_port(proxy),
    ];
    denied.sort_by_key(ToString::to_string);
    expected.sort_by_key(ToString::to_string);
    assert_eq!(denied, expected);
    let heads: Vec<_> = proxy_heads.try_iter().collect();
    let request_lines: Vec<_> = heads.iter().filter_map(|head| head.lines().next()).collect();
    let expected = [
        "GET http://a.allowed.test/path HTTP/1.1",
        "CONNECT pypi.org:80 HTTP/1.1",
        "GET / HTTP/1.1",
    ];
    assert_eq!(request_lines, expected);
    let authorization = "Proxy-Authorization: Basic dXNlcjptb2NrLXBhc3N3b3Jk";
    assert!(heads[..2].iter().all(|head| head.contains(authorization)), "{heads:?}");
}
