//! Markdown that may begin with YAML between two `---` lines, below any comments.

use midwatch_api::limits::FRONT_MATTER_DEPTH;
use serde_saphyr::Error;
use serde_saphyr::budget::BudgetBreach;

/// A Markdown file, split into its YAML front matter and its body.
#[derive(Debug)]
pub struct FrontMatter<'a> {
    /// The YAML, padded with leading blank lines so that its line numbers match the file's.
    pub yaml: String,
    /// The text after the closing `---`, or all text if there is no front matter.
    pub body: &'a str,
    /// The 1-based line number at which `body` starts.
    pub body_line: u64,
}

/// The error for front matter without a closing `---`. It holds the opening line's number.
#[derive(Debug, Clone, Copy)]
pub struct UnclosedFrontMatter(pub u64);

impl UnclosedFrontMatter {
    /// The error message.
    pub const CAUSE: &str = "the front matter has no closing `---` line";
}

impl<'a> FrontMatter<'a> {
    /// Returns a message if `error` reports that the YAML exceeded a limit of the parser.
    pub fn describe_exceeded_limit(error: &Error) -> Option<String> {
        let Error::Budget { breach, .. } = error.without_snippet() else { return None };
        Some(match breach {
            BudgetBreach::Depth { .. } => {
                format!("the front matter's nesting is over the limit of {FRONT_MATTER_DEPTH}")
            }
            _ => "the front matter expands to far more than it can need".into(),
        })
    }

    /// Splits the text of a [`TextFile`](crate::TextFile). The value of `prose_key` is quoted if it
    /// contains `: `, because users often leave such a sentence unquoted, which YAML forbids.
    pub fn split(text: &'a str, prose_key: &str) -> Result<Self, UnclosedFrontMatter> {
        let lines: Vec<_> = text.split_inclusive('\n').collect();
        let Some(opening) = find_opening_fence(&lines) else {
            return Ok(Self { yaml: String::new(), body: text, body_line: 1 });
        };
        let rest = &lines[opening + 1..];
        let yaml_line_count = rest
            .iter()
            .position(|line| is_fence(line))
            .ok_or(UnclosedFrontMatter(opening as u64 + 1))?;
        // Text copied from a web page has no-break spaces, which YAML does not treat as whitespace.
        let normalize_line = |line: &&str| quote_value(&line.replace('\u{a0}', " "), prose_key);
        let yaml: String = rest[..yaml_line_count].iter().map(normalize_line).collect();
        let header_lines = &lines[..opening + yaml_line_count + 2];
        Ok(Self {
            yaml: "\n".repeat(opening + 1) + &yaml,
            body: &text[header_lines.iter().map(|line| line.len()).sum::<usize>()..],
            body_line: header_lines.len() as u64 + 1,
        })
    }
}

fn is_fence(line: &str) -> bool {
    line.trim_end() == "---"
}

/// Returns the index of the line that opens the front matter.
fn find_opening_fence(lines: &[&str]) -> Option<usize> {
    let (mut is_in_comment, mut has_comment) = (false, false);
    let opening = lines.iter().map(|line| line.trim()).position(|line| {
        let is_html = is_in_comment || line.starts_with("<!--");
        is_in_comment = is_html && !line.contains("-->");
        let is_comment = is_html || ["#", "//", "[//]:"].iter().any(|mark| line.starts_with(mark));
        has_comment |= is_comment;
        !is_comment && !line.is_empty()
    })?;
    if !is_fence(lines[opening].trim_start()) {
        return None;
    }
    // Below a comment or a heading, `---` may be a horizontal rule above prose.
    let starts_with_key = || {
        let rest = &lines[opening + 1..];
        let mut block = rest[..rest.iter().position(|line| is_fence(line))?].iter();
        let first = block.find(|line| !line.trim().is_empty() && !line.starts_with('#'))?;
        let key = first.split_once(':')?.0.trim();
        Some(key.starts_with(char::is_lowercase) && !key.contains(' '))
    };
    (!has_comment || starts_with_key()?).then_some(opening)
}

fn quote_value(line: &str, key: &str) -> String {
    let key_and_value =
        line.split_once(':').filter(|(name, _)| name.trim_end().eq_ignore_ascii_case(key));
    match key_and_value.map(|(_, text)| text.trim()) {
        Some(text) if text.contains(": ") && text.starts_with(char::is_alphanumeric) => {
            format!("{key}: {}\n", serde_json::Value::from(text))
        }
        _ => line.to_owned(),
    }
}
