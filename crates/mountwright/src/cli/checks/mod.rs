//! The checks of `doctor`, as pure functions of a snapshot.

mod installation;
mod nodes;
mod objects;

pub(super) use self::{
    installation::check as installation,
    nodes::{NEARLY_FULL_PERCENT, check as node, not_in_cluster},
    objects::{class, pool},
};
use super::{
    claim,
    findings::Findings,
    snapshot::{Snapshot, is_within, key},
};

/// `namespace` limits only the claims and the shares that are looked at.
pub fn all(cluster: &Snapshot, namespace: Option<&str>) -> Findings {
    let mut findings = installation(cluster);
    findings.extend(cluster.storage_nodes.iter().flat_map(|found| node(cluster, found, None)));
    findings.extend(nodes::departed(cluster));
    findings.extend(cluster.pools.iter().filter_map(pool));
    findings.extend(cluster.classes.iter().filter_map(|found| class(cluster, found)));
    findings.extend(objects::others(cluster, namespace));
    let claims = cluster.claims.iter().filter(|found| is_within(namespace, Some(&key(*found))));
    findings.extend(claims.flat_map(|found| claim::symptoms(cluster, found)));
    Findings::new(findings)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::cli::snapshot::tests::{bind, cluster, orphan, report};

    #[track_caller]
    fn assert_finds(cause: &str, cure: &str, edit: impl FnOnce(&mut Value)) {
        let found = all(&cluster(edit), None);
        let first = &found.findings[0];
        assert!(
            !found.healthy && first.message.contains(cause) && first.cure.as_ref().unwrap().contains(cure),
            "{found:#?}"
        );
    }

    #[test]
    fn a_healthy_cluster_has_no_problem_even_with_an_old_kernel_that_lacks_what_nobody_uses() {
        let old = |all: &mut Value| {
            let machine = &mut all["storage_nodes"][0]["status"]["machine"];
            (machine["callersWait"], machine["swapsBeneath"], machine["lacks"]) =
                (json!(false), json!(false), json!(["nfsv4", "lvm"]));
        };
        let found = all(&cluster(old), None);
        assert!(found.healthy && found.render().contains("on top of"), "{found:#?}");
    }

    #[test]
    fn a_reported_cure_is_taken_from_its_own_field_and_never_from_the_message() {
        assert_finds("fsck said: bad; giving up", "replace the disk", |all| {
            report(all)["problem"] = json!("fsck said: bad; giving up; replace the disk");
            report(all)["cure"] = json!("replace the disk");
        });
        assert_finds("fsck said: bad; giving up", "kernel log", |all| {
            report(all)["problem"] = json!("fsck said: bad; giving up")
        });
    }

    #[test]
    fn a_pod_that_is_past_a_limit_is_found_behind_kubelets_later_complaint() {
        assert_finds("pod p cannot mount it: too many", "split the pod", |all| {
            bind(all, "a", "n");
            all["claims"][0]["spec"]["accessModes"] = json!(["ReadWriteMany"]);
            all["pending_pods"] = json!([{"metadata": {"namespace": "team", "name": "p", "uid": "p"},
                "spec": {"nodeName": "n", "containers": [], "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]}}]);
            all["warnings"] = json!([
                {"metadata": {"annotations": {api::problem::CURE: "split the pod"}}, "involvedObject": {"uid": "p"},
                    "reason": "LimitExceeded", "message": "too many; split the pod"},
                {"metadata": {}, "involvedObject": {"uid": "p"}, "reason": "FailedMount", "message": "failed for volume \"a\" : not granted"},
            ]);
        });
    }

    #[test]
    fn each_fault_has_its_cure() {
        assert_finds("older pool", "its own", |all| {
            let ready = &mut all["pools"][0]["status"]["conditions"][0];
            ready["status"] = json!("False");
            ready["reason"] = json!("LocationConflict");
            ready["message"] = json!("the older pool q uses /p too; give each its own");
            ready["cure"] = json!("give each its own");
        });
        assert_finds("not installed", "helm install", |all| all["drivers"] = json!([]));
        assert_finds("no controller", "kubectl", |all| all["now"] = json!("2030-01-01T00:10:00Z"));
        assert_finds("not Ready", "node forget n", |all| {
            all["nodes"][0]["status"]["conditions"][0]["status"] = json!("Unknown")
        });
        assert_finds("does not list", "restart", |all| all["registrations"] = json!([]));
        assert_finds("lacks loop", "modprobe", |all| {
            all["storage_nodes"][0]["status"]["machine"]["lacks"] = json!(["loop"])
        });
        assert_finds("could not be uploaded (1 in all), such as a/f", "/cache/kept", |all| {
            let unsent =
                json!({"filesystem": "f", "directory": "/cache", "waiting": 0, "kept": 1, "examples": ["a/f"]});
            all["storage_nodes"][0]["status"]["remotes"] = json!([{"name": "c", "unsent": unsent}]);
        });
        assert_finds("is full", "limit", |all| report(all)["capacity"] = json!("8Mi"));
        assert_finds("metadata", "lvextend", |all| {
            report(all)["thin"] = json!({"dataPercent": 1, "metadataPercent": 75})
        });
        assert_finds("1 orphan", "recover", |all| {
            (report(all)["orphanCount"], report(all)["orphans"]) = (json!(1), json!([orphan("a", "t/d")]))
        });
        assert_finds("\"pol\" is unknown", "again", |all| all["classes"][0]["parameters"] = json!({"pol": "p"}));
        assert_finds("does not exist", "create", |all| all["classes"][0]["parameters"] = json!({"pool": "q"}));
        assert_finds("not in the cluster", "node forget gone", |all| bind(all, "a", "gone"));
        assert_finds("Pod Security", "enforce=privileged", |all| {
            all["own_namespace"] =
                json!({"metadata": {"name": "m", "labels": {"pod-security.kubernetes.io/enforce": "baseline"}}});
        });
        assert_finds("not there", "kubeletDir", |all| {
            all["own_pods"] = json!([{"metadata": {"uid": "a", "labels": {"app.kubernetes.io/component": "agent"}}, "spec": {"nodeName": "n", "containers": []}}]);
            all["warnings"] = json!([{"metadata": {}, "involvedObject": {"uid": "a"}, "reason": "FailedMount",
                "message": "MountVolume.SetUp failed for volume \"kubelet\" : hostPath type check failed: /k is not a directory"}]);
        });
    }
}
