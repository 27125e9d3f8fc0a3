//! One pass of repair: pods' dead mounts are replaced from a live one, first kubelet's and then those
//! inside containers. It runs in the node's mount namespace, and trusts only the kernel's tables.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    time::Duration,
};

use host::{
    DeviceNumber, beneath,
    mount::Detached,
    mount_options::MountOptions,
    mountinfo::Mount,
    namespace::Namespace,
    probe::{self, Vitality},
    swap::{self, Tree},
};

use super::table::{KubeletMount, Table, kubelet_mount, shown_path};
use crate::volumes::locks::Locks;

/// A dead mount answers in microseconds.
pub(crate) const PROBE_PATIENCE: Duration = Duration::from_millis(500);

/// A container that has kubelet's directory mounted has copies of other pods' mounts under these.
const KUBELETS_OWN: [&str; 4] = ["kubernetes.io~csi", "volume-subpaths", "globalmount", api::names::DRIVER];

pub(crate) struct Pass<'a> {
    /// The node's mounts, and kubelet's directory of pods there.
    pub(crate) host: Table<'a>,
    pub(crate) pods_dir: &'a Path,
    /// Held while a pod's volume is swapped or unpublished, by the pod's UID and the volume's name.
    pub(crate) targets: &'a Locks<(String, String)>,
    pub(crate) live: &'a Mount,
    /// The filesystems that `live` is known to replace.
    pub(crate) dead: &'a [DeviceNumber],
    /// The pods' volumes that it serves, by the pod's UID.
    pub(crate) users: BTreeMap<String, BTreeSet<String>>,
    /// Volumes' directories. They are made again if need be, because a bucket forgets an empty one.
    pub(crate) directories: &'a [PathBuf],
    /// The pods whose containers are to be left alone.
    pub(crate) exempt: &'a [String],
}

#[derive(Default)]
pub(crate) struct Outcome {
    pub(crate) pods: BTreeMap<String, PodOutcome>,
    /// A container was being created, or a mount changed under us: look again soon.
    pub(crate) unsettled: bool,
    /// The dead filesystems that some pod still has.
    pub(crate) still_used: Vec<DeviceNumber>,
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
}

/// The errors of the nested mounts, or `None` if the mount has been taken away meanwhile.
type Swapped = host::Result<Option<Vec<host::Error>>>;

