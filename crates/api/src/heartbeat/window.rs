//! Daily time windows, in the wall-clock time of a time zone.

use std::fmt;
use std::str::FromStr;

use jiff::tz::TimeZone;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A daily window from `start` up to `end`. An `end` before `start` is on the next day.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Window {
    /// An IANA name, such as `Europe/Oslo`.
    #[serde(with = "jiff::fmt::serde::tz::required")]
    #[schemars(with = "String")]
    pub timezone: TimeZone,
    /// The start, inclusive.
    pub start: ClockTime,
    /// The end, exclusive.
    pub end: ClockTime,
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{} {}", self.start, self.end, self.timezone.iana_name().unwrap_or_default())
    }
}

/// A minute of the day, from `00:00` to `24:00`.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(try_from = "String", into = "String")]
pub struct ClockTime(u16);

impl ClockTime {
    /// `24:00`.
    pub const END_OF_DAY: Self = Self(24 * 60);

    /// Returns the number of seconds since midnight.
    pub fn as_seconds(self) -> i64 {
        i64::from(self.0) * 60
    }

    fn parse_text(text: &str) -> Option<Self> {
        let text = text.trim().to_ascii_lowercase();
        let clock = text.trim_end_matches(char::is_alphabetic);
        let (hour, minute) = match clock.trim_end().split(':').collect::<Vec<_>>()[..] {
            [hour] => (hour, "00"),
            [hour, minute] | [hour, minute, "00"] if minute.len() == 2 => (hour, minute),
            _ => return None,
        };
        let parse_number = |digits: &str| digits.parse::<u8>().ok().map(u16::from);
        let (hour, minute) =
            (parse_number(hour)?, parse_number(minute).filter(|&minute| minute < 60)?);
        let hour = match (&text[clock.len()..], hour) {
            ("", _) => hour,
            ("am", 1..=12) => hour % 12,
            ("pm", 1..=12) => hour % 12 + 12,
            _ => return None,
        };
        Some(Self(hour * 60 + minute)).filter(|&time| time <= Self::END_OF_DAY)
    }
}

impl FromStr for ClockTime {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::parse_text(text).ok_or("expected a time of day, such as 9:00 or 21:30")
    }
}

impl TryFrom<String> for ClockTime {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<ClockTime> for String {
    fn from(time: ClockTime) -> Self {
        time.to_string()
    }
}

impl fmt::Display for ClockTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:02}:{:02}", self.0 / 60, self.0 % 60)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_12_hour_and_24_hour_formats() {
        for (texts, expected) in [
            (&["9:00", "09:00", " 9 ", "9am", "9:00 AM", "09:00:00"][..], "09:00"),
            (&["21:30", "9:30pm"], "21:30"),
            (&["0:00", "12am"], "00:00"),
            (&["12pm"], "12:00"),
            (&["24:00"], "24:00"),
        ] {
            for text in texts {
                assert_eq!(text.parse::<ClockTime>().unwrap().to_string(), expected, "{text}");
            }
        }
        for text in ["", "noon", "24:01", "25:00", "9:60", "9:5", "900", "13pm", "9:00:30", "-1"] {
            assert!(text.parse::<ClockTime>().is_err(), "{text}");
        }
    }
}
