//! A source, a root and a home directory in one temporary directory, which `@` abbreviates.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;

use midwatch_api::ops::Environment;
use midwatch_setup::{Checkout, SetupPlan};
use tempfile::TempDir;

pub struct Fixture {
    pub checkout: Checkout,
    pub environment: Environment,
    top: String,
    _directory: TempDir,
}

impl Fixture {
    pub fn new() -> Self {
        Self::with_layout("source", "root")
    }

    pub fn with_layout(source: &str, root: &str) -> Self {
        let directory = TempDir::new().unwrap();
        let top = directory.path().canonicalize().unwrap();
        let (source, root) = (top.join(source), top.join(root));
        fs::create_dir_all(&source).unwrap();
        fs::create_dir_all(&root).unwrap();
        let mut fixture = Self {
            checkout: Checkout { source, root, prefix: PathBuf::new(), is_confined: false },
            environment: Environment::default(),
            top: top.display().to_string(),
            _directory: directory,
        };
        fixture.set_variable("HOME", "@/home");
        fixture.set_variable("PATH", "@/bin");
        fixture
    }

    pub fn expand_text(&self, text: &str) -> String {
        text.replace('@', &self.top)
    }

    pub fn get_path(&self, relative: &str) -> PathBuf {
        PathBuf::from(&self.top).join(relative)
    }

    pub fn set_variable(&mut self, name: &str, value: &str) {
        self.environment.0.insert(name.into(), self.expand_text(value));
    }

    pub fn write_file(&self, relative: &str, text: &str) {
        fs::write(self.create_parent(relative), self.expand_text(text)).unwrap();
    }

    /// Writes a file to both the source and the root.
    pub fn write_tracked_file(&self, relative: &str, text: &str) {
        for top in [&self.checkout.source, &self.checkout.root] {
            self.write_file(top.join(relative).to_str().unwrap(), text);
        }
    }

    pub fn write_executable(&self, relative: &str, text: &str) {
        self.write_file(relative, text);
        fs::set_permissions(self.get_path(relative), fs::Permissions::from_mode(0o755)).unwrap();
    }

    pub fn create_symlink(&self, relative: &str, target: &str) {
        symlink(self.expand_text(target), self.create_parent(relative)).unwrap();
    }

    pub fn read_file(&self, relative: &str) -> String {
        fs::read_to_string(self.get_path(relative)).unwrap().replace(&self.top, "@")
    }

    pub fn has_file(&self, relative: &str) -> bool {
        self.get_path(relative).exists()
    }

    pub fn prepare_checkout(&self) -> SetupPlan {
        self.checkout.prepare(&self.environment, None).unwrap()
    }

    /// Prepares the checkout, and returns the scripts of the plan.
    pub fn list_scripts(&self) -> Vec<String> {
        let commands = self.prepare_checkout().commands;
        commands.iter().map(|command| command.script.replace(&self.top, "@")).collect()
    }

    /// Returns the redirected value of the variable `name`, or an empty string.
    pub fn get_redirected(&self, name: &str) -> String {
        let redirected = self.checkout.redirect_environment(&self.environment);
        redirected.get(name).unwrap_or_default().replace(&self.top, "@")
    }

    fn create_parent(&self, relative: &str) -> PathBuf {
        let path = self.get_path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }
}
