//! Claims on LVM pools, and raw block volumes.

use anyhow::ensure;
use lab::platform::Kubernetes;
use serde_json::{Value, json};

use crate::common::{Scene, eventually};

const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

fn use_lvm(scene: &Scene, lvm: Value) {
    scene.pool(json!({"nodes": [{"nodeNames": ["node2"], "lvm": lvm}]}));
    scene.class(scene.name, json!({"allowVolumeExpansion": true}));
}

/// The pod `raw` on the guest, which has the claim at /dev/raw.
fn start_raw(scene: &Scene, claim: &str, size: &str) {
    let on_guest = json!({"nodeSelector": {"kubernetes.io/hostname": "node2"}});
    let pod = scene.pod_with_device("raw", &[claim], "/dev/raw", on_guest);
    scene.put(scene.claim(claim, size, json!({"volumeMode": "Block"})));
    scene.start(&pod);
}

/// The raw device's size, and how many of its bytes are not zero.
fn raw_content(scene: &Scene) -> String {
    scene.sh("raw", r"echo $(blockdev --getsize64 /dev/raw) $(tr -d '\0' < /dev/raw | wc -c)")
}

fn a_volume_grows_survives_and_goes(scene: &Scene, group: &str, left: &[&str]) {
    scene.put(scene.claim("data", "30Mi", json!({})));
    scene.start_writer(json!({}));
    scene.await_size("data", "32Mi");
    let before = scene.mebibytes();
    // Before 1.32, the API server lets no request be lowered.
    if scene.platform().kubernetes != Kubernetes::V1_30 {
        scene.resize("data", "100Gi");
        scene.await_warning("data", &["cannot grow to 100Gi", group]);
    }
    scene.resize("data", "130Mi");
    scene.await_size("data", "132Mi");
    assert!(scene.mebibytes() >= before + 90);
    scene.assert_writes_go_on();
    scene.sh("app", "echo precious > /data/kept");

    scene.run("delete pod app");
    eventually("the group to be deactivated", || scene.node("node2").run(&["vgchange", "-an", group]).map(drop));
    scene.run("-n mountwright delete pods -l app.kubernetes.io/component=agent --field-selector=spec.nodeName=node2");
    scene.await_mountwright();
    scene.recreate_and_read(&scene.pod("app", &["data"], json!({})));
    scene.clear();
    assert_eq!(scene.volumes_in(group), left);
    assert_eq!(
        scene.on_host(&format!("(dmsetup ls; ls /dev/mapper; cat /proc/mounts) | grep {group}-pvc || true")),
        ""
    );
}

#[test]
#[ignore = "wide"]
fn a_thick_volume_grows_survives_deactivation_and_goes_without_trace() {
    let scene = Scene::alone("thick");
    use_lvm(&scene, json!({"volumeGroups": ["thick"], "devices": ["/dev/scratch0"]}));
    a_volume_grows_survives_and_goes(&scene, "thick", &[]);

    let extents = || scene.on_host("lvs --noheadings -o seg_pe_ranges thick");
    start_raw(&scene, "first", "8Mi");
    scene.sh("raw", "yes | dd of=/dev/raw bs=1M count=8 iflag=fullblock conv=fsync");
    assert_eq!(raw_content(&scene), "8388608 8388608");
    let used = extents();
    scene.clear();
    start_raw(&scene, "second", "8Mi");
    assert_eq!((extents(), raw_content(&scene)), (used, "8388608 0".into()));
    scene.resize("second", "12Mi");
    scene.await_size("second", "12Mi");
    assert_eq!(raw_content(&scene), "12582912 0");
    scene.clear();
}

#[test]
#[ignore = "wide"]
fn a_thin_volume_grows_survives_deactivation_and_goes_without_trace() {
    let scene = Scene::alone("thin");
    // As on a node that has never had a thin pool.
    scene.on_host("rmmod dm_thin_pool");
    use_lvm(
        &scene,
        json!({"volumeGroups": ["thin"], "devices": ["/dev/scratch1"], "thin": {"pool": "thin0", "overcommitPercent": 200}}),
    );
    a_volume_grows_survives_and_goes(&scene, "thin", &["thin0"]);

    // What is wrong with a thin pool shows on the StoragePool.
    scene.on_host("lvchange --zero n thin/thin0");
    scene.put(scene.claim_on("node2", "late", "16Mi", json!({})));
    scene.await_warning("late", &["thin/thin0 does not zero"]);
    eventually("the pool to say so", || {
        let message = scene.pool_message()?;
        ensure!(message.contains("node node2: thin pool thin/thin0 does not zero"), "{message}");
        Ok(())
    });
    scene.clear();
}

