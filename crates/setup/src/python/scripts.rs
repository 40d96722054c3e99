//! Makes console scripts such as `pytest` run the overlay's interpreter.

use std::path::Path;

use midwatch_api::Result;

use super::discovery::{EnvironmentKind, UserEnvironment};
use super::interpreter::Interpreter;
use crate::context::Context;
use crate::files;
use crate::shell::quote_path;

/// Enough for a launcher that names a long path.
const HEADER_BYTES: u64 = 2048;

/// How pip and uv start a script whose interpreter's path does not fit in a `#!` line.
const SHELL_LAUNCHER: &str = "#!/bin/sh\n'''exec' ";

/// Writes the scripts of `original` into its overlay's `bin`, as rewritten copies or as wrappers.
pub fn write_scripts(
    context: &Context,
    original: &UserEnvironment,
    interpreter: &Interpreter,
) -> Result<()> {
    let scripts_directory = original.overlay.join("bin");
    let python = quote_path(&context.root.join(&scripts_directory).join("python"));
    // An installation shares its directories with other interpreters' scripts.
    let launcher_marker = match original.kind {
        EnvironmentKind::Installation => {
            interpreter.executable.with_file_name("python").display().to_string()
        }
        EnvironmentKind::ActiveVirtualenv | EnvironmentKind::InactiveVirtualenv => {
            "python".to_owned()
        }
    };
    for directory in &interpreter.script_directories {
        for entry in files::list_directory(directory) {
            let (script, copy) = (directory.join(&entry.name), scripts_directory.join(&entry.name));
            let Some(header) = files::read_start(&script, HEADER_BYTES) else { continue };
            if context.writer.has_entry(&copy) || is_virtualenv_file(&entry.name) {
                continue;
            }
            let header = String::from_utf8_lossy(&header);
            if find_launcher(&header).is_some_and(|launcher| launcher.contains(&launcher_marker))
                && let Some(text) = files::read_text(&script)
            {
                context.writer.write_executable(&copy, replace_launcher(&text, &python))?;
            } else if original.kind != EnvironmentKind::Installation {
                // An installer could write through a symlink, into the user's environment.
                context.writer.write_executable(&copy, format_wrapper(&script))?;
            }
        }
    }
    Ok(())
}

/// Whether `name` would activate or run the user's virtualenv itself.
fn is_virtualenv_file(name: &str) -> bool {
    let is_version =
        |suffix: &str| suffix.chars().all(|next| next.is_ascii_digit() || ".t".contains(next));
    name.to_lowercase().starts_with("activate")
        || name.strip_prefix("python").is_some_and(is_version)
}

/// Returns the lines at the start of `script` that select its interpreter.
fn find_launcher(script: &str) -> Option<&str> {
    let line_count = if script.starts_with(SHELL_LAUNCHER) { 3 } else { 1 };
    let length = script.split_inclusive('\n').take(line_count).map(str::len).sum();
    script.starts_with("#!").then(|| &script[..length])
}

/// Returns `script` with a launcher for `python`, which is a shell word.
fn replace_launcher(script: &str, python: &str) -> String {
    let body = &script[find_launcher(script).map_or(0, str::len)..];
    // The shell runs the second line, which Python reads as a comment: a form feed is whitespace
    // only to Python. Unlike a string, a comment may precede a docstring and `from __future__`.
    format!("#!/bin/sh\n\x0c#/ 2>/dev/null; exec {python} \"$0\" \"$@\"\n{body}")
}

fn format_wrapper(program: &Path) -> String {
    format!("#!/bin/sh\nexec {} \"$@\"\n", quote_path(program))
}
