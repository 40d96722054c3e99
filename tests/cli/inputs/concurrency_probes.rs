//! Probes for the concurrency limits. Each returns the number of items that were open at the same
//! time.

use midwatch_api::limits;
use midwatch_testkit::wait_until;
use serde_json::Value;

use super::LimitedEnv;

/// An agent wrapper that sends `$1` permission requests when the scripted agent says `ask`.
const PERMISSION_REQUEST_WRAPPER: &str = r#"mw scripted-agent ../script.toml | while read -r line; do
    printf '%s\n' "$line"
    case $line in *'"text":"ask"'*)
        session=$(echo "$line" | grep -o '"sessionId":"[^"]*"')
        for n in $(seq "$1"); do
            call='"toolCall":{"toolCallId":"'$n'","title":"Deploy","kind":"other"}'
            options='"options":[{"optionId":"y","name":"y","kind":"allow_once"},{"optionId":"n","name":"n","kind":"reject_once"}]'
            echo '{"jsonrpc":"2.0","id":"ask'$n'","method":"session/request_permission","params":{'"$session,$call,$options}}"
        done
    esac
done"#;

pub fn probe_open_requests(env: &LimitedEnv, count: usize) -> usize {
    env.write_file("../script.toml", "[[reply]]\nsteps = [{ say = 'ask' }, { sleep = '1h' }]");
    env.install_program("asker", PERMISSION_REQUEST_WRAPPER);
    env.write_config_file(&format!("providers.mine.command = ['asker', '{count}']"));
    env.try_shell("mw run go -a mine --name s --detach").unwrap();
    wait_until("each request to be asked or denied", || {
        let [asked, denied] = ["permission.requested", "permission.decided"]
            .map(|kind| env.read_events("s", kind).len());
        (asked + denied == count).then_some(asked)
    })
}

pub fn probe_concurrent_commands(env: &LimitedEnv, count: usize) -> usize {
    let command = format!("echo >> begun{count}; until [ -e go{count} ]; do sleep 0.5; done");
    env.write_workflow(&format!(
        "for n in $(seq {count}); do midwatch step run $n '{command}' & done; wait"
    ));
    let run = env.try_shell("mw workflow run flow -a scripted --detach").unwrap();
    wait_until("the commands to begin", || {
        (env.read_file(&format!("begun{count}"))?.len() >= limits::CONCURRENT_COMMANDS.max)
            .then_some(())
    });
    env.write_file(&format!("go{count}"), "");
    env.try_shell(&format!("mw await {run}")).unwrap();
    let events = env.run_cli(&["logs", run.trim(), "--json"]).parse_json_lines();
    let open = events.iter().scan(0, |open, event| {
        *open += usize::from(event["type"] == "operation.requested");
        *open -= usize::from(event["type"] == "operation.completed");
        Some(*open)
    });
    open.max().unwrap()
}

pub fn probe_concurrent_agent_steps(env: &LimitedEnv, count: usize) -> usize {
    env.write_file("../script.toml", "[[reply]]\nsteps = [{ sleep = '1h' }]");
    env.write_workflow(&format!(
        "for n in $(seq {count}); do midwatch step agent $n Go & done; wait"
    ));
    let run =
        env.try_shell("mw workflow run flow -a scripted --script ../script.toml --detach").unwrap();
    let running_count = wait_until("the agents to begin", || {
        let open: Vec<Value> =
            serde_json::from_value(env.run_json(&["status", run.trim()])["open"].take()).unwrap();
        let running_count = open.iter().filter(|step| step["session"].is_string()).count();
        (open.len() == count && running_count >= limits::CONCURRENT_AGENT_STEPS.max)
            .then_some(running_count)
    });
    env.run_cli(&["cancel", run.trim()]);
    running_count
}
