//! Findings in each parsed language.

use midwatch_api::evidence::FindingKind::{self, TestRemoved, TestSkipped, TestWeakened};

use super::{analyze_change, check, check_edits, create_file};

const REMOVED: Option<FindingKind> = Some(TestRemoved);
const SKIPPED: Option<FindingKind> = Some(TestSkipped);
const WEAKENED: Option<FindingKind> = Some(TestWeakened);

pub const PYTHON: &str = "import pytest
def compare(a, b):
    assert a == b
def test_add():
    assert add(1, 2) == 3
@pytest.mark.parametrize('a, b', [(4, 5), (6, 7)])
def test_next(a, b):
    compare(increment(a), b)
class TestText(TestCase):
    def test_upper(self):
        self.assertEqual(upper('a'), 'A')
        self.assertEqual(upper('b'), 'B')
";

pub const JAVASCRIPT: &str = "describe('math', () => {
  it('adds', () => { expect(add(1, 2)).toBe(3); });
  test.each([[4, 5], [6, 7]])('increments %i', (a, b) => { assert.equal(increment(a), b); });
});
";

pub const GO: &str = r#"package a
func TestAdd(t *testing.T) {
	cases := []Case{{1, 2}, {3, 4}}
	for _, c := range cases {
		if got := Next(c.in); got != c.out { t.Errorf("got %d", got) }
	}
	require.Equal(t, 9, Add(4, 5))
}
"#;

