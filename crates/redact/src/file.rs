//! Secrets in files: `.env`, INI, YAML, TOML, JSON, `.netrc`, and files that hold only a key.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::Secret;
use crate::variable::{has_unexplained_value, list_variable_secrets};

/// A larger file is data, not configuration.
const MAX_FILE_BYTES: u64 = 256 * 1024;

/// Bounds the work if a whole directory of packages is copied.
const MAX_FILE_COUNT: usize = 256;

/// The last part of the name of a `.env` file that holds placeholders.
const TEMPLATE_SUFFIXES: [&str; 4] = [".dist", ".example", ".sample", ".template"];

/// Returns the `.env` files in `directory`, other than templates.
pub fn list_dotenv_files(directory: &Path) -> Vec<PathBuf> {
    let is_dotenv = |name: &str| {
        name.starts_with(".env") && !TEMPLATE_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
    };
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let files = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_dotenv));
    files.map(|entry| entry.path()).collect()
}

/// Returns the secrets in the small text files among `paths`. If there are very many, it prefers those
/// with the shortest paths. It blocks the thread.
pub fn read_file_secrets(mut paths: Vec<PathBuf>) -> Vec<Secret> {
    paths.sort_by_cached_key(|path| (path.components().count(), path.clone()));
    paths.dedup();
    let is_small_file = |path: &&PathBuf| {
        path.metadata().is_ok_and(|file| file.is_file() && file.len() <= MAX_FILE_BYTES)
    };
    let read_secrets = |path: &PathBuf| {
        let text = String::from_utf8_lossy(&fs::read(path).ok()?).into_owned();
        (!text.contains('\0')).then_some(())?;
        Some(parse_secrets(&path.file_name()?.to_string_lossy(), &text))
    };
    paths
        .iter()
        .filter(is_small_file)
        .take(MAX_FILE_COUNT)
        .filter_map(read_secrets)
        .flatten()
        .collect()
}

/// Returns the secrets in `text`, the content of the file `file_name`.
pub(crate) fn parse_secrets(file_name: &str, text: &str) -> Vec<Secret> {
    let (text, mut secrets) = (text.trim_start_matches('\u{feff}').trim(), Vec::new());
    if let Ok(json @ (Value::Object(_) | Value::Array(_))) = serde_json::from_str(text) {
        collect_json_secrets("", &json, &mut secrets);
    } else if is_bare_key(file_name, text) {
        secrets.push(Secret::new(file_name, text));
    } else {
        for (name, value) in text.lines().filter_map(parse_assignment) {
            collect_setting_secrets(name, value, &mut secrets);
        }
    }
    secrets
}

/// Returns whether `text` is a private key, or a single token.
fn is_bare_key(file_name: &str, text: &str) -> bool {
    let stem = file_name.strip_suffix(".txt").unwrap_or(file_name);
    let is_token = !text
        .trim_end_matches('=')
        .contains(|character: char| character.is_whitespace() || matches!(character, '=' | ':'));
    (text.starts_with("-----BEGIN ") && text.contains("PRIVATE KEY"))
        || (is_token
            && (has_unexplained_value(stem, text) || !list_variable_secrets(stem, text).is_empty()))
}

fn collect_json_secrets(name: &str, json: &Value, secrets: &mut Vec<Secret>) {
    match json {
        Value::String(value) => collect_setting_secrets(name, value, secrets),
        Value::Array(items) => {
            for item in items {
                collect_json_secrets(name, item, secrets);
            }
        }
        Value::Object(fields) => {
            for (name, field) in fields {
                collect_json_secrets(name, field, secrets);
            }
        }
        _ => {}
    }
}

fn collect_setting_secrets(name: &str, value: &str, secrets: &mut Vec<Secret>) {
    secrets.extend(list_variable_secrets(name, value));
    if has_unexplained_value(name, value) {
        secrets.push(Secret::new(&format!("${name}"), value));
    }
}

/// Parses `NAME=value`, `name: value`, a `.netrc` entry or a bare URL.
fn parse_assignment(line: &str) -> Option<(&str, &str)> {
    let mut words = line.split_whitespace();
    let first_word = words.clone().next()?;
    if matches!(first_word, "machine" | "login" | "password")
        && words.any(|word| word == "password")
        && let Some(password) = words.next().filter(|word| !matches!(*word, "=" | ":"))
    {
        return Some(("password", password));
    }
    let separator = [line.find('='), line.find(": ")].into_iter().flatten().min();
    let Some(separator) = separator else { return Some(("URL", line.trim())) };
    // The name may follow `export`, a comment sign or a registry's address.
    let mut names = line[..separator].rsplit([' ', '\t', ':', '"', '\'']);
    Some((names.find(|name| !name.is_empty())?, parse_value(line[separator + 1..].trim())?))
}

/// Returns a value without its quotes or its trailing comment. Returns `None` for a function call.
fn parse_value(text: &str) -> Option<&str> {
    if let Some(quote) = text.chars().next().filter(|first| matches!(first, '"' | '\'' | '`')) {
        let is_unescaped = |&(index, _): &(usize, &str)| !text[..=index].ends_with('\\');
        let end = text[1..].match_indices(quote).find(is_unescaped);
        return Some(end.map_or(&text[1..], |(index, _)| &text[1..=index]));
    }
    let value = text.split(" #").next()?.trim_end();
    let is_call = value.contains('(') && value.trim_end_matches([';', ',']).ends_with(')');
    (!is_call).then_some(value)
}
