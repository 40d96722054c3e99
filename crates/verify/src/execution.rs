//! Classifies one run of a check. This module does no I/O.

use std::path::PathBuf;
use std::sync::LazyLock;

use midwatch_api::evidence::{CheckRun, TestReport};
use midwatch_api::text::truncate_to_tail;
use midwatch_api::{Code, Error};
use midwatch_process::{is_exec_failure, was_killed};
use midwatch_sandbox::Denial;
use regex_lite::Regex;

use crate::{CheckResult, CommandOutput, Failure, Verified};

/// How many lines at the end of the output are searched for the reason why a command stopped.
const FINAL_LINE_COUNT: usize = 6;

/// How much of the end of a check's output is kept as evidence.
const MAX_EVIDENCE_BYTES: usize = 2048;

/// Launchers that report a missing program with an ordinary exit code.
static MISSING_PROGRAM: LazyLock<Regex> = LazyLock::new(|| {
    let alternatives = [
        r"(\S*/)?(ba|da|z)?sh: \S+: (command )?not found",
        r"\S+: (line )?\d+: \S+: (command )?not found",
        r"(\S*/)?(ba|da|z)?sh: \d+: (cannot|Can't) open \S+(: No such file.*)?",
        r"\S*python[\d.]*: No module named \S+",
        r"g?make(\[\d+\])?: \*\*\* .* Error 12[67]",
        r"error: no such command: .*",
        r"error: Failed to spawn: .*",
    ];
    Regex::new(&format!("^({})$", alternatives.join("|"))).expect("the pattern is valid")
});

/// How setup and the check ended in one checkout.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Execution {
    Passed(CheckRun),
    Failed(Failure, Option<TestReport>),
    /// The check failed, probably because the sandbox denied it these accesses.
    Denied(Failure, Option<TestReport>, Vec<Denial>),
    TimedOut(Failure),
    /// A program was not found. The cause may be in the commit or on the machine.
    MissingProgram(Failure),
    /// Setup failed. The cause may be in the commit or on the machine.
    SetupFailed(Failure),
    /// The command was killed, or the disk was full.
    Interrupted(Failure),
    /// The checkout or the container could not be created.
    NotStarted(Failure),
}

impl Execution {
    /// Classifies the output of a check command.
    pub fn from_check(check: &CommandOutput) -> Self {
        let failure = check.to_failure(Code::CheckFailed);
        match check.exit_code {
            Some(0) => Self::Passed(create_check_run(true, &check.output, check.report.clone())),
            None => Self::TimedOut(failure),
            Some(_) if was_interrupted(check) => Self::Interrupted(failure),
            Some(code) if is_exec_failure(code) => Self::MissingProgram(failure),
            Some(_)
                if list_final_lines(&check.output).any(|line| MISSING_PROGRAM.is_match(line)) =>
            {
                Self::MissingProgram(failure)
            }
            Some(_) => Self::Failed(failure, check.report.clone()),
        }
    }

    /// Attributes a failure to `denials`, unless the check names failed tests and none of the denied
    /// hosts, ports or paths. Tools often try a host that they work without, for telemetry.
    pub fn attribute_to_denials(self, denials: &[Denial]) -> Self {
        let Self::Failed(failure, report) = self else { return self };
        // The last line is the list of the denials itself.
        let output = failure.output.as_deref().and_then(|output| output.rsplit_once('\n'));
        let (output, _) = output.unwrap_or_default();
        let has_failed_tests = report.as_ref().is_some_and(|report| !report.failures.is_empty());
        let is_cause = |denial: &&Denial| !has_failed_tests || denial.is_mentioned_in(output);
        match denials.iter().filter(is_cause).cloned().collect::<Vec<_>>() {
            causes if causes.is_empty() => Self::Failed(failure, report),
            causes => Self::Denied(failure, report, causes),
        }
    }

