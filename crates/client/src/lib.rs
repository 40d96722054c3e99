//! A blocking HTTP client for the daemon's socket. A CLI call needs no async runtime.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::marker::PhantomData;
use std::os::unix::net::UnixStream;
use std::path::Path;

use serde::de::DeserializeOwned;
use ureq_proto::client::state::RecvBody;
use ureq_proto::client::{Call, RecvResponseResult, SendRequestResult};
use ureq_proto::http::{Request, header};

use midwatch_api::ops::Operation;
use midwatch_api::{Code, Context, Error, Result};

const STREAM_BUFFER_BYTES: usize = 64 * 1024;

/// One connection to the daemon. After it is lost, calls fail with [`Code::DaemonUnreachable`].
#[derive(Debug)]
pub struct Client {
    socket: UnixStream,
    /// Bytes that were received and are not yet decoded.
    received: Vec<u8>,
}

impl Client {
    /// Connects to the daemon's Unix socket at `socket`.
    pub fn connect(socket: &Path) -> io::Result<Self> {
        Ok(Self { socket: UnixStream::connect(socket)?, received: Vec::new() })
    }

    /// Sends `request`, and blocks until the reply or the daemon's error has been read.
    pub fn call<O: Operation>(&mut self, request: &O) -> Result<O::Reply> {
        let call = self.send_request(request)?;
        self.read_reply(call)
    }

    /// Calls an operation whose reply is a stream of lines.
    pub fn stream<O: Operation>(mut self, request: &O) -> Result<ReplyStream<O::Reply>> {
        let call = self.send_request(request)?;
        let body =
            BufReader::with_capacity(STREAM_BUFFER_BYTES, ResponseBody { client: self, call });
        Ok(ReplyStream { body, item: PhantomData })
    }

    fn send_request<O: Operation>(&mut self, request: &O) -> Result<Call<RecvBody>> {
        let body = serde_json::to_vec(request).context("encode the request")?;
        // The daemon closes the connection during an oversized request, which is indistinguishable
        // from a crash.
        midwatch_api::limits::REQUEST.check("the request", body.len())?;
        match self
            .exchange_headers(O::NAME, &body)
            .map_err(|cause| connection_lost_error(&*cause))?
        {
            (true, call) => Ok(call),
            (false, call) => Err(self.read_reply::<Error>(call)?),
        }
    }

    fn read_reply<T: DeserializeOwned>(&mut self, mut call: Call<RecvBody>) -> Result<T> {
        let mut body = Vec::new();
        let mut buffer = [0; 4096];
        while let length @ 1.. =
            self.read_body(&mut call, &mut buffer).map_err(|cause| connection_lost_error(&cause))?
        {
            body.extend_from_slice(&buffer[..length]);
        }
        decode_reply(&body)
    }

    /// Sends the request and reads the response headers. Returns whether the HTTP status is a
    /// success.
    fn exchange_headers(
        &mut self,
        name: &str,
        body: &[u8],
    ) -> Result<(bool, Call<RecvBody>), Box<dyn std::error::Error>> {
        let request = Request::post(format!("http://midwatch/v1/{name}"))
            .header(header::CONTENT_TYPE, "application/json")
            .header(header::CONTENT_LENGTH, body.len())
            .body(())?;
        let mut head = [0; 512];
        let mut call = Call::new(request)?.proceed();
        let length = call.write(&mut head)?;
        let Some(SendRequestResult::SendBody(mut call)) = call.proceed()? else {
            return Err("the request headers are too long".into());
        };
        call.consume_direct_write(body.len())?;
        self.socket.write_all(&[&head[..length], body].concat())?;

        let mut call = call.proceed().ok_or("the request body is incomplete")?;
        let response = loop {
            let (consumed, response) = call.try_response(&self.received, false)?;
            self.received.drain(..consumed);
            match response {
                Some(response) => break response,
                None => self.fill_buffer()?,
            }
        };
        match call.proceed() {
            Some(RecvResponseResult::RecvBody(call)) => Ok((response.status().is_success(), call)),
            _ => Err(format!("the response with status {} has no body", response.status()).into()),
        }
    }

    fn read_body(&mut self, call: &mut Call<RecvBody>, output: &mut [u8]) -> io::Result<usize> {
        while !call.can_proceed() {
            let (consumed, produced) =
                call.read(&self.received, output).map_err(io::Error::other)?;
            self.received.drain(..consumed);
            match (consumed, produced) {
                (0, 0) => self.fill_buffer()?,
                (_, 0) => {}
                _ => return Ok(produced),
            }
        }
        Ok(0)
    }

    fn fill_buffer(&mut self) -> io::Result<()> {
        let mut buffer = [0; 16 * 1024];
        match self.socket.read(&mut buffer)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            length => self.received.extend_from_slice(&buffer[..length]),
        }
        Ok(())
    }
}

struct ResponseBody {
    client: Client,
    call: Call<RecvBody>,
}

impl Read for ResponseBody {
    fn read(&mut self, output: &mut [u8]) -> io::Result<usize> {
        self.client.read_body(&mut self.call, output)
    }
}

/// A streamed reply. It ends with an error if the connection is lost.
pub struct ReplyStream<T> {
    body: BufReader<ResponseBody>,
    item: PhantomData<T>,
}

impl<T: DeserializeOwned> Iterator for ReplyStream<T> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Result<T>> {
        let mut line = Vec::new();
        match self.body.read_until(b'\n', &mut line) {
            Ok(0) => None,
            Ok(_) => {
                Some(serde_json::from_slice(&line).map_err(|cause| invalid_event_error(&cause)))
            }
            Err(cause) => Some(Err(connection_lost_error(&cause))),
        }
    }
}

fn decode_reply<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).context("read the daemon's reply").map_err(|error| {
        error.hint(
            "If Midwatch was upgraded, run `midwatch daemon restart`; running turns continue.",
        )
    })
}

/// The daemon forwards a session's log lines without parsing them, so corruption is detected here.
fn invalid_event_error(cause: &serde_json::Error) -> Error {
    Code::DamagedLog.with_message(format!("the log has a line that is not a valid event: {cause}")).hint(
        "`midwatch stop` repairs a session's log. After an upgrade, run `midwatch daemon restart`.",
    )
}

fn connection_lost_error(cause: &dyn std::error::Error) -> Error {
    Code::DaemonUnreachable.with_message(format!("lost the connection to the daemon: {cause}"))
}
