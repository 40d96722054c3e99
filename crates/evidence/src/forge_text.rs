//! Text that a forge acts on when it appears in a commit message or a pull request's title.

use std::sync::LazyLock;

use regex_lite::Regex;

/// Returns `text` such that a forge does not act on it. A zero-width space breaks each mention,
/// reference to an issue, credit of a co-author and instruction to skip CI.
pub fn escape_forge_text(text: &str) -> String {
    // Matches may overlap, as in `@gh-1`, so each pattern has a pass of its own.
    static TRIGGERS: LazyLock<[Regex; 4]> = LazyLock::new(|| {
        [
            r"(@)(\w)",
            r"(#|!|gh-|/issues/|/pulls?/|/merge_requests/)(\d)",
            r"(-by|skip-checks)(:)",
            r"(\[(?:skip|no|ci|actions))([ -])",
        ]
        .map(|pattern| Regex::new(&format!("(?i){pattern}")).expect("the pattern is valid"))
    });
    let text =
        text.replace(|character: char| character.is_control() && !character.is_whitespace(), "");
    TRIGGERS
        .iter()
        .fold(text, |text, trigger| trigger.replace_all(&text, "$1\u{200b}$2").into_owned())
}

/// Returns whether `message` closes an issue or mentions a user.
pub fn has_forge_action(message: &str) -> bool {
    static ACTION: LazyLock<Regex> = LazyLock::new(|| {
        let keyword = r"\b(?:clos|fix|resolv|implement)\w*:?\s+(?:issues?\s+)?";
        let pattern = format!(r"(?i)(?:^|\W)@\w|{keyword}\S*(?:#|gh-|/issues/|/pulls?/)\d");
        Regex::new(&pattern).expect("the pattern is valid")
    });
    ACTION.is_match(message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escaped_text_has_no_action_and_looks_the_same() {
        for text in [
            "Fixes #12",
            "CLOSED: owner/name#3",
            "resolve https://github.com/a/b/issues/4",
            "fix GH-5",
            "ping (@octocat)",
            "fixes @gh-1",
        ] {
            let escaped = escape_forge_text(text);
            assert!(has_forge_action(text) && !has_forge_action(&escaped), "{text}");
            assert_eq!(escaped.replace('\u{200b}', ""), text);
        }
        assert!(!has_forge_action("Fix dates (#12)\n\nCo-authored-by: A <a@example.com>"));
    }
}
