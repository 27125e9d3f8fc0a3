//! What the plan for a claim's health reads. Of volumes and claims, it keeps only the few that have something wrong.

use std::{collections::BTreeMap, sync::Arc};

use api::{
    LocalVolume, NodeName, Problem,
    persistent_volume::{Claim, UNHEALTHY},
    volume_usage::NEARLY_FULL,
};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use parking_lot::Mutex;
use runtime::{Cache, Cached, Selection, Wiring};

use super::heartbeats::{self, Heartbeat, Silences};
use crate::{cluster::Cluster, config::Config};

pub(super) struct View {
    pub(super) cluster: Arc<Cluster>,
    pub(super) troubled: Arc<Cache<TroubledVolume>>,
    pub(super) marked: Arc<Cache<MarkedClaim>>,
    pub(super) heartbeats: Arc<Cache<Heartbeat>>,
    pub(super) silences: Mutex<Silences>,
}

impl View {
    pub(super) fn new(wiring: &mut Wiring, cluster: Arc<Cluster>, _: Arc<Config>) -> Self {
        Self {
            cluster,
            troubled: wiring.cache(Selection::all()),
            marked: wiring.cache(Selection::all()),
            heartbeats: wiring.cache(Selection::within(heartbeats::NAMESPACE)),
            silences: Mutex::default(),
        }
    }

    pub(super) fn is_silent(&self, node: &NodeName) -> bool {
        self.silences.lock().is_silent(node)
    }
}

/// A LocalVolume that has a fault, or is nearly full.
#[derive(Debug, PartialEq)]
pub(super) struct TroubledVolume {
    /// The key of the claim that has it, or last had it.
    pub(super) claim: String,
    pub(super) fault: Option<Problem>,
    pub(super) nearly_full: Option<Problem>,
}

impl Cached for TroubledVolume {
    type Source = LocalVolume;

    fn from_source(volume: LocalVolume) -> Option<Self> {
        let fault = volume.fault().map(|fault| fault.context(format!("on node {}", volume.spec.node)));
        let nearly_full = volume.nearly_full();
        if fault.is_none() && nearly_full.is_none() {
            return None;
        }
        Some(Self { claim: volume.spec.claim?.key(), fault, nearly_full })
    }
}

/// A claim that has a condition of ours.
#[derive(Debug, PartialEq)]
pub(super) struct MarkedClaim {
    pub(super) key: String,
    pub(super) claim: Claim,
    /// By their types.
    pub(super) conditions: BTreeMap<String, Shown>,
}

#[derive(Debug, PartialEq)]
pub(super) struct Shown {
    pub(super) reason: String,
    message: String,
}

impl From<&Problem> for Shown {
    fn from(problem: &Problem) -> Self {
        Self { reason: problem.reason.to_string(), message: problem.to_string() }
    }
}

impl Cached for MarkedClaim {
    type Source = PersistentVolumeClaim;

    fn from_source(object: PersistentVolumeClaim) -> Option<Self> {
        let mut conditions = BTreeMap::new();
        for condition in object.status?.conditions? {
            if [UNHEALTHY, NEARLY_FULL].contains(&condition.type_.as_str()) {
                let reason = condition.reason.unwrap_or_default();
                conditions.insert(condition.type_, Shown { reason, message: condition.message.unwrap_or_default() });
            }
        }
        if conditions.is_empty() {
            return None;
        }
        let meta = object.metadata;
        let claim = Claim { namespace: meta.namespace?, name: meta.name?, uid: meta.uid };
        Some(Self { key: claim.key(), claim, conditions })
    }
}
