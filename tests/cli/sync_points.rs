//! Synchronization points: blocking a command, so that a test can act during the operation that
//! runs it.

use midwatch_testkit::{TestEnv, wait_until};

/// A shell command that blocks the first time that it runs after [`run_with_sync_point`] is called.
pub const SYNC_POINT: &str = "if mv $HOME/hold $HOME/held 2>/dev/null; then \
                               until [ -e $HOME/resume ]; do sleep 0.02; done; fi";

/// Calls `trigger`, waits until a command blocks at [`SYNC_POINT`], calls `while_blocked`, and then
/// unblocks the command. Returns the result of `trigger`.
pub fn run_with_sync_point<T>(
    env: &TestEnv,
    trigger: impl FnOnce() -> T,
    while_blocked: impl FnOnce(&T),
) -> T {
    env.run_shell("rm -f $HOME/held $HOME/resume; touch $HOME/hold");
    let result = trigger();
    wait_until("a command to reach the sync point", || env.read_file("../user/held"));
    while_blocked(&result);
    env.write_file("../user/resume", "");
    result
}

/// Wraps git so that it runs [`SYNC_POINT`] first if its arguments contain `pattern`.
pub fn add_git_sync_point(env: &TestEnv, pattern: &str) {
    env.run_shell("mv ../bin/git ../bin/real-git");
    env.install_program(
        "git",
        &format!(r#"case "$*" in *'{pattern}'*) {SYNC_POINT};; esac; exec real-git "$@""#),
    );
}
