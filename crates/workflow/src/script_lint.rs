//! Detects empty scripts, and encodings that make a script misbehave and still exit with code 0.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use midwatch_api::{Code, Result, limits};

use crate::manifest::Argv;

const SHELLS: [&str; 5] = ["sh", "bash", "dash", "ksh", "zsh"];

/// Lints the first local file that `run` names. An unreadable file passes, and fails when it is
/// run.
pub(crate) fn lint_script(directory: &Path, run: &Argv) -> Result<()> {
    let is_local = |word: &&String| Path::new(word).is_relative() && directory.join(word).is_file();
    let Some(word) = run.words().find(is_local) else { return Ok(()) };
    let (path, mut content) = (directory.join(word), Vec::new());
    let read = File::open(&path)
        .and_then(|file| file.take(limits::FILE.max as u64).read_to_end(&mut content));
    match read
        .ok()
        .and_then(|_| find_defect(&run.program, word, &String::from_utf8_lossy(&content)))
    {
        Some(defect) => {
            Err(Code::InvalidWorkflow.with_message(format!("{} {defect}", path.display())))
        }
        None => Ok(()),
    }
}

/// Python and Node accept a BOM and any line ending. A shell and the kernel read them as ordinary
/// characters.
fn find_defect(program: &str, file: &str, text: &str) -> Option<&'static str> {
    let without_bom = text.trim_start_matches('\u{feff}');
    let first_line = without_bom.split('\n').next()?;
    let interpreter = first_line.strip_prefix("#!").filter(|_| program == file);
    let is_shell = |word: &str| word.rsplit('/').next().is_some_and(|name| SHELLS.contains(&name));
    let strict_text = match interpreter {
        Some(line) if !line.split_whitespace().any(is_shell) => {
            text.split_inclusive('\n').next()?
        }
        _ if interpreter.is_some() || is_shell(program) => text,
        _ => "",
    };
    if without_bom.trim().is_empty() {
        Some("is empty")
    } else if strict_text.starts_with('\u{feff}') {
        Some("starts with a byte order mark; save it as UTF-8 without one")
    } else if strict_text.contains("\r\n") || strict_text.ends_with('\r') {
        Some("has carriage returns in its line ends; save it with LF alone")
    } else {
        None
    }
}
