//! The user's standard directories, as an environment defines them.

use std::path::PathBuf;

use midwatch_api::ops::Environment;

/// Resolves the directories that programs with `environment` use.
#[derive(Clone, Copy)]
pub(super) struct UserPaths<'a> {
    pub environment: &'a Environment,
}

impl UserPaths<'_> {
    /// Returns the value of the variable `name`, if it is an absolute path.
    pub fn get_path_variable(self, name: &str) -> Option<PathBuf> {
        self.environment.get(name).map(PathBuf::from).filter(|path| path.is_absolute())
    }

    /// Returns the path in `variable`, else `default` under the home directory.
    pub fn get_directory(self, variable: &str, default: &str) -> PathBuf {
        self.get_path_variable(variable).unwrap_or_else(|| self.get_home_directory().join(default))
    }

    pub fn get_home_directory(self) -> PathBuf {
        self.get_path_variable("HOME").or_else(std::env::home_dir).unwrap_or_else(|| "/".into())
    }

    pub fn get_cache_directory(self) -> PathBuf {
        self.get_directory("XDG_CACHE_HOME", ".cache")
    }

    pub fn get_config_directory(self) -> PathBuf {
        self.get_directory("XDG_CONFIG_HOME", ".config")
    }

    pub fn get_data_directory(self) -> PathBuf {
        self.get_directory("XDG_DATA_HOME", ".local/share")
    }

    pub fn get_cargo_directory(self) -> PathBuf {
        self.get_directory("CARGO_HOME", ".cargo")
    }
}
