//! The head of a request to the proxy.

use std::io::{self, BufRead, Read};

use url::{Position, Url};

use super::upstream::UpstreamProxy;
use crate::Endpoint;

const MAX_HEAD_BYTES: u64 = 64 * 1024;
const MAX_HEADERS: usize = 128;

/// The headers that are not passed on. `Host` must agree with the URL that was authorized.
const REPLACED_HEADERS: [&str; 5] =
    ["connection", "host", "keep-alive", "proxy-authorization", "proxy-connection"];

/// What a client asks of the proxy.
pub(super) struct ProxyRequest {
    pub endpoint: Endpoint,
    pub kind: RequestKind,
}

pub(super) enum RequestKind {
    /// `CONNECT`.
    Tunnel,
    /// A plain HTTP request with an absolute URL.
    Forward {
        method: String,
        url: Url,
        /// The header lines to pass on.
        headers: Vec<u8>,
        /// `None` if the body is chunked, or its length is ambiguous.
        body_length: Option<u64>,
    },
}

impl ProxyRequest {
    /// Reads a request's head from `input`. Returns `None` if it is malformed.
    pub fn read(input: &mut impl BufRead) -> io::Result<Option<Self>> {
        read_head(input).map(|head| Self::parse(&head))
    }

    fn parse(head: &[u8]) -> Option<Self> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        request.parse(head).ok().filter(httparse::Status::is_complete)?;
        let (method, target) = (request.method?, request.path?);
        if method == "CONNECT" {
            let endpoint = Endpoint::from_authority(target)?;
            return Some(Self { endpoint, kind: RequestKind::Tunnel });
        }
        let url = Url::parse(target).ok().filter(|url| url.scheme() == "http")?;
        let list_values = |name: &str| -> Vec<_> {
            let named =
                request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
            named.map(|header| header.value).collect()
        };
        let body_length = match list_values("content-length")[..] {
            _ if !list_values("transfer-encoding").is_empty() => None,
            [] => Some(0),
            [length] if length.iter().all(u8::is_ascii_digit) => {
                str::from_utf8(length).ok()?.parse().ok()
            }
            _ => None,
        };
        let headers = request
            .headers
            .iter()
            .filter(|header| !REPLACED_HEADERS.contains(&&*header.name.to_ascii_lowercase()))
            .flat_map(|header| [header.name.as_bytes(), b": ", header.value, b"\r\n"].concat())
            .collect();
        let endpoint = Endpoint::from_url(url.as_str())?;
        let kind = RequestKind::Forward { method: method.to_owned(), url, headers, body_length };
        Some(Self { endpoint, kind })
    }

    /// Returns the head to send to `upstream` or, if there is none, to the server.
    pub fn encode_head(&self, upstream: Option<&UpstreamProxy>) -> Vec<u8> {
        let authorization = upstream.map_or("", |upstream| &upstream.authorization_header);
        let RequestKind::Forward { method, url, headers, .. } = &self.kind else {
            let endpoint = &self.endpoint;
            return format!(
                "CONNECT {endpoint} HTTP/1.1\r\nHost: {endpoint}\r\n{authorization}\r\n"
            )
            .into_bytes();
        };
        let host = &url[Position::BeforeHost..Position::AfterPort];
        let origin = upstream.map_or_default(|_| format!("http://{host}"));
        let path = &url[Position::BeforePath..Position::AfterQuery];
        // A client could otherwise reuse the connection for a request to another host.
        let start = format!(
            "{method} {origin}{path} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n{authorization}"
        );
        [start.as_bytes(), headers, b"\r\n"].concat()
    }
}

/// Reads up to and including the first empty line, or until the stream or the size limit ends.
pub(super) fn read_head(input: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let (mut input, mut head) = (input.take(MAX_HEAD_BYTES), Vec::new());
    while input.read_until(b'\n', &mut head)? > 0
        && !head.ends_with(b"\n\r\n")
        && !head.ends_with(b"\n\n")
    {}
    Ok(head)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_request(text: &str) -> Option<ProxyRequest> {
        ProxyRequest::read(&mut text.as_bytes()).unwrap()
    }

    #[test]
    fn forwarded_request_names_only_the_authorized_host() {
        let request = read_request(
            "GET http://b.test@a.test:81/c?d HTTP/1.1\r\nHost: b.test\r\nAccept: */*\r\n\
             Proxy-Connection: keep-alive\r\n\r\nbody",
        )
        .unwrap();
        assert_eq!(request.endpoint.to_string(), "a.test:81");
        assert_eq!(
            String::from_utf8(request.encode_head(None)).unwrap(),
            "GET /c?d HTTP/1.1\r\nHost: a.test:81\r\nConnection: close\r\nAccept: */*\r\n\r\n"
        );
    }

    #[test]
    fn body_has_a_length_only_if_it_is_unambiguous() {
        for (headers, expected) in [
            ("", Some(0)),
            ("Content-Length: 5\r\n", Some(5)),
            ("Content-Length: +5\r\n", None),
            ("Content-Length: 5\r\nContent-Length: 0\r\n", None),
            ("Content-Length: 5\r\nTransfer-Encoding: chunked\r\n", None),
        ] {
            let request = read_request(&format!("PUT http://a.test HTTP/1.1\r\n{headers}\r\n"));
            let RequestKind::Forward { body_length, .. } = request.unwrap().kind else { panic!() };
            assert_eq!(body_length, expected, "{headers}");
        }
    }

    #[test]
    fn malformed_request_is_rejected() {
        let oversized = format!("CONNECT a.test:1 HTTP/1.1\r\nA: {}\r\n\r\n", "a".repeat(70_000));
        for text in [
            "",
            "GET / HTTP/1.1\r\n\r\n",
            "GET ftp://a.test HTTP/1.1\r\n\r\n",
            "CONNECT a.test HTTP/1.1\r\n\r\n",
            "CONNECT a.test:1 HTTP/1.1\r\n",
            "CONNECT b.test%00.a.test:1 HTTP/1.1\r\n\r\n",
            &oversized,
        ] {
            assert!(read_request(text).is_none(), "{text:.50}");
        }
    }
}
