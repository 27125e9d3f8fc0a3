//! From a pod that does not start to its repaired filesystem, by `doctor` and `fsck`.

use serde_json::json;

use crate::common::Scene;

#[test]
fn a_damaged_filesystem_is_found_refused_while_mounted_and_repaired() {
    let scene = Scene::shared("damaged");
    scene.put(scene.claim("data", "160Mi", json!({})));
    let pod = scene.pod_on_host("app", &["data"]);
    scene.start(&pod);
    scene.sh("app", "echo precious > /data/kept && sync /data/kept");
    scene.await_answer("-n damaged fsck pvc/data --repair --yes", 1, &["mounted in pod damaged/app"]);
    scene.run("delete pod app");
    let volume = scene.volume_of("data");
    let image = format!("{}/volumes/{volume}.img", scene.directory());
    scene.await_unstaged("data");
    scene.await_answer("-n damaged fsck pvc/data", 0, &["is clean"]);

    scene.on_host(&format!("dd if=/dev/zero of={image} bs=1K seek=1 count=1 conv=notrunc,fsync status=none"));
    scene.put(pod);
    scene.await_condition("data", "VolumeUnhealthy", "Failed", "");
    scene.await_cause("pod/app", &["the volume's filesystem"], &format!("kubectl mountwright fsck {volume}"));
    scene.await_answer(&format!("fsck {volume}"), 1, &["is damaged", "--repair"]);
    scene.await_answer(&format!("fsck {volume} --repair --yes"), 0, &["has been repaired"]);
    scene.await_no_condition("data", "VolumeUnhealthy");
    scene.await_pod("app");
    assert_eq!(scene.sh("app", "cat /data/kept"), "precious");
    scene.clear();
}
