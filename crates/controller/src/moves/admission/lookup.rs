//! Finding a claim and its volume among the facts.

use api::{
    LocalVolume, NodeName, VolumeReplacement,
    local_volume::State,
    persistent_volume::{Kind, Phase, Volume, is_shared},
    volume_replacement::{Member, Stage},
};
use k8s_openapi::api::core::v1::{Node, PersistentVolume, PersistentVolumeClaim};
use kube::ResourceExt;

use super::{Facts, Obstacle};

/// Of one claim. No quota counts them.
pub(super) const MOST_ORIGINALS: usize = 8;

/// A bound claim.
#[derive(Clone)]
pub(super) struct Bound<'a> {
    pub(super) claim: &'a PersistentVolumeClaim,
    pub(super) object: &'a PersistentVolume,
    pub(super) volume: Volume,
    /// `None` for another driver's volume.
    pub(super) local: Option<&'a LocalVolume>,
}

impl<'a> Facts<'a> {
    pub(super) fn claim(&self, name: &str) -> Option<&'a PersistentVolumeClaim> {
        self.claims.iter().find(|claim| claim.metadata.name.as_deref() == Some(name))
    }

    pub(super) fn node(&self, name: &NodeName) -> Option<&'a Node> {
        self.nodes.iter().find(|node| node.metadata.name.as_ref() == Some(&name.0))
    }

    pub(super) fn local(&self, id: &str) -> Option<&'a LocalVolume> {
        self.locals.iter().find(|local| local.metadata.name.as_deref() == Some(id))
    }

    pub(super) fn volume_of(&self, claim: &PersistentVolumeClaim) -> Option<&'a PersistentVolume> {
        let name = claim.spec.as_ref()?.volume_name.as_ref()?;
        self.volumes.iter().find(|volume| volume.metadata.name.as_ref() == Some(name))
    }

    fn other_volume_with(&self, handle: &str, own: &PersistentVolume) -> Option<String> {
        let mut others = self.volumes.iter().filter(|volume| volume.metadata.name != own.metadata.name);
        others.find(|volume| Volume::parse(volume).local_handle() == Some(handle)).map(ResourceExt::name_any)
    }

    /// The claim's replacements, past and present.
    pub(super) fn replacements_of(&self, claim: &PersistentVolumeClaim) -> impl Iterator<Item = &'a VolumeReplacement> {
        let has_it = |member: &Member| Some(&member.claim.uid) == claim.metadata.uid.as_ref();
        self.replacements.iter().filter(move |replacement| replacement.spec.volumes.iter().any(has_it))
    }

    /// The claim, if it can be given another volume now.
    pub(super) fn bound(&self, claim: &'a PersistentVolumeClaim) -> Result<Bound<'a>, Obstacle> {
        let name = claim.name_any();
        let refuse = |what: &str, cure: &str| Err(Obstacle::refuse(format!("claim {name} {what}"), cure));
        if let Some(other) = self.replacements_of(claim).find(|other| other.spec.stage.is_under_way()) {
            let request = &other.spec.request;
            return Err(Obstacle::wait(format!("claim {name} waits for {} {}", request.kind.name(), request.name)));
        }
        if claim.metadata.deletion_timestamp.is_some() {
            return refuse("is being deleted", "make a snapshot of it if you need its data");
        }
        if claim.owner_references().iter().any(|owner| owner.kind == "Pod") {
            return refuse("is an ephemeral volume, which goes with its pod", "delete the pod");
        }
        let found = self.volume_of(claim).map(|object| (object, Volume::parse(object)));
        let is_its_own = |volume: &Volume| {
            volume.phase == Phase::Bound && volume.claim.as_ref().is_some_and(|owner| owner.uid == claim.metadata.uid)
        };
        let Some((object, volume)) = found.filter(|(_, volume)| is_its_own(volume)) else {
            return refuse("is not bound", "try again when it is");
        };
        if object.metadata.deletion_timestamp.is_some() {
            return refuse("has a PersistentVolume that is being deleted", "copy its data to a new claim");
        }
        if self.replacements_of(claim).filter(|earlier| earlier.spec.stage == Stage::Done).count() >= MOST_ORIGINALS {
            let cure = "wait for one to expire, or lower keepOriginal on an earlier move or restore";
            return refuse(&format!("has {MOST_ORIGINALS} originals already"), cure);
        }
        let by_hand = "copy its files to a new claim, from a pod that has both";
        let local = match &volume.kind {
            Kind::Local { handle, .. } => {
                if let Some(other) = self.other_volume_with(handle, object) {
                    let what = format!("shares its volume with PersistentVolume {other}, which would lose it");
                    return refuse(&what, "give that one the policy Retain, and delete it");
                }
                let local = self.local(handle).filter(|local| local.spec.state == State::Committed);
                Some(local.ok_or_else(|| Obstacle::wait(format!("claim {name} has no LocalVolume yet")))?)
            }
            Kind::Remote { .. } => return refuse("is on a RemoteFilesystem", by_hand),
            Kind::HostPath(_) if self.local(&volume.name).is_some() => {
                return refuse("has a volume of local-lvm-provisioner", by_hand);
            }
            Kind::HostPath(_) | Kind::OtherDriver(_) | Kind::Other => None,
        };
        Ok(Bound { claim, object, volume, local })
    }
}

impl<'a> Bound<'a> {
    pub(super) fn own_volume(&self) -> Result<&'a LocalVolume, Obstacle> {
        self.local
            .ok_or_else(|| Obstacle::refuse("the claim is not on a local volume of Mountwright's", "import it first"))
    }

    /// Those of its new volume. Another driver's PersistentVolume may offer more than the claim asks for.
    pub(super) fn access_modes(&self) -> Vec<String> {
        let asked = self.claim.spec.as_ref().and_then(|spec| spec.access_modes.clone());
        asked.filter(|_| self.local.is_none()).unwrap_or_else(|| self.volume.access_modes.clone())
    }

    /// Whether its new volume holds its pods to one node.
    pub(super) fn pins_its_pods(&self) -> bool {
        !is_shared(&self.access_modes())
    }
}
