//! The agent's permission requests.

use std::path::{Component, Path, PathBuf};

use midwatch_acp::Payload;
use midwatch_acp::schema::{
    self, CancelRequestNotification, PermissionOption, PermissionOptionKind, RequestId,
    RequestPermissionOutcome, RequestPermissionRequest, RequestPermissionResponse,
    SelectedPermissionOutcome,
};
use midwatch_api::event::Event;
use midwatch_api::permission::{Action, PermissionRequest, ToolKind, Verdict};
use midwatch_api::status::Phase;
use midwatch_api::{Code, ItemId, Result, limits};
use midwatch_process::crash_point;
use midwatch_session::policy::{FileSystem, Policy, PolicyDecision};
use tokio::time::Instant;

use crate::worker::Worker;

/// The maximum length of a command that is shown to the user for approval.
const MAX_COMMAND_BYTES: usize = 256 * 1024;

/// The data needed to answer a permission request.
pub(crate) struct PendingPermission {
    id: RequestId,
    options: Vec<PermissionOption>,
    /// When the request is denied if it is still unanswered.
    pub expires_at: Option<Instant>,
}

impl PendingPermission {
    /// Encodes the response for `verdict`. Never selects "allow always": the agent would stop
    /// sending requests, which would bypass the policy.
    fn into_response(self, verdict: Option<Verdict>) -> Vec<u8> {
        use PermissionOptionKind::{AllowOnce, RejectAlways, RejectOnce};
        let kinds: &[_] = match verdict {
            Some(Verdict::Allow) => &[AllowOnce],
            Some(Verdict::Deny) => &[RejectOnce, RejectAlways],
            None => &[],
        };
        let option =
            kinds.iter().find_map(|kind| self.options.iter().find(|offered| offered.kind == *kind));
        let outcome = option.map_or(RequestPermissionOutcome::Cancelled, |option| {
            let choice = SelectedPermissionOutcome::new(option.option_id.clone());
            RequestPermissionOutcome::Selected(choice)
        });
        midwatch_acp::encode_response(self.id, Ok(RequestPermissionResponse::new(outcome)))
    }
}

impl Worker {
    /// Answers a permission request according to the policy, or leaves it pending for the user.
    pub fn handle_permission_request(&mut self, id: RequestId, params: &Payload) -> Result<()> {
        let Ok(request) = params.decode::<RequestPermissionRequest>() else {
            self.send_to_agent(midwatch_acp::encode_response::<()>(
                id,
                Err(schema::Error::invalid_params()),
            ));
            return self
                .translator
                .warn_invalid_output("a malformed permission request", &mut self.recorder);
        };
        let is_unattended = self.state().current_turn().is_some_and(|turn| turn.rules.unattended);
        let expires_at = is_unattended.then(|| Instant::now() + self.limits.answer.as_duration());
        let permission = PendingPermission { id, options: request.options, expires_at };
        if self.state().get_cancellation_error().is_some() {
            self.send_to_agent(permission.into_response(None));
            return Ok(());
        }
        let is_mode_switch = request.tool_call.fields.kind == Some(schema::ToolKind::SwitchMode);
        let action = self.translator.tool_calls.resolve_action(request.tool_call);
        let is_plan = is_mode_switch || self.is_plan_edit(&action);
        if let Some((verdict, rule)) = self.evaluate_policy(&action, &permission, is_plan) {
            // The `ToolEnded` event contains the diff.
            let action = Action { diff: None, ..action };
            self.recorder.record([Event::PermissionDecided { action, verdict, rule }])?;
            self.send_permission_response(permission, Some(verdict));
        } else {
            let id = ItemId::random();
            self.recorder.record([Event::PermissionRequested(PermissionRequest { id, action })])?;
            self.pending_permissions.insert(id, permission);
        }
        Ok(())
    }

    /// Returns whether `action` only edits Markdown files in the agent's own directory of plans.
    fn is_plan_edit(&self, action: &Action) -> bool {
        let directory = self.launch.plan_directory.as_deref();
        let Some(directory) = directory.and_then(|path| RealFileSystem.resolve_path(path)) else {
            return false;
        };
        let is_plan_file = |path: &PathBuf| {
            RealFileSystem.resolve_path(path).is_some_and(|path| {
                path.parent() == Some(directory.as_path())
                    && path.extension() == Some("md".as_ref())
            })
        };
        action.kind == ToolKind::Edit
            && !action.paths.is_empty()
            && action.paths.iter().all(is_plan_file)
    }

