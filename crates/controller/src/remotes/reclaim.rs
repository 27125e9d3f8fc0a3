//! Deletes a released PersistentVolume on a remote filesystem, after a node has erased its directory. Only a
//! directory that is named after its own PersistentVolume is ever erased.

use std::{path::Path, sync::Arc, time::Duration};

use api::{
    NodeName, Problem,
    node_remotes::RemoteClient,
    persistent_volume::{FINALIZER, NOT_DELETED},
};
use k8s_openapi::api::core::v1::PersistentVolume;
use runtime::{ApiError, Cached, client::Revision, events::RECHECK};

use super::{
    Job, Remotes, assignment,
    view::{RemoteVolume, View, missing_filesystem},
};
use crate::helpers::Helper;

/// How often we look whether a departing client has finished its uploads.
const UPLOAD_CHECK: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq)]
enum Step {
    DeletePv,
    AwaitUploads,
    /// Have this node erase the directory.
    Assign(NodeName),
    AwaitAgent,
    Warn(Problem),
}

impl Remotes {
    pub(super) async fn reclaim(&self, name: &str) -> Result<(), ApiError> {
        let volume = self.view.volumes.get(name);
        let Some(volume) = volume.clone().filter(|volume| volume.deleted_claim.is_some()) else {
            self.assign_erasure(name, None);
            // The API server takes no new finalizer on an object that is being deleted.
            let is_wrong = |volume: &Arc<RemoteVolume>| {
                volume.needs_finalizer != volume.has_finalizer() && !(volume.needs_finalizer && volume.terminating)
            };
            if let Some(volume) = volume.filter(is_wrong) {
                self.set_finalizer(&volume, volume.needs_finalizer).await?;
            }
            return Ok(());
        };
        let assigned = self.erasures.lock().get(name).cloned();
        match plan(&self.view, &volume, assigned.as_ref()) {
            Step::DeletePv => self.delete_volume(&volume).await?,
            Step::AwaitUploads => self.queue.add_within(Job::Reclaim(name.into()), UPLOAD_CHECK),
            Step::Assign(node) => {
                if self.read_volume(name).await?.as_ref() == Some(&*volume) {
                    self.assign_erasure(name, Some(node));
                }
            }
            Step::AwaitAgent => {}
            Step::Warn(problem) => {
                let problem = problem.with_reason(NOT_DELETED).context("the volume's directory has not been erased");
                self.events.record(volume.reference(), problem);
                self.queue.add_within(Job::Reclaim(name.into()), RECHECK);
            }
        }
        Ok(())
    }

    /// The finalizer goes first: after a crash in between, the object is still there and still asks for this.
    async fn delete_volume(&self, volume: &RemoteVolume) -> Result<(), ApiError> {
        let revision =
            if volume.has_finalizer() { self.set_finalizer(volume, false).await? } else { volume.revision.clone() };
        if volume.terminating { Ok(()) } else { self.client.all::<PersistentVolume>().delete(&revision).await }
    }

    async fn set_finalizer(&self, volume: &RemoteVolume, present: bool) -> Result<Revision, ApiError> {
        let volumes = self.client.all::<PersistentVolume>();
        Ok((&volumes.set_finalizer(&volume.revision, &volume.finalizers, FINALIZER, present).await?.metadata).into())
    }

    /// An agent erases what its StorageNode names, so each new name is confirmed with the API server. After etcd is
    /// restored, our cache of StorageNodes can be current while that of PersistentVolumes is not.
    pub(super) async fn drop_unconfirmed_erasures(
        &self,
        node: &NodeName,
        grants: &mut [RemoteClient],
    ) -> Result<(), ApiError> {
        let storage_node = self.view.cluster.storage_nodes.get(node.as_str());
        let stored = storage_node.as_ref().map_or(&[][..], |found| &found.spec.remotes);
        for grant in grants {
            for name in std::mem::take(&mut grant.erase) {
                let is_stored = stored.iter().any(|stored| stored.erase.contains(&name));
                if is_stored || self.read_volume(&name).await?.is_some_and(|live| live.deleted_claim.is_some()) {
                    grant.erase.push(name);
                }
            }
        }
        Ok(())
    }

    async fn read_volume(&self, name: &str) -> Result<Option<RemoteVolume>, ApiError> {
        Ok(self.client.all::<PersistentVolume>().get(name).await?.and_then(RemoteVolume::from_source))
    }

    fn assign_erasure(&self, volume: &str, node: Option<NodeName>) {
        let before = match &node {
            Some(node) => self.erasures.lock().insert(volume.into(), node.clone()),
            None => self.erasures.lock().remove(volume),
        };
        for changed in before.iter().chain(&node) {
            self.grants_changed(changed);
        }
    }
}

/// `assigned` is the node that has been asked to erase the directory.
fn plan(view: &View, volume: &RemoteVolume, assigned: Option<&NodeName>) -> Step {
    if !owns_directory(view, volume) {
        return Step::DeletePv;
    }
    let serving = assigned.filter(|node| view.cluster.is_serving(node));
    let Some(storage_node) = serving.and_then(|node| view.cluster.storage_nodes.get(node.as_str())) else {
        return choose_node(view, volume);
    };
    let directory = &volume.revision.name;
    let Some(grant) = storage_node.spec.remotes.iter().find(|grant| grant.erase.contains(directory)) else {
        return Step::AwaitAgent;
    };
    let report = storage_node.report_on_client(&grant.name);
    if report.is_some_and(|report| report.erased.contains(directory)) {
        return Step::DeletePv;
    }
    let erase_problem = report.and_then(|report| Some(Problem::new(NOT_DELETED, report.erase_problem.as_ref()?)));
    let problem = erase_problem.or_else(|| report?.to_problem()).or_else(|| grant.to_problem());
    problem.map_or(Step::AwaitAgent, Step::Warn)
}

