//! A wake policy: a `HEARTBEAT.md` resolved against the config.

use std::fmt;
use std::path::PathBuf;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{HeartbeatSettings, Window};
use crate::schema::DateTime;
use crate::string_enum::string_enum;
use crate::{HumanDuration, SnapshotId};

/// An agent's `HEARTBEAT.md`, resolved against the config.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[expect(clippy::struct_excessive_bools, reason = "the flags are independent")]
pub struct Policy {
    /// The agent's name.
    pub agent: Option<String>,
    /// Whether the config allows wakes.
    pub enabled: bool,
    /// Whether the policy file exists.
    pub present: bool,
    /// Whether the policy has no errors.
    pub valid: bool,
    /// Whether the policy is enabled, present and valid, and does not disable itself.
    pub active: bool,
    /// Whether the guidance contains no instruction, in which case no turn is started.
    pub empty: bool,
    /// The path of the policy file.
    pub source_path: PathBuf,
    /// Set if the policy is part of a package, which makes it read-only.
    pub resource: Option<Resource>,
    /// The digest of the file's bytes, or `null` if the file cannot be read.
    pub digest: Option<Digest>,
    /// The digest of the heartbeat settings.
    pub config_digest: Digest,
    /// The heartbeat settings that the policy was resolved against.
    pub config: HeartbeatSettings,
    /// A short description of the policy.
    pub summary: Option<String>,
    /// The instructions in the body of the file.
    pub guidance: String,
    /// The files that the agent is told to read again at each wake.
    pub include: Vec<String>,
    /// The effective preferences, clamped to the config's bounds.
    pub preferences: Preferences,
    /// The part of the guidance that is included in a wake's prompt.
    pub projection: Projection,
    /// The policy's errors and warnings.
    pub diagnostics: Vec<Diagnostic>,
}

/// The interval and the hours of a policy's wakes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Preferences {
    /// The minimum time between scheduled wakes.
    pub min_interval: HumanDuration,
    /// The windows in which wakes are allowed. If the list is empty, all hours are active.
    pub active_hours: Vec<Window>,
    /// The windows in which no wake is sent.
    pub quiet_windows: Vec<Window>,
}

/// The part of the guidance that is included in a wake's prompt, without HTML comments.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Projection {
    /// The text that is included in the prompt.
    pub text: String,
    /// Whether the text was truncated to `context_projection_bytes`.
    pub truncated: bool,
}

/// A policy that is packaged with its agent.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Resource {
    /// The type of the resource.
    pub kind: ResourceKind,
    /// The resource's id.
    pub id: String,
    /// The agent's name.
    pub agent: String,
    /// The path of the policy file.
    pub source_path: PathBuf,
    /// The complete content of the file.
    pub body: String,
}

/// The type of a packaged resource.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ResourceKind {
    #[serde(rename = "agent.heartbeat")]
    AgentHeartbeat,
}

/// An immutable record of one policy file resolved against one config.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PolicySnapshot {
    /// The snapshot's id, which is derived from its content.
    #[serde(rename = "snapshot_id")]
    pub id: SnapshotId,
    /// When the snapshot was first stored.
    #[schemars(with = "DateTime")]
    pub created_at: Timestamp,
    #[serde(flatten)]
    pub policy: Policy,
}

/// A digest: `sha256:` followed by 64 hexadecimal digits.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Digest(pub String);

impl Digest {
    /// The prefix of every digest.
    pub const PREFIX: &str = "sha256:";
    /// The number of hexadecimal digits in the abbreviated form.
    const ABBREVIATED_LENGTH: usize = 12;

    /// Returns the prefix and the first 12 digits, for display.
    pub fn abbreviate(&self) -> &str {
        self.0.get(..Self::PREFIX.len() + Self::ABBREVIATED_LENGTH).unwrap_or(&self.0)
    }

    /// Whether `text` is this digest, or a prefix of it with at least 12 digits. Case and the
    /// `sha256:` prefix are ignored.
    pub fn matches_prefix(&self, text: &str) -> bool {
        let text = text.trim().to_ascii_lowercase();
        let digits = text.trim_start_matches(Self::PREFIX);
        digits.len() >= Self::ABBREVIATED_LENGTH
            && self.0.trim_start_matches(Self::PREFIX).starts_with(digits)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// An error or a warning about a policy. It contains none of the file's values, and no absolute
/// path.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Diagnostic {
    /// The stable, machine-readable kind of the diagnostic.
    pub code: DiagnosticCode,
    /// Whether this is an error or a warning.
    pub severity: Severity,
    /// What is wrong.
    pub message: String,
    /// The path of the key, such as `preferences.active_hours[0].start`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub field: Option<String>,
    /// `frontmatter` or `body`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub section: Option<String>,
    /// The path of the policy file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source_path: Option<PathBuf>,
    /// The line number in the file, if known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<u64>,
    /// The column number in that line, if known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub column: Option<u64>,
}

impl Diagnostic {
    /// Returns `path:line:column`, omitting the unknown components.
    pub fn format_location(&self) -> String {
        let path = self.source_path.iter().map(|path| path.display().to_string());
        let numbers = self.line.iter().chain(&self.column).map(u64::to_string);
        path.chain(numbers).collect::<Vec<_>>().join(":")
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} [{}]", self.format_location(), self.message, self.code)
    }
}

string_enum! {
    /// The severity of a diagnostic. An error makes the policy invalid.
    pub enum Severity {
        Error,
        Warning,
    }
}

string_enum! {
    /// A stable name for each kind of diagnostic.
    pub enum DiagnosticCode {
        HeartbeatPathEscape,
        HeartbeatParserIo,
        HeartbeatOversizedBody,
        HeartbeatMalformedFrontmatter,
        HeartbeatUnsupportedField,
        HeartbeatForbiddenField,
        HeartbeatInvalidFieldType,
        HeartbeatInvalidMinInterval,
        HeartbeatInvalidTimezone,
        HeartbeatInvalidTimeWindow,
        HeartbeatPreferenceClamped,
        HeartbeatPreferenceIgnored,
        HeartbeatTruncated,
        HeartbeatBodySettingIgnored,
        HeartbeatForeignFieldIgnored,
    }
}
