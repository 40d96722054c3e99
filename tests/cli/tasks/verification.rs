//! A completed task's result is a verified commit, and verification neither loses nor publishes
//! work.

mod base_results;
mod clean_checkouts;
mod git_settings;
mod inconclusive;
mod layouts;
mod preflight;
mod publishing;
mod relocation;
mod saved_work;

use midwatch_testkit::{FinishedCommand, TestEnv, wait_until};
use serde_json::Value;

use super::{TaskCommands, create_repository_with_script, expect_str};

/// An agent script that runs the prompt lines that start with `$ `. For a prompt without any, such
/// as check feedback, it runs `$HOME/on-feedback`. It appends each prompt to `$HOME/prompts`.
const FEEDBACK_AGENT_SCRIPT: &str = r#"[[reply]]
steps = [{ write = { path = ".prompt", text = "{prompt}" } }, { run = '''
cat .prompt >> $HOME/prompts; commands=$(sed -n 's/^\$ //p' .prompt); rm .prompt
if [ -n "$commands" ]; then sh -c "$commands"; else sh $HOME/on-feedback; fi; true''' }]"#;

/// A shell command that, if `$HOME/hold` exists, writes its pid to `$HOME/held` and blocks until
/// `$HOME/hold` is removed.
const BARRIER: &str = "if [ -e $HOME/hold ]; then echo $$ > $HOME/held; while [ -e $HOME/hold ]; do sleep 0.02; done; fi";

/// The options of a task that gets one turn.
const ONE_TURN: [&str; 4] = ["--attempts", "1", "--max-attempts", "1"];

/// Returns a repository in which `file` contains `one`, and git ignores `build/` and `.env`.
fn create_verification_repository() -> TestEnv {
    create_verification_repository_with_script(FEEDBACK_AGENT_SCRIPT)
}

fn create_verification_repository_with_script(script: &str) -> TestEnv {
    let env = create_repository_with_script(script);
    env.commit_changes(r"printf 'build/\n.env\n' > .gitignore");
    env.set_feedback_command("true");
    env
}

/// Returns a workspace that is not in a git repository.
fn create_plain_directory() -> TestEnv {
    let env = create_verification_repository();
    env.run_shell("rm -rf .git");
    env
}

/// Returns a repository whose coordinator creates one subtask with the title `subtask_title`, and
/// submits its run when the subtask has ended.
fn create_coordinated_repository(subtask_title: &str) -> TestEnv {
    let env = create_verification_repository();
    let script = r#"[[reply]]
        when = "no work is in progress"
        steps = [{ mcp = { tool = "run_complete", with = { run = "{claim/run}" } } }]
        [[reply]]
        when = "A run is waiting"
        steps = [{ mcp = { tool = "run_claim_next", keep = "claim" } },
                 { mcp = { tool = "task_create", with = { title = "TITLE" } } }]"#;
    env.write_file("../coordinator.toml", script.replace("TITLE", subtask_title));
    env.write_task_config(
        "default_agent = 'scripted'
         providers.lead.command = ['midwatch', 'scripted-agent', '../coordinator.toml']
         coordinator = { enabled = true, agent = 'lead' }",
    );
    env
}

trait VerificationCommands {
    fn add_coordinated_task(&self, options: &[&str]) -> String;
    /// Runs `command` in the user's checkout, commits all changes, and returns the commit.
    fn commit_changes(&self, command: &str) -> String;
    /// Runs git in the user's checkout, and returns its output without trailing whitespace.
    fn run_git(&self, arguments: &str) -> String;
    fn set_feedback_command(&self, command: &str);
    fn read_prompts(&self) -> String;
    /// Returns the number of lines of `$HOME/name`, or 0 if there is no such file.
    fn count_lines(&self, name: &str) -> usize;
    /// Runs `command` in the worktree of the task `id`.
    fn run_in_worktree(&self, id: &str, command: &str) -> String;
    /// Claims the next unassigned task, and returns the claim.
    fn claim_task(&self) -> Value;
    fn complete_claim(&self, claim: &Value) -> FinishedCommand;
    /// Adds the bare repository `../remote` as `origin`, and a `gh` that appends its `pr` calls to
    /// `$HOME/gh-calls` and writes the pull request's body to `$HOME/body`.
    fn add_remote(&self);
    fn list_remote_refs(&self) -> String;
    /// Deletes all unreachable git objects.
    fn prune_objects(&self);
    /// Waits for the task `id`, which a failed merge reopened, to complete again, and merges it.
    fn merge_after_rework(&self, id: &str);
    fn wait_for_status(&self, id: &str, status: &str) -> Value;
}

