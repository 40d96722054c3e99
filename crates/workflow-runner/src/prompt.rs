//! Builds the prompts of an agent step, and extracts the result from the reply. It does no I/O.

use std::fmt::Write;

use midwatch_api::RawJson;
use midwatch_api::text::escape_agent_command;
use midwatch_workflow::protocol::AgentPayload;

const FORMAT_INSTRUCTION: &str =
    "End your reply with the result: one JSON value, in a fenced block.";

/// Builds a step's first prompt. `input` is the run's input, given if the program cannot forward
/// it.
pub(super) fn build_initial_prompt(
    payload: &AgentPayload,
    schema: Option<&RawJson>,
    input: Option<&RawJson>,
) -> String {
    // A program may pass outside text, such as an issue's title, as the instruction.
    let mut prompt = escape_agent_command(payload.instruction.clone());
    let mut add = |heading: &str, value: Option<&RawJson>| {
        if let Some(value) = value {
            let _ = write!(prompt, "\n\n{heading}\n\n```json\n{}\n```", value.to_pretty_string());
        }
    };
    add("The workflow was started with this input:", input);
    add("Context:", payload.context.as_ref());
    add(&format!("{FORMAT_INSTRUCTION} It must fit this JSON Schema:"), schema);
    prompt
}

pub(super) fn build_retry_prompt(rejection: &str) -> String {
    format!("Your result was {rejection}\n\nThe work need not be done again. {FORMAT_INSTRUCTION}")
}

/// Returns the last JSON value in `reply`, even if it does not match `schema`: an earlier one may
/// be a draft or a quotation. Without a schema, the result is text unless the entire reply is an
/// object or an array.
pub(super) fn extract_result(reply: &str, schema: Option<&RawJson>) -> RawJson {
    let reply = reply.trim();
    let (parsed, text) = (reply.parse::<RawJson>().ok(), RawJson::from_value(&reply));
    match schema {
        Some(_) => parsed.or_else(|| find_last_json(reply)).unwrap_or(text),
        None => parsed.filter(|json| json.as_str().starts_with(['{', '['])).unwrap_or(text),
    }
}

/// Returns the last fenced block, or the last object in the prose after it. Returns `None` if that
/// is invalid JSON.
fn find_last_json(reply: &str) -> Option<RawJson> {
    let (mut last, mut prose) = match reply.rsplitn(3, "```").collect::<Vec<_>>()[..] {
        [after, block, _] => (block.trim_start_matches("json").parse().ok(), after),
        _ => (None, reply),
    };
    while let Some(start) = prose.find('{') {
        let (rest, inside) = (&prose[start..], &prose[start + 1..]);
        prose = inside;
        if inside.trim_start().starts_with('"') {
            let mut values = serde_json::Deserializer::from_str(rest).into_iter();
            last = Some(values.next()?.ok()?);
            prose = &rest[values.byte_offset()..];
        }
    }
    last
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_result(reply: &str, schema: Option<&str>, expected: &str) {
        let schema = schema.map(|schema| schema.parse().unwrap());
        assert_eq!(extract_result(reply, schema.as_ref()).as_str(), expected);
    }

    #[test]
    fn instruction_is_never_an_agent_command() {
        let payload = serde_json::from_str(r#"{"instruction": "/logout returns 500"}"#).unwrap();
        let prompt = build_initial_prompt(&payload, None, None);
        assert_eq!(prompt, "Your instructions:\n\n/logout returns 500");
    }

    #[test]
    fn extracts_result_from_any_position() {
        let object = Some(r#"{"type":"object","required":["n"]}"#);
        assert_result(r#" {"n": 1.0} "#, object, r#"{"n":1.0}"#);
        assert_result(
            "First {\"n\":1}, but then\n```json\n{\"n\": 2}\n```\nSee [1].",
            object,
            r#"{"n":2}"#,
        );
        assert_result(r#"So {this} gives {"n": "``` }"}, see [1]."#, object, r#"{"n":"``` }"}"#);
        assert_result(r#"It is {"m": 1}."#, object, r#"{"m":1}"#);
        assert_result("So:\n```json\n{\"m\": 1}\n```", Some(r#"{"required":["n"]}"#), r#"{"m":1}"#);
        assert_result("No idea.", object, r#""No idea.""#);
        assert_result("```\n7\n```", Some(r#"{"type":"integer"}"#), "7");
        assert_result("See [1].", Some(r#"{"type":"string"}"#), r#""See [1].""#);
    }

    #[test]
    fn extracts_only_the_last_json_value() {
        let (verdict, list) = (Some(r#"{"required":["ok"]}"#), Some(r#"{"type":"array"}"#));
        assert_result(
            "```\n{\"ok\":true}\n```\nFinal: `{\"ok\": false}`",
            verdict,
            r#"{"ok":false}"#,
        );
        assert_result("Not {\"ok\":true}:\n```json\n{\"no\":1}\n```", verdict, r#"{"no":1}"#);
        assert_result(r#"{"ok":0,"a":[{"ok":1}"#, verdict, r#""{\"ok\":0,\"a\":[{\"ok\":1}""#);
        assert_result("No - [ ] was read.", list, r#""No - [ ] was read.""#);
    }

    #[test]
    fn prose_is_text_without_a_schema() {
        assert_result("Use {\"a\":1}.\n", None, r#""Use {\"a\":1}.""#);
        assert_result("42", None, r#""42""#);
        assert_result("[1, 2]", None, "[1,2]");
    }

    #[test]
    fn extracts_trailing_block_from_fuzzed_replies() {
        let seeds = ["A draft: {\"n\": 1}, then\n```json\n{\"n\": [2]}\n```\nDone {so}."];
        let schema = RawJson::from_value(&true);
        midwatch_fuzz::Fuzzer::new(&seeds, "```¦json¦{¦}¦{\"¦[¦`").fuzz_text(|reply| {
            let ended = format!("{reply}\n```json\n{{\"last\": true}}\n```");
            assert_eq!(extract_result(&ended, Some(&schema)).as_str(), r#"{"last":true}"#);
            extract_result(reply, Some(&schema)).as_str().starts_with('{')
        });
    }
}
