//! The ResourceQuotas that limit a storage class's bytes. Kubernetes enforces them, but not for a claim that has moved
//! into the class: that claim goes on naming its first one.

use std::collections::BTreeMap;

use api::Bytes;
use k8s_openapi::api::core::v1::ResourceQuota;
use runtime::Cached;

use super::Cluster;

const BYTES_OF_CLASS: &str = ".storageclass.storage.k8s.io/requests.storage";

#[derive(Debug, PartialEq)]
pub(crate) struct ClassQuota {
    name: String,
    pub(super) namespace: String,
    /// By class.
    limits: BTreeMap<String, Bytes>,
}

impl Cached for ClassQuota {
    type Source = ResourceQuota;

    fn from_source(quota: ResourceQuota) -> Option<Self> {
        let hard = quota.spec?.hard?.into_iter();
        let limits = BTreeMap::from_iter(
            hard.filter_map(|(key, limit)| Some((key.strip_suffix(BYTES_OF_CLASS)?.into(), limit.0.parse().ok()?))),
        );
        if limits.is_empty() {
            return None;
        }
        Some(Self { name: quota.metadata.name?, namespace: quota.metadata.namespace?, limits })
    }
}

impl Cluster {
    /// The name and the limit of a quota that the claims in the class exceed, with those that have moved there.
    pub(crate) fn exceeded_quota(&self, namespace: &String, class: &String) -> Option<(String, Bytes)> {
        let quotas = self.quotas_by_namespace.get(namespace);
        let limits = quotas.iter().filter_map(|quota| Some((quota.name.clone(), *quota.limits.get(class)?)));
        let strictest = limits.min_by_key(|(_, limit)| *limit)?;
        let mut claims = self.claims_by_namespace.get(namespace);
        claims.retain(|claim| {
            let volume = self.volume_of(claim);
            claim.class.as_ref() == Some(class) || volume.is_some_and(|volume| volume.class.as_ref() == Some(class))
        });
        let requested: Bytes = claims.iter().map(|claim| claim.requested).sum();
        Some(strictest).filter(|(_, limit)| requested > *limit)
    }
}
