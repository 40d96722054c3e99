//! Recognizes the commands that only read files.
//!
//! Programs and options are allowlisted. An option is absent if it writes a file, runs a program,
//! follows symlinks while it recurses, reads file names from a file, or never exits.

use super::words::parse_literal_words;

/// A command that writes nothing and runs no other program.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct ReadCommand {
    /// Every word that may name a file.
    pub paths: Vec<String>,
    /// Whether the program is git, which obeys the config of the repository that it finds.
    pub is_git: bool,
}

/// What the operands of a program mean.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Operands {
    Paths,
    /// A pattern, unless `-e` gave one, and then paths.
    PatternAndPaths,
    /// A `sed` script that only prints a range of lines, and then paths.
    LineRangeAndPaths,
    /// An operand would name something to create.
    Forbidden,
}

/// The allowed options of a program.
struct Syntax {
    /// The letters of its short options. As in `getopt`, `:` follows one that takes a value.
    short_options: &'static str,
    /// The names of its long options. `=` follows one that requires a value.
    long_options: &'static str,
    operands: Operands,
}

const GIT_HISTORY_OPTIONS: &str = "abbrev-commit all author= cached check color date= decorate \
    diff-filter= exit-code first-parent follow format graph grep= ignore-all-space max-count= merges \
    name-only name-status no-color no-ext-diff no-merges no-patch numstat oneline patch pretty quiet \
    reverse shortstat since= staged stat summary unified until= word-diff";

const GREP_OPTIONS: &str = "after-context= before-context= color count exclude= exclude-dir= \
    extended-regexp files-with-matches fixed-strings ignore-case include= invert-match line-number \
    only-matching recursive word-regexp";

/// The tests and actions of `find`. `:` follows one that takes a value.
const FIND_PRIMARIES: &str = "! ( ) -a -and -empty -iname: -ipath: -maxdepth: -mindepth: -name: \
    -not -o -or -path: -print -prune -size: -type:";

fn find_syntax(program: &str) -> Option<Syntax> {
    use Operands::{Forbidden, LineRangeAndPaths, Paths, PatternAndPaths};
    let (short_options, long_options, operands) = match program {
        "cat" => ("AbEnsTv", "number", Paths),
        "head" | "tail" => ("0123456789c:n:q", "bytes= lines=", Paths),
        "ls" => ("1AFRSadhilprt", "all color", Paths),
        "nl" => ("b:", "", Paths),
        "pwd" => ("", "", Forbidden),
        "sed" => ("n", "", LineRangeAndPaths),
        "sort" => ("fhk:nru", "", Paths),
        "uniq" => ("cdiu", "", Forbidden),
        "wc" => ("clmw", "", Paths),
        "grep" => ("A:B:C:EFGHILPce:hilm:noqrsvwx", GREP_OPTIONS, PatternAndPaths),
        "rg" => (
            "A:B:C:FHNSce:g:ilm:noqt:uvwx",
            "count files files-with-matches fixed-strings glob= hidden ignore-case line-number \
             no-heading type=",
            PatternAndPaths,
        ),
        "git status" => ("bsz", "branch ignored porcelain short untracked-files", Paths),
        "git log" | "git show" | "git diff" => ("0123456789G:S:Un:psw", GIT_HISTORY_OPTIONS, Paths),
        "git blame" => ("L:sw", "", Paths),
        "git branch" => ("arv", "all list show-current", Forbidden),
        "git grep" => ("A:B:C:EFIPce:ilnvw", "cached line-number", PatternAndPaths),
        "git ls-files" => ("cdmosz", "cached exclude-standard modified others", Paths),
        "git rev-parse" => ("", "abbrev-ref short show-toplevel verify", Paths),
        _ => return None,
    };
    Some(Syntax { short_options, long_options, operands })
}

impl ReadCommand {
    /// Parses the simple command `command`. Returns `None` unless it is known to only read.
    pub fn parse(command: &str) -> Option<Self> {
        let words = parse_literal_words(command)?;
        let words: Vec<_> = words.iter().map(String::as_str).collect();
        let paths = match &words[..] {
            ["git", "--no-pager", subcommand, arguments @ ..]
            | ["git", subcommand, arguments @ ..] => {
                find_syntax(&format!("git {subcommand}"))?.list_paths(arguments)?
            }
            ["find", arguments @ ..] => list_find_paths(arguments)?,
            [program, arguments @ ..] if !program.contains(' ') => {
                find_syntax(program)?.list_paths(arguments)?
            }
            _ => return None,
        };
        let paths = paths.into_iter().map(str::to_owned).collect();
        Some(Self { paths, is_git: words.first() == Some(&"git") })
    }
}

