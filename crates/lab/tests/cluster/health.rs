//! What a claim says while its pods feel a fault, and that it stops saying so by itself.

use anyhow::ensure;
use serde_json::{Value, json};

use crate::common::{Scene, bucket::Client, eventually, until};

const UNHEALTHY: &str = "VolumeUnhealthy";
const NEARLY_FULL: &str = "VolumeNearlyFull";

impl Scene {
    /// Both the claim `data` and the scene's filesystem must name the fault.
    #[track_caller]
    fn await_remote_fault(&self, reason: &str, words: &str) {
        self.await_condition("data", UNHEALTHY, reason, words);
        self.await_warning("data", &[words]);
        self.await_filesystem(&format!(r#""reason":"{reason}""#));
    }

    #[track_caller]
    fn await_remote_recovery(&self) {
        self.await_no_condition("data", UNHEALTHY);
        self.await_filesystem("every mount works");
    }

    /// Gives the scene's filesystem this command, and replaces its helper.
    fn replace_client(&self, command: Value) {
        let old = self.helpers().remove(0);
        self.edit_fuse(json!({"command": command}));
        self.await_edit();
        // The controller itself replaces an outdated helper whose client is down.
        self.run(&format!("-n mountwright delete pod {old} --wait=false --ignore-not-found"));
    }

    /// What the scene's pool offers on node2.
    fn offer(&self) -> anyhow::Result<String> {
        let is_ours = |found: &&Value| {
            found["storageClassName"] == self.name && found["nodeTopology"].to_string().contains("node2")
        };
        let all = self.list("-n mountwright csistoragecapacities")?;
        Ok(all.iter().find(is_ours).and_then(|found| found["capacity"].as_str()).unwrap_or("0").into())
    }

    #[track_caller]
    fn await_offer(&self, expected: &str) {
        eventually(&format!("node2 to offer {expected}"), || {
            let offer = self.offer()?;
            ensure!(offer == expected, "{offer}");
            Ok(())
        });
    }
}

#[test]
fn a_wrong_key_and_a_backend_that_hangs_are_told_apart() {
    let scene = Scene::shared("checked");
    let bucket = scene.bucket(Client::S3fs, &[]);
    scene.start(&scene.pod_on_host("app", &["data"]));
    scene.await_remote_recovery();

    bucket.user("disable", "user0");
    scene.await_remote_fault("KeyRefused", "refuses the client's keys");
    bucket.user("enable", "user0");
    scene.await_remote_recovery();

    bucket.minio.signal("STOP").unwrap();
    scene.await_remote_fault("BackendSlow", "slow or down");
    bucket.minio.signal("CONT").unwrap();
    scene.await_remote_recovery();
    assert_eq!(scene.replacements("app"), 0, "a check has replaced a client");
    scene.clear_remote();
}

#[test]
fn rclone_mounts_with_a_wrong_key_and_its_claim_says_so() {
    let scene = Scene::shared("wrong-key");
    let bucket = scene.bucket(Client::Rclone, &[]);
    bucket.user("disable", "user0");
    scene.put(scene.pod_on_host("app", &["data"]));
    scene.await_remote_fault("KeyRefused", "refuses the client's keys");
    bucket.user("enable", "user0");
    scene.await_pod("app");
    scene.await_remote_recovery();
    scene.clear_remote();
}

#[test]
fn a_missing_allow_other_and_a_crash_loop_are_told_apart() {
    let scene = Scene::shared("looping");
    let backend = scene.backend();
    scene.prepare_backend(json!({"command": ["bindfs", "-f", "--no-allow-other", backend, "$(MOUNT_POINT)"]}));
    scene.start(&scene.pod_on_host("app", &["data"]));
    scene.await_remote_fault("NoAllowOther", "without allow_other");

    scene.replace_client(json!(["timeout", "--foreground", "-sKILL", "2", "bindfs", "-f", backend, "$(MOUNT_POINT)"]));
    scene.await_remote_fault("CrashLoop", "");
    scene.await_repairs("app", 4);

    scene.replace_client(json!(["bindfs", "-f", backend, "$(MOUNT_POINT)"]));
    scene.await_remote_recovery();
    assert_eq!(scene.sh("app", "cat /data/f"), "data");
    scene.assert_events_are_paced();
    scene.clear_remote();
}

#[test]
fn a_volume_says_when_its_space_or_its_inodes_run_out() {
    let scene = Scene::shared("filled");
    scene.app_with_data(json!({}));
    for (fill, reason) in [
        ("fallocate -l $(($(stat -fc '%a * %S' /data) * 95 / 100)) /data/fill/large", "LowOnSpace"),
        ("cd /data/fill; seq 100000 | xargs touch 2>&- || true", "OutOfInodes"),
    ] {
        scene.sh("app", &format!("mkdir /data/fill; {fill}"));
        scene.await_condition("data", NEARLY_FULL, reason, "");
        scene.sh("app", "rm -r /data/fill");
        scene.await_no_condition("data", NEARLY_FULL);
    }
    scene.await_events("data", NEARLY_FULL, 2);
    scene.clear();
}

#[test]
fn a_filesystem_that_has_failed_shows_on_its_claim_until_it_is_mounted_again() {
    let scene = Scene::shared("failed");
    let pod = scene.app_with_data(json!({}));
    let image = format!("{}/volumes/{}.img", scene.directory(), scene.volume_of("data"));
    scene.on_host(&format!("xfs_io -xc 'shutdown -f' $(findmnt -fno TARGET $(losetup -nO NAME -j {image}))"));
    scene.await_condition("data", UNHEALTHY, "Failed", "the filesystem");
    scene.recreate_and_read(&pod);
    scene.await_no_condition("data", UNHEALTHY);
    scene.clear();
}

#[test]
fn a_pool_offers_only_what_its_disk_can_give() {
    let scene = Scene::shared("offers");
    let directory = scene.directory();
    scene.limit(["0", "256Mi"]);
    scene.put(scene.claim_on("node2", "data", "16Mi", json!({})));
    let image = format!("{directory}/volumes/{}.img", scene.volume_of("data"));
    scene.await_offer("240Mi");
    scene.on_host(&format!("fallocate -l 200M {image}"));
    scene.await_offer("56Mi");

    scene.on_host(&format!("mount -o bind,ro {directory} {directory}"));
    scene.await_offer("0");
    until("the pool to say why", || Ok(scene.pool_message()?.contains("read-only disk")));
    scene.on_host(&format!("umount --lazy {directory}"));
    scene.await_offer("56Mi");
    scene.clear();
}

#[test]
#[ignore = "wide"]
fn claims_go_on_when_the_controllers_node_dies_and_that_nodes_claims_say_so() {
    let scene = Scene::alone("failover");
    scene.restart_mountwright();
    let leader =
        || scene.try_run(&format!("-n mountwright get pod {} -o jsonpath={{.spec.nodeName}}", scene.leader()?));
    let dead = lab::wait_for("a leader", || leader().map(Some)).unwrap();
    let alive = if dead == "node1" { "node2" } else { "node1" };
    scene.put(scene.claim("data", "16Mi", json!({})));
    scene.start(&scene.pod("app", &["data"], json!({"nodeSelector": {"kubernetes.io/hostname": dead}})));
    let standby = scene.run(&format!(
        "-n mountwright get pods -l app.kubernetes.io/component=controller --field-selector=spec.nodeName={alive} -o name"
    ));

    scene.node(&dead).stop().unwrap();
    let began = std::time::Instant::now();
    scene.put(scene.claim_on(alive, "new", "16Mi", json!({})));
    scene.volume_of("new");
    println!("a new claim was bound {:?} after the leader's node had died", began.elapsed());
    assert_eq!(format!("pod/{}", scene.leader().unwrap()), standby.trim(), "it has waited for a new pod");
    scene.await_condition("data", UNHEALTHY, "NodeDown", &dead);
    println!("its claim said so after {:?}", began.elapsed());
    scene.node(&dead).start().unwrap();
    scene.await_no_condition("data", UNHEALTHY);
    scene.restart_mountwright();
    scene.clear();
}
