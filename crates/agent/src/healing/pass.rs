//! One pass of repair: pods' dead mounts are replaced from a live one, first kubelet's and then those inside
//! containers. It trusts only the kernel's tables, so the next pass finishes one that was cut short.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    io::ErrorKind,
    os::fd::OwnedFd,
    path::PathBuf,
    time::Duration,
};

use engine::locks::Locks;
use host::{
    DeviceNumber,
    mountinfo::Mount,
    namespace::Namespace,
    probe::{self, Liveness},
    swap::{self, Tree},
};

use super::{PodVolume, rebuild::Builder, select::Scope};
use crate::mount_table::{Table, is_a_containers_own};

/// A dead mount answers in microseconds.
pub(crate) const PROBE_TIMEOUT: Duration = Duration::from_millis(500);

pub(crate) struct Pass<'a> {
    pub(crate) scope: Scope<'a>,
    pub(crate) pod_volumes: &'a Locks<PodVolume>,
    /// The live mounts that replace other clients' dead filesystems, which may be mounted inside ours.
    pub(crate) successors: &'a HashMap<DeviceNumber, Mount>,
}

#[derive(Default)]
pub(crate) struct Outcome {
    /// By the pod's UID.
    pub(super) pods: BTreeMap<String, PodOutcome>,
    /// A container was being created, or a mount changed during the pass: look again soon.
    pub(crate) is_unsettled: bool,
    /// A running container still has a dead mount with other mounts inside it.
    pub(crate) has_left_nested_mounts: bool,
}

#[derive(Default)]
pub(super) struct PodOutcome {
    pub(super) repaired: usize,
    pub(super) problems: Vec<String>,
    /// The repaired containers, by their index among the namespaces, and the filesystems that they had mounted.
    pub(super) containers: Vec<(usize, Vec<DeviceNumber>)>,
}

/// What is to be done at one mount point.
struct Swap<'a> {
    /// A top layer to take off first, because it covers another of ours.
    top_layer: Option<&'a Mount>,
    old: &'a Mount,
    new: Tree,
    problems: Vec<host::Error>,
}

enum Swapped {
    /// With the errors of the mounts inside it.
    Done(Vec<host::Error>),
    /// Someone has unmounted it meanwhile.
    Gone,
}

