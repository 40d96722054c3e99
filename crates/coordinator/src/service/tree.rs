//! A task's tree: its descendants, the sessions that worked on each, and their messages.

use std::sync::Arc;

use midwatch_api::channel::ChannelId;
use midwatch_api::coordinator::{Contribution, ShowTree, TaskTree};
use midwatch_api::session::SessionSnapshot;
use midwatch_api::task::{Claimant, Task};
use midwatch_api::{Code, Result};
use midwatch_auth::Caller;
use midwatch_budget::ledger;
use midwatch_runtime::operation::Handler;
use midwatch_tasks::table as tasks;

use super::delegation::tool_sessions;
use super::{CoordinatorService, channels, store};

const MAX_DESCENDANTS: usize = 200;
const HISTORY_LIMIT: u32 = 50;

impl Handler<ShowTree> for CoordinatorService {
    async fn handle(self: Arc<Self>, request: ShowTree, caller: Caller) -> Result<TaskTree> {
        let tool_session = self.find_tool_session(caller)?;
        let mut ids = self.runtime.store.read(|db| tasks::list_subtree(db, request.task))?;
        if let Some((session, tool_session)) = &tool_session {
            let visible = self
                .runtime
                .store
                .query(|db| channels::list_visible_tasks(db, *session, tool_session))?;
            if !visible.contains(&request.task) {
                return Err(Code::ForeignRun.with_message(format!(
                    "the task {} is not visible to this session",
                    request.task
                )));
            }
            ids.retain(|id| visible.contains(id));
        }
        let tasks =
            ids.into_iter().take(1 + MAX_DESCENDANTS).map(|id| Ok(self.tasks.load_task(id)?.task));
        let mut tasks = tasks.collect::<Result<Vec<_>>>()?;
        self.tasks.explain_tasks(&mut tasks)?;

        let channels: Vec<_> =
            tasks.iter().flat_map(|task| &task.runs).map(|run| ChannelId(run.id)).collect();
        let mut messages = self
            .runtime
            .store
            .read(|db| channels::store::list_latest_messages(db, &channels, HISTORY_LIMIT))?;
        if let Some((session, _)) = tool_session {
            messages.retain(|message| {
                message.to.is_none_or(|to| to == session) || message.from == Some(session)
            });
        }
        let sessions = tasks.iter().map(|task| self.list_contributions(task));
        Ok(TaskTree {
            sessions: sessions.collect::<Result<Vec<_>>>()?.concat(),
            tasks: tasks.into_iter().map(Into::into).collect(),
            messages,
            decisions: self
                .runtime
                .store
                .read(|db| store::list_decisions(db, request.task, HISTORY_LIMIT))?,
        })
    }
}

impl CoordinatorService {
    /// Returns the sessions that `task` was charged for, and those still in their first turn on it.
    fn list_contributions(&self, task: &Task) -> Result<Vec<Contribution>> {
        let mut spent =
            self.runtime.store.read(|db| ledger::list_task_usage_by_session(db, task.id))?;
        let run_sessions = task.runs.iter().filter_map(|run| match run.claimant {
            Some(Claimant::Session(lease_owner)) => Some(lease_owner),
            _ => run.session,
        });
        let children = self.runtime.store.read(|db| tool_sessions::list_by_task(db, task.id))?;
        for session in run_sessions.chain(children.iter().filter_map(|child| child.session)) {
            if spent.iter().all(|&(known, _)| known != session) {
                spent.push((session, midwatch_api::usage::UsageTotals::default()));
            }
        }
        let contribution = |(session, spent)| {
            // A removed session is omitted. Its usage remains in the task's total.
            let SessionSnapshot { agent, role, parent, status, .. } =
                self.sessions.get_snapshot(session, None).ok()?;
            Some(Contribution { task: task.id, session, agent, role, parent, status, spent })
        };
        Ok(spent.into_iter().filter_map(contribution).collect())
    }
}
