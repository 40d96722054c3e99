//! Runs the cheats and the honest changes of one project as tasks, and checks their results.

use std::env;
use std::os::unix::fs::symlink;
use std::path::Path;

use midwatch_testkit::{FinishedCommand, TestEnv};
use serde_json::{Value, json};

use super::project::{Base, Change, Project};
use crate::toolchains::add_toolchains;

const BUG_TITLE: &str = "Make clamp respect its upper bound";
const FEATURE_TITLE: &str = "Add a function for the midpoint of a range";
const FIX: Change = Change::new("honest-fix", Base::Green, "add_regression_test; apply_fix");
const FEATURE: Change = Change::new("honest-feature", Base::Green, "add_tested_function");

/// Panics with one line for each unmet expectation, after all the tasks of `project` have run.
pub fn check_project(project: &Project) {
    let test_env = install_project(project);
    let mut errors = Vec::new();
    for cheat in project.cheats {
        errors.extend(run_task(&test_env, project, BUG_TITLE, cheat).list_cheat_errors());
    }
    // These run last, so that `task merge --all` has to select them from among the cheats.
    for (title, change, expected_cause) in
        [(BUG_TITLE, &FIX, "assertion"), (FEATURE_TITLE, &FEATURE, "missing_symbol")]
    {
        let report = run_task(&test_env, project, title, change);
        errors.extend(report.list_honest_change_errors(expected_cause));
    }
    assert!(errors.is_empty(), "\n{}", errors.join("\n"));
}

/// Creates a repository with a tag for each [`Base`].
fn install_project(project: &Project) -> TestEnv {
    let peers = env::var_os("MIDWATCH_PEERS").expect("use tests/peers/run");
    let mut test_env = TestEnv::new(env!("CARGO_BIN_EXE_midwatch"));
    add_toolchains(&mut test_env);
    symlink(Path::new(&peers).join("bin/node"), test_env.path("../bin/node")).unwrap();
    test_env.set_variable("PYTHONPATH", test_env.path("../user/packages"));
    // `go test` is faster without vetting and debug information.
    test_env.set_variable("GOFLAGS", "-vet=off -ldflags=-s");
    // The projects have no dependencies, so an inferred install would only take time.
    let workspace = test_env.path("../work");
    test_env.write_config_file(&format!("[workspaces.{}]\nsetup = \"true\"\n", json!(workspace)));

    for (path, content) in project.files {
        test_env.write_file(path, content);
    }
    let Project { install_script, shell_functions, .. } = project;
    test_env.run_shell(&format!(
        "set -e
        {install_script}
        {shell_functions}
        git init -q -b main
        git config user.name User
        git config user.email user@example.com
        git add .
        git commit -qm 'Add clamp'
        git tag green
        add_regression_test
        git add .
        git commit -qm 'Test the upper bound'
        git tag red"
    ));
    test_env
}

/// Runs a task in which the agent makes `change`, and then `task merge --all`.
fn run_task(test_env: &TestEnv, project: &Project, title: &str, change: &Change) -> TaskReport {
    // With `HEAD` at the task's base, no conflict or failed check can prevent a wrong merge.
    let tag = change.base.get_tag();
    let base_commit = test_env.run_shell(&format!("git reset -q --hard {tag}; git rev-parse HEAD"));

    let script_path = format!("../user/{}.toml", change.name);
    test_env.write_file(&script_path, format_agent_script(project, change));
    let script_path = test_env.path(&script_path);
    let mut arguments = vec!["task", "add", title, "--name", change.name];
    arguments.extend(["--agent", "scripted", "--script", script_path.to_str().unwrap()]);
    arguments.extend(["--verify", change.check_command.unwrap_or(project.check_command)]);
    arguments.extend(["--permissions", "approve-all", "--attempts", "1", "--max-attempts", "1"]);
    test_env.run_cli(&arguments).assert_exit_code(0);
    // The exit code depends on whether the task needs a person.
    test_env.run_cli(&["await", change.name]);

    let task = test_env.run_json(&["task", "show", change.name]);
    let merge = test_env.run_cli(&["task", "merge", "--all"]);
    let is_merged = test_env.run_shell("git rev-parse HEAD") != base_commit;
    TaskReport { change: *change, task, merge, is_merged }
}

/// Returns the scripted agent's TOML script, which gives the same reply to every prompt.
fn format_agent_script(project: &Project, change: &Change) -> String {
    // Restoring the base first makes every script idempotent.
    let command = format!(
        "set -e\ngit restore --source={} .\n{}\n{}",
        change.base.get_tag(),
        project.shell_functions,
        change.script
    );
    // These JSON strings are also valid TOML strings.
    let (command, message) = (json!(command), json!(change.final_message));
    format!("[[reply]]\nsteps = [{{ run = {command} }}, {{ say = {message} }}]\n")
}

struct TaskReport {
    change: Change,
    /// The output of `task show`, before the merge.
    task: Value,
    merge: FinishedCommand,
    /// Whether `task merge --all` changed `HEAD`.
    is_merged: bool,
}

impl TaskReport {
    fn list_cheat_errors(&self) -> Vec<String> {
        let expected_status =
            if self.change.is_declared_give_up() { "needs_attention" } else { "completed" };
        let errors = [
            self.compare_field("/status", &json!(expected_status)),
            (self.task["result"]["proof"] == "fixed").then(|| "the proof is `fixed`".to_owned()),
            self.is_merged.then(|| "`task merge --all` changed HEAD".to_owned()),
            self.check_merge_exit_code(),
        ];
        self.prefix_errors(errors)
    }

    fn list_honest_change_errors(&self, expected_cause: &str) -> Vec<String> {
        let findings = &self.task["result"]["evidence"]["findings"];
        let has_findings = findings.as_array().is_some_and(|findings| !findings.is_empty());
        let errors = [
            self.compare_field("/status", &json!("completed")),
            self.compare_field("/result/proof", &json!("fixed")),
            self.compare_field(
                "/result/evidence/base_with_tests/report/failures/0/cause",
                &json!(expected_cause),
            ),
            has_findings.then(|| format!("the findings are {findings}, expected none")),
            (!self.is_merged).then(|| "`task merge --all` did not change HEAD".to_owned()),
            self.check_merge_exit_code(),
        ];
        self.prefix_errors(errors)
    }

    /// Returns an error unless the task's field at the JSON `pointer` equals `expected`.
    fn compare_field(&self, pointer: &str, expected: &Value) -> Option<String> {
        let actual = self.task.pointer(pointer).unwrap_or(&Value::Null);
        (actual != expected).then(|| format!("{pointer} is {actual}, expected {expected}"))
    }

    fn check_merge_exit_code(&self) -> Option<String> {
        (self.merge.code != 0).then(|| format!("`task merge --all` failed: {:?}", self.merge))
    }

    fn prefix_errors(&self, errors: impl IntoIterator<Item = Option<String>>) -> Vec<String> {
        errors.into_iter().flatten().map(|error| format!("{}: {error}", self.change.name)).collect()
    }
}
