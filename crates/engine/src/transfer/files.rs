//! An import: a new filesystem is filled with another driver's files, by rsync. It is committed only after a pass
//! that reads every file on both sides, from the disk on this one, has found nothing to change.

use std::time::{Instant, SystemTime};

use host::{
    filesystem::{self, Kind},
    hard_links,
    mount::{self, Detached},
    mount_options::MountOptions,
    rsync::{self, Outcome, Pull},
};
use values::{Bytes, NodePool, VolumeId, transfer::TransferProgress};

use super::{Intake, Received, note::Note};
use crate::{
    CopyFailure, Engine, Error, VolumeSpec,
    partial::Partial,
    pool::Allocation,
    records::Record,
    stack::{Stack, kind_of},
    volumes::new_record,
};

/// The first can find what changed under an old size and time, and the second confirms it.
const MOST_CHECKS: usize = 3;

impl Engine {
    /// Runs one pass, or with `is_last` all that are left. The other arguments are as for [`Engine::receive`].
    /// A pass is called off if `watch` returns false.
    pub fn import(
        &self,
        (id, creator): (&VolumeId, &str),
        spec: &VolumeSpec,
        settings: &NodePool,
        intake: &Intake,
        is_last: bool,
        watch: &(dyn Fn(TransferProgress) -> bool + Sync),
    ) -> Result<Received, Error> {
        let _volume = self.volume_locks.lock(id)?;
        let pool = self.open_pool(&spec.location)?;
        if self.is_filled_from(id, &*pool, &intake.source)? {
            return Ok(Received::Whole(None));
        }
        let kind = kind_of(spec.filesystem).ok_or(CopyFailure::OtherMode { is_raw: false })?;
        let (target, note) = self.resume(id, &*pool, spec, || {
            Partial::allocate_for_files(&*pool, id, spec.size, settings)?
                .fill(spec.filesystem, &spec.root, None)
                .map(drop)
        })?;
        let rest = note.rest(SystemTime::now());
        if !is_last && !rest.is_zero() {
            return Ok(Received::Underway(note.progress, rest));
        }
        // For a plainer message than rsync's.
        host::socket::connect(&intake.socket).map_err(CopyFailure::Disconnected)?;

        let mut import = Import { engine: self, target: &*target, kind, size: spec.size, intake, note, watch };
        let outcome = if is_last { import.finish() } else { import.catch_up() };
        let note = import.note;
        match outcome {
            Err(Error::Copy(failure)) if failure.is_final() => {
                return Err(self.start_again(id, &*pool, target, failure));
            }
            outcome => outcome?,
        }
        if !is_last {
            self.transfers.write(id, &note)?;
            return Ok(Received::Underway(note.progress, note.rest(SystemTime::now())));
        }
        self.end_copy(id)?;
        target.commit(Record { source: Some(intake.source.clone()), ..new_record(id, spec, spec.size, creator) })?;
        pool.keep_reserved(id);
        Ok(Received::Whole(Some(note.progress)))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    /// While the pods go on.
    CatchUp,
    /// Once they have stopped. rsync joins names that are one file, but never parts those that no longer are. So
    /// this pass begins with one name for each file.
    Last,
    /// It compares all contents.
    Check,
}

struct Import<'a> {
    engine: &'a Engine,
    target: &'a dyn Allocation,
    kind: Kind,
    size: Bytes,
    intake: &'a Intake,
    note: Note,
    watch: &'a (dyn Fn(TransferProgress) -> bool + Sync),
}

impl Import<'_> {
    /// A pass while the pods go on. A file that they replace can fail once, but not twice in the same way.
    fn catch_up(&mut self) -> Result<(), Error> {
        let complaint = match self.pass(Pass::CatchUp)? {
            Err(words) if self.note.complaint.as_ref() == Some(&words) => {
                return Err(CopyFailure::LeftOut(words).into());
            }
            outcome => outcome.err(),
        };
        let must_look_again = complaint.is_some() && self.note.complaint.is_none();
        self.note.complaint = complaint;
        if !must_look_again {
            self.note.end_pass(SystemTime::now());
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<(), Error> {
        self.pass(Pass::Last)?.map_err(CopyFailure::LeftOut)?;
        for _ in 0..MOST_CHECKS {
            if !self.pass(Pass::Check)?.map_err(CopyFailure::LeftOut)? {
                return Ok(());
            }
        }
        Err(CopyFailure::KeepsChanging.into())
    }

    /// Returns whether anything differed, or rsync's words on the files that it has left out. The filesystem is
    /// mounted for this pass alone, so nothing is read from the last one's cache.
    fn pass(&mut self, pass: Pass) -> Result<Result<bool, String>, Error> {
        let stack = Stack::on(self.target.attach()?)?;
        let device = stack.top();
        let options = MountOptions::parse(&["noatime", "nodev", "nosuid", "noexec"]);
        let mount = Detached::filesystem(&device.node()?, self.kind, &options)?;
        let root = filesystem::open_root(&mount, device)?;
        if pass == Pass::Last {
            hard_links::keep_one_name(&root)?;
        }
        let point = &self.engine.import_point;
        mount::make_point(point)?;
        let relay = &self.engine.own_program;
        let compares_contents = pass == Pass::Check;
        let bytes_per_second = self.intake.bytes_per_second.filter(|_| pass == Pass::CatchUp).map(|rate| rate.0);
        let pull = Pull { relay, socket: &self.intake.socket, point, compares_contents, bytes_per_second };

        let started = Instant::now();
        let note = &mut self.note;
        note.begin_pass();
        let before = note.progress;
        let watch = self.watch;
        let mut is_called_off = false;
        let outcome = pull.run(mount, |rsync::Progress { done, total, .. }| {
            note.sent = done;
            note.progress =
                TransferProgress { done: Bytes(done), total: Bytes(total), sent: before.sent + Bytes(done), ..before };
            is_called_off = !watch(note.progress);
            !is_called_off
        })?;
        note.took = started.elapsed();
        note.progress.total = note.progress.done;

        filesystem::flush(&root)?;
        drop(root);
        // An rsync that has outlived its agent has the filesystem too.
        let unmounted = stack.remove_once_unmounted();
        if is_called_off {
            return Err(Error::AwaitsCopy);
        }
        unmounted?;
        match outcome {
            Outcome::Done(progress) => Ok(Ok(progress.changes > 0)),
            Outcome::Vanished => Ok(Ok(true)),
            Outcome::Incomplete(words) => Ok(Err(words)),
            Outcome::NoSpace(words) => Err(CopyFailure::DoesNotFit { size: self.size, words }.into()),
            Outcome::Failed(words) => Err(CopyFailure::Disconnected(std::io::Error::other(words)).into()),
        }
    }
}
