//! Changing `config.toml` without disturbing the user's comments and layout.

use std::fs::File;
use std::path::Path;

use midwatch_api::{Code, Context, Error, Result};
use toml_edit::{
    Array, ArrayOfTables, DocumentMut, InlineTable, Item, Table, TableLike, Value, value,
};

use crate::{Config, Home, TextFile, write_private};

/// An editor of `config.toml`. It holds an exclusive lock until it is saved or dropped.
#[derive(Debug)]
pub struct ConfigEditor {
    _lock: File,
    file: TextFile,
    config: Config,
    document: DocumentMut,
}

impl ConfigEditor {
    /// Waits for the config lock, and parses the config. Fails if the config is invalid.
    pub fn open(home: &Home) -> Result<Self> {
        let lock = File::create(home.runtime_directory().join("config.lock"))
            .context("lock the config")?;
        lock.lock().context("lock the config")?;
        let file = Config::read_file(home)?;
        let config = file.parse_toml()?;
        let document = file.text.parse().map_err(|cause| file.error_at_line(1, cause))?;
        Ok(Self { _lock: lock, file, config, document })
    }

    /// Sets the top-level `default_agent`.
    pub fn set_default_agent(&mut self, agent: &str) {
        self.document["default_agent"] = value(agent);
    }

    /// Sets `verify` in the table of `workspace`.
    pub fn set_verify(&mut self, workspace: &Path, command: &str) -> Result<()> {
        self.ensure_workspace_table(workspace)?.insert("verify", value(command));
        Ok(())
    }

    /// Sets `setup` in the table of `workspace`.
    pub fn set_setup(&mut self, workspace: &Path, command: &str) -> Result<()> {
        self.ensure_workspace_table(workspace)?.insert("setup", value(command));
        Ok(())
    }

    /// Adds the command `pattern` to the `allow` list of `workspace`, unless it is listed.
    pub fn add_allowed_command(&mut self, workspace: &Path, pattern: &str) -> Result<()> {
        let patterns =
            self.ensure_workspace_table(workspace)?.entry("allow").or_insert(value(Array::new()));
        let patterns = patterns.as_array_mut().ok_or_else(invalid_structure_error)?;
        if patterns.iter().all(|known| known.as_str() != Some(pattern)) {
            patterns.push(pattern);
        }
        Ok(())
    }

    /// Adds a hook on `inbox.added`, unless a hook already runs `command`.
    pub fn add_inbox_hook(&mut self, command: &str) {
        if self.config.hooks.iter().any(|hook| hook.run == command) {
            return;
        }
        let hook = InlineTable::from_iter([("on", "inbox.added"), ("run", command)]);
        match self.document.entry("hooks").or_insert(ArrayOfTables::new().into()) {
            Item::Value(Value::Array(hooks)) => hooks.push(hook),
            Item::ArrayOfTables(hooks) => hooks.push(hook.into_table()),
            // Unreachable: `open` validated the config, in which `hooks` must be an array.
            _ => {}
        }
    }

    /// Atomically writes the edited config, and releases the lock.
    pub fn save(self) -> Result<()> {
        write_private(&self.file.path, self.document.to_string().as_bytes())
    }

    fn ensure_workspace_table(&mut self, root: &Path) -> Result<&mut dyn TableLike> {
        let key = self.config.get_workspace_key(root);
        ensure_subtable(ensure_subtable(self.document.as_table_mut(), "workspaces")?, &key)
    }
}

fn ensure_subtable<'a>(table: &'a mut dyn TableLike, key: &str) -> Result<&'a mut dyn TableLike> {
    if !table.contains_key(key) {
        let mut new_table = Table::new();
        new_table.set_implicit(true);
        table.insert(key, new_table.into());
    }
    table.get_mut(key).and_then(Item::as_table_like_mut).ok_or_else(invalid_structure_error)
}

fn invalid_structure_error() -> Error {
    Code::InvalidConfig.with_message("the config's workspaces are not tables")
}
