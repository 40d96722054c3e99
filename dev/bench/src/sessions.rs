//! Compares sessions through the CLI with acpx. Both drive the scripted agent, which replies
//! immediately.

use std::process::Command;
use std::time::{Duration, Instant};

use midwatch_testkit::{RunningCommand, TestEnv};

use crate::measure::{self, Memory, capture_output, find_processes, measure_median, measure_time};
use crate::report::{Measurement, print_comparison, print_measurement};

const SCRIPT: &str = r#"
[[reply]]
when = "stream 50k"
steps = [{ stream = { chunks = 50000, text = "chunk {n} " } }]
[[reply]]
when = "stream 500k"
steps = [{ stream = { chunks = 500000, text = "chunk {n} " } }]
"#;
const ECHO: &str = "ahoy";
/// acpx takes a second where Midwatch takes milliseconds, so it gets fewer samples.
const MIDWATCH_SAMPLES: usize = 41;
const ACPX_SAMPLES: usize = 3;
const SESSION_COUNT: u32 = 10;

struct Bench(TestEnv);

/// Measures session latency, streaming throughput and idle memory.
pub fn run() {
    let bench = Bench::new();
    bench.measure_one_shot();
    bench.measure_live_session();
    bench.measure_streams();
    drop(bench);
    Bench::new().measure_idle_memory();
    Bench::new().measure_large_repository();
}

impl Bench {
    fn new() -> Self {
        let test_env = crate::create_env();
        for program in ["node", "acpx"] {
            crate::link_peer_program(&test_env, program);
        }
        test_env.write_file("../script.toml", SCRIPT);
        test_env.run_shell("git init -q");
        Self(test_env)
    }

    fn midwatch_command(&self, arguments: &[&str]) -> Command {
        self.0.build_command("midwatch", arguments)
    }

    fn run_command(&self, name: &str) -> Command {
        self.midwatch_command(&[
            "run",
            ECHO,
            "--agent",
            "scripted",
            "--script",
            "../script.toml",
            "--name",
            name,
        ])
    }

    fn acpx_command(&self, arguments: &[&str]) -> Command {
        let agent = "midwatch scripted-agent ../script.toml";
        self.0.build_command("acpx", &[&["--agent", agent, "--ttl", "0"], arguments].concat())
    }

    fn list_processes(&self, word: &str) -> Vec<u32> {
        find_processes(word, self.0.path("../user").to_str().unwrap())
    }

    fn measure_one_shot(&self) {
        let agent = measure_median(MIDWATCH_SAMPLES, || measure_time(|| self.run_agent_directly()));
        let theirs = measure::measure_command(
            ACPX_SAMPLES,
            &mut self.acpx_command(&["--format", "quiet", "exec", ECHO]),
        );
        let ours = measure::measure_command(MIDWATCH_SAMPLES, &mut self.run_command("once"));
        let [ours, theirs] = [ours, theirs].map(|time| time.saturating_sub(agent));
        print_comparison("A one-shot run, less the agent's own time", ours, ("acpx", theirs), 30.0);
        let cold = measure_median(9, || {
            let fresh = Self::new();
            measure_time(|| capture_output(&mut fresh.run_command("first")))
        });
        print_measurement("The first run in a new home, with the daemon's start", cold);
    }

