//! Redacting the strings in JSON.

use std::borrow::Cow;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Redactor;

/// The fields that hold what an agent, a command or a remote service has produced.
const TEXT_FIELDS: [&str; 27] = [
    "account",
    "action",
    "admission",
    "asks",
    "body",
    "comments",
    "denied",
    "denied_actions",
    "detail",
    "details",
    "error",
    "findings",
    "hint",
    "hit",
    "last_message",
    "message",
    "output",
    "reason",
    "reply",
    "report",
    "requests",
    "setup",
    "stderr",
    "stdout",
    "summary",
    "text",
    "warnings",
];

/// The fields that select a variant of an enum.
const TAG_FIELDS: [&str; 3] = ["code", "kind", "type"];

/// The strings of a JSON value that are redacted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fields {
    /// All of them. For data that Midwatch does not interpret.
    All,
    /// Those in fields of free text, at any depth. For a record whose ids, paths and commands must
    /// keep working even if a weak password occurs in them.
    Text,
}

impl Redactor {
    /// Returns the JSON text `json` with `fields` redacted. Text that is not JSON is redacted whole.
    pub fn redact_json<'t>(&self, json: &'t str, fields: Fields) -> Cow<'t, str> {
        self.rewrite_json(json, |value| match fields {
            Fields::All => self.redact_strings(value, &[]),
            Fields::Text => self.redact_text_fields(value),
        })
    }

    /// Returns `record` with all its strings but its tags redacted or, if that makes it invalid, only its
    /// free text. Returns `None` if it has no secret.
    pub fn redact_record<T: Serialize + DeserializeOwned>(
        &self,
        record: &T,
    ) -> serde_json::Result<Option<T>> {
        let json = serde_json::to_string(record)?;
        match self.rewrite_json(&json, |value| self.redact_strings(value, &TAG_FIELDS)) {
            Cow::Borrowed(_) => Ok(None),
            Cow::Owned(redacted) => serde_json::from_str(&redacted)
                .or_else(|_| serde_json::from_str(&self.redact_json(&json, Fields::Text)))
                .map(Some),
        }
    }

    /// Applies `redact`, which returns whether it has changed the value, to the JSON text `json`.
    fn rewrite_json<'t>(
        &self,
        json: &'t str,
        redact: impl FnOnce(&mut Value) -> bool,
    ) -> Cow<'t, str> {
        // Escaping hides no secret from the search, so most values are never parsed.
        if !self.contains_secret(json) {
            return Cow::Borrowed(json);
        }
        let Ok(mut value) = serde_json::from_str(json) else { return self.redact(json) };
        if redact(&mut value) { Cow::Owned(value.to_string()) } else { Cow::Borrowed(json) }
    }

    fn redact_text_fields(&self, value: &mut Value) -> bool {
        match value {
            Value::Array(items) => items
                .iter_mut()
                .fold(false, |changed, item| self.redact_text_fields(item) | changed),
            Value::Object(fields) => fields.iter_mut().fold(false, |changed, (name, field)| {
                let is_changed = if TEXT_FIELDS.contains(&name.as_str()) {
                    self.redact_strings(field, &TAG_FIELDS)
                } else {
                    self.redact_text_fields(field)
                };
                is_changed | changed
            }),
            _ => false,
        }
    }

    /// Redacts the strings in `value`, except in `skipped_fields`. Returns whether any has changed.
    fn redact_strings(&self, value: &mut Value, skipped_fields: &[&str]) -> bool {
        let redact_child = |changed, child| self.redact_strings(child, skipped_fields) | changed;
        match value {
            Value::String(text) => {
                let Cow::Owned(redacted) = self.redact(text) else { return false };
                *text = redacted;
                true
            }
            Value::Array(items) => items.iter_mut().fold(false, redact_child),
            Value::Object(fields) => fields
                .iter_mut()
                .filter(|(name, _)| !skipped_fields.contains(&name.as_str()))
                .map(|(_, field)| field)
                .fold(false, redact_child),
            _ => false,
        }
    }
}
