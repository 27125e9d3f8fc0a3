//! The rules of NFS exports, as tables. The claim `a/c` has a volume on `n1`.

use api::{NFSShare, StorageNode};
use k8s_openapi::api::core::v1::{Node, PersistentVolume, PersistentVolumeClaim, Pod, Service};
use serde_json::{Value, json};

use super::*;
use crate::{
    budget::{EXPORT_BYTES, json_size},
    cluster::testing::{Fixture, OWN_NAMESPACE, bound_volume, merged, node, node_that_is_down, pending_claim, pod},
    config::Config,
    helpers::{HelperPods, pod::CLIENT},
};

struct Scene {
    fixture: Fixture<View>,
    plan: Plan,
}

impl Scene {
    fn new() -> Self {
        let mut fixture = Fixture::new(Config::default(), |wiring, cluster, config| {
            let helpers = Arc::new(HelperPods::new(wiring, OWN_NAMESPACE));
            View::new(wiring, cluster, config, helpers)
        });
        fixture.put::<PersistentVolume>(volume("a/c"));
        Self { fixture, plan: Plan::default() }
    }

    fn put<K: runtime::client::Object>(&mut self, object: Value) {
        self.fixture.put::<K>(object);
    }

    fn replan(&mut self) -> &Plan {
        self.plan = plan(&self.fixture.view, &self.plan, &BTreeMap::new());
        &self.plan
    }

    fn reason_of(&self, share: &str) -> &str {
        &self.plan.statuses[share].verdict.reason
    }

    /// Every Service gets an address, and every server on `n1` answers.
    fn start_servers(&mut self) {
        self.replan();
        for (name, wanted) in &self.plan.services {
            let spec = json!({"type": "ClusterIP", "clusterIP": "10.96.0.9", "selector": {CLIENT: wanted.export},
                "ports": [{"port": 2049, "targetPort": "nfs"}]});
            self.fixture.put::<Service>(json!({"metadata": {"namespace": OWN_NAMESPACE, "name": name}, "spec": spec}));
        }
        let answer = |export: &Export| json!({"name": export.spec.name, "answered": export.spec.digest()});
        let reports = Vec::from_iter(self.plan.exports.values().map(answer));
        self.put::<StorageNode>(storage_node("n1", json!({"exports": reports})));
        self.replan();
    }
}

fn volume(claim: &str) -> Value {
    bound_volume(claim, json!({"node": "n1", "pool": "p", "directory": "/p", "shared": "ext4"}))
}

fn storage_node(name: &str, status: Value) -> Value {
    json!({"metadata": {"name": name}, "spec": {}, "status": status})
}

fn share(key: &str, spec: Value) -> Value {
    let (namespace, name) = key.split_once('/').unwrap();
    let spec = merged(json!({"claimName": "c", "clients": ["10.0.0.0/8"]}), spec);
    json!({"metadata": {"namespace": namespace, "name": name, "uid": key}, "spec": spec})
}

fn networks(plan: &Plan) -> Vec<&str> {
    plan.exports.values().flat_map(|export| &export.spec.rules).map(|rule| rule.network.as_str()).collect()
}

fn mount_problem(plan: &Plan, node: &str, volume: &str) -> Option<String> {
    plan.mounts[&(node.into(), volume.into())].problem.as_ref().map(|problem| problem.reason.to_string())
}

#[test]
fn a_node_may_mount_only_once_the_server_has_answered_with_its_address() {
    let mut scene = Scene::new();
    assert!(scene.replan().exports.is_empty());
    scene.put::<Pod>(pod("a/pod", Some("n2"), &["c"]));
    scene.start_servers();
    assert_eq!(mount_problem(&scene.plan, "n2", "pvc-c").unwrap(), "Starting");
    scene.put::<StorageNode>(storage_node("n2", json!({"addresses": ["10.0.0.2", "0.0.0.0", "nonsense"]})));
    assert_eq!(networks(scene.replan()), ["10.0.0.2"]);
    assert_eq!(mount_problem(&scene.plan, "n2", "pvc-c").unwrap(), "Starting");
    scene.start_servers();
    assert_eq!(mount_problem(&scene.plan, "n2", "pvc-c"), None);
    scene.put::<Node>(node_that_is_down("n1"));
    assert_eq!(mount_problem(scene.replan(), "n2", "pvc-c").unwrap(), "NotServing");
}

