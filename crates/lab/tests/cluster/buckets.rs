//! The examples for rclone and s3fs, against MinIO.

use std::collections::BTreeSet;

use anyhow::ensure;
use lab::minio::Minio;
use serde_json::json;

use crate::common::{Scene, eventually};

#[test]
fn the_examples_reach_a_bucket_and_heal() {
    let scene = Scene::shared("buckets");
    let minio = Minio::start(&scene, "http", "datasets").unwrap();
    minio.mc("mb lab/archive").unwrap();
    let read = |path: &str| minio.mc(&format!("cat lab/{path}"));
    for (example, name) in [("rclone", "datasets"), ("s3fs", "archive")] {
        scene.apply(&minio.example(&format!("examples/remotes/{example}.yaml")).unwrap()).unwrap();
        scene.put(scene.claim(name, "1Gi", json!({"storageClassName": name, "accessModes": ["ReadWriteMany"]})));
    }
    let mut pod = scene.pod_on_host("app", &["datasets", "archive"]);
    scene.run("create configmap conf --from-literal=f=config");
    pod["spec"]["volumes"].as_array_mut().unwrap().push(json!({"name": "conf", "configMap": {"name": "conf"}}));
    pod["spec"]["containers"][0]["volumeMounts"].as_array_mut().unwrap().extend([
        json!({"name": "conf", "mountPath": "/datasets/conf"}),
        json!({"name": "datasets", "mountPath": "/empty", "subPath": "empty"}),
    ]);
    scene.start(&pod);
    let kill = |client: &str, repairs| {
        scene.on_host(&format!("kill -KILL $(pgrep -f '^{client} /.mountwright/mounts')"));
        scene.await_repairs("app", repairs);
    };
    // A bucket forgets a directory that is empty.
    kill("rclone mount :s3:datasets", 1);
    assert_eq!(scene.sh("app", "cat /datasets/conf/f; ls /empty"), "config");

    scene.sh("app", "echo one > /datasets/f; echo two > /archive/f");
    let own = format!("datasets/{}/f", scene.volume_of("datasets"));
    eventually("the objects", || {
        ensure!(read(&own)? + &read("archive/f")? == "one\ntwo\n");
        Ok(())
    });
    kill("rclone mount :s3:datasets", 2);
    kill("s3fs archive", 3);
    assert_eq!(scene.sh("app", "cat /datasets/f /archive/f"), "one\ntwo");

    let mounts = scene.host().mounts().unwrap();
    let volumes = ["datasets", "archive"].map(|claim| format!("{}/mount", scene.volume_of(claim)));
    let in_pod = mounts.iter().filter(|mount| volumes.iter().any(|volume| mount.target.ends_with(volume)));
    let devices = BTreeSet::from_iter(in_pod.map(|mount| &mount.device));
    assert_eq!(devices.len(), 2);
    let ours = Vec::from_iter(mounts.iter().filter(|mount| devices.contains(&mount.device)));

    scene.clear();
    assert!(format!("{:#}", read(&own).unwrap_err()).contains("does not exist"));
    assert_eq!(read("archive/f").unwrap(), "two\n");
    // A later test counts the node's mounts.
    eventually("the clients' mounts to go", || {
        let mounts = scene.host().mounts()?;
        let left = Vec::from_iter(mounts.iter().filter(|mount| ours.contains(mount)));
        ensure!(left.is_empty(), "{left:#?}");
        Ok(())
    });
}
