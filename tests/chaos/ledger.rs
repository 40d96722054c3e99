//! An append-only file in which clients, commands and agents record their actions and observations.
//!
//! | Line | Meaning |
//! |---|---|
//! | `began JOB LANE PID`, `ended …` | A job ran. A lane may run only one job at a time. |
//! | `needs JOB N`, `passed JOB` | The job's check requires N lines; the check passed |
//! | `saw STEP [ANSWER]` | A workflow's program was given the step's result |
//! | `asking JOB`, `accepted JOB ID` | A prompt is about to be sent; work was acknowledged |
//! | `told ID STATUS [TURN]`, `stopped ID`, `merged ID` | A client received this result |
//! | `answered ID VALUE` | The answer to a request, or to a run's question, was acknowledged |
//! | `rerun RUN`, `noticed ID` | The user is about to approve a rerun; the user saw a notice |
//! | `claimed TASK TOKEN NOW UNTIL`, `letting-go TASK TOKEN`, `completed TASK` | A lease was granted; is being released; was completed |
//! | `wrote FILE` | An agent or a user wrote the line `content of FILE` to a new file in a worktree |
//! | `unignored JOB`, `resolved JOB` | An agent stopped ignoring a file; it resolved a conflict |
//! | `followed-up ID`, `cleaned ID` | A follow-up was acknowledged; so was `task clean --force` |
//! | `woke EVENT` | A wake was acknowledged as sent |

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

pub struct Ledger {
    path: PathBuf,
    file: File,
}

impl Ledger {
    pub fn create(path: PathBuf) -> Self {
        Self { file: File::options().append(true).create(true).open(&path).unwrap(), path }
    }

    pub fn append(&self, words: &[&str]) {
        (&self.file).write_all((words.join(" ") + "\n").as_bytes()).unwrap();
    }

    pub fn size(&self) -> u64 {
        self.file.metadata().unwrap().len()
    }

    pub fn read(&self) -> Lines {
        let words = |line: &str| line.split_whitespace().map(str::to_owned).collect();
        Lines(fs::read_to_string(&self.path).unwrap().lines().map(words).collect())
    }
}

pub struct Lines(Vec<Vec<String>>);

impl Lines {
    pub fn iter(&self) -> impl Iterator<Item = Vec<&str>> {
        self.0.iter().map(|line| line.iter().map(String::as_str).collect())
    }

    /// Returns the remaining words of each line that begins with the words `start`.
    pub fn find_by_prefix(&self, start: &[&str]) -> Vec<&[String]> {
        let lines = self.0.iter().filter_map(|line| line.split_at_checked(start.len()));
        lines.filter(|(head, _)| *head == start).map(|(_, rest)| rest).collect()
    }

    pub fn count(&self, start: &[&str]) -> usize {
        self.find_by_prefix(start).len()
    }
}
