//! Test reports: the counts and the failures that test runners print.
//!
//! Each format has a parser that reads the whole output once and ignores the lines of other
//! formats. So a check may run any runners in any order.

mod cause;
mod go;
mod javascript;
mod node;
mod pytest;
mod rust;
mod tally;
#[cfg(test)]
mod tests;
mod text;
mod unittest;

use midwatch_api::evidence::TestReport;

pub use self::go::remove_verbose_lines;
use self::tally::Tally;

/// The environment variables that make runners print what [`parse_report`] needs, each with the
/// text to append to its value after a space.
///
/// `go test` names the tests that pass only with `-test.v`, which other `go` commands ignore.
pub const REPORT_VARIABLES: &[(&str, &str)] = &[("GOFLAGS", "-test.v")];

/// Reads the non-empty lines of an output, which have no trailing whitespace.
type Parser = fn(&[&str], &mut Tally);

const PARSERS: &[Parser] = &[
    pytest::parse_pytest,
    unittest::parse_unittest,
    node::parse_spec,
    node::parse_tap,
    javascript::parse_jest,
    javascript::parse_vitest,
    javascript::parse_mocha,
    javascript::parse_ava,
    javascript::parse_uvu,
    go::parse_go_test,
    rust::parse_cargo_test,
    rust::parse_nextest,
];

/// Returns the sum of the test runners' reports in `output`, or `None` if it has no report.
///
/// `output` is a check's whole stdout and stderr, interleaved, without colour codes and not from a
/// terminal. The time is linear in its length.
pub fn parse_report(output: &str) -> Option<TestReport> {
    let lines: Vec<_> =
        output.lines().map(str::trim_ascii_end).filter(|line| !line.is_empty()).collect();
    let mut total = Tally::default();
    for parse in PARSERS {
        let mut tally = Tally::default();
        parse(&lines, &mut tally);
        total.merge(tally);
    }
    total.into_report()
}
