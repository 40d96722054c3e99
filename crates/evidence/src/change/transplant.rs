//! The combination of a file's old code with its new tests.

use super::ChangedFile;
use super::path::{Language, detect_language, get_file_name, is_entry_point};
use super::suite::{InlineItem, Suite, extract_suites, is_test_file};
use super::text::contains_any;

/// How to get a file's old non-test code with its new tests.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Transplant {
    /// Take the new file, or its deletion.
    WholeFile,
    /// Use this content.
    Text(String),
}

/// Returns how to combine the old code of `file` with its new tests, or `None` to keep the old file.
pub fn transplant_tests(file: &ChangedFile) -> Option<Transplant> {
    if is_test_file(file) || file.old.is_none() && may_be_test_module(file) {
        return Some(Transplant::WholeFile);
    }
    file.old.as_ref().and(file.new.as_ref())?;
    let [old, new] = extract_suites(file)?;
    let get_code = |item: &InlineItem| file.new_text().get(item.range.clone()).unwrap_or_default();
    let mut pending: Vec<_> = new.inline_items.iter().collect();
    let mut edits = Vec::new();
    // An item is replaced in place, because the order of macro definitions matters.
    for item in &old.inline_items {
        let index = pending.iter().position(|other| get_key(&new, other) == get_key(&old, item));
        edits.push((
            item.range.clone(),
            index.map_or("", |index| get_code(pending.remove(index))).to_owned(),
        ));
    }
    for item in pending {
        let container =
            old.containers.iter().find(|container| container.path == get_key(&new, item).0);
        edits
            .extend(container.map(|container| {
                (container.end..container.end, format!("\n{}\n", get_code(item)))
            }));
    }
    edits.sort_by_key(|(range, _)| range.start);
    let mut text = String::new();
    let mut offset = 0;
    for (range, replacement) in &edits {
        text.extend([file.old_text().get(offset..range.start)?, replacement]);
        offset = range.end;
    }
    text.push_str(file.old_text().get(offset..)?);
    (text != file.old_text()).then_some(Transplant::Text(text))
}

/// Whether the added `file` can be a Rust module that only test code declares.
///
/// Any other module is omitted, because it can be the old `a.rs` moved to `a/mod.rs` or the
/// reverse, and a crate that has both does not compile.
fn may_be_test_module(file: &ChangedFile) -> bool {
    let has_line = |prefix| file.new_text().lines().any(|line| line.starts_with(prefix));
    // Cargo finds programs and build scripts by path.
    detect_language(&file.path) == Some(Language::Rust)
        && !is_entry_point(&file.path)
        && (contains_any(&file.path, "test mock fake fixture helper support")
            || has_line("#[test]")
            || get_file_name(&file.path) != "mod.rs" && !has_line("#[cfg(test)]"))
}

fn get_key<'a>(suite: &'a Suite, item: &'a InlineItem) -> (&'a str, &'a str) {
    (&suite.containers[item.container].path, &item.header)
}
