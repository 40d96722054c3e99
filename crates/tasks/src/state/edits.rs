//! Changes to the settings of an existing task.

use midwatch_api::permission::Permissions;
use midwatch_api::task::ops::TaskEdit;
use midwatch_api::task::{Assignee, TaskEvent, TaskSpec, TaskStatus};
use midwatch_api::{Code, Result};
use midwatch_config::{Config, validate_verify_command};

use super::TaskState;
use crate::{Credential, validate_task_text};

/// Returns `spec` with the values of `edit`. Fails if one is invalid.
pub(crate) fn apply_edit(mut spec: TaskSpec, edit: TaskEdit) -> Result<TaskSpec> {
    validate_verify_command(edit.verify.as_deref())?;
    if edit.max_attempts == Some(0) || edit.attempts == Some(0) {
        return Err(Code::Usage.with_message("--attempts and --max-attempts must be at least 1"));
    } else if edit.no_verify && edit.verify.is_some() {
        return Err(Code::Usage.with_message("--verify and --no-verify exclude each other"));
    } else if edit.permissions == Some(Permissions::Auto) && !spec.options.confined {
        // Only the agent would be confined, and not the setup and the check that run its files.
        let error = Code::Usage.with_message("a task that was added unconfined cannot get `auto`");
        return Err(error.hint("Add a new task with `--permissions auto`."));
    }
    if let Some(names) = edit.agent {
        reassign(&mut spec, names)?;
    }
    spec.title = edit.title.map_or(spec.title, |title| title.trim().to_owned());
    spec.description = edit.description.unwrap_or(spec.description);
    spec.priority = edit.priority.unwrap_or(spec.priority);
    spec.max_attempts = edit.max_attempts.unwrap_or(spec.max_attempts);
    let (options, rules) = (&mut spec.options, &mut spec.rules);
    options.model = edit.model.or(options.model.take());
    options.script = edit.script.or(options.script.take());
    options.permissions = edit.permissions.or(options.permissions);
    options.allow = edit.allow.unwrap_or(std::mem::take(&mut options.allow));
    rules.attempts = edit.attempts.or(rules.attempts);
    rules.timeout = edit.timeout.or(rules.timeout);
    if edit.no_verify || edit.verify.is_some() {
        (rules.verify, rules.no_verify) = (edit.verify, edit.no_verify);
        spec.has_default_check = false;
    }
    validate_task_text(&spec.title, &spec.description).map(|()| spec)
}

/// Assigns the task to the agents in `names`. The model and the script are particular to an agent.
fn reassign(spec: &mut TaskSpec, names: String) -> Result<()> {
    let get_first_agent = |spec: &TaskSpec| {
        spec.assignee.list_agents().first().or(spec.options.agent.as_ref()).cloned()
    };
    let previous = get_first_agent(spec);
    match spec.assignee {
        Assignee::Unassigned => {
            return Err(Code::Usage.with_message("an unassigned task names no agent"));
        }
        Assignee::Workflow(_) => spec.options.agent = Some(names),
        Assignee::Default(_) | Assignee::Agents(_) => {
            spec.assignee =
                Assignee::Agents(names.split(',').map(|name| name.trim().into()).collect());
        }
    }
    if get_first_agent(spec) != previous {
        (spec.options.model, spec.options.script) = (None, None);
    }
    Ok(())
}

/// Returns the names of the fields in which `new` differs from `old`.
fn list_changed_fields(old: &TaskSpec, new: &TaskSpec) -> Vec<String> {
    let fields = [
        ("title", old.title != new.title),
        ("description", old.description != new.description),
        ("name", old.name != new.name),
        ("key", old.key != new.key),
        ("assignee", old.assignee != new.assignee),
        ("priority", old.priority != new.priority),
        ("max_attempts", old.max_attempts != new.max_attempts),
        ("options", old.options != new.options),
        ("rules", old.rules != new.rules),
    ];
    fields.into_iter().filter(|&(_, is_changed)| is_changed).map(|(name, _)| name.into()).collect()
}

impl TaskState {
    /// Applies `edit`. If that affects the work, a run of the daemon's is released so that it starts
    /// again. Fails with `WrongStatus` if the task is over, or if an external executor works on it.
    pub(crate) fn edit(&mut self, edit: TaskEdit) -> Result<()> {
        let (id, status, old) = (self.task.id, self.task.status, &self.task.spec);
        if matches!(status, TaskStatus::Completed | TaskStatus::Canceled) {
            let error =
                Code::WrongStatus.with_message(format!("{id} is {status}, and cannot be edited"));
            return Err(error.hint(format!("To give it more to do: `midwatch send {id} TEXT`.")));
        }
        let new = apply_edit(old.clone(), edit)?;
        let is_text_changed = (&new.title, &new.description) != (&old.title, &old.description);
        let is_check_changed = new.rules.verify != old.rules.verify;
        let affects_work = is_text_changed
            || (&new.assignee, &new.options, &new.rules)
                != (&old.assignee, &old.options, &old.rules);
        if affects_work && self.get_lease_owner().is_some_and(|owner| owner != Credential::Daemon) {
            let error = Code::WrongStatus.with_message(format!(
                "{id} is claimed by a script or a coordinator, which would not see the edit"
            ));
            return Err(error.hint("Edit it once that run has ended."));
        }
        self.replace_spec(new);
        if affects_work {
            self.is_session_outdated = true;
            self.release();
        }
        // Finished work is only verified again, unless the task now asks for other work.
        if is_text_changed {
            self.pending_submission = None;
        }
        if is_check_changed {
            self.retry_preflight();
        }
        Ok(())
    }

    /// Replaces the settings that came from the config with those that `config` has now.
    pub(crate) fn refresh_defaults(&mut self, config: &Config) {
        let mut spec = self.task.spec.clone();
        let workspace =
            spec.workspace.as_deref().map_or_default(|root| config.get_workspace_settings(root));
        // A check that is missing from the config never makes a checked task unchecked.
        if let Some(check) = workspace.verify.filter(|_| spec.has_default_check) {
            (spec.rules.verify, spec.rules.no_verify) = (Some(check), false);
        }
        if let Assignee::Default(agent) = &mut spec.assignee
            && let Some(configured) =
                workspace.default_agent.or_else(|| config.default_agent.clone())
            && (&spec.options.model, &spec.options.script) == (&None, &None)
        {
            *agent = configured;
        }
        self.replace_spec(spec);
    }

    /// Sets the task's idempotency key and its name.
    pub(crate) fn set_identity(&mut self, key: String, name: Option<String>) {
        self.replace_spec(TaskSpec { key: Some(key), name, ..self.task.spec.clone() });
    }

    /// Makes the current run open a new session, in the same directory.
    pub(crate) fn forget_session(&mut self) {
        (self.task.session, self.is_session_outdated) = (None, false);
    }

    fn replace_spec(&mut self, spec: TaskSpec) {
        let fields = list_changed_fields(&self.task.spec, &spec);
        self.task.spec = spec;
        if !fields.is_empty() {
            self.record_event(TaskEvent::Edited { fields });
        }
    }
}
