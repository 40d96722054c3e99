//! The daemon's Prometheus metrics. Counters and histograms start at zero with each daemon.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use midwatch_api::task::{RunStage, TaskStatus};
use midwatch_api::usage::UsageTotals;
use midwatch_api::{Context, Result};
use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

/// One label, as a name and a value.
type Label = [(&'static str, String); 1];

/// The metrics that services record as events occur.
pub struct Metrics {
    stage_durations: Family<Label, Histogram>,
    turns: Family<Label, Counter>,
    costs: Family<Label, Counter<f64, AtomicU64>>,
}

impl Default for Metrics {
    fn default() -> Self {
        // From 0.1 s to 1.8 h.
        let create_histogram = || Histogram::new(exponential_buckets(0.1, 4.0, 9));
        Self {
            stage_durations: Family::new_with_constructor(create_histogram),
            turns: Family::default(),
            costs: Family::default(),
        }
    }
}

impl Metrics {
    /// Records how long the daemon worked on one stage of a task's run.
    pub fn record_stage(&self, stage: RunStage, duration: Duration) {
        let label = [("stage", stage.to_string())];
        self.stage_durations.get_or_create(&label).observe(duration.as_secs_f64());
    }

    /// Records the attempts and the cost of a finished turn of `agent`.
    pub fn record_turn(&self, agent: &str, usage: UsageTotals) {
        let label = [("agent", agent.to_owned())];
        self.turns.get_or_create(&label).inc_by(usage.turns.into());
        self.costs.get_or_create(&label).inc_by(usage.cost);
    }

    /// Encodes all metrics in the OpenMetrics text format, with the given values for the gauges.
    pub fn encode(&self, task_counts: &[(TaskStatus, u32)], inbox_size: u32) -> Result<String> {
        let (tasks, inbox) = (Family::<Label, Gauge>::default(), <Gauge>::default());
        for (status, count) in task_counts {
            tasks.get_or_create(&[("status", status.to_string())]).set((*count).into());
        }
        inbox.set(inbox_size.into());

        let mut registry = Registry::with_prefix("midwatch");
        registry.register("tasks", "Tasks that have not ended", tasks);
        registry.register("inbox_items", "Open inbox items", inbox);
        let durations = self.stage_durations.clone();
        registry.register("task_stage_duration_seconds", "Time per stage of a run", durations);
        registry.register("turns", "Finished turns, counting each attempt", self.turns.clone());
        registry.register("cost_dollars", "Cost that agents reported", self.costs.clone());
        let mut output = String::new();
        text::encode(&mut output, &registry).context("encode the metrics")?;
        Ok(output)
    }
}
