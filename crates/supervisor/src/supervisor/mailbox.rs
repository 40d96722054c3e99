//! A supervisor's FIFO queue of requests, with lookahead.

use std::collections::VecDeque;

use midwatch_session::Command;
use tokio::sync::mpsc;

use crate::registry::SupervisorRequest;

/// The maximum number of buffered requests. Further senders wait for channel capacity.
const MAX_LOOKAHEAD: usize = 256;

pub(super) struct Mailbox {
    receiver: mpsc::Receiver<SupervisorRequest>,
    buffer: VecDeque<SupervisorRequest>,
}

impl Mailbox {
    pub fn new(receiver: mpsc::Receiver<SupervisorRequest>) -> Self {
        Self { receiver, buffer: VecDeque::new() }
    }

    pub fn try_recv(&mut self) -> Option<SupervisorRequest> {
        self.buffer.pop_front().or_else(|| self.receiver.try_recv().ok())
    }

    /// Returns the next request. Cancel safe.
    pub async fn recv(&mut self) -> Option<SupervisorRequest> {
        match self.try_recv() {
            None => self.receiver.recv().await,
            ready => ready,
        }
    }

    pub fn push_front(&mut self, request: SupervisorRequest) {
        self.buffer.push_front(request);
    }

    /// Returns whether a queued command satisfies `predicate`.
    pub fn has_command(&mut self, predicate: fn(&Command) -> bool) -> bool {
        while self.buffer.len() < MAX_LOOKAHEAD
            && let Ok(request) = self.receiver.try_recv()
        {
            self.buffer.push_back(request);
        }
        self.buffer.iter().any(|request| request.command.as_ref().is_some_and(predicate))
    }

    /// Waits until a queued command satisfies `predicate`, without dequeuing it. Cancel safe.
    pub async fn wait_for_command(&mut self, predicate: fn(&Command) -> bool) {
        while !self.has_command(predicate) {
            match self.receiver.recv().await {
                Some(request) if self.buffer.len() < MAX_LOOKAHEAD => {
                    self.buffer.push_back(request);
                }
                last => {
                    self.buffer.extend(last);
                    std::future::pending::<()>().await;
                }
            }
        }
    }
}

pub(super) fn is_stop(command: &Command) -> bool {
    matches!(command, Command::Stop)
}

pub(super) fn is_stop_or_cancel(command: &Command) -> bool {
    matches!(command, Command::Stop | Command::Cancel { .. })
}
