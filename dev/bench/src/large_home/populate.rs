//! Populates a home through the product's own interfaces, with work in every state.

use std::{env, thread};

use midwatch_api::TaskId;
use midwatch_api::task::ops::{ClaimNext, CompleteRun, FailRun, ImportTasks, LeaseRef, NewTask};
use midwatch_client::Client;
use midwatch_testkit::TestEnv;

use super::pages::BROWSER_SCRIPTS;
use crate::measure::capture_output;
use crate::tasks::connect_client;

const WORKSPACE_COUNT: usize = 20;
const THREAD_COUNT: usize = 4;
const IMPORT_BATCH_SIZE: usize = 5000;

const CONFIG: &str = r#"
default_agent = "scripted"
limits.idle = "0s"
mcp.answer_inbox = true
tasks = { min_free_mb = 0, backoff = 0 }
budget = { turns_per_task = 9999, turns_per_tree = 9999, turns_per_day = 99999 }
heartbeat = { min_interval = "1s", wake_cooldown = "0s" }
providers.boss.command = ["midwatch", "scripted-agent", "ROOT/sleep.toml"]
providers.clock.command = ["node", "BROWSER/clock.js"]

[workspaces."ROOT/crew".coordinator]
enabled = true
agent = "boss"
max_children = 40
max_active_sessions_per_workspace = 50
"#;
const REPOSITORIES: &str = "
git config --global user.name test; git config --global user.email test@example.invalid
for folder in ../crew .; do git init -qb main $folder; git -C $folder commit -qm start --allow-empty; done
git clone -q --bare . ../remote.git; git remote add origin ../remote.git";

/// `flow NAME PROGRAM` writes a shell workflow beside the workspace.
const FLOW: &str = r#"mkdir -p ../$1; cd ../$1
echo 'run = ["sh", "main.sh"]' > workflow.toml; echo "$2" > main.sh"#;

/// The amount of data in a home.
#[derive(Clone, Copy)]
pub enum HomeSize {
    /// One item of each kind that the endpoint benchmark reads.
    Empty,
    /// 100,000 tasks, 10,000 sessions and 10 million events.
    Large,
}

struct HomeBuilder {
    test_env: TestEnv,
    size: HomeSize,
}

/// Creates and populates a home of the given `size`.
pub fn create_home(size: HomeSize) -> TestEnv {
    let mut test_env = crate::create_env();
    crate::link_peer_program(&test_env, "node");
    test_env.set_variable("SYSTEM_PATH", env::var_os("PATH").unwrap());
    let root = test_env.path("../").components().collect::<std::path::PathBuf>();
    test_env.write_config_file(
        &CONFIG.replace("ROOT", root.to_str().unwrap()).replace("BROWSER", BROWSER_SCRIPTS),
    );
    test_env.run_shell(REPOSITORIES);
    // The `gh` stub replies immediately, so that GitHub's latency is not measured.
    test_env.install_program("gh", "echo https://example.invalid/pull/1");
    test_env.install_program("flow", FLOW);
    let builder = HomeBuilder { test_env, size };
    builder.write_scripts();
    builder.add_heartbeats(|| builder.add_sessions());
    builder.add_queued_tasks();
    builder.add_completed_tasks();
    builder.add_workflow_runs();
    builder.test_env
}

impl HomeBuilder {
    /// Returns `large` or `empty`, according to the size of the home.
    fn scale(&self, large: usize, empty: usize) -> usize {
        match self.size {
            HomeSize::Empty => empty,
            HomeSize::Large => large,
        }
    }

    /// Runs `midwatch` with `command_line` the given number of `times`, distributed over all
    /// workspaces.
    fn run_repeatedly(&self, times: usize, command_line: &str) {
        let run = |number: usize| {
            let mut command = self.test_env.build_command("midwatch", &[]);
            let directory = self.test_env.path(&format!("../w{}", number % WORKSPACE_COUNT));
            capture_output(
                command.args(shlex::split(command_line).unwrap()).current_dir(directory),
            );
        };
        thread::scope(|scope| {
            for thread_index in 0..THREAD_COUNT {
                scope.spawn(move || (thread_index..times).step_by(THREAD_COUNT).for_each(run));
            }
        });
    }

    fn write_scripts(&self) {
        let script = |name: &str, steps: &str| {
            self.test_env
                .write_file(&format!("../{name}.toml"), format!("[[reply]]\nsteps = [{steps}]"));
        };
        let events = |count: usize| {
            let spend = "{ spend = { tokens = 9000, usd = 0.02 } }";
            r#"{ think = "Hm." }, { say = "A **word** or two." },"#.repeat(count / 2) + spend
        };
        script("usual", &events(self.scale(1000, 2)));
        script("long", &events(self.scale(10_000, 2)));
        script("sleep", "{ sleep = '1h' }");
        script("edit", "{ run = 'mktemp -p . note-XXXXXXXX' }");
        (0..WORKSPACE_COUNT)
            .for_each(|index| self.test_env.write_file(&format!("../w{index}/README"), "Hello."));
    }

