//! One client at one moment: its grant, its keepers, its mounts and the pods that have them.
//! A job gathers these values once. Everything here follows from them, with no I/O and no clock.

use std::{
    collections::{BTreeSet, HashSet},
    path::Path,
    time::Duration,
};

use api::{
    Problem,
    node_remotes::{HealedPod, RemoteClient, RemoteUser},
    remote_filesystem::{DEFAULT_FLUSH_PERIOD, DEFAULT_PAUSE_TIMEOUT, DEFAULT_UPLOAD_TIMEOUT},
};
use host::{DeviceNumber, mountinfo::Mount};
use keeper::protocol::Role;

use super::{UNHEALTHY, generations::Generations};
use crate::{
    healing::Users,
    keepers::{self, Keeper},
    mount_table::{KubeletMount, Table, kubelet_mount},
};

pub(super) struct View<'a> {
    pub(super) grant: Option<&'a RemoteClient>,
    pub(super) keepers: &'a [Keeper],
    /// The keepers of its front.
    pub(super) fronts: &'a [Keeper],
    /// The node's pods, unless the API server has not told us yet.
    pub(super) pods: Option<&'a [HealedPod]>,
    /// The node's mounts, and kubelet's directory of pods among them.
    pub(super) table: Table<'a>,
    pub(super) pods_dir: &'a Path,
    pub(super) generations: Generations<'a>,
    /// The generation that pods should have.
    pub(super) live: Option<&'a Mount>,
    /// The copies that kubelet holds for pods, of any generation.
    pub(super) pod_mounts: Vec<(&'a Mount, KubeletMount<'a>)>,
}

/// The values that a view is made from.
pub(super) struct Observed<'a> {
    pub(super) grant: Option<&'a RemoteClient>,
    pub(super) keepers: &'a [Keeper],
    pub(super) fronts: &'a [Keeper],
    pub(super) pods: Option<&'a [HealedPod]>,
    pub(super) mounts: &'a [Mount],
    /// The client's directory and kubelet's directory of pods, as `mounts` spells them.
    pub(super) directory: &'a Path,
    pub(super) pods_dir: &'a Path,
    /// For a filesystem that the kernel mounts itself: the mount that is not dead.
    pub(super) kernel_mount: Option<&'a Mount>,
}

impl<'a> View<'a> {
    pub(super) fn new(observed: Observed<'a>) -> Self {
        let Observed { grant, keepers, fronts, pods, mounts, directory, pods_dir, kernel_mount } = observed;
        let table = Table::new(mounts);
        let generations = Generations::new(directory, keepers, fronts, mounts);
        let live = if grant.is_some_and(|grant| grant.kernel.is_some()) {
            kernel_mount
        } else {
            keepers::leader(keepers).and_then(|leader| generations.of(leader))
        };
        let devices: HashSet<DeviceNumber> = generations.mounts.iter().map(|mount| mount.device).collect();
        let pod_mounts = mounts
            .iter()
            .filter(|mount| devices.contains(&mount.device))
            .filter_map(|mount| Some((mount, kubelet_mount(pods_dir, &mount.point)?)))
            .filter(|(mount, _)| table.is_visible(mount))
            .collect();
        Self { grant, keepers, fronts, pods, table, pods_dir, generations, live, pod_mounts }
    }

