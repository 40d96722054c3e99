//! Cursor pagination, which all list operations share.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ops::{Operation, clamp_page_size};

/// Selects a page of a list. A page with fewer entries than `limit` is the last.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(bound(deserialize = "Id: Deserialize<'de>"))]
pub struct PageRequest<Id> {
    /// The maximum number of entries: 50 by default, and at most 1000.
    pub limit: Option<u32>,
    /// The id of the last entry of the previous page.
    pub before: Option<Id>,
}

impl<Id> Default for PageRequest<Id> {
    fn default() -> Self {
        Self { limit: None, before: None }
    }
}

impl<Id> PageRequest<Id> {
    /// Selects the first `limit` entries.
    pub fn with_limit(limit: u32) -> Self {
        Self { limit: Some(limit), before: None }
    }

    /// Returns the page size, with the default and the maximum applied.
    pub fn get_page_size(&self) -> u32 {
        clamp_page_size(self.limit.unwrap_or(50))
    }
}

/// An operation that returns one page of a list.
pub trait Paged: Operation<Reply = Vec<Self::Entry>> {
    /// The element type of the list.
    type Entry;
    /// The type of the pagination cursor.
    type Id;

    /// Returns the request's page selection.
    fn page(&mut self) -> &mut PageRequest<Self::Id>;

    /// Returns the cursor of the page after `entry`, or `None` if `entry` cannot be a cursor.
    fn id(entry: &Self::Entry) -> Option<Self::Id>;
}

/// Implements [`Paged`] for a request that has a field `page`: `Request => Entry, Id, |entry|
/// cursor;`.
macro_rules! paged {
    ($($request:ty => $entry:ty, $id:ty, |$binding:ident| $cursor:expr;)*) => {$(
        impl $crate::page::Paged for $request {
            type Entry = $entry;
            type Id = $id;

            fn page(&mut self) -> &mut $crate::page::PageRequest<$id> {
                &mut self.page
            }

            fn id($binding: &$entry) -> Option<$id> {
                Option::from($cursor)
            }
        }
    )*};
}
pub(crate) use paged;
