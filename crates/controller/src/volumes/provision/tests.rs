//! The rules of provisioning and placement, as tables.

use api::{
    LocalVolume, StorageNode, StoragePool,
    names::digest,
    orphan::{RECOVERED, START_EMPTY},
};
use k8s_openapi::api::{
    core::v1::{Node, PersistentVolume, PersistentVolumeClaim, Pod},
    storage::v1::StorageClass,
};
use serde_json::{Value, json};

use crate::{
    cluster::testing::{conditions, merged, node, node_that_is_down, pending_claim, pod},
    volumes::{
        capacity::tests::offered,
        plan::Action,
        testing::{START, Scene, claim_on, class, local, pending, pool, pv, storage_node, with_report},
    },
};

type Change = fn(&mut Scene);

const SENT_BACK: &str = "warn c ProvisioningFailed, unselect";
const RELOCATED: &str = "abandon, warn c ProvisioningFailed, unselect";

/// The scheduler has chosen `n1` for the claim `c` of 100Mi.
fn scheduled() -> Scene {
    let mut scene = Scene::new();
    scene.put::<PersistentVolumeClaim>(claim_on("n1", "a/c", "100Mi"));
    scene
}

/// The claim `c` of 100Mi binds immediately, so we choose its node. `n2` has more space than `n1`.
fn immediate() -> Scene {
    let mut scene = Scene::new();
    scene.put::<StorageClass>(merged(class(), json!({"volumeBindingMode": "Immediate"})));
    scene.put::<StorageNode>(storage_node("n2", "2000Mi"));
    scene.put::<PersistentVolumeClaim>(pending_claim("a/c", "100Mi"));
    scene
}

/// One pod has the claims `c` and `d`, and the scheduler has chosen `n1` for both.
fn siblings(size: &str) -> Scene {
    let mut scene = Scene::new();
    scene.put::<Pod>(pod("a/pod", None, &["c", "d"]));
    for key in ["a/c", "a/d"] {
        scene.put::<PersistentVolumeClaim>(claim_on("n1", key, size));
    }
    scene
}

fn provisioning(claim: &str, reason: Option<&str>) -> Value {
    pending(local(claim, "Provisioning", reason))
}

fn unreported(name: &str) -> Value {
    merged(with_report(name, json!({"digest": null})), json!({"metadata": {"generation": 2}}))
}

#[test]
fn a_scheduled_claim_is_made_on_its_node_or_sent_back_with_the_cause() {
    assert_eq!(scheduled().plan("c"), "create 100Mi on n1");
    let cases: [(Change, &str); 5] = [
        (
            |scene| scene.put::<StorageNode>(storage_node("n1", "99Mi")),
            "pool p has 99Mi free there, and 100Mi is needed",
        ),
        (|scene| scene.put::<Node>(node_that_is_down("n1")), "node n1 cannot take the volume: it is not Ready"),
        (|scene| scene.remove::<Node>("n1"), "it is not in the cluster"),
        (
            |scene| {
                scene.put::<StorageNode>(with_report("n1", json!({"problem": "no disk; mount it", "cure": "mount it"})))
            },
            "pool p does not work there: no disk; mount it",
        ),
        (
            |scene| scene.put::<StoragePool>(merged(pool(), json!({"spec": {"nodes": [{"nodeNames": ["n1"]}]}}))),
            "pool p has no storage there",
        ),
    ];
    for (change, words) in cases {
        let mut scene = scheduled();
        change(&mut scene);
        assert_eq!(scene.plan("c"), SENT_BACK, "{words}");
        scene.assert_warned(words);
    }
}

#[test]
fn a_claim_of_another_provisioner_or_of_a_remote_filesystem_is_left_alone() {
    for changes in [json!({"provisioner": "other"}), json!({"parameters": {"pool": null, "filesystem": "f"}})] {
        let mut scene = scheduled();
        scene.put::<StorageClass>(merged(class(), changes));
        assert_eq!(scene.plan("c"), "");
    }
}

#[test]
fn a_change_to_another_part_of_the_storage_node_or_to_another_pool_holds_no_claim_up() {
    let mut scene = scheduled();
    let new_mount = json!({"metadata": {"generation": 2}, "spec": {"remotes": [{"name": "r", "filesystem": "f"}]}});
    scene.put::<StorageNode>(merged(storage_node("n1", "1000Mi"), new_mount));
    scene.put::<StoragePool>(json!({"metadata": {"name": "new"}, "spec": {"nodes": [{"file": {"path": "/new"}}]}}));
    assert_eq!(scene.plan("c"), "create 100Mi on n1");
}

