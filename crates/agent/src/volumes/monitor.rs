//! Looks at every mounted volume every few seconds: how full it is, and whether its filesystem and its disk work.
//! A look reads only what the kernel has in memory. One that hangs all the same is left behind, and reported.

use std::{
    collections::HashMap,
    ffi::OsStr,
    sync::Arc,
    time::{Duration, Instant},
};

use api::{
    Bytes, LocalVolume, Problem, VolumeId,
    local_volume::{Location, State, reason},
    names::{DRIVER, sha256},
    volume_usage::VolumeUsage,
};
use host::{
    block::{self, Activity, MountedDevice},
    filesystem::Usage,
    mountinfo::{self, Mount},
};
use kube::ResourceExt;

use super::{Job, Volumes};
use crate::{error::JobError, threads};

/// A stalled disk takes two looks to show, and must show within 30 s.
const INTERVAL: Duration = Duration::from_secs(10);
const DEADLINE: Duration = Duration::from_secs(5);

/// What the agent has learnt of one volume from its mounts. It is lost with the agent, and found again.
#[derive(Clone, Default)]
pub(super) struct Watched {
    /// What the last look at its mount found wrong.
    mounted: Option<Problem>,
    /// One of kubelet's mounts of it has gone.
    pub(super) vanished: Option<Problem>,
    /// Why the last attempt to mount it failed.
    pub(super) unmountable: Option<Problem>,
    pub(super) usage: Option<VolumeUsage>,
    /// It is staged without the layer that it would get now.
    pub(super) lacks_layer: bool,
    activity: Option<Activity>,
    /// When a look began that has not ended.
    looking_since: Option<Instant>,
}

impl Watched {
    pub(super) fn fault(&self) -> Option<Problem> {
        self.mounted.clone().or_else(|| self.vanished.clone()).or_else(|| self.unmountable.clone())
    }

    pub(super) fn note_unmounted(&mut self) {
        self.mounted = None;
        self.vanished = None;
        self.activity = None;
        self.lacks_layer = false;
    }
}

impl Volumes {
    pub(super) async fn monitor(self: Arc<Self>) -> Result<(), JobError> {
        self.queue.add_within(Job::Monitor, INTERVAL);
        self.find_transfer_dirs();
        self.watched.lock().retain(|id, _| self.get(id.as_str()).is_some());
        let round = threads::on_host(&self.config.host_root, &self, Self::look_at_each_volume);
        if let Ok(outcome) = tokio::time::timeout(DEADLINE, round).await {
            outcome??;
        }
        for (id, watched) in self.watched.lock().iter_mut() {
            if watched.looking_since.is_some_and(|since| since.elapsed() >= DEADLINE) && watched.mounted.is_none() {
                watched.mounted = Some(disk_fault("the volume's filesystem does not answer"));
                self.queue.add(Job::Reconcile(id.clone()));
            }
        }
        Ok(())
    }

    fn look_at_each_volume(&self) -> host::Result<()> {
        let volumes = self.cache.all();
        if volumes.is_empty() {
            return Ok(());
        }
        let started = Instant::now();
        let table = mountinfo::read()?;
        let mounts: HashMap<&OsStr, &Mount> = table.iter().map(|mount| (key_of(mount), mount)).collect();
        for volume in volumes.iter().filter(|volume| volume.spec.state == State::Committed) {
            // After a look that hung, the table is stale, and a later round has seen to the rest.
            if started.elapsed() > INTERVAL {
                break;
            }
            let Ok(id) = volume.name_any().parse::<VolumeId>() else { continue };
            let keys = match &volume.spec.location {
                Location::HostPath(path) => vec![path.clone()],
                _ => Vec::from_iter([sha256(id.as_str())].into_iter().chain(volume.own_volume_name())),
            };
            match keys.iter().find_map(|key| mounts.get(OsStr::new(key))) {
                Some(mount) => self.look_at(&id, volume, mount),
                None => self.update(&id, |watched| {
                    watched.mounted = None;
                    watched.activity = None;
                    watched.lacks_layer = false;
                }),
            }
        }
        Ok(())
    }

