//! Handlers for schedules, and their firing. A task is added in the same transaction that records
//! the firing, so no occurrence fires twice.

use std::sync::Arc;

use midwatch_api::inbox::{Item, Subject};
use midwatch_api::ops::Environment;
use midwatch_api::schedule::{AddSchedule, FiringOutcome, ListSchedules, RemoveSchedule, Schedule};
use midwatch_api::task::ops::NewTask;
use midwatch_api::text::format_code_block;
use midwatch_api::{Code, HumanDuration, Result, ScheduleId, clock, limits};
use midwatch_auth::Caller;
use midwatch_process::is_exec_failure;
use midwatch_runtime::environments::{EnvironmentKey, env_or_login_shell};
use midwatch_runtime::inbox::{self, Topic};
use midwatch_runtime::operation::{Handler, Route};
use midwatch_runtime::timer::Timer;
use midwatch_sandbox::Sandbox;
use midwatch_store::{Connection, Durability};
use midwatch_verify::Shell;

use super::create::{self, ResolvedTask, TaskResolver};
use super::{TaskService, without_git_env};
use crate::Queue;
use crate::schedule::{self, Cron};

pub(super) const ROUTES: &[Route<TaskService>] = &[
    Route::unary::<AddSchedule>(),
    Route::unary::<ListSchedules>(),
    Route::unary::<RemoveSchedule>(),
];

/// A backward clock jump larger than this is treated as the correction of a wrong clock.
const CLOCK_CORRECTION_THRESHOLD: HumanDuration = HumanDuration::from_minutes(3 * 60);
const CONDITION_TIMEOUT: HumanDuration = HumanDuration::from_minutes(5);
/// The delay before a schedule is evaluated again if its firing was interrupted.
const RETRY_DELAY: HumanDuration = HumanDuration::from_minutes(1);

impl Handler<AddSchedule> for TaskService {
    async fn handle(self: Arc<Self>, request: AddSchedule, _: Caller) -> Result<Schedule> {
        let (AddSchedule { id, spec, .. }, environment) =
            (&request, without_git_env(request.environment.clone()));
        let next = Cron::new(&spec.cron, &spec.zone)?.find_next_occurrence(clock::now());
        let due = next.ok_or_else(|| {
            Code::Usage
                .with_message(format!("the cron expression `{}` matches no future time", spec.cron))
        })?;
        if spec.condition.as_ref().is_some_and(|command| command.trim().is_empty()) {
            return Err(Code::Usage.with_message("--if is empty"));
        }
        TaskResolver::new(&self, environment.clone()).resolve_task(spec.task.clone()).await?;

        let id = id.unwrap_or_else(ScheduleId::random);
        let new_schedule = Schedule {
            id,
            spec: request.spec,
            next_at: next,
            last_task: None,
            history: Vec::new(),
        };
        let runtime = self.runtime.clone();
        let add = move |db: &Connection| {
            if let Some(existing) = schedule::find_schedule(db, id)? {
                return Ok(existing);
            }
            limits::SCHEDULES
                .check("another schedule", schedule::count_schedules(db)? as usize + 1)?;
            runtime.environment_store.save(&EnvironmentKey::Schedule(id), &environment)?;
            schedule::upsert_schedule(db, &new_schedule)?;
            Ok(Timer::Schedule(id).set(db, due).map(|()| new_schedule)?)
        };
        self.runtime.store.transact(Durability::Synced, add).await
    }
}

impl Handler<ListSchedules> for TaskService {
    async fn handle(self: Arc<Self>, request: ListSchedules, _: Caller) -> Result<Vec<Schedule>> {
        self.runtime.store.read(|db| schedule::list_schedules(db, request.page))
    }
}

impl Handler<RemoveSchedule> for TaskService {
    async fn handle(self: Arc<Self>, request: RemoveSchedule, _: Caller) -> Result<Schedule> {
        let target = request.schedule.trim();
        let found =
            self.runtime.store.read(|db| schedule::find_by_name_or_id_prefix(db, target))?;
        let removed = match &found[..] {
            [only] => only.clone(),
            [] => {
                let error =
                    Code::UnknownId.with_message(format!("there is no schedule `{target}`"));
                return Err(error.hint("`midwatch schedule ls` lists them."));
            }
            matches => {
                return Err(midwatch_runtime::resolve::ambiguous_prefix_error(
                    target,
                    matches.iter().map(|schedule| schedule.id),
                ));
            }
        };
        let id = removed.id;
        let remove = move |db: &Connection| {
            inbox::close_topic(db, &Topic::Schedule(id), "removed")?;
            schedule::delete_schedule(db, id)
        };
        self.runtime.store.write(Durability::Synced, remove).await?;
        self.runtime.environment_store.remove(&EnvironmentKey::Schedule(id)).map(|()| removed)
    }
}

/// Recomputes each schedule's next occurrence after the clock jumped back by `jump`. After a jump
/// within [`CLOCK_CORRECTION_THRESHOLD`], past occurrences do not fire again.
pub(crate) fn handle_backward_clock_jump(
    db: &Connection,
    jump: HumanDuration,
) -> Result<(), midwatch_store::Abort> {
    for mut schedule in
        schedule::list_all_schedules(db)?.into_iter().filter(|_| jump > CLOCK_CORRECTION_THRESHOLD)
    {
        // A schedule whose time zone no longer exists reports that error when it fires.
        if let Ok(cron) = Cron::new(&schedule.spec.cron, &schedule.spec.zone) {
            schedule.next_at = cron.find_next_occurrence(clock::now());
            schedule::upsert_schedule(db, &schedule)?;
        }
    }
    Ok(())
}

