//! Truncation and formatting of text.

/// Returns the first line of `text`, truncated to `limit` characters, with an ellipsis if anything
/// is omitted.
pub fn truncate_first_line(text: &str, limit: usize) -> String {
    let text = text.trim();
    let line = text.lines().next().unwrap_or_default();
    let kept = line.char_indices().nth(limit).map_or(line, |(end, _)| &line[..end]);
    if kept.len() < text.len() { format!("{}…", kept.trim_end()) } else { kept.to_owned() }
}

/// Returns at most the last `limit` bytes of `text`, prefixed with the number of omitted bytes.
pub fn truncate_to_tail(text: &str, limit: usize) -> String {
    let start = text.ceil_char_boundary(text.len().saturating_sub(limit));
    prefix_omission_note(start, &text[start..])
}

/// Prefixes `text` with a note that `omitted` bytes preceded it, unless `omitted` is zero.
pub fn prefix_omission_note(omitted: usize, text: &str) -> String {
    if omitted == 0 { text.to_owned() } else { format!("[{omitted} bytes left out]\n{text}") }
}

/// Returns whether `text` starts with the note of [`prefix_omission_note`].
pub fn has_omission_note(text: &str) -> bool {
    text.lines()
        .next()
        .is_some_and(|line| line.starts_with('[') && line.ends_with(" bytes left out]"))
}

/// Formats `number` with `noun` in the singular or the plural: "1 file", "2 files".
pub fn format_count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Describes how a command ended. A `code` of `None` means a timeout.
pub fn describe_exit(code: Option<i32>) -> String {
    code.map_or("ran out of time".into(), |code| format!("exited with code {code}"))
}

/// Wraps `text` in a Markdown code block whose fence is longer than any run of backticks in `text`.
pub fn format_code_block(text: &str) -> String {
    let longest = text.split(|character| character != '`').map(str::len).max().unwrap_or_default();
    let fence = "`".repeat(longest.max(2) + 1);
    format!("{fence}\n{}\n{fence}", text.trim_end())
}

/// Returns `prompt` such that no agent takes it for one of its own commands, such as `/logout`.
/// Agents recognize a command by the first character of a prompt.
pub fn escape_agent_command(prompt: String) -> String {
    // JavaScript's `trim`, which the agents use, also removes a byte order mark.
    let is_trimmed = |character: char| character.is_whitespace() || character == '\u{feff}';
    if prompt.trim_start_matches(is_trimmed).starts_with(['/', '$', '!']) {
        format!("Your instructions:\n\n{prompt}")
    } else {
        prompt
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_fence_is_longer_than_backticks_in_text() {
        assert_eq!(format_code_block("a\n"), "```\na\n```");
        assert_eq!(format_code_block("````\nb"), "`````\n````\nb\n`````");
    }

    #[test]
    fn only_a_prompt_that_starts_like_a_command_is_escaped() {
        for prompt in ["/logout returns 500", "\u{feff}\n /init", "$memory", "!ls"] {
            let expected = format!("Your instructions:\n\n{prompt}");
            assert_eq!(escape_agent_command(prompt.into()), expected);
        }
        assert_eq!(escape_agent_command("Fix\n/logout".into()), "Fix\n/logout");
    }

    #[test]
    fn truncation_respects_char_boundaries_and_marks_omission() {
        assert_eq!(truncate_first_line(" ééé \n", 3), "ééé");
        assert_eq!(truncate_first_line("éééé", 3), "ééé…");
        assert_eq!(truncate_first_line("a\r\nb", 3), "a…");
        assert_eq!(truncate_to_tail("éé", 4), "éé");
        assert_eq!(truncate_to_tail("éé", 3), "[2 bytes left out]\né");
    }
}
