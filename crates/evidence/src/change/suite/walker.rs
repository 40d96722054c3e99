//! The traversal that builds a [`Suite`] from the constructs that a dialect recognizes.

use foldhash::{HashMap, HashSet};
use tree_sitter::Tree;

use super::assertion::{evaluate_constant, is_helper_name, rate_condition};
use super::syntax::{Syntax, blank_comments, extract_rows};
use super::{Assertion, Container, Definition, InlineItem, Kind, Skip, Strength, Suite};
use crate::change::path::Language;
use crate::change::text::{contains_any, normalize, split_words};

/// The depth below which nodes are ignored, which bounds the recursion.
const MAX_DEPTH: usize = 150;

/// Reports the constructs of a node, given its decorators or attributes.
pub type Dialect = for<'a> fn(&mut Walker<'a>, &mut Scope<'a>, Syntax<'a>, &[Syntax<'a>]);

/// What a node inherits from its ancestors.
#[derive(Clone, Copy, Default)]
#[expect(clippy::struct_excessive_bools, reason = "the flags are independent")]
pub struct Scope<'a> {
    /// The category of the innermost definition.
    pub kind: Kind,
    /// Whether the node is test code.
    pub is_test_code: bool,
    /// Whether the node is in a class whose tests the runner does not collect.
    pub is_uncollected: bool,
    /// Whether the node is in a function other than the innermost definition.
    pub is_in_closure: bool,
    /// Whether the node is unreachable, or its errors are swallowed.
    pub is_ineffective: bool,
    /// The id of the function node that is the body of the innermost definition.
    pub callback: Option<usize>,
    is_in_assertion: bool,
    /// The condition of the innermost branch; empty if it has no expression.
    condition: Option<&'a str>,
    definition: usize,
    container: usize,
    depth: usize,
}

/// The state of the traversal.
#[derive(Default)]
pub struct Walker<'a> {
    /// The suite under construction.
    pub suite: Suite,
    parents: Vec<usize>,
    /// Each call's definition, callee and code.
    calls: Vec<(usize, &'a str, &'a str)>,
    /// Each variable's definition, name and value.
    bindings: Vec<(usize, &'a str, Syntax<'a>)>,
    iterated_names: HashSet<&'a str>,
    /// The skip state that a `return` gives a definition if an assertion or call follows it.
    returns: HashMap<usize, Skip>,
}

/// Extracts the suite of `text`, whose syntax tree is `tree`.
pub fn extract_suite(
    tree: &Tree,
    text: &str,
    language: Language,
    dialect: Dialect,
    is_test_code: bool,
) -> Suite {
    let code = blank_comments(tree, text);
    let mut walker = Walker { parents: vec![0], ..Walker::default() };
    walker.suite.definitions.push(Definition::default());
    walker.suite.containers.push(Container { path: String::new(), end: text.len() });
    let root = Syntax::new(tree.root_node(), &code);
    walker.visit(dialect, Scope { is_test_code, ..Scope::default() }, root, &[]);
    walker.resolve_references();
    let definitions = &mut walker.suite.definitions;
    for (index, parent) in walker.parents.into_iter().enumerate() {
        definitions[index].skip = definitions[index].skip.max(definitions[parent].skip);
    }
    if language == Language::Python {
        let mut names = HashSet::default();
        for shadowed in
            definitions.iter_mut().rev().filter(|test| !names.insert(test.qualified_name.clone()))
        {
            shadowed.skip = Skip::Always;
        }
    }
    if is_test_code {
        definitions[0].body = normalize(&code);
    }
    walker.suite
}

