//! `workflow init`.

use std::fs;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use midwatch_api::{Code, Context, Result};
use serde_json::json;

use super::report::quote_path;
use crate::exit::Exit;
use crate::ui::{self, Format};

const DEFAULT_DESCRIPTION: &str =
    "Describe the files in a directory, and have a person accept the description.";
const RESPONSES: &str = include_str!("starters/responses.json");

#[derive(Args)]
pub struct Init {
    /// The directory to create; its name is the workflow's
    #[arg(id = "folder", value_name = "DIR")]
    directory: PathBuf,
    /// What it is written in
    #[arg(long, short, value_enum, default_value_t)]
    language: Language,
    /// What it does and when to use it, which is how agents choose it
    #[arg(long, default_value = DEFAULT_DESCRIPTION, hide_default_value = true)]
    description: String,
}

#[derive(Default, Clone, Copy, ValueEnum)]
enum Language {
    #[default]
    #[value(aliases = ["sh", "bash"])]
    Shell,
    #[value(alias = "py")]
    Python,
    #[value(aliases = ["js", "node"])]
    Javascript,
    /// A Yield skill, on the yieldskill crate
    Rust,
}

impl Init {
    pub fn run(self, format: Format) -> Result<Exit> {
        let mut files = self.render_starter_files();
        let file_exists = |name: &str| self.directory.join(name).exists();
        if ["workflow.toml", "skill.json"].into_iter().any(file_exists) {
            return Err(Code::Usage
                .with_message(format!("{} is a workflow already", self.directory.display())));
        }
        files.push(("fixtures/responses.json", RESPONSES.into()));
        let mut created = Vec::new();
        for (name, text) in files {
            let path = self.directory.join(name);
            if path.exists() {
                ui::print_note(&format!("keeping {}", path.display()));
                continue;
            }
            let parent_result = path.parent().map_or(Ok(()), fs::create_dir_all);
            parent_result
                .and_then(|()| fs::write(&path, text))
                .context(format_args!("write {}", path.display()))?;
            created.push(path);
        }
        format.print_result(&json!({ "created": created }), |_| {
            let directory = ui::escape_single_line(&quote_path(&self.directory.to_string_lossy()));
            let lines = created.iter().map(|path| {
                format!("created {}\n", ui::escape_single_line(&path.to_string_lossy()))
            });
            format!(
                "{}\nTest it:            midwatch workflow test {directory}\n\
                 Run it yourself:    midwatch workflow run {directory}\n\
                 Run it unattended:  midwatch workflow run {directory} --agent claude",
                lines.collect::<String>()
            )
        })?;
        Ok(Exit::Done)
    }

    fn render_starter_files(&self) -> Vec<(&'static str, String)> {
        // A JSON string is also a valid TOML and YAML string.
        let description = json!(self.description);
        let native = |program: &str, script: &'static str, text: &str| {
            let manifest =
                format!("description = {description}\nrun = [\"{program}\", \"{script}\"]\n");
            vec![("workflow.toml", manifest), (script, text.into())]
        };
        match self.language {
            Language::Shell => native("bash", "main.sh", include_str!("starters/main.sh")),
            Language::Python => native("python3", "main.py", include_str!("starters/main.py")),
            Language::Javascript => native("node", "main.mjs", include_str!("starters/main.mjs")),
            Language::Rust => {
                let name = json!(self.directory.file_name().unwrap_or_default().to_string_lossy());
                vec![
                    ("skill.json", include_str!("starters/rust/skill.json").into()),
                    ("SKILL.md", format!("---\nname: {name}\ndescription: {description}\n---\n")),
                    ("Cargo.toml", include_str!("starters/rust/Cargo.toml.in").into()),
                    ("src/main.rs", include_str!("starters/rust/main.rs").into()),
                    (".gitignore", "/target\n".into()),
                ]
            }
        }
    }
}
