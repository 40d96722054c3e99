//! Extracts code blocks, links and anchors from a Markdown page.

use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

pub struct Page {
    pub path: PathBuf,
    text: String,
}

pub struct Block {
    /// The block's position, as `PATH:LINE`.
    pub location: String,
    pub language: String,
    pub file: Option<String>,
    pub text: String,
}

impl Page {
    pub fn read_all() -> Vec<Self> {
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        let docs = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
        let docs = docs.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
        docs.chain([root.join("README.md")]).map(Self::read).collect()
    }

    pub fn read(path: PathBuf) -> Self {
        Self { text: fs::read_to_string(&path).unwrap(), path }
    }

    pub fn blocks(&self) -> Vec<Block> {
        let (mut events, mut blocks) = (self.events().into_offset_iter(), Vec::new());
        while let Some((event, span)) = events.next() {
            if let Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(info))) = event {
                let line = self.text[..span.start].lines().count() + 1;
                let (language, file) = info.split_once(" file=").unzip();
                blocks.push(Block {
                    location: format!("{}:{line}", self.path.display()),
                    language: language.unwrap_or(&info).into(),
                    file: file.map(str::to_owned),
                    text: text_until(TagEnd::CodeBlock, events.by_ref().map(|(event, _)| event)),
                });
            }
        }
        blocks
    }

    /// Returns the text of all code blocks and inline code spans.
    pub fn code(&self) -> Vec<String> {
        let inline = self.events().filter_map(|event| match event {
            Event::Code(code) => Some(code.into_string()),
            _ => None,
        });
        inline.chain(self.blocks().into_iter().map(|block| block.text)).collect()
    }

    pub fn links(&self) -> Vec<String> {
        let target = |event| match event {
            Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                Some(dest_url.to_string())
            }
            _ => None,
        };
        self.events().filter_map(target).collect()
    }

    /// Returns the anchor of each heading, as GitHub generates it.
    pub fn anchors(&self) -> Vec<String> {
        let (mut events, mut anchors) = (self.events(), Vec::new());
        while let Some(event) = events.next() {
            if let Event::Start(Tag::Heading { level, .. }) = event {
                let mut anchor = text_until(TagEnd::Heading(level), &mut events).replace(' ', "-");
                anchor.retain(|character| character.is_alphanumeric() || "-_".contains(character));
                anchors.push(anchor.to_lowercase());
            }
        }
        anchors
    }

    fn events(&self) -> Parser<'_> {
        Parser::new_ext(&self.text, Options::ENABLE_TABLES)
    }
}

fn text_until<'a>(end: TagEnd, events: impl Iterator<Item = Event<'a>>) -> String {
    let text = |event| match event {
        Event::Text(text) | Event::Code(text) => Some(text.to_string()),
        _ => None,
    };
    events.take_while(|event| *event != Event::End(end)).filter_map(text).collect()
}
