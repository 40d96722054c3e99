//! The output of `go test`.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use midwatch_api::evidence::FailureCause;

use super::cause::classify_build_error;
use super::tally::Tally;
use super::text::{starts_with_any, take_before};

/// Adds the `go test` runs in `lines` to `tally`.
///
/// Only named tests count, since a package that exits before its tests also prints `ok`.
pub fn parse_go_test(lines: &[&str], tally: &mut Tally) {
    let mut compiled_package = None;
    let mut packages_with_missing_symbols = HashSet::new();
    let mut has_failed_test = false;
    for line in lines.iter().copied().map(decode_event) {
        if let Some((status, name)) = parse_result(&line) {
            tally.add_executed(u32::from(status != "SKIP"));
            // A panic follows the results of a test and of its subtests.
            if !line.starts_with(' ') {
                tally.close_failures();
            }
            if status == "FAIL" {
                has_failed_test = true;
                tally.open_grouped_failure(name, FailureCause::Assertion);
            }
        } else if line.starts_with("panic: ") && !line.starts_with("panic: test timed out") {
            tally.set_cause(FailureCause::Error);
        } else if let Some(text) = line.strip_prefix("FAIL\t") {
            let package = text.split([' ', '\t']).next().unwrap_or(text);
            tally.finish_run(0);
            if packages_with_missing_symbols.remove(package) {
                tally.add_failure(package, FailureCause::MissingSymbol);
            } else if text.ends_with(" failed]") {
                tally.add_failure(package, FailureCause::Build);
            } else if !has_failed_test {
                tally.add_failure(package, FailureCause::Error);
            }
            has_failed_test = false;
        } else if starts_with_any(&line, &["ok  \t", "?   \t"]) {
            tally.finish_run(0);
        } else if parse_marker(&line).is_some() {
            compiled_package = None;
            tally.close_failures();
        } else if let Some(text) = line.strip_prefix("# ") {
            compiled_package = Some(take_before(text, " ").trim_end_matches("_test").to_owned());
        } else if let Some(package) = compiled_package.take_if(|_| {
            line.contains(".go:") && classify_build_error(&line) == FailureCause::MissingSymbol
        }) {
            packages_with_missing_symbols.insert(package);
        }
    }
}

/// Returns `output` without the lines that [`REPORT_VARIABLES`](super::REPORT_VARIABLES) add:
/// Go's `=== RUN` markers, and the results and logs of the tests that did not fail.
pub fn remove_verbose_lines(output: &str) -> String {
    // Tests in different packages may have the same name.
    let mut has_failed = HashMap::new();
    for (status, name) in output.lines().filter_map(parse_result) {
        *has_failed.entry(name).or_insert(false) |= status == "FAIL";
    }
    let mut is_log_verbose = false;
    let is_retained = |line: &&str| {
        let line = line.trim_ascii_end();
        if let Some(name) = parse_marker(line) {
            is_log_verbose = has_failed.get(name) == Some(&false);
            false
        } else if let Some((status, _)) = parse_result(line) {
            is_log_verbose = false;
            status == "FAIL"
        } else if line == "PASS" {
            has_failed.is_empty()
        } else {
            !(is_log_verbose && line.starts_with("    "))
        }
    };
    output.split_inclusive('\n').filter(is_retained).collect()
}

/// Returns the output in `line` if it is an event of `go test -json`, and otherwise `line`.
fn decode_event(line: &str) -> Cow<'_, str> {
    if starts_with_any(line, &["{\"Time\":", "{\"Action\":", "{\"ImportPath\":"])
        && let Ok(event) = serde_json::from_str::<serde_json::Value>(line)
        && let Some(output) = event["Output"].as_str()
    {
        return output.trim_ascii_end().to_owned().into();
    }
    line.into()
}

/// Returns the status and the test's name in a line such as `--- PASS: TestSum (0.00s)`.
fn parse_result(line: &str) -> Option<(&str, &str)> {
    // A result continues the line of a test's output that lacks a final newline.
    let (_, result) = line.strip_suffix("s)")?.rsplit_once("--- ")?;
    let (status, text) = result.split_once(": ")?;
    matches!(status, "PASS" | "FAIL" | "SKIP").then(|| (status, take_before(text, " ")))
}

/// Returns the test's name in a line such as `=== RUN   TestSum`.
fn parse_marker(line: &str) -> Option<&str> {
    let (action, name) = line.strip_prefix("=== ")?.split_at_checked(6)?;
    matches!(action, "RUN   " | "PAUSE " | "CONT  " | "NAME  ").then_some(name)
}
