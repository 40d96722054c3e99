//! The block structure of a checklist: its sections, its entries and the lines of each.

use midwatch_config::FrontMatter;

use super::setting::find_key;
use crate::plan::Diagnostics;

/// A checklist's entries and sections, in the file's order.
pub(super) struct Outline<'a> {
    pub entries: Vec<Entry<'a>>,
    /// The first section has no heading, and contains all others.
    pub sections: Vec<Section<'a>>,
}

/// A list item with a checkbox.
pub(super) struct Entry<'a> {
    pub line: u64,
    pub indent: usize,
    pub mark: Mark,
    /// Whether the checkbox has Kiro's suffix `*`.
    pub is_optional: bool,
    pub title: &'a str,
    /// The index of the entry under which this one is indented.
    pub parent: Option<usize>,
    pub section: usize,
    pub body: Vec<Line<'a>>,
}

/// The content of a checkbox.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mark {
    Unchecked,
    Checked,
    Other(char),
}

/// A heading, and the text under it that is in no entry and no subsection.
#[derive(Default)]
pub(super) struct Section<'a> {
    pub heading: Option<Line<'a>>,
    level: usize,
    pub parent: Option<usize>,
    pub prose: Vec<Line<'a>>,
}

#[derive(Clone, Copy)]
pub(super) struct Line<'a> {
    pub number: u64,
    /// The text with its indentation, and without trailing whitespace.
    pub text: &'a str,
    pub kind: LineKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LineKind {
    Text,
    Code,
    Comment,
}

impl<'a> Outline<'a> {
    /// Parses `text`. An indented checkbox is an entry only if `is_subitem` accepts its title.
    pub fn parse(
        text: &'a str,
        is_subitem: impl Fn(&str) -> bool,
        diagnostics: &mut Diagnostics,
    ) -> Self {
        // A `---` on the first line may also be a horizontal rule above the first entries.
        let has_entry = |yaml: &str| yaml.lines().any(|line| parse_checkbox(line.trim()).is_some());
        let (body, first_line) = match FrontMatter::split(text, "description") {
            Ok(parts) if !has_entry(&parts.yaml) => (parts.body, parts.body_line),
            _ => (text, 1),
        };
        let mut parser = OutlineParser {
            outline: Self { entries: Vec::new(), sections: vec![Section::default()] },
            open_entries: Vec::new(),
            open_block: None,
            previous: None,
            diagnostics,
        };
        for (text, number) in body.lines().zip(first_line..) {
            let line = Line { number, text: text.trim_end(), kind: LineKind::Text };
            parser.parse_line(line, &is_subitem);
        }
        if let Some(Block { delimiter, line, hides_entry: true }) = parser.open_block {
            let message = format!("no {delimiter} closes this, so it hides the tasks below");
            parser.diagnostics.add_error(line, message);
        }
        parser.outline
    }
}

impl Line<'_> {
    pub fn measure_indent(&self) -> usize {
        let indent = self.text.chars().take_while(|character| character.is_whitespace());
        indent.map(|character| if character == '\t' { 4 } else { 1 }).sum()
    }

    pub fn is_list_item(&self) -> bool {
        strip_list_marker(self.text.trim_start())
            .is_some_and(|rest| rest.starts_with(char::is_whitespace))
    }

    pub fn is_horizontal_rule(&self) -> bool {
        let text = self.text.trim_start();
        text.len() >= 3 && ['-', '*', '_'].iter().any(|&mark| text.trim_matches(mark).is_empty())
    }
}

struct OutlineParser<'a, 'b> {
    outline: Outline<'a>,
    /// The indexes of the current entry and of those that contain it, outermost first.
    open_entries: Vec<usize>,
    open_block: Option<Block<'a>>,
    /// The previous line, unless it is blank.
    previous: Option<Line<'a>>,
    diagnostics: &'b mut Diagnostics,
}

