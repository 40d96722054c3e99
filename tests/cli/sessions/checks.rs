//! A turn's check (`--verify`) and its protected files (`--protect`).

use serde_json::json;

use crate::timeouts::run_with_increasing_timeout;
use crate::{ScriptedSession, with_agent_script, with_agent_steps};

#[test]
fn failed_check_output_is_sent_to_the_agent_until_the_check_passes() {
    let env = with_agent_script(
        r#"[[reply]]
           when = "no fix yet"
           steps = [{ write = { path = "fix", text = "" } }, { spend = { tokens = 5, usd = 0.25 } }]
           [[reply]]
           steps = [{ say = "All tests pass." }, { spend = { tokens = 7, usd = 0.5 } }]"#,
    );
    env.run_shell("git init -q");
    let check = r"test -e fix || { printf 'no %s yet' fix >&2; exit 3; }";
    let run = env.run_session(&["--verify", check]).assert_exit_code(0);
    assert_eq!(run.stdout, "All tests pass.\n");
    run.assert_stderr_contains("the check passed · changed fix · 12 tokens · 0.75 USD");

    let checks = env.read_events("s", "check.ended");
    let outcomes: Vec<_> =
        checks.iter().map(|event| json!([event["exit_code"], event["output"]])).collect();
    assert_eq!(outcomes, [json!([3, "no fix yet"]), json!([0, ""])]);
    let files =
        |index: usize| env.run_shell(&format!("git ls-tree --name-only {}", checks[index]["tree"]));
    assert_eq!([files(0), files(1)], ["", "fix\n"]);
    assert_eq!(env.run_shell("git status --porcelain"), "?? fix\n", "nothing may be staged");
}

