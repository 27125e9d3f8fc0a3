//! Why a pod or a claim is stuck. A walk follows all that it depends on, link by link, and ends at the first link
//! that does not hold. The links that hold are findings too, so a walk that finds nothing shows what it checked.
//! A walk is a pure function of the cluster as it was read.

mod claim;
mod copy;
mod growth;
mod mount;
mod pod;
mod provisioning;
mod scheduling;
#[cfg(test)]
mod tests;
mod volume;

use std::collections::HashMap;

use api::builtin::{claims_of, has_ended};
use jiff::SignedDuration;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::ResourceExt;

use super::{
    cluster::{Cluster, is_within, key},
    findings::{Finding, Link, Severity},
};

/// A pod or a claim that has waited for less than this, with nothing known against it, is only on its way.
const PATIENCE: SignedDuration = SignedDuration::from_secs(60);

/// The error is the first link that does not hold.
type Step = Result<(), Box<Finding>>;

/// The cluster, and the pods of each claim.
pub struct Chain<'a> {
    cluster: &'a Cluster,
    pods_by_claim: HashMap<String, Vec<&'a Pod>>,
}

/// One walk, with what it has passed.
struct Walk<'a> {
    cluster: &'a Cluster,
    chain: &'a Chain<'a>,
    /// It is one of many, so what is only on its way, or is no matter of storage, goes unsaid.
    is_survey: bool,
    passed: Vec<Finding>,
}

impl<'a> Chain<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        let mut pods_by_claim: HashMap<String, Vec<&Pod>> = HashMap::new();
        for pod in &cluster.pods {
            for claim in claims_of(pod) {
                pods_by_claim.entry(claim).or_default().push(pod);
            }
        }
        Self { cluster, pods_by_claim }
    }

    pub fn of_pod(&self, pod: &Pod) -> Vec<Finding> {
        self.walk(false, |walk| walk.pod(pod))
    }

    pub fn of_claim(&self, claim: &PersistentVolumeClaim) -> Vec<Finding> {
        self.walk(false, |walk| walk.claim_and_its_pods(claim))
    }

    /// The problems of the claims that may be ours and of their pods, and of the pods whose claims do not exist.
    pub fn survey(&self, namespace: Option<&str>) -> Vec<Finding> {
        let mut findings = Vec::new();
        let mut unseen: HashMap<_, _> = self.pods_by_claim.iter().collect();
        for found in &self.cluster.claims {
            let pods = unseen.remove(&key(found)).map_or(&[][..], Vec::as_slice);
            // A walk looks through whole lists, so it is spared where there is no sign of trouble.
            let shows_trouble = claim::is_unsettled(found) || pods.iter().any(|pod| pod::is_stuck(pod));
            if is_within(namespace, Some(&key(found))) && shows_trouble && claim::may_be_ours(self.cluster, found) {
                findings.extend(self.walk(true, |walk| walk.claim_and_its_pods(found)));
            }
        }
        let mut without_claim: Vec<&Pod> = unseen.into_values().flatten().copied().collect();
        without_claim.sort_by_key(|pod| key(*pod));
        for pod in without_claim.into_iter().filter(|pod| is_within(namespace, Some(&key(*pod))) && pod::is_stuck(pod))
        {
            findings.extend(self.walk(true, |walk| walk.pod(pod)));
        }
        findings.retain(Finding::is_problem);
        findings
    }

    fn walk(&self, is_survey: bool, follow: impl FnOnce(&mut Walk) -> Step) -> Vec<Finding> {
        let mut walk = Walk { cluster: self.cluster, chain: self, is_survey, passed: Vec::new() };
        let broken = follow(&mut walk).err();
        walk.passed.sort_by_key(|finding| finding.link);
        if self.cluster.is_partial {
            let limit = "you may not read its nodes and pools, so only Events and conditions were looked at";
            walk.passed.push(Finding::ok("cluster", limit));
        }
        broken.map(|finding| *finding).into_iter().chain(walk.passed).collect()
    }

    /// Those that have not ended.
    fn pods_of(&self, claim: &PersistentVolumeClaim) -> Vec<&'a Pod> {
        self.all_pods_of(claim).iter().copied().filter(|pod| !has_ended(pod)).collect()
    }

    fn all_pods_of(&self, claim: &PersistentVolumeClaim) -> &[&'a Pod] {
        self.pods_by_claim.get(&key(claim)).map_or(&[], Vec::as_slice)
    }
}

impl Walk<'_> {
    fn holds(&mut self, link: Link, object: &str, message: impl AsRef<str>) {
        self.passed.push(Finding::ok(object, message).at(link));
    }

    /// Ends the walk at the first error among the findings of one of `doctor`'s other checks.
    fn require(&mut self, link: Link, findings: impl IntoIterator<Item = Finding>) -> Step {
        for finding in findings {
            if finding.severity == Severity::Error {
                return broken(link, finding);
            }
            self.passed.push(finding.at(link));
        }
        Ok(())
    }

    /// For problems that keep no pod from starting, so that they hide none that does.
    fn aside(&mut self, link: Link, findings: impl IntoIterator<Item = Finding>) {
        self.passed.extend(findings.into_iter().map(|finding| finding.at(link)));
    }

    fn age_of(&self, object: &impl ResourceExt) -> SignedDuration {
        let since = object.meta().deletion_timestamp.clone().or_else(|| object.creation_timestamp());
        since.map_or(SignedDuration::MAX, |since| self.cluster.now.duration_since(since.0))
    }

    /// Every link holds, and `object` is stuck all the same.
    fn unexplained(&self, link: Link, object: &impl ResourceExt, name: &str, state: &str, cure: String) -> Step {
        if self.is_survey && self.age_of(object) < PATIENCE {
            return Ok(());
        }
        let checked = if self.is_survey { self.links_passed() } else { "the links below hold".into() };
        let cure = if self.age_of(object) < PATIENCE {
            format!("it may only be on its way. If it is still so in a minute, {cure}")
        } else {
            cure
        };
        broken(link, Finding::warning(name, format!("{state}, and no cause was found: {checked}"), cure))
    }

    fn links_passed(&self) -> String {
        let links = std::collections::BTreeSet::from_iter(self.passed.iter().filter_map(|finding| finding.link));
        format!("these links hold: {}", Vec::from_iter(links.iter().map(Link::to_string)).join(", "))
    }
}

fn broken(link: Link, finding: Finding) -> Step {
    Err(Box::new(finding.at(link)))
}

fn name_of_pod(pod: &Pod) -> String {
    format!("pod/{}", key(pod))
}

fn name_of_claim(claim: &PersistentVolumeClaim) -> String {
    format!("pvc/{}", key(claim))
}
