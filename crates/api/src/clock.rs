//! The wall clock. Clippy rejects any other call of `Timestamp::now`.

use jiff::Timestamp;
use jiff::tz::TimeZone;

/// Returns the current time. In a debug build, a test can move it forward for all processes of its
/// home, so that it need not wait for a due time.
#[expect(clippy::disallowed_methods, reason = "this is the one reader of the system's clock")]
pub fn now() -> Timestamp {
    let time = Timestamp::now();
    time.checked_add(midwatch_process::read_clock_offset()).unwrap_or(time)
}

/// Formats `time` with its weekday and date in the system time zone, for a time that may be weeks
/// ahead.
pub fn format_local_date_time(time: Timestamp) -> String {
    time.to_zoned_datetime(TimeZone::system()).strftime("%a %Y-%m-%d %H:%M:%S").to_string()
}
