//! The digest of a workflow's source.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobSetBuilder};
use midwatch_api::{Code, InputContext, Result};
use sha2::{Digest, Sha256};

use crate::Workflow;
use crate::manifest::{Language, Manifest, NATIVE_MANIFEST, NativeManifest, SKILL_MANIFEST};
use crate::protocol::finalize_digest;

pub(crate) const NATIVE_PROFILE: &str = "midwatch.workflow-source.v1";
pub(crate) const SKILL_PROFILE: &str = "yield.skill-source.v1";

/// Limits the cost of checking the metadata of each source file after every command.
const MAX_SOURCES: usize = 10_000;
/// Directories that tools generate. They are excluded even if git does not ignore them.
const EXCLUDED_DIRECTORIES: [&str; 4] = [".git", ".yield", "__pycache__", "node_modules"];

/// The files that Yield hashes, by base name. A pattern has one `*` at most.
struct SkillFiles {
    patterns: &'static str,
    skipped_directories: &'static str,
}

impl SkillFiles {
    fn for_profile(language: Language, profile: &str) -> Self {
        if profile.is_empty() {
            let patterns =
                "*.go *.ts *.js *.mjs *.py go.mod package.json pyproject.toml requirements.txt";
            return Self { patterns, skipped_directories: "fixtures" };
        }
        let patterns = match language {
            Language::Python => {
                "*.py requirements*.txt pyproject.toml uv.lock poetry.lock Pipfile Pipfile.lock"
            }
            Language::Typescript => {
                "*.ts *.tsx *.js *.jsx *.mjs *.cjs package.json package-lock.json \
                 npm-shrinkwrap.json pnpm-lock.yaml yarn.lock deno.json deno.lock"
            }
            Language::Go => "*.go go.mod go.sum go.work go.work.sum",
            Language::Rust => "*.rs Cargo.toml Cargo.lock",
        };
        Self {
            patterns,
            skipped_directories: "fixtures node_modules target dist build venv __pycache__",
        }
    }

    fn matches_name(&self, name: &str) -> bool {
        let is_match = |pattern: &str| match pattern.split_once('*') {
            Some((start, end)) => name.starts_with(start) && name.ends_with(end),
            None => name == pattern,
        };
        self.patterns.split(' ').chain(["SKILL.md", SKILL_MANIFEST]).any(is_match)
    }

    fn collect(
        &self,
        root: &Path,
        relative_path: &Path,
        found: &mut Vec<PathBuf>,
    ) -> io::Result<()> {
        for entry in fs::read_dir(root.join(relative_path))? {
            let entry = entry?;
            let (name, path) = (entry.file_name(), relative_path.join(entry.file_name()));
            let name = name.to_string_lossy();
            if !entry.file_type()?.is_dir() {
                found.extend(self.matches_name(&name).then_some(path));
            } else if !name.starts_with('.')
                && !self.skipped_directories.split(' ').any(|skipped| skipped == name)
            {
                self.collect(root, &path, found)?;
            }
        }
        Ok(())
    }
}

/// A file's path, inode, size and ctime, which detect a change without reading the file.
type FileFingerprint = (PathBuf, u64, u64, i64, i64);

/// Hashes a workflow's source, and caches the digest until a file changes.
#[derive(Debug, Default)]
pub(crate) struct SourceHasher {
    cached: Option<(Vec<FileFingerprint>, String)>,
}

