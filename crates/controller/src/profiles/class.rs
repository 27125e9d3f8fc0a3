//! A profile's storage class. We apply only the fields that the profile names, so annotations stay.

use std::collections::BTreeMap;

use api::{
    Problem, StorageClassProfile,
    storage_class_profile::{BindingMode, ClassSpec, ReclaimPolicy},
};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::{Resource, ResourceExt};
use serde_json::json;

use super::{Profiles, Setback};

pub(super) fn wanted(profile: &StorageClassProfile, defaults: &ClassSpec) -> StorageClass {
    let own = profile.spec.class.clone().unwrap_or_default();
    let defaults = defaults.clone();
    let text = |value: serde_json::Value| value.as_str().map(String::from);
    let mut class = StorageClass {
        provisioner: own.provisioner.or(defaults.provisioner).unwrap_or_default(),
        // The API server stores an empty map as none, and would take it for a change.
        parameters: Some(defaults.parameters.into_iter().chain(own.parameters).collect())
            .filter(|map: &BTreeMap<_, _>| !map.is_empty()),
        mount_options: Some(if own.mount_options.is_empty() { defaults.mount_options } else { own.mount_options }),
        reclaim_policy: text(json!(own.reclaim_policy.unwrap_or(ReclaimPolicy::Retain))),
        volume_binding_mode: text(json!(
            own.volume_binding_mode.or(defaults.volume_binding_mode).unwrap_or(BindingMode::Immediate)
        )),
        allow_volume_expansion: own.allow_volume_expansion.or(defaults.allow_volume_expansion).or(Some(false)),
        ..Default::default()
    };
    class.metadata.name = profile.metadata.name.clone();
    class.metadata.owner_references = profile.owner_ref(&()).map(|owner| vec![owner]);
    class
}

/// The first field in which a class does something else for its volumes.
fn difference(one: &StorageClass, other: &StorageClass) -> Option<&'static str> {
    let fields = |class: &StorageClass| {
        [
            ("provisioner", json!(class.provisioner)),
            ("parameters", json!(class.parameters.clone().unwrap_or_default())),
            ("reclaimPolicy", json!(class.reclaim_policy)),
            ("volumeBindingMode", json!(class.volume_binding_mode)),
            ("mountOptions", json!(class.mount_options.clone().unwrap_or_default())),
        ]
    };
    fields(one).into_iter().zip(fields(other)).find(|(one, other)| one != other).map(|((name, _), _)| name)
}

/// Whether the profile has made this class.
fn is_owned(found: &StorageClass, profile: &StorageClassProfile) -> bool {
    found.owner_references().iter().any(|owner| Some(&owner.uid) == profile.metadata.uid.as_ref())
}

/// A class of the profile's name serves if it is the profile's own, or someone else's that does the same.
pub(super) fn check_usable(
    profile: &StorageClassProfile,
    found: &StorageClass,
    wanted: &StorageClass,
) -> Result<(), Problem> {
    let wanted_expansion = profile.spec.class.as_ref().and_then(|class| class.allow_volume_expansion);
    let field = if is_owned(found, profile) {
        return Ok(());
    } else if let Some(field) = difference(found, wanted) {
        field
    } else if wanted_expansion.is_some_and(|wanted| wanted != found.allow_volume_expansion.unwrap_or_default()) {
        "allowVolumeExpansion"
    } else if found.allowed_topologies.is_some() {
        "allowedTopologies"
    } else {
        return Ok(());
    };
    Err(Problem::new("NameClash", format!("StorageClass {} exists, and differs in its {field}", found.name_any()))
        .with_cure("delete it, or give the profile another name"))
}

impl Profiles {
    pub(super) async fn keep_class(&self, profile: &StorageClassProfile, wanted: &StorageClass) -> Result<(), Setback> {
        let classes = self.client.all::<StorageClass>();
        let Some(found) = self.classes.get(&wanted.name_any()) else {
            // Unlike an apply, this cannot take over a class that the cache has yet to show.
            classes.create(wanted).await?;
            return Err(
                Problem::new(super::PROGRESSING, format!("StorageClass {} is being made", wanted.name_any())).into()
            );
        };
        check_usable(profile, &found, wanted)?;
        let has_drifted =
            difference(&found, wanted).is_some() || found.allow_volume_expansion != wanted.allow_volume_expansion;
        if is_owned(&found, profile) && has_drifted {
            // With the UID, the apply fails if the class has been replaced by someone else's meanwhile.
            let mut update = wanted.clone();
            update.metadata.uid = found.uid();
            classes.apply(&update).await?;
        }
        Ok(())
    }
}
