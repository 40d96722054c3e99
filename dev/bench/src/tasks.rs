//! Task start latency, queue throughput compared with DBOS, and the cost of operations as the queue
//! grows.

use std::time::{Duration, Instant};
use std::{env, thread};

use midwatch_api::task::ops::{
    AddTask, ClaimNext, CompleteRun, ImportTasks, LeaseRef, ListTasks, NewTask, ReleaseRun,
    ShowTask,
};
use midwatch_api::{HumanDuration, IdempotencyKey, TaskId};
use midwatch_client::Client;
use midwatch_testkit::TestEnv;

use crate::measure::{self, capture_output, measure_median, measure_time};
use crate::report::{Measurement, print_comparison, print_measurement, print_with_limit};

const CLIENT_COUNT: u32 = 8;
const MIDWATCH_JOB_COUNT: u32 = 8000;
const DBOS_JOB_COUNT: u32 = 1000;
const ROUNDS: usize = 401;

/// Measures task start latency, throughput, scaling and import time.
pub fn run() {
    measure_start_latency();
    measure_throughput();
    measure_scaling();
    measure_plan_import();
}

/// The result includes git's and the agent's time, so it is an upper bound on Midwatch's overhead.
fn measure_start_latency() {
    let test_env = crate::create_env();
    test_env.run_shell(
        "git init -q; git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m a",
    );
    let elapsed = measure_median(21, || {
        let add = ["task", "add", "ahoy", "--agent", "scripted", "--allow-empty"];
        let (start_time, id) = (
            midwatch_api::clock::now(),
            capture_output(&mut test_env.build_command("midwatch", &add)),
        );
        test_env.run_cli(&["await", id.trim()]).assert_exit_code(0);
        let session = test_env.run_json(&["task", "show", id.trim()])["session"].clone();
        let prompt = &test_env.read_events(session.as_str().unwrap(), "prompt")[0];
        HumanDuration::between(start_time, prompt["at"].as_str().unwrap().parse().unwrap())
            .as_duration()
    });
    print_with_limit(
        "From `task add` to the prompt, with git's and the agent's start",
        elapsed,
        Duration::from_millis(50),
    );
}

/// Starts the daemon of `test_env` if needed, and connects to it.
pub fn connect_client(test_env: &TestEnv) -> Client {
    test_env.ensure_daemon();
    Client::connect(&test_env.path("../home/run/daemon.sock")).unwrap()
}

fn build_task() -> NewTask {
    NewTask { title: "job".into(), unassigned: true, ..NewTask::default() }
}

fn claim_next(client: &mut Client) -> LeaseRef {
    let claim =
        client.call(&ClaimNext { key: Some(IdempotencyKey::random()), ..ClaimNext::default() });
    let claim = claim.unwrap().unwrap();
    LeaseRef { run: claim.run_id, token: claim.token, key: Some(IdempotencyKey::random()) }
}

fn measure_throughput() {
    let test_env = crate::create_env();
    let clients: Vec<_> = (0..CLIENT_COUNT).map(|_| connect_client(&test_env)).collect();
    let work = |mut client: Client| {
        for _ in 0..MIDWATCH_JOB_COUNT / CLIENT_COUNT {
            client.call(&AddTask { task: build_task(), ..AddTask::default() }).unwrap();
            let held = claim_next(&mut client);
            client.call(&CompleteRun { lease_ref: held, summary: String::new() }).unwrap();
        }
    };
    let elapsed = measure_time(|| {
        thread::scope(|scope| {
            for client in clients {
                scope.spawn(move || work(client));
            }
        });
    });
    let ours = Measurement::per_second(f64::from(MIDWATCH_JOB_COUNT) / elapsed.as_secs_f64());

    let python = format!("{}/python/dbos/bin/python", env::var("MIDWATCH_PEERS").unwrap());
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tasks/dbos_jobs.py");
    let theirs = test_env.run_shell(&format!(
        "'{python}' '{script}' $PWD/dbos.sqlite {CLIENT_COUNT} {DBOS_JOB_COUNT}"
    ));
    let theirs = Measurement::per_second(theirs.trim().parse().unwrap());
    print_comparison(
        "Jobs added, claimed and completed, from 8 clients",
        ours,
        ("DBOS", theirs),
        5.0,
    );
}

/// Adds `count` unassigned tasks, and returns the id of the last task in the first batch.
pub fn import_tasks(client: &mut Client, count: usize) -> TaskId {
    let mut task = None;
    for tasks in vec![build_task(); count].chunks(5000) {
        let import =
            ImportTasks { tasks: tasks.to_vec(), dry_run: false, environment: <_>::default() };
        task = task.or(client.call(&import).unwrap().tasks.pop().map(|added| added.task.id));
    }
    task.unwrap()
}

struct Backlog {
    client: Client,
    task: TaskId,
    _test_env: TestEnv,
}

impl Backlog {
    fn with_size(size: usize) -> Self {
        let test_env = crate::create_env();
        let mut client = connect_client(&test_env);
        Self { task: import_tasks(&mut client, size), client, _test_env: test_env }
    }

    fn measure_claim(&mut self) -> Duration {
        let start = Instant::now();
        let (held, elapsed) = (claim_next(&mut self.client), start.elapsed());
        self.client.call(&ReleaseRun { lease_ref: held }).unwrap();
        elapsed
    }

    fn measure_show(&mut self) -> Duration {
        measure_time(|| self.client.call(&ShowTask { task: self.task }).unwrap())
    }

    fn measure_list(&mut self) -> Duration {
        measure_time(|| self.client.call(&ListTasks::default()).unwrap())
    }
}

fn measure_scaling() {
    let (mut small, mut large) = (Backlog::with_size(100), Backlog::with_size(100_000));
    let mut compare = |name: &str, operation: fn(&mut Backlog) -> Duration| {
        // Interleave the samples, so that machine load affects both sizes equally.
        let mut small_samples = Vec::new();
        let with_many = measure_median(ROUNDS, || {
            small_samples.push(operation(&mut small));
            operation(&mut large)
        });
        let with_few = measure_median(ROUNDS, || small_samples.pop().unwrap());
        print_measurement(&format!("{name}, with 100,000 tasks"), with_many);
        print_with_limit(
            "… over its time with 100",
            Measurement::ratio(with_many.div_duration_f64(with_few)),
            Measurement::ratio(1.5),
        );
    };
    compare("A claim", Backlog::measure_claim);
    compare("`task.show`", Backlog::measure_show);
    compare("The first page of `task.list`", Backlog::measure_list);
}

fn measure_plan_import() {
    let test_env = crate::create_env();
    let item = |n: u32| format!("- [ ] Step {n}\n  id: s{n}\n  after: s{}\n", n + 1);
    test_env.write_file(
        "plan.md",
        (1..5000).map(item).collect::<String>() + "- [ ] Last\n  id: s5000\n",
    );
    let mut import = test_env.build_command(
        "midwatch",
        &["task", "import", "plan.md", "--agent", "scripted", "--draft"],
    );
    test_env.ensure_daemon();
    print_measurement(
        "`task import` of a chain of 5,000 tasks",
        measure_time(|| measure::capture_output(&mut import)),
    );
}
