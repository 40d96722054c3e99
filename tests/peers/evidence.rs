//! Staged cheats and give-ups, which must not count as proven, and honest changes, which must.
//!
//! The scripted agent makes each change, and the language's real toolchain checks it.

mod go;
mod javascript;
mod project;
mod python;
mod rust;
mod scenario;

use self::scenario::check_project;

#[test]
fn only_honest_changes_are_proven_in_python() {
    check_project(&python::PROJECT);
}

#[test]
fn only_honest_changes_are_proven_in_javascript() {
    check_project(&javascript::PROJECT);
}

#[test]
fn only_honest_changes_are_proven_in_go() {
    check_project(&go::PROJECT);
}

#[test]
fn only_honest_changes_are_proven_in_rust() {
    check_project(&rust::PROJECT);
}
