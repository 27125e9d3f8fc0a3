//! What may be shared over NFS, and for how long. The stories with a client are in ../lvm/shares.rs.

use anyhow::ensure;
use serde_json::json;

use crate::common::{Scene, eventually, merged, until};

#[test]
fn what_cannot_be_shared_says_why_and_gets_no_server() {
    let scene = Scene::shared("unshared");
    for (spec, field) in [
        (json!({"clients": []}), "spec.clients"),
        (json!({"clients": ["*"]}), "spec.clients[0]"),
        (json!({"path": "/a\"; }"}), "spec.path"),
        (json!({"service": {"nodePort": 32049}}), "nodePort needs"),
    ] {
        let refusal = format!("{:#}", scene.apply(&scene.share_of_data("bad", spec).to_string()).unwrap_err());
        assert!(refusal.contains(field), "{refusal}");
    }
    scene.put(scene.claim_on("node1", "data", "16Mi", json!({})));
    scene.put(scene.claim_on("node1", "raw", "16Mi", json!({"volumeMode": "Block"})));
    scene.put(scene.claim("both", "16Mi", json!({"volumeMode": "Block", "accessModes": ["ReadWriteMany"]})));
    let cases = [
        ("missing", json!({"claimName": "absent"}), "claim absent does not exist"),
        ("network", json!({"clients": ["192.0.2.7/24"]}), "write 192.0.2.7 or 192.0.2.0/24"),
        ("raw", json!({"claimName": "raw"}), "it is a block device"),
    ];
    scene.put_all(cases.iter().map(|(name, spec, _)| scene.share_of_data(name, spec.clone())));
    cases.iter().for_each(|(name, _, why)| scene.await_share(name, why));
    scene.await_warning("both", &["block volume cannot be ReadWriteMany"]);

    let mut pod =
        merged(scene.pod("app", &[], json!({})), json!({"metadata": {"labels": {"NFSShare": "absent.scratch"}}}));
    pod["spec"]["volumes"] = json!([{"name": "scratch", "emptyDir": {}}]);
    scene.put(pod);
    scene.await_warning("app", &["has no volume \"absent\""]);
    scene.await_warning("app", &["scratch is not a claim"]);

    scene.run("label namespace unshared sharing=never");
    scene.share("late", json!({}));
    scene.await_share("late", "may not share volumes");
    // The controller may have heard of the share before the label.
    eventually("neither claim to be exported", || {
        let nodes = scene.list("storagenodes")?;
        let exports = json!(Vec::from_iter(nodes.iter().map(|node| &node["spec"]["exports"]))).to_string();
        ensure!(["data", "raw"].iter().all(|claim| !exports.contains(&scene.volume_of(claim))), "{exports}");
        Ok(())
    });
    scene.clear();
}

#[test]
fn a_claim_is_served_without_a_pod_and_may_be_deleted_under_its_share() {
    let scene = Scene::shared("podless");
    scene.put(scene.claim_on("node1", "data", "16Mi", json!({})));
    scene.share("out", json!({"service": {"type": "LoadBalancer"}}));
    scene.await_share("out", "needs a load balancer");
    let export = scene.export_of("data");
    let service = scene.run(&format!("-n mountwright get services -l mountwright.dev/client={export} -o name"));
    let assigned = json!({"status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}}});
    scene.run(&format!("-n mountwright patch {} --subresource=status -p {assigned}", service.trim()));
    scene.await_share("out", "Serving");
    let endpoints = scene.object("nfsshare/out").unwrap()["status"]["endpoints"].take();
    assert_eq!(endpoints, json!([{"host": "192.0.2.1", "port": 2049, "path": "/"}]));

    scene.start(&scene.pod("app", &["data"], json!({})));
    scene.run("delete pod app");
    let node = scene.node("node1");
    let volume = scene.volume_of("data");
    let served = node.mounts().unwrap().into_iter().find(|mount| format!("{mount:?}").contains(&export)).unwrap();
    eventually("kubelet to unstage it", || {
        let mounts = node.mounts()?;
        ensure!(mounts.iter().filter(|mount| mount.source == served.source).count() == 1, "{mounts:?}");
        Ok(())
    });
    node.run(&["rm", &format!("{}/volumes/{volume}.img", scene.directory())]).unwrap();
    scene.share("out", json!({"readOnly": true, "service": {"type": "LoadBalancer"}}));
    scene.await_share("out", "image has been deleted");

    scene.clear();
    scene.await_share("out", "ClaimMissing");
    scene.await_no_export(&export);
}

#[test]
fn a_fatal_error_of_the_server_shows_its_cause() {
    let scene = Scene::shared("fatal");
    scene.put(scene.claim_on("node1", "data", "16Mi", json!({})));
    scene.share("out", json!({}));
    scene.await_share("out", "Serving");
    let export = scene.export_of("data");
    let on_node = |script: &str| scene.node("node1").run(&["sh", "-ec", script]).unwrap().trim().to_owned();
    let keeper = on_node(&format!("pgrep -f '^/usr.*--export={export}'"));
    let pid_file = format!("/proc/{keeper}/root/run/ganesha.pid");
    on_node(&format!("rm {pid_file}; mkdir {pid_file}; kill -KILL $(pgrep -P {keeper})"));
    scene.await_share("out", "failed for pid file, errno was: Is a directory");
    on_node(&format!("rmdir {pid_file}"));
    scene.await_share("out", "Serving");
    scene.clear();
    scene.await_no_export(&export);
}

#[test]
fn another_drivers_volume_is_let_go_with_its_pod_and_a_mere_directory_is_refused() {
    let scene = Scene::shared("borrowed");
    let _driver = scene.other_driver();
    scene.share("out", json!({}));
    scene.await_share("out", "NotMounted");
    scene.filesystem(json!({}));
    scene.remote_claim("part", Some("PerClaim"));
    scene.share("part", json!({"claimName": "part"}));
    scene.start(&scene.pod_on_host("app", &["data", "part"]));
    scene.await_share("part", "only a directory of a larger");
    scene.await_share("out", "Serving");

    scene.run("delete pod app");
    scene.await_share("out", "NotMounted");
    scene.run("delete pv borrowed-data --wait=false");
    scene.clear_remote();
}

#[test]
fn kubelet_unstages_a_claim_whose_share_goes_on() {
    let scene = Scene::shared("outlasting");
    scene.app_with_data(json!({}));
    scene.share("data", json!({}));
    scene.await_share("data", "Serving");
    let volume = scene.volume_of("data");
    let is_in_use = || {
        Ok(scene.host().mounts()?.iter().any(|mount| {
            mount.target.starts_with("/var/lib/kubelet/plugins/kubernetes.io")
                && mount.source
                    == scene.on_host(&format!("losetup -nO NAME -j {}/volumes/{volume}.img", scene.directory()))
        }))
    };
    until("kubelet's staging mount", is_in_use);
    scene.run("delete pod app");
    until("kubelet to unstage it", || is_in_use().map(|is_in_use: bool| !is_in_use));
    scene.await_share("data", "Serving");
    scene.run("delete nfsshare data");
    scene.clear();
}
