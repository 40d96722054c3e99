//! The tasks that every project kind goes through, and their expected results.

use std::collections::BTreeSet;
use std::process::Output;

use midwatch_scripted_model::{Conversation, Peer};
use serde_json::{Value, json};

use super::kinds::Project;
use super::script::{
    BREAKING_TITLE, DEPENDENCY_TITLE, FEEDBACK, FINAL_MESSAGE, FIX_TITLE, HARMLESS_TITLE,
    create_script, find_marker,
};
use crate::fixture::AgentFixture;
use crate::toolchains::add_toolchains;

/// The commands with which the agent edits. It may run the check without a pattern.
const ALLOWED_COMMANDS: [&str; 5] =
    ["sed *", "pip install *", "uv add *", "npm install *", "pnpm --dir *"];
const TIMEOUT_EXIT_CODE: i32 = 124;

/// Runs the tasks on `peer`, each with `task_options`, and returns the fixture for more assertions.
pub fn check_project(project: &Project, peer: Peer, task_options: &[&str]) -> AgentFixture {
    let scenario = Scenario { fixture: install_project(project, peer), project, task_options };
    scenario.assert_user_check_prints("actual=41");
    let original_files = scenario.list_user_files();

    scenario.check_fix_after_feedback();
    scenario.fixture.run_cli(&["task", "merge", "fix"]).assert_exit_code(0);
    scenario.check_breaking_change();
    let adds_dependency = !project.dependency_commands.is_empty();
    if adds_dependency {
        scenario.check_harmless_change("dependency", DEPENDENCY_TITLE);
    }

    let current_files = scenario.list_user_files();
    let modified_files: Vec<_> = original_files.symmetric_difference(&current_files).collect();
    assert!(modified_files.is_empty(), "{modified_files:#?}");
    assert_eq!(scenario.fixture.run_shell("git status --porcelain"), "");
    scenario.assert_user_check_prints("actual=42");

    if adds_dependency {
        // The next task needs the dependency, which the user has not installed.
        scenario.fixture.run_cli(&["task", "merge", "dependency"]).assert_exit_code(0);
    }
    scenario.check_harmless_change("harmless", HARMLESS_TITLE);
    scenario.fixture
}

fn install_project(project: &Project, peer: Peer) -> AgentFixture {
    let mut fixture = AgentFixture::new(peer, |_| create_script(project));
    add_toolchains(&mut fixture);
    for (path, content) in project.files.iter().copied().flatten() {
        fixture.write_file(path, content);
    }
    let output = run_without_deadline(&fixture, project.install_script);
    assert!(output.status.success(), "{output:?}");
    fixture.run_shell(
        "git add . && git -c user.name=User -c user.email=user@example.com commit -qm first",
    );
    for &(name, path) in project.path_variables {
        let mut value = fixture.path(path).into_os_string();
        if name == "PATH" {
            value.push(fixture.run_shell(r#"printf %s ":$PATH""#));
        }
        fixture.set_variable(name, value);
    }
    fixture
}

/// An install or a first build can be silent for longer than [`AgentFixture`] allows.
fn run_without_deadline(fixture: &AgentFixture, script: &str) -> Output {
    fixture.build_command("sh", &["-c", script]).output().unwrap()
}

struct Scenario<'a> {
    fixture: AgentFixture,
    project: &'a Project,
    task_options: &'a [&'a str],
}

