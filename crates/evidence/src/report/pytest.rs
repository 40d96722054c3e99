//! The output of pytest.

use std::collections::VecDeque;
use std::mem;

use midwatch_api::evidence::FailureCause;

use super::cause::{classify_build_error, classify_message};
use super::tally::{MAX_FAILURES, Tally};
use super::text::{pair_lines, split_number, starts_with_any, sum_counts, take_before};

const OUTCOMES: &[&str] = &[
    " passed",
    " failed",
    " skipped",
    " deselected",
    " xfailed",
    " xpassed",
    " warning",
    " error",
];

/// A traceback, whose entry in the short summary follows in the same order.
struct Traceback<'a> {
    title: &'a str,
    /// The message of the last exception in the chain.
    message: &'a str,
}

/// The state of one run.
#[derive(Default)]
struct Run<'a> {
    /// The title of the current section, such as `FAILURES`.
    section: &'a str,
    errors: VecDeque<Traceback<'a>>,
    failures: VecDeque<Traceback<'a>>,
    /// The executed tests in the progress lines: the only count that `-qq` prints.
    progress_count: Option<u32>,
    /// pytest counts a subtest only if it fails, so these are subtracted.
    failed_subtest_count: u32,
}

/// Adds the pytest runs in `lines` to `tally`.
pub fn parse_pytest(lines: &[&str], tally: &mut Tally) {
    let mut run = Run::default();
    for (previous, line) in pair_lines(lines) {
        if let Some(count) = parse_summary(line) {
            let count = count.saturating_sub(run.failed_subtest_count);
            // The progress lines belong to an earlier `-qq` run if this one collected nothing.
            run.progress_count = run.progress_count.max(Some(count));
            run.finish(tally);
        } else if let Some(title) = parse_heading(line, '=') {
            if title == "test session starts" {
                run.finish(tally);
            } else if matches!(title, "ERRORS" | "FAILURES" | "short test summary info") {
                // With `-x`, the last progress line has no percentage.
                run.add_progress(count_progress(previous).unwrap_or(0));
            }
            run.section = title;
        } else if line.ends_with("%]")
            && let Some(count) = count_progress(take_before(line, " "))
        {
            if !run.section.is_empty() {
                run.finish(tally);
            }
            run.add_progress(count);
            run.section = if line.ends_with("[100%]") { "end of progress" } else { "" };
        } else if let Some(path) = line.strip_prefix("ImportError while loading conftest ") {
            run.finish(tally);
            run.section = "conftest";
            tally.add_executed(0);
            tally.open_failure(path.trim_matches(['\'', '.']), FailureCause::Build);
        } else {
            run.read_section_line(previous, line, tally);
        }
    }
    run.finish(tally);
}

impl<'a> Run<'a> {
    fn add_progress(&mut self, count: u32) {
        self.progress_count = Some(self.progress_count.unwrap_or(0).saturating_add(count));
    }

    fn read_section_line(&mut self, previous: &str, line: &'a str, tally: &mut Tally) {
        let message = line.strip_prefix("E  ").filter(|_| !previous.starts_with("E  "));
        let tracebacks = match self.section {
            "ERRORS" => &mut self.errors,
            "FAILURES" => &mut self.failures,
            "short test summary info" => return self.read_entry(line, tally),
            "conftest" => return tally.read_message(message.unwrap_or_default()),
            _ => return,
        };
        if let Some(title) = parse_heading(line, '_') {
            // One more than the maximum, which receives the messages of all later tracebacks.
            tracebacks.truncate(MAX_FAILURES);
            tracebacks.push_back(Traceback { title, message: "" });
        } else if let (Some(message), Some(traceback)) = (message, tracebacks.back_mut()) {
            traceback.message = message;
        }
    }

    /// Reads an entry of the short summary, such as `FAILED a.py::test - message`.
    fn read_entry(&mut self, line: &str, tally: &mut Tally) {
        let (entry, traceback) = if let Some(entry) = line.strip_prefix("ERROR ") {
            (entry, self.errors.pop_front())
        } else if let Some(entry) = line.strip_prefix("FAILED ") {
            (entry, self.failures.pop_front())
        } else if let Some(entry) = line.strip_prefix("SUBFAILED") {
            self.failed_subtest_count += 1;
            (entry, self.failures.pop_front())
        } else {
            return;
        };
        let (name, truncated_message) = split_entry(entry);
        let message = traceback.map_or(truncated_message, |traceback| traceback.message);
        tally.add_failure(name, classify_failure(message, !name.contains("::")));
    }

    /// Adds the count and the tracebacks that had no entry to `tally`, and resets the state.
    fn finish(&mut self, tally: &mut Tally) {
        let run = mem::take(self);
        let Some(count) = run.progress_count else { return };
        for Traceback { title, message } in run.errors.into_iter().chain(run.failures) {
            let path = title.strip_prefix("ERROR collecting ");
            tally.add_failure(path.unwrap_or(title), classify_failure(message, path.is_some()));
        }
        tally.finish_run(count);
    }
}

fn classify_failure(message: &str, is_collection_error: bool) -> FailureCause {
    if is_collection_error {
        classify_build_error(message)
    } else {
        classify_message(message).unwrap_or(FailureCause::Error)
    }
}

/// Splits `entry` into name and message at the first ` - ` outside the name's parameters.
fn split_entry(entry: &str) -> (&str, &str) {
    let name = take_before(entry, " - ");
    let name_length = if name.contains('[') && !name.contains(']') {
        entry.find("] - ").map_or(entry.len(), |index| index + 1)
    } else {
        name.len()
    };
    let (name, message) = entry.split_at(name_length);
    (name, message.trim_start_matches(" - "))
}

/// Returns the title in a line such as `=== title ===`, where `fill` is `=`.
fn parse_heading(line: &str, fill: char) -> Option<&str> {
    let title = line.strip_circumfix(fill, fill)?.trim_matches(fill).strip_circumfix(' ', ' ')?;
    // `_ _ _ _` separates the frames of a traceback.
    (!title.starts_with("_ ")).then_some(title)
}

/// Returns the number of executed tests in a line such as `1 failed, 2 passed in 0.10s`.
fn parse_summary(line: &str) -> Option<u32> {
    let summary = parse_heading(line, '=').unwrap_or(line);
    if summary.starts_with("no tests ran in ") {
        return Some(0);
    }
    let (_, remainder) = split_number(summary)?;
    let (outcomes, duration) = remainder.rsplit_once(" in ")?;
    take_before(duration, " (").strip_suffix('s')?.parse::<f32>().ok()?;
    (starts_with_any(outcomes, OUTCOMES) || outcomes.contains(" collected"))
        .then(|| sum_counts(summary, &["passed", "failed"]))
}

/// Returns the number of executed tests in progress characters such as `..sF`.
fn count_progress(characters: &str) -> Option<u32> {
    let count = characters.bytes().try_fold(0, |count, character| match character {
        b'.' | b'F' => Some(count + 1),
        b'E' | b's' | b'x' | b'X' | b'u' | b',' | b'-' => Some(count),
        _ => None,
    });
    count.filter(|_| !characters.is_empty())
}
