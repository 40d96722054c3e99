//! Real disk and clock faults. Each test has its own mount namespace, and may have a fake clock.

mod clock;
mod disk;

use std::process::Command;
use std::{env, thread};

use midwatch_testkit::TestEnv;

const IN_NAMESPACE_VARIABLE: &str = "MIDWATCH_OWN_MOUNTS";

/// Re-executes the calling test in a new mount namespace, and runs `test` there.
fn with_mount_namespace(test: impl FnOnce(TestEnv)) {
    if env::var_os(IN_NAMESPACE_VARIABLE).is_some() {
        return test(TestEnv::new(env!("CARGO_BIN_EXE_midwatch")));
    }
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount"]).arg(env::current_exe().unwrap());
    let output = command
        .args(["--exact", thread::current().name().unwrap()])
        .env(IN_NAMESPACE_VARIABLE, "")
        .output();
    let output = output.unwrap();
    let printed = String::from_utf8_lossy_owned([output.stdout, output.stderr].concat());
    assert!(printed.contains("test result: ok. 1 passed"), "{printed}");
}

#[track_caller]
fn mount(arguments: &[&str]) {
    assert!(Command::new("mount").args(arguments).status().unwrap().success(), "{arguments:?}");
}
