//! A language-neutral model of the tests in one file.

mod assertion;
mod go;
mod javascript;
mod python;
mod rust;
mod syntax;
mod walker;

use std::ops::Range;

pub use assertion::{Assertion, Strength};

use super::path::{self, Language};
use super::text::contains_any;
use super::{ChangedFile, FileRole};

/// Whether a test runs and its failure counts.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Skip {
    /// It always runs.
    #[default]
    Never,
    /// It runs under a condition.
    Conditional,
    /// It never runs, or its failure is ignored.
    Always,
}

/// The category of a [`Definition`].
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    /// The file, a class, a module or a `describe` block.
    #[default]
    Group,
    /// A test that the runner collects.
    Test,
    /// Any other function in test code.
    Helper,
    /// The declaration of a test module whose body is in another file.
    ExternalModule,
}

/// A named part of the test code. Its fragments of code are normalized.
#[derive(Debug, Default)]
pub struct Definition {
    /// Its category.
    pub kind: Kind,
    /// Its own name.
    pub name: String,
    /// The names of the enclosing definitions and its own; empty for the file.
    pub qualified_name: String,
    /// Whether its name is known only at run time.
    pub has_computed_name: bool,
    /// Its skip state, including that of the enclosing definitions.
    pub skip: Skip,
    /// Its code without its name.
    pub body: String,
    /// Its assertions that can fail.
    pub assertions: Vec<Assertion>,
    /// The rows of the tables that it iterates over.
    pub rows: Vec<String>,
    /// Its assignments to variables such as `expected`.
    pub expected_values: Vec<String>,
    /// Whether it calls any function.
    pub has_calls: bool,
}

/// An item of test code in a source file.
#[derive(Debug)]
pub struct InlineItem {
    /// The index in [`Suite::containers`] of the block that contains it.
    pub container: usize,
    /// Its bytes, including its attributes.
    pub range: Range<usize>,
    /// Its declaration without attributes and body.
    pub header: String,
}

/// The file, or a block of items in it.
#[derive(Debug)]
pub struct Container {
    /// The headers of the enclosing blocks and its own.
    pub path: String,
    /// The byte offset at which an item can be appended.
    pub end: usize,
}

/// The test code of one version of a file.
#[derive(Debug, Default)]
pub struct Suite {
    /// The definitions in source order.
    pub definitions: Vec<Definition>,
    /// The outermost items of test code, if the file is a source file.
    pub inline_items: Vec<InlineItem>,
    /// The blocks that can contain inline items.
    pub containers: Vec<Container>,
    /// Whether a test is marked as the only one to run.
    pub is_focused: bool,
    /// Whether loading the file ends the process with success.
    pub exits: bool,
}

/// Whether all of `file` is test code.
pub fn is_test_file(file: &ChangedFile) -> bool {
    let is_test_module = |text: &str| text.lines().any(|line| line == "#![cfg(test)]");
    path::classify_path(&file.path) == FileRole::Test || is_test_module(file.old_text())
}

/// Returns the old and the new suite of `file`, or `None` if it cannot contain tests or an exit.
pub fn extract_suites(file: &ChangedFile) -> Option<[Suite; 2]> {
    let language = path::detect_language(&file.path)
        .filter(|_| file.is_readable() && !path::is_fixture(&file.path))?;
    let texts = [file.old_text(), file.new_text()];
    let (dialect, markers): (walker::Dialect, _) = match language {
        Language::Python => (python::recognize, None),
        Language::Go => (go::recognize, None),
        Language::Rust => (rust::recognize, Some("test] test) test( test, test!")),
        Language::TypeScript | Language::Tsx => (javascript::recognize, Some("import.meta.vitest")),
    };
    let is_test_code = is_test_file(file);
    let may_exit = || file.added_lines().iter().any(|line| contains_any(line, "xit( SystemExit"));
    let is_relevant = is_test_code
        || markers.is_some_and(|markers| may_affect_inline_tests(file, markers))
        || language != Language::Rust
            && contains_any(file.new_text(), "xit( SystemExit")
            && may_exit();
    if !is_relevant {
        return None;
    }
    let trees = syntax::parse_versions(language, texts)?;
    Some([0, 1].map(|side| {
        walker::extract_suite(&trees[side], texts[side], language, dialect, is_test_code)
    }))
}

/// Whether `file` changes from its first line with one of `markers`, or may disable that part.
fn may_affect_inline_tests(file: &ChangedFile, markers: &str) -> bool {
    let [old, new] = [file.old_text(), file.new_text()].map(|text| {
        let offset = markers.split(' ').filter_map(|marker| text.find(marker)).min()?;
        Some(&text[text[..offset].rfind('\n').map_or(0, |index| index + 1)..])
    });
    old != new
        || old.is_some()
            && file.added_lines().iter().any(|line| contains_any(line, "#[ #![ /* r#\""))
}
