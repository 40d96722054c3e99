//! Translates [`PathRules`] to Landlock rules, which can only allow access to entire
//! subtrees.

use std::path::PathBuf;
use std::{fs, io};

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, RulesetError, Scope, path_beneath_rules,
};

use crate::PathRules;

/// The ABI of Linux 6.2. Older ones cannot prevent the truncation of files.
const MIN_ABI: ABI = ABI::V3;
/// The ABI that is used if available. It also restricts signals and sockets.
const MAX_ABI: ABI = ABI::V9;

const DEVICES: [&str; 7] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/tty", "/dev/ptmx", "/dev/pts", "/dev/shm"];

pub(super) fn create_ruleset() -> io::Result<RulesetCreated> {
    let create = || -> Result<_, RulesetError> {
        Ruleset::default()
            .set_compatibility(CompatLevel::HardRequirement)
            .handle_access(AccessFs::from_all(MIN_ABI))?
            .set_compatibility(CompatLevel::BestEffort)
            .handle_access(AccessFs::from_all(MAX_ABI))?
            .scope(Scope::from_all(MAX_ABI))?
            .create()
    };
    create().map_err(|cause| {
        io::Error::other(format!("it needs Landlock, of Linux 6.2 or newer: {cause}"))
    })
}

pub(super) fn enforce_rules(rules: &PathRules) -> io::Result<()> {
    let PathRules { denied, readable, writable, sockets, .. } = rules;
    let denied: Vec<_> = denied.iter().flat_map(fs::canonicalize).collect();
    let denied = denied.as_slice();
    let writable = writable
        .iter()
        .flat_map(fs::canonicalize)
        .flat_map(|path| list_subtrees_excluding(denied, path));
    let (read, write) = (AccessFs::from_read(MAX_ABI), AccessFs::from_all(MAX_ABI));
    let rules = path_beneath_rules(list_subtrees_excluding(denied, "/".into()), read)
        .chain(path_beneath_rules(["/"], AccessFs::ReadDir))
        .chain(path_beneath_rules(readable, read))
        .chain(path_beneath_rules(sockets, write))
        .chain(path_beneath_rules(DEVICES, write))
        .chain(path_beneath_rules(writable, write));
    let restricted = create_ruleset()?.add_rules(rules).and_then(RulesetCreated::restrict_self);
    restricted.map(drop).map_err(io::Error::other)
}

/// Returns the subtrees that cover `root` except for `excluded`. Symlinks are skipped, because a
/// rule would apply to their targets.
fn list_subtrees_excluding(excluded: &[PathBuf], root: PathBuf) -> Vec<PathBuf> {
    if excluded.contains(&root) {
        return Vec::new();
    } else if !excluded.iter().any(|excluded_path| excluded_path.starts_with(&root)) {
        return vec![root];
    }
    let paths = fs::read_dir(root).into_iter().flatten().flatten().map(|entry| entry.path());
    paths
        .filter(|path| !path.is_symlink())
        .flat_map(|path| list_subtrees_excluding(excluded, path))
        .collect()
}
