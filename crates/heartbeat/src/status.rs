//! Reports the time of the next wake and the results of recent wakes.

use std::path::{Path, PathBuf};

use midwatch_api::heartbeat::{HeartbeatOverview, Policy, WakeReason, WakeSource, WakeStatus};
use midwatch_api::ops::Environment;
use midwatch_api::page::PageRequest;
use midwatch_api::{HumanDuration, Result, SessionId};
use midwatch_config::AgentCatalog;

use crate::decision::{self, Target, find_inactive_reason};
use crate::tables::{daily_counts, events, states};
use crate::{Host, TargetSelector, WakeEngine, health, policy, time_windows};

const SCHEDULED: TargetSelector = TargetSelector::Scheduled { may_open: false };

impl<H: Host> WakeEngine<'_, H> {
    /// Returns the policy, the wake state, the health and the next wake time of the selected
    /// session.
    pub fn load_status(
        &self,
        mut workspace: PathBuf,
        agent: &str,
        selector: TargetSelector,
    ) -> Result<WakeStatus> {
        let policy =
            self.load_policy(&self.resolve_target_source(&mut workspace, agent, selector)?);
        let target = self.resolve_target(&workspace, agent, selector)?;
        self.build_status((agent, policy), workspace, target)
    }

    fn build_status(
        &self,
        (agent, policy): (&str, Policy),
        workspace: PathBuf,
        target: Target,
    ) -> Result<WakeStatus> {
        let (state, snapshot_id) =
            (self.load_wake_state(&target)?, policy::compute_snapshot_id(&policy));
        let inputs = self.load_decision_inputs(
            (agent, &policy),
            WakeSource::Scheduler,
            (&target, state.as_ref()),
        )?;
        let scheduled = self.store.read(|db| states::find_scheduled(db, &workspace, agent))?;
        let next = match (
            find_inactive_reason(&policy).or_else(|| find_permanent_ineligible_reason(&target)),
            &state,
        ) {
            (Some(reason), _) => Err(reason),
            (None, Some(state)) if scheduled.is_some_and(|row| row.state == *state) => {
                let due = decision::compute_due_time(state, &policy);
                inputs
                    .find_earliest_allowed_time(due.max(inputs.now))
                    .ok_or(WakeReason::QuietWindow)
            }
            (None, _) => Err(WakeReason::HeartbeatNoEligibleSession),
        };
        let wakes_today =
            self.store.read(|db| daily_counts::count_last_day(db, agent, inputs.now))?;
        Ok(WakeStatus {
            policy,
            snapshot_id,
            workspace,
            wake_state: state,
            session_health: if let Target::Session(health) = target { Some(health) } else { None },
            next_wake_at: next.ok(),
            blocked_by: next.err(),
            wakes_today,
        })
    }

    /// Returns an overview of each policy with a scheduled session. The first page starts with the
    /// policies in `workspace` that have none. Each overview covers `span` before and after now.
    pub fn list_overviews(
        &self,
        workspace: &Path,
        span: HumanDuration,
        page: PageRequest<SessionId>,
    ) -> Result<Vec<HeartbeatOverview>> {
        let (home, config, environment) = (self.home, &self.config, &Environment::default());
        let names = page
            .before
            .is_none()
            .then(|| AgentCatalog { home, config, workspace, environment }.list_names());
        let unscheduled = names.into_iter().flatten().filter_map(|agent| {
            let status = self.load_status(workspace.to_owned(), &agent, SCHEDULED).ok()?;
            let is_user_defined = status.policy.present && status.policy.resource.is_none();
            (is_user_defined && status.wake_state.is_none()).then_some(status)
        });
        let mut statuses: Vec<_> = unscheduled.collect();
        let (target_count, mut before) =
            (statuses.len() + page.get_page_size() as usize, page.before);
        while statuses.len() < target_count
            && let Some(row) = self.store.read(|db| states::find_scheduled_before(db, before))?
        {
            let policy = self.load_policy(&row.source(self.home));
            let (agent, workspace) = (&row.state.agent, &row.state.workspace);
            before = Some(row.state.session_id);
            if policy.present {
                let target =
                    self.resolve_target(workspace, agent, TargetSelector::Named(before))?;
                statuses.push(self.build_status((agent, policy), workspace.clone(), target)?);
            }
        }
        statuses.into_iter().map(|status| self.build_overview(status, span)).collect()
    }

    fn build_overview(&self, status: WakeStatus, span: HumanDuration) -> Result<HeartbeatOverview> {
        let now = self.host.now();
        let (since, state) = (span.subtract_from(now), status.wake_state.as_ref());
        let wakes =
            state.map(|state| self.store.read(|db| events::list_summaries(db, state, since)));
        Ok(HeartbeatOverview {
            allowed: time_windows::list_allowed_ranges(
                &status.policy.preferences,
                since,
                span.add_to(now),
            ),
            wakes: wakes.transpose()?.unwrap_or_default(),
            status,
        })
    }
}

/// Returns why `target` is ineligible, ignoring transient causes such as an open turn or a provider
/// backoff.
fn find_permanent_ineligible_reason(target: &Target) -> Option<WakeReason> {
    match target {
        Target::Session(session_health)
            if session_health.attachable
                && !session_health.error.as_ref().is_some_and(health::is_permanent_failure) =>
        {
            None
        }
        _ => target.find_ineligible_reason(),
    }
}
