//! Rust's test functions and test modules, and macros that generate tests.

use super::assertion::{rate_matcher, split_top_level};
use super::syntax::Syntax;
use super::walker::{Scope, Walker};
use super::{Kind, Skip};
use crate::change::text::{contains_any, is_one_of, normalize, split_words, tokenize};

/// The [`Dialect`](super::walker::Dialect) of Rust.
pub fn recognize<'a>(
    walker: &mut Walker<'a>,
    scope: &mut Scope<'a>,
    syntax: Syntax<'a>,
    attributes: &[Syntax<'a>],
) {
    let is_item = scope.kind == Kind::Group && !scope.is_in_closure;
    let is_member = || contains_any(syntax.kind(), "field variant");
    if is_item && attributes.iter().any(|attribute| is_test_only(attribute.text())) && !is_member()
    {
        walker.enter_test_item(scope, syntax, attributes);
    }
    match syntax.kind() {
        "function_item" if is_item => recognize_function(walker, scope, syntax, attributes),
        "mod_item" if is_item => recognize_module(walker, scope, syntax, attributes),
        "impl_item" if is_item => walker.enter_container(scope, syntax),
        "macro_invocation" if is_item => recognize_item_macro(walker, scope, syntax, attributes),
        "function_item" | "closure_expression" => scope.enter_closure(),
        "inner_attribute_item" => walker.mark_skipped(scope, parse_skip_attribute(syntax.text())),
        _ if !scope.is_test_code => {}
        // The arguments of a macro, also in another macro, where they are not parsed.
        "token_tree" => recognize_macro_arguments(walker, scope, syntax),
        "call_expression" => match syntax.field_text("function") {
            callee if callee.ends_with("process::exit") => {
                walker.add_exit(scope, syntax.field_text("arguments"));
            }
            callee if callee.ends_with("catch_unwind") => scope.is_ineffective = true,
            callee if callee.ends_with(".expect") => {}
            callee => walker.add_call(
                scope,
                split_words(callee).next_back().unwrap_or_default(),
                syntax.text(),
            ),
        },
        "let_declaration" => {
            walker.add_binding(scope, syntax.field_text("pattern"), syntax.field("value"));
        }
        "const_item" | "static_item" => {
            walker.add_binding(scope, syntax.field_text("name"), syntax.field("value"));
        }
        "for_expression" => walker.add_iteration(scope, syntax.field("value")),
        _ => {}
    }
}

fn recognize_function<'a>(
    walker: &mut Walker<'a>,
    scope: &mut Scope<'a>,
    syntax: Syntax<'a>,
    attributes: &[Syntax<'a>],
) {
    let find_attributes = |names| {
        attributes.iter().filter(move |attribute| is_one_of(get_name(attribute.text()), names))
    };
    let is_test = find_attributes("test_case quickcheck").next().is_some()
        || attributes.iter().any(|attribute| get_name(attribute.text()).ends_with("test"));
    if is_test {
        walker.enter_test_item(scope, syntax, attributes);
    } else if !scope.is_test_code {
        return scope.enter_closure();
    }
    let kind = if is_test { Kind::Test } else { Kind::Helper };
    let definition =
        walker.define(scope, kind, syntax.field_text("name"), syntax.field_text("body"));
    definition.rows.extend(find_attributes("case test_case").map(|row| normalize(row.text())));
    definition.body.extend(attributes.iter().map(|attribute| normalize(attribute.text())));
    apply_attributes(walker, scope, attributes);
}

fn recognize_module<'a>(
    walker: &mut Walker<'a>,
    scope: &mut Scope<'a>,
    syntax: Syntax<'a>,
    attributes: &[Syntax<'a>],
) {
    let name = syntax.field_text("name");
    if syntax.field("body").is_some() {
        walker.enter_container(scope, syntax);
        walker.define(scope, Kind::Group, name, "");
    } else if scope.is_test_code || is_one_of(name, "test tests") {
        walker.define(scope, Kind::ExternalModule, name, "");
    } else {
        return;
    }
    apply_attributes(walker, scope, attributes);
}

