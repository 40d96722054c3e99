//! The `inbox` table. A provider's backoff is stored as an open item, so closing the item ends it.

use std::fmt;

use jiff::Timestamp;
use midwatch_api::inbox::{Item, Subject};
use midwatch_api::page::PageRequest;
use midwatch_api::session::ProviderBackoff;
use midwatch_api::{HumanDuration, ItemId, SessionId, clock};
use midwatch_config::{Hook, HookEvent};
use midwatch_store::rusqlite::Result;
use midwatch_store::{Connection, Durability, Json, Select, Text};

use crate::timer::Timer;
use crate::{Runtime, hooks};

/// How long the item of an expired backoff stays unclosed. A new backoff within that time reuses
/// the item, and calls no hook.
const BACKOFF_DEDUP_WINDOW: HumanDuration = HumanDuration::from_minutes(10);

/// An SQL fragment that selects the items that are open at the time `?1`.
const FROM_OPEN_ITEMS: &str =
    "FROM inbox INDEXED BY inbox_waiting WHERE outcome IS NULL AND until > ?1";

/// The key by which related items are found and closed together. Its `Display` form is stored.
#[derive(Debug)]
pub enum Topic {
    /// A single item, such as a permission request.
    Request(ItemId),
    /// The backoff of the provider with this name.
    ProviderBackoff(String),
    /// The backoff that keeps the quota reserve of the provider with this name. It has its own
    /// topic, because it must neither hide nor be replaced by a backoff for an error.
    QuotaReserve(String),
    /// The notices about a session.
    Notices(SessionId),
    /// The action that a task requires from the user.
    Task(midwatch_api::TaskId),
    /// The tasks of a workspace that have the same blocker.
    BlockedTasks(midwatch_api::task::Blocker, String),
    /// A condition that blocks all tasks.
    Queue,
    /// A notice about a schedule.
    Schedule(midwatch_api::ScheduleId),
    /// A heartbeat's item, with a key that the heartbeat service chooses.
    Heartbeat(String),
}

impl fmt::Display for Topic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Request(id) => write!(f, "request {id}"),
            Self::Task(id) => write!(f, "task {id}"),
            Self::BlockedTasks(blocker, workspace) => write!(f, "batch {blocker} {workspace}"),
            Self::Schedule(id) => write!(f, "schedule {id}"),
            Self::Queue => f.write_str("queue"),
            Self::ProviderBackoff(provider) => write!(f, "hold {provider}"),
            Self::QuotaReserve(provider) => write!(f, "reserve {provider}"),
            Self::Notices(session) => write!(f, "notices {session}"),
            Self::Heartbeat(topic) => write!(f, "heartbeat {topic}"),
        }
    }
}

/// Adds `item` and enqueues the `inbox.added` hooks. If a backoff's topic has an open item, that
/// item is only extended, and a hook is called only for a new cause that needs the user.
pub fn add_item(db: &Connection, hooks: &[Hook], topic: &Topic, item: &Item) -> Result<()> {
    let existing = if matches!(topic, Topic::ProviderBackoff(_)) {
        list_open_by_topic(db, topic)?.pop()
    } else {
        None
    };
    let item = match &existing {
        Some(existing) if get_backoff_end(existing) > get_backoff_end(item) => return Ok(()),
        Some(existing) => Item { id: existing.id, added_at: existing.added_at, ..item.clone() },
        None => item.clone(),
    };
    let sql = "INSERT INTO inbox (id, item, topic, session, until) VALUES (?, ?, ?, ?, ?)
               ON CONFLICT (id) DO UPDATE
               SET item = excluded.item, session = excluded.session, until = excluded.until";
    let until = get_backoff_end(&item).unwrap_or(Timestamp::MAX).as_millisecond();
    let values = (Text(item.id), Json(&item), Text(topic), item.session.map(Text), until);
    db.prepare_cached(sql)?.execute(values)?;
    if let (Topic::ProviderBackoff(provider), Some(backoff)) = (topic, get_backoff(&item)) {
        Timer::BackoffExpired(provider.clone())
            .set(db, BACKOFF_DEDUP_WINDOW.add_to(backoff.until))?;
    }
    let needs_user =
        |item| get_backoff(item).is_some_and(|backoff| backoff.cause.is_credential_failure());
    if existing.as_ref().is_none_or(|existing| needs_user(&item) && !needs_user(existing)) {
        hooks::enqueue_calls(db, hooks, HookEvent::InboxAdded, &item)
    } else {
        Ok(())
    }
}

/// Adds `item` under a topic of its own.
pub fn add_standalone_item(db: &Connection, hooks: &[Hook], item: &Item) -> Result<()> {
    add_item(db, hooks, &Topic::Request(item.id), item)
}

impl Runtime {
    /// Adds a notice about `session`, which stays open until the session's next prompt.
    pub async fn add_session_notice(
        &self,
        session: SessionId,
        summary: String,
    ) -> midwatch_api::Result<()> {
        let (item, hooks) =
            (Item::new(Subject::Notice, summary, Some(session)), self.load_config().hooks);
        let insert = move |db: &Connection| add_item(db, &hooks, &Topic::Notices(session), &item);
        self.store.write(Durability::Synced, insert).await
    }
}

