//! Keeping a task's secrets out of its commits.

use midwatch_api::{Code, CommitId, Error, Result, TaskId};
use midwatch_git::{Git, Leak, read_checkout_secrets};
use midwatch_redact::{
    Redactor, Secret, list_environment_secrets, read_file_secrets, register_secrets,
};
use midwatch_runtime::run_blocking;
use midwatch_verify::Project;

use super::TaskService;

impl TaskService {
    /// Registers the secrets of task `id`, which a new daemon does not know yet, before outside text
    /// about it is stored. If they cannot be loaded, the task's next step reports the cause.
    pub(super) async fn register_task_secrets(&self, id: TaskId) {
        let register = async {
            let project =
                self.load_project(&self.load_task(id)?.task, self.get_task_environment(id).await?)?;
            load_secrets(&project).await
        };
        drop(register.await);
    }
}

/// Returns the secrets that the agent of `project` can know, and registers them for redaction. Files
/// are read in the user's checkout, because the agent may have moved or edited its copies.
async fn load_secrets(project: &Project) -> Result<Vec<Secret>> {
    let settings = project.get_settings();
    let template = project.source.at(settings.prepare_from.unwrap_or_default());
    let mut copied = Vec::new();
    for pattern in &settings.copy {
        let paths = template.find_ignored_files(pattern).await?;
        copied.extend(paths.iter().map(|path| template.directory().join(path)));
    }
    let mut secrets = list_environment_secrets(project.source.environment());
    secrets.extend(project.config.list_provider_environments().flat_map(list_environment_secrets));
    let directory = project.source.directory().join(&project.spec.prefix);
    let read = move || Ok([read_file_secrets(copied), read_checkout_secrets(&directory)].concat());
    secrets.extend(run_blocking(read).await?);
    register_secrets(secrets.clone());
    Ok(secrets)
}

/// Searches the commits of one task for its secrets. Another task's secrets do not count, so that the
/// result does not depend on what else the daemon has run.
pub(super) struct LeakScanner(Redactor);

impl LeakScanner {
    /// Loads the secrets of `project` and of its task. Their environments differ if the user publishes.
    pub async fn load(service: &TaskService, project: &Project) -> Result<Self> {
        let variables = service.get_known_variables(&service.load_task(project.spec.task)?.task);
        let secrets = [list_environment_secrets(&variables), load_secrets(project).await?].concat();
        Ok(Self(Redactor::new(&secrets)))
    }

    /// Returns an error that names the secrets in the commits of `base..tip`, if there are any.
    pub async fn find_leak_error(
        &self,
        git: &Git,
        base: &CommitId,
        tip: &CommitId,
    ) -> Result<Option<Error>> {
        let leaks = git.find_leaks(base, tip, &self.0).await?;
        let describe = |Leak { label, location }: &Leak| format!("[{label}] in {location}");
        let list = leaks.iter().map(describe).collect::<Vec<_>>().join(", ");
        let message = format!("the work contains a secret: {list}");
        Ok((!leaks.is_empty()).then(|| Code::CheckFailed.with_message(message)))
    }
}
