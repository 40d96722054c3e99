//! Repositories inside a worktree. A commit only points at their commits, so their content is lost
//! with the worktree unless it was pushed.

use std::path::Path;

use midwatch_api::{Code, Error, Result, TreeId};

use crate::command::split_fields;
use crate::{Git, TreeChange, remove_path};

const PUSH_HINT: &str = "Commit and push the work there yourself, and retry.";

impl Git {
    /// Fails with [`Code::Conflict`] if a nested repository holds work that a commit of `tree` would
    /// not preserve. `changes` lead to `tree`, a snapshot of this worktree.
    pub async fn require_no_nested_work(
        &self,
        tree: &TreeId,
        changes: &[TreeChange],
    ) -> Result<()> {
        if let Some(path) = self.list_nested_repositories().await?.first() {
            return Err(undeclared_repository(path.components().as_path()));
        }
        self.require_clean_submodules().await?;
        for TreeChange { path, new, .. } in changes {
            if let Some(gitlink) = new.as_ref().filter(|entry| entry.is_gitlink()) {
                self.require_pushed_submodule(tree, path, gitlink.id.as_str()).await?;
            }
        }
        Ok(())
    }

    /// Replaces each submodule's files with a fresh checkout, for a worktree that holds no work.
    pub(crate) async fn check_out_submodules(&self) -> Result<()> {
        if !self.has_submodules() {
            return Ok(());
        }
        for path in self.list_gitlinks().await? {
            remove_path(&self.directory().join(path))?;
        }
        let update = self.command(["submodule", "update", "--quiet", "--init", "--recursive"]);
        update.args(["--checkout", "--force"]).run().await
    }

    fn has_submodules(&self) -> bool {
        self.directory().join(".gitmodules").exists()
    }

    async fn require_pushed_submodule(
        &self,
        tree: &TreeId,
        path: &Path,
        commit: &str,
    ) -> Result<()> {
        let blob = format!("--blob={tree}:.gitmodules");
        let declaration =
            self.command(["config", &blob, "--fixed-value", "--get-regexp", r"\.path$"]);
        if self.read_file(tree, Path::new(".gitmodules")).await?.is_none()
            || !declaration.arg(path).test().await?
        {
            return Err(undeclared_repository(path));
        }
        let submodule = self.at(path).into_sandboxed();
        let branches =
            submodule.command(["for-each-ref", "--count=1", "--contains", commit, "refs/remotes"]);
        if branches.read_text().await.is_ok_and(|branch| !branch.is_empty()) {
            return Ok(());
        }
        let message =
            format!("the submodule {} is at a commit that its remote lacks", path.display());
        Err(Code::Conflict.with_message(message).hint(PUSH_HINT))
    }

    async fn require_clean_submodules(&self) -> Result<()> {
        if !self.has_submodules() {
            return Ok(());
        }
        let status = self.clone().into_sandboxed().command(["status", "--porcelain=v2", "-z"]);
        let status = status.args(["--ignore-submodules=none", "--untracked-files=normal"]);
        for record in split_fields(&status.read_bytes().await?).map(String::from_utf8_lossy) {
            // The third field is `S` with `M` for modified and `U` for untracked content.
            if let ["1", _, state, .., path] = record.splitn(9, ' ').collect::<Vec<_>>()[..]
                && state.starts_with('S')
                && state.contains(['M', 'U'])
            {
                let message = format!(
                    "the task changed files in the submodule {path}, which cannot be committed to its branch"
                );
                return Err(Code::Conflict.with_message(message).hint(PUSH_HINT));
            }
        }
        Ok(())
    }
}

fn undeclared_repository(path: &Path) -> Error {
    let path = path.display();
    Code::Conflict
        .with_message(format!(
            "{path} is a git repository of its own, which cannot be committed to the branch"
        ))
        .hint(format!("Remove {path}/.git to keep its files, or make it a submodule."))
}
