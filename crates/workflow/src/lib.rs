//! The workflow engine. It needs no daemon.
//!
//! A workflow is a program whose side effects are steps. The engine performs and records them. To
//! resume, it reruns the program from the start and replays the recorded results. A run's log is
//! its only state: one `apply` function folds the log into a [`State`], live or after a crash.
//!
//! [`create_run`] creates a run and returns its [`RunPaths`]. Any process may read the log with a
//! [`RunLogReader`]. A [`Run`] holds the run's lock, records responses and advances the run; the
//! [`driver`] does so in a process that outlives its caller.

mod answer_file;
mod command;
pub mod driver;
mod event;
mod lifecycle;
mod log;
mod manifest;
pub mod native;
mod paths;
mod process_cleanup;
pub mod protocol;
mod redaction;
mod run;
mod schema;
mod script_lint;
mod skill;
mod snapshot;
mod source;
mod state;
mod timeline;
mod validate_response;

pub use lifecycle::{CreateRunParams, cancel_run, create_run, fail_run};
pub use log::RunLogReader;
pub use manifest::Workflow;
pub use paths::{RunPaths, WorkflowPaths};
pub use run::{DriverOptions, Run};
pub use schema::Schema;
pub use state::{State, Step};
pub use timeline::Timeline;
pub use validate_response::bind_answer;