impl Syntax {
    /// Returns the `arguments` that may name a file, or `None` if one of them is not allowed.
    fn list_paths<'a>(&self, arguments: &[&'a str]) -> Option<Vec<&'a str>> {
        let (mut operands, mut values) = (Vec::new(), Vec::new());
        let (mut remaining, mut has_pattern_option) = (arguments.iter().copied(), false);
        while let Some(argument) = remaining.next() {
            if argument == "--" {
                operands.extend(remaining.by_ref());
            } else if let Some(option) = argument.strip_prefix('-').filter(|rest| !rest.is_empty())
            {
                // With `--files`, ripgrep takes no pattern.
                has_pattern_option |=
                    option == "-files" || !option.starts_with('-') && option.contains('e');
                if self.takes_next_word(option)? {
                    // If a program's version disagrees, the value is an option or an operand.
                    values.push(remaining.next().filter(|value| !value.starts_with('-'))?);
                }
            } else {
                operands.push(argument);
            }
        }
        let paths = match (self.operands, &operands[..]) {
            (Operands::PatternAndPaths, [_, paths @ ..]) if !has_pattern_option => paths,
            (Operands::LineRangeAndPaths, [script, paths @ ..]) if is_line_range(script) => paths,
            (Operands::LineRangeAndPaths, _) | (Operands::Forbidden, [_, ..]) => return None,
            (_, paths) => paths,
        };
        Some([paths, &values].concat())
    }

    /// Returns whether the next word is the value of `option`, which lacks its first dash. Returns
    /// `None` if the option is not allowed.
    fn takes_next_word(&self, option: &str) -> Option<bool> {
        if let Some(option) = option.strip_prefix('-') {
            let name = option.split('=').next()?;
            let mut allowed = self.long_options.split_whitespace();
            let entry = allowed.find(|entry| entry.trim_end_matches('=') == name)?;
            return Some(entry.ends_with('=') && name == option);
        }
        for (index, letter) in option.char_indices() {
            let (_, following) = self.short_options.split_once(letter).filter(|_| letter != ':')?;
            if following.starts_with(':') {
                return Some(index + 1 == option.len());
            }
        }
        Some(false)
    }
}

/// Returns whether the `sed` script has the form `10,20p`.
fn is_line_range(script: &str) -> bool {
    let is_address = |character: char| character.is_ascii_digit() || matches!(character, ',' | '$');
    script.strip_suffix('p').is_some_and(|range| range.chars().all(is_address))
}

/// Returns the starting points in the `arguments` of `find`, or `None` if a primary is not allowed.
fn list_find_paths<'a>(arguments: &[&'a str]) -> Option<Vec<&'a str>> {
    let is_path = |argument: &&&str| !argument.starts_with(['-', '!', '(']);
    let (paths, expression) = arguments.split_at(arguments.iter().take_while(is_path).count());
    let mut remaining = expression.iter();
    while let Some(word) = remaining.next() {
        let mut allowed = FIND_PRIMARIES.split_whitespace();
        if allowed.find(|entry| entry.trim_end_matches(':') == *word)?.ends_with(':') {
            remaining.next()?;
        }
    }
    Some(paths.to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn read_command_lists_each_word_that_may_name_a_file() {
        for (command, expected) in [
            ("git status --short", ""),
            ("git --no-pager log --oneline -5 -- src", "src"),
            ("git diff -U3 HEAD~1 /etc/passwd", "HEAD~1 /etc/passwd"),
            ("git branch --show-current", ""),
            ("ls -la . ..", ". .."),
            ("grep -rn '/api/users' --include=*.py src", "src"),
            ("grep -A3 a b", "b"),
            ("grep -ie a /etc/passwd", "/etc/passwd a"),
            ("grep /etc/passwd -ea", "/etc/passwd"),
            ("rg --files /etc", "/etc"),
            ("head a -n /etc/passwd", "a /etc/passwd"),
            ("sed -n '1,$p' a", "a"),
            ("find src /etc -name '*.rs' -not -path './target/*'", "src /etc"),
        ] {
            let paths = ReadCommand::parse(command).map(|read| read.paths.join(" "));
            assert_eq!(paths.as_deref(), Some(expected), "{command}");
        }
    }

    #[test]
    fn command_that_may_write_or_run_a_program_is_not_a_read() {
        for command in [
            "./ls",
            "'git status'",
            "git",
            "git -c core.fsmonitor=a status",
            "git -C .. status",
            "git branch a",
            "git branch -D",
            "git diff --output=a",
            "git diff --ext-diff",
            "git log -n --output=a",
            "git grep -Oa b",
            "git stash",
            "grep -R a",
            "grep -f a",
            "grep a --include -e /etc/passwd",
            "rg --pre=sh a",
            "find . -delete",
            "find . -name a -exec sh ';'",
            "find -L .",
            "sed -i 1p a",
            "sed -n '1w a' b",
            "sed -n 1p -e '1e sh'",
            "sort -o a",
            "tail -f a",
            "uniq a b",
            "wc --files0-from=a",
        ] {
            assert_eq!(ReadCommand::parse(command), None, "{command}");
        }
    }
}
