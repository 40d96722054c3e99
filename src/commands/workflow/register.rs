//! `workflow register`: the `SKILL.md` through which coding agents find and drive a workflow.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use clap::Args;
use midwatch_api::{Code, Context, Result};
use midwatch_config::{FrontMatter, TextFile, UnclosedFrontMatter, find_checkout_root};
use midwatch_workflow::{Workflow, WorkflowPaths};
use serde::Deserialize;
use serde_json::json;

use super::report::quote_path;
use crate::exit::Exit;
use crate::ui::{self, Format};

/// The directories in which agents look for a repository's skills, each with the agents that use
/// it.
const SKILL_DIRECTORIES: [(&str, &str); 7] = [
    (".claude", "claude claude-code"),
    (".cursor", "cursor"),
    (
        ".agents",
        "codex amp antigravity cline gemini gemini-cli github-copilot opencode replit universal warp zed",
    ),
    (".factory", "droid"),
    (".kilocode", "kilo"),
    (".kiro", "kiro-cli"),
    (".qwen", "qwen-code"),
];
/// The agents whose skills directory is `.<agent name>`.
const AGENTS_WITH_OWN_DIRECTORY: &str =
    "augment continue crush devin goose junie openhands pi roo trae windsurf";
const DEFAULT_AGENTS: [&str; 3] = ["claude", "codex", "cursor"];

const MAX_NAME_LENGTH: usize = 64;
const MAX_DESCRIPTION_LENGTH: usize = 1024;

#[derive(Args)]
pub struct Register {
    /// The workflow's directory
    #[arg(id = "folder", value_name = "DIR")]
    directory: PathBuf,
    /// The agents to register it with, or auto for those that are found
    #[arg(long, short, value_name = "NAMES", value_delimiter = ',', default_values = DEFAULT_AGENTS)]
    agent: Vec<String>,
    /// The root of the repository [default: the one around the workflow, else this directory]
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
}

impl Register {
    pub fn run(self, format: Format) -> Result<Exit> {
        let workflow = Workflow::load(&WorkflowPaths::new(&self.directory, None)?.source)?;
        let repository = Some(find_checkout_root(&workflow.directory))
            .filter(|checkout| checkout.join(".git").exists());
        let root = self.root.as_deref().or(repository).unwrap_or(Path::new("."));
        let root = root.canonicalize().context(format_args!("use {}", root.display()))?;
        let source = workflow.directory.strip_prefix(&root).unwrap_or(&workflow.directory);
        let source =
            Some(source.to_string_lossy()).filter(|path| !path.is_empty()).unwrap_or(".".into());
        let text = render_adapter(&workflow, &source)?;

        let skill_directories = self.resolve_skill_directories(&root)?.into_iter();
        let paths: Vec<_> = skill_directories
            .map(|directory| {
                root.join(directory).join("skills").join(&workflow.name).join("SKILL.md")
            })
            .collect();
        // Also replace an adapter that Yield generated for the same source, so that a skill can
        // switch engines.
        let is_replaceable = |path: &&PathBuf| {
            let has_marker = |existing_text: String| {
                ["midwatch", "yskill"]
                    .iter()
                    .any(|generator| existing_text.contains(&format_marker(generator, &source)))
            };
            !path.exists() || fs::read_to_string(path).is_ok_and(has_marker)
        };
        if let Some(other) = paths.iter().find(|path| !is_replaceable(path)) {
            let error = Code::Forbidden
                .with_message(format!("{} was not made for this workflow", other.display()));
            return Err(error.hint("Move it away, or rename the workflow. Nothing was written."));
        }
        for path in &paths {
            let parent_result = path.parent().map_or(Ok(()), fs::create_dir_all);
            parent_result
                .and_then(|()| fs::write(path, &text))
                .context(format_args!("write {}", path.display()))?;
        }
        format.print_result(&paths, |paths| {
            let line = |path: &PathBuf| {
                ui::escape_single_line(&format!(
                    "wrote {}",
                    path.strip_prefix(&root).unwrap_or(path).display()
                ))
            };
            paths.iter().map(line).collect::<Vec<_>>().join("\n")
        })?;
        Ok(Exit::Done)
    }

