//! Random ids and counters.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Code, Error};

/// Digits and lower-case letters, without those that are easily misread.
const ALPHABET: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";

/// Defines a random id: a prefix and a fixed number of [`ALPHABET`]'s characters. No other text
/// parses as one, so it is safe in a path.
macro_rules! random_id {
    ($(#[$doc:meta])* $name:ident, $prefix:literal, $length:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
        #[serde(try_from = "String", into = "String")]
        pub struct $name([u8; $length]);

        impl $name {
            /// Generates an id from the OS's random number generator.
            pub fn random() -> Self {
                let mut bytes = [0; $length];
                getrandom::fill(&mut bytes).expect("the OS provides random numbers");
                Self(bytes.map(|byte| ALPHABET[usize::from(byte) % ALPHABET.len()]))
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                text.strip_prefix($prefix)
                    .filter(|rest| rest.bytes().all(|byte| ALPHABET.contains(&byte)))
                    .and_then(|rest| rest.as_bytes().try_into().ok())
                    .map(Self)
                    .ok_or_else(|| Code::UnknownId.with_message(format!("`{text}` is not an id")))
            }
        }

        impl TryFrom<String> for $name {
            type Error = Error;

            fn try_from(text: String) -> Result<Self, Error> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(id: $name) -> Self {
                id.to_string()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, concat!($prefix, "{}"), self.0.escape_ascii())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

/// Defines a counter that starts at 1. Its default, 0, precedes the first value.
macro_rules! counter {
    ($(#[$doc:meta])* $name:ident($number:ty)) => {
        $(#[$doc])*
        #[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
        pub struct $name(pub $number);

        impl $name {
            /// Returns the following value, saturating at the maximum.
            #[must_use]
            pub fn next(self) -> Self {
                Self(self.0.saturating_add(1))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

random_id!(
    /// The id of a session, and of its worker.
    SessionId,
    "s_",
    10
);
random_id!(
    /// The id of an inbox item.
    ItemId,
    "i_",
    10
);
random_id!(
    /// The id of a task.
    TaskId,
    "t_",
    10
);
random_id!(
    /// The id of a schedule.
    ScheduleId,
    "c_",
    10
);
random_id!(
    /// An idempotency key, chosen by the caller: a request that is repeated with the same key is
    /// applied once.
    IdempotencyKey,
    "k_",
    16
);

random_id!(
    /// The id of a wake decision.
    WakeId,
    "hw_",
    12
);
random_id!(
    /// The id of a revision of a wake policy.
    RevisionId,
    "hr_",
    10
);
random_id!(
    /// The id of a snapshot: one wake policy resolved against one config.
    SnapshotId,
    "hs_",
    16
);

impl IdempotencyKey {
    /// Derives a key from the last 16 digits of the hexadecimal `digest`.
    pub fn from_digest(digest: &str) -> crate::Result<Self> {
        format!("k_{}", digest.get(digest.len().saturating_sub(16)..).unwrap_or_default()).parse()
    }
}

impl ItemId {
    /// Derives the id of the item that the request with `key` adds, so that a retry uses the same
    /// id.
    pub fn from_key(key: IdempotencyKey) -> Self {
        Self(std::array::from_fn(|index| key.0[index]))
    }
}

impl IdempotencyKey {
    /// Derives the key for the effect of answering `item`, so that a retry uses the same key.
    pub fn from_item(item: ItemId) -> Self {
        Self(std::array::from_fn(|index| item.0[index % item.0.len()]))
    }
}

impl SnapshotId {
    /// Derives the id from a content `hash`, so that it is known before the snapshot is stored.
    pub fn from_hash(hash: [u8; 32]) -> Self {
        Self(std::array::from_fn(|index| ALPHABET[usize::from(hash[index]) % ALPHABET.len()]))
    }
}

counter!(
    /// The sequence number of an event in its log.
    Seq(u64)
);
counter!(
    /// The sequence number of a step in its workflow run.
    #[derive(Hash)]
    Sequence(u64)
);
counter!(
    /// The sequence number of a turn in its session.
    TurnNumber(u32)
);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn id_parses_only_with_its_prefix_length_and_alphabet() {
        let id = SessionId::random();
        assert_eq!(id.to_string().parse(), Ok(id));
        for text in ["", "s_", "s_../../../x", "i_0123456789", "s_0123456789a"] {
            assert!(text.parse::<SessionId>().is_err(), "{text}");
        }
    }
}