#[test]
fn a_mount_keeps_its_server_its_addresses_and_its_service_address_through_accidents() {
    let mut scene = Scene::new();
    let mounted =
        |address| storage_node("n2", json!({"addresses": [address], "remotes": [{"name": mount_name("pvc-c")}]}));
    scene.put::<StorageNode>(mounted("10.0.0.2"));
    scene.start_servers();
    scene.put::<StorageNode>(mounted("10.0.0.3"));
    scene.fixture.remove::<Service>(&format!("{OWN_NAMESPACE}/{}", export_name("pvc-c", "/")));
    assert_eq!(networks(scene.replan()), ["10.0.0.2", "10.0.0.3"]);
    let address = |plan: &Plan| plan.services.values().next().and_then(|service| service.address.clone());
    assert_eq!(address(&scene.plan).unwrap(), "10.96.0.9");

    scene.put::<Node>(node_that_is_down("n2"));
    assert!(scene.replan().exports.is_empty());
    assert_eq!(address(&scene.plan).unwrap(), "10.96.0.9");
    scene.put::<StorageNode>(storage_node("n2", json!({})));
    assert!(scene.replan().services.is_empty());
}

#[test]
fn a_share_says_why_it_is_not_served() {
    let other = |changes| merged(volume("a/other"), json!({"spec": changes}));
    for (volume, spec, reason) in [
        (other(json!({})), json!({}), "Serving"),
        (other(json!({})), json!({"clients": ["10.0.0.1/8"]}), "Invalid"),
        (other(json!({})), json!({"path": "/a/../b"}), "Invalid"),
        (other(json!({})), json!({"claimName": "none"}), "ClaimMissing"),
        (other(json!({})), json!({"claimName": "pending"}), "ClaimPending"),
        (other(json!({"volumeMode": "Block"})), json!({"claimName": "other"}), "Unshareable"),
        (other(json!({"csi": null, "hostPath": {"path": "/"}})), json!({"claimName": "other"}), "Unshareable"),
        (other(json!({"csi": {"driver": "other"}})), json!({"claimName": "other"}), "NotMounted"),
        (other(json!({})), json!({"service": {"type": "LoadBalancer"}}), "Starting"),
    ] {
        let mut scene = Scene::new();
        scene.put::<PersistentVolume>(volume);
        scene.put::<PersistentVolumeClaim>(pending_claim("a/pending", "1Gi"));
        scene.put::<NFSShare>(share("a/s", spec.clone()));
        scene.start_servers();
        assert_eq!(scene.reason_of("a/s"), reason, "{spec}");
    }
}

#[test]
fn a_share_reaches_only_its_own_namespaces_claims() {
    let mut scene = Scene::new();
    scene.put::<NFSShare>(share("b/s", json!({})));
    scene.put::<NFSShare>(share("unknown/s", json!({})));
    assert!(scene.replan().exports.is_empty());
    assert_eq!([scene.reason_of("b/s"), scene.reason_of("unknown/s")], ["ClaimMissing", "Forbidden"]);
}

