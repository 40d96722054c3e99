//! Patterns of shell commands, such as `cargo test *`.
//!
//! `*` matches any text, and `\*` a literal asterisk. A pattern is matched against each simple
//! command of a compound command. A command that cannot be split reliably matches only its own
//! [`escape_command`] pattern.

use std::iter::Peekable;
use std::str::Chars;

/// Redirections that write no file.
const SAFE_REDIRECTIONS: [&str; 6] =
    ["2>&1", ">&2", "2>/dev/null", ">/dev/null", "2> /dev/null", "> /dev/null"];

/// Returns the pattern that matches `command` and nothing else.
pub fn escape_command(command: &str) -> String {
    command.trim().replace('\\', r"\\").replace('*', r"\*")
}

/// Whether the simple command `command` matches `pattern`. A trailing ` *` also matches no
/// arguments.
pub(crate) fn matches_command(pattern: &str, command: &str) -> bool {
    let pattern = pattern.trim();
    matches_glob(pattern, command)
        || pattern.strip_suffix(" *").is_some_and(|prefix| matches_glob(prefix, command))
}

fn matches_glob(pattern: &str, text: &str) -> bool {
    let literals = split_at_wildcards(pattern);
    let [first, middle @ .., last] = &literals[..] else { return literals.concat() == text };
    let rest = text.strip_prefix(first);
    let rest = middle.iter().fold(rest, |rest, literal| Some(rest?.split_once(literal)?.1));
    rest.is_some_and(|rest| rest.ends_with(last))
}

fn split_at_wildcards(pattern: &str) -> Vec<String> {
    let (mut literals, mut literal) = (Vec::new(), String::new());
    let mut characters = pattern.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            '*' => literals.push(std::mem::take(&mut literal)),
            '\\' => {
                literal.push(characters.next_if(|next| matches!(next, '*' | '\\')).unwrap_or('\\'));
            }
            other => literal.push(other),
        }
    }
    literals.push(literal);
    literals
}

/// Splits `command` into its simple commands, each with single spaces between its words.
///
/// Returns `None` if `command` could run or write more than those words show: through an expansion,
/// a subshell, a redirection to a file or a comment.
pub(crate) fn split_commands(command: &str) -> Option<Vec<String>> {
    let (mut commands, mut current) = (Vec::new(), String::new());
    let mut rest = command;
    loop {
        rest = rest.trim_start_matches([' ', '\t']);
        if let Some(after) =
            SAFE_REDIRECTIONS.iter().find_map(|redirection| strip_word_prefix(rest, redirection))
        {
            rest = after;
        } else if rest.is_empty() || rest.starts_with(is_operator) {
            commands.extend((!current.is_empty()).then(|| std::mem::take(&mut current)));
            let Some(after) = rest.strip_prefix(is_operator) else { return Some(commands) };
            rest = after;
        } else {
            let word;
            (word, rest) = rest.split_at(measure_word(rest)?);
            current.extend((!current.is_empty()).then_some(' '));
            current.push_str(word);
        }
    }
}

fn is_operator(character: char) -> bool {
    matches!(character, ';' | '&' | '|' | '\n')
}

fn ends_word(character: char) -> bool {
    is_operator(character) || matches!(character, ' ' | '\t')
}

fn strip_word_prefix<'a>(text: &'a str, word: &str) -> Option<&'a str> {
    text.strip_prefix(word).filter(|after| after.chars().next().is_none_or(ends_word))
}

/// Returns the length in bytes of the first word of `text`, or `None` if that word is not a
/// literal.
fn measure_word(text: &str) -> Option<usize> {
    if text.starts_with('#') {
        return None;
    }
    let mut characters = text.chars().peekable();
    let mut length = 0;
    while let Some(character) = characters.next_if(|&next| !ends_word(next)) {
        length += character.len_utf8();
        length += match character {
            '\'' | '"' => measure_quoted_text(&mut characters, character)?,
            '\\' => characters.next().filter(|&next| next != '\n')?.len_utf8(),
            '$' | '`' | '(' | ')' | '<' | '>' => return None,
            _ => 0,
        };
    }
    Some(length)
}

/// Returns the length in bytes up to and including the closing `quote`, or `None` if it is missing
/// or the text has an expansion.
fn measure_quoted_text(characters: &mut Peekable<Chars<'_>>, quote: char) -> Option<usize> {
    let mut length = 0;
    loop {
        let character = characters.next()?;
        length += character.len_utf8();
        match (quote, character) {
            ('"', '\\') => length += characters.next()?.len_utf8(),
            ('"', '$' | '`') => return None,
            _ if character == quote => return Some(length),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn splits_at_operators_outside_quotes() {
        let command = "a  'x; $y' 2>&1 | b \"c && \\\" d\" >/dev/null && e\\;f; g &\nh";
        assert_eq!(
            split_commands(command).unwrap(),
            ["a 'x; $y'", "b \"c && \\\" d\"", "e\\;f", "g", "h"]
        );
    }

    #[test]
    fn split_rejects_expansions_subshells_redirections_and_comments() {
        for command in [
            "a $(b)",
            "a `b`",
            "a \"$(b)\"",
            "a <(b)",
            "(b)",
            "a > b",
            "a &> b",
            "a >/dev/null/../b",
            "a 2>&1b",
            "a <<EOF",
            "a # '\nb #'",
            "a $'\\''; b #'",
            "a 'b",
        ] {
            assert_eq!(split_commands(command), None, "{command}");
        }
    }

    #[test]
    fn wildcard_matches_any_text() {
        for (pattern, command, expected) in [
            ("cargo test *", "cargo test --all", true),
            ("cargo test *", "cargo test", true),
            ("cargo test *", "cargo testament", false),
            ("cargo test", "cargo test --all", false),
            ("git * main", "git push origin main", true),
            ("ab*ba", "aba", false),
            (r"rm \*", "rm *", true),
            (r"rm \*", "rm -rf /", false),
        ] {
            assert_eq!(matches_command(pattern, command), expected, "{pattern} on {command}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), ..Default::default() })]

        #[test]
        fn escaped_command_matches_only_itself(one in r"[a*\\ é]{1,5}", other in r"[a*\\ é]{1,5}") {
            prop_assert!(matches_command(&escape_command(&one), one.trim()));
            prop_assert_eq!(matches_command(&escape_command(&one), other.trim()), one.trim() == other.trim());
        }

        #[test]
        fn appended_command_is_always_split_separately(noise in r#"[a '"\\;&|é\n]{0,8}"#) {
            let original = split_commands(&format!("echo {noise}a"));
            let joined = split_commands(&format!("echo {noise}a; rm x"));
            prop_assert_eq!(joined, original.map(|commands| [commands, vec!["rm x".into()]].concat()));
        }
    }
}
