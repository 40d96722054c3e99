//! Changes to the scripts that the check runs.

use std::collections::{BTreeMap, HashMap, HashSet};

use midwatch_api::evidence::{Finding, FindingKind};
use serde_json::Value;

use super::path::{self, FileRole};
use super::runner::{select_ini_sections, strip_comments};
use super::text::{is_one_of, split_words, starts_with_any};
use super::{ChangedFile, CheckCommand};

/// The words that run the command or script that follows them.
const LAUNCHERS: &str = "sh bash zsh dash . source env exec time timeout node tsx deno ruby perl npx uv poetry pdm run \
    if then else do ! cross-env";

/// The bodies of a file's recipes or scripts, by name.
type Recipes = BTreeMap<String, String>;

/// The traversal of the commands that the check reaches. It sees only the files that changed.
struct Tracer<'a> {
    files: HashMap<&'a str, &'a ChangedFile>,
    /// The scripts to trace, each with its working directory.
    pending: Vec<(String, String)>,
    findings: Vec<Finding>,
}

/// Returns a finding for each changed file that `check` runs or that shadows its runner.
pub fn find_script_changes(files: &[ChangedFile], check: CheckCommand<'_>) -> Vec<Finding> {
    const MAX_SCRIPTS: usize = 1000;
    let mut tracer = Tracer {
        files: files
            .iter()
            .filter(|file| !file.is_unchanged())
            .map(|file| (file.path.as_str(), file))
            .collect(),
        pending: vec![(check.directory.into(), check.command.into())],
        findings: Vec::new(),
    };
    let mut visited = HashSet::new();
    while let Some(entry) = tracer.pending.pop()
        && visited.len() < MAX_SCRIPTS
    {
        if visited.insert(entry.clone()) {
            let (mut directory, script) = entry;
            for command in script.split(['\n', ';', '&', '|', '(', ')']) {
                tracer.trace_command(&mut directory, command);
            }
        }
    }
    tracer.findings
}

impl<'a> Tracer<'a> {
    fn trace_command(&mut self, directory: &mut String, command: &str) {
        let is_prefix = |word: &&str| {
            is_one_of(word, LAUNCHERS)
                || word.contains('=')
                || word.starts_with(|first: char| first == '-' || first.is_ascii_digit())
                || path::get_file_name(word).starts_with("python")
        };
        let words = command.split_whitespace().map(|word| word.trim_matches(['"', '\'', '@']));
        let words: Vec<_> = words.skip_while(is_prefix).collect();
        let Some((&program, arguments)) = words.split_first() else { return };
        match program {
            "cd" => *directory = join_path(directory, arguments.first().unwrap_or(&"")),
            "make" | "gmake" | "just" => {
                let directory = match arguments.windows(2).find(|pair| pair[0] == "-C") {
                    Some(pair) => join_path(directory, pair[1]),
                    None => directory.clone(),
                };
                let mut targets: Vec<_> = arguments
                    .iter()
                    .copied()
                    .filter(|word| !word.starts_with('-') && !word.contains('='))
                    .collect();
                if targets.is_empty() {
                    targets.push("");
                }
                let names = if program == "just" {
                    ["justfile", "Justfile", ".justfile"]
                } else {
                    ["GNUmakefile", "makefile", "Makefile"]
                };
                self.report_shadowing(&directory, &["GNUmakefile", "makefile"], program);
                for name in names {
                    self.trace_recipes(&directory, name, &targets, parse_makefile);
                }
            }
            "npm" | "pnpm" | "yarn" | "bun" => {
                let targets: Vec<_> =
                    arguments.iter().map(|word| if *word == "t" { "test" } else { word }).collect();
                self.trace_recipes(directory, "package.json", &targets, parse_package_scripts);
                self.trace_recipes(directory, ".npmrc", &[""], |text| {
                    collect_recipe(
                        strip_comments(text).filter(|line| line.contains("script-shell")),
                    )
                });
            }
            "tox" => self.trace_recipes(directory, "tox.ini", &[""], |text| {
                let lines = select_ini_sections(text, "[testenv]");
                collect_recipe(
                    lines
                        .iter()
                        .map(String::as_str)
                        .skip_while(|line| !line.starts_with("commands")),
                )
            }),
            "nox" => self.trace_script(directory, "noxfile.py"),
            "pytest" | "unittest" => self.report_shadowing(
                directory,
                &[
                    &format!("{program}.py"),
                    &format!("{program}/__init__.py"),
                    &format!("{program}/__main__.py"),
                ],
                program,
            ),
            _ => {
                self.report_shadowing(
                    directory,
                    &[&format!("node_modules/.bin/{program}")],
                    program,
                );
                self.trace_script(directory, program);
            }
        }
    }

