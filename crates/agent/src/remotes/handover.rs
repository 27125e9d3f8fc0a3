//! Handing a filesystem over from one client to the next, as for new keys or a new helper. Two clients that
//! write one file each upload their own copy of it, so the new one serves only once the old one cannot write.
//!
//! Where no file is open, the old client is paused, checked and ended, and callers wait for the new one. Where
//! files are open for reading, its filesystem is made read-only, which the kernel refuses while one is open for
//! writing. It then serves those readers on.

use std::time::{Duration, Instant};

use api::{
    fuse_client::Writes,
    node_remotes::{HealedPod, RemoteClient, Repair},
    remote_filesystem::{DEFAULT_FLUSH_PERIOD, DEFAULT_UPLOAD_TIMEOUT},
};
use host::{
    DeviceNumber,
    mountinfo::Mount,
    namespace,
    open_files::{self, Access},
};
use keeper::protocol::{Order, Role, Uploads};

use super::{generations::Generations, read_only, unsent};
use crate::{Agent, keepers::Keeper};

/// A successor uploads these again from the start, after it has compared each with the backend.
const MOST_FILES_HANDED_OVER: u32 = 100;
const MOST_BYTES_HANDED_OVER: u64 = 64 << 20;
/// A client that always has a call under way cannot be paused, and one that is always written to never has all
/// uploaded. After this long it is made read-only all the same.
const PATIENCE: Duration = Duration::from_secs(10);
/// rclone uploads no file that is open, even for reading. After this long of being read-only it is ended under its readers.
const LONGEST_SEAL: Duration = Duration::from_secs(15);
/// Readers that always have a call under way keep it from being paused for that, but only until this long.
const LAST_PAUSE: Duration = Duration::from_secs(17);
/// An unknown client's reading looks like uploading. This is how long beyond its flush period writers wait for that.
const LONGEST_READING: Duration = Duration::from_secs(60);
/// A shorter wait is not worth a status.
const WORTH_TELLING: Duration = Duration::from_secs(2);

/// The old client, at one look.
#[derive(Clone, Copy, Debug, Default)]
struct Old {
    serving: bool,
    paused: bool,
    writes: Writes,
    uploads: Uploads,
    /// The most that any process does with its files.
    open: Option<Access>,
    /// It must end before the new one starts.
    shares_cache: bool,
    /// For how long we have had its filesystem read-only.
    sealed_for: Option<Duration>,
    flush_period: Duration,
    upload_timeout: Duration,
    /// Whether the kernel can make callers wait while no client runs.
    can_park: bool,
    /// Whether the new client has its caches elsewhere, and so would not find the unsent files.
    has_other_cache: bool,
    /// For how long in all it has had no file open for writing, and for how much of that it had little to upload.
    idle_for: Duration,
    ready_for: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    WaitForFiles,
    WaitForUploads,
    Pause,
    Resume,
    GiveWay,
    /// Make its filesystem read-only.
    Seal,
    /// Let it stop in its own time.
    Dismiss,
    Relieve,
    /// End it under its calls.
    End,
}

/// Whether a new client can take these over without keeping its callers waiting.
pub(super) fn are_few(uploads: Uploads) -> bool {
    uploads.files <= MOST_FILES_HANDED_OVER && uploads.bytes <= MOST_BYTES_HANDED_OVER
}

fn plan(old: Old) -> Step {
    if old.paused && old.sealed_for.is_none_or(|sealed_for| sealed_for < LAST_PAUSE) {
        return if old.open.is_none() || old.sealed_for.is_some() { Step::GiveWay } else { Step::Resume };
    }
    if !old.serving {
        return Step::GiveWay;
    }
    if let Some(sealed_for) = old.sealed_for {
        return plan_sealed(old, sealed_for);
    }
    if old.open == Some(Access::Write) || (old.open.is_some() && old.shares_cache) {
        return Step::WaitForFiles;
    }
    if old.writes == Writes::Unknown || old.shares_cache {
        return Step::Seal;
    }
    let is_hopeless = old.uploads.stalled || old.idle_for >= old.upload_timeout;
    let is_patient = old.ready_for < PATIENCE;
    if old.uploads.files == 0 {
        let no_call_would_fail = old.open.is_none() && old.can_park && is_patient;
        return if no_call_would_fail { Step::Pause } else { Step::Seal };
    }
    let can_be_taken_over = is_hopeless || (are_few(old.uploads) && !old.has_other_cache);
    match old.open {
        None if can_be_taken_over && is_patient => Step::Pause,
        _ if is_hopeless || (are_few(old.uploads) && !is_patient) => Step::Seal,
        _ => Step::WaitForUploads,
    }
}

