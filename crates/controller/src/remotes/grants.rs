//! What a node's agent may mount. It follows from the pods that the scheduler has put there, so an
//! agent cannot ask for more, and a helper starts before kubelet wants it.

use std::collections::BTreeMap;

use api::{
    NodeName,
    fuse_client::{self, Program},
    node_remotes::{HealedPod, RemoteClient, RemoteUser},
    remote_filesystem::Isolation,
};

use super::assignment::{self, Division, Request};
use crate::{Controller, observed::RemoteVolume};

pub(crate) fn for_node(controller: &Controller, node: &NodeName) -> (Vec<RemoteClient>, Vec<HealedPod>) {
    let observed = &controller.observed;
    let storage = observed.storage_nodes.get(node.as_str());
    let earlier = storage.as_ref().map_or(&[][..], |found| &found.spec.remotes);
    let mut grants = Grants { controller, node, earlier, clients: BTreeMap::new() };
    let (mut shared, mut pods) = (Vec::new(), Vec::new());
    for pod in observed.placed_pods.find(node.as_str()) {
        let volumes: Vec<_> = pod.claims.iter().flat_map(|claim| observed.remote_volumes.find(claim)).collect();
        let shares = crate::shares::mounts::grant(controller, node, &pod, &mut shared);
        pods.extend(
            (controller.config.heal_other_drivers || shares || !volumes.is_empty()).then(|| pod.identity.clone()),
        );
        volumes.iter().for_each(|volume| grants.add_user(&pod.identity, volume));
    }
    let erasing: Vec<String> =
        controller.erasures.lock().iter().filter(|(_, on)| *on == node).map(|(name, _)| name.clone()).collect();
    for volume in erasing.iter().filter_map(|name| observed.remote_volumes.get(name)).filter(|volume| volume.doomed) {
        grants.add_erasure(&volume);
    }
    // A client whose files wait for upload gets a helper for that, with or without pods.
    for report in storage.iter().flat_map(|found| &found.status).flat_map(|status| &status.remotes) {
        let waiting = report.unsent.as_ref().filter(|files| files.waiting > 0);
        if let Some(files) = waiting.filter(|files| observed.filesystems.get(&files.filesystem).is_some()) {
            grants.client(report.name.clone(), &files.filesystem);
        }
    }
    (grants.clients.into_values().chain(shared).collect(), pods)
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

/// How the filesystem's clients on the node are divided.
fn division(controller: &Controller, node: &NodeName, volume: &RemoteVolume) -> Division {
    let filesystem = controller.observed.filesystems.get(&volume.filesystem);
    let Some(fuse) = filesystem.as_ref().and_then(|found| found.spec.fuse.as_ref()) else {
        // A deleted RemoteFilesystem no longer says which kind its helpers are.
        let [_, own] = assignment::writers_of(&volume.filesystem, &volume.revision.name);
        let has_own = controller.observed.helpers.find(node.as_str()).iter().any(|helper| helper.client == own);
        return if has_own { Division::PerVolume } else { Division::PerNode };
    };
    match fuse.isolation {
        _ if fuse_client::shares_cache(fuse) => Division::OneCache,
        Isolation::PerNode => Division::PerNode,
        Isolation::PerVolume if Program::of(&fuse.command).is_shared_filesystem() => Division::PerVolume,
        Isolation::PerVolume => Division::PerDirectory,
    }
}

/// A node's grants, while they are worked out.
struct Grants<'a> {
    controller: &'a Controller,
    node: &'a NodeName,
    /// As the node has them now.
    earlier: &'a [RemoteClient],
    clients: BTreeMap<String, RemoteClient>,
}

impl Grants<'_> {
    fn add_user(&mut self, pod: &HealedPod, volume: &RemoteVolume) {
        let mut user = RemoteUser {
            pod: pod.uid.clone(),
            volume: volume.revision.name.clone(),
            path: volume.path.clone().unwrap_or_default(),
            options: volume.options.clone().unwrap_or_default(),
            refusal: None,
        };
        user.options.extend(volume.read_only.then(|| "ro".into()));
        let invalid = volume.path.clone().and(volume.options.clone()).err();
        user.refusal = refusal(self.controller, &volume.filesystem, &pod.namespace).or(invalid);
        let (name, conflict) = self.assign(volume, &user, volume.read_only);
        user.refusal = user.refusal.or(conflict);
        self.client(name, &volume.filesystem).users.push(user);
    }

    fn add_erasure(&mut self, volume: &RemoteVolume) {
        let name = &volume.revision.name;
        let eraser = RemoteUser { volume: name.clone(), path: name.clone(), ..RemoteUser::default() };
        if let (client, None) = self.assign(volume, &eraser, false) {
            self.client(client, &volume.filesystem).erase.push(name.clone());
        }
    }

    fn assign(&self, volume: &RemoteVolume, user: &RemoteUser, read_only: bool) -> (String, Option<String>) {
        let request = Request {
            filesystem: &volume.filesystem,
            user,
            read_only,
            division: division(self.controller, self.node, volume),
        };
        request.assign(&Vec::from_iter(self.earlier.iter().chain(self.clients.values())))
    }

    fn client(&mut self, name: String, filesystem_name: &str) -> &mut RemoteClient {
        let filesystem = self.controller.observed.filesystems.get(filesystem_name);
        let fuse = filesystem.as_ref().and_then(|found| found.spec.fuse.as_ref());
        let terms = filesystem.as_ref().map(|found| {
            let mut kernel = found.spec.kernel.clone();
            // Otherwise the kernel may give it the filesystem of the writers' mount.
            if let Some(kernel) = kernel.as_mut().filter(|_| assignment::is_for_readers(&name)) {
                kernel.options.push("ro".into());
            }
            (found.spec.read_only || assignment::is_for_readers(&name), kernel)
        });
        // Without its RemoteFilesystem, its pods keep the terms that they had.
        let earlier = self.earlier.iter().find(|grant| grant.name == name);
        let (read_only, kernel) =
            terms.or(earlier.map(|grant| (grant.read_only, grant.kernel.clone()))).unwrap_or_default();
        self.clients.entry(name.clone()).or_insert_with(|| RemoteClient {
            filesystem: filesystem_name.into(),
            read_only,
            kernel,
            hang_timeout_seconds: fuse.and_then(|fuse| fuse.hang_timeout_seconds),
            flush_period_seconds: fuse.and_then(|fuse| fuse.flush_period_seconds),
            upload_timeout_seconds: fuse.and_then(|fuse| fuse.upload_timeout_seconds),
            claims_trust_each_other: fuse.is_some_and(|fuse| fuse.claims_trust_each_other),
            problem: crate::helpers::problem_of(self.controller, self.node, &name),
            cure: None,
            users: Vec::new(),
            erase: Vec::new(),
            name,
        })
    }
}
