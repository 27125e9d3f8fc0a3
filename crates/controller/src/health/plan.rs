//! What is wrong with a claim's volume, and when to say so. These are pure functions.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use api::{
    NodeName, Problem,
    node_remotes::reason,
    persistent_volume::{Claim, UNHEALTHY},
    volume_usage::NEARLY_FULL,
};
use tokio::time::Instant;

use super::view::View;
use crate::cluster::{AnyVolume, Outage};

/// A dead mount is normally replaced well within this, and a fault that is gone for less has not ended.
const SETTLE: Duration = Duration::from_secs(5);
const NODE_DOWN: &str = "NodeDown";

#[derive(Debug, Default)]
pub(super) struct Findings {
    unhealthy: Option<Problem>,
    nearly_full: Option<Problem>,
    pub(super) restarted: Option<Problem>,
}

impl Findings {
    /// Each with the type of its condition.
    pub(super) fn conditions(&self) -> [(&'static str, &Option<Problem>); 2] {
        [(UNHEALTHY, &self.unhealthy), (NEARLY_FULL, &self.nearly_full)]
    }
}

/// `None` unless the claim is bound.
pub(super) fn examine(view: &View, key: &str) -> Option<(Claim, Findings)> {
    let volume = view.cluster.volumes_by_claim.get(&key.into()).pop()?;
    let pods = view.cluster.pods_by_claim.get(&key.into());
    let nodes: BTreeSet<NodeName> = pods.iter().map(|pod| pod.node.clone()).collect();
    // A volume of local-lvm-provisioner goes by the name of its PersistentVolume.
    let troubled = view.troubled.get(volume.local.as_ref().map_or(&volume.name, |local| &local.id));
    let mut findings = Findings {
        unhealthy: node_outage(view, &volume).filter(|_| !nodes.is_empty()),
        nearly_full: troubled.as_ref().and_then(|troubled| troubled.nearly_full.clone()),
        restarted: None,
    };
    findings.unhealthy = findings.unhealthy.or_else(|| troubled?.fault.clone());
    // The last report of a node that is down would never change.
    for node in nodes.iter().filter(|node| !is_away(view, node)) {
        examine_mounts(view, node, &volume, &mut findings);
    }
    let is_ours = volume.driver.as_deref() == Some(api::names::DRIVER);
    // Kubernetes deletes such a pod after some minutes, but cannot finish that.
    let stranded = pods.iter().find(|pod| is_ours && !pod.identity.terminating && is_away(view, &pod.node));
    findings.unhealthy = findings.unhealthy.or_else(|| {
        let pod = stranded?;
        let cause = format!("pod {} has it on node {}, which is down or cut off", pod.identity.name, pod.node);
        Some(Problem::new(NODE_DOWN, cause).with_cure("bring the node back, or delete that pod"))
    });
    Some((volume.claim.clone()?, findings))
}

fn is_away(view: &View, node: &NodeName) -> bool {
    view.is_silent(node) || matches!(view.cluster.outage(node), Some(Outage::Down | Outage::Departed))
}

fn node_outage(view: &View, volume: &AnyVolume) -> Option<Problem> {
    let node = &volume.local.as_ref().filter(|local| is_away(view, &local.node))?.node;
    let cure = format!("bring the node back or, if it is gone for good, run `kubectl mountwright node forget {node}`");
    Some(Problem::new(NODE_DOWN, format!("the volume is on node {node}, which is down or cut off")).with_cure(cure))
}

fn examine_mounts(view: &View, name: &NodeName, volume: &AnyVolume, findings: &mut Findings) {
    let Some(node) = view.cluster.storage_nodes.get(name.as_str()) else { return };
    for grant in node.spec.remotes.iter().filter(|grant| grant.users.iter().any(|user| user.volume == volume.name)) {
        let place = format!("{} on node {name}", grant.title());
        if let Some(fault) = node.fault_for(grant, Some(&volume.name)) {
            findings.unhealthy.get_or_insert(fault.context(&place));
        }
        if node.report_on_client(&grant.name).is_some_and(|report| report.just_repaired) {
            let cause = "its mount died and has been replaced, so the files that pods had open there fail";
            let cure = "have those programs open their files again; each pod's MountRepaired Event names them";
            findings.restarted.get_or_insert(Problem::new("ClientRestarted", cause).with_cure(cure).context(&place));
        }
    }
}

/// A change of a claim's health that is not believed yet.
pub(super) struct Settling {
    is_unhealthy: bool,
    since: Instant,
}

/// Returns how long to wait before the findings are shown. Most faults are shown at once.
pub(super) fn settle(
    all: &mut HashMap<String, Settling>,
    key: &str,
    findings: &Findings,
    is_shown: bool,
    now: Instant,
) -> Option<Duration> {
    let is_doubtful = match &findings.unhealthy {
        Some(fault) => !is_shown && fault.reason == reason::DEAD,
        None => is_shown,
    };
    let is_unhealthy = findings.unhealthy.is_some();
    let earlier = all.remove(key).filter(|earlier| earlier.is_unhealthy == is_unhealthy);
    if !is_doubtful {
        return None;
    }
    let since = earlier.map_or(now, |earlier| earlier.since);
    all.insert(key.into(), Settling { is_unhealthy, since });
    SETTLE.checked_sub(now - since).filter(|left| !left.is_zero())
}

#[cfg(test)]
mod tests {
    use api::{LocalVolume, StorageNode};
    use k8s_openapi::api::core::v1::{Node, PersistentVolume, Pod};
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        cluster::testing::{Fixture, bound_volume, conditions, merged, node_that_is_down, pod},
        config::Config,
    };

