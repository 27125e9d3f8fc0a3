//! Which node a volume goes to, and how much a node takes.

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use crate::common::{Scene, eventually};

/// Makes the scheduler choose node1 whenever it believes that it can.
fn preferring_node1() -> Value {
    let node1 = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["node1"]}]});
    json!({"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": node1}]}}})
}

fn images(scene: &Scene, node: &str) -> usize {
    scene.files(node).unwrap().iter().filter(|file| !file.contains(".json")).count()
}

#[test]
fn a_burst_fills_one_node_exactly_and_spills_to_the_other() {
    let scene = Scene::shared("burst");
    scene.limit(["100Mi", "1Gi"]);
    let names: Vec<_> = (0..12).map(|n| format!("c{n}")).collect();
    // Every claim is sent to node1 at once, as by a scheduler that saw the same capacity for all.
    scene.put_all(names.iter().map(|name| scene.claim_on("node1", name, "20Mi", json!({}))));
    scene.put_all(names.iter().map(|name| scene.pod(name, &[name], preferring_node1())));
    eventually("every claim to be bound", || {
        assert!(images(&scene, "node1") <= 5, "node1 is overcommitted");
        ensure!(scene.list("pvc")?.iter().all(|claim| claim["status"]["phase"] == "Bound"), "{:#?}", scene.events()?);
        Ok(())
    });
    names.iter().for_each(|name| scene.await_pod(name));
    assert_eq!([images(&scene, "node1"), images(&scene, "node2")], [5, 7]);
    scene.clear();
}

#[test]
fn a_pod_leaves_a_node_where_its_claims_fit_only_one_at_a_time() {
    let scene = Scene::shared("together");
    scene.limit(["100Mi", "0"]);
    scene.put_all([scene.claim("a", "60Mi", json!({})), scene.claim("b", "60Mi", json!({}))]);
    scene.put(scene.pod("app", &["a", "b"], preferring_node1()));
    scene.await_warning("a", &["node1", "together"]);
    assert_eq!(images(&scene, "node1"), 0);

    scene.limit(["100Mi", "200Mi"]);
    scene.await_pod("app");
    assert_eq!([images(&scene, "node1"), images(&scene, "node2")], [0, 2]);
    scene.clear();
}

#[test]
fn a_claim_moves_on_when_the_disk_has_less_room_than_was_published() {
    let scene = Scene::alone("stale-room");
    let node = scene.node("node1");
    let filler = "/var/lib/filler";
    scene.pool(json!({"nodes": [{"file": {"path": scene.directory(), "reserve": "3Gi"}}]}));
    // The agent must not notice before the order reaches it.
    scene.signal("agent", "STOP");
    node.run(&["fallocate", "-l", "2G", filler]).unwrap();
    scene.put(scene.claim_on("node1", "data", "1Gi", json!({})));
    eventually("the order", || {
        scene.list("localvolumes")?.iter().find(|local| local["spec"]["pool"] == scene.name).map(drop).context("none")
    });
    scene.signal("agent", "CONT");
    scene.await_warning("data", &["node1", "has room for"]);
    scene.start(&scene.pod("app", &["data"], preferring_node1()));
    node.run(&["rm", filler]).unwrap();
    assert_eq!([images(&scene, "node1"), images(&scene, "node2")], [0, 1]);
    scene.clear();
}

#[test]
fn a_pods_claims_move_on_together_when_one_fails_on_the_disk() {
    let scene = Scene::shared("sibling");
    scene.pool(json!({"nodes": [{"file": {"path": scene.directory(), "limit": "1Gi"}}]}));
    scene.class("sibling-other", json!({"parameters": {"pool": "default"}}));
    // The pool can be measured, so it looks sound, but nothing can be made in it.
    let node = scene.node("node1");
    let volumes = format!("{}/volumes", scene.directory());
    node.run(&["chattr", "+i", &volumes]).unwrap();
    scene.put_all([
        scene.claim("fails", "16Mi", json!({})),
        scene.claim("works", "500Mi", json!({"storageClassName": "sibling-other"})),
    ]);
    // Or the scheduler would not try node1: a class is new, and another test may just have filled the disk.
    eventually("room on node1 in both classes", || {
        let offers = scene.list("-n mountwright csistoragecapacities -l mountwright.dev/node=node1")?;
        let is_large =
            |size: &str| size.strip_suffix("Mi").map_or(size.ends_with("Gi"), |mib| mib.parse().unwrap_or(0) >= 1000);
        let has_room = |class: &&str| {
            offers.iter().any(|offer| {
                offer["storageClassName"] == *class && offer["maximumVolumeSize"].as_str().is_some_and(is_large)
            })
        };
        ensure!(["sibling", "sibling-other"].iter().all(has_room), "{offers:#?}");
        Ok(())
    });
    scene.start(&scene.pod("app", &["fails", "works"], preferring_node1()));
    scene.await_warning("fails", &["node1", "Operation not permitted"]);
    assert_eq!(scene.run("get pod app -o jsonpath={.spec.nodeName}"), "node2");
    node.run(&["chattr", "-i", &volumes]).unwrap();
    scene.clear();
}

