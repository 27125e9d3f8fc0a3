//! The view that a backup reads. The engine only opens it and hands it on; a helper reads it, for as long as hours.
//! Where a pool has no view that lets the writers go on, it is a snapshot that is taken for this backup alone.

use std::{fs::File, os::fd::OwnedFd, time::SystemTime};

use host::{
    Context, block, dir::Dir, filesystem, loop_device::LoopDevice, mount::Detached, mount_options::MountOptions,
};
use serde::{Deserialize, Serialize};
use values::{Bytes, Filesystem, Location, VolumeId, snapshot::Method};

use crate::{
    CopyFailure, Engine, Error, SnapshotSpec, Source,
    copy::{CLOSED, Original},
    pool::Pool,
    records,
    stack::{Stack, kind_of},
    succession::ensure_open,
    view::{self, Held, Purpose},
    volumes::ensure_same_filesystem,
};

/// A frozen filesystem is whole on its disk, so there is nothing to replay, and the view is never written.
const ONLY_READING: [&str; 5] = ["ro", "norecovery", "nodev", "nosuid", "noexec"];

/// It is written before the view is made, and removed after the view is gone.
#[derive(Clone, Serialize, Deserialize)]
struct Note {
    source: Original,
    /// `None` for a snapshot, which has a record of its own.
    method: Option<Method>,
    /// In microseconds since 1970, once the view shows it.
    instant: Option<i64>,
}

pub(crate) struct BackupNotes(pub(crate) Dir);

impl BackupNotes {
    /// A view that is half closed can look sound, so its note has no instant.
    fn read(&self, id: &VolumeId) -> host::Result<Option<Note>> {
        let read = |name: &str| self.0.read(name).map(|text| serde_json::from_slice::<Note>(&text?).ok());
        match read(id.as_str())? {
            Some(note) => Ok(Some(note)),
            None => Ok(read(&format!("{id}{CLOSED}"))?.map(|note| Note { instant: None, ..note })),
        }
    }

    fn write(&self, id: &VolumeId, note: &Note) -> host::Result<()> {
        self.0.replace(id.as_str(), &records::encode(note))?;
        self.0.sync()
    }

    fn all(&self) -> host::Result<Vec<(VolumeId, Note)>> {
        let mut notes = Vec::new();
        for id in self.0.names()?.iter().filter_map(|name| name.trim_end_matches(CLOSED).parse::<VolumeId>().ok()) {
            notes.extend(self.read(&id)?.map(|note| (id, note)));
        }
        Ok(notes)
    }

    /// The method of each view that a backup has of this volume.
    pub(crate) fn methods_on(&self, volume: &VolumeId) -> host::Result<Vec<Method>> {
        let of_the_volume = self.all()?.into_iter().filter(|(_, note)| note.source.id == volume.as_str());
        Ok(of_the_volume.filter_map(|(_, note)| note.method).collect())
    }
}

#[derive(Debug)]
pub struct BackupView {
    /// In microseconds since 1970.
    pub instant: i64,
    pub size: Bytes,
    /// What its filesystem has in use, or else its size.
    pub used: Bytes,
    /// How many inodes its filesystem has in use.
    pub inodes: Option<u64>,
    pub filesystem: Filesystem,
    pub sector_size: u32,
    /// A read-only mount that is in no directory tree, or a read-only device with a raw volume's bytes.
    pub contents: OwnedFd,
}

impl Engine {
    /// The view of this id, which is opened unless it is open and sound. A snapshot is taken in slices, each of which
    /// ends with [`Error::Unfinished`].
    pub fn open_backup_view(&self, id: &VolumeId, source: &Source) -> Result<BackupView, Error> {
        let _view = self.backup_locks.lock(id)?;
        let location = &source.pool.location;
        let pool = self.open_pool(location)?;
        let note = match self.backups.read(id)? {
            Some(note) if note.method.is_none() || read_view(id, &*pool, &note)?.is_some() => note,
            _ => {
                self.close_backup_view_locked(id, location)?;
                self.begin_backup_view(id, &*pool, source).inspect_err(|_| {
                    if let Err(error) = self.close_backup_view_locked(id, location) {
                        tracing::warn!(view = %id, error = %error.to_problem(), "a failed view still takes room");
                    }
                })?
            }
        };
        let note = if note.method.is_none() { self.take_snapshot_for_backup(id, source, note)? } else { note };
        let storage = read_view(id, &*pool, &note)?.ok_or(CopyFailure::ViewLost)?;
        hand_on(&storage, &note)
    }

    fn begin_backup_view(&self, id: &VolumeId, pool: &dyn Pool, source: &Source) -> Result<Note, Error> {
        // Another copy may hold the lock for the whole of its pause.
        if self.is_being_read(&source.id) {
            return Err(Error::AwaitsCopy);
        }
        let _source = self.volume_locks.lock(&source.id)?;
        if self.is_being_read(&source.id) {
            return Err(Error::AwaitsCopy);
        }
        let (_, stored) = self.source_pool(source)?;
        ensure_same_filesystem(pool, &source.id, &stored)?;
        // Its claim may have newer data in another volume.
        ensure_open(stored.record.as_ref())?;
        self.thaw_if_left_frozen(&source.id)?;
        self.stop_tracking(pool, &source.id)?;
        let mut original = Original::of(source, &stored);
        let held = Held::new(&source.id, Stack::on(pool.attach(&source.id)?)?, original.filesystem)?;
        if original.filesystem != Filesystem::Raw && !held.is_sound {
            return Err(CopyFailure::Unsound(source.id.clone()).into());
        }
        original.size = held.size.0;
        original.sector_size = Some(block::sector_size(held.stack.top())?);
        let lasts = |method: &Method| !matches!(method, Method::Freeze | Method::Idle);
        let method = Some(pool.method(&held, source.max_pause)?).filter(lasts);
        let mut note = Note { source: original, method, instant: None };
        self.backups.write(id, &note)?;
        let Some(method) = method else { return Ok(note) };

        let room = view::admit_room(pool, &held, method, source, held.used)?;
        // Just before the instant, so that the backup has all that was written before its time.
        note.instant = Some(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64);
        if note.source.filesystem == Filesystem::Raw {
            block::flush(held.stack.top())?;
        }
        if !self.open_lasting_view(id, pool, &held, (method, Purpose::Copy), room, source)? {
            let too_long = CopyFailure::TooLong { used: held.used, limit: source.max_pause, restage_helps: false };
            return Err(too_long.into());
        }
        self.backups.write(id, &note)?;
        Ok(note)
    }

