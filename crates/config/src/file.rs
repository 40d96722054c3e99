//! Reading the files that users write.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use midwatch_api::limits::{FILE, Limit};
use midwatch_api::{Code, Error, Result};
use serde::de::DeserializeOwned;

use crate::syntax_hints;

/// A user's text file, with its BOM removed and its line endings normalized to `\n`.
#[derive(Debug)]
pub struct TextFile {
    /// The path that errors name.
    pub path: PathBuf,
    /// The normalized content.
    pub text: String,
    /// The code of every error about this file.
    code: Code,
}

impl TextFile {
    /// Reads the regular file at `path`, up to the size limit [`FILE`]. Errors have the code
    /// `code`.
    pub fn read(path: &Path, code: Code) -> Result<Self> {
        Self::read_from(path, open_file(path), FILE, code)
    }

    /// Reads at most one byte more than `limit` from `source`. `path` is used only in errors.
    pub fn read_from(
        path: &Path,
        source: io::Result<impl Read>,
        limit: Limit,
        code: Code,
    ) -> Result<Self> {
        let to_error =
            |cause: &dyn Display| code.with_message(format!("{}: {cause}", path.display()));
        let mut bytes = Vec::new();
        let read =
            source.and_then(|reader| reader.take(limit.max as u64 + 1).read_to_end(&mut bytes));
        limit
            .check("this", read.map_err(|cause| to_error(&cause))?)
            .map_err(|cause| to_error(&cause))?;
        let text = Self::decode(&bytes).map_err(|cause| to_error(&cause))?;
        Ok(Self::new(path, text, code))
    }

    /// Decodes `bytes` as UTF-8 text without NUL characters. The error is a message for the user.
    pub fn decode(bytes: &[u8]) -> Result<&str, &'static str> {
        match str::from_utf8(bytes) {
            // UTF-16 without a BOM can be valid UTF-8, but it contains NULs.
            Ok(text) if text.contains('\0') => Err("this is not UTF-8 text: it has a NUL"),
            text => text.map_err(|_| "this is not UTF-8 text; save it as UTF-8"),
        }
    }

    /// Normalizes `text`, which is the content of `path`. Errors have the code `code`.
    pub fn new(path: &Path, text: &str, code: Code) -> Self {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        Self { path: path.to_owned(), text, code }
    }

    /// Parses the text as TOML. An error names the line, with a hint for common mistakes.
    pub fn parse_toml<T: DeserializeOwned>(&self) -> Result<T> {
        toml::from_str(&self.text).map_err(|error| {
            let start = error.span().map_or(0, |span| self.text.floor_char_boundary(span.start));
            let line = self.text[..start].matches('\n').count() + 1;
            let text = self.text.lines().nth(line - 1).unwrap_or_default();
            let hint =
                syntax_hints::find_paste_hint(text).map_or_default(|hint| format!("; {hint}"));
            self.error_at_line(line as u64, format_args!("{}{hint}", error.message()))
        })
    }

    /// Parses the text as JSON. An error names the line, with a hint for common mistakes.
    pub fn parse_json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_str(&self.text).map_err(|error| {
            let cause = match syntax_hints::find_json_hint(&self.text, &error) {
                _ if error.is_data() => error.to_string(),
                Some(hint) => format!("this is not JSON: {error}; {hint}"),
                None => format!("this is not JSON: {error}"),
            };
            self.error_at_line(error.line().max(1) as u64, cause)
        })
    }

    /// Returns an error that names this file, `line` and `cause`.
    pub fn error_at_line(&self, line: u64, cause: impl Display) -> Error {
        self.code.with_message(format!("{}:{line}: {cause}", self.path.display()))
    }
}

/// Opens `path` for reading. Fails unless it is a regular file.
pub fn open_file(path: &Path) -> io::Result<File> {
    // Opening a FIFO would block indefinitely.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("this is not a file"));
    }
    File::open(path)
}
