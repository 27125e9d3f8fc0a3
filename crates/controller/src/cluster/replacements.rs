//! The moves and restores that have been admitted. Other features leave their volumes to them.

use std::sync::Arc;

use api::VolumeReplacement;
use runtime::{Cache, Index, Selection, Wiring, cache::Whole};

use super::{AnyClaim, Cluster};

pub(crate) type Replacement = Whole<VolumeReplacement>;

pub(crate) struct Replacements {
    pub(crate) all: Arc<Cache<Replacement>>,
    /// By the id of each volume that it holds.
    pub(crate) by_volume: Index<String, Replacement>,
    /// By the key of each claim.
    pub(crate) by_claim: Index<String, Replacement>,
}

impl Replacements {
    pub(super) fn new(wiring: &mut Wiring) -> Self {
        let all = wiring.cache::<Replacement>(Selection::all());
        let by_claim = all.index(|one| Vec::from_iter(one.spec.volumes.iter().map(|member| member.claim.key())));
        Self { by_volume: all.index(|replacement| replacement.held_volumes()), by_claim, all }
    }

    /// Whether the volume must stay as it is, even if no PersistentVolume has it.
    pub(crate) fn hold(&self, id: &str) -> bool {
        !self.by_volume.first(&id.into(), 1).is_empty()
    }

    pub(crate) fn is_being_replaced(&self, id: &str) -> bool {
        self.by_volume.get(&id.into()).iter().any(|replacement| replacement.spec.stage.is_under_way())
    }
}

impl Cluster {
    /// Whether the claim has no volume only because it is getting another.
    pub(crate) fn is_switching(&self, claim: &AnyClaim) -> bool {
        let replacements = self.replacements.by_claim.get(&claim.key());
        replacements.iter().any(|one| one.is_replacing(&claim.revision.uid)) && self.volume_of(claim).is_none()
    }
}