#[test]
fn a_node_offers_room_while_its_agent_is_slow_but_not_when_that_cannot_start() {
    let scene = Scene::alone("no-agent");
    let offers = || scene.list("-n mountwright csistoragecapacities -l mountwright.dev/node=node1");
    let own = || Ok(offers()?.into_iter().find(|offer| offer["storageClassName"] == scene.name));
    let offer = lab::wait_for("an offer", own).unwrap();
    let node = scene.node("node1");
    let home = "/var/lib/kubelet/plugins/csi.mountwright.dev";
    let agent = scene.process(&node, "agent").unwrap();

    // An agent that is merely slow to answer an edit keeps its offers.
    node.run(&["kill", "-STOP", &agent]).unwrap();
    scene.run(
        r#"patch storagepool no-agent --type=json -p [{"op":"add","path":"/spec/nodes/0/file/limit","value":"64Mi"}]"#,
    );
    eventually("the report to be missed", || {
        let message = scene.pool_message()?;
        ensure!(message.contains("node1: its agent has not reported"), "{message}");
        Ok(())
    });
    node.run(&["kill", "-CONT", &agent]).unwrap();
    let edited = lab::wait_for("the new offer", || Ok(own()?.filter(|offer| offer["capacity"] == "64Mi"))).unwrap();
    assert_eq!(edited["metadata"]["uid"], offer["metadata"]["uid"]);

    // A crash that kubelet cannot mend: the agent's next start finds its directory taken.
    node.run(&["sh", "-ec", &format!("mv {home} {home}.away; touch {home}; kill -KILL {agent}")]).unwrap();
    eventually("the pool to say so", || {
        let message = scene.pool_message()?;
        ensure!(message.contains("node1: its agent is not running") && offers()?.is_empty(), "{message}");
        Ok(())
    });
    node.run(&["sh", "-ec", &format!("rm {home}; mv {home}.away {home}")]).unwrap();
    scene.restart_mountwright();
}

#[test]
fn immediate_binding_picks_an_allowed_node_and_follows_pool_edits() {
    let scene = Scene::shared("immediate");
    scene.limit(["50Mi", "100Mi"]);
    let node1 = json!([{"matchLabelExpressions": [{"key": "kubernetes.io/hostname", "values": ["node1"]}]}]);
    scene.class("immediate-any", json!({"volumeBindingMode": "Immediate"}));
    scene.class("immediate-node1", json!({"volumeBindingMode": "Immediate", "allowedTopologies": node1}));
    scene.put(scene.claim("roomiest", "40Mi", json!({"storageClassName": "immediate-any"})));
    scene.volume_of("roomiest");
    assert_eq!([images(&scene, "node1"), images(&scene, "node2")], [0, 1]);

    scene.put(scene.claim("pinned", "60Mi", json!({"storageClassName": "immediate-node1"})));
    scene.await_warning("pinned", &["no node has room", "node1", "50Mi"]);
    scene.limit(["60Mi", "100Mi"]);
    scene.start(&scene.pod("app", &["pinned"], json!({})));
    assert_eq!([images(&scene, "node1"), images(&scene, "node2")], [1, 1]);
    eventually("the pool's figures", || {
        let status = scene.object("storagepool/immediate")?["status"].take();
        ensure!(status["capacity"] == "160Mi" && status["available"] == "60Mi" && status["volumes"] == 2, "{status}");
        Ok(())
    });
    scene.clear();
}

#[test]
fn a_full_pool_stays_clear_of_kubelets_eviction_threshold() {
    let scene = Scene::alone("reserve");
    let disk = || {
        let figures = scene.node("node1").run(&["stat", "-fc", "%a %b %S", "/var/lib"]).unwrap();
        <[u64; 3]>::try_from(figures.split_whitespace().map(|figure| figure.parse().unwrap()).collect::<Vec<_>>())
            .unwrap()
    };
    let [available, total, block] = disk();
    let room = ((available - total / 5) * block) >> 20;
    scene.put(scene.claim_on("node1", "too-much", &format!("{}Mi", room + 200), json!({})));
    scene.await_warning("too-much", &["node1 cannot take the volume"]);

    scene.put(scene.claim("data", &format!("{}Mi", room - 100), json!({})));
    scene.start(&scene.pod("app", &["data"], json!({"nodeSelector": {"kubernetes.io/hostname": "node1"}})));
    scene.sh("app", "dd if=/dev/zero of=/data/f bs=1M count=300 conv=fsync");
    let [available, ..] = disk();
    assert!((19..=22).contains(&(100 * available / total)), "{available} of {total} blocks are free");
    let config = scene.kubectl(&["get", "--raw", "/api/v1/nodes/node1/proxy/configz"]).unwrap();
    assert!(config.contains(r#""imagefs.available":"15%""#), "{config}");

    scene.clear();
}
