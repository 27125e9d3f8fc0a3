//! A copy of each FUSE filesystem's settings, for as long as pods have it mounted. With that, a helper can be made
//! again after its RemoteFilesystem or even the CRD has been deleted. A finalizer would do the same, but would
//! keep a filesystem from being deleted and created again while its pods run.

use api::{names::digest, remote_filesystem::Fuse};
use k8s_openapi::{api::apps::v1::ControllerRevision, apimachinery::pkg::runtime::RawExtension};
use kube::api::ObjectMeta;
use runtime::{ApiError, Cached, client::Revision};
use serde_json::json;

use super::{Remotes, view::View};

/// Marks the ControllerRevisions that are such copies.
pub(super) const LABEL: &str = "mountwright.dev/kept-spec";

#[derive(Debug, PartialEq)]
pub(super) struct KeptSpec {
    revision: Revision,
    pub(super) filesystem: String,
    pub(super) fuse: Fuse,
}

impl Cached for KeptSpec {
    type Source = ControllerRevision;

    fn from_source(object: ControllerRevision) -> Option<Self> {
        let RawExtension(mut data) = object.data?;
        Some(Self {
            revision: (&object.metadata).into(),
            filesystem: data["filesystem"].as_str()?.into(),
            fuse: serde_json::from_value(data["fuse"].take()).ok()?,
        })
    }
}

pub(super) fn name_of(filesystem: &str) -> String {
    format!("mountwright-filesystem-{}", digest(filesystem))
}

#[derive(Debug)]
enum Step {
    Nothing,
    Create(Box<ControllerRevision>),
    /// Its data cannot be changed, so an outdated one is deleted first.
    Delete(Revision),
}

impl Remotes {
    pub(super) async fn keep_spec(&self, filesystem: &str) -> Result<(), ApiError> {
        let objects = self.client.within::<ControllerRevision>(&self.view.config.namespace);
        match plan(&self.view, filesystem) {
            Step::Nothing => Ok(()),
            Step::Create(object) => objects.create(&object).await.map(drop),
            Step::Delete(revision) => objects.delete(&revision).await,
        }
    }
}

fn plan(view: &View, name: &str) -> Step {
    let nodes = view.cluster.storage_nodes.all();
    let mut grants = nodes.iter().flat_map(|node| &node.spec.remotes);
    // A StorageNode that has been deleted is about to be written again, and its grants with it.
    let knows_all_grants = nodes.len() >= view.cluster.nodes.all().len();
    let is_granted = grants.any(|grant| grant.filesystem == name && !grant.is_shared_volume());
    let filesystem = view.filesystems.get(name);
    match (view.kept_spec(name), filesystem.as_ref().map(|found| found.spec.fuse.as_ref())) {
        (Some(kept), _) if !is_granted && knows_all_grants => Step::Delete(kept.revision.clone()),
        (Some(kept), Some(current)) if current != Some(&kept.fuse) => Step::Delete(kept.revision.clone()),
        (None, Some(Some(fuse))) if is_granted => Step::Create(Box::new(ControllerRevision {
            metadata: ObjectMeta {
                name: Some(name_of(name)),
                labels: Some([(LABEL.into(), "true".into())].into()),
                ..Default::default()
            },
            data: Some(RawExtension(json!({"filesystem": name, "fuse": fuse}))),
            revision: 1,
        })),
        _ => Step::Nothing,
    }
}

#[cfg(test)]
mod tests {
    use api::{RemoteFilesystem, StorageNode};
    use k8s_openapi::api::core::v1::{PersistentVolume, Pod};

    use super::*;
    use crate::{
        cluster::testing::{OWN_NAMESPACE, merged, pod},
        remotes::{
            clients,
            testing::{filesystem, grant, scene},
        },
    };

    #[test]
    fn a_pod_that_has_its_mount_gets_a_helper_whatever_has_been_deleted() {
        let mut scene = scene();
        scene.put::<StorageNode>(json!({"metadata": {"name": "n2"}, "spec": {}}));
        assert!(matches!(plan(&scene.view, "f"), Step::Nothing));
        scene.put::<Pod>(pod("a/p", Some("n1"), &["c"]));
        let in_use = || Some(json!({"inUse": true}));
        grant(&mut scene, &[], in_use());
        let Step::Create(copy) = plan(&scene.view, "f") else { panic!("no copy is made") };
        scene.put::<ControllerRevision>(merged(json!(copy), json!({"metadata": {"namespace": OWN_NAMESPACE}})));

        scene.put::<RemoteFilesystem>(filesystem(json!({"fuse": {"image": "newer"}})));
        assert!(matches!(plan(&scene.view, "f"), Step::Delete(_)));
        scene.remove::<RemoteFilesystem>("f");
        scene.remove::<PersistentVolume>("pvc-c");
        let grants = grant(&mut scene, &[], in_use());
        assert!(matches!(plan(&scene.view, "f"), Step::Nothing));
        let node = scene.view.cluster.nodes.get("n1").unwrap();
        assert!(clients::wanted(&scene.view, &node, grants.clients)[0].recipe.is_some());

        scene.remove::<Pod>("a/p");
        grant(&mut scene, &[], None);
        assert!(matches!(plan(&scene.view, "f"), Step::Delete(_)));
    }
}
