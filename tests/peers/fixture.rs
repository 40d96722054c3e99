//! A test environment with one real agent, configured only with the mock model's address.

use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::{env, fs};

use midwatch_scripted_model::{Conversation, Model, Peer, Reply};
use midwatch_testkit::{FinishedCommand, RunningCommand, TestEnv};

pub struct AgentFixture {
    pub peer: Peer,
    test_env: TestEnv,
    pub model: Model,
}

impl AgentFixture {
    /// `script` builds the model's script, which may need the environment's paths.
    pub fn new<S>(peer: Peer, script: impl FnOnce(&TestEnv) -> S) -> Self
    where
        S: Fn(&Conversation) -> Reply + Send + Sync + 'static,
    {
        let interfaces = fs::read_to_string("/proc/self/net/route").unwrap();
        assert!(
            interfaces.lines().count() <= 1,
            "the test has network access; use tests/peers/run"
        );
        let programs = env::var_os("MIDWATCH_PEERS").expect("use tests/peers/run");

        let mut test_env = TestEnv::new(env!("CARGO_BIN_EXE_midwatch"));
        let model = Model::serve(script(&test_env));
        for (name, value) in peer.configure(&test_env.path("../user"), &model).unwrap() {
            test_env.set_variable(name, value);
        }
        let path = env::join_paths([test_env.path("../bin"), Path::new(&programs).join("bin")]);
        test_env.set_variable("PATH", path.unwrap());
        test_env.set_variable("SHELL", "/bin/bash");
        test_env.run_shell("git init -q");
        Self { peer, test_env, model }
    }

    /// Installs a login shell whose profile has only the model's settings. A restarted daemon reads
    /// its environment from that shell.
    pub fn with_own_login_shell(mut self) -> Self {
        let variables = self.peer.configure(&self.path("../user"), &self.model).unwrap();
        let profile: Vec<_> =
            variables.iter().map(|(name, value)| format!("{name}='{value}'")).collect();
        self.install_program(
            "login-shell",
            &format!(r#"[ "$1" = -l ] && shift; {} exec sh "$@""#, profile.join(" ")),
        );
        self.test_env.set_variable("SHELL", self.path("../bin/login-shell"));
        self
    }

    /// Starts `midwatch run` for a session named `s`.
    pub fn start_session(&self, prompt: &str, options: &[&str]) -> RunningCommand {
        self.spawn_cli(
            &[&["run", prompt, "--agent", self.peer.name(), "--name", "s"], options].concat(),
        )
    }

    pub fn run_session(&self, prompt: &str, options: &[&str]) -> FinishedCommand {
        self.start_session(prompt, options).wait_for_exit()
    }

    /// Returns whether any request to the model contained `text`.
    pub fn has_model_received(&self, text: &str) -> bool {
        self.model.requests().iter().any(|request| request.text.contains(text))
    }

    /// Returns the command lines of all processes that run in the working directory or belong to a
    /// session. This is independent of the product's own process discovery.
    pub fn list_session_processes(&self) -> Vec<String> {
        let (work, sessions) = (self.path("../work"), self.path("../home/sessions"));
        let text =
            |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).replace('\0', " ");
        let processes = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
        let matching = processes.filter(|process| {
            fs::read_link(process.join("cwd")).is_ok_and(|directory| directory.starts_with(&work))
                || text(process.join("environ")).contains(sessions.to_str().unwrap())
        });
        matching.map(|process| text(process.join("cmdline"))).collect()
    }

    /// Stops the session `s`, and asserts that no process is left.
    #[track_caller]
    pub fn stop_session(&self) {
        self.run_cli(&["stop", "s"]).assert_exit_code(0);
        assert_eq!(self.list_session_processes(), [""; 0]);
    }
}

impl Deref for AgentFixture {
    type Target = TestEnv;

    fn deref(&self) -> &TestEnv {
        &self.test_env
    }
}

impl DerefMut for AgentFixture {
    fn deref_mut(&mut self) -> &mut TestEnv {
        &mut self.test_env
    }
}

/// Returns a script that performs the action whose marker is last in the prompt, and then reports
/// success.
pub fn create_action_script(
    actions: Vec<(&'static str, Reply)>,
) -> impl Fn(&Conversation) -> Reply + Send + Sync {
    move |conversation| {
        // After an interrupted turn, an agent resends that prompt together with the next.
        let named = actions.iter().max_by_key(|(name, _)| conversation.prompt().rfind(name));
        match named.filter(|(name, _)| conversation.prompt().contains(name)) {
            Some((_, action)) if conversation.tool_results.is_empty() => action.clone(),
            _ => Reply::Say("All tests pass.".into()),
        }
    }
}

/// Generates one test per agent for each listed function that takes a [`Peer`].
macro_rules! for_each_peer {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use midwatch_scripted_model::Peer;

            #[test]
            fn claude() { super::$test(Peer::Claude) }
            #[test]
            fn codex() { super::$test(Peer::Codex) }
            #[test]
            fn gemini() { super::$test(Peer::Gemini) }
            #[test]
            fn opencode() { super::$test(Peer::OpenCode) }
        }
    )*};
}
pub(crate) use for_each_peer;
