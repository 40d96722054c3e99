//! Executes the code blocks of the README and each page of `docs/` in order, each page in its own
//! project.
//!
//! | Block | Action |
//! |---|---|
//! | `sh` | Each command is run, and must succeed |
//! | `console` | Each `$` command is run, and must print the lines below it, in order |
//! | `toml` | It becomes `config.toml`, which must load |
//! | `json` | It must parse |
//! | `LANGUAGE file=PATH` | It is saved in the project, for a later command of the page to use |
//! | `text` | Nothing |
//!
//! In a `console` block, `…` matches any text and a duration matches any duration. An id matches
//! any id, and later commands use the actual id instead.

mod page;
mod project;
mod transcript;

use std::collections::HashSet;
use std::thread;

use serde_json::Value;

use self::page::{Block, Page};
use self::project::Project;
use self::transcript::{ExampleCommand, IdMap};

/// Pairs of a substring and a reason. A command that contains the substring is not run, but its
/// `midwatch` arguments are still parsed.
const SKIPPED_COMMANDS: &[(&str, &str)] = &[
    ("cargo test -", "it runs the suites that this test is part of"),
    ("--test chaos", "it takes many minutes; the suites have a short run"),
    ("cargo install", "it takes a release build, and the network"),
    ("tar -xzf midwatch-", ".ci/release.check builds an archive, and unpacks it"),
    ("docker ", "it needs an engine and a registry"),
];

#[test]
fn documented_examples_run_as_shown() {
    let pages = Page::read_all();
    // Pages run sequentially, because they use fixed ports.
    let fails =
        |page: &&Page| thread::scope(|scope| scope.spawn(|| run_page(page)).join().is_err());
    let failed: Vec<_> = pages.iter().filter(fails).map(|page| &page.path).collect();
    assert!(failed.is_empty(), "{failed:?}");

    for (text, _) in SKIPPED_COMMANDS {
        let mut blocks = pages.iter().flat_map(Page::blocks);
        assert!(blocks.any(|block| block.text.contains(text)), "no page has `{text}` any more");
    }
}

fn run_page(page: &Page) {
    let (project, mut ids, mut unused_file) = (Project::new(), IdMap::default(), None);
    for Block { location, language, file, text } in page.blocks() {
        match (&*language, file) {
            (_, Some(path)) => {
                project.write_file(&path, text);
                unused_file = Some(location);
            }
            ("sh" | "console", None) => {
                let commands =
                    if language == "sh" { project.split(&text) } else { transcript::split(&text) };
                for command in &commands {
                    check_command(&project, &mut ids, &location, command);
                }
                unused_file = None;
            }
            ("toml", None) => {
                project.write_config_file(&text);
                let loaded = project.run_cli(&["agents"]);
                assert_eq!(loaded.code, 0, "{location}: {}", loaded.stderr);
            }
            ("json", None) => {
                let mut values = serde_json::Deserializer::from_str(&text).into_iter::<Value>();
                assert!(values.all(|value| value.is_ok()), "{location}: this is not JSON");
            }
            ("text", None) => {}
            _ => {
                panic!("{location}: mark this block as `text`, or add `file=PATH` and use the file")
            }
        }
    }
    assert_eq!(unused_file, None, "no command follows this file");
}

fn check_command(
    project: &Project,
    ids: &mut IdMap,
    location: &str,
    ExampleCommand { command, expected_lines }: &ExampleCommand,
) {
    let is_run = SKIPPED_COMMANDS.iter().all(|(text, _)| !command.contains(text));
    let result = if is_run {
        project.run_in_shell(&ids.substitute(command))
    } else {
        project.check_arguments(command)
    };
    let failure = match ids.find_first_missing(expected_lines, &result.stdout).filter(|_| is_run) {
        Some(line) => format!("did not print `{line}`"),
        // A transcript may show a run that waits for user input (exit code 20).
        None if result.code == 0 || (result.code == 20 && !expected_lines.is_empty()) => return,
        None => format!("exited with {}", result.code),
    };
    panic!("{location}: `{command}` {failure}:\n{}", result.stdout);
}

#[test]
fn documentation_links_resolve_to_files_and_headings() {
    for page in Page::read_all() {
        for link in page.links().iter().filter(|link| !link.starts_with("http")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let page_path = page.path.clone();
            let target =
                if file.is_empty() { page_path } else { page_path.parent().unwrap().join(file) };
            let exists = target.exists()
                && (anchor.is_empty() || Page::read(target).anchors().contains(&anchor.into()));
            assert!(exists, "{}: {link}", page.path.display());
        }
    }
}

#[test]
fn every_config_key_is_documented() {
    let pages = Page::read_all();
    let is_separator = |character: char| !character.is_alphanumeric() && character != '_';
    let code: Vec<_> = pages.iter().flat_map(Page::code).collect();
    let words: HashSet<_> = code.iter().flat_map(|code| code.split(is_separator)).collect();

    let schema = Project::new().run_cli(&["schema", "config"]).assert_exit_code(0).parse_json();
    let (mut pending, mut keys) = (vec![&schema], HashSet::new());
    while let Some(value) = pending.pop() {
        let property_names =
            value["properties"].as_object().into_iter().flat_map(|object| object.keys());
        keys.extend(property_names.map(String::as_str));
        pending.extend(value.as_object().into_iter().flat_map(|object| object.values()));
        pending.extend(value.as_array().into_iter().flatten());
    }
    assert!(keys.contains("turns_per_day"));
    assert_eq!(&keys - &words, HashSet::new());
}
