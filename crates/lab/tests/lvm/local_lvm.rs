//! Taking over from local-lvm-provisioner.

use anyhow::ensure;
use serde_json::{Value, json};

use crate::common::{Scene, eventually, until};

const OLD: &str = "mein.io/local-lvm";

fn configure(scene: &Scene, text: &str) {
    let metadata = json!({"namespace": "local-lvm-storage", "name": "local-lvm-config"});
    scene.put(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"config.json": text}}));
}

/// Makes a volume as the old tool does, for the claim `name`, with the file `kept` in it.
fn inherit(scene: &Scene, volume: &str, name: &str, directory: &str) -> [Value; 2] {
    let path = format!("/srv/volumes/{directory}");
    scene.on_host(&format!(
        "lvcreate -y -L 16m -n {volume} --addtag local-lvm-provisioner --addtag mount=/srv/volumes --addtag pvname={directory} old
         mkfs.ext4 -qm0 /dev/old/{volume}; mkdir -p {path}; mount /dev/old/{volume} {path}; chmod 777 {path}
         echo precious > {path}/kept; sync"
    ));
    let on_node2 =
        json!([{"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["node2"]}]}]);
    let persistent = json!({"apiVersion": "v1", "kind": "PersistentVolume",
        "metadata": {"name": volume, "annotations": {"pv.kubernetes.io/provisioned-by": OLD}},
        "spec": {"storageClassName": "local-lvm", "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "16Mi"},
            "persistentVolumeReclaimPolicy": "Delete", "hostPath": {"path": path, "type": "DirectoryOrCreate"},
            "claimRef": {"namespace": scene.name, "name": name}, "nodeAffinity": {"required": {"nodeSelectorTerms": on_node2}}}});
    [persistent, scene.claim(name, "16Mi", json!({"storageClassName": "local-lvm", "volumeName": volume}))]
}

fn its_config_is_followed(scene: &Scene) {
    let nodes = || Ok::<_, anyhow::Error>(scene.object("storagepool/local-lvm")?["spec"]["nodes"].take());
    configure(scene, r#"{"nodeVGMap": [{"node": "node2", "path": "/srv/volumes", "vgs": ["absent"]}]}"#);
    scene.put(scene.claim_on("node1", "unlisted", "16Mi", json!({"storageClassName": "local-lvm"})));
    scene.await_warning("unlisted", &["node1", "pool local-lvm has no storage there"]);
    scene.await_warning("unlisted", &["node2", "volume group absent is not on this node"]);
    scene.run("delete pvc unlisted");

    let saved_on_windows = "\u{feff}{\"NodeVGMap\": [\r\n{\"Node\": \"DEFAULT_VGS_FOR_NON_LISTED_NODES\", \"Path\": \"/srv/volumes\", \
        \"VGs\": [\"old\"], \"note\": 1},\r\n{\"node\": \"node1\", \"path\": \"/srv/volumes\", \"vgs\": []}]}\r\n";
    configure(scene, saved_on_windows);
    let good = json!([{"nodeNames": ["node1"]}, {"lvm": {"volumeGroups": ["old"]}}]);
    until("the pool to follow", || Ok(nodes()? == good));
    configure(scene, r#"{"nodeVGMap": [{"node": "node2", "path": "volumes", "vgs": []}]}"#);
    scene.await_warning("local-lvm", &["\"volumes\" of node node2 is relative", "stays as it was"]);
    assert_eq!(nodes().unwrap(), good);
    scene.await_pool("local-lvm");
}

fn its_class_serves_claims_whose_names_used_to_collide(scene: &Scene) {
    for (namespace, name) in [("a-b", "c"), ("a", "b-c")] {
        let mut claim = scene.claim_on("node2", name, "16Mi", json!({"storageClassName": "local-lvm"}));
        let mut pod = scene.pod("app", &[name], json!({}));
        (claim["metadata"]["namespace"], pod["metadata"]["namespace"]) = (json!(namespace), json!(namespace));
        scene.run(&format!("create namespace {namespace}"));
        eventually("the pod to be accepted", || {
            [&claim, &pod].into_iter().try_for_each(|object| scene.api().apply(object))
        });
    }
    for (namespace, name) in [("a-b", "c"), ("a", "b-c")] {
        scene.run(&format!("-n {namespace} wait --for=condition=Ready --timeout=3m pod/app"));
        assert_eq!(
            scene.exec(namespace, "app", &format!("touch /{name}/{namespace}; ls /{name}")).unwrap().trim(),
            namespace
        );
    }
    for namespace in ["a-b", "a"] {
        scene.run(&format!("-n {namespace} delete pods,pvc --all --wait=false"));
    }
}

#[test]
#[ignore = "wide"]
fn the_old_tools_config_class_and_volumes_go_on_working() {
    let scene = Scene::alone("takeover");
    let guest = scene.node("node2");
    scene.run("create namespace local-lvm-storage");
    scene.class("local-lvm", json!({"provisioner": OLD, "parameters": {"ignored": "by the old tool"}}));
    scene.on_host("vgcreate old /dev/scratch3; lvcreate -L 16m -n pvc-stranger old; echo theirs | dd of=/dev/old/pvc-stranger conv=fsync");
    let mut pod = scene.pod("app", &["data"], json!({"securityContext": {"runAsUser": 0}}));
    let script = "trap exit TERM; echo started >> /data/starts; sleep inf & wait";
    pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", script]);
    scene.put_all(inherit(&scene, "pvc-old", "data", "takeover-data"));
    scene.start(&pod);

    // An LV with the right name but without the old tool's tag is not its volume.
    let mut stranger = inherit(&scene, "pvc-gone", "gone", "takeover-gone");
    scene.on_host("umount /srv/volumes/takeover-gone; lvremove -y old/pvc-gone");
    (stranger[0]["metadata"]["name"], stranger[1]["spec"]["volumeName"]) =
        (json!("pvc-stranger"), json!("pvc-stranger"));
    scene.put_all(stranger);
    scene.await_warning("gone", &["never made again"]);

    its_config_is_followed(&scene);
    its_class_serves_claims_whose_names_used_to_collide(&scene);
    scene.run("wait --for=condition=Ready --timeout=3m localvolume/pvc-old");
    assert_eq!(scene.run("get pod app -o jsonpath={.status.containerStatuses[0].restartCount}"), "0");

    // After a reboot, let the pod start before the agent can.
    let home = "/var/lib/kubelet/plugins/csi.mountwright.dev";
    until("the new volumes to go", || Ok(scene.volumes_in("old").len() == 2));
    scene.on_host(&format!("mv {home} {home}.away; touch {home}; sync"));
    guest.stop().unwrap();
    guest.start().unwrap();
    let in_pod = |script| scene.exec(scene.name, "app", script);
    eventually("the pod to run on the bare directory", || in_pod("true").map(drop));
    assert_eq!(in_pod("touch /data/lost 2>/dev/null; ls -A /data").unwrap(), "");
    scene.on_host(&format!("rm {home}; mv {home}.away {home}"));
    scene.run("-n mountwright delete pods -l app.kubernetes.io/component=agent --field-selector=spec.nodeName=node2");
    eventually("the pod to have its data", || {
        let content = in_pod("cat /data/kept /data/starts")?;
        ensure!(content == "precious\nstarted\nstarted\n", "{content}");
        Ok(())
    });

    scene.await_mountwright();
    scene.clear();
    assert_eq!(scene.volumes_in("old"), ["pvc-stranger"]);
    assert_eq!(
        scene.on_host("lvchange -ay old/pvc-stranger; head -1 /dev/old/pvc-stranger; ls -A /srv/volumes"),
        "theirs"
    );
    assert_eq!(scene.on_host("head -c 64M /dev/scratch3 | grep -ac precious || true"), "0");
}
