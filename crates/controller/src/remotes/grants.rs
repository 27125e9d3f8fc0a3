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

/// The name of the volume's client if a node has one for the filesystem, and if it has one for each volume.
pub(super) fn client_names(volume: &RemoteVolume) -> [String; 2] {
    [digest(&volume.filesystem), digest(&format!("{}/{}", volume.filesystem, volume.revision.name))]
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
    let [shared, own] = client_names(volume);
    // A deleted RemoteFilesystem no longer says which kind its helpers are.
    let per_volume = fuse.map_or_else(
        || helpers.iter().any(|helper| helper.client == own),
        |fuse| fuse.isolation == Isolation::PerVolume,
    );
    let name = if per_volume { own } else { shared };
    // Its pods keep the terms that they had.
    let storage = controller.observed.storage_nodes.get(node.as_str());
    let earlier = storage.iter().flat_map(|found| &found.spec.remotes).find(|grant| grant.name == name);
    let terms = filesystem.as_ref().map(|found| (found.spec.read_only, found.spec.kernel.clone()));
    let (read_only, kernel) =
        terms.or(earlier.map(|grant| (grant.read_only, grant.kernel.clone()))).unwrap_or_default();
    clients.entry(name.clone()).or_insert_with(|| RemoteClient {
        name: name.clone(),
        filesystem: volume.filesystem.clone(),
        read_only,
        kernel,
        hang_timeout_seconds: fuse.and_then(|fuse| fuse.hang_timeout_seconds),
        flush_period_seconds: fuse.and_then(|fuse| fuse.flush_period_seconds),
        problem: crate::helpers::problem_of(controller, node, &name),
        users: Vec::new(),
        erase: Vec::new(),
    })
}
