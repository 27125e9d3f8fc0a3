//! The mounts in a client's directory: one for each start of each of its keepers, named `KEEPER.GENERATION`.
//! A dead generation stays mounted while any pod has it, so that the kernel does not reuse its device number.

use std::path::Path;

use host::{mount, mountinfo::Mount, probe::Liveness};
use keeper::protocol::Role;

use super::read_only;
use crate::{
    healing::{RESYNC, liveness},
    keepers::Keeper,
};

/// Stands for the keeper in the name of a mount that the kernel serves.
pub(super) const KERNEL: &str = "kernel";

pub(super) struct Generations<'a> {
    pub(super) directory: &'a Path,
    keepers: &'a [Keeper],
    fronts: &'a [Keeper],
    pub(super) mounts: Vec<&'a Mount>,
}

/// Whether an entry of the client's directory is to be removed.
#[derive(Debug, PartialEq)]
enum Removal<'a> {
    Never,
    Now,
    /// Its keeper may only be about to connect.
    IfDead(&'a Mount),
    /// A keeper that has not connected yet may be about to mount there.
    IfOld,
}

/// The id of the keeper that a mount point belongs to, and the generation.
fn owner_of(point: &Path) -> (&str, u64) {
    let name = point.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    name.split_once('.').map_or(("", 0), |(owner, number)| (owner, number.parse().unwrap_or(0)))
}

impl<'a> Generations<'a> {
    pub(super) fn new(directory: &'a Path, keepers: &'a [Keeper], fronts: &'a [Keeper], table: &'a [Mount]) -> Self {
        let mounts = table.iter().filter(|mount| mount.point.parent() == Some(directory)).collect();
        Self { directory, keepers, fronts, mounts }
    }

    /// The mount of the keeper's present client.
    pub(super) fn own(&self, keeper: &Keeper) -> Option<&'a Mount> {
        self.at(&self.directory.join(keeper.report.mount_name()))
    }

    /// The mount through which pods reach that client: its front's, or else its own.
    pub(super) fn of(&self, keeper: &Keeper) -> Option<&'a Mount> {
        if keeper.report.behind_front.is_none() {
            return self.own(keeper);
        }
        let name = &keeper.report.front.as_ref()?.front;
        self.served_by(self.fronts.iter().find(|front| front.report.mount_name() == *name)?)
    }

    /// Whether it is the own mount of a client behind a front, which no pod ever gets.
    pub(super) fn is_behind_front(&self, mount: &Mount) -> bool {
        self.keeper_of(&mount.point).is_some_and(|keeper| keeper.report.behind_front.is_some())
    }

    /// The same, if that client serves.
    pub(super) fn served_by(&self, keeper: &Keeper) -> Option<&'a Mount> {
        self.of(keeper).filter(|_| keeper.report.serving)
    }

    fn at(&self, point: &Path) -> Option<&'a Mount> {
        self.mounts.iter().copied().find(|mount| mount.point == point)
    }

    fn keeper_of(&self, point: &Path) -> Option<&Keeper> {
        let (owner, _) = owner_of(point);
        self.keepers.iter().chain(self.fronts).find(|keeper| keeper.id() == owner)
    }

    /// The FUSE mounts whose keepers are not connected.
    fn without_keeper(&self) -> impl Iterator<Item = &'a Mount> {
        let is_of_fuse = |mount: &Mount| owner_of(&mount.point).0 != KERNEL;
        self.mounts.iter().copied().filter(move |mount| is_of_fuse(mount) && self.keeper_of(&mount.point).is_none())
    }

    /// Whether the filesystem has been made read-only. Doing so for a handover does not count.
    pub(super) fn were_read_only(&self) -> bool {
        let is_relieved = |point: &Path| self.keeper_of(point).is_some_and(|keeper| keeper.role == Role::Relieved);
        self.mounts.iter().any(|mount| read_only::is_enforced(mount) && !is_relieved(&mount.point))
    }

    fn removal_of(&self, point: &Path, is_needed: impl Fn(&Mount) -> bool) -> Removal<'a> {
        let (owner, generation) = owner_of(point);
        match (self.keeper_of(point), self.at(point)) {
            (_, Some(mount)) if is_needed(mount) => Removal::Never,
            (Some(keeper), _) if generation < keeper.report.generation => Removal::Now,
            (Some(_), _) => Removal::Never,
            (None, Some(_)) if owner == KERNEL => Removal::Now,
            (None, Some(mount)) => Removal::IfDead(mount),
            (None, None) => Removal::IfOld,
        }
    }
}

/// Whether a client is alive whose keeper has not connected yet, as just after the agent's start.
pub(super) fn has_unconnected_keeper(generations: &Generations) -> bool {
    generations.without_keeper().any(|mount| liveness(mount).is_some_and(|found| found != Liveness::Dead))
}

/// Removes the mounts that neither pods nor keepers need, and returns whether any is left.
/// The directory itself stays, because a helper that is starting has it mounted.
pub(super) fn remove_obsolete(generations: &Generations, is_needed: impl Fn(&Mount) -> bool) -> bool {
    let mut any_left = false;
    let entries = std::fs::read_dir(generations.directory).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_name() != api::helper::FRONT_SOCKET) {
        let point = entry.path();
        let is_obsolete = match generations.removal_of(&point, &is_needed) {
            Removal::Never => false,
            Removal::Now => true,
            Removal::IfDead(mount) => liveness(mount) == Some(Liveness::Dead),
            Removal::IfOld => is_old(&point),
        };
        let was_removed = is_obsolete && mount::detach(&point).and_then(|_| mount::remove_point(&point)).is_ok();
        any_left |= !was_removed;
    }
    any_left
}

fn is_old(point: &Path) -> bool {
    let modified = point.symlink_metadata().and_then(|found| found.modified());
    modified.is_ok_and(|at| at.elapsed().is_ok_and(|age| age > RESYNC))
}

#[cfg(test)]
mod tests {
    use super::{super::fixture::*, *};

    #[test]
    fn a_generation_goes_only_when_no_pod_has_it_and_no_keeper_can_still_use_it() {
        let scene = Scene::new(vec![writer("a").with(|report| report.generation = 3)]);
        let scene = ["a.1", "a.2", "a.4", "kernel.1", "b.1"].into_iter().fold(scene, Scene::with_generation);
        let generations = scene.view().generations;
        for (case, name, expected) in [
            ("dead, and in a pod", "a.1", Removal::Never),
            ("dead, and in no pod", "a.2", Removal::Now),
            ("the present one", "a.3", Removal::Never),
            ("newer than the keeper's report", "a.4", Removal::Never),
            ("the kernel's, and not live", "kernel.1", Removal::Now),
            ("its keeper is not connected", "b.1", Removal::IfDead(&scene.mounts[5])),
            ("a bare directory", "c.1", Removal::IfOld),
        ] {
            let is_needed = |mount: &Mount| mount.device == scene.device("a.1");
            assert_eq!(generations.removal_of(&Path::new("/client").join(name), is_needed), expected, "{case}");
        }
        assert_eq!(Vec::from_iter(generations.without_keeper()), [&scene.mounts[5]]);
    }
}
