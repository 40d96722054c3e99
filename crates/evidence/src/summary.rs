//! The evidence report of a task's result, which the terminal and the pull request both show.

use midwatch_api::evidence::{
    CheckRun, Evidence, FailureCause, Review, ReviewVerdict, TestFailure,
};
use midwatch_api::task::{BaseComparison, Task, TaskResult};
use midwatch_api::text::{format_count, truncate_first_line};

use crate::assessment::list_failures;

/// The number of lines that the report shows of a list, and of a check's output.
const MAX_LINES: usize = 10;

/// One labelled part of the report.
pub struct Section {
    /// A lowercase word.
    pub label: &'static str,
    /// One line of plain text, which may quote an agent.
    pub headline: String,
    /// More lines of such text.
    pub details: Vec<String>,
}

/// Returns the report on `work`, the result of `task`.
pub fn list_sections(task: &Task, work: &TaskResult) -> Vec<Section> {
    let evidence = &work.evidence;
    let create_line = |label, headline: Option<String>| {
        headline.map(|headline| Section { label, headline, details: Vec::new() })
    };
    let join =
        |items: &[String]| (!items.is_empty()).then(|| truncate_first_line(&items.join(", "), 500));
    let ignored = (work.ignored_files.count > 0)
        .then(|| format!("{} (not in the commit)", work.ignored_files.summarize(MAX_LINES)));
    let new_tests = evidence.new_tests.iter().map(|test| match &test.name {
        Some(name) => format!("{}: {name}", test.path),
        None => test.path.clone(),
    });
    let failures = list_failures(evidence.base_with_tests.as_ref().or(evidence.base.as_ref()));
    let sections = [
        create_line("proof", Some(describe_proof(work).into())),
        create_list("findings", evidence.findings.iter().map(ToString::to_string), "finding", ""),
        create_line("commit", work.commit.as_ref().map(ToString::to_string)),
        create_line("changed", join(&work.changes.files)),
        create_list("new", new_tests, "test", " added or changed"),
        create_line("tests", join(&work.edited_tests).map(|files| format!("it edits {files}"))),
        create_list(
            "failing",
            failures.iter().map(describe_failure),
            "failure",
            " without the change",
        ),
        describe_run("base", evidence.base.as_ref(), ""),
        describe_run("base", evidence.base_with_tests.as_ref(), " with the result's tests"),
        describe_run("result", evidence.result.as_ref(), ""),
        evidence.review.as_ref().map(describe_review),
        create_line("ignored", ignored),
        create_line("denied", join(&work.denied)),
        create_line("spent", (task.spent.turns > 0).then(|| task.spent.to_string())),
    ];
    sections.into_iter().flatten().collect()
}

fn describe_proof(work: &TaskResult) -> &'static str {
    let Evidence { base, base_with_tests, .. } = &*work.evidence;
    let is_base_green = base.as_ref().is_some_and(|run| run.passed);
    let failures = list_failures(base_with_tests.as_ref());
    let lacks_only_symbols = !failures.is_empty()
        && failures.iter().all(|failure| failure.cause == FailureCause::MissingSymbol);
    match work.verification {
        BaseComparison::Fixed if is_base_green && lacks_only_symbols => {
            "fixed: its tests fail without the change, only because what they call does not exist"
        }
        BaseComparison::Fixed if is_base_green => {
            "fixed: its tests fail without the change, and pass with it"
        }
        BaseComparison::Fixed => "fixed: the check failed before the work, and passes now",
        BaseComparison::StillGreen => "still green: the check passes, as it did before the work",
        BaseComparison::Passed => {
            "passed: the check passes, and has no result from before the work"
        }
        BaseComparison::Flagged => "flagged: the check passes, but the findings make that no proof",
        BaseComparison::Unchecked => "unchecked: there is no check",
    }
}

/// Returns a section whose headline counts `items` as `noun`, or `None` if there are no items.
fn create_list(
    label: &'static str,
    items: impl ExactSizeIterator<Item = String>,
    noun: &str,
    suffix: &str,
) -> Option<Section> {
    let (count, omitted_count) = (items.len(), items.len().saturating_sub(MAX_LINES));
    let omission = (omitted_count > 0).then(|| format!("and {omitted_count} more"));
    let details = items.take(MAX_LINES).chain(omission).collect();
    (count > 0).then(|| Section { label, headline: format_count(count, noun) + suffix, details })
}

fn describe_failure(TestFailure { name, cause }: &TestFailure) -> String {
    let cause = match cause {
        FailureCause::Assertion => "an assertion fails",
        FailureCause::Error => "it raises an error",
        FailureCause::MissingSymbol => "what it calls does not exist",
        FailureCause::Build => "it does not compile or load",
    };
    format!("{name} ({cause})")
}

fn describe_run(label: &'static str, run: Option<&CheckRun>, condition: &str) -> Option<Section> {
    let CheckRun { passed, output, report } = run?;
    let count = report.as_ref().map_or_default(|report| {
        format!(", {} executed", format_count(report.executed as usize, "test"))
    });
    let verb = if *passed { "passed" } else { "failed" };
    let lines: Vec<_> =
        output.lines().filter(|line| !line.trim().is_empty()).map(str::to_owned).collect();
    let details = lines[lines.len().saturating_sub(MAX_LINES)..].to_vec();
    Some(Section { label, headline: format!("the check {verb}{condition}{count}"), details })
}

fn describe_review(review: &Review) -> Section {
    let details = review.comments.iter().map(ToString::to_string).collect();
    Section { label: "review", headline: describe_verdict(review), details }
}

/// Returns the verdict of `review` as a sentence.
pub fn describe_verdict(Review { agent, commit, verdict, error, .. }: &Review) -> String {
    let commit = commit.abbreviate();
    match (verdict, error) {
        (Some(ReviewVerdict::Approve), _) => format!("{agent} approved {commit}"),
        (Some(ReviewVerdict::RequestChanges), _) => {
            format!("{agent} requested changes to {commit}")
        }
        (None, Some(error)) => format!("{agent} gave no verdict on {commit}: {error}"),
        (None, None) => format!("{agent} gave no verdict on {commit}"),
    }
}
