//! The MCP tools, which are operations under another name.

mod arguments;
pub(crate) mod handlers;
