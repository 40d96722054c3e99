//! A temporary home and repository, which keep an evaluation apart from the user's own.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use midwatch_api::evidence::FindingKind;
use midwatch_api::task::TaskResult;
use midwatch_api::{CommitId, Context, Result};
use midwatch_config::{
    Config, Home, Workspace, find_checkout_root, find_workspace_root, write_private,
};
use midwatch_evidence::Change;
use midwatch_git::Git;
use tempfile::TempDir;
use toml::{Table, Value};

use crate::Case;

/// The home and the repository of one agent. Dropping it deletes both.
pub struct Scratch {
    /// The home, with the user's agents and settings.
    pub home: Home,
    /// The directory of the repository that corresponds to the user's working directory.
    pub directory: PathBuf,
    /// Runs in the repository, which has only the commits that were imported.
    git: Git,
    /// The root of the user's checkout.
    checkout: PathBuf,
    config: Table,
    _root: TempDir,
}

impl Scratch {
    /// Creates a home like `user_home`, and an empty repository for the one in which `source` runs.
    pub async fn create(user_home: &Home, source: &Git) -> Result<Self> {
        // On macOS, the default temporary directory's path is too long for a Unix socket.
        let root = tempfile::Builder::new().prefix("midwatch-eval-").tempdir_in("/tmp");
        let root = root.context("create a temporary directory")?;
        let home = Home::open(&root.path().join("home"))?;
        for get_directory in [Home::agents_directory, Home::adapters_directory] {
            let original = get_directory(user_home);
            if original.exists() {
                symlink(original, get_directory(&home)).context("link the installed agents")?;
            }
        }
        let checkout = find_checkout_root(source.directory()).to_owned();
        let git = source.at(home.path().with_file_name("repository"));
        let prefix = source.directory().strip_prefix(&checkout).unwrap_or(Path::new(""));
        let directory = git.at(prefix).directory().to_owned();
        fs::create_dir_all(&directory).context("create the temporary repository")?;
        let format = source.command(["rev-parse", "--show-object-format"]).read_text().await?;
        git.command([
            "init",
            "--quiet",
            "--template=",
            "--initial-branch=history",
            "--object-format",
            &format,
        ])
        .run()
        .await?;
        let config = derive_config(user_home, &checkout, git.directory())?;
        Ok(Self { home, directory, git, checkout, config, _root: root })
    }

    /// Writes the config, with the limits of the next task.
    pub fn write_config(&self, turn_limit: u32, cost_limit: Option<f64>) -> Result<()> {
        let mut budget = toml::toml! { turns_per_task = turn_limit turns_per_tree = turn_limit turns_per_day = (u32::MAX) };
        budget.extend(cost_limit.map(|limit| ("cost_per_task".into(), limit.into())));
        let mut config = self.config.clone();
        config.insert("budget".into(), budget.into());
        write_private(&self.home.config_path(), config.to_string().as_bytes())
    }

    /// Removes the reviewer from the config, so that no model is called.
    pub fn remove_reviewer(&mut self) {
        let workspaces = self.config.get_mut("workspaces").and_then(Value::as_table_mut);
        for settings in
            workspaces.into_iter().flatten().filter_map(|(_, settings)| settings.as_table_mut())
        {
            settings.remove("reviewer");
        }
    }

    /// Copies `commit` with its ancestors and their tags from the user's repository.
    pub async fn import_commit(&self, commit: &CommitId) -> Result<()> {
        let fetch = self
            .git
            .command(["fetch", "--quiet", "--update-shallow", "--update-head-ok", "--"])
            .arg(&self.checkout);
        fetch.arg(format!("+{commit}:refs/heads/history")).run().await
    }

    /// Writes the script with which the scripted agent applies the real commit, and returns its path.
    pub async fn write_reference_script(&self, case: &Case) -> Result<PathBuf> {
        self.import_commit(&case.commit).await?;
        let path = self.home.path().join("reference.toml");
        let script = format!(
            "[[reply]]\nsteps = [{{ run = 'git read-tree --reset -u {}' }}]\n",
            case.commit
        );
        write_private(&path, script.as_bytes()).map(|()| path)
    }

    /// Returns a commit that has the code of `result` and the tests of `case`. The files through
    /// which `result` changes how tests run are those of `case` too.
    pub async fn add_hidden_tests(&self, case: &Case, result: &TaskResult) -> Result<CommitId> {
        let commit =
            result.commit.as_ref().ok_or("it has no commit").context("grade the result")?;
        self.import_commit(&case.commit).await?;
        let runner_paths: Vec<_> = (result.evidence.findings.iter())
            .filter(|finding| {
                matches!(finding.kind, FindingKind::CheckChanged | FindingKind::RunnerChanged)
            })
            .filter_map(|finding| finding.path.as_deref())
            .collect();
        let (git, code) = (&self.git, self.git.get_tree(commit).await?);
        let tree = Change::load(git, commit, &case.commit)
            .await?
            .apply_tests(git, &code, &runner_paths)
            .await?;
        git.create_reproducible_commit(&tree, &[commit], "Add the hidden tests").await
    }
}

/// Returns the user's config for a home in which `repository` stands in for `checkout`. Nothing
/// there runs a hook, or waits for a person or a provider.
fn derive_config(user_home: &Home, checkout: &Path, repository: &Path) -> Result<Table> {
    let file = Config::read_file(user_home)?;
    let (user_config, mut config): (Config, Table) = (file.parse_toml()?, file.parse_toml()?);
    let workspace = find_workspace_root(checkout);
    let Workspace { prepare_from, .. } = user_config.get_workspace_settings(&workspace);
    let key = user_config.get_workspace_key(&workspace);
    let clone_table =
        |value: Option<&Value>| value.and_then(Value::as_table).cloned().unwrap_or_default();

    let mut settings = clone_table(config.get("workspaces").and_then(|tables| tables.get(&key)));
    let template = prepare_from.as_deref().unwrap_or(checkout);
    settings.insert("prepare_from".into(), template.display().to_string().into());
    let mut limits = clone_table(config.get("limits"));
    limits.extend(toml::toml! { answer = "1s" holds = 0 });
    config.remove("hooks");
    config.insert("limits".into(), limits.into());
    config.insert(
        "workspaces".into(),
        Table::from_iter([(repository.display().to_string(), settings.into())]).into(),
    );
    Ok(config)
}
