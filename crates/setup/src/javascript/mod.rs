//! Gives each JavaScript project its own `node_modules`, installed or copied from the source.

mod node_modules;
mod package_manager;
mod strategy;

use std::path::{Path, PathBuf};

use midwatch_api::{Code, Result};
use serde_json::Value;

use self::package_manager::PackageManager;
use self::strategy::{ProjectState, Strategy};
use crate::context::Context;
use crate::files;
use crate::plan::SetupPlan;
use crate::redirect::PathMap;

/// The fields of `package.json` that determine what is installed.
const DEPENDENCY_FIELDS: [&str; 8] = [
    "dependencies",
    "devDependencies",
    "optionalDependencies",
    "peerDependencies",
    "overrides",
    "resolutions",
    "workspaces",
    "bin",
];

/// The paths that an install modifies, relative to its project.
const INSTALL_MARKERS: [&str; 5] = [
    "node_modules",
    "node_modules/.package-lock.json",
    "node_modules/.modules.yaml",
    "node_modules/.yarn-integrity",
    ".pnp.cjs",
];

/// Copies `node_modules` or adds an install to `plan`, for each JavaScript project.
pub fn prepare_projects(context: &Context, paths: &PathMap, plan: &mut SetupPlan) -> Result<()> {
    let mut covered_packages = Vec::new();
    for directory in &context.project_directories {
        let is_installed =
            INSTALL_MARKERS.iter().any(|name| context.source.join(directory).join(name).exists());
        // A subdirectory that the user never installed is an example or a documentation site.
        if !is_installed && !context.prefix.starts_with(directory) {
            continue;
        }
        let manager = PackageManager::detect(context, directory);
        if manager.lockfile.is_none() && covered_packages.contains(directory) {
            continue;
        }
        let packages = list_packages(context, directory);
        prepare_project(
            context,
            paths,
            &Project { directory, packages: &packages, manager, is_installed },
            plan,
        )?;
        covered_packages.extend(packages);
    }
    Ok(())
}

/// Returns the paths in the source that an install modifies.
pub fn list_fingerprint_inputs(context: &Context) -> Vec<PathBuf> {
    let directories = context.project_directories.iter().map(|path| context.source.join(path));
    directories.flat_map(|directory| INSTALL_MARKERS.map(|name| directory.join(name))).collect()
}

/// A package or a workspace, which one command installs.
struct Project<'a> {
    directory: &'a Path,
    /// `directory`, and the directories of its workspace's packages.
    packages: &'a [PathBuf],
    manager: PackageManager,
    /// Whether the user has installed it in the source.
    is_installed: bool,
}

impl Project<'_> {
    fn read_state(&self, context: &Context) -> ProjectState {
        let Self { directory, packages, manager, is_installed } = *self;
        // Without a manifest, a package manager would install into an ancestor directory.
        let has_manifest = context.root.join(directory).join("package.json").is_file();
        let has_changed =
            manager.lockfile.is_some_and(|name| context.has_changed(&directory.join(name)))
                || packages.iter().any(|package| has_changed_dependencies(context, package))
                || (is_installed && packages.iter().any(|path| lacks_dependency(context, path)));
        ProjectState {
            has_lockfile: manager.lockfile.is_some(),
            can_install: has_manifest && context.find_program(manager.program).is_some(),
            is_installed,
            has_changed: has_manifest && has_changed,
            prefers_copy: context.is_confined
                && context.source.join(directory).join("node_modules").is_dir(),
        }
    }
}

fn prepare_project(
    context: &Context,
    paths: &PathMap,
    project: &Project,
    plan: &mut SetupPlan,
) -> Result<()> {
    let Project { directory, packages, manager, .. } = *project;
    let state = project.read_state(context);
    let Some(strategy) = strategy::choose_strategy(&state) else { return Ok(()) };
    packages.iter().try_for_each(|package| reject_symlink(context, package))?;
    if matches!(strategy, Strategy::Copy | Strategy::CopyThenInstall) {
        for package in packages {
            node_modules::copy_from_source(context, paths, package)?;
        }
        let copied = directory.join("node_modules");
        plan.add_description(&format!("a copy of your {}", copied.display()));
    }
    let working_directory = context.root.join(directory);
    let manifest = directory.join(manager.lockfile.unwrap_or("package.json"));
    let description = format!("`{}`, from {}", manager.get_summary(), manifest.display());
    match strategy {
        Strategy::Install | Strategy::CopyThenInstall => {
            plan.add_command(&working_directory, manager.script, &description);
        }
        Strategy::TryInstall => {
            plan.add_optional_command(&working_directory, manager.script, &description);
        }
        Strategy::Copy if state.has_changed => plan.add_description(&format!(
            "changed dependencies not installed: `{}` is not on PATH",
            manager.program
        )),
        Strategy::Copy => {}
    }
    Ok(())
}

/// Fails if the path of `node_modules` has a symlink, whose target an install would overwrite.
fn reject_symlink(context: &Context, package: &Path) -> Result<()> {
    let relative = package.join("node_modules");
    let mut ancestors = relative.ancestors().filter(|path| path.file_name().is_some());
    let Some(link) = ancestors.find(|path| context.root.join(path).is_symlink()) else {
        return Ok(());
    };
    let message =
        format!("cannot install into {}: {} is a symlink", relative.display(), link.display());
    Err(Code::SetupFailed.with_message(message).hint("Remove the symlink, or configure `setup`."))
}

/// Returns `directory` and, if it is a workspace, every directory under it with a `package.json`.
fn list_packages(context: &Context, directory: &Path) -> Vec<PathBuf> {
    let absolute = context.root.join(directory);
    let is_workspace = absolute.join("pnpm-workspace.yaml").is_file()
        || !read_manifest(&absolute)["workspaces"].is_null();
    let mut packages = vec![directory.to_owned()];
    if is_workspace {
        let files = context.list_project_files(context.root, directory);
        let manifests = files.iter().filter(|file| file.ends_with("package.json"));
        let members = manifests.filter_map(|file| file.parent()).filter(|path| *path != directory);
        packages.extend(members.map(Path::to_owned));
    }
    packages
}

fn has_changed_dependencies(context: &Context, package: &Path) -> bool {
    let original = read_manifest(&context.source.join(package));
    let candidate = read_manifest(&context.root.join(package));
    DEPENDENCY_FIELDS.iter().any(|field| original[field] != candidate[field])
}

/// Whether the source's `package` has a dependency that is not installed, as it does after a merge.
fn lacks_dependency(context: &Context, package: &Path) -> bool {
    let directory = context.source.join(package);
    let manifest = read_manifest(&directory);
    let tables = ["dependencies", "devDependencies"].map(|field| manifest[field].as_object());
    tables.into_iter().flatten().flat_map(|table| table.keys()).any(|name| {
        !directory.ancestors().any(|ancestor| ancestor.join("node_modules").join(name).exists())
    })
}

fn read_manifest(directory: &Path) -> Value {
    files::read_json(&directory.join("package.json")).unwrap_or_default()
}
