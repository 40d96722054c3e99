//! The program that a session's agent starts as its MCP server. It copies bytes between its
//! standard streams and the socket of the session's worker.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;

use midwatch_api::{Context, Result};

/// The first argument that makes the binary a relay. The second is the socket.
pub const ROLE: &str = "__relay";

/// Copies bytes in both directions until the worker closes the connection, which it does after the
/// agent's end of input.
pub fn main(socket: &Path) -> Result<()> {
    let worker =
        UnixStream::connect(socket).context(format_args!("connect to {}", socket.display()))?;
    let upstream = worker.try_clone().context("clone the worker's socket")?;
    thread::spawn(move || {
        let _ = copy_stream(io::stdin().lock(), &upstream);
        upstream.shutdown(Shutdown::Write)
    });
    copy_stream(&worker, io::stdout().lock()).context("relay the worker's MCP output")
}

/// Copies `reader` to `writer`. `io::copy` would use `splice`, which locks a pipe against its
/// reader while it blocks.
fn copy_stream(mut reader: impl Read, mut writer: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; 64 * 1024];
    while let length @ 1.. = reader.read(&mut buffer)? {
        writer.write_all(&buffer[..length])?;
        writer.flush()?;
    }
    Ok(())
}