fn is_due(schedule: &Schedule) -> bool {
    schedule.next_at.is_some_and(|due| due <= clock::now())
}

/// Fires schedule `id` if it is due. After a failure, the schedule's timer retries.
pub(super) async fn reconcile(service: Arc<TaskService>, id: ScheduleId) -> Result<()> {
    fire_if_due(&service, id).await.unwrap_or_else(|error| tracing::error!("{id}: {error}"));
    Ok(())
}

async fn fire_if_due(service: &Arc<TaskService>, id: ScheduleId) -> Result<()> {
    let Some(mut schedule) =
        service.runtime.store.read(|db| schedule::find_schedule(db, id))?.filter(is_due)
    else {
        return Ok(());
    };
    let cron = Cron::new(&schedule.spec.cron, &schedule.spec.zone)?;
    let stored = service.runtime.environment_store.require(&EnvironmentKey::Schedule(id)).await;
    let environment = stored.clone().ok().flatten().unwrap_or_default();
    let resolved = match stored {
        Ok(_) => resolve_scheduled_task(service, &schedule, &cron, &environment).await,
        Err(error) => Err(error),
    };

    let shared_service = service.clone();
    let record = move |queue: &mut Queue<'_>| {
        let db = queue.db;
        if schedule::find_schedule(db, id)?.is_none() {
            return Ok(());
        }
        let outcome = match resolved {
            Ok(Ok(task)) => FiringOutcome::Added(
                create::add_resolved_tasks(&shared_service, queue, vec![task], &environment)?[0]
                    .task
                    .id,
            ),
            Ok(Err(reason)) => FiringOutcome::Skipped(reason),
            Err(error) => FiringOutcome::Failed(error.message),
        };
        let topic = Topic::Schedule(id);
        match &outcome {
            FiringOutcome::Failed(_) if !inbox::list_open_by_topic(db, &topic)?.is_empty() => {}
            FiringOutcome::Failed(error) => {
                let summary = format!("the schedule {id} cannot add its task: {error}");
                let item = Item::new(Subject::Notice, summary, None);
                inbox::add_item(db, &shared_service.runtime.load_config().hooks, &topic, &item)?;
            }
            _ => inbox::close_topic(db, &topic, "over")?,
        }
        schedule::record_firing(&mut schedule, &cron, outcome, clock::now());
        schedule.next_at.map_or(Ok(()), |due| Timer::Schedule(id).set(db, due))?;
        Ok(schedule::upsert_schedule(db, &schedule)?)
    };
    service.change_tasks(record).await
}

/// Returns the task to add for this occurrence. The inner error is the reason to skip the
/// occurrence.
async fn resolve_scheduled_task(
    service: &TaskService,
    schedule: &Schedule,
    cron: &Cron,
    environment: &Environment,
) -> Result<Result<ResolvedTask, String>> {
    let last =
        schedule.last_task.map(|id| service.load_task(id)).transpose()?.map(|state| state.task);
    if let Some(last) = last.filter(|task| !task.status.has_ended()) {
        return Ok(Err(format!("its last task, {}, is {}", last.id, last.status)));
    }
    let stop_at = schedule.spec.stop_at.map(|time| time.resolve_time(clock::now(), &cron.zone));
    let mut task = NewTask { key: None, stop_at, ..schedule.spec.task.clone() };
    task.metadata.insert("schedule".into(), schedule.id.into());
    if let Some(command) = &schedule.spec.condition {
        let directory = task.directory.as_deref().unwrap_or(service.runtime.home.path());
        let shell = Shell {
            secret_files: Vec::new(),
            directory: directory.to_owned(),
            environment: env_or_login_shell(Some(environment.clone())).await?.into(),
            owner: service.get_process_owner(),
            sandbox: Sandbox::default(),
            timeout: CONDITION_TIMEOUT,
        };
        let result = shell.run(command).await?;
        if !result.is_success() {
            let error = result.to_failure(Code::SetupFailed).into_error();
            let has_exit_code = result.exit_code.is_some_and(|code| !is_exec_failure(code));
            return if has_exit_code { Ok(Err(error.message)) } else { Err(error) };
        }
        let output = result.output;
        if !output.trim().is_empty() {
            let text = format!(
                "{}\n\n`{command}` printed:\n\n{}",
                task.description,
                format_code_block(&output)
            );
            text.trim_start().clone_into(&mut task.description);
        }
    }
    TaskResolver::new(service, environment.clone()).resolve_task(task).await.map(Ok)
}

impl TaskService {
    /// Sets the next timer of schedule `id`, and queues the schedule for its reconciler, because
    /// its condition may take minutes.
    pub async fn fire_schedule(self: &Arc<Self>, id: ScheduleId) -> Result<()> {
        let rearm =
            move |db: &Connection| {
                let next = schedule::find_schedule(db, id)?.and_then(|schedule| schedule.next_at);
                let due = next.map(|due| {
                    if due <= clock::now() { RETRY_DELAY.add_to(clock::now()) } else { due }
                });
                due.map_or(Ok(()), |due| Timer::Schedule(id).set(db, due))
            };
        self.runtime.store.write(Durability::Derived, rearm).await?;
        self.schedules.mark_dirty(id);
        Ok(())
    }

    /// Fires the schedules that are overdue, including those whose firing the previous daemon did
    /// not finish.
    pub async fn recover_schedules(self: &Arc<Self>) -> Result<()> {
        let (times, now) = (self.runtime.store.read(schedule::list_due_times)?, clock::now());
        for (id, _) in times.into_iter().filter(|&(_, next)| next <= now) {
            self.fire_schedule(id).await?;
        }
        Ok(())
    }
}
