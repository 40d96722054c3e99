//! The types that Midwatch's processes exchange: ids, errors, events, run status and operations.

pub mod channel;
pub mod clock;
pub mod coordinator;
mod duration;
mod error;
pub mod event;
pub mod evidence;
pub mod feedback;
pub mod heartbeat;
mod id;
pub mod inbox;
mod json;
pub mod limits;
pub mod lineage;
pub mod listener;
mod object_id;
pub mod ops;
pub mod overview;
pub mod page;
pub mod permission;
pub mod quota;
mod run;
pub mod schedule;
pub mod schema;
pub mod session;
pub mod status;
mod string_enum;
pub mod task;
pub mod text;
pub mod tool;
pub mod usage;
pub mod wait;
pub mod worker;
pub mod workflow;

pub use duration::HumanDuration;
pub use error::{Code, Context, Error, InputContext, Result};
pub use id::{IdempotencyKey, ItemId, ScheduleId, Seq, Sequence, SessionId, TaskId, TurnNumber};
pub use id::{RevisionId, SnapshotId, WakeId};
pub use json::{RawJson, add_go_escapes};
pub use object_id::{CommitId, ObjectId, TreeId};
pub use run::RunId;

/// The version of this build.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
