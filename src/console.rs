//! Multiplexes the inputs of a command that follows a run: run updates, Ctrl-C and terminal lines.

use std::io;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use midwatch_api::{Context, Result};
use signal_hook::consts::SIGINT;
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

use crate::run_view::RunView;
use crate::watch::{RunWatcher, WatchUpdate};

pub enum ConsoleInput<K: RunView> {
    Update(Result<WatchUpdate<K>>),
    Interrupt,
    /// A line from the terminal, or `None` at the end of the input.
    Line(Option<String>),
}

pub struct Console<K: RunView> {
    sender: SyncSender<ConsoleInput<K>>,
    inputs: Receiver<ConsoleInput<K>>,
    /// Whether a thread waits for a line from the terminal.
    is_reading: bool,
}

impl<K: RunView> Console<K> {
    /// Installs a SIGINT handler: the first Ctrl-C becomes an input, and the second terminates the
    /// process.
    pub fn new() -> Result<Self> {
        let (sender, inputs) = mpsc::sync_channel(16);
        let mut signals = Signals::new([SIGINT]).context("watch for Ctrl-C")?;
        let interrupts = sender.clone();
        thread::spawn(move || {
            signals.forever().next().map(|_| interrupts.send(ConsoleInput::Interrupt));
            signals.forever().next().map(|_| emulate_default_handler(SIGINT))
        });
        Ok(Self { sender, inputs, is_reading: false })
    }

    pub fn forward_updates(&self, mut updates: RunWatcher<K>) {
        let sender = self.sender.clone();
        thread::spawn(move || {
            updates.all(|update| sender.send(ConsoleInput::Update(update)).is_ok())
        });
    }

    /// Runs `work` on a background thread. Only an error becomes an input.
    pub fn spawn_background(&self, work: impl FnOnce() -> Result<()> + Send + 'static) {
        let sender = self.sender.clone();
        thread::spawn(move || {
            work().map_err(|error| sender.send(ConsoleInput::Update(Err(error))).is_ok())
        });
    }

    /// Reads the next terminal line on a background thread, and delivers it as an input.
    pub fn read_line(&mut self) {
        if !std::mem::replace(&mut self.is_reading, true) {
            let sender = self.sender.clone();
            thread::spawn(move || {
                sender
                    .send(ConsoleInput::Line(io::stdin().lines().next().and_then(Result::ok)))
                    .is_ok()
            });
        }
    }

    /// Returns `None` if no input arrives within `timeout`.
    pub fn recv_timeout(&mut self, timeout: Duration) -> Option<ConsoleInput<K>> {
        let input = self.inputs.recv_timeout(timeout).ok()?;
        self.is_reading &= !matches!(input, ConsoleInput::Line(_));
        Some(input)
    }
}
