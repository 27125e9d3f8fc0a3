//! Moves as an operator meets them: the commands, the reports, and `recover`.

use anyhow::ensure;
use serde_json::{Value, json};

use crate::{
    common::{
        Scene, eventually,
        moves::{linger_on_request, to_node},
        until,
    },
    install,
};

impl Scene {
    /// Starts a StatefulSet `app` on the claim `data`, which gets the file `/data/kept`.
    fn start_app(&self) {
        self.put(self.stateful_set("app", self.pod("app", &["data"], json!({}))["spec"].take()));
        self.await_pod("app-0");
        self.sh("app-0", "echo precious > /data/kept");
    }

    #[track_caller]
    fn await_app(&self, node: &str, contents: &str) {
        eventually(&format!("the app to read {contents} on {node}"), || {
            let found = [
                self.try_run("get pod app-0 -o jsonpath={.spec.nodeName}")?,
                self.exec(self.name, "app-0", "cat /data/kept")?,
            ];
            ensure!(found[0] == node && found[1].trim() == contents, "{found:?}");
            Ok(())
        });
    }
}

#[test]
fn the_commands_import_move_and_roll_back_and_status_doctor_and_the_metrics_show_it() {
    let scene = Scene::shared("commanded");
    let old = scene.host_path_claim("32Mi");
    scene.start_app();
    scene.await_answer("move -n commanded data --yes", 1, &["another driver's"]);
    let import = "import -n commanded data --class=commanded";
    scene.await_answer(&format!("{import} --dry-run"), 0, &[&format!("from {old} on node node2"), "evict pod app-0"]);
    scene.await_answer(import, 1, &["not confirmed"]);
    assert_eq!(scene.run("get volumemoves -o name"), "");
    assert!(
        scene.command_says(&format!("{import} --yes")).contains(&format!("stays in {old} on node node2 until you"))
    );
    let imported = scene.list("volumemoves").unwrap().remove(0)["status"].take();
    scene.await_app("node2", "precious");
    scene.take_snapshot("before", "data");
    scene.sh("app-0", "echo later > /data/kept");

    // The command ends, and its move goes on.
    scene.put(json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"namespace": scene.name, "name": "all"},
        "spec": {"minAvailable": 1, "selector": {"matchLabels": {"app": "app"}}}}));
    scene.await_answer(
        "move -n commanded data --yes --timeout=2s",
        1,
        &["follow VolumeMove", "held up", "the time is up"],
    );
    scene.await_answer("move -n commanded data --keep-original=2h --yes --timeout=1s", 1, &["the time is up"]);
    assert!(scene.run("get volumemoves -o jsonpath={..keepOriginal}").contains("2h"));
    scene.await_answer("-n commanded doctor pvc/data", 1, &["volumemove/commanded/data-", "disruption budget"]);
    scene.await_answer("-n commanded status", 0, &["MOVE OR RESTORE", "HeldUp"]);
    scene.await_answer("rollback -n commanded data --snapshot=before", 1, &["has not ended"]);
    until("the metrics", || Ok(scene.metrics()?.contains("\nmountwright_moves_held_up{} 1")));
    scene.run("delete pdb all");
    scene.await_app("node1", "later");
    until("the metrics", || Ok(scene.metrics()?.contains(r#"original_bytes{node="node2",pool="commanded"} 33554432"#)));
    scene.await_answer("-n commanded status", 0, &["ORIGINAL", "Succeeded"]);

    // A tenant needs no more than its own namespace.
    scene.run("create role mover --verb=create,get,list,delete --resource=volumemoves,volumerestores");
    scene.run("create rolebinding mover --role=mover --user=tenant");
    scene.run("create rolebinding view --clusterrole=view --user=tenant");
    scene.await_answer(
        "rollback -n commanded data --snapshot=bfore --as=tenant --yes",
        1,
        &["only the controller", "bfore does not exist"],
    );
    scene.command_says("rollback -n commanded data --snapshot=before --as=tenant --yes");
    scene.await_app("node1", "precious");
    scene.clear_snapshots();
    scene.clear_import(&imported);
}

#[test]
#[ignore = "wide"]
fn a_node_with_twenty_volumes_is_evacuated_and_drained_and_its_pool_is_empty_in_the_end() {
    const PODS: usize = 10;
    let scene = Scene::alone("evacuated");
    // Half of the volumes have no pod.
    let claims = Vec::from_iter((0..2 * PODS).map(|number| format!("v{number}")));
    scene.put_all(claims.iter().map(|claim| scene.claim_on("node2", claim, "16Mi", json!({}))));
    let writer = scene.pod("all", &Vec::from_iter(claims.iter().map(String::as_str)), json!({}));
    scene.start(&writer);
    let sums = scene.sh("all", "for v in /v[0-9]*; do head -c 1M /dev/urandom > $v/f; done; md5sum /v[0-9]*/f");
    scene.run("delete pod all");
    for claim in &claims[..PODS] {
        scene.put(scene.stateful_set(claim, scene.pod(claim, &[claim], json!({}))["spec"].take()));
    }
    claims[..PODS].iter().for_each(|claim| scene.await_pod(&format!("{claim}-0")));
    assert_eq!(scene.operate_json("evacuate node2 --dry-run")["steps"].as_array().unwrap().len(), 2 * PODS);

    let evacuate = "evacuate node2 --yes --parallel=3 --keep-original=20s";
    let under_way = |moves: &[Value]| moves.iter().filter(|one| one["status"]["phase"] != "Succeeded").count();
    let first = scene.plugin(evacuate).spawn().unwrap();
    until("some moves to end", || {
        let moves = scene.list("volumemoves")?;
        assert!(under_way(&moves) <= 3, "{moves:#?}");
        Ok(moves.len() > 5)
    });
    drop(first);
    let said = scene.command_says(evacuate);
    assert!(said.contains("follow VolumeMove"), "{said}");
    let moves = scene.list("volumemoves").unwrap();
    assert_eq!((moves.len(), under_way(&moves)), (2 * PODS, 0));
    assert!(scene.operate(evacuate).starts_with("Nothing to do"));

    scene.run("drain node2 --ignore-daemonsets --timeout=3m");
    scene.await_images("node2", 0);
    claims[..PODS].iter().for_each(|claim| scene.await_pod(&format!("{claim}-0")));
    scene.start(&writer);
    assert_eq!(scene.sh("all", "md5sum /v[0-9]*/f"), sums);
    assert_eq!(scene.run("get pods --field-selector=spec.nodeName=node1 -o name").lines().count(), PODS + 1);
    scene.run("uncordon node2");
    scene.clear_moves();
    scene.await_no_transfer();
    scene.await_health();
}

#[test]
#[ignore = "wide"]
fn recover_knows_which_copy_is_current_after_etcd_is_lost_during_a_move_and_after_one() {
    let scene = Scene::alone("moves-lost");
    let claims = ["copying", "closed", "switched"];
    scene.put_all(claims.map(|claim| scene.claim_on("node2", claim, "32Mi", json!({}))));
    let ledgers = claims.map(|claim| scene.start_roaming_ledger(claim, "node2", linger_on_request));
    scene.carry_out("volumemove/switched", json!({"claimName": "switched", "pods": "Evict"}));
    scene.assert_goes_on_at(&ledgers[2], "switched", "node1");
    scene.put(scene.request("volumemove/copying", json!({"claimName": "copying"})));
    scene.await_phase("volumemove/copying", "Waiting", "Stop pod");
    scene.set_lingering(&ledgers[1], true);
    scene.put(scene.request("volumemove/closed", to_node("closed", "node1")));
    scene.await_phase("volumemove/closed", "Stopping", "waiting for pod closed-0 to stop");
    until("its record to be closed", || {
        Ok(scene.on_host(&format!("grep -l successor {}/volumes/*.json", scene.directory())).lines().count() == 2)
    });

    scene.lose_etcd(["node1", "node2"]);
    scene.set_lingering(&ledgers[1], false);
    install(&scene, &[]);
    scene.set_up();
    scene.await_answer("recover --dry-run", 0, &["for claim moves-lost/switched", "has replaced it"]);
    scene.command_says("recover --yes");
    scene.put_all(claims.map(|claim| scene.claim(claim, "32Mi", json!({}))));
    for (claim, node) in claims.into_iter().zip(["node2", "node2", "node1"]) {
        scene.assert_goes_on_at(&scene.start_roaming_ledger(claim, node, |_| {}), claim, node);
    }
    scene.erase_orphans_and_clear();
}

#[test]
#[ignore = "wide"]
fn recover_gives_a_claim_its_newer_volume_after_etcd_is_restored_and_undoes_a_move_whose_state_is_deleted() {
    let scene = Scene::alone("moves-restored");
    scene.put(scene.claim_on("node2", "data", "32Mi", json!({})));
    let ledger = scene.start_roaming_ledger("data", "node2", linger_on_request);
    scene.set_lingering(&ledger, true);
    scene.put(scene.request("volumemove/lost", to_node("data", "node1")));
    scene.await_phase("volumemove/lost", "Stopping", "waiting for pod data-0 to stop");
    scene.run("delete volumereplacements --all");
    scene.await_phase("volumemove/lost", "Failed", "mountwright recover");
    scene.set_lingering(&ledger, false);
    scene.await_answer("-n moves-restored doctor pvc/data", 1, &["has been taken from it", "recover"]);
    scene.command_says("recover --yes");
    scene.run("delete pod/data-0 volumemove/lost");
    scene.assert_goes_on_at(&ledger, "data", "node2");

    scene.run("scale statefulset data --replicas=0");
    until("the pod to stop", || Ok(scene.list("pods")?.is_empty()));
    scene.stop_control_plane().unwrap();
    scene.save_etcd().unwrap();
    scene.start_control_plane().unwrap();
    scene.carry_out("volumemove/forgotten", json!({"claimName": "data"}));
    scene.run("scale statefulset data --replicas=1");
    scene.assert_goes_on_at(&ledger, "data", "node1");
    scene.nodes().iter().for_each(|node| node.stop().unwrap());
    scene.stop_control_plane().unwrap();
    scene.restore_etcd().unwrap();
    scene.start_control_plane().unwrap();
    ["node1", "node2"].into_iter().for_each(|node| scene.node(node).start().unwrap());

    scene.await_answer("-n moves-restored doctor pvc/data", 1, &["has been replaced by", "recover"]);
    scene.await_answer("recover --yes", 0, &["its newer volume"]);
    scene.volume_of("data");
    scene.run("scale statefulset data --replicas=1");
    scene.assert_goes_on_at(&ledger, "data", "node1");
    scene.await_orphans(1);
    scene.erase_orphans_and_clear();
}

impl Scene {
    fn erase_orphans_and_clear(&self) {
        for orphan in self.operate_json("orphans")["orphans"].as_array().unwrap() {
            self.operate(&format!("orphans erase {} --yes", orphan["id"].as_str().unwrap()));
        }
        for volume in self.run("get pv -o name").lines() {
            self.run(&format!("patch {volume} -p {}", json!({"spec": {"persistentVolumeReclaimPolicy": "Delete"}})));
        }
        self.clear_moves();
        self.await_no_transfer();
        self.await_health();
    }
}
