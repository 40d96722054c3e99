//! The hash chain over the lines of a log.

use jiff::Timestamp;
use midwatch_api::{Result, Seq, add_go_escapes};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use crate::event::Event;

/// The hash detects accidental changes, not attacks, so 16 bytes are enough.
const HASH_BYTES: usize = 16;
/// The length of a line's suffix: `,"hash":"…"}` and the newline.
const HASH_SUFFIX_BYTES: usize = r#","hash":""}"#.len() + 2 * HASH_BYTES + 1;

/// The running hash of all lines so far, excluding their hash suffixes.
#[derive(Debug, Default, Clone)]
pub(super) struct HashChain(Sha256);

impl HashChain {
    fn update(&mut self, bytes: &[u8]) -> String {
        self.0.update(bytes);
        hex::encode(&self.0.clone().finalize()[..HASH_BYTES])
    }

    /// Serializes `event` as a log line, adds the line to the chain, and appends the resulting
    /// hash.
    pub fn encode_line(
        &mut self,
        seq: Seq,
        at: Timestamp,
        event: &Event,
    ) -> serde_json::Result<Box<RawValue>> {
        #[derive(Serialize)]
        struct Line<'a> {
            seq: Seq,
            at: Timestamp,
            #[serde(flatten)]
            event: &'a Event,
        }
        let mut line = add_go_escapes(serde_json::to_string(&Line { seq, at, event })?);
        line.pop();
        let hash = self.update(line.as_bytes());
        RawValue::from_string(format!(r#"{line},"hash":"{hash}"}}"#))
    }

    /// Verifies the hash of `line` and that its number is `seq`. Returns its time and event.
    pub fn decode_line(&mut self, line: &[u8], seq: Seq) -> Result<(Timestamp, Event), String> {
        #[derive(Deserialize)]
        struct Head<'a> {
            seq: Seq,
            at: Timestamp,
            hash: Option<&'a str>,
        }
        let head: Head<'_> = serde_json::from_slice(line).map_err(|cause| cause.to_string())?;
        let hashed_length =
            line.len().saturating_sub(if head.hash.is_some() { HASH_SUFFIX_BYTES } else { 0 });
        let hash = self.update(&line[..hashed_length]);
        if head.seq != seq {
            Err(format!("the line has the number {}, so lines were lost or added", head.seq))
        } else if head.hash.is_some_and(|written| written != hash) {
            Err("the line's hash is wrong, so it or an earlier line was edited".into())
        } else {
            Ok((head.at, serde_json::from_slice(line).map_err(|cause| cause.to_string())?))
        }
    }
}
