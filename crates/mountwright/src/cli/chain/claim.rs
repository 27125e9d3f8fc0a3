//! The walk from a claim: whether it is bound or is being deleted, and then its volume.

use api::{
    Bytes, Problem,
    builtin::has_ended,
    names::DRIVER,
    persistent_volume::{UNHEALTHY, Volume},
    volume_usage::NEARLY_FULL,
};
use k8s_openapi::api::{
    core::v1::{PersistentVolumeClaim, PersistentVolumeClaimCondition, Pod},
    storage::v1::StorageClass,
};
use kube::ResourceExt;

use super::{Step, Walk, broken, copy, name_of_claim, pod};
use crate::cli::{
    checks,
    cluster::{Cluster, kubectl, named, node_of, volume_of},
    findings::{Finding, Link},
    warnings,
};

/// Kubernetes' own, which keeps a claim for as long as a pod has it.
const PROTECTION: &str = "kubernetes.io/pvc-protection";
/// Deprecated, but Kubernetes still lets it override `spec.storageClassName`.
const BETA_CLASS: &str = "volume.beta.kubernetes.io/storage-class";

pub(super) fn class_name(claim: &PersistentVolumeClaim) -> &str {
    let in_spec = || claim.spec.as_ref()?.storage_class_name.as_ref();
    claim.annotations().get(BETA_CLASS).or_else(in_spec).map_or("", String::as_str)
}

pub(super) fn class_of<'a>(cluster: &'a Cluster, claim: &PersistentVolumeClaim) -> Option<&'a StorageClass> {
    named(&cluster.classes, class_name(claim))
}

pub(super) fn requested(claim: &PersistentVolumeClaim) -> Option<Bytes> {
    claim.spec.as_ref()?.resources.as_ref()?.requests.as_ref()?.get("storage")?.0.parse().ok()
}

pub(super) fn has_mode(claim: &PersistentVolumeClaim, mode: &str) -> bool {
    claim.spec.iter().flat_map(|spec| &spec.access_modes).flatten().any(|found| found == mode)
}

pub(super) fn is_bound(claim: &PersistentVolumeClaim) -> bool {
    phase(claim) == "Bound"
}

fn phase(claim: &PersistentVolumeClaim) -> &str {
    claim.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or("Pending")
}

pub(super) fn capacity(claim: &PersistentVolumeClaim) -> Option<Bytes> {
    claim.status.as_ref()?.capacity.as_ref()?.get("storage")?.0.parse().ok()
}

pub(super) fn condition<'a>(
    claim: &'a PersistentVolumeClaim,
    kind: &str,
) -> Option<&'a PersistentVolumeClaimCondition> {
    claim.status.iter().flat_map(|status| &status.conditions).flatten().find(|condition| condition.type_ == kind)
}

/// Whether it waits for anything.
pub(super) fn is_unsettled(claim: &PersistentVolumeClaim) -> bool {
    !is_bound(claim) || claim.metadata.deletion_timestamp.is_some() || requested(claim) > capacity(claim)
}

/// A claim that no driver would serve counts, because it may have been meant for ours.
pub(super) fn may_be_ours(cluster: &Cluster, claim: &PersistentVolumeClaim) -> bool {
    if let Some(volume) = volume_of(claim).and_then(|name| named(&cluster.volumes, name)) {
        return Volume::parse(volume).driver() == Some(DRIVER) || named(&cluster.locals, &volume.name_any()).is_some();
    }
    class_of(cluster, claim).is_none_or(|class| checks::is_meant_for_us(&class.provisioner))
}

