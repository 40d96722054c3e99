//! A test environment whose workers run on one backend.

use std::ops::Deref;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use midwatch_process::ProcessId;
use midwatch_testkit::{RunningCommand, TestEnv};
use serde_json::Value;

use super::a2a_client::A2aClient;

/// A test environment whose default backend is `backend`. Dropping it removes its containers.
pub struct BackendEnv {
    pub backend: &'static str,
    test_env: TestEnv,
}

/// Returns `MIDWATCH_TEST_IMAGE`. Panics if it is unset, so that no container engine is used by
/// accident.
pub fn get_test_image() -> String {
    env::var("MIDWATCH_TEST_IMAGE").expect("use tests/containers/run")
}

/// Runs a shell command that may use `docker` and `kubectl`.
#[track_caller]
pub fn run_engine_command(script: &str) -> String {
    get_test_image();
    let output = RunningCommand::spawn(Command::new("sh").args(["-c", script]))
        .wait_for_exit()
        .assert_exit_code(0);
    output.stdout.trim().to_owned()
}

pub fn expect_string(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string")).to_owned()
}

impl BackendEnv {
    pub fn new(backend: &'static str) -> Self {
        let mut test_env = crate::with_agent_script("");
        if backend != "local" {
            for name in ["DOCKER_HOST", "KUBECONFIG"] {
                test_env.set_variable(name, env::var_os(name).unwrap());
            }
        }
        test_env.set_variable("NAMED", "by the config");
        test_env.set_variable("UNNAMED", "by nobody");
        test_env.run_shell(
            "git config --global user.name Tester; git config --global user.email t@example.com",
        );
        let backend_env = Self { backend, test_env };
        backend_env.write_backend_config("");
        backend_env
    }

    /// Writes the config, with `extra_toml` appended directly after the backend's table.
    pub fn write_backend_config(&self, extra_toml: &str) {
        let backend = self.backend;
        let table = match backend {
            "local" => String::new(),
            _ if extra_toml.contains("image =") => format!("[backends.{backend}]"),
            _ => format!("[backends.{backend}]\nimage = '{}'", get_test_image()),
        };
        self.write_config_file(&format!(
            "default_agent = 'scripted'\ndefault_backend = '{backend}'\n{table}\n{extra_toml}"
        ));
    }

    /// Returns the key of the workspace's table in the config.
    pub fn get_workspace_key(&self) -> String {
        self.path("../work").display().to_string()
    }

    pub fn write_agent_script(&self, script: &str) {
        self.write_file("../script.toml", script);
    }

    pub fn write_agent_steps(&self, steps: &str) {
        self.write_agent_script(&format!("[[reply]]\nsteps = [{steps}]"));
    }

    /// Creates a repository with two commits in the workspace.
    pub fn init_repository(&self) {
        self.run_shell("git init -qb trunk; for n in 1 2; do echo $n > file; git add .; git commit -qm $n; done");
    }

    #[track_caller]
    pub fn create_worker(&self, task: &str) -> A2aClient {
        A2aClient::from_create_reply(&self.run_json(&[
            "worker",
            "create",
            task,
            "--script",
            "../script.toml",
        ]))
    }

    #[track_caller]
    pub fn list_workers(&self) -> Vec<Value> {
        self.run_json(&["worker", "ls"])["workers"].as_array().unwrap().clone()
    }

    /// Kills the daemon's reaper, so that it cannot restart the daemon, and then the daemon.
    pub fn kill_daemon(&self) {
        let daemon = self.ensure_daemon();
        let reaper = self.run_shell(&format!("ps -o ppid= -p {}", daemon.pid()));
        for process in [ProcessId::from_pid(reaper.trim().parse().unwrap()).unwrap(), daemon] {
            process.kill();
            assert!(process.wait_for_exit(Duration::from_mins(1)));
        }
    }

    /// Returns the containers, pods or processes of `worker`, one per line.
    pub fn list_resources(&self, worker: &str) -> String {
        match self.backend {
            "docker" => run_engine_command(&format!(
                "docker ps -a --format '{{{{.Names}}}}' -f label=midwatch/worker={worker}"
            )),
            "kubernetes" => {
                run_engine_command(&format!("kubectl get pods -o name -l midwatch/worker={worker}"))
            }
            _ => self.run_shell(&format!("ps -eo pid,args | grep '[_]_worker {worker}' || true")),
        }
    }

    /// Runs a shell command in the workspace, or in the worker's copy of it.
    #[track_caller]
    pub fn run_in_worker(&self, worker: &str, script: &str) -> String {
        let shell = format!("sh -c 'cd /tmp/midwatch/work && {script}'");
        match self.backend {
            "docker" => {
                run_engine_command(&format!("docker exec {} {shell}", self.list_resources(worker)))
            }
            "kubernetes" => run_engine_command(&format!(
                "kubectl exec {} -- {shell}",
                self.list_resources(worker)
            )),
            _ => self.run_shell(script).trim().to_owned(),
        }
    }

    pub fn kill_worker(&self, worker: &str) {
        let resources = self.list_resources(worker);
        match self.backend {
            "docker" => drop(run_engine_command(&format!("docker kill {resources}"))),
            "kubernetes" => {
                drop(run_engine_command(&format!("kubectl delete --force {resources}")));
            }
            _ => {
                let line = resources.lines().find(|line| !line.contains("__keep")).unwrap();
                let pid = line.split_whitespace().next().unwrap().parse().unwrap();
                ProcessId::from_pid(pid).unwrap().kill();
            }
        }
    }

    /// Returns the ids of the sessions that have a directory in the home.
    pub fn list_sessions(&self) -> Vec<String> {
        let entries = fs::read_dir(self.path("../home/sessions")).into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name().into_string().unwrap()).collect()
    }
}

impl Deref for BackendEnv {
    type Target = TestEnv;

    fn deref(&self) -> &TestEnv {
        &self.test_env
    }
}

impl Drop for BackendEnv {
    fn drop(&mut self) {
        let remove = match self.backend {
            "docker" => "docker ps -aqf label=midwatch/worker=$id | xargs -r docker rm -f",
            "kubernetes" => "kubectl delete pods --wait=false -l midwatch/worker=$id",
            _ => return,
        };
        let script = format!("for id in {}; do {remove}; done", self.list_sessions().join(" "));
        let _ = Command::new("sh").args(["-c", &script]).output();
    }
}