impl SourceHasher {
    /// A native workflow's digest covers the `listed` files, and a skill's those of its `profile`.
    pub fn digest(
        &mut self,
        workflow: &Workflow,
        profile: &str,
        listed: &[PathBuf],
    ) -> Result<&str> {
        let root = &workflow.directory;
        let action = || format!("read the source in {}", root.display());
        let mut files = listed.to_vec();
        if let Manifest::Skill(skill) = &workflow.manifest {
            let set = SkillFiles::for_profile(skill.language, profile);
            set.collect(root, Path::new(""), &mut files).input_context(action())?;
        }
        files.sort_by(|left, right| left.as_os_str().cmp(right.as_os_str()));
        let fingerprint = |path: PathBuf| {
            let file = fs::metadata(root.join(&path)).ok().filter(fs::Metadata::is_file)?;
            Some((path, file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
        };
        let fingerprints: Vec<_> = files.into_iter().filter_map(fingerprint).collect();
        let cached = match self.cached.take() {
            Some(cached) if cached.0 == fingerprints => cached,
            _ => hash_files(root, &fingerprints)
                .map(|digest| (fingerprints, digest))
                .input_context(action())?,
        };
        Ok(&self.cached.insert(cached).1)
    }
}

fn hash_files(root: &Path, files: &[FileFingerprint]) -> io::Result<String> {
    let mut hasher = Sha256::new();
    for (path, _, size, ..) in files {
        hasher.update(path.as_os_str().as_bytes());
        hasher.update(format!("\0{size}\0"));
        let mut file = BufReader::new(File::open(root.join(path))?);
        while let chunk @ [_, ..] = file.fill_buf()? {
            hasher.update(chunk);
            let length = chunk.len();
            file.consume(length);
        }
    }
    Ok(finalize_digest(hasher))
}

/// Lists the files that a native workflow's digest must cover. The list is empty for a skill.
pub(crate) fn list_source_files(workflow: &Workflow, runs: &Path) -> Result<Vec<PathBuf>> {
    let Manifest::Native(NativeManifest { run, sources, .. }) = &workflow.manifest else {
        return Ok(Vec::new());
    };
    let invalid = |cause: &dyn std::fmt::Display| {
        Code::InvalidWorkflow.with_message(format!(
            "{}: {cause}",
            workflow.directory.join(NATIVE_MANIFEST).display()
        ))
    };
    let mut globs = GlobSetBuilder::new();
    for source in sources.iter().flatten() {
        let source = source.trim_start_matches("./").trim_end_matches('/');
        globs.add(
            GlobBuilder::new(source)
                .literal_separator(true)
                .build()
                .map_err(|error| invalid(&error))?,
        );
    }
    let globs = globs.build().map_err(|error| invalid(&error))?;

    let (root, runs) = (&workflow.directory, runs.to_owned());
    let mut walk = midwatch_protect::create_gitignore_walker(root);
    walk.standard_filters(sources.is_none()).hidden(false).ignore(false);
    walk.filter_entry(move |entry| {
        !EXCLUDED_DIRECTORIES.map(OsStr::new).contains(&entry.file_name()) && entry.path() != runs
    });
    let paths = walk.build().flatten().filter(|entry| entry.path().is_file());
    let paths = paths
        .filter_map(|entry| Some(PathBuf::from(entry.path().strip_prefix(root).ok()?.to_str()?)));
    let is_included = |path: &PathBuf| {
        sources.is_none() || path.ancestors().any(|ancestor| globs.is_match(ancestor))
    };
    let mut files: Vec<_> = paths.filter(is_included).take(MAX_SOURCES + 1).collect();
    if files.len() > MAX_SOURCES {
        let error = invalid(&format_args!("the workflow has over {MAX_SOURCES} source files"));
        return Err(error.hint("Name the ones that it consists of in `sources`."));
    }
    // Always include the program and the manifest, regardless of the globs and git's ignore rules.
    let named = run
        .words()
        .map(|word| word.trim_start_matches("./"))
        .chain([NATIVE_MANIFEST])
        .map(PathBuf::from);
    files.extend(named.filter(|path| path.is_relative() && root.join(path).is_file()));
    files.sort();
    files.dedup();
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn skill_digest_matches_yield() {
        let directory = tempfile::tempdir().unwrap();
        let mut source = SourceHasher::default();
        let mut digest_with = |files: &[(&str, &str)]| {
            for (name, text) in files {
                let path = directory.path().join(name);
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, text).unwrap();
            }
            let workflow = Workflow::load(directory.path()).unwrap();
            source.digest(&workflow, SKILL_PROFILE, &[]).unwrap().to_owned()
        };
        let manifest = r#"{"version":1,"yield_version":"0.6.0","language":"python","run":["python","main.py"]}"#;
        assert_eq!(
            digest_with(&[("skill.json", manifest), ("main.py", "pass\n")]),
            "sha256:45a4d6063edd914692a54bdf25accb4bea3e9cef91add2d0a39fd5884a1ee1d1"
        );
        let more =
            [("lib.py", "y=2\n"), ("lib/a.py", "x=1\n"), ("run.sh", ""), ("fixtures/f.py", "")];
        assert_eq!(
            digest_with(&more),
            "sha256:3293b9418accea5a156be89c040b854f3ea3f4256cb51f58d823c72ba46cbb46"
        );
    }
}
