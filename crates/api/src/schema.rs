//! JSON Schemas for external types that provide none.

use schemars::JsonSchema;

/// An RFC 3339 timestamp.
// Use it as the schema of a `Timestamp` field: `#[schemars(with = "DateTime")]`.
#[derive(JsonSchema)]
#[schemars(inline, extend("format" = "date-time"))]
pub struct DateTime(pub String);
