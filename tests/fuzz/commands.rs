//! Fuzzes commands, globs and git's output, with the real shell and git as oracles.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use midwatch_api::ops::Environment;
use midwatch_api::permission::Permissions;
use midwatch_fuzz::Fuzzer;
use midwatch_git::Git;
use midwatch_protect::ProtectedGlob;
use midwatch_session::pattern;
use midwatch_session::policy::CommandPolicy;
use midwatch_testkit::TestEnv;

fn is_allowed(pattern: &str, command: &str) -> bool {
    let (allow, directory) = (&[pattern.to_owned()], Path::new("/work"));
    let permissions = Permissions::ApproveEdits;
    CommandPolicy { permissions, allow, saved_patterns: &[], verify: None, directory }
        .find_allow_rule(command)
        .is_some()
}

#[test]
fn fuzzed_allowed_commands_run_no_other_program_and_write_no_file() {
    let directory = tempfile::tempdir().unwrap();
    let seeds =
        [r#"safe a 'b; other' "c\" other" \; other"#, "safe x 2>&1 && safe y | safe\nsafe z; safe"];
    let words =
        "other¦ other ¦safe ¦;¦&¦|¦$(other)¦`other`¦$x¦(¦)¦{ ¦}¦>f¦<f¦2>&1¦>&2¦#¦\\\n¦*¦!¦=";
    Fuzzer::new(&seeds, words).fuzz_text(|command| {
        assert!(is_allowed(&pattern::escape_command(command), command));
        if !is_allowed("safe *", command) || command.contains('\0') {
            return false;
        }
        // With an empty PATH, the shell runs only these functions and builtins, and reports any
        // other command as not found.
        let script = "safe() { :; }; other() { echo ran >ran; }; eval \"$0\"; wait";
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", script, command]).env_clear().env("PATH", directory.path());
        let output = shell.current_dir(&directory).stdin(Stdio::null()).output().unwrap();
        let mut written = fs::read_dir(&directory).unwrap().map(|file| file.unwrap().path());
        assert_eq!(written.next().inspect(|file| fs::remove_file(file).unwrap()), None);
        assert!(!String::from_utf8_lossy(&output.stderr).contains(": not found"), "{output:?}");
        true
    });
}

#[test]
fn fuzzed_patterns_match_their_own_wildcard_expansion() {
    Fuzzer::new(&["cargo test *", "git * --stat *.rs"], "*¦**¦ *¦a").fuzz_text(|pattern| {
        let is_plain = pattern
            .chars()
            .all(|character| character.is_alphanumeric() || " *.-".contains(character));
        let is_single_spaced = pattern.split(' ').all(|word| !word.is_empty());
        let matches = is_allowed(pattern, &pattern.replace('*', "xy"));
        assert!(matches || !is_plain || !is_single_spaced);
        matches
    });
}

#[test]
fn fuzzed_globs_protect_all_descendants_of_a_named_directory() {
    let seeds = ["tests/**", "./src/{a,b}/*.rs", "/work/[a-c]?.lock", "docs/"];
    Fuzzer::new(&seeds, "*¦**¦/¦{¦}¦,¦[¦]¦!¦?¦.¦..").cases(200).fuzz_text(|glob| {
        let Ok(protected) = ProtectedGlob::new(Path::new("/work"), glob) else { return false };
        let name = &protected.glob;
        if !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            assert!(
                protected.is_match(format!("a/{name}/b/c"))
                    && !protected.is_match(format!("{name}x"))
            );
        }
        true
    });
}

#[test]
fn fuzzed_file_names_round_trip_through_git_diff() {
    let test_env = TestEnv::new(env!("CARGO_BIN_EXE_midwatch"));
    let empty = test_env.run_shell("git init -q && git read-tree --empty && git write-tree");
    let path = ("PATH".to_owned(), test_env.path("../bin").display().to_string());
    let environment = Arc::new(Environment([path].into()));
    let git = Git::new(&test_env.path(""), environment);
    let empty: midwatch_api::TreeId = empty.trim().parse().unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();

    let fuzzer = Fuzzer::new(&["notes.txt", "1\t2\t\"a b\" => c"], "\t¦\n¦-¦*¦:¦{a => b}");
    fuzzer.cases(30).fuzz_text(|name| {
        let file = git.directory().join(format!("f{name}"));
        if name.contains('/') || fs::write(&file, "one\ntwo\n").is_err() {
            return false;
        }
        let tree = runtime.block_on(git.create_snapshot()).unwrap();
        fs::remove_file(file).unwrap();
        let diff = runtime.block_on(git.diff(&empty, &tree));
        let files =
            diff.unwrap().files.into_iter().map(|file| (file.path, file.added, file.removed));
        assert_eq!(files.collect::<Vec<_>>(), [(format!("f{name}"), Some(2), Some(0))]);
        true
    });
}