    /// Evaluates twenty wake policies repeatedly while `work` runs, which creates thousands of
    /// records.
    fn add_heartbeats(&self, work: impl FnOnce()) {
        let policy =
            |text: &str| self.test_env.write_file("../home/agents/watcher/HEARTBEAT.md", text);
        self.test_env
            .write_file("../home/agents/watcher/AGENT.md", "---\nprovider: scripted\n---\nWatch.");
        policy("---\npreferences: {min_interval: 6s}\n---\n# Nothing yet\n");
        self.run_repeatedly(self.scale(WORKSPACE_COUNT, 0), "run hello --agent watcher");
        self.test_env.run_shell("midwatch run hello --agent watcher");
        work();
        policy("---\npreferences: {min_interval: 12h}\n---\n- Is the build green?\n");
    }

    fn add_sessions(&self) {
        self.test_env.run_shell("midwatch run go --script ../usual.toml --name usual");
        self.test_env.run_shell("midwatch run go --script ../long.toml --name long");
        self.run_repeatedly(self.scale(9, 0), "send long again");
        self.run_repeatedly(self.scale(10_000, 0), "run go --script ../usual.toml");
        for number in 0..self.scale(20, 0) {
            self.test_env.run_shell(&format!("midwatch worker create job-{number}"));
        }
    }

    fn add_queued_tasks(&self) {
        let task = |number: usize| NewTask {
            title: format!("Mend part {number} of the parser"),
            description: "The date test fails one time in ten. ".repeat(8),
            directory: Some(self.test_env.path(&format!("../w{}", number % WORKSPACE_COUNT))),
            unassigned: true,
            max_attempts: Some(1),
            ..NewTask::default()
        };
        let daemon = &mut connect_client(&self.test_env);
        let mut add = |count: usize, change: &dyn Fn(&mut NewTask)| {
            let mut tasks: Vec<_> = (0..count).map(task).collect();
            tasks.iter_mut().for_each(change);
            tasks
                .chunks(IMPORT_BATCH_SIZE)
                .map(|tasks| import_tasks(daemon, tasks))
                .collect::<Vec<_>>()
                .pop()
                .flatten()
        };
        add(self.scale(70_000, 0), &|_| {});
        self.process_tasks(self.scale(60_000, 0));
        let here = || Some(self.test_env.path(""));
        let parent_task = add(1, &|new_task| {
            (new_task.options.name, new_task.directory) = (Some("whole".into()), here());
        });
        add(self.scale(1000, 1), &|new_task| {
            (new_task.parent, new_task.directory, new_task.draft) = (parent_task, here(), true);
        });
        add(self.scale(14_000, 0), &|new_task| {
            (new_task.directory, new_task.draft) = (here(), true);
        });
        add(self.scale(10_000, 0), &|new_task| {
            new_task.after.extend(parent_task.map(String::from));
        });
        add(self.scale(5000, 0), &|new_task| new_task.needs_approval = true);
        self.run_repeatedly(self.scale(1000 - 50, 0), "schedule add '0 3 1 1 *' tidy --tz UTC");
    }

    /// Claims and ends `count` tasks. One in twelve fails, which creates an inbox item.
    fn process_tasks(&self, count: usize) {
        let work = |mut daemon: Client| {
            for number in 0..count / THREAD_COUNT {
                let claim = daemon.call(&ClaimNext::default()).unwrap().unwrap();
                let held = LeaseRef { run: claim.run_id, token: claim.token, key: None };
                let ended = match number % 12 {
                    0 => {
                        daemon.call(&FailRun { lease_ref: held, reason: "the API is down".into() })
                    }
                    _ => daemon
                        .call(&CompleteRun { lease_ref: held, summary: "It is mended.".into() }),
                };
                ended.unwrap();
            }
        };
        thread::scope(|scope| {
            (0..THREAD_COUNT)
                .for_each(|_| drop(scope.spawn(|| work(connect_client(&self.test_env)))));
        });
    }

    /// Adds tasks that an agent completes: some with commits to merge, and some outside a
    /// repository.
    fn add_completed_tasks(&self) {
        let add =
            "midwatch task add edit --script ../edit.toml --permissions approve-all --verify true";
        for _ in 0..self.scale(100, 1) {
            self.test_env.run_shell(&format!("midwatch await $({add} --name proven)"));
        }
        let count = self.scale(2000, 0);
        self.test_env.write_file(
            "../w0/plan.md",
            (0..count).map(|index| format!("- [ ] Look {index}\n")).collect::<Vec<_>>().concat(),
        );
        if count > 0 {
            let ids =
                self.test_env.run_shell("cd ../w0; midwatch task import plan.md --allow-empty");
            for id in ids.lines().skip(99).step_by(100) {
                self.test_env.run_cli(&["await", id]).assert_exit_code(0);
            }
        }
    }

    fn add_workflow_runs(&self) {
        let workflow = |name: &str, steps: usize| {
            let program = format!("for n in $(seq {steps}); do midwatch step run s$n true; done");
            self.test_env.run_shell(&format!("flow {name} '{program}'"));
        };
        workflow("short", 3);
        workflow("marathon", self.scale(3000, 3));
        self.run_repeatedly(self.scale(1000, 1), "workflow run ../short --agent scripted");
        self.run_repeatedly(1, "workflow run ../marathon --agent scripted --name marathon");
    }
}

fn import_tasks(daemon: &mut Client, tasks: &[NewTask]) -> Option<TaskId> {
    let import = ImportTasks { tasks: tasks.to_vec(), dry_run: false, environment: <_>::default() };
    daemon.call(&import).unwrap().tasks.pop().map(|added| added.task.id)
}
