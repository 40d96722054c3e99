//! Every use of git in Midwatch.
//!
//! [`Git`] runs the user's own git program, under three rules:
//!
//! - **Settings change nothing.** It uses plumbing commands where git has them, and overrides each
//!   setting that would alter a result. The user's identity, credentials, remotes and filters apply.
//! - **Messages are never parsed.** Decisions come from exit codes and machine-readable output.
//! - **Errors fail closed.** A query returns `None` or `false` only for git's exit code 1.
//!
//! Two types carry guarantees. A [`Candidate`] is a commit that has a ref. A [`SavedState`] shows
//! that a worktree can be restored, and every operation that destroys its files requires one.

mod blobs;
mod command;
mod diff;
mod files;
mod merge;
mod pack;
mod refs;
mod remote;
mod revisions;
mod saved_state;
mod secrets;
mod setup_record;
mod snapshot;
mod stash;
mod submodules;
mod untrusted;
mod worktree;

pub use command::{Git, GitCommand, remove_repository_variables};
pub use diff::{TreeChange, TreeEntry, Treeish};
pub use files::{list_tracked_files, remove_path};
pub use merge::{Conflict, HookPolicy, MergedTree};
pub use refs::Candidate;
pub use remote::REMOTE;
pub use saved_state::{SavedState, archive_directory};
pub use secrets::{Leak, read_checkout_secrets};
pub use setup_record::SetupRecord;
pub use snapshot::TempIndex;
pub use stash::enable_stash_guards;
pub use worktree::CheckoutExtent;
