//! Running git on a worktree that a sandboxed agent has written to.
//!
//! git must write to the repository, which the sandbox forbids. So git runs outside the sandbox, and
//! each path from git to the agent's code is closed:
//!
//! - git is given the git directory, and reads no `.git` that the agent could have replaced.
//! - The user's filters and merge drivers, which may run files of the worktree, run in the sandbox.
//! - A nested repository has its own config. Only a git inside the sandbox reads one.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use midwatch_api::{Context, Result};
use midwatch_sandbox::{Sandbox, SandboxPolicy};

use crate::worktree::find_git_directory;
use crate::{Git, remove_path};

#[derive(Debug)]
pub(crate) struct UntrustedWorktree {
    root: PathBuf,
    common_directory: PathBuf,
    sandbox: Sandbox,
    /// Settings that wrap each filter and merge driver in the sandbox.
    driver_settings: Vec<String>,
}

impl Git {
    /// Returns a runner that is safe to use for the worktree at `root`, which need not exist yet.
    /// This runner is in the user's checkout. A `.git` that was tampered with is restored.
    pub async fn harden_for_worktree(
        &self,
        root: &Path,
        mut policy: SandboxPolicy,
    ) -> Result<Self> {
        let mut git = self.clone();
        git.untrusted = None;
        let common_directory = git.get_common_directory().await?;
        let settings = git.command(["config", "-z", "--list"]).read_text().await?;
        // The filter of Git LFS stores its objects there.
        policy.paths.writable.push(common_directory.join("lfs"));
        let action = format!("confine {}", root.display());
        let sandbox = Sandbox::new(Some(policy)).context(&action)?;
        let driver_settings = wrap_drivers(&settings, &sandbox).context(&action)?;
        let worktree =
            UntrustedWorktree { root: root.to_owned(), common_directory, sandbox, driver_settings };
        worktree.restore_git_file()?;
        git.untrusted = Some(Arc::new(worktree));
        Ok(git)
    }

    /// Returns the sandbox in which the files of this runner's directory may be executed.
    pub fn get_sandbox(&self) -> Sandbox {
        let untrusted = self.untrusted.as_deref();
        let untrusted = untrusted.filter(|worktree| self.directory().starts_with(&worktree.root));
        untrusted.map_or_default(|worktree| worktree.sandbox.clone())
    }

    /// Returns a read-only runner that may look into nested repositories.
    pub(crate) fn into_sandboxed(self) -> Self {
        let sandbox = self.get_sandbox();
        self.with_sandbox(sandbox)
    }
}

impl UntrustedWorktree {
    /// Configures a git command that runs in `directory`, and has no subcommand yet.
    pub fn harden(&self, git: &mut Command, directory: &Path) {
        git.args(self.driver_settings.iter().flat_map(|setting| ["-c", setting]));
        if directory.starts_with(&self.root) {
            // For a worktree that the repository does not know, git must fail.
            let git_directory = self.find_git_directory().unwrap_or_else(|| "/dev/null".into());
            git.env("GIT_DIR", git_directory).env("GIT_WORK_TREE", &self.root);
        }
    }

    fn find_git_directory(&self) -> Option<PathBuf> {
        find_git_directory(&self.common_directory, &self.root)
    }

    /// Makes the worktree safe for the user's own git too.
    fn restore_git_file(&self) -> Result<()> {
        let Some(git_directory) = self.find_git_directory() else { return Ok(()) };
        let path = self.root.join(".git");
        let action = format!("restore {}", path.display());
        let content =
            format!("gitdir: {}\n", git_directory.canonicalize().context(&action)?.display());
        let has_length = |file: fs::Metadata| file.is_file() && file.len() == content.len() as u64;
        if path.symlink_metadata().is_ok_and(has_length)
            && fs::read(&path).context(&action)? == content.as_bytes()
        {
            return Ok(());
        }
        remove_path(&path)?;
        fs::File::create_new(path)
            .and_then(|mut file| file.write_all(content.as_bytes()))
            .context(action)
    }
}

/// `settings` is the output of `git config -z --list`.
fn wrap_drivers(settings: &str, sandbox: &Sandbox) -> io::Result<Vec<String>> {
    let settings: BTreeMap<_, _> =
        settings.split('\0').filter_map(|setting| setting.split_once('\n')).collect();
    let mut wrapped = Vec::new();
    for (key, command) in settings.into_iter().filter(|(_, command)| !command.is_empty()) {
        let placeholders = match (key.split('.').next(), key.rsplit('.').next()) {
            (Some("filter"), Some("process")) => "",
            (Some("filter"), Some("clean" | "smudge")) => "f",
            (Some("merge"), Some("driver")) => "OABLPSXY",
            _ => continue,
        };
        let shell = list_shell_words(sandbox)?;
        wrapped.push(format!("{key}={}", wrap_command(&shell, command, placeholders)?));
    }
    Ok(wrapped)
}

/// Returns the words that start a shell in `sandbox`.
fn list_shell_words(sandbox: &Sandbox) -> io::Result<Vec<String>> {
    let shell = sandbox.build_command("/bin/sh")?;
    let tmpdir_assignment =
        sandbox.temp_directory().map(|directory| format!("TMPDIR={}", directory.display()));
    let words = [shell.get_program()].into_iter().chain(shell.get_args());
    let words = words.map(|word| word.to_string_lossy().into_owned());
    Ok(["env".to_owned()].into_iter().chain(tmpdir_assignment).chain(words).collect())
}

/// Returns a command line that runs `command` with `shell`. git replaces each `%` placeholder with
/// a quoted word, which is safe only outside other quotes, so they become arguments of the script.
fn wrap_command(shell: &[String], command: &str, placeholders: &str) -> io::Result<String> {
    let (mut script, mut arguments) = (String::new(), String::new());
    let (mut characters, mut argument_count) = (command.chars().peekable(), 0);
    while let Some(character) = characters.next() {
        let is_special = character == '%' && !placeholders.is_empty();
        match characters.next_if(|&next| is_special && (next == '%' || placeholders.contains(next)))
        {
            None | Some('%') => script.push(character),
            Some(name) => {
                argument_count += 1;
                script.extend(["\"${", &argument_count.to_string(), "}\""]);
                arguments.extend([' ', '%', name]);
            }
        }
    }
    let words = shell.iter().map(String::as_str).chain(["-c", &script, "sh"]);
    let line = shlex::try_join(words).map_err(io::Error::other)?;
    Ok(if placeholders.is_empty() { line } else { line.replace('%', "%%") + &arguments })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placeholders_stay_outside_the_quotes() {
        let wrap = |command, placeholders| {
            wrap_command(&["sandbox".into()], command, placeholders).unwrap()
        };
        assert_eq!(wrap("a %f | b 5%% %d", "f"), r#"sandbox -c 'a "${1}" | b 5%% %%d' sh %f"#);
        assert_eq!(wrap("m %A %O", "OAB"), r#"sandbox -c 'm "${1}" "${2}"' sh %A %O"#);
        assert_eq!(wrap("p %f %%", ""), "sandbox -c 'p %f %%' sh");
    }
}
