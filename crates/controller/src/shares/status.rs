//! An NFSShare's status. A share that stands for a pod's label tells that pod too.

use api::{
    NFSShare,
    condition::Verdict,
    nfs_share::{Endpoint, NFSShareStatus, ServiceType},
    node_exports::PORT,
};
use runtime::{ApiError, events::Notice};

use super::plan::{Export, service_name};
use crate::{Controller, observed::Share};

const STARTING: &str = "Starting";

pub(crate) async fn write(controller: &Controller, key: &str) -> Result<(), ApiError> {
    let plan = controller.share_plan();
    let Some((share, outcome)) = controller.observed.shares.get(key).zip(plan.shares.get(key)) else { return Ok(()) };
    // The plan is older than the share, and the next one wakes us.
    if outcome.0 != share.object.metadata.generation {
        return Ok(());
    }
    let (verdict, endpoints) = match outcome.1.as_ref().map(|name| &plan.exports[name]) {
        Ok(export) => judge(controller, &share, export),
        Err(verdict) => (verdict.clone(), Vec::new()),
    };
    let before = share.object.status.clone().unwrap_or_default();
    let conditions = verdict.clone().into_conditions(share.object.metadata.generation, &before.conditions);
    let status = NFSShareStatus { conditions, endpoints };
    if status == before {
        return Ok(());
    }
    let shares = controller.client.within::<NFSShare>(share.namespace());
    shares.set_status(&(&share.object.metadata).into(), &status).await?;
    let claim = &share.object.spec.claim_name;
    let notice = match (verdict.ready, status.endpoints.first()) {
        (Some(true), Some(Endpoint { host, port, path })) => {
            let host = if host.contains(':') { format!("[{host}]") } else { host.clone() };
            Notice::normal(
                "Shared",
                format!("claim {claim} is shared: mount -t nfs4 -o port={port} {host}:{path} DIRECTORY"),
            )
        }
        // Every pod begins so.
        _ if [STARTING, "ClaimPending", "NotMounted"].contains(&&*verdict.reason) => return Ok(()),
        _ => Notice::warning("NotShared", format!("claim {claim} is not shared: {}", verdict.message)),
    };
    share.pod.iter().for_each(|pod| controller.events.record(pod.clone(), notice.clone()));
    Ok(())
}

fn judge(controller: &Controller, share: &Share, export: &Export) -> (Verdict, Vec<Endpoint>) {
    let (observed, name, spec) = (&controller.observed, service_name(share), &share.object.spec);
    let service = observed.services.get(&format!("{}/{name}", controller.config.namespace));
    let service = service.filter(|service| (service.kind, &service.export) == (spec.service.kind, &export.spec.name));
    let (hosts, port) = service.map_or((Vec::new(), None), |service| match service.kind {
        ServiceType::ClusterIP => (vec![service.address.clone()], None),
        ServiceType::LoadBalancer => (service.load_balancers.clone(), None),
        ServiceType::NodePort => (
            observed.nodes.get(export.node.as_str()).map(|node| node.addresses.clone()).unwrap_or_default(),
            service.node_port,
        ),
    });
    let endpoint = |host| Endpoint { host, port: port.unwrap_or(PORT.into()), path: spec.path.clone() };
    let endpoints: Vec<Endpoint> = hosts.into_iter().map(endpoint).collect();
    let verdict = match (controller.refused_services.lock().get(&name), &export.serving) {
        (Some(problem), _) => Verdict::not_ready("ServiceRefused", problem),
        (_, Err(Some(problem))) => Verdict::not_ready("NotServing", problem),
        (_, Err(None)) => Verdict::not_ready(STARTING, "the NFS server has not answered with these settings yet"),
        _ if endpoints.is_empty() => Verdict::not_ready(
            STARTING,
            format!("Service {name} has no address yet; a LoadBalancer needs a load balancer in the cluster"),
        ),
        _ => Verdict::ready("Serving", format!("the NFS server on node {} has answered", export.node)),
    };
    (verdict, endpoints)
}
