//! The tests of pytest and unittest.

use super::assertion::{evaluate_constant, rate_condition, rate_matcher};
use super::syntax::Syntax;
use super::walker::{Scope, Walker};
use super::{Kind, Skip, Strength};
use crate::change::text::{contains_any, is_one_of, normalize, split_words, starts_with_any};

/// The [`Dialect`](super::walker::Dialect) of Python.
pub fn recognize<'a>(
    walker: &mut Walker<'a>,
    scope: &mut Scope<'a>,
    syntax: Syntax<'a>,
    decorators: &[Syntax<'a>],
) {
    match syntax.kind() {
        "function_definition" | "class_definition" => {
            recognize_definition(walker, scope, syntax, decorators);
        }
        "lambda" => scope.enter_closure(),
        "call" => recognize_call(walker, scope, syntax),
        "assert_statement" => {
            let condition = syntax.children().first().map_or("", |condition| condition.text());
            walker.add_assertion(scope, condition, rate_condition(condition, true));
        }
        "raise_statement" => match syntax.text().split_once("SystemExit") {
            Some((_, arguments)) => walker.add_exit(scope, arguments),
            None if syntax.text().contains("AssertionError") => walker.add_failure(scope, syntax),
            None => {}
        },
        "assignment" => match (syntax.field_text("left"), syntax.field_text("right")) {
            ("pytestmark", marks) => walker.mark_skipped(scope, parse_skip_mark(marks)),
            ("__test__", "False") => walker.mark_skipped(scope, Skip::Always),
            (name, _) => walker.add_binding(scope, name, syntax.field("right")),
        },
        "for_statement" => walker.add_iteration(scope, syntax.field("right")),
        "try_statement" => {
            scope.is_ineffective |= syntax.children().into_iter().any(is_swallowing_handler);
        }
        "with_statement" => {
            let header = syntax.text().lines().next().unwrap_or_default();
            scope.is_ineffective |= contains_any(
                header,
                "suppress(Assertion suppress(Exception suppress(BaseException",
            );
        }
        _ => {}
    }
}

fn recognize_definition<'a>(
    walker: &mut Walker<'a>,
    scope: &mut Scope<'a>,
    syntax: Syntax<'a>,
    decorators: &[Syntax<'a>],
) {
    if !scope.is_test_code || scope.kind != Kind::Group || scope.is_in_closure {
        return scope.enter_closure();
    }
    let name = syntax.field_text("name");
    let has_decorator =
        |fragment| decorators.iter().any(|decorator| decorator.text().contains(fragment));
    let kind = if syntax.kind() == "class_definition" {
        // A class that is referenced elsewhere can be a mixin.
        scope.is_uncollected = !name.starts_with("Test")
            && syntax.field("superclasses").is_none()
            && syntax.code.matches(name).nth(1).is_none();
        Kind::Group
    } else if starts_with_any(name, "setUp setup_") || has_decorator("autouse=True") {
        // A skip in a hook applies to the enclosing group.
        return;
    } else if name.starts_with("test") && !scope.is_uncollected && !has_decorator(".fixture") {
        Kind::Test
    } else {
        Kind::Helper
    };
    let definition = walker.define(scope, kind, name, syntax.field_text("body"));
    definition.body.extend(decorators.iter().map(|decorator| normalize(decorator.text())));
    for decorator in decorators.iter().filter_map(|decorator| decorator.children().pop()) {
        if contains_any(decorator.field_text("function"), "parametrize parameterized") {
            let arguments = decorator.arguments();
            let table = arguments
                .into_iter()
                .take(2)
                .rfind(|argument| argument.kind() != "keyword_argument");
            walker.add_iteration(scope, table);
        } else {
            walker.mark_skipped(scope, parse_skip_mark(decorator.text()));
        }
    }
}

fn recognize_call<'a>(walker: &mut Walker<'a>, scope: &mut Scope<'a>, syntax: Syntax<'a>) {
    let callee = syntax.field_text("function");
    let name = split_words(callee).next_back().unwrap_or_default();
    match callee {
        "sys.exit" | "os._exit" | "exit" | "quit" => {
            walker.add_exit(scope, syntax.field_text("arguments"));
        }
        "pytest.skip" | "pytest.xfail" | "pytest.exit" => walker.add_skip_call(scope),
        "pytest.importorskip" => walker.mark_skipped(scope, Skip::Conditional),
        "pytest.fail" | "self.fail" => walker.add_failure(scope, syntax),
        _ if is_one_of(name, "skipTest SkipTest") => walker.add_skip_call(scope),
        _ if is_one_of(name, "raises warns deprecated_call") => {
            walker.add_assertion(scope, syntax.text(), Strength::Unknown);
        }
        _ if starts_with_any(
            name,
            "assertEq assertNot assertIs assertIn assertTrue assertFalse assertGreater assertLess assertRaises",
        ) =>
        {
            let arguments = syntax.arguments();
            let operands: Vec<_> = arguments.into_iter().map(Syntax::text).collect();
            walker.add_assertion(scope, syntax.text(), rate_matcher(name, &operands));
        }
        _ => walker.add_call(scope, name, syntax.text()),
    }
}

fn parse_skip_mark(mark: &str) -> Skip {
    let (name, arguments) = mark.split_once('(').unwrap_or((mark, ""));
    let name = split_words(name).next_back().unwrap_or_default();
    let condition = evaluate_constant(arguments.split(',').next().unwrap_or_default());
    if is_one_of(name, "skip xfail expectedFailure")
        || condition == Some(name != "skipUnless") && name.starts_with("skip")
    {
        Skip::Always
    } else if name.contains("skip") || contains_any(arguments, "mark.skip mark.xfail") {
        Skip::Conditional
    } else {
        Skip::Never
    }
}

/// Whether `clause` catches a failed assertion and does not fail in turn.
fn is_swallowing_handler(clause: Syntax<'_>) -> bool {
    let (header, body) = clause.text().split_once(':').unwrap_or_default();
    clause.kind() == "except_clause"
        && (header == "except"
            || split_words(header)
                .any(|word| is_one_of(word, "AssertionError Exception BaseException")))
        && !contains_any(body, "raise assert fail(")
}