    pub(super) fn leader(&self) -> Option<&'a Keeper> {
        keepers::leader(self.keepers)
    }

    pub(super) fn keeper_with_role(&self, role: Role) -> Option<&'a Keeper> {
        self.keepers.iter().find(|keeper| keeper.role == role)
    }

    /// Whether a client that has been replaced still serves the files that are open in it.
    pub(super) fn old_client_serves(&self) -> bool {
        self.keepers.iter().filter(|keeper| keeper.report.serving).count() > 1
    }

    /// What messages call the filesystem.
    pub(super) fn title(&self) -> String {
        self.grant.map_or_else(|| "a remote filesystem".into(), RemoteClient::title)
    }

    pub(super) fn flush_period(&self) -> Duration {
        let seconds = self.grant.and_then(|grant| grant.flush_period_seconds).unwrap_or(DEFAULT_FLUSH_PERIOD);
        Duration::from_secs(seconds.into())
    }

    pub(super) fn upload_timeout(&self) -> Duration {
        let seconds = self.grant.and_then(|grant| grant.upload_timeout_seconds).unwrap_or(DEFAULT_UPLOAD_TIMEOUT);
        Duration::from_secs(seconds.into())
    }

    /// Kubelet's own calls wait too, so a long timeout does not apply once every pod is being deleted.
    pub(super) fn pause_timeout(&self) -> Duration {
        let seconds = self.grant.and_then(|grant| grant.pause_timeout_seconds).unwrap_or(DEFAULT_PAUSE_TIMEOUT);
        let are_all_leaving =
            self.is_in_use() && self.pods.is_some() && self.mounting_pods().iter().all(|pod| pod.terminating);
        Duration::from_secs(if are_all_leaving { seconds.min(DEFAULT_PAUSE_TIMEOUT) } else { seconds }.into())
    }

    /// The mount of the front that serves, whether or not it has a client.
    pub(super) fn front_mount(&self) -> Option<&'a Mount> {
        self.generations.own(keepers::leader(self.fronts)?)
    }

    /// Whether no pod may write. Without a grant, a filesystem stays as it has been.
    pub(super) fn is_read_only(&self) -> bool {
        self.grant.map_or_else(|| self.generations.were_read_only(), |grant| grant.read_only)
    }

    /// A problem of a keeper that pods depend on. One that is on its way out does not count.
    pub(super) fn keeper_problem(&self) -> Option<Problem> {
        let mut needed = self.keepers.iter().filter(|keeper| !keeper.is_dismissed() && keeper.role != Role::Relieved);
        needed.find_map(|keeper| {
            let problem = keeper.report.to_problem(UNHEALTHY)?;
            // The client's output may have said why it does not start.
            Some(match keeper.report.fault.clone().filter(|_| !keeper.report.serving) {
                Some(fault) => Problem { cause: format!("{}: {}", fault.cause, problem.cause), ..fault.into() },
                None => problem,
            })
        })
    }

    /// What the last call through the live mount found.
    pub(super) fn checked_fault(&self) -> Option<Problem> {
        self.leader()?.report.fault.clone().map(Into::into)
    }

    /// The generations that pods must be moved off. No pod has a standby's mount yet, and a front outlives its clients.
    pub(super) fn dead_devices(&self) -> Vec<DeviceNumber> {
        let standbys = self.keepers.iter().filter(|keeper| keeper.role == Role::Standby);
        let mut spared: Vec<&Mount> = standbys.filter_map(|keeper| self.generations.own(keeper)).collect();
        spared.extend(self.live.or(self.front_mount()));
        let is_dead = |mount: &&&Mount| {
            spared.iter().all(|spared| spared.device != mount.device) && !self.generations.is_behind_front(mount)
        };
        self.generations.mounts.iter().filter(is_dead).map(|mount| mount.device).collect()
    }

    pub(super) fn is_live(&self, mount: &Mount) -> bool {
        self.live.is_some_and(|live| live.device == mount.device)
    }

    pub(super) fn is_in_use(&self) -> bool {
        !self.pod_mounts.is_empty()
    }

    /// Whether the client is granted to a pod that is not being deleted.
    pub(super) fn is_awaited(&self) -> bool {
        let granted: HashSet<&str> = self.grant.into_iter().flat_map(allowed_users).map(|user| &*user.pod).collect();
        self.pods.unwrap_or_default().iter().any(|pod| !pod.terminating && granted.contains(&*pod.uid))
    }

    /// The pods' volumes to repair. A pod keeps a mount that it has, also when its grant has gone.
    pub(super) fn users(&self) -> Users<'a> {
        let granted = self.grant.into_iter().flat_map(|grant| &grant.users).map(|user| (&*user.pod, &*user.volume));
        let mounted = self.pod_mounts.iter().map(|(_, found)| (found.pod, found.volume));
        let mut users = Users::new();
        for (pod, volume) in granted.chain(mounted) {
            users.entry(pod).or_default().insert(volume);
        }
        users
    }

    pub(super) fn uids_of_mounting_pods(&self) -> HashSet<&'a str> {
        self.pod_mounts.iter().map(|(_, found)| found.pod).collect()
    }

    /// The pods that have the filesystem mounted.
    pub(super) fn mounting_pods(&self) -> Vec<&'a HealedPod> {
        let uids = self.uids_of_mounting_pods();
        self.pods.unwrap_or_default().iter().filter(|pod| uids.contains(&*pod.uid)).collect()
    }

    /// The directories of the filesystem that pods have mounted.
    pub(super) fn mounted_directories(&self) -> BTreeSet<String> {
        let roots = self.pod_mounts.iter().map(|(mount, _)| mount.root.to_string_lossy());
        roots.map(|root| root.trim_start_matches('/').to_owned()).collect()
    }
}

