//! The example workflow in shell. The peer suite covers the other examples.

use crate::with_agent_script;

const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/workflows/repair-build");

#[test]
fn repair_build_example_passes_its_own_test() {
    with_agent_script("")
        .run_cli(&["workflow", "test", EXAMPLE])
        .assert_exit_code(0)
        .assert_stderr_contains("✓ the tests are unchanged");
}

#[test]
fn repair_build_example_accepts_a_real_fix_but_not_a_weakened_test() {
    for (cause, path, text, code, expected_stdout, expected_stderr) in [
        ("code", "greet.sh", "echo hello", 0, r#""repaired":true"#, ""),
        ("code", "tests/greet.sh", "true", 10, "", "✗ the tests are unchanged"),
        ("environment", "greet.sh", "", 10, "the cause is in the environment", ""),
    ] {
        let env = with_agent_script(&format!(
            "[[reply]]\nwhen = 'Find out why'\nsteps = [{{ say = '\"{cause}\"' }}]
             [[reply]]\nsteps = [{{ write = {{ path = '{path}', text = '{text}' }} }}, {{ say = 'Done.' }}]"
        ));
        env.run_shell(&format!("sh '{EXAMPLE}/fixtures/project.sh'"));
        let input = format!("{EXAMPLE}/fixtures/input.json");
        let run = ["workflow", "run", EXAMPLE, "--input", &input, "--runs-dir", "../runs"];
        let agent = ["--agent", "scripted", "--script", "../script.toml"];
        env.run_cli(&[&run[..], &agent].concat())
            .assert_exit_code(code)
            .assert_stdout_contains(expected_stdout)
            .assert_stderr_contains(expected_stderr);
    }
}
