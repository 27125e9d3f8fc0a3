//! A remote volume's settings are applied or refused.

use anyhow::ensure;
use serde_json::{Value, json};

use crate::common::{Scene, eventually, merged, until};

impl Scene {
    /// Makes a PersistentVolume on the scene's filesystem with these additions to its spec, and a claim of it.
    fn claim_with(&self, name: &str, extra_spec: Value) {
        let volume = format!("{}-{name}", self.name);
        let csi = json!({"driver": "csi.mountwright.dev", "volumeHandle": volume, "volumeAttributes": {"filesystem": self.name}});
        let spec =
            merged(json!({"accessModes": ["ReadWriteMany"], "capacity": {"storage": "1Gi"}, "csi": csi}), extra_spec);
        self.put(self.claim(
            name,
            "1Gi",
            json!({"storageClassName": "", "volumeName": volume, "accessModes": spec["accessModes"]}),
        ));
        self.put(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": volume}, "spec": spec}));
    }

    fn clear_with(&self, claims: &[&str]) {
        claims.iter().for_each(|claim| drop(self.run(&format!("delete pv {}-{claim} --wait=false", self.name))));
        self.clear_remote();
    }

    /// Kubelet's mount of the pod `app`'s volume.
    fn target_of(&self, claim: &str) -> String {
        let uid = self.run("get pod app -o jsonpath={.metadata.uid}");
        format!("/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~csi/{}-{claim}/mount", self.name)
    }

    #[track_caller]
    fn await_options(&self, claim: &str) {
        let look = format!("findmnt -no VFS-OPTIONS {} | tail -n 1", self.target_of(claim));
        let options =
            lab::wait_for("kubelet's mount", || Ok(Some(self.on_host(&look)).filter(|found| !found.is_empty())));
        let options = options.unwrap();
        assert!(["ro", "noexec"].iter().all(|wanted| options.split(',').any(|option| option == *wanted)), "{options}");
    }

    /// The pod says nothing of read-only, so its runtime makes each bind writable.
    #[track_caller]
    fn assert_only_the_writable_volume_is(&self) {
        until("the mounts to work", || {
            let read =
                self.exec(self.name, "app", "stat -f /many /option /both > /dev/null && cat /many/f /option/f")?;
            Ok(read == "data\ndata\n")
        });
        let said = self.sh("app", "for d in many option both; do touch /$d/$d 2>&1; done; rm -f /many/one 2>&1; true");
        assert_eq!(said.matches("Read-only file system").count(), 3, "{said}");
        assert_eq!(self.on_host(&format!("ls {} | xargs", self.backend())), "both conf f one sub");
    }
}

const CLAIMS: [&str; 3] = ["many", "option", "both"];

fn start_readers(scene: &Scene) {
    scene.fill_backend();
    scene.filesystem(json!({}));
    scene.claim_with("many", json!({"accessModes": ["ReadOnlyMany"]}));
    scene.claim_with("option", json!({"mountOptions": ["ro,noexec"]}));
    scene.claim_with("both", json!({"accessModes": ["ReadOnlyMany", "ReadWriteMany"]}));
    scene.start(&scene.pod_on_host("app", &CLAIMS));
}

#[test]
fn a_read_only_volume_is_so_beneath_the_bind_and_after_a_repair() {
    let scene = Scene::shared("readers");
    start_readers(&scene);
    scene.assert_only_the_writable_volume_is();
    scene.on_host(&format!("kill -KILL $(pgrep -f '^bindfs -f {} ')", scene.backend()));
    scene.await_repairs("app", 2);
    scene.assert_only_the_writable_volume_is();
    scene.on_host(&format!("umount --lazy {}", scene.target_of("option")));
    scene.await_options("option");
    scene.clear_with(&CLAIMS);
}

#[test]
#[ignore = "wide"]
fn a_volume_has_its_options_after_a_reboot() {
    let scene = Scene::alone("rebooted");
    start_readers(&scene);
    scene.host().stop().unwrap();
    scene.host().start().unwrap();
    scene.await_options("option");
    scene.assert_only_the_writable_volume_is();
    scene.clear_with(&CLAIMS);
    scene.restart_mountwright();
}

/// Waits until the pod is refused with these words. It must not start instead.
#[track_caller]
fn await_refusal(scene: &Scene, pod: &str, words: &str) {
    let has_started = || scene.object(&format!("pod/{pod}")).is_ok_and(|found| found["status"]["phase"] == "Running");
    eventually("an answer", || {
        let events = json!(scene.list(&format!("events --field-selector=involvedObject.name={pod}"))?).to_string();
        ensure!(events.contains(words) || has_started(), "{events}");
        Ok(())
    });
    assert!(!has_started(), "pod {pod} was given its volume");
}

#[test]
fn another_drivers_attribute_or_option_is_refused_by_name() {
    let scene = Scene::shared("foreign");
    scene.fill_backend();
    scene.filesystem(json!({}));
    let cases = [
        ("attribute", json!({"csi": {"volumeAttributes": {"subDir": "team"}}}), "subDir"),
        ("option", json!({"mountOptions": ["prefix=team/"]}), "prefix"),
    ];
    for (claim, spec, _) in &cases {
        scene.claim_with(claim, spec.clone());
        scene.put(scene.pod_on_host(claim, &[claim]));
    }
    cases.iter().for_each(|(claim, _, name)| await_refusal(&scene, claim, name));
    scene
        .put(json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "foreign-option"},
        "provisioner": "csi.mountwright.dev", "mountOptions": ["uid=5"], "parameters": {"filesystem": "foreign"}}));
    scene.put(scene.claim("new", "1Gi", json!({"storageClassName": "foreign-option"})));
    scene.await_warning("new", &["mount option \"uid\""]);
    scene.clear_with(&cases.map(|(claim, ..)| claim));
}

#[test]
fn a_directory_of_juicefs_is_refused_unless_its_claims_trust_each_other() {
    let scene = Scene::shared("neighbours");
    // A mount of JuiceFS's type, from a command that does not show it.
    let command = json!(["bindfs", "-f", "-osubtype=juicefs", scene.backend(), "$(MOUNT_POINT)"]);
    scene.prepare_backend(json!({"command": command}));
    scene.remote_claim("own", Some("PerClaimName"));
    scene.put_all(["data", "own"].map(|claim| scene.pod_on_host(claim, &[claim])));
    scene.await_pod("data");
    await_refusal(&scene, "own", "claimsTrustEachOther");
    scene.edit_fuse(json!({"claimsTrustEachOther": true}));
    scene.await_pod("own");

    scene.edit_fuse(json!({"claimsTrustEachOther": false, "command": ["juicefs", "mount"]}));
    until("the controller to hear of it", || Ok(scene.filesystem_status()?.contains(r#""outdatedClients":1"#)));
    scene.remote_claim("new", Some("PerClaim"));
    scene.await_warning("new", &["read and erase all the others"]);
    scene.clear_remote();
}
