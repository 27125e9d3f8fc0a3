//! Examines a pool's location: whether it works, what it can hold, and what lies there unclaimed.
//! Capacity includes the volumes that exist, so making or erasing one does not change the report.

use std::{cmp::Reverse, collections::BTreeSet, pin::pin, time::Duration};

use api::{
    Bytes, LocalVolume, Problem, VolumeId,
    local_volume::{Location, State},
    storage_node::{NodePool, PoolReport, reason},
};
use engine::{Error, Inventory};
use kube::ResourceExt;

use super::{Job, Volumes, report};
use crate::error::JobError;

/// Lets a burst of changes share one scan.
pub(super) const AFTER_A_CHANGE: Duration = Duration::from_millis(250);
/// Nothing tells us when another program fills the disk, or the disk fails. A scan calls no API.
const INTERVAL: Duration = Duration::from_secs(15);
/// While an orphan is being copied here.
const UNTIL_A_COPY_ENDS: Duration = Duration::from_secs(3);
const DEADLINE: Duration = Duration::from_secs(10);
/// A capacity that has moved by less than this part of the free space is not worth a write.
const DRIFT_DIVISOR: u64 = 100;

impl Volumes {
    pub(super) async fn scan(&self, location: Location) -> Result<(), JobError> {
        let Some(pool) = self.pools().into_iter().find(|pool| pool.location == location) else {
            self.scans.lock().remove(&location);
            return Ok(());
        };
        let mut examination = pin!(self.examine(&pool));
        let outcome = match tokio::time::timeout(DEADLINE, &mut examination).await {
            Ok(outcome) => outcome,
            Err(_) => {
                let cause = format!("{location} has not answered for {DEADLINE:?}");
                self.publish_failure(&pool, &Problem::new(reason::POOL_UNAVAILABLE, cause).with_cure("check its disk"));
                examination.await
            }
        };
        match outcome {
            Ok(report) => {
                let is_copying = report.orphans.iter().any(|orphan| orphan.incomplete);
                self.publish(&pool, report);
                self.queue.add_within(Job::Scan(location), if is_copying { UNTIL_A_COPY_ENDS } else { INTERVAL });
                Ok(())
            }
            Err(error) => {
                self.publish_failure(&pool, &error.to_problem());
                self.recheck_volumes(&location, |_, _| false);
                self.recheck_snapshots(&location, |_| false);
                self.queue.add_within(Job::Scan(location), INTERVAL);
                Err(error.into())
            }
        }
    }

    async fn examine(&self, pool: &NodePool) -> Result<PoolReport, Error> {
        let before = self.by_location.get(&pool.location);
        let snapshots_before = self.snapshots_by_location.get(&pool.location);
        let has_volumes =
            before.iter().any(|volume| volume.spec.state != State::Provisioning) || !snapshots_before.is_empty();
        let settings = pool.clone();
        let mut inventory = self.on_disk(move |engine| engine.scan(&settings, has_volumes)).await?;
        // A volume that came or went during the scan is no orphan.
        let after = self.by_location.get(&pool.location);
        let snapshots = [snapshots_before, self.snapshots_by_location.get(&pool.location)].concat();
        let snapshot_names = BTreeSet::from_iter(snapshots.iter().map(|snapshot| snapshot.name_any()));
        let snapshot_size = inventory
            .volumes
            .iter()
            .filter(|(id, _)| snapshot_names.contains(id.as_str()))
            .map(|(_, room)| *room)
            .sum();
        let claimed =
            BTreeSet::from_iter(before.iter().chain(&after).map(|volume| volume.name_any()).chain(snapshot_names));
        self.recheck_snapshots(&pool.location, |id| inventory.volumes.contains_key(id));
        self.find_stray_copies(&pool.location).await?;
        let is_newly_closed =
            inventory.problem.is_some() && self.scans.lock().current(pool).is_none_or(|last| last.problem.is_none());
        self.recheck_volumes(&pool.location, |id, volume| {
            !is_newly_closed && inventory.volumes.get(id).is_some_and(|size| *size >= volume.size())
        });
        inventory.capacity = inventory.capacity - uncounted(&inventory, after.iter().map(|volume| &volume.0));
        for id in &inventory.erasing {
            if self.get(id.as_str()).is_none_or(|volume| volume.spec.state != State::Erase) {
                self.queue.add(Job::Wipe(id.clone(), pool.location.clone()));
            }
        }

        for id in inventory.volumes.keys().filter(|id| id.is_tracker()) {
            self.queue.add(Job::StrayCopy(id.clone(), pool.location.clone()));
        }
        for id in inventory.volumes.keys().filter(|id| id.is_for_backup() && !inventory.erasing.contains(id)) {
            self.queue.add(Job::BackupView(id.clone(), pool.location.clone()));
        }
        let is_accounted_for = |id: &VolumeId| id.is_tracker() || id.is_for_backup() || self.has_object(id);
        let orphans = find_orphans(&mut inventory, &claimed, is_accounted_for);
        let (problem, cure) = Problem::to_status(inventory.problem.as_ref());
        let trusted_capacity = self.scans.lock().trusted_capacity(pool);
        let mut report = PoolReport {
            capacity: steady_capacity(&inventory, trusted_capacity),
            unit: Some(inventory.unit),
            problem,
            cure,
            thin: inventory.thin,
            snapshot_size,
            orphan_count: orphans.len() as u32,
            orphan_size: orphans.iter().map(|(_, size)| *size).sum(),
            ..report::blank(pool)
        };
        let location = pool.location.clone();
        report.orphans = self.on_disk(move |engine| engine.identify(orphans, &location)).await?;
        for orphan in &mut report.orphans {
            orphan.access_modes = api::builtin::distinct_access_modes(std::mem::take(&mut orphan.access_modes));
        }
        Ok(report)
    }

