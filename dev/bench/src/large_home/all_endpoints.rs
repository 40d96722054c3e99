//! Runs the steps of `all_endpoints.txt`, whose header documents its format. The steps must cover
//! every command, route and tool.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::time::{Duration, Instant};

use midwatch_scripted::McpClient;
use midwatch_testkit::{TestEnv, wait_until};
use regex_lite::{Captures, Regex};
use serde_json::{Value, json};

use super::{READ_LIMIT, Timing};

const STEPS: &str = include_str!("all_endpoints.txt");
/// The first round is a warm-up and is not counted.
const ROUNDS: usize = 8;

struct Step {
    variable: Option<&'static str>,
    interface: &'static str,
    is_read: bool,
    text: &'static str,
    /// Another endpoint that this step also covers.
    covers: Option<&'static str>,
}

struct StepRunner<'a> {
    test_env: &'a TestEnv,
    variables: BTreeMap<&'static str, Value>,
    placeholder: Regex,
    user: McpClient,
    coordinator: McpClient,
}

/// Runs every step `ROUNDS` times, and returns the median time of each timed step.
pub fn measure_endpoints(test_env: &TestEnv) -> Vec<Timing> {
    let lines = STEPS.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    let steps: Vec<_> = lines.map(Step::parse).collect();
    let mut runner = StepRunner::new(test_env);
    let missed: Vec<_> = runner
        .list_endpoints()
        .into_iter()
        .filter(|endpoint| !steps.iter().any(|step| step.covers_endpoint(endpoint)))
        .collect();
    assert!(missed.is_empty(), "all_endpoints.txt does not cover {missed:#?}");

    let mut times = vec![Vec::new(); steps.len()];
    for round in 0..ROUNDS {
        runner.variables.insert("round", round.into());
        for (step, times) in steps.iter().zip(&mut times) {
            let elapsed = runner.run_step(step);
            times.extend((round > 0).then_some(elapsed));
        }
    }
    let timing = |(step, mut times): (Step, Vec<Duration>)| {
        times.sort();
        let label = format!("{} {}", step.interface, step.text);
        Timing { label, limit: step.is_read.then_some(READ_LIMIT), elapsed: times[times.len() / 2] }
    };
    steps.into_iter().zip(times).filter(|(step, _)| step.interface != "sh").map(timing).collect()
}

impl Step {
    fn parse(line: &'static str) -> Self {
        let (line, covers) =
            line.split_once("  # ").map_or((line, None), |(line, comment)| (line, Some(comment)));
        let named = line.split_once(" = ").filter(|(name, _)| !name.contains(' '));
        let (variable, line) = named.map_or((None, line), |(name, rest)| (Some(name), rest));
        let (interface, text) = line.split_once(' ').unwrap_or((line, ""));
        Self {
            variable,
            interface: interface.trim_end_matches('?'),
            is_read: interface.ends_with('?'),
            text,
            covers,
        }
    }

    fn covers_endpoint(&self, endpoint: &str) -> bool {
        let own = format!("{} {} ", self.interface, self.text);
        let named = [own, format!("{} ", self.covers.unwrap_or_default())];
        named.iter().any(|name| name.starts_with(&format!("{endpoint} ")))
    }
}

impl<'a> StepRunner<'a> {
    fn new(test_env: &'a TestEnv) -> Self {
        let mcp = |arguments: &[&str]| {
            McpClient::start(&mut test_env.build_command("midwatch", arguments))
        };
        test_env.run_shell("cd ../crew; midwatch task add first --priority low");
        let relay = wait_until("the coordinator", || {
            let sessions = test_env.run_json(&["ls"]);
            let id = &sessions
                .as_array()?
                .iter()
                .find(|session| session["role"] == "coordinator")?["id"];
            Some(test_env.path(&format!("../home/run/{}.mcp", id.as_str()?)))
                .filter(|path| path.exists())
        });
        let process = json!(midwatch_process::ProcessId::current().unwrap());
        Self {
            test_env,
            variables: [("here", json!(test_env.path(""))), ("process", process)].into(),
            placeholder: Regex::new(r"\{(\w+)((?:/\w+)*)\}").unwrap(),
            user: mcp(&["mcp"]).unwrap(),
            coordinator: mcp(&["__relay", relay.to_str().unwrap()]).unwrap(),
        }
    }

