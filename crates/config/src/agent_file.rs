//! `AGENT.md`: optional YAML front matter, then the agent's instructions.

use std::collections::{BTreeMap, HashSet};

use midwatch_api::limits::FRONT_MATTER_DEPTH;
use midwatch_api::permission::Permissions;
use midwatch_api::{Error, Result};
use serde_json::Value;
use serde_saphyr::Spanned;

use crate::{FrontMatter, TextFile, UnclosedFrontMatter};

const KEYS: [&str; 5] = ["name", "description", "provider", "model", "permissions"];

/// The keys by which Claude Code and OpenCode restrict an agent's tools, in lower case.
const FOREIGN_RESTRICTIONS: [&str; 4] =
    ["tools", "disallowedtools", "permission", "permissionmode"];

/// The parsed content of an agent file.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct AgentFile {
    pub description: Option<String>,
    pub provider: Option<String>,
    pub model: Option<String>,
    pub permissions: Option<Permissions>,
    /// A key that restricts tools in another product's syntax; see [`FOREIGN_RESTRICTIONS`].
    pub restricted_by: Option<String>,
    /// The keys that have no effect, each formatted for a warning.
    pub ignored_keys: Vec<String>,
    pub instructions: String,
}

impl AgentFile {
    /// Parses `file`. An error names the line and the cause.
    pub fn parse(file: &TextFile) -> Result<Self> {
        let FrontMatter { yaml, body, body_line } = FrontMatter::split(&file.text, "description")
            .map_err(|UnclosedFrontMatter(line)| {
            file.error_at_line(line, UnclosedFrontMatter::CAUSE)
        })?;
        if let Some((line, key)) = find_misplaced_restriction(body).filter(|_| body_line == 1) {
            let cause = format!(
                "`{key}:` is outside the front matter, which goes between two `---` lines at the top"
            );
            return Err(file.error_at_line(line, cause));
        }
        let budget = serde_saphyr::budget! { max_depth: FRONT_MATTER_DEPTH.max };
        let options = serde_saphyr::options! { budget: budget };
        let fields: Option<BTreeMap<String, Spanned<Value>>> =
            serde_saphyr::from_str_with_options(&yaml, options)
                .map_err(|error| to_syntax_error(file, &error))?;

        let mut agent = Self { instructions: body.trim().to_owned(), ..Self::default() };
        let mut seen = HashSet::new();
        for (key, value) in fields.unwrap_or_default() {
            let result = if seen.insert(key.to_lowercase()) {
                agent.set_field(&key, value.value)
            } else {
                Err(format!("`{key}` is given twice"))
            };
            result.map_err(|cause| file.error_at_line(value.referenced.line(), cause))?;
        }
        Ok(agent)
    }

    fn set_field(&mut self, key: &str, value: Value) -> Result<(), String> {
        let is_permission_level =
            value.as_str().is_some_and(|text| text.parse::<Permissions>().is_ok());
        let to_text = || match value {
            Value::Null => Ok(None),
            Value::String(text) => {
                Ok(Some(text.trim().to_owned()).filter(|trimmed| !trimmed.is_empty()))
            }
            Value::Number(_) | Value::Bool(_) => Ok(Some(value.to_string())),
            _ => Err(format!("`{key}` must be text")),
        };
        match key.to_lowercase().as_str() {
            // An agent is identified by its file name, so `name` is only validated.
            "name" => drop(to_text()?),
            "description" => self.description = to_text()?,
            "provider" => self.provider = to_text()?,
            "model" => self.model = to_text()?.filter(|model| model != "inherit"),
            "permissions" => {
                self.permissions = to_text()?.map(|level| level.parse()).transpose()?;
            }
            // Ignoring a misspelled `permissions` key would give the agent more permissions than
            // its author intended.
            _ if is_permission_level => {
                return Err(format!("unknown key `{key}`; write `permissions`"));
            }
            other if FOREIGN_RESTRICTIONS.contains(&other) => self.restricted_by = Some(key.into()),
            other => {
                let suggestion =
                    KEYS.iter().find(|known| strsim::damerau_levenshtein(known, other) == 1);
                // `mode` is a key of OpenCode, not a misspelling of `model`.
                self.ignored_keys.push(match suggestion.filter(|_| other != "mode") {
                    Some(suggestion) => format!("`{key}` (did you mean `{suggestion}`?)"),
                    None => format!("`{key}`"),
                });
            }
        }
        Ok(())
    }
}

