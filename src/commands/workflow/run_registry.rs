//! The registry of attended runs, which resolves a run id from any directory.
//!
//! Each run has a file in the home, named by its id, that contains its [`WorkflowPaths`]. The
//! registry is optional: with `--skill`, a run is found without it and without a home.

use std::fs;
use std::path::PathBuf;

use midwatch_api::workflow::WorkflowRunId;
use midwatch_config::Home;
use midwatch_workflow::{RunPaths, WorkflowPaths};

fn get_registry_directory(home: &Home) -> PathBuf {
    home.path().join("attended-runs")
}

pub fn register_run(run_paths: &RunPaths) {
    let _ = Home::locate().ok().and_then(|home| {
        fs::create_dir_all(get_registry_directory(&home)).ok()?;
        let json = serde_json::to_vec(&run_paths.workflow).ok()?;
        fs::write(get_registry_directory(&home).join(run_paths.id.to_string()), json).ok()
    });
}

pub fn unregister_runs(runs: &[WorkflowRunId]) {
    let Ok(home) = Home::locate() else { return };
    for run in runs {
        // A run that was started in another home has no entry.
        let _ = fs::remove_file(get_registry_directory(&home).join(run.to_string()));
    }
}

/// Returns the runs whose id starts with `prefix` and whose log still exists, newest first.
pub fn find_by_prefix(home: &Home, prefix: &str) -> impl Iterator<Item = RunPaths> + use<> {
    let directory = get_registry_directory(home);
    let files = fs::read_dir(&directory).into_iter().flatten().flatten();
    let mut names: Vec<_> = files.filter_map(|file| file.file_name().into_string().ok()).collect();
    names.retain(|name| name.starts_with(prefix));
    names.sort();
    let load_paths = move |name: String| {
        let workflow_paths: WorkflowPaths =
            serde_json::from_slice(&fs::read(directory.join(&name)).ok()?).ok()?;
        Some(workflow_paths.run_paths(name.parse().ok()?))
    };
    names.into_iter().rev().filter_map(load_paths).filter(|run_paths| run_paths.log_path().exists())
}
