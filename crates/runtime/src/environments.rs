//! The environment variables that work starts with: the caller's, or a login shell's if the caller
//! sent none. Those of tasks are stored, and the others are kept only in memory.

mod boot_key;
mod record;
mod store;

use std::collections::{HashMap, HashSet};
use std::env;
use std::hash::Hash;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use midwatch_api::ops::Environment;
use midwatch_api::workflow::WorkflowRunId;
use midwatch_api::{Context, Result, SessionId};
use midwatch_redact::register_environment;
use parking_lot::Mutex;
use tokio::process::Command;
use tokio::sync::OnceCell;

pub use self::record::{RestoredEnvironment, list_changed_variables};
pub use self::store::{EnvironmentKey, EnvironmentStore};
use crate::{Runtime, run_blocking};

const LOGIN_SHELL_TIMEOUT: Duration = Duration::from_secs(20);

/// The variables that the login shell inherits. The rest of the daemon's environment came from the
/// caller that started the daemon, and must not reach other work.
const LOGIN_VARIABLES: [&str; 7] = ["HOME", "USER", "LOGNAME", "SHELL", "PATH", "LANG", "TMPDIR"];

type Variable = Arc<(String, String)>;

/// The work for which a caller's environment is retained in memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum EnvironmentOwner {
    /// The wakes of a session.
    Wakes(SessionId),
    /// A session that has tools, and the children that it spawns.
    Delegation(SessionId),
}

/// An in-memory map of environments.
pub struct Environments<K>(Mutex<InternedEnvironments<K>>);

/// Variables are interned, because one user's environments differ in only a few of them.
struct InternedEnvironments<K> {
    by_key: HashMap<K, Arc<Vec<Variable>>>,
    variables: HashSet<Variable>,
}

impl<K> Default for Environments<K> {
    fn default() -> Self {
        Self(Mutex::new(InternedEnvironments { by_key: HashMap::new(), variables: HashSet::new() }))
    }
}

impl<K: Copy + Eq + Hash> Environments<K> {
    /// Stores `environment` under each of `keys`. An empty `environment` means that the caller sent
    /// none, and replaces nothing.
    pub fn insert(&self, keys: impl IntoIterator<Item = K>, environment: &Environment) {
        if environment.0.is_empty() {
            return;
        }
        let mut interned = self.0.lock();
        let shared =
            Arc::new(environment.0.clone().into_iter().map(|pair| interned.intern(pair)).collect());
        for key in keys {
            let replaced = interned.by_key.insert(key, Arc::clone(&shared));
            interned.release(replaced);
        }
        interned.release(Some(shared));
    }

    /// Replaces the environment of `key`, if it has one. A later prompt may bring a new API key or
    /// `PATH`.
    pub fn replace_existing(&self, key: K, environment: &Environment) {
        if self.0.lock().by_key.contains_key(&key) {
            self.insert([key], environment);
        }
    }

    /// Returns a copy of the environment of `key`.
    pub fn get(&self, key: K) -> Option<Environment> {
        let interned = self.0.lock();
        Some(Environment(
            interned.by_key.get(&key)?.iter().map(|variable| (**variable).clone()).collect(),
        ))
    }

    /// Removes the environment of `key`, and frees the variables that no other environment uses.
    pub fn remove(&self, key: K) {
        let mut interned = self.0.lock();
        let removed = interned.by_key.remove(&key);
        interned.release(removed);
    }
}

impl<K> InternedEnvironments<K> {
    fn intern(&mut self, pair: (String, String)) -> Variable {
        let variable = self.variables.get(&pair).cloned().unwrap_or_else(|| Arc::new(pair));
        self.variables.insert(variable.clone());
        variable
    }

    fn release(&mut self, environment: Option<Arc<Vec<Variable>>>) {
        for variable in environment.and_then(Arc::into_inner).unwrap_or_default() {
            // The only other reference is the one in `self.variables`.
            if Arc::strong_count(&variable) == 2 {
                self.variables.remove(&variable);
            }
        }
    }
}

/// The environment of a workflow run, which is loaded on first use if the caller sent none.
#[derive(Clone)]
pub struct RunEnvironment {
    runtime: Arc<Runtime>,
    run: WorkflowRunId,
    loaded: Arc<OnceCell<Environment>>,
}

impl RunEnvironment {
    /// Wraps the caller's environment for `run`. An empty one counts as `None`.
    pub fn new(runtime: Arc<Runtime>, run: WorkflowRunId, provided: Option<Environment>) -> Self {
        let provided = provided.filter(|provided| !provided.0.is_empty());
        provided.as_ref().inspect(|provided| register_environment(provided));
        Self { runtime, run, loaded: Arc::new(OnceCell::new_with(provided)) }
    }

    /// Returns the caller's environment, else the one that is stored for the run, else a login shell's.
    pub async fn get(&self) -> Result<&Environment> {
        let load = || async {
            let key = EnvironmentKey::Workflow(self.run);
            env_or_login_shell(self.runtime.environment_store.require(&key).await?).await
        };
        self.loaded.get_or_try_init(load).await
    }
}

impl Runtime {
    /// Durably stores `environment` under `key`.
    pub async fn save_environment(
        self: &Arc<Self>,
        key: EnvironmentKey,
        environment: Environment,
    ) -> Result<()> {
        let runtime = self.clone();
        run_blocking(move || runtime.environment_store.save(&key, &environment)).await
    }
}

/// Returns `provided`, or a login shell's environment if `provided` is empty or `None`, and registers
/// its secrets for redaction.
pub async fn env_or_login_shell(provided: Option<Environment>) -> Result<Environment> {
    let environment = match provided.filter(|provided| !provided.0.is_empty()) {
        Some(provided) => provided,
        None => read_login_environment().await?,
    };
    register_environment(&environment);
    Ok(environment)
}

async fn read_login_environment() -> Result<Environment> {
    let mut shell = Command::new(env::var_os("SHELL").unwrap_or_else(|| "/bin/sh".into()));
    // The first NUL marks the end of whatever the profile prints.
    shell.args(["-l", "-c", r"printf '\0'; env -0"]).stdin(Stdio::null()).kill_on_drop(true);
    shell
        .env_clear()
        .envs(LOGIN_VARIABLES.iter().filter_map(|name| Some((name, env::var_os(name)?))));
    let output = tokio::time::timeout(LOGIN_SHELL_TIMEOUT, shell.output()).await;
    let output = output.map_err(Into::into).flatten().context("run the login shell")?;
    let pairs = output.stdout.split(|&byte| byte == 0).skip(1);
    let pairs = pairs.filter_map(|pair| str::from_utf8(pair).ok()?.split_once('='));
    Ok(Environment(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_environment(directory: &str) -> Environment {
        Environment([("KEY".into(), "secret".into()), ("PWD".into(), directory.into())].into())
    }

    #[test]
    fn a_variable_is_interned_and_freed_with_its_last_environment() {
        let environments = Environments::default();
        let count_variables = || environments.0.lock().variables.len();
        environments.insert([1, 2], &build_environment("a"));
        environments.insert([3], &build_environment("b"));
        environments.insert([], &build_environment("c"));
        environments.replace_existing(3, &Environment::default());
        assert_eq!(
            (count_variables(), environments.get(3).map(|stored| stored.0)),
            (3, Some(build_environment("b").0))
        );

        environments.replace_existing(3, &build_environment("a"));
        environments.remove(1);
        assert_eq!(
            (count_variables(), environments.get(2).map(|stored| stored.0)),
            (2, Some(build_environment("a").0))
        );
        environments.remove(2);
        environments.remove(3);
        assert_eq!(count_variables(), 0);
    }
}