    fn look_at(&self, id: &VolumeId, volume: &LocalVolume, mount: &Mount) {
        {
            let mut all = self.watched.lock();
            let since = &mut all.entry(id.clone()).or_default().looking_since;
            if since.is_some() {
                return;
            }
            *since = Some(Instant::now());
        }
        let found = MountedDevice::of(mount.clone()).ok();
        let activity = found.as_ref().and_then(|found| block::activity(found.device));
        // An error means that it has just been unmounted.
        let health = found.and_then(|found| engine::examine(id, &found).ok()).unwrap_or_default();
        let usage = health.usage.map(to_status);
        let is_news = usage.is_some_and(|usage| volume.usage().is_none_or(|stored| usage.differs_from(&stored)));
        // The check of such a volume finds its fault itself, and knows its cure.
        let is_inherited = matches!(volume.spec.location, Location::HostPath(_));
        if is_news || (is_inherited && health.fault.is_some() != volume.fault().is_some()) {
            self.queue.add(Job::Reconcile(id.clone()));
        }
        self.update(id, |watched| {
            let stall = is_stalled(watched.activity, activity)
                .then(|| disk_fault(&format!("the volume's disk has completed no request for {INTERVAL:?}")));
            watched.mounted = health.fault.filter(|_| !is_inherited).or(stall);
            watched.usage = usage.or(watched.usage);
            watched.activity = activity;
            watched.lacks_layer = health.lacks_layer;
            watched.looking_since = None;
        });
    }

    /// A change of the volume's fault or layer reaches its LocalVolume's conditions.
    pub(super) fn update(&self, id: &VolumeId, change: impl FnOnce(&mut Watched)) {
        let mut all = self.watched.lock();
        let watched = all.entry(id.clone()).or_default();
        let before = (watched.fault(), watched.lacks_layer);
        change(watched);
        if (watched.fault(), watched.lacks_layer) != before {
            self.queue.add(Job::Reconcile(id.clone()));
        }
    }
}

/// What in a mount's path may name a volume. A filesystem is staged under the hash of its id, by kubelet and
/// for an NFS server alike. A raw volume is staged under its name. An inherited one goes by its whole path.
fn key_of(mount: &Mount) -> &OsStr {
    let last_names: Vec<&str> = mount.point.iter().rev().take(3).filter_map(OsStr::to_str).collect();
    match last_names[..] {
        ["globalmount", key, DRIVER] | ["device", key, "staging"] => OsStr::new(key),
        _ => mount.point.as_os_str(),
    }
}

/// Whether a request that was under way at the last look is still not done, nor any other.
fn is_stalled(before: Option<Activity>, now: Option<Activity>) -> bool {
    before
        .zip(now)
        .is_some_and(|(before, now)| before.in_flight > 0 && now.in_flight > 0 && before.completed == now.completed)
}

fn disk_fault(cause: &str) -> Problem {
    Problem::new(reason::FAILED, cause).with_cure("run `dmesg` on the node, and bring back the disk that it names")
}

fn to_status(usage: Usage) -> VolumeUsage {
    VolumeUsage {
        used: Bytes(usage.bytes.used),
        free: Bytes(usage.bytes.available),
        used_inodes: usage.inodes.used,
        free_inodes: usage.inodes.available,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_is_stalled_only_if_a_request_has_waited_from_one_look_to_the_next() {
        let at = |completed, in_flight| Some(Activity { completed, in_flight });
        for (case, before, now, expected) in [
            ("idle", at(5, 0), at(5, 0), false),
            ("a request has just begun", at(5, 0), at(5, 1), false),
            ("busy", at(5, 8), at(6, 8), false),
            ("the first look", None, at(5, 1), false),
            ("stalled", at(5, 1), at(5, 3), true),
        ] {
            assert_eq!(is_stalled(before, now), expected, "{case}");
        }
    }
}
