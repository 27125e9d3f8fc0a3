//! Whether a pod has its claim mounted, and whether that mount works.

use std::collections::HashMap;

use api::{
    Problem, StorageNode,
    builtin::claims_of,
    helper::CLIENT_LABEL,
    names::DRIVER,
    node_fit,
    node_remotes::RemoteClient,
    persistent_volume::{Kind, Volume},
    problem::LIMIT_EXCEEDED,
};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::ResourceExt;

use super::{Step, Walk, broken, claim, name_of_claim, name_of_pod, pod::has_its_volumes};
use crate::cli::{
    checks,
    cluster::{key, kubectl, named, node_of, volume_of},
    findings::{Finding, Link, Severity},
    warnings::{self, Complaint},
};

/// Whether pods get it from a client on their own node, and not from its disk.
fn is_over_the_network(volume: &Volume) -> bool {
    matches!(volume.kind, Kind::Remote { .. } | Kind::Local { shared: true, .. })
}

impl Walk<'_> {
    pub(super) fn mount(&mut self, pod: &Pod, claim: &PersistentVolumeClaim) -> Step {
        let Some(node) = node_of(pod) else { return Ok(()) };
        let Some(name) = volume_of(claim).filter(|_| claim::is_bound(claim)) else {
            return self.unexplained_claim(claim, "it is not bound");
        };
        if let Some(object) = named(&self.cluster.volumes, name) {
            if named(&self.cluster.nodes, node).is_some_and(|node| !node_fit::may_have(node, object))
                && !has_its_volumes(pod)
            {
                let message = format!(
                    "it is on node {node}, from which the volume of its claim {} cannot be reached",
                    claim.name_any()
                );
                return broken(
                    Link::Scheduling,
                    Finding::error(&name_of_pod(pod), message, "create the pod again without spec.nodeName"),
                );
            }
            let volume = Volume::parse(object);
            if volume.driver() == Some(DRIVER) && is_over_the_network(&volume) {
                self.client(pod, claim, node, name)?;
            }
        }
        if has_its_volumes(pod) {
            let message = format!("it is bound to {name}, and mounted in pod {}", pod.name_any());
            self.holds(Link::Mount, &name_of_claim(claim), message);
            return Ok(());
        }
        // Kubelet knows only that the mount was not granted, and repeats that long after we have said why.
        let is_refusal = |event: &&k8s_openapi::api::core::v1::Event| event.reason.as_deref() == Some(LIMIT_EXCEEDED);
        let refusal = self.cluster.warnings_on(pod).find(is_refusal).filter(|_| !self.is_granted(pod, name));
        let of_kubelet = self
            .cluster
            .latest_warning_on(pod)
            .filter(|event| warnings::parse(event) == Complaint::Mount { volume: name });
        match refusal.or(of_kubelet) {
            Some(event) => {
                let logs = match self.cluster.agent_on(node) {
                    Some(agent) => format!("`{} logs {}` shows the agent's side", kubectl(agent), agent.name_any()),
                    None => format!("`{} describe pod {}` shows each attempt", kubectl(pod), pod.name_any()),
                };
                let has_options = named(&self.cluster.volumes, name)
                    .is_some_and(|found| !Volume::parse(found).mount_options.is_empty());
                let options =
                    format!("`kubectl edit pv {name}` has its mount options, which no longer follow its class; ");
                // Every link holds now, so the cause may have ended.
                let otherwise = format!(
                    "{}{logs}. Kubelet tries again within about 2 minutes",
                    if has_options { &options } else { "" }
                );
                let problem = warnings::to_problem(event);
                let problem = if refusal.is_some() { problem } else { problem.context("at kubelet's last attempt") };
                cannot_mount(pod, claim, problem, otherwise)
            }
            None => Ok(()),
        }
    }

    /// Kubelet knows a volume by its driver and its handle. It mounts one of two that are alike, and waits for the other.
    pub(super) fn distinct_handles(&self, pod: &Pod, claims: &[&PersistentVolumeClaim]) -> Step {
        let mut seen = HashMap::new();
        let volumes = claims.iter().filter_map(|claim| named(&self.cluster.volumes, volume_of(claim)?));
        for volume in volumes.filter(|_| !has_its_volumes(pod)) {
            let Some(source) = volume.spec.as_ref().and_then(|spec| spec.csi.as_ref()) else { continue };
            let name = volume.name_any();
            if let Some(first) = seen.insert((&source.driver, &source.volume_handle), name.clone()) {
                let message = format!(
                    "PersistentVolumes {first} and {name} have the same volumeHandle, so kubelet mounts only one of them"
                );
                let cure = format!(
                    "see that `kubectl get pv {name}` shows Retain, delete it and its claim, and create both again with another volumeHandle"
                );
                return broken(Link::Volume, Finding::error(&name_of_pod(pod), message, cure));
            }
        }
        Ok(())
    }

    /// A helper that waits is a stuck pod like any other, and a podTemplate may have given it claims.
    fn helper(&self, pod: &Pod, node: &StorageNode, grant: &RemoteClient) -> Step {
        let is_helper = pod.labels().contains_key(CLIENT_LABEL);
        let waiting =
            checks::helper_of(self.cluster, node, grant).filter(|helper| !is_helper && !has_its_volumes(helper));
        let Some(helper) = waiting.filter(|_| !has_its_volumes(pod) && !grant.is_shared_volume()) else {
            return Ok(());
        };
        let Some(found) = self.chain.of_pod(helper).into_iter().find(|found| found.severity == Severity::Error) else {
            return Ok(());
        };
        let message = format!("pod {} waits for this helper: {}", pod.name_any(), found.message);
        let cure = format!(
            "correct the podTemplate with `kubectl edit remotefilesystem {}`, then `{} delete pod {}`",
            grant.filesystem,
            kubectl(helper),
            helper.name_any()
        );
        broken(Link::Mount, Finding::error(&name_of_pod(helper), message, cure))
    }

    /// A helper that is deleted stays for as long as it is needed, whatever its grace period says.
    pub(super) fn retiring_helper(&self, helper: &Pod) -> Step {
        let Some((client, node)) = helper.labels().get(CLIENT_LABEL).zip(node_of(helper)) else { return Ok(()) };
        let storage_node = named(&self.cluster.storage_nodes, node);
        let report = storage_node.and_then(|found| found.report_on_client(client));
        let grants = storage_node.iter().flat_map(|found| &found.spec.remotes).filter(|grant| grant.name == *client);
        let uids = Vec::from_iter(grants.flat_map(|grant| &grant.users).map(|user| &user.pod));
        let user =
            self.cluster.pods.iter().find(|pod| pod.metadata.uid.as_ref().is_some_and(|uid| uids.contains(&uid)));
        let (why, cure) = match (report.and_then(|report| report.handover.as_ref()), user) {
            (Some(obstacle), _) => (obstacle.clone(), "close that file, or delete its pod".into()),
            (None, Some(user)) => (
                format!("pod {} has its mount", key(user)),
                format!("`{} delete pod {}`", kubectl(user), user.name_any()),
            ),
            (None, None) => (
                "its client may still have files to upload".into(),
                format!("`{} logs {}` shows the client's progress", kubectl(helper), helper.name_any()),
            ),
        };
        broken(
            Link::Mount,
            Finding::warning(&name_of_pod(helper), format!("it is being deleted, and stays because {why}"), cure),
        )
    }

    fn is_granted(&self, pod: &Pod, volume: &str) -> bool {
        let is_plain_local =
            named(&self.cluster.volumes, volume).is_some_and(|found| !is_over_the_network(&Volume::parse(found)));
        let mut users =
            self.cluster.storage_nodes.iter().flat_map(|node| &node.spec.remotes).flat_map(|client| &client.users);
        is_plain_local || users.any(|user| Some(&user.pod) == pod.metadata.uid.as_ref() && user.volume == volume)
    }

    /// The agent on the pod's node, the pod's grant there, and the client that serves it.
    fn client(&mut self, pod: &Pod, claim: &PersistentVolumeClaim, node: &str, volume: &str) -> Step {
        let Some(storage_node) = named(&self.cluster.storage_nodes, node) else {
            return self.require(Link::Node, checks::controller(self.cluster));
        };
        self.require(Link::Node, checks::agent(self.cluster, storage_node))?;
        self.holds(Link::Node, &format!("node/{node}"), "it is Ready, and its agent serves kubelet");
        let users =
            storage_node.spec.remotes.iter().flat_map(|grant| grant.users.iter().map(move |user| (grant, user)));
        let mut of_pod =
            users.filter(|(_, user)| Some(&user.pod) == pod.metadata.uid.as_ref() && user.volume == volume);
        let Some((grant, user)) = of_pod.next() else {
            return self.require(Link::Mount, checks::controller(self.cluster));
        };
        if let Some(refusal) = user.to_problem().filter(|_| !has_its_volumes(pod)) {
            return cannot_mount(
                pod,
                claim,
                refusal,
                format!("`kubectl describe remotefilesystem {}` shows its settings", grant.filesystem),
            );
        }
        self.require(Link::Mount, checks::missing_module(storage_node, grant))?;
        self.require(Link::Mount, checks::mount(self.cluster, storage_node, grant, Some(volume)))?;
        self.helper(pod, storage_node, grant)?;
        if storage_node.report_on_client(&grant.name).is_some_and(|report| report.serving && !report.unchecked) {
            self.holds(Link::Mount, &format!("node/{node}"), format!("{} answers there", grant.title()));
        }
        Ok(())
    }

    /// A pod with a user namespace needs each volume's owners mapped, which NFS and most FUSE clients cannot do.
    pub(super) fn without_id_mapping(&self, pod: &Pod, words: &str) -> Option<Finding> {
        if pod.spec.as_ref()?.host_users != Some(false) || !warnings::is_about_id_mapping(words) {
            return None;
        }
        let is_remote = |claim: &&PersistentVolumeClaim| {
            let volume = volume_of(claim).and_then(|name| named(&self.cluster.volumes, name));
            volume.is_none_or(|volume| is_over_the_network(&Volume::parse(volume)))
        };
        let claim = claims_of(pod).iter().filter_map(|key| self.cluster.claim(key)).find(is_remote)?;
        let message = format!(
            "it has hostUsers: false, and the mount of its claim {} cannot be id-mapped: {words}",
            claim.name_any()
        );
        Some(Finding::error(
            &name_of_pod(pod),
            message,
            "create the pod again without hostUsers: false, or give it a local ReadWriteOnce claim",
        ))
    }
}

fn cannot_mount(pod: &Pod, claim: &PersistentVolumeClaim, problem: Problem, otherwise: String) -> Step {
    let problem = problem.context(format!("pod {} cannot mount it", pod.name_any()));
    broken(Link::Mount, Finding::reported(&name_of_claim(claim), problem, otherwise))
}
