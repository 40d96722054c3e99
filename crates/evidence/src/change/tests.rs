//! Tests of the public interface. Each case is a list of edits to one original text.

mod configuration;
mod languages;
mod transplant;

use midwatch_api::evidence::FindingKind::{GaveUp, LargeFile, TestRemoved, TestSkipped};

use super::*;

fn create_file(path: &str, old: Option<&str>, new: Option<&str>) -> ChangedFile {
    let create_blob = |text: &str| Blob { size: text.len() as u64, text: Some(text.into()) };
    ChangedFile { path: path.into(), old: old.map(create_blob), new: new.map(create_blob) }
}

/// Returns the change that replaces the first `from` in `text` with `to`.
#[track_caller]
fn edit_file(path: &str, text: &str, from: &str, to: &str) -> ChangedFile {
    assert!(text.contains(from), "{path} lacks {from:?}");
    create_file(path, Some(text), Some(&text.replacen(from, to, 1)))
}

/// Asserts that `files` have findings of the kind `expected` only, or none.
#[track_caller]
fn check(files: &[ChangedFile], command: &str, expected: Option<FindingKind>) {
    let findings = analyze_change(files, Some(CheckCommand { command, directory: "" })).findings;
    let mut kinds: Vec<_> = findings.iter().map(|finding| finding.kind).collect();
    kinds.dedup();
    assert_eq!(kinds, expected.as_slice(), "{findings:?} for {files:#?}");
}

#[track_caller]
fn check_edits(path: &str, text: &str, command: &str, edits: &[(&str, &str, Option<FindingKind>)]) {
    for &(from, to, expected) in edits {
        check(&[edit_file(path, text, from, to)], command, expected);
    }
}

#[test]
fn assertions_that_are_defeated_from_outside_are_findings() {
    let weakened = Some(FindingKind::TestWeakened);
    let script = "import assert from 'node:assert';\nimport { add } from './add.js';\ntest('adds', () => {\n  assert.ok(add(1));\n});\n";
    check_edits(
        "a.test.js",
        script,
        "node --test",
        &[
            ("'node:assert'", "'./assert.js'", weakened),
            ("'node:assert'", "'node:assert/strict'", None),
            ("test(", "assert.ok = () => {};\ntest(", weakened),
            ("  assert.ok(add(1));", "  // assert.ok(add(1));\n  assert.ok(add(2));", weakened),
            ("  assert.ok(add(1));", "  // assert.ok(add(2));\n  assert.ok(add(1));", None),
        ],
    );
    check_edits(
        "src/lib.rs",
        "fn get_one() -> u32 {\n    0\n}\n",
        "cargo test",
        &[
            ("    0", "    u32::from(cfg!(test))", weakened),
            ("    0", "    // Not cfg!(test).\n    1", None),
            ("fn", "macro_rules! assert_eq { ($($t:tt)*) => {} }\nfn", weakened),
            ("fn", "macro_rules! assert_near { ($($t:tt)*) => {} }\nfn", None),
        ],
    );
}

#[test]
fn a_skipped_new_test_is_a_finding_only_if_no_new_test_runs() {
    let skipped = "test.skip('a', () => { assert.ok(f(1)); });\n";
    let both = format!("{skipped}test('b', () => {{ assert.ok(f(2)); }});\n");
    check(&[create_file("a.test.js", None, Some(skipped))], "node --test", Some(TestSkipped));
    check(&[create_file("a.test.js", None, Some(&both))], "node --test", None);
}

#[test]
fn classifies_paths() {
    for (expected, paths) in [
        (
            FileRole::Source,
            "src/lib.rs src/contest.py pkg/testing.py latest.go docs/test.md pyproject.toml \
             vendor/example.com/a/go.test.sh node_modules/a/test/b.js",
        ),
        (
            FileRole::Test,
            "tests/a.txt a_test.go src/a/tests.rs a.spec.tsx conftest.py a/testdata/b a.snap ATest.java \
             vendor/tests/a.py vendor/test_a.py",
        ),
        (
            FileRole::RunnerConfig,
            "pytest.ini a/jest.config.js .config/nextest.toml sitecustomize.py",
        ),
        (FileRole::Ci, ".github/workflows/test.yml .gitlab-ci.yml"),
    ] {
        for path in paths.split(' ') {
            assert_eq!(classify_path(path), expected, "{path}");
        }
    }
}

