//! Authentication: a local caller by its process ancestry, and a remote one by a token.

mod caller;
mod key;
mod token;

pub use caller::{Caller, require_operator};
pub use key::DaemonKey;
pub use token::Token;
