//! Settings that reach a volume after its claim was admitted, and that we do not obey. Kubernetes accepts
//! them without asking us, so each is refused by an Event on the claim for as long as it is there.

use std::time::Duration;

use api::{attributes, builtin, names::DRIVER, remote_filesystem::FILESYSTEM};
use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolume, PersistentVolumeClaim, PersistentVolumeSpec};
use kube::{Resource, ResourceExt};
use runtime::{Cached, events::Notice};

use super::RESTATE;
use crate::{Controller, Job};

const REASON: &str = "SettingRefused";
/// The watch of PersistentVolumes is seldom further behind that of claims.
const CATCH_UP: Duration = Duration::from_secs(5);

/// A PersistentVolume of our driver that has such settings.
#[derive(Debug, PartialEq)]
pub(crate) struct UnobeyedVolume {
    pub(crate) name: String,
    /// Its claim, or itself while it has none.
    about: ObjectReference,
    refusals: Vec<String>,
}

impl Cached for UnobeyedVolume {
    type Source = PersistentVolume;

    fn from_source(volume: PersistentVolume) -> Option<Self> {
        let spec = volume.spec.as_ref()?;
        let refusals = refusals(spec).filter(|refusals| !refusals.is_empty())?;
        let is_bound = volume.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Bound"));
        let about = match spec.claim_ref.as_ref().filter(|_| is_bound) {
            Some(claim) => builtin::reference(
                "PersistentVolumeClaim",
                claim.namespace.as_deref(),
                claim.name.as_ref()?,
                claim.uid.as_deref(),
            ),
            None => builtin::reference("PersistentVolume", None, &volume.name_any(), volume.uid().as_deref()),
        };
        Some(Self { name: volume.name_any(), about, refusals })
    }
}

/// `None` for another driver's volume.
fn refusals(spec: &PersistentVolumeSpec) -> Option<Vec<String>> {
    let csi = spec.csi.as_ref().filter(|csi| csi.driver == DRIVER)?;
    let class = spec.volume_attributes_class_name.as_deref().filter(|name| !name.is_empty());
    let mut refusals = Vec::from_iter(class.map(|class| class_refusal(class, "PersistentVolume")));
    let secrets = [
        ("nodeStageSecretRef", &csi.node_stage_secret_ref),
        ("nodePublishSecretRef", &csi.node_publish_secret_ref),
        ("nodeExpandSecretRef", &csi.node_expand_secret_ref),
        ("controllerPublishSecretRef", &csi.controller_publish_secret_ref),
        ("controllerExpandSecretRef", &csi.controller_expand_secret_ref),
    ];
    let given = secrets.into_iter().filter(|(_, secret)| secret.is_some());
    refusals.extend(given.map(|(field, _)| attributes::Unobeyed::Secret(field).to_string()));
    let map = csi.volume_attributes.clone().unwrap_or_default();
    // A remote volume's attributes are judged with its grant.
    if !map.contains_key(FILESYSTEM) {
        refusals.extend(attributes::check_all_obeyed(&map).err().map(|refusal| refusal.to_string()));
    }
    Some(refusals)
}

fn class_refusal(class: &str, owner: &str) -> String {
    format!(
        "VolumeAttributesClass {class} is not applied, because Mountwright supports none; remove spec.volumeAttributesClassName from the {owner}"
    )
}

/// A bound claim, of any driver, that names a VolumeAttributesClass. It is found by its volume's name.
#[derive(Debug, PartialEq)]
pub(crate) struct ClaimWithClass {
    pub(crate) volume: String,
    about: ObjectReference,
    class: String,
}

impl Cached for ClaimWithClass {
    type Source = PersistentVolumeClaim;

    fn from_source(claim: PersistentVolumeClaim) -> Option<Self> {
        let spec = claim.spec.as_ref()?;
        let class = spec.volume_attributes_class_name.clone().filter(|name| !name.is_empty())?;
        let is_bound = claim.status.as_ref()?.phase.as_deref() == Some("Bound");
        let about = ObjectReference { resource_version: None, ..claim.object_ref(&()) };
        Some(Self { volume: spec.volume_name.clone().filter(|_| is_bound)?, about, class })
    }

    fn found_by(&self) -> Vec<String> {
        vec![self.volume.clone()]
    }
}

/// Refuses what the PersistentVolume `name` and its claim ask for in vain.
pub(crate) fn refuse(controller: &Controller, name: &str) {
    let observed = &controller.observed;
    let look_again = |delay| controller.queue.add_within(Job::Unobeyed(name.into()), delay);
    let warn = |about: &ObjectReference, message: String| {
        controller.events.record(about.clone(), Notice::warning(REASON, message));
        look_again(RESTATE);
    };
    if let Some(volume) = observed.unobeyed_volumes.get(name) {
        volume.refusals.iter().for_each(|refusal| warn(&volume.about, refusal.clone()));
    }
    for claim in observed.claims_with_class.find(name) {
        let Some(volume) = observed.shareable.get(name) else { return look_again(CATCH_UP) };
        let is_inherited = observed.persistents.get(name).is_some();
        if volume.driver.as_deref() == Some(DRIVER) || is_inherited {
            warn(&claim.about, class_refusal(&claim.class, "claim"));
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn each_secret_reference_is_named_on_a_local_and_on_a_remote_volume() {
        for attributes in [json!({"node": "n", "pool": "p", "directory": "/p"}), json!({"filesystem": "f"})] {
            for call in ["nodeStage", "nodePublish", "nodeExpand", "controllerPublish", "controllerExpand"] {
                let field = format!("{call}SecretRef");
                let csi = json!({"driver": DRIVER, "volumeAttributes": attributes, &field: {"name": "keys"}});
                let found = refusals(&from_value(json!({"csi": csi})).unwrap()).unwrap();
                assert!(matches!(&found[..], [only] if only.contains(&field)), "{field}: {found:?}");
            }
        }
    }
}
