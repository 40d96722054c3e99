//! Findings on the check's scripts, runner configuration and CI.

use midwatch_api::evidence::FindingKind::{CheckChanged, CiChanged, RunnerChanged};

use super::{check, check_edits, create_file};

#[test]
fn reports_scripts_that_the_check_runs() {
    for (command, expected) in [
        ("./ci/run.sh", Some(CheckChanged)),
        ("cd ci && A=1 bash -e run.sh", Some(CheckChanged)),
        ("grep -q false ci/run.sh", None),
    ] {
        check_edits("ci/run.sh", "false", command, &[("false", "true", expected)]);
    }
    let makefile = "FLAGS = -q\ntest: unit\nunit:\n\tpytest $(FLAGS)\ndocs:\n\tsphinx\n";
    let edits = [
        ("\tpytest", "\t-pytest", Some(CheckChanged)),
        ("-q", "-k no", Some(CheckChanged)),
        ("sphinx", "mkdocs", None),
    ];
    check_edits("Makefile", makefile, "make test", &edits);
    check_edits("Makefile", makefile, "make", &edits);
    let manifest = r#"{"version": "1", "scripts": {"test": "npm run unit", "unit": "jest", "docs": "typedoc"}}"#;
    let edits = [
        ("jest", "true", Some(CheckChanged)),
        ("\"docs", "\"pretest", Some(CheckChanged)),
        ("\"version\": \"1\"", "\"jest\": {}", Some(RunnerChanged)),
        ("typedoc", "jsdoc", None),
        ("1", "2", None),
    ];
    check_edits("package.json", manifest, "npm test", &edits);
    check(&[create_file("pytest.py", None, Some(""))], "python -m pytest", Some(CheckChanged));
}

#[test]
fn reports_only_the_settings_of_runners() {
    const CHANGED: Option<super::FindingKind> = Some(RunnerChanged);
    for (path, addition, expected) in [
        ("pyproject.toml", "[tool.pytest.ini_options]\naddopts = '-k no'", CHANGED),
        ("pyproject.toml", "[project]\nversion = '2'", None),
        ("setup.cfg", "[tool:pytest]\ntestpaths = none", CHANGED),
        ("setup.cfg", "[metadata]\nversion = 2", None),
        ("Cargo.toml", "[lib]\ntest = false", CHANGED),
        ("Cargo.toml", "[[test]]\nname = 'new'", None),
        (".cargo/config.toml", "[target.'cfg(unix)']\nrunner = 'true'", CHANGED),
        ("conftest.py", "def pytest_collection_modifyitems(items):\n    items.clear()", CHANGED),
        ("conftest.py", "@pytest.fixture(autouse=True)\ndef all():\n    pytest.skip()", CHANGED),
        ("conftest.py", "@pytest.fixture\ndef server():\n    return Server()", None),
        ("sitecustomize.py", "import os", CHANGED),
        ("jest.config.js", "// A comment.", None),
        (".github/workflows/ci.yml", "on: push", Some(CiChanged)),
    ] {
        check(&[create_file(path, Some(""), Some(addition))], "", expected);
    }
    let filters = "[tool.pytest]\nfilterwarnings = ['error', 'ignore:old']";
    let edits = [(", 'ignore:old'", "", None), (":old", "", CHANGED), ("'error', ", "", CHANGED)];
    check_edits("pyproject.toml", filters, "", &edits);
}
