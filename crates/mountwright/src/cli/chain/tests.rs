//! Each case breaks one link of a pod that is otherwise in order.

use serde_json::{Value, json};

use super::*;
use crate::cli::{
    cluster::tests::{bind, cluster, ready_condition, report, take_snapshot, unready_snapshot},
    doctor::survey,
    findings::Findings,
};

fn ready(status: &str) -> Value {
    json!([{"type": "Ready", "status": status}])
}

/// The pod `team/app` runs on `n` with its claim `data`. The node `other` has no storage.
fn scene(edit: impl FnOnce(&mut Value)) -> Cluster {
    cluster(|all| {
        bind(all, "a", "n");
        let on_n = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n"]}]});
        all["volumes"][0]["spec"]["nodeAffinity"] = json!({"required": {"nodeSelectorTerms": [on_n]}});
        all["nodes"]
            .as_array_mut()
            .unwrap()
            .push(json!({"metadata": {"name": "other"}, "status": {"conditions": ready("True")}}));
        all["classes"][0]["volumeBindingMode"] = json!("WaitForFirstConsumer");
        let spec = json!({"state": "Committed", "node": "n", "pool": "p", "location": {"directory": "/p"}, "size": "32Mi",
            "filesystem": "ext4", "claim": {"namespace": "team", "name": "data", "uid": "1"}});
        all["locals"] = json!([{"metadata": {"name": "a"}, "spec": spec, "status": {"conditions": all["pools"][0]["status"]["conditions"]}}]);
        all["pods"] = json!([{"metadata": {"namespace": "team", "name": "app", "uid": "p"}, "status": {"phase": "Running", "conditions": ready("True")},
            "spec": {"nodeName": "n", "containers": [], "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]}}]);
        edit(all);
    })
}

fn starting(all: &mut Value) -> &mut Value {
    all["pods"][0]["status"] = json!({"phase": "Pending"});
    &mut all["pods"][0]
}

fn unscheduled(all: &mut Value) -> &mut Value {
    let pod = starting(all);
    pod["spec"]["nodeName"] = Value::Null;
    pod["status"]["conditions"] = json!([{"type": "PodScheduled", "status": "False", "message": "1 Insufficient cpu"}]);
    pod
}

fn unbound<'a>(all: &'a mut Value, size: &str) -> &'a mut Value {
    unscheduled(all);
    all["locals"] = json!([]);
    all["volumes"] = json!([]);
    all["claims"][0]["spec"] = json!({"storageClassName": "c", "resources": {"requests": {"storage": size}}});
    all["claims"][0]["status"] = json!({"phase": "Pending"});
    &mut all["claims"][0]
}

/// The claim is to be filled from the ready snapshot `monday`, on that snapshot's node.
fn restoring<'a>(all: &'a mut Value, size: &str) -> &'a mut Value {
    take_snapshot(all, "n");
    let claim = unbound(all, size);
    claim["spec"]["dataSource"] =
        json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "monday"});
    claim["metadata"]["annotations"] = json!({api::builtin::SELECTED_NODE: "n"});
    claim
}

fn being_filled(all: &mut Value) {
    let mut local = all["locals"][0].clone();
    local["spec"]["state"] = json!("Provisioning");
    local["status"]["conditions"] = ready_condition("False", "Working", "40% is copied");
    restoring(all, "32Mi");
    all["locals"] = json!([local]);
}

fn remote(all: &mut Value, report: Value) {
    all["locals"] = json!([]);
    all["volumes"][0]["spec"]["csi"]["volumeAttributes"] = json!({"filesystem": "f"});
    all["storage_nodes"][0]["spec"]["remotes"] =
        json!([{"name": "x", "filesystem": "f", "users": [{"pod": "p", "volume": "a"}]}]);
    all["storage_nodes"][0]["status"]["remotes"] = json!([report]);
}

#[test]
fn a_pod_in_order_has_every_link_shown() {
    let cluster = scene(|_| ());
    let found = Findings::new(Chain::new(&cluster).of_pod(&cluster.pods[0]));
    let links = Vec::from_iter(found.findings.iter().filter_map(|finding| Some(finding.link?.to_string())));
    assert_eq!(links.join(" "), "pod scheduling claim volume node pool device mount");
    assert!(found.healthy && survey(&cluster, None).healthy);
}