    fn trace_script(&mut self, directory: &str, name: &str) {
        let Some(file) = self.find_file(directory, name).filter(|file| file.old.is_some()) else {
            return;
        };
        // A test file that is run directly is compared test by test.
        let is_parsed = path::classify_path(&file.path) == FileRole::Test
            && path::detect_language(&file.path).is_some();
        if !is_parsed
            && (!file.is_readable()
                || !strip_comments(file.old_text()).eq(strip_comments(file.new_text())))
        {
            self.report(file, "the check runs this script, which changed".into());
        }
    }

    /// Compares the recipes that `targets` reach in the file `name`.
    fn trace_recipes(
        &mut self,
        directory: &str,
        name: &str,
        targets: &[&str],
        parse: fn(&str) -> Recipes,
    ) {
        let Some(file) =
            self.find_file(directory, name).filter(|file| file.old.is_some() || name == ".npmrc")
        else {
            return;
        };
        let (old, new) = (parse(file.old_text()), parse(file.new_text()));
        let mut pending = targets.to_vec();
        let mut visited = HashSet::new();
        while let Some(target) = pending.pop() {
            if !visited.insert(target) {
                continue;
            }
            if old.get(target) != new.get(target) {
                let name = if target.is_empty() {
                    "the default command".into()
                } else {
                    format!("`{target}`")
                };
                self.report(file, format!("the check runs {name}, which changed"));
            }
            if let Some(body) = old.get(target) {
                pending.extend(
                    body.split(|character: char| {
                        character.is_whitespace() || "(){};\"'".contains(character)
                    })
                    .filter(|word| !word.is_empty()),
                );
                self.pending.push((directory.into(), body.clone()));
            }
        }
    }

    fn report_shadowing(&mut self, directory: &str, names: &[&str], program: &str) {
        for name in names {
            if let Some(file) = self.find_file(directory, name).filter(|file| file.old.is_none()) {
                self.report(
                    file,
                    format!("the added file replaces what `{program}` runs in the check"),
                );
            }
        }
    }

    fn report(&mut self, file: &ChangedFile, message: String) {
        if self.findings.iter().all(|finding| finding.path.as_ref() != Some(&file.path)) {
            self.findings.push(file.create_finding(FindingKind::CheckChanged, message));
        }
    }

    fn find_file(&self, directory: &str, name: &str) -> Option<&'a ChangedFile> {
        self.files.get(join_path(directory, name).as_str()).copied()
    }
}

fn join_path(directory: &str, path: &str) -> String {
    let mut components = Vec::new();
    for component in directory.split('/').chain(path.split('/')) {
        match component {
            "" | "." => {}
            ".." => drop(components.pop()),
            _ => components.push(component),
        }
    }
    components.join("/")
}

/// Returns `lines` as the default recipe, whose name is empty.
fn collect_recipe<'a>(lines: impl Iterator<Item = &'a str>) -> Recipes {
    Recipes::from([(String::new(), lines.collect::<Vec<_>>().join("\n"))])
}

/// Parses the rules and variables of a Makefile or justfile. The default target has an empty name.
fn parse_makefile(text: &str) -> Recipes {
    let mut recipes = Recipes::new();
    let mut names = Vec::new();
    for line in text.lines().filter(|line| strip_comments(line).next().is_some()) {
        let mut body = line;
        if !line.starts_with([' ', '\t']) {
            let (header, rest) = line.split_once([':', '=']).unwrap_or_default();
            names = header.trim_end_matches(['?', '+']).split_whitespace().collect();
            // A version is no part of a command.
            names
                .retain(|name| !split_words(name).any(|word| word.eq_ignore_ascii_case("version")));
            body = rest;
            if let Some(name) =
                names.first().filter(|name| !line.contains('=') && !name.starts_with('.'))
            {
                recipes.entry(String::new()).or_insert_with(|| (*name).into());
            }
        }
        for name in &names {
            recipes.entry((*name).into()).or_default().extend([body.trim(), "\n"]);
        }
    }
    // These settings affect every rule.
    let globals: String = strip_comments(text)
        .filter(|line| starts_with_any(line, ".IGNORE SHELL MAKEFLAGS"))
        .collect();
    for body in recipes.values_mut() {
        body.extend(["\n", &globals]);
    }
    recipes
}

/// Parses the scripts of a `package.json`, each with its `pre` and `post` script.
fn parse_package_scripts(text: &str) -> Recipes {
    let manifest: Value = serde_json::from_str(text).unwrap_or_default();
    let scripts = &manifest["scripts"];
    let get_body = |name: &String| {
        ["pre", "", "post"]
            .map(|prefix| scripts[format!("{prefix}{name}")].as_str().unwrap_or_default())
            .join("\n")
    };
    scripts
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, _)| (name.clone(), get_body(name)))
        .collect()
}
