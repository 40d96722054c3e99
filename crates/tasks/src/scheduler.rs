//! The scheduler: the only code that decides whether a run starts, and who executes it.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use jiff::Timestamp;
use midwatch_api::session::ProviderBackoff;
use midwatch_api::task::{Assignee, Blocker, Claimant, Task};
use midwatch_api::usage::UsageTotals;
use midwatch_api::{HumanDuration, TaskId};
use midwatch_budget::Account;
use midwatch_config::{Budget, TaskSettings};

/// All inputs of the scheduling decision other than the task.
#[derive(Debug, Default, Clone)]
pub struct SchedulingInput {
    /// The time of the decision.
    pub now: Timestamp,
    /// The `[tasks]` table of the config.
    pub settings: TaskSettings,
    /// The `[budget]` table of the config.
    pub budget: Budget,
    /// The number of the daemon's runs that are active: not waiting for a user or a provider.
    pub active_run_count: usize,
    /// The provider backoffs of the task's agents, by agent name.
    pub provider_backoffs: BTreeMap<String, ProviderBackoff>,
    /// The free disk space in megabytes, if known.
    pub free_mb: Option<u64>,
    /// The usage charged to tasks today.
    pub usage_today: UsageTotals,
    /// The turns that runs in progress have reserved.
    pub reserved: ReservedTurns,
    /// The cost that running turns have reported so far, by task.
    pub running_costs: HashMap<TaskId, f64>,
    /// The estimated cost of one turn. `None` until a turn's cost has been recorded.
    pub estimated_turn_cost: Option<f64>,
    /// The usage of the task tree that contains the task.
    pub tree_usage: TreeUsage,
    /// Another task that is running in the same directory, outside git.
    pub directory_user: Option<TaskId>,
    /// Set if the coordinator, or the claimant of the parent task, must claim the task instead of
    /// the daemon.
    pub deferral: Option<WaitReason>,
}

/// The usage and the budget multiplier of a task tree.
#[derive(Debug, Default, Clone, Copy)]
pub struct TreeUsage {
    /// The usage charged to all tasks of the tree.
    pub spent: UsageTotals,
    /// The largest budget multiplier among the tree's tasks. It also applies to tasks that are
    /// added later.
    pub budget_multiplier: u32,
}

/// The turns that runs in progress may still use, for each budget.
#[derive(Debug, Default, Clone, Copy)]
pub struct ReservedTurns {
    /// Reserved from the daily budget.
    pub day: u32,
    /// Reserved from the task tree's budget.
    pub tree: u32,
    /// Reserved from the task's own budget.
    pub task: u32,
}

/// The scheduler's decision for one claimable run.
#[derive(Debug, Clone, PartialEq)]
pub enum Decision {
    /// The daemon claims the run now, for this claimant.
    Claim(Claimant),
    /// The task is blocked until a user removes this blocker.
    Block(Blocker),
    /// The run waits, and so do the other tasks of its queue partition.
    Defer(WaitReason),
}

/// Why a claimable run does not start yet.
#[derive(Debug, Clone, PartialEq)]
pub enum WaitReason {
    /// The task is unassigned, and waits for an external claim.
    ExternalClaim,
    /// The coordinator must claim the task.
    Coordinator,
    /// A coordinator must claim the parent task.
    Parent,
    /// The number of active runs has reached `limit`.
    ConcurrencyLimit { limit: usize },
    /// All the task's agents are in a provider backoff. The backoff of `agent` ends first.
    ProviderBackoff { agent: String, backoff: ProviderBackoff },
    /// Less than `min_free_mb` megabytes of disk space are free.
    LowDiskSpace { min_free_mb: u64 },
    /// The task `user` is running in the same directory, outside git.
    DirectoryInUse { user: TaskId },
    /// The daily budget is exhausted.
    DailyBudgetExhausted,
    /// Runs in progress have reserved the remaining budget.
    BudgetReserved,
}