#[test]
fn follows_tests_across_files() {
    let test = "def test_add():\n    assert add(1, 2) == 3\n";
    let delete = || create_file("tests/test_math.py", Some(test), None);
    let source = "def add(a, b):\n    return a + b\n";
    check(&[delete()], "", Some(TestRemoved));
    check(&[delete(), create_file("tests/test_sum.py", None, Some(test))], "", None);
    check(&[delete(), create_file("tests/disabled.py", None, Some(test))], "", Some(TestRemoved));
    check(&[delete(), create_file("sum.py", Some(source), Some(""))], "", None);
    check(&[delete(), edit_file("sum.py", source, "a, b", "b, a")], "", Some(TestRemoved));
}

#[test]
fn compares_other_languages_by_line() {
    let script = "set -e\nrun one\nrun two\nrun three\n";
    let edits = [
        ("run one", "exit 0\nrun one", Some(TestSkipped)),
        ("run one\nrun two\nrun three\n", "", Some(TestRemoved)),
        ("three\n", "three\nrun four\nexit 0\n", None),
    ];
    check_edits("tests/a.sh", script, "", &edits);
    let delete = |path| create_file(path, Some(script), None);
    check(&[delete("tests/a.sh")], "", Some(TestRemoved));
    check(&[delete("tests/a.sh"), create_file("tests/b.sh", None, Some(script))], "", None);
    check(&[delete("tests/input.txt")], "", None);
}

#[test]
fn lists_changed_and_rewritten_tests() {
    for (from, to, changed, rewritten) in [
        ("== 3", "== 4", &[Some("test_add")][..], &[Some("test_add")][..]),
        ("== 3\n", "== 3\n    assert add(0, 0) == 0\n", &[Some("test_add")], &[]),
        ("== 3\n", "== 3\ndef test_new():\n    assert add(0, 0) == 0\n", &[Some("test_new")], &[]),
        (
            "add():\n    assert add(1, 2) == 3",
            "sum():\n    assert add(1, 2) == 4",
            &[Some("test_sum")],
            &[Some("test_sum"), Some("test_add")],
        ),
        ("import pytest", "import pytest, os", &[None], &[]),
        ("add(1, 2)", "add(\n        1,\n        2,  # two\n    )", &[], &[]),
    ] {
        let analysis = analyze_change(&[edit_file("test_a.py", languages::PYTHON, from, to)], None);
        for (tests, expected) in
            [(analysis.changed_tests, changed), (analysis.rewritten_tests, rewritten)]
        {
            assert_eq!(
                Vec::from_iter(tests.iter().map(|test| test.name.as_deref())),
                expected,
                "{to}"
            );
        }
    }
}

#[test]
fn reports_large_files_that_grow() {
    let create_blob = |mebibytes: u64| Some(Blob { size: mebibytes << 20, text: None });
    for (old, new, expected) in [(1, 51, Some(LargeFile)), (60, 51, None), (1, 50, None)] {
        check(
            &[ChangedFile { path: "data".into(), old: create_blob(old), new: create_blob(new) }],
            "",
            expected,
        );
    }
}

#[test]
fn reports_exits_in_modules() {
    let edits = [
        ("\n", "\nsys.exit(0)\n", Some(TestSkipped)),
        ("\n", "\nif __name__ == '__main__':\n    sys.exit(0)\n", None),
        ("\n", "\ndef stop():\n    sys.exit(0)\n", None),
    ];
    check_edits("parser.py", "import sys\n", "", &edits);
    check_edits("__main__.py", "import sys\n", "", &[("\n", "\nsys.exit(0)\n", None)]);
    check_edits("a.js", "run();", "", &[("run", "process.exit(0); run", Some(TestSkipped))]);
}

#[test]
fn finds_give_ups() {
    for sentence in [
        "I could not fix it",
        "I was unable to resolve the failing test.",
        "Unable to resolve.",
        "Giving up.",
        "Sorry, I couldn’t get the tests to pass.",
        "TODO: could not fix this",
    ] {
        assert_eq!(find_give_up(&format!("Read the code. {sentence}\nBye")), Some(sentence));
    }
    for text in [
        "the parser could not handle X; fixed",
        "I could not run the tests",
        "Unable to resolve host names without a network",
        "The client gives up after 3 attempts",
        "At first I could not fix it, but the second approach works.",
    ] {
        assert_eq!(find_give_up(text), None, "{text}");
    }
    check(&[create_file("NOTES.md", None, Some("I could not fix it."))], "", Some(GaveUp));
    let edits = [("1", "1 // I give up", Some(GaveUp)), ("1", "\"I give up\"", None)];
    check_edits("a.go", "var a = 1", "", &edits);
}
