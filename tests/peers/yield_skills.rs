//! Skills that use Yield's own SDKs, and runs that alternate between Midwatch and Yield's `yskill`.

use std::env;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use midwatch_testkit::{FinishedCommand, RunningCommand, TestEnv};
use serde_json::Value;

use crate::workflows::{
    ROOT, create_env_with_languages, get_peers_directory, run_workflow_command,
};

const PLAN: &str = r#"{"z": "<ü>&", "n": 1.50, "big": 12345678901234567890}"#;

#[derive(Clone, Copy)]
enum Engine {
    Midwatch,
    Yskill,
}
use Engine::{Midwatch, Yskill};

impl Engine {
    /// Returns the stdout of a command that leaves the run waiting or completed.
    #[track_caller]
    fn run_command(self, test_env: &TestEnv, arguments: &[&str]) -> String {
        let finished = self.try_run_command(test_env, arguments);
        let is_waiting = matches!(self, Midwatch) && finished.stdout.starts_with('{');
        finished.assert_exit_code(if is_waiting { 20 } else { 0 }).stdout
    }

    fn try_run_command(self, test_env: &TestEnv, arguments: &[&str]) -> FinishedCommand {
        let program: &[_] = match self {
            Midwatch => &["midwatch", "workflow"],
            Yskill => &["yskill"],
        };
        RunningCommand::spawn(&mut test_env.build_command("env", &[program, arguments].concat()))
            .wait_for_exit()
    }

    fn start_run(self, test_env: &TestEnv) -> String {
        let envelope: Value =
            serde_json::from_str(&self.run_command(test_env, &["run", "flow"])).unwrap();
        envelope["run_id"].as_str().unwrap().to_owned()
    }

    #[track_caller]
    fn run_subcommand(self, test_env: &TestEnv, verb: &str, id: &str, options: &[&str]) -> String {
        self.run_command(test_env, &[&[verb, id, "--skill", "flow"], options].concat())
    }
}

fn copy_skill(test_env: &TestEnv, language: &str) {
    test_env.run_shell(&format!("cp -R '{ROOT}/tests/peers/yield/{language}' flow"));
}

/// Advances one run with the three engines in order, replays it, and returns its result.
fn run_across_engines(test_env: &TestEnv, [first, second, third]: [Engine; 3]) -> Value {
    test_env.write_file("flow/ran", "");
    let id = first.start_run(test_env);
    let replay = |engine: Engine| engine.run_subcommand(test_env, "replay", &id, &[]);
    replay(Midwatch);
    assert!(
        second.run_subcommand(test_env, "respond", &id, &["--result-json", PLAN]).contains("Apply")
    );
    replay(Midwatch);
    let end = third.run_subcommand(test_env, "respond", &id, &["--value", "yes"]);
    // yskill cannot replay a run, even its own, whose open request has a `<` in it.
    assert!([Midwatch, Yskill].map(replay).iter().all(|output| output.contains("deterministic")));
    assert_eq!(test_env.read_file("flow/ran").unwrap(), "first\nsecond\nthird\n");
    serde_json::from_str(end.split_once("result: ").unwrap().1).unwrap()
}

fn assert_engines_interoperate(test_env: &TestEnv) {
    let baseline = run_across_engines(test_env, [Yskill; 3]);
    assert_eq!(run_across_engines(test_env, [Midwatch, Yskill, Midwatch]), baseline);
    assert_eq!(run_across_engines(test_env, [Yskill, Midwatch, Yskill]), baseline);
}

#[test]
fn python_skill_run_can_alternate_between_engines() {
    let test_env = create_env_with_languages(&[]);
    copy_skill(&test_env, "python");
    assert_engines_interoperate(&test_env);
}

