//! Getting volumes back, and getting rid of them.

use anyhow::ensure;
use serde_json::{Value, json};

use crate::{
    common::{Scene, eventually, snapshots::from_snapshot, until},
    install, release_dir,
};

impl Scene {
    pub fn await_orphans(&self, count: usize) -> Vec<Value> {
        let listed =
            || Ok(self.operate_json("orphans")["orphans"].as_array().filter(|found| found.len() == count).cloned());
        lab::wait_for(&format!("{count} orphans"), listed).unwrap()
    }

    /// Starts the cluster again with an empty etcd, and with these nodes.
    pub fn lose_etcd(&self, nodes: [&str; 2]) {
        self.nodes().iter().for_each(|node| node.stop().unwrap());
        self.stop_control_plane().unwrap();
        self.wipe_etcd().unwrap();
        self.start_control_plane().unwrap();
        std::thread::scope(|scope| {
            nodes
                .map(|name| self.node(name))
                .into_iter()
                .for_each(|node| drop(scope.spawn(move || node.start().unwrap())))
        });
        assert_eq!(self.run("get pv,crd -o name"), "");
    }
}

#[test]
fn the_same_manifests_find_their_data_after_etcd_is_lost_and_after_a_node_is_renamed() {
    let scene = Scene::alone("lost");
    scene.class("lost-xfs", json!({"parameters": {"csi.storage.k8s.io/fstype": "xfs"}}));
    let claims = [
        scene.claim_on("node1", "plain", "16Mi", json!({"storageClassName": "mountwright"})),
        scene.claim_on(
            "node2",
            "xfs",
            "16Mi",
            json!({"storageClassName": "lost-xfs", "accessModes": ["ReadWriteOncePod"]}),
        ),
        scene.claim_on("node2", "raw", "16Mi", json!({"volumeMode": "Block"})),
        scene.claim_on("node2", "many", "16Mi", json!({"accessModes": ["ReadWriteMany"]})),
    ];
    let two = scene.pod_with_device("two", &["xfs", "raw"], "/raw", json!({}));
    let pods = [scene.pod("one", &["plain"], json!({})), two];
    scene.put_all(claims.clone());
    let volumes = ["plain", "xfs", "raw", "many"].map(|claim| scene.volume_of(claim));
    let start_pods = || {
        scene.put_all(pods.clone());
        ["one", "two"].into_iter().for_each(|pod| scene.await_pod(pod));
    };
    let assert_old_data = || {
        start_pods();
        assert_eq!(
            [scene.sh("one", "cat /plain/f"), scene.sh("two", "cat /xfs/f; head -c 3 /raw")],
            ["one", "two\nraw"]
        );
        assert_eq!(["plain", "xfs", "raw", "many"].map(|claim| scene.volume_of(claim)), volumes);
    };
    start_pods();
    scene.sh("one", "echo one > /plain/f; sync /plain/f");
    scene.sh("two", "echo two > /xfs/f; sync /xfs/f; echo raw | dd of=/raw conv=fsync");
    let taken = scene.take_snapshot("kept", "plain")["status"].take();
    let shared = scene.object(&format!("pv/{}", volumes[3])).unwrap()["spec"]["csi"].take();

    // As GitOps would, apply nearly all before anyone has run recover. No node is chosen now.
    scene.lose_etcd(["node1", "node2"]);
    install(&scene, &[]);
    let claims = claims.map(|mut claim| {
        claim["metadata"]["annotations"].take();
        claim
    });
    scene.put(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": scene.name}}));
    scene.put_all(claims[..3].to_vec());
    eventually("the service account", || scene.object("serviceaccount/default").map(drop));
    scene.put_all(pods.clone());
    scene.set_up();
    scene.class("lost-xfs", json!({"parameters": {"csi.storage.k8s.io/fstype": "xfs"}}));
    ["plain", "xfs", "raw"]
        .into_iter()
        .for_each(|claim| scene.await_warning(claim, &["an orphan", "mountwright recover"]));
    scene.await_orphans(5);
    assert!(
        scene
            .operate("recover --dry-run")
            .contains(&format!("recover {} (16Mi in pool default on node1) for claim lost/plain", volumes[0]))
    );
    assert_eq!(scene.run("get pv,localvolumes -o name"), "");
    scene.operate("recover");
    assert!(scene.operate("recover").starts_with("Nothing to do"));
    scene.put_all(claims);
    assert_old_data();
    assert_eq!(scene.run("get pv -o jsonpath={..persistentVolumeReclaimPolicy}"), ["Retain"; 4].join(" "));
    assert_eq!(scene.object(&format!("pv/{}", volumes[3])).unwrap()["spec"]["csi"], shared);
    assert_eq!(scene.await_snapshot("kept")["status"], taken);
    scene.await_health();
    scene.put(scene.claim("restored", "16Mi", from_snapshot("kept")));
    scene.start(&scene.pod("restored", &["restored"], json!({})));
    assert_eq!(scene.sh("restored", "cat /restored/f"), "one");
    scene.run("delete pod/restored pvc/restored");
    let content = scene.await_snapshot("kept")["metadata"]["name"].as_str().unwrap().to_owned();
    scene.run("delete volumesnapshot kept");
    scene.run(&format!("delete volumesnapshotcontent {content}"));
    scene.operate(&format!("orphans erase {} --yes", scene.await_orphans(1)[0]["id"].as_str().unwrap()));
    scene.await_orphans(0);

    let old = scene.node("node2");
    let new = scene.node("node3");
    old.stop().unwrap();
    new.take_disk_of(&old).unwrap();
    new.start().unwrap();
    scene.await_orphans(3);
    scene.await_answer("recover --yes", 1, &["kubectl delete node node2"]);
    scene.run("delete node/node2 pod/two --force");
    scene.await_answer("doctor", 1, &["holds 3 volumes, and is not in the cluster"]);
    scene.await_answer("recover", 1, &["make PersistentVolume", "not confirmed"]);
    scene.operate("recover --yes");
    assert_old_data();
    assert_eq!(scene.run("get pod two -o jsonpath={.spec.nodeName}"), "node3");

    // The node dies, and is forgotten. When its disk turns up after all, the volumes are orphans.
    scene.await_answer("node forget node3 --yes", 1, &["is Ready"]);
    new.stop().unwrap();
    scene.run("delete node/node3 pod/two --force");
    scene.run("-n mountwright delete pods --force --field-selector=spec.nodeName!=node1");
    assert!(scene.operate("node forget node3 --dry-run").contains("claim lost/xfs becomes Lost"));
    scene.plugin("node forget node3 --delete-claims").stdin("y\n").run().unwrap();
    eventually("its objects to go", || {
        let left = scene.try_run("get pv,pvc,localvolumes,storagenodes -o name")?;
        ensure!(left.lines().count() == 4, "{left}");
        Ok(())
    });
    old.take_disk_of(&new).unwrap();
    old.start().unwrap();
    scene.await_orphans(3);

    // The earlier claim of that name had the same warning.
    scene.run("delete events --field-selector=involvedObject.name=raw");
    scene.put(scene.claim_on("node2", "raw", "16Mi", json!({})));
    scene.await_warning("raw", &["an orphan"]);
    scene.run("annotate pvc raw mountwright.dev/start-empty=true");
    assert_ne!(scene.volume_of("raw"), volumes[2]);

    // A copy of the volume that node1 has, as a node leaves that goes away while it makes one.
    for extension in ["img", "json"] {
        let file = format!("/var/lib/mountwright/pools/default/volumes/{}.{extension}", volumes[0]);
        let parcel = scene.dir().join("parcel");
        scene.node("node1").command("cp").arg(&file).arg(&parcel).run().unwrap();
        old.command("cp").arg(&parcel).arg(&file).run().unwrap();
    }
    scene.await_answer(&format!("recover {}", volumes[0]), 1, &["a second copy"]);
    scene.operate(&format!("orphans erase {} --yes", volumes[0]));
    assert_eq!(scene.on_host("ls -A /var/lib/mountwright/pools/default/volumes"), "");
    assert_eq!(scene.sh("one", "cat /plain/f"), "one");
    scene.await_orphans(3);

    let erase = format!("orphans erase {}", volumes[1..].join(" "));
    scene.await_answer(&format!("orphans erase {} --yes", volumes[0]), 1, &["has that handle"]);
    scene.await_answer(&erase, 1, &["for good", "not confirmed"]);
    scene.operate(&format!("{erase} --dry-run --yes"));
    assert_eq!(scene.files("node2").unwrap().len(), 8);
    scene.operate(&format!("{erase} --yes"));
    assert_eq!(scene.files("node2").unwrap().len(), 2);
    scene.run(&format!("patch pv {} -p {}", volumes[0], json!({"spec": {"persistentVolumeReclaimPolicy": "Delete"}})));
    scene.clear();
    scene.await_health();
}

#[test]
fn the_plain_manifest_serves_a_claim_after_one_apply() {
    let scene = Scene::alone("plain");
    let manifest = release_dir(&scene).join("install.yaml").display().to_string();
    scene.helm(&["uninstall", "mountwright", "-n", "mountwright", "--wait"]).unwrap();
    scene.kubectl(&["delete", "crd", "-l", "app.kubernetes.io/name=mountwright"]).unwrap();
    scene.kubectl(&["apply", "-f", &manifest]).unwrap();
    eventually("the default pool", || scene.object("storagepool/default").map(drop));
    // The machine's own disk may be fuller than the default reserve allows.
    scene.run(
        r#"patch storagepool default --type=json -p [{"op":"add","path":"/spec/nodes/0/file/reserve","value":0}]"#,
    );
    scene.app_with_data(json!({"storageClassName": "mountwright"}));
    scene.run("delete pod/app pvc/data");
    until("the volume to go", || Ok(scene.list("pv,localvolumes")?.is_empty()));
    scene.run("delete storagepool/default storageclass/plain");
    scene.kubectl(&["delete", "-f", &manifest]).unwrap();
    // Other drivers may have come to use them.
    assert_eq!(scene.run("get crd -o name").matches(".snapshot.storage.k8s.io").count(), 3);
    install(&scene, &["--wait"]);
}

#[test]
#[ignore = "wide"]
fn the_manuals_steps_move_a_volume_and_a_copy_that_is_under_way_is_left_alone() {
    let scene = Scene::alone("moved");
    scene.app_with_data(json!({}));
    let volume = scene.volume_of("data");
    let stem = format!("{}/volumes/{volume}", scene.directory());
    scene.run("delete pod app");
    scene.await_unstaged("data");
    let carrier = scene.dir().join("carried").display().to_string();
    scene.on_host(&format!("mkdir {carrier}; cp {stem}.* {carrier}"));
    let on_node1 = |script: String| scene.node("node1").run(&["sh", "-ec", &script]).unwrap();
    on_node1(format!("cp {carrier}/*.json {stem}.json; head -c 1M {carrier}/*.img > {stem}.img"));
    scene.await_answer("recover --dry-run", 1, &["let the copy of the image finish"]);
    on_node1(format!("cp {carrier}/*.img {stem}.img"));
    scene.await_answer("recover --dry-run", 1, &["a second copy", "Moving a volume"]);

    scene.run(&format!(r#"patch pv {volume} -p {{"spec":{{"persistentVolumeReclaimPolicy":"Retain"}}}}"#));
    scene.run(&format!("delete pvc/data pv/{volume}"));
    scene.await_orphans(2);
    scene.operate(&format!("orphans erase {volume} --node node2 --yes"));
    scene.await_orphans(1);
    scene.operate(&format!("recover {volume}"));
    scene.put(scene.claim("data", "32Mi", json!({})));
    scene.recreate_and_read(&scene.pod("app", &["data"], json!({})));
    assert_eq!(scene.run("get pod app -o jsonpath={.spec.nodeName}"), "node1");
    scene.run(&format!(r#"patch pv {volume} -p {{"spec":{{"persistentVolumeReclaimPolicy":"Delete"}}}}"#));
    scene.clear();
}
