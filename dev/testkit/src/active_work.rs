//! A fixture for fault injection: a home with an active session, task, workflow run and worker.

use std::ops::Deref;

use serde_json::Value;

use crate::{TestEnv, wait_until};

const AGENT_OPTIONS: [&str; 6] =
    ["--agent", "scripted", "--script", "../script.toml", "--permissions", "approve-all"];

const AGENT_SCRIPT: &str = r#"[[reply]]
when = "Wait"
steps = [
    { run = "echo x > made; echo x >> $HOME/begun; until [ -e $HOME/go ]; do sleep 0.05; done; echo x >> $HOME/ended" },
    { stream = { chunks = 2000, text = "word{n} " } },
]
[[reply]]
when = "Heartbeat at"
steps = [{ run = "echo x >> $HOME/woken" }, { say = "HEARTBEAT_OK" }]"#;

const WORKFLOW_SCRIPT: &str = r"set -e
midwatch step agent greet Hello --session talk
midwatch step run slow 'echo x >> $HOME/begun; until [ -e $HOME/go ]; do sleep 0.05; done
    seq 5000; echo slow >> $HOME/ran' &
midwatch step agent work Wait --session talk
wait
midwatch step run last 'echo last >> $HOME/ran'
";

/// A [`TestEnv`] in which the session `s`, the workflow run `w` and the task `t` are each blocked
/// in a turn, and `w` also in a command, until [`release_work`](Self::release_work) is called. The
/// worker `idle` has not started its agent yet.
pub struct ActiveWorkFixture(TestEnv);

impl ActiveWorkFixture {
    /// Starts the work in `env`, and returns once the three turns and the command are blocked.
    pub fn new(env: TestEnv) -> Self {
        env.write_file("../script.toml", AGENT_SCRIPT);
        env.write_file("../flow/workflow.toml", "run = ['sh', 'main.sh']");
        env.write_file("../flow/main.sh", WORKFLOW_SCRIPT);
        env.write_file("../user/.gitconfig", "[user]\nname = User\nemail = user@example.com\n");
        env.run_shell("git init -q -b main && git commit -q --allow-empty -m first");
        let fixture = Self(env);
        fixture.write_config_with_defaults("");
        let check = ["--verify", "test -s made"];
        for command in [
            &["task", "add", "Wait", "--name", "t"][..],
            &["run", "Wait", "--name", "s", "--detach"],
            &[
                "workflow",
                "run",
                "../flow",
                "--name",
                "w",
                "--detach",
                "--runs-dir",
                "../home/runs",
            ],
        ] {
            fixture.run_cli(&[command, &AGENT_OPTIONS, &check].concat()).assert_exit_code(0);
        }
        fixture
            .run_cli(
                &[&["worker", "create", "idle", "--name", "idle"][..], &AGENT_OPTIONS].concat(),
            )
            .assert_exit_code(0);
        fixture.wait_for_lines("begun", 4);
        fixture
    }

    /// Writes `toml` as the config, after settings that disable the free disk space check, the
    /// minimum wake interval and the wake cooldown.
    pub fn write_config_with_defaults(&self, toml: &str) {
        let defaults =
            "tasks.min_free_mb = 0\nheartbeat = { min_interval = '1ms', wake_cooldown = 0 }";
        self.write_config_file(&format!("{defaults}\n{toml}"));
    }

    /// Opens the session `watch`, which is woken every `interval` and then appends a line to
    /// `$HOME/woken`.
    pub fn open_heartbeat_session(&self, interval: &str) {
        let policy = format!("---\npreferences: {{min_interval: {interval}}}\n---\nLook.\n");
        let agent = "---\nprovider: scripted\npermissions: approve-all\n---\nKeep watch.";
        self.write_file("../home/agents/watch/AGENT.md", agent);
        self.write_file("../home/agents/watch/HEARTBEAT.md", policy);
        let options = ["--agent", "watch", "--script", "../script.toml", "--name", "watch"];
        self.run_cli(&[&["run", "Hello"][..], &options].concat()).assert_exit_code(0);
    }

    /// Returns the number of lines in `$HOME/{file}`, or 0 if the file does not exist.
    pub fn count_lines(&self, file: &str) -> usize {
        self.read_file(&format!("../user/{file}")).unwrap_or_default().lines().count()
    }

    /// Waits until `$HOME/{file}` has at least `count` lines.
    #[track_caller]
    pub fn wait_for_lines(&self, file: &str, count: usize) {
        wait_until(&format!("{count} lines in {file}"), || {
            (self.count_lines(file) >= count).then_some(())
        });
    }

    /// Waits for an inbox item whose summary contains `text`, and returns the item.
    #[track_caller]
    pub fn wait_for_inbox_item(&self, text: &str) -> Value {
        wait_until(text, || {
            let is_match = |item: &&Value| item["summary"].as_str().unwrap().contains(text);
            self.run_json(&["inbox"]).as_array().unwrap().iter().find(is_match).cloned()
        })
    }

    /// Unblocks the three turns and the command, and waits until each has recorded its progress.
    #[track_caller]
    pub fn release_work(&self) {
        self.write_file("../user/go", "");
        self.wait_for_lines("ended", 3);
        self.wait_for_lines("ran", 1);
    }

    /// Releases the work. Asserts that each of `runs` succeeds, that no step ran twice, and that
    /// the worker `idle` still accepts prompts.
    #[track_caller]
    pub fn assert_runs_complete(&self, runs: &[&str]) {
        self.release_work();
        for run in runs {
            self.run_cli(&["await", run]).assert_exit_code(0);
        }
        assert_eq!([self.count_lines("begun"), self.count_lines("ended")], [4, 3]);
        assert_eq!(self.read_file("../user/ran").unwrap(), "slow\nlast\n");
        assert_eq!(self.read_agent_text("s").split_whitespace().count(), 2000);
        self.run_cli(&["send", "idle", "Hello", "--verify", "true"]).assert_exit_code(0);
    }
}

impl Deref for ActiveWorkFixture {
    type Target = TestEnv;

    fn deref(&self) -> &TestEnv {
        &self.0
    }
}
