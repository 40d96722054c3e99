//! Responses that the Docker and Kubernetes APIs allow but a healthy engine rarely sends, tested
//! against mock servers.

#![cfg(all(feature = "docker", feature = "kubernetes"))]

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Receiver};
use std::thread;

use midwatch_testkit::{FinishedCommand, TestEnv};
use serde_json::{Value, json};

use super::backend_env::expect_string;

/// An HTTP request line and the request's JSON body.
type RecordedRequest = (String, Value);

/// Replies to each request with the status and body from `handler`, and returns a channel of the
/// requests.
fn serve_http<S: Read + Write>(
    mut accept: impl FnMut() -> S + Send + 'static,
    mut handler: impl FnMut(&str, &Value) -> (u16, Value) + Send + 'static,
) -> Receiver<RecordedRequest> {
    let (sender, requests) = mpsc::channel();
    thread::spawn(move || {
        loop {
            let mut stream = BufReader::new(accept());
            let lines = stream.by_ref().lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let Some(line) = head.first() else { continue };
            let length = head
                .iter()
                .find_map(|header| header.strip_prefix("content-length: ")?.parse().ok());
            let mut body = vec![0; length.unwrap_or_default()];
            stream.read_exact(&mut body).unwrap();
            let body = serde_json::from_slice(&body).unwrap_or_default();
            let (status, reply) = handler(line, &body);
            let _ = sender.send((line.clone(), body));
            let head = format!(
                "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Type: application/json"
            );
            let _ = write!(stream.get_mut(), "{head}\r\n\r\n{reply}\n");
        }
    });
    requests
}

fn start_mock_docker(
    env: &mut TestEnv,
    handler: impl FnMut(&str, &Value) -> (u16, Value) + Send + 'static,
) -> Receiver<RecordedRequest> {
    let socket = env.path("../engine.sock");
    env.set_variable("DOCKER_HOST", format!("unix://{}", socket.display()));
    env.write_config_file("backends.docker.image = 'x'");
    let listener = UnixListener::bind(socket).unwrap();
    serve_http(move || listener.accept().unwrap().0, handler)
}

/// Runs `worker create` on `backend`, and asserts that it fails.
fn create_failing_worker(env: &TestEnv, backend: &str) -> FinishedCommand {
    env.run_cli(&["worker", "create", "x", "--agent", "scripted", "--backend", backend])
        .assert_exit_code(1)
}

#[test]
fn docker_api_version_is_renegotiated_after_an_engine_upgrade() {
    let (mut env, mut version) = (crate::create_env(), "1.41");
    start_mock_docker(&mut env, move |line, _| {
        if line.starts_with("GET /version") {
            (200, json!({ "ApiVersion": version }))
        } else if line.starts_with(&format!("GET /v{version}/containers/json")) {
            version = "1.52";
            (200, json!([]))
        } else {
            (400, json!({ "message": "client version is too old" }))
        }
    });
    for _ in 0..2 {
        assert_eq!(env.run_json(&["worker", "ls"]), json!({ "workers": [] }));
    }
}

#[test]
fn image_pull_that_fails_after_status_200_reports_the_registry_error() {
    let mut env = crate::create_env();
    start_mock_docker(&mut env, |line, _| match line {
        _ if line.contains("/version") => (200, json!({ "ApiVersion": "1.45" })),
        _ if line.contains("/containers/create") => (404, json!({ "message": "No such image" })),
        _ if line.contains("tag=latest") => {
            (200, json!({ "errorDetail": { "message": "no room" } }))
        }
        _ => (200, json!([])),
    });
    create_failing_worker(&env, "docker").assert_stderr_contains("cannot be pulled: no room");
}

#[test]
fn removal_already_in_progress_is_awaited_on_the_containers_original_engine() {
    let (mut env, mut labels, allow_removal) =
        (crate::create_env(), None, Arc::new(AtomicBool::new(false)));
    let is_removal_allowed = allow_removal.clone();
    let requests = start_mock_docker(&mut env, move |line, body| match line {
        _ if line.contains("/version") => (200, json!({ "ApiVersion": "1.45" })),
        _ if line.contains("/containers/create") => {
            labels = Some(body["Labels"].clone());
            (201, json!({ "Id": "c", "Warnings": [] }))
        }
        _ if line.contains("/start") => (500, json!({ "message": "no runtime" })),
        _ if line.starts_with("DELETE") => (409, json!({ "message": "already in progress" })),
        _ if line.contains("/wait") && !is_removal_allowed.load(SeqCst) => {
            (500, json!({ "message": "stuck" }))
        }
        _ if line.contains("/wait?condition=removed") => {
            labels = None;
            (200, json!({ "StatusCode": 137 }))
        }
        _ => (
            200,
            labels
                .iter()
                .map(|labels| json!({ "Id": "c", "Names": null, "Labels": labels }))
                .collect(),
        ),
    });
    create_failing_worker(&env, "docker").assert_stderr_contains("no runtime");
    env.run_cli(&["daemon", "stop"]).assert_exit_code(0);
    env.set_variable("DOCKER_HOST", format!("unix://{}", env.path("../absent.sock").display()));
    env.write_config_file("");
    let id = expect_string(&env.run_json(&["worker", "ls"])["workers"][0]["worker_id"]);
    assert!(requests.try_iter().any(|(line, _)| line.contains("/wait")));
    allow_removal.store(true, SeqCst);
    // The daemon may remove the container first, so the exit code is not asserted.
    env.run_cli(&["worker", "stop", &id]);
    assert_eq!(env.run_json(&["worker", "ls"]), json!({ "workers": [] }));
}

