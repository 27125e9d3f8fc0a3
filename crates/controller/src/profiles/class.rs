//! A profile's storage class. We apply only the fields that the profile names, so annotations stay.

use std::collections::BTreeMap;

use api::{
    StorageClassProfile,
    condition::Verdict,
    storage_class_profile::{BindingMode, ClassSpec, ReclaimPolicy},
};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::{Resource, ResourceExt};
use runtime::ApiError;
use serde_json::json;

use super::refused;
use crate::Controller;

pub(super) fn wanted(profile: &StorageClassProfile, defaults: &ClassSpec) -> StorageClass {
    let (own, defaults) = (profile.spec.class.clone().unwrap_or_default(), defaults.clone());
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

/// Whether `found` is the profile's own class, or someone's that does the same. If not, why.
pub(super) fn accept(
    profile: &StorageClassProfile,
    found: &StorageClass,
    wanted: &StorageClass,
) -> Result<bool, Verdict> {
    let is_ours = wanted
        .owner_references()
        .iter()
        .any(|owner| found.owner_references().iter().any(|other| other.uid == owner.uid));
    let grows = profile.spec.class.as_ref().and_then(|class| class.allow_volume_expansion);
    let also = [
        grows
            .is_some_and(|grows| grows != found.allow_volume_expansion.unwrap_or_default())
            .then_some("allowVolumeExpansion"),
        found.allowed_topologies.as_ref().map(|_| "allowedTopologies"),
    ];
    match difference(found, wanted).or(also.into_iter().flatten().next()) {
        Some(field) if !is_ours => Err(Verdict::not_ready(
            "NameClash",
            format!(
                "StorageClass {} exists, and differs in its {field}; delete it, or give the profile another name",
                found.name_any()
            ),
        )),
        _ => Ok(is_ours),
    }
}

pub(super) async fn keep(
    controller: &Controller,
    profile: &StorageClassProfile,
    wanted: &StorageClass,
) -> Result<Result<(), Verdict>, ApiError> {
    let classes = controller.client.all::<StorageClass>();
    let found = match controller.observed.all_classes.get(&wanted.name_any()) {
        Some(found) => found.0.clone(),
        // Unlike an apply, this cannot take over a class that the cache has yet to show.
        None => {
            let making =
                Verdict::not_ready(super::PROGRESSING, format!("StorageClass {} is being made", wanted.name_any()));
            return Ok(refused(classes.create(wanted).await)?.and(Err(making)));
        }
    };
    match accept(profile, &found, wanted) {
        Ok(true)
            if difference(&found, wanted).is_some()
                || found.allow_volume_expansion != wanted.allow_volume_expansion =>
        {
            let mut same = wanted.clone();
            same.metadata.uid = found.metadata.uid;
            refused(classes.apply(&same).await.map(drop))
        }
        outcome => Ok(outcome.map(drop)),
    }
}