    fn take_snapshot_for_backup(&self, id: &VolumeId, source: &Source, mut note: Note) -> Result<Note, Error> {
        let location = &source.pool.location;
        let snapshot = self.snapshot(id, location, Some(&SnapshotSpec { volume: source.clone(), origin: None }))?;
        snapshot.ensure_whole()?;
        let record = self.existing(id, location)?.1.record.and_then(|record| record.snapshot);
        if snapshot.filesystem != Filesystem::Raw && !record.is_some_and(|record| record.clean) {
            return Err(CopyFailure::Unsound(source.id.clone()).into());
        }
        note.source.size = snapshot.size.0;
        note.instant = snapshot.instant;
        self.backups.write(id, &note)?;
        Ok(note)
    }

    /// The instant that the view shows, or `None` if it is lost. What has been read counts only if this is still the
    /// same afterwards.
    pub fn backup_instant(&self, id: &VolumeId) -> Result<Option<i64>, Error> {
        let _view = self.backup_locks.lock(id)?;
        let Some(note) = self.backups.read(id)? else { return Ok(None) };
        Ok(read_view(id, &*self.open_pool(&note.source.location)?, &note)?.and(note.instant))
    }

    /// Closes the view if it has been open and is lost, so that it gives its room back.
    pub fn close_backup_view_if_lost(&self, id: &VolumeId) -> Result<(), Error> {
        let _view = self.backup_locks.lock(id)?;
        let Some(note) = self.backups.read(id)?.filter(|note| note.method.is_some()) else { return Ok(()) };
        if read_view(id, &*self.open_pool(&note.source.location)?, &note)?.is_none() {
            self.close_backup_view_locked(id, &note.source.location)?;
        }
        Ok(())
    }

    /// Removes whatever there is of the view. It fails while a helper still has it.
    pub fn close_backup_view(&self, id: &VolumeId, location: &Location) -> Result<(), Error> {
        let _view = self.backup_locks.lock(id)?;
        self.close_backup_view_locked(id, location)
    }

    fn close_backup_view_locked(&self, id: &VolumeId, location: &Location) -> Result<(), Error> {
        assert!(id.is_for_backup(), "this erases whatever has the id");
        let notes = &self.backups.0;
        let closed = format!("{id}{CLOSED}");
        // Renaming needs no free space, because closing a view is how a full disk gets some back.
        if notes.size_of(id.as_str())?.is_some() {
            notes.remove_file(&closed)?;
            notes.rename(id.as_str(), &closed)?;
            notes.sync()?;
        }
        let viewed = self.backups.read(id)?.filter(|note| note.method.is_some());
        if let Some(source) = viewed.and_then(|note| note.source.id.parse().ok()) {
            let _source = self.volume_locks.lock(&source)?;
            let pool = self.open_pool(location)?;
            // This resumes a volume that an LVM command has left suspended when it was killed.
            let _ = pool.peek(&source);
            pool.close_view(id)?;
        } else {
            self.remove(id, location)?;
        }
        notes.remove_file(&Dir::draft_of(id.as_str()))?;
        if notes.remove_file(&closed)? {
            notes.sync()?;
        }
        Ok(())
    }

    /// The views that backups have, each with its location.
    pub fn backup_views(&self) -> host::Result<Vec<(VolumeId, Location)>> {
        Ok(self.backups.all()?.into_iter().map(|(id, note)| (id, note.source.location)).collect())
    }
}

fn read_view(id: &VolumeId, pool: &dyn Pool, note: &Note) -> Result<Option<File>, Error> {
    match (note.instant, note.method) {
        (None, _) => Ok(None),
        (_, Some(method)) => pool.read_view(id, method),
        (_, None) => pool.find(id)?.map(|_| pool.read_storage(id)).transpose(),
    }
}

/// The loop device refuses every write, and goes when the helper lets go of it.
fn hand_on(storage: &File, Note { source, instant, .. }: &Note) -> Result<BackupView, Error> {
    // The cache may have pages from before the instant.
    block::drop_cache(storage, 0).context(|| "open the view")?;
    let (instant, sector_size) = instant.zip(source.sector_size).ok_or(CopyFailure::ViewLost)?;
    let device = LoopDevice::attach_view(storage, sector_size)?;
    let size = Bytes(source.size);
    let (contents, used, inodes) = match kind_of(source.filesystem) {
        None => (block::open(device.number()?)?.into(), size, None),
        Some(kind) => {
            let mount = Detached::filesystem(&device.path(), kind, &MountOptions::parse(&ONLY_READING))?;
            let usage = filesystem::flush(&filesystem::open_root(&mount, device.number()?)?)?;
            (mount.into(), size - Bytes(usage.bytes.total - usage.bytes.used), Some(usage.inodes.used))
        }
    };
    Ok(BackupView { instant, size, used, inodes, filesystem: source.filesystem, sector_size, contents })
}
