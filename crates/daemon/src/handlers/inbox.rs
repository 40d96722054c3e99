//! Handlers that list and answer inbox items.

use std::sync::Arc;

use midwatch_api::inbox::{Choice, Item, Subject, match_answer};
use midwatch_api::ops::{Answer, Answered, ListInbox};
use midwatch_api::permission::{Action, ToolKind, Verdict};
use midwatch_api::task::RequiredAction;
use midwatch_api::{Code, Error, Result};
use midwatch_auth::Caller;
use midwatch_process::crash_point;
use midwatch_runtime::inbox;
use midwatch_runtime::operation::{Handler, Route};
use midwatch_runtime::resolve::ambiguous_prefix_error;
use midwatch_session::pattern;
use midwatch_store::Durability;

use crate::daemon::Daemon;

pub(crate) const ROUTES: &[Route<Daemon>] =
    &[Route::unary::<ListInbox>(), Route::unary::<Answer>()];

impl Handler<ListInbox> for Daemon {
    async fn handle(self: Arc<Self>, request: ListInbox, caller: Caller) -> Result<Vec<Item>> {
        self.runtime
            .store
            .read(|db| self.runtime.list_inbox_items(db, caller.as_session(), request.page))
    }
}

impl Handler<Answer> for Daemon {
    async fn handle(self: Arc<Self>, request: Answer, _: Caller) -> Result<Answered> {
        if let Some(outage) = self
            .runtime
            .get_outage_item()
            .filter(|outage| outage.id.to_string() == request.item.trim())
        {
            return Err(Code::Usage.with_message(format!(
                "inbox item {} cannot be answered; it closes when the storage error is resolved",
                outage.id
            )));
        }
        let (item, outcome) = find_item(&self, request.item.trim())?;
        if let Some(outcome) = outcome.as_ref().filter(|_| !request.is_retry) {
            return Err(already_closed_error(&item, outcome));
        }
        let answers = item.subject.list_answers();
        let answer = match_answer(&answers, &request.value).ok_or_else(|| {
            let (id, answers) = (item.id, answers.join(" or "));
            Code::Usage.with_message(format!("{id} takes {answers}, not `{}`", request.value))
        })?;
        let saved = request.always.then(|| build_allow_pattern(&item, &answer)).transpose()?;
        match (&item.subject, outcome) {
            // The answer to a question is stored only in the run's log, so it is always submitted
            // there.
            (_, None) | (Subject::Question { .. }, _) => {
                let is_first = apply_answer(&self, &item, &answer, saved.clone()).await?;
                let is_repeated_answer =
                    request.is_retry && matches!(item.subject, Subject::Question { .. });
                if !is_first && !is_repeated_answer {
                    return Err(already_closed_error(&item, "just now"));
                }
            }
            (Subject::Stopped { .. }, _) if answer.parse() == Ok(Choice::Retry) => {}
            (Subject::Stopped { .. }, _) => drop(apply_answer(&self, &item, &answer, None).await?),
            (_, Some(outcome)) if outcome == answer => {}
            (_, Some(outcome)) => return Err(already_closed_error(&item, &outcome)),
        }
        crash_point("inbox.answered");
        Ok(Answered { item, answer, saved })
    }
}

/// Applies `answer` to `item`. Returns `false` if the item had already been answered.
async fn apply_answer(
    daemon: &Daemon,
    item: &Item,
    answer: &str,
    allow_pattern: Option<String>,
) -> Result<bool> {
    match (&item.subject, item.session, answer.parse()) {
        (Subject::Permission { .. }, Some(session), Ok(choice)) => {
            let verdict = if choice == Choice::Allow { Verdict::Allow } else { Verdict::Deny };
            return daemon
                .sessions
                .answer_permission(session, item.id, verdict, allow_pattern)
                .await
                .map(|()| true);
        }
        (&(Subject::Question { run, .. } | Subject::Stopped { run }), ..) => {
            return daemon.workflows.answer_item(run, &item.subject, answer).await;
        }
        (&Subject::Task { task, required_action: RequiredAction::Question }, ..) => {
            return daemon.tasks.answer_question(item.id, task, answer.to_owned()).await;
        }
        (&Subject::Task { task, required_action }, _, Ok(choice)) => {
            return daemon.tasks.answer_item(item.id, (task, required_action), choice).await;
        }
        (Subject::PolicyChange { proposal }, _, Ok(Choice::Allow)) => {
            daemon.heartbeats.apply_proposal(item.id, proposal).await?;
        }
        _ => {}
    }
    let (id, outcome) = (item.id, answer.to_owned());
    let close = move |db: &_| inbox::close_item(db, id, &outcome);
    let was_open = daemon.runtime.store.write(Durability::Synced, close).await?;
    daemon.runtime.notify_settings_changed();
    Ok(was_open)
}

/// Returns the item whose id starts with `prefix`, and its outcome if it is closed. Open items take
/// precedence over closed ones.
fn find_item(daemon: &Daemon, prefix: &str) -> Result<(Item, Option<String>)> {
    let found = daemon.runtime.store.read(|db| inbox::find_by_prefix(db, prefix))?;
    let open: Vec<_> = found.iter().filter(|(_, outcome)| outcome.is_none()).collect();
    match (&open[..], &found[..]) {
        ([(item, _)], _) if !prefix.is_empty() => Ok((item.clone(), None)),
        ([_, _, ..], _) => {
            Err(ambiguous_prefix_error(prefix, open.iter().map(|(item, _)| item.id)))
        }
        ([], [closed]) => Ok(closed.clone()),
        _ => Err(Code::UnknownId
            .with_message(format!("there is no item `{prefix}` in the inbox"))
            .hint("`midwatch inbox` lists them.")),
    }
}

fn already_closed_error(item: &Item, outcome: &str) -> Error {
    Code::AlreadyAnswered.with_message(format!("{} is closed already ({outcome})", item.id))
}

fn build_allow_pattern(item: &Item, answer: &str) -> Result<String> {
    match &item.subject {
        Subject::Permission {
            action: Action { kind: ToolKind::Run, command: Some(command), .. },
        } if answer.parse() == Ok(Verdict::Allow) => Ok(pattern::escape_command(command)),
        _ => {
            Err(Code::Usage.with_message("--always goes with allowing a command, and nothing else"))
        }
    }
}
