//! A RemoteFilesystem's status: the sum of its mounts on the nodes. Its claims hear of what concerns their data.

use api::{
    RemoteFilesystem, StorageNode,
    condition::Verdict,
    node_remotes::{RemoteClient, UnsentFiles},
    remote_filesystem::{NOT_UPLOADED, RemoteFilesystemStatus},
};
use jiff::Timestamp;
use kube::{Resource, ResourceExt};
use runtime::{
    ApiError,
    events::{Notice, REPEAT_AFTER},
};

use super::clients;
use crate::{Controller, Job};

const HANDOVER_WAITING: &str = "HandoverWaiting";

/// What the nodes say, each entry with its node's name in it.
#[derive(Default)]
struct Findings {
    problems: Vec<String>,
    unsent: Vec<String>,
    handovers: Vec<String>,
}

pub(crate) async fn write(controller: &Controller, name: &str) -> Result<(), ApiError> {
    let Some(filesystem) = controller.observed.filesystems.get(name) else { return Ok(()) };
    let (mut status, mut found) = (RemoteFilesystemStatus::default(), Findings::default());
    for node in controller.observed.storage_nodes.all() {
        let wanted = node.spec.remotes.iter().filter(|grant| grant.filesystem == name && !grant.is_shared_volume());
        for grant in wanted {
            let report = node.report_on_client(&grant.name);
            let helpers = controller
                .observed
                .helpers
                .find(&node.name_any())
                .into_iter()
                .filter(|helper| helper.client == grant.name && !helper.terminating);
            status.outdated_clients +=
                helpers.filter(|helper| clients::is_outdated(controller, helper, name)).count() as u32;
            let serving = report.is_some_and(|report| report.serving);
            if serving || !grant.erase.is_empty() || grant.users.iter().any(|user| user.refusal.is_none()) {
                status.clients += 1;
                let problem = grant
                    .problem
                    .clone()
                    .or_else(|| report?.problem.clone())
                    .or_else(|| (!serving).then(|| "it is not mounted yet".into()));
                found.problems.extend(problem.map(|problem| format!("node {}: {problem}", node.name_any())));
            }
            if let Some(obstacle) = report.and_then(|report| report.handover.as_ref()) {
                note_handover(controller, &filesystem, &node, grant, obstacle, &mut found);
            }
        }
        for files in node.unsent_files().filter(|files| files.filesystem == name) {
            found.unsent.push(tell_claims(controller, &node.name_any(), files));
        }
    }
    if !found.unsent.is_empty() || !found.handovers.is_empty() {
        controller.queue.add_within(Job::Filesystem(name.into()), REPEAT_AFTER);
    }

    let verdict = match (found.unsent.first(), found.problems.first()) {
        (Some(first), _) => Verdict::not_ready(NOT_UPLOADED, first),
        (None, Some(first)) => Verdict::not_ready(
            "MountsUnavailable",
            format!("{} of {} mounts do not work. For example {first}", found.problems.len(), status.clients),
        ),
        (None, None) if status.clients == 0 => Verdict::unchecked("Idle", "no pod uses it, so it has not been checked"),
        (None, None) => Verdict::ready("Serving", "every mount works"),
    };
    let previous = filesystem.status.as_ref().map_or(&[][..], |status| &status.conditions);
    let generation = filesystem.metadata.generation;
    status.conditions = verdict.into_conditions(generation, previous);
    let waiting = found.handovers.first().map(|first| Verdict::ready("OldClientBusy", first));
    status.conditions.extend(waiting.map(|verdict| verdict.into_condition(HANDOVER_WAITING, generation, previous)));
    if filesystem.status.as_ref() != Some(&status) {
        controller.client.all::<RemoteFilesystem>().set_status(&(&filesystem.metadata).into(), status).await?;
    }
    Ok(())
}

/// A client that has been kept from new keys is warned of at once, while its old ones still work.
fn note_handover(
    controller: &Controller,
    filesystem: &RemoteFilesystem,
    node: &StorageNode,
    grant: &RemoteClient,
    obstacle: &str,
    found: &mut Findings,
) {
    let name = node.name_any();
    let secret = filesystem.spec.fuse.as_ref().and_then(|fuse| controller.secret_version(fuse.secret_name.as_ref()?));
    let helpers = controller.observed.helpers.find(&name);
    let behind = helpers.iter().filter(|helper| helper.client == grant.name && helper.secret_version != secret);
    // Any earlier one has been relieved, and serves only readers.
    let old = behind.filter(|_| secret.is_some()).max_by_key(|helper| helper.keys_expire);
    let waits = format!("node {name}: a new client waits, because {obstacle}");
    let Some(old) = old else { return found.handovers.push(waits) };

    let now = Timestamp::now();
    let keys = match old.keys_expire {
        Some(expiry) if expiry <= now => format!("expired at {expiry:.0}"),
        Some(expiry) => {
            controller
                .queue
                .add_within(Job::Filesystem(filesystem.name_any()), now.duration_until(expiry).unsigned_abs());
            format!("expire at {expiry:.0}")
        }
        None => "must not be revoked yet".into(),
    };
    let message =
        format!("{waits}. Its pods still use the old keys, which {keys}; close the file, or restart that pod");
    let claims = grant.users.iter().filter_map(|user| controller.observed.remote_volumes.get(&user.volume));
    for about in claims.filter_map(|volume| volume.claim_reference.clone()).chain([filesystem.object_ref(&())]) {
        controller.events.record(about, Notice::warning("OldKeysInUse", &message));
    }
    if old.keys_expire.is_some_and(|expiry| expiry <= now) {
        found.problems.push(message.clone());
    }
    found.handovers.push(message);
}

/// Warns each claim in whose directory the files lie, and returns the same for the filesystem.
fn tell_claims(controller: &Controller, node: &str, files: &UnsentFiles) -> String {
    let describe = |example| {
        let (cause, cure) = files.describe(node, example);
        format!("{cause}; {cure}")
    };
    for volume in controller.observed.remote_volumes.find(&files.filesystem) {
        let example = volume.path.as_ref().ok().and_then(|directory| files.example_in(directory));
        if let Some(claim) = volume.claim_reference.clone().filter(|_| example.is_some() && !volume.read_only) {
            controller.events.record(claim, Notice::warning(NOT_UPLOADED, describe(example)));
        }
    }
    describe(files.example_in(""))
}
