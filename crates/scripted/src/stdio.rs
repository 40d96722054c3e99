//! The ACP transport on stdin and stdout.

use std::io::{self, BufWriter, Stdout, Write};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use midwatch_acp::Message;

use crate::ToolOutput;

pub(crate) enum Input {
    Message(Message),
    ToolEnded { call: i64, output: io::Result<ToolOutput> },
    TimedOut,
    Closed,
}

pub(crate) struct StdioTransport {
    output: BufWriter<Stdout>,
    inputs: Receiver<Input>,
    pub sender: SyncSender<Input>,
}

impl StdioTransport {
    pub fn open() -> Self {
        let (sender, inputs) = mpsc::sync_channel(16);
        let reader_tx = sender.clone();
        thread::spawn(move || {
            let lines = io::stdin().lines().map_while(Result::ok);
            let messages = lines.filter_map(|line| Message::parse(&line)).map(Input::Message);
            messages.chain([Input::Closed]).all(|input| reader_tx.send(input).is_ok())
        });
        Self { output: BufWriter::new(io::stdout()), inputs, sender }
    }

    /// Buffers `line`, which is flushed no later than the next `recv`.
    pub fn send(&mut self, line: &[u8]) -> io::Result<()> {
        self.output.write_all(line)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }

    pub fn recv(&mut self, timeout: Option<Duration>) -> io::Result<Input> {
        self.flush()?;
        Ok(self.inputs.recv_timeout(timeout.unwrap_or(Duration::MAX)).unwrap_or(Input::TimedOut))
    }
}
