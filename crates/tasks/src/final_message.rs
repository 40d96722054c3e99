//! The structure of an agent's last message: its outcome, and its account of the whole change.

use midwatch_api::text::truncate_first_line;
use midwatch_api::{Code, Error};

/// The maximum size of a task's account, and of a result's summary.
pub(crate) const MAX_TEXT_BYTES: usize = 4000;

/// Returns what follows `label` and a colon at the start of `line`. Ignores case, and the Markdown
/// that agents put around such a line.
pub(crate) fn strip_label<'a>(line: &'a str, label: &str) -> Option<&'a str> {
    let is_decoration = |character: char| character.is_whitespace() || "*_`#->".contains(character);
    let (name, value) = line.split_once(':')?;
    let is_match = name.trim_matches(is_decoration).eq_ignore_ascii_case(label);
    is_match.then(|| value.trim_start_matches(['*', '_', ' ', '\t']).trim_end())
}

/// Splits `message` at its last line, if that starts with `label`. Returns the text before that
/// line, and the line's value in lowercase with `_` between words.
pub(crate) fn split_last_line<'a>(message: &'a str, label: &str) -> Option<(&'a str, String)> {
    // An agent may put the line in a code block.
    let message = message.trim_end().trim_end_matches("```").trim_end();
    let (text, line) = message.rsplit_once('\n').unwrap_or(("", message));
    let value = strip_label(line, label)?.trim_start_matches('`');
    Some((text.trim(), value.to_lowercase().replace([' ', '-'], "_")))
}

/// Returns `message` without its `OUTCOME` line. Fails, with the agent's reason, if that line says
/// that there is no result.
pub(crate) fn parse_outcome(message: &str) -> Result<&str, Error> {
    let Some((text, outcome)) = split_last_line(message, "OUTCOME") else { return Ok(message) };
    let outcomes = [
        ("blocked", Code::AgentBlocked, "the agent is blocked"),
        ("needs_input", Code::InputRequired, "the agent asks"),
        ("no_change", Code::NoChangeNeeded, "the agent says that no change is needed"),
    ];
    if ["done", "complete", "fixed", "success"].iter().any(|name| outcome.starts_with(name)) {
        return Ok(text);
    }
    let (code, prefix, text) =
        match outcomes.into_iter().find(|(name, ..)| outcome.starts_with(name)) {
            Some((_, code, prefix)) => (code, prefix, text),
            // An invented value, such as `failed`, is no result. With another spelling of the label, it is prose.
            None if message
                .trim_start()
                .strip_prefix(text)
                .is_some_and(|line| line.contains("OUTCOME")) =>
            {
                (Code::AgentBlocked, "the agent is blocked", message)
            }
            None => return Ok(message),
        };
    // Without other text, any reason is on the line itself.
    let words: Vec<_> = if text.is_empty() { message } else { text }.split_whitespace().collect();
    let reason = words.join(" ");
    let start = reason.ceil_char_boundary(reason.len().saturating_sub(MAX_TEXT_BYTES));
    Err(code.with_message(format!(
        "{prefix}: {}",
        truncate_first_line(&reason[start..], MAX_TEXT_BYTES)
    )))
}

/// Returns the account of the whole change after `message`. The text after a `SUMMARY:` line
/// replaces `account`. Any other message may describe only the last step, so it is appended.
pub(crate) fn update_account(account: &str, message: &str) -> String {
    let (mut offset, message) = (0, message.trim());
    for line in message.split_inclusive('\n') {
        offset += line.len();
        if let Some(first_line) = strip_label(line, "SUMMARY") {
            let summary = format!("{first_line}\n{}", &message[offset..]);
            if !summary.trim().is_empty() {
                return truncate(summary.trim(), MAX_TEXT_BYTES);
            }
        }
    }
    if account.is_empty() {
        return truncate(message, MAX_TEXT_BYTES);
    }
    let update = truncate(message, MAX_TEXT_BYTES / 2);
    if account.ends_with(&update) {
        return account.to_owned();
    }
    format!("{}\n\n{update}", truncate(account, MAX_TEXT_BYTES - update.len() - 2))
}

/// Returns the start of `text`, with an ellipsis if it is longer than `limit` bytes.
fn truncate(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.to_owned();
    }
    format!("{}…", &text[..text.floor_char_boundary(limit - '…'.len_utf8())])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_the_last_line_states_the_outcome() {
        for (message, expected) in [
            ("Fixed it.", Ok("Fixed it.")),
            ("Fixed it.\r\n\r\nOUTCOME: done\r\n", Ok("Fixed it.")),
            ("OUTCOME: blocked\nThen I found it.", Ok("OUTCOME: blocked\nThen I found it.")),
            ("Outcome: all tests pass", Ok("Outcome: all tests pass")),
            ("No database.\n**OUTCOME: blocked**", Err(Code::AgentBlocked)),
            ("It remains.\nOUTCOME: failed", Err(Code::AgentBlocked)),
            ("Which port?\n```\nOutcome: `needs input`\n```", Err(Code::InputRequired)),
            ("**OUTCOME:** no_change - it is fixed already", Err(Code::NoChangeNeeded)),
        ] {
            assert_eq!(parse_outcome(message).map_err(|error| error.code), expected, "{message}");
        }
    }

    #[test]
    fn a_summary_replaces_the_account_and_other_text_extends_it() {
        assert_eq!(update_account("Adds A.", "Fixed the check."), "Adds A.\n\nFixed the check.");
        assert_eq!(update_account("Adds A.", "Adds A."), "Adds A.");
        assert_eq!(
            update_account("Adds A.", "Done.\n**SUMMARY:**\nAdds A\nand B."),
            "Adds A\nand B."
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            cases: 32,
            ..ProptestConfig::default()
        })]
        #[test]
        fn the_account_stays_within_its_limit(messages in prop::collection::vec("(SUMMARY:)?[aé\n]{0,3000}", 1..5)) {
            let account = messages.iter().fold(String::new(), |account, message| update_account(&account, message));
            prop_assert!(account.len() <= MAX_TEXT_BYTES);
        }
    }
}