    /// Returns all the commands, routes and tools of the binary.
    fn list_endpoints(&mut self) -> BTreeSet<String> {
        self.test_env.run_cli(&["man", "../man"]).assert_exit_code(0);
        let pages = fs::read_dir(self.test_env.path("../man")).unwrap().flatten();
        let commands = pages.filter_map(|page| {
            let name = page.file_name().into_string().ok()?;
            Some(format!("cli {}", name.strip_circumfix("midwatch-", ".1")?.replace('-', " ")))
        });
        let api = self.test_env.run_cli(&["schema", "openapi"]).assert_exit_code(0).parse_json();
        let routes =
            api["paths"].as_object().unwrap().keys().map(|path| path.replace("/v1/", "http "));
        let tools = [("mcp", &mut self.user), ("agent", &mut self.coordinator)].map(
            |(interface, client)| {
                let tools = client.list_tools().unwrap().into_iter();
                tools.map(move |tool| format!("{interface} {}", tool["name"].as_str().unwrap()))
            },
        );
        commands.chain(routes).chain(tools.into_iter().flatten()).collect()
    }

    fn run_step(&mut self, step: &Step) -> Duration {
        let text = self.placeholder.replace_all(step.text, |found: &Captures<'_>| {
            match self.variables[&found[1]].pointer(&found[2]) {
                Some(Value::String(text)) => text.clone(),
                Some(value) => value.to_string(),
                None => panic!("{} is not in {}", &found[0], self.variables[&found[1]]),
            }
        });
        let (name, request) = text.split_once(' ').unwrap_or((&text, "{}"));
        let ask =
            |client: &mut McpClient| client.call_tool(name, &request.parse().unwrap()).unwrap();
        let start_time = Instant::now();
        let reply = match step.interface {
            "sh" => Ok(self.test_env.run_shell(&text)),
            "cli" => self.run_cli(&text),
            "http" => self.post(name, request),
            "mcp" => ask(&mut self.user),
            "agent" => ask(&mut self.coordinator),
            other => panic!("unknown interface `{other}`"),
        };
        let (elapsed, reply) =
            (start_time.elapsed(), reply.unwrap_or_else(|error| panic!("{text}: {error}")));
        self.variables
            .extend(step.variable.map(|name| (name, reply.parse().unwrap_or(reply.trim().into()))));
        elapsed
    }

    fn run_cli(&self, command_line: &str) -> Result<String, String> {
        let mut command = self.test_env.build_command("midwatch", &[]);
        let output = command
            .args(shlex::split(command_line).unwrap())
            .stdin(Stdio::null())
            .output()
            .unwrap();
        // Exit codes 10, 12 and 20 report the outcome of a run, not a failure of the command.
        match output.status.code() {
            Some(0 | 10 | 12 | 20) => Ok(String::from_utf8(output.stdout).unwrap()),
            _ => Err(format!("{output:?}")),
        }
    }

    /// Returns the response body, or the first line of a streamed response.
    fn post(&self, route: &str, body: &str) -> Result<String, String> {
        let mut socket =
            UnixStream::connect(self.test_env.path("../home/run/daemon.sock")).unwrap();
        let request =
            format!("POST /v1/{route} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        socket.write_all(request.as_bytes()).unwrap();
        let mut lines = BufReader::new(socket).lines().map(Result::unwrap);
        let is_ok = lines.next().unwrap().contains(" 200 ");
        let reply = lines.skip_while(|line| !line.is_empty()).nth(1).unwrap();
        if is_ok { Ok(reply) } else { Err(reply) }
    }
}
