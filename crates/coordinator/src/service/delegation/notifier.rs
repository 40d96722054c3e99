//! Delivers all queued notifications of an idle tool session as one prompt.
//!
//! A notification is rendered at delivery, so an obsolete one is dropped and costs no turn.

use std::sync::Arc;

use midwatch_api::channel::ChannelMessage;
use midwatch_api::heartbeat::{WakeSource, WakeSubject};
use midwatch_api::text::truncate_first_line;
use midwatch_api::{IdempotencyKey, Result, SessionId, TaskId, clock};
use midwatch_budget::{Account, ledger};
use midwatch_heartbeat::WakeNotification;
use midwatch_process::crash_point;
use midwatch_store::{Connection, Durability};
use midwatch_tasks::{SchedulingInputLoader, release_claimed_run, scheduler};

use super::child_tasks;
use super::outbox::{self, Notification};
use super::tool_sessions::{self, ToolSession};
use crate::prompt;
use crate::service::{CoordinatorService, channels};

impl CoordinatorService {
    pub(super) async fn deliver_notifications(
        self: &Arc<Self>,
        tool_session: &ToolSession,
    ) -> Result<()> {
        let Some(session) = tool_session.session else { return Ok(()) };
        if let Some(task) = tool_session.task
            && self.runtime.store.read(|db| ledger::has_uncharged_turns(db, session))?
        {
            self.tasks.change_tasks(move |queue| queue.charge_session_usage(task, session)).await?;
        }
        if !self
            .runtime
            .store
            .read(|db| tool_sessions::has_notifications_due(db, tool_session.key))?
        {
            return Ok(());
        }
        let has_budget = self.check_turn_budget(session, tool_session).await?;
        let (key, notifications, messages) = self.take_batch(session, tool_session.clone()).await?;
        let mut paragraphs = Vec::new();
        for notification in &notifications {
            paragraphs.extend(self.render_notification(session, tool_session, notification).await?);
        }
        let has_updates = !paragraphs.is_empty();
        paragraphs.extend(messages.iter().map(prompt::render_message));
        let is_reminder =
            notifications.iter().any(|notification| matches!(notification, Notification::Reminder));
        if tool_session.lineage.is_coordinator() && (is_reminder || has_updates) {
            let pending_work = self.load_pending_work(session, tool_session)?;
            // A child may have failed just now, and that notification must precede any reminder.
            if !self.runtime.store.read(|db| outbox::has_later_result(db, session))? {
                paragraphs.extend(prompt::render_reminders(&pending_work));
            }
        }
        match &paragraphs[..] {
            [] => {}
            [first, ..] if !has_budget => self.report_undelivered(session, first).await?,
            // The wake policy schedules notifications about work, but does not delay channel
            // messages.
            _ if has_updates && messages.is_empty() => {
                let (source, subject) =
                    match notifications.iter().find_map(Notification::get_wake_subject) {
                        Some(subject) => (WakeSource::HarnessReentry, subject),
                        None => (WakeSource::Scheduler, self.load_offer_subject(tool_session)?),
                    };
                let text = prompt::render_notifications(&paragraphs);
                self.heartbeats
                    .deliver_notification(session, WakeNotification { key, source, text, subject })
                    .await?;
            }
            _ => {
                self.sessions
                    .queue_prompt(session, key, prompt::render_notifications(&paragraphs))
                    .await?;
            }
        }
        crash_point("notification.delivered");
        self.runtime
            .store
            .write(Durability::Derived, move |db| outbox::mark_delivered(db, session))
            .await
    }

    fn load_offer_subject(&self, tool_session: &ToolSession) -> Result<WakeSubject> {
        let run_id = self
            .find_claimable_unassigned(tool_session)?
            .and_then(|state| state.task.get_open_run().map(|run| run.id));
        Ok(WakeSubject { task_id: run_id.map(|run| run.task), run_id, child_session_id: None })
    }

