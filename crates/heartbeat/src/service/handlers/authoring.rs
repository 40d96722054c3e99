//! The handlers that change a policy. The user's changes apply at once, and others become
//! proposals.

use std::sync::Arc;

use midwatch_api::heartbeat::{
    Actor, ActorKind, DeletePolicy, PolicyChange, PolicyChangeResult, PolicyEdit, Proposal,
    ProposePolicy, PutPolicy, RevisionKind, RollBackPolicy,
};
use midwatch_api::inbox::{Item, Subject};
use midwatch_api::{Code, IdempotencyKey, ItemId, Result, clock};
use midwatch_auth::Caller;
use midwatch_runtime::inbox::{self, Topic};
use midwatch_runtime::operation::Handler;
use midwatch_store::{Connection, Durability};

use super::AccessScope;
use crate::service::HeartbeatService;

impl Handler<PutPolicy> for HeartbeatService {
    async fn handle(
        self: Arc<Self>,
        request: PutPolicy,
        caller: Caller,
    ) -> Result<PolicyChangeResult> {
        submit_change(
            &self,
            caller,
            ActorKind::User,
            request.edit,
            RevisionKind::Write,
            Some(request.body),
        )
        .await
    }
}

impl Handler<DeletePolicy> for HeartbeatService {
    async fn handle(
        self: Arc<Self>,
        request: DeletePolicy,
        caller: Caller,
    ) -> Result<PolicyChangeResult> {
        submit_change(&self, caller, ActorKind::User, request.edit, RevisionKind::Delete, None)
            .await
    }
}

impl Handler<ProposePolicy> for HeartbeatService {
    async fn handle(
        self: Arc<Self>,
        request: ProposePolicy,
        caller: Caller,
    ) -> Result<PolicyChangeResult> {
        let operation =
            if request.body.is_some() { RevisionKind::Write } else { RevisionKind::Delete };
        submit_change(&self, caller, ActorKind::Extension, request.edit, operation, request.body)
            .await
    }
}

impl Handler<RollBackPolicy> for HeartbeatService {
    async fn handle(
        self: Arc<Self>,
        request: RollBackPolicy,
        caller: Caller,
    ) -> Result<PolicyChangeResult> {
        let (workspace, agent) =
            self.resolve_agent(caller, request.edit.agent.clone(), AccessScope::OwnAgent)?;
        let engine = self.load_engine()?;
        let source = engine.find_source(&workspace, &agent)?;
        let body = match (&request.revision, &request.digest) {
            (Some(text), None) => {
                engine.load_revision_body(&source, |id, _| id.to_string() == text.trim())?
            }
            (None, Some(text)) => engine.load_revision_body(&source, |_, digest| {
                digest.is_some_and(|digest| digest.matches_prefix(text))
            })?,
            _ => return Err(Code::Usage.with_message("name either a revision or a digest")),
        };
        submit_change(&self, caller, ActorKind::User, request.edit, RevisionKind::Rollback, body)
            .await
    }
}

/// Applies or proposes a change. `kind` is the actor's kind, unless `caller` is a session.
async fn submit_change(
    service: &Arc<HeartbeatService>,
    caller: Caller,
    kind: ActorKind,
    edit: PolicyEdit,
    operation: RevisionKind,
    body: Option<String>,
) -> Result<PolicyChangeResult> {
    let ((workspace, agent), engine) =
        (service.resolve_agent(caller, edit.agent, AccessScope::OwnAgent)?, service.load_engine()?);
    let source = engine.find_source(&workspace, &agent)?;
    let (session, actor) = match caller {
        Caller::Session(id) => (Some(id), Actor { id: id.to_string(), kind: ActorKind::Agent }),
        _ if kind == ActorKind::User => (None, Actor { id: "operator".into(), kind }),
        _ => (None, Actor { id: "mcp".into(), kind }),
    };
    let key = edit.key.unwrap_or_else(IdempotencyKey::random);
    let change = PolicyChange { operation, expect: edit.expect, body, actor };
    if change.actor.kind == ActorKind::User {
        return Ok(PolicyChangeResult::Applied(
            engine.apply_change(&source, change, key).await?.into(),
        ));
    }
    engine.validate_change(&source, &change)?;
    let (actor_id, path) = (&change.actor.id, source.path.display());
    let summary = match &change.body {
        Some(body) => {
            format!(
                "{actor_id} asks to make this the wake policy of {agent} ({path}):\n{}",
                body.trim()
            )
        }
        None => format!("{actor_id} asks to remove the wake policy of {agent} ({path})"),
    };
    // A proposal supersedes the same actor's earlier proposals for the same file.
    let topic = Topic::Heartbeat(format!("proposal {actor_id} {path}"));
    let subject = Subject::PolicyChange { proposal: Proposal { agent, workspace, change }.into() };
    let (id, hooks) = (ItemId::from_key(key), engine.config.hooks);
    let job = move |db: &Connection| {
        if inbox::find_by_prefix(db, &id.to_string())?.is_empty() {
            inbox::close_topic(db, &topic, "superseded")?;
            let item = Item { id, subject, summary, session, added_at: clock::now() };
            inbox::add_item(db, &hooks, &topic, &item)?;
        }
        Ok(())
    };
    service.runtime.store.write(Durability::Synced, job).await?;
    Ok(PolicyChangeResult::Proposed { item: id })
}

impl HeartbeatService {
    /// Applies a proposal that the user has approved. Fails if the file has changed since it was
    /// proposed.
    pub async fn apply_proposal(self: &Arc<Self>, item: ItemId, proposal: &Proposal) -> Result<()> {
        let engine = self.create_engine(self.runtime.load_valid_config()?);
        let source = engine.find_source(&proposal.workspace, &proposal.agent)?;
        let changed = engine
            .apply_change(&source, proposal.change.clone(), IdempotencyKey::from_item(item))
            .await;
        changed
            .map(drop)
            .map_err(|error| error.hint(format!("Close it with `midwatch answer {item} deny`.")))
    }
}