impl Walk<'_> {
    pub(super) fn claim_and_its_pods(&mut self, claim: &PersistentVolumeClaim) -> Step {
        self.claim(claim)?;
        if !self.is_survey {
            self.aside(Link::Claim, copy::dropped_source(claim));
            self.aside(Link::Claim, checks::snapshots_of(self.cluster, claim));
        }
        let pods = self.chain.pods_of(claim);
        for pod in &pods {
            if pod::is_stuck(pod) {
                self.pod(pod)?;
            } else {
                self.mount(pod, claim)?;
            }
        }
        let name = name_of_claim(claim);
        match (is_bound(claim), pods.is_empty()) {
            (true, true) => self.holds(Link::Mount, &name, "it is not mounted, because no pod uses it"),
            (true, false) => {}
            (false, _) => return self.unexplained_claim(claim, "it is not bound"),
        }
        if requested(claim) > capacity(claim) { self.unfinished_growth(claim) } else { Ok(()) }
    }

    pub(super) fn unexplained_claim(&self, claim: &PersistentVolumeClaim, state: &str) -> Step {
        // Under WaitForFirstConsumer, a claim that no pod uses waits by design.
        if self.is_survey && !is_bound(claim) && self.chain.pods_of(claim).is_empty() && self.waits_for_a_pod(claim) {
            return Ok(());
        }
        let cure = format!(
            "`{} | grep {}` shows what the controller has done",
            self.cluster.controller_logs(),
            claim.name_any()
        );
        self.unexplained(Link::Claim, claim, &name_of_claim(claim), state, cure)
    }

    /// The claim and all that is behind it, but not its pods.
    pub(super) fn claim(&mut self, claim: &PersistentVolumeClaim) -> Step {
        let name = name_of_claim(claim);
        if claim.metadata.deletion_timestamp.is_some() {
            return self.terminating_claim(claim);
        }
        let request = self.cluster.request_for(claim);
        self.aside(Link::Claim, request.as_ref().and_then(checks::request));
        let volume = match (phase(claim), volume_of(claim)) {
            ("Lost", _) if request.is_some() || self.cluster.is_being_replaced(claim) => {
                let by = request.as_ref().map_or("a move that was deleted".into(), checks::name_of_request);
                let message = format!("it is Lost for the moment: {by} is switching its volume");
                let finding = match self.is_survey {
                    true => Finding::ok(&name, message),
                    false => Finding::warning(&name, message, "wait; its pods start when it is Bound again"),
                };
                return broken(Link::Claim, finding);
            }
            ("Lost", Some(volume)) if named(&self.cluster.volumes, volume).is_some() => {
                let message = format!("its PersistentVolume {volume} has been taken from it");
                return broken(
                    Link::Volume,
                    Finding::error(&name, message, "if a move has done that, run `kubectl mountwright recover`"),
                );
            }
            ("Lost", volume) => {
                let cure = format!(
                    "if `kubectl mountwright orphans` lists its data, run `kubectl mountwright recover`; otherwise \
                     `{} delete pvc {}`",
                    kubectl(claim),
                    claim.name_any()
                );
                let message = format!("its PersistentVolume {} is gone", volume.unwrap_or_default());
                return broken(Link::Volume, Finding::error(&name, message, cure));
            }
            ("Bound", Some(volume)) => volume,
            _ => return self.provisioning(claim),
        };
        self.holds(Link::Claim, &name, format!("it is bound to {volume}"));
        if self.cluster.is_partial {
            self.require(Link::Volume, self.shown_by_condition(claim, UNHEALTHY))?;
            self.aside(Link::Device, self.shown_by_condition(claim, NEARLY_FULL));
        } else {
            self.volume(claim, volume)?;
        }
        if requested(claim) > capacity(claim) { self.growth(claim) } else { Ok(()) }
    }

    pub(super) fn shown_by_condition(&self, claim: &PersistentVolumeClaim, kind: &str) -> Option<Finding> {
        let message = condition(claim, kind)?.message.as_ref()?;
        // A claim's condition has no field for the cure, but the Event with the same message has.
        let event = self.cluster.warnings_on(claim).find(|event| event.message.as_ref() == Some(message));
        let problem = event.map_or_else(|| Problem::new("Failed", message), warnings::to_problem);
        let otherwise = format!("`{} describe pvc {}` shows more", kubectl(claim), claim.name_any());
        Some(Finding::reported(&name_of_claim(claim), problem, otherwise))
    }

    fn terminating_claim(&mut self, claim: &PersistentVolumeClaim) -> Step {
        let name = name_of_claim(claim);
        let pods = self.chain.all_pods_of(claim);
        let (leaving, staying): (Vec<&Pod>, Vec<&Pod>) =
            pods.iter().partition(|pod| pod.metadata.deletion_timestamp.is_some());
        // Even a pod that has ended keeps the claim, and one that has no node does not.
        if let Some(holder) = staying.iter().find(|pod| node_of(pod).is_some()) {
            let state = if has_ended(holder) { "has ended, but still exists" } else { "uses it" };
            let message = format!(
                "it is being deleted, and no new pod can have it. It stays because pod {} {state}",
                holder.name_any()
            );
            let cure = format!(
                "`{} delete pod {}`, after copying out any data that you need",
                kubectl(claim),
                holder.name_any()
            );
            return broken(Link::Claim, Finding::error(&name, message, cure));
        }
        for pod in &leaving {
            self.terminating_pod(pod)?;
        }
        if let Some(finding) = checks::held_for_a_copy(self.cluster, &name, claim) {
            return broken(Link::Claim, finding);
        }
        let others = Vec::from_iter(claim.finalizers().iter().filter(|finalizer| *finalizer != PROTECTION).cloned());
        if let Some(finding) = checks::held_by_finalizer(&name, "pvc", claim, &others) {
            return broken(Link::Claim, finding);
        }
        if self.is_survey && !leaving.is_empty() {
            return Ok(());
        }
        let cure = "kube-controller-manager releases a claim that no pod has: `kubectl -n kube-system get lease \
                    kube-controller-manager -o yaml` shows whether it runs";
        self.unexplained(Link::Claim, claim, &name, "it is still being deleted", cure.into())
    }
}
