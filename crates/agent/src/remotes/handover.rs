//! Handing a filesystem over from one client to the next, as for new keys or a new helper. Two clients that
//! write one file each upload their own copy of it, so the new one serves only once the old one cannot write.
//!
//! Where no file is open, the old client is paused, checked and ended, and callers wait for the new one. Where
//! files are open for reading, its filesystem is made read-only, which the kernel refuses while one is open for
//! writing. It then serves those readers on.

use std::time::{Duration, Instant};

use api::{
    fuse_client::Writes,
    node_remotes::{HealedPod, Repair},
};
use host::{
    mountinfo::Mount,
    namespace,
    open_files::{self, Access},
};
use keeper::protocol::{Order, Role, Uploads};

use super::{read_only, unsent};
use crate::{Agent, keepers::Keeper};

/// A successor uploads these again from the start, after it has compared each with the backend.
const MOST_FILES_HANDED_OVER: u32 = 100;
const MOST_BYTES_HANDED_OVER: u64 = 64 << 20;
/// A client that always has a call under way cannot be paused. After this long we stop trying.
const PAUSE_PATIENCE: Duration = Duration::from_secs(10);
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
    /// Whether the kernel can make callers wait while no client runs.
    can_park: bool,
    /// For how long it has had no file open whenever we looked.
    unused_for: Duration,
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
}

fn plan(old: Old) -> Step {
    let Uploads { files, bytes, stalled } = old.uploads;
    if old.paused {
        return if old.open.is_none() { Step::GiveWay } else { Step::Resume };
    }
    if !old.serving {
        return Step::GiveWay;
    }
    if let Some(sealed_for) = old.sealed_for {
        let has_flushed = old.writes != Writes::Unknown || sealed_for >= old.flush_period;
        return match old.shares_cache {
            true => Step::Dismiss,
            false if has_flushed && files == 0 => Step::Relieve,
            false => Step::WaitForUploads,
        };
    }
    if old.open == Some(Access::Write) || (old.open.is_some() && old.shares_cache) {
        return Step::WaitForFiles;
    }
    if old.writes == Writes::Unknown || old.shares_cache {
        return Step::Seal;
    }
    if files == 0 {
        let no_call_would_fail = old.open.is_none() && old.can_park && old.unused_for < PAUSE_PATIENCE;
        return if no_call_would_fail { Step::Pause } else { Step::Seal };
    }
    // rclone never uploads a file that is written to all the time, so its cache goes to the successor.
    let is_little = files <= MOST_FILES_HANDED_OVER && bytes <= MOST_BYTES_HANDED_OVER;
    match old.open {
        None if is_little || stalled => Step::Pause,
        Some(_) if stalled => Step::WaitForFiles,
        _ => Step::WaitForUploads,
    }
}

/// What the agent remembers of a handover that is under way. Without it, the handover begins again.
#[derive(Clone)]
pub(super) struct Handover {
    since: Instant,
    last_used: Instant,
    sealed: Option<Instant>,
    waits_for: Option<String>,
}

impl Handover {
    pub(super) fn is_sealed(&self) -> bool {
        self.sealed.is_some()
    }

    /// What the new client waits for, once that is worth telling.
    pub(super) fn obstacle(&self) -> Option<String> {
        self.waits_for.clone().filter(|_| self.since.elapsed() >= WORTH_TELLING)
    }
}

/// One client's keepers and mounts, as its job has found them.
pub(super) struct Situation<'a> {
    pub(super) agent: &'a Agent,
    pub(super) keepers: &'a [Keeper],
    pub(super) mounts: &'a [Mount],
    pub(super) mount_of: &'a dyn Fn(&Keeper) -> Option<&'a Mount>,
    /// A client is alive whose keeper has not connected yet.
    pub(super) has_stranger: bool,
    /// The pods that have the filesystem mounted.
    pub(super) pods: &'a [HealedPod],
    /// No pod may write anyway.
    pub(super) is_read_only: bool,
    pub(super) flush_period: Duration,
}