    /// Like [`into_check_run`](Self::into_check_run), for a run on the base. There a denial fails
    /// too, because no attempt of an agent could lift it.
    pub fn into_preflight_run(self) -> Result<CheckRun, Failure> {
        let Self::Denied(Failure { error, output }, _, denials) = self else {
            return self.into_check_run();
        };
        let join_all = |format: fn(&Denial) -> String| {
            denials.iter().map(format).collect::<Vec<_>>().join(", ")
        };
        let message =
            format!("{}, and was not allowed to {}", error.message, join_all(Denial::to_string));
        let hint =
            format!("To allow that, add to the config: {}", join_all(Denial::format_setting));
        Err(Failure { error: Code::CheckInconclusive.with_message(message).hint(hint), output })
    }

    /// Classifies the output of a setup command that did not succeed.
    pub fn from_failed_setup(setup: &CommandOutput) -> Self {
        let failure = setup.to_failure(Code::SetupFailed);
        if was_interrupted(setup) { Self::Interrupted(failure) } else { Self::SetupFailed(failure) }
    }

    /// Returns whether a run on the base is needed to determine whether the commit caused the
    /// failure.
    pub fn is_ambiguous(&self) -> bool {
        matches!(self, Self::MissingProgram(_) | Self::SetupFailed(_))
    }

    /// Returns whether an immediate second run may end differently.
    pub fn may_be_transient(&self) -> bool {
        match self {
            Self::Interrupted(_) => true,
            // git or a container's worker may have been killed.
            Self::NotStarted(failure) => {
                matches!(failure.error.code, Code::Git | Code::Interrupted)
            }
            _ => false,
        }
    }

    /// Converts a run on a candidate to its result. If this run is ambiguous, `base` is the run on
    /// the base that followed it, and `changed_paths` are the paths that differ between the two
    /// commits. `certify` is called if the check passed.
    pub fn into_check_result(
        self,
        base: Option<&Self>,
        changed_paths: &[PathBuf],
        certify: impl FnOnce(CheckRun) -> Verified,
    ) -> CheckResult {
        match (self, base) {
            // A base that fails may have stopped before it needed the program.
            (Self::MissingProgram(failure), Some(Self::Failed(..) | Self::Denied(..)))
                if mentions_any_path(&failure, changed_paths) =>
            {
                CheckResult::Failed(failure)
            }
            (Self::Failed(failure, _) | Self::Denied(failure, ..) | Self::TimedOut(failure), _)
            | (Self::MissingProgram(failure), Some(Self::Passed(_)))
            | (
                Self::SetupFailed(failure),
                Some(Self::Passed(_) | Self::Failed(..) | Self::Denied(..)),
            ) => CheckResult::Failed(failure),
            (other, _) => other
                .into_check_run()
                .map_or_else(CheckResult::Inconclusive, |run| CheckResult::Passed(certify(run))),
        }
    }

    /// Returns this run, with a timeout counted as a failure.
    pub fn count_timeout_as_failure(self) -> Self {
        match self {
            Self::TimedOut(Failure { error, output }) => {
                let output = Some(format!("{}\n{error}", output.unwrap_or_default()));
                Self::Failed(Failure { error, output }, None)
            }
            other => other,
        }
    }

    /// Returns the run if the check passed or failed. Otherwise fails with the cause, and with the remedy
    /// as the hint.
    pub fn into_check_run(self) -> Result<CheckRun, Failure> {
        let (Failure { error, output }, remedy) = match self {
            Self::Passed(run) => return Ok(run),
            Self::Failed(failure, report) | Self::Denied(failure, report, _) => {
                return Ok(create_check_run(false, &failure.output.unwrap_or_default(), report));
            }
            Self::TimedOut(failure) => {
                (failure, Some("Make the check exit by itself, or raise `limits.check`."))
            }
            Self::MissingProgram(failure) => (
                failure,
                Some("Install what is missing, or set the workspace's `setup` to do that."),
            ),
            Self::SetupFailed(failure) => {
                (failure, Some("Fix the cause, or set the workspace's `setup` in the config."))
            }
            Self::Interrupted(failure) => {
                (failure, Some("It was killed, or the disk was full. Free memory or disk space."))
            }
            Self::NotStarted(failure) => (failure, None),
        };
        let hint = remedy.map(str::to_owned).or(error.hint);
        let error = Error { code: Code::CheckInconclusive, message: error.message, hint };
        Err(Failure { error, output })
    }
}

