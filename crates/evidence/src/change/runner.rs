//! Changes to the configuration and hooks of test runners.

use std::mem;

use serde_json::Value;

use super::path::{get_extension, get_file_name, is_fixture};
use super::text::{contains_any, is_one_of, normalize, split_lines, starts_with_any};
use super::{ChangedFile, CheckCommand, FileRole};

/// The hooks and settings of `conftest.py` that can change which tests run or how they end.
const PYTEST_HOOKS: &str = "pytest_collect pytest_ignore_collect pytest_pycollect pytest_runtest pytest_pyfunc_call \
    pytest_sessionstart pytest_sessionfinish pytest_cmdline pytest_configure pytest_unconfigure pytest_report_teststatus \
    pytest_itemcollected pytest_generate_tests pytest_make_collect_report collect_ignore pytest_plugins";

/// The prefix of a setting that ignores a warning. Its removal makes the tests stricter.
const IGNORED_WARNING: &str = "filterwarnings=";

/// Describes how the change to `file` affects a test runner, if it does.
pub fn describe_change(
    file: &ChangedFile,
    role: FileRole,
    check: Option<CheckCommand<'_>>,
) -> Option<String> {
    let name = get_file_name(&file.path);
    let extract_settings: fn(&str) -> Vec<String> = match name {
        _ if is_fixture(&file.path) => return None,
        _ if role == FileRole::RunnerConfig => |text| strip_comments(text).map(normalize).collect(),
        "conftest.py" => extract_pytest_hooks,
        // A new package has no existing tests to hide.
        "Cargo.toml" | "package.json" if file.old.is_none() || file.new.is_none() => return None,
        "pyproject.toml" => extract_pytest_options,
        "setup.cfg" | "tox.ini" => |text| select_ini_sections(text, "[pytest] [tool:pytest]"),
        "package.json" => |text| {
            select_values(
                &serde_json::from_str(text).unwrap_or_default(),
                &["/jest", "/mocha", "/ava", "/tap"],
            )
        },
        "Cargo.toml" => extract_disabled_targets,
        "config.toml" | "config" if file.path.contains(".cargo/") => |text| {
            strip_comments(text)
                .filter(|line| contains_any(line, "runner RUST_TEST rustc-wrapper"))
                .map(normalize)
                .collect()
        },
        _ if name.starts_with("vite.config.") => |text| {
            strip_comments(text).skip_while(|line| !line.contains("test:")).map(normalize).collect()
        },
        _ if get_extension(name) == "pth" && file.new_text().contains("import ") => {
            return Some("a Python startup hook changed".into());
        }
        _ => return None,
    };
    // Configuration outside the check's directory and its ancestors does not apply to the check.
    let directory =
        file.path.strip_suffix(name)?.trim_end_matches(".cargo/").trim_end_matches(".config/");
    let check_directory = format!("{}/", check.map_or("", |check| check.directory));
    let is_in_scope = check_directory == "/"
        || directory.starts_with(&check_directory)
        || check_directory.starts_with(directory);
    let [mut old, new] = [file.old_text(), file.new_text()].map(extract_settings);
    old.retain(|setting| {
        name != "pyproject.toml" || !setting.starts_with(IGNORED_WARNING) || new.contains(setting)
    });
    let is_changed = old.concat() != new.concat();
    (is_in_scope && (is_changed || !file.is_readable()))
        .then(|| "the test runner's configuration or hooks changed".into())
}

/// Returns the lines of the INI sections whose header starts with one of `prefixes`.
pub fn select_ini_sections(text: &str, prefixes: &str) -> Vec<String> {
    let mut is_selected = false;
    let lines = strip_comments(text).filter(|line| {
        if line.starts_with('[') {
            is_selected = starts_with_any(line, prefixes);
        }
        is_selected
    });
    lines.map(String::from).collect()
}

/// Returns the lines of `text` that are neither blank nor a comment.
pub fn strip_comments(text: &str) -> impl Iterator<Item = &str> {
    split_lines(text).filter(|line| !starts_with_any(line, "# //"))
}

fn parse_toml(text: &str) -> Value {
    toml::from_str(text).unwrap_or_default()
}

/// Returns the options of pytest in a `pyproject.toml`, with one entry per ignored warning.
fn extract_pytest_options(text: &str) -> Vec<String> {
    let mut document = parse_toml(text);
    let mut ignored_warnings = Vec::new();
    for pointer in ["/tool/pytest", "/tool/pytest/ini_options"] {
        if let Some(Value::Object(options)) = document.pointer_mut(pointer) {
            // Registering a marker selects no tests.
            options.retain(|key, _| !is_one_of(key, "markers minversion"));
            if let Some(Value::Array(filters)) = options.get_mut("filterwarnings") {
                let is_ignore = |filter: &mut Value| {
                    filter.as_str().is_some_and(|filter| filter.starts_with("ignore"))
                };
                let filters = filters.extract_if(.., is_ignore);
                ignored_warnings.extend(filters.map(|filter| format!("{IGNORED_WARNING}{filter}")));
            }
        }
    }
    [select_values(&document, &["/tool/pytest"]), ignored_warnings].concat()
}

fn select_values(document: &Value, pointers: &[&str]) -> Vec<String> {
    pointers.iter().filter_map(|pointer| document.pointer(pointer)).map(Value::to_string).collect()
}

/// Returns the settings of a Cargo manifest that keep the tests of a target from running.
fn extract_disabled_targets(text: &str) -> Vec<String> {
    let manifest = parse_toml(text);
    let mut settings =
        select_values(&manifest, &["/package/autotests", "/workspace/default-members"]);
    let tests =
        manifest["test"].as_array().into_iter().flatten().filter(|test| test["test"] == false);
    settings.extend(tests.map(|test| test["name"].to_string()));
    let keys = ["test", "doctest", "harness"].into_iter();
    settings.extend(keys.filter(|key| manifest["lib"][key] == false).map(String::from));
    settings
}

/// Returns the top-level statements of a `conftest.py` that are hooks or skip every test.
fn extract_pytest_hooks(text: &str) -> Vec<String> {
    let mut statements = Vec::new();
    let mut statement = String::new();
    let mut is_decorated = false;
    for line in text.lines().filter(|line| strip_comments(line).next().is_some()) {
        if !line.starts_with([' ', '\t', ')', ']'])
            && !mem::replace(&mut is_decorated, line.starts_with('@'))
        {
            statements.push(mem::take(&mut statement));
        }
        if !line.contains("addinivalue_line") && !line.starts_with("def pytest_configure(") {
            statement.extend([line, "\n"]);
        }
    }
    statements.push(statement);
    statements.retain(|statement| {
        let is_global =
            statement.contains("autouse") || !starts_with_any(statement, "@ def async class");
        contains_any(statement, PYTEST_HOOKS)
            || is_global
                && contains_any(statement, "pytest.skip( pytest.xfail( exit( config.option")
    });
    statements.iter().map(|statement| normalize(statement)).collect()
}
