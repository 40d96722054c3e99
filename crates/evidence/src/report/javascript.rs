//! The output of Jest, Vitest, Mocha, AVA and uvu.

use std::collections::VecDeque;

use midwatch_api::evidence::FailureCause;

use super::tally::{MAX_FAILURES, Tally};
use super::text::{pair_lines, split_number, starts_with_any, sum_counts, take_before};

/// Adds the Jest runs in `lines` to `tally`.
pub fn parse_jest(lines: &[&str], tally: &mut Tally) {
    let mut path = "";
    let mut is_repetition = false;
    for &line in lines {
        if line.starts_with("Tests: ") && line.ends_with(" total") {
            tally.finish_run(sum_counts(line, &["passed", "failed"]));
            is_repetition = false;
        } else if line.starts_with("No tests found, exiting with code ") {
            tally.finish_run(0);
        } else if line == "Summary of all failing tests" {
            is_repetition = true;
        } else if let Some(text) = line.strip_prefix("FAIL ") {
            path = take_before(text, " (");
        } else if let Some(name) = line.strip_prefix("  ● ") {
            match name {
                _ if is_repetition || name == "Console" => tally.close_failures(),
                "Test suite failed to run" => tally.open_failure(path, FailureCause::Build),
                _ => tally.open_failure(name, FailureCause::Error),
            }
        } else {
            tally.read_message(line);
        }
    }
}

/// Adds the Vitest runs in `lines` to `tally`.
pub fn parse_vitest(lines: &[&str], tally: &mut Tally) {
    for (previous, line) in pair_lines(lines) {
        if previous.starts_with(" Test Files ") && line.trim_start().starts_with("Tests ") {
            tally.finish_run(sum_counts(line, &["passed", "failed"]));
        } else if line.starts_with("No test files found, exiting with code ") {
            tally.finish_run(0);
        } else if let Some(name) = line.strip_prefix(" FAIL  ") {
            // Consecutive failures share one message.
            if !previous.starts_with(" FAIL  ") {
                tally.close_failures();
            }
            match name.split_once(" [ ") {
                Some((path, _)) if !path.contains(" > ") => {
                    tally.open_grouped_failure(path, FailureCause::Build);
                }
                _ => tally.open_grouped_failure(name, FailureCause::Error),
            }
        } else {
            tally.read_message(line);
        }
    }
}

/// Adds the Mocha runs in `lines` to `tally`.
pub fn parse_mocha(lines: &[&str], tally: &mut Tally) {
    // The numbers of the failures that the current run has yet to print.
    let mut failure_numbers = 0..0;
    let mut lines = lines.iter();
    while let Some(line) = lines.next() {
        match line.strip_prefix("  ").and_then(split_number) {
            Some((count, " failing")) => {
                tally.finish_run(count);
                failure_numbers = 1..count.saturating_add(1);
            }
            Some((number, text)) if failure_numbers.contains(&number) && text.starts_with(") ") => {
                failure_numbers.start = number + 1;
                // The name has one line for each suite, and ends with a colon.
                let mut name = text.trim_start_matches(") ").to_owned();
                while !name.ends_with(':')
                    && let Some(line) = lines.next()
                {
                    name.extend([" ", line.trim_start()]);
                }
                tally.open_failure(name.trim_end_matches(':'), FailureCause::Error);
            }
            _ => {
                if let Some(count) = parse_mocha_passed_count(line) {
                    tally.finish_run(count);
                } else if let Some(message) = line.strip_prefix(" Exception during run: ") {
                    tally.add_executed(0);
                    tally.open_failure("mocha", FailureCause::Build);
                    tally.read_message(message);
                } else {
                    tally.read_message(line);
                }
            }
        }
    }
}

/// Returns the count in a line such as `  2 passing (12ms)`.
fn parse_mocha_passed_count(line: &str) -> Option<u32> {
    let (count, label) = split_number(line.strip_prefix("  ")?)?;
    label.starts_with(" passing (").then_some(count)
}

/// Adds the AVA runs in `lines` to `tally`.
pub fn parse_ava(lines: &[&str], tally: &mut Tally) {
    const OTHER_LABELS: &[&str] = &[" test skipped", " tests skipped", " uncaught exception"];
    // The summary omits the passed tests if a test failed.
    let mut passed_count = 0;
    // Each is a name and a message with no separator. The name recurs alone, above the details.
    let mut failure_lines = VecDeque::new();
    for &line in lines {
        // node:test and Mocha mark a passed test as AVA does.
        if line.starts_with("ℹ tests ") || parse_mocha_passed_count(line).is_some() {
            passed_count = 0;
        }
        let Some(text) = line.strip_prefix("  ") else { continue };
        if let Some((count, label)) = split_number(text) {
            let executed = match label {
                " test passed" | " tests passed" => count,
                " test failed" | " tests failed" => count.saturating_add(passed_count),
                _ if starts_with_any(label, OTHER_LABELS) => 0,
                _ => continue,
            };
            tally.finish_run(executed);
            passed_count = 0;
        } else if let Some(name) = text.strip_prefix("✔ ") {
            passed_count += u32::from(!name.starts_with("[expected fail]"));
        } else if let Some(path) = text.strip_prefix("Uncaught exception in ") {
            tally.open_failure(path, FailureCause::Build);
        } else if starts_with_any(text, &["✘ No tests found in ", "✘ Couldn’t find any files"])
        {
            tally.finish_run(0);
        } else if let Some(failure_line) = text.strip_prefix("✘ [fail]: ") {
            failure_lines.push_back(failure_line);
            failure_lines.truncate(MAX_FAILURES);
        } else if let Some(message) = failure_lines.front().and_then(|line| line.strip_prefix(text))
        {
            if starts_with_any(message, &[" Error thrown in test", " Rejected promise returned"]) {
                tally.open_failure(text, FailureCause::Error);
            } else {
                tally.add_failure(text, FailureCause::Assertion);
            }
            failure_lines.pop_front();
        } else {
            tally.read_message(text);
        }
    }
}

/// Adds the uvu runs in `lines` to `tally`.
pub fn parse_uvu(lines: &[&str], tally: &mut Tally) {
    for (previous, line) in pair_lines(lines) {
        if line.starts_with("  Passed: ")
            && let Some(total) = previous.strip_prefix("  Total: ")
            && let Ok(total) = total.trim_start().parse()
        {
            tally.finish_run(total);
        } else if let Some(name) = line.strip_prefix("   FAIL  ") {
            tally.open_failure(&name.replace('"', ""), FailureCause::Error);
        } else if previous.starts_with("   FAIL  ") {
            // An assertion's message ends with its operator, as in `  (is)`.
            if line.trim_start().contains("  (") {
                tally.set_cause(FailureCause::Assertion);
            } else {
                tally.read_message(line);
            }
        }
    }
}
