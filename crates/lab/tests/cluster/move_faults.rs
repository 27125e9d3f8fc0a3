//! A move under each fault that does not end one of its own processes after a step. Those are in the crash test.

use anyhow::ensure;
use serde_json::json;

use crate::common::{
    Scene, eventually, merged,
    moves::{linger_on_request, to_node},
    until,
};

const MOVE: &str = "volumemove/m";

impl Scene {
    /// Begins a move that is slow enough for a fault to meet its first pass.
    fn begin_slowly(&self, node: &str) {
        self.run("delete volumemove m --ignore-not-found");
        until("the last original to go", || Ok(self.volume_replacements()?.is_empty()));
        self.put(self.request(MOVE, merged(to_node("data", node), json!({"bytesPerSecond": "64Ki"}))));
        self.await_more_progress();
    }

    fn await_more_progress(&self) {
        let sent = || self.object(MOVE).map(|mut found| found["status"]["progress"]["sent"].take());
        let before = sent().unwrap();
        eventually("the copy to go on", || {
            let now = sent()?;
            ensure!(now != before && !now.is_null(), "{}", self.object(MOVE)?["status"]);
            Ok(())
        });
    }

    fn finish_quickly(&self) {
        self.run(&format!("patch {MOVE} --type=merge -p {}", json!({"spec": {"bytesPerSecond": null}})));
        self.await_phase(MOVE, "Succeeded", "");
    }
}

#[test]
#[ignore = "wide"]
fn a_move_goes_on_after_its_helpers_die_the_network_parts_and_each_node_loses_power() {
    let scene = Scene::alone("move-faults");
    scene.put(scene.claim_on("node2", "data", "128Mi", json!({})));
    let ledger = scene.start_roaming_ledger("data", "node2", |_| {});
    let sum = scene.sh("data-0", "head -c 60M /dev/urandom | tee /data/large | md5sum; sync /data/large");

    scene.begin_slowly("node1");
    for role in ["tunnel send", "tunnel receive"] {
        scene.signal(role, "KILL");
        scene.await_more_progress();
    }
    scene.run("-n mountwright delete pods -l app.kubernetes.io/component=helper");
    scene.await_more_progress();
    scene.command("ip").args(["link", "set", "node2", "nomaster"]).run().unwrap();
    ledger.await_round().unwrap();
    until("the receiver to notice", || {
        Ok(scene.node("node1").run(&["sh", "-c", "cat /var/log/pods/*receive*/*/*"])?.contains("has failed"))
    });
    scene.command("ip").args(["link", "set", "node2", "master", "br0"]).run().unwrap();
    scene.await_more_progress();
    for node in scene.nodes() {
        node.stop().unwrap();
        node.start().unwrap();
        scene.await_mountwright();
        scene.await_more_progress();
    }
    scene.finish_quickly();
    scene.assert_goes_on_at(&ledger, "data", "node1");
    assert_eq!(scene.sh("data-0", "md5sum < /data/large"), sum);
    scene.clear_moves();
    scene.await_no_transfer();
}

#[test]
#[ignore = "wide"]
fn a_power_cut_of_either_node_or_the_death_of_the_helpers_while_the_pods_stop_ends_with_the_claim_bound_to_whole_data()
{
    let scene = Scene::alone("move-cut");
    scene.put(scene.claim_on("node2", "data", "32Mi", json!({})));
    let ledger = scene.start_roaming_ledger("data", "node2", linger_on_request);
    // node2 is first the source, and then the target.
    for (what, target) in
        [("volumemove/source", "node1"), ("volumemove/target", "node2"), ("volumemove/helpers", "node1")]
    {
        scene.set_lingering(&ledger, true);
        scene.put(scene.request(what, to_node("data", target)));
        scene.await_phase(what, "Stopping", "waiting for pod data-0 to stop");
        if what.ends_with("helpers") {
            scene.signal("tunnel", "KILL");
        } else {
            scene.host().stop().unwrap();
            scene.host().start().unwrap();
        }
        scene.set_lingering(&ledger, false);
        scene.await_phase(what, "Succeeded", "");
        scene.assert_goes_on_at(&ledger, "data", target);
    }
    scene.clear_moves();
    scene.await_no_transfer();
    scene.await_mountwright();
}

#[test]
#[ignore = "wide"]
fn a_target_that_is_full_or_fills_up_leaves_the_claim_whole() {
    let scene = Scene::alone("move-full");
    scene.put(scene.claim_on("node2", "data", "128Mi", json!({})));
    let ledger = scene.start_roaming_ledger("data", "node2", |_| {});
    let sum = scene.sh("data-0", "head -c 60M /dev/urandom | tee /data/large | md5sum; sync /data/large");
    // A disk of the pool's own, so that kubelet evicts nothing.
    let small = scene.beside("move-full-small");
    let on_target = |script: &str| scene.node("node1").run(&["sh", "-ec", script]).unwrap();
    on_target(
        "truncate -s 256M /srv/small.img; mkfs.ext4 -q -m 0 /srv/small.img; mount --mkdir -o loop /srv/small.img /srv/small",
    );
    small.pool(json!({"nodes": [{"nodeNames": ["node1"], "file": {"path": "/srv/small/pool", "reserve": 0}}]}));
    let fill = "fallocate -l 1G /srv/small/filler 2>&1 | grep 'No space'";
    let spec = merged(to_node("data", "node1"), json!({"storageClassName": small.name}));

    // The pool's last report still has the room.
    on_target(fill);
    scene.put(scene.request(MOVE, spec.clone()));
    scene.await_phase(MOVE, "Failed", "on node node1");
    scene.assert_goes_on_at(&ledger, "data", "node2");
    on_target("rm /srv/small/filler");
    until("the pool to have room", || {
        let available = small.object("storagepool/move-full-small")?["status"]["available"].take();
        Ok(available.as_str().and_then(|size| size.strip_suffix("Mi")?.parse::<u64>().ok()) > Some(128))
    });

    // The new volume's room is reserved from the start.
    scene.run("delete volumemove m");
    scene.put(scene.request(MOVE, merged(spec, json!({"bytesPerSecond": "64Ki"}))));
    scene.await_more_progress();
    on_target(fill);
    scene.await_more_progress();
    on_target("rm /srv/small/filler");
    scene.finish_quickly();
    scene.assert_goes_on_at(&ledger, "data", "node1");
    assert_eq!(scene.sh("data-0", "md5sum < /data/large"), sum);
    assert_eq!(ledger.errors().unwrap(), "");
    scene.clear_moves();
    scene.await_no_transfer();
    drop(small);
    eventually("the small disk to be free", || scene.node("node1").run(&["umount", "/srv/small"]).map(drop));
}