fn create_check_run(passed: bool, output: &str, report: Option<TestReport>) -> CheckRun {
    CheckRun { passed, output: truncate_to_tail(output.trim_end(), MAX_EVIDENCE_BYTES), report }
}

/// Returns whether the last lines of the output name the file of one of `paths`.
fn mentions_any_path(failure: &Failure, paths: &[PathBuf]) -> bool {
    let lines = list_final_lines(failure.output.as_deref().unwrap_or_default());
    let mut words = lines.flat_map(|line| line.split([' ', ':', '/', '\'', '"']));
    words.any(|word| paths.iter().any(|path| path.file_name().is_some_and(|name| name == word)))
}

fn was_interrupted(command: &CommandOutput) -> bool {
    command.exit_code.is_some_and(was_killed)
        || list_final_lines(&command.output).any(|line| line.contains("No space left on device"))
}

fn list_final_lines(output: &str) -> impl Iterator<Item = &str> {
    output.lines().map(str::trim).rev().take(FINAL_LINE_COUNT)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn classify(exit_code: i32, output: &str) -> Execution {
        Execution::from_check(&CommandOutput::new("check", Some(exit_code), output))
    }

    #[test]
    fn a_missing_program_is_recognized_behind_a_launcher() {
        for (exit_code, output) in [
            (127, ""),
            (1, "check.sh: line 1: runner: command not found"),
            (126, "sh: 1: ./test.sh: Permission denied"),
            (1, "> jest\n\nsh: 1: jest: not found\n ELIFECYCLE  Test failed."),
            (2, "sh: 0: cannot open new_test.sh: No such file"),
            (1, "/usr/bin/python3: No module named pytest"),
            (2, "make: jest: No such file or directory\nmake: *** [Makefile:2: test] Error 127"),
            (101, "error: no such command: `nextest`\n\nhelp: view all installed commands"),
            (2, "error: Failed to spawn: `pytest`\n  Caused by: No such file or directory"),
        ] {
            assert!(
                matches!(classify(exit_code, output), Execution::MissingProgram(_)),
                "{output}"
            );
        }
    }

    #[test]
    fn a_failing_test_that_mentions_something_missing_is_a_failure() {
        for output in [
            "E   ModuleNotFoundError: No module named 'calc.parser'",
            "AssertionError: user: not found",
            "make: *** [Makefile:2: test] Error 1",
        ] {
            assert!(matches!(classify(1, output), Execution::Failed(..)), "{output}");
        }
    }

    #[test]
    fn killed_command_and_full_disk_are_inconclusive() {
        for execution in [classify(137, ""), classify(1, "write: No space left on device")] {
            let (base, certify) = (classify(0, ""), |_| Verified::without_check(None));
            let result = execution.clone().into_check_result(Some(&base), &[], certify);
            assert!(matches!(result, CheckResult::Inconclusive(_)));
            assert!(execution.into_check_run().is_err());
        }
    }

    #[test]
    fn denial_stops_the_preflight_only_if_it_may_be_the_cause() {
        let denials = [Denial::Connect(midwatch_sandbox::Endpoint::from_local_port(5432))];
        let failed_test = "running 1 test\nfailures:\n    a\n\ntest result: FAILED. 0 passed; 1 failed; 0 ignored";
        for (output, denials, expected) in [
            ("error".to_owned(), &denials[..0], true),
            ("error".to_owned(), &denials[..], false),
            (failed_test.to_owned(), &denials[..], true),
            (format!("port 5432 refused\n{failed_test}"), &denials[..], false),
        ] {
            let check = CommandOutput::new("check", Some(1), &format!("{output}\ndenied: 5432"));
            let execution = Execution::from_check(&check).attribute_to_denials(denials);
            assert_eq!(execution.clone().into_preflight_run().is_ok(), expected, "{output}");
            assert!(execution.into_check_run().is_ok_and(|run| !run.passed));
        }
    }
}
