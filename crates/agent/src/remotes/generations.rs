//! The mounts in a client's directory: one for each start of each of its keepers, named `KEEPER.GENERATION`.

use std::path::Path;

use host::{mount, mountinfo::Mount, probe::Vitality};
use keeper::protocol::Role;

use super::{SWEEP, read_only};
use crate::{healing::pass::vitality, keepers::Keeper};

/// Stands for the keeper in the name of a mount that the kernel serves.
const KERNEL: &str = "kernel";

pub(super) struct Generations<'a> {
    directory: &'a Path,
    keepers: &'a [Keeper],
    pub(super) mounts: Vec<&'a Mount>,
}

/// The keeper that a mount point is of, and its generation.
fn owner_of(point: &Path) -> (&str, u64) {
    let name = point.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    name.split_once('.').map_or(("", 0), |(owner, number)| (owner, number.parse().unwrap_or(0)))
}

impl<'a> Generations<'a> {
    pub(super) fn new(directory: &'a Path, keepers: &'a [Keeper], table: &'a [Mount]) -> Self {
        let mounts = table.iter().filter(|mount| mount.point.parent() == Some(directory)).collect();
        Self { directory, keepers, mounts }
    }

    /// The mount of the keeper's present client.
    pub(super) fn of(&self, keeper: &Keeper) -> Option<&'a Mount> {
        let point = self.directory.join(keeper.report.mount_name());
        self.mounts.iter().copied().find(|mount| mount.point == point)
    }

    fn keeper_of(&self, point: &Path) -> Option<&Keeper> {
        self.keepers.iter().find(|keeper| keeper.report.keeper == owner_of(point).0)
    }

    /// Whether a client is alive whose keeper has not connected yet.
    pub(super) fn has_stranger(&self) -> bool {
        let has_no_owner = |point: &Path| self.keeper_of(point).is_none() && owner_of(point).0 != KERNEL;
        let is_alive = |mount: &Mount| vitality(mount).is_some_and(|found| found != Vitality::Dead);
        self.mounts.iter().any(|mount| has_no_owner(&mount.point) && is_alive(mount))
    }

    /// Without a grant, a filesystem stays as it has been. One that was made read-only for a handover does not count.
    pub(super) fn were_read_only(&self) -> bool {
        let is_relieved = |point: &Path| self.keeper_of(point).is_some_and(|keeper| keeper.role == Role::Relieved);
        self.mounts.iter().any(|mount| read_only::is_enforced(mount) && !is_relieved(&mount.point))
    }

    /// Removes the mounts that are neither `wanted` nor a keeper's, and returns whether any is left.
    /// The directory itself stays, because a helper that is starting has it mounted.
    pub(super) fn tidy(&self, wanted: impl Fn(&Mount) -> bool) -> bool {
        let mut left = false;
        for point in std::fs::read_dir(self.directory).into_iter().flatten().flatten().map(|entry| entry.path()) {
            let (owner, generation) = owner_of(&point);
            let mounted = self.mounts.iter().find(|mount| mount.point == point);
            let obsolete = match (self.keeper_of(&point), mounted) {
                (Some(keeper), _) => generation < keeper.report.generation,
                // Its keeper may only be about to connect.
                (None, Some(mount)) => owner == KERNEL || vitality(mount) == Some(Vitality::Dead),
                (None, None) => point
                    .symlink_metadata()
                    .and_then(|found| found.modified())
                    .is_ok_and(|made| made.elapsed().is_ok_and(|age| age > SWEEP)),
            };
            let removed = obsolete
                && !mounted.is_some_and(|mount| wanted(mount))
                && mount::detach(&point).and_then(|_| mount::remove_point(&point)).is_ok();
            left |= !removed;
        }
        left
    }
}
