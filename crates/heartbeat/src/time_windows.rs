//! Computes the times that a policy's active hours and quiet windows allow.

use std::iter::successors;

use jiff::Timestamp;
use midwatch_api::HumanDuration;
use midwatch_api::heartbeat::{Preferences, TimeRange, Window};

const SECONDS_PER_DAY: i64 = 24 * 60 * 60;
/// Windows repeat daily. If two days contain no allowed time, there is none until a time zone
/// changes its offset.
const SEARCH_HORIZON: HumanDuration = HumanDuration::from_minutes(2 * 24 * 60);

pub(crate) fn is_allowed_at(preferences: &Preferences, time: Timestamp) -> bool {
    let is_in_any = |windows: &[Window]| windows.iter().any(|window| window_contains(window, time));
    (preferences.active_hours.is_empty() || is_in_any(&preferences.active_hours))
        && !is_in_any(&preferences.quiet_windows)
}

/// Returns the first allowed time at or after `from`, if there is one within [`SEARCH_HORIZON`].
pub(crate) fn find_next_allowed_time(
    preferences: &Preferences,
    from: Timestamp,
) -> Option<Timestamp> {
    list_boundaries(preferences, from, SEARCH_HORIZON.add_to(from))
        .find(|&time| is_allowed_at(preferences, time))
}

/// Returns the allowed time ranges between `from` and `until`.
pub(crate) fn list_allowed_ranges(
    preferences: &Preferences,
    from: Timestamp,
    until: Timestamp,
) -> Vec<TimeRange> {
    let mut ranges: Vec<TimeRange> = Vec::new();
    for time in list_boundaries(preferences, from, until) {
        match (
            ranges.last_mut().filter(|last| last.until == until),
            is_allowed_at(preferences, time),
        ) {
            (Some(open), false) => open.until = time,
            (None, true) => ranges.push(TimeRange { from: time, until }),
            _ => {}
        }
    }
    ranges
}

/// Yields `from`, and each time before `until` at which a window may open or close.
fn list_boundaries(
    preferences: &Preferences,
    from: Timestamp,
    until: Timestamp,
) -> impl Iterator<Item = Timestamp> {
    let next = |&time: &Timestamp| {
        let windows = preferences.active_hours.iter().chain(&preferences.quiet_windows);
        windows.filter_map(|window| find_next_boundary(window, time)).min()
    };
    successors(Some(from), next).take_while(move |&time| time < until)
}

/// Returns the next time at which the local time reaches the window's start or end, or the next
/// offset transition if that is earlier, because a transition can skip over either.
fn find_next_boundary(window: &Window, time: Timestamp) -> Option<Timestamp> {
    let local_seconds = seconds_since_midnight(window, time);
    let delays = [window.start, window.end]
        .map(|bound| (bound.as_seconds() - local_seconds - 1).rem_euclid(SECONDS_PER_DAY) + 1);
    let bound = Timestamp::from_second(time.as_second() + delays[0].min(delays[1])).ok()?;
    let transition = window.timezone.following(time).next();
    Some(transition.map_or(bound, |transition| transition.timestamp().min(bound)))
}

fn window_contains(window: &Window, time: Timestamp) -> bool {
    let (start, end, local_seconds) =
        (window.start.as_seconds(), window.end.as_seconds(), seconds_since_midnight(window, time));
    if start < end {
        (start..end).contains(&local_seconds)
    } else {
        !(end..start).contains(&local_seconds)
    }
}

/// Returns the local time of day in the window's time zone, in seconds since 00:00.
fn seconds_since_midnight(window: &Window, time: Timestamp) -> i64 {
    (time.as_second() + i64::from(window.timezone.to_offset(time).seconds()))
        .rem_euclid(SECONDS_PER_DAY)
}