/// Decides whether the claimable run of `task` starts now, and who executes it.
pub fn decide_run(task: &Task, input: &SchedulingInput) -> Decision {
    let (settings, assignee) = (&input.settings, &task.spec.assignee);
    if let Some(decision) = decide_without_inputs(task).or_else(|| check_limits(task, input)) {
        decision
    } else if input.free_mb.is_some_and(|free_mb| free_mb < settings.min_free_mb) {
        Decision::Defer(WaitReason::LowDiskSpace { min_free_mb: settings.min_free_mb })
    } else if let Some(user) = input.directory_user {
        Decision::Defer(WaitReason::DirectoryInUse { user })
    } else if let Some(reason) = input.deferral.clone() {
        Decision::Defer(reason)
    } else {
        match select_claimant(assignee, &input.provider_backoffs) {
            Err(reason) => Decision::Defer(reason),
            Ok(_) if !input.has_free_slot() => {
                Decision::Defer(WaitReason::ConcurrencyLimit { limit: settings.concurrency.get() })
            }
            Ok(_) if count_remaining_turns(task, input) == 0 => {
                Decision::Defer(WaitReason::BudgetReserved)
            }
            Ok(claimant) => Decision::Claim(claimant),
        }
    }
}

/// Returns a decision if the stop time or a budget forbids more turns on `task`, whatever the
/// executor.
pub fn check_limits(task: &Task, input: &SchedulingInput) -> Option<Decision> {
    let [task_account, tree_account, day_account] = input.list_accounts(task);
    if task.spec.is_stopped_at(input.now) {
        Some(Decision::Block(Blocker::StopTime))
    } else if task_account.is_exhausted() || tree_account.is_exhausted() {
        Some(Decision::Block(Blocker::Budget))
    } else {
        day_account.is_exhausted().then_some(Decision::Defer(WaitReason::DailyBudgetExhausted))
    }
}

/// Returns whether the task's or the day's cost has reached its limit, including running turns.
pub fn reaches_cost_limit(task: &Task, input: &SchedulingInput) -> bool {
    input.list_accounts(task).iter().any(Account::reaches_cost_limit)
}

/// Returns the decision for `task` if it does not depend on a [`SchedulingInput`].
pub fn decide_without_inputs(task: &Task) -> Option<Decision> {
    (task.spec.assignee == Assignee::Unassigned)
        .then_some(Decision::Defer(WaitReason::ExternalClaim))
}

/// Returns the first agent of `assignee` that is not in `backoffs`, or else fails with the backoff
/// that ends first. With no agents and no backoffs, returns [`Claimant::Workflow`].
pub fn select_claimant(
    assignee: &Assignee,
    backoffs: &BTreeMap<String, ProviderBackoff>,
) -> Result<Claimant, WaitReason> {
    if let Some(available) =
        assignee.list_agents().iter().find(|agent| !backoffs.contains_key(*agent))
    {
        return Ok(Claimant::Agent(available.clone()));
    }
    match backoffs.iter().min_by_key(|(_, backoff)| backoff.until) {
        Some((agent, &backoff)) => {
            Err(WaitReason::ProviderBackoff { agent: agent.clone(), backoff })
        }
        None => Ok(Claimant::Workflow),
    }
}

/// Returns whether `agent`, whose turn waits for `backoff`, should leave its run to another agent of
/// `assignee`: one that is available now, or much sooner.
pub fn should_fall_back(
    assignee: &Assignee,
    backoffs: &BTreeMap<String, ProviderBackoff>,
    (agent, backoff): (&str, ProviderBackoff),
) -> bool {
    /// A smaller gain would pass the run back and forth between two failing providers.
    const MIN_GAIN: HumanDuration = HumanDuration::from_minutes(10);
    match select_claimant(assignee, backoffs) {
        Ok(claimant) => claimant != Claimant::Agent(agent.to_owned()),
        Err(WaitReason::ProviderBackoff { agent: other, backoff: earliest }) => {
            other != agent && HumanDuration::between(earliest.until, backoff.until) >= MIN_GAIN
        }
        Err(_) => false,
    }
}

