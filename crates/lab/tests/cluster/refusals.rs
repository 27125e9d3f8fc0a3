//! Bad input: each case is refused with its cause and its cure.

use serde_json::{Value, json};

use crate::common::Scene;

#[test]
fn a_claim_that_cannot_be_served_stays_pending_and_says_why() {
    let scene = Scene::shared("bad-claims");
    for (name, parameters) in [
        ("typo", json!({"pol": "x"})),
        ("lost", json!({"pool": "nowhere"})),
        ("zfs", json!({"csi.storage.k8s.io/fstype": "zfs"})),
    ] {
        scene.class(name, json!({"parameters": parameters}));
    }
    let cases: [(&str, &str, Value, &[&str]); 9] = [
        ("selector", "16Mi", json!({"selector": {"matchLabels": {"a": "b"}}}), &["selector", "without spec.selector"]),
        ("many", "16Mi", json!({"accessModes": ["ReadOnlyMany"]}), &["ReadOnlyMany", "with ReadWriteOnce"]),
        (
            "clone",
            "16Mi",
            json!({"dataSource": {"kind": "PersistentVolumeClaim", "name": "x"}}),
            &["x does not exist", "with another source"],
        ),
        (
            "filled",
            "16Mi",
            json!({"dataSourceRef": {"apiGroup": "example.org", "kind": "Backup", "name": "x"}}),
            &["Backup", "populator"],
        ),
        ("typo", "16Mi", json!({"storageClassName": "typo"}), &["\"pol\" is unknown", "pool, "]),
        ("lost", "16Mi", json!({"storageClassName": "lost"}), &["\"nowhere\" does not exist", "create it"]),
        ("zfs", "16Mi", json!({"storageClassName": "zfs"}), &["\"zfs\"", "use ext4 or xfs"]),
        ("huge", "1Pi", json!({}), &["no node has room", "1Pi", "ask for less"]),
        ("absurd", "1e30", json!({}), &["no node has room"]),
    ];
    for (name, size, spec, _) in &cases {
        scene.put_all([scene.claim(name, size, spec.clone()), scene.pod(name, &[name], json!({}))]);
    }
    for (name, _, _, words) in cases {
        scene.await_warning(name, words);
    }
    assert!(scene.list("pvc").unwrap().iter().all(|claim| claim["status"]["phase"] == "Pending"));
    assert_eq!([scene.files("node1").unwrap(), scene.files("node2").unwrap()].concat(), [""; 0]);
    scene.clear();
}

#[test]
fn a_forbidden_pool_opens_when_the_namespace_is_labelled() {
    let scene = Scene::shared("forbidden");
    scene.pool(json!({"allowedNamespaces": {"matchLabels": {"team": "vision"}}}));
    scene.put_all([scene.claim("data", "16Mi", json!({})), scene.pod("app", &["data"], json!({}))]);
    scene.await_warning("data", &["may not use StoragePool forbidden", "allowedNamespaces"]);
    scene.run("label namespace forbidden team=vision");
    scene.await_pod("app");
    scene.clear();
}

#[test]
fn a_bad_pool_is_refused_at_apply_time() {
    let scene = Scene::shared("bad-pools");
    let apply = |manifest: String| {
        scene.command("kubectl").args(["apply", "--dry-run=server", "-f", "-"]).stdin(manifest).run()
    };
    let pool = |entry| json!({"apiVersion": "mountwright.dev/v1alpha1", "kind": "StoragePool", "metadata": {"name": "bad"}, "spec": {"nodes": [entry]}});
    for (entry, words) in [
        (json!({"file": {"path": "pools/fast"}}), "absolute path"),
        (json!({"file": {"path": ""}}), "absolute path"),
        (json!({"file": {"path": "/"}}), "must not be /"),
        (json!({"file": {"path": "//"}}), "must not be /"),
        (json!({"file": {"path": "/srv/.."}}), "must not contain"),
        (json!({"file": {"path": "/srv/p"}, "lvm": {"volumeGroups": ["vg"]}}), "one kind of storage"),
        (json!({"lvm": {"volumeGroups": ["a", "a"]}}), "Duplicate"),
        (json!({"lvm": {"volumeGroups": ["-f"]}}), "volumeGroups"),
        (json!({"lvm": {"volumeGroups": ["a", "b"], "devices": ["/dev/sdb"]}}), "exactly one"),
        (json!({"lvm": {"volumeGroups": ["a"], "devices": ["sdb"]}}), "devices"),
        (json!({"file": {"path": "/srv/p", "reserve": "101%"}}), "reserve"),
        (json!({"file": {"path": "/srv/p", "limit": "10GB"}}), "limit"),
        (json!({"file": {"path": "/srv/p", "limit": -1}}), "limit"),
        (json!({"selector": {"matchExpressions": [{"key": "a", "operator": "In"}]}}), "need values"),
    ] {
        let error = format!("{:#}", apply(pool(entry.clone()).to_string()).expect_err(&entry.to_string()));
        assert!(error.contains(words), "{entry}: {error}");
    }
    apply(pool(json!({"file": {"path": "/srv/.hidden/p/", "reserve": 0, "limit": 10_737_418_240u64}})).to_string())
        .unwrap();
    let examples = scene.command("kubectl").args(["apply", "--dry-run=server", "--recursive", "-f"]);
    assert!(examples.arg(lab::workspace::root().join("examples")).run().unwrap().contains("remotefilesystem"));
}

#[test]
fn the_chart_refuses_bad_values() {
    lab::tools::ensure().unwrap();
    let render =
        |value: &str| lab::Cmd::new("helm").args(["template", "--set", value]).arg(lab::workspace::chart()).run();
    for (value, words) in
        [("kubeletDir=var/lib/kubelet", "kubeletDir"), ("kubeletdir=/a", "kubeletdir"), ("defaultPool.path=/", "path")]
    {
        assert!(format!("{:#}", render(value).unwrap_err()).contains(words), "{value}");
    }
    let moved = render("kubeletDir=/var/lib/k0s/kubelet/").unwrap();
    assert_eq!(moved.matches("/var/lib/k0s/kubelet\"").count(), 4, "{moved}");
    assert!(!moved.contains("/var/lib/kubelet") && !moved.contains("helm.sh/hook"));
}
