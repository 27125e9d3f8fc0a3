//! `doctor` on what users of other drivers have reported. Each test names its report.

use anyhow::ensure;
use lab::minio::Minio;
use serde_json::{Value, json};

use crate::{
    common::{Scene, eventually, merged, until},
    install,
};

impl Scene {
    /// Waits until doctor's first finding on the target has all these words, and a cure with those. Returns the cure.
    #[track_caller]
    pub fn await_cause(&self, target: &str, cause: &[&str], cure: &str) -> String {
        let mut found = Value::Null;
        eventually(&format!("doctor to say {cause:?} and {cure:?} of {target}"), || {
            let output = self.plugin(&format!("doctor -n {} {target} -o json", self.name)).output()?;
            found = serde_json::from_str::<Value>(&output.stdout)?["findings"][0].take();
            let has = |field: &str, words: &str| found[field].as_str().is_some_and(|text| text.contains(words));
            ensure!(cause.iter().all(|words| has("message", words)) && has("cure", cure), "{}", output.stdout);
            Ok(())
        });
        found["cure"].as_str().unwrap().into()
    }

    /// Types the first command of a cure.
    #[track_caller]
    fn follow(&self, cure: &str) {
        self.command("sh").args(["-c", cure.split('`').nth(1).unwrap()]).run().unwrap();
    }

    fn claim_and_app(&self, extra_claim_spec: Value) {
        self.put_all([self.claim("data", "16Mi", extra_claim_spec), self.pod_on_host("app", &["data"])]);
    }

    fn clear_filesystem(&self) {
        self.clear_remote();
        self.run(&format!("delete remotefilesystem {}", self.name));
    }
}

/// rancher/local-path-provisioner#383
#[test]
fn a_pod_that_names_its_node() {
    let scene = Scene::shared("named-node");
    scene.put_all([scene.claim("data", "16Mi", json!({})), scene.pod("app", &["data"], json!({"nodeName": "node2"}))]);
    scene.follow(&scene.await_cause("pvc/data", &["sets spec.nodeName"], "selected-node=node2"));
    scene.volume_of("data");
    scene.clear();
}

/// rancher/local-path-provisioner#142
#[test]
fn a_claim_with_an_empty_selector() {
    let scene = Scene::shared("selector");
    scene.claim_and_app(json!({"selector": {}}));
    scene.await_cause("pvc/data", &["selector"], "without");
    scene.clear();
}

/// rancher/local-path-provisioner#35
#[test]
fn a_claim_without_a_class() {
    let scene = Scene::shared("classless");
    scene.claim_and_app(json!({"storageClassName": null}));
    scene.await_cause("pvc/data", &["names no storage class", "no default"], "is-default-class=true");
    scene.clear();
}

/// rancher/local-path-provisioner#569
#[test]
fn a_helper_whose_image_is_not_to_be_had() {
    let scene = Scene::shared("imageless");
    scene.prepare_backend(json!({"image": "localhost:1/absent:1"}));
    scene.put(scene.pod_on_host("app", &["data"]));
    scene.await_cause("pvc/data", &["helper", "localhost:1/absent:1"], "kubectl edit remotefilesystem imageless");
    scene.clear_filesystem();
}

/// rancher/local-path-provisioner#163
#[test]
fn a_pod_that_is_pinned_to_a_node_without_the_pool() {
    let scene = Scene::shared("pinned");
    scene.pool(json!({"nodes": [{"nodeNames": ["node1"], "file": {"path": scene.directory(), "reserve": 0}}]}));
    scene.claim_and_app(json!({}));
    scene.await_cause("pvc/data", &["node2", "pool pinned has no storage"], "kubectl edit storagepool pinned");
    scene.clear();
}