impl<'a> Walker<'a> {
    fn visit(
        &mut self,
        dialect: Dialect,
        mut scope: Scope<'a>,
        syntax: Syntax<'a>,
        attributes: &[Syntax<'a>],
    ) {
        scope.depth += 1;
        dialect(self, &mut scope, syntax, attributes);
        if scope.depth >= MAX_DEPTH
            || matches!(syntax.kind(), "string" | "string_literal" | "interpreted_string_literal")
        {
            return;
        }
        let kind = syntax.kind();
        let mut branch = None;
        match kind {
            "if_statement" | "if_expression" | "while_statement" => {
                branch = syntax.field("condition");
            }
            "except_clause" | "catch_clause" | "match_arm" | "case_clause" | "switch_body"
            | "expression_case" | "type_case" | "communication_case" | "default_case"
            | "else_clause" | "elif_clause" => scope.condition = Some(""),
            _ => {}
        }
        let children = syntax.children();
        let mut first_attribute = 0;
        for (index, &child) in children.iter().enumerate() {
            if matches!(child.kind(), "decorator" | "attribute_item") {
                continue;
            }
            let mut scope = scope;
            if let Some(condition) =
                branch.filter(|condition| condition.node.end_byte() <= child.node.start_byte())
            {
                let is_consequence = index > 0 && children[index - 1].node == condition.node;
                match evaluate_constant(condition.text()) {
                    Some(value) => scope.is_ineffective |= value != is_consequence,
                    None => {
                        scope.condition = Some(if is_consequence { condition.text() } else { "" });
                    }
                }
            }
            self.visit(dialect, scope, child, &children[first_attribute..index]);
            first_attribute = index + 1;
        }
        if kind.starts_with("return_") && !scope.is_in_closure && scope.kind != Kind::Group {
            let skip = self.get_skip_here(&scope);
            let pending = self.returns.entry(scope.definition).or_default();
            *pending = skip.max(*pending);
        }
    }

    /// Starts a definition, and makes it the innermost one of `scope`.
    pub fn define(
        &mut self,
        scope: &mut Scope<'a>,
        kind: Kind,
        name: &str,
        body: &str,
    ) -> &mut Definition {
        let parent = &self.suite.definitions[scope.definition].qualified_name;
        let qualified_name =
            if parent.is_empty() { name.into() } else { format!("{parent} > {name}") };
        let skip = if scope.is_ineffective { Skip::Always } else { Skip::Never };
        let body = if kind == Kind::Group { String::new() } else { normalize(body) };
        self.parents.push(scope.definition);
        let definition = self.suite.definitions.len();
        *scope = Scope { kind, definition, is_in_closure: false, condition: None, ..*scope };
        self.suite.definitions.push_mut(Definition {
            kind,
            name: name.into(),
            qualified_name,
            skip,
            body,
            ..Definition::default()
        })
    }

    /// Enters a block of items, such as a module.
    pub fn enter_container(&mut self, scope: &mut Scope<'a>, item: Syntax<'a>) {
        let path =
            format!("{}/{}", self.suite.containers[scope.container].path, normalize(item.header()));
        scope.container = self.suite.containers.len();
        self.suite.containers.push(Container { path, end: item.node.end_byte().saturating_sub(1) });
    }

    /// Enters an item that is test code, even in a source file.
    pub fn enter_test_item(
        &mut self,
        scope: &mut Scope<'a>,
        item: Syntax<'a>,
        attributes: &[Syntax<'a>],
    ) {
        if !scope.is_test_code {
            let range = attributes.first().unwrap_or(&item).node.start_byte()..item.node.end_byte();
            self.suite.inline_items.push(InlineItem {
                container: scope.container,
                range,
                header: normalize(item.header()),
            });
            scope.is_test_code = true;
        }
    }

    /// Records a skip mark on the innermost definition.
    pub fn mark_skipped(&mut self, scope: &Scope<'a>, skip: Skip) {
        let definition = &mut self.suite.definitions[scope.definition];
        definition.skip = definition.skip.max(skip);
    }

    /// Records a statement that skips the rest of the innermost definition.
    pub fn add_skip_call(&mut self, scope: &Scope<'a>) {
        self.mark_skipped(scope, self.get_skip_here(scope));
    }

    /// Records a call that ends the process with the status in `arguments`.
    pub fn add_exit(&mut self, scope: &Scope<'a>, arguments: &str) {
        if !split_words(arguments).all(|word| matches!(word, "0" | "None")) {
            return;
        }
        if scope.kind == Kind::Test {
            self.add_skip_call(scope);
        } else if scope.kind == Kind::Group && !scope.is_in_closure && scope.condition.is_none() {
            self.suite.exits |= !scope.is_ineffective;
        }
    }

    /// Records an assertion, unless it is part of another one or cannot fail.
    pub fn add_assertion(&mut self, scope: &mut Scope<'a>, code: &str, strength: Strength) {
        if self.reach_statement(scope) && !scope.is_in_assertion && strength != Strength::Vacuous {
            self.suite.definitions[scope.definition]
                .assertions
                .push(Assertion { text: normalize(code), strength });
        }
        scope.is_in_assertion = true;
    }

    /// Records a statement that fails the test, as an assertion on the enclosing condition.
    pub fn add_failure(&mut self, scope: &mut Scope<'a>, syntax: Syntax<'a>) {
        match scope.condition {
            None | Some("") => self.add_assertion(scope, syntax.text(), Strength::Unknown),
            Some(condition) => {
                self.add_assertion(scope, condition, rate_condition(condition, false));
            }
        }
    }

    /// Records a call, which is an assertion if `callee` is an assertion helper.
    pub fn add_call(&mut self, scope: &Scope<'a>, callee: &'a str, code: &'a str) {
        if self.reach_statement(scope) && !scope.is_in_assertion {
            self.calls.push((scope.definition, callee, code));
        }
    }

    /// Records the assignment of `value` to the variable `name`.
    pub fn add_binding(&mut self, scope: &Scope<'a>, name: &'a str, value: Option<Syntax<'a>>) {
        self.bindings.extend(
            value.filter(|_| scope.is_test_code).map(|value| (scope.definition, name, value)),
        );
    }

    /// Records an iteration over `table`, which is a literal or refers to a variable.
    pub fn add_iteration(&mut self, scope: &Scope<'a>, table: Option<Syntax<'a>>) {
        let Some(table) = table.filter(|_| scope.is_test_code && !scope.is_ineffective) else {
            return;
        };
        match extract_rows(table) {
            Some(rows) => self.suite.definitions[scope.definition].rows.extend(rows),
            None => self.iterated_names.extend(split_words(table.text())),
        }
    }

    /// Returns whether a statement in `scope` is effective test code.
    fn reach_statement(&mut self, scope: &Scope<'a>) -> bool {
        let skip = self.returns.get(&scope.definition).copied().unwrap_or_default();
        self.mark_skipped(scope, skip);
        self.suite.definitions[scope.definition].has_calls = true;
        scope.is_test_code && !scope.is_ineffective
    }

    /// A conditional skip after an assertion is ordinary control flow.
    fn get_skip_here(&self, scope: &Scope<'a>) -> Skip {
        match scope.condition {
            _ if scope.is_ineffective || !scope.is_test_code => Skip::Never,
            None => Skip::Always,
            Some(_) if self.suite.definitions[scope.definition].assertions.is_empty() => {
                Skip::Conditional
            }
            Some(_) => Skip::Never,
        }
    }

    /// Turns variables into tables and expected values, and calls of helpers into assertions.
    fn resolve_references(&mut self) {
        let definitions = &mut self.suite.definitions;
        for &(index, name, value) in &self.bindings {
            if contains_any(&name.to_lowercase(), "expect want") {
                definitions[index].expected_values.push(normalize(value.text()));
            } else if self.iterated_names.contains(name) {
                definitions[index].rows.extend(extract_rows(value).unwrap_or_default());
            }
        }
        let is_asserting = |helper: &Definition| {
            !helper.assertions.is_empty() || helper.has_calls && is_helper_name(&helper.name)
        };
        let helpers = definitions.iter().filter(|definition| definition.kind == Kind::Helper);
        let helpers: HashMap<_, _> =
            helpers.map(|helper| (helper.name.clone(), is_asserting(helper))).collect();
        for &(index, callee, code) in &self.calls {
            if helpers.get(callee).copied().unwrap_or_else(|| is_helper_name(callee)) {
                definitions[index]
                    .assertions
                    .push(Assertion { text: normalize(code), strength: Strength::Delegated });
            }
        }
    }
}

impl Scope<'_> {
    /// Enters a function that is not a definition.
    pub fn enter_closure(&mut self) {
        (self.is_in_closure, self.is_in_assertion) = (true, false);
    }
}
