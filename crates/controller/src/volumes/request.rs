//! What a claim asks for, or why we cannot give it. Each refusal names its cure, because its
//! message becomes an Event on the claim.

use std::{collections::BTreeMap, sync::Arc};

use api::{
    Bytes,
    bytes::InvalidSize,
    local_volume::Filesystem,
    parameters::{InvalidParameter, Parameters},
    persistent_volume::is_shared,
};
use k8s_openapi::{api::core::v1::PersistentVolumeClaimSpec, apimachinery::pkg::api::resource::Quantity};

use crate::observed::{Claim, Class, Observed};

#[derive(Clone, Debug)]
pub(super) struct Request {
    pub(super) volume: api::VolumeId,
    pub(super) class: Arc<Class>,
    pub(super) parameters: Parameters,
    /// As the claim wrote it, which is what the scheduler compares.
    pub(super) asked: Bytes,
    /// The least that the volume will really have.
    pub(super) size: Bytes,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum Refusal {
    #[error("a claim with a selector can only bind an existing volume; create the claim again without spec.selector")]
    Selector,
    #[error("ReadOnlyMany is served only together with ReadWriteMany; add that, or use ReadWriteOnce")]
    ReadOnly,
    #[error(
        "a block volume cannot be ReadWriteMany, because NFS shares only files; use ReadWriteOnce, or a filesystem"
    )]
    SharedBlock,
    #[error("a {0} as data source is not supported; create the claim again without dataSource, and copy the data in")]
    DataSource(String),
    #[error(
        "Mountwright cannot fill a volume from a data source of kind {0}; install its volume populator, or create the claim again without dataSourceRef"
    )]
    Populator(String),
    #[error("a VolumeAttributesClass is not supported; create the claim again without volumeAttributesClassName")]
    AttributesClass,
    #[error(transparent)]
    Size(#[from] InvalidSize),
    #[error(
        "the volume would have {size}, which is above the claim's limit of {limit}; raise or remove resources.limits.storage"
    )]
    AboveLimit { size: Bytes, limit: Bytes },
    #[error("storage class {0}: {1}; create the class again with that corrected")]
    Parameter(String, InvalidParameter),
    #[error("StoragePool {0:?} does not exist; create it, or name another pool in the storage class")]
    UnknownPool(String),
    #[error(
        "namespace {namespace} may not use StoragePool {pool}; label the namespace to match the pool's allowedNamespaces, or use another class"
    )]
    Forbidden { namespace: String, pool: String },
}

impl Request {
    /// `None` if the claim is not ours to serve.
    pub(super) fn of(claim: &Claim, observed: &Observed) -> Option<Result<Self, Refusal>> {
        let class = observed.classes.get(&claim.class).filter(|class| !class.is_remote())?;
        let ours = match &claim.provisioner {
            Some(provisioner) => *provisioner == class.provisioner,
            // With immediate binding, Kubernetes may still find an existing volume for it.
            None => class.waits_for_consumer,
        };
        // A namespace that we have not seen yet is about to wake us.
        observed.namespaces.get(&claim.namespace).filter(|_| ours)?;
        Some(Self::new(claim, class).and_then(|request| match request.parameters.pool.clone() {
            pool if observed.pools.get(&pool).is_none() => Err(Refusal::UnknownPool(pool)),
            pool if !observed.may_use(&claim.namespace, &pool) => {
                Err(Refusal::Forbidden { namespace: claim.namespace.clone(), pool })
            }
            _ => Ok(request),
        }))
    }

    fn new(claim: &Claim, class: Arc<Class>) -> Result<Self, Refusal> {
        check_features(&claim.spec)?;
        let mut parameters =
            Parameters::parse(&class.parameters).map_err(|error| Refusal::Parameter(class.name.clone(), error))?;
        if claim.spec.volume_mode.as_deref() == Some("Block") {
            parameters.filesystem = Filesystem::Raw;
        }
        let resources = claim.spec.resources.clone().unwrap_or_default();
        let storage = |amounts: Option<BTreeMap<String, Quantity>>| {
            amounts?.get("storage").map(|quantity| quantity.0.parse::<Bytes>())
        };
        let asked = storage(resources.requests).transpose()?.unwrap_or_default();
        let size = asked.round_up(Bytes::MIB).max(parameters.filesystem.minimum_size());
        match storage(resources.limits).transpose()? {
            // A limit equal to the request is a common habit, and no objection to whole mebibytes.
            Some(limit) if size > limit.round_up(Bytes::MIB) => Err(Refusal::AboveLimit { size, limit }),
            _ => Ok(Self { volume: claim.volume.clone(), class, parameters, asked, size }),
        }
    }
}

