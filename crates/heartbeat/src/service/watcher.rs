//! Watches the policy files and the config for changes.
//!
//! Every decision rereads the files, so the watcher does not affect what is sent. It only starts a
//! cycle earlier than scheduled, which is needed when an interval shrinks or a policy is created.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use midwatch_api::{Context, Result};
use midwatch_config::{AgentScope, Home};
use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher as _};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::HeartbeatService;
use crate::tables::states;

#[derive(Default)]
pub(super) struct Watcher {
    watches: Mutex<Watches>,
    changes: Arc<ChangedPaths>,
}

#[derive(Default)]
struct Watches {
    os_watcher: Option<RecommendedWatcher>,
    /// The workspace of each watched agents directory.
    workspaces: HashMap<PathBuf, PathBuf>,
}

/// The paths that have changed since they were last taken.
#[derive(Default)]
struct ChangedPaths {
    paths: Mutex<HashSet<PathBuf>>,
    changed: Notify,
}

impl Watcher {
    /// Watches the agents directory of `workspace`, unless it is watched already.
    pub fn watch_workspace(&self, home: &Home, workspace: &Path) {
        let Watches { os_watcher, workspaces } = &mut *self.watches.lock();
        // Skip symlinks, which could lead to a tree of any size.
        if let (Some(os_watcher), Some(agents)) =
            (os_watcher, AgentScope::Workspace.agents_directory(home, workspace))
            && !workspaces.contains_key(&agents)
            && agents.canonicalize().is_ok_and(|real| real == agents)
        {
            match os_watcher.watch(&agents, RecursiveMode::Recursive) {
                Ok(()) => drop(workspaces.insert(agents, workspace.to_owned())),
                Err(error) => tracing::warn!("cannot watch {}: {error}", agents.display()),
            }
        }
    }

    fn start_watching(&self, home: &Home, config: &Path) -> Result<()> {
        let (changes, agents_directory) = (self.changes.clone(), home.create_agents_directory()?);
        let handle_event = move |event: notify::Result<notify::Event>| {
            let paths = event.ok().filter(|event| !event.need_rescan()).map(|event| event.paths);
            changes.paths.lock().extend(paths.unwrap_or_else(|| vec![agents_directory.clone()]));
            changes.changed.notify_one();
        };
        // The database is in the config's directory. It is written constantly but never closed, so
        // watch for closes.
        let closed = if cfg!(target_os = "linux") {
            EventKindMask::ACCESS_CLOSE
        } else {
            EventKindMask::MODIFY_DATA
        };
        let kinds =
            closed | EventKindMask::CREATE | EventKindMask::REMOVE | EventKindMask::MODIFY_NAME;
        let options = notify::Config::default().with_event_kinds(kinds).with_follow_symlinks(false);
        let watch = || {
            let mut os_watcher = RecommendedWatcher::new(handle_event, options)?;
            os_watcher.watch(&home.agents_directory(), RecursiveMode::Recursive)?;
            for directory in [Some(home.path()), config.parent()].into_iter().flatten() {
                os_watcher.watch(directory, RecursiveMode::NonRecursive)?;
            }
            notify::Result::Ok(os_watcher)
        };
        self.watches.lock().os_watcher = Some(watch().context("watch the home")?);
        Ok(())
    }

    /// Unregisters and returns the workspace whose agents directory contains `path`. That directory
    /// and its watch may be gone, so the next cycle registers the watch again.
    fn unregister_workspace(&self, path: &Path) -> Option<PathBuf> {
        let workspaces = &mut self.watches.lock().workspaces;
        path.ancestors().find_map(|directory| workspaces.remove(directory))
    }
}

pub(super) async fn watch_files(service: &HeartbeatService) -> Infallible {
    let (watcher, home) = (&service.watcher, &service.runtime.home);
    let config = home.config_path().canonicalize().unwrap_or_else(|_| home.config_path());
    watcher.start_watching(home, &config).unwrap_or_else(|error| tracing::error!("{error}"));
    let mut settings = service.runtime.load_config().heartbeat;
    // Any file may have changed while no daemon ran.
    let mut paths = HashSet::from([home.agents_directory()]);
    loop {
        for path in paths {
            let agent = path.strip_prefix(home.agents_directory()).map(|rest| rest.iter().next());
            let result = if let Ok(Some(agent)) = agent {
                let agent = agent.to_string_lossy().into_owned();
                service.reschedule_sessions(move |db| states::mark_agent_dirty(db, &agent)).await
            } else if let Some(workspace) = watcher.unregister_workspace(&path) {
                service
                    .reschedule_sessions(move |db| states::mark_workspace_dirty(db, &workspace))
                    .await
            } else if agent.is_ok() || [&config, &home.config_path()].contains(&&path) {
                // A command pattern that is no longer allowed must be revoked during the current
                // turn.
                service.runtime.notify_settings_changed();
                let before =
                    std::mem::replace(&mut settings, service.runtime.load_config().heartbeat);
                if agent.is_err() && before == settings {
                    continue;
                }
                // A shorter retention requires a cycle even if no session is due.
                service.reschedule_sessions(|db| states::mark_all_dirty(db).map(|_| true)).await
            } else {
                continue;
            };
            result.unwrap_or_else(|error| tracing::error!("cannot reschedule wakes: {error}"));
        }
        watcher.changes.changed.notified().await;
        paths = std::mem::take(&mut *watcher.changes.paths.lock());
    }
}
