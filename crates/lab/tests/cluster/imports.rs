//! Imports of other drivers' volumes.

use serde_json::{Value, json};

use crate::common::{Scene, until};

/// Files of every type, with names and metadata that a careless copy would lose.
const ODD_FILES: &str = r#"
    mkdir -p deep/er empty lost+found; echo found > lost+found/f; echo text > plain; ln plain deep/hard
    echo linked > first; ln first same; ln first other
    ln -s /etc/passwd absolute; ln -s ../../nowhere deep/dangling; mkfifo pipe; mknod device c 1 3; mknod disk b 7 99
    perl -MIO::Socket::UNIX -e 'IO::Socket::UNIX->new(Local => "socket", Listen => 1)'
    for name in -rf ' ' '*' '$(id)' 'a\#012b' "$(printf 'line\nbreak')" "$(printf '\377\376')" $(printf %0255d 0); do echo odd > "./$name"; done
    truncate -s 100M sparse; echo end >> sparse; : > nothing
    head -c 2M /dev/urandom > random; chown -h 1234:4000000000 random absolute; chmod 6751 random; chmod 0 nothing; chmod 1777 empty
    touch -d '1969-07-20 20:17:40.123456789' plain; touch -h -d '2100-01-01' absolute
    setfattr -n user.note -v 0x00ff plain; setfattr -n trusted.note -v t deep
    setfattr -n security.capability -v 0x0100000200200000000000000000000000000000 random
    setfacl -m u:77:r plain; setfacl -d -m g:88:rwx deep; chown 5:6 .; chmod 2777 ."#;

/// After the first pass, two names of one file become files of their own.
const PARTING: &str = "cp -p first new; mv new same; echo differs > new; mv new other";

/// Everything about the files in the present directory but their inodes, and their times of change and access.
const LISTING: &str = r#"
    export LC_ALL=C
    find . -printf '%p %y %m %U:%G %T@ %l ' \( -type d -printf '\n' -o -printf '%s %n\n' \) | sort | cat -v
    find . -type f -print0 | sort -z | xargs -0 md5sum | cat -v; stat -c '%n %t %T' device disk
    find . -print0 | sort -z | xargs -0 getfattr -h -d -m - -e hex | cat -v"#;

fn import(scene: &Scene, extra: Value) -> Value {
    let spec = json!({"claimName": "data", "storageClassName": scene.name, "pods": "Evict"});
    scene.request("volumemove/import", crate::common::merged(spec, extra))
}

#[test]
fn every_file_of_a_host_path_arrives_as_it_was_and_the_original_stays() {
    let scene = Scene::shared("imported");
    let old = scene.host_path_claim("32Mi");
    scene.on_host(&format!("cd {old}; {ODD_FILES}"));
    let uid = scene.object("pvc/data").unwrap()["metadata"]["uid"].take();
    scene.put(scene.stateful_set("app", scene.pod("app", &["data"], json!({}))["spec"].take()));
    scene.await_pod("app-0");

    scene.put(import(&scene, json!({"nodeName": "node1", "pods": "Wait"})));
    scene.await_phase("volumemove/import", "Waiting", "Stop pod app-0");
    scene.on_host(&format!("cd {old}; {PARTING}"));
    let listing = scene.on_host(&format!("cd {old}; {LISTING}"));
    assert!(listing.contains("posix_acl_default") && listing.contains("security.capability"), "{listing}");
    scene.run(&format!("patch volumemove/import --type=merge -p {}", json!({"spec": {"pods": "Evict"}})));
    let status = scene.await_phase("volumemove/import", "Succeeded", "on node node1");
    assert_eq!(status["originals"][0]["place"], format!("{old} on node node2"));
    until("the pod to run there", || {
        Ok(scene.try_run("get pod app-0 -o jsonpath={.spec.nodeName}{.status.phase}")? == "node1Running")
    });
    let mounted = "/var/lib/kubelet/pods/*/volumes/*/imported-data/mount";
    let arrived = scene.node("node1").run(&["sh", "-ec", &format!("cd {mounted}; {LISTING}")]).unwrap();
    assert_eq!(arrived.trim(), listing);
    assert_eq!(scene.object("pvc/data").unwrap()["metadata"]["uid"], uid);
    scene.clear_import(&status);
    assert_eq!(scene.on_host(&format!("cd {old}; {LISTING}")), listing);
}