/// Refuses what no kind of volume can give, whatever its access modes.
pub(crate) fn check_source(spec: &PersistentVolumeClaimSpec) -> Result<(), String> {
    check_features(&PersistentVolumeClaimSpec { access_modes: None, ..spec.clone() })
        .map_err(|refusal| refusal.to_string())
}

fn check_features(spec: &PersistentVolumeClaimSpec) -> Result<(), Refusal> {
    let source = spec
        .data_source_ref
        .as_ref()
        .map(|source| &source.kind)
        .or(spec.data_source.as_ref().map(|source| &source.kind));
    let modes = spec.access_modes.as_deref().unwrap_or_default();
    if spec.selector.is_some() {
        Err(Refusal::Selector)
    } else if is_shared(modes) && spec.volume_mode.as_deref() == Some("Block") {
        Err(Refusal::SharedBlock)
    } else if !is_shared(modes) && modes.iter().any(|mode| mode == "ReadOnlyMany") {
        Err(Refusal::ReadOnly)
    } else if let Some(kind) = source.cloned() {
        let built_in = ["PersistentVolumeClaim", "VolumeSnapshot"].contains(&kind.as_str());
        Err(if built_in { Refusal::DataSource(kind) } else { Refusal::Populator(kind) })
    } else if spec.volume_attributes_class_name.as_ref().is_some_and(|name| !name.is_empty()) {
        Err(Refusal::AttributesClass)
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::volumes::objects::tests::claim;

    fn size(filesystem: &str, spec: Value) -> Result<Bytes, Refusal> {
        let class = Class {
            parameters: [("csi.storage.k8s.io/fstype".into(), filesystem.into())].into(),
            ..Default::default()
        };
        Request::new(&claim(spec), class.into()).map(|request| request.size)
    }

    #[test]
    fn a_request_is_rounded_up_to_a_size_that_works() {
        for (filesystem, asked, mib) in
            [("ext4", "1", 16), ("xfs", "64Mi", 300), ("ext4", "1G", 954), ("xfs", "1Gi", 1024)]
        {
            assert_eq!(size(filesystem, json!({"resources": {"requests": {"storage": asked}}})), Ok(Bytes::mib(mib)));
        }
    }

    #[test]
    fn a_limit_refuses_the_minimum_but_not_the_rounding() {
        let limited = |amount| json!({"resources": {"requests": {"storage": amount}, "limits": {"storage": amount}}});
        assert_eq!(size("ext4", limited("1G")), Ok(Bytes::mib(954)));
        assert_eq!(
            size("xfs", limited("64Mi")),
            Err(Refusal::AboveLimit { size: Bytes::mib(300), limit: Bytes::mib(64) })
        );
    }

    #[test]
    fn what_we_cannot_give_is_refused() {
        for (spec, refusal) in [
            (json!({"selector": {}}), Refusal::Selector),
            (json!({"accessModes": ["ReadWriteOnce", "ReadOnlyMany"]}), Refusal::ReadOnly),
            (json!({"accessModes": ["ReadWriteMany"], "volumeMode": "Block"}), Refusal::SharedBlock),
            (
                json!({"dataSource": {"kind": "VolumeSnapshot", "name": "s"}}),
                Refusal::DataSource("VolumeSnapshot".into()),
            ),
            (json!({"dataSourceRef": {"kind": "Backup", "name": "b"}}), Refusal::Populator("Backup".into())),
            (json!({"volumeAttributesClassName": "gold"}), Refusal::AttributesClass),
        ] {
            assert_eq!(size("ext4", spec), Err(refusal));
        }
    }
}
