//! A node's mounts of ReadWriteMany volumes. To its agent each is a remote filesystem that the kernel mounts.

use api::{
    NodeName,
    node_remotes::{RemoteClient, RemoteUser},
    remote_filesystem::KernelMount,
};

use super::plan::mount_name;
use crate::{
    Controller,
    observed::{PlacedPod, Source},
};

/// A hard mount waits for its server rather than lose a write.
const OPTIONS: [&str; 3] = ["vers=4.2", "proto=tcp", "hard"];

/// Adds the pod to the mount of each such volume that it has, and returns whether it has any.
pub(crate) fn grant(
    controller: &Controller,
    node: &NodeName,
    pod: &PlacedPod,
    clients: &mut Vec<RemoteClient>,
) -> bool {
    let volumes = pod.claims.iter().flat_map(|claim| controller.observed.shareable.find(claim));
    let volumes: Vec<_> = volumes.filter(|volume| volume.is_shared()).collect();
    for volume in &volumes {
        let name = mount_name(&volume.name);
        if clients.iter().all(|client| client.name != name) {
            clients.push(RemoteClient { read_only: volume.read_only, ..client(controller, node, &volume.name) });
        }
        let options = match &volume.source {
            Ok(Source::Local { mount_options, .. }) => mount_options.clone(),
            _ => Vec::new(),
        };
        let user =
            RemoteUser { pod: pod.identity.uid.clone(), volume: volume.name.clone(), options, ..Default::default() };
        clients.iter_mut().filter(|client| client.name == name).for_each(|client| client.users.push(user.clone()));
    }
    !volumes.is_empty()
}

fn client(controller: &Controller, node: &NodeName, volume: &str) -> RemoteClient {
    let plan = controller.share_plan();
    let export = plan.exports.get(&super::plan::export_name(volume, "/"));
    let kernel = export.and_then(|export| export.address.as_ref()).map(|address| {
        let (host, protocol) =
            if address.contains(':') { (format!("[{address}]"), Some("proto=tcp6")) } else { (address.clone(), None) };
        let options = OPTIONS.into_iter().chain(protocol).map(String::from).collect();
        KernelMount { kind: "nfs4".into(), source: format!("{host}:/"), options }
    });
    let admitted = export.filter(|export| export.users.get(node).is_some_and(|addresses| !addresses.is_empty()));
    let serving =
        export.map_or(Err(None), |export| export.serving.clone()).and(admitted.and(kernel.as_ref()).ok_or(None));
    let refused = || export.and_then(|export| controller.refused_services.lock().get(&export.spec.name).cloned());
    let problem = serving
        .err()
        .map(|why| why.or_else(refused).unwrap_or_else(|| "its NFS server is not ready for this node yet".into()));
    RemoteClient { name: mount_name(volume), filesystem: volume.into(), kernel, problem, ..Default::default() }
}