    fn resolve_skill_directories(&self, root: &Path) -> Result<BTreeSet<String>> {
        let mut directories = BTreeSet::new();
        for agent in self.agent.iter().map(|agent| agent.trim().to_lowercase()) {
            if agent == "auto" {
                let found = DEFAULT_AGENTS.iter().filter_map(|agent| {
                    find_skill_directory(agent).filter(|directory| {
                        root.join(directory).exists() || which::which(agent).is_ok()
                    })
                });
                directories.extend(found);
                continue;
            }
            directories.insert(find_skill_directory(&agent).ok_or_else(|| {
                let known: Vec<_> = SKILL_DIRECTORIES
                    .iter()
                    .map(|entry| entry.1)
                    .chain([AGENTS_WITH_OWN_DIRECTORY])
                    .collect();
                let hint = format!("These are known: {}.", known.join(" ").replace(' ', ", "));
                Code::UnknownAgent
                    .with_message(format!("the skills directory of agent `{agent}` is not known"))
                    .hint(hint)
            })?);
        }
        if directories.is_empty() {
            return Err(Code::UnknownAgent
                .with_message("no agent was found")
                .hint("Name some with --agent."));
        }
        Ok(directories)
    }
}

fn find_skill_directory(agent: &str) -> Option<String> {
    let contains_agent = |agents: &str| agents.split(' ').any(|name| name == agent);
    let listed = SKILL_DIRECTORIES
        .iter()
        .find(|entry| contains_agent(entry.1))
        .map(|entry| entry.0.to_owned());
    listed.or(contains_agent(AGENTS_WITH_OWN_DIRECTORY).then(|| format!(".{agent}")))
}

fn format_marker(generator: &str, source: &str) -> String {
    format!("<!-- generated-by: {generator}; source: {source};")
}

fn render_adapter(workflow: &Workflow, source: &str) -> Result<String> {
    let name = &workflow.name;
    let is_word = |word: &str| {
        !word.is_empty() && word.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9'))
    };
    if name.len() > MAX_NAME_LENGTH || !name.split('-').all(is_word) {
        let message = format!(
            "invalid skill name `{name}`: expected up to {MAX_NAME_LENGTH} lower-case letters, digits and hyphens"
        );
        return Err(Code::InvalidWorkflow
            .with_message(message)
            .hint("Rename the workflow's directory."));
    }
    let description = load_description(workflow)?
        .filter(|text| (1..=MAX_DESCRIPTION_LENGTH).contains(&text.trim().chars().count()));
    let description = description.ok_or_else(|| {
        let message = format!(
            "agents choose a skill by its description, of 1 to {MAX_DESCRIPTION_LENGTH} characters"
        );
        Code::InvalidWorkflow
            .with_message(message)
            .hint("Set `description` in workflow.toml, or in the front matter of SKILL.md.")
    })?;
    Ok(format!(
        include_str!("adapter.md"),
        name = json!(name),
        description = json!(description.trim()),
        marker = format_args!(
            "{} version: {} -->",
            format_marker("midwatch", source),
            midwatch_api::VERSION
        ),
        source = quote_path(source),
    ))
}

fn load_description(workflow: &Workflow) -> Result<Option<String>> {
    #[derive(Deserialize)]
    struct Fields {
        description: Option<String>,
    }
    let path = workflow.directory.join("SKILL.md");
    if workflow.description().is_some() || !path.exists() {
        return Ok(workflow.description().map(str::to_owned));
    }
    let file = TextFile::read(&path, Code::InvalidWorkflow)?;
    let front_matter =
        FrontMatter::split(&file.text, "description").map_err(|UnclosedFrontMatter(line)| {
            file.error_at_line(line, UnclosedFrontMatter::CAUSE)
        })?;
    let fields = serde_saphyr::from_str::<Option<Fields>>(&front_matter.yaml);
    Ok(fields.map_err(|cause| file.error_at_line(1, cause))?.and_then(|fields| fields.description))
}
