//! Channels: their participants, and the handlers of their operations.

pub(crate) mod store;

use std::sync::Arc;

use midwatch_api::channel::{
    Channel, ChannelId, ChannelMessage, ListChannels, Receive, SendMessage,
};
use midwatch_api::{Code, HumanDuration, Result, SessionId, TaskId, clock};
use midwatch_auth::Caller;
use midwatch_runtime::operation::{Handler, Route};
use midwatch_store::{Abort, Connection, Durability, WatchedTable};
use midwatch_tasks::{Credential, table as tasks};
use tokio::time::{Instant, timeout_at};

use super::CoordinatorService;
use super::delegation::child_tasks;
use super::delegation::outbox::{self, Notification};
use super::delegation::tool_sessions::{self, ToolSession};
use crate::bootstrap;

pub(crate) const ROUTES: &[Route<CoordinatorService>] =
    &[Route::unary::<ListChannels>(), Route::unary::<SendMessage>(), Route::unary::<Receive>()];

const MAX_TEXT_BYTES: usize = 16 * 1024;
const MAX_CORRELATION_BYTES: usize = 64;
/// Some MCP clients time out a call after a minute.
const MAX_RECEIVE_TIMEOUT: HumanDuration = HumanDuration::from_seconds(50);

/// Returns the tasks visible to `session`: its own, those whose runs it has claimed, and its child
/// tasks.
pub(crate) fn list_visible_tasks(
    db: &Connection,
    session: SessionId,
    tool_session: &ToolSession,
) -> Result<Vec<TaskId>, Abort> {
    let own = tool_session.task.filter(|_| tool_session.lineage.parent.is_some());
    let claimed = tasks::list_claimed_by(db, &Credential::Session(session))?;
    let children = child_tasks::list_by_owner(db, session)?.into_iter().map(|child| child.task);
    Ok(own.into_iter().chain(claimed).chain(children).collect())
}

/// Returns the channel of the newest run of each task that is visible to `session`.
pub(crate) fn list_visible_channels(
    db: &Connection,
    session: SessionId,
    tool_session: &ToolSession,
) -> Result<Vec<ChannelId>, Abort> {
    let channel = |task| {
        tasks::get_task(db, task)
            .map(|state| bootstrap::build_scope(&state.task).channel)
            .transpose()
    };
    list_visible_tasks(db, session, tool_session)?.into_iter().filter_map(channel).collect()
}

/// Returns the active tool sessions on `channel`. This is the inverse of [`list_visible_tasks`].
fn list_participants(db: &Connection, channel: ChannelId) -> Result<Vec<ToolSession>, Abort> {
    let task = channel.0.task;
    let owner = match tasks::get_task(db, task)?.get_lease_owner() {
        Some(Credential::Session(owner)) => Some(owner),
        _ => child_tasks::find_by_task(db, task)?.and_then(|child| child.owner),
    };
    let mut participants = tool_sessions::list_by_task(db, task)?;
    participants.extend(
        owner.map(|owner| tool_sessions::find_by_session(db, owner)).transpose()?.flatten(),
    );
    participants.retain(ToolSession::is_active);
    Ok(participants)
}

/// Returns the caller's session, and the `requested` channel or else all channels visible to it.
fn resolve_channels(
    service: &CoordinatorService,
    caller: Caller,
    requested: Option<ChannelId>,
) -> Result<(SessionId, Vec<ChannelId>)> {
    let (session, tool_session) = service.require_tool_session(caller)?;
    let visible =
        service.runtime.store.query(|db| list_visible_channels(db, session, &tool_session))?;
    match requested {
        Some(requested) if visible.contains(&requested) => Ok((session, vec![requested])),
        Some(requested) => Err(Code::ForeignChannel
            .with_message(format!("the channel {requested} is not visible to this session"))
            .hint("channel_list returns the visible channels.")),
        None => Ok((session, visible)),
    }
}

impl Handler<ListChannels> for CoordinatorService {
    async fn handle(self: Arc<Self>, _: ListChannels, caller: Caller) -> Result<Vec<Channel>> {
        let describe = |channel: ChannelId| {
            self.runtime.store.query(|db| {
                let members = list_participants(db, channel)?
                    .iter()
                    .filter_map(|participant| participant.session)
                    .collect();
                Ok(Channel {
                    channel,
                    title: tasks::get_task(db, channel.0.task)?.task.spec.title,
                    members,
                })
            })
        };
        resolve_channels(&self, caller, None)?.1.into_iter().map(describe).collect()
    }
}

