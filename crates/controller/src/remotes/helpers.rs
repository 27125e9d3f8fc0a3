//! One helper pod for each granted FUSE client. Deleting one is always safe: its keeper serves on
//! until its pods have gone or another helper has taken them over.

use api::{NodeName, names::digest, node_remotes::RemoteClient};
use k8s_openapi::api::core::v1::Pod;
use runtime::ApiError;

use super::{grants, helper_pod};
use crate::{Controller, Job, observed::Helper};

/// Leaves room for the rest of a helper's name within a host name's 63 characters.
const NAME_PART: usize = 32;

pub(crate) async fn run(controller: &Controller, name: &NodeName) -> Result<(), ApiError> {
    let Controller { observed, client, config, .. } = controller;
    let Some(node) = observed.nodes.get(name.as_str()) else { return Ok(()) };
    let (granted, helpers, pods) = (
        grants::for_node(controller, name).0,
        observed.helpers.find(name.as_str()),
        client.within::<Pod>(&config.namespace),
    );
    for helper in helpers.iter().filter(|helper| !helper.terminating) {
        if helper.ended
            || granted
                .iter()
                .find(|grant| grant.name == helper.client)
                .is_none_or(|grant| may_be_renewed(controller, helper, grant))
        {
            pods.delete(&helper.revision).await?;
        }
    }

    let mut refused = Vec::new();
    for grant in &granted {
        let filesystem = observed.filesystems.get(&grant.filesystem);
        let Some(fuse) = filesystem.as_ref().and_then(|found| found.spec.fuse.as_ref()) else { continue };
        let own = || helpers.iter().filter(|helper| helper.client == grant.name);
        // In a drain the pods are leaving too, and the old helper sees them out.
        let stays = |pod: &str| {
            observed
                .placed_pods
                .find(name.as_str())
                .iter()
                .any(|placed| placed.identity.uid == pod && !placed.terminating)
        };
        let needed = !grant.erase.is_empty()
            || grant.users.iter().any(|user| user.refusal.is_none() && (own().next().is_none() || stays(&user.pod)));
        if !needed || own().any(|helper| !helper.terminating) {
            continue;
        }
        // The first free name, so that a cache that is behind cannot cause a second helper.
        let part: String = grant.filesystem.chars().take(NAME_PART).map(|c| if c == '.' { '-' } else { c }).collect();
        let mut names =
            (1..).map(|slot| format!("mountwright-{part}-{}-{slot}", &digest(&format!("{name}/{}", grant.name))[..10]));
        let pod_name =
            names.find(|candidate| own().all(|helper| helper.revision.name != *candidate)).unwrap_or_default();
        let problem = match helper_pod::build(&pod_name, &grant.name, &node, fuse, &config.kubelet_dir) {
            Err(error) => format!("its podTemplate is not valid: {error}"),
            Ok(pod) => match pods.create(&pod).await {
                Err(error) if !error.is_stale() => error.to_string(),
                _ => continue,
            },
        };
        refused.push(((name.clone(), grant.name.clone()), problem));
    }

    let mut known = controller.refused_helpers.lock();
    let before: Vec<_> = known.extract_if(.., |(on, _), _| on == name).collect();
    if before != refused {
        controller.queue.add(Job::Node(name.clone()));
    }
    if !refused.is_empty() {
        controller.queue.add_within(Job::Helpers(name.clone()), crate::volumes::PATIENCE);
    }
    known.extend(refused);
    Ok(())
}

pub(super) fn is_outdated(controller: &Controller, helper: &Helper, filesystem: &str) -> bool {
    let found = controller.observed.filesystems.get(filesystem);
    found
        .as_ref()
        .and_then(|found| found.spec.fuse.as_ref())
        .is_some_and(|fuse| helper_pod::spec_digest(fuse) != helper.digest)
}

/// An outdated helper goes once its agent says that no pod has its mount, or that it cannot mount.
fn may_be_renewed(controller: &Controller, helper: &Helper, grant: &RemoteClient) -> bool {
    let storage = controller.observed.storage_nodes.get(helper.node.as_str());
    let report = storage
        .iter()
        .flat_map(|node| &node.status)
        .flat_map(|status| &status.remotes)
        .find(|report| report.name == grant.name);
    let idle = report.is_some_and(|report| !report.in_use || (!report.serving && report.problem.is_some()));
    idle && is_outdated(controller, helper, &grant.filesystem)
}
