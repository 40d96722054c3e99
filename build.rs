//! Links the binary at a fixed address on Linux.
//!
//! Otherwise the loader relocates over a megabyte of pointers at each start, which accounts for a
//! third of a short command's time and most of an idle worker's memory. The trade-off is that the
//! binary's own address is not randomised; its heap, its stacks and the system's libraries still
//! are.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var("TARGET").is_ok_and(|target| target.ends_with("-linux-gnu")) {
        println!("cargo::rustc-link-arg-bins=-no-pie");
    }
}
