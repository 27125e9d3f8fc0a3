//! The repositories that earlier versions have stored, from the directory `formats`.

use lab::{Cmd, workspace};
use serde_json::json;

use crate::common::{Scene, merged};

#[test]
#[ignore = "wide"]
fn every_stored_repository_is_restored_without_a_write_to_it() {
    let scene = Scene::alone("stored");
    let formats = std::fs::read_dir(workspace::root().join("formats")).unwrap();
    let archives = formats.map(|format| format.unwrap().path().join("repository.tar.xz"));
    let archives = Vec::from_iter(archives.filter(|archive| archive.exists()));
    assert!(!archives.is_empty());
    let node1 = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": ["node1"]});
    scene.put(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "stored"},
        "spec": {"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": "/srv/repository"},
            "claimRef": {"namespace": "mountwright", "name": "stored"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [node1]}]}}}}));
    let claim = scene.claim("stored", "1Gi", json!({"storageClassName": ""}));
    scene.put(merged(claim, json!({"metadata": {"namespace": "mountwright"}})));
    scene.repository_secret(json!({"RESTIC_PASSWORD": "stored"}));

    for archive in archives {
        let srv = scene.node("node1").reach("/srv").unwrap();
        Cmd::new("tar").arg("-C").arg(&srv).arg("-xf").arg(archive).run().unwrap();
        let stored = lab::tree::describe(&srv.join("repository")).unwrap();
        scene.repository(json!({"claim": {"name": "stored"}, "readOnly": true, "allowedNamespaces": {}}));
        let said = scene.command_says("restore --repository=stored --all --yes --class=stored --node=node1");
        assert!(said.contains("Done: 2 of 2"));
        let reader = scene.pod_with_device("reader", &["ext4", "raw"], "/raw", json!({}));
        scene.put(merged(reader, json!({"metadata": {"namespace": "default"}})));
        scene.kubectl(&["wait", "--for=condition=Ready", "--timeout=3m", "pod/reader"]).unwrap();
        assert_eq!(scene.exec("default", "reader", "cat /ext4/name; head -n 1 /raw").unwrap(), "ext4\nraw\n");
        scene.kubectl(&["delete", "pods,pvc,volumebackups", "--all"]).unwrap();
        scene.clear_backups();
        assert_eq!(lab::tree::describe(&srv.join("repository")).unwrap(), stored);
        scene.node("node1").run(&["rm", "-r", "/srv/repository"]).unwrap();
    }
    scene.run("-n mountwright delete pvc/stored pv/stored");
    scene.await_images("node1", 0);
}