/// Returns how many turns `task` may use before any budget is exhausted, allowing for reservations.
pub fn count_remaining_turns(task: &Task, input: &SchedulingInput) -> u32 {
    let count_available =
        |account: Account| account.count_available_turns(input.estimated_turn_cost);
    input.list_accounts(task).map(count_available).into_iter().fold(u32::MAX, u32::min)
}

impl Decision {
    /// Returns why the run does not start now, or `None` if it does.
    pub fn describe_reason(&self) -> Option<String> {
        match self {
            Self::Claim(_) => None,
            Self::Block(blocker) => Some(blocker.describe().to_owned()),
            Self::Defer(reason) => Some(reason.to_string()),
        }
    }
}

impl SchedulingInput {
    /// Returns the accounts that a turn of `task` is charged to: its own, its tree's and the day's.
    fn list_accounts(&self, task: &Task) -> [Account; 3] {
        let Self { budget, tree_usage: tree, reserved, .. } = self;
        [
            Account::for_task(budget, task.spent)
                .with_multiplier(task.budget_multiplier)
                .with_reserved_turns(reserved.task)
                .with_running_cost(self.running_costs.get(&task.id).copied().unwrap_or_default()),
            Account::for_tree(budget, tree.spent)
                .with_multiplier(tree.budget_multiplier.max(task.budget_multiplier))
                .with_reserved_turns(reserved.tree),
            Account::for_day(budget, self.usage_today)
                .with_reserved_turns(reserved.day)
                .with_running_cost(self.running_costs.values().sum()),
        ]
    }

    fn has_free_slot(&self) -> bool {
        self.active_run_count < self.settings.concurrency.get()
    }
}

