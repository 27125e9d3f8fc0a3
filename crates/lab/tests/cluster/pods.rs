//! What a pod gets.

use anyhow::{Context, ensure};
use lab::platform::Kubernetes;
use serde_json::json;

use crate::common::{Scene, eventually, until};

#[test]
fn data_survives_a_new_pod_a_killed_agent_and_a_reboot() {
    let scene = Scene::alone("survival");
    let pod = scene.app_with_data(json!({"storageClassName": "mountwright"}));
    assert_eq!(scene.sh("app", "id -u; ls -A /data"), "1000\nkept");
    let overfill = scene.sh("app", "dd if=/dev/zero of=/data/big bs=1M count=33 2>&1; du -m /data/big; rm /data/big");
    assert!(overfill.contains("No space left on device"), "{overfill}");
    let written: u32 = overfill.lines().last().unwrap().split('\t').next().unwrap().parse().unwrap();
    assert!((24..=32).contains(&written), "{overfill}");
    scene.recreate_and_read(&pod);

    scene.signal("agent", "KILL");
    assert_eq!(scene.sh("app", "cat /data/kept"), "precious");
    scene.recreate_and_read(&pod);

    let node = scene.node("node2");
    node.stop().unwrap();
    assert_eq!(node.loop_devices().unwrap().len(), 0);
    node.start().unwrap();
    eventually("the same pod to read its data", || {
        ensure!(scene.exec(scene.name, "app", "cat /data/kept")? == "precious\n");
        Ok(())
    });
    assert!(node.loop_devices().unwrap().iter().all(|device| device.direct_io));
    scene.restart_mountwright();
    let volume = scene.volume_of("data");
    let of_volume = |mount: &lab::Mount| mount.target.to_string_lossy().contains(&volume);
    let device = node.mounts().unwrap().into_iter().find(of_volume).unwrap().source;
    scene.clear();
    assert_eq!(node.mounts().unwrap().into_iter().find(|mount| mount.source == device), None);
}

#[test]
#[ignore = "wide"]
fn writes_go_on_while_the_agent_and_the_controller_restart() {
    let scene = Scene::alone("restarts");
    scene.put(scene.claim("data", "16Mi", json!({})));
    scene.start_writer(json!({}));
    let mounts = || {
        scene
            .nodes()
            .iter()
            .map(|node| node.mounts().unwrap().iter().filter(|m| format!("{:?}", m.target).contains("csi")).count())
            .sum::<usize>()
    };
    let mounted = mounts();

    scene.assert_writes_go_on();
    for role in ["agent", "controller"] {
        scene.signal(role, "KILL");
        scene.assert_writes_go_on();
    }
    for _ in 0..2 {
        scene.restart_mountwright();
        scene.assert_writes_go_on();
    }
    assert_eq!(mounts(), mounted, "a restart changed the node's mounts");
    scene.clear();
}

#[test]
fn a_class_sets_the_filesystem_its_options_and_its_root() {
    let scene = Scene::shared("class");
    let parameters = json!({"csi.storage.k8s.io/fstype": "xfs", "uid": "1000", "gid": "2000", "mode": "0750"});
    scene.class("class-xfs", json!({"parameters": parameters, "mountOptions": ["noatime", "logbufs=4"]}));
    scene.app_with_data(json!({"storageClassName": "class-xfs"}));
    assert_eq!(scene.sh("app", "stat -c '%u %g %a' /data; ls -A /data"), "1000 2000 750\nkept");
    let mount = scene.sh("app", "grep ' /data ' /proc/mounts");
    assert!([" xfs ", "noatime", "logbufs=4"].iter().all(|part| mount.contains(part)), "{mount}");
    // The claim asked for less than XFS's minimum.
    assert_eq!(scene.object("pvc/data").unwrap()["status"]["capacity"]["storage"], "300Mi");
    scene.clear();
}

