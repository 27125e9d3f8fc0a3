//! The checks of `doctor`, as pure functions of the cluster as it was read.

mod backups;
mod installation;
mod mounts;
mod moves;
mod nodes;
mod objects;
mod snapshots;
mod volumes;

pub(super) use self::{
    installation::{controller, installed},
    mounts::{check as mount, helper_of, missing_module},
    moves::{check as request, name_of as name_of_request},
    nodes::{NEARLY_FULL_PERCENT, agent, check as node, not_in_cluster, pool_fault},
    objects::{class, create_class_again, held_by_finalizer, is_meant_for_us, pool},
    snapshots::{held_for_a_copy, snapshots_of},
    volumes::{fault as volume_fault, fill as volume_fill, restage},
};
use super::{cluster::Cluster, findings::Finding};

/// Everything but the walks from pods and claims. `namespace` limits only the volumes, snapshots, backups,
/// schedules, moves and shares that are looked at.
pub fn all(cluster: &Cluster, namespace: Option<&str>) -> Vec<Finding> {
    let mut findings = installation::check(cluster);
    findings.extend(cluster.storage_nodes.iter().flat_map(|found| node(cluster, found, None)));
    findings.extend(nodes::departed(cluster));
    findings.extend(cluster.pools.iter().filter_map(|found| pool(cluster, found)));
    findings.extend(cluster.classes.iter().filter_map(|found| class(cluster, found)));
    findings.extend(volumes::all(cluster, namespace));
    findings.extend(snapshots::all(cluster, namespace));
    findings.extend(backups::all(cluster, namespace));
    findings.extend(moves::all(cluster, namespace));
    findings.extend(objects::others(cluster, namespace));
    findings
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::cli::{
        cluster::tests::{bind, cluster, orphan, report},
        doctor::survey,
    };

    #[track_caller]
    fn assert_finds(cause: &str, cure: &str, edit: impl FnOnce(&mut Value)) {
        let found = survey(&cluster(edit), None);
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
        let found = survey(&cluster(old), None);
        assert!(found.healthy && found.render().contains("on top of"), "{found:#?}");
    }

    #[test]
    fn a_reported_cure_is_taken_from_its_own_field_and_never_from_the_message() {
        assert_finds("fsck said: bad; giving up", "replace the disk", |all| {
            report(all)["problem"] = json!("fsck said: bad; giving up; replace the disk");
            report(all)["cure"] = json!("replace the disk");
        });
        assert_finds("fsck said: bad; giving up", "dmesg", |all| {
            report(all)["problem"] = json!("fsck said: bad; giving up")
        });
    }

    #[test]
    fn a_pod_that_is_past_a_limit_is_found_behind_kubelets_later_complaint() {
        assert_finds("pod p cannot mount it: too many", "split the pod", |all| {
            bind(all, "a", "n");
            all["claims"][0]["spec"]["accessModes"] = json!(["ReadWriteMany"]);
            all["volumes"][0]["spec"]["csi"]["volumeAttributes"]["shared"] = json!("ext4");
            all["pods"] = json!([{"metadata": {"namespace": "team", "name": "p", "uid": "p"}, "status": {"phase": "Pending"},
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
        assert_finds("no agent runs there", "agent.nodeSelector", |all| all["registrations"] = json!([]));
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
        assert_finds("its agent does not run: ImagePull", "describe pod a", |all| {
            let labels = json!({"app.kubernetes.io/name": "mountwright", "app.kubernetes.io/component": "agent"});
            all["pods"] = json!([{"metadata": {"name": "a", "uid": "a", "labels": labels}, "spec": {"nodeName": "n", "containers": []}}]);
            all["warnings"] = json!([{"metadata": {}, "involvedObject": {"uid": "a"}, "message": "ImagePullBackOff"}]);
        });
        for (words, cure) in [
            ("unable to validate against any security context constraint", "distribution=openshift"),
            ("insufficient quota to match these scopes", "criticalPodsQuota=true"),
            ("admission webhook denied the request", "exempt namespace"),
        ] {
            assert_finds(words, cure, |all| {
                all["daemon_sets"] = json!([{"metadata": {"name": "mountwright-agent", "uid": "d"}}]);
                all["warnings"] = json!([{"metadata": {}, "involvedObject": {"uid": "d"}, "reason": "FailedCreate", "message": words}]);
            });
        }
        assert_finds("runs k3s, but the chart was installed for talos", "distribution=k3s", |all| {
            let machine = &mut all["storage_nodes"][0]["status"]["machine"];
            machine["distribution"] = json!("k3s");
            machine["installedFor"] = json!("talos");
        });
        assert_finds("ours is csi.mountwright.dev", "replace --force", |all| {
            all["classes"][0]["provisioner"] = json!("csi.mountwrigth.dev")
        });
    }
}
