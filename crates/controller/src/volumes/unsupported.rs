//! Settings that reach a volume after its claim was admitted, and that have no effect. Kubernetes accepts
//! them without asking us, so each gets an Event on the claim for as long as it is there.

use std::{sync::Arc, time::Duration};

use api::{
    Explain,
    attributes::UnsupportedSetting,
    names::DRIVER,
    persistent_volume::{Claim, Volume},
};
use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolume, PersistentVolumeClaim};
use kube::Resource;
use runtime::{
    ApiError, Cache, Cached, Index, Queue, Selection,
    events::{RECHECK, Recorder},
};

use super::objects::LocalPv;
use crate::{cluster::Cluster, feature::Setup};

const REASON: &str = "SettingRefused";
/// The watch of PersistentVolumes is seldom further behind that of claims.
const CATCH_UP: Duration = Duration::from_secs(5);

/// A PersistentVolume of our driver that has such settings.
#[derive(Debug, PartialEq)]
struct VolumeWithSettings {
    name: String,
    /// Its claim, or itself while it has none.
    about: ObjectReference,
    settings: Vec<UnsupportedSetting>,
}

impl Cached for VolumeWithSettings {
    type Source = PersistentVolume;

    fn from_source(object: PersistentVolume) -> Option<Self> {
        let volume = Volume::parse(&object);
        if volume.unsupported.is_empty() {
            return None;
        }
        let about = volume.bound_claim().map_or_else(|| volume.reference(), Claim::reference);
        Some(Self { name: volume.name, about, settings: volume.unsupported })
    }
}

/// A bound claim, of any driver, that names a VolumeAttributesClass.
#[derive(Debug, PartialEq)]
struct ClaimWithClass {
    volume: String,
    about: ObjectReference,
    class: String,
}

impl Cached for ClaimWithClass {
    type Source = PersistentVolumeClaim;

    fn from_source(claim: PersistentVolumeClaim) -> Option<Self> {
        let spec = claim.spec.as_ref()?;
        let class = spec.volume_attributes_class_name.clone().filter(|name| !name.is_empty())?;
        if claim.status.as_ref()?.phase.as_deref() != Some("Bound") {
            return None;
        }
        let about = ObjectReference { resource_version: None, ..claim.object_ref(&()) };
        Some(Self { volume: spec.volume_name.clone()?, about, class })
    }
}

struct Reporter {
    cluster: Arc<Cluster>,
    local_pvs: Arc<Cache<LocalPv>>,
    volumes: Arc<Cache<VolumeWithSettings>>,
    claims_by_volume: Index<String, ClaimWithClass>,
    events: Arc<Recorder>,
    /// Of PersistentVolumes' names.
    queue: Queue<String>,
}

pub(super) fn start(setup: &mut Setup, local_pvs: Arc<Cache<LocalPv>>) {
    let claims = setup.wiring.cache::<ClaimWithClass>(Selection::all());
    let reporter = Arc::new(Reporter {
        cluster: setup.cluster.clone(),
        local_pvs,
        volumes: setup.wiring.cache(Selection::all()),
        claims_by_volume: claims.index(|claim| [claim.volume.clone()]),
        events: setup.events.clone(),
        queue: Queue::default(),
    });
    claims.on_change(&reporter, |reporter, claim| reporter.queue.add(claim.volume.clone()));
    reporter.volumes.on_change(&reporter, |reporter, volume| reporter.queue.add(volume.name.clone()));
    setup.wiring.jobs(&reporter, &reporter.queue, 1, Reporter::report);
}

impl Reporter {
    async fn report(self: Arc<Self>, name: String) -> Result<(), ApiError> {
        let mut warnings = Vec::new();
        if let Some(volume) = self.volumes.get(&name) {
            warnings.extend(volume.settings.iter().map(|setting| (volume.about.clone(), setting.problem(REASON))));
        }
        for claim in self.claims_by_volume.get(&name) {
            let Some(volume) = self.cluster.volumes.get(&name) else {
                self.queue.add_within(name.clone(), CATCH_UP);
                break;
            };
            let is_ours = volume.driver.as_deref() == Some(DRIVER) || self.local_pvs.get(&name).is_some();
            if is_ours {
                let problem = UnsupportedSetting::AttributesClass(claim.class.clone()).problem(REASON);
                let cure = "remove spec.volumeAttributesClassName from the claim";
                warnings.push((claim.about.clone(), problem.with_cure(cure)));
            }
        }
        for (about, problem) in warnings {
            self.events.record(about, problem);
            self.queue.add_within(name.clone(), RECHECK);
        }
        Ok(())
    }
}
