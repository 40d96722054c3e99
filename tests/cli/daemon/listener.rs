//! The daemon's TCP port.

use midwatch_testkit::{HttpRequest, TestEnv, wait_until};

use crate::{ScriptedSession, create_env, with_agent_steps};

/// Starts the daemon on a free loopback port. Returns the URL and the generated token, which is
/// empty if `MIDWATCH_TOKEN` is set.
pub fn start_listener(env: &TestEnv) -> (String, String) {
    let started = env.run_json(&["daemon", "start", "--listen", "127.0.0.1:0"]);
    ["url", "token"].map(|field| started[field].as_str().unwrap_or_default().to_owned()).into()
}

fn build_status_request(url: &str) -> HttpRequest {
    HttpRequest::new(&format!("{url}/v1/daemon.status"))
}

#[test]
fn listener_rejects_a_missing_or_wrong_token_and_a_foreign_host_or_origin() {
    let env = create_env();
    assert!(env.run_json(&["daemon", "start"]).get("url").is_none());
    let (url, token) = start_listener(&env);
    assert_eq!(env.run_json(&["daemon", "status"])["url"], url);
    assert_eq!(HttpRequest::new(&format!("{url}/healthz")).get().status, 200);
    assert_eq!(build_status_request(&url).bearer(&token).post("{}").json()["url"], url);

    for request in [
        build_status_request(&url),
        build_status_request(&url).bearer("wrong"),
        HttpRequest::new(&format!("{url}/v1/x")),
    ] {
        let response = request.post("{}");
        assert_eq!((response.status, &response.json()["code"]), (401, &"unauthorized".into()));
    }
    for (name, value) in [("Host", "other.example"), ("Origin", "https://other.example")] {
        assert_eq!(
            build_status_request(&url).bearer(&token).header(name, value).post("{}").status,
            403
        );
    }
}

#[test]
fn listener_port_and_token_survive_a_crash_and_a_restart_but_not_a_stop() {
    let env = create_env();
    let (url, token) = start_listener(&env);
    let first = env.ensure_daemon();
    first.kill();
    wait_until("a new daemon", || (env.ensure_daemon() != first).then_some(()));
    assert_eq!(env.run_json(&["daemon", "restart"])["url"], url);
    assert_eq!(build_status_request(&url).bearer(&token).post("{}").status, 200);

    env.run_cli(&["daemon", "stop"]).assert_exit_code(0);
    assert!(env.run_json(&["daemon", "start"]).get("url").is_none());
    assert_eq!(build_status_request(&start_listener(&env).0).bearer(&token).post("{}").status, 401);
}

#[test]
fn user_supplied_token_is_not_stored_printed_or_inherited_by_an_agent() {
    let mut env = with_agent_steps("{ run = 'env > seen' }");
    env.set_variable("MIDWATCH_TOKEN", "of-my-own-choice");
    let (url, printed) = start_listener(&env);
    assert_eq!(printed, "");
    assert_eq!(build_status_request(&url).bearer("of-my-own-choice").post("{}").status, 200);
    env.run_session(&["--permissions", "approve-all"]).assert_exit_code(0);
    assert_eq!(env.run_shell("grep -rl of-my-own-choice seen ../home || true"), "");
}

#[test]
fn non_loopback_listener_requires_tls_or_a_proxy_and_a_public_url() {
    let env = create_env();
    let (url, token) = start_listener(&env);
    let start =
        |options: &[&str]| env.run_cli(&[&["daemon", "start", "--listen"], options].concat());
    start(&["0.0.0.0:0"])
        .assert_exit_code(2)
        .assert_stderr_contains("in the clear")
        .assert_stderr_contains("--behind-proxy");
    start(&["0.0.0.0:0", "--behind-proxy"])
        .assert_exit_code(2)
        .assert_stderr_contains("--public-url");
    start(&["127.0.0.1:0", "--public-url", "agents"])
        .assert_exit_code(2)
        .assert_stderr_contains("not an http");
    start(&["7410"]).assert_exit_code(2).assert_stderr_contains("such as 127.0.0.1:7410");
    assert_eq!(build_status_request(&url).bearer(&token).post("{}").status, 200);
}
