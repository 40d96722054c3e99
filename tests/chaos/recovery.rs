//! Searching for the files that agents and users wrote in worktrees.

use std::collections::HashSet;

use crate::chaos_env::ChaosEnv;
use crate::ledger::Lines;

/// Each function prints the contents of files. Reflogs, unreachable objects and the checkouts for
/// checks are not searched, because they can be deleted at any time.
const SHELL_FUNCTIONS: &str = r#"set -e
print_blobs() {
  git rev-list --objects --no-object-names --filter=object:type=blob --filter-provided-objects "$1" |
    git cat-file --batch
}
print_files() { [ ! -d "$1" ] || find "$1" -name .git -prune -o -type f -exec awk 1 {} +; }
"#;

/// The locations in search order, each with the command that prints its contents.
const LOCATIONS: [(&str, &str); 4] = [
    ("the user's branch", "print_blobs main"),
    ("a ref", "print_blobs '--glob=refs/*'"),
    ("a worktree", "print_files ../home/worktrees"),
    ("the archive", "print_files ../home/archive"),
];

/// A file that the ledger records as written.
pub struct WrittenFile {
    /// `AUTHOR-OWNER-NUMBER.txt`, or `.log` if git ignores it. `OWNER` is a job or a task.
    pub name: String,
    /// The first location that has the file's content.
    pub location: Option<&'static str>,
}

impl WrittenFile {
    /// Returns `agent` or `user`.
    pub fn get_author(&self) -> &str {
        self.name.split('-').next().unwrap()
    }

    pub fn is_ignored(&self) -> bool {
        self.name.rsplit('.').next() == Some("log")
    }
}

/// Returns the only line of the file `name`.
pub fn format_content(name: &str) -> String {
    format!("content of {name}")
}

/// Returns each file that `ledger` records, with its location.
pub fn locate_files(chaos: &ChaosEnv, ledger: &Lines) -> Vec<WrittenFile> {
    let contents = LOCATIONS.map(|(location, command)| {
        let output = chaos.test_env.run_shell(&format!("{SHELL_FUNCTIONS}{command}"));
        (location, output.lines().map(str::to_owned).collect::<HashSet<_>>())
    });
    let locate_file = |line: &[String]| {
        let content = format_content(&line[0]);
        let found = contents.iter().find(|(_, lines)| lines.contains(&content));
        WrittenFile { name: line[0].clone(), location: found.map(|(location, _)| *location) }
    };
    ledger.find_by_prefix(&["wrote"]).into_iter().map(locate_file).collect()
}