    fn scene(attributes: Value) -> Fixture<View> {
        let mut scene = Fixture::new(Config::default(), View::new);
        scene.put::<PersistentVolume>(bound_volume("a/c", attributes));
        scene.put::<Pod>(pod("a/p", Some("n1"), &["c"]));
        scene
    }

    fn fault(scene: &Fixture<View>) -> String {
        examine(&scene.view, "a/c").unwrap().1.unhealthy.map(|fault| fault.reason.into()).unwrap_or_default()
    }

    #[test]
    fn a_local_claim_shows_its_volumes_fault_and_the_outage_of_its_node() {
        let mut scene = scene(json!({"node": "n1", "pool": "p", "directory": "/p"}));
        assert_eq!(fault(&scene), "");
        let spec = json!({"state": "Committed", "node": "n1", "pool": "p", "location": {"directory": "/p"}, "size": "1Gi",
            "filesystem": "ext4", "claim": {"namespace": "a", "name": "c", "uid": "c"}});
        let status = json!({"conditions": conditions("Missing", "it is gone")});
        scene.put::<LocalVolume>(
            json!({"metadata": {"name": "pvc-c", "generation": 2}, "spec": spec, "status": status}),
        );
        assert_eq!(fault(&scene), "Missing");
        scene.put::<Node>(node_that_is_down("n1"));
        assert_eq!(fault(&scene), "NodeDown");
        scene.remove::<Pod>("a/p");
        assert_eq!(fault(&scene), "Missing");
    }

    #[test]
    fn a_remote_claim_shows_only_what_its_own_pods_feel() {
        let problem = |reason: &str| json!({"problem": "it is so", "reason": reason});
        let serving = |more| merged(json!({"serving": true, "inUse": true}), more);
        for (case, grant, report, expected) in [
            ("it works", json!({}), serving(json!({})), ""),
            ("it starts", json!({}), json!({}), ""),
            ("our NFS server starts", problem("Starting"), json!({}), ""),
            ("a wrong key", json!({}), serving(problem("KeyRefused")), "KeyRefused"),
            ("no helper", problem("HelperNotRunning"), json!({}), "HelperNotRunning"),
            ("no new helper, but the old one serves", problem("HelperNotRunning"), serving(json!({})), ""),
            ("dead", json!({}), json!({"inUse": true}), "MountDead"),
            ("another claim's client", json!({"users": []}), serving(problem("KeyRefused")), ""),
        ] {
            let mut scene = scene(json!({"filesystem": "f"}));
            let grant =
                merged(json!({"name": "x", "filesystem": "f", "users": [{"pod": "p", "volume": "pvc-c"}]}), grant);
            let status = json!({"remotes": [merged(json!({"name": "x"}), report)]});
            scene.put::<StorageNode>(
                json!({"metadata": {"name": "n1"}, "spec": {"remotes": [grant]}, "status": status}),
            );
            assert_eq!(fault(&scene), expected, "{case}");
            scene.put::<Node>(node_that_is_down("n1"));
            assert_eq!(fault(&scene), "NodeDown", "{case}");
        }
    }

    #[test]
    fn a_repair_that_fails_shows_only_on_the_claims_of_its_pod() {
        for (pod, expected) in [("p", "MountRepairFailed"), ("another", "")] {
            let mut scene = scene(json!({"filesystem": "f"}));
            let users = json!([{"pod": "p", "volume": "pvc-c"}, {"pod": "another", "volume": "pvc-d"}]);
            let failing = json!({"of": "RemoteFilesystem f", "problem": "it is a link", "pods": [pod]});
            scene.put::<StorageNode>(json!({"metadata": {"name": "n1"}, "spec": {"remotes": [{"name": "x", "filesystem": "f", "users": users}]},
                "status": {"remotes": [{"name": "x", "serving": true}], "repairs": {"failing": [failing]}}}));
            assert_eq!(fault(&scene), expected);
        }
    }

    #[test]
    fn a_dead_mount_and_a_recovery_must_last_and_any_other_fault_shows_at_once() {
        let start = Instant::now();
        let mut all = HashMap::new();
        for (second, reason, is_shown, expected) in [
            (0, Some("KeyRefused"), false, None),
            (1, None, true, Some(5)),
            (2, Some("KeyRefused"), true, None),
            (3, None, true, Some(5)),
            (8, None, true, None),
            (9, Some("MountDead"), false, Some(5)),
            (10, None, false, None),
            (20, Some("MountDead"), false, Some(5)),
            (25, Some("MountDead"), false, None),
        ] {
            let findings = Findings { unhealthy: reason.map(|reason| Problem::new(reason, "")), ..Default::default() };
            let wait = settle(&mut all, "a/c", &findings, is_shown, start + Duration::from_secs(second));
            assert_eq!(wait.map(|wait| wait.as_secs()), expected, "at {second}");
        }
    }
}
