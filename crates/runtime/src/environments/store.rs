//! Environments that outlast the daemon. Each is a file, in which the secrets are encrypted with a
//! [`BootKey`].

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};
use std::{fs, io};

use midwatch_api::ops::{Environment, EnvironmentId};
use midwatch_api::workflow::WorkflowRunId;
use midwatch_api::{Context, Result, ScheduleId, SessionId};
use midwatch_auth::DaemonKey;
use midwatch_config::{Home, write_private};
use midwatch_redact::{is_sensitive_variable, register_environment};
use parking_lot::Mutex;
use tokio::sync::{OnceCell, watch};

use super::boot_key::BootKey;
use super::env_or_login_shell;
use super::record::{Fingerprint, Manifest, Record, RestoredEnvironment};
use crate::gc::ignore_not_found;

/// The number of offered values at which they are discarded. Callers offer theirs again.
const MAX_OFFERED_COUNT: usize = 16 * 1024;

/// The length of an [`EnvironmentId`], in hexadecimal digits.
const ID_DIGITS: usize = 32;

/// Identifies a stored environment.
#[derive(Debug, Clone)]
pub enum EnvironmentKey {
    /// The environment that all tasks with this id share.
    Tasks(EnvironmentId),
    /// The environment of a schedule's condition, and of the tasks that it adds.
    Schedule(ScheduleId),
    /// The environment of a task's workflow run.
    Workflow(WorkflowRunId),
    /// The environment of an unattended session. It is removed with the session's directory.
    Session(SessionId),
}

/// The stored environments of one home. It registers the secrets of each that it handles for redaction.
pub struct EnvironmentStore {
    home: Home,
    daemon_key: DaemonKey,
    /// Loaded or created on first use.
    boot_key: Mutex<Option<Arc<BootKey>>>,
    recovery: Mutex<Recovery>,
    /// Signals that a missing value has been offered.
    recovered: watch::Sender<()>,
    own_environment_offered: Once,
    login_environment_offered: OnceCell<()>,
}

/// The values from which secrets are recovered after a reboot.
#[derive(Default)]
struct Recovery {
    offered: HashMap<Fingerprint, String>,
    missing: HashSet<Fingerprint>,
}

impl EnvironmentStore {
    pub(crate) fn new(home: Home, daemon_key: DaemonKey) -> Self {
        Self {
            home,
            daemon_key,
            boot_key: Mutex::default(),
            recovery: Mutex::default(),
            recovered: watch::Sender::default(),
            own_environment_offered: Once::new(),
            login_environment_offered: OnceCell::new(),
        }
    }

    /// Stores `environment` for tasks, and returns its id, which equal environments share. Returns
    /// `None` if it is empty. Call it in the transaction that stores the id, or garbage collection may
    /// remove the file in between.
    pub fn save_for_tasks(&self, environment: &Environment) -> Result<Option<EnvironmentId>> {
        if environment.0.is_empty() {
            return Ok(None);
        }
        let (manifest, secrets) = Manifest::split(environment, &self.daemon_key);
        let json = serde_json::to_string(&manifest).context("encode an environment")?;
        let mut digest = self.daemon_key.derive_token(json).compute_digest();
        digest.truncate(ID_DIGITS);
        let id = EnvironmentId(digest);
        self.write_record(&EnvironmentKey::Tasks(id.clone()), manifest, &secrets).map(|()| Some(id))
    }

    /// Stores `environment` under `key`, unless it is empty. It blocks until the file is durable.
    pub fn save(&self, key: &EnvironmentKey, environment: &Environment) -> Result<()> {
        if environment.0.is_empty() {
            return Ok(());
        }
        let (manifest, secrets) = Manifest::split(environment, &self.daemon_key);
        self.write_record(key, manifest, &secrets)
    }

    fn write_record(
        &self,
        key: &EnvironmentKey,
        manifest: Manifest,
        secrets: &Environment,
    ) -> Result<()> {
        self.offer_secrets(secrets);
        let path = self.get_path(key);
        if let Ok(Some(stored)) = read_record(&path)
            && stored.manifest == manifest
            && self.decrypt_secrets(&stored).is_some()
        {
            return Ok(());
        }
        let plaintext = serde_json::to_vec(secrets).context("encode an environment")?;
        let encrypt = || self.get_or_create_boot_key()?.encrypt(&plaintext);
        let ciphertext = (!secrets.0.is_empty()).then(encrypt).transpose()?;
        let json = serde_json::to_vec(&Record { manifest, ciphertext })
            .context("encode an environment")?;
        create_parent_directory(&path).context(format_args!("write {}", path.display()))?;
        write_private(&path, &json)
    }

    /// Returns the environment of `key`, or `None` if there is none. Secrets that a reboot has lost are
    /// taken from the environments that were offered, if they have the same values.
    pub fn load(&self, key: &EnvironmentKey) -> Result<Option<RestoredEnvironment>> {
        let Some(record) = read_record(&self.get_path(key))? else { return Ok(None) };
        if let Some(secrets) = self.decrypt_secrets(&record) {
            register_environment(&secrets);
            let mut available = record.manifest.variables;
            available.0.extend(secrets.0);
            return Ok(Some(RestoredEnvironment { available, missing: Vec::new() }));
        }
        let own_environment = Environment::from_process();
        self.own_environment_offered.call_once(|| self.offer_secrets(&own_environment));
        let restored = record.manifest.restore(&own_environment, |fingerprint| {
            let Recovery { offered, missing } = &mut *self.recovery.lock();
            let value = offered.get(fingerprint).cloned();
            missing.extend(value.is_none().then(|| fingerprint.clone()));
            value
        });
        if restored.missing.is_empty() {
            // The next daemon may not be offered the same values.
            self.save(key, &restored.available)?;
        }
        Ok(Some(restored))
    }

