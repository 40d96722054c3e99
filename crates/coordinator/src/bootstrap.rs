//! Decides whether a run requires a coordinator to be started.

use midwatch_api::channel::ChannelId;
use midwatch_api::coordinator::{DecisionReason, Scope};
use midwatch_api::task::{Assignee, RunStatus, Task, TaskRunId};

/// A run, with the facts that the bootstrap decision depends on.
#[derive(Debug, Clone, Copy)]
pub struct BootstrapInput<'a> {
    /// The task that the run is expected to belong to.
    pub task: &'a Task,
    /// The run to decide on.
    pub run: TaskRunId,
    /// The run's status, or `None` if the run does not exist.
    pub status: Option<RunStatus>,
    /// The run's coordination channel, if it has one.
    pub channel: Option<ChannelId>,
    /// Whether the task's workspace exists.
    pub workspace_exists: bool,
}

/// Whether to start a coordinator, and for which run.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BootstrapDecision {
    /// `Bootstrap`, or the first reason not to start a coordinator.
    pub reason: DecisionReason,
    /// The ids that the decision applies to.
    pub scope: Scope,
}

impl BootstrapDecision {
    /// Returns whether a coordinator should be started.
    pub fn should_bootstrap(&self) -> bool {
        self.reason == DecisionReason::Bootstrap
    }
}

/// Returns whether a coordinator may handle the runs of `task`: the task names no agent or
/// workflow, and is not unassigned.
pub fn is_eligible(task: &Task) -> bool {
    matches!(task.spec.assignee, Assignee::Default(_))
}

/// Returns the first applicable reason, among those that do not depend on the workspace's sessions.
pub fn decide_bootstrap(is_enabled: bool, input: BootstrapInput<'_>) -> BootstrapDecision {
    let BootstrapInput { task, run, status, channel, workspace_exists } = input;
    let rejections = [
        (!is_enabled, DecisionReason::Disabled),
        (run.task != task.id, DecisionReason::TaskRunMismatch),
        (task.spec.workspace.is_none(), DecisionReason::GlobalScope),
        (!workspace_exists, DecisionReason::MissingWorkspace),
        (!status.is_some_and(RunStatus::is_executable), DecisionReason::NonExecutableRun),
        (channel.is_none(), DecisionReason::MissingCoordinationChannel),
    ];
    let rejection = rejections.into_iter().find_map(|(applies, reason)| applies.then_some(reason));
    let scope = Scope { run: Some(run), channel, ..build_scope(task) };
    BootstrapDecision { reason: rejection.unwrap_or(DecisionReason::Bootstrap), scope }
}

/// Returns the scope of the newest run of `task`.
pub fn build_scope(task: &Task) -> Scope {
    let (workspace, run) = (task.spec.workspace.clone(), task.runs.last().map(|run| run.id));
    let workflow = match &task.spec.assignee {
        Assignee::Workflow(directory) => Some(directory.display().to_string()),
        _ => None,
    };
    let channel = run.filter(|_| workspace.is_some()).map(ChannelId);
    Scope { workspace, task: Some(task.id), run, workflow, channel }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use midwatch_api::TaskId;
    use midwatch_api::task::TaskSpec;
    use midwatch_tasks::TaskState;

    use super::*;

    /// Returns the decision's reason. Bit `n` of `faults` enables rejection condition `n + 1`.
    fn decide_with_faults(faults: u8, status: RunStatus) -> DecisionReason {
        let has_fault = |row: u8| faults & (1 << (row - 1)) != 0;
        let spec =
            TaskSpec { workspace: (!has_fault(3)).then(|| "/app".into()), ..TaskSpec::default() };
        let task =
            &TaskState::new(spec, BTreeSet::new(), BTreeSet::new(), jiff::Timestamp::MIN).task;
        let run =
            TaskRunId { task: if has_fault(2) { TaskId::random() } else { task.id }, number: 1 };
        let (status, channel) =
            ((!has_fault(5)).then_some(status), (!has_fault(6)).then_some(ChannelId(run)));
        let decision = decide_bootstrap(
            !has_fault(1),
            BootstrapInput { task, run, status, channel, workspace_exists: !has_fault(4) },
        );
        assert_eq!((decision.scope.task, decision.scope.run), (Some(task.id), Some(run)));
        decision.reason
    }

    #[test]
    fn first_rejection_reason_wins_in_every_combination() {
        let reasons = "disabled task_run_mismatch global_scope missing_workspace non_executable_run \
                    missing_coordination_channel";
        for faults in 0..64_u8 {
            let expected = reasons.split(' ').nth(faults.trailing_zeros() as usize);
            assert_eq!(
                decide_with_faults(faults, RunStatus::Queued).to_string(),
                expected.unwrap_or("bootstrap")
            );
        }
    }

    #[test]
    fn exactly_four_statuses_are_executable() {
        use RunStatus::{
            Canceled, Claimed, Completed, Failed, NeedsAttention, Queued, Running, Starting,
        };
        for status in [Queued, Claimed, Starting, Running] {
            assert_eq!(decide_with_faults(0, status), DecisionReason::Bootstrap);
        }
        for status in [NeedsAttention, Completed, Failed, Canceled] {
            assert_eq!(decide_with_faults(0, status), DecisionReason::NonExecutableRun);
        }
    }
}
