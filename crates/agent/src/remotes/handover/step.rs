//! The rules of a handover: the next step, from one look at the old client. To *seal* a client is to make its
//! filesystem read-only, which the kernel refuses while a file is open for writing.

use std::time::Duration;

use api::fuse_client::Writes;
use host::open_files::Access;
use keeper::protocol::Uploads;

/// A client that always has a call under way cannot be paused, and one that is always written to has never
/// uploaded everything. After this long it is sealed all the same.
pub(super) const SEAL_AFTER: Duration = Duration::from_secs(10);
/// rclone uploads no file that is open, even for reading. After being sealed for this long, it is ended
/// although it has readers.
const LONGEST_SEAL: Duration = Duration::from_secs(15);
/// Readers that always have a call under way keep it from being paused for that, but only until this long.
const LAST_PAUSE: Duration = Duration::from_secs(17);
/// An unknown client's reading looks like uploading. Writers wait for that this long beyond its flush period.
const LONGEST_READING: Duration = Duration::from_secs(60);
/// Behind a front, calls wait for a large backlog. So a client gets this long to work it off while calls still pass.
const LONGEST_BACKLOG: Duration = Duration::from_secs(60);

/// The old client, at one look.
#[derive(Clone, Copy, Debug)]
pub(super) struct Old {
    pub(super) serving: bool,
    pub(super) paused: bool,
    pub(super) writes: Writes,
    pub(super) uploads: Uploads,
    /// The most that any process does with its files.
    pub(super) open: Option<Access>,
    /// It must end before the new client starts.
    pub(super) shares_cache: bool,
    pub(super) sealed_for: Option<Duration>,
    pub(super) flush_period: Duration,
    pub(super) upload_timeout: Duration,
    /// Whether the kernel can make callers wait while no client runs.
    pub(super) callers_can_wait: bool,
    /// Whether the new client has its caches elsewhere, and so would not find the unsent files.
    pub(super) has_other_cache: bool,
    /// For how long in all it has had no file open for writing.
    pub(super) idle_for: Duration,
    /// For how much of that time it also had little to upload.
    pub(super) ready_for: Duration,
    /// If the front will keep its files open for the new client: how long the handover has waited.
    pub(super) kept_open_after: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Step {
    WaitForFiles,
    WaitForUploads,
    Pause,
    /// Have the front hold all calls, and the client store its files. It then counts as paused.
    Flush,
    Resume,
    /// End it while it is paused. Callers wait for the new client.
    GiveWay,
    Seal,
    /// Let it stop in its own time.
    Dismiss,
    /// Let it serve its readers on, beside the new client.
    Relieve,
    /// End it although calls are under way.
    End,
}

pub(super) fn next(old: Old) -> Step {
    if let Some(waited) = old.kept_open_after {
        return next_behind_front(old, waited);
    }
    if old.paused && old.sealed_for.is_none_or(|sealed_for| sealed_for < LAST_PAUSE) {
        // A file may have been opened between our last look and the pause.
        let cannot_write = old.open.is_none() || old.sealed_for.is_some();
        return if cannot_write { Step::GiveWay } else { Step::Resume };
    }
    if !old.serving {
        return Step::GiveWay;
    }
    if let Some(sealed_for) = old.sealed_for {
        return next_while_sealed(old, sealed_for);
    }
    if old.open == Some(Access::Write) || (old.open.is_some() && old.shares_cache) {
        return Step::WaitForFiles;
    }
    if old.writes == Writes::Unknown || old.shares_cache {
        return Step::Seal;
    }
    let may_still_pause = old.ready_for < SEAL_AFTER;
    if old.uploads.files == 0 {
        let no_call_would_fail = old.open.is_none() && old.callers_can_wait;
        return if no_call_would_fail && may_still_pause { Step::Pause } else { Step::Seal };
    }
    let will_not_finish = old.uploads.stalled || old.idle_for >= old.upload_timeout;
    let can_be_taken_over = will_not_finish || (old.uploads.are_few() && !old.has_other_cache);
    if old.open.is_none() && can_be_taken_over && may_still_pause {
        Step::Pause
    } else if will_not_finish || (old.uploads.are_few() && !may_still_pause) {
        Step::Seal
    } else {
        Step::WaitForUploads
    }
}

fn next_behind_front(old: Old, waited: Duration) -> Step {
    let has_backlog = !old.uploads.are_few() && !old.uploads.stalled;
    if old.paused || !old.serving {
        Step::GiveWay
    } else if has_backlog && waited < LONGEST_BACKLOG {
        Step::WaitForUploads
    } else {
        Step::Flush
    }
}

/// Writes fail meanwhile, so each wait here has an end.
fn next_while_sealed(old: Old, sealed_for: Duration) -> Step {
    if old.shares_cache {
        return Step::Dismiss;
    }
    let has_uploaded = old.uploads.files == 0;
    if old.writes == Writes::Unknown {
        let limit = if old.open.is_some() { LONGEST_READING.min(old.upload_timeout) } else { old.upload_timeout };
        let wait = if has_uploaded { old.flush_period } else { old.flush_period + limit };
        return if sealed_for >= wait { Step::Relieve } else { Step::WaitForUploads };
    }
    if has_uploaded {
        Step::Relieve
    } else if sealed_for >= LAST_PAUSE {
        Step::End
    } else if old.uploads.stalled || sealed_for >= LONGEST_SEAL {
        Step::Pause
    } else {
        Step::WaitForUploads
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
        callers_can_wait: true,
        upload_timeout: Duration::from_secs(1800),
        has_other_cache: false,
        idle_for: Duration::ZERO,
        ready_for: Duration::ZERO,
        kept_open_after: None,
    };

    #[test]
    fn each_kind_of_client_is_handed_over_in_its_own_way() {
        let reading = Some(Access::Read);
        let writing = Some(Access::Write);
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
            (Old { callers_can_wait: false, ..S3FS }, Step::Seal),
            (Old { ready_for: SEAL_AFTER, ..S3FS }, Step::Seal),
            (Old { open: reading, sealed_for: sealed(0), ..S3FS }, Step::Relieve),
            (Old { serving: false, ..S3FS }, Step::GiveWay),
            (rclone(1, false), Step::Pause),
            (rclone(1 << 30, false), Step::WaitForUploads),
            (rclone(1 << 30, true), Step::Pause),
            (Old { open: reading, ..rclone(1, false) }, Step::WaitForUploads),
            (Old { open: reading, ..rclone(1, true) }, Step::Seal),
            (Old { open: reading, ready_for: SEAL_AFTER, ..rclone(1, false) }, Step::Seal),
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
            (Old { open: writing, kept_open_after: sealed(0), ..S3FS }, Step::Flush),
            (Old { open: writing, kept_open_after: sealed(0), paused: true, ..S3FS }, Step::GiveWay),
            (Old { kept_open_after: sealed(59), ..rclone(1 << 30, false) }, Step::WaitForUploads),
            (Old { kept_open_after: sealed(60), ..rclone(1 << 30, false) }, Step::Flush),
            (Old { kept_open_after: sealed(0), ..rclone(1 << 30, true) }, Step::Flush),
            (unknown, Step::Seal),
            (Old { sealed_for: sealed(9), ..unknown }, Step::WaitForUploads),
            (Old { sealed_for: sealed(10), ..unknown }, Step::Relieve),
            (Old { shares_cache: true, open: reading, ..unknown }, Step::WaitForFiles),
            (Old { shares_cache: true, sealed_for: sealed(0), ..unknown }, Step::Dismiss),
        ] {
            assert_eq!(next(old), step, "{old:?}");
        }
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn a_client_that_serves_is_replaced_only_when_it_cannot_write_and_loses_nothing(
            [paused, shares_cache, stalled, callers_can_wait] in any::<[bool; 4]>(),
            writes in prop::sample::select(vec![Writes::AtClose, Writes::Cached, Writes::Unknown]),
            open in prop::sample::select(vec![None, Some(Access::Read), Some(Access::Write)]),
            sealed_for in prop::option::of((0..20u64).prop_map(Duration::from_secs)),
            files in 0..3u32,
        ) {
            let uploads = Uploads { files, bytes: 0, stalled };
            match next(Old { paused, shares_cache, callers_can_wait, writes, open, sealed_for, uploads, ..S3FS }) {
                Step::GiveWay => prop_assert!(paused && (open.is_none() || sealed_for.is_some())),
                Step::Pause => prop_assert!((open.is_none() || sealed_for.is_some()) && writes != Writes::Unknown),
                Step::Relieve => prop_assert!(sealed_for.is_some() && files == 0 && !shares_cache),
                Step::Dismiss | Step::End => prop_assert!(sealed_for.is_some()),
                _ => {}
            }
        }
    }
}
