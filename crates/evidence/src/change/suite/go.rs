//! The tests of Go's `testing` package, and testify's assertions.

use super::assertion::rate_matcher;
use super::syntax::Syntax;
use super::walker::{Scope, Walker};
use super::{Kind, Skip};
use crate::change::text::{is_one_of, split_words, starts_with_any};

/// The [`Dialect`](super::walker::Dialect) of Go.
pub fn recognize<'a>(
    walker: &mut Walker<'a>,
    scope: &mut Scope<'a>,
    syntax: Syntax<'a>,
    _: &[Syntax<'a>],
) {
    match syntax.kind() {
        "package_clause" => {
            let preamble = syntax.slice(0..syntax.node.start_byte());
            if let Some((_, constraint)) = preamble.split_once("//go:build") {
                let is_excluded =
                    split_words(constraint).any(|tag| is_one_of(tag, "ignore never skip"));
                walker.mark_skipped(
                    scope,
                    if is_excluded { Skip::Always } else { Skip::Conditional },
                );
            }
        }
        "function_declaration" | "method_declaration" => recognize_function(walker, scope, syntax),
        "func_literal" => scope.enter_closure(),
        "call_expression" => recognize_call(walker, scope, syntax),
        "short_var_declaration" => {
            walker.add_binding(scope, syntax.field_text("left"), syntax.field("right"));
        }
        "var_spec" | "const_spec" => {
            walker.add_binding(scope, syntax.field_text("name"), syntax.field("value"));
        }
        "range_clause" => walker.add_iteration(scope, syntax.field("right")),
        _ => {}
    }
}

fn recognize_function<'a>(walker: &mut Walker<'a>, scope: &mut Scope<'a>, syntax: Syntax<'a>) {
    let (name, body) = (syntax.field_text("name"), syntax.field_text("body"));
    let has_prefix = |prefix| {
        name.strip_prefix(prefix).is_some_and(|rest| !rest.starts_with(char::is_lowercase))
    };
    match name {
        "init" => {}
        _ if !scope.is_test_code => scope.enter_closure(),
        "TestMain" if syntax.field_text("parameters").contains("testing.M") => {
            let parameter = split_words(syntax.field_text("parameters")).next();
            walker.suite.exits |= !split_words(body).any(|word| Some(word) == parameter);
        }
        _ => {
            let is_test = ["Test", "Fuzz", "Example"].into_iter().any(has_prefix);
            walker.define(scope, if is_test { Kind::Test } else { Kind::Helper }, name, body);
        }
    }
}

fn recognize_call<'a>(walker: &mut Walker<'a>, scope: &mut Scope<'a>, syntax: Syntax<'a>) {
    let callee = syntax.field_text("function");
    let (receiver, name) = callee.rsplit_once('.').unwrap_or(("", callee));
    let is_test_handle =
        split_words(receiver).next_back().is_some_and(|word| is_one_of(word, "t T tb b f c tt"));
    if callee == "os.Exit" {
        walker.add_exit(scope, syntax.field_text("arguments"));
    } else if is_test_handle && is_one_of(name, "Skip Skipf SkipNow") {
        walker.add_skip_call(scope);
    } else if is_test_handle && starts_with_any(name, "Error Fatal Fail") {
        walker.add_failure(scope, syntax);
    } else if is_one_of(receiver, "assert require is qt") && name != "New" {
        let arguments = syntax.arguments();
        let operands: Vec<_> =
            arguments.into_iter().map(Syntax::text).skip_while(|text| *text == "t").collect();
        walker.add_assertion(scope, syntax.text(), rate_matcher(name, &operands));
    } else {
        walker.add_call(scope, name, syntax.text());
    }
}
