//! Derives a tool's argument schema from its operation, and builds a request from a tool call.

use midwatch_api::tool::{CallOrigin, CallTool};
use midwatch_api::{Code, Result};
use midwatch_runtime::operation::OperationSpec;
use schemars::Schema;
use schemars::generate::SchemaSettings;
use schemars::transform::{RecursiveTransform, Transform};
use serde_json::{Map, Value, json};

/// The request fields that a model cannot set. `follow` is one because a tool's reply must be
/// finite.
const HIDDEN_FIELDS: [&str; 3] = ["key", "environment", "follow"];
/// This field defaults to the MCP server's working directory, and is resolved against it.
const DIRECTORY_FIELD: &str = "folder";
/// This field is resolved against the MCP server's working directory, and has no default.
const SOURCE_FIELD: &str = "source";

pub(super) struct ArgumentSchema {
    /// The request's schema without the hidden fields.
    pub schema: Map<String, Value>,
    fields: Vec<String>,
}

impl ArgumentSchema {
    pub fn from_operation(spec: &OperationSpec) -> Self {
        let settings = SchemaSettings::default().with(|settings| settings.inline_subschemas = true);
        let mut schema = (spec.request_schema)(&mut settings.into_generator());
        RecursiveTransform(simplify_schema).transform(&mut schema);
        let mut schema = std::mem::take(schema.ensure_object());
        schema.remove("description");
        let mut fields = Vec::new();
        if let Value::Object(properties) = schema.entry("properties").or_insert(json!({})) {
            fields.extend(properties.keys().cloned());
            properties.retain(|name, _| !HIDDEN_FIELDS.contains(&name.as_str()));
        }
        if let Some(Value::Array(required)) = schema.get_mut("required") {
            required.retain(|name| {
                name != DIRECTORY_FIELD && HIDDEN_FIELDS.iter().all(|hidden| name != hidden)
            });
        }
        Self { schema, fields }
    }

    /// Builds the operation's request from `call`. An unknown argument is an error, since ignoring
    /// a misspelled `verify` would skip the check.
    pub fn build_request(&self, call: CallTool) -> Result<Map<String, Value>> {
        let CallTool { key, name, mut arguments, origin } = call;
        let known = || {
            self.fields.iter().map(String::as_str).filter(|field| !HIDDEN_FIELDS.contains(field))
        };
        if let Some(unknown) =
            arguments.keys().find(|argument| known().all(|field| field != *argument))
        {
            let hint = format!("Its arguments are: {}.", known().collect::<Vec<_>>().join(", "));
            return Err(Code::Usage
                .with_message(format!("`{name}` takes no `{unknown}`"))
                .hint(hint));
        }
        arguments.retain(|_, value| !value.is_null());
        let mut supplied = vec![("key", json!(key))];
        if let Some(CallOrigin { directory, environment }) = origin {
            let resolved = |field| Some(directory.join(arguments.get(field)?.as_str()?));
            let paths = [
                (DIRECTORY_FIELD, resolved(DIRECTORY_FIELD).or(Some(directory.clone()))),
                (SOURCE_FIELD, resolved(SOURCE_FIELD)),
            ];
            supplied.extend(
                paths
                    .into_iter()
                    .filter_map(|(field, path)| Some((field, path?.to_string_lossy().into()))),
            );
            supplied.push(("environment", json!(environment)));
        }
        supplied.retain(|(field, _)| self.fields.iter().any(|declared| declared == field));
        arguments.extend(supplied.into_iter().map(|(field, value)| (field.to_owned(), value)));
        Ok(arguments)
    }
}

/// Reduces `schema` to the subset of JSON Schema that all model APIs accept: one type per field,
/// and no nulls.
fn simplify_schema(schema: &mut Schema) {
    let Some(schema) = schema.as_object_mut() else { return };
    // An optional enum with documented variants is generated as an `anyOf` of a `oneOf` and null.
    if let Some(names) = schema.get("anyOf").and_then(|choices| choices[0]["oneOf"].as_array()) {
        let variant_names = names.iter().map(|variant| {
            variant["enum"].as_array().cloned().unwrap_or_else(|| vec![variant["const"].clone()])
        });
        let names: Value = variant_names.flatten().collect();
        schema.remove("anyOf");
        schema.extend([("type".into(), json!("string")), ("enum".into(), names)]);
    }
    schema.retain(|keyword, value| keyword != "format" && !value.is_null());
    for keyword in ["type", "enum"] {
        if let Some(Value::Array(choices)) = schema.get_mut(keyword) {
            choices.retain(|choice| !choice.is_null() && choice != "null");
        }
    }
    if let Some(kind) = schema.get_mut("type")
        && let Some([only]) = kind.as_array().map(Vec::as_slice)
    {
        *kind = only.clone();
    }
}
