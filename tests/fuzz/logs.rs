//! Fuzzes log readers, with seeds that the real binary writes.

use std::fs;
use std::path::Path;

use midwatch_api::Seq;
use midwatch_fuzz::Fuzzer;
use midwatch_journal::Journal;
use midwatch_session::Follower;
use midwatch_testkit::TestEnv;
use midwatch_workflow::{RunLogReader, Timeline, WorkflowPaths};

use crate::JSON;

/// Removes `path` before writing, because overwriting a file triggers a slow flush to disk.
fn recreate_file(path: &Path, bytes: &[u8]) {
    let _ = fs::remove_file(path);
    fs::write(path, bytes).unwrap();
}

#[test]
fn fuzzed_journals_keep_complete_lines_and_accept_appends() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("log");
    Fuzzer::new(&["{\"a\":1}\n[2]\n\"three\"\n"], JSON).cases(100).fuzz_bytes(|bytes| {
        recreate_file(&path, bytes);
        Journal::open(&path).unwrap().append(&["new"]).unwrap();
        let (mut reader, mut lines) = (midwatch_journal::Reader::open(&path).unwrap(), Vec::new());
        while let Some(line) = reader.next_line().unwrap() {
            lines.push(line.to_vec());
        }
        assert_eq!(lines.pop().unwrap(), b"\"new\"\n");
        let complete_length =
            bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        let kept = lines.concat();
        assert!(kept == bytes[..complete_length] || kept == [bytes, b"\n"].concat());
        true
    });
}

#[test]
fn fuzzed_session_logs_replay_or_fail_with_the_log_path() {
    let test_env = TestEnv::new(env!("CARGO_BIN_EXE_midwatch"));
    let steps = "{ say = 'a' }, { run = 'true' }, { spend = { tokens = 1, usd = 1.0 } }";
    test_env.write_file("script.toml", format!("[[reply]]\nsteps = [{steps}]"));
    test_env.run_shell(
        "midwatch run go -a scripted --script script.toml --name s --allow true --verify true \
         && ! midwatch send s more --verify false --attempts 2 && midwatch stop s",
    );
    let seed = test_env.run_shell("cat ../home/sessions/*/log.jsonl");
    let path = test_env.path("log.jsonl");
    Fuzzer::new(&[&seed], JSON).cases(300).fuzz_bytes(|bytes| {
        recreate_file(&path, bytes);
        let fold = || {
            let mut follower = Follower::open(&path)?;
            while let Some((_, ended)) = follower.apply_next_record()? {
                let state = follower.state();
                for turn in state.open_turns().cloned().chain(ended) {
                    assert_eq!(state.build_snapshot(turn).id, state.spec.id);
                }
                state.finalize_after_exit();
            }
            Ok::<_, midwatch_api::Error>(())
        };
        fold().inspect_err(|error| assert!(error.message.contains("log.jsonl"), "{error}")).is_ok()
    });
}

#[test]
fn fuzzed_run_logs_are_rejected_if_a_hashed_line_changed() {
    let test_env = TestEnv::new(env!("CARGO_BIN_EXE_midwatch"));
    test_env.write_file("flow/workflow.toml", "run = ['sh', 'main.sh']");
    test_env.write_file(
        "flow/main.sh",
        "midwatch step run a true; midwatch step sleep b 1ms; midwatch step require c true
         midwatch step done 1",
    );
    test_env.run_cli(&["workflow", "run", "flow"]).assert_exit_code(0);
    let run_paths =
        WorkflowPaths::new(&test_env.path("flow"), None).unwrap().list_runs().unwrap().remove(0);
    let hashed_log = fs::read_to_string(run_paths.log_path()).unwrap();
    // Yield writes logs without hashes, so any mutation reaches the state machine.
    let unhashed_log =
        hashed_log.lines().flat_map(|line| [line.rsplit_once(r#","hash""#).unwrap().0, "}\n"]);

    Fuzzer::new(&[&hashed_log, &unhashed_log.collect::<String>()], JSON).cases(500).fuzz_bytes(
        |bytes| {
            recreate_file(&run_paths.log_path(), bytes);
            let Ok(reader) = RunLogReader::open(&run_paths) else { return false };
            let snapshot = reader.state().snapshot(&run_paths, false, None);
            let event_count = Timeline::open(&run_paths, Seq(0)).unwrap().count();
            assert_eq!(event_count as u64, snapshot.seq.0);
            let read = String::from_utf8_lossy(bytes);
            let mut lines = read.lines().take(event_count).zip(hashed_log.lines());
            assert!(lines.all(|(line, written)| line == written || !line.contains(r#","hash":""#)));
            true
        },
    );
}
