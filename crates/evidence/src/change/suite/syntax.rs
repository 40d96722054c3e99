//! Parsing, and access to syntax nodes.

use std::iter;
use std::ops::Range;

use tree_sitter::{InputEdit, Node, Parser, Point, Tree};

use crate::change::path::Language;
use crate::change::text::normalize;

const MAX_INDEXED_CHILDREN: u32 = 4;

/// A named syntax node and the text of its file.
#[derive(Clone, Copy)]
pub struct Syntax<'a> {
    /// The node.
    pub node: Node<'a>,
    /// The file's text, in which comments are replaced with spaces.
    pub code: &'a str,
    kind: &'a str,
}

impl<'a> Syntax<'a> {
    /// Wraps `node`, whose file has the text `code`.
    pub fn new(node: Node<'a>, code: &'a str) -> Self {
        Self { node, code, kind: node.kind() }
    }

    /// The node's kind in its grammar.
    pub fn kind(self) -> &'a str {
        self.kind
    }

    /// The node's code.
    pub fn text(self) -> &'a str {
        self.slice(self.node.byte_range())
    }

    /// Returns the file's code in `range`, or an empty string if `range` is invalid.
    pub fn slice(self, range: Range<usize>) -> &'a str {
        self.code.get(range).unwrap_or_default()
    }

    /// The node's code before its first brace.
    pub fn header(self) -> &'a str {
        self.text().split('{').next().unwrap_or_default().trim()
    }

    /// Returns the child in the field `name`.
    pub fn field(self, name: &str) -> Option<Self> {
        self.node.child_by_field_name(name).map(|node| Self::new(node, self.code))
    }

    /// Returns the code of the field `name`, or an empty string.
    pub fn field_text(self, name: &str) -> &'a str {
        self.field(name).map_or("", Self::text)
    }

    /// The arguments of a call.
    pub fn arguments(self) -> Vec<Self> {
        self.field("arguments").map_or_default(Self::children)
    }

    /// The named children, except comments.
    pub fn children(self) -> Vec<Self> {
        let wrap = |node: Node<'a>| (!is_comment(node)).then(|| Self::new(node, self.code));
        // A lookup by index takes linear time, but is cheaper than the creation of a cursor.
        match u32::try_from(self.node.named_child_count()) {
            Ok(count @ 0..=MAX_INDEXED_CHILDREN) => {
                (0..count).filter_map(|index| wrap(self.node.named_child(index)?)).collect()
            }
            _ => self.node.named_children(&mut self.node.walk()).filter_map(wrap).collect(),
        }
    }
}

/// Returns the normalized elements of `table`, if it is a collection literal.
pub fn extract_rows(mut table: Syntax<'_>) -> Option<Vec<String>> {
    loop {
        table = match table.kind() {
            "list" | "tuple" | "dictionary" | "array" | "array_expression" | "literal_value" => {
                return Some(table.children().iter().map(|row| normalize(row.text())).collect());
            }
            "composite_literal" => table.field("body")?,
            "reference_expression" => table.field("value")?,
            "expression_list" | "as_expression" | "parenthesized_expression" => {
                *table.children().first()?
            }
            _ => return None,
        };
    }
}

/// Parses the old text, and then the new text, incrementally if most of it is unchanged.
pub fn parse_versions(language: Language, [old, new]: [&str; 2]) -> Option<[Tree; 2]> {
    let grammar = match language {
        Language::Python => tree_sitter_python::LANGUAGE,
        Language::TypeScript => tree_sitter_typescript::LANGUAGE_TYPESCRIPT,
        Language::Tsx => tree_sitter_typescript::LANGUAGE_TSX,
        Language::Go => tree_sitter_go::LANGUAGE,
        Language::Rust => tree_sitter_rust::LANGUAGE,
    };
    let mut parser = Parser::new();
    parser.set_language(&grammar.into()).ok()?;
    let old_tree = parser.parse(old, None)?;
    let edit = compute_edit(old.as_bytes(), new.as_bytes());
    let edited_tree = (edit.old_end_byte - edit.start_byte < old.len() / 2).then(|| {
        let mut tree = old_tree.clone();
        tree.edit(&edit);
        tree
    });
    Some([old_tree, parser.parse(new, edited_tree.as_ref())?])
}

/// Returns the smallest single edit that turns `old` into `new`.
fn compute_edit(old: &[u8], new: &[u8]) -> InputEdit {
    let start = iter::zip(old, new).take_while(|(left, right)| left == right).count();
    let suffixes = iter::zip(&old[start..], &new[start..]).len();
    let suffix = iter::zip(old.iter().rev(), new.iter().rev())
        .take(suffixes)
        .take_while(|(left, right)| left == right)
        .count();
    let locate_end = |text: &[u8]| {
        let mut lines = text.rsplit(|byte| *byte == b'\n');
        let column = lines.next().map_or(0, <[u8]>::len);
        Point::new(lines.count(), column)
    };
    let (old_end, new_end) = (old.len() - suffix, new.len() - suffix);
    InputEdit {
        start_byte: start,
        old_end_byte: old_end,
        new_end_byte: new_end,
        start_position: locate_end(&old[..start]),
        old_end_position: locate_end(&old[..old_end]),
        new_end_position: locate_end(&new[..new_end]),
    }
}

/// Returns `text` with spaces in place of its comments, except Go's build constraints.
pub fn blank_comments(tree: &Tree, text: &str) -> String {
    let mut code = text.to_owned();
    let mut cursor = tree.walk();
    let mut markers =
        (0..text.len()).filter(|offset| matches!(text.as_bytes()[*offset], b'#' | b'/')).peekable();
    loop {
        let node = cursor.node();
        let range = node.byte_range();
        while markers.next_if(|offset| *offset < range.start).is_some() {}
        if markers.peek().is_some_and(|offset| *offset < range.end) {
            if !is_comment(node) && cursor.goto_first_child() {
                continue;
            }
            if is_comment(node)
                && text.get(range.clone()).is_some_and(|comment| !comment.starts_with("//go:build"))
            {
                code.replace_range(range.clone(), &" ".repeat(range.len()));
            }
        }
        while !cursor.goto_next_sibling() {
            if !cursor.goto_parent() {
                return code;
            }
        }
    }
}

fn is_comment(node: Node<'_>) -> bool {
    node.is_extra() && node.kind().ends_with("comment")
}
