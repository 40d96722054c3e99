//! Fuzzes the parsers of messages from agents and the daemon.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixListener;

use midwatch_acp::Message;
use midwatch_acp::schema::SessionNotification;
use midwatch_api::Code;
use midwatch_api::ops::Resolve;
use midwatch_api::overview::Node;
use midwatch_client::Client;
use midwatch_fuzz::Fuzzer;
use serde_json::Value;

#[test]
fn fuzzed_acp_messages_get_a_single_line_response_with_the_same_id() {
    let seeds = [
        r#"{"jsonrpc":"2.0","id":"a","method":"session/request_permission","params":{"a":[1]}}"#,
        r#"{"jsonrpc":"2.0","method":"session/update","params":{"sessionId":"c","update":{"sessionUpdate":"tool_call","toolCallId":"t","title":"ls"}}}"#,
        r#"{"jsonrpc":"2.0","id":7,"error":{"code":-32000,"message":"No key"}}"#,
    ];
    Fuzzer::new(&seeds, crate::JSON).fuzz_text(|line| {
        let id = match Message::parse(line) {
            None => return false,
            Some(Message::Notification { params, .. }) => {
                return params.decode::<SessionNotification>().is_ok();
            }
            Some(Message::Request { id, .. } | Message::Response { id, .. }) => id,
        };
        let reply = String::from_utf8(midwatch_acp::encode_response(id.clone(), Ok(line))).unwrap();
        assert_eq!(reply.find('\n'), Some(reply.len() - 1));
        let Some(Message::Response { id: echoed, result }) = Message::parse(&reply) else {
            panic!("{reply}")
        };
        assert_eq!((echoed, result.unwrap().decode::<Value>().unwrap()), (id, line.into()));
        true
    });
}

#[test]
fn fuzzed_markdown_has_bounded_depth_and_only_allowed_elements() {
    fn assert_nodes_allowed(nodes: &[Node], depth: usize) {
        const ALLOWED_TAGS: &str =
            "a blockquote br code del em h3 h4 hr li ol p pre span strong table td tr ul";
        for node in nodes {
            if let Node::Element { tag, href, children, .. } = node {
                assert!(
                    depth <= 24 && ALLOWED_TAGS.split(' ').any(|allowed| allowed == tag),
                    "{tag}"
                );
                let scheme = href.as_ref().map(|href| href.split_once("://").unwrap().0);
                assert!(matches!(scheme, None | Some("http" | "https")));
                assert_nodes_allowed(children, depth + 1);
            }
        }
    }
    let seed = "# A\n> 1. [x] *b* `c` ~~d~~\n>    - ![e](https://example.com) <b onclick=f>\n\n\
        | a | b |\n|---|---|\n| [g][h] | <javascript:i> |\n\n[h]: data:j\n```js\nk\n```\n";
    let words = "> ¦- ¦*¦**¦_¦[¦](¦)¦![¦<script>¦javascript:¦&#x6a;¦|¦`¦[ ] ¦\n\n¦    ";
    Fuzzer::new(&[seed], words).fuzz_text(|text| {
        assert_nodes_allowed(&midwatch_dashboard::markdown::parse(text), 0);
        true
    });
}

#[test]
fn fuzzed_http_responses_never_hang_the_client() {
    let directory = tempfile::tempdir_in("/tmp").unwrap();
    let socket = directory.path().join("socket");
    let listener = UnixListener::bind(&socket).unwrap();
    let seeds = [
        "HTTP/1.1 200 OK\r\ncontent-length: 36\r\n\r\n{\"id\":\"s_0123456789\",\"shadows\":true}",
        "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n6\r\n{\"id\":\r\n1f\r\n\
         \"s_0123456789\",\"shadows\":true}\n\r\n0\r\n\r\n",
        "HTTP/1.1 404 Not Found\r\ncontent-length: 35\r\n\r\n{\"code\":\"unknown_id\",\"message\":\"a\"}",
    ];
    let words =
        "\r\n¦100¦204¦301¦ffffffffffffffff¦;a=b¦connection: close\r\n¦location: /\r\n¦HTTP/1.0";
    Fuzzer::new(&seeds, words).fuzz_bytes(|reply| {
        let mut client = Client::connect(&socket).unwrap();
        let (mut server, _) = listener.accept().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                // The client may disconnect before it has read the full response.
                let _ = server.write_all(reply).and_then(|()| server.shutdown(Shutdown::Write));
                let _ = server.read_to_end(&mut Vec::new());
            });
            let call_result = client.call(&Resolve { target: "s".into(), directory: None });
            drop(client);
            call_result.err().is_none_or(|error| error.code == Code::UnknownId)
        })
    });
}