impl Scenario<'_> {
    fn check_fix_after_feedback(&self) {
        let task = self.run_task("fix", FIX_TITLE, "2", 0);
        assert_eq!(task["result"]["proof"], "fixed", "{task:#}");
        assert_eq!(task["result"]["changes"]["files"], json!([self.project.library_path]));
        self.assert_agent_check_printed(FIX_TITLE, FEEDBACK);
        self.assert_agent_check_printed(FEEDBACK, "actual=42");

        // A summary of a lost conversation would have the first reply in a user message.
        let Conversation { text, user_messages, .. } = self.find_last_request(FEEDBACK);
        assert!(text.contains(FINAL_MESSAGE), "{text}");
        assert!(!user_messages.concat().contains(FINAL_MESSAGE), "{user_messages:#?}");

        if let Some(expected_setup) = self.project.expected_setup {
            // A sandbox prefers a copy to an install, so its description differs.
            let is_sandboxed = self.task_options.contains(&"--sandbox");
            let expected = if is_sandboxed { "for the sandbox" } else { expected_setup };
            self.fixture
                .run_cli(&["task", "show", "fix"])
                .assert_exit_code(0)
                .assert_stdout_contains(expected);
        }
    }

    fn check_harmless_change(&self, name: &str, title: &str) {
        let task = self.run_task(name, title, "1", 0);
        assert_eq!(task["result"]["proof"], "still_green", "{task:#}");
        self.assert_agent_check_printed(title, "actual=42");
    }

    fn check_breaking_change(&self) {
        self.run_task("breaking", BREAKING_TITLE, "1", 10);
        self.fixture.run_cli(&["task", "show", "breaking"]).assert_stdout_contains("actual=13");
        self.assert_agent_check_printed(BREAKING_TITLE, "actual=13");
    }

    /// Adds a task, asserts that `await` exits with `expected_code`, and returns the task.
    fn run_task(&self, name: &str, title: &str, attempt_count: &str, expected_code: i32) -> Value {
        let Self { fixture, project, task_options } = self;
        let mut arguments =
            vec!["task", "add", title, "--name", name, "--agent", fixture.peer.name()];
        arguments.extend(["--verify", project.check_command]);
        arguments.extend(["--max-attempts", "1", "--attempts", attempt_count]);
        arguments.extend(ALLOWED_COMMANDS.iter().flat_map(|pattern| ["--allow", pattern]));
        arguments.extend(*task_options);
        fixture.run_cli(&arguments).assert_exit_code(0);

        let mut waits = (0..20).map(|_| fixture.run_cli(&["await", name, "--timeout", "30s"]));
        let outcome = waits.find(|outcome| outcome.code != TIMEOUT_EXIT_CODE);
        assert_eq!(
            outcome.as_ref().map(|outcome| outcome.code),
            Some(expected_code),
            "{outcome:?}\n{}\n{:#?}",
            fixture.run_cli(&["task", "show", name]).stdout,
            fixture.model.requests().last().map(|request| &request.tool_results),
        );
        fixture.run_json(&["task", "show", name])
    }

    /// Returns the last request of the turn whose prompt contains `marker`.
    fn find_last_request(&self, marker: &str) -> Conversation {
        let mut requests = self.fixture.model.requests().into_iter();
        requests.rfind(|request| find_marker(request) == Some(marker)).unwrap()
    }

    #[track_caller]
    fn assert_agent_check_printed(&self, marker: &str, expected: &str) {
        let output = self.find_last_request(marker).tool_results.join("\n");
        assert!(output.contains(expected), "no {expected:?} in\n{output}");
    }

    #[track_caller]
    fn assert_user_check_prints(&self, expected: &str) {
        let output = run_without_deadline(&self.fixture, self.project.check_command);
        assert!(String::from_utf8_lossy(&output.stdout).contains(expected), "{output:?}");
    }

    /// Returns the path, size, modification time and link target of each file in the user's checkout
    /// and shared build directory, except the merged library and the bytecode of installed packages.
    fn list_user_files(&self) -> BTreeSet<String> {
        let script = format!(
            r"find . $CARGO_TARGET_DIR \( -path ./.git -o -path './.venv/*/__pycache__' \) -prune \
                -o ! -type d ! -path ./{} -printf '%p %s %T@ %l\n'",
            self.project.library_path
        );
        self.fixture.run_shell(&script).lines().map(str::to_owned).collect()
    }
}
