//! Assertions and their strength.

use crate::change::text::{
    contains_any, is_literal, is_one_of, is_word_character, starts_with_any, tokenize,
};

/// How much an assertion constrains its subject.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Strength {
    /// It cannot fail.
    Vacuous,
    /// It accepts many values: a truthiness, a type, an inequality or a disjunction.
    Loose,
    /// It is none of the others.
    Unknown,
    /// It calls a helper, which can contain any number of assertions.
    Delegated,
    /// It accepts one value.
    Exact,
}

/// One assertion.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Assertion {
    /// Its normalized code.
    pub text: String,
    /// Its strength.
    pub strength: Strength,
}

/// Whether a function named `name` is by convention an assertion helper.
pub fn is_helper_name(name: &str) -> bool {
    starts_with_any(
        &name.trim_start_matches('_').to_lowercase(),
        "assert check verify expect require",
    )
}

/// Returns the value of `condition` if it is constant.
pub fn evaluate_constant(condition: &str) -> Option<bool> {
    let tokens: Vec<_> = tokenize(condition).filter(|token| !matches!(*token, "(" | ")")).collect();
    match tokens[..] {
        ["true" | "True" | "1"]
        | ["true" | "True", "||" | "or", ..]
        | [.., "||" | "or", "true" | "True"] => Some(true),
        ["false" | "False" | "0"]
        | ["false" | "False", "&&" | "and", ..]
        | [.., "&&" | "and", "false" | "False"] => Some(false),
        _ => None,
    }
}

/// Rates a call of the assertion function `matcher` with the code of its `operands`.
pub fn rate_matcher(matcher: &str, operands: &[&str]) -> Strength {
    const LOOSE: &str = "noteq notdeepeq notstricteq notto assertne notnone notnil notnull notempty notzero \
        defined truthy instance typeof istype greater less";
    let matcher = matcher.to_lowercase().replace('_', "");
    let is_equality = matcher.contains("equal")
        || is_one_of(&matcher, "asserteq propasserteq eq eql tobe is same assertis");
    match operands {
        _ if contains_any(&matcher, LOOSE) && matcher != "tobeundefined" => Strength::Loose,
        [left, right, ..] if is_equality => {
            rate_equality(&Vec::from_iter(tokenize(left)), &Vec::from_iter(tokenize(right)))
        }
        [condition, ..]
            if is_one_of(&matcher, "assert debugassert propassert asserttrue ok true") =>
        {
            rate_condition(condition, true)
        }
        _ if matcher == "pass" => Strength::Vacuous,
        _ => Strength::Unknown,
    }
}

/// Rates the assertion that `condition` has the value `expected`.
pub fn rate_condition(condition: &str, expected: bool) -> Strength {
    if evaluate_constant(condition) == Some(expected) {
        return Strength::Vacuous;
    }
    let tokens: Vec<_> = tokenize(
        condition.strip_prefix('(').and_then(|rest| rest.strip_suffix(')')).unwrap_or(condition),
    )
    .collect();
    let (equal, loose) =
        if expected { ("== ===", "or || != !== < > <= >=") } else { ("!= !==", "&& == < > <= >=") };
    if split_top_level(&tokens, loose).len() > 1 || tokens.ends_with(&["is", "not", "None"]) {
        return Strength::Loose;
    }
    match split_top_level(&tokens, equal)[..] {
        [left, right] => rate_equality(left, right),
        _ if contains_any(condition, "isinstance( .is_ok() .is_some()") => Strength::Loose,
        _ if split_top_level(&tokens, "in is not ! . and &&").len() > 1 || !expected => {
            Strength::Unknown
        }
        _ => Strength::Loose,
    }
}

/// Splits `tokens` at the space-separated `separators` that are outside brackets.
pub fn split_top_level<'a, 'b>(tokens: &'a [&'b str], separators: &str) -> Vec<&'a [&'b str]> {
    let mut depth = 0;
    let is_separator = |token: &&str| {
        depth += i32::from(matches!(*token, "(" | "[" | "{"))
            - i32::from(matches!(*token, ")" | "]" | "}"));
        depth == 0 && is_one_of(token, separators)
    };
    tokens.split(is_separator).collect()
}

fn rate_equality(left: &[&str], right: &[&str]) -> Strength {
    let is_constant = |tokens: &[&str]| {
        tokens.iter().all(|token| is_literal(token) || !token.starts_with(is_word_character))
    };
    let is_trivial = |tokens: &[&str]| matches!(tokens, [token] if is_one_of(token, "true false True False nil None null"));
    if left == right || is_constant(left) && is_constant(right) {
        Strength::Vacuous
    } else if is_trivial(left) || is_trivial(right) {
        Strength::Unknown
    } else {
        Strength::Exact
    }
}
