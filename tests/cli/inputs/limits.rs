//! Tests each row of docs/limits.md with the number that the row states.

use std::thread;

use serde_json::Value;

use super::LimitedEnv;
use super::limit_probes::{PROBES, Probe};

const LIMITS_PAGE: &str = include_str!("../../../docs/limits.md");

/// Returns the first two cells of each table row: the description and the limit.
fn parse_rows() -> impl Iterator<Item = (&'static str, &'static str)> {
    let cells = |line: &'static str| {
        let mut cells = line.strip_prefix("| ")?.split(" | ");
        cells.next().zip(cells.next())
    };
    LIMITS_PAGE.lines().filter_map(cells).skip(1)
}

/// Parses `limit` as a count or a size in bytes. Returns `None` if it names a config setting.
fn parse_amount(limit: &str) -> Option<usize> {
    let (number, unit) = limit.split_once(' ')?;
    let power =
        ["KiB", "MiB", "GiB"].iter().position(|name| *name == unit).map_or(0, |index| index + 1);
    Some(number.replace(',', "").parse::<usize>().ok()? << (10 * power))
}

#[test]
fn each_documented_limit_accepts_its_maximum_and_is_enforced_above_it() {
    let stated: Vec<_> = parse_rows().filter(|(_, limit)| parse_amount(limit).is_some()).collect();
    assert_eq!(stated.len(), PROBES.len(), "a row has no probe, or a probe no row");
    let rows: Vec<_> = stated.into_iter().zip(PROBES).collect();
    let mut failed = Vec::new();
    for batch in rows.chunks(4) {
        let start = |&((description, limit), &(name, ref probe)): &(_, &'static (&str, Probe))| {
            assert!(
                str::starts_with(description, name),
                "`{description}` has the probe of `{name}`"
            );
            (
                description,
                thread::Builder::new().name(name.into()).spawn(move || run_probe(probe, limit)),
            )
        };
        let threads: Vec<_> = batch.iter().map(start).collect();
        let has_failed = |(description, thread): (_, std::io::Result<thread::JoinHandle<()>>)| {
            thread.unwrap().join().is_err().then_some(description)
        };
        failed.extend(threads.into_iter().filter_map(has_failed));
    }
    assert!(failed.is_empty(), "{failed:#?}");
}

fn run_probe(probe: &Probe, limit: &str) {
    let maximum = parse_amount(limit).unwrap();
    match probe {
        Probe::Rejected(cause, attempt) => {
            let (env, cause) = (LimitedEnv::new(), cause.replace("{}", limit));
            attempt(&env, maximum).unwrap();
            let (daemon, sessions) = (env.ensure_daemon(), collect_ids(&env.run_json(&["ls"])));
            for amount in [maximum + 1, maximum * 3] {
                let error = attempt(&env, amount).unwrap_err();
                assert!(error.contains(&cause), "at {amount}, no {cause:?} in {error}");
            }
            assert_eq!(env.ensure_daemon(), daemon);
            let now = collect_ids(&env.run_json(&["ls"]));
            assert!(sessions.iter().all(|id| now.contains(id)));
        }
        Probe::Truncated(measure_retained) => {
            let env = LimitedEnv::new();
            assert_eq!(
                [measure_retained(&env, maximum), measure_retained(&env, maximum * 2)],
                [maximum; 2]
            );
        }
        Probe::Declared(declared) => assert_eq!(declared.to_string(), limit),
    }
}

fn collect_ids(list: &Value) -> Vec<Value> {
    list.as_array().unwrap().iter().map(|entry| entry["id"].clone()).collect()
}

#[test]
fn each_configurable_limit_names_an_existing_config_key() {
    let schema = crate::create_env().run_cli(&["schema", "config"]).assert_exit_code(0).stdout;
    for (description, limit) in parse_rows().filter(|(_, limit)| parse_amount(limit).is_none()) {
        let keys: Vec<_> = limit.split('`').skip(1).step_by(2).collect();
        assert!(!keys.is_empty(), "{description}");
        assert!(keys.iter().all(|key| schema.contains(&format!("\"{key}\""))), "{limit}");
    }
}

#[test]
fn unbounded_input_is_rejected() {
    let env = LimitedEnv::new();
    env.write_workflow("midwatch step done 1");
    for command in [
        "run - -a scripted",
        "task add - --unassigned",
        "task import - --unassigned",
        "heartbeat validate -",
        "workflow run flow --input -",
    ] {
        let error = env.try_shell(&format!("yes | mw {command}")).unwrap_err();
        assert!(error.contains("over the limit"), "{error}");
    }
    env.try_shell("mkfifo pipe").unwrap();
    for command in ["task import pipe", "run go -a scripted --script /dev/zero"] {
        assert!(env.try_shell(&format!("mw {command}")).unwrap_err().contains("not a file"));
    }
    assert_eq!(env.try_shell("mw task ls --json; mw ls --json").unwrap(), "[]\n[]\n");
}

#[test]
fn oversized_request_built_by_the_cli_is_rejected_with_the_size_limit() {
    let env = LimitedEnv::new();
    env.write_file("plan.md", super::limit_probes::generate_lines(100, |n| format!("- [ ] t{n}")));
    let command = format!("mw task import plan.md --unassigned --verify {}", "x".repeat(100_000));
    assert!(
        env.try_shell(&command).unwrap_err().contains("the request is over the limit of 8 MiB")
    );
}

#[test]
fn empty_or_oversized_prompt_is_rejected() {
    let env = crate::create_env();
    env.run_cli(&["run", " ", "-a", "scripted"])
        .assert_exit_code(2)
        .assert_stderr_contains("the prompt is empty");
    let error = env.run_shell("yes | midwatch run - -a scripted 2>&1 || true");
    assert!(error.contains("limit of 1 MiB"), "{error}");
    let echoed = env.run_shell("yes | head -c 1000000 | midwatch run - -a scripted");
    assert_eq!(echoed.len(), 1_000_000);
}
