//! What moves, imports and restores have left, in `status`.

use api::{LocalVolume, local_volume::State, volume_replacement::STAND_IN_PREFIX};
use jiff::Timestamp;
use kube::ResourceExt;
use serde::Serialize;

use super::or_dash;
use crate::cli::{
    cluster::{Cluster, is_within},
    output::span,
};

pub const HEADER: [&str; 4] = ["ORIGINAL", "OF CLAIM", "PLACE", "ERASED IN"];

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Original {
    id: String,
    claim: Option<String>,
    place: Option<String>,
    /// Absent: it stays until the user deletes it.
    kept_until: Option<Timestamp>,
}

/// Those of each claim stand together, the one that is kept longest first.
pub fn gather(cluster: &Cluster, namespace: Option<&str>) -> Vec<Original> {
    let ours = cluster.locals.iter().filter(|local| local.spec.state == State::Committed && local.is_replaced());
    let mut all = Vec::from_iter(ours.map(|local| Original::of_local(cluster, local)));
    let requests = cluster.requests();
    let stand_ins = cluster.volumes.iter().map(ResourceExt::name_any).filter(|name| name.starts_with(STAND_IN_PREFIX));
    for id in stand_ins {
        let told = requests
            .iter()
            .find_map(|request| Some((request, request.status.originals.iter().find(|original| original.id == id)?)));
        let is_being_read = cluster.replacements.iter().any(|replacement| {
            replacement.spec.stage.is_under_way()
                && replacement.spec.volumes.iter().any(|member| member.stand_in_name() == id)
        });
        if !is_being_read {
            let claim = told.map(|(request, _)| request.claim_key());
            all.push(Original { id, claim, place: told.map(|(_, original)| original.place.clone()), kept_until: None });
        }
    }
    all.retain(|original| is_within(namespace, original.claim.as_deref()));
    all.sort_by_key(|original| (original.claim.clone(), std::cmp::Reverse(original.kept_until)));
    all
}

impl Original {
    fn of_local(cluster: &Cluster, local: &LocalVolume) -> Self {
        let id = local.name_any();
        let keeper = cluster.replacements.iter().find(|replacement| {
            replacement.spec.volumes.iter().any(|member| member.original.as_ref() == Some(&id))
                && replacement.spec.kept_until.is_some()
        });
        Self {
            claim: local.spec.claim.as_ref().map(|claim| claim.key()),
            place: Some(format!("pool {} on node {}", local.spec.pool, local.spec.node)),
            kept_until: keeper.and_then(|replacement| Some(replacement.spec.kept_until.as_ref()?.0)),
            id,
        }
    }

    pub fn row(&self, now: Timestamp) -> [String; 4] {
        let left = self.kept_until.map(|until| span(now.duration_until(until.max(now))));
        [self.id.clone(), or_dash(self.claim.clone()), or_dash(self.place.clone()), or_dash(left)]
    }
}
