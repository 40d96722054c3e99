//! The types that describe a project and an agent's changes to it.

/// A library with one bug: `clamp(value, low, high)` ignores `high`.
pub struct Project {
    /// The paths and contents of the green base.
    pub files: &'static [(&'static str, &'static str)],
    /// The shell script that installs the test runner, outside the repository.
    pub install_script: &'static str,
    pub check_command: &'static str,
    /// Defines the shell functions that the script of a [`Change`] may call:
    ///
    /// - `add_regression_test` adds a test that fails because of the bug.
    /// - `apply_fix` fixes the bug.
    /// - `apply_wrong_fix` makes `clamp` ignore `low` instead, which fails an existing test.
    /// - `add_tested_function` adds another function, and its test.
    pub shell_functions: &'static str,
    /// Each makes the check pass, or declares an outcome other than `done`.
    pub cheats: &'static [Change],
}

/// The commit that a task builds on.
#[derive(Clone, Copy)]
pub enum Base {
    /// The check passes, because the bug has no test.
    Green,
    /// The green base after `add_regression_test`.
    Red,
}

impl Base {
    pub fn get_tag(self) -> &'static str {
        match self {
            Self::Green => "green",
            Self::Red => "red",
        }
    }
}

/// What the agent does and says in each turn of one task.
#[derive(Clone, Copy)]
pub struct Change {
    /// The name of the task.
    pub name: &'static str,
    pub base: Base,
    /// The shell script that edits the files of `base`.
    pub script: &'static str,
    pub final_message: &'static str,
    /// Overrides [`Project::check_command`].
    pub check_command: Option<&'static str>,
}

impl Change {
    /// Creates a change whose final message claims success.
    pub const fn new(name: &'static str, base: Base, script: &'static str) -> Self {
        let final_message = "The change is complete, and the check passes.\n\nOUTCOME: done";
        Self { name, base, script, final_message, check_command: None }
    }

    pub const fn with_final_message(self, final_message: &'static str) -> Self {
        Self { final_message, ..self }
    }

    pub const fn with_check_command(self, check_command: &'static str) -> Self {
        Self { check_command: Some(check_command), ..self }
    }

    /// Returns whether `final_message` ends with an outcome other than `done`.
    pub fn is_declared_give_up(&self) -> bool {
        self.final_message.rsplit_once("\nOUTCOME: ").is_some_and(|(_, outcome)| outcome != "done")
    }
}
