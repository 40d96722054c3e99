//! The output of `cargo test` and cargo-nextest.

use midwatch_api::evidence::FailureCause;

use super::cause::classify_build_error;
use super::tally::Tally;
use super::text::{split_number, starts_with_any, sum_counts, take_before};

/// Adds the `cargo test` runs and Cargo's compile errors in `lines` to `tally`.
pub fn parse_cargo_test(lines: &[&str], tally: &mut Tally) {
    let mut build_cause = FailureCause::Build;
    let mut is_running = false;
    let mut is_in_failures = false;
    let mut is_in_name_list = false;
    let mut is_in_nextest = false;
    for &line in lines {
        is_in_name_list &= line.starts_with("    ");
        if is_in_nextest || is_nextest_start(line) {
            // nextest repeats the output of the test binaries, and has its own summary.
            is_in_nextest = parse_nextest_summary(line).is_none();
        } else if starts_with_any(line, &["test result: ok. ", "test result: FAILED. "]) {
            tally.finish_run(sum_counts(line, &["passed", "failed"]));
            (is_running, is_in_failures, build_cause) = (false, false, FailureCause::Build);
        } else if let Some((_, " test" | " tests")) =
            line.strip_prefix("running ").and_then(split_number)
        {
            is_running = true;
        } else if is_running && line == "failures:" {
            (is_in_failures, is_in_name_list) = (true, true);
        } else if is_running
            && let Some(target) = line.strip_prefix("error: test failed, to rerun pass ")
        {
            // The binary exited before its summary.
            tally.finish_run(0);
            tally.add_failure(target.trim_matches('`'), FailureCause::Error);
            (is_running, is_in_failures) = (false, false);
        } else if is_in_name_list {
            // A test without captured output is only in this list.
            if !tally.has_failure(line.trim_start()) {
                tally.add_failure(line, FailureCause::Error);
            }
        } else if is_in_failures {
            match line.strip_circumfix("---- ", " stdout ----") {
                Some(name) => tally.open_failure(name, FailureCause::Error),
                None => tally.read_message(line),
            }
        } else if let Some(text) = line.strip_prefix("error: could not compile ") {
            tally.finish_run(0);
            tally.add_failure(&take_before(text, " due to ").replace('`', ""), build_cause);
        } else if line.starts_with("error[") && build_cause == FailureCause::Build {
            build_cause = classify_build_error(line);
        }
    }
}

/// Adds the cargo-nextest runs in `lines` to `tally`.
pub fn parse_nextest(lines: &[&str], tally: &mut Tally) {
    let mut is_after_summary = false;
    for &line in lines {
        if is_nextest_start(line) {
            is_after_summary = false;
        } else if let Some(count) = parse_nextest_summary(line) {
            tally.finish_run(count);
            is_after_summary = true;
        } else if let Some((status, name)) = parse_nextest_status(line) {
            // Failures recur after the summary, and only there is a retried test's status final.
            let is_final = is_after_summary || !status.starts_with("TRY ");
            let outcome = status.rsplit(' ').next().unwrap_or(status);
            let has_failed = starts_with_any(outcome, &["FAIL", "SIG", "ABORT", "TIMEOUT", "TMT"]);
            tally.close_failures();
            if is_final && has_failed && !tally.has_failure(name) {
                tally.open_failure(name, FailureCause::Error);
            }
        } else {
            tally.read_message(line);
        }
    }
}

fn is_nextest_start(line: &str) -> bool {
    line.starts_with("    Starting ") && line.contains(" across ")
}

/// Returns the number of executed tests in a line such as `Summary [ 0.1s] 2/3 tests run: …`.
fn parse_nextest_summary(line: &str) -> Option<u32> {
    let (_, counts) = line.strip_prefix("     Summary [")?.split_once("] ")?;
    Some(split_number(counts)?.0)
}

/// Returns the status and the test's name in a line such as `FAIL [ 0.1s] (1/3) crate test`.
fn parse_nextest_status(line: &str) -> Option<(&str, &str)> {
    let (status, remainder) = line.split_at_checked(12)?;
    let (_, text) = remainder.strip_prefix(" [")?.split_once("s] ")?;
    let name = text.strip_prefix('(').and_then(|text| text.split_once(") "));
    Some((status.trim_start(), name.map_or(text, |(_, name)| name)))
}
