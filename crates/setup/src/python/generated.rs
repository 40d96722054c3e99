//! Copies what an install generated inside the project's packages, such as `_version.py` and
//! extension modules. Git ignores these files, so the root lacks them.

use std::path::{Path, PathBuf};

use midwatch_api::Result;

use super::distributions::Distributions;
use super::site::ImportedPath;
use crate::context::Context;
use crate::files;

const EXTENSION_MODULES: [&str; 2] = ["so", "dylib"];
const NATIVE_SOURCES: [&str; 14] =
    ["c", "cc", "cpp", "cxx", "cu", "f", "f90", "h", "hpp", "pxd", "pxi", "pyx", "rs", "zig"];

/// Returns the relative directories of the projects that have to be built again.
pub fn copy_generated_files(
    context: &Context,
    imported_paths: &[ImportedPath],
    distributions: &Distributions,
) -> Result<Vec<PathBuf>> {
    let mut stale_projects = Vec::new();
    for imported in imported_paths {
        let project = (distributions.projects.iter().map(|project| &project.directory))
            .filter(|directory| imported.relative.starts_with(directory))
            .max();
        // meson-python and setuptools' strict mode import from a build directory.
        if context.source.is_ignored(&imported.relative) {
            stale_projects.extend(project.cloned());
            continue;
        }
        let mut generated = list_generated_files(context, imported);
        let is_extension = |file: &PathBuf| files::has_extension(file, &EXTENSION_MODULES);
        if generated.iter().any(is_extension)
            && has_changed_native_sources(context, project.map_or(Path::new(""), PathBuf::as_path))
        {
            generated.retain(|file| !is_extension(file));
            stale_projects.extend(project.cloned());
        }
        for file in generated {
            context
                .writer
                .copy_file(&imported.relative.join(&file), &imported.installed.join(&file))?;
        }
    }
    Ok(stale_projects)
}

/// Returns the generated files that the root lacks, relative to `imported`.
fn list_generated_files(context: &Context, imported: &ImportedPath) -> Vec<PathBuf> {
    let is_metadata = |path: &Path| {
        path.ancestors().any(|directory| files::has_extension(directory, &["egg-info"]))
    };
    // A package that the candidate deleted must not return, even as a namespace package.
    let should_enter = |path: &Path, entry: &files::DirectoryEntry| {
        is_metadata(path)
            || entry.may_contain_project()
                && context.writer.has_real_directory(&imported.relative.join(path))
                && !context.source.is_ignored(&imported.relative.join(path))
    };
    if !context.writer.has_real_directory(&imported.relative) {
        return Vec::new();
    }
    let mut generated = files::list_files(&imported.installed, Path::new(""), &should_enter);
    generated.retain(|file| {
        let relative = imported.relative.join(file);
        (is_metadata(file)
            || files::has_extension(file, &["py"])
            || files::has_extension(file, &EXTENSION_MODULES))
            && !context.writer.has_entry(&relative)
            && context.source.is_ignored(&relative)
            && imported.installed.join(file).is_file()
    });
    generated
}

fn has_changed_native_sources(context: &Context, project: &Path) -> bool {
    [&context.source.top, context.root]
        .into_iter()
        .flat_map(|top| context.list_project_files(top, project))
        .filter(|file| files::has_extension(file, &NATIVE_SOURCES) || file.ends_with("Cargo.toml"))
        .any(|file| context.has_changed(&file) && !context.source.is_ignored(&file))
}
