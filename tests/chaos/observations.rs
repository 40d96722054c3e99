//! The checker's input, as plain JSON and text.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::chaos_env::{ChaosEnv, ClientResult, items, text};
use crate::ledger::Lines;
use crate::recheck::{Recheck, recheck_commits};
use crate::recovery::{WrittenFile, locate_files};

pub type Counters = BTreeMap<String, u64>;

pub fn increment(tally: &mut Counters, name: String) {
    *tally.entry(name).or_default() += 1;
}

/// The events of each log, by its id.
pub type Logs = BTreeMap<String, Vec<Value>>;

pub struct Observations<'a> {
    chaos: &'a ChaosEnv,
    pub sessions: Logs,
    pub runs: Logs,
    /// The JSON of each task and its events, by task id.
    pub tasks: BTreeMap<String, (Value, Vec<Value>)>,
    pub wakes: Vec<Value>,
    pub inbox: Value,
    /// The payloads that the `turn.ended` hook received.
    pub hook_payloads: Vec<Value>,
    pub ledger: Lines,
    pub rechecks: Vec<Recheck>,
    pub written_files: Vec<WrittenFile>,
}

impl<'a> Observations<'a> {
    pub fn collect(chaos: &'a ChaosEnv) -> ClientResult<Self> {
        let path = |path| chaos.test_env.path(path);
        let sessions = list_directory(&path("../home/sessions"));
        let sessions = sessions.map(|directory| {
            (get_file_stem(&directory), read_json_lines(&directory.join("log.jsonl")))
        });
        let directories = list_directory(&path("../user")).map(|directory| directory.join("runs"));
        let files = directories
            .chain([path("../home/workflow-runs")])
            .flat_map(|path| list_directory(&path));
        let runs =
            files.filter(|file| file.extension().is_some_and(|extension| extension == "jsonl"));
        let mut observations = Self {
            chaos,
            sessions: sessions.collect(),
            runs: runs.map(|log| (get_file_stem(&log), read_json_lines(&log))).collect(),
            tasks: load_tasks(chaos)?,
            wakes: load_wakes(chaos)?,
            inbox: chaos.run_with_retry("inbox")?,
            hook_payloads: read_json_lines(&path("../user/hooked")),
            // Read last, so that the ledger has the effects of every logged event.
            ledger: chaos.ledger.read(),
            rechecks: Vec::new(),
            written_files: Vec::new(),
        };
        for (task, log) in observations.tasks.values() {
            observations.rechecks.extend(recheck_commits(chaos, task, log));
        }
        observations.written_files = locate_files(chaos, &observations.ledger);
        Ok(observations)
    }

    /// Returns the number of lines of `file` in `commit`.
    pub fn count_lines(&self, commit: &str, file: &str) -> usize {
        let mut git =
            self.chaos.test_env.build_command("git", &["show", &format!("{commit}:{file}")]);
        String::from_utf8_lossy(&git.output().unwrap().stdout).lines().count()
    }

    /// Counts the executed work by kind and outcome.
    pub fn count_work(&self) -> Counters {
        let mut tally = Counters::new();
        for event in self.sessions.values().flatten() {
            match text(&event["type"]) {
                "turn.ended" => {
                    let outcome = event["error"]["code"].as_str().unwrap_or("done");
                    increment(&mut tally, format!("turns: {outcome}"));
                }
                "session.opened" if event["spec"]["task"].is_string() => {
                    increment(&mut tally, "A2A workers".into());
                }
                kind @ ("session.opened" | "session.parked" | "permission.answered") => {
                    increment(&mut tally, kind.into());
                }
                _ => {}
            }
        }
        for event in self.runs.values().flatten() {
            if let kind @ ("operation.completed" | "run.completed" | "run.blocked") =
                text(&event["type"])
            {
                increment(&mut tally, format!("workflows: {kind}"));
            }
        }
        for (task, log) in self.tasks.values() {
            for event in log.iter().filter(|event| event["type"] == "run.failed") {
                increment(&mut tally, format!("failed runs: {}", text(&event["error"]["code"])));
            }
            for event in log.iter().filter(|event| event["type"] == "run.needs_attention") {
                let code = text(&event["error"]["code"]);
                increment(&mut tally, format!("runs that needed attention: {code}"));
            }
            let kind = if task["parent"].is_string() { "child tasks" } else { "tasks" };
            increment(&mut tally, format!("{kind}: {}", text(&task["status"])));
        }
        let actions = ["claimed", "merged", "resolved", "unignored", "followed-up", "cleaned"];
        for line in self.ledger.iter().filter(|line| actions.contains(&line[0])) {
            increment(&mut tally, format!("tasks: {}", line[0]));
        }
        for recheck in &self.rechecks {
            increment(&mut tally, format!("rechecked commits: {}", recheck.event_type));
        }
        for file in &self.written_files {
            let kind = if file.is_ignored() { "ignored" } else { "not ignored" };
            increment(&mut tally, format!("files by {}: {kind}", file.get_author()));
            let location = file.location.unwrap_or("nowhere");
            increment(&mut tally, format!("files recovered from: {location}"));
        }
        self.wakes
            .iter()
            .for_each(|wake| increment(&mut tally, format!("wakes: {}", text(&wake["result"]))));
        tally
    }
}

fn load_tasks(chaos: &ChaosEnv) -> ClientResult<BTreeMap<String, (Value, Vec<Value>)>> {
    let listed = chaos.run_with_retry("task ls --limit 1000000")?;
    let with_log = |task: &Value| {
        let log = chaos.run_with_retry(&format!("logs {}", text(&task["id"])))?;
        Ok((text(&task["id"]).to_owned(), (task.clone(), items(&log).to_vec())))
    };
    items(&listed).iter().map(with_log).collect()
}

fn load_wakes(chaos: &ChaosEnv) -> ClientResult<Vec<Value>> {
    let mut wakes: Vec<Value> = Vec::new();
    loop {
        let before = wakes.last().map(|oldest| format!("--before {}", text(&oldest["event_id"])));
        let command_line = format!("heartbeat events --limit 1000 {}", before.unwrap_or_default());
        match items(&chaos.run_with_retry(&command_line)?) {
            [] => return Ok(wakes),
            page => wakes.extend_from_slice(page),
        }
    }
}

fn list_directory(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().map(|entry| entry.unwrap().path())
}

fn get_file_stem(path: &Path) -> String {
    path.file_stem().unwrap().to_string_lossy().into_owned()
}

/// Parses a JSON Lines file. An invalid line becomes `null`, which the checker reports as a gap.
fn read_json_lines(path: &Path) -> Vec<Value> {
    let text = fs::read_to_string(path).unwrap_or_default();
    text.lines().map(|line| serde_json::from_str(line).unwrap_or_default()).collect()
}
