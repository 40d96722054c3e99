//! Behaviour specific to the Docker and Kubernetes backends.

use std::path::Path;

use midwatch_testkit::wait_until;
use serde_json::{Value, json};

use super::a2a_client::{A2aClient, get_artifact, get_state};
use super::backend_env::{BackendEnv, expect_string, get_test_image, run_engine_command};
use super::on_backends;
use crate::ScriptedSession;

on_backends!([docker, kubernetes]:
    missing_or_incompatible_image_is_reported_and_leaves_no_resources,
    foreign_container_with_the_same_name_and_labels_is_not_modified,
    task_has_one_worker_across_backends,
    doctor_tests_the_agent_inside_the_container,
);
on_backends!([docker]: container_has_resource_limits_and_publishes_only_on_loopback, paused_container_has_state_unknown_and_can_be_stopped,
    engine_outage_creates_an_inbox_item_and_fails_no_turn);
on_backends!([kubernetes]: unschedulable_pod_reports_the_reason, cancel_does_not_wait_for_pod_scheduling, kubernetes_manifests_run_a_daemon_in_the_cluster);

/// This test needs no container engine, and connects to none.
#[test]
#[cfg(all(feature = "docker", feature = "kubernetes"))]
fn unreachable_or_misconfigured_engine_is_reported_and_blocks_no_other_backend() {
    let mut env = crate::with_agent_script("");
    let (socket, kubeconfig) = (env.path("../absent.sock"), env.path("../kubeconfig"));
    env.set_variable("DOCKER_HOST", format!("unix://{}", socket.display()));
    env.set_variable("KUBECONFIG", kubeconfig);
    for backend in ["docker", "kubernetes"] {
        let option = ["--backend", backend];
        env.write_config_file("");
        env.run_session(&option)
            .assert_exit_code(1)
            .assert_stderr_contains(&format!("no `image` under [backends.{backend}]"));
        env.write_config_file(&format!("[backends.{backend}]\nimage = 'x'\nimgae = 'x'"));
        env.run_session(&option)
            .assert_exit_code(1)
            .assert_stderr_contains("invalid_config")
            .assert_stderr_contains("unknown field `imgae`");
        env.write_config_file(&format!("[backends.{backend}]\nimage = 'x'"));
        env.run_session(&option)
            .assert_exit_code(1)
            .assert_stderr_contains(&format!("error[engine_unreachable]: cannot reach {backend}"));
        env.run_cli(&["worker", "ls"])
            .assert_exit_code(1)
            .assert_stderr_contains("engine_unreachable");
        env.run_cli(&["doctor", "--backend", backend, "--agent", "scripted"])
            .assert_exit_code(1)
            .assert_stdout_contains("cannot reach");
    }
    assert_eq!(env.run_json(&["ls"]), json!([]));
    env.run_cli(&["worker", "create", "here", "--agent", "scripted"]).assert_exit_code(0);
}

fn missing_or_incompatible_image_is_reported_and_leaves_no_resources(env: &BackendEnv) {
    env.write_backend_config("image = 'localhost/absent:1'");
    let expected_reason = if env.backend == "docker" { "cannot be pulled" } else { "ErrImagePull" };
    env.run_cli(&["worker", "create", "x"])
        .assert_exit_code(1)
        .assert_stderr_contains("localhost/absent:1")
        .assert_stderr_contains(expected_reason);
    env.write_backend_config("image = 'localhost/busybox:1'");
    env.run_cli(&["worker", "create", "x"])
        .assert_exit_code(1)
        .assert_stderr_contains("engine_refused")
        .assert_stderr_contains("__porter");
    assert_eq!((env.list_workers().len(), env.list_sessions().len()), (0, 0));
    env.run_session(&[]).assert_exit_code(10).assert_stderr_contains("__porter");
    assert_eq!(env.list_workers().len(), 0);
}

