//! The guest is what the platform's variables ask for.

use lab::platform::Runtime;
use serde_json::json;

use crate::common::Scene;

#[test]
fn the_guest_has_its_kubernetes_and_limits_pods_only_with_runc() {
    let scene = Scene::shared("platform");
    let platform = scene.platform();
    let kubelet = scene.run("get node node2 -o jsonpath={.status.nodeInfo.kubeletVersion}");
    assert!(kubelet.starts_with(&format!("v{}.", platform.kubernetes.name())), "{kubelet}");
    assert_eq!(scene.on_host("nproc"), "2");

    let mut pod = scene.pod("app", &[], json!({"nodeSelector": {"kubernetes.io/hostname": "node2"}}));
    pod["spec"]["containers"][0]["resources"] = json!({"limits": {"memory": "64Mi"}});
    scene.start(&pod);
    let limit = scene.sh("app", "cat /sys/fs/cgroup/memory.max 2>&1 || true");
    assert_eq!(limit == "67108864", platform.runtime == Runtime::Runc, "{limit}");
    scene.clear();
}
