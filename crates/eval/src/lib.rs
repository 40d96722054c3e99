//! The parts of `midwatch eval`, which rehearses agents on a repository's own history.
//!
//! Each [`Case`] is a past commit that came with tests. An agent works on the cases in a [`Scratch`]
//! home and repository, and gets a [`Trial`] for each and a [`Score`] for all.

mod case;
mod score;
mod scratch;

pub use case::{Case, select_cases};
pub use score::{Score, Trial};
pub use scratch::Scratch;
