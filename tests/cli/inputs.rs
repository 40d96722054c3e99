//! Input that is large, unusually encoded or malformed.

mod concurrency_probes;
mod file_encodings;
mod limit_probes;
mod limits;
mod requests;

use std::cell::Cell;
use std::ops::Deref;

use midwatch_testkit::{HttpRequest, RunningCommand, TestEnv};
use serde_json::Value;

/// A command's output or a request's response, or else the error text.
type Outcome<T = String> = Result<T, String>;

/// An environment in which the daemon, and each process that `mw` starts, is limited to 512 MiB of
/// memory and one minute of CPU time.
struct LimitedEnv {
    env: TestEnv,
    url: String,
    token: String,
    /// The number of items that an incremental probe has created so far.
    created_count: Cell<usize>,
}

impl LimitedEnv {
    fn new() -> Self {
        let env = crate::with_agent_steps("{ say = 'ok' }");
        env.install_program("mw", r#"ulimit -d 524288 && ulimit -t 60 && exec midwatch "$@""#);
        let started = env.run_shell("mw daemon start --listen 127.0.0.1:0 --json");
        let daemon: Value = serde_json::from_str(&started).unwrap();
        let [url, token] = ["url", "token"].map(|field| daemon[field].as_str().unwrap().to_owned());
        Self { env, url, token, created_count: Cell::new(0) }
    }

    fn try_shell(&self, script: &str) -> Outcome {
        let output =
            RunningCommand::spawn(&mut self.build_command("sh", &["-c", script])).wait_for_exit();
        assert!(output.code < 100, "`{script}` crashed with {}: {}", output.code, output.stderr);
        if output.code == 0 { Ok(output.stdout) } else { Err(output.stdout + &output.stderr) }
    }

    fn post_operation(&self, operation: &str, body: &impl ToString) -> (u16, String) {
        let request = HttpRequest::new(&format!("{}/v1/{operation}", self.url));
        let response = request.bearer(&self.token).post(body);
        (response.status, response.text())
    }

    fn call_operation(&self, operation: &str, body: &impl ToString) -> Outcome<Value> {
        match self.post_operation(operation, body) {
            (200, reply) => Ok(serde_json::from_str(&reply).unwrap()),
            (..500, client_error) => Err(client_error),
            (status, server_error) => panic!("{operation} returned {status}: {server_error}"),
        }
    }
}

impl Deref for LimitedEnv {
    type Target = TestEnv;

    fn deref(&self) -> &TestEnv {
        &self.env
    }
}

/// Returns the object `base`, extended with the fields of `overrides`.
fn merge_fields(mut base: Value, overrides: &Value) -> Value {
    base.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
    base
}
