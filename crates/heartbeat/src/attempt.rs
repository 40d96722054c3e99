//! One wake attempt: collecting the decision inputs, deciding, sending and recording.

mod record;

use std::path::{Path, PathBuf};

use midwatch_api::heartbeat::{
    Digest, Policy, WakeEvent, WakeOrigin, WakeReason, WakeResponse, WakeSource, WakeState,
};
use midwatch_api::ops::Environment;
use midwatch_api::text::truncate_to_tail;
use midwatch_api::{Code, IdempotencyKey, Result, SessionId, WakeId, limits};
use midwatch_config::{AgentCatalog, Config};
use midwatch_process::{crash_point, is_exec_failure};

use self::record::AlertTopic;
use crate::decision::{ConditionStatus, Decision, DecisionInputs, Target};
use crate::engine::resolve_scope;
use crate::scheduler::Cycle;
use crate::tables::{daily_counts, events, states};
use crate::{
    Host, Source, WakeDelivery, WakeEngine, WakeNotification, compute_digest, policy, prompt,
};

/// A request to wake a session of an agent.
#[derive(Debug)]
pub struct WakeRequest {
    /// The name of the agent to wake.
    pub agent: String,
    /// The workspace in which `agent` is resolved. A named session overrides it.
    pub workspace: PathBuf,
    /// Selects the session that receives the wake.
    pub selector: TargetSelector,
    /// Idempotency key: a repeated request returns the recorded event.
    pub key: IdempotencyKey,
    /// Whether to return the decision without sending or recording the wake.
    pub dry_run: bool,
}

/// Selects the session that a wake is sent to.
#[derive(Debug, Clone, Copy)]
pub enum TargetSelector {
    /// The session that receives scheduled wakes. `may_open` is whether the caller may open a new
    /// session if there is none and the config allows it.
    Scheduled { may_open: bool },
    /// An explicitly named session, or `None` if the name matches no session.
    Named(Option<SessionId>),
}

/// The parameters of one wake attempt, from any [`WakeSource`].
pub(crate) struct WakeAttempt<'a> {
    pub request: WakeRequest,
    pub source: WakeSource,
    pub policy: &'a Policy,
    pub notifications: &'a [WakeNotification],
    pub cycle: Option<&'a Cycle>,
}

/// The result of evaluating `wake_if`.
struct ConditionResult {
    status: ConditionStatus,
    output: String,
    digest: Option<Digest>,
    detail: Option<String>,
}

impl ConditionResult {
    fn from_status(check: ConditionStatus) -> Self {
        Self { status: check, output: String::new(), digest: None, detail: None }
    }

    fn not_met(detail: String) -> Self {
        Self { detail: Some(detail), ..Self::from_status(ConditionStatus::NotMet) }
    }
}

