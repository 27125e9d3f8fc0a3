//! What the lab can imitate of other people's clusters.

use anyhow::ensure;
use lab::workspace;
use serde_json::json;

use crate::{
    common::{Scene, eventually, until},
    install,
};

#[test]
fn one_value_gives_each_distribution_its_directory_and_its_rights() {
    let scene = Scene::shared("rendered");
    let render = |name: &str| {
        let chart = workspace::chart().display().to_string();
        scene.helm(&["template", "mountwright", &chart, "-n", "mountwright", &format!("--set=distribution={name}")])
    };
    for (name, directory) in [
        ("k3s", "/var/lib/kubelet"),
        ("rke2", "/var/lib/kubelet"),
        ("k0s", "/var/lib/k0s/kubelet"),
        ("microk8s", "/var/snap/microk8s/common/var/lib/kubelet"),
        ("talos", "/var/lib/kubelet"),
        ("openshift", "/var/lib/kubelet"),
    ] {
        let objects = render(name).unwrap();
        assert_eq!(objects.matches(&format!("--kubelet-dir={directory}\"")).count(), 2, "{name}");
        assert_eq!(objects.contains("securitycontextconstraints"), name == "openshift");
        scene.command("kubectl").args(["apply", "--dry-run=server", "-f", "-"]).stdin(objects).run().unwrap();
    }
    assert!(format!("{:#}", render("k4s").unwrap_err()).contains("microk8s"));

    let classes = scene
        .run("-n mountwright get resourcequota/mountwright-critical-pods -o jsonpath={.spec.scopeSelector..values}");
    let used = scene.own_pods("-o=jsonpath={..priorityClassName}").unwrap();
    let used = Vec::from_iter(used.split(' '));
    assert!(used.len() == 4 && used.iter().all(|class| classes.contains(&format!("{class:?}"))), "{used:?} {classes}");
}

/// CRI-O does not guess a registry.
#[test]
fn every_example_names_its_images_registry() {
    let lines = lab::Cmd::new("grep").args(["-rhoP", r"^\s*(- )?image: \K\S+"]).arg(workspace::root().join("examples"));
    let images = lines.run().unwrap();
    assert!(images.lines().all(|image| image.split_once('/').is_some_and(|(host, _)| host.contains('.'))), "{images}");
}

#[test]
fn a_node_is_admitted_to_a_shared_volume_from_its_address_under_ovn() {
    let scene = Scene::shared("ovn");
    scene.run("annotate node node2 k8s.ovn.org/node-id=7");
    scene.put(scene.claim_on("node1", "data", "16Mi", json!({"accessModes": ["ReadWriteMany"]})));
    scene.put(scene.pod_on_host("app", &["data"]));
    eventually("the export", || {
        let exports = scene.object("storagenode/node1")?["spec"]["exports"].to_string();
        ensure!(exports.contains("100.64.0.7"), "{exports}");
        Ok(())
    });
    scene.run("annotate node node2 k8s.ovn.org/node-id-");
    scene.clear();
}

#[test]
#[ignore = "wide"]
fn a_node_with_a_volume_is_kept_from_autoscalers_and_a_wrong_distribution_is_named() {
    let scene = Scene::alone("scaled");
    let is_kept = |node: &str| {
        let annotations = scene.object(&format!("node/{node}"))?["metadata"]["annotations"].take();
        Ok(annotations["cluster-autoscaler.kubernetes.io/scale-down-disabled"] == "true")
    };
    scene.put(scene.claim_on("node2", "data", "16Mi", json!({})));
    until("node2 to be kept", || is_kept("node2"));
    scene.clear();
    until("node2 to be let go", || is_kept("node2").map(|is_kept| !is_kept));
    // The group is for kubectl, which reads a Node before it patches it.
    let controller = "--as=system:serviceaccount:mountwright:mountwright-controller --as-group=system:masters";
    for change in
        ["label node node2 a=b", "annotate node node2 a=b", r#"patch node node2 -p {"spec":{"unschedulable":true}}"#]
    {
        let refusal = format!("{:#}", scene.try_run(&format!("{change} {controller}")).unwrap_err());
        assert!(refusal.contains("may change only the annotations"), "{refusal}");
    }

    scene.on_host("mkdir -p /var/lib/rancher/k3s/agent");
    install(&scene, &["--wait", "--set=distribution=talos"]);
    scene.await_finding("node/node2", "runs k3s, but the chart was installed for talos", "distribution=k3s");
    scene.on_host("rm -r /var/lib/rancher");
    install(&scene, &["--wait"]);
    scene.await_health();
}