/// Returns the line number and the key of a setting in `body` that is meant to restrict the agent.
/// To ignore it would give the agent more permissions than its author intended.
fn find_misplaced_restriction(body: &str) -> Option<(u64, &str)> {
    let (mut is_in_code, mut is_in_fences) = (false, false);
    (1..).zip(body.lines()).find_map(|(number, line)| {
        is_in_code ^= line.starts_with("```");
        is_in_fences ^= line.trim() == "---";
        let (key, value) = line.split_once(':').filter(|_| !is_in_code)?;
        let is_level = value.trim().trim_matches(['"', '\'']).parse::<Permissions>().is_ok();
        // `Tools:` is a label in prose.
        let is_foreign = is_in_fences
            && key.starts_with(char::is_lowercase)
            && FOREIGN_RESTRICTIONS.contains(&&*key.to_lowercase());
        let key = key.trim();
        (is_foreign || is_level && key.eq_ignore_ascii_case("permissions")).then_some((number, key))
    })
}

fn to_syntax_error(file: &TextFile, error: &serde_saphyr::Error) -> Error {
    let line = error.location().map_or(1, |location| location.line());
    file.error_at_line(
        line,
        match FrontMatter::describe_exceeded_limit(error) {
            Some(message) => message,
            None => format!("the front matter is malformed: {}", error.without_snippet()),
        },
    )
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use midwatch_api::Code;

    use super::*;

    fn parse_text(text: &str) -> Result<AgentFile> {
        AgentFile::parse(&TextFile::new(Path::new("AGENT.md"), text, Code::InvalidAgentFile))
    }

    #[test]
    fn parsing_ignores_bom_line_endings_and_key_case() {
        let canonical =
            "---\nprovider: codex\npermissions: approve-reads\n---\nReview.\n\nBriefly.\n";
        let expected = AgentFile {
            provider: Some("codex".into()),
            permissions: Some(Permissions::ApproveReads),
            instructions: "Review.\n\nBriefly.".into(),
            ..AgentFile::default()
        };
        for text in [
            canonical.to_owned(),
            format!("\u{feff}{canonical}"),
            format!("\n\n{canonical}"),
            format!("<!-- SPDX-License-Identifier: MIT -->\n{canonical}"),
            format!("<!--\nGenerated.\n---\n-->\n\n# Do not edit\n[//]: # (a)\n{canonical}"),
            canonical.replace('\n', "\r\n"),
            canonical.replace('\n', "\r"),
            canonical.replace("---", "---  "),
            canonical.replace("permissions: approve-reads", "Permissions :  'Approve_Reads'"),
        ] {
            assert_eq!(parse_text(&text).unwrap(), expected, "{text:?}");
        }
    }

    #[test]
    fn parses_agent_files_of_other_products() {
        let text = "---\ndescription: Use it. Example: this\ntools: Read\nmode: subagent\n\
                    model: inherit\n---\nHelp.";
        let agent = parse_text(text).unwrap();
        assert_eq!(agent.description.unwrap(), "Use it. Example: this");
        assert_eq!((agent.restricted_by.unwrap(), agent.model), ("tools".into(), None));
        assert_eq!(agent.ignored_keys, ["`mode`"]);
        assert_eq!(parse_text("Just text.").unwrap().instructions, "Just text.");
        assert_eq!(parse_text("---\n---\nJust text.").unwrap().instructions, "Just text.");
    }

    #[test]
    fn rules_and_examples_in_the_instructions_are_not_front_matter() {
        for text in [
            "# Reviewer\n---\nNote: be brief.\n\nTools: any\n\n---\nReview.",
            "<!-- a -->\n---\nReview.",
            "Write files such as:\n```\n---\npermissions: deny-all\n---\n```",
        ] {
            let expected = AgentFile { instructions: text.into(), ..AgentFile::default() };
            assert_eq!(parse_text(text).unwrap(), expected);
        }
    }

    #[test]
    fn an_error_names_the_line_and_the_cause() {
        for (text, expected) in [
            ("\n---\nname: a\n", "AGENT.md:2: the front matter has no closing"),
            ("---\nname: a\npermissions: some\n---", "AGENT.md:3: `some` is not one of deny-all"),
            ("Draft\n---\npermissions: deny-all\n---", "AGENT.md:3: `permissions:` is outside"),
            ("<!-- a -->\n---\nPermissions: deny-all", "AGENT.md:3: `Permissions:` is outside"),
            ("Draft\n\n---\ntools: Read\n---", "AGENT.md:4: `tools:` is outside"),
            ("---\npermisions: deny-all\n---", "AGENT.md:2: unknown key `permisions`"),
            ("---\nname: a\nmodel: [a]\n---", "AGENT.md:3: `model` must be text"),
            ("---\nModel: a\nmodel: b\n---", "AGENT.md:3: `model` is given twice"),
            ("---\nname: a\nmodel: a: b\n---", "AGENT.md:3: the front matter is malformed"),
        ] {
            let message = parse_text(text).unwrap_err().message;
            assert!(message.starts_with(expected), "{message}");
        }
    }
}
