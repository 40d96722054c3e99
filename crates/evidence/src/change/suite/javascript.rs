//! The tests of `node:test`, Jest, Vitest, Mocha, AVA and tape, in JavaScript and TypeScript.

use super::assertion::{evaluate_constant, rate_matcher};
use super::syntax::Syntax;
use super::walker::{Scope, Walker};
use super::{Kind, Skip, Strength};
use crate::change::text::{contains_any, is_one_of, normalize};

const MODIFIERS: &str =
    "skip only todo failing fails skipIf runIf each for concurrent sequential serial test describe";
const BARE_MATCHERS: &str =
    "ok equal strictEqual deepEqual deepStrictEqual notEqual notStrictEqual throws rejects";

/// A chain of member accesses and calls, such as `expect(value).not.toBe(1)`.
struct Chain<'a> {
    /// The identifiers from left to right.
    names: Vec<&'a str>,
    /// The arguments of the calls before the last one.
    inner_arguments: Vec<Syntax<'a>>,
    /// The arguments of the last call.
    arguments: Vec<Syntax<'a>>,
}

/// The [`Dialect`](super::walker::Dialect) of JavaScript and TypeScript.
pub fn recognize<'a>(
    walker: &mut Walker<'a>,
    scope: &mut Scope<'a>,
    syntax: Syntax<'a>,
    _: &[Syntax<'a>],
) {
    let is_in_group = scope.is_test_code && scope.kind == Kind::Group;
    match syntax.kind() {
        "if_statement" if syntax.field_text("condition") == "(import.meta.vitest)" => {
            walker.enter_test_item(scope, syntax, &[]);
        }
        "function_declaration" if is_in_group => {
            walker.define(
                scope,
                Kind::Helper,
                syntax.field_text("name"),
                syntax.field_text("body"),
            );
        }
        "variable_declarator" => match syntax.field("value") {
            Some(value) if is_in_group && is_function(value) => {
                walker.define(scope, Kind::Helper, syntax.field_text("name"), value.text());
                scope.callback = Some(value.node.id());
            }
            value => walker.add_binding(scope, syntax.field_text("name"), value),
        },
        "arrow_function" | "function_expression" if scope.callback == Some(syntax.node.id()) => {}
        "arrow_function"
        | "function_expression"
        | "function_declaration"
        | "method_definition"
        | "generator_function"
        | "generator_function_declaration" => scope.enter_closure(),
        "call_expression" => recognize_call(walker, scope, syntax),
        "for_in_statement" => walker.add_iteration(scope, syntax.field("right")),
        "throw_statement" if scope.kind == Kind::Test && !scope.is_in_closure => {
            walker.add_failure(scope, syntax);
        }
        "try_statement" => {
            let handler = syntax.field("handler").map(Syntax::text);
            scope.is_ineffective |= handler.is_some_and(|handler| {
                !contains_any(handler, "throw assert expect t. done( reject( fail should")
            });
        }
        _ => {}
    }
}

fn recognize_call<'a>(walker: &mut Walker<'a>, scope: &mut Scope<'a>, syntax: Syntax<'a>) {
    let chain = Chain::parse(syntax);
    if scope.is_test_code
        && let Some(kind) = chain.get_definition_kind()
    {
        return recognize_definition(walker, scope, kind, &chain);
    }
    let operands = || {
        chain
            .inner_arguments
            .iter()
            .chain(&chain.arguments)
            .map(|operand| operand.text())
            .collect::<Vec<_>>()
    };
    let strength = match chain.names[..] {
        ["process", "exit"] => return walker.add_exit(scope, syntax.field_text("arguments")),
        ["t" | "this" | "ctx" | "context", "skip" | "todo"] => return walker.add_skip_call(scope),
        [.., "forEach"] => {
            return walker.add_iteration(
                scope,
                syntax.field("function").and_then(|callee| callee.field("object")),
            );
        }
        ["expect"] => Strength::Vacuous,
        ["t", name, ..]
            if is_one_of(
                name,
                "end plan teardown after before mock log diagnostic comment timeout context",
            ) =>
        {
            return;
        }
        // A call on a field of `t`, which is then a table row and not a test context.
        ["t", field, .., name] if !is_one_of(field, "assert expect") => {
            return walker.add_call(scope, name, syntax.text());
        }
        ["expect" | "assert" | "t", ref matcher @ ..] if !matcher.is_empty() => {
            rate_matcher(&matcher.concat(), &operands())
        }
        [name] if name == "assert" || is_one_of(name, BARE_MATCHERS) => {
            rate_matcher(name, &operands())
        }
        _ if chain.names.iter().any(|name| is_one_of(name, "should expect")) => Strength::Unknown,
        [.., name] => return walker.add_call(scope, name, syntax.text()),
        [] => return,
    };
    walker.add_assertion(scope, syntax.text(), strength);
}

