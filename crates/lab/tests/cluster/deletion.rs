//! Deleting a claim, under each reclaim policy.

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use crate::accidents::await_rebuilt;
use crate::common::{Scene, eventually, until};

fn orders(scene: &Scene) -> anyhow::Result<Vec<Value>> {
    Ok(scene.list("localvolumes")?.into_iter().filter(|local| local["spec"]["pool"] == scene.name).collect())
}

/// A PersistentVolume for the same storage, as an operator would write it.
fn copy_of(scene: &Scene, volume: &str, name: &str) -> Value {
    let mut spec = scene.object(&format!("pv/{volume}")).unwrap()["spec"].take();
    spec["claimRef"] = Value::Null;
    spec["persistentVolumeReclaimPolicy"] = json!("Retain");
    json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec})
}

/// Hands a volume that was written by hand back to Mountwright, to be erased with its claim.
fn hand_back(scene: &Scene, volume: &str) {
    scene.run(&format!("annotate --overwrite pv {volume} pv.kubernetes.io/provisioned-by=csi.mountwright.dev"));
    scene.run(&format!(r#"patch pv {volume} -p {{"spec":{{"persistentVolumeReclaimPolicy":"Delete"}}}}"#));
}

#[test]
fn claims_deleted_at_any_moment_leave_nothing() {
    let scene = Scene::alone("churn");
    let claims = |round: &str| {
        (0..15)
            .map(|n| scene.claim_on(["node1", "node2"][n % 2], &format!("{round}{n}"), "16Mi", json!({})))
            .collect::<Vec<_>>()
    };
    let await_orders = |state: &str| {
        until(state, || Ok(orders(&scene)?.iter().filter(|local| local["spec"]["state"] == state).count() == 15));
    };

    // Ordered, and deleted before an agent has looked.
    scene.signal("agent", "STOP");
    scene.put_all(claims("a"));
    await_orders("Provisioning");
    scene.run("delete pvc --all");
    await_orders("Erase");
    scene.signal("agent", "CONT");
    scene.clear();

    // Made on disk, and deleted while there is no controller to commit them.
    scene.signal("agent", "STOP");
    scene.put_all(claims("b"));
    await_orders("Provisioning");
    scene.signal("controller", "STOP");
    scene.signal("agent", "CONT");
    eventually("an image", || {
        scene.files("node1")?.iter().find(|file| file.ends_with(".img")).map(drop).context("none")
    });
    scene.run("delete pvc --all --wait=false");
    scene.signal("controller", "KILL");
    scene.clear();

    // Deleted as they come, with both programs killed in the thick of it.
    scene.put_all(claims("c"));
    std::thread::scope(|threads| {
        let api = scene.api();
        let batch = [claims("d"), claims("e")].concat();
        threads.spawn(move || {
            for few in batch.chunks(3) {
                few.iter().for_each(|claim| api.apply(claim).unwrap());
                for name in few.iter().filter_map(|claim| claim["metadata"]["name"].as_str()) {
                    let path = format!("/api/v1/namespaces/churn/persistentvolumeclaims/{name}");
                    api.call("DELETE", &path, &Value::Null).unwrap();
                }
            }
        });
        eventually("a file", || scene.files("node1")?.pop().map(drop).context("none"));
        scene.signal("agent", "KILL");
        scene.signal("controller", "KILL");
    });
    scene.restart_mountwright();
    scene.clear();
}

#[test]
fn a_retained_volume_is_bound_again_with_its_data() {
    let scene = Scene::shared("retain");
    scene.class("retain-kept", json!({"reclaimPolicy": "Retain"}));
    let pod = scene.app_with_data(json!({"storageClassName": "retain-kept"}));
    let volume = scene.volume_of("data");
    let claim =
        |volume: &str| scene.claim("data", "32Mi", json!({"storageClassName": "retain-kept", "volumeName": volume}));
    scene.run("delete pod/app pvc/data");
    scene.run(&format!("wait --timeout=3m --for=jsonpath={{.status.phase}}=Released pv/{volume}"));
    scene.run(&format!(r#"patch pv {volume} -p {{"spec":{{"claimRef":null}}}}"#));
    scene.put(claim(&volume));
    scene.recreate_and_read(&pod);
    let uid = scene.run("get pvc data -o jsonpath={.metadata.uid}");
    eventually("the record to name the new claim", || {
        let record = scene.node("node2").run(&["cat", &format!("{}/volumes/{volume}.json", scene.directory())])?;
        ensure!(record.contains(&uid), "{record}");
        Ok(())
    });

    // Without its PersistentVolume it is an orphan, until someone writes another.
    let by_hand = copy_of(&scene, &volume, "retain-by-hand");
    scene.run(&format!("delete pod/app pvc/data pv/{volume}"));
    let orphans = || Ok::<_, anyhow::Error>(scene.object("storagepool/retain")?["status"]["orphans"].take());
    until("an orphan", || Ok(orphans()? == 1));
    let listed = lab::wait_for("its last write to lie back", || {
        let listed = scene.run(r#"get storagenode node2 -o jsonpath={.status.pools[?(@.name=="retain")].orphans}"#);
        Ok((!listed.contains("incomplete")).then_some(listed))
    });
    let mut listed: Value = serde_json::from_str(&listed.unwrap()).unwrap();
    assert!(listed[0]["order"].take().is_string());
    assert_eq!(
        listed,
        json!([{"id": volume, "size": "32Mi", "claim": "retain/data", "order": null, "filesystem": "ext4",
            "storageClassName": "retain-kept", "accessModes": ["ReadWriteOnce"]}])
    );
    scene.put_all([by_hand, claim("retain-by-hand")]);
    scene.recreate_and_read(&pod);
    until("no orphan", || Ok(orphans()? == 0));

    hand_back(&scene, "retain-by-hand");
    scene.clear();
}

#[test]
fn data_stays_while_a_second_persistent_volume_has_its_handle() {
    let scene = Scene::shared("twin");
    let pod = scene.app_with_data(json!({}));
    let volume = scene.volume_of("data");
    scene.put(copy_of(&scene, &volume, "twin-by-hand"));
    scene.run("delete pod/app pvc/data");
    scene.run(&format!("wait --for=delete --timeout=3m pv/{volume}"));
    scene.put(scene.claim("data", "32Mi", json!({"volumeName": "twin-by-hand"})));
    scene.recreate_and_read(&pod);
    hand_back(&scene, "twin-by-hand");
    scene.clear();
}

#[test]
fn a_persistent_volume_deleted_before_its_claim_is_still_erased() {
    let scene = Scene::shared("pv-first");
    let pod = scene.app_with_data(json!({}));
    scene.run(&format!("delete --wait=false pv/{}", scene.volume_of("data")));
    scene.recreate_and_read(&pod);
    scene.clear();
}

#[test]
fn an_erasure_that_waits_is_called_off_by_retain() {
    let scene = Scene::shared("second-thoughts");
    let pod = scene.app_with_data(json!({}));
    let volume = scene.volume_of("data");
    let node = scene.node("node2");
    // Holding the volume's loop device keeps the agent from erasing it.
    let device = scene.sh("app", "awk '$2 == \"/data\" { print $1 }' /proc/mounts");
    let hold = "/run/second-thoughts";
    node.run(&["mount", "--mkdir", &device, hold]).unwrap();
    scene.run("delete pod/app pvc/data");
    scene.await_warning(&volume, &["still attached", &device]);

    scene.run(&format!(
        r#"patch pv {volume} -p {{"spec":{{"persistentVolumeReclaimPolicy":"Retain","claimRef":null}}}}"#
    ));
    // The agent's answer also shows that its last attempt at erasing is over.
    await_rebuilt(&scene, &volume);
    node.run(&["umount", hold]).unwrap();
    scene.put(scene.claim("data", "32Mi", json!({"volumeName": volume})));
    scene.recreate_and_read(&pod);
    hand_back(&scene, &volume);
    scene.clear();
}

/// The mounts are made again by hand, where kubelet had them: it forgets one only if it dies at the right moment.
#[test]
fn a_staging_mount_that_kubelet_has_forgotten_holds_up_no_erasure() {
    let scene = Scene::shared("forgotten");
    let node = scene.node("node2");
    scene.put(scene.claim_on("node2", "data", "16Mi", json!({})));
    scene.put(scene.claim_on("node2", "raw", "16Mi", json!({"volumeMode": "Block"})));
    scene.start(&scene.pod_with_device("app", &["data", "raw"], "/raw", json!({})));
    let [data, raw] = ["data", "raw"].map(|claim| scene.volume_of(claim));
    let device = scene.sh("app", "awk '$2 == \"/data\" { print $1 }' /proc/mounts");
    let mounts = node.mounts().unwrap();
    let staged = [
        mounts.iter().find(|mount| mount.source == device && mount.target.ends_with("globalmount")),
        mounts.iter().find(|mount| mount.target.ends_with(format!("{raw}/device"))),
    ];
    let [point, raw_point] = staged.map(|mount| mount.unwrap().target.clone());

    scene.run("delete pod/app");
    eventually("kubelet to unstage them", || {
        node.command("sh").args(["-c", "[ ! -e ${0%/*} -a ! -e ${1%/*} ]"]).args([&point, &raw_point]).run().map(drop)
    });
    // Another agent may remove the free loop device that these have chosen.
    let pool = format!("{}/volumes", scene.directory());
    for script in [
        format!("mount --mkdir -o loop {pool}/{data}.img $0"),
        format!(
            "mkdir -p ${{1%/*}}; touch $1; device=$(losetup --find --show {pool}/{raw}.img); mount --bind $device $1"
        ),
    ] {
        eventually("the mount", || {
            node.command("sh").args(["-ec", &script]).args([&point, &raw_point]).run().map(drop)
        });
    }
    scene.clear();
    assert!(node.mounts().unwrap().iter().all(|mount| mount.target != point && mount.target != raw_point));
}

#[test]
fn the_objects_of_a_departed_node_go_after_a_grace_and_its_data_stays() {
    let scene = Scene::alone("departed");
    scene
        .install(&[
            "--set=controller.departedNodeGrace=5s",
            "--set-json",
            r#"controller.nodeSelector={"kubernetes.io/hostname":"node1"}"#,
        ])
        .unwrap();
    scene.await_mountwright();
    scene.put(scene.claim_on("node2", "data", "16Mi", json!({})));
    let volume = scene.volume_of("data");
    let node = scene.node("node2");
    node.stop().unwrap();
    scene.run("delete node/node2 pvc/data");
    scene.await_warning(&volume, &["node2", "not in the cluster"]);
    eventually("the objects to go", || {
        ensure!(orders(&scene)?.is_empty() && scene.run(&format!("get --ignore-not-found pv/{volume}")).is_empty());
        Ok(())
    });

    node.start().unwrap();
    scene.install(&[crate::VALUES]).unwrap();
    scene.await_mountwright();
    until("an orphan", || Ok(scene.object("storagepool/departed")?["status"]["orphans"] == 1));
    assert_eq!(scene.files("node2").unwrap(), [format!("{volume}.img"), format!("{volume}.json")]);
}
