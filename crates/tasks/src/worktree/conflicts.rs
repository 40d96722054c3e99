//! Merges whose conflicts are left in the files, for the task's agent to resolve.

use std::collections::BTreeMap;
use std::path::PathBuf;

use midwatch_api::{Code, CommitId, Result, TreeId};
use midwatch_git::{Conflict, Git};

use super::TASK_VERSION_SUFFIX;

/// The commit that a task's own work starts from, with the conflicts that the task has to resolve.
#[derive(Debug)]
pub struct StartingPoint {
    /// Has all merged commits in its history, and one side's version of each file that conflicts.
    /// Conflict markers therefore never enter the history.
    pub commit: CommitId,
    /// The tree of `commit` with the conflicts marked, and the files that have them.
    pub(super) conflicts: Option<(TreeId, Vec<String>)>,
}

impl StartingPoint {
    /// Merges `results` into `base`.
    pub async fn merge(git: &Git, base: &CommitId, results: &[CommitId]) -> Result<Self> {
        match git.merge_commits(base, results).await {
            Err(error) if error.code == Code::Conflict => {}
            merged => return Ok(Self { commit: merged?, conflicts: None }),
        }
        let tips = git.list_independent_commits(base, results).await?;
        let parents: Vec<_> = tips.iter().collect();
        let (mut commit, mut tree) = (tips[0].clone(), git.get_tree(&tips[0]).await?);
        let (mut first_versions, mut conflicts) = (BTreeMap::new(), Vec::new());
        for tip in &tips[1..] {
            let merged = git.merge_histories(&commit, tip).await?;
            if merged.has_unlocated_conflict() {
                return Err(Code::Conflict
                    .with_message("the results that it builds on conflict in a renamed directory")
                    .hint("Merge those tasks first, and then retry this one."));
            }
            for Conflict { path, ours, .. } in &merged.conflicts {
                first_versions.entry(path.clone()).or_insert(ours.clone());
            }
            let paths;
            (tree, paths) = mark_conflicts(git, &merged.tree, merged.conflicts).await?;
            conflicts.extend(paths);
            commit = git.create_reproducible_commit(&tree, &[&commit, tip], "Conflicts").await?;
        }
        let task_versions = conflicts.iter().filter(|path| path.ends_with(TASK_VERSION_SUFFIX));
        let removals = task_versions.map(|path| (PathBuf::from(path), None));
        let edits: Vec<_> = removals.chain(first_versions).collect();
        let message = "Merge the results of earlier tasks, up to their conflicts";
        let commit =
            git.create_commit(&git.edit_tree(&tree, &edits).await?, &parents, message).await?;
        Ok(Self { commit, conflicts: Some((tree, conflicts)) })
    }

    /// Returns whether the task has conflicts to resolve.
    pub fn has_conflicts(&self) -> bool {
        self.conflicts.is_some()
    }
}

/// Returns `tree` with the other side's version of each of `conflicts` that can have no markers, and
/// the paths of those versions and of the files that have markers.
pub(super) async fn mark_conflicts(
    git: &Git,
    tree: &TreeId,
    conflicts: Vec<Conflict>,
) -> Result<(TreeId, Vec<String>)> {
    let (mut paths, mut task_versions) = (Vec::new(), Vec::new());
    for Conflict { mut path, theirs, .. } in conflicts {
        if !git.has_conflict_markers(tree, &path).await? {
            let entry = match theirs.filter(|entry| !entry.is_gitlink()) {
                Some(entry) => git.apply_filters(entry, &path).await?,
                None => git.create_empty_file_entry().await?,
            };
            path.as_mut_os_string().push(TASK_VERSION_SUFFIX);
            task_versions.push((path.clone(), Some(entry)));
        }
        paths.push(path.display().to_string());
    }
    Ok((git.edit_tree(tree, &task_versions).await?, paths))
}
