//! Prints a policy's diagnostics to standard error.

use std::io::{self, IsTerminal};

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use midwatch_api::Code;
use midwatch_api::heartbeat::{Diagnostic, Severity};
use midwatch_config::TextFile;

use crate::ui::{
    self, ERROR_STYLE, Format, WARNING_STYLE, apply_style, escape_control_chars, escape_single_line,
};

/// Quotes `file` only if standard error is a terminal, because its values must not be written to a
/// log. Prints nothing for `Format::Json`, whose output already contains the diagnostics.
pub fn print_diagnostics(diagnostics: &[Diagnostic], file: Option<&[u8]>, format: Format) {
    let text = file.filter(|_| io::stderr().is_terminal()).map(|bytes| {
        escape_control_chars(
            &TextFile::new("".as_ref(), &String::from_utf8_lossy(bytes), Code::Invalid).text,
        )
        .into_owned()
    });
    for diagnostic in diagnostics.iter().filter(|_| format == Format::Text) {
        let quoted = text.as_ref().and_then(|text| render_with_snippet(diagnostic, text));
        ui::write_stderr(&quoted.unwrap_or_else(|| render_single_line(diagnostic)));
    }
}

fn render_single_line(diagnostic: &Diagnostic) -> String {
    let Diagnostic { severity, code, message, .. } = diagnostic;
    let style = if *severity == Severity::Error { ERROR_STYLE } else { WARNING_STYLE };
    let label = apply_style(style, format_args!("{severity}[{code}]:"));
    format!(
        "{label} {}: {}\n",
        escape_single_line(&diagnostic.format_location()),
        escape_single_line(message)
    )
}

fn render_with_snippet(diagnostic: &Diagnostic, text: &str) -> Option<String> {
    let index = |number: Option<u64>| usize::try_from(number?).ok()?.checked_sub(1);
    let (row, column) = (index(diagnostic.line)?, index(diagnostic.column)?);
    let line = text.lines().nth(row)?;
    let start = line.char_indices().nth(column).map_or(line.len(), |(start, _)| start);
    let word = line[start..].split([' ', ',', '}', ']']).next()?.trim_end_matches(':');
    let snippet = Snippet::source(line)
        .line_start(row + 1)
        .path(escape_single_line(&diagnostic.source_path.as_ref()?.to_string_lossy()))
        .annotation(AnnotationKind::Primary.span(start..start + word.len()));
    let level = if diagnostic.severity == Severity::Error { Level::ERROR } else { Level::WARNING };
    let title = level.primary_title(&diagnostic.message).id(diagnostic.code.to_string());
    Some(Renderer::styled().render(&[title.element(snippet)]) + "\n\n")
}
