//! The [`WakeEngine`] type and the helpers that its operations share.

use std::path::Path;

use midwatch_api::heartbeat::{Health, Policy, PolicySnapshot};
use midwatch_api::{Code, Result, SessionId};
use midwatch_config::{AgentScope, Config, Home};
use midwatch_store::{Durability, KeyedMutex, Store};

use crate::tables::{alert_state, snapshots, states};
use crate::{Host, Source, health, policy, resolve};

/// Runs heartbeat operations under one snapshot of the config. It keeps no state between calls.
pub struct WakeEngine<'a, H> {
    /// The home, which contains the config and the user's agents.
    pub home: &'a Home,
    /// The database with the heartbeat tables.
    pub store: &'a Store,
    /// One lock per agent, because the daily cap and the policy are per agent. The lock makes
    /// decisions and policy changes atomic, and a slow worker delays no other agent's wakes.
    pub locks: &'a KeyedMutex<String>,
    /// The config that applies to all calls on this engine.
    pub config: Config,
    /// Provides the clock, sessions and the inbox.
    pub host: H,
}

impl Source {
    /// Returns the policy source of the agent that `--agent NAME` resolves to in `workspace`.
    pub fn find(home: &Home, config: &Config, workspace: &Path, agent: &str) -> Result<Self> {
        Ok(Self::for_agent(home, resolve_scope(home, config, workspace, agent)?, workspace, agent))
    }
}

pub(crate) fn resolve_scope(
    home: &Home,
    config: &Config,
    workspace: &Path,
    agent: &str,
) -> Result<AgentScope> {
    Source::check_name(agent)?;
    AgentScope::resolve(home, config, workspace, agent).ok_or_else(|| {
        let hint = format!("`midwatch agents` lists them; `midwatch agents new {agent}` adds it.");
        Code::AgentNotFound.with_message(format!("there is no agent `{agent}`")).hint(hint)
    })
}

impl<H: Host> WakeEngine<'_, H> {
    /// Returns the policy source of `agent` in `workspace`, or `AgentNotFound`.
    pub fn find_source(&self, workspace: &Path, agent: &str) -> Result<Source> {
        Source::find(self.home, &self.config, workspace, agent)
    }

    /// Reads and resolves the current policy at `source`.
    pub fn load_policy(&self, source: &Source) -> Policy {
        resolve(source, &source.read(), self.config.heartbeat)
    }

    /// Returns the snapshot of the current policy, and stores it if it is new.
    pub async fn get_or_create_snapshot(&self, source: &Source) -> Result<PolicySnapshot> {
        let snapshot = policy::create_snapshot(&self.load_policy(source), self.host.now());
        if let Some(stored) = self.store.read(|db| snapshots::get(db, snapshot.id))? {
            return Ok(stored);
        }
        self.store
            .write(Durability::Synced, |db| {
                snapshots::insert_if_absent(db, &snapshot).map(|()| snapshot)
            })
            .await
    }

    /// Returns the health of `session`, or `None` if the session does not exist.
    pub fn load_health(&self, session: SessionId) -> Result<Option<Health>> {
        let row = self.store.read(|db| states::get(db, session))?;
        let backoff = row
            .as_ref()
            .map(|row| self.host.load_provider_backoff(&row.provider))
            .transpose()?
            .flatten();
        let (stale_after, now) =
            (self.config.heartbeat.session_health_stale_after, self.host.now());
        let inputs = self.host.load_health_inputs(session)?;
        Ok(inputs
            .map(|inputs| health::assess_health(inputs, row.is_some(), backoff, stale_after, now)))
    }

    /// Posts `notice` to the inbox, unless the last notice on `topic` had the same `fingerprint`.
    pub(crate) async fn raise_alert(
        &self,
        (topic, fingerprint): (String, String),
        session: Option<SessionId>,
        notice: String,
    ) -> Result<()> {
        if self.store.read(|db| alert_state::get(db, &topic))?.as_ref() == Some(&fingerprint) {
            return Ok(());
        }
        self.host.replace_notice(&topic, session, Some(notice)).await?;
        self.store
            .write(Durability::Derived, move |db| alert_state::set(db, &topic, &fingerprint))
            .await
    }

    /// Removes the inbox notice of `topic`, if there is one.
    pub(crate) async fn clear_alert(&self, topic: String) -> Result<()> {
        if self.store.read(|db| alert_state::get(db, &topic))?.is_none() {
            return Ok(());
        }
        self.host.replace_notice(&topic, None, None).await?;
        self.store.write(Durability::Derived, move |db| alert_state::clear(db, &topic)).await
    }
}
