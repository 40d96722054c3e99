//! The one rule that decides whether a budget allows another turn.

use std::num::NonZeroU32;

use midwatch_api::usage::UsageTotals;
use midwatch_config::Budget;

/// A limit on turns and cost, with the usage that counts against it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Account {
    turn_limit: u32,
    cost_limit: Option<f64>,
    spent: UsageTotals,
    reserved_turns: u32,
    running_cost: f64,
}

impl Account {
    /// Returns the account of all tasks on one day.
    pub fn for_day(budget: &Budget, spent: UsageTotals) -> Self {
        Self::new(budget.turns_per_day, budget.cost_per_day, spent)
    }

    /// Returns the account of one task.
    pub fn for_task(budget: &Budget, spent: UsageTotals) -> Self {
        Self::new(budget.turns_per_task, budget.cost_per_task, spent)
    }

    /// Returns the account of a task and all its descendants. A session with tools and no task has
    /// such an account for each day.
    pub fn for_tree(budget: &Budget, spent: UsageTotals) -> Self {
        Self::new(budget.turns_per_tree, None, spent)
    }

    /// Returns the account of an unattended workflow run that has taken `step_count` agent steps.
    pub fn for_workflow(budget: &Budget, step_count: usize) -> Self {
        let turns = step_count.try_into().unwrap_or(u32::MAX);
        Self::new(budget.agent_steps_per_workflow, None, UsageTotals { turns, ..<_>::default() })
    }

    fn new(turn_limit: NonZeroU32, cost_limit: Option<f64>, spent: UsageTotals) -> Self {
        Self {
            turn_limit: turn_limit.get(),
            cost_limit,
            spent,
            reserved_turns: 0,
            running_cost: 0.0,
        }
    }

    /// Multiplies both limits by `multiplier`.
    #[must_use]
    pub fn with_multiplier(self, multiplier: u32) -> Self {
        Self {
            turn_limit: self.turn_limit.saturating_mul(multiplier),
            cost_limit: self.cost_limit.map(|limit| limit * f64::from(multiplier)),
            ..self
        }
    }

    /// Sets the number of turns that work in progress may still use.
    #[must_use]
    pub fn with_reserved_turns(self, reserved_turns: u32) -> Self {
        Self { reserved_turns, ..self }
    }

    /// Sets the cost that running turns have reported, which is charged when they end.
    #[must_use]
    pub fn with_running_cost(self, running_cost: f64) -> Self {
        Self { running_cost, ..self }
    }

    /// Returns whether the charged usage has reached a limit. Work in progress does not count.
    pub fn is_exhausted(&self) -> bool {
        self.spent.turns >= self.turn_limit || self.with_running_cost(0.0).reaches_cost_limit()
    }

    /// Returns whether the charged and the running cost together reach the cost limit.
    pub fn reaches_cost_limit(&self) -> bool {
        self.cost_limit.is_some_and(|limit| self.spent.cost + self.running_cost >= limit)
    }

    /// Returns how many more turns can be reserved, at `turn_cost` each. Without that estimate, a
    /// cost limit allows one turn, which provides the estimate.
    #[expect(
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "the cast saturates"
    )]
    pub fn count_available_turns(&self, turn_cost: Option<f64>) -> u32 {
        let affordable_turns = match (self.cost_limit, turn_cost) {
            _ if self.is_exhausted() || self.reaches_cost_limit() => return 0,
            (None, _) => u32::MAX,
            (Some(_), None) => 1,
            (Some(limit), Some(turn_cost)) => ((limit - self.spent.cost) / turn_cost).ceil() as u32,
        };
        let remaining_turns = self.turn_limit - self.spent.turns;
        remaining_turns.min(affordable_turns).saturating_sub(self.reserved_turns)
    }
}