    /// Queues each committed volume that is not Ready, or that the scan did not see whole.
    fn recheck_volumes(&self, location: &Location, looks_whole: impl Fn(&VolumeId, &LocalVolume) -> bool) {
        for volume in self.by_location.get(location) {
            if volume.spec.state == State::Committed
                && let Some(ready) = volume.current_ready()
                && let Ok(id) = volume.name_any().parse()
                && !(ready.is_true() && looks_whole(&id, &volume))
            {
                self.queue.add(Job::Reconcile(id));
            }
        }
    }

    /// Queues each snapshot that is Ready and was not seen. Any other is being tried again, or has failed for good.
    fn recheck_snapshots(&self, location: &Location, was_seen: impl Fn(&VolumeId) -> bool) {
        for snapshot in self.snapshots_by_location.get(location).iter().filter(|snapshot| snapshot.is_ready()) {
            if let Some(id) = snapshot.name_any().parse().ok().filter(|id| !was_seen(id)) {
                self.queue.add(Job::Snapshot(id));
            }
        }
    }

    async fn find_stray_copies(&self, location: &Location) -> host::Result<()> {
        for (id, found_in) in self.on_disk(|engine| engine.copies_under_way()).await? {
            if found_in == *location && !self.has_object(&id) && !id.is_for_backup() {
                self.queue.add(Job::StrayCopy(id, found_in));
            }
        }
        Ok(())
    }

    fn publish_failure(&self, pool: &NodePool, problem: &Problem) {
        let stored = self.node.get().and_then(|node| report::stored(&node, pool));
        self.publish(pool, report::failed(pool, stored, problem));
    }

    fn publish(&self, pool: &NodePool, report: PoolReport) {
        self.scans.lock().insert(pool, report);
        self.status.request_write();
    }
}

/// The volumes and then the snapshots that no object claims, largest first. One that is being wiped, or that an
/// object has under another path to this location, is no orphan. It only lowers the inventory's capacity.
fn find_orphans(
    inventory: &mut Inventory,
    claimed_here: &BTreeSet<String>,
    has_object: impl Fn(&VolumeId) -> bool,
) -> Vec<(VolumeId, Bytes)> {
    let mut orphans = Vec::new();
    for (id, size) in inventory.volumes.clone() {
        if claimed_here.contains(id.as_str()) {
            continue;
        }
        if inventory.erasing.contains(&id) || has_object(&id) {
            inventory.capacity = inventory.capacity - size;
            inventory.volumes.remove(&id);
        } else {
            orphans.push((id, size));
        }
    }
    orphans.sort_by_key(|(id, size)| (id.is_snapshot(), Reverse(*size)));
    orphans
}

/// The controller counts each volume at the size in its spec. This is what the volumes take beyond that, as after
/// etcd is restored to a time before they grew.
fn uncounted<'a>(inventory: &Inventory, volumes: impl Iterator<Item = &'a LocalVolume>) -> Bytes {
    let excess =
        |volume: &LocalVolume| Some(*inventory.volumes.get(&volume.name_any().parse().ok()?)? - volume.spec.size);
    volumes.filter_map(excess).sum()
}

fn steady_capacity(inventory: &Inventory, published: Option<Bytes>) -> Bytes {
    let tolerance = inventory.free_space().0 / DRIFT_DIVISOR;
    published.filter(|published| published.0.abs_diff(inventory.capacity.0) < tolerance).unwrap_or(inventory.capacity)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holding(volumes: &[(&str, u64)]) -> Inventory {
        Inventory {
            capacity: Bytes::mib(10_000),
            unit: Bytes::MIB,
            erasing: BTreeSet::new(),
            problem: None,
            thin: None,
            volumes: volumes.iter().map(|(id, mib)| (id.parse().unwrap(), Bytes::mib(*mib))).collect(),
        }
    }

    #[test]
    fn drift_is_ignored_while_there_is_free_space_and_reported_when_there_is_not() {
        let published = Some(Bytes::mib(10_020));
        assert_eq!(steady_capacity(&holding(&[("a", 1_000)]), published), Bytes::mib(10_020));
        assert_eq!(steady_capacity(&holding(&[("a", 9_000)]), published), Bytes::mib(10_000));
    }

    #[test]
    fn only_a_volume_that_nobody_claims_or_wipes_is_an_orphan() {
        let mut inventory = holding(&[("claimed", 1), ("a-small", 2), ("large", 4), ("wiped", 8), ("elsewhere", 16)]);
        inventory.erasing.insert("wiped".parse().unwrap());
        let orphans = find_orphans(&mut inventory, &["claimed".into()].into(), |id| id.as_str() == "elsewhere");
        assert_eq!(Vec::from_iter(orphans.iter().map(|(id, _)| id.as_str())), ["large", "a-small"]);
        assert_eq!(inventory.capacity, Bytes::mib(10_000 - 8 - 16));
    }
}
