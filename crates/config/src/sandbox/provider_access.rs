//! The hosts and the secret variables with which each built-in agent reaches its model.

use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use midwatch_api::ops::Environment;
use regex_lite::Regex;

use crate::BuiltInProvider;

/// Matches the URL of a model's API in an agent's settings, or in `NAME=VALUE`.
static BASE_URL: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?i)(?:base_?url|endpoint)["']?\s*[=:]\s*["']?(https?://[^\s"']+)"#)
        .expect("the pattern is valid")
});

/// Matches the name of the variable from which Codex or OpenCode is set to take an API key.
static KEY_VARIABLE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?:env_key\s*=\s*["']|"apiKey"\s*:\s*"\{env:)(\w+)"#)
        .expect("the pattern is valid")
});

/// What one agent needs, according to its own source.
pub(super) struct ProviderAccess {
    /// The hosts of its model's API and of the refresh of its login.
    pub hosts: &'static [&'static str],
    /// The hosts that it contacts on its own and works without, such as those of its telemetry.
    pub optional_hosts: &'static [&'static str],
    /// The prefixes of the names of its own variables.
    pub variable_prefixes: &'static [&'static str],
}

impl ProviderAccess {
    pub fn from_provider(agent: BuiltInProvider) -> Self {
        match agent {
            BuiltInProvider::Claude => Self {
                hosts: &["api.anthropic.com", "claude.ai", "platform.claude.com"],
                optional_hosts: &[
                    "*.datadoghq.com",
                    "downloads.claude.ai",
                    "mcp-proxy.anthropic.com",
                ],
                variable_prefixes: &["ANTHROPIC_", "CLAUDE_"],
            },
            BuiltInProvider::Codex => Self {
                hosts: &["api.openai.com", "auth.api.openai.org", "auth.openai.com", "chatgpt.com"],
                optional_hosts: &["ab.chatgpt.com"],
                variable_prefixes: &["CODEX_", "OPENAI_"],
            },
            BuiltInProvider::Gemini => Self {
                hosts: &[
                    "cloudcode-pa.googleapis.com",
                    "generativelanguage.googleapis.com",
                    "oauth2.googleapis.com",
                ],
                optional_hosts: &["play.googleapis.com", "www.googleapis.com"],
                variable_prefixes: &[
                    "CODE_ASSIST_",
                    "GEMINI_",
                    "GOOGLE_API_KEY",
                    "GOOGLE_GEMINI_",
                    "GOOGLE_VERTEX_",
                ],
            },
            // OpenCode knows more than a hundred services. These are the common ones.
            BuiltInProvider::OpenCode => Self {
                hosts: &[
                    "*.opencode.ai",
                    "api.anthropic.com",
                    "api.deepseek.com",
                    "api.githubcopilot.com",
                    "api.groq.com",
                    "api.mistral.ai",
                    "api.moonshot.ai",
                    "api.openai.com",
                    "api.x.ai",
                    "api.z.ai",
                    "auth.openai.com",
                    "chatgpt.com",
                    "generativelanguage.googleapis.com",
                    "opencode.ai",
                    "openrouter.ai",
                ],
                optional_hosts: &[],
                variable_prefixes: &[
                    "ANTHROPIC_",
                    "DEEPSEEK_",
                    "GEMINI_",
                    "GOOGLE_API_KEY",
                    "GOOGLE_GENERATIVE_AI_",
                    "GROQ_",
                    "MISTRAL_",
                    "MOONSHOT_",
                    "OPENAI_",
                    "OPENCODE_",
                    "OPENROUTER_",
                    "XAI_",
                    "ZHIPU_",
                ],
            },
        }
    }

    /// Returns the text of the agent's own settings: the files at `paths`, and its variables. A
    /// repository's settings are not among them, because they could add a host.
    pub fn read_settings(&self, paths: &[PathBuf], environment: &Environment) -> String {
        let is_own =
            |name: &str| self.variable_prefixes.iter().any(|prefix| name.starts_with(prefix));
        let variables = environment.0.iter().filter(|(name, _)| is_own(name));
        let files = paths.iter().filter(|path| path.is_file()).flat_map(fs::read_to_string);
        let texts: Vec<_> =
            variables.map(|(name, value)| format!("{name}={value}")).chain(files).collect();
        texts.join("\n")
    }
}

/// Returns the custom base URLs in an agent's `settings`.
pub(super) fn list_base_urls(settings: &str) -> impl Iterator<Item = &str> {
    list_captures(&BASE_URL, settings)
}

/// Returns the variables that an agent's `settings` name as API keys.
pub(super) fn list_key_variables(settings: &str) -> impl Iterator<Item = &str> {
    list_captures(&KEY_VARIABLE, settings)
}

/// Returns the first group of each match of `pattern` in the lines of `text` that are no comments.
pub(super) fn list_captures<'a>(
    pattern: &'static Regex,
    text: &'a str,
) -> impl Iterator<Item = &'a str> {
    let is_comment =
        |line: &str| ["#", ";", "// "].iter().any(|start| line.trim_start().starts_with(start));
    let lines = text.lines().filter(move |line| !is_comment(line));
    lines
        .flat_map(|line| pattern.captures_iter(line))
        .filter_map(|groups| Some(groups.get(1)?.as_str()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_name_base_urls_and_key_variables() {
        let settings = r#"ANTHROPIC_BASE_URL=http://localhost:1
            base_url = 'https://a.test/v1'
            # base_url = "https://old.test"
            env_key = "A_KEY"
            {"$schema": "https://schema.test", "baseURL": "https://b.test", "apiKey": "{env:B_KEY}"}"#;
        let urls: Vec<_> = list_base_urls(settings).collect();
        assert_eq!(urls, ["http://localhost:1", "https://a.test/v1", "https://b.test"]);
        assert_eq!(list_key_variables(settings).collect::<Vec<_>>(), ["A_KEY", "B_KEY"]);
    }
}
