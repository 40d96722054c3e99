//! Configures each real agent to call a [`Model`] and no other server.

use std::path::Path;
use std::{fs, io};

use serde_json::json;

use crate::Model;

/// A real agent, as `tests/peers/install` pins it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    /// Claude Code.
    Claude,
    /// Codex CLI.
    Codex,
    /// Gemini CLI.
    Gemini,
    /// The `opencode` agent.
    OpenCode,
}

type Environment = Vec<(&'static str, String)>;

impl Peer {
    /// Every supported agent.
    pub const ALL: [Self; 4] = [Self::Claude, Self::Codex, Self::Gemini, Self::OpenCode];

    /// The agent's name, in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Claude => "claude",
            Self::Codex => "codex",
            Self::Gemini => "gemini",
            Self::OpenCode => "opencode",
        }
    }

    /// Writes the agent's settings into the scratch `home`, and returns the variables that it
    /// needs besides `HOME` and `PATH`.
    ///
    /// Permission settings keep their defaults, because the tests verify that Midwatch makes the
    /// agent request permission.
    pub fn configure(self, home: &Path, model: &Model) -> io::Result<Environment> {
        let url = model.url();
        let variables: &[(&str, &str)] = match self {
            Self::Claude => &[
                ("ANTHROPIC_BASE_URL", &url),
                // With an API key instead, Claude ignores a subscription's limits.
                ("CLAUDE_CODE_OAUTH_TOKEN", "dummy"),
                ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
                // Otherwise an error takes three minutes to surface.
                ("CLAUDE_CODE_MAX_RETRIES", "0"),
                // Otherwise MCP tools are not offered until searched for.
                ("ENABLE_TOOL_SEARCH", "false"),
            ],
            Self::Codex => {
                write_file(&home.join(".codex"), "config.toml", &render_codex_settings(&url))?;
                write_file(&home.join(".codex"), "models.json", &render_codex_models())?;
                &[("OPENAI_API_KEY", "dummy"), ("NO_BROWSER", "1")]
            }
            Self::Gemini => {
                write_file(&home.join(".gemini"), "settings.json", &render_gemini_settings())?;
                &[
                    ("GOOGLE_GEMINI_BASE_URL", &url),
                    ("GEMINI_API_KEY", "dummy"),
                    ("GEMINI_CLI_TRUST_WORKSPACE", "true"),
                ]
            }
            Self::OpenCode => {
                write_file(
                    &home.join(".config/opencode"),
                    "opencode.json",
                    &render_opencode_settings(&url),
                )?;
                &[
                    ("OPENCODE_PURE", "1"),
                    ("OPENCODE_DISABLE_CLAUDE_CODE", "1"),
                    ("OPENCODE_DISABLE_DEFAULT_PLUGINS", "1"),
                    ("OPENCODE_DISABLE_LSP_DOWNLOAD", "1"),
                    ("OPENCODE_DISABLE_MODELS_FETCH", "1"),
                ]
            }
        };
        Ok(variables.iter().map(|&(name, value)| (name, value.into())).collect())
    }
}

fn render_codex_settings(url: &str) -> String {
    format!(
        r#"model = "first"
model_catalog_json = "models.json"
model_provider = "scripted"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false

[model_providers.scripted]
name = "scripted"
base_url = "{url}/v1"
wire_api = "responses"
env_key = "OPENAI_API_KEY"
request_max_retries = 0
stream_max_retries = 0
"#
    )
}

/// Defines custom models. With a built-in model Codex hides MCP tools behind a search, and with an
/// unknown one it adds a warning to replies.
fn render_codex_models() -> String {
    let models = ["first", "second"].map(|name| {
        json!({
            "slug": name,
            "display_name": name,
            "base_instructions": "Follow the script.",
            "visibility": "list",
            "priority": 0,
            "supported_in_api": true,
            "support_verbosity": false,
            "supported_reasoning_levels": [],
            "experimental_supported_tools": [],
            "shell_type": "unified_exec",
            "context_window": 200_000,
            "truncation_policy": {"mode": "tokens", "limit": 10_000},
        })
    });
    json!({"models": models}).to_string()
}

fn render_gemini_settings() -> String {
    json!({
        // The default, `auto`, first asks a model which model to use.
        "model": {"name": "gemini-2.5-flash"},
        "general": {
            "enableAutoUpdate": false,
            "enableAutoUpdateNotification": false,
            "maxAttempts": 1,
        },
        "privacy": {"usageStatisticsEnabled": false},
        "security": {"auth": {"selectedType": "gemini-api-key"}},
    })
    .to_string()
}

fn render_opencode_settings(url: &str) -> String {
    let model =
        json!({"limit": {"context": 200_000, "output": 8_000}, "cost": {"input": 3, "output": 15}});
    json!({
        "model": "scripted/first",
        "enabled_providers": ["scripted"],
        "autoupdate": false,
        "share": "disabled",
        "provider": {"scripted": {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": format!("{url}/v1"), "apiKey": "dummy"},
            "models": {"first": model, "second": model},
        }},
    })
    .to_string()
}

fn write_file(directory: &Path, name: &str, content: &str) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    fs::write(directory.join(name), content)
}
