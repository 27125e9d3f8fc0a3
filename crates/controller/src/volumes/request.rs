//! What a claim asks for, or why we cannot give it. Each refusal becomes an Event on the claim.

use std::{collections::BTreeMap, sync::Arc};

use api::{
    Bytes, Explain, VolumeId,
    bytes::InvalidSize,
    local_volume::{BackupSource, Filesystem},
    parameters::{FILESYSTEM, InvalidParameter, Parameters},
    persistent_volume::is_shared,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::{
    source::{self, Source},
    view::View,
};
use crate::cluster::{Class, DataSource, PendingClaim, Unsupported};

#[derive(Clone, Debug)]
pub(super) struct Request {
    pub(super) volume: VolumeId,
    pub(super) namespace: String,
    pub(super) class: Arc<Class>,
    pub(super) parameters: Parameters,
    /// As the claim wrote it, which is what the scheduler compares.
    pub(super) requested: Bytes,
    /// The least that the volume will really have.
    pub(super) size: Bytes,
    /// What it starts as a copy of.
    pub(super) source: Option<Source>,
    /// Or the backup that it is filled from.
    pub(super) backup: Option<BackupSource>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum Refusal {
    #[error(transparent)]
    Unsupported(#[from] Unsupported),
    #[error("ReadOnlyMany is served only for a copy, or together with ReadWriteMany")]
    ReadOnly,
    #[error("a block volume cannot be ReadWriteMany, because NFS shares only files")]
    SharedBlock,
    #[error(transparent)]
    Size(#[from] InvalidSize),
    #[error("the volume would have {size}, which is above the claim's limit of {limit}")]
    AboveLimit { size: Bytes, limit: Bytes },
    #[error("storage class {0}: {1}")]
    Parameter(String, InvalidParameter),
    #[error("StoragePool {0:?} does not exist")]
    UnknownPool(String),
    #[error("namespace {namespace} may not use StoragePool {pool}")]
    Forbidden { namespace: String, pool: String },
    #[error("{0} {1}")]
    Source(DataSource, source::Unusable),
}

impl Explain for Refusal {
    fn cure(&self) -> Option<String> {
        let cure = match self {
            Self::Unsupported(unsupported) => return unsupported.cure(),
            Self::Source(_, unusable) => return unusable.cure(),
            Self::Size(_) => return None,
            Self::ReadOnly => "create the claim again with that too, or with ReadWriteOnce",
            Self::SharedBlock => "use ReadWriteOnce, or a filesystem",
            Self::AboveLimit { .. } => "raise or remove resources.limits.storage",
            Self::Parameter(..) => "create the class again with that corrected",
            Self::UnknownPool(_) => "create it, or name another pool in the storage class",
            Self::Forbidden { .. } => "label the namespace to match the pool's allowedNamespaces, or use another class",
        };
        Some(cure.into())
    }
}

impl Request {
    /// `None` if the claim is not for a local volume of ours.
    pub(super) fn of(claim: &PendingClaim, view: &View) -> Option<Result<Self, Refusal>> {
        let class = view.cluster.classes.get(&claim.class).filter(|class| class.remote_filesystem().is_none())?;
        let is_ours = match &claim.provisioner {
            Some(provisioner) => *provisioner == class.provisioner,
            // With immediate binding, Kubernetes may still find an existing volume for the claim.
            None => class.waits_for_consumer,
        };
        // If the namespace is not in the cache yet, its arrival queues the claim again.
        if !is_ours || view.cluster.namespaces.get(&claim.namespace).is_none() {
            return None;
        }
        Some(Self::new(claim, class, view))
    }

    /// Whether the scheduler chooses its node.
    pub(super) fn follows_its_pod(&self) -> bool {
        self.class.waits_for_consumer
    }

    fn new(claim: &PendingClaim, class: Arc<Class>, view: &View) -> Result<Self, Refusal> {
        claim.check_supported(true)?;
        let data_source = claim.data_source()?;
        check_access_modes(claim, data_source.is_some())?;
        let mut parameters =
            Parameters::parse(&class.parameters).map_err(|error| Refusal::Parameter(class.name.clone(), error))?;
        if claim.is_block() {
            parameters.filesystem = Filesystem::Raw;
        }
        let resources = claim.spec.resources.clone().unwrap_or_default();
        let requested = storage_in(resources.requests)?.unwrap_or_default();
        let checked = |source: Source| source.check(claim, requested, view).map(|source| (Some(source), None));
        let find = |wanted: DataSource| {
            let found = match &wanted {
                DataSource::Snapshot(key) => Source::of_snapshot(key, claim, view).and_then(checked),
                DataSource::Claim(key) => Source::of_claim(key, view).and_then(checked),
                DataSource::Backup(key) => {
                    source::find_backup(key, claim, requested, view).map(|backup| (None, Some(backup)))
                }
            };
            found.map_err(|why| Refusal::Source(wanted, why))
        };
        let (source, backup) = data_source.map(find).transpose()?.unwrap_or_default();
        // The class's filesystem is what an empty volume is formatted with, and a copy is never formatted.
        parameters.filesystem = source.as_ref().map_or(parameters.filesystem, |source| source.filesystem);
        // A backup's files suit any filesystem, so they get their old one only if the class names none.
        if let Some(backup) = backup.as_ref().filter(|_| !class.parameters.contains_key(FILESYSTEM)) {
            parameters.filesystem = backup.contents.filesystem;
        }
        let least = source.as_ref().map_or(parameters.filesystem.minimum_size(), |source| source.size);
        let least = backup.as_ref().map_or(least, |backup| backup.contents.least_size(requested).max(least));
        let size = requested.round_up(Bytes::MIB).max(least);
        // A limit equal to the request is a common habit, and no objection to whole mebibytes.
        if let Some(limit) = storage_in(resources.limits)?.filter(|limit| size > limit.round_up(Bytes::MIB)) {
            return Err(Refusal::AboveLimit { size, limit });
        }
        if view.cluster.pools.get(&parameters.pool).is_none() {
            return Err(Refusal::UnknownPool(parameters.pool));
        }
        if !view.cluster.may_use_pool(&claim.namespace, &parameters.pool) {
            return Err(Refusal::Forbidden { namespace: claim.namespace.clone(), pool: parameters.pool });
        }
        Ok(Self {
            volume: claim.volume.clone(),
            namespace: claim.namespace.clone(),
            class,
            parameters,
            requested,
            size,
            source,
            backup: backup.as_ref().map(Into::into),
        })
    }
}

fn storage_in(amounts: Option<BTreeMap<String, Quantity>>) -> Result<Option<Bytes>, InvalidSize> {
    amounts.unwrap_or_default().get("storage").map(|quantity| quantity.0.parse()).transpose()
}

fn check_access_modes(claim: &PendingClaim, is_copy: bool) -> Result<(), Refusal> {
    let modes = claim.spec.access_modes.as_deref().unwrap_or_default();
    if is_shared(modes) && claim.is_block() {
        Err(Refusal::SharedBlock)
    } else if !is_shared(modes) && !is_copy && modes.iter().any(|mode| mode == "ReadOnlyMany") {
        Err(Refusal::ReadOnly)
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use api::StoragePool;
    use k8s_openapi::api::storage::v1::StorageClass;
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        cluster::testing::{cached, merged, pending_claim},
        volumes::testing::{Scene, class, pool},
    };

    fn size(parameters: Value, spec: Value) -> Result<Bytes, Refusal> {
        let mut scene = Scene::new();
        scene.put::<StorageClass>(merged(class(), json!({"parameters": parameters})));
        let for_b =
            json!({"metadata": {"name": "for-b"}, "spec": {"allowedNamespaces": {"matchLabels": {"name": "b"}}}});
        scene.put::<StoragePool>(merged(pool(), for_b));
        let claim = cached(merged(pending_claim("a/c", "1Gi"), json!({"spec": spec})));
        Request::of(&claim, &scene.view).unwrap().map(|request| request.size)
    }

    fn with(filesystem: &str) -> Value {
        json!({"csi.storage.k8s.io/fstype": filesystem})
    }

    #[test]
    fn a_request_is_rounded_up_to_a_size_that_works() {
        for (filesystem, requested, mib) in
            [("ext4", "1", 16), ("xfs", "64Mi", 300), ("ext4", "1G", 954), ("xfs", "1Gi", 1024)]
        {
            let spec = json!({"resources": {"requests": {"storage": requested}}});
            assert_eq!(size(with(filesystem), spec), Ok(Bytes::mib(mib)));
        }
    }

    #[test]
    fn a_limit_refuses_the_minimum_but_not_the_rounding() {
        let limited = |amount| json!({"resources": {"requests": {"storage": amount}, "limits": {"storage": amount}}});
        assert_eq!(size(with("ext4"), limited("1G")), Ok(Bytes::mib(954)));
        assert_eq!(
            size(with("xfs"), limited("64Mi")),
            Err(Refusal::AboveLimit { size: Bytes::mib(300), limit: Bytes::mib(64) })
        );
    }

    #[test]
    fn a_claim_that_we_cannot_serve_is_refused() {
        for (spec, refusal) in [
            (json!({"selector": {}}), Unsupported::Selector.into()),
            (json!({"accessModes": ["ReadWriteOnce", "ReadOnlyMany"]}), Refusal::ReadOnly),
            (json!({"accessModes": ["ReadWriteMany"], "volumeMode": "Block"}), Refusal::SharedBlock),
            (
                json!({"dataSourceRef": {"kind": "PersistentVolumeClaim", "name": "s", "namespace": "b"}}),
                Unsupported::OtherNamespace.into(),
            ),
            (json!({"dataSourceRef": {"kind": "Backup", "name": "b"}}), Unsupported::Populator("Backup".into()).into()),
            (json!({"volumeAttributesClassName": "gold"}), Unsupported::AttributesClass.into()),
        ] {
            assert_eq!(size(json!({}), spec), Err(refusal));
        }
    }

    #[test]
    fn a_class_that_we_cannot_serve_is_refused() {
        for (parameters, refusal) in [
            (json!({"pol": "p"}), Refusal::Parameter("class".into(), InvalidParameter::Unknown("pol".into()))),
            (json!({"pool": "none"}), Refusal::UnknownPool("none".into())),
            (json!({"pool": "for-b"}), Refusal::Forbidden { namespace: "a".into(), pool: "for-b".into() }),
        ] {
            assert_eq!(size(parameters, json!({})), Err(refusal));
        }
    }
}
