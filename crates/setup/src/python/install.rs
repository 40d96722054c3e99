//! Plans the installs into an overlay, for what the user's environment does not provide.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::discovery::EnvironmentKind;
use super::distributions::Distributions;
use super::manifest::{Manifest, OptionalTable, parse_package_name};
use super::overlay::Overlay;
use crate::context::Context;
use crate::files;
use crate::plan::SetupPlan;
use crate::shell::{quote_path, quote_word};

/// Adds to `plan` the installs that each of `overlays` needs to match the root's manifests.
pub fn plan_installs(context: &Context, overlays: &[Overlay], plan: &mut SetupPlan) {
    for overlay in overlays {
        // Beside a virtualenv, an installation that lacks the project is not what the check uses.
        let lacks_project = overlay.distributions.projects.is_empty();
        if overlay.original.kind == EnvironmentKind::Installation
            && lacks_project
            && overlays.len() > 1
        {
            continue;
        }
        if let Some(project) = &overlay.original.uv_project
            && can_install(context, "uv", &project.join("uv.lock"))
        {
            plan_uv_sync(context, overlay, project, plan);
            continue;
        }
        for directory in list_directories(context, overlay) {
            plan_changes(context, overlay, &directory, plan);
        }
    }
}

/// Whether the root has the relative `lockfile`, and its `program` is on `PATH`.
fn can_install(context: &Context, program: &str, lockfile: &Path) -> bool {
    context.root.join(lockfile).is_file() && context.find_program(program).is_some()
}

fn plan_uv_sync(context: &Context, overlay: &Overlay, project: &Path, plan: &mut SetupPlan) {
    let lockfile = project.join("uv.lock");
    let projects = &overlay.distributions.projects;
    let (original, candidate) = read_manifests(context, overlay, project);
    // A confined uv has an empty cache, so it is run only if the user's packages do not suffice.
    if context.is_confined
        && !context.has_changed(&lockfile)
        && candidate.list_added_requirements(&original, &overlay.distributions.names).is_empty()
        && !projects.iter().any(|installed| needs_reinstall(context, overlay, &installed.directory))
    {
        return;
    }
    let mut words = vec!["uv sync --frozen --inexact".to_owned()];
    if projects.iter().any(|installed| installed.directory != project) {
        words.push("--all-packages".to_owned());
    }
    // uv would reuse its cached build, whose key does not cover native sources.
    let stale_names = (overlay.stale_projects.iter())
        .filter_map(|stale| Manifest::read(&context.root.join(stale)).get_name());
    words.extend(stale_names.map(|name| format!("--reinstall-package={}", quote_word(&name))));
    if !candidate.has_conflicts() {
        for (table, option) in
            [(OptionalTable::Extras, "--extra"), (OptionalTable::Groups, "--group")]
        {
            let names = candidate.list_selected(table, &original, &overlay.distributions.names);
            words.extend(names.iter().map(|name| format!("{option}={}", quote_word(name))));
        }
    }
    let description = format!("`uv sync`, from {}", lockfile.display());
    plan.add_command(&context.root.join(project), &words.join(" "), &description);
}

/// Returns the relative directories whose manifests describe the overlay's environment.
fn list_directories(context: &Context, overlay: &Overlay) -> BTreeSet<PathBuf> {
    let installed =
        overlay.distributions.projects.iter().map(|project| project.directory.as_path());
    let owner =
        overlay.original.overlay.parent().filter(|parent| {
            context.project_directories.iter().any(|directory| directory == parent)
        });
    // A virtualenv in a subdirectory belongs to that subdirectory's project.
    let innermost = owner.filter(|parent| !context.prefix.starts_with(parent));
    let enclosing = context.prefix.ancestors().filter(|_| innermost.is_none());
    installed.chain(innermost).chain(enclosing).map(Path::to_owned).collect()
}

