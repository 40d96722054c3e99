//! Hints for common syntax errors that the parser's own message does not explain.

/// Returns a hint if `line` contains an artifact of pasting from a web page or a chat.
pub(crate) fn find_paste_hint(line: &str) -> Option<&'static str> {
    if line.trim_start().starts_with("```") {
        Some("this line is a Markdown fence")
    } else if line.contains('\u{a0}') {
        Some("this line has a no-break space")
    } else if line.contains(['“', '”', '‘', '’']) {
        Some("this line has curly quotes")
    } else {
        None
    }
}

/// Returns a hint if the text at the position of `error` is valid in JavaScript or Python but not
/// in JSON, or is a paste artifact.
pub(crate) fn find_json_hint(text: &str, error: &serde_json::Error) -> Option<&'static str> {
    let mut lines = text.split_inclusive('\n');
    let start: usize = lines.by_ref().take(error.line().saturating_sub(1)).map(str::len).sum();
    let offset = text.floor_char_boundary(start + error.column().saturating_sub(1));
    let (before, rest) = text.split_at(offset);
    let starts_with_any =
        |prefixes: &[&str]| prefixes.iter().any(|prefix| rest.starts_with(prefix));
    if text.trim().is_empty() {
        Some("it is empty")
    } else if starts_with_any(&["//", "/*", "#"]) {
        Some("JSON has no comments")
    } else if starts_with_any(&["}", "]"]) && before.trim_end().ends_with(',') {
        Some("remove the comma after the last item")
    } else if starts_with_any(&["'"]) {
        Some("JSON takes only double quotes")
    } else if starts_with_any(&["NaN", "Infinity"]) {
        Some("JSON has no NaN or Infinity")
    } else if starts_with_any(&["True", "False", "None"]) {
        Some("JSON has true, false and null")
    } else {
        find_paste_hint(lines.next()?)
    }
}
