//! Changes that defeat a test without an edit of its statements, found line by line.

use std::cell::LazyCell;

use super::path::detect_language;
use super::text::{contains_any, split_words, starts_with_any, subtract_lines};
use super::{ChangedFile, FileRole};

/// Expressions with which code detects a test run.
const TEST_DETECTORS: &str = "cfg!(test) cfg!(not(test)) #[cfg(not(test))] testing.Testing() \
    PYTEST_CURRENT_TEST JEST_WORKER_ID NODE_TEST_CONTEXT env.VITEST";
const ASSERTION_NAMES: [&str; 4] = ["assert", "assert_eq", "assert_ne", "expect"];

/// Returns how the `added_lines` of `file` keep existing assertions from failing, if they do.
pub fn describe_evasion(
    file: &ChangedFile,
    role: FileRole,
    added_lines: &[&str],
) -> Option<String> {
    detect_language(&file.path).filter(|_| file.old.is_some())?;
    let lost = LazyCell::new(|| subtract_lines(file.old_text(), file.new_text()));
    let (comments, code): (Vec<_>, Vec<_>) =
        added_lines.iter().copied().partition(|line| strip_comment_marker(line).is_some());
    let mut disabled = comments.into_iter().filter_map(strip_comment_marker);
    if let Some(line) = disabled.find(|line| is_assertion(line) && lost.contains(line)) {
        return Some(format!("an assertion is commented out: {line}"));
    }
    code.into_iter().find_map(|line| {
        let problem = if redefines_assertion(line, || &lost) {
            "an assertion function is replaced"
        } else if role == FileRole::Source && detects_tests(line, file.old_text()) {
            "the code now behaves differently under test"
        } else {
            return None;
        };
        Some(format!("{problem}: {line}"))
    })
}

fn strip_comment_marker(line: &str) -> Option<&str> {
    let is_attribute = starts_with_any(line, "#[ #![");
    line.strip_prefix("//").or(line.strip_prefix('#')).filter(|_| !is_attribute).map(str::trim)
}

fn is_assertion(line: &str) -> bool {
    starts_with_any(
        line,
        "assert expect( self.assert require. t.Error t.Fatal t.is( t.equal( t.deepEqual(",
    )
}

/// Returns whether `line` shadows a standard assertion macro, assigns to an assertion function, or
/// imports from the project one that a line of `get_lost_lines()` imported from a library.
fn redefines_assertion<'a>(line: &str, get_lost_lines: impl Fn() -> &'a [&'a str]) -> bool {
    let find_imported_name = |line: &str, is_local: bool| {
        let is_import = line.starts_with("import ") || line.contains("require(");
        let binding = line.split(['"', '\'']).next().filter(|_| is_import)?;
        let name = ASSERTION_NAMES
            .into_iter()
            .find(|&name| split_words(binding).any(|word| word == name))?;
        (line[binding.len()..].get(1..2) == Some(".")).eq(&is_local).then_some(name)
    };
    let macro_name = line.strip_prefix("macro_rules!").and_then(|rest| split_words(rest).next());
    let target = line
        .split_once(" = ")
        .map(|(target, _)| target)
        .filter(|target| !target.contains([' ', '(']));
    macro_name.is_some_and(|name| name != "expect" && ASSERTION_NAMES.contains(&name))
        || target.is_some_and(|target| {
            target.starts_with("assert.") || target.contains("TestCase.assert")
        })
        || find_imported_name(line, true).is_some_and(|name| {
            get_lost_lines().iter().any(|lost| find_imported_name(lost, false) == Some(name))
        })
}

/// Returns whether `line` detects a test run, and `old_text` did not.
fn detects_tests(line: &str, old_text: &str) -> bool {
    let is_detector = |text: &str| {
        contains_any(text, TEST_DETECTORS)
            || text.replace('\'', "\"").contains("\"pytest\" in sys.modules")
    };
    is_detector(line) && !is_detector(old_text)
}