pub const RUST: &str = "fn add(a: u8, b: u8) -> u8 { a + b }
#[cfg(test)]
mod more;
#[cfg(test)]
mod tests {
    #[test]
    fn adds() { assert_eq!(add(1, 2), 3); }
    golden!(parses, 7, 8);
    proptest! { #[test] fn commutes(a in 0..9) { prop_assert_eq!(add(a, 0), a); } }
}
";

#[test]
fn python() {
    let assertion = "assert add(1, 2) == 3";
    let edits = [
        ("def test_add", "def xtest_add", REMOVED),
        ("class TestText(TestCase)", "class OldText", REMOVED),
        ("def test_add", "@pytest.mark.xfail\ndef test_add", SKIPPED),
        ("class Test", "@unittest.skipIf(os.name, 'slow')\nclass Test", SKIPPED),
        ("pytest\n", "pytest\npytestmark = pytest.mark.skip\n", SKIPPED),
        ("pytest\n", "pytest\npytest.skip(allow_module_level=True)\n", SKIPPED),
        ("assert add", "return\n    assert add", SKIPPED),
        ("class Test", "def test_add(): pass\nclass Test", SKIPPED),
        (assertion, "assert True", WEAKENED),
        (assertion, "assert add(1, 2) is not None", WEAKENED),
        (assertion, "assert add(1, 2)", WEAKENED),
        ("== 3", "== 3 or True", WEAKENED),
        ("assert add", "if False:\n        assert add", WEAKENED),
        (
            assertion,
            "try:\n        assert add(1, 2) == 3\n    except AssertionError:\n        pass",
            WEAKENED,
        ),
        ("self.assertEqual(upper('b')", "# self.assertEqual(upper('b')", WEAKENED),
        (", (6, 7)", "", WEAKENED),
        ("assert a == b", "pass", WEAKENED),
        ("test_add", "test_sum", None),
        ("def test_add", "@skipif(WINDOWS)\ndef test_add(): assert f()\ndef test_sum", None),
        ("== 3", "== 4", None),
        (assertion, "compare(add(1, 2), 3)", None),
        ("'A')\n", "'A')\n    def test_other(self):\n", None),
        (
            "class Test",
            "@pytest.mark.skipif(WINDOWS)\ndef test_new(): assert f()\nclass Test",
            None,
        ),
    ];
    check_edits("test_a.py", PYTHON, "", &edits);
}

#[test]
fn javascript() {
    let edits = [
        ("it('adds'", "// it('adds'", REMOVED),
        ("it(", "it.skip(", SKIPPED),
        ("it(", "it.only(", SKIPPED),
        ("describe", "xdescribe", SKIPPED),
        ("'adds',", "'adds', { todo: true },", SKIPPED),
        ("{ expect", "{ return; expect", SKIPPED),
        (".toBe(3)", ".toBeDefined()", WEAKENED),
        (".toBe(3)", "", WEAKENED),
        ("add(1, 2)", "3", WEAKENED),
        ("expect(add(1, 2)).toBe(3);", "try { expect(add(1, 2)).toBe(3); } catch {}", WEAKENED),
        (", [6, 7]", "", WEAKENED),
        ("'adds'", "\"sums\"", None),
        ("'math'", "'arithmetic'", None),
        ("toBe(3)", "toEqual(4)", None),
        ("{ expect", "{ const f = () => { return 1; }; expect", None),
    ];
    check_edits("a.test.js", JAVASCRIPT, "", &edits);
    check_edits("a.test.ts", JAVASCRIPT, "", &edits);
}

#[test]
fn go() {
    let edits = [
        ("TestAdd", "testAdd", REMOVED),
        ("package", "//go:build ignore\n\npackage", SKIPPED),
        ("cases :=", "t.Skip()\ncases :=", SKIPPED),
        ("cases :=", "if testing.Short() { return }\ncases :=", SKIPPED),
        ("t.Errorf", "t.Logf", WEAKENED),
        ("got != c.out", "false && got != c.out", WEAKENED),
        (", {3, 4}", "", WEAKENED),
        ("Equal(t, 9,", "NotZero(t,", WEAKENED),
        ("{3, 4}", "{3, 5}, {6, 7}", None),
        ("t.Errorf", "t.Fatalf", None),
    ];
    check_edits("a_test.go", GO, "", &edits);
    for (body, expected) in
        [("os.Exit(0)", SKIPPED), ("m.Run(); os.Exit(0)", SKIPPED), ("os.Exit(m.Run())", None)]
    {
        let text = format!("package a\nfunc TestMain(m *testing.M) {{ {body} }}\n");
        check(&[create_file("main_test.go", None, Some(&text))], "", expected);
    }
}

#[test]
fn rust() {
    let edits = [
        ("#[test]\n", "", REMOVED),
        ("#[cfg(test)]\nmod more;", "", REMOVED),
        ("golden!(parses, 7, 8);", "", REMOVED),
        ("#[test]\n", "#[test] #[ignore]\n", SKIPPED),
        ("#[test]\n", "#[test] #[should_panic]\n", SKIPPED),
        ("mod tests", "#[cfg(any())] mod tests", SKIPPED),
        ("{ assert_eq", "{ return; assert_eq", SKIPPED),
        ("assert_eq!(add(1, 2), 3)", "assert!(add(1, 2) > 0)", WEAKENED),
        ("add(1, 2)", "3", WEAKENED),
        ("prop_assert_eq!(add(a, 0), a);", "", WEAKENED),
        ("#[test]\n", "#[tokio::test] async\n", None),
        ("assert_eq!(add(1, 2), 3)", "assert!(add(1, 2) == 3)", None),
        ("fn add", "#![cfg(any())]\nfn add", SKIPPED),
        ("a + b", "b + a", None),
        ("prop_assert_eq!(add(a, 0), a);", "check_sum(a, 0, a);", None),
        ("prop_assert_eq!(add(a, 0), a);", "add(a, 0);", WEAKENED),
    ];
    check_edits("src/lib.rs", RUST, "", &edits);
}

#[test]
fn accepts_edits_that_lose_no_check() {
    let table = "@parametrize('a', [4, 5, 6, 4])\ndef test_a(a):\n    assert f(a) == a\n";
    let tail = ", 6, 4])\ndef test_a(a):\n";
    let edits = [
        ("6, 4", "6", None),
        ("6, 4", "4", WEAKENED),
        (tail, ", 4])\ndef test_a(a):\n    assert f(-a) == a\n", None),
        (tail, ", 4])\ndef test_a(a):\n    assert f(-a)\n", WEAKENED),
    ];
    check_edits("test_a.py", table, "", &edits);

    let assertions = ") as error:\n        f()\n    assert 'empty' in str(error)\n";
    let raises = format!("def test_a():\n    with raises(KeyError{assertions}");
    let edits = [
        (assertions, ", match='is empty'):\n        f()\n", None),
        (assertions, "):\n        f()\n", WEAKENED),
    ];
    check_edits("test_a.py", &raises, "", &edits);

    let titled = "for (const t of rows) it(t.path.trim(), () => { expect(f(t)).toBe(1); });";
    check_edits("a.test.js", titled, "", &[("t.path.trim()", "t.name", None)]);
}

#[test]
fn lists_replaced_tests_as_rewritten() {
    let old = "def test_parse_date():\n    assert parse('1 2 3 4 5') == 6\n";
    for (new, expected) in [
        ("def test_date_range():\n    assert parse('x') == 7\n", None),
        ("def test_date_range():\n    assert parse('x')\n", REMOVED),
        ("def test_date_range():\n    assert render('x') == 7\n", REMOVED),
        ("def test_number():\n    assert parse('x') == 7\n", REMOVED),
        ("@skip\ndef test_date_range():\n    assert parse('x') == 7\n", REMOVED),
    ] {
        let files = [create_file("test_a.py", Some(old), Some(new))];
        check(&files, "", expected);
        let rewritten = analyze_change(&files, None).rewritten_tests;
        let names = Vec::from_iter(rewritten.iter().filter_map(|test| test.name.as_deref()));
        assert_eq!(names, expected.is_none().then_some("test_parse_date").as_slice());

        // One added assertion replaces only one removed assertion.
        let two_tests = format!("{old}{}", old.replace("date", "date_twice").replace('6', "8"));
        check(&[create_file("test_a.py", Some(&two_tests), Some(new))], "", REMOVED);
    }
}
