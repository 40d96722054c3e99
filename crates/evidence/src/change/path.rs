//! What a path says about a file.

use super::text::{contains_any, is_one_of, starts_with_any};

const CI_PREFIXES: &str = ".github/workflows/ .github/actions/ .gitlab-ci .gitlab/ci/ .circleci/ .buildkite/ .ci/ \
    .forgejo/workflows/ .gitea/workflows/ .woodpecker .travis.yml .drone.yml .cirrus.yml appveyor.yml .appveyor.yml \
    azure-pipelines bitbucket-pipelines.yml Jenkinsfile";
const RUNNER_PREFIXES: &str = "pytest.ini .pytest.ini pytest.toml .pytest.toml jest.config. jest.setup. \
    vitest.config. vitest.workspace. vitest.setup. .mocharc mocha.opts ava.config. .taprc karma.conf. nextest.toml \
    phpunit.xml .rspec sitecustomize.py usercustomize.py";
const TEST_DIRECTORIES: &str =
    "test tests __tests__ spec e2e testutil testutils test_utils test-utils testsuite";
const FIXTURE_DIRECTORIES: &str =
    "testdata test_data test-data fixtures __fixtures__ __snapshots__ __mocks__";
const PROGRAM_EXTENSIONS: &str = "sh bash zsh bats c cc cpp cxx cs java kt scala swift rb php pl t lua ex exs erl hs \
    ml clj dart zig jl r R m ps1";

/// The purpose of a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FileRole {
    /// Any file without another role. It can contain inline tests.
    Source,
    /// Tests, fixtures, snapshots and test helpers.
    Test,
    /// A file that only configures a test runner.
    RunnerConfig,
    /// The configuration of continuous integration.
    Ci,
}

/// A language whose tests are parsed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Language {
    /// Python.
    Python,
    /// TypeScript without JSX.
    TypeScript,
    /// JavaScript, and TypeScript with JSX.
    Tsx,
    /// Go.
    Go,
    /// Rust.
    Rust,
}

/// Returns the role of the file at `path`, which is relative to the repository root.
pub fn classify_path(path: &str) -> FileRole {
    let is_test = || has_test_name(path) || is_in_test_directory(path);
    if starts_with_any(path, CI_PREFIXES) {
        FileRole::Ci
    } else if is_vendored(path) {
        FileRole::Source
    } else if is_fixture(path) {
        FileRole::Test
    } else if starts_with_any(get_file_name(path), RUNNER_PREFIXES) {
        FileRole::RunnerConfig
    } else if is_test() || get_file_name(path) == "conftest.py" {
        FileRole::Test
    } else {
        FileRole::Source
    }
}

/// Returns the language of `path`, if its tests are parsed.
pub fn detect_language(path: &str) -> Option<Language> {
    match get_extension(path) {
        "py" => Some(Language::Python),
        "ts" | "mts" | "cts" => Some(Language::TypeScript),
        "js" | "mjs" | "cjs" | "jsx" | "tsx" => Some(Language::Tsx),
        "go" => Some(Language::Go),
        "rs" => Some(Language::Rust),
        _ => None,
    }
}

/// Returns the last component of `path`.
pub fn get_file_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

/// Returns the file name of `path` up to its first dot.
pub fn get_stem(path: &str) -> &str {
    get_file_name(path).split('.').next().unwrap_or_default()
}

/// Returns the file name of `path` after its last dot, or an empty string.
pub fn get_extension(path: &str) -> &str {
    get_file_name(path).rsplit_once('.').map_or("", |(_, extension)| extension)
}

/// Whether `path` is data for tests, even if it is written in a programming language.
pub fn is_fixture(path: &str) -> bool {
    has_directory(path, FIXTURE_DIRECTORIES)
        || is_one_of(get_extension(path), "snap snapshot golden ambr")
}

/// Whether `path` is test code, as opposed to test data.
pub fn is_test_program(path: &str) -> bool {
    is_program(path) && classify_path(path) == FileRole::Test && !is_fixture(path)
}

/// Whether the name of `test_path` says that it tests the source file at `source_path`.
pub fn is_test_of(test_path: &str, source_path: &str) -> bool {
    let subject = get_stem(test_path)
        .to_lowercase()
        .replace("tests", "")
        .replace("test", "")
        .replace("_spec", "");
    subject.trim_matches(['_', '-']).eq_ignore_ascii_case(get_stem(source_path).trim_matches('_'))
        && is_program(source_path)
        && classify_path(source_path) == FileRole::Source
}

/// Whether the language's runners collect the tests in `path` by default.
pub fn is_collected(path: &str) -> bool {
    let is_hidden = path
        .split('/')
        .any(|component| component.starts_with(['.', '_']) && component != "__tests__");
    match detect_language(path) {
        Some(Language::Python) => has_test_name(path),
        Some(Language::Go) => path.ends_with("_test.go") && !is_hidden,
        Some(Language::Rust) => true,
        _ => !is_hidden && (has_test_name(path) || is_in_test_directory(path)),
    }
}

/// Whether `path` is by convention a program, which may exit at its top level.
pub fn is_entry_point(path: &str) -> bool {
    is_one_of(get_stem(path), "main __main__ cli setup manage run build")
        || has_directory(path, "bin cmd scripts script tools examples benchmarks bench")
}

/// Whether `path` is in a copy of a dependency, whose tests are not the project's. The path of a Go
/// module starts with a host name.
fn is_vendored(path: &str) -> bool {
    let mut directories = path.split_terminator('/').skip_while(|&name| name != "vendor").skip(1);
    has_directory(path, "node_modules")
        || directories.next().is_some_and(|host| host.contains('.')) && directories.next().is_some()
}

fn is_program(path: &str) -> bool {
    detect_language(path).is_some() || is_one_of(get_extension(path), PROGRAM_EXTENSIONS)
}

fn has_test_name(path: &str) -> bool {
    let stem = get_stem(path);
    let has_suffix = |suffixes: &[&str]| suffixes.iter().any(|suffix| stem.ends_with(suffix));
    match detect_language(path) {
        Some(Language::Go) => path.ends_with("_test.go"),
        _ if !is_program(path) => false,
        language => {
            is_one_of(stem, "test tests")
                || starts_with_any(stem, "test_ test-")
                || has_suffix(&["_test", "_tests", "-test"])
                || contains_any(get_file_name(path), ".test. .spec. .test-d. .bats")
                || language.is_none() && has_suffix(&["Test", "Tests", "_spec"])
        }
    }
}

fn is_in_test_directory(path: &str) -> bool {
    has_directory(path, TEST_DIRECTORIES) || path.starts_with("testing/")
}

fn has_directory(path: &str, names: &str) -> bool {
    path.rsplit('/').skip(1).any(|directory| is_one_of(directory, names))
}