fn foreign_container_with_the_same_name_and_labels_is_not_modified(env: &BackendEnv) {
    let worker = env.create_worker("taken");
    let (resource, id) = (env.list_resources(&worker.id), &worker.id);
    env.run_cli(&["worker", "stop", id]).assert_exit_code(0);
    let (name, busybox) = (resource.trim_start_matches("pod/"), "localhost/busybox:1");
    run_engine_command(&match env.backend {
        "docker" => format!(
            "docker create --name {name} -l midwatch/worker={id} -l midwatch/task=taken {busybox} true"
        ),
        _ => format!(
            "kubectl run {name} --image {busybox} -l midwatch/worker={id} --annotations midwatch/task=taken"
        ),
    });
    assert_eq!(env.list_workers().len(), 0);
    env.run_cli(&["worker", "stop", id]).assert_exit_code(2);
    env.run_cli(&["worker", "create", "taken"])
        .assert_exit_code(1)
        .assert_stderr_contains("already");
    assert_eq!(env.list_resources(id), resource);
}

fn task_has_one_worker_across_backends(env: &BackendEnv) {
    let create_commands = ["local", env.backend]
        .map(|backend| env.spawn_cli(&["worker", "create", "x", "--json", "--backend", backend]));
    let [first, second] =
        create_commands.map(|command| command.wait_for_exit().assert_exit_code(0).parse_json());
    assert_eq!(first["worker"], second["worker"]);
    let worker = env.create_worker("y");
    assert_eq!(
        env.run_json(&["worker", "create", "y", "--backend", "local"])["worker"]["worker_id"],
        worker.id
    );
}

fn doctor_tests_the_agent_inside_the_container(env: &BackendEnv) {
    env.write_backend_config("[providers.absent]\ncommand = ['absent-agent']");
    env.install_program("absent-agent", "");
    env.run_cli(&["doctor", "--backend", env.backend])
        .assert_exit_code(0)
        .assert_stdout_contains("scripted is logged in there");
    env.run_cli(&["doctor", "--backend", env.backend, "--agent", "absent"])
        .assert_exit_code(1)
        .assert_stdout_contains("Add the program to the image");
    assert_eq!(env.list_workers().len(), 0);
}

fn container_has_resource_limits_and_publishes_only_on_loopback(env: &BackendEnv) {
    env.write_backend_config(
        "memory_mb = 256\ncpus = 0.5\npids = 99\ncaches = { midwatch-test = '/cache' }",
    );
    let worker = env.create_worker("x");
    let inspected: Value = serde_json::from_str(&run_engine_command(&format!(
        "docker inspect {}",
        env.list_resources(&worker.id)
    )))
    .unwrap();
    let limits =
        ["Memory", "NanoCpus", "PidsLimit"].map(|limit| inspected[0]["HostConfig"][limit].clone());
    assert_eq!(limits, [256 << 20, 500_000_000, 99]);
    let published = inspected[0]["NetworkSettings"]["Ports"]["7411/tcp"].as_array().unwrap();
    assert_eq!(
        published.iter().map(|port| expect_string(&port["HostIp"])).collect::<Vec<_>>(),
        ["127.0.0.1"]
    );
    env.run_in_worker(&worker.id, "echo kept > /cache/file");
    assert_eq!(env.run_in_worker(&env.create_worker("y").id, "cat /cache/file"), "kept");
}

fn paused_container_has_state_unknown_and_can_be_stopped(env: &BackendEnv) {
    let worker = env.create_worker("x");
    run_engine_command(&format!("docker pause {}", env.list_resources(&worker.id)));
    assert_eq!(env.list_workers()[0]["state"], "unknown");
    env.run_cli(&["worker", "stop", &worker.id]).assert_exit_code(0);
    assert_eq!(env.list_resources(&worker.id), "");
}

fn unschedulable_pod_reports_the_reason(env: &BackendEnv) {
    env.write_backend_config("schedule = '5s'\npod = { nodeSelector = { disk = 'none' } }");
    env.run_session(&[])
        .assert_exit_code(10)
        .assert_stderr_contains("cannot be scheduled")
        .assert_stderr_contains("didn't match Pod's node affinity/selector");
    assert_eq!(env.list_workers().len(), 0);
}

