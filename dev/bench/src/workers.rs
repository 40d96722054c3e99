//! Compares worker creation with a bare container and a bare pod of the same image.

use std::env;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::{Duration, Instant};

use midwatch_testkit::{HttpRequest, TestEnv};
use serde_json::{Value, json};

use crate::measure::{Memory, capture_output, find_processes, measure_median, measure_time};
use crate::report::{Measurement, print_measurement, print_with_limit};

const WORKER_COUNT: usize = 200;
const PAIRS: usize = 9;
/// The arguments of a bare container: the init subcommand, and the digest of the token `x`.
const INIT_ARGUMENTS: &str =
    "__porter 2d711642b726b04401627ca9fbac32f5c8530fb1903cc4db02258717921a4881";

/// Measures worker creation on each available backend.
pub fn run() {
    let test_env = crate::create_env();
    let local = measure_median(41, || create_and_stop(&test_env, "local"));
    print_with_limit(
        "Create a local worker, until its URL answers",
        local,
        Duration::from_millis(20),
    );
    measure_concurrent_workers(&test_env);

    let Ok(image) = env::var("MIDWATCH_TEST_IMAGE") else {
        return println!(
            "| Docker and Kubernetes: not measured; use dev/bench/containers | | | | |"
        );
    };
    compare_with_bare(&image, "docker", "`docker run`", measure_bare_container);
    compare_with_bare(&image, "kubernetes", "pod", measure_bare_pod);
}

fn create_worker(test_env: &TestEnv, task: &str, options: &[&str]) -> Value {
    let arguments =
        [&["worker", "create", task, "--agent", "scripted", "--json"], options].concat();
    serde_json::from_str(&capture_output(&mut test_env.build_command("midwatch", &arguments)))
        .unwrap()
}

fn build_request(created: &Value, path: &str) -> HttpRequest {
    let url = format!("{}/{path}", created["worker"]["a2a_url"].as_str().unwrap());
    HttpRequest::new(&url).bearer(created["token"].as_str().unwrap())
}

fn create_and_stop(test_env: &TestEnv, backend: &str) -> Duration {
    let start = Instant::now();
    let created = create_worker(test_env, "timed", &["--backend", backend]);
    assert_eq!(build_request(&created, "healthz").get().status, 200);
    let elapsed = start.elapsed();
    test_env
        .run_cli(&["worker", "stop", created["worker"]["worker_id"].as_str().unwrap()])
        .assert_exit_code(0);
    elapsed
}

/// Measures `WORKER_COUNT` concurrent workers. No agent can end its turn before all have started
/// theirs.
fn measure_concurrent_workers(test_env: &TestEnv) {
    let gate = test_env.path("gate");
    let steps = format!(
        "{{ say = 'begun' }}, {{ wait_for = '{}' }}, {{ stream = {{ chunks = 1000, text = 'chunk ' }} }}",
        gate.display()
    );
    test_env.write_file("../script.toml", format!("[[reply]]\nsteps = [{steps}]"));
    let mut workers = Vec::new();
    let created = measure_time(|| {
        workers.extend(
            (0..WORKER_COUNT)
                .map(|n| create_worker(test_env, &n.to_string(), &["--script", "../script.toml"])),
        );
    });
    print_measurement("Create 200, one after another", created);

    let message = json!({ "messageId": "1", "role": "ROLE_USER", "parts": [{ "text": "go" }] });
    let send = json!({ "jsonrpc": "2.0", "id": 1, "method": "SendStreamingMessage", "params": { "message": message } });
    let worked = measure_time(|| {
        let mut streams: Vec<_> = workers
            .iter()
            .map(|worker| build_request(worker, "a2a").post(&send).into_events())
            .collect();
        for stream in &mut streams {
            stream.find(|event| event["result"].get("artifactUpdate").is_some()).unwrap();
        }
        test_env.write_file("gate", "");
        for last in streams.into_iter().map(|stream| stream.last().unwrap()) {
            assert_eq!(last["result"]["statusUpdate"]["status"]["state"], "TASK_STATE_COMPLETED");
        }
    });
    print_measurement(
        "A turn of 1,000 chunks on all 200 at once, the agents' start included",
        worked,
    );
    print_measurement(
        "`worker ls` of 200",
        measure_median(5, || {
            measure_time(|| test_env.run_cli(&["worker", "ls"]).assert_exit_code(0))
        }),
    );

    let pids = find_processes("__worker", test_env.path("../home").to_str().unwrap());
    assert_eq!(pids.len(), 2 * WORKER_COUNT);
    let memory: f64 = pids.into_iter().map(|pid| Memory::Proportional.read_megabytes(pid)).sum();
    print_measurement(
        "PSS of one of those with its reaper, idle",
        Measurement::megabytes(memory / 200.0),
    );
    for created in workers {
        test_env
            .run_cli(&["worker", "stop", created["worker"]["worker_id"].as_str().unwrap()])
            .assert_exit_code(0);
    }
}

/// Interleaves worker and bare samples, so that both see the engine in the same state.
fn compare_with_bare(image: &str, backend: &str, peer: &str, bare: fn(&str) -> Duration) {
    let mut test_env = crate::create_env();
    for name in ["DOCKER_HOST", "KUBECONFIG"] {
        test_env.set_variable(name, env::var_os(name).unwrap());
    }
    test_env.write_config_file(&format!("backends.{backend}.image = '{image}'"));
    let pairs: Vec<_> =
        (0..=PAIRS).map(|_| [create_and_stop(&test_env, backend), bare(image)]).collect();
    let [ours, theirs] = [0, 1].map(|side| {
        let mut samples = pairs.iter().map(|pair| pair[side]);
        measure_median(PAIRS, || samples.next().unwrap())
    });
    print_measurement(&format!("Create a {backend} worker, until its URL answers"), ours);
    print_measurement(&format!("A bare {peer}, until it answers"), theirs);
    print_with_limit(
        "The first over the second",
        Measurement::ratio(ours.div_duration_f64(theirs)),
        Measurement::ratio(1.2),
    );
}

fn run_command_line(line: &str) -> String {
    let mut words = line.split(' ');
    capture_output(Command::new(words.next().unwrap()).args(words))
}

fn wait_for_init(address: &str) {
    let greet = || -> std::io::Result<()> {
        let mut stream = TcpStream::connect(address)?;
        stream.write_all(b"{\"greet\":\"x\"}\n")?;
        stream.read_exact(&mut [0])
    };
    while greet().is_err() {
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn measure_bare_container(image: &str) -> Duration {
    let elapsed = measure_time(|| {
        run_command_line(&format!(
            "docker run --detach --name bare --publish 127.0.0.1:7411:7411 {image} {INIT_ARGUMENTS}"
        ));
        wait_for_init("127.0.0.1:7411");
    });
    run_command_line("docker rm --force bare");
    elapsed
}

fn measure_bare_pod(image: &str) -> Duration {
    let elapsed = measure_time(|| {
        run_command_line(&format!(
            "kubectl run bare --restart Never --image {image} -- {INIT_ARGUMENTS}"
        ));
        let ip = "jsonpath={.status.podIP}";
        wait_for_init(
            &(run_command_line(&format!("kubectl wait pod/bare --for {ip} --output {ip}"))
                + ":7411"),
        );
    });
    run_command_line("kubectl delete pod/bare --now");
    elapsed
}
