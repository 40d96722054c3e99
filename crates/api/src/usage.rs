//! Usage accounting: turns, tokens and cost.

use std::fmt;
use std::ops::AddAssign;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ops::operations;
use crate::session::{Turn, Usage};
use crate::string_enum::string_enum;
use crate::text::format_count;

operations! {
    "usage": GetUsage => Vec<UsageRow>, Operator;
}

/// Totals of turns, tokens and cost.
#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UsageTotals {
    /// The number of turns. Each attempt within a turn counts as one.
    pub turns: u32,
    /// The total number of tokens.
    pub tokens: u64,
    /// The cost in US dollars, as the agents reported it. Costs in other currencies are excluded.
    pub cost: f64,
}

impl UsageTotals {
    /// Returns the attempts, tokens and cost of `turn`.
    pub fn from_turn(turn: &Turn) -> Self {
        let usage = turn.result.as_ref().map(|result| &result.usage);
        Self {
            turns: turn.attempt,
            tokens: usage.and_then(|usage| usage.tokens).map_or(0, |tokens| tokens.total),
            cost: usage.map_or(0.0, Usage::get_cost_in_usd),
        }
    }
}

impl Usage {
    /// Returns the cost in US dollars. A cost in another currency counts as zero.
    pub fn get_cost_in_usd(&self) -> f64 {
        self.cost.as_ref().filter(|cost| cost.currency == "USD").map_or(0.0, |cost| cost.amount)
    }
}

/// Prints the turns, and the tokens and the cost unless they are zero.
impl fmt::Display for UsageTotals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format_count(self.turns as usize, "turn"))?;
        if self.tokens > 0 {
            write!(f, ", {} tokens", self.tokens)?;
        }
        if self.cost > 0.0 {
            write!(f, ", {:.2} USD", self.cost)?;
        }
        Ok(())
    }
}

impl AddAssign for UsageTotals {
    fn add_assign(&mut self, other: Self) {
        self.turns = self.turns.saturating_add(other.turns);
        self.tokens = self.tokens.saturating_add(other.tokens);
        self.cost += other.cost;
    }
}

/// Returns the total usage of the turns of all sessions, grouped by `by`.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct GetUsage {
    /// The key by which to group the totals.
    pub by: Grouping,
    /// How many days to cover, today included. By default, 30.
    pub days: Option<u32>,
}

string_enum! {
    /// The key by which usage is grouped.
    #[derive(Default)]
    pub enum Grouping {
        /// Days in the daemon's time zone, newest first.
        #[default]
        Day,
        Agent,
        /// The 1,000 tasks with the most turns.
        Task,
    }
}

/// The usage totals of one group.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct UsageRow {
    /// A date, an agent's name or a task's id.
    pub group: String,
    /// The task's title, if the rows are grouped by task.
    pub title: Option<String>,
    #[serde(flatten)]
    pub spent: UsageTotals,
}
