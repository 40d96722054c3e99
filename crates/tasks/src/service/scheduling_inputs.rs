//! Loading the scheduler's inputs, and explaining why a task is not progressing.

use std::collections::BTreeMap;

use midwatch_api::session::ProviderBackoff;
use midwatch_api::task::{Task, TaskRun, TaskStatus};
use midwatch_api::{Result, clock};
use midwatch_budget::ledger;
use midwatch_config::{AgentCatalog, Config};
use midwatch_runtime::inbox;

use super::TaskService;
use crate::run::AttemptLimits;
use crate::scheduler::{self, Decision, ReservedTurns, SchedulingInput};
use crate::{Credential, table, task_text, usage};

/// Loads the [`SchedulingInput`] of tasks. The inputs that all tasks share are read once.
pub struct SchedulingInputLoader<'a> {
    service: &'a TaskService,
    /// The config as it was when the loader was created.
    pub config: Config,
    shared: SchedulingInput,
}

impl<'a> SchedulingInputLoader<'a> {
    /// Reads the shared inputs: config, active runs, reserved turns, today's usage and free disk
    /// space.
    pub fn new(service: &'a TaskService) -> Result<Self> {
        let (config, now) = (service.runtime.load_config(), clock::now());
        let is_active = |run: &TaskRun| {
            run.status.is_claimed() && run.pending_requests.is_empty() && run.backoff.is_none()
        };
        let (mut active_run_count, mut reserved) = (0, 0_u32);
        // Read reservations before usage, so that a run that ends in between is counted in at least
        // one.
        for id in
            service.runtime.store.read(|db| table::list_claimed_by(db, &Credential::Daemon))?
        {
            let state = service.load_task(id)?;
            active_run_count += usize::from(state.task.get_open_run().is_some_and(is_active));
            reserved = reserved.saturating_add(state.count_reserved_turns());
        }
        let disk = rustix::fs::statvfs(service.runtime.home.path()).ok();
        let shared = SchedulingInput {
            now,
            settings: config.tasks,
            budget: config.budget,
            active_run_count,
            reserved: ReservedTurns { day: reserved, ..ReservedTurns::default() },
            estimated_turn_cost: if config.budget.has_cost_limit() {
                service.runtime.store.read(ledger::estimate_turn_cost)?
            } else {
                None
            },
            running_costs: service.load_running_costs()?,
            free_mb: disk.map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize) >> 20),
            usage_today: service
                .runtime
                .store
                .read(|db| ledger::get_task_usage_on_day(db, ledger::to_local_date(now)))?,
            ..SchedulingInput::default()
        };
        Ok(Self { service, config, shared })
    }

    /// Returns the shared inputs, completed with those that are specific to `task`.
    pub fn load_input(&self, task: &Task) -> Result<SchedulingInput> {
        let deferral = self.service.delegation.find_deferral(&self.config, task)?;
        let (tree_usage, reserved) =
            self.service.runtime.store.query(|db| usage::get_tree_usage(db, task.id))?;
        let directory_user =
            self.service.runtime.store.read(|db| table::find_directory_user(db, task))?;
        Ok(SchedulingInput {
            deferral,
            directory_user: directory_user.map(|user| user.task),
            provider_backoffs: self.load_provider_backoffs(task)?,
            tree_usage,
            reserved: ReservedTurns { day: self.shared.reserved.day, ..reserved },
            ..self.shared.clone()
        })
    }

    /// Decides who executes the run of `task`, which must be ready.
    pub fn decide_run(&self, task: &Task) -> Result<Decision> {
        Ok(scheduler::decide_run(task, &self.load_input(task)?))
    }

    /// Returns how many attempts at the check the run of `task` gets if it is claimed now.
    pub fn compute_attempt_limits(&self, task: &Task) -> Result<AttemptLimits> {
        let configured = task.spec.rules.attempts.unwrap_or(self.config.limits.attempts.get());
        let granted =
            configured.min(scheduler::count_remaining_turns(task, &self.load_input(task)?));
        Ok(AttemptLimits { configured, granted })
    }

    /// Returns a warning if `tasks`, at one turn each, exceed the rest of today's turn budget.
    pub(crate) fn describe_budget_shortfall<'t>(
        &self,
        tasks: impl Iterator<Item = &'t Task>,
    ) -> Option<String> {
        let required_turns =
            tasks.filter(|task| !task.spec.assignee.list_agents().is_empty()).count();
        let remaining_turns =
            self.config.budget.turns_per_day.get().saturating_sub(self.shared.usage_today.turns);
        (required_turns > remaining_turns as usize).then(|| {
            format!("the plan needs {required_turns} turns at least, and today has {remaining_turns} left (budget.turns_per_day)")
        })
    }

    /// Returns the active provider backoff of each agent of `task` that has one, by agent name.
    fn load_provider_backoffs(&self, task: &Task) -> Result<BTreeMap<String, ProviderBackoff>> {
        let Self { service, config, .. } = self;
        let environment = &service.get_known_variables(task);
        let workspace = task.spec.workspace.as_deref().unwrap_or(service.runtime.home.path());
        let catalog = AgentCatalog { home: &service.runtime.home, config, workspace, environment };
        let mut backoffs = BTreeMap::new();
        for name in task.spec.assignee.list_agents() {
            // An unknown agent fails the run later, with its own error message.
            let Ok(agent) = catalog.find_agent(name) else { continue };
            let backoff =
                service.runtime.store.read(|db| inbox::find_backoff(db, &agent.provider.name))?;
            backoffs.extend(backoff.map(|backoff| (name.clone(), backoff)));
        }
        Ok(backoffs)
    }
}

impl TaskService {
    /// Sets `reason` on each of `tasks` to why the task is not progressing.
    pub fn explain_tasks<'a>(&self, tasks: impl IntoIterator<Item = &'a mut Task>) -> Result<()> {
        let mut loader = None;
        for task in tasks {
            let find_status =
                |id| self.runtime.store.read(|db| table::find_status(db, id)).ok().flatten();
            task.reason = task_text::describe_status_reason(task, find_status);
            if task.reason.is_none() && self.checkouts.is_waiting(task.id) {
                task.reason = Some("its check waits for another check in its workspace".into());
            } else if task.reason.is_none() && task.status == TaskStatus::Ready {
                let decision = match (&loader, scheduler::decide_without_inputs(task)) {
                    (_, Some(decision)) => decision,
                    (Some(loader), None) => SchedulingInputLoader::decide_run(loader, task)?,
                    (None, None) => {
                        loader.insert(SchedulingInputLoader::new(self)?).decide_run(task)?
                    }
                };
                task.reason = decision.describe_reason();
            }
        }
        Ok(())
    }

    /// Returns `task` with `reason` set as by [`explain_tasks`](Self::explain_tasks).
    pub fn explain_task(&self, mut task: Task) -> Result<Task> {
        self.explain_tasks([&mut task]).map(|()| task)
    }
}
