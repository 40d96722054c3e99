//! What is installed in a Python environment, and which of it was built from the source.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::manifest::{Manifest, parse_package_name};
use crate::context::Context;
use crate::files;

/// The distributions that are installed in one Python environment.
#[derive(Default)]
pub struct Distributions {
    /// The normalized names of all distributions.
    pub names: BTreeSet<String>,
    pub projects: Vec<InstalledProject>,
}

/// A project in the source that is installed.
pub struct InstalledProject {
    /// Relative to the source.
    pub directory: PathBuf,
    /// The top-level packages and modules that a non-editable install put in `site-packages`.
    pub copied_modules: Vec<PathBuf>,
    /// The normalized names that it and its extras required when it was installed, if known.
    pub required_names: Option<BTreeSet<String>>,
}

impl Distributions {
    /// Reads the `dist-info` and `egg-info` metadata in `site_directories`.
    pub fn read(context: &Context, site_directories: &[PathBuf]) -> Self {
        let declared_projects: Vec<_> = (context.find_source_projects("pyproject.toml"))
            .filter_map(|directory| {
                Some((Manifest::read(&context.source.join(directory)).get_name()?, directory))
            })
            .collect();
        let mut distributions = Self::default();
        for site_directory in site_directories {
            for entry in files::list_directory(site_directory) {
                if !files::has_extension(&entry.name, &["dist-info", "egg-info"]) {
                    continue;
                }
                let name = parse_package_name(entry.name.split('-').next().unwrap_or_default());
                let metadata = site_directory.join(&entry.name);
                let origin: Value =
                    files::read_json(&metadata.join("direct_url.json")).unwrap_or_default();
                let declared =
                    declared_projects.iter().find(|(declared_name, _)| *declared_name == name);
                let directory = locate_origin(context, &origin)
                    .or_else(|| declared.map(|(_, directory)| (*directory).clone()));
                if let Some(directory) = directory {
                    let is_editable = origin["dir_info"]["editable"] == true;
                    let copied_modules = if is_editable {
                        Vec::new()
                    } else {
                        list_modules(site_directory, &metadata)
                    };
                    let required_names = read_required_names(&metadata);
                    let project = InstalledProject { directory, copied_modules, required_names };
                    distributions.projects.push(project);
                }
                distributions.names.insert(name);
            }
        }
        distributions
    }
}

/// Returns the directory of the source that the `direct_url.json` in `origin` names.
fn locate_origin(context: &Context, origin: &Value) -> Option<PathBuf> {
    let encoded = origin["url"].as_str()?.strip_prefix("file://")?;
    let path = PathBuf::from(&*percent_decode_str(encoded).decode_utf8().ok()?);
    let relative = context.source.locate_path(&path)?;
    // An ignored directory is another checkout, such as one that `pip install -e git+...` made.
    (path.is_dir() && !context.source.is_ignored(&relative)).then_some(relative)
}

fn read_required_names(metadata: &Path) -> Option<BTreeSet<String>> {
    let text = files::read_text(&metadata.join("METADATA"))?;
    let requirements = text.lines().filter_map(|line| line.strip_prefix("Requires-Dist:"));
    Some(requirements.map(parse_package_name).collect())
}

/// Returns the top-level packages and modules in the `RECORD` of the directory `metadata`.
fn list_modules(site_directory: &Path, metadata: &Path) -> Vec<PathBuf> {
    let record = files::read_text(&metadata.join("RECORD")).unwrap_or_default();
    let names: BTreeSet<_> = (record.lines())
        .filter_map(|line| line.split(['/', ',']).next())
        .filter(|name| {
            let module = name.strip_suffix(".py").unwrap_or(name);
            !module.is_empty()
                && !module.starts_with("__")
                && module.chars().all(|next| next.is_alphanumeric() || next == '_')
        })
        .collect();
    names.into_iter().map(|name| site_directory.join(name)).collect()
}
