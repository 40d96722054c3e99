//! Fills an overlay's `site-packages`.
//!
//! The user's `site-packages` is added to `sys.path` as a plain directory, so Python does not
//! process its `.pth` files. The overlay has copies of them instead, and of the finder modules that
//! they import, with their paths redirected.

use std::path::{Path, PathBuf};

use midwatch_api::Result;

use super::distributions::{Distributions, InstalledProject};
use super::interpreter::Interpreter;
use crate::context::Context;
use crate::redirect::PathMap;
use crate::{files, path_scan};

/// Python processes `.pth` files in order of name, and the others import from these directories.
const SEARCH_PATH_FILE: &str = "00-midwatch.pth";

/// The directories of a project in which its top-level modules may be.
const IMPORT_DIRECTORIES: [&str; 4] = ["src", "python", "lib", ""];

const REMOVED_MODULE: &str =
    "raise ModuleNotFoundError(f\"No module named {__name__!r}\", name=__name__)\n";

/// A directory or module of the project that Python imports from.
pub struct ImportedPath {
    /// Its location in the source and in the root.
    pub relative: PathBuf,
    /// The user's installed version, which is in the source if the install is editable.
    pub installed: PathBuf,
}

/// Writes the relative `directory`, and returns the paths that it imports from the root.
pub fn write_site_directory(
    context: &Context,
    paths: &PathMap,
    directory: &Path,
    interpreter: &Interpreter,
    distributions: &Distributions,
) -> Result<Vec<ImportedPath>> {
    let mut imported_paths = Vec::new();
    for project in &distributions.projects {
        imported_paths.extend(shadow_copied_modules(context, directory, project)?);
    }
    let project_directories = imported_paths.iter().filter_map(|path| path.relative.parent());
    let mut search_path: Vec<_> = (project_directories.map(|path| context.root.join(path)))
        .chain(interpreter.site_directories.iter().cloned())
        .map(|path| format!("{}\n", path.display()))
        .collect();
    search_path.dedup();
    context.writer.write_file(&directory.join(SEARCH_PATH_FILE), search_path.concat())?;
    for original in &interpreter.site_directories {
        imported_paths.extend(copy_import_hooks(context, paths, original, directory)?);
    }
    Ok(imported_paths)
}

/// Finds the modules of a non-editable install in the root, and hides those that were deleted.
fn shadow_copied_modules(
    context: &Context,
    directory: &Path,
    project: &InstalledProject,
) -> Result<Vec<ImportedPath>> {
    let mut imported_paths = Vec::new();
    for installed in &project.copied_modules {
        let name = installed.file_name().unwrap_or_default();
        let candidates = IMPORT_DIRECTORIES.map(|parent| project.directory.join(parent).join(name));
        match candidates.into_iter().find(|relative| context.root.join(relative).exists()) {
            Some(relative) => {
                imported_paths.push(ImportedPath { relative, installed: installed.clone() });
            }
            None => context
                .writer
                .write_file(&directory.join(name).with_extension("py"), REMOVED_MODULE)?,
        }
    }
    Ok(imported_paths)
}

/// Copies the `.pth` files of the `original` directory, and the modules that name the source.
fn copy_import_hooks(
    context: &Context,
    paths: &PathMap,
    original: &Path,
    directory: &Path,
) -> Result<Vec<ImportedPath>> {
    let mut imported_paths = Vec::new();
    for entry in files::list_directory(original) {
        let is_path_file = files::has_extension(&entry.name, &["pth", "egg-link", "start"]);
        let is_finder = entry.name.starts_with('_') && files::has_extension(&entry.name, &["py"]);
        let copy = directory.join(&entry.name);
        if !(is_path_file || is_finder) || context.writer.has_entry(&copy) {
            continue;
        }
        let Some(mut text) = files::read_text(&original.join(&entry.name)) else { continue };
        if files::has_extension(&entry.name, &["pth"]) {
            text = resolve_relative_lines(&text, original);
        }
        let redirect_line = |line: &str| {
            let is_code = is_finder || is_import_line(line);
            paths.redirect_text(
                line,
                |path| if is_code { escape_string(path) } else { path.to_owned() },
            )
        };
        let redirected: String = text.split_inclusive('\n').map(redirect_line).collect();
        if is_path_file || redirected != text {
            context.writer.write_file(&copy, redirected)?;
        }
        let locate_redirected =
            |path: &Path| paths.redirect_path(path).and_then(|_| context.source.locate_path(path));
        imported_paths.extend(
            path_scan::find_replacements(&text, locate_redirected).into_iter().map(|found| {
                ImportedPath {
                    installed: context.source.join(&found.path),
                    relative: found.path.into(),
                }
            }),
        );
    }
    Ok(imported_paths)
}

fn is_import_line(line: &str) -> bool {
    line.starts_with("import ") || line.starts_with("import\t")
}

/// Makes the paths in the `.pth` file `text` absolute. They are relative to its `directory`.
fn resolve_relative_lines(text: &str, directory: &Path) -> String {
    let resolve_line = |line: &str| {
        if line.trim().is_empty() || line.starts_with('#') || is_import_line(line) {
            format!("{line}\n")
        } else {
            format!("{}\n", files::normalize_path(&directory.join(line.trim_end())).display())
        }
    };
    text.lines().map(resolve_line).collect()
}

/// Escapes `text` for a Python string literal with either kind of quote.
fn escape_string(text: &str) -> String {
    text.replace('\\', r"\\").replace('\'', r"\'").replace('"', "\\\"")
}
