//! A minimal HTTP client that gives a test full control over the request's headers.

use std::fmt::Write as _;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use crate::WAIT_TIMEOUT;

/// A builder for one plain HTTP request. Sending it panics if the connection fails.
pub struct HttpRequest {
    url: String,
    host: Option<String>,
    headers: String,
}

impl HttpRequest {
    /// Creates a request for `url`, which must start with `http://`.
    pub fn new(url: &str) -> Self {
        Self { url: url.to_owned(), host: None, headers: String::new() }
    }

    /// Adds a header. A `Host` header replaces the default, which is the URL's address.
    #[must_use]
    pub fn header(mut self, name: &str, value: &str) -> Self {
        if name == "Host" {
            self.host = Some(value.to_owned());
        } else {
            write!(self.headers, "{name}: {value}\r\n").unwrap();
        }
        self
    }

    /// Adds an `Authorization` header with the bearer `token`.
    #[must_use]
    pub fn bearer(self, token: &str) -> Self {
        self.header("Authorization", &format!("Bearer {token}"))
    }

    /// Sends the request as a `GET`.
    #[track_caller]
    pub fn get(self) -> HttpResponse {
        self.send("GET", "")
    }

    /// Sends the request as a `POST`, with `body` as its JSON content.
    #[track_caller]
    pub fn post(self, body: &(impl ToString + ?Sized)) -> HttpResponse {
        self.header("Content-Type", "application/json").send("POST", &body.to_string())
    }

    /// Uses HTTP/1.0, so that the response is not chunked and ends when the connection closes.
    #[track_caller]
    fn send(self, method: &str, body: &str) -> HttpResponse {
        let rest = self.url.strip_prefix("http://").unwrap();
        let (address, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (host, headers) = (self.host.as_deref().unwrap_or(address), self.headers);
        let mut stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        let length = body.len();
        let head = format!("{method} /{path} HTTP/1.0\r\nHost: {host}\r\nContent-Length: {length}");
        // A write can fail because the server may reject a request before reading all of it.
        let _ = stream.write_all(format!("{head}\r\n{headers}\r\n{body}").as_bytes());

        let mut body = BufReader::new(stream);
        let lines = body.by_ref().lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let status = head[0].split(' ').nth(1).unwrap().parse().unwrap();
        HttpResponse { status, head: head.join("\n"), body }
    }
}

/// A response whose head has been read, and whose body is read on demand.
pub struct HttpResponse {
    /// The HTTP status code.
    pub status: u16,
    /// The status line and the headers.
    pub head: String,
    body: BufReader<TcpStream>,
}

impl HttpResponse {
    /// Reads the body until the connection closes.
    pub fn text(mut self) -> String {
        let mut text = String::new();
        // If the server rejected the request without reading all of it, the connection ends with a
        // reset.
        let _ = self.body.read_to_string(&mut text);
        text
    }

    /// Reads the body and parses it as JSON. Panics if it is not JSON.
    #[track_caller]
    pub fn json(self) -> Value {
        let text = self.text();
        serde_json::from_str(&text).unwrap_or_else(|error| panic!("{error}: {text}"))
    }

    /// Returns the JSON data of each server-sent event, as it arrives.
    pub fn into_events(self) -> impl Iterator<Item = Value> {
        let lines = self.body.lines().map(Result::unwrap);
        lines.filter_map(|line| Some(serde_json::from_str(line.strip_prefix("data:")?).unwrap()))
    }
}
