//! The output of Python's unittest.

use midwatch_api::evidence::FailureCause;

use super::cause::classify_message;
use super::tally::Tally;
use super::text::{pair_lines, split_number, starts_with_any};

/// Adds the unittest runs in `lines` to `tally`.
pub fn parse_unittest(lines: &[&str], tally: &mut Tally) {
    // unittest counts a module that does not load as a test.
    let mut load_failure_count = 0;
    let mut has_failures = false;
    for (previous, line) in pair_lines(lines) {
        if previous.starts_with("======")
            && let Some((status @ ("FAIL" | "ERROR"), name)) = line.split_once(": ")
        {
            has_failures = true;
            if status == "FAIL" {
                tally.add_failure(name, FailureCause::Assertion);
            } else if name.contains("unittest.loader._FailedTest") {
                load_failure_count += 1;
                tally.open_failure(name, FailureCause::Build);
            } else {
                tally.open_failure(name, FailureCause::Error);
            }
        } else if let Some(count) = parse_summary(previous, line) {
            tally.finish_run(count.saturating_sub(load_failure_count));
            (load_failure_count, has_failures) = (0, false);
        } else if !has_failures && line.ends_with(", in loadTestsFromNames") {
            // A module that the command line names aborts the run if it does not load.
            tally.add_executed(0);
            tally.open_failure("unittest", FailureCause::Build);
        } else if previous.starts_with("  ")
            && !line.starts_with(' ')
            && let Some(cause) = classify_message(line)
        {
            // The failure stays open, since the last exception of a chain is the cause.
            tally.set_cause(cause);
        }
    }
}

/// Returns the number of executed tests from lines such as `Ran 2 tests in 0.1s`, `OK (skipped=1)`.
fn parse_summary(count_line: &str, status_line: &str) -> Option<u32> {
    let (total, remainder) = split_number(count_line.strip_prefix("Ran ")?)?;
    let excluded_counts = ["skipped=", "expected failures=", "unexpected successes="]
        .into_iter()
        .filter_map(|label| Some(split_number(status_line.split_once(label)?.1)?.0));
    (remainder.starts_with(" test") && starts_with_any(status_line, &["OK", "FAILED", "NO TESTS"]))
        .then(|| excluded_counts.fold(total, u32::saturating_sub))
}
