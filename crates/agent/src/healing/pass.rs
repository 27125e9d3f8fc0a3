//! One pass of repair: pods' dead mounts are replaced from a live one, first kubelet's and then those
//! inside containers. It runs in the node's mount namespace, and trusts only the kernel's tables.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    time::Duration,
};

use api::node_remotes::{HealedPod, Repair};
use engine::locks::Locks;
use host::{
    DeviceNumber,
    mountinfo::Mount,
    namespace::Namespace,
    probe::{self, Vitality},
    swap::{self, Tree},
};

use super::{
    rebuild::Builder,
    table::{KubeletMount, Table, is_a_containers_own, kubelet_mount},
};

/// A dead mount answers in microseconds.
const PROBE_PATIENCE: Duration = Duration::from_millis(500);

pub(crate) struct Pass<'a> {
    /// The node's mounts, and kubelet's directory of pods there.
    pub(crate) host: Table<'a>,
    pub(crate) pods_dir: &'a Path,
    /// Held while a pod's volume is swapped or unpublished, by the pod's UID and the volume's name.
    pub(crate) targets: &'a Locks<(String, String)>,
    pub(crate) live: &'a Mount,
    /// The filesystems that `live` is known to replace.
    pub(crate) dead: &'a [DeviceNumber],
    /// Whether there may be more, which must be told by their looks.
    pub(crate) guesses: bool,
    pub(crate) successors: &'a [(DeviceNumber, Mount)],
    /// The pods' volumes that it serves, by the pod's UID.
    pub(crate) users: BTreeMap<String, BTreeSet<String>>,
    /// The node's pods, unless the API server has not told us yet.
    pub(crate) pods: Option<&'a [HealedPod]>,
}

#[derive(Default)]
pub(crate) struct Outcome {
    pub(crate) pods: BTreeMap<String, PodOutcome>,
    /// A container was being created, or a mount changed under us: look again soon.
    pub(crate) unsettled: bool,
}

#[derive(Default)]
pub(crate) struct PodOutcome {
    pub(crate) repaired: usize,
    pub(crate) problems: Vec<String>,
    /// Its repaired containers, by their place among the namespaces, and what they had mounted.
    pub(crate) containers: Vec<(usize, Vec<DeviceNumber>)>,
}

/// What is to be done at one mount point.
struct Swap<'a> {
    /// A top layer to take off first: one that covers another of ours.
    peel: Option<&'a Mount>,
    old: &'a Mount,
    new: Tree,
    problems: Vec<host::Error>,
}

/// The errors of the nested mounts, or `None` if the mount has been taken away meanwhile.
type Swapped = host::Result<Option<Vec<host::Error>>>;