/// Plans the install for the manifests in `directory` that differ from the source's.
fn plan_changes(context: &Context, overlay: &Overlay, directory: &Path, plan: &mut SetupPlan) {
    let Distributions { names, projects } = &overlay.distributions;
    let virtualenv = quote_path(&context.root.join(&overlay.original.overlay));
    let is_installed = projects.iter().any(|project| project.directory == directory);
    let is_stale = is_installed && needs_reinstall(context, overlay, directory);
    // The check may not use an installation that lacks the project.
    let mut is_optional = overlay.original.kind == EnvironmentKind::Installation && !is_installed;

    let poetry_lockfile = directory.join("poetry.lock");
    let (script, description) = if can_install(context, "poetry", &poetry_lockfile) {
        if !(is_optional || is_stale || context.has_changed(&poetry_lockfile)) {
            return;
        }
        let script = format!("VIRTUAL_ENV={virtualenv} poetry install --no-interaction");
        (script, format!("`poetry install`, from {}", poetry_lockfile.display()))
    } else {
        let mut arguments = list_pip_arguments(context, overlay, directory, is_stale).join(" ");
        if arguments.is_empty() {
            let requirements = context.root.join(directory).join("requirements.txt");
            if is_optional || are_requirements_installed(&requirements, names) {
                return;
            }
            // The user has either not installed since a merge, or omitted the package on purpose.
            (arguments, is_optional) = ("--requirement=requirements.txt".to_owned(), true);
        }
        let script = if names.contains("pip") {
            format!("{virtualenv}/bin/python -m pip install {arguments}")
        } else {
            format!("uv pip install --python {virtualenv} {arguments}")
        };
        (script, format!("`pip install {arguments}`, for what your environment lacks"))
    };
    let working_directory = context.root.join(directory);
    if is_optional {
        plan.add_optional_command(&working_directory, &script, &description);
    } else {
        plan.add_command(&working_directory, &script, &description);
    }
}

/// Returns the quoted arguments of `pip install` in `directory`.
fn list_pip_arguments(
    context: &Context,
    overlay: &Overlay,
    directory: &Path,
    is_stale: bool,
) -> Vec<String> {
    let installed = &overlay.distributions.names;
    let mut arguments = Vec::new();
    if is_stale {
        arguments.push("--editable .".to_owned());
    }
    for file in list_changed_requirement_files(context, directory, installed) {
        arguments.push(format!("--requirement={}", quote_path(&file)));
    }
    let (original, candidate) = read_manifests(context, overlay, directory);
    let requirements = candidate.list_added_requirements(&original, installed);
    if !requirements.is_empty() {
        arguments.push("--".to_owned());
        arguments.extend(requirements.into_iter().map(quote_word));
    }
    arguments
}

/// Whether the user's install of the project in `directory` does not match the root's files.
fn needs_reinstall(context: &Context, overlay: &Overlay, directory: &Path) -> bool {
    let (original, candidate) = read_manifests(context, overlay, directory);
    let exists = ["pyproject.toml", "setup.py"]
        .iter()
        .any(|name| context.root.join(directory).join(name).is_file());
    exists
        && (overlay.stale_projects.iter().any(|stale| stale == directory)
            || !candidate.has_same_build_settings(&original)
            || ["setup.py", "setup.cfg"]
                .iter()
                .any(|name| context.has_changed(&directory.join(name))))
}

/// Returns the changed requirements files that the user installs from, relative to `directory`.
fn list_changed_requirement_files(
    context: &Context,
    directory: &Path,
    installed: &BTreeSet<String>,
) -> Vec<PathBuf> {
    let candidates = files::list_files(&context.root.join(directory), Path::new(""), &|path, _| {
        path == "requirements"
    });
    let is_selected = |file: &Path| {
        file == "requirements.txt"
            || are_requirements_installed(&context.source.join(directory).join(file), installed)
    };
    (candidates.into_iter())
        .filter(|file| {
            files::has_extension(file, &["txt"]) && file.to_string_lossy().contains("requirements")
        })
        .filter(|file| context.has_changed(&directory.join(file)) && is_selected(file))
        .collect()
}

/// Whether every package that `requirements_file` names without a marker or a URL is `installed`.
fn are_requirements_installed(requirements_file: &Path, installed: &BTreeSet<String>) -> bool {
    let text = files::read_text(requirements_file).unwrap_or_default();
    let lines = text
        .lines()
        .filter(|line| line.starts_with(char::is_alphanumeric) && !line.contains([';', ':']));
    lines.map(parse_package_name).all(|name| installed.contains(&name))
}

/// Returns the source's and the root's manifest in the relative `directory`. The source's omits the
/// requirements that were added, by a merge for example, since the user installed the project.
fn read_manifests(context: &Context, overlay: &Overlay, directory: &Path) -> (Manifest, Manifest) {
    let Distributions { names, projects } = &overlay.distributions;
    let mut original = Manifest::read(&context.source.join(directory));
    let project = projects.iter().find(|project| project.directory == directory);
    if let Some(required_names) = project.and_then(|project| project.required_names.as_ref()) {
        original.retain_requirements(|name| required_names.contains(name) || names.contains(name));
    }
    (original, Manifest::read(&context.root.join(directory)))
}