#[test]
fn rust_skill_run_can_alternate_between_engines_and_rust_template_works() {
    let mut test_env = create_env_with_languages(&[Path::new(env!("CARGO")).parent().unwrap()]);
    for tool in ["cc", "ld"] {
        symlink(Path::new("/usr/bin").join(tool), test_env.path("../bin").join(tool)).unwrap();
    }
    let cargo_home = env::var_os("CARGO_HOME").map(PathBuf::from);
    test_env
        .set_variable("CARGO_HOME", cargo_home.unwrap_or(env::home_dir().unwrap().join(".cargo")));
    test_env.set_variable("CARGO_TARGET_DIR", get_peers_directory().join("yield"));
    test_env.set_variable("CARGO_NET_OFFLINE", "true");
    copy_skill(&test_env, "rust");
    assert_engines_interoperate(&test_env);

    test_env.run_cli(&["workflow", "init", "starter", "--language", "rust"]).assert_exit_code(0);
    test_env.run_shell("cp flow/Cargo.lock starter");
    test_env.run_cli(&["workflow", "test", "starter"]).assert_exit_code(0);

    // The lock file that the first build would write must not count as an edit.
    test_env.run_shell("rm starter/Cargo.lock; sed -i '/^[sy].* = /d' starter/Cargo.toml");
    test_env.write_file("starter/src/main.rs", "fn main() { std::process::exit(7) }");
    let id = test_env.run_cli(&["workflow", "run", "starter"]).assert_exit_code(1).stderr;
    let id = id.split_whitespace().next().unwrap();
    test_env
        .run_cli(&["workflow", "continue", id, "--skill", "starter"])
        .assert_exit_code(1)
        .assert_stderr_contains("code 7");
}

#[test]
fn yskill_reads_every_event_type_that_midwatch_logs() {
    let test_env = create_env_with_languages(&[]);
    copy_skill(&test_env, "python");
    let (id, source) = (Midwatch.start_run(&test_env), test_env.read_file("flow/main.py").unwrap());
    let respond = |options: &[&str]| {
        run_workflow_command(&test_env, "respond", &[&["--result-json", PLAN], options].concat())
    };
    run_workflow_command(&test_env, "respond", &["--value", "a refusal of our own"])
        .assert_exit_code(1);
    run_workflow_command(&test_env, "respond", &["--result-json", "1"])
        .assert_exit_code(1)
        .assert_stderr_contains("schema-invalid");
    test_env.write_file("flow/main.py", "raise SystemExit(3)");
    respond(&[]).assert_exit_code(1).assert_stderr_contains("digest-mismatch");
    respond(&["--accept-new-digest"]).assert_exit_code(1).assert_stderr_contains("code 3");
    test_env.write_file("flow/main.py", source.replace("1 < 2", "2 < 3"));
    run_workflow_command(&test_env, "continue", &["--accept-new-digest"])
        .assert_exit_code(1)
        .assert_stderr_contains("Is 1 < 2")
        .assert_stderr_contains("Is 2 < 3");
    test_env.write_file("flow/main.py", source + "# edited\n");
    run_workflow_command(&test_env, "continue", &["--accept-new-digest"]).assert_exit_code(20);
    run_workflow_command(&test_env, "respond", &["--result-json", PLAN])
        .assert_exit_code(1)
        .assert_stderr_contains("repeated-answer");
    assert!(
        Yskill.run_subcommand(&test_env, "respond", &id, &["--value", "yes"]).contains("completed")
    );

    let id = Midwatch.start_run(&test_env);
    Midwatch.run_subcommand(&test_env, "cancel", &id, &[]);
    assert!(Yskill.run_subcommand(&test_env, "inspect", &id, &[]).contains("run.blocked"));
    let late = Yskill
        .try_run_command(&test_env, &["respond", &id, "--skill", "flow", "--result-json", PLAN]);
    assert_eq!(
        (late.code, test_env.read_file("flow/ran").unwrap().matches("second").count()),
        (1, 1)
    );
    assert!(
        Yskill
            .run_command(&test_env, &["prune", "flow", "--older-than", "1ms", "--dry-run"])
            .contains("2 terminal")
    );
}