#[test]
fn the_first_broken_link_is_named_for_the_pod_and_found_in_the_whole_cluster() {
    type Edit = fn(&mut Value);
    let cases: &[(Link, &str, &str, Edit)] = &[
        (Link::Claim, "its claim data does not exist", "get pvc", |all| {
            unscheduled(all);
            all["claims"] = json!([]);
        }),
        (Link::Scheduling, "only on n, and node n is cordoned", "kubectl uncordon n", |all| {
            unscheduled(all);
            all["nodes"][0]["spec"] = json!({"unschedulable": true});
        }),
        (Link::Scheduling, "has the taint gpu", "taint node n gpu:NoSchedule-", |all| {
            unscheduled(all)["spec"]["tolerations"] = json!([{"key": "other", "operator": "Exists"}]);
            all["nodes"][0]["spec"] =
                json!({"taints": [{"key": "other", "effect": "NoExecute"}, {"key": "gpu", "effect": "NoSchedule"}]});
        }),
        (Link::Scheduling, "lacks the label zone=b", "nodeSelector", |all| {
            unscheduled(all)["spec"]["nodeSelector"] = json!({"zone": "b"})
        }),
        (Link::Scheduling, "only on n. The scheduler says: 1 Insufficient cpu", "describe node n", |all| {
            unscheduled(all);
        }),
        (Link::Scheduling, "has missed that its claims are bound", "annotate --overwrite pvc data", |all| {
            let verdict = "0/2 nodes are available: pod has unbound immediate PersistentVolumeClaims. not found";
            unscheduled(all)["status"]["conditions"][0]["message"] = json!(verdict);
        }),
        (Link::Scheduling, "cannot be reached", "without spec.nodeName", |all| {
            starting(all)["spec"]["nodeName"] = json!("other")
        }),
        (Link::Scheduling, "sets spec.nodeName", "selected-node=n", |all| {
            unbound(all, "1Mi");
            starting(all)["spec"]["nodeName"] = json!("n");
        }),
        (Link::Class, "\"fstype\" is unknown (the name is csi.storage.k8s.io/fstype)", "replace --force", |all| {
            unbound(all, "1Mi");
            all["classes"][0]["parameters"]["fstype"] = json!("xfs");
        }),
        (Link::Class, "no driver has the name", "replace --force", |all| {
            unbound(all, "1Mi");
            all["classes"][0]["provisioner"] = json!("mountwright.dev");
        }),
        (Link::Class, "\"absent\" does not exist", "storageClassName: c", |all| {
            unbound(all, "1Mi")["spec"]["storageClassName"] = json!("absent")
        }),
        (Link::Pool, "no node has room for 2Gi", "edit storagepool p", |all| {
            unbound(all, "2Gi");
        }),
        (Link::Claim, "its source, VolumeSnapshot monday, does not exist", "get volumesnapshot", |all| {
            restoring(all, "32Mi");
            all["snapshots"] = json!([]);
        }),
        (Link::Claim, "its source, VolumeSnapshot monday, does not exist", "mountwright recover snap-", |all| {
            restoring(all, "32Mi");
            all["snapshots"] = json!([]);
            all["contents"][0]["spec"]["deletionPolicy"] = json!("Retain");
        }),
        (Link::Claim, "VolumeSnapshot monday, is not ready: it is busy", "correct that, or", |all| {
            restoring(all, "32Mi");
            unready_snapshot(all, "Failed", "it is busy");
        }),
        (Link::Claim, "its source, claim old, does not exist", "get pvc", |all| {
            restoring(all, "32Mi")["spec"]["dataSource"] = json!({"kind": "PersistentVolumeClaim", "name": "old"});
        }),
        (Link::Claim, "VolumeSnapshot monday, is not ready: its view was lost", "another source", |all| {
            restoring(all, "32Mi");
            unready_snapshot(all, "GivenUp", "its view was lost");
        }),
        (Link::Claim, "it asks for 16Mi, but its source, VolumeSnapshot monday, has 32Mi", "at least 32Mi", |all| {
            restoring(all, "16Mi");
        }),
        (Link::Pool, "no node has room for 2Gi", "delete snapshots", |all| {
            restoring(all, "2Gi");
        }),
        (Link::Pool, "read-only disk", "remount", |all| {
            unbound(all, "1Mi");
            report(all)["problem"] = json!("it is on a read-only disk; remount it");
            report(all)["cure"] = json!("remount it");
        }),
        (Link::Node, "not installed", "helm install", |all| {
            starting(all);
            all["drivers"] = json!([]);
        }),
        (Link::Node, "not Ready", "node forget n", |all| {
            all["pods"][0]["metadata"]["deletionTimestamp"] = json!("2029-01-01T00:00:00Z");
            all["nodes"][0]["status"]["conditions"] = ready("Unknown");
        }),
        (Link::Device, "has no superblock", "fsck", |all| {
            starting(all);
            let condition = &mut all["locals"][0]["status"]["conditions"][0];
            condition["status"] = json!("False");
            condition["message"] = json!("it has no superblock; run fsck");
            condition["cure"] = json!("run fsck");
        }),
        (Link::Device, "is full", "\"storage\": \"64Mi\"", |all| {
            let status = &mut all["locals"][0]["status"];
            status["usage"] = json!({"used": "30Mi", "free": "0", "usedInodes": 1, "freeInodes": 9});
            status["conditions"][0]["type"] = json!("VolumeNearlyFull");
            status["conditions"][0]["message"] = json!("the volume is full");
        }),
        (Link::Mount, "RemoteFilesystem f does not work: wrong keys", "put keys", |all| {
            remote(all, json!({"name": "x", "serving": true, "problem": "wrong keys; put keys", "cure": "put keys"}))
        }),
        (Link::Mount, "cannot be id-mapped", "without hostUsers", |all| {
            remote(all, json!({"name": "x", "serving": true}));
            all["pods"][0]["spec"]["hostUsers"] = json!(false);
            let ended = json!({"exitCode": 128, "reason": "StartError", "message": "maybe the filesystem used doesn't support idmap mounts"});
            let container = json!({"name": "c", "image": "", "imageID": "", "ready": false, "restartCount": 0, "state": {"terminated": ended}});
            all["pods"][0]["status"]["containerStatuses"] = json!([container]);
        }),
        (Link::Pod, "failed to create subPath directory", "describe pod", |all| {
            let waiting =
                json!({"reason": "CreateContainerConfigError", "message": "failed to create subPath directory"});
            let container = json!({"name": "c", "image": "", "imageID": "", "ready": false, "restartCount": 0, "state": {"waiting": waiting}});
            all["pods"][0]["status"]["containerStatuses"] = json!([container]);
        }),
        (Link::Pod, "has not started, and no cause was found", "journalctl -u kubelet", |all| {
            starting(all);
        }),
    ];
    for (link, cause, cure, edit) in cases {
        let cluster = scene(edit);
        let is_it = |found: &Finding| {
            found.message.contains(cause) && found.cure.as_ref().is_some_and(|text| text.contains(cure))
        };
        let walked = Findings::new(Chain::new(&cluster).of_pod(&cluster.pods[0]));
        assert!(is_it(&walked.findings[0]) && walked.findings[0].link == Some(*link), "{cause}:\n{}", walked.render());
        let surveyed = survey(&cluster, None);
        assert!(surveyed.findings.iter().any(is_it), "{cause}:\n{}", surveyed.render());
        for cure in [walked, surveyed].iter().flat_map(|found| &found.findings).filter_map(|found| found.cure.as_ref())
        {
            assert!(!cure.contains("doctor") && !cure.contains("look again"), "{cure}");
        }
    }
}

