//! The permission policy: what an agent may do without the user's approval.

mod read_commands;
mod words;

use std::path::{Component, Path, PathBuf};

use midwatch_api::lineage::Lineage;
use midwatch_api::permission::{Action, Permissions, ToolKind, Verdict};
use midwatch_api::session::SessionSpec;

use self::read_commands::ReadCommand;
use crate::pattern;

/// Names of files and directories, at any depth, whose content can run commands or grant
/// permissions.
const SENSITIVE_NAMES: [&str; 10] = [
    ".git",
    ".midwatch",
    ".claude",
    ".claude.json",
    ".mcp.json",
    ".codex",
    ".gemini",
    ".opencode",
    "opencode.json",
    "opencode.jsonc",
];

/// The file by which git recognizes a bare repository, whose config can run commands.
const BARE_REPOSITORY_MARKER: &str = "HEAD";

/// The name of the rule that allows a command which only reads.
const READ_RULE: &str = "it only reads";

/// The inputs of the permission policy for one turn.
pub struct Policy<'a> {
    /// The session's immutable settings.
    pub spec: &'a SessionSpec,
    /// The turn's permission level, which may be lower than the session's.
    pub level: Permissions,
    /// Whether the turn may only read the session's directory.
    pub is_read_only: bool,
    /// The turn's check, which the agent may always run.
    pub verify: Option<&'a str>,
    /// The allowed command patterns from the user's config.
    pub saved_patterns: &'a [String],
    /// Midwatch's home, which may be inside the session's working directory.
    pub home: &'a Path,
}

/// A verdict, and the name of the rule that produced it.
pub type PolicyDecision = (Verdict, String);

/// The facts about files that a decision depends on. All paths are absolute.
pub trait FileSystem {
    /// Returns `path` with its symlinks resolved, whether or not it exists.
    fn resolve_path(&self, path: &Path) -> Option<PathBuf>;
    /// Returns whether `path` exists.
    fn has_path(&self, path: &Path) -> bool;
}