#[test]
fn a_late_report_is_waited_for_in_silence_for_30_s() {
    for (mut scene, overdue) in [(scheduled(), SENT_BACK), (immediate(), "warn c ProvisioningFailed")] {
        for name in ["n1", "n2"] {
            scene.put::<StorageNode>(unreported(name));
        }
        assert_eq!(scene.plan("c"), "");
        assert_eq!(scene.after(29).plan("c"), "");
        assert_eq!(scene.after(1).plan("c"), overdue);
        scene.assert_warned("its agent has not reported yet");
    }
}

#[test]
fn a_stopped_agent_is_named_at_once_and_waited_for_for_30_s() {
    let mut scene = scheduled();
    let stopped = json!({"status": {"conditions": conditions("Stopped", "")}});
    scene.put::<StorageNode>(merged(storage_node("n1", "1000Mi"), stopped));
    assert_eq!(scene.plan("c"), "warn c ProvisioningFailed");
    scene.assert_warned("waiting for node n1: its agent is not running; check the agent's pod");
    assert_eq!(scene.after(30).plan("c"), SENT_BACK);
}

#[test]
fn space_is_promised_only_once() {
    let mut scene = Scene::new();
    for key in ["a/d", "b/c"] {
        scene.put::<PersistentVolumeClaim>(claim_on("n1", key, "600Mi"));
    }
    assert_eq!(scene.plan("d"), "create 600Mi on n1");
    assert_eq!(scene.plan("d"), "create 600Mi on n1");
    assert_eq!(scene.plan("c"), SENT_BACK);
    scene.remove::<PersistentVolumeClaim>("a/d");
    assert_eq!(scene.plan("d"), "");
    assert_eq!(scene.plan("c"), "create 600Mi on n1");
}

#[test]
fn an_immediate_claim_goes_to_the_usable_node_with_most_space() {
    let with_n2 = |changes: Value| {
        let mut scene = immediate();
        scene.put::<Node>(merged(node("n2"), changes));
        scene.plan("c")
    };
    assert_eq!(with_n2(json!({})), "create 100Mi on n2");
    for changes in [
        json!({"spec": {"unschedulable": true}}),
        json!({"spec": {"taints": [{"key": "k", "effect": "NoSchedule"}]}}),
        json!({"metadata": {"labels": null}}),
        node_that_is_down("n2"),
    ] {
        assert_eq!(with_n2(changes.clone()), "create 100Mi on n1", "{changes}");
    }
    let mut scene = immediate();
    let on_n1 = json!([{"matchLabelExpressions": [{"key": api::names::NODE_LABEL, "values": ["n1"]}]}]);
    scene.put::<StorageClass>(merged(class(), json!({"volumeBindingMode": "Immediate", "allowedTopologies": on_n1})));
    assert_eq!(scene.plan("c"), "create 100Mi on n1");
}

#[test]
fn a_claim_that_fits_nowhere_hears_of_the_nearest_node() {
    let mut scene = Scene::new();
    scene.put::<StorageNode>(storage_node("n2", "2000Mi"));
    scene.put::<PersistentVolumeClaim>(pending_claim("a/c", "100Mi"));
    assert_eq!(scene.plan("c"), "");
    scene.put::<PersistentVolumeClaim>(pending_claim("a/c", "3Gi"));
    assert_eq!(scene.plan("c"), "warn c ProvisioningFailed");
    scene.assert_warned("no node has room for a volume of 3Gi. The one with most room is n2");
    scene.put::<StoragePool>(merged(pool(), json!({"spec": {"nodes": [{}]}})));
    scene.plan("c");
    scene.assert_warned("has storage in pool p; check the pool's spec.nodes");
}

#[test]
fn an_immediate_claim_that_has_failed_pauses_and_then_tries_another_node() {
    let mut scene = immediate();
    scene.put::<StorageNode>(storage_node("n1", "9000Mi"));
    scene.put::<LocalVolume>(provisioning("c", Some("Failed")));
    assert_eq!(scene.plan("c"), "abandon, warn c ProvisioningFailed");
    scene.remove::<LocalVolume>("pvc-c");
    assert_eq!(scene.after(4).plan("c"), "");
    assert_eq!(scene.after(1).plan("c"), "create 100Mi on n2");
}

