//! JSON that is forwarded with its key order and number formatting preserved.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

/// Values that are nested deeper than this are compared as text.
const MAX_COMPARISON_DEPTH: u32 = 64;

/// The characters that Go's JSON encoder, which Yield uses, escapes.
const GO_ESCAPES: [(char, &str); 5] = [
    ('<', r"\u003c"),
    ('>', r"\u003e"),
    ('&', r"\u0026"),
    ('\u{2028}', r"\u2028"),
    ('\u{2029}', r"\u2029"),
];

/// Any JSON value.
// Key order and number formatting are preserved. Whitespace and the `GO_ESCAPES` are removed, so
// that a value is identical after a round trip through a workflow's log. Serde cannot deserialize
// this type inside a flattened, untagged or internally tagged type.
#[derive(Debug, Default, Clone, Serialize, JsonSchema)]
#[schemars(inline)]
pub struct RawJson(Box<RawValue>);

impl RawJson {
    /// Serializes `value`. Panics if `value` has no JSON representation.
    pub fn from_value(value: &impl Serialize) -> Self {
        Self(to_raw_value(value).expect("the value is serializable as JSON"))
    }

    /// Returns the JSON text.
    pub fn as_str(&self) -> &str {
        self.0.get()
    }

    /// Deserializes the value as `T`.
    pub fn decode<'a, T: Deserialize<'a>>(&'a self) -> serde_json::Result<T> {
        serde_json::from_str(self.as_str())
    }

    /// Returns the maximum nesting depth of arrays and objects.
    pub fn measure_depth(&self) -> usize {
        let (mut bytes, mut in_string) = (self.as_str().bytes(), false);
        let (mut depth, mut max_depth) = (0, 0);
        while let Some(byte) = bytes.next() {
            match byte {
                b'\\' => _ = bytes.next(),
                b'"' => in_string = !in_string,
                b'[' | b'{' if !in_string => {
                    (depth, max_depth) = (depth + 1, max_depth.max(depth + 1));
                }
                b']' | b'}' if !in_string => depth -= 1,
                _ => {}
            }
        }
        max_depth
    }

    /// Returns the value indented and without redundant escapes, or unchanged if that would
    /// reformat a number.
    pub fn to_pretty_string(&self) -> String {
        self.to_lossless_value().map_or_else(|| self.to_string(), |value| format!("{value:#}"))
    }

    /// Returns the value without redundant escapes, or unchanged if that would reformat a number.
    pub fn to_compact_string(&self) -> String {
        self.to_lossless_value().map_or_else(|| self.to_string(), |value| value.to_string())
    }

    /// Returns the content of a string, and any other value as compact JSON.
    pub fn to_display_text(&self) -> String {
        self.decode().unwrap_or_else(|_| self.to_compact_string())
    }

    fn to_lossless_value(&self) -> Option<Value> {
        self.decode().ok().filter(|value: &Value| Self::from_value(value) == *self)
    }
}

/// Ignores key order and string escapes. Numbers are compared as text.
impl PartialEq for RawJson {
    fn eq(&self, other: &Self) -> bool {
        are_equivalent(&self.0, &other.0, MAX_COMPARISON_DEPTH)
    }
}

impl Eq for RawJson {}

fn are_equivalent(left: &RawValue, right: &RawValue, depth: u32) -> bool {
    fn parse_both<'a, T: Deserialize<'a>>(left: &'a str, right: &'a str) -> Option<(T, T)> {
        serde_json::from_str(left).ok().zip(serde_json::from_str(right).ok())
    }
    let (left, right) = (left.get(), right.get());
    if left == right || depth == 0 {
        left == right
    } else if let Some((left, right)) = parse_both::<BTreeMap<String, &RawValue>>(left, right) {
        left.keys().eq(right.keys())
            && left
                .values()
                .zip(right.values())
                .all(|(left, right)| are_equivalent(left, right, depth - 1))
    } else if let Some((left, right)) = parse_both::<Vec<&RawValue>>(left, right) {
        left.len() == right.len()
            && left.iter().zip(right).all(|(left, right)| are_equivalent(left, right, depth - 1))
    } else {
        parse_both::<String>(left, right).is_some_and(|(left, right)| left == right)
    }
}

impl<'de> Deserialize<'de> for RawJson {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        match normalize_json(raw.get()) {
            text if text.len() == raw.get().len() => Ok(Self(raw)),
            text => RawValue::from_string(text).map(Self).map_err(D::Error::custom),
        }
    }
}

/// Removes the whitespace and the [`GO_ESCAPES`] from the valid JSON text `json`.
fn normalize_json(mut json: &str) -> String {
    let (mut normalized, mut in_string) = (String::with_capacity(json.len()), false);
    while let Some(start) =
        json.bytes().position(|byte| matches!(byte, b'"' | b'\\') || (!in_string && byte <= b' '))
    {
        normalized.push_str(&json[..start]);
        json = &json[start..];
        let mut length = if json.starts_with('\\') { 2 } else { 1 };
        in_string ^= json.starts_with('"');
        if let Some((character, escape)) =
            GO_ESCAPES.iter().find(|(_, escape)| json.starts_with(escape))
        {
            normalized.push(*character);
            length = escape.len();
        } else {
            normalized.push_str(json[..length].trim_ascii());
        }
        json = &json[length..];
    }
    normalized + json
}

/// Adds to `json` the escapes that Yield writes, and therefore includes in its hashes.
pub fn add_go_escapes(json: String) -> String {
    // In JSON, these characters occur only inside strings.
    let escape = |json: String, (character, escape): (char, &str)| {
        if json.contains(character) { json.replace(character, escape) } else { json }
    };
    GO_ESCAPES.into_iter().fold(json, escape)
}

impl FromStr for RawJson {
    type Err = serde_json::Error;

    fn from_str(text: &str) -> serde_json::Result<Self> {
        serde_json::from_str(text.trim_start_matches('\u{feff}'))
    }
}

impl fmt::Display for RawJson {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_json(text: &str) -> RawJson {
        text.parse().unwrap()
    }

    #[test]
    fn parsing_removes_whitespace_and_preserves_formatting() {
        let value = parse_json("{ \"z \\\\\": [1.0, 1E3],\r\n \"a\": \" \\\" \\u00e9\" }");
        assert_eq!(value.as_str(), r#"{"z \\":[1.0,1E3],"a":" \" \u00e9"}"#);
        assert_eq!(value.to_pretty_string(), value.as_str());
        assert_eq!(parse_json(r#"["\u003c"]"#).to_pretty_string(), "[\n  \"<\"\n]");
    }

    #[test]
    fn go_escapes_round_trip() {
        let text = "[\"<\\\\u003c\\\\&> \u{2028}\\u003C\"]";
        assert_eq!(parse_json(text).as_str(), text);
        assert_eq!(parse_json(&add_go_escapes(text.into())).as_str(), text);
    }

    #[test]
    fn equality_ignores_escapes_and_key_order_but_compares_all_digits() {
        assert_eq!(
            parse_json(r#"{"a":["\u003c"],"b":1.50}"#),
            parse_json(r#"{"b":1.50,"a":["<"]}"#)
        );
        assert_ne!(
            parse_json("[123456789012345678901234567890]"),
            parse_json("[123456789012345678901234567891]")
        );
        assert_ne!(parse_json("[1]"), parse_json("[1,1]"));
        assert_ne!(parse_json(r#"{"a":1}"#), parse_json(r#"{"b":1}"#));
    }
}
