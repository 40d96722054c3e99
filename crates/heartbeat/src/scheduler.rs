//! The scheduler. Each session has one stored due time, and a cycle touches only those that are due.

use std::collections::HashSet;
use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use midwatch_api::heartbeat::{Policy, WakeReason, WakeSource};
use midwatch_api::{HumanDuration, IdempotencyKey, Result, SessionId};
use midwatch_config::AgentScope;
use midwatch_store::{Connection, Durability};
use parking_lot::Mutex;

use crate::attempt::WakeAttempt;
use crate::decision::{self, find_inactive_reason};
use crate::tables::states::WakeStateRow;
use crate::tables::{self, events, notifications, states};
use crate::{Host, TargetSelector, WakeEngine, WakeNotification, WakeRequest};

/// The maximum number of sessions that one queue of a cycle processes concurrently.
const MAX_CONCURRENT_SESSIONS: usize = 32;
/// The delay before a failed evaluation of a session, such as on a full disk, is retried.
const RETRY_DELAY: HumanDuration = HumanDuration::from_minutes(1);

/// Counts the wakes that one pass over the due sessions has sent and deferred.
pub(crate) struct Cycle {
    max_wakes: NonZeroU32,
    sent_count: AtomicU32,
    deferred_count: AtomicU32,
}

impl Cycle {
    /// Whether this cycle has reached `max_wakes_per_cycle`.
    pub fn is_full(&self) -> bool {
        self.sent_count.load(Relaxed) >= self.max_wakes.get()
    }

    /// Counts a decision, and returns the number of full cycles that are queued ahead of it.
    pub fn count_decision(&self, reason: WakeReason) -> u32 {
        match reason {
            WakeReason::WakeSent => self.sent_count.fetch_add(1, Relaxed) / self.max_wakes,
            _ if self.is_full() => self.deferred_count.fetch_add(1, Relaxed) / self.max_wakes,
            _ => 0,
        }
    }
}

/// The sessions that running cycles are still processing. Other cycles skip these sessions.
#[derive(Default)]
pub struct InFlightSessions(Mutex<HashSet<SessionId>>);

