//! The StorageNode's status: the surveys of its pools, and whether kubelet has accepted us.

use std::time::Duration;

use api::{
    StorageNode,
    condition::Verdict,
    node_exports::MOUNT_PREFIX,
    storage_node::{NodePool, PoolReport, StorageNodeStatus, reason},
};
use serde_json::json;

use crate::{Agent, JobError, csi::Registration};

/// An API server that is away must not hold up an upgrade or a shutdown.
const SIGN_OFF_DEADLINE: Duration = Duration::from_secs(2);

pub(crate) async fn write(agent: &Agent) -> Result<(), JobError> {
    let Some(node) = agent.storage_node() else { return Ok(()) };
    let pools: Option<Vec<PoolReport>> = {
        let surveys = agent.surveys.lock();
        let current = |pool: &NodePool| surveys.get(&pool.location)?.report_on(pool);
        node.spec.pools.iter().map(current).collect()
    };
    // A survey is under way, and asks for this job when it ends or runs late.
    let Some(pools) = pools else { return Ok(()) };

    let verdict = judge(&agent.registration.lock(), &pools, agent);
    let mut remotes = agent.remotes.reports();
    // Just after our start, a mount that we have not looked at yet must go on holding its server.
    let earlier = node.status.iter().flat_map(|status| &status.remotes);
    let unseen = earlier
        .filter(|old| old.name.starts_with(MOUNT_PREFIX) && remotes.iter().all(|report| report.name != old.name));
    remotes.extend(Vec::from_iter(unseen.filter(|old| agent.mounts_of(&old.name).exists()).cloned()));
    let mounts_shared = remotes.iter().any(|report| report.name.starts_with(MOUNT_PREFIX));
    let status = StorageNodeStatus {
        conditions: verdict.into_conditions(node.metadata.generation, node.conditions()),
        pools,
        repairs: agent.repairs.report(),
        machine: agent.machine.clone(),
        remotes,
        exports: agent.shares.reports(),
        directories: agent.directories.lock().values().cloned().collect(),
        addresses: if mounts_shared { crate::shares::addresses() } else { Vec::new() },
    };
    if node.status.as_ref() != Some(&status) {
        agent.client.all::<StorageNode>().set_status(&(&node.metadata).into(), status).await?;
    }
    Ok(())
}

/// Says that the agent has stopped, so that no new volume is sent here meanwhile.
pub(crate) async fn sign_off(agent: &Agent) {
    let Some(node) = agent.storage_node() else { return };
    let verdict = Verdict::not_ready(reason::STOPPED, "the agent has stopped; mounted volumes go on working");
    let status = json!({"conditions": verdict.into_conditions(node.metadata.generation, node.conditions())});
    let (nodes, seen) = (agent.client.all::<StorageNode>(), (&node.metadata).into());
    if !matches!(tokio::time::timeout(SIGN_OFF_DEADLINE, nodes.set_status(&seen, status)).await, Ok(Ok(_))) {
        tracing::info!("the StorageNode could not be told that the agent has stopped");
    }
}

fn judge(registration: &Registration, pools: &[PoolReport], agent: &Agent) -> Verdict {
    let problems: Vec<String> =
        pools.iter().filter_map(|pool| Some(format!("pool {}: {}", pool.name, pool.problem.as_ref()?))).collect();
    match registration {
        Registration::Waiting => Verdict::not_ready(
            reason::NOT_REGISTERED,
            format!(
                "kubelet has not found the driver under {}; if this lasts, set the chart's kubeletDir to kubelet's --root-dir{}",
                agent.config.kubelet_dir.display(),
                agent
                    .other_kubelet_dir
                    .as_ref()
                    .map(|found| format!(", which is {}", found.display()))
                    .unwrap_or_default()
            ),
        ),
        Registration::Refused(why) => {
            Verdict::not_ready(reason::NOT_REGISTERED, format!("kubelet refused the driver: {why}"))
        }
        Registration::Accepted if !problems.is_empty() => {
            Verdict::not_ready(reason::POOL_UNAVAILABLE, problems.join("; "))
        }
        Registration::Accepted => {
            Verdict::ready(reason::SERVING, "kubelet has accepted the driver, and every pool works")
        }
    }
}