#[test]
fn another_drivers_volume_is_served_where_a_pod_runs_and_moves_only_when_it_must() {
    let mut scene = Scene::new();
    scene.put::<PersistentVolume>(merged(volume("a/c"), json!({"spec": {"csi": {"driver": "other"}}})));
    scene.put::<NFSShare>(share("a/s", json!({})));
    let served = |plan: &Plan| {
        Vec::from_iter(plan.exports.values().map(|export| format!("{} {:?}", export.node, export.spec.pods)))
    };
    scene.put::<Pod>(pod("a/first", Some("n2"), &["c"]));
    scene.replan();
    scene.put::<Pod>(pod("a/second", Some("n1"), &["c"]));
    assert_eq!(served(scene.replan()), [r#"n2 ["first"]"#]);
    scene.fixture.remove::<Pod>("a/first");
    assert_eq!(served(scene.replan()), [r#"n1 ["second"]"#]);
    scene.fixture.remove::<Pod>("a/second");
    assert_eq!((scene.replan().exports.len(), scene.plan.services.len()), (0, 1));
}

#[test]
fn a_volume_is_shared_under_four_paths_at_most() {
    let mut scene = Scene::new();
    for (number, path) in ["/a", "/b", "/c", "/d", "/e", "/a"].into_iter().enumerate() {
        scene.put::<NFSShare>(share(&format!("a/s{number}"), json!({"path": path})));
    }
    scene.start_servers();
    assert_eq!(
        [scene.reason_of("a/s3"), scene.reason_of("a/s4"), scene.reason_of("a/s5")],
        ["Serving", "TooManyPaths", "Serving"]
    );
}

#[test]
fn a_namespace_with_too_many_shares_or_rules_is_refused_and_another_is_served() {
    for (shares, clients_each) in [(300, 1), (100, 256)] {
        let mut scene = Scene::new();
        for number in 0..shares {
            let clients =
                Vec::from_iter((0..clients_each).map(|host| format!("10.{}.{}.{host}", number / 256, number % 256)));
            scene.put::<NFSShare>(share(&format!("a/s{number:03}"), json!({"clients": clients})));
        }
        scene.start_servers();
        scene.put::<PersistentVolume>(volume("b/d"));
        scene.put::<NFSShare>(share("b/s", json!({"claimName": "d"})));
        scene.start_servers();
        let last = format!("a/s{:03}", shares - 1);
        assert_eq!(
            [scene.reason_of("a/s000"), scene.reason_of(&last), scene.reason_of("b/s")],
            ["Serving", "LimitExceeded", "Serving"]
        );
        assert!(scene.plan.services.len() <= 257);
        assert!(
            scene.plan.exports.values().map(|export| json_size(&export.spec)).sum::<usize>() < EXPORT_BYTES * 2 / 3
        );
    }
}

fn hosts(network: usize, count: usize) -> Vec<String> {
    (0..count).map(|host| format!("10.0.{network}.{host}")).collect()
}

#[test]
fn copies_of_a_share_take_nothing_from_other_namespaces() {
    let mut scene = Scene::new();
    for number in 0..20 {
        scene.put::<NFSShare>(share(&format!("a/s{number}"), json!({"clients": hosts(0, 256)})));
        scene.start_servers();
    }
    scene.put::<PersistentVolume>(volume("b/d"));
    scene.put::<NFSShare>(share("b/s", json!({"claimName": "d"})));
    scene.start_servers();
    assert_eq!([scene.reason_of("a/s19"), scene.reason_of("b/s")], ["Serving"; 2]);
    assert_eq!(networks(&scene.plan).len(), 257);
}

#[test]
fn an_edit_of_a_share_in_a_namespace_at_its_limits_keeps_the_server_and_the_service() {
    let mut scene = Scene::new();
    scene.put::<NFSShare>(share("a/edited", json!({"clients": hosts(9, 2)})));
    for number in 0..4 {
        scene.put::<NFSShare>(share(&format!("a/s{number}"), json!({"clients": hosts(number, 256)})));
    }
    scene.start_servers();
    scene.put::<PersistentVolume>(volume("b/d"));
    scene.put::<NFSShare>(share("b/s", json!({"claimName": "d", "clients": hosts(0, 256)})));
    scene.start_servers();
    scene.put::<Node>(merged(node("n1"), json!({"status": {"allocatable": {"pods": "1"}}})));

    // Each row edits what the one before has left.
    for (spec, reason, rules) in [
        (json!({"clients": hosts(9, 2), "readOnly": true}), "Serving", 2),
        (json!({"clients": hosts(9, 3), "readOnly": true}), "LimitExceeded", 2),
        (json!({"clients": hosts(9, 1), "readOnly": true}), "Serving", 1),
    ] {
        scene.put::<NFSShare>(share("a/edited", spec.clone()));
        scene.start_servers();
        let edited = networks(&scene.plan).into_iter().filter(|network| network.starts_with("10.0.9."));
        assert_eq!((scene.reason_of("a/edited"), edited.count()), (reason, rules), "{spec}");
        assert_eq!((scene.plan.exports.len(), scene.plan.services.len()), (2, 6), "{spec}");
    }
}

#[test]
fn a_namespace_gets_a_third_of_a_nodes_pods_for_servers_and_keeps_those_that_it_has() {
    let mut scene = Scene::new();
    let with_max_pods = |count: &str| merged(node("n1"), json!({"status": {"allocatable": {"pods": count}}}));
    scene.put::<Node>(with_max_pods("12"));
    let claims = ["c", "d", "e", "f", "g"];
    for claim in claims {
        scene.put::<PersistentVolume>(volume(&format!("a/{claim}")));
    }
    scene.put::<Pod>(pod("a/pod", Some("n2"), &claims));
    scene.replan();
    scene.put::<PersistentVolume>(volume("b/z"));
    scene.put::<Pod>(pod("b/other", Some("n2"), &["z"]));
    assert_eq!((scene.replan().exports.len(), scene.plan.services.len()), (5, 5));
    assert_eq!(mount_problem(&scene.plan, "n2", "pvc-g").unwrap(), "LimitExceeded");
    assert_eq!(Vec::from_iter(scene.plan.refused_claims.iter().flat_map(|(claim, _)| &claim.name)), ["g"]);

    scene.put::<Node>(with_max_pods("2"));
    assert_eq!(scene.replan().exports.len(), 5);
}

#[test]
fn a_narrow_rule_comes_before_a_wide_one() {
    let rule = |(network, read_only): (&str, bool)| AccessRule {
        network: network.into(),
        read_only,
        root_squash: true,
        privileged_port: false,
    };
    let given = [("10.0.0.0/8", false), ("10.1.0.0/16", true), ("10.1.0.1", true), ("10.1.0.1", false)];
    let mut rules = given.map(rule).to_vec();
    order_rules(&mut rules);
    assert_eq!(rules, [given[3], given[2], given[1], given[0]].map(rule));
}