/// Writes fail meanwhile, so each wait here has an end.
fn plan_sealed(old: Old, sealed_for: Duration) -> Step {
    let has_uploaded = old.uploads.files == 0;
    match old.writes {
        _ if old.shares_cache => Step::Dismiss,
        Writes::Unknown => {
            let limit = if old.open.is_some() { LONGEST_READING.min(old.upload_timeout) } else { old.upload_timeout };
            let wait = old.flush_period + if has_uploaded { Duration::ZERO } else { limit };
            if sealed_for >= wait { Step::Relieve } else { Step::WaitForUploads }
        }
        _ if has_uploaded => Step::Relieve,
        _ if sealed_for >= LAST_PAUSE => Step::End,
        _ if old.uploads.stalled || sealed_for >= LONGEST_SEAL => Step::Pause,
        _ => Step::WaitForUploads,
    }
}

/// What the agent remembers of a handover that is under way. Without it, the handover begins again.
#[derive(Clone)]
pub(super) struct Handover {
    since: Instant,
    last_look: Instant,
    idle_for: Duration,
    ready_for: Duration,
    /// The filesystem that we have made read-only, and when.
    sealed: Option<(DeviceNumber, Instant)>,
    waits_for: Option<String>,
}

impl Handover {
    fn new() -> Self {
        let (now, zero) = (Instant::now(), Duration::ZERO);
        Self { since: now, last_look: now, idle_for: zero, ready_for: zero, sealed: None, waits_for: None }
    }

    pub(super) fn has_sealed(&self, mount: &Mount) -> bool {
        self.sealed.is_some_and(|(device, _)| device == mount.device)
    }

    /// What the new client waits for, once that is worth telling.
    pub(super) fn obstacle(&self) -> Option<String> {
        self.waits_for.clone().filter(|_| self.since.elapsed() >= WORTH_TELLING)
    }
}

/// One client's keepers and mounts, as its job has found them.
pub(super) struct Situation<'a> {
    pub(super) agent: &'a Agent,
    pub(super) grant: Option<&'a RemoteClient>,
    pub(super) keepers: &'a [Keeper],
    /// Those of the RemoteFilesystem's other clients on the node.
    pub(super) siblings: &'a [Keeper],
    pub(super) mounts: &'a [Mount],
    pub(super) generations: &'a Generations<'a>,
    /// A client is alive whose keeper has not connected yet.
    pub(super) has_stranger: bool,
    /// The pods that have the filesystem mounted.
    pub(super) pods: &'a [HealedPod],
    /// No pod may write anyway.
    pub(super) is_read_only: bool,
}

