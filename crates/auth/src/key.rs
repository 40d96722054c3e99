//! The daemon's key, and the tokens that it derives for workers.

use std::fmt::Display;
use std::{fs, io};

use hmac::{Hmac, KeyInit, Mac};
use midwatch_api::{Context, Result};
use midwatch_config::{Home, write_private};
use sha2::Sha256;

use crate::Token;

/// The HMAC key from which the daemon derives tokens. It is the only secret in the home.
#[derive(Clone)]
pub struct DaemonKey(Hmac<Sha256>);

impl DaemonKey {
    /// Reads the key from `home`, or generates and stores one if there is none.
    pub fn load(home: &Home) -> Result<Self> {
        let path = home.key_path();
        let key = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let mut key = vec![0; 32];
                getrandom::fill(&mut key).context("make a key")?;
                write_private(&path, &key)?;
                key
            }
            read => read.context(format_args!("read {}", path.display()))?,
        };
        Hmac::new_from_slice(&key).map(Self).context("use the daemon's key")
    }

    /// Returns the access token for the resource `id`. It is deterministic, so it is never stored.
    pub fn derive_token(&self, id: impl Display) -> Token {
        let mac = self.0.clone().chain_update(id.to_string()).finalize();
        Token::from(hex::encode(mac.into_bytes()))
    }
}
