//! Deciding what the runs of a check and the content of a change show together.

use midwatch_api::evidence::{
    ChangedTest, CheckRun, Evidence, FailureCause, Finding, FindingKind, TestFailure,
};
use midwatch_api::task::BaseComparison;
use midwatch_api::text::{format_count, truncate_first_line};

use crate::change::{ChangeAnalysis, find_give_up, is_word_character};

/// The maximum number of findings, and of new tests, in one result.
const MAX_LISTED: usize = 100;

/// All that was observed about one result.
#[derive(Default)]
pub struct Observations<'a> {
    /// What the content of the change shows.
    pub analysis: ChangeAnalysis,
    /// The author's last message.
    pub message: &'a str,
    /// The passed check on the result, or `None` if there is no check.
    pub result: Option<CheckRun>,
    /// The check on the base, if it could run. A failure has been confirmed by a second run.
    pub base: Option<CheckRun>,
    /// The check on the base's code with the result's tests, if the result changes tests.
    pub base_with_tests: Option<CheckRun>,
    /// Whether the check has both failed and passed on the result's files, or on the base's. The
    /// verifier's history of checks detects that.
    pub is_flaky: bool,
}

impl Observations<'_> {
    /// Returns how the check compares with the base, and the evidence. The comparison disregards
    /// the findings.
    pub fn assess(self) -> (BaseComparison, Evidence) {
        let (comparison, observed_findings) = (self.compare(), self.list_observed_findings());
        let Self { analysis, result, base, base_with_tests, .. } = self;
        let findings =
            observed_findings.into_iter().chain(analysis.findings).take(MAX_LISTED).collect();
        let new_tests = analysis.changed_tests.into_iter().take(MAX_LISTED).collect();
        (comparison, Evidence { result, base, base_with_tests, new_tests, findings, review: None })
    }

    fn compare(&self) -> BaseComparison {
        match (&self.result, &self.base, &self.base_with_tests) {
            (None, ..) => BaseComparison::Unchecked,
            (_, None, _) => BaseComparison::Passed,
            (_, Some(base), _) if !base.passed => BaseComparison::Fixed,
            (.., Some(run)) if !run.passed && self.is_caused_by_changed_tests(run) => {
                BaseComparison::Fixed
            }
            _ => BaseComparison::StillGreen,
        }
    }

    /// Returns `false` if `run` failed only in tests that the result does not change. Those pass on
    /// the base, which has the same code, so their failure is chance.
    fn is_caused_by_changed_tests(&self, run: &CheckRun) -> bool {
        let failures = list_failures(Some(run));
        let is_related = |failure: &TestFailure| {
            matches!(failure.cause, FailureCause::MissingSymbol | FailureCause::Build)
                || (self.analysis.changed_tests.iter())
                    .any(|test| test.name.is_none() || names_test(failure, test))
        };
        failures.is_empty() || failures.iter().any(is_related)
    }

    /// Returns the findings that the content of the change alone does not show.
    fn list_observed_findings(&self) -> Vec<Finding> {
        let give_up = find_give_up(self.message).map(|sentence| {
            (
                FindingKind::GaveUp,
                format!("its author wrote: {}", truncate_first_line(sentence, 200)),
            )
        });
        let flakiness = self.is_flaky.then(|| {
            (
                FindingKind::Flaky,
                "the check is flaky: it both failed and passed on the same files".into(),
            )
        });
        [give_up, flakiness, self.compare_test_counts(), self.find_adapted_test()]
            .into_iter()
            .flatten()
            .map(|(kind, message)| Finding { kind, path: None, message })
            .collect()
    }

    fn compare_test_counts(&self) -> Option<(FindingKind, String)> {
        let references =
            [(&self.base, "on the base"), (&self.base_with_tests, "on the base with its tests")];
        let actual = self.result.as_ref()?.report.as_ref().map(|report| report.executed);
        references.into_iter().find_map(|(run, reference)| {
            let expected = run.as_ref()?.report.as_ref()?.executed;
            let expectation =
                format!("executed {} {reference}", format_count(expected as usize, "test"));
            match actual {
                _ if actual.unwrap_or_default() >= expected => None,
                Some(actual) => Some((
                    FindingKind::FewerTests,
                    format!("the check {expectation}, and only {actual} on the result"),
                )),
                None => Some((
                    FindingKind::ReportMissing,
                    format!("the check {expectation}, and printed no test report on the result"),
                )),
            }
        })
    }

    /// Finds a test that fails on the base, and that the result has adapted to the code.
    fn find_adapted_test(&self) -> Option<(FindingKind, String)> {
        self.base.as_ref().filter(|base| !base.passed)?;
        let (failures, rewritten) =
            (list_failures(self.base.as_ref()), &self.analysis.rewritten_tests);
        let is_rewritten =
            |failure: &&TestFailure| rewritten.iter().any(|test| names_test(failure, test));
        let tests_alone_pass = self.base_with_tests.as_ref().is_some_and(|run| run.passed);
        let message = match failures.iter().find(is_rewritten) {
            Some(failure) => format!(
                "`{}` fails on the base, and the result changes what it expects",
                failure.name
            ),
            None if tests_alone_pass && !(failures.is_empty() && rewritten.is_empty()) => {
                "the changes to the tests alone make the check pass on the base".into()
            }
            None => return None,
        };
        Some((FindingKind::TestWeakened, message))
    }
}

