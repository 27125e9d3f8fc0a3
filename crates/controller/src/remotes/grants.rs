//! What a node's agent may mount. It follows from the pods that the scheduler has put there, so an
//! agent cannot ask for more, and a helper starts before kubelet wants it.

use std::collections::BTreeMap;

use api::{
    NodeName,
    names::digest,
    node_remotes::{HealedPod, RemoteClient, RemoteUser},
    remote_filesystem::Isolation,
};

use crate::{Controller, observed::RemoteVolume};

pub(crate) fn for_node(controller: &Controller, node: &NodeName) -> (Vec<RemoteClient>, Vec<HealedPod>) {
    let observed = &controller.observed;
    let (mut clients, mut shared, mut pods) = (BTreeMap::new(), Vec::new(), Vec::new());
    for pod in observed.placed_pods.find(node.as_str()) {
        let volumes: Vec<_> = pod.claims.iter().flat_map(|claim| observed.remote_volumes.find(claim)).collect();
        let shares = crate::shares::mounts::grant(controller, node, &pod, &mut shared);
        pods.extend(
            (controller.config.heal_other_drivers || shares || !volumes.is_empty()).then(|| pod.identity.clone()),
        );
        for volume in volumes {
            let refusal =
                refusal(controller, &volume.filesystem, &pod.identity.namespace).or(volume.path.clone().err());
            let user = RemoteUser {
                pod: pod.identity.uid.clone(),
                volume: volume.revision.name.clone(),
                path: volume.path.clone().unwrap_or_default(),
                refusal,
            };
            client_for(controller, node, &volume, &mut clients).users.push(user);
        }
    }
    let erasing: Vec<String> =
        controller.erasures.lock().iter().filter(|(_, on)| *on == node).map(|(name, _)| name.clone()).collect();
    for volume in erasing.iter().filter_map(|name| observed.remote_volumes.get(name)).filter(|volume| volume.doomed) {
        client_for(controller, node, &volume, &mut clients).erase.push(volume.revision.name.clone());
    }
    (clients.into_values().chain(shared).collect(), pods)
}

/// Why a namespace cannot use a filesystem, if so.
pub(super) fn refusal(controller: &Controller, filesystem: &str, namespace: &str) -> Option<String> {
    let Some(found) = controller.observed.filesystems.get(filesystem) else {
        return Some(format!("RemoteFilesystem {filesystem:?} does not exist; create it"));
    };
    let allowed = controller
        .observed
        .namespaces
        .get(namespace)
        .is_some_and(|namespace| found.spec.allowed_namespaces.matches(&namespace.labels));
    (!allowed).then(|| format!("namespace {namespace} may not use RemoteFilesystem {filesystem}; label the namespace to match its allowedNamespaces"))
}

fn client_for<'a>(
    controller: &Controller,
    node: &NodeName,
    volume: &RemoteVolume,
    clients: &'a mut BTreeMap<String, RemoteClient>,
) -> &'a mut RemoteClient {
    let filesystem = controller.observed.filesystems.get(&volume.filesystem);
    let fuse = filesystem.as_ref().and_then(|found| found.spec.fuse.as_ref());
    let helpers = controller.observed.helpers.find(node.as_str());
    let own = digest(&format!("{}/{}", volume.filesystem, volume.revision.name));
    // A deleted RemoteFilesystem no longer says which kind its helpers are.
    let per_volume = fuse.map_or_else(
        || helpers.iter().any(|helper| helper.client == own),
        |fuse| fuse.isolation == Isolation::PerVolume,
    );
    let name = if per_volume { own } else { digest(&volume.filesystem) };
    clients.entry(name.clone()).or_insert_with(|| RemoteClient {
        name: name.clone(),
        filesystem: volume.filesystem.clone(),
        read_only: filesystem.as_ref().is_some_and(|found| found.spec.read_only),
        kernel: filesystem.as_ref().and_then(|found| found.spec.kernel.clone()),
        hang_timeout_seconds: fuse.and_then(|fuse| fuse.hang_timeout_seconds),
        flush_period_seconds: fuse.and_then(|fuse| fuse.flush_period_seconds),
        problem: crate::helpers::problem_of(controller, node, &name),
        users: Vec::new(),
        erase: Vec::new(),
    })
}
