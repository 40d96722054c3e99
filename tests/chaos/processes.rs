//! Finds and kills the processes of one `ChaosEnv`, which are identified by their `HOME`.

use std::fs;

use midwatch_process::ProcessId;

use crate::chaos_env::ChaosEnv;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Daemon,
    Worker,
    Driver,
    Agent,
    Relay,
    /// A workflow's script, or its call of `midwatch step`.
    Program,
    Client,
    DaemonReaper,
    WorkerReaper,
    DriverReaper,
    /// The reaper of a check or a hook.
    CommandReaper,
    /// A git process in the user's own checkout, whose locks and files only the user may repair.
    UserGit,
    Other,
}

pub struct Process {
    pub id: ProcessId,
    pub parent: u32,
    pub role: Role,
    pub command: String,
    pub owner: String,
}

pub fn list_processes(chaos: &ChaosEnv) -> Vec<Process> {
    let home_entry = format!("HOME={}", chaos.create_directory("").display());
    let directories = fs::read_dir("/proc").unwrap().flatten();
    let pids = directories.filter_map(|directory| directory.file_name().to_str()?.parse().ok());
    pids.filter_map(|pid| read_process(pid, home_entry.trim_end_matches('/'))).collect()
}

/// Kills the processes that match `predicate`, and returns whether any matched.
pub fn kill_all(chaos: &ChaosEnv, predicate: impl Fn(&Process) -> bool) -> bool {
    let kill = || {
        list_processes(chaos).into_iter().filter(&predicate).map(|victim| victim.id.kill()).count()
    };
    // The second pass kills children that were spawned during the first.
    kill() + kill() > 0
}

fn read_process(pid: u32, home_entry: &str) -> Option<Process> {
    // Read the identity first, so that it cannot match a later process that reuses `pid`.
    let id = ProcessId::from_pid(pid)?;
    let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).ok();
    let environment =
        read("environ").filter(|environ| environ.split('\0').any(|pair| pair == home_entry))?;
    let owner = environment.split('\0').find_map(|pair| pair.strip_prefix("MIDWATCH_OWNER="));
    let owner = owner.unwrap_or("nobody").to_owned();
    let parent = read("stat")?.rsplit(')').next()?.split_whitespace().nth(1)?.parse().ok()?;
    let command = read("cmdline")?.replace('\0', " ");
    let role =
        if owner.ends_with("/checkout") { Role::UserGit } else { classify_command(&command) };
    Some(Process { id, parent, role, command, owner })
}

fn classify_command(command: &str) -> Role {
    let words: Vec<_> =
        command.split_whitespace().filter_map(|word| word.rsplit('/').next()).collect();
    match words[..] {
        ["midwatch", "__keep", "restart", ..] => Role::DaemonReaper,
        ["midwatch", "__keep", _, _, "__worker", ..] => Role::WorkerReaper,
        ["midwatch", "__keep", _, _, "__drive", ..] => Role::DriverReaper,
        ["midwatch", "__keep", ..] => Role::CommandReaper,
        ["midwatch", "daemon", "run", ..] => Role::Daemon,
        ["midwatch", "__worker", ..] => Role::Worker,
        ["midwatch", "__drive", ..] => Role::Driver,
        ["midwatch", "__relay", ..] => Role::Relay,
        ["midwatch", "scripted-agent", ..] => Role::Agent,
        ["midwatch", "step", ..] | ["sh", "main.sh"] => Role::Program,
        ["midwatch", ..] => Role::Client,
        _ => Role::Other,
    }
}
