//! The stored form of an environment, and what can be restored from it. This module does no I/O.

use std::collections::BTreeMap;

use midwatch_api::ops::Environment;
use midwatch_api::{Code, Error, Result};
use midwatch_auth::DaemonKey;
use midwatch_redact::is_sensitive_variable;
use serde::{Deserialize, Serialize};

/// The prefixes of the variables that belong to one login or terminal, and are void after a reboot.
const TRANSIENT_PREFIXES: [&str; 19] = [
    "ATUIN_",
    "DBUS_SESSION_",
    "DIRENV_",
    "GHOSTTY_",
    "HYPRLAND_",
    "ITERM_",
    "KITTY_",
    "P9K_",
    "POSH_",
    "SSH_AGENT_PID",
    "SSH_AUTH_SOCK",
    "STARSHIP_",
    "TERM_SESSION_",
    "TMUX",
    "VSCODE_",
    "WEZTERM_",
    "XAUTHORITY",
    "_P9K_",
    "__MISE_",
];

/// The variables that a shell changes by itself.
const SHELL_VARIABLES: [&str; 4] = ["OLDPWD", "PWD", "SHLVL", "_"];

/// Enough to tell two values apart, and too few to identify a random one.
const FINGERPRINT_DIGITS: usize = 8;

/// A keyed digest of a variable's name and value.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Fingerprint(String);

impl Fingerprint {
    pub fn compute(key: &DaemonKey, name: &str, value: &str) -> Self {
        let mut digest = key.derive_token(format_args!("variable {name}={value}")).compute_digest();
        digest.truncate(FINGERPRINT_DIGITS);
        Self(digest)
    }
}

/// What is stored of an environment as plain text.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Manifest {
    /// The variables that are neither secret nor transient.
    pub variables: Environment,
    /// The other variables, whose values are stored only encrypted.
    pub withheld: BTreeMap<String, Fingerprint>,
}

/// The content of an environment's file.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Record {
    pub manifest: Manifest,
    /// The withheld variables, encrypted. `None` if there are none.
    pub ciphertext: Option<String>,
}

impl Manifest {
    /// Returns the manifest of `environment`, and the variables that it withholds.
    pub fn split(environment: &Environment, key: &DaemonKey) -> (Self, Environment) {
        let (secrets, variables): (BTreeMap<_, _>, _) = (environment.0.clone().into_iter())
            .partition(|(name, value)| is_transient(name) || is_sensitive_variable(name, value));
        let withheld = secrets
            .iter()
            .map(|(name, value)| (name.clone(), Fingerprint::compute(key, name, value)));
        (
            Self { variables: Environment(variables), withheld: withheld.collect() },
            Environment(secrets),
        )
    }

    /// Restores the environment without its ciphertext. `find_value` looks up the value that has a
    /// fingerprint, and transient variables are taken from `current`.
    pub fn restore(
        &self,
        current: &Environment,
        mut find_value: impl FnMut(&Fingerprint) -> Option<String>,
    ) -> RestoredEnvironment {
        let (mut available, mut missing) = (self.variables.clone(), Vec::new());
        for (name, fingerprint) in &self.withheld {
            let is_transient = is_transient(name);
            match if is_transient {
                current.get(name).map(str::to_owned)
            } else {
                find_value(fingerprint)
            } {
                Some(value) => _ = available.0.insert(name.clone(), value),
                None => missing.extend((!is_transient).then(|| name.clone())),
            }
        }
        RestoredEnvironment { available, missing }
    }
}

fn is_transient(name: &str) -> bool {
    TRANSIENT_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// A stored environment, which may have lost its secrets in a reboot.
#[derive(Debug, Clone, Default)]
pub struct RestoredEnvironment {
    /// The variables whose values are known.
    pub available: Environment,
    /// The names of the others.
    pub missing: Vec<String>,
}

impl RestoredEnvironment {
    /// Takes the missing variables that `caller` has, whatever their values are.
    pub fn fill_from(&mut self, caller: &Environment) {
        self.missing.retain(|name| {
            let value = caller.get(name).map(|value| (name.clone(), value.to_owned()));
            let is_missing = value.is_none();
            self.available.0.extend(value);
            is_missing
        });
    }

    /// Returns the environment. Fails with the names of the missing variables, if there are any.
    pub fn require_complete(self) -> Result<Environment> {
        if self.missing.is_empty() { Ok(self.available) } else { Err(self.create_error()) }
    }

    fn create_error(&self) -> Error {
        let names = self.missing.join(", ");
        Code::SetupFailed
            .with_message(format!(
                "its environment lacks {names}, because secrets do not survive a reboot"
            ))
            .hint("Run `midwatch daemon restart` in a shell that has the same values.")
    }
}

/// Returns the names of the variables that differ between `old` and `new`, except those that differ
/// between any two shells.
pub fn list_changed_variables(old: &Environment, new: &Environment) -> Vec<String> {
    let removed = old.0.keys().filter(|name| !new.0.contains_key(*name));
    let changed = new.0.keys().filter(|name| old.get(name) != new.get(name));
    let is_significant =
        |name: &&String| !is_transient(name) && !SHELL_VARIABLES.contains(&name.as_str());
    removed.chain(changed).filter(is_significant).cloned().collect()
}
