//! Go workspaces and module downloads. Go's caches are content-addressed, so they can be shared.

use std::path::{Path, PathBuf};

use midwatch_api::Result;
use midwatch_api::ops::Environment;

use crate::context::{Context, STATE_DIRECTORY, set_path_variable};
use crate::files;
use crate::plan::SetupPlan;
use crate::redirect::PathMap;

const DEFAULT_PROXY: &str = "https://proxy.golang.org,direct";

/// Returns the user's `go.work`, if it is not part of the repository.
pub fn find_external_workspace(context: &Context) -> Option<PathBuf> {
    context.find_source_projects("go.mod").next()?;
    let file = match context.get_variable("GOWORK") {
        Some("off") => return None,
        Some("auto") | None => (context.source.join(context.prefix).ancestors())
            .map(|directory| directory.join("go.work"))
            .find(|file| file.is_file())?,
        Some(file) => PathBuf::from(file),
    };
    let relative = context.source.locate_path(&file);
    (file.is_file() && relative.is_none_or(|path| context.source.is_ignored(&path))).then_some(file)
}

/// Writes a copy of the external workspace in which the source's modules are the root's.
pub fn prepare_workspace(context: &Context, paths: &PathMap, plan: &mut SetupPlan) -> Result<()> {
    let Some(original) = find_external_workspace(context) else { return Ok(()) };
    let text = files::read_text(&original).unwrap_or_default();
    let rewritten = rewrite_workspace(&text, |module| {
        let absolute = files::normalize_path(&original.with_file_name("").join(module));
        paths.redirect_path(&absolute).unwrap_or(absolute)
    });
    let directory = Path::new(STATE_DIRECTORY);
    context.writer.create_ignored_directory(directory)?;
    context.writer.write_file(&directory.join("go.work"), rewritten)?;
    if let Some(checksums) = files::read_bytes(&original.with_added_extension("sum")) {
        context.writer.write_file(&directory.join("go.work.sum"), checksums)?;
    }
    plan.add_description(&format!("a copy of {} that uses this checkout", original.display()));
    Ok(())
}

/// Sets `GOWORK` to the rewritten workspace, and the module variables of a confined checkout.
pub fn set_variables(context: &Context, environment: &mut Environment) {
    if find_external_workspace(context).is_some() {
        let workspace = context.root.join(STATE_DIRECTORY).join("go.work");
        set_path_variable(environment, "GOWORK", &workspace);
    }
    if context.is_confined && context.find_source_projects("go.mod").next().is_some() {
        set_confined_variables(context, environment);
    }
}

/// Fills the checkout's module cache from the user's, and keeps it removable.
fn set_confined_variables(context: &Context, environment: &mut Environment) {
    let flags =
        environment.get("GOFLAGS").map(str::to_owned).or_else(|| read_setting(context, "GOFLAGS"));
    let flags = format!("-modcacherw {}", flags.unwrap_or_default());
    environment.0.insert("GOFLAGS".into(), flags.trim_end().to_owned());

    let module_cache = read_setting(context, "GOMODCACHE")
        .map(PathBuf::from)
        .or_else(|| Some(context.get_directory_or_default("GOPATH", "go")?.join("pkg/mod")));
    if let Some(module_cache) = module_cache {
        let fallback = read_setting(context, "GOPROXY").unwrap_or_else(|| DEFAULT_PROXY.into());
        let proxy = format!("file://{}/cache/download,{fallback}", module_cache.display());
        environment.0.insert("GOPROXY".into(), proxy);
    }
}

/// Returns the variable `name`, or else the value that `go env -w` stored.
fn read_setting(context: &Context, name: &str) -> Option<String> {
    context.get_variable(name).map(str::to_owned).or_else(|| {
        let default =
            if cfg!(target_os = "macos") { "Library/Application Support" } else { ".config" };
        let directory = context.get_directory_or_default("XDG_CONFIG_HOME", default)?;
        let file = context.get_variable("GOENV").map_or(directory.join("go/env"), PathBuf::from);
        let text = files::read_text(&file)?;
        text.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    })
}

/// Returns the `go.work` in `text` with each module directory replaced by the result of `resolve`.
fn rewrite_workspace(text: &str, resolve: impl Fn(&str) -> PathBuf) -> String {
    let mut block_directive = None;
    let mut rewritten = String::new();
    for line in text.lines() {
        let line = line.split("//").next().unwrap_or_default().trim();
        let directory = match (line.split_once("=>"), line.strip_prefix("use")) {
            _ if let Some(directive) = line.strip_suffix('(') => {
                block_directive = Some(directive.trim());
                ""
            }
            _ if line == ")" => {
                block_directive = None;
                ""
            }
            (Some((_, target)), _)
                if target.trim_start_matches([' ', '"']).starts_with(['.', '/']) =>
            {
                target
            }
            _ if block_directive == Some("use") => line,
            (None, Some(argument)) if block_directive.is_none() => argument,
            _ => "",
        };
        let directory = directory.trim_start();
        rewritten.push_str(&line[..line.len() - directory.len()]);
        if !directory.is_empty() {
            // A JSON string is also a Go string.
            let resolved = resolve(directory.trim_matches(['"', '`']));
            rewritten.push_str(&serde_json::Value::from(resolved.to_string_lossy()).to_string());
        }
        rewritten.push('\n');
    }
    rewritten
}