/// Treats a macro invocation that generates tests as one test, named by its first argument.
fn recognize_item_macro<'a>(
    walker: &mut Walker<'a>,
    scope: &mut Scope<'a>,
    syntax: Syntax<'a>,
    attributes: &[Syntax<'a>],
) {
    let macro_name = syntax.field_text("macro");
    let arguments = syntax.children().pop().map_or("", Syntax::text);
    let name = match tokenize(arguments).skip(1).take(2).collect::<Vec<_>>()[..] {
        [name, "," | ":"] => split_words(name).next().filter(|word| *word == name),
        _ => None,
    };
    if macro_name.ends_with("test")
        || scope.is_test_code && (name.is_some() || arguments.contains("#[test]"))
    {
        walker.enter_test_item(scope, syntax, attributes);
        walker.define(scope, Kind::Test, name.unwrap_or(macro_name), arguments).has_computed_name =
            name.is_none();
        apply_attributes(walker, scope, attributes);
        if arguments.contains("#[ignore") {
            walker.mark_skipped(scope, Skip::Conditional);
        }
    }
}

fn recognize_macro_arguments<'a>(
    walker: &mut Walker<'a>,
    scope: &mut Scope<'a>,
    syntax: Syntax<'a>,
) {
    let prefix = syntax.slice(0..syntax.node.start_byte());
    let (prefix, is_macro) = prefix.strip_suffix('!').map_or((prefix, false), |rest| (rest, true));
    let name =
        split_words(prefix).next_back().filter(|name| prefix.ends_with(name)).unwrap_or_default();
    let code = syntax.slice(prefix.len() - name.len()..syntax.node.end_byte());
    if !is_macro {
        // A function call in a macro is a name and a token tree.
        if !name.is_empty()
            && name != "expect"
            && syntax.text().starts_with('(')
            && scope.kind != Kind::Group
        {
            walker.add_call(scope, name, code);
        }
    } else if is_one_of(name, "panic unreachable") {
        walker.add_failure(scope, syntax);
    } else if is_one_of(name.trim_start_matches("prop_"), "assert assert_eq assert_ne") {
        let mut tokens: Vec<_> = tokenize(syntax.text()).skip(1).collect();
        tokens.pop();
        let operands: Vec<_> =
            split_top_level(&tokens, ",").iter().map(|tokens| tokens.concat()).collect();
        let operands: Vec<_> = operands.iter().map(String::as_str).collect();
        walker.add_assertion(scope, code, rate_matcher(name, &operands));
    } else {
        walker.add_call(scope, name, code);
    }
}

fn apply_attributes<'a>(walker: &mut Walker<'a>, scope: &Scope<'a>, attributes: &[Syntax<'a>]) {
    for attribute in attributes {
        walker.mark_skipped(scope, parse_skip_attribute(attribute.text()));
    }
}

fn parse_skip_attribute(attribute: &str) -> Skip {
    let words: Vec<_> = split_words(attribute).collect();
    match words[..] {
        ["ignore" | "should_panic", ..] | ["cfg", "any" | "false"] | ["cfg", "not", "test"] => {
            Skip::Always
        }
        ["cfg", "test"] | ["cfg", "not", "miri"] | ["cfg_attr", "miri", ..] => Skip::Never,
        ["cfg", ..] => Skip::Conditional,
        ["cfg_attr", ..] if words.contains(&"ignore") => Skip::Conditional,
        _ => Skip::Never,
    }
}

/// Whether `attribute` compiles its item only for tests.
fn is_test_only(attribute: &str) -> bool {
    let words: Vec<_> = split_words(attribute).collect();
    matches!(words[..], ["cfg", "test"] | ["cfg", "all", "test", ..])
        || matches!(words[..], ["cfg", "all", .., previous, "test"] if previous != "not")
}

/// Returns the last segment of the path of `attribute`.
fn get_name(attribute: &str) -> &str {
    split_words(attribute.split(['(', '=']).next().unwrap_or_default())
        .next_back()
        .unwrap_or_default()
}
