//! What the controller knows for NFS: what each claim's volume is, the pods that ask for a share by
//! label, and our Services.

use api::{
    NFSShare, NodeName,
    attributes::{Attributes, SHARED},
    builtin::{self, claim_name, has_ended},
    names::DRIVER,
    nfs_share::ServiceType,
};
use k8s_openapi::{
    api::core::v1::{self as core, ObjectReference, PersistentVolume, Pod},
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::{Resource, ResourceExt};
use runtime::{Cached, client::Revision};

use super::CLIENT;

/// k8s-nfs's label on a pod.
pub(crate) const POD_LABEL: &str = "NFSShare";
/// Marks a share that we made from that label.
pub(crate) const FROM_POD: &str = "mountwright.dev/from-pod-label";
/// The term of every ReadWriteMany volume.
pub(crate) const SHARED_VOLUMES: &str = "shared";

/// Any PersistentVolume, found by its claim's key while it is bound.
#[derive(Debug, PartialEq)]
pub(crate) struct ShareableVolume {
    pub(crate) name: String,
    pub(crate) claim: Option<String>,
    pub(crate) class: Option<String>,
    pub(crate) driver: Option<String>,
    pub(crate) read_only: bool,
    /// Or why it cannot be exported.
    pub(crate) source: Result<Source, String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Source {
    Local {
        id: String,
        node: NodeName,
        mount_options: Vec<String>,
        shared: bool,
    },
    /// It can be had only from a pod's mount.
    Borrowed,
}

impl Cached for ShareableVolume {
    type Source = PersistentVolume;

    fn from_source(volume: PersistentVolume) -> Option<Self> {
        let (name, bound) = (volume.name_any(), volume.status?.phase.as_deref() == Some("Bound"));
        let spec = volume.spec?;
        let read_only = api::persistent_volume::is_read_only(&spec);
        let (class, driver) = (spec.storage_class_name, spec.csi.as_ref().map(|csi| csi.driver.clone()));
        let source = match spec.csi {
            _ if spec.volume_mode.as_deref() == Some("Block") => Err("it is a block device, not a filesystem".into()),
            None => Err("it is not a CSI driver's, and may be only a directory of a larger filesystem".into()),
            Some(csi) => {
                let map = csi.volume_attributes.unwrap_or_default();
                Ok(Attributes::parse(&map).ok().filter(|_| csi.driver == DRIVER).map_or(Source::Borrowed, |found| {
                    let (mount_options, shared) = (spec.mount_options.unwrap_or_default(), map.contains_key(SHARED));
                    Source::Local { id: csi.volume_handle, node: found.node, mount_options, shared }
                }))
            }
        };
        let claim = spec.claim_ref.as_ref().filter(|_| bound).and_then(api::persistent_volume::claim_key);
        Some(Self { name, claim, class, driver, read_only, source })
    }

    fn found_by(&self) -> Vec<String> {
        self.claim.iter().cloned().chain(self.is_shared().then(|| SHARED_VOLUMES.into())).collect()
    }
}

impl ShareableVolume {
    pub(crate) fn is_shared(&self) -> bool {
        matches!(self.source, Ok(Source::Local { shared: true, .. }))
    }
}

/// An NFSShare, found by the key of the pod whose label it stands for.
#[derive(Debug, PartialEq)]
pub(crate) struct Share {
    pub(crate) object: NFSShare,
    pub(crate) pod: Option<ObjectReference>,
}

impl Cached for Share {
    type Source = NFSShare;

    fn from_source(object: NFSShare) -> Option<Self> {
        let owner = object.owner_references().iter().find(|owner| owner.kind == "Pod");
        let pod = owner.filter(|_| object.labels().contains_key(FROM_POD)).map(|owner| {
            builtin::reference("Pod", object.metadata.namespace.as_deref(), &owner.name, Some(&owner.uid))
        });
        Some(Self { object, pod })
    }

    fn found_by(&self) -> Vec<String> {
        self.pod_key().into_iter().collect()
    }
}

impl Share {
    pub(crate) fn namespace(&self) -> &str {
        self.object.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub(crate) fn key(&self) -> String {
        format!("{}/{}", self.namespace(), self.object.name_any())
    }

    pub(crate) fn pod_key(&self) -> Option<String> {
        Some(format!("{}/{}", self.namespace(), self.pod.as_ref()?.name.as_ref()?))
    }
}

/// A pod with the label, until it ends.
#[derive(Debug, PartialEq)]
pub(crate) struct LabelledPod {
    pub(crate) key: String,
    pub(crate) reference: ObjectReference,
    /// For each volume that the label names: what to share, or why not.
    pub(crate) volumes: Vec<Result<LabelledVolume, String>>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LabelledVolume {
    pub(crate) name: String,
    pub(crate) claim: String,
    pub(crate) path: String,
    pub(crate) read_only: bool,
}

impl Cached for LabelledPod {
    type Source = Pod;

    fn from_source(pod: Pod) -> Option<Self> {
        if pod.metadata.deletion_timestamp.is_some() || has_ended(&pod) {
            return None;
        }
        let names: std::collections::BTreeSet<&str> = pod.labels().get(POD_LABEL)?.split('.').collect();
        Some(Self {
            key: format!("{}/{}", pod.namespace()?, pod.name_any()),
            reference: ObjectReference { resource_version: None, ..pod.object_ref(&()) },
            volumes: names.into_iter().map(|name| labelled_volume(&pod, name)).collect(),
        })
    }
}

fn labelled_volume(pod: &Pod, name: &str) -> Result<LabelledVolume, String> {
    let spec = pod.spec.clone().unwrap_or_default();
    let volume = spec.volumes.iter().flatten().find(|volume| volume.name == name);
    let volume = volume
        .ok_or_else(|| format!("the pod has no volume {name:?}; name entries of spec.volumes, joined by dots"))?;
    let claim =
        claim_name(pod, volume).ok_or_else(|| format!("volume {name} is not a claim, and only those are shared"))?;
    let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let mut mounts = containers
        .flat_map(|container| container.volume_mounts.iter().flatten())
        .filter(|mount| mount.name == name)
        .peekable();
    mounts.peek().ok_or_else(|| format!("no container mounts volume {name}, so it has no path to be shared under"))?;
    let whole = mounts.find(|mount| mount.sub_path.iter().chain(&mount.sub_path_expr).all(String::is_empty));
    let mount = whole.ok_or_else(|| {
        format!("the pod mounts only a subPath of volume {name}, and NFS cannot confine clients to a directory")
    })?;
    let path = format!("/{}", Vec::from_iter(mount.mount_path.split('/').filter(|part| !part.is_empty())).join("/"));
    api::node_exports::check_path(&path).map_err(|error| api::Explain::problem(&error, "Invalid").to_string())?;
    let claim_read_only = volume.persistent_volume_claim.as_ref().and_then(|source| source.read_only);
    Ok(LabelledVolume {
        name: name.into(),
        claim,
        path,
        read_only: [mount.read_only, claim_read_only].contains(&Some(true)),
    })
}

/// The name of a server's port in its pod.
pub(crate) const NFS_PORT_NAME: &str = "nfs";

/// A Service in front of an export's server.
#[derive(Debug, PartialEq)]
pub(crate) struct Service {
    pub(crate) revision: Revision,
    pub(crate) export: String,
    pub(crate) kind: ServiceType,
    pub(crate) address: String,
    pub(crate) node_port: Option<i32>,
    /// Whether it finds the server's port by its name.
    pub(crate) targets_server: bool,
    pub(crate) load_balancers: Vec<String>,
}

impl Cached for Service {
    type Source = core::Service;

    fn from_source(service: core::Service) -> Option<Self> {
        let (spec, balancer) = (service.spec?, service.status.and_then(|status| status.load_balancer));
        let ingress = balancer.and_then(|balancer| balancer.ingress).unwrap_or_default();
        let port = spec.ports?.into_iter().next()?;
        Some(Self {
            revision: (&service.metadata).into(),
            export: spec.selector.and_then(|mut selector| selector.remove(CLIENT)).unwrap_or_default(),
            kind: serde_json::from_value(spec.type_?.into()).ok()?,
            address: spec.cluster_ip?,
            node_port: port.node_port,
            targets_server: port.target_port == Some(IntOrString::String(NFS_PORT_NAME.into())),
            load_balancers: ingress.into_iter().filter_map(|entry| entry.ip.or(entry.hostname)).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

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
            let text = found.map_or_else(|why| why, |volume| format!("{} {}", volume.path, volume.read_only));
            assert!(text.contains(expected), "{text}");
        }
    }
}
