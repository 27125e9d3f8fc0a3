//! Growing a claim in a file pool.

use lab::platform::Kubernetes;
use serde_json::json;

use crate::common::Scene;

#[test]
fn a_growth_that_does_not_fit_shows_on_the_claim_and_can_be_lowered() {
    let scene = Scene::shared("growth");
    scene.limit(["500Mi", "500Mi"]);
    scene
        .class("growth-xfs", json!({"allowVolumeExpansion": true, "parameters": {"csi.storage.k8s.io/fstype": "xfs"}}));
    scene.put(scene.claim("data", "300Mi", json!({"storageClassName": "growth-xfs"})));
    scene.start_writer(json!({}));
    let before = scene.mebibytes();

    // Before 1.32, the API server lets no request be lowered.
    if scene.platform().kubernetes != Kubernetes::V1_30 {
        scene.resize("data", "1Gi");
        scene.await_warning("data", &["cannot grow to 1Gi", "500Mi at most", "ask for less"]);
        scene.run("wait --timeout=3m --for=condition=ControllerResizeError pvc/data");
        scene.resize("data", "400Mi");
        scene.await_size("data", "400Mi");
        assert_eq!(scene.mebibytes(), before + 100);
    }

    // One that was refused goes ahead by itself once there is room.
    scene.resize("data", "600Mi");
    scene.await_warning("data", &["cannot grow to", "500Mi at most"]);
    scene.run("wait --timeout=3m --for=condition=ControllerResizeError pvc/data");
    scene.limit(["600Mi", "600Mi"]);
    scene.await_size("data", "600Mi");
    assert_eq!(scene.mebibytes(), before + 300);
    scene.assert_writes_go_on();
    scene.clear();
}

/// Kubelet reads a claim ten times a second for as long as what it says was allocated is less than its volume has.
#[test]
fn a_size_that_is_rounded_up_leaves_kubelet_nothing_to_wait_for() {
    let scene = Scene::shared("rounded");
    scene.class(
        "rounded-xfs",
        json!({"allowVolumeExpansion": true, "parameters": {"csi.storage.k8s.io/fstype": "xfs"}}),
    );
    scene.put(scene.claim("data", "300Mi", json!({"storageClassName": "rounded-xfs"})));
    scene.start(&scene.pod_on_host("app", &["data"]));
    scene.resize("data", "400M");
    scene.await_size("data", "382Mi");
    let allocated = scene.object("pvc/data").unwrap()["status"]["allocatedResources"]["storage"].take();
    assert!(allocated.is_null() || allocated == "382Mi", "{allocated}");
    scene.clear();
}
