//! The official A2A clients against workers, and the real agents in the sandbox.

use std::env;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use midwatch_scripted_model::{Peer, Reply};
use midwatch_testkit::{RunningCommand, TestEnv};
use serde_json::json;

use crate::fixture::{AgentFixture, create_action_script, for_each_peer};

for_each_peer!(sandboxed_agent_writes_only_inside_the_sandbox);

fn get_peer_path(path: &str) -> PathBuf {
    Path::new(&env::var_os("MIDWATCH_PEERS").expect("use tests/peers/run")).join(path)
}

#[test]
fn python_a2a_client_creates_prompts_and_stops_a_worker() {
    check_client("python/a2a/bin/python", "client.py", include_str!("a2a/client.py"));
}

#[test]
fn javascript_a2a_client_creates_prompts_and_stops_a_worker() {
    check_client("bin/node", "client.mjs", include_str!("a2a/client.mjs"));
}

#[test]
#[cfg(feature = "tls")]
fn tcp_listener_serves_tls_that_openssl_verifies() {
    let test_env = TestEnv::new(env!("CARGO_BIN_EXE_midwatch"));
    test_env.install_program("openssl", r#"exec /usr/bin/openssl "$@""#);
    test_env.run_shell("openssl req -x509 -newkey ed25519 -nodes -keyout key -out chain -subj /CN=test -addext subjectAltName=IP:127.0.0.1");
    let start = |key| {
        test_env.run_cli(&[
            "daemon",
            "start",
            "--json",
            "--listen",
            "127.0.0.1:0",
            "--tls-cert",
            "chain",
            "--tls-key",
            key,
        ])
    };
    start("chain").assert_exit_code(1).assert_stdout_contains("cannot serve TLS with");
    let url = start("key").assert_exit_code(0).parse_json()["url"].clone();
    let address = url.as_str().unwrap().strip_prefix("https://").unwrap();
    // A connection that never starts the TLS handshake must not block others.
    let _silent = std::net::TcpStream::connect(address).unwrap();
    let reply = test_env.run_shell(&format!(
        r"printf 'GET /.well-known/agent-card.json HTTP/1.0\r\nHost: {address}\r\n\r\n' |
          openssl s_client -quiet -verify_return_error -verify_ip 127.0.0.1 -CAfile chain -connect {address}"
    ));
    assert!(reply.contains(&format!("https://{address}/a2a")), "{reply}");
}

fn check_client(interpreter: &str, file: &str, source: &str) {
    let test_env = TestEnv::new(env!("CARGO_BIN_EXE_midwatch"));
    test_env.write_file(
        "../script.toml",
        "[[reply]]\nwhen = 'ask'\nsteps = [{ run = 'touch x' }, { say = 'ran' }]",
    );
    let script = test_env.path("../script.toml");
    test_env.write_config_file(&format!(
        "providers.scripted.command = ['midwatch', 'scripted-agent', '{}']",
        script.display()
    ));
    test_env.write_file(file, source);
    symlink(get_peer_path("a2a/node_modules"), test_env.path("node_modules")).unwrap();
    test_env.install_program(
        "client",
        &format!(r#"exec '{}' {file} "$@""#, get_peer_path(interpreter).display()),
    );

    let daemon = test_env.run_json(&["daemon", "start", "--listen", "127.0.0.1:0"]);
    let mut client = test_env.build_command("client", &[daemon["url"].as_str().unwrap()]);
    client.env("CONTROLLER_TOKEN", daemon["token"].as_str().unwrap());
    let expected = json!({
        "listed": ["from a client"],
        "blocking": ["COMPLETED", "hello"],
        "asked": ["INPUT_REQUIRED", "touch x"],
        "answered": ["COMPLETED", "ran"],
        "subscribed": ["INPUT_REQUIRED", "CANCELED"],
        "tasks": ["CANCELED", "COMPLETED", "COMPLETED"],
        "stopped": "stopped",
    });
    assert_eq!(
        RunningCommand::spawn(&mut client).wait_for_exit().assert_exit_code(0).parse_json(),
        expected
    );
    assert_eq!(test_env.run_json(&["worker", "ls"]), json!({ "workers": [] }));
}

fn sandboxed_agent_writes_only_inside_the_sandbox(peer: Peer) {
    let fixture = AgentFixture::new(peer, |test_env| {
        let resolve_path = |path| test_env.path(path).display().to_string();
        let command = format!(
            "touch {}; cat {} > key; touch ran",
            resolve_path("../user/outside"),
            resolve_path("../home/daemon.key")
        );
        create_action_script(vec![
            ("first edit", Reply::Write { path: test_env.path("edited"), content: "1\n".into() }),
            ("then run", Reply::Run(command)),
        ])
    });
    fixture.write_config_file("limits.idle = '1ms'");
    fixture
        .run_session("first edit", &["--sandbox", "--verify", "test -e edited"])
        .assert_exit_code(0);
    // A reload shows that the agent could save its state.
    fixture.wait_until_parked("s");
    fixture
        .run_cli(&["send", "s", "go on"])
        .assert_exit_code(0)
        .assert_stderr_contains("conversation reloaded");
    fixture.stop_session();

    fixture
        .run_session("then run", &["--sandbox", "--permissions", "approve-all"])
        .assert_exit_code(0);
    assert!(fixture.path("ran").exists() && !fixture.path("../user/outside").exists());
    assert_eq!(std::fs::read(fixture.path("key")).unwrap(), b"");
    fixture.stop_session();
}