/// rancher/local-path-provisioner#107
#[test]
fn a_remote_claim_that_is_enlarged() {
    let scene = Scene::shared("sizeless");
    scene.prepare_backend(json!({}));
    scene.run(r#"patch storageclass sizeless-data -p {"allowVolumeExpansion":true}"#);
    scene.volume_of("data");
    scene.resize("data", "2Gi");
    scene.await_cause("pvc/data", &["no size"], "allowVolumeExpansion");
    scene.clear_filesystem();
}

/// topolvm/topolvm#310
#[test]
fn a_claim_with_another_drivers_finalizer() {
    let scene = Scene::shared("finalized");
    let claim = scene.claim_on("node2", "data", "16Mi", json!({}));
    scene.put(merged(claim, json!({"metadata": {"finalizers": ["topolvm.io/pvc"]}})));
    scene.volume_of("data");
    scene.run("delete pvc data --wait=false");
    scene.follow(&scene.await_cause("pvc/data", &["finalizer topolvm.io/pvc"], "patch"));
    scene.clear();
}

/// topolvm/topolvm#655
#[test]
fn a_growth_that_the_reserve_stands_in_the_way_of() {
    let scene = Scene::shared("reserved");
    scene.run(r#"patch storageclass reserved -p {"allowVolumeExpansion":true}"#);
    scene.put(scene.claim_on("node2", "data", "16Mi", json!({})));
    scene.volume_of("data");
    scene.pool(json!({"nodes": [{"file": {"path": scene.directory(), "reserve": "1Pi"}}]}));
    scene.resize("data", "64Mi");
    scene.await_cause("pvc/data", &["pool reserved has a reserve of 1Pi"], "reserve");
    scene.clear();
}

/// topolvm/topolvm#41
#[test]
fn a_pod_whose_volumes_node_has_no_processor_left() {
    let scene = Scene::shared("crowded");
    let with_most_of_a_node = |mut pod: Value| {
        let cores = scene.run("get node node2 -o jsonpath={.status.allocatable.cpu}").parse::<u32>().unwrap();
        pod["spec"]["containers"][0]["resources"] = json!({"requests": {"cpu": format!("{}m", cores * 600)}});
        pod
    };
    scene.put(scene.claim_on("node2", "data", "16Mi", json!({})));
    scene.volume_of("data");
    scene.start(&with_most_of_a_node(scene.pod_on_host("filler", &[])));
    scene.put(with_most_of_a_node(scene.pod("app", &["data"], json!({}))));
    scene.await_cause("pvc/data", &["only on node2", "Insufficient cpu"], "kubectl describe node node2");
    scene.clear();
}

/// topolvm/topolvm#909
#[test]
fn a_class_whose_topology_matches_no_node() {
    let scene = Scene::shared("topology");
    let wanted = json!({"key": "mountwright.dev/node", "values": ["mountwright.dev/node=node2"]});
    scene.class("nowhere", json!({"allowedTopologies": [{"matchLabelExpressions": [wanted]}]}));
    scene.claim_and_app(json!({"storageClassName": "nowhere"}));
    scene.await_cause("pvc/data", &["allowedTopologies", "no node"], "allowedTopologies");
    scene.clear();
}

/// openebs/lvm-localpv#216
#[test]
fn a_pool_with_a_misspelt_volume_group() {
    let scene = Scene::shared("misspelt-group");
    scene.pool_unchecked(json!([{"lvm": {"volumeGroups": ["lvmpv-vg"]}}]));
    scene.claim_and_app(json!({}));
    scene.await_cause("pvc/data", &["volume group lvmpv-vg is not on this node"], "correct the pool");
    scene.pool(json!({}));
    scene.clear();
}

/// openebs/lvm-localpv#290
#[test]
fn a_claim_from_a_snapshot() {
    let scene = Scene::shared("sourced");
    let source = json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "nightly"});
    scene.claim_and_app(json!({"dataSource": source}));
    scene.await_cause("pvc/data", &["nightly", "does not exist"], "get volumesnapshot");
    scene.clear();
}

/// awslabs/mountpoint-s3-csi-driver#159
#[test]
fn two_volumes_with_one_handle() {
    let scene = Scene::shared("twins");
    scene.fill_backend();
    scene.filesystem(json!({}));
    for (claim, path) in [("a", "sub"), ("b", "conf")] {
        let attributes = json!({"filesystem": "twins", "path": path});
        scene.static_claim(
            claim,
            json!({"driver": "csi.mountwright.dev", "volumeHandle": "twin", "volumeAttributes": attributes}),
        );
    }
    scene.put(scene.pod_on_host("app", &["a", "b"]));
    scene.await_cause("pvc/a", &["twins-a", "twins-b", "same volumeHandle"], "volumeHandle");
    scene.run("delete pv twins-a twins-b --wait=false");
    scene.clear_filesystem();
}

/// awslabs/mountpoint-s3-csi-driver#182
#[test]
fn a_claim_of_another_class_than_the_volume_that_it_names() {
    let scene = Scene::shared("mismatch");
    scene.filesystem(json!({}));
    let csi = json!({"driver": "csi.mountwright.dev", "volumeHandle": "mismatch", "volumeAttributes": {"filesystem": "mismatch"}});
    let spec = json!({"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}, "storageClassName": "other", "csi": csi});
    scene.put(
        json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "of-another-class"}, "spec": spec}),
    );
    scene.put(scene.claim("data", "1Gi", json!({"volumeName": "of-another-class"})));
    scene.follow(&scene.await_cause("pvc/data", &["class"], "storageClassName"));
    scene.volume_of("data");
    scene.run("delete pv of-another-class --wait=false");
    scene.clear_filesystem();
}

