//! The user's pager.

use std::env;
use std::io::{self, IsTerminal, Write};
use std::process::{Command, Stdio};

use anstream::AutoStream;

/// Shows styled `text` in `$PAGER`, else in `less`, and waits for that to exit. Returns `false` if
/// standard output is no terminal, or the pager could not run.
pub fn show_in_pager(text: &str) -> bool {
    let pager = env::var("PAGER").ok().or_else(|| which::which("less").ok().map(|_| "less".into()));
    let Some(pager) = pager.filter(|pager| !pager.trim().is_empty() && io::stdout().is_terminal())
    else {
        return false;
    };
    let mut command = Command::new("/bin/sh");
    // As with git, `less` shows colors, and exits at once if the text fits on the screen.
    command.args(["-c", &pager]).env("LESS", env::var_os("LESS").unwrap_or("FRX".into()));
    let Ok(mut child) = command.stdin(Stdio::piped()).spawn() else { return false };
    if let Some(stdin) = child.stdin.take() {
        let stdin: Box<dyn Write> = Box::new(stdin);
        // The write fails if the user quits before the end of the text.
        let _ =
            AutoStream::new(stdin, AutoStream::choice(&io::stdout())).write_all(text.as_bytes());
    }
    child.wait().is_ok_and(|status| status.success())
}
