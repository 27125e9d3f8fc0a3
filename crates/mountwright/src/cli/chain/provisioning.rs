//! Why a claim is not bound: the volume that it asks for, its class, the controller, its source, its pool and its pod.

use api::{
    builtin::SELECTED_NODE,
    names::DRIVER,
    parameters::Parameters,
    persistent_volume::{Phase, Volume},
};
use k8s_openapi::api::{core::v1::PersistentVolumeClaim, storage::v1::StorageClass};
use kube::ResourceExt;

use super::{
    Step, Walk, broken,
    claim::{class_name, class_of, requested},
    name_of_claim, name_of_pod,
};
use crate::cli::{
    checks,
    cluster::{key, kubectl, named, node_of, volume_of},
    findings::{Finding, Link, Severity},
    output::size,
    snapshots::Source,
    warnings,
};

impl Walk<'_> {
    pub(super) fn provisioning(&mut self, claim: &PersistentVolumeClaim) -> Step {
        if self.cluster.is_partial {
            self.source(claim)?;
            self.last_refusal(claim)?;
            return if self.chain.pods_of(claim).is_empty() { without_pod(claim) } else { Ok(()) };
        }
        if let Some(volume) = volume_of(claim) {
            return self.named_volume(claim, volume);
        }
        let Some(class) = class_of(self.cluster, claim) else { return self.without_class(claim) };
        let class_object = format!("storageclass/{}", class.name_any());
        self.require(Link::Class, checks::class(self.cluster, class))?;
        if class.provisioner == DRIVER {
            self.holds(Link::Class, &class_object, "its parameters are valid");
            self.require(Link::Class, checks::controller(self.cluster))?;
            self.source(claim)?;
            self.pool_of(claim, class)?;
        } else {
            self.holds(
                Link::Class,
                &class_object,
                format!("it is {}'s, so only Events were looked at", class.provisioner),
            );
        }
        self.first_consumer(claim)?;
        self.chain.pods_of(claim).into_iter().try_for_each(|pod| self.placement(pod, claim))?;
        // An Event may be out of date, so it comes after all that can be seen for certain.
        self.last_refusal(claim)?;
        if self.chain.pods_of(claim).is_empty() && self.waits_for_a_pod(claim) && !self.is_survey {
            return without_pod(claim);
        }
        Ok(())
    }

    pub(super) fn waits_for_a_pod(&self, claim: &PersistentVolumeClaim) -> bool {
        let mode = class_of(self.cluster, claim).and_then(|class| class.volume_binding_mode.as_deref());
        mode == Some("WaitForFirstConsumer") && !claim.annotations().contains_key(SELECTED_NODE)
    }

    fn last_refusal(&self, claim: &PersistentVolumeClaim) -> Step {
        let Some(event) = self.cluster.latest_warning_on(claim) else { return Ok(()) };
        let otherwise = format!("`{} describe pvc {}` shows each attempt", kubectl(claim), claim.name_any());
        let problem = warnings::to_problem(event).context("it is not bound");
        broken(Link::Claim, Finding::reported(&name_of_claim(claim), problem, otherwise))
    }

    fn without_class(&self, claim: &PersistentVolumeClaim) -> Step {
        let classes = Vec::from_iter(self.cluster.classes.iter().map(ResourceExt::name_any)).join(", ");
        let is_left_open = claim.spec.as_ref().is_some_and(|spec| spec.storage_class_name.is_none());
        let again = format!("create the claim again with one of these as storageClassName: {classes}");
        let (message, cure) = match class_name(claim) {
            "" if is_left_open => (
                "it names no storage class, and the cluster has no default one".into(),
                format!(
                    "`kubectl annotate storageclass NAME storageclass.kubernetes.io/is-default-class=true` for one \
                     of these: {classes}"
                ),
            ),
            "" => (
                "its storageClassName is empty, which asks for an existing PersistentVolume, and none fits".into(),
                again,
            ),
            name => (format!("its storage class {name:?} does not exist"), again),
        };
        broken(Link::Class, Finding::error(&name_of_claim(claim), message, cure))
    }

    /// Kubernetes binds a claim to the volume that it names, or to none.
    fn named_volume(&self, claim: &PersistentVolumeClaim, name: &str) -> Step {
        let error = |message: String, cure: String| {
            broken(
                Link::Volume,
                Finding::error(&name_of_claim(claim), format!("it names PersistentVolume {name}, {message}"), cure),
            )
        };
        let Some(volume) = named(&self.cluster.volumes, name).map(Volume::parse) else {
            return error(
                "which does not exist".into(),
                "create that, or create the claim again without volumeName".into(),
            );
        };
        let is_anothers = |owner: &&api::persistent_volume::Claim| {
            owner.key() != key(claim) || owner.uid.as_ref().is_some_and(|uid| Some(uid) != claim.metadata.uid.as_ref())
        };
        match volume.claim.as_ref().filter(is_anothers) {
            Some(owner) if volume.phase == Phase::Released => error(
                format!("which is still reserved for the deleted claim {}", owner.key()),
                format!(r#"`kubectl patch pv {name} -p '{{"spec": {{"claimRef": null}}}}'`"#),
            ),
            Some(owner) => error(
                format!("which belongs to claim {}", owner.key()),
                "create the claim again with another volumeName".into(),
            ),
            None if volume.class.as_deref().unwrap_or_default() != class_name(claim) => error(
                format!(
                    "whose storage class is {:?}, while the claim's is {:?}",
                    volume.class.as_deref().unwrap_or_default(),
                    class_name(claim)
                ),
                format!(
                    r#"`kubectl patch pv {name} -p '{{"spec": {{"storageClassName": "{}"}}}}'`"#,
                    class_name(claim)
                ),
            ),
            None => self.last_refusal(claim),
        }
    }

    /// The pool must work on some node, and have room there.
    fn pool_of(&mut self, claim: &PersistentVolumeClaim, class: &StorageClass) -> Step {
        let parameters = Parameters::parse(&class.parameters.clone().unwrap_or_default()).ok();
        let Some(pool) = parameters.and_then(|parameters| named(&self.cluster.pools, &parameters.pool)) else {
            return Ok(());
        };
        let name = pool.name_any();
        let chosen = claim.annotations().get(SELECTED_NODE);
        let has_pool = |node: &&api::StorageNode| node.spec.pools.iter().any(|entry| entry.name == name);
        let nodes = self.cluster.storage_nodes.iter().filter(has_pool);
        let nodes = Vec::from_iter(nodes.filter(|node| chosen.is_none_or(|chosen| *chosen == node.name_any())));
        if nodes.is_empty() {
            return self.require(Link::Pool, checks::pool(self.cluster, pool));
        }
        let first_error = |node: &&api::StorageNode| {
            checks::node(self.cluster, node, Some(&name))
                .into_iter()
                .find(|finding| finding.severity == Severity::Error)
        };
        let working =
            Vec::from_iter(nodes.iter().filter(|node| first_error(node).is_none()).map(|node| node.name_any()));
        if working.is_empty() {
            return self.require(Link::Pool, nodes.iter().filter_map(first_error));
        }
        // Space that is set aside for this very claim is no longer free.
        let has_volume = self
            .cluster
            .locals
            .iter()
            .any(|local| local.spec.claim.as_ref().map(|owner| &owner.uid) == claim.metadata.uid.as_ref());
        let wanted = requested(claim).unwrap_or_default();
        let roomiest = working.iter().map(|node| (self.cluster.largest_free(node, &name), node)).max();
        if let Some((free, node)) = roomiest.filter(|(free, _)| *free < wanted && !has_volume) {
            let [wanted, free] = [wanted, free].map(size);
            let message = format!(
                "it is not bound: no node has room for {wanted} in pool {name}, and a volume cannot span nodes. The most is {free}, on {node}"
            );
            let other =
                if Source::of(claim).is_some() { "delete snapshots" } else { "create the claim again with less" };
            let cure = format!("{other}, or make room: `kubectl edit storagepool {name}` has its limit and reserve");
            return broken(Link::Pool, Finding::error(&name_of_claim(claim), message, cure));
        }
        self.holds(Link::Pool, &format!("storagepool/{name}"), format!("it works, and has room for {}", size(wanted)));
        Ok(())
    }

    /// Only the scheduler chooses a claim's node, and it never sees a pod that names its own.
    fn first_consumer(&self, claim: &PersistentVolumeClaim) -> Step {
        let mut pods = self.chain.pods_of(claim).into_iter().filter(|_| self.waits_for_a_pod(claim));
        let Some((pod, node)) = pods.find_map(|pod| Some((pod, node_of(pod)?))) else { return Ok(()) };
        let message =
            format!("it sets spec.nodeName, so the scheduler never chooses a node for its claim {}", claim.name_any());
        let cure = format!(
            "`{} annotate pvc {} {SELECTED_NODE}={node}`, and use a nodeSelector in place of nodeName from now on",
            kubectl(claim),
            claim.name_any()
        );
        broken(Link::Scheduling, Finding::error(&name_of_pod(pod), message, cure))
    }
}

fn without_pod(claim: &PersistentVolumeClaim) -> Step {
    let cure = "create a pod that uses it: under WaitForFirstConsumer, that decides the volume's node";
    broken(Link::Pod, Finding::warning(&name_of_claim(claim), "it is not bound, and no pod uses it", cure))
}