/// juicedata/juicefs-csi-driver#707
#[test]
fn a_directory_whose_secret_went_before_it_was_erased() {
    let scene = Scene::shared("keyless");
    scene.fill_backend();
    scene.filesystem(json!({"secretName": "keyless"}));
    scene.run("-n mountwright create secret generic keyless --from-literal=KEY=k");
    scene.remote_claim("data", Some("PerClaim"));
    scene.start(&scene.pod_on_host("app", &["data"]));
    let volume = scene.volume_of("data");
    scene.run("delete pod app");
    until("the helper to go", || Ok(scene.helpers().is_empty()));
    scene.run("-n mountwright delete secret keyless");
    scene.run("delete pvc data");
    scene.await_finding(&format!("pv/{volume}"), r#"secret "keyless" not found"#, "Retain");
    scene.run("-n mountwright create secret generic keyless --from-literal=KEY=k");
    scene.clear_filesystem();
    scene.run("-n mountwright delete secret keyless");
}

/// juicedata/juicefs-csi-driver#906
#[test]
fn a_helper_whose_cache_is_a_claim_on_another_node() {
    let scene = Scene::shared("cached");
    scene.put(merged(
        scene.claim_on("node1", "cache", "16Mi", json!({})),
        json!({"metadata": {"namespace": "mountwright"}}),
    ));
    scene.run("-n mountwright wait --for=jsonpath={.status.phase}=Bound --timeout=3m pvc/cache");
    let container = json!({"name": "client", "volumeMounts": [{"name": "cache", "mountPath": scene.backend()}]});
    let volume = json!({"name": "cache", "persistentVolumeClaim": {"claimName": "cache"}});
    scene.prepare_backend(json!({"podTemplate": {"spec": {"containers": [container], "volumes": [volume]}}}));
    scene.put(scene.pod_on_host("app", &["data"]));
    scene.await_cause("pvc/data", &["helper", "claim cache"], "podTemplate");
    scene.run("-n mountwright delete pvc cache --wait=false");
    scene.clear_filesystem();
}

/// yandex-cloud/k8s-csi-s3#96
#[test]
fn a_client_that_does_not_trust_the_endpoints_certificate() {
    let scene = Scene::shared("untrusted");
    let minio = Minio::start(&scene, "https", "untrusted").unwrap();
    scene.run("delete storageclass untrusted");
    scene.apply(&minio.example("examples/remotes/s3fs.yaml").unwrap().replace("archive", "untrusted")).unwrap();
    scene.claim_and_app(json!({"accessModes": ["ReadWriteMany"]}));
    scene.await_cause(
        "pvc/data",
        &["RemoteFilesystem untrusted", "CURL_CA_BUNDLE"],
        "kubectl edit remotefilesystem untrusted",
    );
    scene.clear_filesystem();
}

/// rancher/local-path-provisioner#283, and awslabs/mountpoint-s3-csi-driver#107
#[test]
fn a_helper_that_pod_security_refuses_and_a_taint_that_keeps_the_agent_away() {
    let scene = Scene::alone("refused");
    scene.prepare_backend(json!({}));
    let pod = merged(scene.pod_on_host("app", &["data"]), json!({"spec": {"tolerations": [{"operator": "Exists"}]}}));
    scene.run("label --overwrite namespace mountwright pod-security.kubernetes.io/enforce=baseline");
    scene.put(pod.clone());
    scene.await_cause("pvc/data", &["cannot create Pod mountwright-refused", "PodSecurity"], "enforce=privileged");
    scene.run("label --overwrite namespace mountwright pod-security.kubernetes.io/enforce=privileged");
    scene.await_pod("app");
    scene.run("delete pod app");
    until("the helper to go", || Ok(scene.helpers().is_empty()));

    scene.run("taint node node2 gpu=yes:NoExecute");
    install(&scene, &["--set-json=agent.tolerations=[]"]);
    until("the agent to go", || Ok(scene.process(&scene.host(), "agent").is_none()));
    scene.put(pod);
    scene.await_cause("pvc/data", &["no agent runs there", "taint gpu"], "agent.tolerations");
    scene.run("taint node node2 gpu-");
    install(&scene, &["--wait"]);
    scene.clear_filesystem();
}
