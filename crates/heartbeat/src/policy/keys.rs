//! The valid keys of the front matter, and the diagnostics for unknown keys.

use midwatch_api::heartbeat::DiagnosticCode;

use super::yaml::Value;

/// Every valid key, as a dotted path.
const KEYS: [&str; 12] = [
    "version",
    "enabled",
    "summary",
    "preferences",
    "preferences.min_interval",
    "preferences.active_hours",
    "preferences.quiet_windows",
    "context",
    "context.include",
    "WINDOW.timezone",
    "WINDOW.start",
    "WINDOW.end",
];
pub(super) const WINDOW: &str = "WINDOW";

const SUMMARY_SYNONYMS: &[&str] = &["description", "title", "name"];

/// The names that other tools use for these keys.
const SYNONYMS: [(&str, &[&str]); 7] = [
    ("summary", SUMMARY_SYNONYMS),
    ("enabled", &["disabled", "active"]),
    ("preferences.min_interval", &["interval", "every", "frequency"]),
    ("preferences.quiet_windows", &["quiet_hours", "quiet"]),
    ("WINDOW.timezone", &["tz", "zone"]),
    ("WINDOW.start", &["from"]),
    ("WINDOW.end", &["to", "until"]),
];

/// Keys that a policy, being only advisory, must not set, each with a hint on where to set it.
const FORBIDDEN: [(&[&str], &str); 6] = [
    (&["cron", "schedule", "schedules"], "a fixed time belongs to `midwatch schedule add`"),
    (&["task", "tasks", "queue"], "work is queued with `midwatch task add`"),
    (&["lease", "leases", "claim", "claim_token"], "leases belong to `midwatch task`"),
    (
        &["tools", "permissions", "allow", "model", "provider"],
        "it belongs in AGENT.md or the config",
    ),
    (&["command", "run", "wake_if", "verify", "env", "hooks"], "it belongs in the user's config"),
    (
        &["wake_cooldown", "max_wakes_per_day", "max_wakes_per_cycle", "default_interval"],
        "it belongs under [heartbeat] in the config",
    ),
];

/// Words that mark a key as a limit on when or how often the agent is woken, or on what it may do.
const LIMIT_WORDS: &str = "max maximum min minimum limit limits cap budget cost quota rate throttle interval \
    period cadence cooldown timeout hours days weekdays weekends quiet pause paused enable enabled disable \
    disabled until expires expiry skip only deny readonly permission permissions tools sandbox";

/// Normalizes `key`: `Quiet-Windows` becomes `quiet_windows`.
pub(super) fn normalize_key(key: &str) -> String {
    key.trim().to_ascii_lowercase().replace(['-', ' '], "_")
}

/// Whether a diagnostic may quote `key`. Other text may be a secret value that is missing its key.
pub(super) fn is_quotable(key: &str) -> bool {
    (1..=32).contains(&key.len())
        && key
            .chars()
            .all(|character| character.is_ascii_alphabetic() || matches!(character, '_' | '.'))
}

/// Returns the keys that are valid in `parent`, which is empty for the top level.
pub(super) fn list_child_keys(parent: &str) -> impl Iterator<Item = &'static str> {
    KEYS.iter().map(|key| split_key_path(key)).filter(move |key| key.0 == parent).map(|key| key.1)
}

/// Whether ignoring `key`, or a key within its `value`, could wake the agent against its author's
/// intent. That is so for a limit, and for what may be a misspelled or misplaced key of ours.
fn may_be_setting(key: &str, value: &Value) -> bool {
    let snake_case: String = key
        .chars()
        .flat_map(|character| {
            character.is_uppercase().then_some('_').into_iter().chain([character])
        })
        .collect();
    let is_limit = |key: String| {
        key.split(['_', '.']).any(|word| LIMIT_WORDS.split(' ').any(|limit| limit == word))
    };
    let name = normalize_key(key);
    let is_title = SUMMARY_SYNONYMS.contains(&&*name);
    suggest_key(&name).is_some() && !is_title
        || find_forbidden_hint(&name).is_some()
        || is_limit(name)
        || is_limit(normalize_key(&snake_case))
        || contains_setting(value)
}

fn contains_setting(value: &Value) -> bool {
    match value {
        Value::Null | Value::Scalar(_) => false,
        Value::List(items) => items.iter().any(|item| contains_setting(&item.value)),
        Value::Map(entries) => entries.iter().any(|(key, value)| {
            // Other tools' metadata has these too, and they restrict nothing.
            matches!(&key.value, Value::Scalar(key)
                if !["version", "summary"].contains(&&**key) && may_be_setting(key, &value.value))
        }),
    }
}

fn find_forbidden_hint(key: &str) -> Option<&'static str> {
    FORBIDDEN.iter().find(|(keys, _)| keys.contains(&key)).map(|(_, hint)| *hint)
}

/// Returns the diagnostic for a `raw_key` that is not valid in `parent`. It is a warning for
/// another tool's key at the top level.
pub(super) fn diagnose_unknown_key(
    parent: &str,
    raw_key: &str,
    value: &Value,
) -> (DiagnosticCode, String) {
    let key = &*normalize_key(raw_key);
    if let Some(hint) = find_forbidden_hint(key) {
        return (
            DiagnosticCode::HeartbeatForbiddenField,
            format!("a policy cannot set `{key}`; {hint}"),
        );
    }
    let hint = match suggest_key(key).map(split_key_path) {
        Some((section, name)) if section == parent => format!("did you mean `{name}`?"),
        Some(("", name)) => format!("did you mean `{name}`, at the top?"),
        Some((WINDOW, name)) => format!("did you mean `{name}`, in a window?"),
        Some((section, name)) => format!("did you mean `{name}`, under `{section}`?"),
        None => {
            format!("the keys here are {}", list_child_keys(parent).collect::<Vec<_>>().join(", "))
        }
    };
    let key = if is_quotable(key) { format!(" `{key}`") } else { String::new() };
    if parent.is_empty() && !may_be_setting(raw_key, value) {
        let message = format!("the unknown key{key} is ignored; {hint}");
        return (DiagnosticCode::HeartbeatForeignFieldIgnored, message);
    }
    (DiagnosticCode::HeartbeatUnsupportedField, format!("unknown key{key}; {hint}"))
}

fn suggest_key(key: &str) -> Option<&'static str> {
    let name = split_key_path(key).1;
    let synonym = SYNONYMS.iter().find(|(_, others)| others.contains(&name)).map(|entry| entry.0);
    let distances =
        KEYS.map(|known| (strsim::damerau_levenshtein(split_key_path(known).1, name), known));
    let closest = distances.into_iter().min().filter(|&(edits, _)| edits <= 2.min(name.len() / 3));
    synonym.or(closest.map(|(_, known)| known))
}

fn split_key_path(key: &str) -> (&str, &str) {
    key.rsplit_once('.').unwrap_or(("", key))
}