#[test]
#[ignore = "wide"]
fn a_raw_volume_in_a_file_pool_grows_and_keeps_its_data() {
    let scene = Scene::shared("raw-file");
    scene.class(scene.name, json!({"allowVolumeExpansion": true}));
    start_raw(&scene, "data", "4Mi");
    scene.sh("raw", "echo precious | dd of=/dev/raw conv=fsync");
    scene.resize("data", "6Mi");
    scene.await_size("data", "6Mi");
    assert_eq!(raw_content(&scene), "6291456 9");
    scene.run("delete pod raw");
    start_raw(&scene, "data", "6Mi");
    assert_eq!(scene.sh("raw", "head -1 /dev/raw"), "precious");
    scene.clear();
}

#[test]
#[ignore = "wide"]
fn twenty_claims_on_a_group_with_room_for_ten_make_exactly_ten() {
    let scene = Scene::shared("twenty");
    scene.on_host("vgcreate twenty /dev/scratch2; lvcreate -L 1884m -n theirs twenty; echo precious | dd of=/dev/twenty/theirs conv=fsync");
    use_lvm(&scene, json!({"volumeGroups": ["twenty"]}));
    scene.put_all((0..20).map(|n| scene.claim_on("node2", &format!("c{n}"), "16Mi", json!({}))));
    eventually("ten to be bound and ten refused", || {
        let claims = scene.list("pvc")?;
        let bound = claims.iter().filter(|claim| claim["status"]["phase"] == "Bound").count();
        let is_refused = |claim: &&Value| claim["metadata"]["annotations"][SELECTED_NODE].is_null();
        let refused = Vec::from_iter(claims.iter().filter(is_refused));
        assert!(bound <= 10, "{bound} are bound");
        // A guest can be too slow to answer in time. The scheduler would then choose the node again.
        if let Some(name) = refused.get(10).and_then(|claim| claim["metadata"]["name"].as_str()) {
            scene.try_run(&format!("annotate pvc {name} {SELECTED_NODE}=node2"))?;
        }
        ensure!((bound, refused.len()) == (10, 10), "{bound} are bound and {} refused", refused.len());
        Ok(())
    });
    assert_eq!(scene.volumes_in("twenty").len(), 11);
    assert!(scene.run("events").contains("pool twenty has 0 free there"));
    scene.clear();
    assert_eq!(
        (scene.volumes_in("twenty"), scene.on_host("head -1 /dev/twenty/theirs")),
        (vec!["theirs".into()], "precious".into())
    );
}

#[test]
#[ignore = "wide"]
fn a_volume_goes_to_the_roomiest_group_unless_an_earlier_attempt_left_it_in_another() {
    let scene = Scene::alone("groups");
    scene.on_host("for group in small:50M large:100M; do truncate -s ${group#*:} /srv/$group; vgcreate ${group%:*} $(losetup -f --show /srv/$group); done");
    scene.put_all([
        scene.claim("fresh", "4Mi", json!({"volumeMode": "Block"})),
        scene.claim("retried", "4Mi", json!({"volumeMode": "Block"})),
    ]);
    let earlier = format!("pvc-{}", scene.run("get pvc retried -o jsonpath={.metadata.uid}"));
    scene.on_host(&format!(
        "lvcreate -y -L 4m -n {earlier} --addtag mountwright/format=1 --addtag mountwright/id={earlier} small"
    ));
    use_lvm(&scene, json!({"volumeGroups": ["small", "large"]}));
    scene.run("annotate pvc --all volume.kubernetes.io/selected-node=node2");
    let fresh = scene.volume_of("fresh");
    let retried = scene.volume_of("retried");
    assert_eq!([scene.volumes_in("large"), scene.volumes_in("small")], [[fresh], [retried]]);
    scene.clear();
    assert_eq!([scene.volumes_in("large"), scene.volumes_in("small")].concat(), [""; 0]);
}
