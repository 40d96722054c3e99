//! The examples that `--help` and the man pages end with.

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Command, CommandFactory};

use crate::cli::Cli;
use crate::ui::{BOLD, apply_style};

/// One example per line. Each is listed in the help of the command that it calls.
const EXAMPLES: &str = include_str!("examples.txt");

/// Builds the command line with its examples. Successful parsing does not need them and skips this.
pub fn build_command() -> Command {
    // Call `build`, because a subcommand's arguments are otherwise deferred until it is selected.
    let mut command = Cli::command();
    command.build();
    add_examples(command, "")
}

/// Returns the parse error to print: help output gets examples, and an unexpected positional
/// argument gets a quoting tip.
pub fn enrich_parse_error(error: clap::Error) -> clap::Error {
    let mut error = build_command().try_get_matches().err().unwrap_or(error);
    let is_unexpected_positional = error.kind() == ErrorKind::UnknownArgument
        && matches!(error.get(ContextKind::InvalidArg), Some(ContextValue::String(argument)) if !argument.starts_with('-'));
    if is_unexpected_positional {
        let tip = "to pass several words as one prompt or command, put them in quotes";
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}

fn add_examples(command: Command, parent: &str) -> Command {
    let path = format!("{parent}{} ", command.get_name());
    let lines: String = find_examples(&path).flat_map(|line| ["\n  ", line]).collect();
    let command = command.mut_subcommands(|child| add_examples(child, &path));
    if parent.is_empty() || lines.is_empty() {
        return command;
    }
    command.after_help(apply_style(BOLD.underline(), "Examples:") + &lines)
}

fn find_examples(path: &str) -> impl Iterator<Item = &'static str> {
    EXAMPLES.lines().filter(move |line| format!("{line} ").contains(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_an_example() {
        let root = build_command();
        let mut commands: Vec<_> = root.get_subcommands().collect();
        while let Some(command) = commands.pop() {
            if !command.is_hide_set() && command.get_name() != "help" {
                assert!(command.get_after_help().is_some(), "`{command}` needs an example");
                commands.extend(command.get_subcommands());
            }
        }
    }

    #[test]
    fn every_argument_has_help_text() {
        let (root, mut undocumented) = (build_command(), Vec::new());
        let mut commands = vec![&root];
        while let Some(command) = commands.pop() {
            let without_help =
                command.get_arguments().filter(|argument| argument.get_help().is_none());
            undocumented.extend(without_help.map(|argument| format!("{command} {argument}")));
            commands
                .extend(command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()));
        }
        assert_eq!(undocumented, [""; 0]);
    }

    /// The doc comment of a flattened struct would replace the description when the command is
    /// built.
    #[test]
    fn building_preserves_command_descriptions() {
        fn assert_same_description(declared: &Command, built: &Command) {
            assert_eq!(declared.get_about(), built.get_about(), "{declared}");
            for child in declared.get_subcommands() {
                assert_same_description(child, built.find_subcommand(child.get_name()).unwrap());
            }
        }
        assert_same_description(&Cli::command(), &build_command());
    }

    #[test]
    fn every_example_parses() {
        for line in EXAMPLES.lines() {
            let words = shlex::split(line).unwrap();
            let start = words.iter().rposition(|word| word == "midwatch").unwrap();
            let arguments = words[start..].iter().take_while(|word| !matches!(&***word, "<" | ">"));
            Cli::command()
                .try_get_matches_from(arguments)
                .unwrap_or_else(|error| panic!("{line}\n{error}"));
        }
    }
}
