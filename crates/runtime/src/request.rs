//! Decodes and validates requests: size limits, NUL bytes and unknown fields.

use std::collections::BTreeMap;

use midwatch_api::limits::{ENVIRONMENT, ITEMS, check_argument};
use midwatch_api::ops::Operation;
use midwatch_api::text::truncate_first_line;
use midwatch_api::{Code, Context, Result};
use serde_json::Value;
use serde_json::value::RawValue;

/// Free-text fields, each of which has a limit of its own. Any other string may become a path, a
/// process argument or an environment variable, and is validated as one.
const FREE_TEXT_FIELDS: [&str; 12] = [
    "prompt",
    "text",
    "texts",
    "description",
    "metadata",
    "summary",
    "reason",
    "body",
    "value",
    "input",
    "response",
    "arguments",
];

pub(crate) fn decode_request<O: Operation>(request: &[u8]) -> Result<O> {
    let malformed = |cause: String| {
        Code::Usage.with_message(format!("the request to `{}` is malformed: {cause}", O::NAME))
    };
    let decoded: O =
        serde_json::from_slice(request).map_err(|error| malformed(error.to_string()))?;
    // serde cannot deny unknown fields beside flattened ones, and a misspelled `verify` or
    // `dry_run` must not be ignored. So the request is re-encoded and compared. The CLI's requests
    // round-trip byte for byte, which skips the comparison of fields.
    let reencoded = encode_validated(&decoded)?;
    if reencoded.as_bytes() != request
        && let [Ok(sent), Ok(retained)] =
            [request, reencoded.as_bytes()].map(serde_json::from_slice)
        && let Some(field) = find_dropped_field(&sent, &retained)
    {
        return Err(malformed(format!("unknown field `{field}`")));
    }
    Ok(decoded)
}

/// Encodes `request` as JSON. Fails if a field exceeds a limit, or is not a valid process argument.
pub fn encode_validated(request: &impl Operation) -> Result<String> {
    let json = serde_json::to_string(request).context("encode the request")?;
    // A list item takes at least two bytes, so most requests are too short to exceed any limit.
    if json.len() > 2 * ITEMS.max || json.contains(r"\u0000") {
        validate_field("the request", &json)?;
    }
    Ok(json)
}

fn validate_field(field: &str, json: &str) -> Result<()> {
    let label = format_args!("`{field}`");
    match json.as_bytes().first() {
        _ if FREE_TEXT_FIELDS.contains(&field) => Ok(()),
        Some(b'"') => check_argument(label, &parse_json::<String>(json)?),
        Some(b'[') => {
            let items: Vec<&RawValue> = parse_json(json)?;
            ITEMS.check(label, items.len())?;
            items.iter().try_for_each(|item| validate_field(field, item.get()))
        }
        Some(b'{') if field == "environment" => validate_environment(&parse_json(json)?),
        Some(b'{') => {
            let fields: BTreeMap<String, &RawValue> = parse_json(json)?;
            fields.iter().try_for_each(|(name, value)| validate_field(name, value.get()))
        }
        _ => Ok(()),
    }
}

fn validate_environment(variables: &BTreeMap<String, String>) -> Result<()> {
    ITEMS.check("the environment", variables.len())?;
    let mut size = 0;
    for (name, value) in variables {
        let variable = format!("{name}={value}");
        check_argument(
            format_args!("the variable {:?}", truncate_first_line(name, 100)),
            &variable,
        )?;
        size += variable.len();
    }
    ENVIRONMENT.check("the environment", size)
}

fn parse_json<'a, T: serde::Deserialize<'a>>(json: &'a str) -> Result<T> {
    serde_json::from_str(json).context("read the request")
}

/// Returns the name of a field that is not null in `sent` and is missing from `retained`.
fn find_dropped_field<'a>(sent: &'a Value, retained: &Value) -> Option<&'a str> {
    match (sent, retained) {
        (Value::Object(sent), Value::Object(retained)) => {
            sent.iter().find_map(|(name, value)| match retained.get(name) {
                Some(retained) => find_dropped_field(value, retained),
                None => (!value.is_null()).then_some(name.as_str()),
            })
        }
        (Value::Array(sent), Value::Array(retained)) => sent
            .iter()
            .zip(retained)
            .find_map(|(sent, retained)| find_dropped_field(sent, retained)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use midwatch_api::ops::Open;

    use super::*;

    #[test]
    fn fuzzed_requests_have_no_nul_outside_free_text_fields() {
        let seed = r#"{"folder":"/a","prompt":"b\u0000","verify":"c","allow":["d"],"timeout":9,
            "environment":{"prompt":"e"}}"#;
        midwatch_fuzz::Fuzzer::new(&[seed], r"\u0000¦\\u0000¦null¦[¦{¦name").fuzz_bytes(
            |request| {
                let Ok(mut open) = decode_request::<Open>(request) else { return false };
                open.prompt.text.clear();
                let json = serde_json::to_string(&open).unwrap();
                assert!(!json.replace(r"\\", "").contains(r"\u0000"));
                true
            },
        );
    }
}
