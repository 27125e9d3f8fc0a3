//! etcd is restored from a snapshot, under agents that remember what came after it.

use anyhow::ensure;
use serde_json::{Value, json};

use crate::common::{Scene, eventually, until};

/// More than the cluster writes by itself while a test waits.
const LATER_WRITES: usize = 1500;

#[test]
#[ignore = "wide"]
fn a_restored_etcd_calls_off_the_erasures_that_came_after_its_snapshot() {
    let scene = Scene::alone("restored");
    let node = scene.host();
    scene.prepare_backend(json!({}));
    scene.remote_claim("own", Some("PerClaim"));
    scene.put(scene.claim_on("node2", "local", "16Mi", json!({})));
    let local = scene.volume_of("local");
    let own = scene.volume_of("own");
    // This pod keeps the filesystem's client on the node.
    scene.start(&scene.pod_on_host("app", &["data"]));
    let kept = format!("{}/{own}/kept", scene.backend());
    scene.on_host(&format!("mkdir {}/{own}; echo precious > {kept}", scene.backend()));
    // No pod of Mountwright's may be replaced from here on: the restored etcd would not know its token.
    scene.stop_control_plane().unwrap();
    scene.save_etcd().unwrap();
    scene.start_control_plane().unwrap();

    for number in 0..LATER_WRITES {
        let metadata = json!({"namespace": scene.name, "name": "later"});
        scene.put(
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"n": number.to_string()}}),
        );
    }
    // Both erasures are ordered, and neither can be carried out yet.
    let image = format!("{}/volumes/{local}.img", scene.directory());
    eventually("the mount", || node.run(&["mount", "--mkdir", "-o", "loop", &image, "/run/restored"]).map(drop));
    scene.on_host(&format!("chattr +i {kept}"));
    scene.run("delete pvc local own");
    scene.await_warning(&local, &["still attached"]);
    scene.await_warning(&own, &["has not been erased", "not permitted"]);

    // The agent is away for the whole outage, so only its watches' ends tell it of one.
    scene.signal("agent", "STOP");
    scene.stop_control_plane().unwrap();
    scene.restore_etcd().unwrap();
    scene.start_control_plane().unwrap();
    scene.on_host(&format!("umount /run/restored; chattr -i {kept}"));
    scene.signal("agent", "CONT");

    let assert_nothing_erased = || {
        let files = scene.on_host(&format!("ls {image} {kept} 2>&1 || true"));
        assert!(!files.contains("No such file"), "{files}");
    };
    scene.put(scene.claim_on("node2", "next", "16Mi", json!({})));
    until("the agent to obey a new order", || {
        assert_nothing_erased();
        ensure!(scene.object("pvc/next")?["status"]["phase"] == "Bound");
        let report = scene.object("storagenode/node2")?["status"]["remotes"].take();
        let is_clear = |client: &Value| client["eraseProblem"].is_null();
        Ok(report.as_array().is_some_and(|clients| clients.iter().all(is_clear)))
    });
    scene.start(&scene.pod_on_host("again", &["local", "own"]));
    assert_eq!(scene.sh("again", "cat /own/kept"), "precious");
    assert_nothing_erased();
    scene.clear_remote();
}
