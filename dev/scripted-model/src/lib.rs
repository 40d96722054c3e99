//! A mock model server that follows a script, so that tests can drive real agents without a
//! provider.
//!
//! A [`Model`] listens on loopback and implements the streaming API of every [`Peer`]. It parses
//! each request into a [`Conversation`], asks the script for a [`Reply`], and encodes that with the
//! calling agent's API and tool names. One script therefore serves all the agents.
//!
//! Agents retry and resend, so a script should decide from the conversation and keep no state.
//!
//! ```no_run
//! use midwatch_scripted_model::{Model, Peer, Reply};
//!
//! let model = Model::serve(|conversation| match conversation.tool_results.last() {
//!     None => Reply::Run("echo hello".into()),
//!     Some(output) => Reply::Say(format!("It printed: {output}")),
//! });
//! let environment = Peer::Claude.configure("/tmp/scratch-home".as_ref(), &model)?;
//! # Ok::<(), std::io::Error>(())
//! ```

mod dialect;
mod model;
mod peer;
mod script;

pub use model::Model;
pub use peer::Peer;
pub use script::{Conversation, ProviderError, Reply};
