//! What the plan for NFS reads: the NFSShares and our Services, beside the shared caches.

use std::sync::Arc;

use api::{NFSShare, builtin, nfs_share::ServiceType};
use k8s_openapi::{
    api::core::v1::{self as core, ObjectReference},
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::ResourceExt;
use runtime::{Cache, Cached, Index, Selection, Wiring, client::Revision};

use crate::{
    cluster::{AnyVolume, Cluster},
    config::Config,
    helpers::{HelperPods, pod::CLIENT},
};

/// A label on a share that we have made from a pod's label.
pub(super) const FROM_POD: &str = "mountwright.dev/from-pod-label";
/// The name of a server's port in its pod.
pub(super) const NFS_PORT_NAME: &str = "nfs";

pub(super) struct View {
    pub(super) cluster: Arc<Cluster>,
    pub(super) config: Arc<Config>,
    pub(super) helpers: Arc<HelperPods>,
    pub(super) shares: Arc<Cache<Share>>,
    pub(super) services: Arc<Cache<Service>>,
    shared_volumes: Index<(), AnyVolume>,
}

impl View {
    pub(super) fn new(
        wiring: &mut Wiring,
        cluster: Arc<Cluster>,
        config: Arc<Config>,
        helpers: Arc<HelperPods>,
    ) -> Self {
        Self {
            shares: wiring.cache(Selection::all()),
            services: wiring.cache(Selection::within(&config.namespace).labels(CLIENT)),
            shared_volumes: cluster.volumes.index(|volume| volume.shared().map(drop)),
            cluster,
            config,
            helpers,
        }
    }

    /// Our ReadWriteMany volumes.
    pub(super) fn shared_volumes(&self) -> Vec<Arc<AnyVolume>> {
        self.shared_volumes.get(&())
    }

    pub(super) fn service(&self, name: &str) -> Option<Arc<Service>> {
        self.services.get(&format!("{}/{name}", self.config.namespace))
    }
}

#[derive(Debug, PartialEq)]
pub(super) struct Share {
    pub(super) object: NFSShare,
    /// The pod whose label the share stands for.
    pub(super) pod: Option<ObjectReference>,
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
}

impl Share {
    pub(super) fn namespace(&self) -> &str {
        self.object.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub(super) fn key(&self) -> String {
        format!("{}/{}", self.namespace(), self.object.name_any())
    }

    pub(super) fn pod_key(&self) -> Option<String> {
        Some(format!("{}/{}", self.namespace(), self.pod.as_ref()?.name.as_ref()?))
    }

    pub(super) fn service_name(&self) -> String {
        format!("share-{}", api::names::digest(&self.object.uid().unwrap_or_default()))
    }
}

/// A Service in front of an export's server.
#[derive(Debug, PartialEq)]
pub(super) struct Service {
    pub(super) revision: Revision,
    pub(super) export: String,
    pub(super) kind: ServiceType,
    pub(super) address: String,
    pub(super) node_port: Option<i32>,
    /// Whether it finds the server's port by that port's name.
    pub(super) targets_named_port: bool,
    pub(super) load_balancers: Vec<String>,
}

impl Cached for Service {
    type Source = core::Service;

    fn from_source(service: core::Service) -> Option<Self> {
        let spec = service.spec?;
        let ingress = service.status.and_then(|status| status.load_balancer?.ingress).unwrap_or_default();
        let port = spec.ports?.into_iter().next()?;
        Some(Self {
            revision: (&service.metadata).into(),
            export: spec.selector.and_then(|mut selector| selector.remove(CLIENT)).unwrap_or_default(),
            kind: serde_json::from_value(spec.type_?.into()).ok()?,
            address: spec.cluster_ip?,
            node_port: port.node_port,
            targets_named_port: port.target_port == Some(IntOrString::String(NFS_PORT_NAME.into())),
            load_balancers: ingress.into_iter().filter_map(|entry| entry.ip.or(entry.hostname)).collect(),
        })
    }
}