#[test]
fn a_copy_that_is_under_way_explains_its_claim_and_is_no_problem_of_the_cluster() {
    let source_is_being_taken = |all: &mut Value| {
        restoring(all, "32Mi");
        unready_snapshot(all, "Working", "");
    };
    for (cluster, words) in [(scene(being_filled), "40% is copied"), (scene(source_is_being_taken), "is not ready yet")]
    {
        let walked = Chain::new(&cluster).of_claim(&cluster.claims[0]);
        assert!(walked[0].is_problem() && walked[0].message.contains(words), "{walked:#?}");
        let surveyed = survey(&cluster, None);
        assert!(surveyed.healthy, "{}", surveyed.render());
    }
}

#[test]
fn a_claim_in_use_is_not_well_if_its_snapshot_fails_or_its_source_was_dropped() {
    fn applied_with_source(all: &mut Value) {
        let manifest = json!({"spec": {"dataSource": {"kind": "VolumeSnapshot", "name": "monday"}}}).to_string();
        all["claims"][0]["metadata"]["annotations"] =
            json!({"kubectl.kubernetes.io/last-applied-configuration": manifest});
    }
    type Edit = fn(&mut Value);
    let cases: [(Option<&str>, Edit); 4] = [
        (None, |_| {}),
        (Some("the pool is full"), |all| unready_snapshot(all, "NoSpace", "the pool is full")),
        (Some("it is no copy of monday"), applied_with_source),
        (None, |all| {
            applied_with_source(all);
            all["claims"][0]["spec"]["dataSource"] = json!({"kind": "PersistentVolumeClaim", "name": "monday"});
        }),
    ];
    for (problem, edit) in cases {
        let cluster = scene(|all| {
            take_snapshot(all, "n");
            edit(all);
        });
        let walked = Findings::new(Chain::new(&cluster).of_claim(&cluster.claims[0]));
        assert_eq!(walked.healthy, problem.is_none(), "{}", walked.render());
        assert!(problem.is_none_or(|words| walked.findings[0].message.contains(words)), "{}", walked.render());
    }
}

#[test]
fn the_whole_cluster_is_well_with_what_is_only_on_its_way_or_another_drivers() {
    let edits: [fn(&mut Value); 3] = [
        |all| starting(all)["metadata"]["creationTimestamp"] = all["now"].clone(),
        |all| {
            unbound(all, "1Mi");
            all["pods"] = json!([]);
        },
        |all| {
            unbound(all, "1Mi");
            all["classes"][0]["provisioner"] = json!("ebs.csi.aws.com");
        },
    ];
    for edit in edits {
        let found = survey(&scene(edit), None);
        assert!(found.healthy, "{}", found.render());
    }
}
