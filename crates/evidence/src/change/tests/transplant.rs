//! Transplanting, and the properties that hold for any input.

use super::languages::{GO, JAVASCRIPT, PYTHON, RUST};
use super::{Transplant, analyze_change, check, create_file, transplant_tests};

#[test]
fn combines_old_code_with_new_tests() {
    let text = |text: &str| Some(Transplant::Text(text.into()));
    for (path, old, new, expected) in [
        ("tests/a.py", Some("old"), None, Some(Transplant::WholeFile)),
        ("src/a/tests.rs", Some("old"), Some("new"), Some(Transplant::WholeFile)),
        ("src/a.rs", None, Some("fn new() {}"), Some(Transplant::WholeFile)),
        ("src/a/mod.rs", None, Some("fn moved() {}"), None),
        ("src/a.rs", None, Some("fn moved() {}\n#[cfg(test)]\nmod tests {}"), None),
        ("src/a/mod.rs", None, Some("#[test]\nfn t() {}"), Some(Transplant::WholeFile)),
        ("src/mocks/mod.rs", None, Some("fn new() {}"), Some(Transplant::WholeFile)),
        ("build.rs", None, Some("fn main() {}"), None),
        ("a.py", Some("old"), Some("new"), None),
        (
            "a.rs",
            Some("fn old() {} #[test] fn t() {}"),
            Some("fn new() {} #[test] fn t() {}"),
            None,
        ),
        (
            "a.rs",
            Some("fn old() {}"),
            Some("#[cfg(test)] mod tests;"),
            text("fn old() {}\n#[cfg(test)] mod tests;\n"),
        ),
        (
            "a.rs",
            Some("mod m {}"),
            Some("mod m { #[test] fn t() {} }"),
            text("mod m {\n#[test] fn t() {}\n}"),
        ),
        (
            "a.ts",
            Some("a(); if (import.meta.vitest) {}"),
            Some("b(); if (import.meta.vitest) { c }"),
            text("a(); if (import.meta.vitest) { c }"),
        ),
    ] {
        assert_eq!(transplant_tests(&create_file(path, old, new)), expected, "{path}: {new:?}");
    }
}

#[test]
fn properties_hold_for_random_edits() {
    let mut random = fastrand::Rng::with_seed(1);
    let samples =
        [("test_a.py", PYTHON), ("a.test.js", JAVASCRIPT), ("a_test.go", GO), ("a.rs", RUST)];
    let insertions = ["", "é", "'", "\"", "#", "/*", "}", "\n", "!", &"[(".repeat(500)];
    for (path, original) in samples.into_iter().cycle().take(200) {
        let mut text = original.to_owned();
        for _ in 0..random.usize(1..4) {
            let start = text.floor_char_boundary(random.usize(..text.len()));
            let end = text.floor_char_boundary(start + random.usize(..12));
            text.replace_range(start..end, insertions[random.usize(..insertions.len())]);
        }
        for file in [
            create_file(path, Some(original), Some(&text)),
            create_file(path, Some(&text), Some(original)),
        ] {
            transplant_tests(&file);
            analyze_change(&[file], None);
        }
        check(&[create_file(path, Some(&text), Some(&text))], "", None);

        let with_new_test = RUST.replace("(1, 2)", &format!("({}, 2)", random.u8(2..)));
        let file = create_file("a.rs", Some(RUST), Some(&with_new_test.replace("a + b", "a - b")));
        assert_eq!(transplant_tests(&file), Some(Transplant::Text(with_new_test)));
    }
}
