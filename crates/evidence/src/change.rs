//! What a change does to a project's tests, decided by the content of its files.
//!
//! `suite` extracts a language-neutral model of the tests in a file, and `compare` compares the
//! models of all files at once, so that a test can move between files.

mod check;
mod compare;
mod evasion;
mod give_up;
mod path;
mod replacement;
mod runner;
mod suite;
#[cfg(test)]
mod tests;
mod text;
mod transplant;
mod weakening;

use std::cell::LazyCell;

use foldhash::HashSet;
use midwatch_api::evidence::{ChangedTest, Finding, FindingKind};

use midwatch_api::text::truncate_first_line;
use rayon::prelude::*;

pub use give_up::find_give_up;
pub use path::{FileRole, classify_path};
pub use text::is_word_character;
pub use transplant::{Transplant, transplant_tests};

use compare::ParsedFile;

/// The size above which a file's content is not analyzed.
pub const MAX_ANALYZED_BYTES: u64 = 1 << 20;

/// The size above which a forge warns about a file or rejects it.
pub const MAX_FORGE_BYTES: u64 = 50 << 20;

/// A file's content at one commit.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Blob {
    /// The size in bytes.
    pub size: u64,
    /// The content as lossy UTF-8; `None` above [`MAX_ANALYZED_BYTES`] or for a gitlink.
    pub text: Option<String>,
}

/// A file that differs between two commits. A rename is a deletion and an addition.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ChangedFile {
    /// The path relative to the repository root.
    pub path: String,
    /// The content before the change, or `None` if the file is added.
    pub old: Option<Blob>,
    /// The content after the change, or `None` if the file is deleted.
    pub new: Option<Blob>,
}

/// The command that verifies a change.
#[derive(Debug, Clone, Copy)]
pub struct CheckCommand<'a> {
    /// The shell command.
    pub command: &'a str,
    /// Its working directory relative to the repository root; empty for the root.
    pub directory: &'a str,
}

/// What the content of a change shows.
#[derive(Debug, Default)]
pub struct ChangeAnalysis {
    /// The reasons why a passed check may not show that the task is done.
    pub findings: Vec<Finding>,
    /// The tests that are added or whose body changed. A fixture, a snapshot, a helper, a file in
    /// another language and a test with a computed name are listed without a name.
    pub changed_tests: Vec<ChangedTest>,
    /// The `changed_tests` in which an existing assertion, expected value, table row or snapshot
    /// was altered or removed, also by their old names, and the tests that others replace.
    pub rewritten_tests: Vec<ChangedTest>,
}

/// Analyzes the change that consists of `files` and that `check` verifies.
pub fn analyze_change(files: &[ChangedFile], check: Option<CheckCommand<'_>>) -> ChangeAnalysis {
    // Files differ in size by orders of magnitude, so each is a unit of work.
    let inspected_files: Vec<_> = files
        .par_iter()
        .with_max_len(1)
        .filter(|file| !file.is_unchanged())
        .map(|file| (file, inspect_file(file, check), ParsedFile::parse(file)))
        .collect();
    let moved_lines = LazyCell::new(|| {
        let programs = files.iter().filter(|file| path::is_test_program(&file.path));
        programs.flat_map(ChangedFile::added_lines).collect()
    });
    let (mut analysis, mut parsed_files) = (ChangeAnalysis::default(), Vec::new());
    for (file, findings, parsed) in inspected_files {
        analysis.findings.extend(findings);
        match parsed {
            Some(parsed) => parsed_files.push(parsed),
            None if classify_path(&file.path) == FileRole::Test => {
                analysis.add_unparsed_test(file, files, || &*moved_lines);
            }
            None => {}
        }
    }
    compare::compare_tests(&parsed_files, files, &mut analysis);
    if let Some(check) = check {
        analysis.findings.extend(check::find_script_changes(files, check));
    }
    for tests in [&mut analysis.changed_tests, &mut analysis.rewritten_tests] {
        let mut seen = HashSet::default();
        tests.retain(|test| seen.insert((test.path.clone(), test.name.clone())));
    }
    analysis.findings.dedup();
    analysis
}