impl Pass<'_> {
    pub(crate) fn run(&self, namespaces: &[Namespace]) -> host::Result<Outcome> {
        let (source, mut outcome) = (swap::open(self.live)?, Outcome::default());
        let broken = |mount: &Mount| {
            self.is_suspect(mount)
                && self.of_a_user(mount).is_some()
                && (self.dead.contains(&mount.device) || is_dead(mount))
        };
        for victim in self.host.victims(broken) {
            let Some(found) = self.of_a_user(victim) else { continue };
            let swapped = self.prepare(self.host, victim, &source).and_then(|swap| {
                swap.new.mount.share()?;
                // Kubelet may be taking it away just now. If so, it is gone when we get the lock.
                let _target = self.targets.lock(&(found.pod.to_owned(), found.volume.to_owned()));
                self.apply(swap)
            });
            outcome.note(found.pod, victim, swapped);
        }

        for (index, namespace) in namespaces.iter().enumerate() {
            let Some((pod, _)) = namespace.container().filter(|(pod, _)| self.users.contains_key(*pod)) else {
                continue;
            };
            let table = Table(&namespace.mounts);
            let suspects = table.victims(|mount| {
                self.is_suspect(mount) && !mount.point.iter().any(|part| KUBELETS_OWN.iter().any(|own| part == *own))
            });
            if suspects.is_empty() {
                continue;
            }
            // The runtime has more to mount there, and would put that in the mount that we take away.
            let waits = namespace.is_being_created();
            if waits || self.exempt.iter().any(|exempt| exempt == pod) {
                outcome.unsettled |= waits;
                outcome.still_used.extend(suspects.iter().map(|mount| mount.device));
                continue;
            }
            let is_ours = |mount: &&Mount| {
                self.dead.contains(&mount.device)
                    || (self.is_only_candidate(pod) && namespace.enter(|| is_dead(mount)) == Some(true))
            };
            let victims: Vec<&Mount> = suspects.into_iter().filter(is_ours).collect();
            let swaps: Vec<_> = victims.iter().map(|victim| self.prepare(table, victim, &source)).collect();
            let apply = || swaps.into_iter().map(|swap| self.apply(swap?)).collect::<Vec<_>>();
            let Some(results) = (!victims.is_empty()).then(|| namespace.enter(apply)).flatten() else { continue };
            victims.iter().zip(results).for_each(|(victim, swapped)| outcome.note(pod, victim, swapped));
            outcome
                .pods
                .entry(pod.into())
                .or_default()
                .containers
                .push((index, victims.iter().map(|victim| victim.device).collect()));
        }
        Ok(outcome)
    }

    fn of_a_user<'m>(&self, mount: &'m Mount) -> Option<KubeletMount<'m>> {
        kubelet_mount(self.pods_dir, &mount.point)
            .filter(|found| self.users.get(found.pod).is_some_and(|volumes| volumes.contains(found.volume)))
    }

    fn is_suspect(&self, mount: &Mount) -> bool {
        mount.device != self.live.device
            && (self.dead.contains(&mount.device) || mount.filesystem == self.live.filesystem)
    }

    /// Whether a dead mount of unknown origin in this pod can only be of the volumes that we serve.
    fn is_only_candidate(&self, pod: &str) -> bool {
        let mut alike = self
            .host
            .0
            .iter()
            .filter(|mount| mount.filesystem == self.live.filesystem)
            .filter_map(|mount| kubelet_mount(self.pods_dir, &mount.point));
        alike.all(|found| found.pod != pod || self.users[pod].contains(found.volume))
    }

    fn prepare<'t>(&self, table: Table<'t>, victim: &'t Mount, source: &OwnedFd) -> host::Result<Swap<'t>> {
        // A layer under it is the floor of an old kernel, or what an interrupted swap left.
        let under = table.under(victim).filter(|under| under.filesystem == victim.filesystem);
        let mut new = self.rebuild(table, victim, source)?;
        if let Some(under) = under {
            let present: Vec<PathBuf> = table.nested(under).into_iter().map(|(path, _)| path).collect();
            if under.device == self.live.device {
                new.nested.retain(|(path, _)| !present.contains(path));
            } else if new.nested.is_empty() {
                new.nested = self.rebuild(table, under, source)?.nested;
            }
        }
        Ok(Swap { peel: under.map(|_| victim), old: under.unwrap_or(victim), new })
    }

    /// A new mount like `old`, with all that is inside it.
    fn rebuild(&self, table: Table<'_>, old: &Mount, source: &OwnedFd) -> host::Result<Tree> {
        let lost =
            || host::Error::new(format!("find the source of {}", old.point.display()), std::io::ErrorKind::InvalidData);
        let place = if self.dead.contains(&old.device)
            || old.device == self.live.device
            || self.host.origin_of(old).is_none_or(|(origin, _)| self.is_suspect(origin) && is_dead(origin))
        {
            let path =
                shown_path(old, &self.live.root).filter(|_| old.filesystem == self.live.filesystem).ok_or_else(lost)?;
            if self.directories.contains(&path) {
                beneath::open_or_create(source.as_fd(), &path)
            } else {
                beneath::open(source.as_fd(), &path)
            }?
        } else {
            let (origin, path) = self.host.origin_of(old).ok_or_else(lost)?;
            beneath::open(swap::open(origin)?.as_fd(), &path)?
        };
        let nested = table.nested(old).into_iter().map(|(path, inner)| Ok((path, self.rebuild(table, inner, source)?)));
        Ok(Tree {
            mount: Detached::private_copy(place, &MountOptions::parse(&[&old.options]))?,
            nested: nested.collect::<host::Result<_>>()?,
        })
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
            done => done.map(Some),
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
            self.still_used.push(victim.device);
        }
    }
}
