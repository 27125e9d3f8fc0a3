//! Claims on a remote filesystem. Making a volume touches no storage: its directory appears at its
//! first mount. Only a directory that is named after its own PersistentVolume is ever erased.

use std::{collections::BTreeMap, path::Path};

use api::{
    NodeName,
    fuse_client::{Program, juicefs_refusal},
    names::DRIVER,
    persistent_volume::PROVISIONED_BY,
    remote_filesystem::{self, ClaimDirectory, FILESYSTEM, Fuse, PATH},
};
use k8s_openapi::api::core::v1::{CSIPersistentVolumeSource, PersistentVolume, PersistentVolumeSpec};
use kube::api::ObjectMeta;
use runtime::{ApiError, Cached, events::Notice};

use super::grants;
use crate::{
    Controller, Job,
    observed::{Claim, Class, Helper, RemoteVolume},
    volumes::{NOT_DELETED, RESTATE, check_source, is_serving},
};

const FLUSH_CHECK: std::time::Duration = std::time::Duration::from_secs(1);

/// The volume's attributes, or why the claim cannot have one.
fn attributes(
    controller: &Controller,
    claim: &Claim,
    class: &Class,
    filesystem: &str,
) -> Result<BTreeMap<String, String>, String> {
    let directory = ClaimDirectory::parse(&class.parameters).map_err(|problem| {
        format!("storage class {}: {problem}; create the class again with that corrected", class.name)
    })?;
    let path = directory.map(|directory| match directory {
        ClaimDirectory::PerClaim => claim.volume.to_string(),
        ClaimDirectory::PerClaimName => claim.key(),
    });
    remote_filesystem::mount_options(class.mount_options.as_deref().unwrap_or_default())
        .map_err(|problem| format!("storage class {}: {problem}", class.name))?;
    check_source(&claim.spec)?;
    let found = controller.observed.filesystems.get(filesystem);
    let is_open_to_neighbours =
        |fuse: &Fuse| Program::of(&fuse.command) == Program::JuiceFs && !fuse.claims_trust_each_other;
    if path.is_some() && found.is_some_and(|found| found.spec.fuse.as_ref().is_some_and(is_open_to_neighbours)) {
        return Err(juicefs_refusal(filesystem));
    }
    if claim.spec.volume_mode.as_deref() == Some("Block") {
        return Err("a remote filesystem has no volumeMode Block; use Filesystem".into());
    }
    let allowed = grants::refusal(controller, filesystem, &claim.namespace).map_or(Ok(()), Err);
    allowed.map(|()| {
        [(FILESYSTEM.into(), filesystem.into())].into_iter().chain(path.map(|path| (PATH.into(), path))).collect()
    })
}

/// Does nothing unless the claim's class names a filesystem.
pub(crate) async fn provision(controller: &Controller, claim: &Claim) -> Result<(), ApiError> {
    let observed = &controller.observed;
    let Some(class) =
        observed.classes.get(&claim.class).filter(|_| observed.namespaces.get(&claim.namespace).is_some())
    else {
        return Ok(());
    };
    let Some(filesystem) =
        class.parameters.get(FILESYSTEM).filter(|_| observed.remote_volumes.get(claim.volume.as_str()).is_none())
    else {
        return Ok(());
    };
    let about = claim.to_ref().reference();
    let attributes = match attributes(controller, claim, &class, filesystem) {
        Ok(_) if claim.provisioner.as_deref() != Some(DRIVER) => return Ok(()),
        Ok(attributes) => attributes,
        Err(why) => {
            controller.complain(&claim.volume, about, "ProvisioningFailed", why);
            return Ok(());
        }
    };
    // With no fsType, kubelet never changes the files' owner for a pod's fsGroup.
    let csi = CSIPersistentVolumeSource {
        driver: DRIVER.into(),
        volume_handle: claim.volume.to_string(),
        volume_attributes: Some(attributes),
        ..Default::default()
    };
    let spec = PersistentVolumeSpec {
        access_modes: claim.spec.access_modes.clone(),
        capacity: claim.spec.resources.clone().and_then(|resources| resources.requests),
        claim_ref: Some(about.clone()),
        csi: Some(csi),
        mount_options: class.mount_options.clone(),
        persistent_volume_reclaim_policy: class.reclaim_policy.clone(),
        storage_class_name: Some(class.name.clone()),
        ..Default::default()
    };
    let metadata = ObjectMeta {
        name: Some(claim.volume.to_string()),
        annotations: Some([(PROVISIONED_BY.into(), DRIVER.into())].into()),
        ..Default::default()
    };
    controller.client.all().create(&PersistentVolume { metadata, spec: Some(spec), status: None }).await?;
    controller.events.record(
        about,
        Notice::normal("ProvisioningSucceeded", format!("made a volume on RemoteFilesystem {filesystem}")),
    );
    Ok(())
}