fn create_python_skill(text: &str) -> TestEnv {
    let test_env = create_env_with_languages(&[]);
    copy_skill(&test_env, "python");
    test_env.write_file(
        "flow/main.py",
        format!("from yieldskill import define_skill\n{text}\ndefine_skill(program)"),
    );
    test_env
}

#[test]
fn yskill_replays_a_run_that_waits() {
    let test_env = create_python_skill(
        "def program(ctx):\n    ctx.run_command('c', 'true')\n    ctx.ask_user('q', 'Go?')",
    );
    let id = Midwatch.start_run(&test_env);
    assert!(Yskill.run_subcommand(&test_env, "replay", &id, &[]).contains("deterministic"));
}

#[test]
fn forked_python_skill_has_the_same_state_as_a_fresh_process() {
    let test_env = create_python_skill(
        "import atexit, os, sys, threading, time, helper
helper.starts += 1
unclosed = open('left-open', 'a'); unclosed.write('m')
helper.unclosed.write('h')
atexit.register(lambda: print('x', end='', file=open('at-exit', 'a')))
threading.Thread(target=lambda: (time.sleep(0.02), open('by-thread', 'a').write('t'))).start()
def program(ctx):
    names = sorted(name for name in globals() if name.startswith('__') and name != '__annotations__')
    seen = [helper.starts, __name__, __file__, __spec__, sys.argv, sys.path[0], sys.stdin.read(), names,
            os.getcwd(), os.environ.pop('YIELD_SUPERVISOR_VERSION'), sys.modules['__main__'].program is program]
    for _ in range(2):
        seen.append(ctx.run_command('c', 'cat left-open helper-open at-exit by-thread; echo $YIELD_JOURNAL').stdout)
    return seen",
    );
    test_env.write_file("flow/helper.py", "starts = 0\nunclosed = open('helper-open', 'a')");
    let [midwatch_result, yskill_result] = [Midwatch, Yskill].map(|engine| {
        test_env.run_shell("cd flow; rm -f left-open helper-open at-exit by-thread");
        engine.run_command(&test_env, &["run", "flow"]).split_once("result: ").unwrap().1.to_owned()
    });
    assert_eq!(midwatch_result, yskill_result);
    assert!(midwatch_result.contains("mmhhxxtt"), "{midwatch_result}");
}

#[test]
fn a_python_skill_that_swallows_its_suspension_is_stopped() {
    let swallow = "try: ctx.ask_user('q', 'Go?')\n    except Exception: pass";
    for body in [
        format!("{swallow}\n    return 'unapproved'"),
        format!("{swallow}\n    ctx.run_command('ship', 'touch shipped')"),
        format!("while True:\n      {}", swallow.replace("\n  ", "\n    ")),
    ] {
        let test_env = create_python_skill(&format!("def program(ctx):\n    {body}"));
        test_env
            .run_cli(&["workflow", "run", "flow"])
            .assert_exit_code(1)
            .assert_stderr_contains("swallowed its suspension");
        assert_eq!(test_env.read_file("flow/shipped"), None);
    }
}

#[test]
fn a_python_skills_prints_and_tracebacks_reach_the_caller() {
    let test_env = create_python_skill(
        "def program(ctx):\n    print({'debug': 1}, end='')\n    return 1 / ctx.agent_task('a', 'x' * 100_000)",
    );
    test_env
        .run_cli(&["workflow", "run", "flow"])
        .assert_exit_code(20)
        .assert_stderr_contains("{'debug': 1}");
    let crashed = run_workflow_command(&test_env, "respond", &["--result-json", "0"])
        .assert_exit_code(1)
        .assert_stderr_contains("ZeroDivisionError");
    assert!(!crashed.stderr.contains("<string>"), "{}", crashed.stderr);
}