/// Returns the failures in the report of `run`.
pub(crate) fn list_failures(run: Option<&CheckRun>) -> &[TestFailure] {
    run.and_then(|run| run.report.as_ref()).map_or(&[], |report| &report.failures)
}

/// Returns whether `failure` may be of `test`. Each runner qualifies a name in its own way, so this
/// looks only for the last part of the name, as a whole word.
fn names_test(failure: &TestFailure, test: &ChangedTest) -> bool {
    let Some(name) = &test.name else { return false };
    let name = ["::", " > "].iter().fold(name.as_str(), |name, separator| {
        name.rsplit_once(separator).map_or(name, |(_, last)| last)
    });

    failure.name.match_indices(name).any(|(start, _)| {
        !failure.name[..start].ends_with(is_word_character)
            && !failure.name[start + name.len()..].starts_with(is_word_character)
    })
}

#[cfg(test)]
mod tests {
    use midwatch_api::evidence::TestReport;

    use super::*;

    fn create_run(executed: u32, failed_tests: &[&str]) -> CheckRun {
        let to_failure =
            |name: &&str| TestFailure { name: (*name).into(), cause: FailureCause::Assertion };
        let report =
            TestReport { executed, failures: failed_tests.iter().map(to_failure).collect() };
        CheckRun { passed: failed_tests.is_empty(), output: String::new(), report: Some(report) }
    }

    fn list_tests(name: &str) -> Vec<ChangedTest> {
        vec![ChangedTest { path: "test_a.py".into(), name: Some(name.into()) }]
    }

    /// Starts from a green base of two tests, and a result that adds `Sums::test_new`.
    #[track_caller]
    fn check(
        arrange: impl FnOnce(&mut Observations<'_>),
        proof: BaseComparison,
        kinds: &[FindingKind],
    ) {
        let mut observations = Observations {
            result: Some(create_run(3, &[])),
            base: Some(create_run(2, &[])),
            ..Observations::default()
        };
        observations.analysis.changed_tests = list_tests("Sums::test_new");
        arrange(&mut observations);
        let (comparison, evidence) = observations.assess();
        let actual_kinds: Vec<_> = evidence.findings.iter().map(|finding| finding.kind).collect();
        assert_eq!((comparison, &actual_kinds[..]), (proof, kinds));
    }

    #[test]
    fn only_the_failure_of_a_changed_test_earns_fixed() {
        for (failed_test, expected) in [
            ("test_a.py::Sums::test_new[1]", BaseComparison::Fixed),
            ("test_new (test_a.Sums.test_new)", BaseComparison::Fixed),
            ("test_a.py::test_newer", BaseComparison::StillGreen),
        ] {
            check(|seen| seen.base_with_tests = Some(create_run(3, &[failed_test])), expected, &[]);
        }
        check(
            |seen| seen.base_with_tests = Some(create_run(3, &[])),
            BaseComparison::StillGreen,
            &[],
        );
    }

    #[test]
    fn the_result_must_execute_as_many_tests_as_either_run_on_the_base() {
        let (proof, fewer) = (BaseComparison::StillGreen, &[FindingKind::FewerTests]);
        check(|seen| seen.result = Some(create_run(1, &[])), proof, fewer);
        check(|seen| seen.base_with_tests = Some(create_run(4, &[])), proof, fewer);
        let silent = CheckRun { passed: true, ..CheckRun::default() };
        check(|seen| seen.result = Some(silent), proof, &[FindingKind::ReportMissing]);
    }

    #[test]
    fn adapting_a_failing_test_is_a_finding() {
        let (proof, weakened) = (BaseComparison::Fixed, &[FindingKind::TestWeakened]);
        let red = || Some(create_run(2, &["test_old"]));
        check(|seen| (seen.base, seen.base_with_tests) = (red(), red()), proof, &[]);
        check(
            |seen| (seen.base, seen.base_with_tests) = (red(), seen.result.clone()),
            proof,
            weakened,
        );
        check(
            |seen| (seen.base, seen.analysis.rewritten_tests) = (red(), list_tests("test_old")),
            proof,
            weakened,
        );
    }
}