#[test]
#[ignore = "wide"]
fn a_csi_volume_is_imported_under_a_writer() {
    let scene = Scene::shared("vendored");
    let _driver = scene.other_driver();
    // A shared volume would need an NFS client, which only a guest has.
    scene.run("delete pvc/data pv/vendored-data");
    scene.put(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "vendored-data"}, "spec": {
        "accessModes": ["ReadWriteOncePod"], "capacity": {"storage": "32Mi"}, "csi": {"driver": "vendored.example", "volumeHandle": "one"}}}));
    scene.put(scene.claim(
        "data",
        "32Mi",
        json!({"storageClassName": "", "volumeName": "vendored-data", "accessModes": ["ReadWriteOncePod"]}),
    ));
    let ledger = scene.start_roaming_ledger("data", "node2", |spec| {
        spec["nodeSelector"] = json!({"kubernetes.io/hostname": "node2"})
    });
    scene.put(import(&scene, json!({})));
    let status = scene.await_phase("volumemove/import", "Succeeded", "on node node2");
    assert_eq!(status["originals"][0]["place"], "volume one of vendored.example");
    scene.assert_goes_on_at(&ledger, "data", "node2");
    assert_eq!(ledger.errors().unwrap(), "");
    scene.clear_import(&status);
}

#[test]
fn a_source_that_does_not_fit_or_has_an_unreadable_file_fails_before_anything_stops() {
    let scene = Scene::shared("not-imported");
    let old = scene.host_path_claim("16Mi");
    // As on an NFS server that squashes root.
    let weak = "setpriv --bounding-set=-dac_override,-dac_read_search";
    scene.on_host(&format!(
        "mkdir -m 777 {old}.real; {weak} bindfs {old}.real {old}; head -c 20M /dev/urandom > {old}.real/large"
    ));
    scene.start_writer(json!({"securityContext": {"runAsUser": 0}}));

    scene.put(import(&scene, json!({})));
    scene.await_phase("volumemove/import", "Failed", "do not fit");
    scene.run("delete volumemove import");
    scene.on_host(&format!("cd {old}.real; rm large; install -o 7 -m 600 /etc/passwd secret"));
    scene.put(import(&scene, json!({})));
    scene.await_phase("volumemove/import", "Failed", "secret");
    scene.assert_writes_go_on();
    until("the stand-in to go", || {
        Ok(!scene.try_run("get pv -o jsonpath={..annotations}")?.contains("not-imported/data"))
    });
    scene.run("delete pod/app pvc/data pv/not-imported-data");
    scene.on_host(&format!("umount {old}"));
    scene.clear_moves();
}

#[test]
#[ignore = "wide"]
fn another_claim_can_take_an_imports_original() {
    let scene = Scene::shared("original-taken");
    let old = scene.host_path_claim("16Mi");
    scene.on_host(&format!("echo precious > {old}/kept"));
    scene.put(import(&scene, json!({})));
    let status = scene.await_phase("volumemove/import", "Succeeded", "on node node2");

    let original = status["originals"][0]["id"].as_str().unwrap();
    scene.run(&format!("patch pv {original} -p {}", json!({"spec": {"claimRef": null}})));
    scene.put(scene.claim("old", "16Mi", json!({"storageClassName": "", "volumeName": original})));
    scene.start(&scene.pod("both", &["data", "old"], json!({})));
    assert_eq!(scene.sh("both", "echo later > /old/new; ls /data/*; cat /old/kept"), "/data/kept\nprecious");
    assert_eq!(scene.on_host(&format!("cat {old}/new")), "later");
    scene.run("delete pod/both pvc/old");
    scene.clear_import(&status);
}
