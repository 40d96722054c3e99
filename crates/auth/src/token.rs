//! Bearer tokens, which are stored only as digests.

use midwatch_api::{Context, Result};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

/// A secret bearer token. Its `Debug` output omits the value.
#[derive(Serialize, Deserialize)]
pub struct Token(String);

impl From<String> for Token {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl Token {
    /// Generates a token from 32 random bytes.
    pub fn random() -> Result<Self> {
        let mut bytes = [0; 32];
        getrandom::fill(&mut bytes).context("make a token")?;
        Ok(Self(hex::encode(bytes)))
    }

    /// Returns the secret value, for delivery to the client that will present it.
    pub fn expose_secret(self) -> String {
        self.0
    }

    /// Returns the token's SHA-256 digest in hex. A worker stores only this digest.
    pub fn compute_digest(&self) -> String {
        hex::encode(Sha256::digest(&self.0))
    }

    /// Returns whether the token's digest equals `digest`, comparing in constant time.
    pub fn has_digest(&self, digest: &str) -> bool {
        self.compute_digest().as_bytes().ct_eq(digest.as_bytes()).into()
    }
}

impl std::fmt::Debug for Token {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Token").finish_non_exhaustive()
    }
}