impl Situation<'_> {
    /// Takes the next step. Returns the handover unless there is none, or it is over.
    pub(super) fn advance(&self, earlier: Option<Handover>) -> host::Result<Option<Handover>> {
        let with_role = |role: Role| self.keepers.iter().find(move |keeper| keeper.role == role);
        let Some(new) = with_role(Role::Standby).filter(|keeper| !keeper.report.retiring) else { return Ok(None) };
        let now = Instant::now();
        let mut handover = earlier.unwrap_or(Handover { since: now, last_used: now, sealed: None, waits_for: None });
        if self.has_stranger {
            return Ok(Some(handover));
        }
        let Some(old) = with_role(Role::Writer) else {
            self.agent.keepers.admit(new);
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

    fn take_step(&self, keeper: &Keeper, new: &Keeper, handover: &mut Handover) -> host::Result<()> {
        let mount = (self.mount_of)(keeper).filter(|_| keeper.report.serving);
        let user = mount.map(|mount| self.user_of(mount)).transpose()?.flatten();
        if user.is_some() {
            handover.last_used = Instant::now();
        }
        let mut old = Old {
            serving: keeper.report.serving,
            paused: keeper.report.paused,
            writes: keeper.report.writes,
            uploads: keeper.report.uploads,
            open: user.as_ref().map(|(access, _)| *access),
            shares_cache: keeper.report.shares_cache || new.report.shares_cache,
            sealed_for: handover.sealed.map(|since| since.elapsed()),
            flush_period: self.flush_period,
            can_park: self.agent.machine.callers_wait,
            unused_for: handover.last_used.elapsed(),
        };
        if let (Step::Seal, Some(mount)) = (plan(old), mount) {
            if read_only::enforce(mount, true).is_err() {
                handover.waits_for.get_or_insert_with(|| "a file is open for writing".into());
                return Ok(());
            }
            // The keeper's last look at the cache may be older than the last write.
            if old.writes == Writes::Cached && !unsent::is_clean(keeper, self.mounts) {
                return read_only::enforce_anew(mount, self.is_read_only);
            }
            handover.sealed = Some(Instant::now());
            old.sealed_for = Some(Duration::ZERO);
        }
        match plan(old) {
            Step::WaitForFiles => handover.waits_for = user.map(|(_, why)| why),
            Step::WaitForUploads => {
                handover.waits_for = Some("the old client is uploading what it has cached".into());
            }
            Step::Pause => keeper.order(Order::Pause),
            Step::Resume => keeper.order(Order::Resume),
            Step::GiveWay if old.serving || keeper.report.problem.is_none() => keeper.order(Order::GiveWay),
            // One that fails to start has no callers to keep waiting.
            Step::GiveWay | Step::Dismiss => self.agent.keepers.dismiss(keeper),
            Step::Relieve => {
                self.agent.keepers.relieve(keeper);
                self.agent.keepers.admit(new);
            }
            Step::Seal => {}
        }
        Ok(())
    }

    /// Who does the most with the old client's files, and that in words.
    fn user_of(&self, mount: &Mount) -> host::Result<Option<(Access, String)>> {
        if let Some(pod) = self.pods.iter().find(|pod| pod.repair == Repair::Off) {
            let access = if self.is_read_only { Access::Read } else { Access::Write };
            let why = format!("pod {}/{} cannot be moved to it, because its repair is Off", pod.namespace, pod.name);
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
        unused_for: Duration::ZERO,
    };

    #[test]
    fn each_kind_of_client_is_handed_over_in_its_own_way() {
        let (reading, writing) = (Some(Access::Read), Some(Access::Write));
        let rclone =
            |bytes, stalled| Old { writes: Writes::Cached, uploads: Uploads { files: 1, bytes, stalled }, ..S3FS };
        let unknown = Old { writes: Writes::Unknown, ..S3FS };
        let sealed = |seconds| Some(Duration::from_secs(seconds));
        for (old, step) in [
            (S3FS, Step::Pause),
            (Old { paused: true, ..S3FS }, Step::GiveWay),
            (Old { paused: true, open: reading, ..S3FS }, Step::Resume),
            (Old { open: writing, ..S3FS }, Step::WaitForFiles),
            (Old { open: reading, ..S3FS }, Step::Seal),
            (Old { can_park: false, ..S3FS }, Step::Seal),
            (Old { unused_for: PAUSE_PATIENCE, ..S3FS }, Step::Seal),
            (Old { open: reading, sealed_for: sealed(0), ..S3FS }, Step::Relieve),
            (Old { serving: false, ..S3FS }, Step::GiveWay),
            (rclone(1, false), Step::Pause),
            (rclone(1 << 30, false), Step::WaitForUploads),
            (rclone(1 << 30, true), Step::Pause),
            (Old { open: reading, ..rclone(1, false) }, Step::WaitForUploads),
            (Old { open: reading, ..rclone(1, true) }, Step::WaitForFiles),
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
                Step::GiveWay => prop_assert!(paused && open.is_none()),
                Step::Pause => prop_assert!(open.is_none() && writes != Writes::Unknown),
                Step::Relieve => prop_assert!(sealed_for.is_some() && files == 0 && !shares_cache),
                Step::Dismiss => prop_assert!(sealed_for.is_some()),
                _ => {}
            }
        }
    }
}
