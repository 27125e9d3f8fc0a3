//! The pods that a StatefulSet would have for its claims. They tie those claims together while it is scaled down.

use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{PersistentVolumeClaim, PersistentVolumeClaimVolumeSource, Pod, Volume},
};
use kube::{ResourceExt, api::ObjectMeta};

/// All are of one namespace. Each pod has only the volumes of its claim templates, and no node.
pub(in crate::moves) fn future_pods(sets: &[StatefulSet], claims: &[PersistentVolumeClaim]) -> Vec<Pod> {
    let mut pods = Vec::new();
    for set in sets.iter().filter(|set| set.metadata.deletion_timestamp.is_none()) {
        let Some(spec) = &set.spec else { continue };
        let templates = Vec::from_iter(spec.volume_claim_templates.iter().flatten().map(ResourceExt::name_any));
        let Some(first) = templates.first() else { continue };
        // Kubernetes names a claim TEMPLATE-SET-ORDINAL, and its pod SET-ORDINAL.
        let prefix = format!("{first}-{}-", set.name_any());
        let ordinal_of = |claim: &PersistentVolumeClaim| claim.name_any().strip_prefix(&prefix)?.parse::<u32>().ok();
        for ordinal in claims.iter().filter_map(ordinal_of) {
            let name = format!("{}-{ordinal}", set.name_any());
            let mut pod_spec = spec.template.spec.clone().unwrap_or_default();
            pod_spec.node_name = None;
            pod_spec.volumes = Some(templates.iter().map(|template| volume(template, &name)).collect());
            let metadata = spec.template.metadata.clone().unwrap_or_default();
            let metadata = ObjectMeta { name: Some(name), namespace: set.namespace(), ..metadata };
            pods.push(Pod { metadata, spec: Some(pod_spec), status: None });
        }
    }
    pods
}

fn volume(template: &str, pod: &str) -> Volume {
    let claim = PersistentVolumeClaimVolumeSource { claim_name: format!("{template}-{pod}"), read_only: None };
    Volume { name: template.into(), persistent_volume_claim: Some(claim), ..Default::default() }
}
