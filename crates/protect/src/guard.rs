//! `--protect`: detects, by content digest, changes that a turn or a check makes to protected
//! files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use midwatch_api::Result;
use midwatch_api::event::{Baseline, Violation, Violations};
use sha2::{Digest, Sha256};

use super::{ProtectedGlob, list_tracked_files, list_unignored_files};

/// The expected digests of the protected files in one directory.
#[derive(Debug, Clone)]
pub struct ProtectionGuard {
    directory: PathBuf,
    globs: Vec<ProtectedGlob>,
    /// The digest that each file must have, or `None` if it must not exist.
    expected: BTreeMap<String, Option<String>>,
    /// The digests of the files that the check created, which the check may change.
    created_by_check: BTreeMap<String, Option<String>>,
    /// The globs that matched no file when the guard was created.
    pub unmatched_globs: Vec<String>,
}

impl ProtectionGuard {
    /// Records the current digests of the files that match `globs`. A file in `earlier_violations`
    /// that has not changed since keeps its earlier expected digest.
    pub fn new(
        directory: PathBuf,
        globs: &[String],
        earlier_violations: Violations,
    ) -> Result<Self> {
        let compiled_globs = ProtectedGlob::compile_all(&directory, globs)?;
        let (expected, by_check, unmatched) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
        let mut guard = Self {
            directory,
            globs: compiled_globs,
            expected,
            created_by_check: by_check,
            unmatched_globs: unmatched,
        };

        // A file that a glob names literally, or that git tracks, is protected even if git ignores
        // it.
        let literal_paths = guard.globs.iter().map(|pattern| pattern.glob.clone());
        let tracked = list_tracked_files(&guard.directory)
            .into_iter()
            .filter(|path| guard.is_protected(path));
        let known =
            literal_paths.chain(tracked).filter(|path| guard.directory.join(path).is_file());
        let paths: BTreeSet<_> = guard.list_matching_files().chain(known).collect();
        guard.expected =
            paths.into_iter().map(|path| (path.clone(), guard.get_current_digest(&path))).collect();
        for (path, Violation { expected, found }) in earlier_violations {
            if guard.is_protected(&path) && guard.get_current_digest(&path) == found {
                guard.expected.insert(path, expected);
            }
        }

        let is_unmatched =
            |pattern: &ProtectedGlob| !guard.expected.keys().any(|path| pattern.is_match(path));
        let unmatched_pairs =
            globs.iter().zip(&guard.globs).filter(|(_, pattern)| is_unmatched(pattern));
        guard.unmatched_globs = unmatched_pairs.map(|(glob, _)| glob.clone()).collect();
        Ok(guard)
    }

    /// Returns the expected digests. The baseline of an `interrupted` turn, whose worker died,
    /// overrides the current digests, because that turn's changes were never checked.
    pub fn establish_baseline(
        &mut self,
        interrupted: Option<&Baseline>,
        globs: &[String],
    ) -> Baseline {
        if let Some(earlier) = interrupted {
            let mut files = earlier.files.clone();
            files.retain(|path, _| self.is_protected(path));
            let earlier_globs =
                ProtectedGlob::compile_all(&self.directory, &earlier.globs).unwrap_or_default();
            self.expected
                .retain(|path, _| !earlier_globs.iter().any(|pattern| pattern.is_match(path)));
            self.expected.append(&mut files);
        }
        Baseline { globs: globs.to_vec(), files: self.expected.clone() }
    }

    /// Returns the expected digests of the files that a glob names literally and that git ignores.
    pub fn get_ignored_files_baseline(&self) -> Baseline {
        let (mut files, unignored) =
            (self.expected.clone(), self.list_matching_files().collect::<BTreeSet<_>>());
        files.retain(|path, _| {
            !unignored.contains(path) && self.globs.iter().any(|pattern| pattern.glob == *path)
        });
        Baseline { globs: files.keys().cloned().collect(), files }
    }

    /// Returns the protected files that were added, changed or removed.
    pub fn find_violations(&self) -> Violations {
        let is_check_output = |path: &String| {
            self.created_by_check
                .get(path)
                .is_some_and(|digest| *digest == self.get_current_digest(path))
        };
        let is_new = |path: &String| !self.expected.contains_key(path) && !is_check_output(path);
        let added = self.list_matching_files().filter(is_new);
        let known = self.expected.iter().map(|(path, digest)| (path.clone(), digest.clone()));
        let to_violation = |(path, expected): (String, Option<String>)| {
            let found = self.get_current_digest(&path);
            (found != expected).then_some((path, Violation { expected, found }))
        };
        known.chain(added.map(|path| (path, None))).filter_map(to_violation).collect()
    }

    /// Returns the paths of [`find_violations`](Self::find_violations).
    pub fn find_violated_paths(&mut self) -> Vec<String> {
        self.find_violations().into_keys().collect()
    }

    /// Moves the files that the check created, and that have changed since, to `backup_directory`,
    /// so that the check regenerates them. The agent may simply have run the same command. Returns
    /// their paths.
    pub fn move_to_backup(&self, backup_directory: &Path) -> Vec<String> {
        let move_file = |path: &String| {
            let (from, to) = (self.directory.join(path), backup_directory.join(path));
            to.parent().map_or(Ok(()), fs::create_dir_all)?;
            // Copy a symlink itself: its target may be a file that its creator is not allowed to
            // read.
            match fs::read_link(&from) {
                Ok(target) => symlink(target, to)?,
                Err(_) => drop(fs::copy(&from, to)?),
            }
            fs::remove_file(from)
        };
        if self.created_by_check.is_empty() {
            return Vec::new();
        }

        let changed = self
            .find_violations()
            .into_keys()
            .filter(|path| self.created_by_check.contains_key(path));
        changed.filter(|path| move_file(path).is_ok()).collect()
    }

    /// Like [`find_violated_paths`](Self::find_violated_paths), for use after a check. New files,
    /// such as caches, are recorded as the check's output and not reported.
    pub fn find_paths_violated_by_check(&mut self) -> Vec<String> {
        let (added, changed): (Violations, Violations) = self
            .find_violations()
            .into_iter()
            .partition(|(_, violation)| violation.expected.is_none());
        self.created_by_check
            .extend(added.into_iter().map(|(path, violation)| (path, violation.found)));
        changed.into_keys().collect()
    }

    fn is_protected(&self, path: &str) -> bool {
        self.globs.iter().any(|pattern| pattern.is_match(path))
    }

    fn list_matching_files(&self) -> impl Iterator<Item = String> {
        list_unignored_files(&self.directory)
            .map(|(path, _)| path)
            .filter(|path| self.is_protected(path))
    }

    fn get_current_digest(&self, path: &str) -> Option<String> {
        match compute_digest(&self.directory.join(path)) {
            Ok(digest) => Some(digest),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => Some(error.kind().to_string()),
        }
    }
}

/// Hashes the content of `path` and, for a symlink, also the target's path.
fn compute_digest(path: &Path) -> io::Result<String> {
    let mut hasher = Sha256::new();
    if path.symlink_metadata()?.is_symlink() {
        hasher.update(fs::read_link(path)?.as_os_str().as_bytes());
    }
    if path.is_file() {
        let (mut file, mut buffer) = (File::open(path)?, [0; 16 * 1024]);
        while let length @ 1.. = file.read(&mut buffer)? {
            hasher.update(&buffer[..length]);
        }
    }
    Ok(hex::encode(hasher.finalize()))
}
