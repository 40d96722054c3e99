//! Operations as tools for agents.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::ops::{Environment, operations};
use crate::{IdempotencyKey, Result};

/// The name of the MCP server, as agents see it.
pub const MCP_SERVER_NAME: &str = "midwatch";

operations! {
    "tool.list": ListTools => Vec<Tool>, Anyone;
    "tool.call": CallTool => Box<RawValue>, Anyone;
}

/// The reply or the error of a tool's operation.
pub type ToolResult = Result<Box<RawValue>>;

/// Lists the tools that the caller may use.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ListTools {}

/// The definition of a tool.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Tool {
    /// The tool's name.
    pub name: String,
    /// The description that is shown to the model.
    pub description: String,
    /// The JSON Schema of the tool's arguments.
    #[serde(rename = "input")]
    pub input_schema: Map<String, Value>,
    /// What the tool can change.
    pub effect: ToolEffect,
}

/// What a tool can change. Clients use it to decide whether to ask for approval.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ToolEffect {
    Reads,
    /// The tool acts within permissions that the user has already granted.
    Bounded,
    /// The tool acts with the user's full permissions.
    Unbounded,
}

/// Calls a tool, if the caller may use it. Calls with the same key are applied once.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct CallTool {
    /// The idempotency key: a request that is repeated with the same key is applied once.
    pub key: IdempotencyKey,
    /// The tool's name.
    pub name: String,
    /// The arguments, which must match the tool's input schema.
    pub arguments: Map<String, Value>,
    /// The caller's directory and environment. It is ignored unless the caller is the user.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<CallOrigin>,
}

/// The working directory and environment of the user's MCP server, which the work that it starts
/// inherits.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct CallOrigin {
    /// The working directory.
    #[serde(rename = "folder")]
    pub directory: PathBuf,
    /// The MCP server's environment variables.
    pub environment: Environment,
}
