//! Resolves a policy from a file's bytes and the config, and collects all its diagnostics.

mod fields;
mod guidance;
mod keys;
mod yaml;

use jiff::Timestamp;
use midwatch_api::heartbeat::{
    Diagnostic, DiagnosticCode, HeartbeatSettings, Policy, PolicySnapshot, Preferences, Projection,
    Severity,
};
use midwatch_api::{Code, SnapshotId};
use midwatch_config::{FrontMatter, TextFile, UnclosedFrontMatter};

use self::fields::Fields;
use crate::{Content, Source, compute_digest, compute_hash};

const MAX_FRONT_MATTER_BYTES: usize = 16 * 1024;
/// The size limit of the guidance in a prompt, which leaves space for the prompt's other sections.
const MAX_PROJECTION_BYTES: usize = 512 * 1024;
/// Further diagnostics are dropped: a file with this many is unlikely to be a policy.
const MAX_DIAGNOSTICS: usize = 100;

/// Parses `content` into a policy under `config`. It never fails: errors are reported in the
/// policy's `diagnostics`, and make it invalid.
pub fn resolve(source: &Source, content: &Content, config: HeartbeatSettings) -> Policy {
    let mut report = DiagnosticCollector::default();
    let (fields, guidance) = match content {
        Content::Absent => None,
        Content::Bytes(bytes) => parse_file(bytes, &config, &mut report),
        Content::Unreadable(problem, cause) => report.reject(*problem, &Location::FILE, cause),
    }
    .unwrap_or_default();
    let preferences = resolve_preferences(&fields, &config, &mut report);
    let projection = project_guidance(&guidance::strip_comments(&guidance), &config, &mut report);

    let mut diagnostics = report.0;
    diagnostics.sort_by_key(|diagnostic| (diagnostic.severity, diagnostic.line, diagnostic.column));
    diagnostics.truncate(MAX_DIAGNOSTICS);
    for diagnostic in &mut diagnostics {
        diagnostic.source_path = Some(source.display_path.clone());
    }
    let present = *content != Content::Absent;
    let valid = diagnostics.iter().all(|diagnostic| diagnostic.severity != Severity::Error);
    Policy {
        agent: source.agent.clone(),
        enabled: config.enabled,
        present,
        valid,
        active: config.enabled && present && valid && fields.enabled != Some(false),
        empty: guidance::is_empty(&guidance),
        source_path: source.path.clone(),
        resource: source.resource(),
        digest: content.bytes().map(compute_digest),
        config_digest: compute_digest(serde_json::json!(config).to_string()),
        config,
        summary: fields.summary,
        guidance,
        include: fields.include,
        preferences,
        projection,
        diagnostics,
    }
}

pub(crate) fn compute_snapshot_id(policy: &Policy) -> SnapshotId {
    let Policy { source_path, digest, config_digest, diagnostics, .. } = policy;
    // An unreadable file has no digest, so only its diagnostics distinguish it from a missing file.
    let identity = (source_path.to_string_lossy(), digest, config_digest, diagnostics);
    SnapshotId::from_hash(compute_hash(serde_json::json!(identity).to_string()))
}

pub(crate) fn create_snapshot(policy: &Policy, now: Timestamp) -> PolicySnapshot {
    PolicySnapshot { id: compute_snapshot_id(policy), created_at: now, policy: policy.clone() }
}

fn parse_file(
    bytes: &[u8],
    config: &HeartbeatSettings,
    report: &mut DiagnosticCollector,
) -> Option<(Fields, String)> {
    let text = match TextFile::decode(bytes) {
        Ok(text) => text,
        Err(cause) => {
            return report.reject(DiagnosticCode::HeartbeatParserIo, &Location::FILE, cause);
        }
    };
    let text = TextFile::new("".as_ref(), text, Code::Invalid).text;
    let FrontMatter { yaml, body, body_line } = match FrontMatter::split(&text, "summary") {
        Ok(parts) => parts,
        Err(UnclosedFrontMatter(line)) => {
            let location = Location::front_matter(line, 1);
            return report.reject(
                DiagnosticCode::HeartbeatMalformedFrontmatter,
                &location,
                UnclosedFrontMatter::CAUSE,
            );
        }
    };
    let fields = if yaml.trim().len() > MAX_FRONT_MATTER_BYTES {
        let message = "the front matter is over the limit of 16 KiB";
        report.reject(
            DiagnosticCode::HeartbeatMalformedFrontmatter,
            &Location::front_matter(1, 1),
            message,
        )
    } else {
        yaml::parse(&yaml, report).map(|root| Fields::parse(&root, report))
    };
    let (size, limit) = (body.trim().len(), config.max_body_bytes);
    let guidance = if size > limit {
        let message = format!("the body has {size} bytes, and `max_body_bytes` is {limit}");
        report.reject(DiagnosticCode::HeartbeatOversizedBody, &Location::BODY, message)
    } else {
        guidance::warn_about_body_settings(body, body_line, report);
        Some(body.trim().to_owned())
    };
    Some((fields.unwrap_or_default(), guidance.unwrap_or_default()))
}

