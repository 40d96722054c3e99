//! JSON Schemas for results. A schema must be self-contained: no file or URL is loaded for it.

use std::error::Error;

use boon::{CompileError, Compiler, Draft, SchemaIndex, Schemas, SchemeUrlLoader};
use midwatch_api::RawJson;
use midwatch_api::limits::SCHEMA_REFERENCES;
use midwatch_api::text::truncate_first_line;
use serde_json::Value;

const SCHEMA_URL: &str = "step:///schema";

/// A compiled JSON Schema for the result of a step.
pub struct Schema {
    schemas: Schemas,
    index: SchemaIndex,
}

impl Schema {
    /// Compiles `schema`, as draft 2020-12 by default. The error describes why it is invalid.
    pub fn compile(schema: &RawJson) -> Result<Self, String> {
        let invalid =
            |cause: &dyn Error| format!("its schema does not compile: {}", format_error(cause));
        let (mut compiler, mut schemas) = (Compiler::new(), Schemas::new());
        compiler.set_default_draft(Draft::V2020_12);
        // Replace the default loader, which reads files, with one that supports no URL scheme.
        compiler.use_loader(Box::new(SchemeUrlLoader::new()));
        let document: Value = schema.decode().map_err(|cause| invalid(&cause))?;
        SCHEMA_REFERENCES
            .check("its schema", count_references(&document))
            .map_err(|error| error.message)?;
        compiler.add_resource(SCHEMA_URL, document).map_err(|cause| invalid(&cause))?;
        match compiler.compile(SCHEMA_URL, &mut schemas) {
            Ok(index) => Ok(Self { schemas, index }),
            Err(
                CompileError::LoadUrlError { url, .. } | CompileError::UnsupportedUrlScheme { url },
            ) => {
                let url = url.trim_start_matches("step:///");
                Err(format!("its schema refers to {url}, and a schema must be self-contained"))
            }
            Err(cause) => Err(invalid(&cause)),
        }
    }

    /// Validates `value`. The error gives the location and the cause of each violation.
    pub fn validate(&self, value: &RawJson) -> Result<(), String> {
        let value: Value = value.decode().map_err(|cause| cause.to_string())?;
        self.schemas.validate(&value, self.index).map_err(|error| {
            // The first line only names the schema.
            let text = error.to_string();
            join_lines(text.split_once('\n').map_or(&text, |(_, violations)| violations))
        })
    }
}

fn count_references(schema: &Value) -> usize {
    let is_reference = |key: &str| matches!(key, "$ref" | "$dynamicRef" | "$recursiveRef");
    match schema {
        Value::Array(items) => items.iter().map(count_references).sum(),
        Value::Object(fields) => fields
            .iter()
            .map(|(key, value)| usize::from(is_reference(key)) + count_references(value))
            .sum(),
        _ => 0,
    }
}

fn format_error(error: &dyn Error) -> String {
    join_lines(&format!("{error:#}"))
}

fn join_lines(text: &str) -> String {
    let lines: Vec<_> = text.lines().map(|line| line.trim_start_matches([' ', '-'])).collect();
    truncate_first_line(&lines.join("; "), 2000)
}
