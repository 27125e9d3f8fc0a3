//! Storage class profiles, most of them converted from RainbondVolumes.

use anyhow::ensure;
use lab::workspace;
use serde_json::{Value, json};

use crate::common::{Scene, eventually, until};

const IMAGES: [&str; 5] = [
    "csi-plugin:v1.36.2",
    "csi-node-driver-registrar:v2.17.0-aliyun",
    "csi-provisioner:v6.2.1-aliyun",
    "csi-attacher:v4.12.0-aliyun",
    "csi-resizer:v2.1.1-aliyun",
];

fn profile(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "mountwright.dev/v1alpha1", "kind": "StorageClassProfile", "metadata": {"name": name}, "spec": spec})
}

impl Scene {
    /// Waits until the profile's `Ready` has this reason, and returns its status.
    #[track_caller]
    fn await_profile(&self, name: &str, reason: &str) -> Value {
        let status = self.await_status(&format!("storageclassprofile/{name}"), &format!("\"reason\":\"{reason}\""));
        let [ready, progressing] = [0, 1].map(|index| status["conditions"][index]["status"] == "True");
        assert_eq!([ready, progressing], [reason == "Available", reason == "Progressing"], "{status}");
        status
    }

    fn await_gone(&self, objects: &str) {
        self.run(&format!("-n mountwright wait --for=delete --timeout=3m {objects}"));
    }
}

