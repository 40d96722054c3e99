//! The settings files of package managers and git, which mix credentials with settings that a build
//! needs. A sandboxed program gets a copy without the credentials.

use std::borrow::Cow;
use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use midwatch_sandbox::Substitute;
use regex_lite::Regex;

use super::UserPaths;

/// The variable that names npm's settings file.
const NPM_VARIABLE: &str = "NPM_CONFIG_USERCONFIG";

/// The variable that names git's global settings file.
const GIT_VARIABLE: &str = "GIT_CONFIG_GLOBAL";

/// Matches a line that assigns a credential, in INI, TOML or YAML.
static CREDENTIAL_ASSIGNMENT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?i)(token|password|secret|_auth|authident|extraheader|api[-_]?key)"?\s*[=:]"#)
        .expect("the pattern is valid")
});

/// Matches the scheme and the user information of a URL. The user of an SSH URL is no secret.
static URL_CREDENTIALS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(https?://)[^/\s"']+@|(\w://)[^/\s"':]*:[^/\s"']+@"#)
        .expect("the pattern is valid")
});

/// One settings file of the user's.
pub(super) struct ToolSettings {
    path: PathBuf,
    /// The variable that makes the tool read another file instead.
    variable: Option<&'static str>,
    text: String,
}

impl ToolSettings {
    /// Reads the settings files that exist.
    pub fn read_all(user: UserPaths<'_>) -> Vec<Self> {
        let (home, config) = (user.get_home_directory(), user.get_config_directory());
        let files = [
            (home.join(".npmrc"), Some(NPM_VARIABLE)),
            (home.join(".gitconfig"), Some(GIT_VARIABLE)),
            (config.join("pip/pip.conf"), Some("PIP_CONFIG_FILE")),
            (config.join("uv/uv.toml"), Some("UV_CONFIG_FILE")),
            (config.join("git/config"), None),
            (config.join("go/env"), Some("GOENV")),
            (config.join("pnpm/rc"), None),
            (home.join(".bundle/config"), None),
            (home.join(".bunfig.toml"), None),
            (home.join(".pip/pip.conf"), None),
            (home.join(".yarnrc.yml"), None),
            (user.get_cargo_directory().join("config.toml"), None),
        ];
        let read_file = |(default, variable): (PathBuf, Option<&'static str>)| {
            let moved = variable.and_then(|name| user.get_path_variable(name));
            let path = Some(moved.unwrap_or(default)).filter(|path| path.is_file())?;
            let text = String::from_utf8_lossy(&fs::read(&path).ok()?).into_owned();
            Some(Self { path, variable, text })
        };
        files.into_iter().filter_map(read_file).collect()
    }

    /// Returns the file's text, unless it is git's, whose URLs are those of forges.
    pub fn get_registry_text(&self) -> Option<&str> {
        let is_git = self.variable == Some(GIT_VARIABLE) || self.path.ends_with("git/config");
        (!is_git).then_some(&self.text)
    }

    /// Returns the copy to use in place of this file, or `None` if it holds no credential.
    pub fn create_substitute(&self) -> Option<Substitute> {
        let content = remove_credentials(&self.text, self.variable == Some(NPM_VARIABLE));
        let variable = self.variable.map(str::to_owned);
        (content != self.text).then(|| Substitute { path: self.path.clone(), variable, content })
    }
}

/// Returns `text` without credentials. With `keeps_only_assignments`, any line that assigns nothing
/// is removed too.
fn remove_credentials(text: &str, keeps_only_assignments: bool) -> String {
    let is_kept = |line: &&str| {
        !CREDENTIAL_ASSIGNMENT.is_match(line) && (!keeps_only_assignments || line.contains('='))
    };
    text.split_inclusive('\n')
        .map(remove_url_credentials)
        .filter(|line| is_kept(&line.as_ref()))
        .collect()
}

/// Returns `text` without the credentials of its URLs.
pub(super) fn remove_url_credentials(text: &str) -> Cow<'_, str> {
    URL_CREDENTIALS.replace_all(text, "$1$2")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_removed_and_settings_are_kept() {
        for (text, expected) in [
            ("registry=https://a.test\n//a.test/:_authToken=x\n", "registry=https://a.test\n"),
            ("_auth = x\n//a.test/:_password=x\ninit-author-name=b", "init-author-name=b"),
            ("index-url = https://token:x@y@a.test/simple", "index-url = https://a.test/simple"),
            ("[url \"https://x@a.test/\"]\n\textraheader = x\n", "[url \"https://a.test/\"]\n"),
            ("url = ssh://git@a.test\ndb = redis://:x@b", "url = ssh://git@a.test\ndb = redis://b"),
            ("npmAuthToken: x\nnodeLinker: pnp", "nodeLinker: pnp"),
        ] {
            assert_eq!(remove_credentials(text, false), expected);
        }
        assert_eq!(remove_credentials("x\nfund=false\n", true), "fund=false\n");
    }
}
