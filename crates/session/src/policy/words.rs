//! Parses a simple shell command into the words that its program receives.

use tree_sitter::{Node, Parser};

/// Characters with which an unquoted word matches file names.
const GLOB_CHARACTERS: [char; 3] = ['*', '?', '['];

/// Returns the program and the arguments of `command`. Returns `None` unless it is one simple
/// command whose words are all literal: no assignment, redirection, expansion or glob.
pub(super) fn parse_literal_words(command: &str) -> Option<Vec<String>> {
    let mut parser = Parser::new();
    parser.set_language(&tree_sitter_bash::LANGUAGE.into()).ok()?;
    let tree = parser.parse(command, None)?;
    let root = tree.root_node();
    let node = root.child(0).filter(|node| node.kind() == "command" && !root.has_error())?;
    let mut cursor = node.walk();
    let sources: Vec<_> = node
        .children(&mut cursor)
        .map(|word| get_literal_source(word, command))
        .collect::<Option<_>>()?;
    // The grammar skips some characters that a shell does not, such as a carriage return.
    if sources.join(" ") != command {
        return None;
    }
    sources.into_iter().map(remove_quotes).collect()
}

/// Returns the text of `word` in `command`, if no shell would expand it.
fn get_literal_source<'a>(word: Node<'_>, command: &'a str) -> Option<&'a str> {
    let source = command.get(word.byte_range())?;
    // Whatever file name `--include=*.rs` matches, it remains a value of that option.
    let allows_glob = source
        .split_once('=')
        .is_some_and(|(name, _)| name.starts_with("--") && !name.contains(GLOB_CHARACTERS));
    // zsh expands `=name` to the path of a program.
    (!source.starts_with(['~', '=']) && is_literal(word, command, allows_glob)).then_some(source)
}

fn is_literal(node: Node<'_>, command: &str, allows_glob: bool) -> bool {
    match node.kind() {
        "word" | "number" => command.get(node.byte_range()).is_some_and(|text| {
            !text.contains(['{', '$', '`']) && (allows_glob || !text.contains(GLOB_CHARACTERS))
        }),
        "raw_string" | "string_content" | "\"" => true,
        "command_name" | "concatenation" | "string" => {
            node.children(&mut node.walk()).all(|part| is_literal(part, command, allows_glob))
        }
        _ => false,
    }
}

fn remove_quotes(source: &str) -> Option<String> {
    let [word] = shlex::split(source)?.try_into().ok()?;
    Some(word)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn quotes_are_removed() {
        let words = parse_literal_words(r#"grep -A 3 'a *$b' "c d"e --include=*.rs HEAD~1"#);
        assert_eq!(
            words.unwrap(),
            ["grep", "-A", "3", "a *$b", "c de", "--include=*.rs", "HEAD~1"]
        );
    }

    #[test]
    fn anything_but_literal_words_is_rejected() {
        for command in [
            "",
            "A=b ls",
            "ls *",
            "ls a?",
            "ls [a]",
            "ls {a,b}",
            "ls {1..3}",
            "ls ~",
            "ls ~root/a",
            "ls =sh",
            "ls $a",
            "ls \"$a\"",
            "ls $(a)",
            "ls `a`",
            "ls $'a'",
            "ls <(a)",
            "ls > a",
            "ls; a",
            "ls | a",
            "ls &",
            "! ls",
            "ls # a",
            "ls\ra",
            "ls 'a",
            "ls --*=a",
        ] {
            assert_eq!(parse_literal_words(command), None, "{command:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..Default::default() })]

        #[test]
        fn accepted_words_are_those_that_bash_passes(text in r#"[ab1 ='"\\~*{},$#!-]{1,7}"#) {
            if let Some(words) = parse_literal_words(&format!("show {text}")) {
                let script = format!(r#"show() {{ printf '<%s>' show "$@"; }}; show {text}"#);
                let output = Command::new("bash").args(["-c", &script]).output().unwrap();
                let expected = format!("<{}>", words.join("><"));
                prop_assert_eq!(String::from_utf8_lossy(&output.stdout), expected);
            }
        }
    }
}
