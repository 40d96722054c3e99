//! Helpers for common queries: single columns and paginated listings.

use midwatch_api::page::PageRequest;
use rusqlite::types::FromSql;
use rusqlite::{Connection, Params, Result, Row, params_from_iter};

use crate::{Json, Text};

/// Queries of one column.
pub trait Select {
    /// Runs `sql` with the parameters `values`, and returns the first column of each row.
    fn select_column<T: FromSql>(&self, sql: &str, values: impl Params) -> Result<Vec<T>>;

    /// Like [`select_column`](Self::select_column), for a column of [`Text`] values.
    fn select_text_column<T>(&self, sql: &str, values: impl Params) -> Result<Vec<T>>
    where
        Text<T>: FromSql,
    {
        Ok(self.select_column(sql, values)?.into_iter().map(|Text(value)| value).collect())
    }

    /// Like [`select_column`](Self::select_column), for a column of [`Json`] values.
    fn select_json_column<T>(&self, sql: &str, values: impl Params) -> Result<Vec<T>>
    where
        Json<T>: FromSql,
    {
        Ok(self.select_column(sql, values)?.into_iter().map(|Json(value)| value).collect())
    }
}

impl Select for Connection {
    fn select_column<T: FromSql>(&self, sql: &str, values: impl Params) -> Result<Vec<T>> {
        self.prepare_cached(sql)?.query_map(values, |row| row.get(0))?.collect()
    }
}

/// A query for a page of a table whose rows have a `position`, newest first.
#[derive(Debug)]
#[must_use]
pub struct PageQuery {
    conditions: Vec<String>,
    values: Vec<String>,
    limit: i64,
}

impl PageQuery {
    /// Returns a query for `page` of `table`. `id_column` holds the ids that the page's cursor
    /// refers to.
    pub fn new(table: &str, id_column: &str, page: PageRequest<impl ToString>) -> Self {
        Self { limit: page.get_page_size().into(), ..Self::unpaginated() }.with_bound_condition(
            &format!("position < (SELECT position FROM {table} WHERE {id_column} = ?)"),
            page.before,
        )
    }

    /// Returns a query for all rows, without pagination.
    pub fn unpaginated() -> Self {
        Self { conditions: vec!["true".into()], values: Vec::new(), limit: i64::MAX }
    }

    /// Keeps the rows that meet `condition`, if there is one.
    pub fn with_condition(mut self, condition: Option<&str>) -> Self {
        self.conditions.extend(condition.map(str::to_owned));
        self
    }

    /// Keeps the rows that meet `condition`, with `value` bound to its parameter. It has no effect
    /// if `value` is `None`.
    pub fn with_bound_condition(mut self, condition: &str, value: Option<impl ToString>) -> Self {
        self.values.extend(value.as_ref().map(ToString::to_string));
        self.with_condition(value.map(|_| condition))
    }

    /// Like [`select_rows`](Self::select_rows), for a `select` of one column of [`Json`] values.
    pub fn select_json_column<T>(self, db: &Connection, select: &str) -> Result<Vec<T>>
    where
        Json<T>: FromSql,
    {
        self.select_rows(db, select, |row| row.get(0).map(|Json(value)| value))
    }

    /// Runs `select`, a statement without a `WHERE` clause, and maps each row with `map_row`.
    pub fn select_rows<T>(
        self,
        db: &Connection,
        select: &str,
        map_row: impl FnMut(&Row<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let (conditions, limit) = (self.conditions.join(" AND "), self.limit);
        let sql = format!("{select} WHERE {conditions} ORDER BY position DESC LIMIT {limit}");
        db.prepare_cached(&sql)?.query_map(params_from_iter(self.values), map_row)?.collect()
    }
}
