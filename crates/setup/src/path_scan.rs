//! Finds absolute paths in free text: `-I/app/include`, `sqlite:////app/db`, `/app/a:/app/b`.

use std::ops::Range;
use std::path::{Path, PathBuf};

/// `NAME_MAX` on Linux and macOS.
const MAX_COMPONENT_BYTES: usize = 255;

/// A path in a text, and the path to put there.
pub struct Replacement {
    pub range: Range<usize>,
    pub path: String,
}

/// Returns a replacement for each absolute path in `text` that `redirect` maps, in order.
pub fn find_replacements(
    text: &str,
    redirect: impl Fn(&Path) -> Option<PathBuf>,
) -> Vec<Replacement> {
    let mut replacements = Vec::new();
    let mut scanned_end = 0;
    for (start, _) in text.match_indices('/') {
        if start < scanned_end || !can_start_path(&text[..start]) {
            continue;
        }
        let Some(length) = measure_path(&text[start..]) else { continue };
        scanned_end = start + length;
        if let Some(path) = redirect(Path::new(&text[start..scanned_end])) {
            let path = path.to_string_lossy().into_owned();
            replacements.push(Replacement { range: start..scanned_end, path });
        }
    }
    replacements
}

/// Returns `text` with each path that `redirect` maps replaced by the result, passed to `escape`.
pub fn replace_paths(
    text: &str,
    redirect: impl Fn(&Path) -> Option<PathBuf>,
    escape: impl Fn(&str) -> String,
) -> String {
    let mut replaced = text.to_owned();
    for Replacement { range, path } in find_replacements(text, redirect).into_iter().rev() {
        replaced.replace_range(range, &escape(&path));
    }
    replaced
}

fn is_separator(character: char) -> bool {
    character.is_whitespace() || "=:,;\"'`(<>|&[{".contains(character)
}

fn can_end_path(character: char) -> bool {
    is_separator(character) || ")]}*?$\\".contains(character)
}

/// Whether a slash after `preceding` starts a path, as opposed to continuing a relative one.
fn can_start_path(preceding: &str) -> bool {
    match preceding.rsplit(is_separator).next().unwrap_or_default().as_bytes() {
        [b'-', option] => option.is_ascii_alphabetic(),
        [] | [b'-' | b'@'] | b"#!" => true,
        // The slashes of a URL without a host.
        word => word.iter().all(|byte| *byte == b'/'),
    }
}

/// Returns the length of the path at the start of `text`, without a trailing slash.
fn measure_path(text: &str) -> Option<usize> {
    let mut end = 0;
    while let Some(rest) = text[end..].strip_prefix('/') {
        let start = end + 1;
        let component = rest.split('/').next().unwrap_or_default();
        let shortest = component.find(can_end_path).unwrap_or(component.len());
        // A space or a quote belongs to the name if a file of that name exists.
        let lengths = component.match_indices(can_end_path).map(|(index, _)| index);
        let longer_length = (lengths.chain([component.len()]))
            .filter(|length| (shortest + 1..=MAX_COMPONENT_BYTES).contains(length))
            .rfind(|length| Path::new(&text[..start + length]).symlink_metadata().is_ok());
        match longer_length.unwrap_or(shortest) {
            0 if end > 0 && rest.starts_with('/') => end = start,
            0 => break,
            length => end = start + length,
        }
    }
    (end > 0).then_some(end)
}
