//! Decides whether an agent's reply to a wake is worth the user's attention.

use midwatch_supervisor::LastMessage;

/// The token with which an agent replies that there is nothing to report.
pub(crate) const QUIET_TOKEN: &str = "HEARTBEAT_OK";
/// The maximum number of other characters in a quiet reply.
const MAX_EXTRA_CHARS: usize = 300;

/// Returns the text of the inbox notice for a wake's `reply`, or `None` if the reply is quiet.
pub(crate) fn get_notice(reply: &LastMessage) -> Option<String> {
    match reply.as_str().trim() {
        "" => Some("(it gave no reply)".into()),
        text if reply.is_truncated() => Some(format!("{text}…")),
        text => (!is_quiet(text)).then(|| text.to_owned()),
    }
}

fn is_quiet(reply: &str) -> bool {
    // Models wrap the token in Markdown and add sentence punctuation.
    let trimmed = reply.trim_matches(|character: char| {
        character.is_whitespace() || "*_`\"'.!".contains(character)
    });
    let is_word_char = |character: char| character.is_alphanumeric() || character == '_';
    let after = trimmed.strip_prefix(QUIET_TOKEN).filter(|rest| !rest.starts_with(is_word_char));
    let before = trimmed.strip_suffix(QUIET_TOKEN).filter(|rest| !rest.ends_with(is_word_char));
    after.or(before).is_some_and(|extra_text| extra_text.trim().chars().count() <= MAX_EXTRA_CHARS)
}

#[cfg(test)]
mod tests {
    use midwatch_api::event::Event;
    use midwatch_api::permission::Action;

    use super::*;

    /// `|` stands for a tool call, and `~` for the end of a chunk.
    fn collect_notice(transcript: &str) -> Option<String> {
        let mut reply = LastMessage::default();
        for message in transcript.split('|') {
            reply.apply_event(&Event::ToolStarted { call: "1".into(), action: Action::default() });
            message
                .split('~')
                .for_each(|text| reply.apply_event(&Event::Text { text: text.into() }));
        }
        get_notice(&reply)
    }

    #[test]
    fn only_the_token_with_short_extra_text_is_quiet() {
        let extra_text = "é".repeat(MAX_EXTRA_CHARS);
        for transcript in [
            "HEARTBEAT_OK",
            " HEART~BEAT_OK\n",
            "**HEARTBEAT_OK**.",
            "All green. `HEARTBEAT_OK`",
            &format!("HEARTBEAT_OK {extra_text}"),
            &format!("{extra_text}\nHEARTBEAT_OK"),
            &format!("{extra_text}{extra_text}|HEARTBEAT_OK|\n"),
        ] {
            assert_eq!(collect_notice(transcript), None, "{transcript}");
        }
        for transcript in [
            "",
            "heartbeat_ok",
            "HEARTBEAT_OKAY",
            "NOT_HEARTBEAT_OK",
            "I cannot say HEARTBEAT_OK, as the build is red",
            "HEARTBEAT_OK|The build is red",
            &format!("HEARTBEAT_OK {extra_text}é"),
        ] {
            assert!(collect_notice(transcript).is_some(), "{transcript}");
        }
    }

    #[test]
    fn long_reply_is_truncated_with_an_ellipsis() {
        const MAX_REPLY_BYTES: usize = 8 * 1024;
        let notice = collect_notice(&format!("a{}~b", "é".repeat(MAX_REPLY_BYTES))).unwrap();
        assert!(notice.ends_with("é…") && notice.len() <= MAX_REPLY_BYTES + "…".len());
    }
}
