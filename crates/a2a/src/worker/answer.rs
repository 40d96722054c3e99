//! Converts a client's message into the answer to a permission request.

use std::collections::HashSet;

use a2a::{A2AError, Message};
use midwatch_api::permission::{PermissionRequest, Verdict};
use midwatch_api::{IdempotencyKey, ItemId};
use midwatch_session::Command;
use serde::Deserialize;

use super::message::{derive_idempotency_key, extract_prompt};
use crate::rpc::{self, RpcResult};

const USAGE: &str = "a message to a running task answers one of its requests, with the text `allow` or `deny`, or \
    a data part {\"request\": ID, \"option\": \"allow\" or \"deny\"}; for a new turn, leave out `taskId`";

/// The data part that answers a permission request.
#[derive(Deserialize)]
struct PermissionAnswer {
    request: ItemId,
    option: Verdict,
}

/// What clients have answered. A text names no request, so this keeps it from answering a later
/// request than the one that its sender saw.
#[derive(Default)]
pub(super) struct AnswerHistory {
    /// The keys of the messages that answered by text.
    message_keys: HashSet<IdempotencyKey>,
    /// The requests that a client has answered, or has been told are closed.
    acknowledged_requests: HashSet<ItemId>,
}

impl AnswerHistory {
    /// Returns the command that answers one of `open_requests`, or `None` if `message` is a repeat.
    pub fn decide_answer(
        &mut self,
        message: &Message,
        open_requests: &[PermissionRequest],
        last_closed_request: Option<ItemId>,
    ) -> RpcResult<Option<Command>> {
        let PermissionAnswer { request, option } = if let Some(data) = rpc::find_data_part(message)
        {
            rpc::parse_params(data)?
        } else {
            let key = derive_idempotency_key(message)?;
            if self.message_keys.contains(&key) {
                return Ok(None);
            }
            let answer = self.resolve_text(message, open_requests, last_closed_request)?;
            self.message_keys.insert(key);
            answer
        };
        if !open_requests.iter().any(|open| open.id == request) {
            return Err(A2AError::invalid_params(format!(
                "{request} is not an open request of this task"
            )));
        }
        self.acknowledged_requests.insert(request);
        Ok(Some(Command::Answer { request, verdict: option }))
    }

    /// Applies the text of `message` to the oldest of `open_requests`.
    fn resolve_text(
        &mut self,
        message: &Message,
        open_requests: &[PermissionRequest],
        last_closed_request: Option<ItemId>,
    ) -> RpcResult<PermissionAnswer> {
        let (option, PermissionRequest { id, action }) = parse_verdict(&extract_prompt(message)?)
            .zip(open_requests.first())
            .ok_or_else(|| A2AError::invalid_params(USAGE))?;
        if last_closed_request.is_some_and(|closed| self.acknowledged_requests.insert(closed)) {
            return Err(A2AError::invalid_params(format!(
                "an earlier request has expired or was answered elsewhere; answer again if you mean the open one, to {action}"
            )));
        }
        Ok(PermissionAnswer { request: *id, option })
    }
}

/// Parses a text answer. An approval must be unconditional, whereas a denial may give a reason.
fn parse_verdict(text: &str) -> Option<Verdict> {
    const APPROVALS: [&str; 10] =
        ["allow", "allowed", "approve", "approved", "yes", "y", "ok", "okay", "proceed", "go"];
    const FILLERS: [&str; 4] = ["please", "it", "ahead", "thanks"];
    const DENIALS: [&str; 6] = ["deny", "denied", "reject", "rejected", "no", "n"];
    let text = text.to_lowercase();
    let is_separator =
        |character: char| character.is_whitespace() || ".,:;!`\"'".contains(character);
    let words: Vec<_> = text
        .split(is_separator)
        .filter(|word| !word.is_empty() && !FILLERS.contains(word))
        .collect();
    if DENIALS.contains(words.first()?) {
        Some(Verdict::Deny)
    } else {
        words.iter().all(|word| APPROVALS.contains(word)).then_some(Verdict::Allow)
    }
}

#[cfg(test)]
mod tests {
    use a2a::{Part, Role};
    use midwatch_api::permission::Action;

    use super::*;

    #[test]
    fn only_an_unconditional_text_approves() {
        for (text, expected) in [
            ("allow", Some(Verdict::Allow)),
            ("Yes, go ahead!\n", Some(Verdict::Allow)),
            ("No, use pnpm.", Some(Verdict::Deny)),
            ("yes, but not the second file", None),
            ("do not allow", None),
            ("allow?", None),
            ("please", None),
        ] {
            assert_eq!(parse_verdict(text), expected, "{text}");
        }
    }

    #[test]
    fn text_never_answers_a_request_that_its_sender_may_not_have_seen() {
        let [first, second, third] =
            [(); 3].map(|()| PermissionRequest { id: ItemId::random(), action: Action::default() });
        let create_message = || Message::new(Role::User, vec![Part::text("yes")]);
        let mut history = AnswerHistory::default();
        let mut answer = |message: &Message, open: &PermissionRequest, closed: Option<ItemId>| {
            let command = history.decide_answer(message, std::slice::from_ref(open), closed);
            command.map_err(drop).map(|command| {
                matches!(command, Some(Command::Answer { request, .. }) if request == open.id)
            })
        };
        let message = create_message();
        assert_eq!(answer(&message, &first, None), Ok(true));
        assert_eq!(answer(&message, &second, Some(first.id)), Ok(false), "a repeated message");
        assert_eq!(answer(&create_message(), &third, Some(second.id)), Err(()));
        assert_eq!(answer(&create_message(), &third, Some(second.id)), Ok(true));
    }
}
