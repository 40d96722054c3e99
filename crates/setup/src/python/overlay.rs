//! Creates an overlay virtualenv.

use std::path::{Path, PathBuf};

use midwatch_api::{Code, Result};

use super::discovery::UserEnvironment;
use super::distributions::Distributions;
use super::interpreter::Interpreter;
use super::{generated, scripts, site};
use crate::context::Context;
use crate::redirect::PathMap;
use crate::shell::quote_path;

/// An overlay that exists in the root.
pub struct Overlay {
    pub original: UserEnvironment,
    /// What is installed in `original`.
    pub distributions: Distributions,
    /// The relative directories of installed projects whose build output cannot be reused.
    pub stale_projects: Vec<PathBuf>,
}

impl Overlay {
    /// Creates the overlay of `original` in the root, replacing an existing one.
    pub fn create(
        context: &Context,
        paths: &PathMap,
        original: UserEnvironment,
        interpreter: &Interpreter,
    ) -> Result<Self> {
        if context.root.to_str().is_none_or(|root| root.contains([':', '\n', '\r'])) {
            return Err(Code::SetupFailed.with_message(format!(
                "cannot create a virtualenv in {}: the path must be UTF-8, without a colon or a line break",
                context.root.display()
            )));
        }
        create_virtualenv(context, &original.overlay, interpreter)?;
        scripts::write_scripts(context, &original, interpreter)?;
        let distributions = Distributions::read(context, &interpreter.site_directories);
        let site_directory = original.overlay.join(&interpreter.relative_site_directory);
        let imported_paths = site::write_site_directory(
            context,
            paths,
            &site_directory,
            interpreter,
            &distributions,
        )?;
        let stale_projects =
            generated::copy_generated_files(context, &imported_paths, &distributions)?;
        Ok(Self { original, distributions, stale_projects })
    }
}

/// Writes what `python -m venv --without-pip` does, replacing anything at `directory`.
fn create_virtualenv(context: &Context, directory: &Path, interpreter: &Interpreter) -> Result<()> {
    let Interpreter { base_executable, version: [major, minor, patch], .. } = interpreter;
    let writer = &context.writer;
    writer.remove_entry(directory)?;
    writer.create_ignored_directory(directory)?;
    let home = base_executable.parent().unwrap_or(base_executable).display();
    let config = format!(
        "home = {home}\ninclude-system-site-packages = false\nversion = {major}.{minor}.{patch}\n"
    );
    writer.write_file(&directory.join("pyvenv.cfg"), config)?;
    for name in ["python".to_owned(), format!("python{major}"), format!("python{major}.{minor}")] {
        writer.create_symlink(&directory.join("bin").join(name), base_executable)?;
    }
    let activation = format!(
        "export VIRTUAL_ENV={}\nexport PATH=\"$VIRTUAL_ENV/bin:$PATH\"\ndeactivate() {{ PATH=${{PATH#\"$VIRTUAL_ENV/bin:\"}}; unset VIRTUAL_ENV; }}\n",
        quote_path(&context.root.join(directory))
    );
    writer.write_file(&directory.join("bin/activate"), activation)
}
