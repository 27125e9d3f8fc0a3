//! The claims `team/a`, `team/b` and `team/c` have 400Mi each on the node `n`. The node `m` has 1Gi free.

use api::{
    names::{DRIVER, NODE_LABEL},
    volume_move::Phase,
};
use serde_json::{Value, json};

use super::*;
use crate::cli::{
    cluster::tests::{cluster, ready_condition, take_snapshot},
    doctor::survey,
};

fn scene(edit: impl FnOnce(&mut Value)) -> Cluster {
    cluster(|all| {
        all["nodes"][0]["metadata"]["labels"] = json!({NODE_LABEL: "n"});
        for kind in ["nodes", "storage_nodes", "registrations"] {
            let other = all[kind][0].to_string().replace(r#""n""#, r#""m""#);
            all[kind].as_array_mut().unwrap().push(serde_json::from_str(&other).unwrap());
        }
        all["storage_nodes"][0]["status"]["pools"][0]["capacity"] = json!("9Gi");
        let of_each = |object: fn(&str) -> Value| json!(["a", "b", "c"].map(object));
        all["claims"] = of_each(
            |name| json!({"metadata": {"namespace": "team", "name": name, "uid": name}, "spec": {"volumeName": name}, "status": {"phase": "Bound"}}),
        );
        all["volumes"] = of_each(|name| {
            let on_n = json!({"matchExpressions": [{"key": NODE_LABEL, "operator": "In", "values": ["n"]}]});
            json!({"metadata": {"name": name}, "status": {"phase": "Bound"}, "spec": {"accessModes": ["ReadWriteOnce"],
                "capacity": {"storage": "400Mi"}, "claimRef": {"namespace": "team", "name": name, "uid": name},
                "nodeAffinity": {"required": {"nodeSelectorTerms": [on_n]}},
                "csi": {"driver": DRIVER, "volumeHandle": name, "volumeAttributes": {"node": "n", "pool": "p", "directory": "/p"}}}})
        });
        all["locals"] = of_each(|name| {
            json!({"metadata": {"name": name}, "spec": {"state": "Committed", "node": "n", "pool": "p", "location": {"directory": "/p"},
                "size": "400Mi", "filesystem": "ext4", "claim": {"namespace": "team", "name": name, "uid": name}}})
        });
        edit(all);
    })
}

fn start_pod(all: &mut Value, claims: &[&str], has_controller: bool) {
    let volumes =
        Vec::from_iter(claims.iter().map(|name| json!({"name": name, "persistentVolumeClaim": {"claimName": name}})));
    let owner =
        json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "s", "uid": "s", "controller": has_controller});
    all["pods"] = json!([{"metadata": {"namespace": "team", "name": "app", "ownerReferences": [owner]},
        "spec": {"nodeName": "n", "containers": [], "volumes": volumes}, "status": {"phase": "Running"}}]);
}

fn begin_move(all: &mut Value, phase: Phase, reason: &str) {
    all["moves"] = json!([{"metadata": {"namespace": "team", "name": "begun", "uid": "m"}, "spec": {"claimName": "a", "nodeName": "m"},
        "status": {"phase": phase, "nodeName": "m", "conditions": ready_condition("False", reason, "its words")}}]);
}

/// In place of the claim `team/a` and its volume.
fn leave_an_imports_original(all: &mut Value) {
    all["claims"].as_array_mut().unwrap().remove(0);
    all["locals"].as_array_mut().unwrap().remove(0);
    all["volumes"][0]["metadata"]["name"] = json!("original-of-x");
    all["volumes"][0]["spec"]["csi"]["driver"] = json!("another");
}

fn wish(node: Option<&str>, pods: Option<Pods>) -> Wish {
    let aim = Aim::Move { node: node.map(|name| NodeName(name.into())), class: None };
    Wish { aim, is_import: false, pods, keep_original: Some(Duration::from_secs(7200)), bytes_per_second: None }
}

fn text(plan: Result<Plan<Task>>) -> String {
    plan.map_or_else(|error| error.to_string(), |plan| anstream::adapter::strip_str(&plan.render()).to_string())
}

#[test]
fn the_plan_names_the_node_the_claims_that_follow_and_what_happens_to_the_pods() {
    let cluster = scene(|all| start_pod(all, &["a", "b"], true));
    let plan = plan::for_claim(&cluster, "team", "a", &wish(None, None)).unwrap();
    assert_eq!(plan.steps[0].actions[0].request.aim, wish(Some("m"), None).aim);
    let expected = "Plan:
  move claim team/a (400Mi) with team/b (400Mi) from /p on node n to pool p on node m, and evict pod app for the switch
Note: each old volume keeps its room for 2h after the switch, and is then erased
";
    assert_eq!(text(Ok(plan)), expected);
}

#[test]
fn a_pod_that_nothing_would_start_again_is_evicted_only_on_request() {
    let cluster = scene(|all| start_pod(all, &["a"], false));
    for (asked, wanted, words) in [
        (None, Pods::Wait, "only with --pods=evict"),
        (Some(Pods::Evict), Pods::Evict, "nothing starts pod team/app again"),
        (Some(Pods::Wait), Pods::Wait, "once you have stopped pod app"),
    ] {
        let plan = plan::for_claim(&cluster, "team", "a", &wish(None, asked)).unwrap();
        assert_eq!(plan.steps[0].actions[0].request.pods, wanted);
        assert!(plan.render().contains(words), "{}", plan.render());
    }
}

