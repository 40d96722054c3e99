//! Git object ids. Text that does not parse as one can never reach git as a revision or an option.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Code, Error};

/// The hexadecimal lengths of SHA-1 and SHA-256 ids.
const ID_LENGTHS: [usize; 2] = [40, 64];
const ABBREVIATED_LENGTH: usize = 12;

macro_rules! object_ids {
    ($($(#[$attribute:meta])* $name:ident;)*) => {$(
        $(#[$attribute])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize, JsonSchema)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl $name {
            /// Returns the full id in hexadecimal.
            pub fn as_str(&self) -> &str {
                &self.0
            }

            /// Returns a prefix of the id, for display.
            pub fn abbreviate(&self) -> &str {
                &self.0[..ABBREVIATED_LENGTH]
            }
        }

        impl TryFrom<String> for $name {
            type Error = Error;

            fn try_from(text: String) -> Result<Self, Error> {
                validate_id(&text).map(|()| Self(text))
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                text.to_owned().try_into()
            }
        }

        impl AsRef<std::ffi::OsStr> for $name {
            fn as_ref(&self) -> &std::ffi::OsStr {
                self.0.as_ref()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str(&self.0)
            }
        }
    )*};
}

object_ids! {
    /// The full id of a git commit.
    CommitId;
    /// The full id of a git tree.
    TreeId;
    /// The full id of a git object of any type.
    ObjectId;
}

fn validate_id(text: &str) -> Result<(), Error> {
    if ID_LENGTHS.contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Ok(());
    }
    Err(Code::Git.with_message(format!(
        "`{}` is not a git object id",
        crate::text::truncate_first_line(text, 80)
    )))
}