impl fmt::Display for WaitReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ExternalClaim => f.write_str("it waits for someone to claim it"),
            Self::Coordinator => f.write_str("it waits for the coordinator to claim it"),
            Self::Parent => f.write_str("it waits for a coordinator to claim its parent"),
            Self::ConcurrencyLimit { limit } => {
                write!(f, "it waits for a slot (tasks.concurrency is {limit})")
            }
            Self::ProviderBackoff { agent, backoff } => write!(f, "{agent} waits {backoff}"),
            Self::LowDiskSpace { min_free_mb } => {
                write!(f, "less than {min_free_mb} MB of disk is free (tasks.min_free_mb)")
            }
            Self::DirectoryInUse { user } => {
                write!(f, "it waits for {user}, which works in the same directory outside git")
            }
            Self::BudgetReserved => {
                f.write_str("the rest of the budget is reserved for runs in progress")
            }
            Self::DailyBudgetExhausted => {
                f.write_str("today's budget is spent; raise it in [budget], or wait for midnight")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use midwatch_api::Code;
    use midwatch_api::task::TaskSpec;

    use super::*;
    use crate::TaskState;

    #[track_caller]
    fn assert_decision(arrange: impl FnOnce(&mut Task, &mut SchedulingInput), expected: &Decision) {
        let assignee = Assignee::Agents(vec!["first".into(), "second".into()]);
        let spec = TaskSpec { assignee, ..TaskSpec::default() };
        let mut input = SchedulingInput::default();
        let mut task = TaskState::new(spec, BTreeSet::new(), BTreeSet::new(), input.now).task;
        arrange(&mut task, &mut input);
        assert_eq!(decide_run(&task, &input), *expected);
    }

    fn create_backoff(minutes: u32) -> ProviderBackoff {
        ProviderBackoff {
            until: HumanDuration::from_minutes(minutes).add_to(Timestamp::default()),
            cause: Code::UsageLimit,
        }
    }

    #[test]
    fn first_agent_without_a_backoff_is_selected() {
        let agent = |name: &str| Decision::Claim(Claimant::Agent(name.into()));
        assert_decision(|_, _| {}, &agent("first"));
        assert_decision(
            |_, input| input.provider_backoffs = [("first".into(), create_backoff(9))].into(),
            &agent("second"),
        );
        assert_decision(
            |_, input| {
                input.provider_backoffs =
                    [("first".into(), create_backoff(9)), ("second".into(), create_backoff(5))]
                        .into();
            },
            &Decision::Defer(WaitReason::ProviderBackoff {
                agent: "second".into(),
                backoff: create_backoff(5),
            }),
        );
    }

    #[test]
    fn run_falls_back_to_an_agent_that_is_available_now_or_much_sooner() {
        let assignee = Assignee::Agents(vec!["first".into(), "second".into()]);
        for (second_minutes, expected) in
            [(None, true), (Some(1), true), (Some(55), false), (Some(90), false)]
        {
            let mut backoffs = BTreeMap::from([("first".into(), create_backoff(60))]);
            backoffs
                .extend(second_minutes.map(|minutes| ("second".into(), create_backoff(minutes))));
            let actual = should_fall_back(&assignee, &backoffs, ("first", create_backoff(60)));
            assert_eq!(actual, expected, "{second_minutes:?}");
        }
    }

    #[test]
    fn cost_of_another_running_task_counts_only_toward_the_daily_limit() {
        let spend_elsewhere = |cost_per_day| {
            move |_: &mut Task, input: &mut SchedulingInput| {
                (input.budget.cost_per_task, input.budget.cost_per_day) = (Some(1.0), cost_per_day);
                input.running_costs = [(TaskId::random(), 5.0)].into();
            }
        };
        assert_decision(spend_elsewhere(None), &Decision::Claim(Claimant::Agent("first".into())));
        assert_decision(spend_elsewhere(Some(5.0)), &Decision::Defer(WaitReason::BudgetReserved));
    }

    #[test]
    fn each_limit_applies_exactly_at_its_threshold() {
        let (claimed, blocked) =
            (Decision::Claim(Claimant::Agent("first".into())), Decision::Block(Blocker::Budget));
        assert_decision(|task, _| task.spent.turns = 29, &claimed);
        assert_decision(|task, _| task.spent.turns = 30, &blocked);
        assert_decision(|task, _| (task.spent.turns, task.budget_multiplier) = (30, 2), &claimed);
        assert_decision(|_, input| input.tree_usage.spent.turns = 200, &blocked);
        let deferred = Decision::Defer(WaitReason::BudgetReserved);
        assert_decision(
            |_, input| (input.tree_usage.spent.turns, input.reserved.tree) = (197, 2),
            &claimed,
        );
        assert_decision(
            |_, input| (input.tree_usage.spent.turns, input.reserved.tree) = (197, 3),
            &deferred,
        );
        let with_turn_cost = |turn_cost, day| {
            move |_: &mut Task, input: &mut SchedulingInput| {
                (input.budget.cost_per_day, input.estimated_turn_cost, input.reserved.day) =
                    (Some(5.0), turn_cost, day);
            }
        };
        assert_decision(with_turn_cost(Some(2.0), 2), &claimed);
        assert_decision(with_turn_cost(Some(2.0), 3), &deferred);
        assert_decision(with_turn_cost(Some(0.0), 99), &claimed);
        assert_decision(with_turn_cost(None, 0), &claimed);
        assert_decision(with_turn_cost(None, 1), &deferred);
        assert_decision(|task, _| task.spent.cost = 1e6, &claimed);
        assert_decision(
            |task, input| (task.spent.cost, input.budget.cost_per_task) = (2.0, Some(2.0)),
            &blocked,
        );
        assert_decision(
            |_, input| input.usage_today.turns = 500,
            &Decision::Defer(WaitReason::DailyBudgetExhausted),
        );
        assert_decision(
            |task, input| task.spec.stop_at = Some(input.now),
            &Decision::Block(Blocker::StopTime),
        );
        assert_decision(
            |_, input| input.free_mb = Some(1023),
            &Decision::Defer(WaitReason::LowDiskSpace { min_free_mb: 1024 }),
        );
        assert_decision(|_, input| input.active_run_count = 3, &claimed);
        assert_decision(
            |_, input| input.active_run_count = 4,
            &Decision::Defer(WaitReason::ConcurrencyLimit { limit: 4 }),
        );
    }
}