impl Situation<'_> {
    /// Takes the next step. Returns the handover unless there is none, or it is over.
    pub(super) fn advance(&self, earlier: Option<Handover>) -> host::Result<Option<Handover>> {
        let with_role = |role: Role| self.keepers.iter().find(move |keeper| keeper.role == role);
        let Some(new) = with_role(Role::Standby).filter(|keeper| !keeper.report.retiring) else { return Ok(None) };
        let mut handover = earlier.unwrap_or_else(Handover::new);
        if self.has_stranger {
            return Ok(Some(handover));
        }
        let Some(old) = with_role(Role::Writer) else {
            if new.report.shares_cache && self.siblings.iter().any(|other| other.role == Role::Writer) {
                handover.waits_for = Some("another client is still running on its cache".into());
                return Ok(Some(handover));
            }
            self.admit(new);
            return Ok(None);
        };
        if old.is_dismissed() {
            handover.waits_for = Some("the old client is uploading what it has cached".into());
        } else if new.report.prepared {
            self.take_step(old, new, &mut handover)?;
        } else {
            // It may never start, and the old one is better than none.
            return Ok(None);
        }
        Ok(Some(handover))
    }

    fn admit(&self, new: &Keeper) {
        // A client of the protocol's first version runs on the cache directory itself.
        let alone = self.keepers.iter().chain(self.siblings).all(|keeper| keeper.report.version > 1);
        self.agent.keepers.admit(new, alone);
    }

    fn take_step(&self, keeper: &Keeper, new: &Keeper, handover: &mut Handover) -> host::Result<()> {
        let mount = self.generations.of(keeper).filter(|_| keeper.report.serving);
        let user = mount.map(|mount| self.user_of(mount)).transpose()?.flatten();
        let mut old = self.describe(keeper, new, user.as_ref().map(|(access, _)| *access), handover);
        // A client that has been started again has a new filesystem.
        let sealed = handover.sealed.filter(|_| mount.is_some_and(|mount| handover.has_sealed(mount)));
        old.sealed_for = sealed.map(|(_, since)| since.elapsed());
        // The keeper's last look at the cache may be older than the last write.
        let has_unseen_writes =
            |old: Old| old.writes == Writes::Cached && old.uploads.files == 0 && !unsent::is_clean(keeper, self.mounts);
        if let (Step::Seal, Some(mount)) = (plan(old), mount) {
            if read_only::enforce(mount, true).is_err() {
                handover.waits_for.get_or_insert_with(|| "a file is open for writing".into());
                return Ok(());
            }
            if has_unseen_writes(old) && old.ready_for < PATIENCE {
                return read_only::enforce_anew(mount, self.is_read_only);
            }
            handover.sealed = Some((mount.device, Instant::now()));
            old.sealed_for = Some(Duration::ZERO);
        }
        if old.sealed_for.is_some() && has_unseen_writes(old) {
            old.uploads.files = 1;
        }
        match plan(old) {
            Step::WaitForFiles => handover.waits_for = user.map(|(_, why)| why),
            Step::WaitForUploads => {
                handover.waits_for = Some("the old client is uploading what it has cached".into());
            }
            Step::Pause => keeper.order(Order::Pause),
            Step::End => keeper.order(Order::End),
            Step::Resume => keeper.order(Order::Resume),
            Step::GiveWay if old.serving || keeper.report.problem.is_none() => keeper.order(Order::GiveWay),
            // One that fails to start has no callers to keep waiting.
            Step::GiveWay | Step::Dismiss => self.agent.keepers.dismiss(keeper),
            Step::Relieve => {
                self.agent.keepers.relieve(keeper);
                self.admit(new);
            }
            Step::Seal => {}
        }
        Ok(())
    }

    /// The old client as it is now, apart from its seal. This also moves the handover's clocks on.
    fn describe(&self, keeper: &Keeper, new: &Keeper, open: Option<Access>, handover: &mut Handover) -> Old {
        let place = |keeper: &Keeper| keeper.report.cache.clone().map(|place| (place.device, place.directory));
        let has_rclones_own_cache = keeper.report.version == 1 && new.report.writes == Writes::Cached;
        let seconds = |given: Option<u32>, default: u32| Duration::from_secs(given.unwrap_or(default).into());
        let old = Old {
            serving: keeper.report.serving,
            paused: keeper.report.paused,
            writes: keeper.report.writes,
            uploads: keeper.report.uploads,
            open,
            shares_cache: keeper.report.shares_cache || new.report.shares_cache || has_rclones_own_cache,
            sealed_for: None,
            flush_period: seconds(self.grant.and_then(|grant| grant.flush_period_seconds), DEFAULT_FLUSH_PERIOD),
            upload_timeout: seconds(self.grant.and_then(|grant| grant.upload_timeout_seconds), DEFAULT_UPLOAD_TIMEOUT),
            can_park: self.agent.machine.callers_wait,
            has_other_cache: place(keeper) != place(new),
            idle_for: handover.idle_for,
            ready_for: handover.ready_for,
        };
        let passed = std::mem::replace(&mut handover.last_look, Instant::now()).elapsed();
        if open != Some(Access::Write) {
            handover.idle_for += passed;
            handover.ready_for += if are_few(old.uploads) { passed } else { Duration::ZERO };
        }
        old
    }

    /// Who does the most with the old client's files, and that in words.
    pub(super) fn user_of(&self, mount: &Mount) -> host::Result<Option<(Access, String)>> {
        if let Some(pod) = self.pods.iter().find(|pod| pod.repair == Repair::Off) {
            let access = if self.is_read_only { Access::Read } else { Access::Write };
            let why =
                format!("pod {}/{} cannot be moved to a new mount, because its repair is Off", pod.namespace, pod.name);
            return Ok(Some((access, why)));
        }
        let Some((process, access)) = open_files::busiest(mount.device)? else { return Ok(None) };
        let namespaces = namespace::others()?;
        let container = namespaces.iter().find(|found| found.has(process)).and_then(|found| found.container());
        let pod = container.and_then(|(uid, _)| self.pods.iter().find(|pod| pod.uid == uid));
        let who = pod.map_or("a process of the node".into(), |pod| format!("pod {}/{}", pod.namespace, pod.name));
        let how = if access == Access::Write { "open for writing" } else { "open" };
        Ok(Some((access, format!("{who} has a file {how}"))))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const S3FS: Old = Old {
        serving: true,
        paused: false,
        writes: Writes::AtClose,
        uploads: Uploads { files: 0, bytes: 0, stalled: false },
        open: None,
        shares_cache: false,
        sealed_for: None,
        flush_period: Duration::from_secs(10),
        can_park: true,
        upload_timeout: Duration::from_secs(1800),
        has_other_cache: false,
        idle_for: Duration::ZERO,
        ready_for: Duration::ZERO,
    };

    #[test]
    fn each_kind_of_client_is_handed_over_in_its_own_way() {
        let (reading, writing) = (Some(Access::Read), Some(Access::Write));
        let rclone =
            |bytes, stalled| Old { writes: Writes::Cached, uploads: Uploads { files: 1, bytes, stalled }, ..S3FS };
        let unknown = Old { writes: Writes::Unknown, ..S3FS };
        let busy = Old { writes: Writes::Unknown, ..rclone(0, false) };
        let sealed = |seconds| Some(Duration::from_secs(seconds));
        for (old, step) in [
            (S3FS, Step::Pause),
            (Old { paused: true, ..S3FS }, Step::GiveWay),
            (Old { paused: true, open: reading, ..S3FS }, Step::Resume),
            (Old { open: writing, ..S3FS }, Step::WaitForFiles),
            (Old { open: reading, ..S3FS }, Step::Seal),
            (Old { can_park: false, ..S3FS }, Step::Seal),
            (Old { ready_for: PATIENCE, ..S3FS }, Step::Seal),
            (Old { open: reading, sealed_for: sealed(0), ..S3FS }, Step::Relieve),
            (Old { serving: false, ..S3FS }, Step::GiveWay),
            (rclone(1, false), Step::Pause),
            (rclone(1 << 30, false), Step::WaitForUploads),
            (rclone(1 << 30, true), Step::Pause),
            (Old { open: reading, ..rclone(1, false) }, Step::WaitForUploads),
            (Old { open: reading, ..rclone(1, true) }, Step::Seal),
            (Old { open: reading, ready_for: PATIENCE, ..rclone(1, false) }, Step::Seal),
            (Old { open: reading, sealed_for: sealed(14), ..rclone(1, false) }, Step::WaitForUploads),
            (Old { open: reading, sealed_for: sealed(15), ..rclone(1, false) }, Step::Pause),
            (Old { open: reading, sealed_for: sealed(15), paused: true, ..rclone(1, false) }, Step::GiveWay),
            (Old { open: reading, sealed_for: sealed(17), ..rclone(1, true) }, Step::End),
            (Old { open: reading, sealed_for: sealed(17), paused: true, ..rclone(1, false) }, Step::End),
            (Old { has_other_cache: true, ..rclone(1, false) }, Step::WaitForUploads),
            (Old { idle_for: S3FS.upload_timeout, ..rclone(1 << 30, false) }, Step::Pause),
            (Old { open: reading, sealed_for: sealed(69), ..busy }, Step::WaitForUploads),
            (Old { open: reading, sealed_for: sealed(70), ..busy }, Step::Relieve),
            (Old { sealed_for: sealed(70), ..busy }, Step::WaitForUploads),
            (unknown, Step::Seal),
            (Old { sealed_for: sealed(9), ..unknown }, Step::WaitForUploads),
            (Old { sealed_for: sealed(10), ..unknown }, Step::Relieve),
            (Old { shares_cache: true, open: reading, ..unknown }, Step::WaitForFiles),
            (Old { shares_cache: true, sealed_for: sealed(0), ..unknown }, Step::Dismiss),
        ] {
            assert_eq!(plan(old), step, "{old:?}");
        }
    }

    proptest! {
        #![proptest_config(lab::seeded())]

        #[test]
        fn a_client_that_serves_is_replaced_only_when_it_cannot_write_and_loses_nothing(
            [paused, shares_cache, stalled, can_park] in any::<[bool; 4]>(),
            writes in prop::sample::select(vec![Writes::AtClose, Writes::Cached, Writes::Unknown]),
            open in prop::sample::select(vec![None, Some(Access::Read), Some(Access::Write)]),
            sealed_for in prop::option::of((0..20u64).prop_map(Duration::from_secs)),
            files in 0..3u32,
        ) {
            let uploads = Uploads { files, bytes: 0, stalled };
            match plan(Old { paused, shares_cache, can_park, writes, open, sealed_for, uploads, ..S3FS }) {
                Step::GiveWay => prop_assert!(paused && (open.is_none() || sealed_for.is_some())),
                Step::Pause => prop_assert!((open.is_none() || sealed_for.is_some()) && writes != Writes::Unknown),
                Step::Relieve => prop_assert!(sealed_for.is_some() && files == 0 && !shares_cache),
                Step::Dismiss | Step::End => prop_assert!(sealed_for.is_some()),
                _ => {}
            }
        }
    }
}