impl Pass<'_> {
    pub(crate) fn run(&self, namespaces: &[Namespace]) -> host::Result<Outcome> {
        let source = swap::open(self.scope.live)?;
        let mut outcome = Outcome::default();
        let mut dead = self.scope.dead.to_vec();
        for mount in self.scope.lookalikes_on_host() {
            if !dead.contains(&mount.device) && is_dead(mount) {
                dead.push(mount.device);
            }
        }

        let builder = self.builder(self.scope.host, &source, &dead);
        for (mount, found) in self.scope.to_replace_on_host(&dead) {
            builder.recreate_directory(mount);
            let swapped = self.prepare(&builder, mount).and_then(|swap| {
                swap.new.mount.share()?;
                // Kubelet may be unpublishing the volume just now. If so, the mount is gone when we get the lock.
                let _lock = self.pod_volumes.lock(&(found.pod.to_owned(), found.volume.to_owned()));
                self.apply(swap)
            });
            outcome.record(found.pod, mount, swapped);
        }
        for (index, namespace) in namespaces.iter().enumerate() {
            if let Some((pod, _)) = namespace.container()
                && self.scope.covers_containers_of(pod)
            {
                self.repair_container(pod, index, namespace, &source, dead.clone(), &mut outcome);
            }
        }
        Ok(outcome)
    }

    fn repair_container(
        &self,
        pod: &str,
        index: usize,
        namespace: &Namespace,
        source: &OwnedFd,
        mut dead: Vec<DeviceNumber>,
        outcome: &mut Outcome,
    ) {
        let table = Table::new(&namespace.mounts);
        let suspects = self.scope.suspects_in(&table, &dead);
        if suspects.is_empty() {
            return;
        }
        // While it creates a container, the runtime has more to mount, and would put that in the mount that we remove.
        if namespace.is_being_created() {
            outcome.is_unsettled = true;
            return;
        }
        let has_nested = |mount: &Mount| !table.nested(mount).is_empty();
        if self.is_behind_a_hung_mount(&table, &suspects, &dead) {
            outcome.is_unsettled = true;
            outcome.has_left_nested_mounts |= suspects.into_iter().any(has_nested);
            return;
        }
        if self.scope.may_guess_in(pod) {
            for mount in suspects {
                if !dead.contains(&mount.device) && namespace.enter(|| is_dead(mount)) == Some(true) {
                    dead.push(mount.device);
                }
            }
        }
        let to_replace = table.outermost(|mount| dead.contains(&mount.device) && is_a_containers_own(mount));
        if to_replace.is_empty() {
            return;
        }
        // The copies are made in the node's namespace, and attached in the container's.
        let builder = self.builder(&table, source, &dead);
        let swaps: Vec<_> = to_replace.iter().map(|mount| self.prepare(&builder, mount)).collect();
        let apply_all = || swaps.into_iter().map(|swap| self.apply(swap?)).collect::<Vec<_>>();
        let Some(results) = namespace.enter(apply_all) else { return };
        for (mount, swapped) in to_replace.iter().zip(results) {
            outcome.has_left_nested_mounts |= !matches!(swapped, Ok(Swapped::Done(_))) && has_nested(mount);
            outcome.record(pod, mount, swapped);
        }
        let devices: HashSet<DeviceNumber> = to_replace.iter().map(|mount| mount.device).collect();
        outcome.pods.entry(pod.into()).or_default().containers.push((index, devices.into_iter().collect()));
    }

    /// Whether the path to one of the mounts leads through another remote filesystem that does not answer.
    fn is_behind_a_hung_mount(&self, table: &Table, mounts: &[&Mount], dead: &[DeviceNumber]) -> bool {
        let mut asked = HashSet::new();
        let enclosing = mounts.iter().flat_map(|mount| table.enclosing(mount)).filter(|outer| asked.insert(outer.id));
        let is_remote = |mount: &Mount| ["fuse", "nfs"].iter().any(|kind| mount.filesystem.starts_with(kind));
        enclosing
            .filter(|outer| is_remote(outer) && !dead.contains(&outer.device))
            .filter_map(|outer| self.scope.host.origin_of(outer))
            .any(|(origin, _)| liveness(origin) != Some(Liveness::Alive))
    }

    fn builder<'b>(&'b self, table: &'b Table<'b>, source: &'b OwnedFd, dead: &'b [DeviceNumber]) -> Builder<'b> {
        Builder { host: self.scope.host, table, live: self.scope.live, source, dead, successors: self.successors }
    }

    fn prepare<'t>(&self, builder: &Builder<'t>, mount: &'t Mount) -> host::Result<Swap<'t>> {
        // A layer under it is the bottom mount that stays on an old kernel, or what an interrupted swap left.
        let under = builder.table.under(mount).filter(|under| under.filesystem == mount.filesystem);
        let mut problems = Vec::new();
        let mut new = builder.tree(mount, &mut problems)?;
        let Some(under) = under else { return Ok(Swap { top_layer: None, old: mount, new, problems }) };

        let nested_under: HashSet<PathBuf> = builder.table.nested(under).into_iter().map(|(path, _)| path).collect();
        if under.device == self.scope.live.device {
            new.nested.retain(|(path, _)| !nested_under.contains(path));
        } else if new.nested.is_empty() && !nested_under.is_empty() {
            new.nested = builder.nested(under, &builder.open_live(mount)?, &mut problems)?;
        }
        Ok(Swap { top_layer: Some(mount), old: under, new, problems })
    }

    fn apply(&self, Swap { top_layer, old, new, mut problems }: Swap<'_>) -> host::Result<Swapped> {
        let replace = || {
            if let Some(layer) = top_layer {
                swap::detach(layer)?;
            }
            if old.device == self.scope.live.device {
                // An interrupted swap has put the live mount there already.
                Ok(swap::nest(swap::open(old)?, new.nested))
            } else {
                swap::replace(old, new)
            }
        };
        match replace() {
            Ok(nested_problems) => {
                problems.extend(nested_problems);
                Ok(Swapped::Done(problems))
            }
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Swapped::Gone),
            Err(error) => Err(error),
        }
    }
}

/// Asks a mount of the calling thread's namespace. `None` if the mount is no longer there.
pub(crate) fn liveness(mount: &Mount) -> Option<Liveness> {
    swap::open(mount).ok().map(|fd| probe::liveness(fd, mount.device, PROBE_TIMEOUT))
}

fn is_dead(mount: &Mount) -> bool {
    liveness(mount) == Some(Liveness::Dead)
}

impl Outcome {
    pub(crate) fn has_repaired(&self) -> bool {
        self.pods.values().any(|pod| pod.repaired > 0)
    }

    fn record(&mut self, pod: &str, mount: &Mount, swapped: host::Result<Swapped>) {
        let entry = self.pods.entry(pod.into()).or_default();
        let describe = |error: &host::Error| format!("{}: {error}", mount.point.display());
        match swapped {
            Ok(Swapped::Done(nested_problems)) => {
                entry.repaired += 1;
                entry.problems.extend(nested_problems.iter().map(describe));
            }
            Ok(Swapped::Gone) => self.is_unsettled = true,
            Err(error) => {
                entry.problems.push(describe(&error));
                self.is_unsettled = true;
            }
        }
    }
}
