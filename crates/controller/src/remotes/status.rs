//! A RemoteFilesystem's status: the sum of its mounts on the nodes. Its claims hear of what concerns their data.

use api::{
    NodeName, Problem, RemoteFilesystem, StorageNode,
    condition::Verdict,
    node_remotes::{RemoteClient, UnsentFiles, reason},
    persistent_volume::Claim,
    remote_filesystem::RemoteFilesystemStatus,
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::{Resource, ResourceExt};
use runtime::{ApiError, events::RECHECK};

use super::{Job, Remotes, clients, view::View};

const HANDOVER_WAITING: &str = "HandoverWaiting";
const MOUNTS_UNAVAILABLE: &str = "MountsUnavailable";
/// The faults of a mount that serves. Each is the reason of `Ready` by itself.
const OWN_REASONS: [&str; 6] = [
    reason::KEY_REFUSED,
    reason::NO_ALLOW_OTHER,
    reason::BACKEND_SLOW,
    reason::BACKEND_FAILING,
    reason::CRASH_LOOP,
    reason::PAUSE_TIMED_OUT,
];

/// What the nodes say of one filesystem.
#[derive(Default)]
struct Summary {
    clients: u32,
    outdated_clients: u32,
    /// The mounts that are on their way, or whose first check has not ended.
    unchecked: u32,
    broken_mounts: Vec<Problem>,
    unsent_files: Vec<Problem>,
    waiting_handovers: Vec<Problem>,
    warnings: Vec<(ObjectReference, Problem)>,
    /// When keys that are still in use expire.
    expiries: Vec<Timestamp>,
}

impl Remotes {
    pub(super) async fn write_status(&self, name: &str) -> Result<(), ApiError> {
        let Some(filesystem) = self.view.filesystems.get(name) else { return Ok(()) };
        let now = Timestamp::now();
        let summary = Summary::of(&self.view, &filesystem, now);
        for (about, problem) in &summary.warnings {
            self.events.record(about.clone(), problem.clone());
            self.queue.add_within(Job::Status(name.into()), RECHECK);
        }
        for expiry in &summary.expiries {
            self.queue.add_within(Job::Status(name.into()), now.duration_until(*expiry).unsigned_abs());
        }

        let previous = filesystem.status.as_ref().map_or(&[][..], |status| &status.conditions);
        let generation = filesystem.metadata.generation;
        let mut conditions = summary.verdict().into_conditions(generation, previous);
        if let Some(first) = summary.waiting_handovers.first() {
            let waiting = Verdict { ready: Some(true), ..first.clone().with_reason("OldClientBusy").into() };
            conditions.push(waiting.into_condition(HANDOVER_WAITING, generation, previous));
        }
        let status =
            RemoteFilesystemStatus { conditions, clients: summary.clients, outdated_clients: summary.outdated_clients };
        if filesystem.status.as_ref() != Some(&status) {
            self.client.all::<RemoteFilesystem>().set_status(&(&filesystem.metadata).into(), status).await?;
        }
        Ok(())
    }
}

impl Summary {
    fn of(view: &View, filesystem: &RemoteFilesystem, now: Timestamp) -> Self {
        let name = filesystem.name_any();
        let mut summary = Self::default();
        for node in view.cluster.storage_nodes.all() {
            for grant in node.spec.remotes.iter().filter(|grant| grant.filesystem == name && !grant.is_shared_volume())
            {
                summary.add_mount(view, filesystem, &node, grant);
                summary.add_handover(view, filesystem, &node, grant, now);
                summary.add_lost_files(view, filesystem, &node, grant);
            }
            for files in node.unsent_files().filter(|files| files.filesystem == name) {
                summary.add_unsent_files(view, &node.name_any(), files);
            }
        }
        summary
    }

    fn verdict(&self) -> Verdict {
        if let Some(first) = self.unsent_files.first() {
            return first.clone().into();
        }
        match self.broken_mounts.first() {
            Some(first) => {
                let count = self.broken_mounts.len();
                let cause = format!("{count} of {} mounts do not work. For example {}", self.clients, first.cause);
                let has_own_reason = OWN_REASONS.contains(&&*first.reason);
                let problem = Problem { cause, ..first.clone() };
                if has_own_reason { problem } else { problem.with_reason(MOUNTS_UNAVAILABLE) }.into()
            }
            None if self.clients == 0 => Verdict::unchecked("Idle", "no pod uses it, so it has not been checked"),
            None if self.unchecked > 0 => Verdict::unchecked(
                reason::STARTING,
                format!("{} of {} mounts have not answered yet", self.unchecked, self.clients),
            ),
            None => Verdict::ready("Serving", "every mount works"),
        }
    }

    fn add_mount(&mut self, view: &View, filesystem: &RemoteFilesystem, node: &StorageNode, grant: &RemoteClient) {
        let node_name = NodeName(node.name_any());
        let helpers = view.helpers.of_client_on(&node_name, &grant.name);
        let outdated = helpers.iter().filter(|helper| !helper.terminating && clients::is_outdated(helper, filesystem));
        self.outdated_clients += outdated.count() as u32;

        let report = node.report_on_client(&grant.name);
        let is_serving = report.is_some_and(|report| report.serving);
        let is_needed = !grant.erase.is_empty() || grant.users.iter().any(|user| user.refusal.is_none());
        if !is_serving && !is_needed {
            return;
        }
        self.clients += 1;
        // What an agent that is away once reported may no longer hold.
        let is_checked =
            is_serving && view.cluster.is_serving(&node_name) && report.is_some_and(|report| !report.unchecked);
        self.unchecked += u32::from(!is_checked);
        let problem = grant.to_problem().or_else(|| node.fault_of(grant));
        self.broken_mounts.extend(problem.map(|problem| problem.context(format!("node {node_name}"))));
    }

    /// A client that is kept from new keys is warned of at once, while its old keys still work.
    fn add_handover(
        &mut self,
        view: &View,
        filesystem: &RemoteFilesystem,
        node: &StorageNode,
        grant: &RemoteClient,
        now: Timestamp,
    ) {
        let Some(obstacle) = node.report_on_client(&grant.name).and_then(|report| report.handover.as_ref()) else {
            return;
        };
        let node_name = NodeName(node.name_any());
        let waits = format!("node {node_name}: a new client waits, because {obstacle}");
        let secret = filesystem.spec.fuse.as_ref().and_then(|fuse| view.cluster.secret(fuse.secret_name.as_ref()?));
        let old_helper = secret.and_then(|secret| {
            let helpers = view.helpers.of_client_on(&node_name, &grant.name).into_iter();
            // A helper with even older keys has handed over already, and serves only readers.
            helpers
                .filter(|helper| helper.secret_version.as_ref() != Some(&secret.version))
                .max_by_key(|helper| helper.keys_expire)
        });
        let Some(old_helper) = old_helper else {
            return self.waiting_handovers.push(Problem::new(HANDOVER_WAITING, waits));
        };

        let keys = match old_helper.keys_expire {
            Some(expiry) if expiry <= now => format!("expired at {expiry:.0}"),
            Some(expiry) => format!("expire at {expiry:.0}"),
            None => "must not be revoked yet".into(),
        };
        let problem = Problem::new("OldKeysInUse", format!("{waits}. Its pods still use the old keys, which {keys}"))
            .with_cure("close the file, or restart that pod");
        let volumes = grant.users.iter().filter_map(|user| view.volumes.get(&user.volume));
        let claims = volumes.filter_map(|volume| volume.claim.as_ref().map(Claim::reference));
        self.warnings.extend(claims.chain([filesystem.object_ref(&())]).map(|about| (about, problem.clone())));
        match old_helper.keys_expire {
            Some(expiry) if expiry <= now => self.broken_mounts.push(problem.clone()),
            expiry => self.expiries.extend(expiry),
        }
        self.waiting_handovers.push(problem);
    }

    /// Each claim in whose directory a file lies is told, and the filesystem.
    fn add_lost_files(&mut self, view: &View, filesystem: &RemoteFilesystem, node: &StorageNode, grant: &RemoteClient) {
        for file in node.lost_files(grant) {
            for volume in view.volumes_by_filesystem.get(&grant.filesystem).iter() {
                let path = volume.path.as_ref().ok().and_then(|directory| file.path_in(directory));
                if let Some((claim, path)) = volume.claim.as_ref().zip(path) {
                    self.warnings.push((claim.reference(), file.to_problem(&node.name_any(), path)));
                }
            }
            self.warnings.push((filesystem.object_ref(&()), file.to_problem(&node.name_any(), file.path.as_ref())));
        }
    }

    /// Each writable claim in whose directory the files lie is warned too.
    fn add_unsent_files(&mut self, view: &View, node: &str, files: &UnsentFiles) {
        for volume in view.volumes_by_filesystem.get(&files.filesystem).iter().filter(|volume| !volume.read_only) {
            let example = volume.path.as_ref().ok().and_then(|directory| files.example_in(directory));
            if let Some((claim, example)) = volume.claim.as_ref().zip(example) {
                self.warnings.push((claim.reference(), files.to_problem(node, Some(example))));
            }
        }
        self.unsent_files.push(files.to_problem(node, files.example_in("")));
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::{PersistentVolume, Pod, Secret};
    use serde_json::json;

    use super::*;
    use crate::{
        cluster::testing::{OWN_NAMESPACE, pod},
        helpers::pod::KEYS_EXPIRE,
        remotes::testing::{Scene, filesystem, grant, helper, scene, volume},
    };

    /// The reason of `Ready`, and the names of the objects that are warned.
    fn judge(scene: &Scene, now: &str) -> (String, Vec<String>) {
        let summary = Summary::of(&scene.view, &scene.view.filesystems.get("f").unwrap(), now.parse().unwrap());
        (summary.verdict().reason.into(), summary.warnings.into_iter().filter_map(|(about, _)| about.name).collect())
    }

    #[test]
    fn a_filesystem_is_ready_only_while_every_mount_works_and_every_file_is_uploaded() {
        let unsent = json!({"filesystem": "f", "directory": "/d", "waiting": 1, "kept": 0, "examples": ["pvc-c/file"]});
        let lost = json!([{"path": "pvc-c/file", "cause": "Replaced"}]);
        let front = json!({"pauses": 1, "pauseMilliseconds": 1, "lostCount": 1, "lost": lost});
        assert_eq!(judge(&scene(), "2030-01-01T00:00Z").0, "Idle");
        for (report, reason, warned) in [
            (None, "Starting", &[][..]),
            (Some(json!({"serving": true, "unchecked": true})), "Starting", &[]),
            (Some(json!({"serving": true})), "Serving", &[]),
            (Some(json!({"serving": true, "handover": "a file is open"})), "Serving", &[]),
            (Some(json!({"serving": true, "problem": "slow"})), "MountsUnavailable", &[]),
            (Some(json!({"serving": true, "unsent": unsent})), "DataNotUploaded", &["c"]),
            (Some(json!({"serving": true, "front": front})), "Serving", &["c", "f"]),
        ] {
            let mut scene = scene();
            scene.put::<PersistentVolume>(volume("b/bystander"));
            scene.put::<Pod>(pod("a/pod", Some("n1"), &["c"]));
            grant(&mut scene, &[], report);
            let found = judge(&scene, "2030-01-01T00:00Z");
            assert_eq!((&*found.0, Vec::from_iter(found.1.iter().map(String::as_str))), (reason, warned.to_vec()));
        }
    }

    #[test]
    fn old_keys_are_a_warning_at_once_and_a_failure_when_they_expire() {
        let mut scene = scene();
        scene.put::<RemoteFilesystem>(filesystem(json!({"fuse": {"secretName": "keys"}})));
        scene.put::<Secret>(json!({"metadata": {"namespace": OWN_NAMESPACE, "name": "keys"}, "data": {"KEY": "bmV3"}}));
        scene.put::<Pod>(pod("a/pod", Some("n1"), &["c"]));
        scene.put::<Pod>(helper("old", "n1", json!({"annotations": {KEYS_EXPIRE: "2030-01-01T01:00:00Z"}})));
        grant(&mut scene, &[], Some(json!({"serving": true, "handover": "a file is open"})));
        assert_eq!(judge(&scene, "2030-01-01T00:59Z"), ("Serving".into(), vec!["c".into(), "f".into()]));
        assert_eq!(judge(&scene, "2030-01-01T01:00Z").0, "MountsUnavailable");
    }
}
