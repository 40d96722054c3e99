//! Parses the front matter into a tree in which every key and value has a source location.

use std::fmt;

use midwatch_api::heartbeat::DiagnosticCode;
use midwatch_api::limits::FRONT_MATTER_DEPTH;
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::{Error, Spanned};

use super::{DiagnosticCollector, Location};

pub(super) type Node = Spanned<Value>;

/// A YAML value. Quoting has no effect: the type of a scalar depends only on its key.
#[derive(Debug)]
pub(super) enum Value {
    Null,
    Scalar(String),
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
}

pub(super) fn parse(yaml: &str, report: &mut DiagnosticCollector) -> Option<Node> {
    // Each expansion of an alias counts towards these limits, so they stop an alias bomb early.
    let budget = serde_saphyr::budget! { max_nodes: 4096, max_depth: FRONT_MATTER_DEPTH.max, max_total_scalar_bytes: 1 << 17 };
    let options =
        serde_saphyr::options! { budget: budget, strict_booleans: true, with_snippet: false };
    serde_saphyr::from_str_with_options(yaml, options).unwrap_or_else(|error: Error| {
        let (line, column) =
            error.location().map_or((1, 1), |location| (location.line(), location.column()));
        let message =
            format!("the front matter is not valid YAML: {}", summarize_parse_error(&error));
        report.reject(
            DiagnosticCode::HeartbeatMalformedFrontmatter,
            &Location::front_matter(line, column),
            message,
        )
    })
}

/// Returns the parser's message without the appended location and without quoted file content.
fn summarize_parse_error(error: &Error) -> String {
    let text = error.to_string();
    if ["budget", "limit exceeded"].iter().any(|marker| text.contains(marker)) {
        return "the expanded document exceeds the size limit of a policy".into();
    }
    let line = text.lines().next().unwrap_or_default();
    let words = line.split(" at line ").next().and_then(|prefix| prefix.split([':', '`']).next());
    words.unwrap_or_default().trim().to_owned()
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(ValueVisitor)
    }
}

struct ValueVisitor;

macro_rules! scalars {
    ($($method:ident: $kind:ty),*) => {$(
        fn $method<E>(self, value: $kind) -> Result<Value, E> {
            Ok(Value::Scalar(value.to_string()))
        }
    )*};
}

impl<'de> Visitor<'de> for ValueVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a YAML value")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let items = std::iter::from_fn(|| items.next_element().transpose());
        items.collect::<Result<_, _>>().map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let entries = std::iter::from_fn(|| entries.next_entry().transpose());
        entries.collect::<Result<_, _>>().map(Value::Map)
    }
}
