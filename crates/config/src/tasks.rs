//! The config's `[tasks]` and `[budget]`.

use std::num::{NonZeroU32, NonZeroUsize};

use midwatch_api::HumanDuration;
use schemars::JsonSchema;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

/// `[tasks]`: the settings of the task queue.
#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TaskSettings {
    /// The maximum number of runs that the daemon executes concurrently.
    pub concurrency: NonZeroUsize,
    /// The delay before the first retry. It doubles with each failure.
    pub backoff: HumanDuration,
    /// The minimum free disk space, in MiB, that is required to start a run.
    pub min_free_mb: u64,
}

impl Default for TaskSettings {
    fn default() -> Self {
        Self {
            concurrency: const { NonZeroUsize::new(4).unwrap() },
            backoff: HumanDuration::from_seconds(10),
            min_free_mb: 1024,
        }
    }
}

/// `[budget]`: limits on the usage of tasks. Subscriptions report no real cost, so cost has no
/// default limit.
#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Budget {
    /// The maximum number of turns of one task.
    pub turns_per_task: NonZeroU32,
    /// The maximum number of turns of a task and all its descendants together.
    pub turns_per_tree: NonZeroU32,
    /// The maximum number of turns of all tasks in one day.
    pub turns_per_day: NonZeroU32,
    /// The maximum number of agent steps of an unattended workflow run, until a user lets it
    /// continue.
    pub agent_steps_per_workflow: NonZeroU32,
    /// The maximum cost of one task, in US dollars as agents report them.
    #[serde(deserialize_with = "deserialize_cost")]
    pub cost_per_task: Option<f64>,
    /// The maximum cost of all tasks in one day, in US dollars as agents report them.
    #[serde(deserialize_with = "deserialize_cost")]
    pub cost_per_day: Option<f64>,
    /// The share of a provider's quota, in percent, that unattended work leaves unused.
    #[serde(deserialize_with = "deserialize_percent")]
    #[schemars(range(max = 99))]
    pub quota_reserve_percent: u8,
}

impl Budget {
    /// Returns whether a limit on cost is set.
    pub fn has_cost_limit(&self) -> bool {
        self.cost_per_task.or(self.cost_per_day).is_some()
    }
}

/// Rejects negative amounts and TOML's `nan`, a limit that no total would ever reach.
fn deserialize_cost<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    match f64::deserialize(input)? {
        amount @ 0.0.. => Ok(Some(amount)),
        other => Err(D::Error::custom(format!("{other} is no amount of money"))),
    }
}

fn deserialize_percent<'de, D: Deserializer<'de>>(input: D) -> Result<u8, D::Error> {
    match u8::deserialize(input)? {
        percent @ ..100 => Ok(percent),
        other => Err(D::Error::custom(format!("{other} is not a percentage from 0 to 99"))),
    }
}

impl Default for Budget {
    fn default() -> Self {
        Self {
            turns_per_task: const { NonZeroU32::new(30).unwrap() },
            turns_per_tree: const { NonZeroU32::new(200).unwrap() },
            turns_per_day: const { NonZeroU32::new(500).unwrap() },
            agent_steps_per_workflow: const { NonZeroU32::new(100).unwrap() },
            cost_per_task: None,
            cost_per_day: None,
            quota_reserve_percent: 0,
        }
    }
}
