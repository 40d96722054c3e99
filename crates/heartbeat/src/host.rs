//! The interface through which the wake engine reaches the clock, sessions and the inbox.

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use midwatch_api::heartbeat::{WakeOrigin, WakeSource, WakeSubject};
use midwatch_api::permission::Permissions;
use midwatch_api::session::ProviderBackoff;
use midwatch_api::{Error, HumanDuration, IdempotencyKey, Result, SessionId, TurnNumber};
use serde::{Deserialize, Serialize};

use crate::HealthInputs;

/// The wake engine's environment, implemented by the daemon and by the test simulation.
pub trait Host: Sync {
    /// Returns the current wall-clock time.
    fn now(&self) -> Timestamp;

    /// Returns how far the wall clock may recently have jumped forward. Retention does not count
    /// this duration towards the age of a record.
    fn clock_uncertainty(&self) -> Result<HumanDuration> {
        Ok(HumanDuration::from_seconds(0))
    }

    /// Returns the health inputs of `session`, or `None` if the session does not exist.
    fn load_health_inputs(&self, session: SessionId) -> Result<Option<HealthInputs>>;

    /// Returns the active backoff of `provider`, if there is one.
    fn load_provider_backoff(&self, provider: &str) -> Result<Option<ProviderBackoff>>;

    /// Watches the agent files of `workspace`, so that a change re-evaluates its sessions.
    fn watch_workspace(&self, workspace: &Path);

    /// Runs the `wake_if` command in the session's working directory.
    fn run_condition(
        &self,
        session: SessionId,
        command: &str,
        timeout: HumanDuration,
    ) -> impl Future<Output = Result<ConditionOutput>> + Send;

    /// Sends a wake prompt and returns once it is durable. Fails if the session is busy.
    fn deliver_wake(
        &self,
        delivery: WakeDelivery,
    ) -> impl Future<Output = Result<DeliveryReceipt>> + Send;

    /// Returns the receipt of the delivery with `key`, or `None` if it was not delivered.
    fn find_delivery(
        &self,
        session: Option<SessionId>,
        key: IdempotencyKey,
    ) -> impl Future<Output = Result<Option<DeliveryReceipt>>> + Send;

    /// Queues `notification` as an ordinary prompt, once per key. Does nothing for a stopped
    /// session.
    fn queue_notification(
        &self,
        session: SessionId,
        notification: &WakeNotification,
    ) -> impl Future<Output = Result<()>> + Send;

    /// Replaces the inbox notice of `topic` with `notice`, or removes it if `notice` is `None`.
    fn replace_notice(
        &self,
        topic: &str,
        session: Option<SessionId>,
        notice: Option<String>,
    ) -> impl Future<Output = Result<()>> + Send;
}

/// A notification that is delivered to a session with its next wake.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct WakeNotification {
    /// Idempotency key: the same notification always has the same key.
    pub key: IdempotencyKey,
    /// `Scheduler` for a run that waits to be claimed, and `HarnessReentry` otherwise.
    pub source: WakeSource,
    /// The text that is included in the prompt.
    pub text: String,
    /// The task or session that the notification is about.
    #[serde(rename = "errand")]
    pub subject: WakeSubject,
}

/// The output of a `wake_if` command.
#[derive(Debug)]
pub struct ConditionOutput {
    /// The command's exit code; 0 means that the condition is met.
    pub exit_code: i32,
    /// The command's standard output, with secrets masked.
    pub output: String,
}

/// A wake prompt to send to a session.
#[derive(Debug)]
pub struct WakeDelivery {
    /// The receiving session. If `None`, a session is opened for `agent` in `workspace`.
    pub session: Option<SessionId>,
    /// The name of the agent to wake.
    pub agent: String,
    /// The workspace of the session.
    pub workspace: PathBuf,
    /// The idempotency key of the prompt.
    pub key: IdempotencyKey,
    /// The text of the prompt.
    pub text: String,
    /// The upper bound on the permissions of the wake's turn.
    pub max_permissions: Permissions,
    /// The wake event and policy snapshot that caused the prompt.
    pub origin: WakeOrigin,
}

/// Confirms that a wake prompt is in a session's log.
#[derive(Debug, Clone)]
pub struct DeliveryReceipt {
    /// The session that received the prompt.
    pub session: SessionId,
    /// The turn that the prompt created.
    pub turn: TurnNumber,
    /// The error, if the turn ended before it started.
    pub failure: Option<Error>,
}
