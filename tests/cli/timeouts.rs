//! Tests of timeouts. These use the monotonic clock, which a test cannot move.

/// Calls `scenario` with a timeout in seconds, and with a longer one each time it returns `false`.
///
/// A scenario returns `false` if its timeout expired too early, which a slow machine can cause.
/// Panics if that happens with every timeout.
#[track_caller]
pub fn run_with_increasing_timeout(scenario: impl FnMut(u64) -> bool) {
    const TIMEOUT_SECONDS: [u64; 4] = [1, 4, 16, 48];
    assert!(
        TIMEOUT_SECONDS.into_iter().any(scenario),
        "each timeout of {TIMEOUT_SECONDS:?} seconds expired too early"
    );
}
