//! The `scripted` provider: an ACP agent that executes a [`Script`] instead of calling a model.

mod interpreter;
mod mcp;
mod script;
mod stdio;
mod tools;

use std::path::Path;

use midwatch_acp::schema::{
    AGENT_METHOD_NAMES as METHODS, AgentCapabilities, Error, InitializeResponse, NewSessionRequest,
    NewSessionResponse, SessionConfigOptionValue, SetSessionConfigOptionRequest,
    SetSessionConfigOptionResponse, SetSessionModeRequest,
};
use midwatch_acp::{Message, Payload, ProtocolVersion};
use midwatch_api::{Context, IdempotencyKey, Result};
use serde_json::{Value, json};

use crate::interpreter::Interpreter;
pub use crate::mcp::McpClient;
use crate::script::ReloadBehavior;
pub use crate::script::Script;
use crate::stdio::{Input, StdioTransport};

/// The text that a tool returns on success or on failure.
pub type ToolOutput = Result<String, String>;

/// Serves one client on stdio, until stdin is closed.
pub fn main(script: Option<&Path>) -> Result<()> {
    let script = script.map(Script::load).transpose()?.unwrap_or_default();
    let mut interpreter = Interpreter::new(script, StdioTransport::open());
    loop {
        match interpreter.transport.recv(None).context("write to the client")? {
            Input::Message(Message::Request { id, method, params }) => {
                let response = midwatch_acp::encode_response(
                    id,
                    handle_request(&mut interpreter, &method, &params),
                );
                interpreter.transport.send(&response).context("write to the client")?;
            }
            Input::Closed => return Ok(()),
            _ => {}
        }
    }
}

fn handle_request(
    interpreter: &mut Interpreter,
    method: &str,
    params: &Payload,
) -> Result<Value, Error> {
    let reload = interpreter.script.reload;
    Ok(if method == METHODS.initialize {
        let capabilities =
            AgentCapabilities::new().load_session(reload != ReloadBehavior::Unsupported);
        json!(InitializeResponse::new(ProtocolVersion::V1).agent_capabilities(capabilities))
    } else if method == METHODS.session_new {
        let request: NewSessionRequest = params.decode()?;
        interpreter.set_up_session(&request.cwd, request.mcp_servers)?;
        json!(NewSessionResponse::new(IdempotencyKey::random().to_string()))
    } else if method == METHODS.session_load && reload == ReloadBehavior::Works {
        interpreter.load_session(&params.decode()?)?;
        json!({})
    } else if method == METHODS.session_load {
        return Err(Error::resource_not_found(None));
    } else if method == METHODS.session_set_mode {
        interpreter.mode = params.decode::<SetSessionModeRequest>()?.mode_id.to_string();
        json!({})
    } else if method == METHODS.session_set_config_option {
        let request: SetSessionConfigOptionRequest = params.decode()?;
        let SessionConfigOptionValue::ValueId { value } = request.value else {
            return Err(Error::invalid_params());
        };
        interpreter.model = value.to_string();
        json!(SetSessionConfigOptionResponse::new(vec![]))
    } else if method == METHODS.session_prompt {
        json!(interpreter.handle_prompt(&params.decode()?)?)
    } else {
        return Err(Error::method_not_found());
    })
}
