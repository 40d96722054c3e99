//! Writes the session log: batches streamed text, and publishes the latest sequence number.

use std::time::Duration;

use midwatch_api::event::Event;
use midwatch_api::ops::Environment;
use midwatch_api::{Result, Seq};
use midwatch_git::read_checkout_secrets;
use midwatch_redact::{
    Release, StreamRedactor, get_redactor, register_environment, register_secrets,
};
use midwatch_session::{Log, State};
use tokio::sync::watch;
use tokio::time::Instant;

/// The size at which pending text is flushed immediately.
const FLUSH_THRESHOLD_BYTES: usize = 32 * 1024;
/// The first chunk of a reply is written immediately. The flush delay then grows by this step, up
/// to [`MAX_FLUSH_DELAY`], so a short reply has low latency and a long one needs few events.
const FLUSH_DELAY_STEP: Duration = Duration::from_millis(10);
const MAX_FLUSH_DELAY: Duration = Duration::from_millis(200);
/// The maximum flush delay while a viewer is attached.
const MAX_WATCHED_FLUSH_DELAY: Duration = Duration::from_millis(15);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum TextKind {
    Text,
    Thought,
}

pub(crate) struct Recorder {
    log: Log,
    pub is_watched: bool,
    seq_tx: watch::Sender<Seq>,
    /// The streamed text of each [`TextKind`] that has not been written to the log.
    streams: [StreamRedactor; 2],
    text_kind: TextKind,
    /// Whether text has arrived since the last write.
    has_new_text: bool,
    /// Whether the last write has held back text, which is tried once more if the stream pauses.
    has_held_text: bool,
    flush_delay: Duration,
    flush_deadline: Instant,
}

impl Recorder {
    /// Creates the recorder, and registers the secrets that the agent can know: those in its
    /// `environment` and in the files of its directory.
    pub fn new(log: Log, environment: &Environment) -> Self {
        register_environment(environment);
        register_secrets(read_checkout_secrets(&log.state().spec.directory));
        Self {
            seq_tx: watch::Sender::new(log.state().seq),
            log,
            is_watched: false,
            streams: Default::default(),
            text_kind: TextKind::Text,
            has_new_text: false,
            has_held_text: false,
            flush_delay: Duration::ZERO,
            flush_deadline: Instant::now(),
        }
    }

    pub fn state(&self) -> &State {
        self.log.state()
    }

    pub fn subscribe(&self) -> watch::Receiver<Seq> {
        self.seq_tx.subscribe()
    }

    /// Appends events, after any pending text. A lifecycle event is durable on return.
    pub fn record(&mut self, events: impl IntoIterator<Item = Event>) -> Result<()> {
        let events = Vec::from_iter(events);
        // Any other event may arrive between two chunks of one secret.
        let ends_message =
            |event: &Event| event.is_lifecycle() || matches!(event, Event::ToolStarted { .. });
        let release =
            if events.iter().any(ends_message) { Release::All } else { Release::Harmless };
        for text_kind in [TextKind::Thought, TextKind::Text] {
            self.write_text(text_kind, release)?;
        }
        (self.has_new_text, self.has_held_text) = (false, false);
        (self.flush_delay, self.flush_deadline) = (Duration::ZERO, Instant::now());
        self.seq_tx.send_replace(self.log.append(events)?);
        Ok(())
    }

    pub fn record_warning(&mut self, message: String) -> Result<()> {
        self.record([Event::Warning { message }])
    }

    /// Buffers `chunk`, and flushes the buffer if it is full or its deadline has passed.
    pub fn append_text(&mut self, text_kind: TextKind, chunk: &str) -> Result<()> {
        if text_kind != self.text_kind {
            self.record([])?;
            self.text_kind = text_kind;
        }
        let stream = &mut self.streams[text_kind as usize];
        stream.append(chunk.as_bytes());
        self.has_new_text = true;
        if stream.count_pending_bytes() >= FLUSH_THRESHOLD_BYTES {
            self.flush()
        } else {
            self.flush_if_due()
        }
    }

    /// Returns when the pending text must be written, or `None` if there is none.
    pub fn get_flush_deadline(&self) -> Option<Instant> {
        (self.has_new_text || self.has_held_text).then_some(self.flush_deadline)
    }

    pub fn flush_if_due(&mut self) -> Result<()> {
        if self.get_flush_deadline().is_some_and(|deadline| deadline <= Instant::now()) {
            self.flush()
        } else {
            Ok(())
        }
    }

    fn flush(&mut self) -> Result<()> {
        let release = if self.has_new_text { Release::Settled } else { Release::Harmless };
        self.write_text(self.text_kind, release)?;
        let is_pending = self.streams[self.text_kind as usize].count_pending_bytes() > 0;
        self.has_held_text = std::mem::take(&mut self.has_new_text) && is_pending;
        let max_delay = if self.is_watched { MAX_WATCHED_FLUSH_DELAY } else { MAX_FLUSH_DELAY };
        self.flush_delay = (self.flush_delay + FLUSH_DELAY_STEP).min(max_delay);
        self.flush_deadline =
            Instant::now() + if self.has_held_text { MAX_FLUSH_DELAY } else { self.flush_delay };
        Ok(())
    }

    /// Writes the pending text of `text_kind`, as far as `release` allows.
    fn write_text(&mut self, text_kind: TextKind, release: Release) -> Result<()> {
        let released = self.streams[text_kind as usize].release(&get_redactor(), release);
        let released = String::from_utf8_lossy(&released);
        let mut unwritten = &*released;
        while !unwritten.is_empty() {
            let (text, rest) =
                unwritten.split_at(unwritten.floor_char_boundary(2 * FLUSH_THRESHOLD_BYTES));
            let event = match text_kind {
                TextKind::Text => Event::Text { text: text.into() },
                TextKind::Thought => Event::Thought { text: text.into() },
            };
            self.seq_tx.send_replace(self.log.append([event])?);
            unwritten = rest;
        }
        Ok(())
    }
}
