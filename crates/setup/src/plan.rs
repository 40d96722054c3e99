//! The commands that complete a setup, and what the user is told about it.

use std::path::{Path, PathBuf};

/// What remains to be run after [`Checkout::prepare`](crate::Checkout::prepare).
#[derive(Debug, Default)]
pub struct SetupPlan {
    /// The commands, in order. The setup has failed if one of them fails.
    pub commands: Vec<SetupCommand>,
    /// One short line for the user per choice, such as "`npm ci`, from package-lock.json".
    pub descriptions: Vec<String>,
}

/// A script to run under `/bin/sh -c`, in the redirected environment.
#[derive(Debug)]
pub struct SetupCommand {
    /// The absolute working directory.
    pub directory: PathBuf,
    /// The script.
    pub script: String,
}

impl SetupPlan {
    pub(crate) fn add_command(&mut self, directory: &Path, script: &str, description: &str) {
        // Collecting the components drops the trailing slash that joining an empty path leaves.
        let directory = directory.components().collect();
        self.commands.push(SetupCommand { directory, script: script.to_owned() });
        self.add_description(description);
    }

    /// Adds an install that the user never ran, so that the check may not need it. Its failure does
    /// not fail the setup.
    pub(crate) fn add_optional_command(
        &mut self,
        directory: &Path,
        script: &str,
        description: &str,
    ) {
        let script = format!("{script} || echo 'The optional install failed; continuing.' >&2");
        self.add_command(directory, &script, &format!("{description} (optional)"));
    }

    pub(crate) fn add_description(&mut self, description: &str) {
        // A description may quote the root's files.
        self.descriptions.push(description.replace(char::is_control, " "));
    }
}
