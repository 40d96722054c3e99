//! The scripted agent's MCP connection, and the tool outputs that a script has saved.

use std::collections::BTreeMap;
use std::io;
use std::process::Command;
use std::sync::Arc;

use midwatch_acp::schema::{McpServer, McpServerStdio};
use parking_lot::Mutex;
use serde_json::Value;

use crate::{McpClient, ToolOutput};

#[derive(Default)]
pub(crate) struct McpTools {
    server: Option<McpServerStdio>,
    /// Started by the first call.
    client: Arc<Mutex<Option<McpClient>>>,
    saved_outputs: BTreeMap<String, Value>,
}

impl McpTools {
    pub fn new(servers: Vec<McpServer>) -> Self {
        let server = servers.into_iter().find_map(|server| match server {
            McpServer::Stdio(server) => Some(server),
            _ => None,
        });
        Self { server, ..Self::default() }
    }

    /// Returns a closure that calls `tool`, and can run on any thread.
    pub fn prepare_call(
        &self,
        tool: String,
        mut arguments: Value,
    ) -> impl FnOnce() -> io::Result<ToolOutput> + use<> {
        self.expand_json_placeholders(&mut arguments);
        let (server, client) = (self.server.clone(), self.client.clone());
        move || {
            let mut client = client.lock();
            let client = match (&mut *client, server) {
                (Some(client), _) => client,
                (slot, Some(McpServerStdio { command, args, env, .. })) => {
                    let variables = env.into_iter().map(|variable| (variable.name, variable.value));
                    slot.insert(McpClient::start(Command::new(command).args(args).envs(variables))?)
                }
                (None, None) => return Ok(Err("this session has no tools".into())),
            };
            client.call_tool(&tool, &arguments)
        }
    }

    pub fn save_output(&mut self, name: String, output: &str) {
        self.saved_outputs.insert(name, serde_json::from_str(output).unwrap_or_default());
    }

    /// Replaces each `{NAME/POINTER}` with the value at that JSON pointer in the output saved as
    /// NAME.
    pub fn expand_placeholders(&self, text: &str) -> String {
        let expand = |segment: &str| {
            let (path, rest) = segment.split_once('}')?;
            let (name, pointer) = path.split_at(path.find('/').unwrap_or(path.len()));
            let value = self.saved_outputs.get(name)?.pointer(pointer)?;
            Some(value.as_str().map_or_else(|| value.to_string(), Into::into) + rest)
        };
        let mut segments = text.split('{');
        let start = segments.next().unwrap_or_default().to_owned();
        segments.fold(start, |text, segment| {
            text + &expand(segment).unwrap_or_else(|| format!("{{{segment}"))
        })
    }

    fn expand_json_placeholders(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.expand_placeholders(text),
            Value::Array(items) => {
                for item in items {
                    self.expand_json_placeholders(item);
                }
            }
            Value::Object(fields) => {
                fields.values_mut().for_each(|field| self.expand_json_placeholders(field));
            }
            _ => {}
        }
    }
}
