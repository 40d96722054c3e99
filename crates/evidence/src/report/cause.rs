//! The classification of error messages.

use midwatch_api::evidence::FailureCause;

use super::text::starts_with_any;

const ASSERTION_PREFIXES: &[&str] = &[
    "AssertionError",
    "assert ",
    "assert.",
    "assert(",
    "assertion ",
    "expect(",
    "expect.",
    "Error: expect(",
    "Error: Snapshot ",
    "Failed: ",
    "code: 'ERR_ASSERTION'",
    "note: test did not panic",
    "note: panic did not contain",
];

const MISSING_SYMBOL_EXCEPTIONS: &[&str] =
    &["AttributeError", "ImportError", "ModuleNotFoundError", "NameError"];

const MISSING_SYMBOL_PHRASES: &[&str] = &[
    // Python
    "unexpected keyword argument",
    // JavaScript
    "is not a function",
    "is not a constructor",
    "is not defined",
    "does not provide an export named",
    "Named export '",
    "Cannot find module",
    "Cannot find package",
    "Failed to resolve import",
    // Go
    ": undefined: ",
    " undefined (type ",
    ": unknown field ",
    " is not in std",
    "no required module provides package",
];

const MISSING_SYMBOL_RUST_CODES: &[&str] = &[
    "E0026", "E0405", "E0407", "E0412", "E0422", "E0425", "E0432", "E0433", "E0531", "E0559",
    "E0560", "E0576", "E0583", "E0599", "E0609",
];

const MISSING_SYMBOL_TYPESCRIPT_CODES: &[&str] =
    &["2304", "2305", "2307", "2339", "2353", "2551", "2552", "2614", "2724"];

/// Returns the cause that one `line` of an error message states, if any.
pub fn classify_message(line: &str) -> Option<FailureCause> {
    let line = line.trim_start();
    if let Some(code) = line.strip_prefix("error[") {
        let is_missing = starts_with_any(code, MISSING_SYMBOL_RUST_CODES);
        return Some(if is_missing { FailureCause::MissingSymbol } else { FailureCause::Build });
    }
    if starts_with_any(line, ASSERTION_PREFIXES) {
        return Some(FailureCause::Assertion);
    }
    let exception = parse_exception_type(line);
    let has_typescript_code = (line.split_once("error TS"))
        .is_some_and(|(_, code)| starts_with_any(code, MISSING_SYMBOL_TYPESCRIPT_CODES));
    if has_typescript_code
        || exception.is_some_and(|name| MISSING_SYMBOL_EXCEPTIONS.contains(&name))
        || MISSING_SYMBOL_PHRASES.iter().any(|phrase| line.contains(phrase))
    {
        return Some(FailureCause::MissingSymbol);
    }
    exception.map(|_| FailureCause::Error)
}

/// Returns the exception's type in a line such as `TypeError: message` or `Error [CODE]: message`.
pub fn parse_exception_type(line: &str) -> Option<&str> {
    let (name, remainder) = line.split_at(line.find([':', ' ']).unwrap_or(line.len()));
    let is_exception = remainder.is_empty() || starts_with_any(remainder, &[":", " ["]);
    (is_exception && name.ends_with("Error")).then_some(name)
}

/// Returns the cause of a compile or load error with the message `line`.
pub fn classify_build_error(line: &str) -> FailureCause {
    classify_message(line)
        .filter(|&cause| cause == FailureCause::MissingSymbol)
        .unwrap_or(FailureCause::Build)
}
