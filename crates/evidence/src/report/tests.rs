//! The samples are excerpts of real runs.

use midwatch_api::evidence::FailureCause::{self, Assertion, Build, Error, MissingSymbol};

use super::tally::{MAX_FAILURES, MAX_NAME_LENGTH};
use super::{parse_report, remove_verbose_lines};

/// An output, its number of executed tests, and its failures.
type Case = (&'static str, u32, &'static [(&'static str, FailureCause)]);

const PYTHON: &[Case] = &[
    (
        include_str!("samples/pytest.txt"),
        8,
        &[
            ("test_a.py::test_eq", Assertion),
            ("test_a.py::test_attribute[a - b]", MissingSymbol),
            ("test_a.py::T::test_kw", MissingSymbol),
            ("(i=1) test_a.py::T::test_sub", Assertion),
            ("test_a.py::test_fx", Error),
        ],
    ),
    (
        include_str!("samples/pytest-collection.txt"),
        0,
        &[("b/test_b.py", MissingSymbol), ("b/test_c.py", Build)],
    ),
    (
        "ImportError while loading conftest 'c/conftest.py'.\n\
         E   ModuleNotFoundError: No module named 'nope'\n",
        0,
        &[("c/conftest.py", MissingSymbol)],
    ),
    ("..s.     [100%]\n", 3, &[]),
    ("..s.     [100%]\n3 passed, 1 skipped in 61.00s (0:01:01)\n", 3, &[]),
    (".F\n=== FAILURES ===\n___ test_eq ___\nE   assert 1 == 2\n", 2, &[("test_eq", Assertion)]),
    ("=== no tests ran in 0.10s ===\n", 0, &[]),
    ("2/13 tests collected (11 deselected) in 0.03s\n", 0, &[]),
    (
        include_str!("samples/unittest.txt"),
        4,
        &[("test_kw (test_a.T.test_kw)", MissingSymbol), ("test_eq (test_a.T.test_eq)", Assertion)],
    ),
    (
        "=======\nERROR: b (unittest.loader._FailedTest.b)\n    def (\nSyntaxError: invalid syntax\n\
         Ran 1 test in 0.013s\n\nFAILED (errors=1)\n",
        0,
        &[("b (unittest.loader._FailedTest.b)", Build)],
    ),
    ("Ran 0 tests in 0.000s\n\nNO TESTS RAN\n", 0, &[]),
];

const NODE_FAILURES: &[(&str, FailureCause)] =
    &[("bad.js", MissingSymbol), ("eq", Assertion), ("fn", MissingSymbol), ("c", Assertion)];

const JAVASCRIPT: &[Case] = &[
    (include_str!("samples/node-spec.txt"), 5, NODE_FAILURES),
    (include_str!("samples/node-tap.txt"), 5, NODE_FAILURES),
    (include_str!("samples/tape.txt"), 2, &[("a: should be strictly equal", Assertion)]),
    (
        include_str!("samples/jest.txt"),
        3,
        &[("s › eq", Assertion), ("s › fn", MissingSymbol), ("./k.test.cjs", MissingSymbol)],
    ),
    ("No tests found, exiting with code 0\n", 0, &[]),
    (
        include_str!("samples/vitest.txt"),
        4,
        &[
            ("w.spec.js", MissingSymbol),
            ("v.spec.js > s > eq", Assertion),
            ("v.spec.js > s > fn", MissingSymbol),
            ("v.spec.js > s > fn2", MissingSymbol),
        ],
    ),
    (" Test Files  1 skipped (1)\n      Tests  2 skipped (2)\n", 0, &[]),
    (include_str!("samples/mocha.txt"), 3, &[("s eq", Assertion), ("s fn", MissingSymbol)]),
    (" Exception during run: SyntaxError: Unexpected end of input\n", 0, &[("mocha", Build)]),
    (
        include_str!("samples/ava.txt"),
        3,
        &[("bad.js", MissingSymbol), ("a › eq", Assertion), ("a › fn", MissingSymbol)],
    ),
    (include_str!("samples/uvu.txt"), 3, &[("eq", Assertion), ("fn", MissingSymbol)]),
];

const GO: &[Case] = &[
    (
        include_str!("samples/go-verbose.txt"),
        6,
        &[
            ("ex/s", MissingSymbol),
            ("TestSub", Assertion),
            ("TestSub/y", Assertion),
            ("TestPanic", Error),
            ("ex/b", MissingSymbol),
            ("ex/c", Error),
        ],
    ),
    (include_str!("samples/go-json.txt"), 1, &[("ex/b", MissingSymbol)]),
    ("ok  \tex/e\t0.060s\n", 0, &[]),
    ("# ex/f\nf.go:3:1: missing return\nFAIL\tex/f [build failed]\n", 0, &[("ex/f", Build)]),
];

const RUST: &[Case] = &[
    (
        include_str!("samples/cargo.txt"),
        4,
        &[("eq", Assertion), ("un", Error), ("src/lib.rs - f (line 1)", MissingSymbol)],
    ),
    (include_str!("samples/nextest.txt"), 3, &[("ex eq", Assertion), ("ex un", Error)]),
    ("running 1 test\nerror: test failed, to rerun pass `--test t`\n", 0, &[("--test t", Error)]),
    (
        "error[E0425]: cannot find function `nope` in crate `ex`\n\
         error: could not compile `ex` (test \"t\") due to 1 previous error\n",
        0,
        &[("ex (test \"t\")", MissingSymbol)],
    ),
];

fn list_cases() -> impl Iterator<Item = &'static Case> {
    [PYTHON, JAVASCRIPT, GO, RUST].into_iter().flatten()
}

#[track_caller]
fn check(output: &str, executed: u32, failures: &[(&str, FailureCause)]) {
    let report = parse_report(output).unwrap_or_else(|| panic!("no report in:\n{output}"));
    let actual: Vec<_> =
        report.failures.iter().map(|failure| (failure.name.as_str(), failure.cause)).collect();
    assert_eq!((report.executed, actual.as_slice()), (executed, failures), "in:\n{output}");
}

#[test]
fn reads_each_runner() {
    for (output, executed, failures) in list_cases() {
        check(output, *executed, failures);
    }
}

#[test]
fn sums_any_two_runs() {
    for (first, first_count, _) in list_cases() {
        for (second, second_count, _) in list_cases() {
            let output = [*first, *second].concat();
            assert_eq!(
                parse_report(&output).unwrap().executed,
                first_count + second_count,
                "{output}"
            );
        }
    }
}

#[test]
fn finds_no_report_in_other_output() {
    for output in [
        "",
        "ok\nPASS\nFAIL build\nok 1 file copied\n",
        "added 3 packages in 2s\n3 files formatted in 0.2s\nFound 2 errors in 1 file\n",
        "=======\nERROR: disk full\nTypeError: f is not a function\n",
        "✔ Compiled (12ms)\nℹ Using cache\n  ● item\n[100%] Built target\n",
    ] {
        assert_eq!(parse_report(output), None, "in:\n{output}");
    }
}

#[test]
fn limits_failures_and_names() {
    let output = format!("--- FAIL: {} (0.00s)\n", "é".repeat(300)).repeat(150);
    let name = "é".repeat(MAX_NAME_LENGTH);
    check(&output, 150, &[(name.as_str(), Assertion); MAX_FAILURES]);
}

#[test]
fn removes_only_verbose_lines() {
    let output = "=== RUN   TestA\n    a_test.go:3: log\n--- PASS: TestA (0.00s)\nPASS\n\
                  === RUN   TestB\n    b_test.go:5: got 1\n--- FAIL: TestB (0.00s)\nFAIL";
    assert_eq!(
        remove_verbose_lines(output),
        "    b_test.go:5: got 1\n--- FAIL: TestB (0.00s)\nFAIL"
    );
    for (output, ..) in [PYTHON, JAVASCRIPT, RUST, &[("PASS\n", 0, &[])]].into_iter().flatten() {
        assert_eq!(remove_verbose_lines(output), *output);
    }
}

#[test]
fn never_panics_on_recombined_output() {
    let lines: Vec<_> = list_cases().flat_map(|(output, ..)| output.lines()).collect();
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let mut output = String::new();
        for line in lines.iter().skip(rng.usize(..lines.len())).take(60) {
            let (start, end) = line.split_at(line.floor_char_boundary(rng.usize(..=line.len())));
            let other_line = rng.choice(&lines).unwrap();
            let insertion = rng.choice(["", "", "", "é", "\n", "4294967295", other_line]).unwrap();
            output.extend([start, insertion, end, "\n"]);
        }
        assert!(parse_report(&output).is_none_or(|report| report.failures.len() <= MAX_FAILURES));
        assert!(remove_verbose_lines(&output).len() <= output.len());
    }
}
