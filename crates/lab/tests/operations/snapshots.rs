//! Snapshots as an operator meets them: the command, the reports, and Kubernetes' CRDs.

use anyhow::ensure;
use serde_json::json;

use crate::{
    common::{Scene, eventually, snapshots::from_snapshot},
    install,
};

const DEFINITIONS: &str = "volumesnapshots.snapshot.storage.k8s.io volumesnapshotcontents.snapshot.storage.k8s.io \
    volumesnapshotclasses.snapshot.storage.k8s.io";

#[test]
fn the_command_takes_a_snapshot_and_status_doctor_and_the_metrics_show_it() {
    let scene = Scene::shared("snapped");
    scene.app_with_data(json!({}));
    scene.await_answer("snapshot -n snapped dta", 1, &["dta"]);
    assert!(scene.operate("snapshot -n snapped data --name=first").contains("Snapshot snapped/first is ready."));
    let local = scene.local_snapshot("first");
    scene.await_answer("status", 0, &["snapped/first"]);
    eventually("the metrics", || {
        let page = scene.metrics()?;
        let room = page
            .lines()
            .find_map(|line| line.strip_prefix(r#"mountwright_pool_snapshot_bytes{node="node2",pool="snapped"} "#));
        ensure!(
            room.is_some_and(|bytes| bytes != "0") && page.contains(r#"snapshots{node="node2",state="Ready"}"#),
            "{page}"
        );
        Ok(())
    });

    let image = format!("{}/volumes/{}.img", scene.directory(), local["metadata"]["name"].as_str().unwrap());
    scene.on_host(&format!("echo rot | dd of={image} bs=1 seek=2000 conv=notrunc"));
    scene.put(scene.claim_on("node2", "copy", "32Mi", from_snapshot("first")));
    scene.await_cause("pvc/copy", &["does not match the checksum"], "another snapshot");
    scene.run("delete pvc copy");

    scene.limit(["1Gi", "32Mi"]);
    scene.put(scene.snapshot("second", "data"));
    scene.await_snapshot_error("second", &["raise the pool's limits"]);
    scene.run("delete pod/app pvc/data --wait=false");
    scene.await_cause("pvc/data", &["stays until volumesnapshot second has a copy"], "delete volumesnapshot second");
    scene.clear_snapshots();
    scene.clear();
}

#[test]
#[ignore = "wide"]
fn no_release_changes_the_snapshot_crds_and_their_removal_erases_nothing() {
    let scene = Scene::alone("definitions");
    scene.app_with_data(json!({}));
    scene.take_snapshot("s", "data");
    let stored = || scene.run(&format!("get crd {DEFINITIONS} -o jsonpath={{.items[*].metadata.resourceVersion}}"));
    scene.run(&format!("annotate crd {DEFINITIONS} example.org/owner=another"));
    let before = stored();
    scene.helm(&["uninstall", "mountwright", "-n", "mountwright", "--wait"]).unwrap();
    install(&scene, &["--wait", "--set=snapshots.createDefinitions=false"]);
    assert_eq!(stored(), before);
    scene.await_snapshot("s");

    // Without them, all else works, also after a restart.
    let definitions = scene.run(&format!("get crd {DEFINITIONS} -o json"));
    scene.run(&format!("delete crd {DEFINITIONS}"));
    scene.restart_mountwright();
    scene.put(scene.claim_on("node2", "plain", "16Mi", json!({})));
    scene.volume_of("plain");
    scene.await_orphans(1);
    scene.await_answer("snapshot -n definitions data", 1, &["snapshots.createDefinitions"]);

    // They are noticed with no restart.
    scene.command("kubectl").args(["create", "-f", "-"]).stdin(definitions).run().unwrap();
    scene.await_answer("recover", 0, &["as VolumeSnapshot definitions/s"]);
    scene.put(scene.claim("copy", "32Mi", from_snapshot("s")));
    scene.start(&scene.pod("copy", &["copy"], json!({})));
    assert_eq!(scene.sh("copy", "cat /copy/kept"), "precious");

    let content = scene.await_snapshot("s")["metadata"]["name"].as_str().unwrap().to_owned();
    scene.run(&format!(
        "patch volumesnapshotcontent {content} --type=merge -p {}",
        json!({"spec": {"deletionPolicy": "Delete"}})
    ));
    install(&scene, &["--wait"]);
    scene.clear_snapshots();
    scene.clear();
}
