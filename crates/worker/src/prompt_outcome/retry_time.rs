//! Decides when to retry after a provider's failure.

use std::sync::LazyLock;

use jiff::civil::{Date, Time};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan, ZonedDateTime};
use midwatch_api::quota::Quota;
use midwatch_api::{Code, Error, HumanDuration};
use regex_lite::{Captures, Regex};

use super::compile_regex;

const MAX_BACKOFF: HumanDuration = HumanDuration::from_minutes(60);
/// An outage can end at any moment, so it is probed more often than a limit.
const MAX_OUTAGE_BACKOFF: HumanDuration = HumanDuration::from_minutes(10);
/// No quota window is longer than a month, so a later reset time has been misread.
const MAX_RESET_DELAY: HumanDuration = HumanDuration::from_minutes(32 * 24 * 60);
/// Messages round their reset time down, so a time of day that passed this recently means today.
const ROUNDING_TOLERANCE: HumanDuration = HumanDuration::from_minutes(10);

/// The words that introduce a reset time.
const RESET_PREFIX: &str = r"\b(?:retry|resets?|try again)";

/// A provider's failure, with all that is known about its end.
pub(crate) struct RetryInput<'a> {
    pub error: &'a Error,
    /// The reset time in the error's structured data.
    pub resets_at: Option<Timestamp>,
    /// The quota that the agent reported last, possibly during an earlier prompt.
    pub quota: &'a Quota,
    /// The delay of a turn's first backoff.
    pub base_delay: HumanDuration,
    /// The number of the turn's earlier backoffs, each of which doubles the delay.
    pub backoff_count: u32,
}

impl RetryInput<'_> {
    /// Returns the earliest reset that may let a retry succeed, or else the end of an exponential
    /// backoff. A time in the error's message is in the time zone of `now`, unless it names one.
    pub fn compute_retry_time(&self, now: &ZonedDateTime) -> Timestamp {
        self.find_reset(now).unwrap_or_else(|| {
            let is_outage = self.error.code == Code::ProviderUnavailable;
            let max_delay = if is_outage { MAX_OUTAGE_BACKOFF } else { MAX_BACKOFF };
            let delay = self.base_delay.scale_by_power_of_two(self.backoff_count);
            delay.min(max_delay.max(self.base_delay)).add_to(now.timestamp())
        })
    }

    fn find_reset(&self, zoned_now: &ZonedDateTime) -> Option<Timestamp> {
        let now = zoned_now.timestamp();
        let is_plausible =
            |reset: &Timestamp| now < *reset && *reset <= MAX_RESET_DELAY.add_to(now);
        let parse_message =
            || parse_reset_time(&self.error.message, zoned_now).filter(is_plausible);
        match self.error.code {
            // The message comes last, because it rounds the time. An exhausted secondary pool alone
            // does not explain the error, but its reset may free the work sooner.
            Code::UsageLimit => self
                .resets_at
                .filter(is_plausible)
                .or_else(|| self.quota.find_primary_reset(100, now).filter(is_plausible))
                .or_else(parse_message)
                .map(|reset| self.quota.find_earliest_pool_reset(now).unwrap_or(reset).min(reset)),
            Code::ProviderUnavailable => parse_message(),
            _ => None,
        }
    }
}

fn parse_reset_time(message: &str, now: &ZonedDateTime) -> Option<Timestamp> {
    parse_delay(message)
        .map(|delay| delay.add_to(now.timestamp()))
        .or_else(|| parse_timestamp(message))
        .or_else(|| parse_local_time(message, now))
}

/// Parses a delay as in `retry in 12.5s` or `try again in 4 days 2 hours`.
fn parse_delay(message: &str) -> Option<HumanDuration> {
    static DELAY: LazyLock<Regex> = LazyLock::new(|| {
        let unit = r"ms|d(?:ays?)?|h(?:ou)?rs?|h|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?";
        compile_regex(&format!(r"{RESET_PREFIX} (?:in|after) ((?:,? ?\d[\d.]* ?(?:{unit}))+)\b"))
    });
    DELAY.captures(message)?[1].parse().ok()
}

