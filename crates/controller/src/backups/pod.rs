//! The pod of one attempt at a BackupJob. Unlike other helpers it ends, has an ordinary priority, and goes through the
//! scheduler, which knows where a repository's claim can be mounted and where there is memory to spare.

use api::{
    BackupRepository,
    backup_job::{CACHE_DIR, JOBS_DIR},
    helper::{CLUSTER, JOB_DIR, MEMORY_LIMIT, REPOSITORY_DIR, RESTIC_CACHE_DIR, SECRET_DIR},
    local_volume::Filesystem,
    names::{NODE_LABEL, digest},
};
use k8s_openapi::api::core::v1::Pod;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use super::{
    dispatch::node_of,
    view::{Job, View},
};
use crate::helpers::pod::{CONTAINER, SECRET_VERSION, home, merge};

/// Its value is the job's task.
pub(super) const JOB_LABEL: &str = "mountwright.dev/backup-job";
const SERVICE_ACCOUNT: &str = "mountwright-backup";
/// restic removes its lock within this.
const GRACE_SECONDS: u32 = 30;

/// It is the same for all of a job's attempts, and no other job's in any cluster. restic's locks bear it.
fn host_name(job: &Job) -> String {
    format!("mountwright-{}-{}", job.spec.task.name(), digest(&job.uid().unwrap_or_default()))
}

pub(super) fn name(job: &Job, attempt: u32) -> String {
    format!("{}-{attempt}", host_name(job))
}

pub(super) fn build(view: &View, job: &Job, repository: &BackupRepository) -> serde_json::Result<Pod> {
    let config = &view.config;
    let status = job.status.clone().unwrap_or_default();
    let on_node = |path: String| json!({"hostPath": {"path": format!("{}/{path}", home(&config.kubelet_dir)), "type": "DirectoryOrCreate"}});
    let mut volumes = vec![
        ("secret", SECRET_DIR, json!({"secret": {"secretName": repository.spec.secret_name, "defaultMode": 0o400}})),
        ("cache", RESTIC_CACHE_DIR, on_node(CACHE_DIR.into())),
    ];
    volumes.extend(job.spec.place().map(|_| ("job", JOB_DIR, on_node(format!("{JOBS_DIR}/{}", job.name_any())))));
    let claim = repository
        .spec
        .claim
        .as_ref()
        .map(|claim| json!({"claimName": claim.name, "readOnly": repository.spec.read_only}));
    volumes.extend(claim.map(|claim| ("repository", REPOSITORY_DIR, json!({"persistentVolumeClaim": claim}))));
    let mounts = Vec::from_iter(volumes.iter().map(|(name, path, _)| json!({"name": name, "mountPath": path})));
    let named = |(name, _, mut source): (&str, &str, Value)| {
        source["name"] = name.into();
        source
    };

    let container = json!({
        "name": CONTAINER,
        "image": config.shares.image,
        "command": ["/usr/local/bin/mountwright"],
        "args": ["backup-job", format!("--job={}", job.name_any()), format!("--attempt={}", status.attempts)],
        "env": [
            {"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
            {"name": MEMORY_LIMIT, "valueFrom": {"resourceFieldRef": {"resource": "limits.memory"}}},
            {"name": CLUSTER, "value": view.cluster.id()},
        ],
        "securityContext": security(view, job),
        "volumeMounts": mounts,
    });
    let labels = json!({"app.kubernetes.io/name": "mountwright", "app.kubernetes.io/component": "backup", JOB_LABEL: job.spec.task.name()});
    let own = json!({
        "metadata": {"name": name(job, status.attempts), "labels": labels, "annotations": {SECRET_VERSION: status.secret_version},
            "ownerReferences": [job.0.controller_owner_ref(&())]},
        "spec": {
            "hostname": host_name(job),
            "restartPolicy": "Never",
            "serviceAccountName": SERVICE_ACCOUNT,
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": GRACE_SECONDS,
            // With the node's, the host name or the process ids would not be the job's own.
            "hostNetwork": false,
            "hostPID": false,
            "tolerations": [{"operator": "Exists"}],
            "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [nodes(view, job)]}}},
            "containers": [container],
            "volumes": Vec::from_iter(volumes.into_iter().map(named)),
        },
    });
    let mut pod = json!({"spec": {"containers": [{"name": CONTAINER, "imagePullPolicy": "IfNotPresent"}]}});
    merge(&mut pod, &config.backups.pod_template);
    merge(&mut pod, &own);
    serde_json::from_value(pod)
}

/// Only a job with files attaches a mount, and reads or sets every owner and attribute.
fn security(view: &View, job: &Job) -> Value {
    let restored = job.spec.restore.as_ref().and_then(|order| view.volumes.get(&order.volume_id));
    let filesystem =
        job.spec.backup.as_ref().map(|order| order.volume.filesystem).or(restored.map(|volume| volume.filesystem));
    if filesystem.is_some_and(|filesystem| filesystem != Filesystem::Raw) {
        return json!({"privileged": true, "runAsUser": 0});
    }
    // A repository on a claim may be another user's. SELinux lets no ordinary container use a directory of the node.
    json!({"runAsUser": 0, "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"], "add": ["DAC_OVERRIDE"]},
        "seLinuxOptions": {"type": "spc_t"}})
}

/// The pod tolerates every taint, so this keeps it from the nodes that are down or being drained.
fn nodes(view: &View, job: &Job) -> Value {
    if let Some(node) = node_of(job) {
        return json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
    }
    let all = view.cluster.nodes.all();
    let has_an_open_one = all.iter().any(|node| !node.down && !node.cordoned && node.labels.contains_key(NODE_LABEL));
    let closed = all.iter().filter(|node| node.down || (node.cordoned && has_an_open_one));
    let closed = Vec::from_iter(closed.map(|node| node.name.label()));
    let mut terms = vec![json!({"key": NODE_LABEL, "operator": "Exists"})];
    terms.extend((!closed.is_empty()).then(|| json!({"key": NODE_LABEL, "operator": "NotIn", "values": closed})));
    json!({"matchExpressions": terms})
}
