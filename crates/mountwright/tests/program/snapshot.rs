//! `snapshot`, from the command line to its last line of output.

use std::sync::atomic::{AtomicUsize, Ordering};

use api::names::DRIVER;
use lab::Output;
use serde_json::{Value, json};

use crate::{
    mountwright,
    servers::{Files, Reply, Request, Server},
};

const SNAPSHOTS: &str = "/apis/snapshot.storage.k8s.io/v1/namespaces/team/volumesnapshots";
const INSTANT: &str = "2030-01-01T00:00:00Z";

fn refusal(code: u16) -> Reply {
    Reply::Json(code, json!({"kind": "Status", "status": "Failure", "message": "refused", "code": code}))
}

fn path(request: &Request) -> &str {
    request.target.split('?').next().unwrap()
}

fn snapshot(status: &Value) -> Value {
    json!({"metadata": {"namespace": "team", "name": "monday", "uid": "s"}, "status": status,
        "spec": {"source": {"persistentVolumeClaimName": "data"}}})
}

/// Has the bound claim `team/data`, and answers the creation of a snapshot with `code`. Each read of the snapshot
/// gets the next of `statuses`, and the last one stays. `others` answers all else.
fn cluster(code: u16, statuses: Vec<Value>, others: fn(&str) -> Reply) -> Server {
    let reads = AtomicUsize::new(0);
    Server::https(move |request| match path(request) {
        "/api/v1/namespaces/team/persistentvolumeclaims/data" => Reply::Json(
            200,
            json!({"metadata": {"name": "data"}, "spec": {"volumeName": "a"}, "status": {"phase": "Bound"}}),
        ),
        SNAPSHOTS if code == 201 => Reply::Json(code, snapshot(&Value::Null)),
        SNAPSHOTS => refusal(code),
        path if path.starts_with(SNAPSHOTS) => {
            let status = statuses.get(reads.fetch_add(1, Ordering::Relaxed)).or(statuses.last());
            status.map_or_else(Reply::not_found, |status| Reply::Json(200, snapshot(status)))
        }
        path => others(path),
    })
}

fn for_tenant(_: &str) -> Reply {
    refusal(403)
}

fn for_administrator(path: &str) -> Reply {
    if path.ends_with("/volumesnapshotclasses") {
        Reply::list(json!([{"metadata": {"name": "s"}, "driver": DRIVER, "deletionPolicy": "Delete"}]))
    } else if path.ends_with("/volumesnapshotcontents/snapcontent-s") {
        let spec = json!({"driver": DRIVER, "deletionPolicy": "Delete", "source": {}, "volumeSnapshotRef": {}});
        Reply::Json(200, json!({"metadata": {"uid": "c"}, "spec": spec}))
    } else if path.contains("/localsnapshots/") {
        let spec = json!({"state": "Committed", "node": "n", "location": {"directory": "/p"}});
        let status = json!({"room": "8Mi", "method": "DeviceMapper", "pauseMilliseconds": 12});
        Reply::Json(200, json!({"metadata": {}, "spec": spec, "status": status}))
    } else {
        Reply::not_found()
    }
}

fn run(server: &Server, words: &str) -> Output {
    let files = Files::new();
    let config = files.write("config", files.kubeconfig("team", "127.0.0.1", server));
    mountwright(&[("KUBECONFIG", &config)]).arg("snapshot").args(words.split(' ')).output().unwrap()
}

fn ready() -> Value {
    json!({"readyToUse": true, "creationTime": INSTANT, "restoreSize": "32Mi"})
}

#[test]
fn a_tenant_follows_its_snapshot_past_a_passing_error() {
    let fixed = json!({"creationTime": INSTANT});
    let server =
        cluster(201, vec![json!({"error": {"message": "conflict"}}), fixed.clone(), fixed, ready()], for_tenant);
    let output = run(&server, "pvc/data");
    let expected = "\
Created VolumeSnapshot team/monday.
Waiting for its instant to be fixed.
Instant fixed at 2030-01-01T00:00:00Z. Copying.
";
    assert_eq!(output.stderr, expected);
    assert_eq!(output.stdout, "Snapshot team/monday is ready.\n  instant  2030-01-01T00:00:00Z\n  size     32Mi\n");
    assert!(output.status.success());
    let creation = server.take_requests().into_iter().find(|request| request.method == "POST").unwrap();
    let sent: Value = serde_json::from_str(&creation.body).unwrap();
    assert_eq!(sent["spec"], json!({"source": {"persistentVolumeClaimName": "data"}}));
    assert!(sent["metadata"]["generateName"].as_str().unwrap().starts_with("data-2"));
}

#[test]
fn an_administrator_also_gets_the_room_the_method_and_the_pause() {
    let server = cluster(201, vec![ready()], for_administrator);
    let text = run(&server, "data --class s").stdout;
    assert!(text.ends_with("  room     8Mi\n  node     n\n  method   device-mapper\n  pause    12 ms\n"), "{text}");
    let data: Value = serde_json::from_str(&run(&server, "data --class s -o json").stdout).unwrap();
    assert_eq!([&data["state"], &data["roomBytes"]], [&json!("Ready"), &json!(8 << 20)]);
}

#[test]
fn each_other_end_has_its_exit_code_and_its_words() {
    let failed = json!({"error": {"message": "no room; free some"}});
    for (code, statuses, words, exit, said) in [
        (201, vec![], "data --no-wait", 0, "Created VolumeSnapshot team/monday."),
        (201, vec![failed], "data", 1, "is not ready: no room; free some"),
        (201, vec![Value::Null], "data --timeout 100ms", 1, "is not ready yet, and goes on"),
        (201, vec![], "data", 1, "has been deleted"),
        (409, vec![ready()], "data --name monday", 1, "monday exists already"),
        (404, vec![], "data --name monday", 1, "lacks Kubernetes' snapshot CRDs"),
        (403, vec![], "data", 3, "cannot create VolumeSnapshot"),
        (201, vec![], "pod/data", 2, "write it like data or pvc/data"),
    ] {
        let output = run(&cluster(code, statuses, for_tenant), words);
        let text = format!("{}{}", output.stdout, output.stderr);
        assert!(output.status.code() == Some(exit) && text.contains(said), "{words}: {text}");
    }
    assert!(run(&Server::empty_cluster(), "data").stderr.contains("namespace team has no claim data"));
}
