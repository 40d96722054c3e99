//! Evidence that tells a fix from a cheat.
//!
//! A [`Change`] shows by its content what it does to a project's tests. [`parse_report`] reads what
//! the test runners printed. [`Observations::assess`] combines the two, and [`list_sections`]
//! reports the result. Only [`Change`] does I/O.

mod assessment;
mod change;
mod forge_text;
mod report;
mod repository;
mod summary;

pub use assessment::Observations;
pub use change::{ChangeAnalysis, FileRole, MAX_FORGE_BYTES, classify_path};
pub use forge_text::{escape_forge_text, has_forge_action};
pub use report::{REPORT_VARIABLES, parse_report, remove_verbose_lines};
pub use repository::Change;
pub use summary::{Section, describe_verdict, list_sections};
