//! Credentials in URLs.

use percent_encoding::percent_decode_str;

use crate::secret::{is_distinctive, is_placeholder};

/// Separates the scheme of a URL from its authority.
pub(crate) const SCHEME_SEPARATOR: &str = "://";

/// The part of a URL's authority that precedes `@`, and the host that follows.
pub(crate) struct Credentials<'a> {
    /// `user:password`, or a token in place of both.
    pub text: &'a str,
    host: &'a str,
}

impl<'a> Credentials<'a> {
    /// Parses the text that follows [`SCHEME_SEPARATOR`]. Returns `None` if it has no credentials.
    pub fn parse(rest: &'a str) -> Option<Self> {
        let (text, host) = rest[..measure_authority(rest.as_bytes())].rsplit_once('@')?;
        Some(Self { text, host })
    }

    /// Returns the password, or the token in place of the user. Returns `None` for a placeholder.
    pub fn get_password(&self) -> Option<&'a str> {
        match self.text.split_once(':') {
            Some((user, "" | "x-oauth-basic")) => Some(user).filter(|user| is_token(user)),
            Some((user, password)) => {
                (password != user && !is_placeholder(password)).then_some(password)
            }
            None => Some(self.text).filter(|user| is_token(user)),
        }
    }

    /// Returns whether the host is local or reserved for examples, as in a test's fixture.
    pub fn has_example_host(&self) -> bool {
        let name = self.host.split(':').next().unwrap_or_default();
        !name.contains('.')
            || name.starts_with("127.")
            || name.split('.').any(|label| matches!(label, "example" | "localhost" | "test"))
    }
}

/// Returns the length of the authority at the start of `text`.
pub(crate) fn measure_authority(text: &[u8]) -> usize {
    let is_delimiter = |byte: &u8| *byte <= b' ' || b"/\"'`<>\\".contains(byte);
    text.iter().position(is_delimiter).unwrap_or(text.len())
}

/// Returns the credentials of all URLs in `value`, each password also by itself and decoded.
pub(crate) fn list_credentials(value: &str) -> Vec<String> {
    let mut values = Vec::new();
    for credentials in value.split(SCHEME_SEPARATOR).skip(1).filter_map(Credentials::parse) {
        let Some(password) = credentials.get_password() else { continue };
        // Short credentials would match ordinary text, so they count only with their host.
        values.push(if is_distinctive(credentials.text) {
            credentials.text.to_owned()
        } else {
            format!("{}@{}", credentials.text, credentials.host)
        });
        let decoded = percent_decode_str(password).decode_utf8_lossy().into_owned();
        values
            .extend([password.to_owned(), decoded].into_iter().filter(|form| is_distinctive(form)));
    }
    values
}

fn is_token(user: &str) -> bool {
    user.len() >= 16
        && user.contains(|character: char| character.is_ascii_digit())
        && user.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-'))
}
