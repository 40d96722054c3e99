//! `midwatch __confine CONFINEMENT PROGRAM ARGUMENTS…` confines itself, and then executes the
//! program.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use midwatch_process::find_own_executable;
use serde::{Deserialize, Serialize};

use crate::namespaces::{Mount, PerNamespace};
use crate::{PathRules, platform};

/// The hidden subcommand that runs a program in a sandbox.
pub const SUBCOMMAND: &str = "__confine";

/// What the subcommand enforces. It is passed as an argument, so it contains no secret.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Confinement {
    #[serde(flatten)]
    pub paths: PathRules,
    /// The variables to set or, with `None`, to remove. They override whatever the caller sets.
    #[serde(default)]
    pub variables: BTreeMap<String, Option<String>>,
    /// The files of the namespaces to join, if the sandbox has any.
    pub namespaces: Option<PerNamespace<PathBuf>>,
    /// The mounts that only this command sees.
    #[serde(default)]
    pub bind_mounts: Vec<Mount>,
}

impl Confinement {
    /// Returns a command that runs `program` under this confinement.
    pub fn build_command(&self, program: impl AsRef<OsStr>) -> io::Result<Command> {
        let mut command = Command::new(find_own_executable()?);
        command.arg(SUBCOMMAND).arg(serde_json::to_string(self)?).arg(program);
        Ok(command)
    }
}

/// Runs the subcommand, given the `arguments` after [`SUBCOMMAND`]. It returns only on failure.
pub fn main(mut arguments: impl Iterator<Item = OsString>) -> io::Result<Infallible> {
    let (Some(confinement), Some(program)) = (arguments.next(), arguments.next()) else {
        return Err(io::Error::other("a sandbox needs rules and a program"));
    };
    let confinement: Confinement = serde_json::from_slice(confinement.as_encoded_bytes())?;
    platform::enforce_confinement(&confinement)?;
    let mut command = Command::new(program);
    for (name, value) in confinement.variables {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    Err(command.args(arguments).exec())
}