impl Policy<'_> {
    /// Decides `action`, or returns `None` if the user must decide.
    pub fn evaluate_action(
        &self,
        action: &Action,
        files: &impl FileSystem,
    ) -> Option<PolicyDecision> {
        let level = self.level;
        let absolute_paths = || action.paths.iter().map(|path| self.spec.directory.join(path));
        let resolved: Option<Vec<_>> =
            absolute_paths().map(|path| files.resolve_path(&path)).collect();
        let contained_paths =
            resolved.filter(|paths| paths.iter().all(|path| self.is_in_working_directory(path)));

        let is_coordinator = self.spec.lineage.as_ref().is_some_and(Lineage::is_coordinator);
        let is_read = |command: &str| {
            level >= Permissions::ApproveReads
                && contained_paths.as_ref().is_some_and(|directories| {
                    self.is_contained_read_command(command, directories, files)
                })
        };
        let command = action.command.as_deref().filter(|_| action.kind == ToolKind::Run);
        let is_contained_read = action.kind == ToolKind::Read && contained_paths.is_some()
            || command
                .is_some_and(|command| self.to_command_policy().is_read_only(command, is_read));
        let rule = match (action.kind, &contained_paths) {
            // A coordinator runs in the user's own checkout, so it may only read.
            _ if is_coordinator && !is_contained_read => {
                return Some((Verdict::Deny, "a coordinator only reads its workspace".into()));
            }
            _ if self.is_read_only && !is_contained_read => {
                return Some((Verdict::Deny, "the turn is read-only".into()));
            }
            _ if level == Permissions::ApproveAll => Some(level.to_string()),
            _ if level == Permissions::Auto && self.spec.confined => Some(level.to_string()),
            (ToolKind::Run, Some(_)) => {
                command.and_then(|command| self.to_command_policy().find_rule(command, is_read))
            }
            (ToolKind::Read, Some(paths)) if !paths.is_empty() => {
                (level >= Permissions::ApproveReads).then(|| level.to_string())
            }
            (ToolKind::Edit, Some(paths)) if !paths.is_empty() => {
                let is_sensitive = absolute_paths()
                    .chain(paths.iter().cloned())
                    .any(|path| self.is_sensitive_path(&path));
                (level >= Permissions::ApproveEdits && !is_sensitive).then(|| level.to_string())
            }
            _ => None,
        };
        let denial = (level == Permissions::DenyAll).then(|| (Verdict::Deny, level.to_string()));
        rule.map(|rule| (Verdict::Allow, rule)).or(denial)
    }

    /// Returns whether the simple command `command` only reads inside the working directory. It
    /// runs in one of `directories` or, if there is none, in the working directory.
    fn is_contained_read_command(
        &self,
        command: &str,
        directories: &[PathBuf],
        files: &impl FileSystem,
    ) -> bool {
        let Some(ReadCommand { paths, is_git }) = ReadCommand::parse(command) else { return false };
        let is_contained = |path: PathBuf| {
            // A recursive search of a directory that contains the home would read the home.
            files.resolve_path(&path).is_some_and(|path| {
                self.is_in_working_directory(&path) && (is_git || !self.home.starts_with(&path))
            })
        };
        let is_read_in = |directory: &PathBuf| {
            let mut searched =
                directory.ancestors().take_while(|path| !files.has_path(&path.join(".git")));
            let finds_bare_repository =
                is_git && searched.any(|path| files.has_path(&path.join(BARE_REPOSITORY_MARKER)));
            !finds_bare_repository
                && is_contained(directory.clone())
                && paths.iter().all(|path| is_contained(directory.join(path)))
        };
        directories.iter().all(is_read_in)
            && (!directories.is_empty() || is_read_in(&self.spec.directory))
    }

    fn is_in_working_directory(&self, path: &Path) -> bool {
        let directory = &self.spec.directory;
        path.starts_with(directory)
            && (!path.starts_with(self.home) || directory.starts_with(self.home))
    }

    fn is_sensitive_path(&self, path: &Path) -> bool {
        // Some file systems ignore case.
        let is_sensitive = |component: Component<'_>| {
            SENSITIVE_NAMES.iter().any(|name| component.as_os_str().eq_ignore_ascii_case(name))
        };
        path.file_name().is_some_and(|name| name.eq_ignore_ascii_case(BARE_REPOSITORY_MARKER))
            || path
                .strip_prefix(&self.spec.directory)
                .unwrap_or(path)
                .components()
                .any(is_sensitive)
    }

    fn to_command_policy(&self) -> CommandPolicy<'_> {
        let Self {
            spec: SessionSpec { allow, directory, .. },
            level,
            verify,
            saved_patterns: saved,
            ..
        } = self;
        CommandPolicy {
            permissions: *level,
            allow,
            saved_patterns: saved,
            verify: *verify,
            directory,
        }
    }
}

/// The part of the permission policy that applies to shell commands.
pub struct CommandPolicy<'a> {
    /// The permission level.
    pub permissions: Permissions,
    /// The allowed command patterns from the command line.
    pub allow: &'a [String],
    /// The allowed command patterns from the user's config.
    pub saved_patterns: &'a [String],
    /// The turn's check, which is always allowed.
    pub verify: Option<&'a str>,
    /// The working directory.
    pub directory: &'a Path,
}

