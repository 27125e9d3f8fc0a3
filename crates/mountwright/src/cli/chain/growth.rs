//! Why a claim has less than it asks for.

use api::persistent_volume::{Kind, Volume};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;

use super::{
    PATIENCE, Step, Walk, broken,
    claim::{capacity, class_name, condition, requested},
    name_of_claim,
};
use crate::cli::{
    checks,
    cluster::{named, volume_of},
    findings::{Finding, Link},
    output::size,
};

const REFUSED: &str = "ControllerResizeError";

impl Walk<'_> {
    pub(super) fn growth(&mut self, claim: &PersistentVolumeClaim) -> Step {
        if let Some(refusal) = self.shown_by_condition(claim, REFUSED) {
            let message = refusal.message.clone() + &self.pool_settings(claim).unwrap_or_default();
            self.aside(Link::Claim, [Finding { message, ..refusal }]);
            return Ok(());
        }
        if self.cluster.is_partial { Ok(()) } else { self.require(Link::Claim, checks::controller(self.cluster)) }
    }

    /// For a claim whose other links all hold.
    pub(super) fn unfinished_growth(&self, claim: &PersistentVolumeClaim) -> Step {
        if condition(claim, REFUSED).is_some() {
            return Ok(());
        }
        let [has, wants] = [capacity(claim), requested(claim)].map(|bytes| size(bytes.unwrap_or_default()));
        if self.volume_of(claim).is_some_and(|volume| matches!(volume.kind, Kind::Remote { .. })) {
            let message = format!(
                "it goes on saying {has}, because a remote claim has no size to change. Its pods can use {wants} and more already"
            );
            let cure = format!(
                r#"none is needed; to have such requests refused, `kubectl patch storageclass {} -p '{{"allowVolumeExpansion": false}}'`"#,
                class_name(claim)
            );
            // A request cannot be taken back, so the cluster would never be well again.
            return if self.is_survey {
                Ok(())
            } else {
                broken(Link::Claim, Finding::warning(&name_of_claim(claim), message, cure))
            };
        }
        let since = condition(claim, "Resizing").and_then(|resizing| resizing.last_transition_time.as_ref());
        if self.is_survey && since.is_some_and(|since| self.cluster.now.duration_since(since.0) <= PATIENCE) {
            return Ok(());
        }
        self.unexplained_claim(claim, &format!("it has {has}, and has not grown to {wants}"))
    }

    fn volume_of(&self, claim: &PersistentVolumeClaim) -> Option<Volume> {
        named(&self.cluster.volumes, volume_of(claim)?).map(Volume::parse)
    }

    /// What the administrator holds back, if the pool lacks room for the growth. The disk itself may be empty.
    fn pool_settings(&self, claim: &PersistentVolumeClaim) -> Option<String> {
        let local = named(&self.cluster.locals, self.volume_of(claim)?.local_handle()?)?;
        let node = local.spec.node.as_str();
        let pools = &named(&self.cluster.storage_nodes, node)?.spec.pools;
        let pool = pools.iter().find(|pool| pool.location == local.spec.location)?;
        let reserve = pool.reserve.map(|reserve| format!("a reserve of {}", String::from(reserve)));
        let settings = Vec::from_iter(reserve.into_iter().chain(pool.limit.map(|limit| format!("a limit of {limit}"))));
        let lacks_room = self.cluster.largest_free(node, &pool.name) < requested(claim)? - local.size();
        (lacks_room && !settings.is_empty())
            .then(|| format!(". There, pool {} has {}", pool.name, settings.join(" and ")))
    }
}
