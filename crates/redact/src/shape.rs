//! The shapes of well-known tokens. Each starts with a fixed prefix, so that one automaton finds the
//! candidates for all of them.

use std::ops::Range;

use crate::MAX_SECRET_BYTES;
use crate::secret::is_distinctive;
use crate::url::{Credentials, SCHEME_SEPARATOR, measure_authority};

/// The maximum length of a URL's authority, and of the header of a JSON Web Token.
const MAX_HEADER_BYTES: usize = 512;

/// The minimum length of a line of base64 in a private key.
const MIN_KEY_LINE_BYTES: usize = 32;

/// The maximum length of the text between two such lines: headers, indentation or line numbers.
const MAX_KEY_GAP_BYTES: usize = 160;

/// A kind of token.
#[derive(Debug)]
pub(crate) struct Shape {
    /// What replaces the token, in brackets.
    pub label: &'static str,
    pub prefixes: &'static [&'static str],
    body: Body,
}

/// What follows a prefix.
#[derive(Debug)]
enum Body {
    /// At least `min_length` letters, digits and bytes of `symbols`.
    Token {
        min_length: usize,
        symbols: &'static [u8],
    },
    /// The 16 uppercase letters and digits of an AWS access key id.
    AwsKeyId,
    JsonWebToken,
    PrivateKey,
    UrlCredentials,
}

const fn define_token(
    label: &'static str,
    prefixes: &'static [&'static str],
    min_length: usize,
    symbols: &'static [u8],
) -> Shape {
    Shape { label, prefixes, body: Body::Token { min_length, symbols } }
}

pub(crate) static SHAPES: [Shape; 25] = [
    define_token("Anthropic key", &["sk-ant-"], 20, b"-_"),
    define_token("API key", &["sk-"], 20, b""),
    define_token("API key", &["sk-proj-", "sk-svcacct-", "sk-admin-", "sk-or-v1-"], 20, b"-_"),
    define_token("API key", &["gsk_", "xai-"], 40, b""),
    define_token("DigitalOcean token", &["dop_v1_", "doo_v1_"], 40, b""),
    define_token("Docker token", &["dckr_pat_"], 20, b"-_"),
    define_token("GitHub token", &["ghp_", "gho_", "ghu_", "ghs_", "ghr_"], 30, b""),
    define_token("GitHub token", &["github_pat_"], 40, b"_"),
    define_token("GitLab token", &["glpat-", "glrt-", "gldt-"], 20, b"-_"),
    define_token("Google key", &["AIza"], 30, b"-_"),
    define_token("Google token", &["GOCSPX-", "ya29."], 24, b"-_"),
    define_token("Hugging Face token", &["hf_"], 30, b""),
    define_token("npm token", &["npm_"], 30, b""),
    define_token("PyPI token", &["pypi-AgE"], 40, b"-_"),
    define_token("SendGrid key", &["SG."], 60, b"-_."),
    define_token("Shopify token", &["shpat_", "shpss_"], 30, b""),
    define_token("Slack token", &["xoxb-", "xoxp-", "xoxa-", "xoxs-", "xapp-"], 20, b"-"),
    define_token("Slack webhook", &["hooks.slack.com/services/"], 30, b"/"),
    define_token("Stripe key", &["sk_live_", "rk_live_", "sk_test_", "whsec_"], 20, b""),
    define_token("Vault token", &["hvs."], 24, b"-_"),
    define_token("age key", &["AGE-SECRET-KEY-1"], 50, b""),
    Shape { label: "AWS key", prefixes: &["AKIA", "ASIA"], body: Body::AwsKeyId },
    Shape { label: "JSON Web Token", prefixes: &["eyJ"], body: Body::JsonWebToken },
    Shape { label: "private key", prefixes: &["-----BEGIN "], body: Body::PrivateKey },
    Shape { label: "credentials", prefixes: &[SCHEME_SEPARATOR], body: Body::UrlCredentials },
];

/// What follows one occurrence of a prefix.
#[derive(Debug, Default)]
pub(crate) struct Measurement {
    /// The range of the token, if there is one.
    pub token: Option<Range<usize>>,
    /// Whether text that is appended could complete or extend the token.
    pub is_open: bool,
    /// Whether the token is evidently from an example.
    pub is_example: bool,
}

