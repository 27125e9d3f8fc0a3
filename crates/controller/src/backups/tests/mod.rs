//! The repository `r` has its Secret, the claim `a/c` has a volume on `n1`, and a node runs two backups at once.

mod dispatch;
mod pod;
mod repositories;
mod requests;

use api::{BackupJob, BackupRepository, LocalVolume, StoredBackup};
use k8s_openapi::api::core::v1::{Node, PersistentVolume, PersistentVolumeClaim, Secret};
use kube::ResourceExt;
use serde_json::{Value, from_value, json};

use super::{testing::*, view::View};
use crate::{
    cluster::testing::{Fixture, OWN_NAMESPACE, bound_claim, bound_volume, conditions, merged},
    config::{BackupSettings, Config},
};

type Scene = Fixture<View>;
type Change = fn(&mut Scene);

fn scene() -> Scene {
    scene_with(BackupSettings { per_node: 2, pod_template: json!({}) })
}

fn scene_with(backups: BackupSettings) -> Scene {
    let mut scene = Fixture::new(Config { backups, ..Config::default() }, View::new);
    install(&mut scene);
    scene.put::<Secret>(secret("a password"));
    scene.put::<PersistentVolumeClaim>(bound_claim("a/c"));
    scene.put::<PersistentVolume>(volume(json!({})));
    scene.put::<LocalVolume>(local("c", json!({})));
    scene
}

fn secret(password: &str) -> Value {
    let data = json!({"RESTIC_PASSWORD": k8s_openapi::ByteString(password.into())});
    json!({"metadata": {"namespace": OWN_NAMESPACE, "name": "keys", "uid": "keys"}, "data": data})
}

/// The PersistentVolume of `a/c`. `changes` are to its spec.
fn volume(changes: Value) -> Value {
    merged(bound_volume("a/c", json!({"node": "n1", "pool": "p", "directory": "/p"})), json!({"spec": changes}))
}

/// `changes` are to its spec.
fn local(claim: &str, changes: Value) -> Value {
    let spec = json!({"state": "Committed", "node": "n1", "pool": "p", "location": {"directory": "/p"}, "size": "100Mi",
        "filesystem": "ext4", "claim": {"namespace": "a", "name": claim, "uid": claim}});
    json!({"metadata": {"name": format!("pvc-{claim}"), "uid": claim}, "spec": merged(spec, changes)})
}

/// The job after it has ended at this time, having failed if there is a reason.
fn ended(job: Value, time: i64, failure: Option<&str>) -> Value {
    let phase = if failure.is_some() { "Failed" } else { "Succeeded" };
    let conditions = conditions(failure.unwrap_or("Done"), "restic's words");
    merged(job, json!({"status": {"phase": phase, "endTime": at(time), "conditions": conditions}}))
}

fn cached_job(scene: &Scene, name: &str) -> BackupJob {
    scene.view.cluster.backups.jobs.get(name).unwrap().0.clone()
}
