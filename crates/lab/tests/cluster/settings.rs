//! Each setting of a local volume's PersistentVolume is applied or refused.

use lab::platform::Kubernetes;
use serde_json::{Value, json};

use crate::common::{Scene, eventually, merged};

impl Scene {
    /// Makes a volume, and then writes its PersistentVolume and its claim `name` again with these settings.
    fn volume_by_hand(&self, name: &str, settings: Value) {
        let mode = merged(json!({"volumeMode": "Filesystem"}), settings.clone())["volumeMode"].take();
        self.put(self.claim_on("node2", name, "16Mi", json!({"volumeMode": mode})));
        let volume = self.volume_of(name);
        let path = format!("/api/v1/persistentvolumes/{volume}");
        let spec = self.object(&format!("pv/{volume}")).unwrap()["spec"].take();
        self.run(&format!(r#"patch pv {volume} -p {{"spec":{{"persistentVolumeReclaimPolicy":"Retain"}}}}"#));
        self.run(&format!("delete pvc/{name}"));
        self.api().call("DELETE", &path, &Value::Null).unwrap();
        eventually("the PersistentVolume to go", || {
            anyhow::ensure!(self.list("pv")?.iter().all(|found| found["metadata"]["name"] != volume));
            Ok(())
        });

        let mut spec = merged(spec, settings);
        spec["claimRef"] = json!({"namespace": self.name, "name": name});
        let claim = json!({"volumeName": volume, "accessModes": spec["accessModes"], "volumeMode": mode});
        let metadata =
            json!({"name": volume, "annotations": {"pv.kubernetes.io/provisioned-by": "csi.mountwright.dev"}});
        self.put(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec}));
        self.put(self.claim(name, "16Mi", claim));
    }

    fn volumes_by_hand<const N: usize>(&self, volumes: [(&str, Value); N]) {
        volumes.into_iter().for_each(|(name, settings)| self.volume_by_hand(name, settings));
    }
}

#[test]
fn a_volume_is_read_only_exactly_when_its_persistent_volume_says_so() {
    let scene = Scene::shared("local-readers");
    scene.volumes_by_hand([
        ("only", json!({"accessModes": ["ReadOnlyMany"]})),
        ("first", json!({"accessModes": ["ReadOnlyMany", "ReadWriteOnce"]})),
        ("option", json!({"mountOptions": ["ro"]})),
        ("source", json!({"csi": {"readOnly": true}})),
        ("raw", json!({"volumeMode": "Block", "mountOptions": ["ro"]})),
    ]);
    // The pod does not ask for read-only, so its runtime clears that flag of each bind.
    scene.start(&scene.pod_with_device("app", &["only", "first", "option", "source", "raw"], "/raw", json!({})));
    let script = "for file in only/f first/f option/f source/f raw; do echo x | dd of=/$file conv=fsync 2>/dev/null && echo $file; done; true";
    assert_eq!(scene.sh("app", script), "first/f");
    let on_node = scene.host().run(&["findmnt", "-rno", "TARGET,VFS-OPTIONS"]).unwrap();
    assert!(on_node.contains(&format!("{}/mount rw", scene.volume_of("first"))), "{on_node}");
    scene.clear();
}

#[test]
#[ignore = "wide"]
fn a_volume_is_still_read_only_when_its_agent_has_heard_nothing_since_a_reboot() {
    let scene = Scene::alone("unheard");
    scene.volume_by_hand("source", json!({"csi": {"readOnly": true}}));
    let volume = scene.volume_of("source");
    scene.start(&scene.pod_on_host("app", &["source"]));
    scene.run("delete pod app");
    scene.run("-n mountwright scale deployment/mountwright-controller --replicas=0");
    scene.run("-n mountwright wait --for=delete pods -l app.kubernetes.io/component=controller --timeout=2m");
    scene.run(&format!("delete localvolume {volume}"));
    scene.host().stop().unwrap();
    scene.host().start().unwrap();
    scene.start(&scene.pod_on_host("app", &["source"]));
    let said = scene.sh("app", "touch /source/f 2>&1; true");
    scene.run("-n mountwright scale deployment/mountwright-controller --replicas=2");
    scene.await_mountwright();
    assert!(said.contains("Read-only"), "{said}");
    scene.clear();
}

#[test]
fn the_images_mkfs_makes_an_xfs_that_linux_5_12_mounts() {
    let scene = Scene::shared("features");
    scene.class("features-xfs", json!({"parameters": {"csi.storage.k8s.io/fstype": "xfs"}}));
    scene.put(scene.claim_on("node2", "data", "300Mi", json!({"storageClassName": "features-xfs"})));
    let image = format!("{}/volumes/{}.img", scene.directory(), scene.volume_of("data"));
    // The superblock's four words of features, from fs/xfs/libxfs/xfs_format.h. The second has finobt, reflink and
    // inobtcount, and the third ftype, sparse inodes and bigtime.
    let words = scene.on_host(&format!("od -An -j208 -N16 --endian=big -tx4 {image}"));
    assert_eq!(words, "00000000 0000000d 0000000b 00000000");
    scene.clear();
}

#[test]
fn a_setting_that_is_not_supported_is_refused_by_name() {
    let scene = Scene::shared("unsupported");
    scene.run("create secret generic key --from-literal=passphrase=x");
    scene.volumes_by_hand([
        ("part", json!({"csi": {"volumeAttributes": {"subDir": "team"}}})),
        ("locked", json!({"csi": {"nodeStageSecretRef": {"namespace": scene.name, "name": "key"}}})),
    ]);
    for (claim, setting) in [("part", "subDir"), ("locked", "nodeStageSecretRef")] {
        let pod = format!("{claim}-pod");
        scene.put(scene.pod(&pod, &[claim], json!({})));
        scene.await_warning(claim, &[setting, "create it again"]);
        scene.await_warning(&pod, &[setting, "create it again"]);
    }
    scene.clear();
}

#[test]
fn an_attributes_class_on_a_bound_claim_is_refused_on_that_claim() {
    let scene = Scene::shared("classy");
    scene.filesystem(json!({}));
    scene.remote_claim("remote", None);
    scene.put(scene.claim_on("node2", "local", "16Mi", json!({})));
    scene.put(scene.claim_on("node2", "other", "16Mi", json!({})));
    let patch = json!({"spec": {"volumeAttributesClassName": "gold"}});
    let [.., other] = ["local", "remote", "other"].map(|claim| scene.volume_of(claim));
    let patched = scene.try_run(&format!("patch pvc/local pvc/remote pv/{other} -p {patch}"));
    if scene.platform().kubernetes == Kubernetes::V1_30 {
        assert!(format!("{:#}", patched.unwrap_err()).contains("feature gate is disabled"));
    } else {
        patched.unwrap();
        for claim in ["local", "remote", "other"] {
            scene.await_warning(claim, &["VolumeAttributesClass gold", "not applied"]);
        }
    }
    scene.clear_remote();
}
