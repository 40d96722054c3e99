//! Converts Markdown to a tree of allowlisted elements. The page builds DOM nodes from it, and
//! parses no HTML.

use midwatch_api::overview::Node;
use pulldown_cmark::{Event, HeadingLevel, Options, Parser, Tag};

/// Deeper markup is flattened, because each level uses stack space here and in the tree's consumer.
const MAX_DEPTH: usize = 24;

/// Parses `text`. Raw HTML becomes text, and only HTTP(S) URLs become links.
pub fn parse(text: &str) -> Vec<Node> {
    let options =
        Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TASKLISTS;
    parse_children(&mut Parser::new_ext(text, options), 0)
}

/// Parses `events` up to the end of the current element.
fn parse_children(events: &mut Parser<'_>, depth: usize) -> Vec<Node> {
    let (mut nodes, mut flattened_depth) = (Vec::new(), 0_usize);
    while let Some(event) = events.next() {
        match event {
            Event::Start(_) if depth == MAX_DEPTH => flattened_depth += 1,
            Event::Start(tag) => nodes.push(build_element(&tag, parse_children(events, depth + 1))),
            Event::End(_) if flattened_depth > 0 => flattened_depth -= 1,
            Event::End(_) => break,
            Event::Code(code) => {
                nodes.push(build_plain_element("code", vec![Node::Text(code.into())]));
            }
            Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => {
                nodes.push(Node::Text(text.into()));
            }
            Event::SoftBreak | Event::HardBreak => {
                nodes.push(build_plain_element("br", Vec::new()));
            }
            Event::Rule => nodes.push(build_plain_element("hr", Vec::new())),
            Event::TaskListMarker(is_done) => {
                nodes.push(Node::Text(if is_done { "☑ " } else { "☐ " }.into()));
            }
            _ => {}
        }
    }
    nodes
}

fn build_element(tag: &Tag<'_>, mut children: Vec<Node>) -> Node {
    let (name, href, start) = match tag {
        // An image becomes a link, because loading it would send an agent-chosen URL to its host.
        Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. } if is_http_url(dest_url) => {
            if children.is_empty() {
                children.push(Node::Text(dest_url.to_string()));
            }
            ("a", Some(dest_url.to_string()), None)
        }
        Tag::List(Some(first)) => ("ol", None, Some(*first)),
        other => (get_element_name(other), None, None),
    };
    Node::Element { tag: name.into(), href, start, children }
}

fn get_element_name(tag: &Tag<'_>) -> &'static str {
    match tag {
        Tag::Paragraph => "p",
        // An agent's headings rank below those of the page.
        Tag::Heading { level: HeadingLevel::H1 | HeadingLevel::H2, .. } => "h3",
        Tag::Heading { .. } => "h4",
        Tag::BlockQuote(_) => "blockquote",
        Tag::CodeBlock(_) | Tag::HtmlBlock => "pre",
        Tag::List(_) => "ul",
        Tag::Item => "li",
        Tag::Table(_) => "table",
        Tag::TableHead | Tag::TableRow => "tr",
        Tag::TableCell => "td",
        Tag::Emphasis => "em",
        Tag::Strong => "strong",
        Tag::Strikethrough => "del",
        _ => "span",
    }
}

fn build_plain_element(tag: &str, children: Vec<Node>) -> Node {
    Node::Element { tag: tag.into(), href: None, start: None, children }
}

fn is_http_url(url: &str) -> bool {
    url.starts_with("https://") || url.starts_with("http://")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn markup_that_could_run_or_load_becomes_text_or_a_link() {
        let text = "<b>x</b> [a](javascript:alert(1)) ![b](https://example.com/b.png)";
        let children = json!([
            "<b>", "x", "</b>", " ",
            { "tag": "span", "children": ["a"] }, " ",
            { "tag": "a", "href": "https://example.com/b.png", "children": ["b"] },
        ]);
        assert_eq!(json!(parse(text)), json!([{ "tag": "p", "children": children }]));
    }

    #[test]
    fn deep_nesting_is_flattened_and_keeps_its_text() {
        let json = json!(parse(&format!("{}deep\n\nafter", "> ".repeat(50_000)))).to_string();
        assert_eq!(json.matches("blockquote").count(), MAX_DEPTH);
        assert!(json.contains("deep") && json.ends_with(r#"{"tag":"p","children":["after"]}]"#));
    }
}
