//! k8s-nfs's label on a pod, translated into NFSShares that the pod owns.

use std::{collections::BTreeSet, sync::Arc};

use api::{
    Explain, NFSShare,
    builtin::{claim_name, has_ended},
    names::digest,
    nfs_share::{NFSShareSpec, ServiceType, ShareService},
    node_exports::{InvalidPath, check_path},
};
use k8s_openapi::{
    api::core::v1::{ObjectReference, Pod, VolumeMount},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{Resource, ResourceExt};
use runtime::{ApiError, Cache, Cached, Client, Index, Queue, Selection, events::Recorder};
use serde_json::json;

use super::objects::{FROM_POD, Share};
use crate::feature::{PARALLEL_JOBS, Setup};

pub(super) const NOT_SHARED: &str = "NotShared";
const LABEL: &str = "NFSShare";
/// Leaves room for a dot and a volume's name within an object's name.
const LONGEST_POD_NAME: usize = 253 - 64;

/// A pod with the label, until it ends.
#[derive(Debug, PartialEq)]
struct LabelledPod {
    key: String,
    reference: ObjectReference,
    /// One for each volume that the label names.
    volumes: Vec<Result<LabelledVolume, Unshareable>>,
}

#[derive(Clone, Debug, PartialEq)]
struct LabelledVolume {
    name: String,
    claim: String,
    path: String,
    read_only: bool,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
enum Unshareable {
    #[error("the pod has no volume {0:?}")]
    NoSuchVolume(String),
    #[error("volume {0} is not a claim, and only claims are shared")]
    NotAClaim(String),
    #[error("no container mounts volume {0}, so it has no path to be shared under")]
    NotMounted(String),
    #[error("the pod mounts only a subPath of volume {0}, and NFS cannot confine clients to a directory")]
    SubPath(String),
    #[error(transparent)]
    Path(#[from] InvalidPath),
    #[error("another NFSShare has the name {0}")]
    NameTaken(String),
}

impl Explain for Unshareable {
    fn cure(&self) -> Option<String> {
        match self {
            Self::NoSuchVolume(_) => Some("name entries of spec.volumes, joined by dots".into()),
            Self::Path(error) => error.cure(),
            Self::NameTaken(_) => Some("delete it".into()),
            Self::NotAClaim(_) | Self::NotMounted(_) | Self::SubPath(_) => None,
        }
    }
}

impl Cached for LabelledPod {
    type Source = Pod;

    fn from_source(pod: Pod) -> Option<Self> {
        if pod.metadata.deletion_timestamp.is_some() || has_ended(&pod) {
            return None;
        }
        let names: BTreeSet<&str> = pod.labels().get(LABEL)?.split('.').collect();
        Some(Self {
            key: format!("{}/{}", pod.namespace()?, pod.name_any()),
            reference: ObjectReference { resource_version: None, ..pod.object_ref(&()) },
            volumes: names.into_iter().map(|name| labelled_volume(&pod, name)).collect(),
        })
    }
}

fn labelled_volume(pod: &Pod, name: &str) -> Result<LabelledVolume, Unshareable> {
    let mut volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    let volume = volumes.find(|volume| volume.name == name).ok_or_else(|| Unshareable::NoSuchVolume(name.into()))?;
    let claim = claim_name(pod, volume).ok_or_else(|| Unshareable::NotAClaim(name.into()))?;
    let containers =
        pod.spec.iter().flat_map(|spec| spec.containers.iter().chain(spec.init_containers.iter().flatten()));
    let all_mounts = containers.flat_map(|container| container.volume_mounts.iter().flatten());
    let mounts = Vec::from_iter(all_mounts.filter(|mount| mount.name == name));
    if mounts.is_empty() {
        return Err(Unshareable::NotMounted(name.into()));
    }
    let is_whole = |mount: &&VolumeMount| mount.sub_path.iter().chain(&mount.sub_path_expr).all(String::is_empty);
    let mount = mounts.into_iter().find(is_whole).ok_or_else(|| Unshareable::SubPath(name.into()))?;
    let path = format!("/{}", Vec::from_iter(mount.mount_path.split('/').filter(|part| !part.is_empty())).join("/"));
    check_path(&path)?;
    let claim_read_only = volume.persistent_volume_claim.as_ref().and_then(|source| source.read_only);
    let read_only = mount.read_only == Some(true) || claim_read_only == Some(true);
    Ok(LabelledVolume { name: name.into(), claim, path, read_only })
}

struct Translator {
    /// The networks that each share admits.
    clients: Vec<String>,
    pods: Arc<Cache<LabelledPod>>,
    shares: Arc<Cache<Share>>,
    shares_by_pod: Index<String, Share>,
    client: Client,
    events: Arc<Recorder>,
    /// Of pods' keys.
    queue: Queue<String>,
}

pub(super) fn start(setup: &mut Setup, shares: Arc<Cache<Share>>) {
    let clients = setup.config.shares.pod_label_clients.clone();
    if clients.is_empty() {
        return;
    }
    let translator = Arc::new(Translator {
        clients,
        pods: setup.wiring.cache(Selection::all().labels(LABEL)),
        shares_by_pod: shares.index(Share::pod_key),
        shares,
        client: setup.client.clone(),
        events: setup.events.clone(),
        queue: Queue::default(),
    });
    translator.pods.on_change(&translator, |translator, pod| translator.queue.add(pod.key.clone()));
    translator.shares.on_change(&translator, |translator, share| {
        if let Some(pod) = share.pod_key() {
            translator.queue.add(pod);
        }
    });
    setup.wiring.jobs(&translator, &translator.queue, PARALLEL_JOBS, Translator::reconcile);
}

impl Translator {
    async fn reconcile(self: Arc<Self>, pod_key: String) -> Result<(), ApiError> {
        let Some((namespace, _)) = pod_key.split_once('/') else { return Ok(()) };
        let shares = self.client.within::<NFSShare>(namespace);
        let mut wanted = self.pods.get(&pod_key).map(|pod| self.wanted_shares(&pod, namespace)).unwrap_or_default();
        for found in self.shares_by_pod.get(&pod_key) {
            let found = &found.object;
            let seen = (&found.metadata).into();
            let of_same_name = wanted.extract_if(.., |share| share.name_any() == found.name_any()).next();
            // A new pod of the same name gets its share when the old pod's share has gone.
            let Some(share) = of_same_name.filter(|share| share.owner_references() == found.owner_references()) else {
                shares.delete(&seen).await?;
                continue;
            };
            // The Service's type and port are the user's to change.
            let spec = NFSShareSpec { service: found.spec.service.clone(), ..share.spec };
            if spec != found.spec {
                shares.patch(&seen, json!({"spec": spec})).await?;
            }
        }
        for share in wanted {
            shares.create(&share).await?;
        }
        Ok(())
    }

    /// Also tells the pod of each volume that gets no share.
    fn wanted_shares(&self, pod: &LabelledPod, namespace: &str) -> Vec<NFSShare> {
        let share_of = |volume: LabelledVolume| {
            let share = share_for(pod, &volume, &self.clients);
            match self.shares.get(&format!("{namespace}/{}", share.name_any())) {
                Some(other) if other.pod.is_none() => Err(Unshareable::NameTaken(share.name_any())),
                _ => Ok(share),
            }
        };
        let mut wanted = Vec::new();
        for volume in &pod.volumes {
            match volume.clone().and_then(share_of) {
                Ok(share) => wanted.push(share),
                Err(error) => {
                    self.events.record(pod.reference.clone(), error.problem(NOT_SHARED).context("label NFSShare"))
                }
            }
        }
        wanted
    }
}

fn share_for(pod: &LabelledPod, volume: &LabelledVolume, clients: &[String]) -> NFSShare {
    let name = pod.reference.name.clone().unwrap_or_default();
    let uid = pod.reference.uid.clone().unwrap_or_default();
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_names_whole_claims_that_a_container_mounts() {
        let claims = ["a", "b", "part", "odd", "idle"]
            .map(|name| json!({"name": name, "persistentVolumeClaim": {"claimName": "c"}}));
        let mounts = json!([
            {"name": "a", "mountPath": "/x", "subPath": "x"}, {"name": "a", "mountPath": "/srv//a/"},
            {"name": "b", "mountPath": "/b", "readOnly": true}, {"name": "part", "mountPath": "/p", "subPathExpr": "$(A)"},
            {"name": "odd", "mountPath": "/a\"; }"}, {"name": "tmp", "mountPath": "/tmp"},
        ]);
        let volumes = [&claims[..], &[json!({"name": "tmp", "emptyDir": {}})]].concat();
        let pod = json!({"metadata": {"namespace": "n", "name": "p", "labels": {"NFSShare": "a.b.idle.none.odd.part.tmp"}},
            "spec": {"containers": [{"name": "c", "volumeMounts": mounts}], "volumes": volumes}});
        let found = LabelledPod::from_source(serde_json::from_value(pod).unwrap()).unwrap().volumes;
        let expected = [
            "/srv/a false",
            "/b true",
            "no container",
            "no volume",
            "cannot be an export's path",
            "subPath",
            "not a claim",
        ];
        assert_eq!(found.len(), expected.len());
        for (found, expected) in found.into_iter().zip(expected) {
            let text =
                found.map_or_else(|error| error.to_string(), |volume| format!("{} {}", volume.path, volume.read_only));
            assert!(text.contains(expected), "{text}");
        }
    }
}
