//! Recognizes secrets, and removes them from text.
//!
//! A [`Redactor`] knows the values of [`Secret`]s, which come from variables and from files, and the
//! shapes of well-known tokens. Each process has one shared redactor: code that learns of a secret
//! calls [`register_secrets`], and the function that writes to a sink calls [`get_redactor`]. So the
//! caller of a sink has no argument to forget.

mod file;
mod json;
mod redactor;
mod registry;
mod secret;
mod shape;
mod stream;
mod url;
mod variable;

pub use file::{list_dotenv_files, read_file_secrets};
pub use json::Fields;
pub use redactor::{Occurrence, Redactor};
pub use registry::{get_redactor, register_environment, register_secrets};
pub use secret::Secret;
pub use stream::{Release, StreamRedactor};
pub use variable::{is_sensitive_variable, list_environment_secrets};

/// The maximum length of a secret in bytes, which bounds the text that a stream holds back. A longer
/// value is recognized by its lines.
pub const MAX_SECRET_BYTES: usize = 16 * 1024;

/// A part of a secret reveals nothing up to this length, and many ordinary words match one.
const MAX_HARMLESS_BYTES: usize = 4;

#[cfg(test)]
mod tests;