#[test]
fn fs_group_opens_a_closed_root_under_both_access_modes() {
    let scene = Scene::shared("fs-group");
    scene.class("fs-group-closed", json!({"parameters": {"mode": "0700"}}));
    for (name, mode) in [("once", "ReadWriteOnce"), ("single", "ReadWriteOncePod")] {
        scene.put(scene.claim(name, "16Mi", json!({"storageClassName": "fs-group-closed", "accessModes": [mode]})));
    }
    scene.start(&scene.pod("app", &["once", "single"], json!({"securityContext": {"fsGroup": 4242}})));
    assert_eq!(scene.sh("app", "touch /once/f && stat -c %g /once/f"), "4242");
    // Before 1.32, kubelet ignores fsGroup on a ReadWriteOncePod volume.
    let single = if scene.platform().kubernetes == Kubernetes::V1_30 { "closed" } else { "4242" };
    assert_eq!(scene.sh("app", "touch /single/f 2>&- && stat -c %g /single/f || echo closed"), single);

    scene.put(scene.pod("rival", &["single"], json!({})));
    scene.await_warning("rival", &["ReadWriteOncePod"]);
    scene.clear();
}

#[test]
fn a_second_pod_mounts_the_volume_read_only_and_by_sub_path() {
    let scene = Scene::shared("sharing");
    scene.app_with_data(json!({}));
    scene.sh("app", "mkdir /data/part && echo inner > /data/part/f");
    let mut reader = scene.pod("reader", &["data"], json!({}));
    reader["spec"]["volumes"][0]["persistentVolumeClaim"]["readOnly"] = json!(true);
    reader["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "data", "mountPath": "/data"}, {"name": "data", "mountPath": "/part", "subPath": "part"}]);
    scene.start(&reader);
    assert_eq!(scene.sh("reader", "cat /data/kept /part/f"), "precious\ninner");
    assert_eq!(scene.sh("reader", "touch /data/x /part/x 2>&1 | grep -c 'Read-only file system'"), "2");
    scene.run("delete pod reader");
    assert_eq!(scene.sh("app", "echo more >> /data/part/f && cat /data/part/f"), "inner\nmore");
    scene.clear();
}

#[test]
fn an_ephemeral_volume_goes_with_its_pod() {
    let scene = Scene::shared("ephemeral");
    let template = json!({"spec": scene.claim("", "16Mi", json!({}))["spec"]});
    scene.start(&scene.pod(
        "app",
        &["scratch"],
        json!({"volumes": [{"name": "scratch", "ephemeral": {"volumeClaimTemplate": template}}]}),
    ));
    assert_eq!(scene.sh("app", "echo x > /scratch/f && awk '$2 == \"/scratch\" { print $3 }' /proc/mounts"), "ext4");
    scene.run("delete pod app");
    until("the claim to go", || Ok(scene.list("pvc")?.is_empty()));
    scene.clear();
}

#[test]
fn kubelet_learns_a_volumes_usage_and_the_claim_its_faults() {
    let scene = Scene::shared("health");
    scene.app_with_data(json!({}));
    let volume = scene.volume_of("data");
    let node = scene.node("node2");
    let size = scene.sh("app", "echo $(($(stat -fc '%b * %S' /data)))");
    let device = scene.sh("app", "basename $(awk '$2 == \"/data\" { print $1 }' /proc/mounts)");
    node.run(&["sh", "-c", &format!("echo test > /sys/fs/ext4/{device}/trigger_fs_error")]).unwrap();

    eventually("kubelet's figures", || {
        let metrics = scene.kubectl(&["get", "--raw", "/api/v1/nodes/node2/proxy/metrics"])?;
        let series = r#"kubelet_volume_stats_capacity_bytes{namespace="health",persistentvolumeclaim="data"} "#;
        let value: f64 =
            metrics.lines().find_map(|line| line.strip_prefix(series)).context("no such series")?.parse()?;
        ensure!(value == size.parse::<f64>()?, "{value} is not {size}");
        Ok(())
    });
    scene.await_warning("data", &["node2", "the filesystem has", "repair"]);
    assert_eq!(scene.object(&format!("localvolume/{volume}")).unwrap()["status"]["conditions"][0]["status"], "False");
    scene.clear();
}
