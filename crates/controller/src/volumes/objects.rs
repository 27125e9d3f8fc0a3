//! The objects that we write for a volume.

use api::{
    LocalVolume, VolumeId,
    attributes::Attributes,
    local_volume::{ClaimRef, LocalVolumeSpec, PENDING, State},
    orphan::ORDER,
};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeSpec};
use kube::ResourceExt;
use runtime::ApiError;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Controller, observed::FINALIZER};

/// What the PersistentVolume takes from the claim and the class, which may be gone by then.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Terms {
    pub(super) access_modes: Vec<String>,
    pub(super) reclaim_policy: Option<String>,
    pub(super) mount_options: Option<Vec<String>>,
}

impl Terms {
    pub(super) fn of(local: &LocalVolume) -> Option<Self> {
        serde_json::from_str(local.annotations().get(PENDING)?).ok()
    }
}

pub(super) fn local_volume(id: &VolumeId, spec: LocalVolumeSpec, terms: Option<Terms>) -> LocalVolume {
    let mut local = LocalVolume::labelled(id.as_str(), spec);
    local.metadata.annotations = terms.map(|terms| [(PENDING.into(), json!(terms).to_string())].into());
    local
}

/// Applies a merge patch, unless the object has changed since it was seen.
pub(super) async fn patch(controller: &Controller, local: &LocalVolume, patch: Value) -> Result<LocalVolume, ApiError> {
    controller.client.all().patch(&(&local.metadata).into(), patch).await
}

pub(super) async fn set_state(
    controller: &Controller,
    local: &LocalVolume,
    state: State,
) -> Result<LocalVolume, ApiError> {
    patch(controller, local, json!({"spec": {"state": state}})).await
}

pub(super) fn persistent_volume(local: &LocalVolume, terms: Terms) -> PersistentVolume {
    let LocalVolumeSpec { node, pool, location, size, filesystem, claim, .. } = local.spec.clone();
    let terms = PersistentVolumeSpec {
        access_modes: Some(terms.access_modes),
        claim_ref: claim.as_ref().map(ClaimRef::reference),
        mount_options: terms.mount_options,
        persistent_volume_reclaim_policy: terms.reclaim_policy,
        storage_class_name: claim.map(|claim| claim.storage_class_name),
        ..Default::default()
    };
    let place = Attributes { node, pool, location };
    let mut volume = api::persistent_volume::new(&local.name_any(), &place, size, filesystem, terms);
    volume.annotations_mut().extend(local.uid().map(|uid| (ORDER.into(), uid)));
    // Under Retain too, until the LocalVolume has lost its `PENDING`.
    volume.metadata.finalizers = Some(vec![FINALIZER.into()]);
    volume
}

#[cfg(test)]
pub(super) mod tests {
    use runtime::Cached;
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::observed::{Claim, Persistent};

    pub(in crate::volumes) fn claim(mut spec: Value) -> Claim {
        spec["storageClassName"] = json!("class");
        let object = json!({"metadata": {"namespace": "n", "name": "c", "uid": "1"}, "spec": spec});
        Claim::from_source(from_value(object).unwrap()).unwrap()
    }

    #[test]
    fn a_persistent_volume_holds_enough_to_rebuild_its_local_volume() {
        let spec = json!({"state": "Committed", "node": "n1", "pool": "p", "location": {"directory": "/p"}, "size": "300Mi",
            "filesystem": "xfs"});
        let spec: LocalVolumeSpec = from_value(spec).unwrap();
        for mode in ["ReadWriteOnce", "ReadWriteMany"] {
            let spec = LocalVolumeSpec { claim: Some(claim(json!({"accessModes": [mode]})).to_ref()), ..spec.clone() };
            let terms = Terms { access_modes: vec![mode.into()], reclaim_policy: None, mount_options: None };
            let local = local_volume(&"pvc-1".parse().unwrap(), spec, Some(terms));
            let holder = Persistent::from_source(persistent_volume(&local, Terms::of(&local).unwrap())).unwrap();
            assert_eq!(holder.to_spec(), Some(local.spec));
        }
    }
}
