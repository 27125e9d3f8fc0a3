//! k8s-nfs's label, translated into NFSShares that the pod owns.

use api::{
    NFSShare,
    names::digest,
    nfs_share::{NFSShareSpec, ServiceType, ShareService},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use runtime::{ApiError, events::Notice};
use serde_json::json;

use crate::{
    Controller,
    observed::{FROM_POD, LabelledPod, LabelledVolume},
};

/// Leaves room for a dot and a volume's name within an object's.
const LONGEST_POD_NAME: usize = 253 - 64;

pub(crate) async fn translate(controller: &Controller, key: &str) -> Result<(), ApiError> {
    let Controller { observed, config, .. } = controller;
    let Some((namespace, _)) = key.split_once('/').filter(|_| !config.shares.pod_label_clients.is_empty()) else {
        return Ok(());
    };
    let (shares, pod, mut wanted) =
        (controller.client.within::<NFSShare>(namespace), observed.labelled_pods.get(key), Vec::new());
    for (pod, volume) in pod.iter().flat_map(|pod| pod.volumes.iter().map(move |volume| (pod, volume))) {
        let share = volume.clone().map(|volume| share_for(pod, &volume, &config.shares.pod_label_clients));
        let is_taken =
            |name: &str| observed.shares.get(&format!("{namespace}/{name}")).is_some_and(|other| other.pod.is_none());
        let why = match share {
            Ok(share) if is_taken(&share.name_any()) => {
                format!("another NFSShare has the name {}; delete it", share.name_any())
            }
            Ok(share) => {
                wanted.push(share);
                continue;
            }
            Err(why) => why,
        };
        controller.events.record(pod.reference.clone(), Notice::warning("NotShared", format!("label NFSShare: {why}")));
    }
    for found in observed.shares.find(key) {
        let (found, seen) = (&found.object, (&found.object.metadata).into());
        let same = |share: &mut NFSShare| share.name_any() == found.name_any();
        // A pod of the same name may have come since. It gets its share when this one has gone.
        match wanted.extract_if(.., same).next().filter(|share| share.owner_references() == found.owner_references()) {
            None => shares.delete(&seen).await?,
            // The Service's type and port are the user's to change.
            Some(share)
                if found.spec != (NFSShareSpec { service: found.spec.service.clone(), ..share.spec.clone() }) =>
            {
                let spec = NFSShareSpec { service: found.spec.service.clone(), ..share.spec };
                shares.patch(&seen, json!({"spec": spec})).await.map(drop)?;
            }
            Some(_) => {}
        }
    }
    for share in wanted {
        shares.create(&share).await?;
    }
    Ok(())
}

fn share_for(pod: &LabelledPod, volume: &LabelledVolume, clients: &[String]) -> NFSShare {
    let (name, uid) = (pod.reference.name.clone().unwrap_or_default(), pod.reference.uid.clone().unwrap_or_default());
    let spec = NFSShareSpec {
        claim_name: volume.claim.clone(),
        clients: clients.into(),
        read_only: volume.read_only,
        root_squash: true,
        path: volume.path.clone(),
        service: ShareService { kind: ServiceType::NodePort, node_port: None },
    };
    // A volume's name has no dot, so no two pods' shares can have one name.
    let stem = if name.len() > LONGEST_POD_NAME { digest(&name) } else { name.clone() };
    let mut share = NFSShare::new(&format!("{stem}.{}", volume.name), spec);
    share.metadata.labels = Some([(FROM_POD.into(), "true".into())].into());
    share.metadata.owner_references =
        Some(vec![OwnerReference { api_version: "v1".into(), kind: "Pod".into(), name, uid, ..Default::default() }]);
    share
}