impl<H: Host> WakeEngine<'_, H> {
    /// Processes all due sessions, deletes expired records, and returns when the next cycle is due.
    ///
    /// Cycles that share an [`InFlightSessions`] may overlap. The last one to finish returns the
    /// correct time.
    pub async fn run_cycle(
        &self,
        InFlightSessions(in_flight): &InFlightSessions,
    ) -> Result<Option<Timestamp>> {
        let mut outcome = Ok(());
        for agent in self.store.read(events::list_agents_with_pending_wakes)? {
            // If the lock is taken, its owner is either sending the wake or recovering it.
            if let Some(_guard) = self.locks.try_lock(agent.clone()) {
                outcome = outcome.and(self.recover_interrupted_wakes(&agent).await);
            }
        }
        let (now, settings) = (self.host.now(), self.config.heartbeat);
        let (sent_count, deferred_count) = (AtomicU32::new(0), AtomicU32::new(0));
        let cycle = &Cycle { max_wakes: settings.max_wakes_per_cycle, sent_count, deferred_count };
        let mut due = self.store.read(|db| states::list_due(db, now))?;
        due.retain(|&(session, _)| in_flight.lock().insert(session));
        let process = |(session, _)| async move {
            let result = self.process_session(session, cycle).await;
            in_flight.lock().remove(&session);
            result
        };
        // Sessions with `wake_if` have their own queue, so slow commands do not delay other
        // sessions.
        let queues: (Vec<_>, Vec<_>) =
            due.into_iter().partition(|(_, agent)| self.config.get_wake_condition(agent).is_some());
        let process_queue = |due: Vec<(SessionId, String)>| {
            stream::iter(due).map(process).buffer_unordered(MAX_CONCURRENT_SESSIONS)
        };
        let mut results = stream::select(process_queue(queues.0), process_queue(queues.1));
        while let Some(result) = results.next().await {
            outcome = outcome.and(result);
        }
        let (retention, uncertainty) =
            (settings.wake_event_retention, self.host.clock_uncertainty()?);
        let delete_expired = move |db: &Connection| {
            let next = tables::delete_expired(db, retention, uncertainty.subtract_from(now))?;
            Ok(next.map(|next| uncertainty.add_to(next)))
        };
        let next_gc = self.store.write(Durability::Derived, delete_expired).await?;
        outcome?;
        Ok(self.store.read(states::find_next_due_time)?.into_iter().chain(next_gc).min())
    }

    /// Evaluates `session` and stores its next due time, even if the evaluation fails.
    async fn process_session(&self, session: SessionId, cycle: &Cycle) -> Result<()> {
        let Some(row) = self.store.read(|db| states::get(db, session))? else { return Ok(()) };
        let due = self.evaluate_session(&row, cycle).await.unwrap_or_else(|error| {
            tracing::error!("cannot process the wakes of session {session}: {error}");
            Some(RETRY_DELAY.add_to(self.host.now()))
        });
        self.store.write(Durability::Derived, move |db| states::set_due_time(db, &row, due)).await
    }

    async fn evaluate_session(
        &self,
        row: &WakeStateRow,
        cycle: &Cycle,
    ) -> Result<Option<Timestamp>> {
        if row.scope == AgentScope::Workspace {
            self.host.watch_workspace(&row.state.workspace);
        }
        let policy = self.load_policy(&row.source(self.home));
        self.clear_invalid_policy_alert(&policy).await?;
        let notifications_due = self.deliver_notifications(row, &policy, cycle).await?;
        // The home is always watched, so a missing policy there needs no polling. A workspace's
        // directories appear and disappear with its branches.
        let has_interval_wakes =
            row.is_scheduled && (policy.present || row.scope == AgentScope::Workspace);
        let interval_due = if has_interval_wakes {
            self.run_interval_wake(row.state.session_id, &policy, cycle).await?
        } else {
            None
        };
        Ok(notifications_due.into_iter().chain(interval_due).min())
    }

    /// Wakes `session` if its interval has passed, and returns its next due time.
    async fn run_interval_wake(
        &self,
        session: SessionId,
        policy: &Policy,
        cycle: &Cycle,
    ) -> Result<Option<Timestamp>> {
        // Reload the row: a notification may have just woken the session.
        let Some(row) = self.store.read(|db| states::get(db, session))? else { return Ok(None) };
        let due = decision::compute_due_time(&row.state, policy);
        if due > self.host.now() {
            return Ok(Some(due));
        }
        let source = WakeSource::Scheduler;
        let attempt = WakeAttempt {
            request: build_request(&row),
            source,
            policy,
            notifications: &[],
            cycle: Some(cycle),
        };
        let (event, retry) = self.run_attempt(&attempt).await?;
        Ok(Some(retry.unwrap_or_else(|| policy.preferences.min_interval.add_to(event.at))))
    }

    /// Sends `session` a notification about work that it started or could claim, once per key. It
    /// is durable on return.
    ///
    /// Returns whether the notification waits for a cycle. Without an active policy, it is queued
    /// as an ordinary prompt.
    pub async fn notify_session(
        &self,
        session: SessionId,
        notification: WakeNotification,
    ) -> Result<bool> {
        if self.store.read(|db| notifications::is_known(db, notification.key))? {
            return Ok(false);
        }
        let row = self.store.read(|db| states::get(db, session))?;
        if row.is_none_or(|row| {
            find_inactive_reason(&self.load_policy(&row.source(self.home))).is_some()
        }) {
            return self.host.queue_notification(session, &notification).await.map(|()| false);
        }
        let store_notification = move |db: &Connection| {
            notifications::add(db, session, &notification).and(states::mark_dirty(db, session))
        };
        self.store.write(Durability::Synced, store_notification).await
    }

    /// Delivers the session's pending notifications, and returns the retry time if some may remain.
    async fn deliver_notifications(
        &self,
        row: &WakeStateRow,
        policy: &Policy,
        cycle: &Cycle,
    ) -> Result<Option<Timestamp>> {
        let session = row.state.session_id;
        let notifications = &self.store.read(|db| notifications::list_undelivered(db, session))?;
        let Some(source) = notifications.iter().map(|notification| notification.source).max()
        else {
            return Ok(None);
        };
        if find_inactive_reason(policy).is_none() {
            let attempt = WakeAttempt {
                request: build_request(row),
                source,
                policy,
                notifications,
                cycle: Some(cycle),
            };
            let (event, retry) = self.run_attempt(&attempt).await?;
            // A busy session is re-evaluated when its turn ends. These failures may be permanent,
            // so they fall back to ordinary prompts.
            let is_undeliverable = matches!(
                event.reason,
                WakeReason::SessionNotFound
                    | WakeReason::SessionNotAttachable
                    | WakeReason::SessionUnhealthy
            );
            if !is_undeliverable {
                return Ok(retry);
            }
        }
        for notification in notifications {
            self.host.queue_notification(session, notification).await?;
            let (key, now) = (notification.key, self.host.now());
            self.store
                .write(Durability::Derived, move |db| notifications::mark_delivered(db, key, now))
                .await?;
        }
        // More notifications may be pending than one batch contains.
        Ok(Some(self.host.now()))
    }
}

fn build_request(WakeStateRow { state, .. }: &WakeStateRow) -> WakeRequest {
    WakeRequest {
        agent: state.agent.clone(),
        workspace: state.workspace.clone(),
        selector: TargetSelector::Named(Some(state.session_id)),
        key: IdempotencyKey::random(),
        dry_run: false,
    }
}
