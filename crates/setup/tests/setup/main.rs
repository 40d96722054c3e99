//! Tests of the public API against layouts on disk. No toolchain is needed.

#![expect(clippy::unwrap_used, reason = "a fixture that fails should panic")]

mod cargo;
mod command;
mod fixture;
mod go;
mod javascript;
mod python;
mod variables;
