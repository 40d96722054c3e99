//! Limits on sizes, nesting and counts. A test compares each with its row in `docs/limits.md`.

use std::fmt;

use crate::{Code, RawJson, Result};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

/// The size of a prompt.
pub const PROMPT: Limit = Limit::from_bytes(MIB);
/// The size of a user-written file.
pub const FILE: Limit = Limit::from_bytes(MIB);
/// The size of a request body. It fits a prompt in which every byte is escaped, plus the other
/// fields.
pub const REQUEST: Limit = Limit::from_bytes(8 * MIB);
/// The size of a string that may become a path, an argument or an environment variable. Linux
/// rejects such strings from 128 KiB.
pub const ARGUMENT: Limit = Limit::from_bytes(120 * KIB);
/// The total size of an environment. Linux allows 2 MiB for the environment and the arguments
/// together.
pub const ENVIRONMENT: Limit = Limit::from_bytes(MIB);
/// The length of a list or a map in a request.
pub const ITEMS: Limit = Limit::with_unit(5000, "items");
/// The number of protected globs. Each is compiled, and matched against every file.
pub const PROTECTED_GLOBS: Limit = Limit::with_unit(100, "globs");
/// The number of one agent's permission requests that wait for the user.
pub const OPEN_REQUESTS: Limit = Limit::with_unit(100, "requests");
/// The nesting depth of a file's front matter.
pub const FRONT_MATTER_DEPTH: Limit = Limit::with_unit(16, "levels");

/// The length of a task's title.
pub const TITLE: Limit = Limit::with_unit(1000, "characters");
/// The size of a task's description.
pub const DESCRIPTION: Limit = Limit::from_bytes(256 * KIB);
/// The size of a task's metadata.
pub const METADATA: Limit = Limit::from_bytes(64 * KIB);
/// The total size of a task's follow-up instructions, which share one prompt with its description.
pub const FOLLOW_UPS: Limit = Limit::from_bytes(512 * KIB);
/// The number of a task's dependencies. The task is rewritten, with this list, whenever a
/// dependency ends.
pub const DEPENDENCIES: Limit = Limit::with_unit(1000, "tasks");
/// The nesting depth of subtasks.
pub const TASK_DEPTH: Limit = Limit::with_unit(32, "levels");
/// The number of tasks in an imported plan.
pub const PLAN: Limit = Limit::with_unit(ITEMS.max, "tasks");
/// The number of schedules.
pub const SCHEDULES: Limit = Limit::with_unit(1000, "schedules");
/// The size of the text that identifies a worker's task.
pub const WORKER_TASK: Limit = Limit::from_bytes(4 * KIB);
/// The size of one file transfer to or from a container.
pub const TRANSFER: Limit = Limit::from_bytes(4 * GIB);
/// The size of the `wake_if` output that is included in a prompt.
pub const WAKE_IF_OUTPUT: Limit = Limit::from_bytes(16 * KIB);

/// The size of a workflow's input, a step's request, or a result.
pub const VALUE: Limit = Limit::from_bytes(2 * MIB);
/// The nesting depth of such a value. JSON parsers stop at 128 levels, and a log or a request adds
/// several.
pub const VALUE_DEPTH: Limit = Limit::with_unit(100, "levels");
/// The number of references in a JSON Schema. The validator resolves each recursively.
pub const SCHEMA_REFERENCES: Limit = Limit::with_unit(500, "references");
/// The number of commands that a workflow run executes concurrently.
pub const CONCURRENT_COMMANDS: Limit = Limit::with_unit(64, "commands");
/// The number of agent steps that a workflow run executes concurrently.
pub const CONCURRENT_AGENT_STEPS: Limit = Limit::with_unit(16, "steps");
/// The number of answers in a workflow test. A repeated step id gets the same answer each time,
/// which can cause an infinite loop.
pub const TEST_ANSWERS: Limit = Limit::with_unit(1000, "answers");

/// An upper bound on a size or a count, with its unit.
#[derive(Debug, Clone, Copy)]
pub struct Limit {
    /// The largest allowed value.
    pub max: usize,
    /// `None` for bytes.
    unit: Option<&'static str>,
}

impl Limit {
    const fn from_bytes(max: usize) -> Self {
        Self { max, unit: None }
    }

    const fn with_unit(max: usize, unit: &'static str) -> Self {
        Self { max, unit: Some(unit) }
    }

    /// Fails with "`subject` is over the limit of …" if `amount` exceeds the limit.
    pub fn check(self, subject: impl fmt::Display, amount: usize) -> Result<()> {
        if amount <= self.max {
            return Ok(());
        }
        Err(Code::Usage.with_message(format!("{subject} is over the limit of {self}")))
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.max, self.unit) {
            (max @ GIB.., None) => write!(f, "{} GiB", max / GIB),
            (max @ MIB.., None) => write!(f, "{} MiB", max / MIB),
            (max, None) => write!(f, "{} KiB", max / KIB),
            (max @ 1000.., Some(unit)) => write!(f, "{},{:03} {unit}", max / 1000, max % 1000),
            (max, Some(unit)) => write!(f, "{max} {unit}"),
        }
    }
}

/// Fails if `text` cannot be passed to a program as a path, an argument or an environment variable.
pub fn check_argument(subject: impl fmt::Display, text: &str) -> Result<()> {
    if text.contains('\0') {
        return Err(Code::Usage.with_message(format!("{subject} has a NUL character")));
    }
    ARGUMENT.check(subject, text.len())
}

/// Fails if `value` exceeds the size or the nesting depth that a workflow supports.
pub fn check_value(subject: &str, value: &RawJson) -> Result<()> {
    VALUE.check(subject, value.as_str().len())?;
    VALUE_DEPTH.check(format_args!("the nesting of {subject}"), value.measure_depth())
}
