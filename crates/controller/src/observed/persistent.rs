//! The PersistentVolumes of our driver, whoever wrote them, and those that local-lvm-provisioner made.

use api::{
    Bytes, VolumeId,
    attributes::{Attributes, InvalidAttributes},
    builtin,
    local_volume::{ClaimRef, Filesystem, LocalVolumeSpec, Location},
    names::DRIVER,
    orphan::RECOVERED,
    persistent_volume::{PROVISIONED_BY, claim_key, is_read_only},
};
use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolume, PersistentVolumeSpec};
use runtime::{Cached, client::Revision};

/// Keeps a PersistentVolume until its storage is erased.
pub(crate) const FINALIZER: &str = "mountwright.dev/volume";

/// Found by its handle, which need not be its name, and by the key of the claim that it was recovered for.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Persistent {
    pub(crate) revision: Revision,
    pub(crate) id: VolumeId,
    pub(crate) attributes: Result<Attributes, InvalidAttributes>,
    /// The provisioner that made it, if it is a hostPath volume.
    pub(crate) inherited_from: Option<String>,
    pub(crate) size: Bytes,
    pub(crate) filesystem: Filesystem,
    /// No pod may write to it.
    pub(crate) read_only: bool,
    /// Only a claim that it is or was bound to; not one that it is set aside for.
    pub(crate) claim: Option<ClaimRef>,
    /// `namespace/name` of the claim that `recover` has set it aside for.
    pub(crate) recovered_for: Option<String>,
    pub(crate) phase: Phase,
    /// Its policy is Delete, and it names us as its provisioner.
    pub(crate) ours_to_delete: bool,
    pub(crate) terminating: bool,
    pub(crate) finalizers: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Phase {
    Bound,
    Released,
    Other,
}

impl Cached for Persistent {
    type Source = PersistentVolume;

    fn from_source(volume: PersistentVolume) -> Option<Self> {
        let (meta, spec) = (volume.metadata, volume.spec?);

        let provisioner = meta.annotations.as_ref().and_then(|annotations| annotations.get(PROVISIONED_BY));
        let (id, attributes, filesystem, inherited_from) = match &spec.csi {
            Some(csi)
                if csi
                    .volume_attributes
                    .as_ref()
                    .is_some_and(|found| found.contains_key(api::remote_filesystem::FILESYSTEM)) =>
            {
                return None;
            }
            Some(csi) if csi.driver == DRIVER => {
                let shared = csi.volume_attributes.as_ref().and_then(|found| found.get(api::attributes::SHARED));
                let filesystem = shared.or(csi.fs_type.as_ref()).and_then(|name| name.parse().ok()).unwrap_or_default();
                (
                    &csi.volume_handle,
                    Attributes::parse(&csi.volume_attributes.clone().unwrap_or_default()),
                    filesystem,
                    None,
                )
            }
            _ => (meta.name.as_ref()?, Ok(host_path_attributes(&spec)?), Filesystem::Ext4, Some(provisioner?.clone())),
        };
        let (id, raw) = (id.parse().ok()?, spec.volume_mode.as_deref() == Some("Block"));
        // A hostPath volume is not ours to make read-only.
        let read_only = spec.csi.is_some() && is_read_only(&spec);
        let claim = |claim: ObjectReference| {
            Some(ClaimRef {
                namespace: claim.namespace?,
                name: claim.name?,
                uid: claim.uid.filter(|uid| !uid.is_empty())?,
                storage_class_name: spec.storage_class_name.unwrap_or_default(),
                access_modes: spec.access_modes.unwrap_or_default(),
            })
        };
        let recovered = meta.annotations.as_ref().is_some_and(|annotations| annotations.contains_key(RECOVERED));
        Some(Self {
            recovered_for: spec.claim_ref.as_ref().filter(|_| recovered).and_then(claim_key),
            revision: (&meta).into(),
            id,
            attributes,
            size: spec.capacity?.get("storage")?.0.parse().ok()?,
            filesystem: if raw { Filesystem::Raw } else { filesystem },
            read_only,
            claim: spec.claim_ref.and_then(claim),
            phase: match volume.status.and_then(|status| status.phase).as_deref() {
                Some("Bound") => Phase::Bound,
                // Kubernetes says Failed of a released volume that it did not know who would delete.
                Some("Released" | "Failed") => Phase::Released,
                _ => Phase::Other,
            },
            ours_to_delete: spec.persistent_volume_reclaim_policy.as_deref() == Some("Delete")
                && provisioner.is_some_and(|name| name == DRIVER || inherited_from.is_some()),
            inherited_from,
            terminating: meta.deletion_timestamp.is_some(),
            finalizers: meta.finalizers.unwrap_or_default(),
        })
    }

    fn found_by(&self) -> Vec<String> {
        self.host_path().into_iter().chain(self.recovered_for.clone()).chain([self.id.to_string()]).collect()
    }
}

/// The old tool wrote the node's name as the value of its hostname label.
fn host_path_attributes(spec: &PersistentVolumeSpec) -> Option<Attributes> {
    let path = &spec.host_path.as_ref()?.path;
    let terms = &spec.node_affinity.as_ref()?.required.as_ref()?.node_selector_terms;
    let mut requirements = terms.iter().flat_map(|term| term.match_expressions.iter().flatten());
    let on_node = requirements.find(|found| found.key == "kubernetes.io/hostname" && found.operator == "In")?;
    let [node] = on_node.values.as_deref()? else { return None };
    // Its paths are a directory and a name below that.
    let parts = api::text::parts(path);
    let location = Location::HostPath(format!("/{}", parts.join("/")));
    (path.starts_with('/') && parts.len() >= 2).then(|| Attributes {
        node: node.as_str().into(),
        pool: crate::local_lvm::POOL.into(),
        location,
    })
}

impl Persistent {
    /// `node:path`, for an inherited volume.
    pub(super) fn host_path(&self) -> Option<String> {
        let attributes = self.attributes.as_ref().ok().filter(|_| self.inherited_from.is_some())?;
        Some(format!("{}:{}", attributes.node, attributes.location))
    }

    pub(crate) fn has_finalizer(&self) -> bool {
        self.finalizers.iter().any(|finalizer| finalizer == FINALIZER)
    }

    /// Whether its user has asked for the data to go. An operator who deletes the object and strips
    /// our finalizer has asked only for the object to go.
    pub(crate) fn asks_for_erasure(&self) -> bool {
        self.ours_to_delete
            && self.phase == Phase::Released
            && self.claim.is_some()
            && (!self.terminating || self.has_finalizer())
    }

    /// Whether it is about the very storage that `local` is about.
    pub(crate) fn describes(&self, local: &LocalVolumeSpec) -> bool {
        self.attributes.as_ref().is_ok_and(|found| found.node == local.node && found.location == local.location)
    }

    /// Its LocalVolume, if its attributes say where it is.
    pub(crate) fn to_spec(&self) -> Option<LocalVolumeSpec> {
        let spec =
            LocalVolumeSpec::committed(self.attributes.clone().ok()?, self.size, self.filesystem, self.claim.clone());
        Some(LocalVolumeSpec { read_only: self.read_only, ..spec })
    }

    pub(crate) fn reference(&self) -> ObjectReference {
        builtin::reference("PersistentVolume", None, &self.revision.name, Some(&self.revision.uid))
    }
}
