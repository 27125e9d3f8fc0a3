//! Snapshots. One is stored as a volume is, in its volume's pool, with a record of its own. It is a copy, or a thin
//! snapshot, so it depends on nothing. [`Engine::erase`] erases it.

use std::time::Duration;

use values::{
    Bytes, Filesystem, Location, VolumeId,
    snapshot::{Method, Origin},
};

use crate::{
    CopyFailure, Engine, Error, Source,
    copy::{Note, Progress, Request},
    pool::Stored,
    records::{Record, SnapshotRecord},
    volumes::ensure_same_filesystem,
};

#[derive(Clone, Debug, PartialEq)]
pub struct SnapshotSpec {
    pub volume: Source,
    /// For its record.
    pub origin: Option<Origin>,
}

/// A snapshot, as far as it has come.
#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot {
    /// The id of its volume.
    pub volume: String,
    pub size: Bytes,
    pub filesystem: Filesystem,
    /// In microseconds since 1970, once no later write can reach it.
    pub instant: Option<i64>,
    pub state: SnapshotState,
    /// How its volume was held, and how long writers may have waited. Only the calls that take it tell.
    pub taking: Option<(Method, Duration)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SnapshotState {
    Copying { done: Bytes, total: Bytes },
    Whole { room: Bytes },
}

impl Snapshot {
    /// Fails with [`Error::Unfinished`] while it is being copied.
    pub fn ensure_whole(&self) -> Result<(), Error> {
        match self.state {
            SnapshotState::Whole { .. } => Ok(()),
            SnapshotState::Copying { done, total } => Err(Error::copying(done.0, total.0)),
        }
    }
}

impl Engine {
    /// Takes the next step towards a whole snapshot, or checks the one that is. Call it again until it is whole.
    /// With no `spec`, one that has not begun or whose view is lost is missing, and is not taken.
    pub fn snapshot(&self, id: &VolumeId, location: &Location, spec: Option<&SnapshotSpec>) -> Result<Snapshot, Error> {
        let _snapshot = self.volume_locks.lock(id)?;
        self.give_up_if_stalled(id, self.snapshot_locked(id, location, spec))
    }

    fn snapshot_locked(
        &self,
        id: &VolumeId,
        location: &Location,
        spec: Option<&SnapshotSpec>,
    ) -> Result<Snapshot, Error> {
        let pool = self.open_pool(location)?;
        let mut taking = None;
        if pool.find(id)?.is_none() {
            match self.advance_copy(id, &*pool, spec.map(|spec| request(id, spec)))? {
                None => return Err(CopyFailure::NoSnapshot(location.clone()).into()),
                Some(Progress::Underway(note)) => return under_way(&note),
                Some(Progress::Whole(target, note)) => {
                    taking = note.method.zip(Some(note.pause));
                    target.commit(note.record)?;
                }
            }
        }
        self.end_copy(id)?;
        let (_, stored) = self.existing(id, location)?;
        ensure_same_filesystem(&*pool, id, &stored)?;
        Ok(Snapshot { taking, ..whole(&stored)? })
    }

    /// The snapshot as it is, if it is whole or its instant is fixed.
    pub fn describe_snapshot(&self, id: &VolumeId, location: &Location) -> Result<Option<Snapshot>, Error> {
        // The note goes only after the commit, so it is read first.
        let note = self.notes.read(id)?.filter(Note::has_instant);
        match self.open_pool(location)?.find(id)? {
            Some(stored) => whole(&stored).map(Some),
            None => note.as_ref().map(under_way).transpose(),
        }
    }
}

fn request<'a>(id: &VolumeId, spec: &'a SnapshotSpec) -> Request<'a> {
    let source = &spec.volume;
    let snapshot =
        SnapshotRecord { time: 0, clean: false, checksum: None, origin: spec.origin.clone().map(Into::into) };
    let record = Record { snapshot: Some(snapshot), ..Record::new(id, &source.pool.name, 0, source.filesystem) };
    Request { source, settings: &source.pool, record }
}

fn describe(record: Option<&Record>, state: SnapshotState) -> Result<Snapshot, Error> {
    let describe = || {
        let record = record?;
        Some(Snapshot {
            volume: record.source.clone()?,
            size: Bytes(record.size),
            filesystem: record.filesystem()?,
            instant: Some(record.snapshot.as_ref()?.time),
            state,
            taking: None,
        })
    };
    // Without the record, nothing says whether a pod has written these bytes, which the kernel then must not mount.
    describe().ok_or(CopyFailure::NoRecord.into())
}

pub(crate) fn whole(stored: &Stored) -> Result<Snapshot, Error> {
    let snapshot = describe(stored.record.as_ref(), SnapshotState::Whole { room: stored.room })?;
    if stored.size < snapshot.size {
        return Err(Error::Truncated { size: snapshot.size, found: stored.size });
    }
    Ok(snapshot)
}

fn under_way(note: &Note) -> Result<Snapshot, Error> {
    let state = SnapshotState::Copying { done: Bytes(note.cursor.done), total: Bytes(note.total) };
    let snapshot = describe(Some(&note.record), state)?;
    let instant = snapshot.instant.filter(|_| note.has_instant());
    Ok(Snapshot { instant, taking: note.method.zip(Some(note.pause)), ..snapshot })
}
