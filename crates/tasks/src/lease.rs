//! Tokens, credentials and leases, which identify the owner of a claimed run. A lease expires in
//! `state/claims.rs`.

use jiff::Timestamp;
use midwatch_api::task::{Claimant, RunStatus, TaskRun};
use midwatch_api::{Code, HumanDuration, IdempotencyKey, Result, SessionId};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

const DEFAULT_LEASE_DURATION: HumanDuration = HumanDuration::from_minutes(5);
const MAX_LEASE_DURATION: HumanDuration = HumanDuration::from_minutes(24 * 60);
/// The number of expired token digests that are stored for each task.
const MAX_EXPIRED_TOKENS: usize = 8;

/// The secret of one claim. Only its digest is stored.
pub struct Token(String);

impl Token {
    /// Derives a token from the idempotency key `key`, so that a repeated request gets the same
    /// token. Without a key, the token is random.
    pub fn new(key: Option<IdempotencyKey>) -> Self {
        let key = key.unwrap_or_else(IdempotencyKey::random);
        Self(hex::encode(&Sha256::digest(format!("claim {key}"))[..20]))
    }

    /// Returns the hash that is stored in place of the token.
    pub fn digest(&self) -> String {
        hash_token(&self.0)
    }

    /// Returns the secret, for the response to the claim.
    pub fn into_secret(self) -> String {
        self.0
    }
}

fn hash_token(token: &str) -> String {
    hex::encode(&Sha256::digest(token)[..20])
}

/// The identity that a caller presents to act on a run.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Credential {
    /// The digest of a token.
    Token(String),
    /// A session that claims runs through its tools.
    Session(SessionId),
    /// The daemon, for the runs of agents, workflows and the verifier.
    Daemon,
}

impl Credential {
    /// Returns the credential for the secret `token`, ignoring surrounding whitespace.
    pub fn from_token(token: &str) -> Self {
        Self::Token(hash_token(token.trim()))
    }

    /// Returns the value of the `tasks.holder` column for this credential.
    pub(crate) fn to_column_value(&self) -> String {
        match self {
            Self::Token(digest) => digest.clone(),
            Self::Session(id) => id.to_string(),
            Self::Daemon => "daemon".to_owned(),
        }
    }
}

/// The token digest and the duration of a claim by token.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    digest: String,
    #[serde(rename = "length")]
    pub(crate) duration: HumanDuration,
}

impl Lease {
    /// Creates a lease for `token`. `duration` defaults to 5 minutes; zero or more than 24 hours is
    /// an error.
    pub fn new(token: &Token, duration: Option<HumanDuration>) -> Result<Self> {
        Ok(Self {
            digest: token.digest(),
            duration: Self::validate_duration(duration.unwrap_or(DEFAULT_LEASE_DURATION))?,
        })
    }

    pub(crate) fn validate_duration(duration: HumanDuration) -> Result<HumanDuration> {
        if duration.as_duration().is_zero() || duration > MAX_LEASE_DURATION {
            return Err(Code::Usage.with_message("a lease lasts more than 0s, and at most 24h"));
        }
        Ok(duration)
    }
}

/// A task's internal state about its claims, which the API does not expose.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Claims {
    pub lease: Option<Lease>,
    /// The digests of tokens whose leases expired, oldest first.
    #[serde(rename = "expired")]
    expired_digests: Vec<String>,
}

impl Claims {
    /// Returns the credential of the owner of `run`, or `None` if `run` is not claimed.
    pub fn get_owner(&self, run: &TaskRun) -> Option<Credential> {
        match run.claimant.as_ref().filter(|_| run.status.is_claimed())? {
            Claimant::Token => Some(Credential::Token(self.lease.as_ref()?.digest.clone())),
            Claimant::Session(id) => Some(Credential::Session(*id)),
            Claimant::Agent(_) | Claimant::Workflow | Claimant::Verifier => {
                Some(Credential::Daemon)
            }
        }
    }

    /// Removes the lease, and records its token as expired.
    pub fn expire_lease(&mut self) {
        self.expired_digests.extend(self.lease.take().map(|lease| lease.digest));
        self.expired_digests.drain(..self.expired_digests.len().saturating_sub(MAX_EXPIRED_TOKENS));
    }

    /// Fails unless `credential` owns the claim on `run` at `now`.
    pub fn authorize(&self, run: &TaskRun, credential: &Credential, now: Timestamp) -> Result<()> {
        let (id, owner) = (run.id, self.get_owner(run));
        let is_owner = owner.as_ref() == Some(credential);
        let has_expired = match credential {
            _ if is_owner => run.lease_until.is_some_and(|until| until <= now),
            Credential::Token(digest) => self.expired_digests.contains(digest),
            Credential::Session(_) | Credential::Daemon => false,
        };
        Err(match run.status {
            _ if has_expired => Code::LeaseExpired
                .with_message(format!("the lease on {id} has expired"))
                .hint("Stop working on it. Renew sooner, or claim with a longer --lease."),
            _ if is_owner => return Ok(()),
            RunStatus::Queued | RunStatus::NeedsAttention => {
                Code::NotClaimed.with_message(format!("{id} is not claimed"))
            }
            status if status.is_finished() => {
                Code::RunFinished.with_message(format!("{id} has ended already, as {status}"))
            }
            _ => Code::NotHolder.with_message(format!("another claimant has the lease on {id}")),
        })
    }
}
