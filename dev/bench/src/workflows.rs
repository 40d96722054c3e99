//! Compares workflows with DBOS and Yield's `yskill`. Every engine syncs each step to disk.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use midwatch_testkit::TestEnv;
use serde_json::Value;

use crate::measure::{self, capture_output, measure_median, measure_time};
use crate::report::{self, Measurement};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// A workflow that prints and returns the duration of its steps in seconds. If its input has
/// `waits`, it ends with a question.
const NATIVE: &str = "
import time
import midwatch

@midwatch.workflow
def main(ctx):
    start = time.perf_counter()
    for number in range(ctx.input['steps']):
        ctx.run(f'step-{number}', 'true')
    took = time.perf_counter() - start
    print(took)
    if ctx.input['waits']:
        ctx.ask('go', 'Go on?')
    return took
";

const PYTHON_SKILL: &str = "
from yieldskill import define_skill

def program(ctx):
    for number in range(50):
        ctx.run_command(f'step-{number}', 'true')

define_skill(program)
";

const RUST_SKILL: &str = r#"
fn main() {
    yieldskill::define_skill(|ctx| {
        for number in 0..50 {
            ctx.run_command(&format!("step-{number}"), "true", 0);
        }
        Ok(().into())
    })
}
"#;

/// Measures the cost of workflow steps and of resuming a long run.
pub fn run() {
    let test_env = create_workflow_env();
    compare_with_dbos(&test_env);
    compare_with_yskill(&test_env, "Python", "python", ("main.py", PYTHON_SKILL), Some(8.0));
    compare_with_yskill(&test_env, "Rust", "rust", ("src/main.rs", RUST_SKILL), None);
    measure_long_run(&test_env);
}

fn get_peers_directory() -> PathBuf {
    env::var_os("MIDWATCH_PEERS").expect("use dev/bench/run").into()
}

fn create_workflow_env() -> TestEnv {
    let mut test_env = crate::create_env();
    // Use the toolchain's own cargo, because rustup's proxy would slow down each `yskill` step.
    let toolchain = Path::new(env!("CARGO")).parent().unwrap().to_owned();
    let path = [test_env.path("../bin"), get_peers_directory().join("python/yield/bin"), toolchain];
    test_env.set_variable("PATH", env::join_paths(path).unwrap());
    for tool in ["cc", "ld"] {
        symlink(Path::new("/usr/bin").join(tool), test_env.path("../bin").join(tool)).unwrap();
    }
    let cargo_home = env::var_os("CARGO_HOME").map(PathBuf::from);
    test_env
        .set_variable("CARGO_HOME", cargo_home.unwrap_or(env::home_dir().unwrap().join(".cargo")));
    test_env.set_variable("CARGO_TARGET_DIR", get_peers_directory().join("yield"));
    test_env.set_variable("CARGO_NET_OFFLINE", "true");
    test_env.write_file("native/workflow.toml", "run = ['python', 'main.py']");
    test_env.write_file("native/main.py", NATIVE);
    test_env
}

fn build_native_command(test_env: &TestEnv, steps: u32, waits: bool) -> Command {
    test_env.write_file(
        "input.json",
        serde_json::json!({ "steps": steps, "waits": waits }).to_string(),
    );
    test_env.build_command(
        "midwatch",
        &["workflow", "run", "native", "--input", "input.json", "--json"],
    )
}

/// Returns the duration of a native run's steps, as measured by the workflow program.
fn measure_native_steps(test_env: &TestEnv, steps: u32) -> Duration {
    let run: Value =
        serde_json::from_str(&capture_output(&mut build_native_command(test_env, steps, false)))
            .unwrap();
    Duration::from_secs_f64(run["ending"]["result"].as_f64().unwrap())
}

fn compare_with_dbos(test_env: &TestEnv) {
    let (python, script) = (
        get_peers_directory().join("python/dbos/bin/python"),
        format!("{ROOT}/dev/bench/workflows/dbos_steps.py"),
    );
    let mut dbos =
        test_env.build_command("env", &[python.to_str().unwrap(), &script, "200", "dbos.sqlite"]);
    let mut measure_dbos_steps =
        || Duration::from_secs_f64(capture_output(&mut dbos).trim().parse().unwrap());
    // Interleave the samples, so that changes in disk latency affect both engines equally.
    let rounds: Vec<_> =
        (0..8).map(|_| (measure_native_steps(test_env, 200), measure_dbos_steps())).collect();
    let median_of = |pick: fn(&(Duration, Duration)) -> Duration| {
        let mut samples = rounds.iter().map(pick);
        measure_median(rounds.len() - 1, || samples.next().unwrap())
    };
    report::print_comparison(
        "200 Python steps",
        median_of(|round| round.0),
        ("DBOS", median_of(|round| round.1)),
        2.0,
    );
    report::print_measurement(
        "The same, as a whole command",
        measure::measure_command(7, &mut build_native_command(test_env, 200, false)),
    );
}

fn compare_with_yskill(
    test_env: &TestEnv,
    name: &str,
    directory: &str,
    (file, text): (&str, &str),
    target: Option<f64>,
) {
    test_env.run_shell(&format!("cp -R '{ROOT}/tests/peers/yield/{directory}' ."));
    test_env.write_file(&format!("{directory}/{file}"), text);
    // Locate the `yskill` binary itself, to exclude the start time of its Python launcher.
    let locate = "import yieldskill._cli as cli; print(cli.runtime_path())";
    let yskill = capture_output(&mut test_env.build_command("env", &["python", "-c", locate]));
    let completes = |command: &mut Command| {
        measure_time(|| assert!(capture_output(command).contains(": completed")))
    };
    let ours = measure_median(7, || {
        completes(&mut test_env.build_command("midwatch", &["workflow", "run", directory]))
    });
    let theirs = measure_median(3, || {
        completes(&mut test_env.build_command("env", &[yskill.trim(), "run", directory]))
    });
    report::print_comparison(
        &format!("A Yield skill of 50 steps, in {name}"),
        ours,
        ("yskill", theirs),
        target,
    );
}

fn measure_long_run(test_env: &TestEnv) {
    let short = measure_median(7, || measure_native_steps(test_env, 100)) / 100;
    let waiting = build_native_command(test_env, 10_000, true).output().unwrap();
    let printed = String::from_utf8_lossy(&waiting.stderr);
    let seconds = printed.lines().find_map(|line| line.parse().ok()).unwrap();
    let long = Duration::from_secs_f64(seconds) / 10_000;
    report::print_measurement("A step, in a run of 100", short);
    report::print_measurement("A step, in a run of 10,000", long);
    report::print_with_limit(
        "The second over the first",
        Measurement::ratio(long.div_duration_f64(short)),
        Measurement::ratio(1.2),
    );

    let envelope: Value = serde_json::from_slice(&waiting.stdout).unwrap();
    let id = envelope["run_id"].as_str().unwrap();
    let path = test_env.path(&format!("native/.yield/runs/{id}.jsonl"));
    let recorded = fs::read(&path).unwrap();
    let mut respond = test_env.build_command(
        "midwatch",
        &["workflow", "respond", id, "--skill", "native", "--value", "yes"],
    );
    let resumed = measure_median(5, || {
        fs::write(&path, &recorded).unwrap();
        measure_time(|| capture_output(&mut respond))
    });
    report::print_with_limit("Resuming at step 10,000", resumed, Duration::from_secs(1));
}