impl Handler<SendMessage> for CoordinatorService {
    async fn handle(
        self: Arc<Self>,
        request: SendMessage,
        caller: Caller,
    ) -> Result<ChannelMessage> {
        let SendMessage { key, channel, kind, text, correlation, to } = request;
        if let Some(sent) = self.runtime.store.read(|db| store::find_message_by_key(db, key))? {
            return Ok(sent);
        }
        let correlation = correlation.unwrap_or_else(|| key.to_string().replace("k_", "m_"));
        validate_message(&text, &correlation)?;
        let (from, channel) = resolve_sender_and_channel(&self, caller, channel)?;
        let (ChannelId(run), sent_at) = (channel, clock::now());
        let workflow = bootstrap::build_scope(&self.tasks.load_task(run.task)?.task).workflow;
        let message = ChannelMessage {
            channel,
            task: run.task,
            run,
            workflow,
            kind,
            correlation,
            from,
            to,
            text,
            sent_at,
        };

        let append = move |db: &Connection| {
            let mut recipients = list_participants(db, channel)?;
            recipients.retain(|recipient| {
                recipient.session != from && (to.is_none() || recipient.session == to)
            });
            if let Some(to) = to.filter(|_| recipients.is_empty()) {
                return Err(Code::ForeignChannel
                    .with_message(format!("{to} is not on {channel}"))
                    .into());
            }
            store::append_message(db, key, &message)?;
            for session in recipients
                .iter()
                .filter(|recipient| !recipient.is_runner)
                .filter_map(|recipient| recipient.session)
            {
                outbox::enqueue_notification(db, session, &Notification::Messages)?;
            }
            Ok(message)
        };
        self.runtime.store.transact(Durability::Synced, append).await
    }
}

fn validate_message(text: &str, correlation: &str) -> Result<()> {
    let is_allowed =
        |character: char| character.is_ascii_alphanumeric() || "-_.:".contains(character);
    if text.trim().is_empty() || text.len() > MAX_TEXT_BYTES {
        Err(Code::Usage.with_message("a message has some text, and at most 16 KiB"))
    } else if !(1..=MAX_CORRELATION_BYTES).contains(&correlation.len())
        || !correlation.chars().all(is_allowed)
    {
        Err(Code::Usage.with_message("a correlation has 1 to 64 letters, digits or any of -_.:"))
    } else {
        Ok(())
    }
}

/// Returns the sending session and the channel. The sender is `None` for the user, who may send on
/// any channel.
fn resolve_sender_and_channel(
    service: &CoordinatorService,
    caller: Caller,
    requested: Option<ChannelId>,
) -> Result<(Option<SessionId>, ChannelId)> {
    if let (None, Some(channel)) = (service.find_tool_session(caller)?, requested) {
        return Ok((None, channel));
    }
    let (session, channels) = resolve_channels(service, caller, requested)?;
    match channels[..] {
        [only] => Ok((Some(session), only)),
        [] => Err(Code::ForeignChannel.with_message("you work for no run, and so have no channel")),
        _ => Err(Code::Usage
            .with_message("say which `channel` you mean")
            .hint("channel_list gives them.")),
    }
}

impl Handler<Receive> for CoordinatorService {
    async fn handle(
        self: Arc<Self>,
        request: Receive,
        caller: Caller,
    ) -> Result<Vec<ChannelMessage>> {
        let Receive { key, channel, wait } = request;
        let wait = wait.map_or_default(|wait| wait.min(MAX_RECEIVE_TIMEOUT).as_duration());
        let (deadline, mut writes) =
            (Instant::now() + wait, self.runtime.store.subscribe_to_writes(WatchedTable::Messages));
        let get_active_turn = |session| {
            let snapshot = self.sessions.get_snapshot(session, None)?;
            let turn = snapshot.queued_behind.unwrap_or(snapshot.turn.number);
            Result::<_>::Ok((!snapshot.progress.is_complete()).then_some(turn))
        };
        let calling_turn = get_active_turn(resolve_channels(&self, caller, channel)?.0)?;
        loop {
            let (session, channels) = resolve_channels(&self, caller, channel)?;
            // If the calling turn was cancelled, messages taken now would never be read.
            if calling_turn.is_some() && get_active_turn(session)? != calling_turn {
                return Ok(Vec::new());
            }
            if self.runtime.store.read(|db| store::has_messages(db, session, &channels, key))? {
                // If a power failure loses this write, the messages are delivered twice, which is
                // harmless.
                let take = move |db: &Connection| store::take_messages(db, session, &channels, key);
                let messages = self.runtime.store.write(Durability::Derived, take).await?;
                if !messages.is_empty() {
                    return Ok(messages);
                }
            } else if wait.is_zero() || timeout_at(deadline, writes.wait_for_write()).await.is_err()
            {
                return Ok(Vec::new());
            }
        }
    }
}
