//! Tasks: the queue, the runs of its tasks, and their results.
//!
//! A [`TaskState`] is one task's state, with the [state machine](run) of its claimed run, and does
//! no I/O. A [`Queue`] loads and stores states within one transaction, and propagates a change to
//! the tasks that it affects. The [`scheduler`] decides who executes a run. [`TaskService`]
//! connects these to sessions, workflows, git and the verifier, and handles the operations on tasks
//! and schedules.

mod final_message;
pub mod gc;
mod lease;
pub mod outgoing;
pub mod plan;
pub mod prompt;
mod queue;
mod review;
pub mod run;
pub mod schedule;
pub mod scheduler;
mod service;
mod state;
pub mod table;
pub mod task_text;
mod usage;
pub mod worktree;

pub use lease::{Credential, Lease, Token};
pub use queue::{Queue, TaskChange, validate_task_text};
pub use service::{
    CheckIntent, Delegation, ROUTES, SchedulingInputLoader, Subtask, TaskObserver, TaskResolver,
    TaskService, add_resolved_tasks, release_claimed_run,
};
pub use state::{MergeRecord, PendingRebase, TaskState};
