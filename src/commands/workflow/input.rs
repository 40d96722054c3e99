//! Parses JSON from arguments, files and standard input.

use std::fs::File;
use std::io;
use std::path::Path;

use midwatch_api::limits::VALUE;
use midwatch_api::{Code, RawJson, Result};
use midwatch_config::TextFile;

/// Reads JSON from the file or pipe at `path`, or from standard input if `path` is `-`.
pub fn read_json_file(path: &Path) -> Result<RawJson> {
    let file = if path == "-" {
        TextFile::read_from("standard input".as_ref(), Ok(io::stdin()), VALUE, Code::Usage)
    } else {
        TextFile::read_from(path, File::open(path), VALUE, Code::Usage)
    };
    file?.parse_json()
}

/// Parses `text` as JSON, or reads standard input if `text` is `-`. `name` identifies the argument
/// in errors.
pub fn parse_json_argument(name: &str, text: &str) -> Result<RawJson> {
    if text == "-" {
        read_json_file(Path::new(text))
    } else {
        TextFile::new(name.as_ref(), text, Code::Usage).parse_json()
    }
}