impl CommandPolicy<'_> {
    /// Returns the allowed command patterns that apply at this permission level.
    pub fn list_patterns(&self) -> impl Iterator<Item = &String> {
        // Under `deny-all`, only the patterns from the same command line apply.
        let saved =
            if self.permissions == Permissions::DenyAll { &[] } else { self.saved_patterns };
        self.allow.iter().chain(saved)
    }

    /// Returns the check or the patterns that allow `command`, or `None` if it needs approval.
    pub fn find_allow_rule(&self, command: &str) -> Option<String> {
        self.find_rule(command, |_| false)
    }

    /// Returns whether `is_read` holds for each simple command of `command`.
    fn is_read_only(&self, command: &str, is_read: impl Fn(&str) -> bool) -> bool {
        self.split_commands(command).is_some_and(|simple_commands| {
            !simple_commands.is_empty() && simple_commands.iter().all(|command| is_read(command))
        })
    }

    /// Like [`find_allow_rule`](Self::find_allow_rule), but also allows each simple command for
    /// which `is_read` holds.
    fn find_rule(&self, command: &str, is_read: impl Fn(&str) -> bool) -> Option<String> {
        let patterns = || self.list_patterns();

        let exact = pattern::escape_command(command);
        if self.verify.is_some_and(|verify| verify.trim() == command.trim()) {
            return Some("the check".into());
        } else if patterns().any(|pattern| [&*exact, command.trim()].contains(&pattern.trim())) {
            return Some(exact);
        }

        let simple_commands = self.split_commands(command)?;
        // After a change of directory, `is_read` would resolve paths in the wrong one.
        let changes_directory = simple_commands
            .iter()
            .any(|command| matches!(command.split(' ').next(), Some("cd" | "pushd" | "popd")));
        // A compound check must appear with the same operators; other operators make it a different
        // command.
        let strip_whitespace = |text: &str| text.split_whitespace().collect::<String>();
        let is_within =
            |verify: &&str| strip_whitespace(command).contains(&strip_whitespace(verify));
        let check = self.verify.and_then(|verify| {
            pattern::split_commands(verify)
                .filter(|simple_commands| simple_commands.len() == 1 || is_within(&verify))
        });
        let check = check.unwrap_or_default();
        let (mut rest, mut rules) = (&simple_commands[..], Vec::new());
        while let Some((simple_command, after)) = rest.split_first() {
            if let Some(after) = rest.strip_prefix(&check[..]).filter(|_| !check.is_empty()) {
                rules.push("the check");
                rest = after;
            } else {
                let matching =
                    patterns().find(|pattern| pattern::matches_command(pattern, simple_command));
                let find_read_rule =
                    || (!changes_directory && is_read(simple_command)).then_some(READ_RULE);
                rules.push(matching.map(String::as_str).or_else(find_read_rule)?);
                rest = after;
            }
        }
        rules.dedup();
        (!rules.is_empty()).then(|| rules.join(", "))
    }

    /// Returns the simple commands of `command`, without a leading `cd` to the working directory.
    fn split_commands(&self, command: &str) -> Option<Vec<String>> {
        let mut simple_commands = pattern::split_commands(command)?;
        if simple_commands.len() > 1 && self.is_cd_to_working_directory(&simple_commands[0]) {
            simple_commands.remove(0);
        }
        Some(simple_commands)
    }

    /// Whether `command` is a `cd` to the working directory, which agents often prepend.
    fn is_cd_to_working_directory(&self, command: &str) -> bool {
        let words = shlex::split(command).unwrap_or_default();
        matches!(&words[..], [cd, target] if cd == "cd" && Path::new(target) == self.directory)
    }
}

#[cfg(test)]
mod tests {
    use Permissions::{ApproveAll, ApproveEdits, ApproveReads, DenyAll};
    use ToolKind::{Edit, Fetch, Read, Run};

    use super::*;

    const ALLOW: Option<Verdict> = Some(Verdict::Allow);
    const DENY: Option<Verdict> = Some(Verdict::Deny);
    const ASK: Option<Verdict> = None;

    struct MockFiles;

    impl FileSystem for MockFiles {
        fn resolve_path(&self, path: &Path) -> Option<PathBuf> {
            match path.to_str()? {
                "/app/out" | "/app/src/link" => Some("/etc/passwd".into()),
                "/app/hook" => Some("/app/.git/hooks/pre-push".into()),
                "/app/.claude/settings.json" => Some("/app/shared.json".into()),
                "/app/dangling" => None,
                _ => Some(path.into()),
            }
        }

        fn has_path(&self, path: &Path) -> bool {
            matches!(path.to_str(), Some("/app/.git" | "/app/bare/HEAD"))
        }
    }

    fn get_verdict(level: Permissions, action: &Action) -> Option<Verdict> {
        get_verdict_with(level, action, "/app/home", false)
    }

    fn get_verdict_with(
        level: Permissions,
        action: &Action,
        home: &str,
        is_read_only: bool,
    ) -> Option<Verdict> {
        let spec = SessionSpec { allow: vec!["cargo test *".into()], ..crate::tests::build_spec() };
        let saved = &["tail *".into(), "echo $HOME".into(), r"printf 'a\n' > f".into()];
        let verify = Some("cd web && make test");
        let policy = Policy {
            spec: &spec,
            level,
            is_read_only,
            verify,
            saved_patterns: saved,
            home: Path::new(home),
        };
        policy.evaluate_action(action, &MockFiles).map(|(verdict, _)| verdict)
    }

