//! Runs the crates' public parsers on mutated input. Each private parser has a `fuzzed_` test in
//! its own module, so the filter `fuzzed_` runs all fuzz tests.

mod commands;
mod files;
mod logs;
mod messages;
mod values;

const JSON: &str = r#"{¦}¦[¦]¦:¦,¦null¦true¦1.0¦-0¦""¦\u0000¦\ud800¦\u003c¦\\¦\"¦<¦{"a":[]}¦ "#;
