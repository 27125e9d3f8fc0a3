//! All that the plans for local volumes read. It holds caches and settings, and no client.

use std::{collections::BTreeSet, sync::Arc};

use api::{NodeName, VolumeId, names::DRIVER};
use runtime::{Cache, Index, Selection, Wiring};

use super::objects::{Capacity, GrowingClaim, Local, LocalPv, MOST_SIBLINGS, NodePools, WaitingPod};
use crate::{
    cluster::{Cluster, PendingClaim},
    config::Config,
};

/// Of the pods that wait for one claim, how many decide its siblings. A tenant may have thousands.
const MOST_PODS: usize = 16;

pub(super) struct View {
    pub(super) cluster: Arc<Cluster>,
    pub(super) config: Arc<Config>,
    pub(super) locals: Arc<Cache<Local>>,
    pub(super) locals_by_node: Index<NodeName, Local>,
    /// The volumes that are still to be filled, by the id of their source.
    pub(super) copies_by_source: Index<String, Local>,
    pub(super) pvs: Arc<Cache<LocalPv>>,
    /// A PersistentVolume's handle need not be its name, and several may have one handle.
    pub(super) pvs_by_handle: Index<VolumeId, LocalPv>,
    /// By the key of the claim that `recover` has reserved them for.
    pub(super) recovered_pvs: Index<String, LocalPv>,
    pvs_by_host_path: Index<(NodeName, String), LocalPv>,
    pub(super) growing_claims: Arc<Cache<GrowingClaim>>,
    pub(super) waiting_pods: Arc<Cache<WaitingPod>>,
    waiting_pods_by_claim: Index<String, WaitingPod>,
    pub(super) node_pools: Arc<Cache<NodePools>>,
    pub(super) capacities: Arc<Cache<Capacity>>,
    pub(super) capacities_by_node: Index<NodeName, Capacity>,
}

impl View {
    pub(super) fn new(wiring: &mut Wiring, cluster: Arc<Cluster>, config: Arc<Config>) -> Self {
        let replaced_provisioner = config.local_lvm.as_ref().map(|old| old.provisioner.clone());
        let is_ours = move |pv: &LocalPv| pv.inherited_from.is_none() || pv.inherited_from == replaced_provisioner;
        let pvs = wiring.cache_admitting(Selection::all(), is_ours);
        let locals = wiring.cache::<Local>(Selection::all());
        let waiting_pods = wiring.cache::<WaitingPod>(Selection::all().fields("spec.nodeName="));
        let our_capacities =
            Selection::within(&config.namespace).labels(&format!("{}={DRIVER}", Capacity::DRIVER_LABEL));
        let capacities = wiring.cache::<Capacity>(our_capacities);
        Self {
            cluster,
            config,
            locals_by_node: locals.index(|local| [local.spec.node.clone()]),
            copies_by_source: locals.index(Local::awaited_sources),
            locals,
            pvs_by_handle: pvs.index(|pv| [pv.id.clone()]),
            recovered_pvs: pvs.index(|pv| pv.recovered_for.clone()),
            pvs_by_host_path: pvs.index(LocalPv::host_path),
            pvs,
            growing_claims: wiring.cache(Selection::all()),
            waiting_pods_by_claim: waiting_pods.index(|pod| pod.claims.clone()),
            waiting_pods,
            node_pools: wiring.cache(Selection::all()),
            capacities_by_node: capacities.index(|capacity| [capacity.node.clone()]),
            capacities,
        }
    }

    /// The other PersistentVolumes that have this one's hostPath on its node.
    pub(super) fn others_at_host_path(&self, pv: &LocalPv) -> Vec<Arc<LocalPv>> {
        let sharing = pv.host_path().into_iter().flat_map(|path| self.pvs_by_host_path.get(&path));
        sharing.filter(|other| other.id != pv.id).collect()
    }

    /// The other pending claims of the unscheduled pods that use the claim with this key.
    pub(super) fn siblings(&self, key: &str) -> Vec<Arc<PendingClaim>> {
        let pods = self.waiting_pods_by_claim.first(&key.into(), MOST_PODS);
        let keys = BTreeSet::from_iter(pods.iter().flat_map(|pod| &pod.claims).filter(|other| *other != key));
        keys.into_iter().filter_map(|other| self.cluster.pending_claims.get(other)).take(MOST_SIBLINGS).collect()
    }
}
