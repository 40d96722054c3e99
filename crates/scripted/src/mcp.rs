//! A small blocking MCP client, for a server on a child's standard streams.

use std::io::{self, BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use midwatch_acp::schema::{Error, RequestId};
use midwatch_acp::{Message, Payload};
use midwatch_api::VERSION;
use serde_json::{Value, json};

use crate::ToolOutput;

const PROTOCOL_VERSION: &str = "2025-06-18";

/// A client of an MCP server that runs as a child process. Dropping the client kills the server.
#[derive(Debug)]
pub struct McpClient {
    server: Child,
    input: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
    request_count: i64,
}

impl McpClient {
    /// Spawns `server`, and completes the MCP handshake.
    pub fn start(server: &mut Command) -> io::Result<Self> {
        let mut server = server.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let pipes = server.stdin.take().zip(server.stdout.take());
        let (input, output) = pipes.ok_or_else(|| io::Error::other("the server has no pipes"))?;
        let output = BufReader::new(output).lines();
        let mut client = Self { server, input, output, request_count: 0 };
        let client_info = json!({ "name": "scripted", "version": VERSION });
        let params = json!({ "protocolVersion": PROTOCOL_VERSION, "capabilities": {}, "clientInfo": client_info });
        client.send_request("initialize", &params)?;
        client.read_result()?;
        let initialized =
            midwatch_acp::encode_notification("notifications/initialized", &json!({}));
        client.input.write_all(&initialized)?;
        Ok(client)
    }

    /// Returns the server's tool definitions.
    pub fn list_tools(&mut self) -> io::Result<Vec<Value>> {
        self.send_request("tools/list", &json!({}))?;
        Ok(serde_json::from_value(self.read_result()?["tools"].take())?)
    }

    /// Calls `tool`, and waits for its output.
    pub fn call_tool(&mut self, tool: &str, arguments: &Value) -> io::Result<ToolOutput> {
        self.start_call(tool, arguments)?;
        self.wait_for_output()
    }

    /// Sends a request, and returns its JSON-RPC error code, or `None` if it succeeds.
    pub fn get_error_code(&mut self, method: &str, params: &Value) -> io::Result<Option<i32>> {
        self.send_request(method, params)?;
        Ok(self.read_response()?.err().map(|error| error.code.into()))
    }

    /// Cancels the request that was sent `offset` requests before the latest one.
    pub fn cancel_request(&mut self, offset: i64) -> io::Result<()> {
        let request = json!({ "requestId": self.request_count - offset });
        self.input
            .write_all(&midwatch_acp::encode_notification("notifications/cancelled", &request))
    }

    /// Sends a tool call without waiting for its result.
    pub fn start_call(&mut self, tool: &str, arguments: &Value) -> io::Result<()> {
        self.send_request("tools/call", &json!({ "name": tool, "arguments": arguments }))
    }

    /// Waits for the next response, and returns it as a tool's output.
    pub fn wait_for_output(&mut self) -> io::Result<ToolOutput> {
        let result: Value = match self.read_response()? {
            Ok(result) => result.decode()?,
            Err(error) => return Ok(Err(error.message)),
        };
        let text = result["content"][0]["text"].as_str().unwrap_or_default().to_owned();
        Ok(if result["isError"] == true { Err(text) } else { Ok(text) })
    }

    fn send_request(&mut self, method: &str, params: &Value) -> io::Result<()> {
        self.request_count += 1;
        let id = RequestId::Number(self.request_count);
        self.input.write_all(&midwatch_acp::encode_request(id, method, params))
    }

    fn read_result(&mut self) -> io::Result<Value> {
        Ok(self.read_response()?.map_err(io::Error::other)?.decode()?)
    }

    fn read_response(&mut self) -> io::Result<Result<Payload, Error>> {
        for line in &mut self.output {
            if let Some(Message::Response { result, .. }) = Message::parse(&line?) {
                return Ok(result);
            }
        }
        Err(io::Error::other("the MCP server closed its output"))
    }
}

impl Drop for McpClient {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}
