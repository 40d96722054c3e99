//! Tests of the checker: each injects a fault that violates one invariant, and expects a report of
//! it.

use std::time::Duration;

use crate::checker::ViolationKind;
use crate::clients::{Client, leases, results, sessions, tasks, workflows};
use crate::run::{ChaosConfig, Report};

/// Asserts that `fault` causes a violation of `kind`. Some violations are detected only by a
/// timeout, and too short a timeout reports a different one, so the run is retried with longer
/// timeouts.
#[track_caller]
fn assert_fault_detected(
    fault: &'static str,
    clients: &'static [Client],
    kind: ViolationKind,
    detail: &str,
) {
    let mut reports = Vec::new();
    for drain_timeout in [3, 12, 48, 192].map(Duration::from_secs) {
        let report =
            ChaosConfig { clients, drain_timeout, fault: Some(fault), ..ChaosConfig::default() }
                .run();
        if report.has_violation(kind, detail) {
            return;
        }
        reports.push(report.to_string());
    }
    panic!("{fault} was not detected:\n{}", reports.concat());
}

/// Runs `revise_result` once with `fault` enabled, the default timeout and no kills.
fn run_revision_with_fault(fault: &'static str) -> Report {
    ChaosConfig { clients: &[results::revise_result], fault: Some(fault), ..ChaosConfig::default() }
        .run()
}

#[test]
fn checker_detects_dropped_acknowledged_prompt() {
    assert_fault_detected(
        "drop-commands",
        &[sessions::resume_parked_session],
        ViolationKind::Lost,
        "has no such turn",
    );
}

#[test]
fn checker_detects_repeated_workflow_step() {
    assert_fault_detected(
        "repeat-steps",
        &[workflows::run_attended],
        ViolationKind::Repeated,
        "ran after it had finished",
    );
}

#[test]
fn checker_detects_concurrent_leases() {
    assert_fault_detected(
        "forget-leases",
        &[leases::compete_for_lease],
        ViolationKind::ConcurrentOwners,
        "two leases at once",
    );
}

#[test]
fn checker_detects_completed_task_with_failed_check() {
    assert_fault_detected(
        "pass-checks",
        &[tasks::run_dependent_tasks],
        ViolationKind::Unverified,
        "is completed, and its check fails",
    );
}

#[test]
fn checker_detects_done_turn_with_failed_check() {
    assert_fault_detected(
        "pass-checks",
        &[sessions::fail_check],
        ViolationKind::Unverified,
        "never passed",
    );
}

#[test]
fn checker_detects_commit_that_depends_on_ignored_file() {
    let report = run_revision_with_fault("pass-checks");
    assert!(report.get_count("rechecked commits: run.completed") > 0, "{report}");
    assert!(report.has_violation(ViolationKind::Unreproducible, "(run.completed)"), "{report}");
}

#[test]
fn checker_detects_ignored_file_removed_without_backup() {
    let report = run_revision_with_fault("skip-ignored-files");
    assert!(report.has_violation(ViolationKind::Unrecoverable, "agent-"), "{report}");
    assert!(report.has_violation(ViolationKind::Unrecoverable, "user-"), "{report}");
    // The fault affects only ignored files, so the rule must find all others.
    assert!(report.get_count("files by agent: not ignored") > 0, "{report}");
    assert!(!report.has_violation(ViolationKind::Unrecoverable, ".txt"), "{report}");
}

#[test]
fn checker_detects_question_missing_from_inbox() {
    assert_fault_detected(
        "hide-questions",
        &[tasks::run_workflow_task],
        ViolationKind::StuckOrUnreported,
        "ask_user",
    );
}

#[test]
fn checker_detects_process_leaked_by_check() {
    assert_fault_detected(
        "spare-orphans",
        &[leases::compete_for_lease],
        ViolationKind::LeakedProcess,
        "sleep 3600",
    );
}
