//! Looks at all that one replacement's plan needs. Its claims and PersistentVolumes are read from the API server,
//! because each step of a switch must see the one before.

use api::{
    Explain, NodeName, Problem, VolumeReplacement,
    persistent_volume::Volume,
    volume_move::{Pods, Request, reason::HELD_UP},
    volume_replacement::{Member, Stage},
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::ResourceExt;
use runtime::ApiError;

use super::{
    Moves,
    plan::{Seen, SeenMember},
};
use crate::cluster::Outage;

impl Moves {
    pub(super) async fn observe(
        &self,
        replacement: VolumeReplacement,
        request: Option<Request>,
    ) -> Result<Seen, ApiError> {
        let members = replacement.spec.volumes.iter().map(|member| self.observe_member(member));
        let members = futures::future::try_join_all(members).await?;
        let has_pods_to_evict = |other: &VolumeReplacement| {
            let mut pods =
                other.spec.volumes.iter().flat_map(|member| self.cluster.pods_by_claim.get(&member.claim.key()));
            let evicts = self.request(&other.spec.request).is_some_and(|request| request.pods == Pods::Evict);
            other.spec.stage == Stage::Stopping
                && evicts
                && pods.any(|pod| !pod.identity.terminating && pod.has_started)
        };
        Ok(Seen {
            another_evicts: self.replacements_in(&replacement.spec.request.namespace).iter().any(has_pods_to_evict),
            held_up: self.memory.lock().held_up(&replacement.spec.request, Some(replacement.spec.stage)),
            replacement,
            request,
            members,
            own_namespace: self.cluster.own_namespace.clone(),
            now: Timestamp::now(),
        })
    }

    async fn observe_member(&self, member: &Member) -> Result<SeenMember, ApiError> {
        let claims = self.client.within::<PersistentVolumeClaim>(&member.claim.namespace);
        let volumes = self.client.all::<PersistentVolume>();
        // The claim first: one that is Bound again says nothing if its volume was read before it was withdrawn.
        let claim = claims.get(&member.claim.name).await?;
        let volume = volumes.get(member.volume_name()).await?;
        let mut stand_in = (None, None);
        if member.original.is_none() {
            let own_claims = self.client.within::<PersistentVolumeClaim>(&self.cluster.own_namespace);
            stand_in = (volumes.get(&member.stand_in_name()).await?, own_claims.get(&member.target.id).await?);
        }

        let target = &member.target;
        let source_node = target.transfer.as_ref().map_or(&target.node, |transfer| &transfer.node);
        let outage =
            |node: &NodeName| Some(self.cluster.outage(node)?.problem(HELD_UP).context(format!("node {node}")));
        let has_departed = |node: &NodeName| self.cluster.outage(node) == Some(Outage::Departed);
        let original = member.original.as_ref().and_then(|id| self.volumes.local(id));
        let current = volume.as_ref().and_then(|volume| self.volumes.local(Volume::parse(volume).local_handle()?));
        Ok(SeenMember {
            claim: claim.filter(|claim| claim.uid().as_ref() == Some(&member.claim.uid)),
            volume,
            target: self.volumes.local(&target.id),
            current: current.filter(|current| self.cluster.is_serving(&current.spec.node)),
            is_original_needed: member.original.as_ref().is_some_and(|id| self.volumes.is_needed(id)),
            pods: self.cluster.pods_by_claim.get(&member.claim.key()),
            target_outage: outage(&target.node),
            source_outage: outage(source_node),
            has_target_departed: has_departed(&target.node),
            has_source_departed: has_departed(source_node),
            has_original_departed: original.as_ref().is_some_and(|original| has_departed(&original.spec.node)),
            original,
            helper_problem: self.snapshot_problem(member).or_else(|| self.transfers.problem_of(&target.id)),
            stand_in_volume: stand_in.0.map(|volume| (&volume.metadata).into()),
            stand_in_claim: stand_in.1.map(|claim| (&claim.metadata).into()),
        })
    }

    fn snapshot_problem(&self, member: &Member) -> Option<Problem> {
        self.cluster.snapshots.locals.get(&member.target.source.as_ref()?.id)?.fault()
    }
}
