//! Prevents the machine from entering idle sleep.

use std::process::{Command, Stdio};

/// Returns a command that inhibits idle sleep until its standard input closes, which also happens
/// when its parent dies.
pub fn build_sleep_inhibitor() -> Command {
    let (program, arguments): (_, &[_]) = if cfg!(target_os = "macos") {
        ("caffeinate", &["-i"])
    } else {
        ("systemd-inhibit", &["--what=idle", "--who=Midwatch", "--why=An agent is working"])
    };
    let mut command = Command::new(program);
    command.args(arguments).arg("cat");
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    command
}