/// A code block or a comment.
#[derive(Clone, Copy)]
struct Block<'a> {
    /// The text that closes the block.
    delimiter: &'a str,
    line: u64,
    /// Whether the block contains a line that looks like an entry.
    hides_entry: bool,
}

const COMMENT_END: &str = "-->";

impl<'a> OutlineParser<'a, '_> {
    fn parse_line(&mut self, mut line: Line<'a>, is_subitem: impl Fn(&str) -> bool) {
        let (text, indent) = (line.text.trim_start(), line.measure_indent());
        let outermost = self.open_entries.first().map(|&index| self.outline.entries[index].indent);
        let is_nested = outermost.is_some_and(|outermost| indent > outermost);
        let checkbox = parse_checkbox(text);
        if let Some(block) = &mut self.open_block {
            block.hides_entry |= checkbox.is_some();
            let is_end;
            (line.kind, is_end) = match block.delimiter {
                COMMENT_END => (LineKind::Comment, text.contains(COMMENT_END)),
                fence => (LineKind::Code, text.starts_with(fence)),
            };
            self.open_block.take_if(|_| is_end);
            self.append_line(line);
        } else if text.is_empty() {
            self.append_line(line);
        } else if let Some(checkbox) =
            checkbox.filter(|(.., title)| !is_nested || is_subitem(title))
        {
            self.open_entry(line, checkbox);
        } else if let Some(level) = parse_heading_level(text).filter(|_| !is_nested) {
            self.open_section(line, level);
        } else {
            let delimiter;
            (line.kind, delimiter) = classify_line(text);
            self.open_block = delimiter.map(|delimiter| Block {
                delimiter,
                line: line.number,
                hides_entry: false,
            });
            self.select_owner(line, is_nested);
            self.append_line(line);
        }
        self.previous = (!text.is_empty()).then_some(line);
    }

    fn open_entry(&mut self, line: Line<'a>, (mark, is_optional, title): (Mark, bool, &'a str)) {
        let indent = line.measure_indent();
        if let Some(previous) = self.previous.filter(|_| self.open_entries.is_empty())
            && previous.is_list_item()
            && previous.measure_indent() == indent
        {
            self.warn_about_missing_checkbox(previous);
        }
        self.close_entries(indent);
        let (parent, section) =
            (self.open_entries.last().copied(), self.outline.sections.len() - 1);
        self.open_entries.push(self.outline.entries.len());
        let (line, body) = (line.number, Vec::new());
        self.outline.entries.push(Entry {
            line,
            indent,
            mark,
            is_optional,
            title,
            parent,
            section,
            body,
        });
    }

    fn open_section(&mut self, heading: Line<'a>, level: usize) {
        self.open_entries.clear();
        let sections = &mut self.outline.sections;
        let parent =
            std::iter::successors(Some(sections.len() - 1), |&index| sections[index].parent)
                .find(|&index| sections[index].level < level);
        sections.push(Section { heading: Some(heading), level, parent, prose: Vec::new() });
    }

    /// Closes the entries that `line` is not part of.
    fn select_owner(&mut self, line: Line<'a>, is_nested: bool) {
        let (indent, key) = (line.measure_indent(), find_key(line));
        let current = self.open_entries.last().map(|&index| &self.outline.entries[index]);
        let adjacent = current.filter(|entry| self.previous.is_some() && indent <= entry.indent);
        if let Some((entry, key)) = adjacent.zip(key) {
            if entry.parent.is_some() {
                let message = format!(
                    "this `{key}:` could be for two items; put it right under one, indented"
                );
                self.diagnostics.add_error(line.number, message);
            }
            return;
        }
        // As in Markdown, a paragraph continues on the next line whatever its indentation.
        let starts_block =
            line.kind != LineKind::Text || line.is_list_item() || line.is_horizontal_rule();
        let is_adjacent = adjacent.is_some();
        if is_adjacent && !starts_block {
            return;
        }
        let has_checkbox = line.text.contains("[ ]") && !line.text.contains('`');
        if !is_nested && (has_checkbox || is_adjacent && line.is_list_item()) {
            self.warn_about_missing_checkbox(line);
        }
        self.close_entries(indent);
    }

    fn warn_about_missing_checkbox(&mut self, line: Line<'_>) {
        if line.kind == LineKind::Text {
            let message = "this is read as prose; write a task as `- [ ] title`";
            self.diagnostics.add_warning(line.number, message);
        }
    }

    fn close_entries(&mut self, indent: usize) {
        let entries = &self.outline.entries;
        while self.open_entries.pop_if(|index| entries[*index].indent >= indent).is_some() {}
    }

    fn append_line(&mut self, line: Line<'a>) {
        if let Some(&index) = self.open_entries.last() {
            self.outline.entries[index].body.push(line);
        } else if let Some(section) = self.outline.sections.last_mut() {
            section.prose.push(line);
        }
    }
}

