use api::names::NODE_LABEL;
use runtime::cache::Whole;

use super::*;
use crate::{
    backups::pod::build,
    cluster::testing::{node, node_that_is_down},
};

const TASKS: [&str; 6] = ["Backup", "Restore", "List", "Forget", "Prune", "Check"];

fn pod_of(scene: &Scene, job: Value) -> Value {
    let repository = scene.view.cluster.backups.repositories.get("r").unwrap();
    let job = merged(job, json!({"status": {"secretVersion": "1"}}));
    json!(build(&scene.view, &Whole(from_value(job).unwrap()), &repository).unwrap())
}

fn node_term(pod: &Value) -> &Value {
    &pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"][0]
}

#[test]
fn only_a_job_with_files_is_privileged() {
    for filesystem in ["ext4", "xfs", "none"] {
        let mut scene = scene();
        scene.put::<LocalVolume>(local("c", json!({"filesystem": filesystem})));
        for task in TASKS {
            let mut job = job("j", task);
            if task == "Backup" {
                job["spec"]["backup"]["volume"]["filesystem"] = filesystem.into();
            }
            let security = &pod_of(&scene, job)["spec"]["containers"][0]["securityContext"];
            let has_files = ["Backup", "Restore"].contains(&task) && filesystem != "none";
            assert_eq!(security["privileged"] == true, has_files, "{task} {filesystem}");
            let is_confined =
                security["allowPrivilegeEscalation"] == false && security["capabilities"]["drop"] == json!(["ALL"]);
            assert_eq!(is_confined, !has_files, "{task} {filesystem}");
        }
    }
}

#[test]
fn the_secret_reaches_the_pod_only_as_files_that_root_reads() {
    for task in TASKS {
        let mut pod = pod_of(&scene(), job("j", task));
        let volume = pod["spec"]["volumes"][0].take();
        assert_eq!(volume["secret"], json!({"secretName": "keys", "defaultMode": 0o400}));
        let encoded = secret("a password")["data"]["RESTIC_PASSWORD"].to_string();
        for words in ["keys", "a password", encoded.trim_matches('"'), "secretKeyRef", "envFrom"] {
            assert!(!pod.to_string().contains(words), "{words} is in {pod}");
        }
    }
}

#[test]
fn a_template_sets_the_resources_but_cannot_change_what_keeps_locks_apart() {
    let resources = json!({"requests": {"cpu": "50m"}, "limits": {"memory": "2Gi"}});
    let container = json!({"name": "client", "resources": resources, "command": ["sh"]});
    let spec = json!({"containers": [container], "hostPID": true, "hostNetwork": true, "hostname": "h", "restartPolicy": "Always"});
    let templated = scene_with(BackupSettings { per_node: 2, pod_template: json!({"spec": spec}) });
    let mut expected = pod_of(&scene(), job("j", "Prune"));
    expected["spec"]["containers"][0]["resources"] = resources;
    assert_eq!(pod_of(&templated, job("j", "Prune")), expected);
}

#[test]
fn a_jobs_attempts_share_a_host_name_that_no_other_job_has() {
    let [first, second, other] = [("j", 1), ("j", 2), ("later", 1)].map(|(uid, attempts)| {
        pod_of(
            &scene(),
            merged(job("j", "Backup"), json!({"metadata": {"uid": uid}, "status": {"attempts": attempts}})),
        )
    });
    assert_eq!(first["spec"]["hostname"], second["spec"]["hostname"]);
    assert_ne!(first["spec"]["hostname"], other["spec"]["hostname"]);
    assert_ne!(first["metadata"]["name"], second["metadata"]["name"]);
}

#[test]
fn a_pod_runs_beside_its_volume_or_where_its_last_attempt_ran() {
    let resumed = merged(job("j", "Prune"), json!({"status": {"node": "n2"}}));
    for (job, node) in [(job("j", "Backup"), "n1"), (job("j", "Restore"), "n1"), (resumed, "n2")] {
        assert_eq!(node_term(&pod_of(&scene(), job))["matchFields"][0]["values"], json!([node]));
    }
}

#[test]
fn maintenance_avoids_nodes_that_are_down_and_cordoned_ones_while_there_is_another() {
    let cordoned = |name| merged(node(name), json!({"spec": {"unschedulable": true}}));
    for (nodes, avoided) in [
        ([node("n1"), node("n2")], Value::Null),
        ([node_that_is_down("n1"), node("n2")], json!(["n1"])),
        ([node("n1"), cordoned("n2")], json!(["n2"])),
        ([node_that_is_down("n1"), cordoned("n2")], json!(["n1"])),
    ] {
        let mut scene = scene();
        nodes.into_iter().for_each(|node| scene.put::<Node>(node));
        let pod = pod_of(&scene, job("j", "List"));
        let terms = &node_term(&pod)["matchExpressions"];
        assert_eq!((&terms[0]["key"], &terms[1]["values"]), (&json!(NODE_LABEL), &avoided));
    }
}

#[test]
fn the_claim_of_a_read_only_repository_is_mounted_read_only() {
    for read_only in [false, true] {
        let mut scene = scene();
        let spec = json!({"url": null, "claim": {"name": "store"}, "readOnly": read_only});
        scene.put::<BackupRepository>(repository(json!({"spec": spec})));
        let pod = pod_of(&scene, job("j", "Restore"));
        let claim = pod["spec"]["volumes"].as_array().unwrap().iter().find_map(|one| one.get("persistentVolumeClaim"));
        assert_eq!(claim, Some(&json!({"claimName": "store", "readOnly": read_only})));
    }
}