/// Closes all open items of `topic` with `outcome`.
pub fn close_topic(db: &Connection, topic: &Topic, outcome: &str) -> Result<()> {
    let sql = "UPDATE inbox SET outcome = ? WHERE topic = ? AND outcome IS NULL";
    db.prepare_cached(sql)?.execute((outcome, Text(topic))).map(drop)
}

/// Closes the item `id` with `outcome`. Returns whether it was still open.
pub fn close_item(db: &Connection, id: ItemId, outcome: &str) -> Result<bool> {
    let sql = "UPDATE inbox SET outcome = ? WHERE id = ? AND outcome IS NULL";
    Ok(db.prepare_cached(sql)?.execute((outcome, Text(id)))? > 0)
}

/// Returns the backoff of `provider`, if it has one that has not expired. A backoff for an error
/// takes precedence over the quota reserve.
pub fn find_backoff(db: &Connection, provider: &str) -> Result<Option<ProviderBackoff>> {
    match find_active_backoff(db, &Topic::ProviderBackoff(provider.to_owned()))? {
        None => find_active_backoff(db, &Topic::QuotaReserve(provider.to_owned())),
        backoff => Ok(backoff),
    }
}

fn find_active_backoff(db: &Connection, topic: &Topic) -> Result<Option<ProviderBackoff>> {
    let items = list_open_by_topic(db, topic)?;
    Ok(items.iter().find_map(get_backoff).filter(|backoff| backoff.until > clock::now()))
}

/// Closes the backoff item of `provider` if the backoff has expired.
pub fn close_expired_backoff(db: &Connection, provider: String) -> Result<()> {
    let topic = Topic::ProviderBackoff(provider);
    find_active_backoff(db, &topic)?.map_or_else(|| close_topic(db, &topic, "expired"), |_| Ok(()))
}

/// Makes `item` the backoff that keeps the quota reserve of `provider`, or ends that backoff if
/// `item` is `None`. Does nothing if the backoff for the same reset is open, or the user has ended it.
pub fn set_quota_reserve(
    db: &Connection,
    hooks: &[Hook],
    provider: &str,
    item: Option<&Item>,
) -> Result<()> {
    /// How much two reports of one reset time may differ.
    const TOLERANCE_MILLISECONDS: i64 = 60_000;
    let topic = Topic::QuotaReserve(provider.to_owned());
    if let Some(until) = item.and_then(get_backoff_end) {
        let sql = "SELECT 1 FROM inbox
                   WHERE topic = ? AND abs(until - ?) < ? AND outcome IS NOT 'superseded'";
        let values = (Text(&topic), until.as_millisecond(), TOLERANCE_MILLISECONDS);
        if db.prepare_cached(sql)?.exists(values)? {
            return Ok(());
        }
    }
    close_topic(db, &topic, "superseded")?;
    item.map_or(Ok(()), |item| add_item(db, hooks, &topic, item))
}

pub(crate) fn close_all_backoffs(db: &Connection, outcome: &str) -> Result<()> {
    let sql = "UPDATE inbox SET outcome = ? WHERE outcome IS NULL AND topic GLOB 'hold *'";
    db.execute(sql, [outcome]).map(drop)
}

/// Returns a page of the open items, oldest first: those of `session`, or all if it is `None`.
pub(crate) fn list_items(
    db: &Connection,
    session: Option<SessionId>,
    page: PageRequest<ItemId>,
) -> Result<Vec<Item>> {
    let sql = format!(
        "SELECT item {FROM_OPEN_ITEMS} AND (?2 IS NULL OR session = ?2)
         AND position > coalesce((SELECT position FROM inbox WHERE id = ?3), 0)
         ORDER BY position LIMIT ?4"
    );
    db.select_json_column(
        &sql,
        (
            clock::now().as_millisecond(),
            session.map(Text),
            page.before.map(Text),
            page.get_page_size(),
        ),
    )
}

/// Returns the number of stored items that are open.
pub(crate) fn count_open_items(db: &Connection) -> Result<u32> {
    let mut select = db.prepare_cached(&format!("SELECT count(*) {FROM_OPEN_ITEMS}"))?;
    select.query_row([clock::now().as_millisecond()], |row| row.get(0))
}

/// Returns up to five items whose ids start with `prefix`, open ones first, each with its outcome.
pub fn find_by_prefix(db: &Connection, prefix: &str) -> Result<Vec<(Item, Option<String>)>> {
    let sql = "SELECT item, outcome FROM inbox WHERE id >= ?1 AND id < ?1 || '~'
               ORDER BY outcome IS NOT NULL LIMIT 5";
    let mut select = db.prepare_cached(sql)?;
    select
        .query_map([prefix], |row| row.try_into().map(|(Json(item), outcome)| (item, outcome)))?
        .collect()
}

fn get_backoff_end(item: &Item) -> Option<Timestamp> {
    get_backoff(item).map(|backoff| backoff.until)
}

fn get_backoff(item: &Item) -> Option<ProviderBackoff> {
    match item.subject {
        Subject::ProviderBackoff { backoff, .. } => Some(backoff),
        _ => None,
    }
}

/// Returns the items of `topic` that are not closed, including expired backoffs.
pub fn list_open_by_topic(db: &Connection, topic: &Topic) -> Result<Vec<Item>> {
    db.select_json_column(
        "SELECT item FROM inbox WHERE topic = ? AND outcome IS NULL",
        [Text(topic)],
    )
}