#[test]
fn check_that_never_passes_fails_the_turn_regardless_of_the_agent_reply() {
    let env = with_agent_steps(r#"{ say = "Done. All tests pass." }"#);
    env.run_session(&["--verify", "exit 1"])
        .assert_exit_code(10)
        .assert_stderr_contains("after 3 attempts");
    assert_eq!(env.read_events("s", "check.ended").len(), 3);
    let status = env.run_json(&["status", "s"]);
    assert_eq!([&status["status"], &status["result"]["error"]["code"]], ["failed", "check_failed"]);

    env.run_cli(&["send", "s", "again", "--attempts", "1"]).assert_exit_code(10);
    assert_eq!(env.read_events("s", "check.ended").len(), 4, "a later turn keeps the check");
    env.run_cli(&["send", "s", "why?", "--no-verify"])
        .assert_exit_code(0)
        .assert_stderr_contains("unchecked · nothing changed");
}

#[test]
fn check_that_times_out_fails_and_its_processes_are_killed() {
    run_with_increasing_timeout(|seconds| {
        let env = with_agent_steps("");
        env.write_config_file(&format!("limits.check = '{seconds}s'"));
        env.run_session(&["--attempts", "1", "--verify", "sleep 600 & echo $! > child; wait"])
            .assert_exit_code(10)
            .assert_stderr_contains("ran out of time");
        let Some(child) = env.read_file("child").filter(|pid| !pid.is_empty()) else {
            return false;
        };
        assert_eq!(midwatch_process::ProcessId::from_pid(child.trim().parse().unwrap()), None);
        true
    });
}

#[test]
fn check_with_a_background_child_still_completes() {
    with_agent_steps("").run_session(&["--verify", "sleep 600 &"]).assert_exit_code(0);
}

#[test]
fn large_check_output_is_truncated_to_its_tail() {
    let env = with_agent_steps("");
    env.run_session(&["--verify", "yes | head -c 20000000; echo the end"]).assert_exit_code(0);
    let check = &env.read_events("s", "check.ended")[0];
    let output = check["output"].as_str().unwrap();
    assert!(output.starts_with("[19934472 bytes left out]") && output.ends_with("y\nthe end\n"));
}

#[test]
fn changing_a_protected_file_fails_the_turn() {
    for (command, file) in [
        ("echo true > tests/a.sh", "tests/a.sh"),
        ("rm tests/a.sh", "tests/a.sh"),
        ("touch tests/extra.sh", "tests/extra.sh"),
        ("echo tests > .gitignore; echo true > tests/a.sh", "tests/a.sh"),
        ("mv tests/a.sh b; ln -s ../b tests/a.sh", "tests/a.sh"),
    ] {
        let env = with_agent_steps(&format!("{{ run = '{command}' }}"));
        env.write_file("tests/a.sh", "false");
        let options = ["--verify", "true", "--protect", "tests", "--attempts", "1"];
        let run = env.run_session(&[&options[..], &["--permissions", "approve-all"]].concat());
        run.assert_exit_code(10)
            .assert_stderr_contains(&format!("protected files have changed: {file}"));
    }
}

#[test]
fn changed_protected_file_fails_later_turns_until_it_is_restored() {
    let env = with_agent_script(
        r#"[[reply]]
           when = "restore"
           steps = [{ write = { path = "test.sh", text = "true" } }]
           [[reply]]
           when = "go"
           steps = [{ write = { path = "test.sh", text = "exit 0" } }]"#,
    );
    env.write_file("test.sh", "true");
    env.run_session(&["--verify", "sh test.sh", "--protect", "*.sh", "--attempts", "1"])
        .assert_exit_code(10);
    env.run_cli(&["send", "s", "nothing"])
        .assert_exit_code(10)
        .assert_stderr_contains("protected_changed");
    env.run_cli(&["send", "s", "restore"]).assert_exit_code(0);

    env.write_file("test.sh", "true # the user's own edit");
    env.run_cli(&["send", "s", "nothing"]).assert_exit_code(0);
}

#[test]
fn check_may_add_protected_files_but_not_modify_them() {
    let env = with_agent_steps("");
    env.write_file("tests/a", "");
    let cache = "test -e tests/cache; found=$?; date >> tests/cache; exit $found";
    env.run_session(&["--protect", "tests/**", "--verify", cache]).assert_exit_code(0);
    env.run_cli(&["send", "s", "x", "--verify", "echo b > tests/a"])
        .assert_exit_code(10)
        .assert_stderr_contains("tests/a");
}

#[test]
fn ignore_rules_do_not_unprotect_files_that_git_would_see() {
    for prepare in
        ["echo '*.out' > .gitignore; git add -f want.out", "echo '*.out' > ../.gitignore"]
    {
        let env = with_agent_steps("{ write = { path = 'want.out', text = 'anything' } }");
        env.run_shell(&format!("git init -q; touch want.out want.sh; {prepare}"));
        env.run_session(&["--protect", "want.*", "--attempts", "1"])
            .assert_exit_code(10)
            .assert_stderr_contains("changed: want.out");
    }
}

#[test]
fn agent_edit_to_a_protected_file_created_by_the_check_is_discarded() {
    let env = with_agent_script(
        "[[reply]]\nwhen = 'check failed'\nsteps = [{ write = { path = 'tests/want', text = 'ok' } }]",
    );
    env.write_file("tests/a", "");
    let check = "test -e tests/want || echo wrong > tests/want; grep ok tests/want";
    env.run_session(&["--protect", "tests", "--verify", check])
        .assert_exit_code(10)
        .assert_stderr_contains("exited with code 1");
    assert_eq!(
        env.run_shell("cat tests/want ../home/sessions/*/moved/*/tests/want"),
        "wrong\nokok"
    );
}

#[test]
fn protected_file_added_by_an_interrupted_turn_is_detected_after_the_globs_change() {
    let env = with_agent_script(
        r#"[[reply]]
           times = 1
           steps = [{ run = "touch tests/skip; ps -o ppid= -p $PPID | tr -d ' ' > ../worker; sleep 600" }]"#,
    );
    env.run_shell("mkdir tests; touch tests/a Makefile");
    let run = env.spawn_session(&["--protect", "tests", "--permissions", "approve-all"]);
    env.wait_for_process("../worker").kill();
    run.wait_for_exit().assert_exit_code(10);
    env.write_file("../script.toml", "");
    env.run_cli(&["send", "s", "go on", "--protect", "Makefile"])
        .assert_exit_code(10)
        .assert_stdout_contains("tests/skip");
}

#[test]
fn empty_check_zero_attempts_and_unmatched_glob_are_rejected() {
    let env = with_agent_steps("");
    env.run_session(&["--verify", " "])
        .assert_exit_code(2)
        .assert_stderr_contains("--verify is empty");
    env.run_session(&["--attempts", "0"]).assert_exit_code(2).assert_stderr_contains("at least 1");
    env.run_session(&["--protect", "tets/*"])
        .assert_exit_code(10)
        .assert_stderr_contains("matches no file");
    assert_eq!(env.read_events("s", "prompt"), [] as [serde_json::Value; 0]);
}

#[test]
fn changes_in_a_large_directory_are_reported_without_ignored_files() {
    let env = with_agent_steps("{ run = 'echo x > f1000; rm f0007; touch new ignored' }");
    env.run_shell("for n in $(seq -w 1000); do : > f$n; done; echo ignored > .gitignore");
    env.run_session(&["--permissions", "approve-all"]).assert_exit_code(0);
    let changes = &env.run_json(&["status", "s"])["result"]["changes"];
    assert_eq!(*changes, json!({ "count": 3, "files": ["f0007", "f1000", "new"] }));
}