impl VerificationCommands for TestEnv {
    #[track_caller]
    fn add_coordinated_task(&self, options: &[&str]) -> String {
        let arguments = ["parent", "--script", "../script.toml", "--permissions", "approve-all"];
        self.add_task(&[&arguments, options].concat())
    }

    #[track_caller]
    fn commit_changes(&self, command: &str) -> String {
        self.run_shell(&format!("set -e; {command}; git add --all; git commit -qm change"));
        self.run_git("rev-parse HEAD")
    }

    #[track_caller]
    fn run_git(&self, arguments: &str) -> String {
        self.run_shell(&format!("git {arguments}")).trim_end().to_owned()
    }

    fn set_feedback_command(&self, command: &str) {
        self.write_file("../user/on-feedback", command);
    }

    fn read_prompts(&self) -> String {
        self.read_file("../user/prompts").unwrap_or_default()
    }

    fn count_lines(&self, name: &str) -> usize {
        self.read_file(&format!("../user/{name}")).unwrap_or_default().lines().count()
    }

    #[track_caller]
    fn run_in_worktree(&self, id: &str, command: &str) -> String {
        self.run_shell(&format!("set -e; cd ../home/worktrees/{id}; {command}"))
    }

    #[track_caller]
    fn claim_task(&self) -> Value {
        self.run_json(&["task", "next"])
    }

    #[track_caller]
    fn complete_claim(&self, claim: &Value) -> FinishedCommand {
        self.run_task_command(&[
            "complete",
            expect_str(&claim["run_id"]),
            "--token",
            expect_str(&claim["token"]),
        ])
    }

    fn add_remote(&self) {
        self.run_shell(
            "git init -q --bare -b main ../remote && git remote add origin $HOME/../remote \
             && git push -qu origin main",
        );
        self.install_program(
            "gh",
            r#"[ "$1" = pr ] && echo "$*" >> $HOME/gh-calls
               case "$2" in
               create | edit) cat > $HOME/body; echo https://example.com/1 ;;
               view) echo OPEN ;;
               esac"#,
        );
    }

    fn list_remote_refs(&self) -> String {
        self.run_git("-C ../remote for-each-ref --format='%(refname)'")
    }

    fn prune_objects(&self) {
        self.run_shell(
            "rm -f .git/ORIG_HEAD; git reflog expire --expire=now --all && git gc -q --prune=now",
        );
    }

    #[track_caller]
    fn merge_after_rework(&self, id: &str) {
        self.await_task(id, 0);
        self.run_task_command(&["merge", id]).assert_exit_code(0);
    }

    #[track_caller]
    fn wait_for_status(&self, id: &str, status: &str) -> Value {
        wait_until(status, || Some(self.show_task(id)).filter(|task| task["status"] == status))
    }
}

#[track_caller]
fn get_result_commit(task: &Value) -> &str {
    expect_str(&task["result"]["commit"])
}

#[track_caller]
fn assert_contains(actual: &str, expected: &str) {
    assert!(actual.contains(expected), "no {expected:?} in:\n{actual}");
}

/// Asserts how many turns the task has been charged, and how many of its runs have failed.
#[track_caller]
fn assert_cost(task: &Value, turn_count: u32, failure_count: u32) {
    assert_eq!(task["spent"]["turns"], turn_count, "{task:#}");
    assert_eq!(task["failures"], failure_count, "{task:#}");
}
