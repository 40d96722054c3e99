//! One small project of each kind.
//!
//! Each has a library whose value is 41, and a check that prints `actual=VALUE` and expects 42. The
//! check reaches the library through what is installed, so a faulty setup tests the user's copy.

pub struct Project {
    /// Paths and contents, in groups that kinds share.
    pub files: &'static [&'static [(&'static str, &'static str)]],
    /// The file with the library's value.
    pub library_path: &'static str,
    /// The shell script with which the user installs the project.
    pub install_script: &'static str,
    /// The user's variables. Each value is a path, relative to their checkout.
    pub path_variables: &'static [(&'static str, &'static str)],
    pub check_command: &'static str,
    /// What `task show` says about the setup, if the kind needs one.
    pub expected_setup: Option<&'static str>,
    /// The agent's commands that add a dependency and make the library import it.
    pub dependency_commands: &'static [&'static str],
}

const PYTHON_FILES: &[(&str, &str)] = &[
    (".gitignore", ".venv/\n__pycache__/\n*.egg-info/\n"),
    (
        "pyproject.toml",
        r#"[project]
name = "answer"
version = "1.0"
requires-python = ">=3.15"
dependencies = []

[dependency-groups]
dev = ["pytest"]

[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
"#,
    ),
    ("src/answer/__init__.py", "VALUE = 41\n"),
    (
        "tests/test_answer.py",
        r#"from answer import VALUE

def test_value():
    print(f"actual={VALUE}")
    assert VALUE == 42
"#,
    ),
];

pub const VIRTUALENV: Project = Project {
    files: &[PYTHON_FILES],
    library_path: "src/answer/__init__.py",
    install_script: "python3 -m venv .venv && .venv/bin/pip install --editable . pytest",
    path_variables: &[("VIRTUAL_ENV", ".venv"), ("PATH", ".venv/bin")],
    check_command: "pytest -s",
    expected_setup: Some(".venv, with the project imported from this checkout"),
    dependency_commands: &[
        "pip install six",
        r#"sed -i 's/^dependencies = .*/dependencies = ["six"]/' pyproject.toml"#,
        "sed -i '1i import six' src/answer/__init__.py",
    ],
};

pub const UV: Project = Project {
    install_script: "uv sync",
    path_variables: &[],
    check_command: "uv run pytest -s",
    expected_setup: Some("`uv sync`, from uv.lock"),
    dependency_commands: &["uv add six", "sed -i '1i import six' src/answer/__init__.py"],
    ..VIRTUALENV
};

const JAVASCRIPT_FILES: &[(&str, &str)] = &[
    (".gitignore", "node_modules/\n"),
    (
        "packages/answer/package.json",
        r#"{"name": "answer", "version": "1.0.0", "type": "module", "exports": "./index.js"}"#,
    ),
    ("packages/answer/index.js", "export const value = 41;\n"),
    (
        "packages/app/test.js",
        r#"import assert from "node:assert";
import { value } from "answer";

console.log(`actual=${value}`);
assert.equal(value, 42);
"#,
    ),
    ("../extra/package.json", r#"{"name": "extra", "version": "1.0.0"}"#),
    ("../extra/index.js", ""),
];

pub const NPM: Project = Project {
    files: &[
        JAVASCRIPT_FILES,
        &[
            ("package.json", r#"{"name": "root", "private": true, "workspaces": ["packages/*"]}"#),
            (
                "packages/app/package.json",
                r#"{"name": "app", "type": "module", "scripts": {"test": "node test.js"},
                    "dependencies": {"answer": "1.0.0"}}"#,
            ),
        ],
    ],
    library_path: "packages/answer/index.js",
    install_script: "npm pack ../extra && npm install",
    path_variables: &[],
    check_command: "npm test --workspace app",
    expected_setup: Some("`npm ci`, from package-lock.json"),
    dependency_commands: &[
        "npm install --workspace answer ./extra-1.0.0.tgz",
        r#"sed -i '1i import "extra";' packages/answer/index.js"#,
    ],
};

pub const PNPM: Project = Project {
    files: &[
        JAVASCRIPT_FILES,
        &[
            ("package.json", r#"{"name": "root", "private": true}"#),
            ("pnpm-workspace.yaml", "packages: ['packages/*']\n"),
            (
                "packages/app/package.json",
                r#"{"name": "app", "type": "module", "scripts": {"test": "node test.js"},
                    "dependencies": {"answer": "workspace:*"}}"#,
            ),
        ],
    ],
    install_script: "npm pack ../extra && pnpm install",
    check_command: "pnpm --filter app test",
    expected_setup: Some("`pnpm install`, from pnpm-lock.yaml"),
    dependency_commands: &[
        "pnpm --dir packages/answer add ../../extra-1.0.0.tgz",
        r#"sed -i '1i import "extra";' packages/answer/index.js"#,
    ],
    ..NPM
};

pub const CARGO: Project = Project {
    files: &[&[
        (
            "Cargo.toml",
            r#"[package]
name = "answer"
edition = "2024"

[lib]
doctest = false
test = false
"#,
        ),
        ("src/lib.rs", "pub const VALUE: u32 = 41;\n"),
        (
            "tests/value.rs",
            r#"#[test]
fn has_expected_value() {
    println!("actual={}", answer::VALUE);
    assert_eq!(answer::VALUE, 42);
}
"#,
        ),
    ]],
    library_path: "src/lib.rs",
    install_script: "cargo generate-lockfile",
    path_variables: &[("CARGO_TARGET_DIR", "../shared/target")],
    check_command: "cargo test -- --nocapture",
    expected_setup: Some("a CARGO_TARGET_DIR of the checkout's own"),
    dependency_commands: &[],
};

pub const GO: Project = Project {
    files: &[&[
        ("go.mod", "module example.com/answer\n\ngo 1.26\n"),
        ("answer.go", "package answer\n\nconst Value = 41\n"),
        (
            "answer_test.go",
            r#"package answer

import "testing"

func TestValue(t *testing.T) {
	t.Logf("actual=%d", Value)
	if Value != 42 {
		t.Fail()
	}
}
"#,
        ),
    ]],
    library_path: "answer.go",
    install_script: "go mod tidy",
    path_variables: &[],
    check_command: "go test -v ./...",
    expected_setup: None,
    dependency_commands: &[],
};

pub const GIT_CRYPT: Project = Project {
    files: &[&[
        (".gitattributes", "secret.env filter=git-crypt diff=git-crypt\n"),
        ("secret.env", "secret_answer=41\n"),
        ("test.sh", ". ./secret.env\necho \"actual=$secret_answer\"\n[ $secret_answer = 42 ]\n"),
    ]],
    library_path: "secret.env",
    install_script: "git-crypt init",
    path_variables: &[],
    check_command: "sh test.sh",
    expected_setup: None,
    dependency_commands: &[],
};
