//! Converts a client's message into a prompt.

use a2a::{A2AError, Message, PartContent};
use midwatch_api::IdempotencyKey;
use midwatch_api::text::escape_agent_command;
use midwatch_auth::Token;

use super::to_a2a_error;
use super::view::TurnView;
use crate::rpc::RpcResult;

/// Derives the idempotency key from the message id, so a repeated message creates no second turn.
pub(super) fn derive_idempotency_key(message: &Message) -> RpcResult<IdempotencyKey> {
    IdempotencyKey::from_digest(&Token::from(message.message_id.clone()).compute_digest())
        .map_err(to_a2a_error)
}

pub(super) fn extract_prompt(message: &Message) -> RpcResult<String> {
    let text = |part: &a2a::Part| match &part.content {
        PartContent::Text(text) => Ok(text.clone()),
        PartContent::Data(data) => Ok(data.to_string()),
        PartContent::Raw(_) | PartContent::Url(_) => Err(A2AError::content_type_not_supported()),
    };
    let parts = message.parts.iter().map(text).collect::<RpcResult<Vec<_>>>()?;
    Ok(escape_agent_command(parts.join("\n\n")))
}

pub(super) fn require_not_ended(view: &TurnView) -> RpcResult<()> {
    if view.state().is_terminal() {
        return Err(A2AError::unsupported_operation(format!(
            "the task {} has ended",
            view.task_id()
        )));
    }
    Ok(())
}