impl Shape {
    /// Returns whether a token of this shape can follow `preceding`: it does not start inside a word.
    pub fn can_follow(&self, preceding: &[u8]) -> bool {
        let parameter_count = |before: &[u8]| {
            before
                .iter()
                .rev()
                .take(16)
                .take_while(|byte| matches!(byte, b'0'..=b'9' | b';'))
                .count()
        };
        match preceding {
            _ if matches!(self.body, Body::PrivateKey | Body::UrlCredentials) => true,
            // The end of an escape sequence, a percent-encoded byte or a color code is no word.
            [] | [.., b'\\', b'n' | b'r' | b't'] | [.., b'%', _, _] => true,
            [before @ .., b'm'] => before[..before.len() - parameter_count(before)].ends_with(b"["),
            [.., last] => !last.is_ascii_alphanumeric(),
        }
    }

    /// Measures the token in `text` whose prefix is at `prefix`.
    pub fn measure(&self, text: &[u8], prefix: Range<usize>) -> Measurement {
        let rest = &text[prefix.end..text.len().min(prefix.start + MAX_SECRET_BYTES)];
        let (length, scanned_length) = match self.body {
            Body::Token { min_length, symbols } => {
                let length = measure_run(rest, symbols);
                ((length >= min_length).then_some(length), length)
            }
            Body::AwsKeyId => {
                let length = measure_run(rest, b"");
                let is_id = length == 16 && !rest[..length].iter().any(u8::is_ascii_lowercase);
                (is_id.then_some(length), length)
            }
            Body::JsonWebToken => measure_web_token(rest),
            Body::PrivateKey => measure_private_key(rest),
            Body::UrlCredentials => return measure_credentials(text, prefix.end),
        };
        let is_filler = |body: &[u8]| {
            body.ends_with(b"EXAMPLE")
                || body.windows(12).any(|run| run.eq_ignore_ascii_case(&[b'x'; 12]))
        };
        Measurement {
            token: length.map(|length| prefix.start..prefix.end + length),
            is_open: prefix.end + scanned_length == text.len(),
            is_example: length.is_some_and(|length| is_filler(&rest[..length])),
        }
    }
}

/// Returns the number of letters, digits and bytes of `symbols` at the start of `text`.
fn measure_run(text: &[u8], symbols: &[u8]) -> usize {
    text.iter().take_while(|byte| byte.is_ascii_alphanumeric() || symbols.contains(byte)).count()
}

/// Returns the length of the rest of a signed token, if there is one, and the length that was scanned.
fn measure_web_token(rest: &[u8]) -> (Option<usize>, usize) {
    const MIN_SIGNATURE_BYTES: usize = 8;
    let mut end = measure_run(&rest[..rest.len().min(MAX_HEADER_BYTES)], b"-_");
    let mut part_length = 0;
    for _payload_and_signature in 0..2 {
        let Some(part) = rest[end..].strip_prefix(b".") else { return (None, end) };
        part_length = measure_run(part, b"-_");
        end += 1 + part_length;
    }
    ((part_length >= MIN_SIGNATURE_BYTES).then_some(end), end)
}

/// Returns the length of the rest of a PEM block with a private key, if there is one, and the length
/// that was scanned. A header without lines of base64, as in a parser's code, is no key.
fn measure_private_key(rest: &[u8]) -> (Option<usize>, usize) {
    let title_length = measure_run(rest, b" ");
    if find_bytes(&rest[..title_length], b"PRIVATE KEY").is_none() {
        return (None, title_length);
    }
    let (mut key_end, mut position) = (None, title_length);
    while position < rest.len() && position <= key_end.unwrap_or(title_length) + MAX_KEY_GAP_BYTES {
        if let Some(title) = rest[position..].strip_prefix(b"-----END ") {
            position += b"-----END ".len() + measure_run(title, b" ");
            position += rest[position..].iter().take(5).take_while(|&&byte| byte == b'-').count();
            return (key_end.map(|_| position), position);
        }
        let length = measure_run(&rest[position..], b"+/=");
        position += length.max(1);
        key_end = (length >= MIN_KEY_LINE_BYTES).then_some(position).or(key_end);
    }
    (key_end, position)
}

/// Measures the credentials in the authority that starts at `start` in `text`.
fn measure_credentials(text: &[u8], start: usize) -> Measurement {
    let rest = &text[start..text.len().min(start + MAX_HEADER_BYTES)];
    let authority = &rest[..measure_authority(rest)];
    let credentials = str::from_utf8(authority).ok().and_then(Credentials::parse);
    let credentials = credentials.filter(|found| found.get_password().is_some_and(is_distinctive));
    Measurement {
        token: credentials.as_ref().map(|found| start..start + found.text.len()),
        is_open: start + authority.len() == text.len(),
        is_example: credentials.is_some_and(|found| found.has_example_host()),
    }
}

fn find_bytes(text: &[u8], pattern: &[u8]) -> Option<usize> {
    text.windows(pattern.len()).position(|window| window == pattern)
}
