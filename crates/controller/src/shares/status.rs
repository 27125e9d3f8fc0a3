//! Writes an NFSShare's status from the plan. A share that stands for a pod's label tells that pod too.

use api::{
    NFSShare, Problem,
    nfs_share::{Endpoint, NFSShareStatus},
};
use runtime::{ApiError, events::Notice};

use super::{
    Shares,
    plan::{STARTING, ShareStatus},
    pod_label::NOT_SHARED,
};

/// Every pod's share passes through these, so they are no cause for an Event.
const PASSING_REASONS: [&str; 3] = [STARTING, "ClaimPending", "NotMounted"];

impl Shares {
    pub(super) async fn write_status(&self, key: &str) -> Result<(), ApiError> {
        let plan = self.plan();
        let Some((share, planned)) = self.view.shares.get(key).zip(plan.statuses.get(key)) else { return Ok(()) };
        let generation = share.object.metadata.generation;
        // The plan is older than the share. The next plan queues this job again.
        if planned.uid != share.object.metadata.uid || planned.generation != generation {
            return Ok(());
        }
        let before = share.object.status.clone().unwrap_or_default();
        let conditions = planned.verdict.clone().into_conditions(generation, &before.conditions);
        let status = NFSShareStatus { conditions, endpoints: planned.endpoints.clone() };
        if status == before {
            return Ok(());
        }
        let shares = self.client.within::<NFSShare>(share.namespace());
        shares.set_status(&(&share.object.metadata).into(), &status).await?;
        if let Some((pod, notice)) = share.pod.clone().zip(notice_for_pod(&share.object.spec.claim_name, planned)) {
            self.events.record(pod, notice);
        }
        Ok(())
    }
}

fn notice_for_pod(claim: &str, status: &ShareStatus) -> Option<Notice> {
    let verdict = &status.verdict;
    match status.endpoints.first().filter(|_| verdict.ready == Some(true)) {
        Some(Endpoint { host, port, path }) => {
            let host = if host.contains(':') { format!("[{host}]") } else { host.clone() };
            let message = format!("claim {claim} is shared: mount -t nfs4 -o port={port} {host}:{path} DIRECTORY");
            Some(Notice::normal("Shared", message))
        }
        None if PASSING_REASONS.contains(&&*verdict.reason) => None,
        None => {
            let problem = Problem::from_status(NOT_SHARED, &verdict.message, verdict.cure.as_deref());
            Some(problem.context(format!("claim {claim} is not shared")).into())
        }
    }
}
