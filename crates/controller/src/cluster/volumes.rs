//! The little that shares and profiles need to know of every PersistentVolume, whatever its driver.

use api::{
    NodeName,
    persistent_volume::{Claim, Kind, Volume},
};
use k8s_openapi::api::core::v1::PersistentVolume;
use runtime::Cached;

#[derive(Debug, PartialEq)]
pub(crate) struct AnyVolume {
    pub(crate) name: String,
    /// While it is bound.
    pub(crate) claim: Option<Claim>,
    pub(crate) class: Option<String>,
    /// Its CSI driver.
    pub(crate) driver: Option<String>,
    pub(crate) is_block: bool,
    pub(crate) read_only: bool,
    /// If it is one of our local volumes.
    pub(crate) local: Option<OnNode>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct OnNode {
    pub(crate) id: String,
    pub(crate) node: NodeName,
    pub(crate) mount_options: Vec<String>,
    /// It is ReadWriteMany: pods get it over NFS.
    pub(crate) shared: bool,
}

impl Cached for AnyVolume {
    type Source = PersistentVolume;

    fn from_source(object: PersistentVolume) -> Option<Self> {
        let volume = Volume::parse(&object);
        let claim = volume.bound_claim().cloned();
        let driver = volume.driver().map(String::from);
        let local = match volume.kind {
            Kind::Local { handle, attributes: Ok(attributes), shared, .. } => {
                Some(OnNode { id: handle, node: attributes.node, mount_options: volume.mount_options, shared })
            }
            _ => None,
        };
        let Volume { name, class, is_block, read_only, .. } = volume;
        Some(Self { name, claim, class, driver, is_block, read_only, local })
    }
}

impl AnyVolume {
    /// Where it is, if it is one of our ReadWriteMany volumes.
    pub(crate) fn shared(&self) -> Option<&OnNode> {
        self.local.as_ref().filter(|local| local.shared && !self.is_block)
    }
}