fn recognize_definition<'a>(
    walker: &mut Walker<'a>,
    scope: &mut Scope<'a>,
    kind: Kind,
    chain: &Chain<'a>,
) {
    let Some((title, rest)) = chain.arguments.split_first() else { return };
    let has_name = |names| chain.names.iter().any(|name| is_one_of(name, names));
    let body: String =
        chain.inner_arguments.iter().chain(rest).map(|argument| argument.text()).collect();
    let name = title.text().trim_matches(['"', '\'', '`']);
    let is_table = has_name("each for");
    walker.define(scope, kind, name, &body).has_computed_name =
        is_table || !title.kind().ends_with("string") || name.contains("${");
    scope.callback =
        rest.iter().find(|argument| is_function(**argument)).map(|callback| callback.node.id());
    if is_table {
        walker.add_iteration(scope, chain.inner_arguments.last().copied());
    }
    walker.suite.is_focused |= has_name("only fit fdescribe");
    if has_name("skip todo failing fails xit xtest xdescribe") || rest.is_empty() {
        walker.mark_skipped(scope, Skip::Always);
    } else if has_name("skipIf runIf") {
        walker.mark_skipped(scope, Skip::Conditional);
    }
    for option in rest
        .iter()
        .filter(|argument| argument.kind() == "object")
        .flat_map(|options| options.children())
    {
        let value = evaluate_constant(option.field_text("value"));
        match normalize(option.field("key").unwrap_or(option).text()).trim_matches([' ', '"']) {
            _ if value == Some(false) => {}
            "only" => walker.suite.is_focused = true,
            "skip" | "todo" | "fails" | "expectFailure" => {
                walker.mark_skipped(scope, value.map_or(Skip::Conditional, |_| Skip::Always));
            }
            _ => {}
        }
    }
}

impl<'a> Chain<'a> {
    fn parse(call: Syntax<'a>) -> Self {
        let mut chain =
            Self { names: Vec::new(), inner_arguments: Vec::new(), arguments: call.arguments() };
        let mut next = call.field("function");
        while let Some(link) = next.take() {
            match link.kind() {
                "member_expression" => {
                    chain.names.push(link.field_text("property"));
                    next = link.field("object");
                }
                "call_expression" => {
                    chain.inner_arguments.extend(link.arguments().first());
                    next = link.field("function");
                }
                _ => chain.names.push(link.text()),
            }
        }
        chain.names.reverse();
        chain
    }

    /// Returns what the chain defines, if it declares a test or a group of tests.
    fn get_definition_kind(&self) -> Option<Kind> {
        let (["t", root @ "test", modifiers @ ..] | [root, modifiers @ ..]) = &self.names[..]
        else {
            return None;
        };
        let lacks_second_call = self.inner_arguments.is_empty()
            && modifiers.last().is_some_and(|name| is_one_of(name, "each for skipIf runIf"));
        if lacks_second_call || !modifiers.iter().all(|name| is_one_of(name, MODIFIERS)) {
            None
        } else if is_one_of(root, "describe xdescribe fdescribe suite context")
            || modifiers.contains(&"describe")
        {
            Some(Kind::Group)
        } else {
            is_one_of(root, "test it xit xtest fit specify tape").then_some(Kind::Test)
        }
    }
}

fn is_function(syntax: Syntax<'_>) -> bool {
    matches!(syntax.kind(), "arrow_function" | "function_expression")
}