pub(crate) async fn reclaim(controller: &Controller, name: &str) -> Result<(), ApiError> {
    let observed = &controller.observed;
    let assign = |node: Option<NodeName>| {
        let mut erasures = controller.erasures.lock();
        let changed = erasures.remove(name).into_iter().chain(node.clone());
        changed.for_each(|node| controller.remotes_changed(&node));
        erasures.extend(node.map(|node| (name.to_owned(), node)));
    };
    let Some(volume) = observed.remote_volumes.get(name).filter(|volume| volume.doomed) else {
        assign(None);
        return Ok(());
    };
    let volumes = controller.client.all::<PersistentVolume>();
    let inside = |other: &RemoteVolume| {
        other.revision.name != name && other.path.as_ref().is_ok_and(|path| Path::new(path).starts_with(name))
    };
    let shared = observed.remote_volumes.find(&volume.filesystem).iter().any(|other| inside(other));
    let filesystem = observed.filesystems.get(&volume.filesystem);
    if volume.path.as_deref() != Ok(name) || shared || filesystem.as_ref().is_some_and(|found| found.spec.read_only) {
        return volumes.delete(&volume.revision).await;
    }

    let complain = |why: String| {
        controller.events.record(
            volume.reference.clone(),
            Notice::warning(NOT_DELETED, format!("the volume's directory has not been erased: {why}")),
        );
        controller.queue.add_within(Job::RemoteVolume(name.into()), RESTATE);
    };
    let assigned = controller.erasures.lock().get(name).cloned().filter(|node| is_serving(observed, node));
    let Some(storage) = assigned.and_then(|node| observed.storage_nodes.get(node.as_str())) else {
        let (names, helpers) = (super::assignment::writers_of(&volume.filesystem, name), observed.helpers.all());
        let clients = || helpers.iter().filter(|helper| names.contains(&helper.client));
        // What a departing client uploads would bring the directory back.
        let is_in_use = |helper: &Helper| {
            let storage = observed.storage_nodes.get(helper.node.as_str());
            storage.is_some_and(|node| node.report_on_client(&helper.client).is_some_and(|report| report.in_use))
        };
        if clients().any(|helper| helper.terminating && is_serving(observed, &helper.node) && !is_in_use(helper)) {
            controller.queue.add_within(Job::RemoteVolume(name.into()), FLUSH_CHECK);
            return Ok(());
        }
        // Best is a node that has the filesystem mounted, whose client may still hold writes to it.
        let candidates = observed.nodes.all().into_iter().filter(|node| is_serving(observed, &node.name));
        let has_client = |node: &NodeName| clients().any(|helper| helper.node == *node);
        match candidates.max_by_key(|node| (has_client(&node.name), !node.cordoned, !node.tainted)) {
            _ if filesystem.is_none() => {
                complain(format!("RemoteFilesystem {:?} does not exist; create it", volume.filesystem))
            }
            None => complain("no node's agent is running".into()),
            Some(node)
                if volumes.get(name).await?.and_then(RemoteVolume::from_source).is_some_and(|live| live == *volume) =>
            {
                assign(Some(node.name.clone()))
            }
            Some(_) => {}
        }
        return Ok(());
    };
    let Some(grant) = storage.spec.remotes.iter().find(|grant| grant.erase.iter().any(|path| path == name)) else {
        return Ok(());
    };
    let report = storage.report_on_client(&grant.name);
    if report.is_some_and(|report| report.erased.iter().any(|path| path == name)) {
        return volumes.delete(&volume.revision).await;
    }
    if let Some(why) =
        report.and_then(|report| report.erase_problem.clone().or(report.problem.clone())).or(grant.problem.clone())
    {
        complain(why);
    }
    Ok(())
}
