//! The parts of the HTTP API that the CLI does not use.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use midwatch_api::ops::List;
use midwatch_api::overview::ReadEvents;
use midwatch_api::page::PageRequest;
use midwatch_client::Client;
use midwatch_testkit::TestEnv;

use crate::{ScriptedSession, with_agent_script, with_agent_steps};

fn connect_client(env: &TestEnv) -> Client {
    Client::connect(&env.path("../home/run/daemon.sock")).unwrap()
}

#[test]
fn session_and_event_pages_are_contiguous() {
    let env = with_agent_steps("{ think = 'a' }, { say = 'b' }");
    (0..5).for_each(|_| drop(env.run_session(&[]).assert_exit_code(0)));
    let mut daemon = connect_client(&env);
    let mut list = |before, limit| {
        let page = daemon.call(&List { page: PageRequest { limit: Some(limit), before } }).unwrap();
        page.iter().map(|session| session.id).collect::<Vec<_>>()
    };
    let all = list(None, 9);
    assert_eq!([list(None, 2), list(Some(all[1]), 2), list(Some(all[3]), 2)].concat(), all);

    let (mut seqs, mut before) = (Vec::new(), None);
    while let page @ [first, ..] =
        &daemon.call(&ReadEvents { session: all[0], before, limit: 3 }).unwrap()[..]
    {
        seqs.splice(0..0, page.iter().map(|record| record.seq.0));
        before = Some(first.seq);
    }
    assert_eq!(
        seqs,
        (1..=env.run_json(&["status", "s"])["seq"].as_u64().unwrap()).collect::<Vec<_>>()
    );
}

#[test]
fn request_with_an_unknown_field_or_a_missing_directory_is_a_client_error() {
    let env = with_agent_script("");
    env.ensure_daemon();
    for (fields, cause) in
        [(r#""folder":"/","verfy":"false""#, "`verfy`"), (r#""folder":"/no/such""#, "/no/such")]
    {
        let body = format!(r#"{{"agent":"scripted","prompt":"hi",{fields}}}"#);
        let mut socket = UnixStream::connect(env.path("../home/run/daemon.sock")).unwrap();
        let length = body.len();
        write!(socket, "POST /v1/session.open HTTP/1.0\r\nContent-Length: {length}\r\n\r\n{body}")
            .unwrap();
        let reply = std::io::read_to_string(socket).unwrap();
        assert!(reply.starts_with("HTTP/1.0 400") && reply.contains(cause), "{reply}");
    }
}

#[test]
fn server_sent_events_resume_from_an_id_and_a_stalled_reader_does_not_block_the_turn() {
    let env =
        with_agent_steps("{ wait_for = 'gate' }, { stream = { chunks = 2000, text = '{n}' } }");
    let script = env.read_file("../script.toml").unwrap();
    // The output is far larger than the socket's buffers.
    env.write_file("../script.toml", script.replace("{n}", &"x".repeat(2000)));
    let id = env.run_session(&["--detach"]).assert_exit_code(0).stdout;
    let mut socket = UnixStream::connect(env.path("../home/run/daemon.sock")).unwrap();
    let query = format!("session={}&after=0", id.trim());
    write!(socket, "GET /v1/session.watch?{query} HTTP/1.0\r\nLast-Event-ID: 2\r\n\r\n").unwrap();

    env.write_file("gate", "");
    env.run_cli(&["await", "s"]).assert_exit_code(0);
    let last = env.run_json(&["status", "s"])["seq"].as_u64().unwrap();
    let lines = BufReader::new(socket).lines().map(Result::unwrap);
    let ids = lines.filter_map(|line| line.strip_prefix("id: ")?.parse::<u64>().ok());
    assert!(ids.take_while(|&id| id < last).eq(3..last));
}