#[test]
fn a_failure_that_capacity_does_not_show_hides_the_node_for_20_s_if_another_has_space() {
    for (capacity_of_n2, largest_on_n1) in [("1000Mi", "99Mi"), ("50Mi", "900Mi")] {
        let mut scene = scheduled();
        scene.put::<StorageNode>(storage_node("n2", capacity_of_n2));
        scene.put::<LocalVolume>(provisioning("c", Some("Failed")));
        assert_eq!(scene.plan("c"), RELOCATED);
        scene.assert_warned("the agent's words");
        assert_eq!(offered(&mut scene, "n1"), largest_on_n1);
        assert_eq!(offered(scene.after(20), "n1"), "900Mi");
    }
}

#[test]
fn a_silent_agent_gets_two_minutes_a_node_that_is_down_30_s_and_zeroing_for_ever() {
    const WAITING: &str = "warn c ProvisioningFailed";
    for (reason, node, after_30_s, after_120_s) in [
        (None, node("n1"), WAITING, RELOCATED),
        (None, node_that_is_down("n1"), RELOCATED, RELOCATED),
        (Some("Working"), node("n1"), WAITING, WAITING),
    ] {
        let mut scene = scheduled();
        scene.put::<Node>(node);
        scene.put::<LocalVolume>(provisioning("c", reason));
        assert_eq!(scene.plan("c"), "");
        assert_eq!(scene.after(30).plan("c"), after_30_s);
        assert_eq!(scene.after(90).plan("c"), after_120_s);
    }
}

#[test]
fn a_short_outage_does_not_undo_hours_of_zeroing() {
    let mut scene = scheduled();
    scene.put::<LocalVolume>(provisioning("c", Some("Working")));
    scene.plan("c");
    scene.after(7200).put::<Node>(node_that_is_down("n1"));
    assert_eq!(scene.plan("c"), "");
}

#[test]
fn a_volume_that_its_claim_no_longer_wants_is_abandoned() {
    let mut scene = Scene::new();
    scene.put::<LocalVolume>(provisioning("c", Some("Available")));
    assert_eq!(scene.plan("c"), "abandon");
    scene.put::<PersistentVolumeClaim>(claim_on("n2", "a/c", "100Mi"));
    assert_eq!(scene.plan("c"), "abandon");
    scene.put::<PersistentVolumeClaim>(claim_on("n1", "a/c", "100Mi"));
    assert_eq!(scene.plan("c"), "commit");
}

#[test]
fn an_earlier_attempt_in_another_location_of_the_pool_is_taken_up() {
    let mut scene = scheduled();
    let entries = ["/p", "/q"].map(|path| json!({"name": "p", "location": {"directory": path}}));
    scene.put::<StorageNode>(merged(storage_node("n1", "1000Mi"), json!({"spec": {"pools": entries}})));
    scene.put::<LocalVolume>(merged(provisioning("c", Some("Failed")), json!({"status": {"foundIn": "/q"}})));
    assert_eq!(scene.plan("c"), "move to /q");
}

#[test]
fn a_pods_claims_get_space_together_or_not_at_all() {
    let mut scene = siblings("400Mi");
    assert_eq!(scene.plan("c"), "create 400Mi on n1");
    assert_eq!(offered(&mut scene, "n1"), "200Mi");

    let mut scene = siblings("600Mi");
    scene.put::<StorageNode>(storage_node("n2", "2000Mi"));
    assert_eq!(scene.plan("c"), SENT_BACK);
    scene.assert_warned("1200Mi is needed for the pod's claims together");
    assert_eq!([offered(&mut scene, "n1"), offered(&mut scene, "n2")], ["599Mi", "2000Mi"]);
}

#[test]
fn a_pods_volumes_are_committed_only_when_all_are_made() {
    let mut scene = siblings("100Mi");
    scene.put::<LocalVolume>(provisioning("c", Some("Available")));
    scene.put::<LocalVolume>(provisioning("d", None));
    assert_eq!(scene.plan("c"), "");
    assert_eq!(scene.after(100).plan("c"), "");
    scene.put::<LocalVolume>(provisioning("d", Some("Available")));
    assert_eq!(scene.plan("c"), "commit");
}

#[test]
fn when_one_of_a_pods_volumes_fails_the_others_leave_the_node_too() {
    let mut scene = siblings("100Mi");
    scene.put::<LocalVolume>(provisioning("c", Some("Available")));
    scene.put::<LocalVolume>(provisioning("d", Some("NoSpace")));
    scene.plan("d");
    assert_eq!(scene.plan("c"), RELOCATED);
    scene.assert_warned("another claim of the same pod failed there");
}

#[test]
fn a_sibling_that_the_scheduler_never_sends_is_waited_for_for_30_s() {
    for (size_of_d, outcome) in [("100Mi", "commit"), ("950Mi", RELOCATED)] {
        let mut scene = siblings("100Mi");
        scene.put::<PersistentVolumeClaim>(pending_claim("a/d", size_of_d));
        scene.put::<LocalVolume>(provisioning("c", Some("Available")));
        assert_eq!(scene.plan("c"), "");
        assert_eq!(scene.after(30).plan("c"), outcome);
    }
}