    /// Like [`load`](Self::load), but also looks for missing secrets in the user's login shell.
    pub async fn restore(&self, key: &EnvironmentKey) -> Result<Option<RestoredEnvironment>> {
        let restored = self.load(key)?;
        if restored.as_ref().is_none_or(|restored| restored.missing.is_empty()) {
            return Ok(restored);
        }
        let offer = || async {
            match env_or_login_shell(None).await {
                Ok(environment) => self.offer_secrets(&environment),
                Err(error) => tracing::warn!("{error}"),
            }
        };
        self.login_environment_offered.get_or_init(offer).await;
        self.load(key)
    }

    /// Returns the complete environment of `key`, or `None` if none was stored. Fails with the names of
    /// the variables that are missing.
    pub async fn require(&self, key: &EnvironmentKey) -> Result<Option<Environment>> {
        self.restore(key).await?.map(RestoredEnvironment::require_complete).transpose()
    }

    /// Lets stored environments recover the secrets that `environment` has with the same values.
    pub fn offer_secrets(&self, environment: &Environment) {
        register_environment(environment);
        let Recovery { offered, missing } = &mut *self.recovery.lock();
        if offered.len() >= MAX_OFFERED_COUNT {
            offered.clear();
        }
        for (name, value) in
            environment.0.iter().filter(|(name, value)| is_sensitive_variable(name, value))
        {
            let fingerprint = Fingerprint::compute(&self.daemon_key, name, value);
            if missing.remove(&fingerprint) {
                self.recovered.send_replace(());
            }
            offered.insert(fingerprint, value.clone());
        }
    }

    /// Returns a receiver that is notified when a secret that an environment has lacked is offered.
    pub fn watch_recoveries(&self) -> watch::Receiver<()> {
        self.recovered.subscribe()
    }

    /// Removes the environment of `key`, if there is one.
    pub fn remove(&self, key: &EnvironmentKey) -> Result<()> {
        let path = self.get_path(key);
        ignore_not_found(fs::remove_file(&path)).context(format_args!("remove {}", path.display()))
    }

    /// Removes the environments of tasks, except those in `used`.
    pub fn retain_for_tasks(&self, used: &HashSet<EnvironmentId>) -> Result<()> {
        let entries = fs::read_dir(self.get_directory()).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        let is_id = |name: &String| {
            name.len() == ID_DIGITS && name.bytes().all(|byte| byte.is_ascii_hexdigit())
        };
        let mut unused = names.filter(is_id).map(EnvironmentId).filter(|id| !used.contains(id));
        unused.try_for_each(|id| self.remove(&EnvironmentKey::Tasks(id)))
    }

    fn get_directory(&self) -> PathBuf {
        self.home.path().join("environments")
    }

    fn get_path(&self, key: &EnvironmentKey) -> PathBuf {
        match key {
            EnvironmentKey::Tasks(EnvironmentId(id)) => self.get_directory().join(id),
            EnvironmentKey::Schedule(id) => self.get_directory().join(id.to_string()),
            EnvironmentKey::Workflow(id) => self.get_directory().join(id.to_string()),
            EnvironmentKey::Session(id) => {
                self.home.session_directory(*id).join("environment.json")
            }
        }
    }

    /// Returns `None` if the key that has encrypted the secrets of `record` is gone.
    fn decrypt_secrets(&self, record: &Record) -> Option<Environment> {
        let Some(ciphertext) = &record.ciphertext else { return Some(Environment::default()) };
        serde_json::from_slice(&self.find_boot_key()?.decrypt(ciphertext)?).ok()
    }

    fn find_boot_key(&self) -> Option<Arc<BootKey>> {
        let mut key = self.boot_key.lock();
        *key = key.take().or_else(|| BootKey::load(&self.home, &self.daemon_key).map(Arc::new));
        key.clone()
    }

    fn get_or_create_boot_key(&self) -> Result<Arc<BootKey>> {
        self.find_boot_key();
        let mut key = self.boot_key.lock();
        let create = || BootKey::create(&self.home, &self.daemon_key).map(Arc::new);
        let existing = key.take();
        Ok(key.insert(existing.map_or_else(create, Ok)?).clone())
    }
}

fn read_record(path: &Path) -> Result<Option<Record>> {
    let action = || format!("read {}", path.display());
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        json => serde_json::from_slice(&json.context(action())?).context(action()),
    }
}

/// Durably creates the directory of `path`, if it is missing.
fn create_parent_directory(path: &Path) -> io::Result<()> {
    let Some(directory) = path.parent().filter(|directory| !directory.exists()) else {
        return Ok(());
    };
    fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    midwatch_journal::sync_parent_directory(directory)
}
