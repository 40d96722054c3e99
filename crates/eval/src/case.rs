//! Selecting the commits that become tasks.

use midwatch_api::text::truncate_first_line;
use midwatch_api::{Code, CommitId, Result, limits};
use midwatch_evidence::Change;
use midwatch_git::Git;

/// The number of recent commits that are searched for cases.
const MAX_SEARCHED_COMMITS: &str = "--max-count=2000";

/// A commit that changes both tests and other files.
#[derive(Debug, Clone)]
pub struct Case {
    /// The real solution.
    pub commit: CommitId,
    /// Its only parent, from which the task starts.
    pub parent: CommitId,
    /// The subject of its message.
    pub title: String,
    /// The body of its message.
    pub description: String,
}

/// Returns the newest `count` cases in the history of `revision`, each after its ancestors.
pub async fn select_cases(git: &Git, revision: &str, count: usize) -> Result<Vec<Case>> {
    let unknown_revision = || Code::Usage.with_message(format!("`{revision}` names no commit"));
    let tip = git.find_commit(revision).await?.ok_or_else(unknown_revision)?;
    let filters =
        ["rev-list", "--date-order", "--min-parents=1", "--max-parents=1", MAX_SEARCHED_COMMITS];
    let mut cases = Vec::new();
    for commit in git.command(filters).arg(tip).read_ids().await? {
        if cases.len() == count {
            break;
        }
        cases.extend(load_case(git, commit).await?);
    }
    cases.reverse();
    Ok(cases)
}

async fn load_case(git: &Git, commit: CommitId) -> Result<Option<Case>> {
    let Some(parent) = git.find_commit(&format!("{commit}^")).await? else { return Ok(None) };
    let (parent_tree, tree) = tokio::try_join!(git.get_tree(&parent), git.get_tree(&commit))?;
    let change = Change::load(git, &parent, &commit).await?;
    if change.analyze(None, "".as_ref()).await?.changed_tests.is_empty()
        || change.apply_tests(git, &parent_tree, &[]).await? == tree
    {
        return Ok(None);
    }
    let show = git.command(["rev-list", "--max-count=1", "--no-commit-header", "--format=%s%n%b"]);
    let message = show.arg(&commit).read_text().await?;
    let (subject, body) = message.split_once('\n').unwrap_or((&message, ""));
    let title = truncate_first_line(subject, limits::TITLE.max - 1);
    let description = body[..body.floor_char_boundary(limits::DESCRIPTION.max)].trim().to_owned();
    Ok((!title.is_empty()).then_some(Case { commit, parent, title, description }))
}
