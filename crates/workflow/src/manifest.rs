//! The manifest in a workflow's directory: `workflow.toml`, or Yield's `skill.json`.

use std::path::{Path, PathBuf};

use midwatch_api::{Code, HumanDuration, Result};
use midwatch_config::TextFile;
use serde::Deserialize;

pub(crate) const NATIVE_MANIFEST: &str = "workflow.toml";
pub(crate) const SKILL_MANIFEST: &str = "skill.json";

/// A workflow's directory and its parsed manifest.
#[derive(Debug, Clone)]
pub struct Workflow {
    /// The absolute path of the directory that contains the manifest.
    pub directory: PathBuf,
    /// The name of `directory`.
    pub name: String,
    pub(crate) manifest: Manifest,
}

#[derive(Debug, Clone)]
pub(crate) enum Manifest {
    Native(NativeManifest),
    Skill(SkillManifest),
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct NativeManifest {
    pub run: Argv,
    pub description: Option<String>,
    /// Globs of the files in the digest.
    pub sources: Option<Vec<String>>,
    pub program_timeout: Option<HumanDuration>,
}

#[derive(Debug, Clone, Deserialize)]
pub(crate) struct SkillManifest {
    version: u32,
    pub yield_version: String,
    pub language: Language,
    pub run: Argv,
    pub skill_version: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Language {
    Python,
    Typescript,
    Go,
    Rust,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub(crate) struct Argv {
    pub program: String,
    pub arguments: Vec<String>,
}

impl TryFrom<Vec<String>> for Argv {
    type Error = &'static str;

    fn try_from(words: Vec<String>) -> Result<Self, Self::Error> {
        let mut words = words.into_iter();
        let program =
            words.next().filter(|word| !word.is_empty()).ok_or("`run` names no program")?;
        Ok(Self { program, arguments: words.collect() })
    }
}

impl Argv {
    /// Yields the program and then its arguments.
    pub fn words(&self) -> impl Iterator<Item = &String> {
        [&self.program].into_iter().chain(&self.arguments)
    }
}

impl Workflow {
    /// Loads the manifest in `directory`, which must be absolute, and lints the program's script.
    pub fn load(directory: &Path) -> Result<Self> {
        let read = |name| {
            let path = directory.join(name);
            path.exists().then(|| TextFile::read(&path, Code::InvalidWorkflow)).transpose()
        };
        let manifest = match (read(NATIVE_MANIFEST)?, read(SKILL_MANIFEST)?) {
            (Some(file), None) => Manifest::Native(file.parse_toml()?),
            (None, Some(file)) => Manifest::Skill(SkillManifest::parse(&file)?),
            (Some(_), Some(_)) => {
                let message = format!(
                    "{} has both {NATIVE_MANIFEST} and {SKILL_MANIFEST}",
                    directory.display()
                );
                return Err(Code::InvalidWorkflow
                    .with_message(message)
                    .hint("Remove one of them."));
            }
            (None, None) => {
                let message =
                    format!("{} has no {NATIVE_MANIFEST} or {SKILL_MANIFEST}", directory.display());
                let hint = "`midwatch workflow init` creates a workflow.";
                return Err(Code::InvalidWorkflow.with_message(message).hint(hint));
            }
        };
        let (Manifest::Native(NativeManifest { run, .. })
        | Manifest::Skill(SkillManifest { run, .. })) = &manifest;
        crate::script_lint::lint_script(directory, run)?;
        let name = directory.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { directory: directory.to_owned(), name, manifest })
    }

    /// Whether this is a native workflow rather than a Yield skill.
    pub fn is_native(&self) -> bool {
        matches!(self.manifest, Manifest::Native(_))
    }

    /// Returns the manifest's description. A skill has none.
    pub fn description(&self) -> Option<&str> {
        match &self.manifest {
            Manifest::Native(native) => native.description.as_deref(),
            Manifest::Skill(_) => None,
        }
    }
}

impl SkillManifest {
    fn parse(file: &TextFile) -> Result<Self> {
        let supported = Some(file.parse_json::<Self>()?).filter(|manifest| manifest.version == 1);
        supported.ok_or_else(|| file.error_at_line(1, "only version 1 of this file is known"))
    }
}
