//! Renders an edit as a unified diff, from the old and new text that the agent sends.

use std::path::Path;
use std::time::Duration;

use midwatch_acp::schema::ToolCallContent;
use similar::TextDiff;

const MAX_DIFF_BYTES: usize = 16 * 1024;
/// After this time a coarser diff is returned, because diffing blocks the session's task.
const DIFF_TIMEOUT: Duration = Duration::from_millis(20);

pub(crate) fn render_diff(content: &[ToolCallContent], directory: &Path) -> Option<String> {
    let edits = content.iter().filter_map(|item| match item {
        ToolCallContent::Diff(edit) => Some(edit),
        _ => None,
    });
    let diffs = edits.map(|edit| {
        let path = edit.path.strip_prefix(directory).unwrap_or(&edit.path).to_string_lossy();
        let before = edit.old_text.as_deref().unwrap_or_default();
        let lines = TextDiff::configure().timeout(DIFF_TIMEOUT).diff_lines(before, &edit.new_text);
        lines.unified_diff().missing_newline_hint(false).header(&path, &path).to_string()
    });
    let mut diff: String = diffs.collect();
    let omitted_bytes = diff.split_off(diff.floor_char_boundary(MAX_DIFF_BYTES)).len();
    if omitted_bytes > 0 {
        diff = format!("{diff}\n[{omitted_bytes} bytes left out]\n");
    }
    (!diff.is_empty()).then_some(diff)
}