#[test]
fn what_a_claim_or_a_pod_repeats_counts_once() {
    let mut scene = Scene::new();
    let modes = json!({"spec": {"accessModes": vec!["ReadWriteOnce"; 1000]}});
    scene.put::<PersistentVolumeClaim>(merged(claim_on("n1", "a/c", "600Mi"), modes));
    scene.put::<Pod>(pod("a/pod", None, &["c"; 1000]));
    assert_eq!(scene.plan("c"), "create 600Mi on n1");
    let created =
        scene.actions.iter().find_map(|action| if let Action::Create(local) = action { Some(local) } else { None });
    assert_eq!(json!(created).to_string().matches("ReadWriteOnce").count(), 2);
}

#[test]
fn a_claim_gets_no_empty_volume_while_an_old_one_has_its_name() {
    const HELD: &str = "warn c OldVolumeFound";
    const CREATED: &str = "create 100Mi on n1";
    let orphan = |id: &str, claim: &str| json!({"orphans": [{"id": id, "size": "16Mi", "claim": claim}]});
    for (node, report, expected) in [
        ("n2", orphan("pvc-old", "a/c"), HELD),
        ("n2", merged(orphan("pvc-old", "a/c"), json!({"problem": "no disk"})), HELD),
        ("n2", json!({"unlistedClaims": [digest("a/c")]}), HELD),
        ("n2", orphan("pvc-old", "b/c"), CREATED),
        // An earlier attempt for this very claim left these.
        ("n1", orphan("pvc-c", "a/c"), CREATED),
        ("n2", orphan("pvc-c", "a/c"), HELD),
    ] {
        let mut scene = scheduled();
        scene.put::<StorageNode>(with_report(node, report.clone()));
        assert_eq!(scene.plan("c"), expected, "{node} {report}");
        let starts_empty = json!({"metadata": {"annotations": {START_EMPTY: "true"}}});
        scene.put::<PersistentVolumeClaim>(merged(claim_on("n1", "a/c", "100Mi"), starts_empty));
        assert_eq!(scene.plan("c"), CREATED);
    }
}

#[test]
fn a_recovered_volume_holds_its_claim_and_the_other_claims_of_its_pod() {
    let mut scene = siblings("100Mi");
    let recovered =
        json!({"metadata": {"annotations": {RECOVERED: "true"}}, "spec": {"claimRef": {"name": "d", "uid": null}}});
    scene.put::<PersistentVolume>(merged(pv("old"), recovered));
    assert_eq!(scene.plan("d"), "warn d OldVolumeFound");
    assert_eq!(scene.plan("c"), SENT_BACK);
    scene.assert_warned("waiting for claim d of the same pod");
}

#[test]
fn a_new_pool_makes_no_volume_until_its_nodes_have_reported_or_had_their_time() {
    let agent = merged(
        pod("mountwright/agent", Some("n2"), &[""; 0]),
        json!({"metadata": {"labels": {"app.kubernetes.io/component": "agent"}}}),
    );
    let never_reported = merged(storage_node("n2", "0"), json!({"status": {"conditions": [], "pools": []}}));
    for (storage_node, agent, seconds) in
        [(unreported("n2"), None, 60), (never_reported.clone(), None, 60), (never_reported, Some(agent), 601)]
    {
        let mut scene = scheduled();
        scene.put::<StoragePool>(merged(pool(), json!({"metadata": {"creationTimestamp": START}})));
        scene.put::<StorageNode>(storage_node);
        if let Some(agent) = agent {
            scene.put::<Pod>(agent);
        }
        assert_eq!(scene.plan("c"), "");
        assert_eq!(scene.after(seconds - 1).plan("c"), "warn c ProvisioningFailed");
        assert_eq!(scene.after(1).plan("c"), "create 100Mi on n1");
    }
}

#[test]
fn a_claim_that_comes_late_to_a_new_pool_waits_for_a_report_without_a_warning() {
    let mut scene = scheduled();
    scene.put::<StoragePool>(merged(pool(), json!({"metadata": {"creationTimestamp": START}})));
    scene.put::<StorageNode>(unreported("n2"));
    assert_eq!(scene.after(45).plan("c"), "");
    scene.put::<StorageNode>(storage_node("n2", "1Gi"));
    assert_eq!(scene.after(1).plan("c"), "create 100Mi on n1");
}
