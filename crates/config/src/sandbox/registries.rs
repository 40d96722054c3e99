//! The package registries that a confined program may reach, and the caches of their clients.

use std::path::PathBuf;
use std::sync::LazyLock;

use regex_lite::Regex;

use super::provider_access::list_captures;
use super::{ToolSettings, UserPaths};

/// The public registries. Forges are absent, because anyone can receive data there.
pub(super) const PUBLIC_HOSTS: [&str; 20] = [
    "api.nuget.org",
    "files.pythonhosted.org",
    "index.crates.io",
    "index.rubygems.org",
    "jsr.io",
    "npm.jsr.io",
    "plugins.gradle.org",
    "proxy.golang.org",
    "pub.dev",
    "pypi.org",
    "registry.npmjs.org",
    "registry.yarnpkg.com",
    "repo.hex.pm",
    "repo.maven.apache.org",
    "repo.packagist.org",
    "repo.yarnpkg.com",
    "repo1.maven.org",
    "rubygems.org",
    "static.crates.io",
    "sum.golang.org",
];

/// The prefixes of the variables that configure package managers, in upper case.
const VARIABLE_PREFIXES: [&str; 9] =
    ["BUN_", "CARGO_", "COREPACK_", "GOPROXY", "NPM_CONFIG_", "PIP_", "PNPM_", "UV_", "YARN_"];

/// Matches the value of a setting that names registries.
static REGISTRY_SETTING: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i)^(?:[^=]*(?:registry|index|goproxy|mirror)[^=]*?|\s*url\s*)(?:=|: )(.*)")
        .expect("the pattern is valid")
});

static URL: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"(https?://[^\s"',|]+)"#).expect("the pattern is valid"));

/// Returns the URLs of the registries and mirrors in the user's variables and settings files.
pub(super) fn list_configured_urls(user: UserPaths<'_>, files: &[ToolSettings]) -> Vec<String> {
    let is_relevant =
        |name: &str| VARIABLE_PREFIXES.iter().any(|prefix| name.to_uppercase().starts_with(prefix));
    let variables = user.environment.0.iter().filter(|(name, _)| is_relevant(name));
    let variables = variables.map(|(name, value)| format!("{name}={value}"));
    let texts: Vec<_> = variables
        .chain(files.iter().filter_map(ToolSettings::get_registry_text).map(str::to_owned))
        .collect();
    list_registry_urls(&texts.join("\n")).map(str::to_owned).collect()
}

fn list_registry_urls(settings: &str) -> impl Iterator<Item = &str> {
    list_captures(&REGISTRY_SETTING, settings).flat_map(|value| list_captures(&URL, value))
}

/// Returns the directories in which tools cache packages and build results. One for a tool that the
/// user has never run does not exist.
pub(super) fn list_cache_directories(user: UserPaths<'_>) -> Vec<PathBuf> {
    let (home, cargo) = (user.get_home_directory(), user.get_cargo_directory());
    let gradle = user.get_directory("GRADLE_USER_HOME", ".gradle");
    let named = ["GOCACHE", "GOMODCACHE", "PIP_CACHE_DIR", "UV_CACHE_DIR", "npm_config_cache"];
    [
        user.get_cache_directory(),
        user.get_data_directory().join("pnpm"),
        user.get_directory("GOPATH", "go").join("pkg"),
        cargo,
        gradle,
        home.join(".bun/install/cache"),
        home.join(".m2/repository"),
        home.join(".npm"),
        home.join(".nuget/packages"),
        home.join(".yarn/berry"),
    ]
    .into_iter()
    .chain(named.into_iter().filter_map(|name| user.get_path_variable(name)))
    .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_registry_settings_name_urls() {
        let settings = r#"@scope:registry=http://127.0.0.1:1/npm
            proxy=http://proxy.test
            init-author-url=https://author.test
            ; registry=https://old.test
            GOPROXY=https://a.test|https://b.test,direct
            registry = "sparse+https://c.test/index/"
            url = "https://d.test/simple"
            npmRegistryServer: "https://e.test""#;
        assert_eq!(
            list_registry_urls(settings).collect::<Vec<_>>().join(" "),
            "http://127.0.0.1:1/npm https://a.test https://b.test https://c.test/index/ \
             https://d.test/simple https://e.test"
        );
    }
}
