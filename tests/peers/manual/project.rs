//! The example project `~/app`, and the shell that runs the documented commands.

use std::env;
use std::ops::Deref;
use std::os::unix::fs::symlink;

use midwatch_testkit::{FinishedCommand, RunningCommand, TestEnv};

use super::transcript::ExampleCommand;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Stubs of the third-party programs that pages call. Each accepts only the documented calls, so
/// that a new command cannot pass by accident.
const STUBS: [(&str, &str); 7] = [
    (
        "claude-agent-acp",
        r#"if [ -e greet.sh ]; then script=examples/mend.toml; else script=tests/peers/manual/claude.toml; fi
           exec midwatch scripted-agent "$CLONE/$script""#,
    ),
    (
        "claude",
        r#"[ "$1 $2 $4" = 'mcp add --' ] && shift 4 &&
           echo '{"jsonrpc": "2.0", "id": 1, "method": "ping"}' | "$@" | grep '"result"'"#,
    ),
    (
        "cargo",
        r#"case "$*" in
           test | 'test dates') ! grep broken src/dates.rs ;;
           bench | 'update --dry-run') ;;
           *) exit 1 ;;
           esac"#,
    ),
    (
        "gh",
        r#"case "$1 $2" in
           'issue list') echo '[{"number": 7, "title": "Dates", "url": "https://example.invalid/7"}]' ;;
           'pr create') echo https://example.invalid/8 ;;
           '--version ' | 'auth token') ;;
           *) exit 1 ;;
           esac"#,
    ),
    ("my-tool", "echo formatted > src/dates.rs"),
    ("npm", r#"[ "$*" = ci ]"#),
    ("pytest", "[ -e fixed ]"),
];

/// Each command runs in a new shell, which restores the previous shell's variables, functions and
/// working directory.
const SHELL: &str = r#"exec 2>&1
    . "$HOME/.state"
    trap '{ export -p; declare -f; printf "cd %q\n" "$PWD"; } > "$HOME/.state"' EXIT
    set -aeo pipefail
    eval "$1""#;

pub struct Project(TestEnv);

impl Project {
    pub fn new() -> Self {
        let peers = env::var("MIDWATCH_PEERS").expect("use tests/peers/run");
        let mut test_env = TestEnv::new(env!("CARGO_BIN_EXE_midwatch"));
        test_env.set_variable("CLONE", ROOT);
        test_env.set_variable("MIDWATCH_BIN", env!("CARGO_BIN_EXE_midwatch"));
        for (name, script) in STUBS {
            test_env.install_program(name, script);
        }
        for name in ["python", "python3"] {
            test_env
                .install_program(name, &format!(r#"exec '{peers}/python/yield/bin/python' "$@""#));
        }
        for name in ["curl", "jq", "openssl"] {
            let program = which::which(name).unwrap_or_else(|_| panic!("this needs {name}"));
            symlink(program, test_env.path("../bin").join(name)).unwrap();
        }
        test_env.write_file("../user/.state", "");
        test_env.write_file("skills/release/SKILL.md", "---\ndescription: Makes a release\n---\n");
        test_env.run_shell(
            r#"set -e
            ln -s "$PWD" ~/app; ln -s "$MIDWATCH_HOME" ~/.midwatch; ln -s "$CLONE/examples" .
            mkdir src tests; cp "$CLONE"/tests/peers/yield/python/*.* skills/release
            echo broken > src/dates.rs; touch README.md tests/dates.rs
            git config --global user.name test; git config --global user.email test@example.invalid
            git init -qb main; git add .; git commit -qm start
            echo '# App' > README.md; echo '#[test] fn dates() {}' > tests/dates.rs; git commit -qam test
            git clone -q --bare . ../origin; git remote add origin "$PWD/../origin""#,
        );
        Self(test_env)
    }

    /// Runs `command` in the shell, with stderr redirected to `stdout`.
    pub fn run_in_shell(&self, command: &str) -> FinishedCommand {
        RunningCommand::spawn(&mut self.build_command("bash", &["-c", SHELL, "bash", command]))
            .wait_for_exit()
    }

    /// Checks the arguments of a `midwatch` command by appending `--help`, without executing it.
    pub fn check_arguments(&self, command: &str) -> FinishedCommand {
        let words = shlex::split(command).unwrap();
        let arguments =
            words.iter().skip(1).take_while(|word| !["|", "<", ">"].contains(&&***word));
        let arguments = arguments.filter(|_| words[0] == "midwatch").map(String::as_str);
        let result = self.run_cli(&arguments.chain(["--help"]).collect::<Vec<_>>());
        FinishedCommand { stdout: result.stderr.clone(), ..result }
    }

    /// Splits an `sh` block into commands. A command extends until the shell can parse it.
    pub fn split(&self, block: &str) -> Vec<ExampleCommand> {
        let (mut commands, mut command) = (Vec::new(), String::new());
        for line in block.replace("\\\n", "").lines() {
            command.extend([line, "\n"]);
            let parsed = self.build_command("bash", &["-nc", &command]).output().unwrap();
            // A here-document that is not closed is only a warning.
            if parsed.stderr.is_empty() {
                commands.push(ExampleCommand {
                    command: std::mem::take(&mut command),
                    expected_lines: Vec::new(),
                });
            }
        }
        assert_eq!(command, "", "the block ends within a command");
        commands
    }
}

impl Deref for Project {
    type Target = TestEnv;

    fn deref(&self) -> &TestEnv {
        &self.0
    }
}
