//! Permission levels, permission requests and verdicts.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::VariantArray;

use crate::ItemId;
use crate::string_enum::string_enum;
use crate::text::truncate_first_line;

/// What an agent may do without approval, from the most to the least restrictive level.
#[derive(
    Debug,
    Default,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
    VariantArray,
)]
#[serde(rename_all = "kebab-case", try_from = "String")]
#[schemars(!try_from)]
#[strum(serialize_all = "kebab-case")]
pub enum Permissions {
    DenyAll,
    ApproveReads,
    #[default]
    ApproveEdits,
    Auto,
    ApproveAll,
}

impl Permissions {
    /// Returns the level that applies in place of this one without confinement.
    #[must_use]
    pub fn to_unconfined(self) -> Self {
        if self == Self::Auto { Self::ApproveEdits } else { self }
    }
}

impl FromStr for Permissions {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let normalized = text.trim().to_lowercase().replace(['_', ' '], "-");
        Self::VARIANTS.iter().copied().find(|level| level.to_string() == normalized).ok_or_else(
            || {
                let names: Vec<_> = Self::VARIANTS.iter().map(Self::to_string).collect();
                format!("`{text}` is not one of {}", names.join(", "))
            },
        )
    }
}

impl TryFrom<String> for Permissions {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

string_enum! {
    /// The category of an agent's tool call.
    #[derive(Default)]
    pub enum ToolKind {
        Read,
        Edit,
        Run,
        Fetch,
        #[default]
        Other,
    }
}

/// One tool call, as the agent describes it.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Action {
    /// The category of the tool call.
    pub kind: ToolKind,
    /// The agent's own description of the tool call.
    pub title: String,
    /// The shell command, if `kind` is `run`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    /// The files that the action accesses, or the working directory of its command.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub paths: Vec<PathBuf>,
    /// The edit as a unified diff, if the agent provides it. A long diff is truncated.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub diff: Option<String>,
}

/// Prints the complete command and all paths, because the user approves the action based on this
/// text.
impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let paths: Vec<_> = self.paths.iter().map(|path| path.to_string_lossy()).collect();
        let paths = paths.join(", ");
        match (&self.command, self.kind) {
            (Some(command), _) if paths.is_empty() => write!(f, "run {command}"),
            (Some(command), _) => write!(f, "run {command} (in {paths})"),
            (None, ToolKind::Read | ToolKind::Edit) if !paths.is_empty() => {
                write!(f, "{} {paths}", self.kind)
            }
            (None, _) if paths.is_empty() => f.write_str(&truncate_first_line(&self.title, 500)),
            (None, _) => write!(f, "{} ({paths})", truncate_first_line(&self.title, 500)),
        }
    }
}

/// An action that waits for the user's approval.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PermissionRequest {
    /// The id of the inbox item.
    pub id: ItemId,
    /// The action to approve or deny.
    pub action: Action,
}

string_enum! {
    /// The answer to a permission request.
    pub enum Verdict {
        Allow,
        Deny,
    }
}
