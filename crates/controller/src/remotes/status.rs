//! A RemoteFilesystem's status: the sum of its mounts on the nodes.

use api::{RemoteFilesystem, condition::Verdict, remote_filesystem::RemoteFilesystemStatus};
use kube::ResourceExt;
use runtime::ApiError;

use super::clients;
use crate::Controller;

pub(crate) async fn write(controller: &Controller, name: &str) -> Result<(), ApiError> {
    let Some(filesystem) = controller.observed.filesystems.get(name) else { return Ok(()) };
    let (mut status, mut problems) = (RemoteFilesystemStatus::default(), Vec::new());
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
                problems.extend(problem.map(|problem| format!("node {}: {problem}", node.name_any())));
            }
        }
    }
    let verdict = match problems.first() {
        Some(first) => Verdict::not_ready(
            "MountsUnavailable",
            format!("{} of {} mounts do not work. For example {first}", problems.len(), status.clients),
        ),
        None if status.clients == 0 => {
            Verdict { ready: None, reason: "Idle", message: "no pod uses it, so it has not been checked".into() }
        }
        None => Verdict::ready("Serving", "every mount works"),
    };
    let previous = filesystem.status.as_ref().map_or(&[][..], |status| &status.conditions);
    status.conditions = verdict.into_conditions(filesystem.metadata.generation, previous);
    if filesystem.status.as_ref() != Some(&status) {
        controller.client.all::<RemoteFilesystem>().set_status(&(&filesystem.metadata).into(), status).await?;
    }
    Ok(())
}
