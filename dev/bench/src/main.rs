//! Times the release binary through the interfaces that users call. Run this through `dev/bench/run`.

#![expect(clippy::unwrap_used, reason = "a benchmark that cannot run must not report")]

mod coordinator;
mod growth;
mod heartbeats;
mod large_home;
mod measure;
mod report;
mod sessions;
mod tasks;
mod workers;
mod workflows;

use std::env;
use std::path::Path;
use std::process::ExitCode;

use midwatch_testkit::TestEnv;

const PARTS: &[(&str, fn())] = &[
    // One line per benchmark.
    ("sessions", sessions::run),
    ("large_home", large_home::run),
    ("tasks", tasks::run),
    ("workers", workers::run),
    ("coordinator", coordinator::run),
    ("workflows", workflows::run),
    ("heartbeats", heartbeats::run),
    ("policies", heartbeats::measure_validation),
    ("growth", growth::run),
];

fn main() -> ExitCode {
    let requested: Vec<_> = env::args().skip(1).collect();
    let names: Vec<_> = PARTS.iter().map(|&(name, _)| name).collect();
    if let Some(unknown) = requested.iter().find(|name| !names.contains(&name.as_str())) {
        eprintln!("there is no part `{unknown}`; the parts are {}", names.join(", "));
        return ExitCode::from(2);
    }
    for (name, run) in PARTS {
        if requested.is_empty() || requested.iter().any(|part| part == name) {
            report::print_heading(name);
            run();
        }
    }
    ExitCode::SUCCESS
}

/// Creates a scratch home and workspace that use the `midwatch` binary next to this program.
fn create_env() -> TestEnv {
    TestEnv::new(env::current_exe().unwrap().with_file_name("midwatch").to_str().unwrap())
}

/// Links `program`, installed by `tests/peers/install`, into the `PATH` of `test_env`.
fn link_peer_program(test_env: &TestEnv, program: &str) {
    let peers = env::var_os("MIDWATCH_PEERS").expect("use dev/bench/run");
    let link = test_env.path("../bin").join(program);
    std::os::unix::fs::symlink(Path::new(&peers).join("bin").join(program), link).unwrap();
}
