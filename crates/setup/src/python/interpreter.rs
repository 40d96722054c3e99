//! Asks a Python interpreter for its layout, which a pyenv shim or a conda prefix does not show.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use midwatch_api::{Context as _, Result};
use serde::Deserialize;

use crate::context::Context;

const QUERY_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_OUTPUT_BYTES: u64 = 1 << 20;

/// The first statement keeps modules in the working directory from shadowing the standard library.
const QUERY_SCRIPT: &str = concat!(
    "import sys; sys.path = [path for path in sys.path if path]\n",
    include_str!("query.py")
);

/// The layout of a Python interpreter, as `query.py` prints it.
#[derive(Deserialize)]
pub struct Interpreter {
    /// The path that its scripts name in their first line.
    pub executable: PathBuf,
    /// The executable that a virtualenv links to.
    pub base_executable: PathBuf,
    pub version: [u32; 3],
    /// The `site-packages` of a virtualenv, relative to it.
    pub relative_site_directory: PathBuf,
    /// Its `site-packages` directories, in import order.
    pub site_directories: Vec<PathBuf>,
    /// The directories in which its console scripts may be, in order of precedence.
    pub script_directories: Vec<PathBuf>,
}

impl Interpreter {
    /// Runs `query.py` with `executable`. Fails after `QUERY_TIMEOUT`, or if the output is invalid.
    pub fn query(context: &Context, executable: &Path) -> Result<Self> {
        let mut command = Command::new(executable);
        // pyenv selects the version by the working directory.
        let directory = context.source.join(context.prefix);
        command.current_dir(if directory.is_dir() { &directory } else { &context.source.top });
        command.env_clear().envs(&context.environment.0).env_remove("PYTHONPATH").env_remove("PWD");
        command.args(["-B", "-c", QUERY_SCRIPT]);
        let action = format!("query the Python interpreter {}", executable.display());
        let output = read_output(&mut command).context(&action)?;
        // A `.pth` file may have printed something first.
        let line = output.lines().last().ok_or("it exited without output").context(&action)?;
        serde_json::from_str(line).context(&action)
    }
}

/// Runs `command`, and returns its standard output.
fn read_output(command: &mut Command) -> io::Result<String> {
    let (reader, writer) = io::pipe()?;
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new()
        .spawn(move || sender.send(io::read_to_string(reader.take(MAX_OUTPUT_BYTES))))?;
    let spawned = command.stdin(Stdio::null()).stdout(writer).stderr(Stdio::null()).spawn();
    // The output ends only when `command` has dropped its copy of `writer`.
    command.stdout(Stdio::null());
    let mut child = spawned?;
    let output = receiver.recv_timeout(QUERY_TIMEOUT);
    child.kill()?;
    child.wait()?;
    output.map_err(|_| io::Error::from(io::ErrorKind::TimedOut))?
}
