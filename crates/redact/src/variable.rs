//! Decides which variables hold secrets, by their names and their values.

use std::path::Path;
use std::sync::LazyLock;

use midwatch_api::ops::Environment;

use crate::secret::{is_distinctive, is_placeholder};
use crate::{Redactor, Secret, url};

/// A name is secret if one of its words ends with one of these, as `PGPASSWORD` does.
const SECRET_SUFFIXES: [&str; 10] = [
    "CREDENTIAL",
    "CREDENTIALS",
    "KEY",
    "KEYS",
    "PASSPHRASE",
    "PASSWD",
    "PASSWORD",
    "SECRET",
    "SECRETS",
    "TOKEN",
];

/// A name is secret if it has one of these words.
const SECRET_WORDS: [&str; 10] =
    ["AUTH", "AUTHORIZATION", "BEARER", "COOKIE", "PASS", "PAT", "PW", "PWD", "SALT", "WEBHOOK"];

/// A name that ends with one of these words describes a secret, or identifies something.
const DESCRIPTIVE_WORDS: [&str; 32] = [
    "ALGORITHM",
    "AUDIENCE",
    "BRANCH",
    "COMMAND",
    "COMMIT",
    "DIGEST",
    "DIR",
    "DOMAIN",
    "ENABLED",
    "ENDPOINT",
    "FILE",
    "HASH",
    "HELPER",
    "HOST",
    "ID",
    "ISSUER",
    "METHOD",
    "MODE",
    "NAME",
    "PATH",
    "PORT",
    "PROVIDER",
    "REGION",
    "REV",
    "SHA",
    "SOCK",
    "STORE",
    "TTL",
    "TYPE",
    "USER",
    "USERNAME",
    "VERSION",
];

/// A name with one of these words holds a value that is meant to be seen.
const PUBLIC_WORDS: [&str; 3] = ["CACHE", "PUBLIC", "PUBLISHABLE"];

/// What a variable's name says about its value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum NameClass {
    Secret,
    Public,
    Unknown,
}

fn classify_name(name: &str) -> NameClass {
    let words = split_words(name);
    let is_among = |list: &[&str], word: &String| list.contains(&word.as_str());
    let is_secret = |word: &String| {
        is_among(&SECRET_WORDS, word) || SECRET_SUFFIXES.iter().any(|suffix| word.ends_with(suffix))
    };
    // Vault's `SECRET_ID` is a credential, despite its last word.
    let is_descriptive = words.last().is_some_and(|word| is_among(&DESCRIPTIVE_WORDS, word))
        && !name.ends_with("SECRET_ID");
    let is_public = words.iter().any(|word| is_among(&PUBLIC_WORDS, word))
        && words.iter().filter(|word| is_secret(word)).all(|word| word == "KEY");
    if is_descriptive || is_public || name == "PWD" || name.starts_with("GIT_CONFIG_KEY_") {
        NameClass::Public
    } else if words.iter().any(is_secret) {
        NameClass::Secret
    } else {
        NameClass::Unknown
    }
}

/// Splits `name`, which is in snake case or camel case, into uppercase words without digits.
fn split_words(name: &str) -> Vec<String> {
    let (mut spaced, mut previous) = (String::new(), ' ');
    for character in name.chars() {
        if previous.is_lowercase() && character.is_uppercase() {
            spaced.push(' ');
        }
        spaced.push(if character.is_alphabetic() { character.to_ascii_uppercase() } else { ' ' });
        previous = character;
    }
    spaced.split_whitespace().map(str::to_owned).collect()
}

/// Returns whether `value` is a path, a switch or the address of a service, whatever its name is.
fn is_setting(name: &str, value: &str) -> bool {
    const SWITCHES: [&str; 9] = ["", "0", "1", "false", "true", "no", "yes", "off", "on"];
    // One base64 key in 64 starts with a slash, so a leading slash alone does not indicate a path.
    let is_path = ["~/", "./", "../"].iter().any(|prefix| value.starts_with(prefix))
        || (value.starts_with('/') && (has_extension(value) || Path::new(value).exists()));
    let is_address = value.starts_with("http")
        && value.contains(url::SCHEME_SEPARATOR)
        && !name.to_ascii_uppercase().contains("WEBHOOK");
    is_path || is_address || SWITCHES.iter().any(|switch| value.eq_ignore_ascii_case(switch))
}

fn has_extension(path: &str) -> bool {
    Path::new(path).extension().is_some() && !path.contains(char::is_whitespace)
}

/// Returns whether `value` looks like the output of a random number generator.
pub(crate) fn is_opaque(value: &str) -> bool {
    let has = |predicate: fn(&u8) -> bool| value.as_bytes().iter().any(predicate);
    let is_hexadecimal = value.len() >= 32 && value.bytes().all(|byte| byte.is_ascii_hexdigit());
    let is_base64 =
        value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=_-".contains(&byte))
            && !value.starts_with('/')
            && value.split(['/', '_', '-']).any(|part| part.len() >= 20)
            && has(u8::is_ascii_digit)
            && has(u8::is_ascii_uppercase)
            && has(u8::is_ascii_lowercase);
    is_hexadecimal || is_base64
}

/// Returns the secret parameters in `value`, which may be a query, a connection string, a list of
/// flags or a header.
fn list_parameters(value: &str) -> impl Iterator<Item = &str> {
    let assignments =
        value.split(['&', ';', '?', ',', ' ']).filter_map(|part| part.split_once('='));
    let parameters = assignments
        .filter(|(name, value)| {
            classify_name(name) == NameClass::Secret && !is_setting(name, value)
        })
        .map(|(_, value)| value);
    let authorizations = ["Bearer ", "Basic "]
        .into_iter()
        .filter_map(|scheme| value.split_once(scheme)?.1.split([' ', ',']).next())
        .filter(|token| token.len() >= 16);
    parameters.chain(authorizations).filter(|value| !is_placeholder(value))
}

/// Returns whether the name of a variable marks its whole `value` as secret.
fn has_secret_name(name: &str, value: &str) -> bool {
    classify_name(name) == NameClass::Secret && !is_setting(name, value)
}

/// Returns whether `value` looks random, and `name` does not explain why.
pub(crate) fn has_unexplained_value(name: &str, value: &str) -> bool {
    is_opaque(value) && classify_name(name) != NameClass::Public
}

/// Returns the secrets in the variable `name` that are distinctive enough to search for.
pub(crate) fn list_variable_secrets(name: &str, value: &str) -> Vec<Secret> {
    let (label, value) = (format!("${name}"), value.trim());
    let whole = Some(value).filter(|value| has_secret_name(name, value) && !is_placeholder(value));
    let parts = whole.into_iter().chain(list_parameters(value)).filter(|part| is_distinctive(part));
    let values = parts.map(str::to_owned).chain(url::list_credentials(value));
    values.map(|value| Secret::new(&label, &value)).collect()
}

/// Returns the secrets in the variables of `environment`.
pub fn list_environment_secrets(environment: &Environment) -> Vec<Secret> {
    environment.0.iter().flat_map(|(name, value)| list_variable_secrets(name, value)).collect()
}

/// Returns whether the variable `name` may hold a secret. Unlike redaction, this also covers values
/// that are too short to search for, and random ones under any name.
pub fn is_sensitive_variable(name: &str, value: &str) -> bool {
    static SHAPES: LazyLock<Redactor> = LazyLock::new(|| Redactor::new([]));
    has_secret_name(name, value)
        || has_unexplained_value(name, value)
        || list_parameters(value).next().is_some()
        || !url::list_credentials(value).is_empty()
        || SHAPES.contains_secret(value)
}