    fn evaluate_policy(
        &self,
        action: &Action,
        permission: &PendingPermission,
        is_plan: bool,
    ) -> Option<PolicyDecision> {
        let deny = |rule: &str| Some((Verdict::Deny, rule.to_owned()));
        let state = self.state();
        // Files must not change during a check, or after it, which would invalidate its result.
        let Some(turn) = state.current_turn().filter(|open_turn| open_turn.phase == Phase::Working)
        else {
            return deny("no prompt is in progress");
        };
        if permission.options.iter().all(|option| option.kind != PermissionOptionKind::AllowOnce) {
            return deny("the agent offers no way to allow it just once");
        }
        // Approving a plan once grants nothing: each of its steps is still requested.
        if is_plan && turn.rules.unattended {
            return Some((Verdict::Allow, "a plan needs no approval".to_owned()));
        }
        let policy = Policy {
            spec: &state.spec,
            level: state.get_effective_permissions(),
            is_read_only: turn.rules.read_only,
            verify: turn.rules.get_check(),
            saved_patterns: &self.settings.allow,
            home: self.home.path(),
        };
        let is_command_too_long =
            action.command.as_ref().is_some_and(|command| command.len() > MAX_COMMAND_BYTES);
        match policy.evaluate_action(action, &RealFileSystem) {
            None if is_command_too_long
                || self.pending_permissions.len() >= limits::OPEN_REQUESTS.max =>
            {
                deny("too much to ask of a person")
            }
            None if turn.rules.unattended && state.has_expired_request => deny("nobody answers"),
            ruling => ruling,
        }
    }

    /// Records what the sandbox has denied since the last call, so that the turn's result lists it.
    pub fn record_sandbox_denials(&mut self) -> Result<()> {
        let output = std::mem::take(&mut self.translator.tool_calls.last_output);
        for denial in self.sandbox.take_denials(&output) {
            let title = denial.format_with_setting();
            let action = Action { title, ..Action::default() };
            let (verdict, rule) = (Verdict::Deny, "the sandbox".to_owned());
            self.recorder.record([Event::PermissionDecided { action, verdict, rule }])?;
        }
        Ok(())
    }

    /// Handles the agent's cancellation of a pending permission request.
    pub fn handle_request_cancellation(&mut self, params: &Payload) -> Result<()> {
        let cancelled_id = params
            .decode::<CancelRequestNotification>()
            .ok()
            .map(|notification| notification.request_id);
        let pending = self
            .pending_permissions
            .iter()
            .find(|(_, permission)| Some(&permission.id) == cancelled_id.as_ref());
        let event = pending.map(|(&id, _)| Event::PermissionAnswered { id, verdict: None });
        self.commit_events(event.into_iter().collect())
    }

    /// Expires all pending permission requests if one of them has passed its deadline.
    pub fn expire_requests(&mut self) -> Result<()> {
        let is_expired = |permission: &PendingPermission| {
            permission.expires_at.is_some_and(|time| time <= Instant::now())
        };
        if !self.pending_permissions.values().any(is_expired) {
            return Ok(());
        }
        let ids = self.state().requests.iter().map(|request| request.id);
        self.commit_events(ids.map(|id| Event::PermissionExpired { id }).collect())
    }

    fn send_permission_response(
        &mut self,
        permission: PendingPermission,
        verdict: Option<Verdict>,
    ) {
        self.translator.hints.was_denied = verdict == Some(Verdict::Deny);
        self.send_to_agent(permission.into_response(verdict));
    }

    /// Records `events`, then sends the agent a response for each permission decision among them.
    pub fn commit_events(&mut self, mut events: Vec<Event>) -> Result<()> {
        if self.state().spec.confined {
            events.iter_mut().for_each(add_denials_to_error);
        }
        let to_answer = |event: &Event| match event {
            Event::PermissionAnswered { id, verdict } => Some((*id, *verdict)),
            Event::PermissionExpired { id } => Some((*id, Some(Verdict::Deny))),
            _ => None,
        };
        let answers: Vec<_> = events.iter().filter_map(to_answer).collect();
        self.recorder.record(events)?;
        for (id, verdict) in answers {
            if let Some(permission) = self.pending_permissions.remove(&id) {
                crash_point("permission.answered");
                self.send_permission_response(permission, verdict);
            }
        }
        Ok(())
    }
}

/// Names the denials in the error of a turn whose agent failed, because a blocked host or path looks
/// like a failed login or a crash.
fn add_denials_to_error(event: &mut Event) {
    if let Event::TurnEnded { result, .. } = event
        && let Some(error) = &mut result.error
        && matches!(error.code, Code::AgentCrashed | Code::AgentError | Code::LoginRequired)
        && !result.denied.is_empty()
    {
        error.message = format!("{}; denied: {}", error.message, result.denied.join("; "));
    }
}

struct RealFileSystem;

impl FileSystem for RealFileSystem {
    /// Returns `None` for a dangling symlink, or for `..` after a missing directory.
    fn resolve_path(&self, path: &Path) -> Option<PathBuf> {
        let existing = path.ancestors().find(|ancestor| self.has_path(ancestor))?;
        let missing = path.strip_prefix(existing).ok()?;
        let has_only_normal_components =
            missing.components().all(|component| matches!(component, Component::Normal(_)));
        Some(existing.canonicalize().ok().filter(|_| has_only_normal_components)?.join(missing))
    }

    fn has_path(&self, path: &Path) -> bool {
        path.symlink_metadata().is_ok()
    }
}
