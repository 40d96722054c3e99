//! Durations in a human-readable format.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use jiff::{SignedDuration, Span, SpanRelativeTo, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Ten years. The bound keeps every deadline representable.
const MAX_DURATION: Duration = Duration::from_hours(24 * 3653);

/// A duration such as `90s`, `1h30m` or `2 days`. A number without a unit means seconds.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(try_from = "RawDuration", into = "String")]
#[schemars(!try_from, !into, with = "String")]
pub struct HumanDuration(Duration);

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a length of time, such as \"90s\" or \"1h30m\"")]
enum RawDuration {
    Text(String),
    Seconds(f64),
}

impl HumanDuration {
    /// The zero duration.
    pub const ZERO: Self = Self::from_seconds(0);

    /// Creates a duration from whole seconds.
    pub const fn from_seconds(seconds: u32) -> Self {
        Self(Duration::from_secs(seconds as u64))
    }

    /// Creates a duration from whole minutes.
    pub const fn from_minutes(minutes: u32) -> Self {
        Self::from_seconds(minutes * 60)
    }

    /// Returns the time from `start` to `end`, or zero if `end` is earlier.
    pub fn between(start: Timestamp, end: Timestamp) -> Self {
        Duration::try_from(end.duration_since(start)).unwrap_or_default().into()
    }

    /// Parses a duration that has a unit. Returns `None` for a plain number, which is ambiguous.
    pub fn parse_with_unit(text: &str) -> Option<Self> {
        text.parse().ok().filter(|_| text.trim().parse::<f64>().is_err())
    }

    /// Multiplies the duration by 2 to the power of `exponent`, saturating at ten years.
    #[must_use]
    pub fn scale_by_power_of_two(self, exponent: u32) -> Self {
        self.0.saturating_mul(2_u32.saturating_pow(exponent)).into()
    }

    /// Converts to a standard [`Duration`].
    pub fn as_duration(self) -> Duration {
        self.0
    }

    /// Returns `end` minus this duration, saturating at the earliest timestamp.
    pub fn subtract_from(self, end: Timestamp) -> Timestamp {
        end.checked_sub(self.0).unwrap_or(Timestamp::MIN)
    }

    /// Returns `start` plus this duration, saturating at the latest timestamp.
    pub fn add_to(self, start: Timestamp) -> Timestamp {
        start.checked_add(self.0).unwrap_or(Timestamp::MAX)
    }
}

impl From<Duration> for HumanDuration {
    fn from(duration: Duration) -> Self {
        Self(duration.min(MAX_DURATION))
    }
}

impl FromStr for HumanDuration {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let normalized = text.trim().to_lowercase();
        let is_thousands_group =
            |after: &str| after.bytes().take_while(u8::is_ascii_digit).count() == 3;
        if normalized.split(',').skip(1).any(is_thousands_group) {
            return Err(format!("the comma in `{text}` could mark thousands or a fraction"));
        }
        let duration = if let Ok(seconds) = normalized.parse() {
            Duration::try_from_secs_f64(seconds).ok()
        } else {
            let span = normalized.parse::<Span>().ok();
            span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()).ok())
                .and_then(|signed| signed.try_into().ok())
        };
        duration
            .map(Self::from)
            .ok_or_else(|| format!("`{text}` is not a length of time, such as 90s or 1h30m"))
    }
}

impl TryFrom<RawDuration> for HumanDuration {
    type Error = String;

    fn try_from(raw: RawDuration) -> Result<Self, String> {
        match raw {
            RawDuration::Text(text) => text.parse(),
            RawDuration::Seconds(seconds) => seconds.to_string().parse(),
        }
    }
}

impl From<HumanDuration> for String {
    fn from(duration: HumanDuration) -> Self {
        duration.to_string()
    }
}

impl fmt::Display for HumanDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", SignedDuration::try_from(self.0).unwrap_or(SignedDuration::MAX))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_common_formats_and_round_trips() {
        for text in ["1h30m", "90m", " 1H 30M ", "5400", "1.5h", "90 minutes"] {
            assert_eq!(text.parse(), Ok(HumanDuration::from_minutes(90)), "{text}");
        }
        assert_eq!("2d".parse(), Ok(HumanDuration::from_minutes(2 * 24 * 60)));
        for text in ["", "soon", "-5s", "-5", "nan", "inf", "1 month"] {
            assert!(text.parse::<HumanDuration>().is_err(), "{text}");
        }
        for duration in
            [Duration::ZERO, Duration::from_millis(1500), Duration::MAX].map(HumanDuration::from)
        {
            assert_eq!(duration.to_string().parse(), Ok(duration));
        }
    }
}