impl Pass<'_> {
    pub(crate) fn run(&self, namespaces: &[Namespace]) -> host::Result<Outcome> {
        let (source, mut outcome) = (swap::open(self.live)?, Outcome::default());
        let alike = self.host.0.iter().filter(|mount| self.may_be_dead(mount) && self.of_a_user(mount).is_some());
        let dead =
            [self.dead, &Vec::from_iter(alike.filter(|mount| is_dead(mount)).map(|mount| mount.device))].concat();
        let builder = self.builder(self.host, &source, &dead);
        for victim in self.host.victims(|mount| dead.contains(&mount.device)) {
            // Kubelet takes a subPath's layers away one by one, and must not find them renewed.
            let found = self.of_a_user(victim).filter(|found| !(found.is_sub_path && self.is_leaving(found.pod)));
            let Some(found) = found else { continue };
            builder.recall_directory(victim);
            let swapped = self.prepare(&builder, victim).and_then(|swap| {
                swap.new.mount.share()?;
                // Kubelet may be taking it away just now. If so, it is gone when we get the lock.
                let _target = self.targets.lock(&(found.pod.to_owned(), found.volume.to_owned()));
                self.apply(swap)
            });
            outcome.note(found.pod, victim, swapped);
        }
        for (index, namespace) in namespaces.iter().enumerate() {
            let pod = namespace.container().map(|(pod, _)| pod).filter(|pod| self.users.contains_key(*pod));
            let wants_none = |pod: &&str| self.pod(pod).is_some_and(|pod| pod.repair == Repair::Off);
            if let Some(pod) = pod.filter(|pod| !wants_none(pod)) {
                self.heal_container(pod, (index, namespace), &source, dead.clone(), &mut outcome);
            }
        }
        Ok(outcome)
    }

    fn heal_container(
        &self,
        pod: &str,
        (index, namespace): (usize, &Namespace),
        source: &OwnedFd,
        mut dead: Vec<DeviceNumber>,
        outcome: &mut Outcome,
    ) {
        let table = Table(&namespace.mounts);
        let own = || namespace.mounts.iter().filter(|mount| is_a_containers_own(mount) && table.is_visible(mount));
        let suspects: Vec<&Mount> =
            own().filter(|mount| dead.contains(&mount.device) || self.may_be_dead(mount)).collect();
        if suspects.is_empty() {
            return;
        }
        // The runtime has more to mount there, and would put that in the mount that we take away. And
        // the way to a mount must not lead through another filesystem that hangs.
        let hangs = |outer: &Mount| {
            let is_remote = ["fuse", "nfs"].iter().any(|kind| outer.filesystem.starts_with(kind));
            let origin = self.host.origin_of(outer).filter(|_| is_remote && !dead.contains(&outer.device));
            origin.is_some_and(|(origin, _)| vitality(origin) != Some(Vitality::Alive))
        };
        if namespace.is_being_created() || suspects.iter().any(|mount| table.containers(mount).any(hangs)) {
            outcome.unsettled = true;
            return;
        }
        for mount in suspects.iter().filter(|_| self.guesses && self.is_only_candidate(pod)) {
            dead.extend(
                (!dead.contains(&mount.device) && namespace.enter(|| is_dead(mount)) == Some(true))
                    .then_some(mount.device),
            );
        }
        let victims = table.victims(|mount| dead.contains(&mount.device) && is_a_containers_own(mount));
        let builder = self.builder(table, source, &dead);
        let swaps: Vec<_> = victims.iter().map(|victim| self.prepare(&builder, victim)).collect();
        let apply = || swaps.into_iter().map(|swap| self.apply(swap?)).collect::<Vec<_>>();
        let Some(results) = (!victims.is_empty()).then(|| namespace.enter(apply)).flatten() else { return };
        victims.iter().zip(results).for_each(|(victim, swapped)| outcome.note(pod, victim, swapped));
        let devices = victims.iter().map(|victim| victim.device).collect();
        outcome.pods.entry(pod.into()).or_default().containers.push((index, devices));
    }

    fn builder<'b>(&'b self, table: Table<'b>, source: &'b OwnedFd, dead: &'b [DeviceNumber]) -> Builder<'b> {
        Builder { host: self.host, table, live: self.live, source, dead, successors: self.successors }
    }

    fn pod(&self, uid: &str) -> Option<&HealedPod> {
        self.pods?.iter().find(|pod| pod.uid == uid)
    }

    /// Whether kubelet will start no more containers for the pod.
    fn is_leaving(&self, uid: &str) -> bool {
        self.pods.is_some() && self.pod(uid).is_none_or(|pod| pod.terminating)
    }

    fn of_a_user<'m>(&self, mount: &'m Mount) -> Option<KubeletMount<'m>> {
        kubelet_mount(self.pods_dir, &mount.point)
            .filter(|found| self.users.get(found.pod).is_some_and(|volumes| volumes.contains(found.volume)))
    }

    fn may_be_dead(&self, mount: &Mount) -> bool {
        self.guesses && mount.device != self.live.device && self.looks_alike(mount)
    }

    fn looks_alike(&self, mount: &Mount) -> bool {
        (&mount.filesystem, &mount.source) == (&self.live.filesystem, &self.live.source)
    }

    /// Whether a dead mount of unknown origin in this pod can only be of the volumes that we serve.
    fn is_only_candidate(&self, pod: &str) -> bool {
        let alike = self.host.0.iter().filter(|mount| self.looks_alike(mount));
        let mut in_pods = alike.filter_map(|mount| kubelet_mount(self.pods_dir, &mount.point));
        in_pods.all(|found| found.pod != pod || self.users[pod].contains(found.volume))
    }

    fn prepare<'t>(&self, builder: &Builder<'t>, victim: &'t Mount) -> host::Result<Swap<'t>> {
        // A layer under it is the floor of an old kernel, or what an interrupted swap left.
        let under = builder.table.under(victim).filter(|under| under.filesystem == victim.filesystem);
        let mut problems = Vec::new();
        let mut new = builder.tree(victim, &mut problems)?;
        if let Some(under) = under {
            let present: Vec<PathBuf> = builder.table.nested(under).into_iter().map(|(path, _)| path).collect();
            if under.device == self.live.device {
                new.nested.retain(|(path, _)| !present.contains(path));
            } else if new.nested.is_empty() && !present.is_empty() {
                new.nested = builder.nested(under, &builder.renewed(victim)?, &mut problems)?;
            }
        }
        Ok(Swap { peel: under.map(|_| victim), old: under.unwrap_or(victim), new, problems })
    }

    fn apply(&self, swap: Swap<'_>) -> Swapped {
        let done = swap.peel.map(swap::detach).transpose().and_then(|_| {
            if swap.old.device == self.live.device {
                Ok(swap::nest(swap::open(swap.old)?, swap.new.nested))
            } else {
                swap::replace(swap.old, swap.new)
            }
        });
        match done {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
            done => Ok(Some(swap.problems.into_iter().chain(done?).collect())),
        }
    }
}

/// Asks a mount of the calling thread's namespace.
pub(crate) fn vitality(mount: &Mount) -> Option<Vitality> {
    swap::open(mount).ok().map(|fd| probe::vitality(fd, mount.device, PROBE_PATIENCE))
}

fn is_dead(mount: &Mount) -> bool {
    vitality(mount) == Some(Vitality::Dead)
}

impl Outcome {
    fn note(&mut self, pod: &str, victim: &Mount, swapped: Swapped) {
        let entry = self.pods.entry(pod.into()).or_default();
        let describe = |error: &host::Error| format!("{}: {error}", victim.point.display());
        if let Ok(Some(nested)) = swapped {
            entry.repaired += 1;
            entry.problems.extend(nested.iter().map(describe));
        } else {
            entry.problems.extend(swapped.err().as_ref().map(describe));
            self.unsettled = true;
        }
    }
}
