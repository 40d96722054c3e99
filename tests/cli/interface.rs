//! Snapshots of the public interface, so that no change to it goes unreviewed.
//!
//! After an intended change, run these tests with `UPDATE_EXPECT=1`.

use expect_test::expect_file;
use midwatch_testkit::TestEnv;

use crate::create_env;

/// Returns the help of the command with the words `path`, followed by that of its subcommands.
fn collect_help(env: &TestEnv, path: &[&str]) -> String {
    let help = env.run_cli(&[path, &["--help"]].concat()).assert_exit_code(0).stdout;
    let command_lines = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let subcommands = command_lines
        .take_while(|line| !line.is_empty())
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
        .filter(|name| !["", "help"].contains(name))
        .map(|name| collect_help(env, &[path, &[name]].concat()));
    format!("==> {}\n{help}\n", [&["midwatch"], path].concat().join(" "))
        + &subcommands.collect::<String>()
}

fn format_schema(name: &str) -> String {
    format!("{:#}\n", create_env().run_cli(&["schema", name]).assert_exit_code(0).parse_json())
}

#[test]
fn help_matches_its_snapshot() {
    expect_file!["interface/help.txt"].assert_eq(&collect_help(&create_env(), &[]));
}

#[test]
fn openapi_document_matches_its_snapshot() {
    expect_file!["interface/openapi.json"].assert_eq(&format_schema("openapi"));
}

#[test]
fn config_schema_matches_its_snapshot() {
    expect_file!["interface/config.schema.json"].assert_eq(&format_schema("config"));
}