fn resolve_preferences(
    fields: &Fields,
    config: &HeartbeatSettings,
    report: &mut DiagnosticCollector,
) -> Preferences {
    let minimum = config.min_interval;
    if let Some((_, location)) =
        fields.min_interval.as_ref().filter(|(requested, _)| *requested < minimum)
    {
        let message = format!("the config's minimum is {minimum}, so that applies");
        report.push(DiagnosticCode::HeartbeatPreferenceClamped, location, message);
    }
    let [active_hours, quiet_windows] =
        [&fields.active_hours, &fields.quiet_windows].map(|configured| match configured {
            Some((windows, _)) if config.allow_active_hours_preferences => windows.clone(),
            Some((windows, location)) if !windows.is_empty() => {
                let message = "the config's `allow_active_hours_preferences` is false";
                report.push(DiagnosticCode::HeartbeatPreferenceIgnored, location, message);
                Vec::new()
            }
            _ => Vec::new(),
        });
    let requested =
        fields.min_interval.as_ref().map_or(config.default_interval, |(requested, _)| *requested);
    Preferences { min_interval: requested.max(minimum), active_hours, quiet_windows }
}

fn project_guidance(
    guidance: &str,
    config: &HeartbeatSettings,
    report: &mut DiagnosticCollector,
) -> Projection {
    let budget = config.context_projection_bytes.min(MAX_PROJECTION_BYTES);
    let text = guidance[..guidance.floor_char_boundary(budget)].to_owned();
    let truncated = text.len() < guidance.len();
    if truncated {
        let message = format!("a wake carries only the first {budget} of {} bytes", guidance.len());
        report.push(DiagnosticCode::HeartbeatTruncated, &Location::BODY, message);
    }
    Projection { text, truncated }
}

/// The location of a diagnostic in the policy file.
#[derive(Debug, Clone)]
struct Location {
    section: Option<&'static str>,
    field: Option<String>,
    line_and_column: Option<(u64, u64)>,
}

impl Location {
    const FILE: Self = Self { section: None, field: None, line_and_column: None };
    const BODY: Self = Self { section: Some("body"), field: None, line_and_column: None };

    fn front_matter(line: u64, column: u64) -> Self {
        Self { section: Some("frontmatter"), field: None, line_and_column: Some((line, column)) }
    }
}

#[derive(Default)]
struct DiagnosticCollector(Vec<Diagnostic>);

impl DiagnosticCollector {
    fn push(&mut self, code: DiagnosticCode, location: &Location, message: impl Into<String>) {
        let severity = match code {
            DiagnosticCode::HeartbeatPreferenceClamped
            | DiagnosticCode::HeartbeatPreferenceIgnored
            | DiagnosticCode::HeartbeatTruncated
            | DiagnosticCode::HeartbeatForeignFieldIgnored
            | DiagnosticCode::HeartbeatBodySettingIgnored => Severity::Warning,
            _ => Severity::Error,
        };
        let (line, column) = location.line_and_column.unzip();
        let (field, section) = (location.field.clone(), location.section.map(Into::into));
        let (message, source_path) = (message.into(), None);
        self.0.push(Diagnostic {
            code,
            severity,
            message,
            field,
            section,
            source_path,
            line,
            column,
        });
    }

    /// Records a diagnostic and returns `None`, for a parser that has no value to return.
    fn reject<T>(
        &mut self,
        code: DiagnosticCode,
        location: &Location,
        message: impl Into<String>,
    ) -> Option<T> {
        self.push(code, location, message);
        None
    }
}
