//! Repair for another vendor's driver. The stand-in is crates/agent/examples/vendor.rs.

use serde_json::json;

use crate::common::Scene;

impl Scene {
    /// Starts the driver `SCENE.example` on the scene's backend, and makes the claim `data` of it.
    pub fn other_driver(&self) -> lab::Child {
        let name = format!("{}.example", self.name);
        let backend = self.backend();
        self.fill_backend();
        self.put(json!({"apiVersion": "storage.k8s.io/v1", "kind": "CSIDriver", "metadata": {"name": name}, "spec": {"attachRequired": false}}));
        self.static_claim("data", json!({"driver": name, "volumeHandle": "one"}));
        self.host().command(lab::image::vendor().unwrap()).args([&name, &backend]).spawn().unwrap()
    }
}

#[test]
fn a_listed_drivers_pods_are_healed_and_an_unlisted_ones_are_left_alone() {
    let listed = Scene::shared("listed");
    let unlisted = listed.beside("ignored");
    let _drivers = [&unlisted, &listed].map(|scene| {
        let driver = scene.other_driver();
        scene.start(&scene.five_mounts("app"));
        driver
    });
    let counts = listed.mount_counts("app");

    // As a driver does when it restarts: it mounts again, and no pod sees that.
    for round in 1..=2 {
        for scene in [&unlisted, &listed] {
            scene.on_host(&format!(
                "staged=$(echo /var/lib/kubelet/plugins/kubernetes.io/csi/{}.example/*/globalmount)
                 kill -KILL $(pgrep -f \"^bindfs {backend} \"); umount -lc $staged; bindfs {backend} $staged",
                scene.name,
                backend = scene.backend()
            ));
        }
        assert!(listed.await_repairs("app", round)[0].contains("listed.example"));
        listed.await_five_mounts("app");
        listed.await_mount_counts("app", &counts);
    }
    assert!(unlisted.sh("app", "stat -f /data 2>&1 || true").contains("not connected"));
    for scene in [&listed, &unlisted] {
        scene.run(&format!("delete pv {}-data --wait=false", scene.name));
        scene.clear_remote();
    }
}
