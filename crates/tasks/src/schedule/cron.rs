//! Parsing and evaluating cron expressions.

use jiff::Timestamp;
use jiff::tz::TimeZone;
use midwatch_api::{Code, Result};

/// A cron expression in a time zone.
pub struct Cron {
    pattern: croner::Cron,
    /// The time zone in which the expression is evaluated.
    pub zone: TimeZone,
}

impl Cron {
    /// Parses `expression` and the IANA time zone name `zone`. Fails with `Usage` if either is
    /// invalid.
    pub fn new(expression: &str, zone: &str) -> Result<Self> {
        let pattern = expression.trim().parse().map_err(|cause| {
            Code::Usage
                .with_message(format!("`{expression}` is not a cron expression: {cause}"))
                .hint("Its fields are minute, hour, day, month and weekday, as in '0 2 * * 1-5'.")
        })?;
        let zone = TimeZone::get(zone).map_err(|_| {
            Code::Usage
                .with_message(format!("there is no time zone `{zone}`"))
                .hint("Name one such as Europe/Paris.")
        })?;
        Ok(Self { pattern, zone })
    }

    /// Returns the first occurrence after `time`, or `None` if there is none.
    pub fn find_next_occurrence(&self, time: Timestamp) -> Option<Timestamp> {
        let truncated = Timestamp::from_second(time.as_second()).ok()?;
        let next = self
            .pattern
            .find_next_occurrence(&truncated.to_zoned_datetime(self.zone.clone()), false);
        next.ok().map(|next| next.timestamp())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_next_occurrences(expression: &str, from: &str, expected: [&str; 2]) {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let cron = Cron { pattern: expression.parse().unwrap(), zone };
        let first = cron.find_next_occurrence(from.parse().unwrap()).unwrap();
        // A timer fires slightly after its due time.
        let second =
            cron.find_next_occurrence(first + jiff::SignedDuration::from_millis(3)).unwrap();
        assert_eq!([first.to_string(), second.to_string()], expected);
    }

    #[test]
    fn daily_schedule_fires_once_across_dst_transitions() {
        assert_next_occurrences(
            "30 2 * * *",
            "2027-03-27T12:00:00Z",
            ["2027-03-28T01:00:00Z", "2027-03-29T00:30:00Z"],
        );
        assert_next_occurrences(
            "30 2 * * *",
            "2027-10-30T12:00:00Z",
            ["2027-10-31T00:30:00Z", "2027-11-01T01:30:00Z"],
        );
    }

    #[test]
    fn weekdays_count_from_sunday() {
        assert_next_occurrences(
            "0 9 * * 1-5",
            "2027-01-01T12:00:00Z",
            ["2027-01-04T08:00:00Z", "2027-01-05T08:00:00Z"],
        );
    }
}