/// Parses an RFC 3339 timestamp, or the Unix time in `usage limit reached|1800000000`.
fn parse_timestamp(message: &str) -> Option<Timestamp> {
    static TIMESTAMP: LazyLock<Regex> = LazyLock::new(|| {
        let rfc_3339 = r"\d{4}-\d\d-\d\d[T ][\d:.]+(?:Z|[+-]\d\d:\d\d)";
        compile_regex(&format!(r"{RESET_PREFIX} (?:\w+ )?({rfc_3339})|reached\|(\d{{10}})\b"))
    });
    let captures = TIMESTAMP.captures(message)?;
    match captures.get(1) {
        Some(text) => text.as_str().parse().ok(),
        None => Timestamp::from_second(captures[2].parse().ok()?).ok(),
    }
}

/// Parses a time as in `try again at Jan 12th, 2027 3:05 PM` or `resets 3pm (Europe/Berlin)`. A
/// missing day or year is that of the time's next occurrence.
fn parse_local_time(message: &str, now: &ZonedDateTime) -> Option<Timestamp> {
    static LOCAL_TIME: LazyLock<Regex> = LazyLock::new(|| {
        let date = r"(?<date>\d{4}-\d\d-\d\d)|(?<month>[a-z]{3})[a-z]* (?<day>\d\d?)(?:[a-z]{2})?(?:,? (?<year>\d{4}))?";
        let time = r"(?<hour>\d\d?)(?::(?<minute>\d\d)(?::\d\d)?)?\s?(?<meridiem>[ap]m)?\b";
        let zone = r" ?\(?(?<zone>UTC|[a-z]+/[\w/+-]+)";
        compile_regex(&format!(
            r"{RESET_PREFIX} (?:at |on |after )?(?:(?:{date}),? (?:at )?)?{time}(?:{zone})?"
        ))
    });
    let captures = LOCAL_TIME.captures(message)?;
    let get_group = |name| captures.name(name).map(|group| group.as_str());
    let zone = get_group("zone").and_then(|name| TimeZone::get(name).ok());
    let zone = zone.unwrap_or_else(|| now.time_zone().clone());
    let earliest = ROUNDING_TOLERANCE.subtract_from(now.timestamp());
    let (today, time) = (zone.to_datetime(earliest).date(), parse_time_of_day(&captures)?);
    let dates = match (get_group("date"), get_group("month").zip(get_group("day"))) {
        (Some(date), _) => vec![date.parse().ok()],
        (None, Some((month, day))) => {
            let years = match get_group("year") {
                Some(year) => vec![year.parse().ok()?],
                None => vec![today.year(), today.year() + 1],
            };
            let parse_date =
                |year| Date::strptime("%b %d %Y", format!("{month} {day} {year}")).ok();
            years.into_iter().map(parse_date).collect()
        }
        (None, None) => vec![Some(today), today.checked_add(1.day()).ok()],
    };
    let mut occurrences =
        dates.into_iter().filter_map(|date| zone.to_timestamp(date?.to_datetime(time)).ok());
    occurrences.find(|occurrence| *occurrence >= earliest)
}

/// Returns `None` for a number that has neither minutes nor `am` or `pm`.
fn parse_time_of_day(captures: &Captures<'_>) -> Option<Time> {
    let (hour, minute) = (&captures["hour"], captures.name("minute").map(|group| group.as_str()));
    match captures.name("meridiem") {
        Some(meridiem) => {
            let text = format!("{hour}:{} {}", minute.unwrap_or("00"), meridiem.as_str());
            Time::strptime("%I:%M %p", text).ok()
        }
        None => Time::strptime("%H:%M", format!("{hour}:{}", minute?)).ok(),
    }
}
