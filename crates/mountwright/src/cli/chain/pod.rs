//! The walk from a pod: the pod itself, its claims, its node, its mounts, and last its containers.

use api::builtin::{claims_of, has_ended, phase};
use k8s_openapi::api::core::v1::{Pod, PodCondition};
use kube::ResourceExt;

use super::{PATIENCE, Step, Walk, broken, name_of_pod};
use crate::cli::{
    checks,
    cluster::{kubectl, named, node_of},
    findings::{Finding, Link},
    warnings::{self, Complaint},
};

pub(super) fn is_stuck(pod: &Pod) -> bool {
    let has_failed_start = || start_failure(pod).is_some() && !has_ended(pod);
    phase(pod) == "Pending" || pod.metadata.deletion_timestamp.is_some() || has_failed_start()
}

pub(super) fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status.iter().flat_map(|status| &status.conditions).flatten().find(|condition| condition.type_ == kind)
}

/// Kubelet makes a pod's sandbox only after it has mounted every volume.
pub(super) fn has_its_volumes(pod: &Pod) -> bool {
    phase(pod) == "Running" || condition(pod, "PodReadyToStartContainers").is_some_and(|found| found.status == "True")
}

/// The container's name, and kubelet's or the runtime's words on why it does not run.
fn start_failure(pod: &Pod) -> Option<(&str, String)> {
    let status = pod.status.as_ref()?;
    status.init_container_statuses.iter().chain(&status.container_statuses).flatten().find_map(|container| {
        let state = container.state.as_ref()?;
        let ended =
            state.terminated.as_ref().or(container.last_state.as_ref().and_then(|last| last.terminated.as_ref()));
        let never_ran = ended.filter(|ended| state.running.is_none() && ended.reason.as_deref() == Some("StartError"));
        let words = never_ran.and_then(|ended| ended.message.clone()).or_else(|| {
            let waiting = state.waiting.as_ref()?;
            Some(format!("{}: {}", waiting.reason.as_ref()?, waiting.message.as_ref()?))
        });
        Some((container.name.as_str(), words?))
    })
}

impl Walk<'_> {
    pub(super) fn pod(&mut self, pod: &Pod) -> Step {
        let name = name_of_pod(pod);
        if pod.metadata.deletion_timestamp.is_some() {
            return self.terminating_pod(pod);
        }
        if has_ended(pod) {
            return self.ended_pod(pod);
        }
        let mut claims = Vec::new();
        for wanted in claims_of(pod) {
            let Some(claim) = self.cluster.claim(&wanted) else { return self.missing_claim(pod, &wanted) };
            claims.push(claim);
        }
        self.holds(Link::Pod, &name, format!("it is {}, and each of its claims exists", phase(pod)));
        // A fault of its storage is also why the scheduler finds no node, so that comes first.
        for claim in &claims {
            self.claim(claim)?;
        }
        match node_of(pod) {
            None => return self.scheduling(pod, &claims),
            Some(node) => self.holds(Link::Scheduling, &name, format!("it is on node {node}")),
        }
        self.distinct_handles(pod, &claims)?;
        for claim in &claims {
            self.mount(pod, claim)?;
        }
        self.containers(pod)
    }

    fn missing_claim(&self, pod: &Pod, claim: &str) -> Step {
        let name = claim.split_once('/').unwrap_or_default().1;
        let cure = format!(
            "create it, or correct the pod's claimName; `{} get pvc` lists the namespace's claims",
            kubectl(pod)
        );
        broken(Link::Claim, Finding::error(&name_of_pod(pod), format!("its claim {name} does not exist"), cure))
    }

    fn ended_pod(&mut self, pod: &Pod) -> Step {
        let status = pod.status.clone().unwrap_or_default();
        if phase(pod) == "Succeeded" {
            self.holds(Link::Pod, &name_of_pod(pod), "it has ended, and needs no volume");
            return Ok(());
        }
        let why = status.message.unwrap_or_else(|| "a container has failed".into());
        let cure = format!("`{0} logs {1}` may say more; then `{0} delete pod {1}`", kubectl(pod), pod.name_any());
        broken(
            Link::Pod,
            Finding::error(&name_of_pod(pod), format!("it has failed, and is never started again: {why}"), cure),
        )
    }

    /// Kubelet lets a pod go only when the driver has unmounted its volumes.
    pub(super) fn terminating_pod(&mut self, pod: &Pod) -> Step {
        let name = name_of_pod(pod);
        if let Some(node) = node_of(pod).filter(|_| !self.cluster.is_partial && !claims_of(pod).is_empty()) {
            self.require(Link::Node, checks::installed(self.cluster))?;
            if let Some(storage_node) = named(&self.cluster.storage_nodes, node) {
                self.require(Link::Node, checks::agent(self.cluster, storage_node))?;
                self.holds(Link::Node, &format!("node/{node}"), "it is Ready, and its agent serves kubelet");
            }
        }
        self.retiring_helper(pod)?;
        // The time of its deletion is the end of its grace period.
        if self.age_of(pod).is_negative() {
            self.holds(Link::Pod, &name, "it is being deleted, and its grace period has not ended");
            return Ok(());
        }
        if let Some(finding) = checks::held_by_finalizer(&name, "pod", pod, pod.finalizers()) {
            return broken(Link::Pod, finding);
        }
        self.unexplained(Link::Pod, pod, &name, "it does not finish terminating", kubelets_log(pod))
    }

    fn containers(&mut self, pod: &Pod) -> Step {
        let name = name_of_pod(pod);
        let describe = format!("`{} describe pod {}`", kubectl(pod), pod.name_any());
        let failure = start_failure(pod);
        if !has_its_volumes(pod) {
            // Its claims have been looked at, so this is of its other volumes or of its network.
            let of_kubelet =
                self.cluster.latest_warning_on(pod).filter(|event| warnings::parse(event) != Complaint::Scheduling);
            return match of_kubelet.and_then(|event| event.message.as_ref()) {
                Some(words) => {
                    let message = format!("its claims are in order, but kubelet cannot set it up: {words}");
                    broken(
                        Link::Pod,
                        Finding::error(
                            &name,
                            message,
                            format!("supply or correct what that names; {describe} shows more"),
                        ),
                    )
                }
                None => self.unexplained(Link::Pod, pod, &name, "it has not started", kubelets_log(pod)),
            };
        }
        if let Some((container, words)) = failure {
            if let Some(finding) = self.without_id_mapping(pod, &words) {
                return broken(Link::Mount, finding);
            }
            // A container that has run and crashes is no matter of storage.
            if !self.is_survey || (self.age_of(pod) >= PATIENCE && !words.starts_with("CrashLoopBackOff")) {
                let message = format!("its volumes are mounted, but container {container} does not run: {words}");
                let cure = format!(
                    "`{} logs {} -c {container} --previous` and {describe} show more",
                    kubectl(pod),
                    pod.name_any()
                );
                return broken(Link::Pod, Finding::error(&name, message, cure));
            }
        }
        let is_ready = condition(pod, "Ready").is_some_and(|ready| ready.status == "True");
        if is_ready || self.is_survey {
            return Ok(());
        }
        self.unexplained(
            Link::Pod,
            pod,
            &name,
            "it is not Ready",
            format!("{describe} shows its containers and probes"),
        )
    }
}

fn kubelets_log(pod: &Pod) -> String {
    let node = node_of(pod).unwrap_or_default();
    format!(
        "on node {node}, `journalctl -u kubelet | grep {}` shows what kubelet waits for",
        pod.uid().unwrap_or_default()
    )
}
