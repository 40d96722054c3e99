//! Prints measurements as the rows of a Markdown table.

use std::fmt;
use std::time::Duration;

/// A measured value with its unit.
#[derive(Clone, Copy)]
pub struct Measurement {
    amount: f64,
    unit: &'static str,
}

impl Measurement {
    /// An amount of memory, where lower is better.
    pub fn megabytes(amount: f64) -> Self {
        Self { amount, unit: " MB" }
    }

    /// A rate, where higher is better.
    pub fn per_second(amount: f64) -> Self {
        Self { amount, unit: "/s" }
    }

    /// A dimensionless ratio.
    pub fn ratio(amount: f64) -> Self {
        Self { amount, unit: "x" }
    }

    /// Returns the factor by which this measurement is better than `other`.
    fn speedup_over(self, other: Self) -> f64 {
        if self.unit == "/s" { self.amount / other.amount } else { other.amount / self.amount }
    }
}

impl From<Duration> for Measurement {
    fn from(time: Duration) -> Self {
        Self { amount: time.as_secs_f64() * 1000.0, unit: " ms" }
    }
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = [1.0, 100.0].iter().filter(|&&bound| self.amount < bound).count();
        write!(f, "{:.digits$}{}", self.amount, self.unit)
    }
}

/// Prints the heading and table header of the benchmark `part`.
pub fn print_heading(part: &str) {
    println!("\n## {part}");
    print_table_header(&["Measure", "Midwatch", "Peer", "Ratio", "Target"]);
}

/// Starts a table. All columns except the first and the last are right-aligned numbers.
pub fn print_table_header(names: &[&str]) {
    println!("\n| {} |\n|---|{}---|", names.join(" | "), "--:|".repeat(names.len() - 2));
}

/// Prints two durations of one operation, which should both be within `limit`.
pub fn print_pair(measure: &str, times: [Duration; 2], limit: Option<Duration>) {
    let format_limit = |limit| {
        format!(
            "{}: {}",
            Measurement::from(limit),
            format_verdict(times.iter().all(|&duration| duration <= limit))
        )
    };
    let [first, second] = times.map(Measurement::from);
    println!("| `{measure}` | {first} | {second} | {} |", limit.map_or_default(format_limit));
}

/// Prints Midwatch's measurement and a peer's. Midwatch should be better by the factor `target`.
pub fn print_comparison<F: Into<Measurement>>(
    measure: &str,
    ours: F,
    (peer, theirs): (&str, F),
    target: impl Into<Option<f64>>,
) {
    let (ours, theirs): (Measurement, Measurement) = (ours.into(), theirs.into());
    let gain = ours.speedup_over(theirs);
    let verdict = target
        .into()
        .map_or_default(|target| format!("{target}x: {}", format_verdict(gain >= target)));
    println!("| {measure} | {ours} | {peer} {theirs} | {} | {verdict} |", Measurement::ratio(gain));
}

/// Prints a measurement that should be no worse than `bound`.
pub fn print_with_limit<F: Into<Measurement>>(measure: &str, ours: F, bound: F) {
    let (ours, bound): (Measurement, Measurement) = (ours.into(), bound.into());
    println!(
        "| {measure} | {ours} | | | {bound}: {} |",
        format_verdict(ours.speedup_over(bound) >= 1.0)
    );
}

/// Prints a measurement that has no target.
pub fn print_measurement(measure: &str, ours: impl Into<Measurement>) {
    println!("| {measure} | {} | | | |", ours.into());
}

fn format_verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "**missed**" }
}