    /// Returns the idempotency key of the next prompt of `recipient`, and the content of that
    /// prompt.
    async fn take_batch(
        &self,
        recipient: SessionId,
        tool_session: ToolSession,
    ) -> Result<(IdempotencyKey, Vec<Notification>, Vec<ChannelMessage>)> {
        let take = move |db: &Connection| {
            let (key, notifications) = outbox::take_batch(db, recipient)?;
            let messages = channels::store::take_messages(
                db,
                recipient,
                &channels::list_visible_channels(db, recipient, &tool_session)?,
                key,
            )?;
            if messages.len() == channels::store::BATCH_SIZE {
                outbox::enqueue_notification(db, recipient, &Notification::Messages)?;
            }
            Ok((key, notifications, messages))
        };
        // If a power failure loses this write, the notifications are delivered twice, which is
        // harmless.
        self.runtime.store.transact(Durability::Derived, take).await
    }

    /// Returns whether the budget allows `session` another turn. A coordinator has no budget of its
    /// own: instead, each of its runs whose budget is exhausted is released.
    async fn check_turn_budget(
        self: &Arc<Self>,
        session: SessionId,
        tool_session: &ToolSession,
    ) -> Result<bool> {
        let loader = SchedulingInputLoader::new(&self.tasks)?;
        let is_exhausted = |task| {
            let task = self.tasks.load_task(task)?.task;
            Result::<_>::Ok(scheduler::check_limits(&task, &loader.load_input(&task)?).is_some())
        };
        if tool_session.lineage.is_coordinator() {
            for run in self.list_claimed_runs(session)? {
                if is_exhausted(run.task)? {
                    self.tasks
                        .change_tasks(move |queue| release_claimed_run(queue, run.task))
                        .await?;
                }
            }
            return Ok(true);
        } else if let Some(task) = tool_session.task {
            return Ok(!is_exhausted(task)?);
        }
        let today = ledger::to_local_date(clock::now());
        let spent =
            self.runtime.store.read(|db| ledger::get_session_usage_on_day(db, session, today))?;
        Ok(!Account::for_tree(&loader.config.budget, spent).is_exhausted())
    }

    async fn render_notification(
        self: &Arc<Self>,
        recipient: SessionId,
        tool_session: &ToolSession,
        notification: &Notification,
    ) -> Result<Option<String>> {
        Ok(match notification {
            Notification::Turn { session, turn } => {
                let child =
                    self.runtime.store.read(|db| tool_sessions::find_by_session(db, *session))?;
                let task = child.and_then(|child| child.task);
                if task.is_some()
                    && self.list_claimed_runs(recipient)?.iter().all(|run| Some(run.task) != task)
                {
                    return Ok(None);
                }
                let turn = self.sessions.get_snapshot(*session, Some(*turn))?;
                Some(prompt::render_turn_ended(
                    &turn,
                    self.sessions.read_reply_tail(&turn).await?.as_deref(),
                ))
            }
            Notification::Task(task) => self.render_task_notification(recipient, *task).await?,
            Notification::Offer => self
                .find_claimable_unassigned(tool_session)?
                .map(|state| prompt::render_task_available(&state.task)),
            Notification::Text(text) => Some(text.clone()),
            Notification::Messages | Notification::Reminder => None,
        })
    }

    /// Renders the end of `task`, after merging it if it is a subtask. A subtask that conflicts is
    /// reopened, and yields `None`.
    async fn render_task_notification(
        self: &Arc<Self>,
        recipient: SessionId,
        task: TaskId,
    ) -> Result<Option<String>> {
        let child = || self.runtime.store.read(|db| child_tasks::find_by_task(db, task));
        if let Some(parent) =
            child()?.filter(|child| child.owner == Some(recipient)).and_then(|child| child.parent)
            && let Err(error) = self.tasks.merge_completed_subtasks(parent).await
        {
            // Completing the run retries the merge, and then reports the error to the coordinator.
            tracing::warn!("{parent}: cannot merge its subtasks: {error}");
        }
        let should_notify = child()?.is_none_or(|child| {
            child.is_claimed_unassigned || (child.owner == Some(recipient) && !child.is_live)
        });
        should_notify
            .then(|| Ok(prompt::render_task_ended(&self.tasks.load_task(task)?.task)))
            .transpose()
    }

    async fn report_undelivered(&self, session: SessionId, text: &str) -> Result<()> {
        let text = truncate_first_line(text, 300);
        let summary =
            format!("{session} has spent its budget of turns, so it was not told: {text}");
        self.runtime.add_session_notice(session, summary).await
    }
}