/// The users that may mount the filesystem.
pub(super) fn allowed_users(grant: &RemoteClient) -> impl Iterator<Item = &RemoteUser> {
    grant.users.iter().filter(|user| user.refusal.is_none())
}

#[cfg(test)]
mod tests {
    use super::{super::fixture::*, *};

    #[test]
    fn pods_get_the_mount_of_the_writer_that_serves_and_leave_every_other_but_a_standbys() {
        for (case, keepers, live, dead) in [
            ("one writer", vec![writer("a")], Some("a.1"), &[][..]),
            ("its client has died", vec![writer("a").with(|report| report.serving = false)], None, &["a.1"]),
            ("it has been dismissed", vec![writer("a").with(|report| report.flushing = true)], None, &["a.1"]),
            ("a standby waits", vec![writer("a"), standby("b")], Some("a.1"), &[]),
            ("a successor serves", vec![relieved("a"), writer("b")], Some("b.1"), &["a.1"]),
            ("the newer writer is retiring", vec![writer("a"), writer("b").retiring()], Some("a.1"), &["b.1"]),
        ] {
            let scene = Scene::new(keepers);
            assert_eq!(scene.view().live.map(|mount| mount.device), live.map(|name| scene.device(name)), "{case}");
            assert_eq!(
                scene.view().dead_devices(),
                Vec::from_iter(dead.iter().map(|name| scene.device(name))),
                "{case}"
            );
        }
    }

    #[test]
    fn a_pod_keeps_its_mount_and_its_repair_when_its_grant_has_gone() {
        let mut scene = Scene::new(vec![writer("a")]).mounted_by("pod", "a.1");
        scene.grant = None;
        assert!(scene.view().is_in_use() && !scene.view().is_awaited());
        assert_eq!(scene.view().users(), [("pod", ["volume"].into())].into());
    }

    #[test]
    fn the_problem_of_a_keeper_that_is_on_its_way_out_is_not_the_pods_problem() {
        let failing = |keeper: Keeper| keeper.with(|report| report.problem = Some("slow".into()));
        let dismissed = Keeper { was_sent_dismiss: true, ..writer("a") };
        for (keeper, counts) in [(writer("a"), true), (standby("a"), true), (relieved("a"), false), (dismissed, false)]
        {
            assert_eq!(Scene::new(vec![failing(keeper)]).view().keeper_problem().is_some(), counts);
        }
    }

    #[test]
    fn without_a_grant_a_filesystem_stays_read_only_unless_a_handover_made_it_so() {
        for (keeper, stays) in [(writer("a"), true), (relieved("a"), false)] {
            let mut scene = Scene::new(vec![keeper]);
            scene.grant = None;
            scene.mounts[0].filesystem_options = vec!["ro".into()];
            assert_eq!(scene.view().is_read_only(), stays);
        }
    }

    /// With a loop over all mounts for each mount, this takes minutes.
    #[test]
    fn a_pod_with_tens_of_thousands_of_mounts_is_one_user() {
        let mut scene = Scene::new(vec![writer("a")]).mounted_by("pod", "a.1");
        for number in 0..50_000 {
            scene.add_mount(&format!("/pods/pod/volume-subpaths/volume/app/{number}"), scene.device("a.1"));
        }
        let view = scene.view();
        assert_eq!((view.users().len(), view.mounting_pods().len(), view.mounted_directories().len()), (1, 1, 1));
        assert_eq!(view.table.outermost(|_| true).len(), 50_002);
    }
}
