//! Pull requests, through `gh`.

use std::io::{Seek, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use midwatch_api::task::{Task, TaskResult};
use midwatch_api::text::{format_code_block, truncate_first_line, truncate_to_tail};
use midwatch_api::{Code, Context, InputContext, Result};
use midwatch_evidence::{Section, escape_forge_text, list_sections};
use midwatch_git::Git;
use midwatch_process::TerminateOnDrop;
use midwatch_redact::get_redactor;
use midwatch_verify::Verified;

/// GitHub's limit is 256 characters.
const MAX_TITLE_LENGTH: usize = 250;
/// Limits the wait for a server that never responds.
const GH_TIMEOUT: Duration = Duration::from_mins(15);

/// Fails unless `gh` is installed. Returns a warning if `gh` is not logged in.
pub async fn check_gh_available(repository: &Git) -> Result<Option<String>> {
    let hint = "Pull requests are opened with it. Get it from https://cli.github.com.";
    run_gh(repository, &["--version"], "").await.map_err(|error| error.hint(hint))?;
    let warning = "`gh` has no login, which a pull request needs; run `gh auth login`";
    Ok(run_gh(repository, &["auth", "token"], "").await.is_err().then(|| warning.to_owned()))
}

/// Returns whether the pull request at `url` is merged or closed, and so accepts no more commits.
pub async fn is_closed_or_merged(repository: &Git, url: &str) -> Result<bool> {
    let state =
        run_gh(repository, &["pr", "view", url, "--json", "state", "--jq", ".state"], "").await?;
    Ok(matches!(&*state, "MERGED" | "CLOSED"))
}

/// Opens a draft pull request for the pushed `branch`, or updates the body of the one at `url`.
/// Returns the pull request's URL.
pub async fn upsert_pull_request(
    repository: &Git,
    task: &Task,
    (work, verified): (&TaskResult, &Verified),
    branch: &str,
    target: &str,
    mut url: Option<String>,
) -> Result<String> {
    // Truncation could split a secret, which would then not be recognized.
    let title = get_redactor().redact(&task.spec.title);
    let (title, body) = (
        format!("--title={}", truncate_first_line(&escape_forge_text(&title), MAX_TITLE_LENGTH)),
        render_body(task, work, verified),
    );
    if url.is_none() {
        let create_arguments = [
            "pr",
            "create",
            "--draft",
            "--head",
            branch,
            "--base",
            target,
            &title,
            "--body-file",
            "-",
        ];
        let create_error = match run_gh(repository, &create_arguments, &body).await {
            Ok(output) => return Ok(output.lines().last().unwrap_or_default().to_owned()),
            Err(create_error) => create_error,
        };
        // The pull request may exist already, if the daemon crashed before recording its URL.
        let found =
            run_gh(repository, &["pr", "view", branch, "--json", "url", "--jq", ".url"], "").await;
        url = match found {
            Ok(found) if !found.is_empty() && !is_closed_or_merged(repository, &found).await? => {
                Some(found)
            }
            _ => return Err(create_error),
        };
    }
    let url = url.unwrap_or_default();
    run_gh(repository, &["pr", "edit", &url, "--body-file", "-"], &body).await.map(|_| url)
}

/// Runs `gh` with `input`, without its secrets, on standard input.
async fn run_gh(repository: &Git, arguments: &[&str], input: &str) -> Result<String> {
    let stdin = tempfile::tempfile().and_then(|mut file| {
        file.write_all(get_redactor().redact(input).as_bytes())?;
        file.rewind().map(|()| file)
    });
    let mut gh = Command::new("gh");
    repository.configure_process(&mut gh);
    gh.args(arguments).stdin(stdin.context("write gh's input")?);
    gh.env("GH_PROMPT_DISABLED", "1").env("GH_NO_UPDATE_NOTIFIER", "1").env("NO_COLOR", "1");
    gh.stdout(Stdio::piped()).stderr(Stdio::piped());
    let child = tokio::process::Command::from(gh).spawn().input_context("run `gh`")?;
    let _terminator = TerminateOnDrop::new(&child);
    let output = tokio::time::timeout(GH_TIMEOUT, child.wait_with_output()).await;
    let output = output.map_err(Into::into).flatten().context("wait for `gh`")?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).trim_end().to_owned());
    }
    let message = truncate_to_tail(String::from_utf8_lossy(&output.stderr).trim(), 2000);
    Err(Code::Git
        .with_message(format!("`gh {}` failed: {message}", arguments.first().unwrap_or(&""))))
}

/// Renders the pull request's body. Text that may quote an agent is fenced, so that it cannot
/// mention users or close issues.
fn render_body(task: &Task, work: &TaskResult, verified: &Verified) -> String {
    let commit = verified.candidate().map_or("", |candidate| candidate.commit().as_str());
    let verification = match verified.command() {
        Some(check) => format!(
            "**Proof: {}.** This check passed on {commit}.\n\n{}",
            work.verification,
            format_code_block(check)
        ),
        None => "**Unchecked.** The task has no check.".to_owned(),
    };
    let render_section = |Section { label, headline, details }| {
        [format!("{label:8} {headline}")]
            .into_iter()
            .chain(details.into_iter().map(|line| format!("  {line}")))
    };
    let report: Vec<_> = list_sections(task, work).into_iter().flat_map(render_section).collect();
    let account = task.get_account();
    let sections = [
        task.spec.issue.as_ref().map(|issue| format!("Closes {issue}")),
        Some(verification),
        (!account.is_empty())
            .then(|| format!("The agent's own account:\n\n{}", format_code_block(account))),
        Some(format!("The evidence:\n\n{}", format_code_block(&report.join("\n")))),
        Some(format!("Midwatch task `{}`", task.format_label().replace('`', "'"))),
    ];
    sections.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
}