#[test]
fn a_move_that_has_begun_is_followed_if_it_is_the_one_that_is_asked_for() {
    for (phase, node, words) in [
        (Phase::Copying, None, "follow VolumeMove begun"),
        (Phase::Copying, Some("m"), "follow VolumeMove begun"),
        (Phase::Copying, Some("other"), "has not ended"),
        (Phase::Failed, None, "move claim team/a"),
        (Phase::Failed, Some("n"), "is there already"),
        (Phase::Succeeded, None, "VolumeMove begun has succeeded, and this is another"),
    ] {
        let cluster = scene(|all| begin_move(all, phase, phase.name()));
        let found = text(plan::for_claim(&cluster, "team", "a", &wish(node, None)));
        assert!(found.contains(words), "{found}");
    }
}

#[test]
fn a_claim_is_not_imported_twice_and_a_move_says_that_it_keeps_its_filesystem() {
    let cluster = scene(|all| {
        let parameters = json!({"pool": "p", "csi.storage.k8s.io/fstype": "xfs"});
        all["classes"] = json!([{"metadata": {"name": "x"}, "provisioner": DRIVER, "parameters": parameters}]);
        all["pools"] = json!([{"metadata": {"name": "p"}, "spec": {"nodes": []}}]);
    });
    for (is_import, words) in [(true, "Nothing to do"), (false, "team/a keeps ext4, although class x is for xfs")] {
        let wish = Wish { aim: Aim::Move { node: None, class: Some("x".into()) }, is_import, ..wish(None, None) };
        let found = text(plan::for_claim(&cluster, "team", "a", &wish));
        assert!(found.contains(words), "{found}");
    }
}

#[test]
fn a_rate_of_less_than_a_kibibyte_is_taken_for_a_typo() {
    for (text, bytes) in
        [("50Mi", Some(50 << 20)), ("50M", Some(50_000_000)), ("0", Some(0)), ("50m", None), ("50", None)]
    {
        assert_eq!(rate(text).ok(), bytes.map(Bytes), "{text}");
    }
}

#[test]
fn status_lists_originals_by_their_ids_and_apart_from_the_volumes() {
    let cluster = scene(|all| {
        leave_an_imports_original(all);
        all["locals"][0]["spec"]["succession"] = json!({"successor": "y", "step": "Replace"});
    });
    let found = crate::cli::status::gather(&cluster, None).render(false);
    let expected = "\
ORIGINAL        OF CLAIM   PLACE              ERASED IN
original-of-x   -          -                  -
b               team/b     pool p on node n   -
";
    let found = anstream::adapter::strip_str(&found).to_string();
    assert!(found.contains(expected) && !found.contains("Original"), "{found}");
}

#[test]
fn flags_change_a_move_that_has_begun() {
    let cluster = scene(|all| begin_move(all, Phase::Waiting, "Waiting"));
    for (wish, expected) in [
        (Wish { keep_original: None, ..wish(None, Some(Pods::Wait)) }, json!({})),
        (wish(None, Some(Pods::Evict)), json!({"pods": "Evict", "keepOriginal": "2h"})),
    ] {
        let plan = plan::for_claim(&cluster, "team", "a", &wish).unwrap();
        assert_eq!(json!(plan.steps[0].actions[0].changes), expected);
    }
}

#[test]
fn an_evacuation_counts_the_room_of_its_earlier_steps_and_says_what_stays() {
    type Edit = fn(&mut Value);
    let cases: [(Edit, usize, &str); 7] = [
        (leave_an_imports_original, 2, "n keeps the data of PersistentVolume original-of-x"),
        (|_| {}, 2, "claim team/c: no node can take it: on node m: pool p has 224Mi free"),
        (|all| start_pod(all, &["a", "b"], true), 1, "team/a (400Mi) with team/b"),
        (|all| begin_move(all, Phase::Copying, "Copying"), 3, "follow VolumeMove begun"),
        (|all| all["claims"][0]["metadata"]["uid"] = json!("later"), 2, "a has no claim"),
        (|all| take_snapshot(all, "n"), 2, "n keeps 1 snapshot"),
        (
            |all| all["locals"][0]["spec"]["succession"] = json!({"successor": "x", "step": "Replace"}),
            2,
            "n keeps 1 original",
        ),
    ];
    for (edit, steps, words) in cases {
        let plan = evacuation::plan(&scene(edit), "n", None, &wish(None, None)).unwrap();
        assert!(plan.steps.len() == steps && plan.render().contains(words), "{}", plan.render());
    }
    for (node, to, words) in [
        ("typo", None, "there is no node"),
        ("n", Some("n"), "--to names"),
        ("m", None, "Nothing to do"),
        ("n", Some("typo"), "Nothing can be done"),
    ] {
        assert!(text(evacuation::plan(&scene(|_| {}), node, None, &wish(to, None))).contains(words), "{node}");
    }
}

#[test]
fn doctor_minds_a_move_that_is_held_up_or_has_failed_but_not_a_claim_that_is_lost_for_a_switch() {
    for (phase, reason, is_healthy) in
        [(Phase::Stopping, "Stopping", true), (Phase::Stopping, "HeldUp", false), (Phase::Failed, "Failed", false)]
    {
        let cluster = scene(|all| {
            begin_move(all, phase, reason);
            all["claims"][0]["status"]["phase"] = json!(if phase.has_ended() { "Bound" } else { "Lost" });
        });
        let found = survey(&cluster, None);
        assert_eq!([found.healthy, !found.render().contains("its words")], [is_healthy; 2], "{}", found.render());
    }
}
