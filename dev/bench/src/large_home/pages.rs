//! Times the dashboard in a browser.

use std::time::Duration;

use midwatch_testkit::TestEnv;
use serde_json::{Map, Value};

use super::Timing;
use crate::measure::capture_output;
use crate::report::print_with_limit;

/// The directory of the browser scripts.
pub const BROWSER_SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/peers/browser");

fn run_browser_scenario(
    test_env: &TestEnv,
    scenario: &str,
) -> impl Iterator<Item = (String, Duration)> {
    let printed = capture_output(
        &mut test_env.build_command("node", &[&format!("{BROWSER_SCRIPTS}/timings.js"), scenario]),
    );
    let timings: Map<String, Value> = serde_json::from_str(&printed).unwrap();
    timings
        .into_iter()
        .map(|(name, ms)| (name, Duration::from_secs_f64(ms.as_f64().unwrap() / 1e3)))
}

/// Returns the load time of each dashboard page.
pub fn measure_page_loads(test_env: &TestEnv) -> Vec<Timing> {
    let timing = |(page, elapsed)| Timing {
        limit: (page == "overview").then_some(Duration::from_millis(100)),
        label: format!("page {page}"),
        elapsed,
    };
    run_browser_scenario(test_env, "pages").map(timing).collect()
}

/// Prints the latency from an agent's chunk to its appearance in the page.
pub fn measure_chunk_latency(test_env: &TestEnv) {
    for (quantile, elapsed) in run_browser_scenario(test_env, "chunks") {
        let measure = format!("An agent's chunk, until it is in the page: {quantile}");
        print_with_limit(&measure, elapsed, Duration::from_millis(50));
    }
}
