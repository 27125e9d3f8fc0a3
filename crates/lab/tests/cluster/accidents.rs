//! Mistakes that must cost no data.

use anyhow::ensure;
use serde_json::json;

use crate::common::{Scene, eventually};

const CRDS: &str = "crd/storagepools.mountwright.dev crd/storagenodes.mountwright.dev crd/localvolumes.mountwright.dev";

pub fn await_rebuilt(scene: &Scene, volume: &str) {
    eventually("the LocalVolume to be rebuilt", || {
        let local = scene.object(&format!("localvolume/{volume}"))?;
        ensure!(
            local["spec"]["state"] == "Committed" && local["status"]["conditions"][0]["status"] == "True",
            "{local}"
        );
        Ok(())
    });
}

#[test]
fn deleting_the_pool_or_the_local_volume_erases_nothing() {
    let scene = Scene::shared("objects");
    let pod = scene.app_with_data(json!({}));
    let volume = scene.volume_of("data");
    // Unmounted, so that nothing but the rules protects it.
    scene.run(&format!("delete pod/app localvolume/{volume}"));
    await_rebuilt(&scene, &volume);
    scene.run(&format!("delete storagepool/objects localvolume/{volume}"));
    await_rebuilt(&scene, &volume);
    scene.recreate_and_read(&pod);
    // A volume is erased properly even when its pool is gone.
    scene.clear();
}

#[test]
fn deleting_the_node_the_crds_or_the_release_erases_nothing() {
    let scene = Scene::alone("everything");
    let pod = scene.app_with_data(json!({}));
    let volume = scene.volume_of("data");
    scene.put(scene.claim_on("node2", "idle", "16Mi", json!({})));
    let idle = scene.volume_of("idle");
    let files = scene.files("node2").unwrap();

    scene.run("delete pod/app node/node2");
    scene.run("wait --for=delete --timeout=3m storagenode/node2");
    scene.node("node2").restart_kubelet().unwrap();
    scene.await_mountwright();
    scene.recreate_and_read(&pod);

    // The controller brings the CRDs back, and the LocalVolumes with them.
    scene.run(&format!("delete pod/app {CRDS}"));
    await_rebuilt(&scene, &volume);
    scene.recreate_and_read(&pod);
    scene.install(&[crate::VALUES]).unwrap();

    scene.helm(&["uninstall", "mountwright", "-n", "mountwright", "--wait"]).unwrap();
    scene.kubectl(&["delete", "namespace", "mountwright"]).unwrap();
    scene.run(&format!("delete {CRDS}"));
    assert_eq!(scene.sh("app", "echo more > /data/more && cat /data/kept"), "precious");
    scene.install(&[crate::VALUES]).unwrap();
    scene.await_mountwright();
    await_rebuilt(&scene, &idle);
    scene.recreate_and_read(&pod);
    assert_eq!(scene.files("node2").unwrap(), files);
    scene.clear();
}

#[test]
fn a_pool_whose_disk_is_not_mounted_takes_nothing_and_says_so() {
    let scene = Scene::shared("unmounted");
    let pod = scene.app_with_data(json!({}));
    let node = scene.node("node2");
    let directory = scene.directory();
    scene.run("delete pod app");
    node.run(&["mount", "-t", "tmpfs", "bare", &directory]).unwrap();

    scene.put(pod.clone());
    scene.await_warning("app", &[&directory, "not mounted"]);
    scene.put(scene.claim_on("node2", "other", "16Mi", json!({})));
    scene.await_warning("other", &["node2", "not mounted"]);
    scene.await_warning("data", &["node2", "not mounted"]);
    eventually("the pool to say so", || {
        let message = scene.pool_message()?;
        ensure!(message.contains("node node2"), "{message}");
        Ok(())
    });
    assert_eq!(node.run(&["ls", "-A", &directory]).unwrap(), "");

    node.run(&["umount", "--lazy", &directory]).unwrap();
    scene.await_pool(scene.name);
    scene.recreate_and_read(&pod);
    scene.clear();
}

#[test]
fn a_missing_volume_is_an_error_and_is_not_made_again() {
    let scene = Scene::shared("missing");
    scene.put(scene.claim_on("node1", "data", "16Mi", json!({})));
    let volume = scene.volume_of("data");
    scene.node("node1").run(&["rm", &format!("{}/volumes/{volume}.img", scene.directory())]).unwrap();
    scene.run(&format!("delete localvolume/{volume}"));
    scene.put(scene.pod("app", &["data"], json!({})));
    scene.await_warning("app", &["never made again"]);
    scene.await_warning("data", &["never made again"]);
    assert_eq!(scene.files("node1").unwrap(), [format!("{volume}.json")]);
    scene.clear();
}