/// Returns the text after a list's bullet or number.
pub(super) fn strip_list_marker(text: &str) -> Option<&str> {
    let after_digits = text.trim_start_matches(|character: char| character.is_ascii_digit());
    let markers: &[char] =
        if after_digits.len() < text.len() { &['.', ')'] } else { &['-', '*', '+', '•'] };
    // In `**verify:**`, the asterisk is emphasis.
    let is_emphasis = |rest: &&str| {
        text.starts_with('*') && !rest.starts_with(|next: char| next.is_whitespace() || next == '[')
    };
    after_digits.strip_prefix(markers).filter(|rest| !is_emphasis(rest))
}

/// Returns the mark of the entry `text`, whether the entry is optional, and its title.
fn parse_checkbox(text: &str) -> Option<(Mark, bool, &str)> {
    let (mark, title) = strip_list_marker(text)?.trim_start().strip_prefix('[')?.split_once(']')?;
    let mark = match mark.trim() {
        _ if title.starts_with('(') => return None,
        "" => Mark::Unchecked,
        "x" | "X" | "✓" | "✔" | "✅" => Mark::Checked,
        // Other brackets are labels, such as `[P]` or `[1]`.
        other => Mark::Other(other.parse().ok().filter(|&mark| "-~/>!?".contains(mark))?),
    };
    let after_suffix = title.trim_start_matches('\\').strip_prefix("* ");
    Some((mark, after_suffix.is_some(), after_suffix.unwrap_or(title).trim()))
}

fn parse_heading_level(text: &str) -> Option<usize> {
    let title = text.trim_start_matches('#');
    let level = text.len() - title.len();
    ((1..=6).contains(&level) && title.starts_with(char::is_whitespace)).then_some(level)
}

/// Returns the kind of the line `text` and, if it opens a block, the delimiter that closes that.
fn classify_line(text: &str) -> (LineKind, Option<&str>) {
    let lengths = ['`', '~'].map(|mark| text.len() - text.trim_start_matches(mark).len());
    let (fence, rest) = text.split_at(lengths[0].max(lengths[1]));
    if fence.len() >= 3 && !rest.contains('`') {
        (LineKind::Code, Some(fence))
    } else if text.starts_with("<!--") {
        (LineKind::Comment, Some(COMMENT_END).filter(|end| !text.contains(end)))
    } else {
        (LineKind::Text, None)
    }
}

/// Joins `lines` without their common indentation, and without blank lines at either end.
pub(super) fn join_lines(lines: &[Line<'_>]) -> String {
    let count_indent = |line: &Line<'_>| {
        line.text.chars().take_while(|character| character.is_whitespace()).count()
    };
    let indent = lines.iter().filter(|line| !line.text.is_empty()).map(count_indent).min();
    let unindent = |line: &Line<'_>| line.text.chars().skip(indent.unwrap_or_default()).collect();
    lines.iter().map(unindent).collect::<Vec<String>>().join("\n").trim_matches('\n').to_owned()
}