    fn run_agent_directly(&self) {
        let call = |id: u8, method: &str, params: &str| {
            format!(r#"{{"jsonrpc":"2.0","id":{id},"method":"{method}","params":{params}}}"#) + "\n"
        };
        let prompt = format!(r#"{{"sessionId":"s","prompt":[{{"type":"text","text":"{ECHO}"}}]}}"#);
        let mut agent = self.0.spawn_cli(&["scripted-agent", "../script.toml"]);
        agent.write_input(&call(1, "initialize", r#"{"protocolVersion":1}"#));
        agent.write_input(&call(2, "session/new", r#"{"cwd":"/","mcpServers":[]}"#));
        agent.write_input(&call(3, "session/prompt", &prompt)).wait_for_output("end_turn");
        agent.wait_for_exit().assert_exit_code(0);
    }

    fn measure_live_session(&self) {
        capture_output(&mut self.run_command("live"));
        capture_output(&mut self.acpx_command(&["sessions", "new"]));
        let mut send = self.midwatch_command(&["send", "live", ECHO]);
        let mut prompt = self.acpx_command(&["--format", "json", "prompt", ECHO]);
        let ours = measure_median(MIDWATCH_SAMPLES, || measure_until_output(&mut send, ECHO));
        let theirs = measure_median(ACPX_SAMPLES, || {
            measure_until_output(&mut prompt, "agent_message_chunk")
        });
        print_comparison(
            "A prompt to a live session, to the first chunk",
            ours,
            ("acpx", theirs),
            50.0,
        );

        let ours = measure::measure_command(
            MIDWATCH_SAMPLES,
            &mut self.midwatch_command(&["status", "live"]),
        );
        let theirs = measure::measure_command(ACPX_SAMPLES, &mut self.acpx_command(&["status"]));
        print_comparison("`status`", ours, ("acpx", theirs), 100.0);
    }

    fn measure_streams(&self) {
        let streamed = |command: &mut Command, last: &str| {
            measure_time(|| {
                assert!(capture_output(command).contains(last), "the stream lacks its last chunk");
            })
        };
        let send = |prompt| self.midwatch_command(&["send", "live", prompt]);
        let ours = measure_median(5, || streamed(&mut send("stream 50k"), "chunk 50000 "));
        let mut prompt = self.acpx_command(&["--format", "json", "prompt", "stream 50k"]);
        let theirs = streamed(&mut prompt, "chunk 50000 ");
        print_comparison("50,000 chunks, logged and shown", ours, ("acpx", theirs), 20.0);

        let peak = || -> f64 {
            let pids =
                [self.list_processes("__worker"), vec![self.0.ensure_daemon().pid()]].concat();
            pids.into_iter().map(|pid| Memory::Peak.read_megabytes(pid)).sum()
        };
        let before = peak();
        let long = streamed(&mut send("stream 500k"), "chunk 500000 ");
        print_measurement(
            "Chunks, in a stream of 500,000",
            Measurement::per_second(5e5 / long.as_secs_f64()),
        );
        let growth = Measurement::megabytes(peak() - before);
        print_measurement(
            "Growth of the daemon's and the worker's peak memory in those 500,000",
            growth,
        );
    }

    fn measure_idle_memory(&self) {
        for name in (1..=SESSION_COUNT).map(|number| format!("n{number}")) {
            capture_output(&mut self.run_command(&name));
            capture_output(&mut self.acpx_command(&["sessions", "new", "--name", &name]));
            capture_output(&mut self.acpx_command(&["prompt", "--session", &name, ECHO]));
        }
        let each = |word, per_session: u32| {
            let pids = self.list_processes(word);
            assert_eq!(u32::try_from(pids.len()), Ok(per_session * SESSION_COUNT), "{word}");
            let sum: f64 =
                pids.into_iter().map(|pid| Memory::Proportional.read_megabytes(pid)).sum();
            Measurement::megabytes(sum / f64::from(SESSION_COUNT))
        };
        // A reaper's command line contains that of its worker, so each session matches twice.
        let (ours, theirs) = (each("__worker", 2), each("__queue-owner", 1));
        print_comparison(
            "PSS per idle session at ten, less the agent's",
            ours,
            ("acpx", theirs),
            10.0,
        );
        let daemon =
            Measurement::megabytes(Memory::Resident.read_megabytes(self.0.ensure_daemon().pid()));
        print_measurement("RSS of the idle daemon", daemon);
    }

    fn measure_large_repository(&self) {
        for number in 0..50_000 {
            self.0.write_file(&format!("src/{}/{number}.txt", number / 50), "text\n");
        }
        self.0
            .run_shell("git add . && git -c user.name=b -c user.email=b@b.invalid commit -qm all");
        capture_output(&mut self.run_command("large"));
        let mut send = self.midwatch_command(&["send", "large", ECHO]);
        let first = measure_median(9, || measure_until_output(&mut send, ECHO));
        print_measurement("A prompt in a repository of 50,000 files, to the first chunk", first);
        print_measurement("The same, to its end", measure::measure_command(9, &mut send));
        print_measurement(
            "The same, with a check",
            measure::measure_command(9, send.args(["--verify", "true"])),
        );
    }
}

/// Returns the time until `command` prints `text`, and waits for it to exit.
fn measure_until_output(command: &mut Command, text: &str) -> Duration {
    let start = Instant::now();
    let mut running = RunningCommand::spawn(command);
    running.wait_for_output(text);
    let elapsed = start.elapsed();
    running.wait_for_exit().assert_exit_code(0);
    elapsed
}