/// Whether the directory is this volume's alone, and may be changed.
fn owns_directory(view: &View, volume: &RemoteVolume) -> bool {
    let name = &volume.revision.name;
    let is_inside = |other: &RemoteVolume| other.path.as_ref().is_ok_and(|path| Path::new(path).starts_with(name));
    let others = view.volumes_by_filesystem.get(&volume.filesystem);
    let holds_another_volume = others.iter().any(|other| other.revision.name != *name && is_inside(other));
    let is_read_only = view.filesystems.get(&volume.filesystem).is_some_and(|found| found.spec.read_only);
    volume.path.as_ref() == Ok(name) && !holds_another_volume && !is_read_only
}

fn choose_node(view: &View, volume: &RemoteVolume) -> Step {
    let cluster = &view.cluster;
    let names = assignment::writers_of(&volume.filesystem, &volume.revision.name);
    let writers = Vec::from_iter(names.iter().flat_map(|name| view.helpers.of_client(name)));
    // What a departing client uploads would bring the directory back.
    let is_uploading = |helper: &Helper| {
        let has_pods = view.report_on(&helper.node, &helper.client).is_some_and(|report| report.in_use);
        helper.terminating && cluster.is_serving(&helper.node) && !has_pods
    };
    if writers.iter().any(|helper| is_uploading(helper)) {
        return Step::AwaitUploads;
    }
    if view.filesystems.get(&volume.filesystem).is_none() {
        return Step::Warn(missing_filesystem(&volume.filesystem));
    }
    // Best is a node that has the filesystem mounted, because its client may still hold writes to the directory.
    let has_client = |node: &NodeName| writers.iter().any(|helper| helper.node == *node);
    let candidates = cluster.nodes.all().into_iter().filter(|node| cluster.is_serving(&node.name));
    match candidates.max_by_key(|node| (has_client(&node.name), !node.cordoned, !node.tainted)) {
        Some(node) => Step::Assign(node.name.clone()),
        None => Step::Warn(Problem::new(NOT_DELETED, "no node's agent is running")),
    }
}

#[cfg(test)]
mod tests {
    use api::RemoteFilesystem;
    use k8s_openapi::api::core::v1::{Node, Pod};
    use serde_json::json;

    use super::*;
    use crate::{
        cluster::testing::{DELETED, cached, merged, node_that_is_down},
        remotes::testing::{Scene, filesystem, grant, helper, released, scene, volume},
    };

    #[test]
    fn a_volume_is_deleted_only_if_we_made_it_and_its_claim_was_deleted_under_delete() {
        for (changes, is_deleted) in [
            (json!({}), true),
            (json!({"status": {"phase": "Bound"}}), false),
            (json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}}), false),
            (json!({"spec": {"claimRef": {"uid": null}}}), false),
            (json!({"metadata": {"annotations": null}}), false),
        ] {
            let volume: RemoteVolume = cached(merged(released("a/c"), changes.clone()));
            assert_eq!(volume.deleted_claim.is_some(), is_deleted, "{changes}");
        }
    }

    #[test]
    fn only_a_volumes_own_directory_is_erased_and_by_the_best_node() {
        fn with_path(volume: serde_json::Value, path: &str) -> serde_json::Value {
            merged(volume, json!({"spec": {"csi": {"volumeAttributes": {"path": path}}}}))
        }
        type Change = fn(&mut Scene);
        let by = |node: &str| Step::Assign(node.into());
        let cases: [(Change, Step); 9] = [
            (|_| (), by("n2")),
            (|scene| scene.put::<Pod>(helper("h", "n1", json!({}))), by("n1")),
            (|scene| scene.put::<Node>(node_that_is_down("n2")), by("n1")),
            (|scene| scene.put::<Pod>(helper("h", "n1", json!({"deletionTimestamp": DELETED}))), Step::AwaitUploads),
            (|scene| scene.put::<PersistentVolume>(with_path(released("a/c"), "a/c")), Step::DeletePv),
            (|scene| scene.put::<PersistentVolume>(with_path(volume("a/d"), "pvc-c/inner")), Step::DeletePv),
            (|scene| scene.put::<PersistentVolume>(with_path(volume("a/d"), "pvc-c2")), by("n2")),
            (|scene| scene.put::<RemoteFilesystem>(filesystem(json!({"readOnly": true}))), Step::DeletePv),
            (|scene| scene.remove::<RemoteFilesystem>("f"), Step::Warn(missing_filesystem("f"))),
        ];
        for (change, expected) in cases {
            let mut scene = scene();
            scene.put::<PersistentVolume>(released("a/c"));
            change(&mut scene);
            assert_eq!(plan(&scene.view, &scene.view.volumes.get("pvc-c").unwrap(), None), expected);
        }
    }

    #[test]
    fn the_object_goes_only_when_the_agent_says_that_its_directory_has() {
        for (report, expected) in [
            (None, Step::AwaitAgent),
            (Some(json!({"erased": ["pvc-other"]})), Step::AwaitAgent),
            (Some(json!({"erased": ["pvc-c"]})), Step::DeletePv),
            (Some(json!({"eraseProblem": "busy"})), Step::Warn(Problem::new(NOT_DELETED, "busy"))),
        ] {
            let mut scene = scene();
            scene.put::<PersistentVolume>(released("a/c"));
            grant(&mut scene, &["pvc-c"], report);
            let volume = scene.view.volumes.get("pvc-c").unwrap();
            assert_eq!(plan(&scene.view, &volume, Some(&"n1".into())), expected);
            scene.put::<Node>(node_that_is_down("n1"));
            assert_eq!(plan(&scene.view, &volume, Some(&"n1".into())), Step::Assign("n2".into()));
        }
    }
}