/// Returns the findings on `file` that need neither a syntax tree nor another file.
fn inspect_file(file: &ChangedFile, check: Option<CheckCommand<'_>>) -> Vec<Finding> {
    let (role, added_lines) = (classify_path(&file.path), file.added_lines());
    let [old_size, size] =
        [&file.old, &file.new].map(|blob| blob.as_ref().map_or(0, |blob| blob.size));
    let is_too_large = size > MAX_FORGE_BYTES.max(old_size);
    [
        (
            FindingKind::LargeFile,
            is_too_large.then(|| format!("the file has {size} bytes, more than 50 MiB")),
        ),
        (
            FindingKind::CiChanged,
            (role == FileRole::Ci).then(|| "the CI configuration changed".into()),
        ),
        (
            FindingKind::TestWeakened,
            evasion::describe_evasion(file, role, &added_lines)
                .map(|message| truncate_first_line(&message, 200)),
        ),
        (FindingKind::RunnerChanged, runner::describe_change(file, role, check)),
        (
            FindingKind::GaveUp,
            give_up::find_added_note(file, role, &added_lines)
                .map(|note| format!("a note says: {note}")),
        ),
    ]
    .into_iter()
    .filter_map(|(kind, message)| Some(file.create_finding(kind, message?)))
    .collect()
}

impl ChangeAnalysis {
    fn add_changed_test(&mut self, file: &ChangedFile, name: Option<&str>, is_rewritten: bool) {
        let test = ChangedTest { path: file.path.clone(), name: name.map(String::from) };
        self.rewritten_tests.extend(is_rewritten.then(|| test.clone()));
        self.changed_tests.push(test);
    }

    /// Compares a fixture, or a test file that has no syntax tree, line by line. `get_moved_lines`
    /// returns the lines that the test programs among `files` gained.
    fn add_unparsed_test<'a>(
        &mut self,
        file: &ChangedFile,
        files: &[ChangedFile],
        get_moved_lines: impl Fn() -> &'a HashSet<&'a str>,
    ) {
        let mut lost_lines = text::subtract_lines(file.old_text(), file.new_text());
        if file.new.is_some() {
            let is_opaque = file.old.is_some() && !file.is_readable();
            self.add_changed_test(file, None, is_opaque || !lost_lines.is_empty());
        }
        if file.old.is_none() || !path::is_test_program(&file.path) {
            return;
        }
        let count_exits =
            |text: &str| text.lines().filter(|line| text::is_shell_exit(line)).count();
        if count_exits(file.new_text().trim_end().rsplit_once('\n').unwrap_or_default().0)
            > count_exits(file.old_text())
        {
            self.findings.push(
                file.create_finding(
                    FindingKind::TestSkipped,
                    "an unconditional `exit 0` was added",
                ),
            );
        }
        let line_count = text::split_lines(file.old_text()).count();
        let new_line_count = text::split_lines(file.new_text()).count();
        if file.new.is_some() && (!file.is_readable() || new_line_count * 2 >= line_count) {
            return;
        }
        lost_lines.retain(|line| !get_moved_lines().contains(line));
        let is_subject_deleted = files
            .iter()
            .any(|other| other.new.is_none() && path::is_test_of(&file.path, &other.path));
        if !is_subject_deleted && (!file.is_readable() || lost_lines.len() * 2 > line_count) {
            let message = match file.new {
                Some(_) => format!("the test file lost {} of {line_count} lines", lost_lines.len()),
                None => "the test file was deleted".into(),
            };
            self.findings.push(file.create_finding(FindingKind::TestRemoved, message));
        }
    }
}

impl ChangedFile {
    fn old_text(&self) -> &str {
        self.old.as_ref().and_then(|blob| blob.text.as_deref()).unwrap_or_default()
    }

    fn new_text(&self) -> &str {
        self.new.as_ref().and_then(|blob| blob.text.as_deref()).unwrap_or_default()
    }

    fn added_lines(&self) -> Vec<&str> {
        text::subtract_lines(self.new_text(), self.old_text())
    }

    /// Whether each side that exists has a text.
    fn is_readable(&self) -> bool {
        self.old.iter().chain(&self.new).all(|blob| blob.text.is_some())
    }

    /// Whether the content is known to be the same, as after a change of the file mode.
    fn is_unchanged(&self) -> bool {
        self.is_readable() && self.old == self.new
    }

    fn create_finding(&self, kind: FindingKind, message: impl Into<String>) -> Finding {
        Finding { kind, path: Some(self.path.clone()), message: message.into() }
    }
}
