//! The spec reporter of node:test, and TAP from any producer, such as node:test and tape.
//!
//! node:test reports a file that does not load, or that has no tests, as one test named by its
//! path. That is not an executed test.

use std::mem;

use midwatch_api::evidence::FailureCause;

use super::cause::{classify_build_error, parse_exception_type};
use super::tally::Tally;
use super::text::{pair_lines, split_number, starts_with_any};

/// Adds the runs of node:test's spec reporter in `lines` to `tally`.
pub fn parse_spec(lines: &[&str], tally: &mut Tally) {
    let mut file_count = 0;
    let mut suite = "";
    let mut load_error = "";
    for (previous, line) in pair_lines(lines) {
        if let Some((label, count)) = line.strip_prefix("ℹ ").and_then(|text| text.split_once(' '))
        {
            if let ("pass" | "fail" | "cancelled", Ok(count)) = (label, count.parse::<u32>()) {
                let excluded_count = count.min(file_count);
                file_count -= excluded_count;
                tally.finish_run(count - excluded_count);
            }
        } else if let Some(name) = line.strip_prefix("▶ ") {
            suite = name;
        } else if let Some(result) = line.strip_prefix(['✔', '✖', '⚠']) {
            let name = result.rsplit_once(" (").map_or(result, |(name, _)| name).trim_start();
            let has_failed = line.starts_with('✖') && result.ends_with("ms)");
            let is_file = name != suite && is_script_path(name);
            let load_error = mem::take(&mut load_error);
            tally.close_failures();
            if previous.starts_with("test at ") {
                // Without process isolation, a file's load error is printed only here.
                if has_failed && !(is_file && tally.reopen_failure(name)) {
                    tally.open_failure(name, FailureCause::Error);
                }
            } else if is_file {
                file_count += 1;
                if has_failed {
                    tally.add_failure(name, classify_build_error(load_error));
                }
            }
        } else if line.starts_with(' ') {
            tally.read_message(line);
        } else if parse_exception_type(line).is_some() {
            load_error = line;
        }
    }
}

/// Adds the TAP streams in `lines` to `tally`.
pub fn parse_tap(lines: &[&str], tally: &mut Tally) {
    let mut is_tap = false;
    let mut count = 0_u32;
    let mut is_counted = false;
    let mut follows_subtest = false;
    // tape names a test in a comment, and each of its assertions in a test point.
    let mut tape_test = None;
    let mut load_error = "";
    for &line in lines {
        let text = line.trim_ascii_start();
        if line.starts_with("TAP version ") || line.strip_prefix("1..").is_some_and(is_plan_end) {
            is_tap = true;
            tally.close_failures();
        } else if let Some((has_failed, name)) = parse_test_point(text) {
            let is_subtest = text.len() < line.len();
            let is_file = !is_subtest && !follows_subtest && is_script_path(name);
            let is_excluded = has_directive(name);
            let load_error = mem::take(&mut load_error);
            follows_subtest = is_subtest;
            is_counted = !is_file && !is_excluded;
            count += u32::from(is_counted);
            tally.close_failures();
            if has_failed && is_file {
                tally.add_failure(name, classify_build_error(load_error));
            } else if has_failed && !is_excluded {
                let name =
                    tape_test.map_or_else(|| name.to_owned(), |test| format!("{test}: {name}"));
                tally.open_failure(&name, FailureCause::Error);
            }
        } else if let Some(comment) = line.strip_prefix("# ") {
            tape_test = Some(comment).filter(|comment| !comment.starts_with("Subtest: "));
            if parse_exception_type(comment).is_some() {
                load_error = comment;
            }
        } else if text == "type: 'suite'" {
            count -= u32::from(mem::take(&mut is_counted));
        } else if text == "failureType: 'subtestsFailed'" {
            tally.discard_open_failures();
        } else if text.starts_with("operator: ") && text != "operator: error" {
            tally.set_cause(FailureCause::Assertion);
            tally.close_failures();
        } else {
            tally.read_message(text);
        }
    }
    if is_tap {
        tally.finish_run(count);
    }
}

/// Returns whether a line such as `not ok 1 - name` is a failure, and its description.
fn parse_test_point(text: &str) -> Option<(bool, &str)> {
    let negated = text.strip_prefix("not ");
    let (_, description) = split_number(negated.unwrap_or(text).strip_prefix("ok ")?)?;
    Some((negated.is_some(), description.trim_start_matches([' ', '-'])))
}

/// Returns whether `text` can follow the `1..` of a plan.
fn is_plan_end(text: &str) -> bool {
    split_number(text).is_some_and(|(_, comment)| comment.is_empty() || comment.starts_with(" #"))
}

/// Returns whether `description` has a `SKIP` or `TODO` directive after an unescaped `#`.
fn has_directive(description: &str) -> bool {
    description.match_indices("# ").any(|(index, _)| {
        let (before, comment) = description.split_at(index);
        !before.ends_with('\\')
            && starts_with_any(comment, &["# SKIP", "# skip", "# TODO", "# todo"])
    })
}

fn is_script_path(name: &str) -> bool {
    !name.contains(' ')
        && matches!(name.rsplit_once('.'), Some((_, "js" | "cjs" | "mjs" | "ts" | "cts" | "mts")))
}
