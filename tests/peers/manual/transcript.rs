//! Compares a command's actual output with the output that a page shows.

use std::collections::HashMap;

use regex_lite::{Captures, Regex, escape};

const ID: &str = r"\b(?:[stic]_[0-9a-z]{10}|run_\d+_[0-9a-f]{10})\b";
const TIME: &str = r"\b\d+(?:\.\d)?s\b";

/// A command, and the output lines that the page shows for it.
pub struct ExampleCommand {
    pub command: String,
    pub expected_lines: Vec<String>,
}

/// The commands of a `console` block.
pub fn split(block: &str) -> Vec<ExampleCommand> {
    let mut commands: Vec<ExampleCommand> = Vec::new();
    for line in block.replace("\\\n", "").lines() {
        match line.strip_prefix("$ ") {
            Some(command) => commands
                .push(ExampleCommand { command: command.into(), expected_lines: Vec::new() }),
            None if line.trim_matches([' ', '…']).is_empty() => {}
            None => {
                commands.last_mut().expect("a `$` comes first").expected_lines.push(line.into());
            }
        }
    }
    commands
}

/// Maps each id that the page shows to the actual id.
#[derive(Default)]
pub struct IdMap(HashMap<String, String>);

impl IdMap {
    pub fn substitute(&self, command: &str) -> String {
        let real =
            |id: &Captures<'_>| self.0.get(&id[0]).map_or(&id[0], |actual| actual).to_owned();
        Regex::new(ID).unwrap().replace_all(command, real).into_owned()
    }

    /// Returns the first of `expected_lines` that `output` does not contain in order.
    pub fn find_first_missing<'a>(
        &mut self,
        expected_lines: &'a [String],
        output: &str,
    ) -> Option<&'a String> {
        let mut printed = output.lines();
        expected_lines
            .iter()
            .find(|expected| !printed.any(|printed| self.matches(expected, printed)))
    }

    fn matches(&mut self, expected: &str, printed: &str) -> bool {
        let collapse_whitespace =
            |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
        let (id, time) = (Regex::new(ID).unwrap(), Regex::new(TIME).unwrap());
        let mask_durations =
            |line| time.replace_all(&collapse_whitespace(line), "TIME").into_owned();
        let pattern = escape(&mask_durations(expected)).replace('…', ".*");
        let pattern = Regex::new(&format!("^{}$", id.replace_all(&pattern, r"(\w+)"))).unwrap();
        let printed = mask_durations(printed);
        let Some(found) = pattern.captures(&printed) else { return false };
        let real = found.iter().skip(1).flatten().map(|capture| capture.as_str().to_owned());
        self.0.extend(id.find_iter(expected).map(|capture| capture.as_str().to_owned()).zip(real));
        true
    }
}

#[test]
fn transcript_matching_ignores_only_ids_durations_and_elisions() {
    let block = "$ run\ns_0123456789 done in 4.0s\n…\nchanged …\n$ logs s_0123456789";
    let [run, logs] = &split(block)[..] else { panic!() };
    let mut ids = IdMap::default();
    let mut missing = |output| ids.find_first_missing(&run.expected_lines, output).cloned();
    assert_eq!(
        missing("s_abcdefghij failed in 1s\nchanged a"),
        Some(run.expected_lines[0].clone())
    );
    assert_eq!(missing("changed a\ns_abcdefghij done in 1s"), Some(run.expected_lines[1].clone()));
    assert_eq!(missing("s_abcdefghij  done in 1s\nmore\nchanged a"), None);
    assert_eq!(ids.substitute(&logs.command), "logs s_abcdefghij");
}
