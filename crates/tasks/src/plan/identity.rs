//! The keys by which a repeated import recognizes the tasks of a plan.

use std::collections::{HashMap, HashSet};

use midwatch_api::task::TaskSpec;
use midwatch_api::task::ops::NewTask;
use midwatch_config::{find_workspace_root, resolve_working_directory};
use midwatch_store::Abort;
use midwatch_store::rusqlite::Result;

use super::PlanItem;
use crate::{Queue, table};

/// Starts the key of each task that was imported from standard input, and had no id.
const STDIN_PREFIX: &str = "-##";

/// Returns the key of the task for `item`. `source` is the plan's path, unless it is standard input.
pub(super) fn format_key(item: &PlanItem, source: Option<&str>) -> String {
    match (&item.issue, source, &item.id) {
        (Some(issue), ..) => issue.clone(),
        (None, Some(source), id) => format!("{source}#{}", id.as_ref().unwrap_or(&item.title)),
        (None, None, id) => format!("-#{}#{}", id.as_deref().unwrap_or_default(), item.title),
    }
}

/// Returns the start of any key that the item of `task` may have had in an earlier import.
fn find_key_prefix(task: &NewTask) -> Option<&str> {
    let key = task.key.as_deref()?;
    if key.starts_with("-#") {
        return Some(STDIN_PREFIX);
    }
    let prefix = key.strip_suffix(task.options.name.as_ref().unwrap_or(&task.title))?;
    (prefix.starts_with('/') && prefix.ends_with('#')).then_some(prefix)
}

/// The key and the name of each task of a plan, by its title.
type Identities = HashMap<String, Vec<(String, Option<String>)>>;

/// The identities of the tasks of one import.
#[derive(Default)]
pub(crate) struct ImportedKeys {
    /// A plan is identified by its workspace's key and the prefix of its tasks' keys.
    plans: HashMap<(String, String), Identities>,
    keys: HashSet<String>,
}

impl ImportedKeys {
    pub fn new(tasks: &[NewTask]) -> Self {
        let (mut imported, mut workspaces) = (Self::default(), HashMap::new());
        for task in tasks {
            let Some((key, prefix)) = task.key.as_ref().zip(find_key_prefix(task)) else {
                continue;
            };
            let workspace = workspaces.entry(&task.directory).or_insert_with(|| {
                let directory =
                    task.directory.as_deref().and_then(|path| resolve_working_directory(path).ok());
                table::to_workspace_key(directory.map(|path| find_workspace_root(&path)).as_deref())
            });
            imported.keys.insert(key.clone());
            let plan = imported.plans.entry((workspace.clone(), prefix.to_owned())).or_default();
            let identities = plan.entry(task.title.trim().to_owned()).or_default();
            identities.push((key.clone(), task.options.name.clone()));
        }
        imported
    }

    /// Gives its new key and name to each existing task whose item has gained, lost or changed its id,
    /// and has kept its title.
    pub fn update_existing_tasks(&self, queue: &mut Queue<'_>) -> Result<(), Abort> {
        for ((workspace, prefix), identities) in &self.plans {
            for (id, _) in table::list_keys(queue.db, workspace, prefix)?
                .into_iter()
                .filter(|(_, key)| !self.keys.contains(key))
            {
                let TaskSpec { title, workspace, .. } = table::get_task(queue.db, id)?.task.spec;
                for (key, name) in identities.get(&title).into_iter().flatten() {
                    if table::find_by_key(queue.db, workspace.as_deref(), key)?.is_none() {
                        queue.edit_task(id, |state| {
                            state.set_identity(key.clone(), name.clone());
                            Ok(())
                        })?;
                        break;
                    }
                }
            }
        }
        Ok(())
    }
}