    #[test]
    fn file_access_verdict_depends_on_level_and_path() {
        for (level, kind, paths, expected) in [
            (DenyAll, Read, "a", DENY),
            (DenyAll, Edit, "a", DENY),
            (ApproveReads, Read, "a .git/config", ALLOW),
            (ApproveReads, Edit, "a", ASK),
            (ApproveEdits, Edit, "a /app/src/b .gitignore", ALLOW),
            (ApproveEdits, Edit, "a /apple/b", ASK),
            (ApproveEdits, Edit, "", ASK),
            (ApproveEdits, Read, "out", ASK),
            (ApproveEdits, Read, "home/daemon.key", ASK),
            (ApproveEdits, Edit, "dangling", ASK),
            (ApproveEdits, Edit, "hook", ASK),
            (ApproveEdits, Edit, ".claude/settings.json", ASK),
            (ApproveEdits, Edit, "sub/.GIT/config", ASK),
            (ApproveEdits, Edit, "bare/HEAD", ASK),
            (ApproveEdits, Fetch, "a", ASK),
            (ApproveAll, Edit, "out", ALLOW),
        ] {
            let paths = paths.split_whitespace().map(PathBuf::from).collect();
            let action = Action { kind, paths, ..Action::default() };
            assert_eq!(get_verdict(level, &action), expected, "{level}: {action}");
        }
    }

    #[test]
    fn command_that_only_reads_inside_the_directory_is_a_read() {
        let create_action = |directory: &str, command: &str| {
            let paths = directory.split_whitespace().map(PathBuf::from).collect();
            Action { kind: Run, command: Some(command.into()), paths, ..Action::default() }
        };
        for (level, directory, command, expected) in [
            (ApproveReads, "", "cd /app && git status && git log -3 2>&1 | head -1", ALLOW),
            (ApproveReads, "", "cargo test | grep -c FAILED", ALLOW),
            (ApproveReads, "", "cat link", ALLOW),
            (ApproveReads, "src", "cat link", ASK),
            (ApproveReads, "", "cat out", ASK),
            (ApproveReads, "/etc", "ls", ASK),
            (ApproveReads, "", "ls; touch a", ASK),
            (ApproveReads, "", "ls > a", ASK),
            (ApproveReads, "", "cd web && make test; cat link", ASK),
            (ApproveReads, "src", "git status", ALLOW),
            (ApproveReads, "bare/objects", "git status", ASK),
            (DenyAll, "", "ls", DENY),
        ] {
            let action = create_action(directory, command);
            assert_eq!(get_verdict_with(level, &action, "/home", false), expected, "{action}");
        }
        for (command, expected) in [("git diff", ALLOW), ("git diff; cargo test", DENY)] {
            let action = create_action("", command);
            assert_eq!(
                get_verdict_with(ApproveReads, &action, "/home", true),
                expected,
                "{action}"
            );
        }
        assert_eq!(get_verdict(ApproveReads, &create_action("", "grep -r key")), ASK);
    }

    #[test]
    fn compound_command_is_allowed_only_if_every_simple_command_is() {
        for (level, command, expected) in [
            (ApproveEdits, "cargo test --all 2>&1 | tail -5", ALLOW),
            (ApproveEdits, "cd '/app' && cargo test", ALLOW),
            (ApproveEdits, "cd /etc && cargo test", ASK),
            (ApproveEdits, "cargo test; rm -rf .", ASK),
            (ApproveEdits, "cargo test $(rm -rf .)", ASK),
            (ApproveEdits, "cargo test > src/lib.rs", ASK),
            (ApproveEdits, "cd web && make test | tail", ALLOW),
            (ApproveEdits, "cd web; make test", ASK),
            (ApproveEdits, "make test", ASK),
            (ApproveEdits, r"printf 'a\n' > f", ALLOW),
            (ApproveEdits, "echo $HOME", ALLOW),
            (ApproveEdits, "", ASK),
            (DenyAll, "cd web && make test", ALLOW),
            (DenyAll, "cargo test", ALLOW),
            (DenyAll, "tail a", DENY),
        ] {
            let action = Action { kind: Run, command: Some(command.into()), ..Action::default() };
            assert_eq!(get_verdict(level, &action), expected, "{level}: {command}");
        }
        let command = Some("cargo test".into());
        let outside_action =
            Action { kind: Run, command, paths: vec!["/etc".into()], ..Action::default() };
        assert_eq!(get_verdict(ApproveEdits, &outside_action), ASK);
    }
}