fn cancel_does_not_wait_for_pod_scheduling(env: &BackendEnv) {
    env.write_backend_config("schedule = '1h'\npod = { nodeSelector = { disk = 'none' } }");
    let id = expect_string(
        &env.run_session(&["--detach", "--json"]).assert_exit_code(0).parse_json()["id"],
    );
    wait_until("the pod", || (!env.list_resources(&id).is_empty()).then_some(()));
    assert_eq!(env.run_json(&["cancel", "s"])["status"], "killed");
    assert_eq!(env.list_resources(&id), "");
}

fn engine_outage_creates_an_inbox_item_and_fails_no_turn(env: &BackendEnv) {
    let socket = env.path("../engine.sock");
    env.run_shell(r#"ln -s "${DOCKER_HOST#unix://}" ../engine.sock"#);
    env.write_backend_config(&format!("host = 'unix://{}'", socket.display()));
    env.write_agent_steps("{ say = 'begun' }, { wait_for = '/tmp/gate' }");
    env.spawn_session(&[]).wait_for_output("begun").process_id().kill();
    let id = expect_string(&env.list_workers()[0]["worker_id"]);
    env.kill_daemon();
    env.run_shell("mv ../engine.sock ../away.sock");
    let item = wait_until("an inbox item", || env.run_json(&["inbox"]).get(0).cloned());
    assert!(expect_string(&item["summary"]).contains("cannot reach docker"), "{item}");

    env.run_shell("mv ../away.sock ../engine.sock");
    env.run_in_worker(&id, "touch /tmp/gate");
    env.run_cli(&["await", "s"]).assert_exit_code(0);
}

/// The test cluster has no persistent volumes and no Service network, so the deployment is patched
/// to need neither.
fn kubernetes_manifests_run_a_daemon_in_the_cluster(_: &BackendEnv) {
    let manifests = Path::new(env!("CARGO_MANIFEST_DIR")).join("deploy/kubernetes");
    let server = run_engine_command("kubectl config view --minify -o jsonpath={..server}");
    let (host, port) = server.trim_start_matches("https://").split_once(':').unwrap();
    let patch = json!({ "spec": { "template": { "spec": {
        "hostNetwork": true,
        "volumes": [{ "name": "home", "persistentVolumeClaim": null, "emptyDir": {} }],
        "containers": [{ "name": "daemon", "env": [
            { "name": "KUBERNETES_SERVICE_HOST", "value": host },
            { "name": "KUBERNETES_SERVICE_PORT", "value": port },
        ] }],
    } } } });
    run_engine_command(&format!(
        "set -e; cd '{}'; kubectl apply -f workers.yaml
         sed 's|registry.example/midwatch-worker:1|{}|' daemon.yaml | kubectl apply -f -
         kubectl -n midwatch create secret generic midwatch --from-literal=MIDWATCH_TOKEN=of-the-test
         kubectl -n midwatch patch deployment midwatch -p '{patch}'
         kubectl -n midwatch rollout status deployment midwatch",
        manifests.display(),
        get_test_image(),
    ));
    let controller = A2aClient {
        id: String::new(),
        url: "http://127.0.0.1:7410".into(),
        token: "of-the-test".into(),
    };
    let created = controller.send_control_request(
        &json!({ "operation": "create", "create": { "task": "x", "agent": "scripted" } }),
    );
    assert_eq!(get_state(&created), "COMPLETED", "{created:#}");
    let worker = A2aClient::from_create_reply(&get_artifact(&created)["data"]["create"]);
    assert_eq!(get_artifact(&worker.send_prompt("hello"))["text"], "hello");
    controller
        .send_control_request(&json!({ "operation": "stop", "stop": { "worker_id": worker.id } }));
    wait_until("the pod's removal", || {
        run_engine_command("kubectl -n midwatch-workers get pods -o name").is_empty().then_some(())
    });
    run_engine_command("kubectl delete --wait=false namespace midwatch midwatch-workers");
}
