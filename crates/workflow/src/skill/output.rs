//! Extracts a skill's single protocol message from its standard output.

use midwatch_api::text::truncate_first_line;
use midwatch_api::workflow::WorkflowCompletion;
use midwatch_api::{Code, Result};
use serde::Deserialize;

use crate::event::Divergence;
use crate::protocol::{Envelope, Requirement, check_ending};

/// The budget for searching for the message, as a multiple of the output's length.
const MAX_SCAN_PASSES: usize = 8;

#[derive(Debug)]
pub(super) struct SkillOutput {
    pub message: SkillMessage,
    /// All requirements that the program has reported in this execution.
    pub requirements: Vec<Requirement>,
}

#[derive(Debug)]
pub(super) enum SkillMessage {
    Request(Envelope),
    Terminal(WorkflowCompletion),
    Diverged(Divergence),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WireMessage {
    #[serde(rename = "type")]
    kind: String,
    envelope: Option<Envelope>,
    terminal: Option<WorkflowCompletion>,
    divergence: Option<Divergence>,
    requirements: Option<Vec<Requirement>>,
}

impl WireMessage {
    fn into_output(self) -> Option<SkillOutput> {
        let message = match self.kind.as_str() {
            "request" => SkillMessage::Request(self.envelope?),
            "terminal" => SkillMessage::Terminal(self.terminal?),
            "diverged" => SkillMessage::Diverged(self.divergence?),
            _ => return None,
        };
        Some(SkillOutput { message, requirements: self.requirements.unwrap_or_default() })
    }
}

/// Returns the message at the start of `text`, if there is one, and the number of bytes scanned.
fn parse_leading_message(text: &[u8]) -> (Option<SkillOutput>, usize) {
    let mut values = serde_json::Deserializer::from_slice(text).into_iter::<WireMessage>();
    match values.next() {
        Some(Err(error)) => {
            let lines = text.split_inclusive(|&byte| byte == b'\n');
            let before: usize = lines.take(error.line().saturating_sub(1)).map(<[u8]>::len).sum();
            // The unexpected byte may be the start of the message.
            (None, (before + error.column()).saturating_sub(1).clamp(1, text.len()))
        }
        read => (read.and_then(|message| message.ok()?.into_output()), values.byte_offset()),
    }
}

/// Returns the program's message, and the rest of its output.
pub(super) fn parse_output(stdout: &[u8]) -> (Result<SkillOutput>, Vec<u8>) {
    let (mut found, mut rest, mut unread) = (Vec::new(), Vec::new(), stdout);
    // Without a budget, retrying at each brace inside each failed parse would take quadratic time.
    let mut scan_budget = MAX_SCAN_PASSES * stdout.len();
    while let Some(brace) = unread.iter().position(|&byte| byte == b'{') {
        rest.extend_from_slice(&unread[..brace]);
        let start = &unread[brace..];
        let (output, length) = parse_leading_message(start);
        if let Some(output) = output {
            found.push(output);
            unread = start[length..].trim_ascii_start();
        } else {
            scan_budget = scan_budget.saturating_sub(length);
            let noise;
            (noise, unread) = start.split_at(if scan_budget > 0 { 1 } else { length });
            rest.extend_from_slice(noise);
        }
    }
    rest.extend_from_slice(unread);
    let invalid = |message: String| Err(Code::InvalidProgramOutput.with_message(message));
    let output = match (found.pop(), found.is_empty()) {
        (Some(output), true) => match &output.message {
            SkillMessage::Terminal(ending) => check_ending(ending).map(|()| output),
            SkillMessage::Request(_) | SkillMessage::Diverged(_) => Ok(output),
        },
        (Some(_), false) => {
            invalid(format!("the program printed several messages: {}", super::CAUGHT_SUSPENSION))
        }
        (None, _) => invalid(format!(
            "the program printed no yield.v1 message, but {:?}",
            truncate_first_line(&String::from_utf8_lossy(&rest), 200)
        )),
    };
    (output, rest)
}

#[cfg(test)]
mod tests {
    use midwatch_fuzz::Fuzzer;

    use super::*;

    const DONE: &str = r#"{"type":"terminal","terminal":{"status":"completed","result":[1]}}"#;

    #[test]
    fn fuzzed_output_is_a_message_or_is_copied_to_the_transcript() {
        let request = r#"log {a} {"type":"request","envelope":{"protocol":"yield.v1",
            "run_id":"run_1_0123456789","skill":{"name":"a","digest":"b"},"sequence":1,
            "request":{"id":"a","kind":"ask_user","payload":{}}},"requirements":[]} {"b":"#;
        Fuzzer::new(&[DONE, request], "{¦}¦{\"type\":¦[¦,¦null¦diverged").fuzz_bytes(|stdout| {
            let (output, rest) = parse_output(stdout);
            match &output {
                Err(error) if error.message.contains("no yield.v1") => assert_eq!(rest, stdout),
                _ => assert!(rest.len() < stdout.len()),
            }
            output.is_ok()
        });
    }

    #[test]
    fn message_is_found_after_any_number_of_incomplete_objects() {
        let noise = r#"{"envelope":{"other":"#.repeat(50_000) + "!";
        let (output, rest) = parse_output(format!("{noise}{DONE}").as_bytes());
        std::assert_matches!(output.unwrap().message, SkillMessage::Terminal(_));
        assert!(rest == noise.as_bytes());
    }
}
