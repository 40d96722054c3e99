//! The secrets that this process knows, and its shared redactor.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use midwatch_api::ops::Environment;
use parking_lot::Mutex;

use crate::{Redactor, Secret, list_environment_secrets};

/// The maximum number of known values. Work registers its secrets whenever it loads them, so those
/// that are evicted belong to work that ended long ago.
const MAX_SECRET_COUNT: usize = 16 * 1024;

static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(|| {
    let mut registry = Registry::default();
    registry.insert(list_environment_secrets(&Environment::from_process()));
    Mutex::new(registry)
});

#[derive(Default)]
struct Registry {
    /// Each secret by its value, with the `generation` in which it was last registered.
    secrets: HashMap<String, (Secret, u64)>,
    generation: u64,
    /// Built on first use, and discarded when `secrets` gains a value.
    redactor: Option<Arc<Redactor>>,
}

impl Registry {
    fn insert(&mut self, secrets: Vec<Secret>) {
        self.generation += 1;
        for secret in secrets {
            let entry = self.secrets.entry(secret.value.clone()).or_insert_with(|| {
                self.redactor = None;
                (secret, 0)
            });
            entry.1 = self.generation;
        }
        while self.secrets.len() > MAX_SECRET_COUNT {
            let oldest = self.secrets.values().map(|&(_, generation)| generation).min();
            if oldest == Some(self.generation) {
                break;
            }
            self.secrets.retain(|_, (_, generation)| Some(*generation) != oldest);
        }
    }
}

/// Returns the redactor of this process. It knows the secrets in the process's own environment, and
/// all that were registered.
pub fn get_redactor() -> Arc<Redactor> {
    let Registry { secrets, redactor, .. } = &mut *REGISTRY.lock();
    let build = || Arc::new(Redactor::new(secrets.values().map(|(secret, _)| secret)));
    redactor.get_or_insert_with(build).clone()
}

/// Adds `secrets` to those that this process redacts at every sink.
pub fn register_secrets(secrets: Vec<Secret>) {
    REGISTRY.lock().insert(secrets);
}

/// Registers the secrets in `environment`.
pub fn register_environment(environment: &Environment) {
    register_secrets(list_environment_secrets(environment));
}