/// Starts a mock cluster whose pod has a sidecar and an image that cannot be pulled. The create
/// request gets `AlreadyExists`, as after a lost reply, and every watch expires.
fn start_mock_cluster(env: &mut TestEnv, settings: &str) -> Receiver<RecordedRequest> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let server = format!("http://{}", listener.local_addr().unwrap());
    let kubeconfig = json!({
        "current-context": "c",
        "contexts": [{ "name": "c", "context": { "cluster": "c", "user": "u" } }],
        "clusters": [{ "name": "c", "cluster": { "server": server } }],
        "users": [{ "name": "u", "user": {} }],
    });
    env.write_file("../kubeconfig", kubeconfig.to_string());
    env.set_variable("KUBECONFIG", env.path("../kubeconfig"));
    env.write_config_file(&format!("[backends.kubernetes]\nimage = 'x'\n{settings}"));

    let failure = |code, reason| json!({ "status": "Failure", "code": code, "reason": reason, "message": reason });
    let container_status = |name, state| json!({ "name": name, "state": state });
    let mut pods = Vec::<Value>::new();
    let handler = move |line: &str, body: &Value| match line {
        _ if line.starts_with("POST") => {
            pods = vec![body.clone()];
            pods[0]["metadata"]["uid"] = "u".into();
            pods[0]["spec"]["nodeName"] = "n".into();
            (409, failure(409, "AlreadyExists"))
        }
        _ if line.contains("watch=true") => {
            pods[0]["status"] = json!({ "podIP": "127.0.0.1", "containerStatuses": [
                container_status("proxy", json!({ "running": {} })),
                container_status("worker", json!({ "waiting": { "reason": "ErrImagePull" } })),
            ] });
            (200, json!({ "type": "ERROR", "object": failure(410, "Expired") }))
        }
        _ if line.starts_with("DELETE") => {
            pods.clear();
            (404, failure(404, "NotFound"))
        }
        _ => (200, json!({ "metadata": { "resourceVersion": "7" }, "items": pods })),
    };
    serve_http(move || listener.accept().unwrap().0, handler)
}

#[test]
fn pod_status_is_tracked_despite_a_repeated_create_an_expired_watch_and_a_sidecar() {
    let mut env = crate::create_env();
    let requests = start_mock_cluster(&mut env, "");
    create_failing_worker(&env, "kubernetes")
        .assert_stderr_contains("the pod of x cannot start: ErrImagePull");
    assert!(requests.try_iter().any(|(line, _)| line.starts_with("DELETE")));
}

#[test]
fn configured_pod_fields_are_merged_and_validated_by_the_cluster() {
    let mut env = crate::create_env();
    let settings = "caches = { 'cargo.v1' = '/cache' }
        labels = { team = 'web', 'midwatch/worker' = 'other' }
        annotations = { 'sidecar.istio.io/inject' = 'false' }
        pod = { securityContext.supplementalGroups = [7], volumes = [{ name = 'own' }], newest = true }";
    let requests = start_mock_cluster(&mut env, settings);
    create_failing_worker(&env, "kubernetes");
    let (line, pod) = requests.try_iter().find(|(line, _)| line.starts_with("POST")).unwrap();
    assert!(line.contains("fieldValidation=Strict"), "{line}");
    let (spec, security) = (&pod["spec"], &pod["spec"]["securityContext"]);
    assert_eq!(
        json!([security["runAsNonRoot"], security["supplementalGroups"], spec["newest"]]),
        json!([true, [7], true])
    );
    let cache = json!({ "name": "cache-0", "persistentVolumeClaim": { "claimName": "cargo.v1" } });
    assert_eq!(spec["volumes"], json!([cache, { "name": "own" }]));
    let (labels, annotations) = (&pod["metadata"]["labels"], &pod["metadata"]["annotations"]);
    assert_eq!([&labels["team"], &annotations["sidecar.istio.io/inject"]], ["web", "false"]);
    assert!(expect_string(&labels["midwatch/worker"]).starts_with("s_"), "{labels}");
}
