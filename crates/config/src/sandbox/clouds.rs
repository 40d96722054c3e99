//! The clouds through which a built-in agent can reach its model. The credentials of a cloud that
//! an agent is set to use are that agent's own login.

use std::path::PathBuf;

use super::UserPaths;
use crate::BuiltInProvider;

/// A cloud platform that serves models.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Cloud {
    Aws,
    Azure,
    Google,
}

impl Cloud {
    /// Returns the cloud that a variable of `user` selects for `agent`.
    pub fn find_selected(agent: BuiltInProvider, user: UserPaths<'_>) -> Option<Self> {
        let switches: &[_] = match agent {
            BuiltInProvider::Claude => &[
                ("CLAUDE_CODE_USE_BEDROCK", Self::Aws),
                ("CLAUDE_CODE_USE_FOUNDRY", Self::Azure),
                ("CLAUDE_CODE_USE_VERTEX", Self::Google),
            ],
            BuiltInProvider::Gemini => &[("GOOGLE_GENAI_USE_VERTEXAI", Self::Google)],
            BuiltInProvider::Codex | BuiltInProvider::OpenCode => &[],
        };
        let is_enabled = |name| {
            user.environment.get(name).is_some_and(|value| !["", "0", "false"].contains(&value))
        };
        switches.iter().find(|(name, _)| is_enabled(name)).map(|&(_, cloud)| cloud)
    }

    /// Returns the prefix of the names of the cloud's variables.
    pub fn get_variable_prefix(self) -> &'static str {
        match self {
            Self::Aws => "AWS_",
            Self::Azure => "AZURE_",
            Self::Google => "GOOGLE_",
        }
    }

    /// Returns the hosts of the cloud's models and of its login, in the region of `user`.
    pub fn list_hosts(self, user: UserPaths<'_>) -> Vec<String> {
        let (variables, default, templates): (&[_], _, &[_]) = match self {
            Self::Aws => (
                &["AWS_REGION", "AWS_DEFAULT_REGION"],
                "us-east-1",
                &[
                    "bedrock-runtime.{}.amazonaws.com",
                    "bedrock.{}.amazonaws.com",
                    "oidc.{}.amazonaws.com",
                    "portal.sso.{}.amazonaws.com",
                    "sts.{}.amazonaws.com",
                ],
            ),
            Self::Azure => (
                &["ANTHROPIC_FOUNDRY_RESOURCE"],
                "",
                &["{}.services.ai.azure.com", "login.microsoftonline.com"],
            ),
            Self::Google => (
                &["CLOUD_ML_REGION", "GOOGLE_CLOUD_LOCATION"],
                "us-east5",
                &[
                    "{}-aiplatform.googleapis.com",
                    "aiplatform.googleapis.com",
                    "oauth2.googleapis.com",
                ],
            ),
        };
        let value = variables.iter().find_map(|name| user.environment.get(name)).unwrap_or(default);
        templates.iter().map(|template| template.replace("{}", value)).collect()
    }

    /// Returns the paths of the cloud's credentials.
    pub fn list_credential_paths(self, user: UserPaths<'_>) -> Vec<PathBuf> {
        let (default, variables): (_, &[_]) = match self {
            Self::Aws => (".aws", &["AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE"]),
            Self::Azure => (".azure", &["AZURE_CONFIG_DIR"]),
            Self::Google => {
                (".config/gcloud", &["CLOUDSDK_CONFIG", "GOOGLE_APPLICATION_CREDENTIALS"])
            }
        };
        let moved = variables.iter().filter_map(|name| user.get_path_variable(name));
        moved.chain([user.get_home_directory().join(default)]).collect()
    }
}