#[test]
fn an_existing_class_is_followed_and_a_profiles_own_is_kept() {
    let scene = Scene::shared("classes");
    scene.apply_converted("chosen", json!({"storageClassName": "classes"}));
    assert_eq!(scene.await_profile("chosen", "Available")["storageClassName"], "classes");
    scene.run("delete storageclass classes");
    assert!(scene.await_profile("chosen", "ClassMissing")["storageClassName"].is_null());

    let own = json!({"provisioner": "p.example", "parameters": {"tier": "gold"}, "mountOptions": ["noatime"]});
    scene.apply_converted("made", json!({"storageClassName": "made", "storageClassParameters": own}));
    scene.await_profile("made", "Available");
    let class = scene.object("storageclass/made").unwrap();
    let fields =
        ["provisioner", "parameters", "mountOptions", "reclaimPolicy", "volumeBindingMode"].map(|field| &class[field]);
    assert_eq!(json!(fields), json!(["p.example", {"tier": "gold"}, ["noatime"], "Retain", "Immediate"]));
    let version = scene.run("get storageclassprofile made -o jsonpath={.metadata.resourceVersion}");
    scene.run("delete storageclass made");
    let since = format!("watch=true&fieldSelector=metadata.name=made&resourceVersion={version}&timeoutSeconds=180");
    let changes = scene.api().stream(&format!("/apis/mountwright.dev/v1alpha1/storageclassprofiles?{since}")).unwrap();
    assert!(std::io::BufRead::lines(changes).any(|change| change.unwrap().contains(r#""status":"False""#)));
    scene.await_profile("made", "Available");

    scene.run("annotate storageclass made storageclass.kubernetes.io/is-default-class=true");
    scene.run(r#"patch storageclassprofile made --type=merge -p {"spec":{"class":{"mountOptions":null,"allowVolumeExpansion":true}}}"#);
    scene.await_profile("made", "Available");
    scene.run(r#"patch storageclass made -p {"allowVolumeExpansion":false}"#);
    scene.run("wait --for=jsonpath={.allowVolumeExpansion}=true --timeout=3m storageclass/made");
    let class = scene.object("storageclass/made").unwrap();
    assert!(
        class["mountOptions"].is_null()
            && class["metadata"]["annotations"].to_string().contains("is-default-class\":\"true"),
        "{class}"
    );
    let refusal = scene
        .try_run(r#"patch storageclassprofile made --type=merge -p {"spec":{"class":{"parameters":{"tier":"tin"}}}}"#);
    assert!(refusal.unwrap_err().to_string().contains("lets no class change"));
    scene.run("delete storageclassprofile made");
    scene.await_gone("storageclass/made");

    // Someone else's class is never taken over, even if it does the same.
    for (name, provisioner, reason) in [("other", "q.example", "NameClash"), ("same", "p.example", "Available")] {
        scene.put(json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": name}, "provisioner": provisioner, "reclaimPolicy": "Retain"}));
        let before = scene.object(&format!("storageclass/{name}")).unwrap();
        scene.put(profile(name, json!({"class": {"provisioner": "p.example"}})));
        scene.await_profile(name, reason);
        assert_eq!(scene.object(&format!("storageclass/{name}")).unwrap(), before);
    }
}

#[test]
fn a_profile_that_cannot_work_is_refused_or_says_why() {
    let scene = Scene::shared("unfit");
    let nfs = json!({"bundle": "nfs"});
    for (spec, why) in [
        (json!({}), "name either"),
        (json!({"existingClass": "a", "driver": nfs}), "name either"),
        (json!({"class": {}}), "needs a provisioner"),
        (json!({"class": {"provisioner": "p"}, "driver": nfs}), "brings its own"),
    ] {
        let refusal = scene.apply(&profile("unfit", spec).to_string()).unwrap_err().to_string();
        assert!(refusal.contains(why), "{refusal}");
    }
    scene.put(profile("unknown", json!({"driver": {"bundle": "ceph"}})));
    assert!(scene.await_profile("unknown", "BundleUnavailable").to_string().contains("profiles.bundles"));
    assert!(
        scene
            .apply(&profile("unknown", json!({"driver": nfs})).to_string())
            .unwrap_err()
            .to_string()
            .contains("cannot change")
    );
    scene.run("delete storageclassprofile unknown");

    scene.apply(&workspace::example("examples/profiles.yaml").unwrap()).unwrap();
    ["local", "databases", "shared"].into_iter().for_each(|name| drop(scene.await_profile(name, "Available")));
    scene.put(profile("pooled", json!({"driver": nfs, "class": {"parameters": {"pool": "unfit"}}})));
    scene.await_profile("pooled", "Available");
    scene.run(r#"patch storageclass shared -p {"allowVolumeExpansion":false}"#);
    scene.run("wait --for=jsonpath={.allowVolumeExpansion}=true --timeout=3m storageclass/shared");
    scene.run("delete storagepool unfit");
    scene.await_profile("pooled", "PoolUnavailable");

    let controller = "--as=system:serviceaccount:mountwright:mountwright-controller";
    let rights = scene.run(&format!("-n mountwright auth can-i --list {controller}"));
    assert!(
        rights.contains("daemonsets") && !rights.contains("rbac.authorization") && !rights.contains("serviceaccounts"),
        "{rights}"
    );
    let chart = scene.command("helm").args(["template", "plain"]).arg(workspace::chart()).run().unwrap();
    assert!(!chart.contains("aliyun") && !chart.contains("daemonsets"));
}

#[test]
fn the_aliyun_bundles_install_roll_out_mend_themselves_and_outlast_their_volumes() {
    // Alone, so that no node joins while registration is held back.
    let scene = Scene::alone("aliyun");
    let keys = |extra: Value| crate::common::merged(json!({"accessKeyID": "id", "accessKeySecret": "key"}), extra);
    let volume = |plugin: Value| json!({"csiPlugin": plugin, "imageRepository": "one.example/acs"});
    let nas = "nasplugin.csi.alibabacloud.com";
    scene.put(json!({"apiVersion": "storage.k8s.io/v1", "kind": "CSIDriver", "metadata": {"name": nas}, "spec": {}}));
    scene.put(profile("nas", json!({"driver": {"bundle": "aliyun-nas", "secretName": "aliyun-nas-keys"}, "class": {"volumeBindingMode": "Immediate"}})));
    assert!(scene.await_profile("nas", "SecretMissing").to_string().contains("ACCESS_KEY_ID and ACCESS_KEY_SECRET"));
    scene.apply_converted("nas", volume(json!({"aliyunNas": keys(json!({}))})));
    scene.await_profile("nas", "NameClash");
    scene.run(&format!("delete csidriver {nas}"));
    scene.apply_converted("disk", volume(json!({"aliyunCloudDisk": keys(json!({"maxVolumePerNode": "7"}))})));
    // Their images are not there yet.
    ["nas", "disk"].into_iter().for_each(|name| drop(scene.await_profile(name, "Progressing")));
    assert!(scene.object("storageclass/nas").is_err());

    let tags = ["one", "two"].iter().flat_map(|host| IMAGES.map(|image| format!("{host}.example/acs/{image}")));
    let script = workspace::root().join("crates/lab/tests/upkeep/stand-in.sh");
    let vendor = lab::image::vendor().unwrap();
    let scratch = tempfile::tempdir().unwrap();
    lab::image::on_busybox(&scratch.path().join("image.tar"), &Vec::from_iter(tags), &[&script, &vendor]).unwrap();
    let hold = |command: &str| {
        for node in scene.nodes().iter().filter(|node| node.is_running()) {
            node.run(&["sh", "-c", &format!("{command} /var/lib/kubelet/plugins_registry/.hold")]).unwrap();
        }
    };
    hold("touch");
    scene.import_image(scratch.path().join("image.tar")).unwrap();
    scene.await_status("storageclassprofile/nas", "no node's kubelet has accepted");
    hold("rm -f");
    ["nas", "disk"].into_iter().for_each(|name| drop(scene.await_profile(name, "Available")));
    assert!(scene.run("get storageclass nas -o jsonpath={.mountOptions}").contains("noresvport"));
    let disk_nodes = "daemonset/mountwright-aliyun-disk-node";
    let nas_nodes = "daemonset/mountwright-aliyun-nas-node";
    assert_eq!(
        scene
            .run(&format!("-n mountwright exec {disk_nodes} -c plugin -- sh -c env"))
            .lines()
            .filter(|line| *line == "MAX_VOLUMES_PERNODE=7")
            .count(),
        1
    );

    // An update that fails leaves the class, and one that works reaches every pod.
    let set_images = |host: &str| {
        let edit = json!({"spec": {"driver": {"imageRepository": format!("{host}.example/acs")}}});
        scene.run(&format!("patch storageclassprofile nas --type=merge -p {edit}"))
    };
    set_images("absent");
    assert_eq!(scene.await_profile("nas", "Progressing")["storageClassName"], "nas");
    set_images("two");
    scene.await_profile("nas", "Available");
    eventually("the old pods to go", || {
        let images = scene.kubectl(&[
            "-n",
            "mountwright",
            "get",
            "pods",
            "-l",
            "app.kubernetes.io/name in (aliyun-nas-node, aliyun-nas-controller)",
            "-o",
            "jsonpath={..spec..image}",
        ])?;
        ensure!(images.split(' ').all(|image| image.starts_with("two.example/")), "{images}");
        Ok(())
    });

    let became_ready = || scene.await_profile("disk", "Available")["conditions"][0]["lastTransitionTime"].clone();
    let before = became_ready();
    scene.run(&format!("-n mountwright delete {disk_nodes}"));
    until("Ready to be lost and found", || Ok(became_ready() != before));

    // A second profile shares the driver, if it wants the same, and can leave again.
    scene.put(profile("second", json!({"driver": {"bundle": "aliyun-nas"}})));
    scene.await_profile("second", "Conflict");
    let driver = scene.object("storageclassprofile/nas").unwrap()["spec"]["driver"].take();
    scene.put(profile("second", json!({"driver": driver})));
    scene.await_profile("second", "Available");
    scene.run("delete storageclassprofile second");
    scene.await_profile("nas", "Available");

    scene.static_claim("data", json!({"driver": nas, "volumeHandle": "one"}));
    scene.run("delete storageclassprofile disk nas --wait=false");
    scene.await_gone(&format!(
        "storageclassprofile/disk storageclass/disk {disk_nodes} csidriver/diskplugin.csi.alibabacloud.com"
    ));
    assert!(scene.await_profile("nas", "Deleting").to_string().contains("such as aliyun-data"));
    scene.run(&format!("-n mountwright get {nas_nodes} storageclass/nas"));
    scene.run("delete pvc/data pv/aliyun-data");
    scene.await_gone(&format!("storageclassprofile/nas {nas_nodes} deployment/mountwright-aliyun-nas-controller"));
}
