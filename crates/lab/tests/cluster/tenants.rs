//! What one tenant does on a node must not hold up another's storage there.

use anyhow::ensure;
use serde_json::{Value, json};

use crate::common::{Scene, eventually};

/// Each Warning that is about an object of the scene, or about one of these PersistentVolumes.
fn warnings(scene: &Scene, volumes: &[String]) -> Vec<String> {
    let is_ours = |event: &&Value| {
        let object = &event["involvedObject"];
        object["namespace"] == scene.name || volumes.iter().any(|volume| object["name"] == *volume)
    };
    let describe = |event: &Value| format!("{}: {}", event["involvedObject"]["name"], event["message"]);
    scene.list("events -A --field-selector=type=Warning").unwrap().iter().filter(is_ours).map(describe).collect()
}

#[test]
#[ignore = "wide"]
fn fifty_local_claims_are_made_and_grown_with_no_warning_while_remote_pods_come_and_go() {
    let scene = Scene::shared("steady");
    scene.class("steady-grows", json!({"allowVolumeExpansion": true}));
    let remote = scene.beside("visitors");
    remote.prepare_backend(json!({}));
    remote.start(&remote.pod_on_host("resident", &["data"]));
    let names = Vec::from_iter((0..50).map(|number| format!("claim{number}")));

    // This machine's kernel may not let ext4 grow, and XFS would need 15 GiB.
    let spec = json!({"storageClassName": "steady-grows", "volumeMode": "Block"});
    let request = |claim: &str, size: &str| scene.put(scene.claim_on("node2", claim, size, spec.clone()));
    for size in ["8Mi", "12Mi"] {
        for (round, claims) in names.chunks(5).enumerate() {
            let visitor = format!("visitor-{round}-for-{}", size.to_lowercase());
            // It is bound to its node from the start, so the StorageNode changes just as the claims do.
            remote.put(remote.pod(&visitor, &["data"], json!({"nodeName": "node2"})));
            claims[..3].iter().for_each(|claim| request(claim, size));
            await_grant(&remote, &visitor);
            let path = format!("/api/v1/namespaces/{}/pods/{visitor}?gracePeriodSeconds=0", remote.name);
            remote.api().call("DELETE", &path, &Value::Null).unwrap();
            claims[3..].iter().for_each(|claim| request(claim, size));
        }
        names.iter().for_each(|claim| scene.await_size(claim, size));
    }

    let volumes = Vec::from_iter(names.iter().map(|claim| scene.volume_of(claim)));
    assert_eq!(warnings(&scene, &volumes), [""; 0]);
    let sizes = scene.on_host(&format!("stat -c %s {}/volumes/*.img | uniq -c", scene.directory()));
    assert_eq!(sizes, format!("50 {}", 12 << 20));
    assert_eq!(remote.sh("resident", "cat /data/f"), "data");
    scene.clear();
    remote.clear_remote();
}

/// Waits until node2's StorageNode names the pod, and returns its spec as text.
fn await_grant(scene: &Scene, pod: &str) -> String {
    let uid = scene.object(&format!("pod/{pod}")).unwrap()["metadata"]["uid"].take();
    let mut spec = String::new();
    eventually("the pod's grant", || {
        spec = scene.object("storagenode/node2")?["spec"].to_string();
        ensure!(spec.contains(uid.as_str().unwrap()), "{spec}");
        Ok(())
    });
    spec
}

#[test]
#[ignore = "wide"]
fn a_pod_that_lists_one_claim_twelve_thousand_times_holds_up_no_other() {
    let scene = Scene::shared("greedy");
    let neighbour = scene.beside("neighbour");
    scene.prepare_backend(json!({}));
    neighbour.prepare_backend(json!({}));
    let mut pod = scene.pod_on_host("app", &["data"]);
    let again = |number| json!({"name": format!("v{number}"), "persistentVolumeClaim": {"claimName": "data"}});
    pod["spec"]["volumes"].as_array_mut().unwrap().extend((1..12_000).map(again));
    scene.api().call("POST", "/api/v1/namespaces/greedy/pods", &pod).unwrap();

    let spec = await_grant(&scene, "app");
    assert!(spec.matches(&scene.volume_of("data")).count() < 5, "{spec}");
    neighbour.start(&neighbour.pod_on_host("app", &["data"]));
    assert_eq!(neighbour.sh("app", "cat /data/f"), "data");
    scene.await_pod("app");
    assert_eq!(scene.sh("app", "cat /data/f"), "data");
    scene.clear_remote();
    neighbour.clear_remote();
}

#[test]
fn a_pod_with_too_many_remote_volumes_is_refused_and_says_so() {
    let scene = Scene::shared("excess");
    scene.prepare_backend(json!({}));
    let names = Vec::from_iter((0..129).map(|number| format!("claim{number}")));
    for name in &names {
        scene.put(scene.claim(
            name,
            "1Gi",
            json!({"storageClassName": "excess-data", "accessModes": ["ReadWriteMany"]}),
        ));
    }
    let mut pod = scene.pod_on_host("excessive", &Vec::from_iter(names.iter().map(String::as_str)));
    // Kubelet would ask for each of these again and again.
    pod["spec"]["containers"][0]["volumeMounts"].as_array_mut().unwrap().truncate(1);
    scene.put(pod);
    scene.await_warning("excessive", &["128"]);
    scene.start(&scene.pod_on_host("modest", &["data"]));
    assert_eq!(scene.object("pod/excessive").unwrap()["status"]["phase"], "Pending");
    scene.clear_remote();
}
