//! Where each built-in agent stores its login, its conversations and its settings.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use super::UserPaths;
use crate::BuiltInProvider;

/// The files of one agent.
pub(super) struct AgentState {
    agent: BuiltInProvider,
    /// The paths that may hold a login or a conversation. No other agent may read them.
    pub private_paths: Vec<PathBuf>,
    /// The agent's cache directory, if it has one elsewhere.
    pub cache_directory: Option<PathBuf>,
    /// The paths in another agent's state that this agent reads, and that hold no secret.
    pub shared_paths: Vec<PathBuf>,
}

impl AgentState {
    pub fn locate(agent: BuiltInProvider, user: UserPaths<'_>) -> Self {
        let home = user.get_home_directory();
        let (private_paths, cache_name) = match agent {
            BuiltInProvider::Claude => (
                vec![user.get_directory("CLAUDE_CONFIG_DIR", ".claude"), home.join(".claude.json")],
                Some("claude-cli-nodejs"),
            ),
            BuiltInProvider::Codex => (vec![user.get_directory("CODEX_HOME", ".codex")], None),
            BuiltInProvider::Gemini => {
                (vec![user.get_directory("GEMINI_CLI_HOME", "").join(".gemini")], None)
            }
            BuiltInProvider::OpenCode => {
                let state_directory = user.get_directory("XDG_STATE_HOME", ".local/state");
                let bases =
                    [user.get_config_directory(), user.get_data_directory(), state_directory];
                (bases.map(|base| base.join("opencode")).into(), Some("opencode"))
            }
        };
        let shared_names: &[_] = match agent {
            BuiltInProvider::OpenCode => &[".claude/CLAUDE.md", ".claude/skills"],
            _ => &[],
        };
        Self {
            agent,
            private_paths,
            cache_directory: cache_name.map(|name| user.get_cache_directory().join(name)),
            shared_paths: shared_names.iter().map(|name| home.join(name)).collect(),
        }
    }

    /// Returns the paths of the settings files and the settings directories in the first private
    /// path. They can hold commands or instructions that the agent obeys in every session.
    fn list_settings(&self) -> (Vec<PathBuf>, Vec<PathBuf>) {
        let (files, directories): (&[_], &[_]) = match self.agent {
            BuiltInProvider::Claude => (
                &["CLAUDE.md", "settings.json"],
                &[
                    "agents",
                    "commands",
                    "hooks",
                    "local",
                    "plugins",
                    "rules",
                    "shell-snapshots",
                    "skills",
                ],
            ),
            BuiltInProvider::Codex => (
                &["AGENTS.md", "config.toml", "hooks.json"],
                &["packages", "plugins", "prompts", "rules", "shell_snapshots", "skills"],
            ),
            BuiltInProvider::Gemini => (
                &[".env", "GEMINI.md", "settings.json"],
                &["agents", "commands", "extensions", "policies", "skills"],
            ),
            BuiltInProvider::OpenCode => (&[], &[""]),
        };
        let join_all = |names: &[&str]| {
            let base = self.private_paths.iter().take(1);
            base.flat_map(|base| names.iter().map(|name| base.join(name))).collect()
        };
        (join_all(files), join_all(directories))
    }

    /// Like [`list_settings`](Self::list_settings), but first creates each that is missing, with no
    /// settings in it.
    pub fn create_settings(&self) -> (Vec<PathBuf>, Vec<PathBuf>) {
        let (mut files, mut directories) = self.list_settings();
        directories.retain(|directory| fs::create_dir_all(directory).is_ok());
        files.retain(|path| {
            let is_json = path.extension().is_some_and(|extension| extension == "json");
            let content: &[u8] = if is_json { b"{}\n" } else { b"" };
            File::create_new(path).and_then(|mut file| file.write_all(content)).is_ok()
                || path.exists()
        });
        (files, directories)
    }

    /// Returns the files that can name a custom base URL.
    pub fn list_endpoint_files(&self) -> impl Iterator<Item = PathBuf> {
        let names: &[_] = match self.agent {
            BuiltInProvider::Claude => &["settings.json"],
            BuiltInProvider::Codex => &["config.toml"],
            BuiltInProvider::Gemini => &[".env"],
            BuiltInProvider::OpenCode => &["config.json", "opencode.json", "opencode.jsonc"],
        };
        let base = self.private_paths.iter().take(1);
        base.flat_map(move |base| names.iter().map(|name| base.join(name)))
    }
}