impl<H: Host> WakeEngine<'_, H> {
    /// Decides on a manual wake request and sends the wake if allowed. The event is durable on
    /// return.
    pub async fn request_wake(&self, mut request: WakeRequest) -> Result<WakeResponse> {
        let source =
            self.resolve_target_source(&mut request.workspace, &request.agent, request.selector)?;
        let (policy, dry_run) = (&self.load_policy(&source), request.dry_run);
        let attempt = WakeAttempt {
            request,
            source: WakeSource::Manual,
            policy,
            notifications: &[],
            cycle: None,
        };
        let (event, _) = self.run_attempt(&attempt).await?;
        Ok(WakeResponse { event, dry_run, diagnostics: policy.diagnostics.clone() })
    }

    /// Returns the policy source of the selected session. For a named session of `agent`, it also
    /// overwrites `workspace` with that session's workspace.
    pub(crate) fn resolve_target_source(
        &self,
        workspace: &mut PathBuf,
        agent: &str,
        selector: TargetSelector,
    ) -> Result<Source> {
        if let TargetSelector::Named(Some(session)) = selector
            && let Some(row) = self.store.read(|db| states::get(db, session))?
            && row.state.agent == agent
        {
            workspace.clone_from(&row.state.workspace);
            return Ok(row.source(self.home));
        }
        self.find_source(workspace, agent)
    }

    pub(crate) fn resolve_target(
        &self,
        workspace: &Path,
        agent: &str,
        selector: TargetSelector,
    ) -> Result<Target> {
        let session = match selector {
            TargetSelector::Named(session) => session,
            TargetSelector::Scheduled { may_open } => {
                let scope = resolve_scope(self.home, &self.config, workspace, agent)?;
                let row = self.store.read(|db| states::find_scheduled(db, workspace, agent))?;
                let may_open = may_open && !self.config.heartbeat.active_session_only;
                match row.filter(|row| row.scope == scope) {
                    Some(row) => Some(row.state.session_id),
                    None => {
                        return Ok(if may_open { Target::New } else { Target::NoEligibleSession });
                    }
                }
            }
        };
        Ok(match session.map(|session| self.load_health(session)).transpose()?.flatten() {
            Some(health) if health.agent == agent => Target::Session(health),
            Some(_) => Target::NoEligibleSession,
            None => Target::NotFound,
        })
    }

    pub(crate) fn load_wake_state(&self, target: &Target) -> Result<Option<WakeState>> {
        let Target::Session(health) = target else { return Ok(None) };
        Ok(self.store.read(|db| states::get(db, health.session_id))?.map(|row| row.state))
    }

    /// Loads the current decision inputs, assuming no full cycle and no `wake_if` condition.
    pub(crate) fn load_decision_inputs<'a>(
        &self,
        (agent, policy): (&str, &'a Policy),
        source: WakeSource,
        (target, state): (&'a Target, Option<&WakeState>),
    ) -> Result<DecisionInputs<'a>> {
        let (now, cap) = (self.host.now(), policy.config.max_wakes_per_day);
        Ok(DecisionInputs {
            now,
            source,
            policy,
            is_cycle_full: false,
            daily_cap_until: self
                .store
                .read(|db| daily_counts::find_cap_expiry(db, agent, cap, now))?,
            last_wake: state.and_then(|state| state.last_wake_at),
            target,
            condition: ConditionStatus::Met,
        })
    }

    /// Runs one attempt. Returns the wake event and, unless the wake was sent, the retry time.
    pub(crate) async fn run_attempt(
        &self,
        attempt: &WakeAttempt<'_>,
    ) -> Result<(WakeEvent, Option<jiff::Timestamp>)> {
        let &WakeAttempt { ref request, source, policy, notifications, cycle } = attempt;
        let is_interval_wake = source == WakeSource::Scheduler && notifications.is_empty();
        let wake_if = self.config.get_wake_condition(&request.agent).filter(|_| is_interval_wake);
        let mut condition = ConditionResult::from_status(
            wake_if.map_or(ConditionStatus::Met, |_| ConditionStatus::NotRun),
        );

        let mut lock = self.lock_agent(&request.agent).await?;
        if let Some(recorded_event) = self.store.read(|db| events::find_by_key(db, request.key))? {
            return Ok((recorded_event, None));
        }
        let target = self.resolve_target(&request.workspace, &request.agent, request.selector)?;
        loop {
            let state = self.load_wake_state(&target)?;
            let inputs = DecisionInputs {
                is_cycle_full: cycle.is_some_and(Cycle::is_full),
                condition: condition.status,
                ..self.load_decision_inputs(
                    (&request.agent, policy),
                    source,
                    (&target, state.as_ref()),
                )?
            };
            let reason = match (inputs.decide(), wake_if.zip(state.as_ref())) {
                (Decision::EvaluateCondition, Some((command, state))) => {
                    // Release the lock: `wake_if` may be slow and must not block the agent's other
                    // sessions.
                    drop(lock);
                    condition = self.evaluate_condition(command, state).await?;
                    lock = self.lock_agent(&request.agent).await?;
                    continue;
                }
                (Decision::Refuse(reason), _) => reason,
                (Decision::Send | Decision::EvaluateCondition, _) => WakeReason::WakeSent,
            };
            let mut event = build_event(attempt, &inputs, reason, &condition);
            if request.dry_run {
                return Ok((event, None));
            }
            let backlog = cycle.map_or(0, |cycle| cycle.count_decision(reason));
            if reason == WakeReason::WakeSent {
                self.send_wake(attempt, &mut event, &condition.output).await?;
            }

            let retry = (event.reason != WakeReason::WakeSent)
                .then(|| inputs.compute_retry_time(event.reason, backlog));
            self.raise_alerts(&event, &inputs).await?;
            self.record_outcome(
                event.clone(),
                Some((request.key, policy)),
                retry.filter(|_| is_interval_wake),
            )
            .await?;
            return Ok((event, retry));
        }
    }

    /// Returns a fingerprint of the session's current policy and heartbeat settings, or `None` if
    /// the session receives no scheduled wakes.
    fn load_schedule_fingerprint(&self, session: SessionId) -> Result<Option<impl PartialEq>> {
        let row = self.store.read(|db| states::get(db, session))?.filter(|row| row.is_scheduled);
        let settings = Config::load(self.home).ok().map(|config| config.heartbeat);
        Ok(row.map(|row| (self.load_policy(&row.source(self.home)).digest, settings)))
    }

    async fn evaluate_condition(
        &self,
        command: &str,
        state: &WakeState,
    ) -> Result<ConditionResult> {
        let (session, timeout) = (state.session_id, self.config.heartbeat.wake_if_timeout);
        let fingerprint = self.load_schedule_fingerprint(session)?;
        let result = self.host.run_condition(session, command, timeout).await.and_then(|output| {
            let not_run_error = || {
                Code::Io.with_message(format!("the shell exited with code {}", output.exit_code))
            };
            if is_exec_failure(output.exit_code) { Err(not_run_error()) } else { Ok(output) }
        });
        let topic = AlertTopic::Condition(session).to_string();
        let result = match result {
            Ok(result) => self.clear_alert(topic).await.map(|()| result)?,
            Err(error) => {
                let detail = format!("`wake_if` did not run to its end: {error}");
                let notice = format!("{} is not being woken, as {detail}", state.agent);
                self.raise_alert((topic, compute_digest(command).0), Some(session), notice).await?;
                return Ok(ConditionResult::not_met(detail));
            }
        };
        let (output, digest) = (&result.output, compute_digest(&result.output));
        Ok(if self.load_schedule_fingerprint(session)? != fingerprint {
            ConditionResult::not_met(
                "the policy, the config or the session changed while `wake_if` ran".into(),
            )
        } else if result.exit_code != 0 {
            ConditionResult::not_met(format!("`wake_if` exited with code {}", result.exit_code))
        } else if !output.trim().is_empty() && state.wake_if_digest.as_ref() == Some(&digest) {
            ConditionResult::not_met("`wake_if` printed the same as for the last wake".into())
        } else {
            let (output, digest) =
                (truncate_to_tail(output, limits::WAKE_IF_OUTPUT.max), Some(digest));
            ConditionResult { output, digest, ..ConditionResult::from_status(ConditionStatus::Met) }
        })
    }

    /// Sends the wake and writes the delivery result into `event`.
    async fn send_wake(
        &self,
        attempt: &WakeAttempt<'_>,
        event: &mut WakeEvent,
        condition_output: &str,
    ) -> Result<()> {
        self.record_pending(event, attempt).await?;
        crash_point("wake.announced");
        let delivered = async {
            self.host.deliver_wake(self.build_delivery(attempt, event, condition_output)?).await
        };
        record::apply_delivery_result(event, attempt.request.key, delivered.await);
        crash_point("wake.sent");
        Ok(())
    }

    fn build_delivery(
        &self,
        attempt: &WakeAttempt<'_>,
        event: &WakeEvent,
        condition_output: &str,
    ) -> Result<WakeDelivery> {
        let WakeRequest { agent, workspace, key, .. } = &attempt.request;
        let (home, config, environment) = (self.home, &self.config, &Environment::default());
        let max_permissions = AgentCatalog { home, config, workspace, environment }
            .resolve_wake_permissions(agent)?;
        Ok(WakeDelivery {
            session: event.session_id,
            agent: agent.clone(),
            workspace: workspace.clone(),
            key: *key,
            text: prompt::compose_prompt(
                event,
                attempt.policy,
                attempt.notifications,
                condition_output,
                max_permissions,
            ),
            max_permissions,
            origin: WakeOrigin {
                source: event.source,
                wake_event_id: event.id,
                snapshot_id: event.snapshot_id,
                digest: event.digest.clone(),
                config_digest: event.config_digest.clone(),
                subject: event.subject.clone(),
            },
        })
    }
}

fn build_event(
    WakeAttempt { request, policy, notifications, .. }: &WakeAttempt<'_>,
    inputs: &DecisionInputs<'_>,
    reason: WakeReason,
    condition: &ConditionResult,
) -> WakeEvent {
    let session_id = match inputs.target {
        Target::Session(health) => Some(health.session_id),
        _ => None,
    };
    WakeEvent {
        id: WakeId::random(),
        at: inputs.now,
        source: inputs.source,
        result: reason.to_result(),
        reason,
        detail: inputs.describe_reason(reason).or_else(|| condition.detail.clone()),
        agent: request.agent.clone(),
        workspace: request.workspace.clone(),
        session_id,
        snapshot_id: policy::compute_snapshot_id(policy),
        digest: policy.digest.clone(),
        config_digest: policy.config_digest.clone(),
        prompt_id: None,
        turn: None,
        reply: None,
        wake_if_digest: condition.digest.clone(),
        subject: notifications.first().map_or_default(|notification| notification.subject.clone()),
    }
}
