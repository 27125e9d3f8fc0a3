//! Decides which mounts a repair may replace. It only reads tables, and does no I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use api::node_remotes::{HealedPod, Repair};
use host::{DeviceNumber, mountinfo::Mount};

use crate::mount_table::{KubeletMount, Table, is_a_containers_own, kubelet_mount};

/// The names of pods' volumes, by the pod's UID.
pub(crate) type Users<'a> = BTreeMap<&'a str, BTreeSet<&'a str>>;

/// What one live mount is to repair.
pub(crate) struct Scope<'a> {
    /// The node's mounts, and kubelet's directory of pods among them.
    pub(crate) host: &'a Table<'a>,
    pub(crate) pods_dir: &'a Path,
    pub(crate) live: &'a Mount,
    /// The filesystems that `live` is known to replace.
    pub(crate) dead: &'a [DeviceNumber],
    /// Whether there may be more of them, which can only be told by their type and source.
    pub(crate) may_guess: bool,
    /// The pods' volumes that `live` serves.
    pub(crate) users: Users<'a>,
    /// The node's pods, unless the API server has not told us yet.
    pub(crate) pods: Option<&'a [HealedPod]>,
}

impl<'a> Scope<'a> {
    /// Kubelet's mounts that look like the live one. Each must be asked whether it is dead.
    pub(super) fn lookalikes_on_host(&self) -> impl Iterator<Item = &'a Mount> {
        self.host.mounts.iter().filter(|mount| self.may_be_dead(mount) && self.as_users_mount(mount).is_some())
    }

    /// Kubelet's mounts that are to be replaced, given all the filesystems that are dead.
    pub(super) fn to_replace_on_host(&self, dead: &[DeviceNumber]) -> Vec<(&'a Mount, KubeletMount<'a>)> {
        let outermost = self.host.outermost(|mount| dead.contains(&mount.device));
        let of_users = outermost.into_iter().filter_map(|mount| Some((mount, self.as_users_mount(mount)?)));
        // Kubelet takes a subPath's layers away one by one, and must not find them renewed.
        of_users.filter(|(_, found)| !(found.is_sub_path && self.is_leaving(found.pod))).collect()
    }

    /// Whether the mounts inside this pod's containers are to be repaired.
    pub(super) fn covers_containers_of(&self, pod: &str) -> bool {
        self.users.contains_key(pod) && self.pod(pod).is_none_or(|pod| pod.repair != Repair::Off)
    }

    /// A container's mounts that are dead, or may be.
    pub(super) fn suspects_in<'t>(&self, container: &Table<'t>, dead: &[DeviceNumber]) -> Vec<&'t Mount> {
        let suspects = container.mounts.iter().filter(|mount| dead.contains(&mount.device) || self.may_be_dead(mount));
        suspects.filter(|mount| is_a_containers_own(mount) && container.is_visible(mount)).collect()
    }

    /// Whether a dead mount of unknown origin in this pod can only be of the volumes that `live` serves.
    /// Otherwise the pod could get one volume's files at another volume's path.
    pub(super) fn may_guess_in(&self, pod: &str) -> bool {
        let alike = self.host.mounts.iter().filter(|mount| self.looks_like_live(mount));
        let mut in_pods = alike.filter_map(|mount| kubelet_mount(self.pods_dir, &mount.point));
        self.may_guess && in_pods.all(|found| found.pod != pod || self.is_user(&found))
    }

    fn pod(&self, uid: &str) -> Option<&HealedPod> {
        self.pods?.iter().find(|pod| pod.uid == uid)
    }

    /// Whether kubelet will start no more containers for the pod.
    fn is_leaving(&self, uid: &str) -> bool {
        self.pods.is_some() && self.pod(uid).is_none_or(|pod| pod.terminating)
    }

    fn is_user(&self, found: &KubeletMount) -> bool {
        self.users.get(found.pod).is_some_and(|volumes| volumes.contains(found.volume))
    }

    fn as_users_mount<'m>(&self, mount: &'m Mount) -> Option<KubeletMount<'m>> {
        kubelet_mount(self.pods_dir, &mount.point).filter(|found| self.is_user(found))
    }

    fn may_be_dead(&self, mount: &Mount) -> bool {
        self.may_guess && mount.device != self.live.device && self.looks_like_live(mount)
    }

    fn looks_like_live(&self, mount: &Mount) -> bool {
        mount.filesystem == self.live.filesystem && mount.source == self.live.source
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEAD: [DeviceNumber; 1] = [DeviceNumber { major: 0, minor: 9 }];
    /// The first mount is the live one. Pod `a` has the volumes `v` and `other`, and pod `b` has only `v`.
    const NODE: &str = "\
        2 1 0:7 / /live rw - fuse s rw
3 1 0:9 / /pods/a/volumes/kubernetes.io~csi/v/mount rw - fuse s rw
4 1 0:9 /sub /pods/a/volume-subpaths/v/app/0 rw - fuse s rw
5 1 0:9 / /pods/a/volumes/kubernetes.io~csi/other/mount rw - fuse s rw
6 1 0:8 / /pods/b/volumes/kubernetes.io~csi/v/mount rw - fuse s rw
7 1 0:9 / /mnt/by-hand rw - fuse s rw
";

    fn pod_a(repair: Repair, terminating: bool) -> Option<Vec<HealedPod>> {
        Some(vec![HealedPod { uid: "a".into(), namespace: "n".into(), name: "a".into(), repair, terminating }])
    }

    fn with_scope<T>(pods: Option<Vec<HealedPod>>, may_guess: bool, check: impl FnOnce(&Scope) -> T) -> T {
        let mounts = host::mountinfo::parse(NODE.as_bytes()).unwrap();
        check(&Scope {
            host: &Table::new(&mounts),
            pods_dir: Path::new("/pods"),
            live: &mounts[0],
            dead: &DEAD,
            may_guess,
            users: [("a", ["v"].into()), ("b", ["v"].into())].into(),
            pods: pods.as_deref(),
        })
    }

    #[test]
    fn only_a_users_dead_mounts_are_replaced_and_no_sub_path_of_a_pod_that_is_leaving() {
        for (case, pods, expected) in [
            ("running", pod_a(Repair::Remount, false), &[3, 4][..]),
            ("repair is off, but its next container needs a live mount", pod_a(Repair::Off, false), &[3, 4]),
            ("terminating", pod_a(Repair::Remount, true), &[3]),
            ("deleted", Some(Vec::new()), &[3]),
            ("the API server is away", None, &[3, 4]),
        ] {
            let ids = |scope: &Scope| Vec::from_iter(scope.to_replace_on_host(&DEAD).iter().map(|(mount, _)| mount.id));
            assert_eq!(with_scope(pods, false, ids), expected, "{case}");
        }
    }

    #[test]
    fn containers_are_repaired_unless_their_pod_is_known_to_want_no_repair() {
        for (pods, uid, expected) in [
            (pod_a(Repair::Remount, false), "a", true),
            (pod_a(Repair::Restart, true), "a", true),
            (pod_a(Repair::Off, false), "a", false),
            (None, "a", true),
            (None, "no user", false),
        ] {
            assert_eq!(with_scope(pods, false, |scope| scope.covers_containers_of(uid)), expected);
        }
    }

    #[test]
    fn nothing_is_guessed_for_our_own_clients_or_in_a_pod_with_two_volumes_that_look_alike() {
        let guesses = |scope: &Scope| {
            let lookalikes = Vec::from_iter(scope.lookalikes_on_host().map(|mount| mount.id));
            (lookalikes, scope.may_guess_in("a"), scope.may_guess_in("b"))
        };
        assert_eq!(with_scope(None, true, guesses), (vec![3, 4, 6], false, true));
        assert_eq!(with_scope(None, false, guesses), (vec![], false, false));
    }

    #[test]
    fn a_containers_copies_of_kubelets_mounts_and_its_bottom_mounts_are_left_alone() {
        let container = "\
            1 0 0:1 / / rw - overlay o rw
2 1 0:9 / /data rw - fuse s rw
3 1 0:9 / /host/pods/a/volumes/kubernetes.io~csi/v/mount rw - fuse s rw
4 1 0:9 / /repaired rw - fuse s rw
5 4 0:7 / /repaired rw - fuse s rw
";
        let mounts = host::mountinfo::parse(container.as_bytes()).unwrap();
        assert_eq!(with_scope(None, false, |scope| scope.suspects_in(&Table::new(&mounts), &DEAD)), [&mounts[1]]);
    }
}
