//! The prompt that tells an agent why it has to try again.

use crate::text::{format_code_block, truncate_to_tail};

/// The maximum length of the check output tail in a retry prompt.
const MAX_OUTPUT_BYTES: usize = 8 * 1024;

/// Why an attempt was rejected.
#[derive(Debug, Clone, Copy)]
pub enum Rejection<'a> {
    /// The check command failed with this `output`.
    CheckFailed { output: &'a str },
    /// The agent changed protected files.
    ProtectedFilesChanged,
}

/// Returns the prompt of attempt number `attempt`. `cause` says how the previous one ended.
pub fn format_retry_prompt(
    cause: &str,
    rejection: Rejection<'_>,
    attempt: u32,
    attempt_limit: u32,
) -> String {
    let advice = match rejection {
        Rejection::CheckFailed { output } => format!(
            "The end of its output:\n\n{}\n\nFix the cause, and do not weaken the check.",
            format_code_block(&truncate_to_tail(output.trim_end(), MAX_OUTPUT_BYTES))
        ),
        Rejection::ProtectedFilesChanged => {
            "Put them back as they were, and do the task without changing them.".to_owned()
        }
    };
    format!("The check failed: {cause}. {advice} This is attempt {attempt} of {attempt_limit}.")
}
