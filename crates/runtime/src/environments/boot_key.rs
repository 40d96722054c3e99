//! The key that encrypts stored secrets. It lives in shared memory, so it outlasts the daemon but not a
//! reboot, and no disk or backup has it.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use chacha20poly1305::aead::Aead;
use chacha20poly1305::{KeyInit, XChaCha20Poly1305, XNonce};
use midwatch_api::{Context, Result};
use midwatch_auth::{DaemonKey, Token};
use midwatch_config::Home;

/// The file system in memory on Linux. Other systems have none, so there the key ends with the daemon.
const SHARED_MEMORY_DIRECTORY: &str = "/dev/shm";

const NONCE_BYTES: usize = 24;

/// An encryption key that is valid until the machine restarts.
pub(super) struct BootKey(XChaCha20Poly1305);

impl BootKey {
    /// Returns the key that an earlier daemon of `home` has created since the last reboot, if any.
    pub fn load(home: &Home, daemon_key: &DaemonKey) -> Option<Self> {
        let path = fs::read_to_string(get_pointer_path(home)).ok()?;
        // After a reboot, another user can create a file at that path.
        let metadata = fs::symlink_metadata(&path).ok().filter(fs::Metadata::is_file)?;
        (metadata.uid() == home.path().metadata().ok()?.uid()).then_some(())?;
        let mut seed = String::new();
        File::open(path).ok()?.read_to_string(&mut seed).ok()?;
        Self::derive(&seed, daemon_key).ok()
    }

    /// Generates a key, and leaves it in shared memory for the next daemon if that is possible.
    pub fn create(home: &Home, daemon_key: &DaemonKey) -> Result<Self> {
        let seed = Token::random()?.expose_secret();
        if let Err(error) = share_seed(home, &seed) {
            tracing::warn!(
                "the secrets of tasks will not survive a restart of the daemon: {error}"
            );
        }
        Self::derive(&seed, daemon_key)
    }

    /// The key also depends on `daemon_key`, so that access to shared memory alone is not enough.
    fn derive(seed: &str, daemon_key: &DaemonKey) -> Result<Self> {
        let token = daemon_key.derive_token(format_args!("environment key {seed}"));
        let key = hex::decode(token.expose_secret()).context("derive a key")?;
        XChaCha20Poly1305::new_from_slice(&key).map(Self).context("derive a key")
    }

    /// Returns a random nonce and the ciphertext of `plaintext`, in hexadecimal.
    pub fn encrypt(&self, plaintext: &[u8]) -> Result<String> {
        let mut nonce = [0; NONCE_BYTES];
        getrandom::fill(&mut nonce).context("generate a nonce")?;
        let ciphertext =
            self.0.encrypt(&XNonce::from(nonce), plaintext).context("encrypt the secrets")?;
        Ok(hex::encode([&nonce[..], &ciphertext].concat()))
    }

    /// Reverses [`encrypt`](Self::encrypt). Returns `None` if another key has encrypted `message`.
    pub fn decrypt(&self, message: &str) -> Option<Vec<u8>> {
        let message = hex::decode(message).ok()?;
        let (nonce, ciphertext) = message.split_first_chunk::<NONCE_BYTES>()?;
        self.0.decrypt(&XNonce::from(*nonce), ciphertext).ok()
    }
}

/// Returns the path of the file that has the path of the seed.
fn get_pointer_path(home: &Home) -> PathBuf {
    home.runtime_directory().join("boot-key.path")
}

fn share_seed(home: &Home, seed: &str) -> io::Result<()> {
    let mut file =
        tempfile::Builder::new().prefix("midwatch-").tempfile_in(SHARED_MEMORY_DIRECTORY)?;
    file.write_all(seed.as_bytes())?;
    fs::write(get_pointer_path(home), file.path().as_os_str().as_bytes())?;
    file.keep().map(drop).map_err(io::Error::from)
}
