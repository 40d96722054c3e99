//! Typed values in columns.

use std::borrow::Cow;
use std::fmt::Display;
use std::str::FromStr;

use midwatch_redact::{Fields, get_redactor};
use rusqlite::ToSql;
use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ValueRef};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A value stored as JSON, without the secrets in its fields of free text.
#[derive(Debug)]
pub struct Json<T>(pub T);

impl<T: Serialize> ToSql for Json<T> {
    fn to_sql(&self, parameter: Assign) -> rusqlite::Result<()> {
        let json = serde_json::to_string(&self.0)
            .map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))?;
        match get_redactor().redact_json(&json, Fields::Text) {
            Cow::Borrowed(_) => json.into_sql(parameter),
            Cow::Owned(redacted) => redacted.into_sql(parameter),
        }
    }
}

impl<T: DeserializeOwned> FromSql for Json<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map(Self).map_err(FromSqlError::other)
    }
}

/// A value stored as text, through `Display` and `FromStr`.
#[derive(Debug)]
pub struct Text<T>(pub T);

impl<T: Display> ToSql for Text<T> {
    fn to_sql(&self, parameter: Assign) -> rusqlite::Result<()> {
        self.0.to_string().into_sql(parameter)
    }
}

impl<T: FromStr<Err: std::error::Error + Send + Sync + 'static>> FromSql for Text<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        value.as_str()?.parse().map(Self).map_err(FromSqlError::other)
    }
}
