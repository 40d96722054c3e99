//! Changes a policy file by compare-and-swap, and records each revision.

use midwatch_api::heartbeat::{
    Actor, ActorKind, Digest, Policy, PolicyChange, Revision, RevisionKind, Severity,
};
use midwatch_api::{Code, Context, Error, IdempotencyKey, Result, RevisionId};
use midwatch_store::{Connection, Durability};

use crate::tables::{revisions, snapshots};
use crate::{Content, Host, Source, WakeEngine, compute_digest, policy, resolve};

impl<H: Host> WakeEngine<'_, H> {
    /// Checks that `change` can be applied now, and returns the file's current content.
    pub fn validate_change(&self, source: &Source, change: &PolicyChange) -> Result<Content> {
        let current = source.read_for_update()?;
        let policy = resolve(source, &get_new_content(change), self.config.heartbeat);
        if !policy.valid {
            return Err(invalid_policy_error(&policy));
        }
        if current == Content::Absent && change.body.is_none() {
            return Err(
                Code::NoPolicy.with_message(format!("there is no {}", source.path.display()))
            );
        }
        check_expected_digest(
            source,
            current.bytes().map(compute_digest),
            change.expect.as_deref(),
        )?;
        Ok(current)
    }

    /// Applies `change` once per `key`. It is durable on return; a rejected change modifies
    /// nothing.
    pub async fn apply_change(
        &self,
        source: &Source,
        change: PolicyChange,
        key: IdempotencyKey,
    ) -> Result<Revision> {
        let _lock = self.locks.lock(source.agent.clone().unwrap_or_default()).await;
        if let Some(recorded_revision) = self.store.read(|db| revisions::find_by_key(db, key))? {
            return Ok(recorded_revision);
        }
        let current = self.validate_change(source, &change)?;
        let recorded_digest =
            self.store.read(|db| revisions::find_last_digest(db, &source.path))?;
        let old_digest = current.bytes().map(compute_digest);
        if recorded_digest != old_digest {
            let kind =
                if old_digest.is_some() { RevisionKind::Write } else { RevisionKind::Delete };
            let actor = Actor { id: "hand-edit".into(), kind: ActorKind::System };
            self.record_revision(source, (kind, actor), recorded_digest, current, None).await?;
        }
        let (owned_source, body) = (source.clone(), change.body.clone());
        let written =
            tokio::task::spawn_blocking(move || owned_source.write(body.as_deref())).await;
        written.context("finish a write")??;
        let content = get_new_content(&change);
        self.record_revision(
            source,
            (change.operation, change.actor),
            old_digest,
            content,
            Some(key),
        )
        .await
    }

    /// Returns the body of the newest revision that `is_match` accepts, or `None` if that revision
    /// deleted the file.
    pub fn load_revision_body(
        &self,
        source: &Source,
        is_match: impl Fn(RevisionId, Option<&Digest>) -> bool,
    ) -> Result<Option<String>> {
        source.read_for_update()?;
        let found = self.store.read(|db| revisions::find_body(db, &source.path, is_match))?;
        let body = found.ok_or_else(|| {
            let (path, agent) =
                (source.path.display(), source.agent.as_deref().unwrap_or_default());
            let hint = format!("`midwatch heartbeat history {agent}` lists them.");
            Code::RevisionNotFound.with_message(format!("{path} has no such revision")).hint(hint)
        })?;
        let text = body.map(String::from_utf8).transpose();
        text.map_err(|_| Code::Invalid.with_message("that revision is not UTF-8 text"))
    }

    async fn record_revision(
        &self,
        source: &Source,
        (operation, actor): (RevisionKind, Actor),
        previous_digest: Option<Digest>,
        content: Content,
        key: Option<IdempotencyKey>,
    ) -> Result<Revision> {
        let at = self.host.now();
        let snapshot =
            policy::create_snapshot(&resolve(source, &content, self.config.heartbeat), at);
        let revision = Revision {
            id: RevisionId::random(),
            operation,
            at,
            agent: source.agent.clone().unwrap_or_default(),
            source_path: source.path.clone(),
            snapshot_id: snapshot.id,
            previous_digest,
            digest: snapshot.policy.digest.clone(),
            config_digest: snapshot.policy.config_digest.clone(),
            body: None,
            actor,
        };
        let job = move |db: &Connection| {
            snapshots::insert_if_absent(db, &snapshot)?;
            revisions::add(db, revision, key, content.bytes())
        };
        self.store.write(Durability::Synced, job).await
    }
}

fn get_new_content(change: &PolicyChange) -> Content {
    change.body.as_ref().map_or(Content::Absent, |body| Content::from_reader(body.as_bytes()))
}

fn invalid_policy_error(policy: &Policy) -> Error {
    let errors =
        policy.diagnostics.iter().filter(|diagnostic| diagnostic.severity == Severity::Error);
    let lines: Vec<_> = errors.map(ToString::to_string).collect();
    Code::Invalid.with_message(format!("the policy is invalid:\n{}", lines.join("\n")))
}

fn check_expected_digest(
    source: &Source,
    actual: Option<Digest>,
    expected: Option<&str>,
) -> Result<()> {
    let path = source.path.display();
    let (message, hint) =
        match (actual, expected.filter(|text| !matches!(text.trim(), "" | "none"))) {
            (None, None) => return Ok(()),
            (Some(actual), Some(expected)) if actual.matches_prefix(expected) => return Ok(()),
            (None, Some(_)) => (format!("{path} does not exist"), "Leave out --expect.".to_owned()),
            (Some(actual), None) => {
                let message = format!("{path} exists, so a change must name its digest");
                (message, format!("If you have read its content, add --expect {actual}."))
            }
            (Some(actual), Some(_)) => (
                format!("{path} does not have the expected digest"),
                format!("It is now {actual}. Read it again before you change it."),
            ),
        };
    Err(Code::Conflict.with_message(message).hint(hint))
}
