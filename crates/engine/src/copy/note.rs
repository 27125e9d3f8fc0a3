//! A file in the engine's home for each copy that is under way. It is written before the view is made and removed
//! after the view is gone, and in between it says how far the target is durably filled.

use std::{collections::HashMap, fs::File, sync::Arc, time::Duration};

use host::{block_map::BlockMap, dir::Dir};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use values::{Filesystem, Location, VolumeId, snapshot::Method};

use super::{Source, blocks::Cursor};
use crate::{
    pool::Stored,
    records::{self, Record},
};

/// Ends the name of a note whose view must not be read again.
pub(crate) const CLOSED: &str = ".closed";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Note {
    /// What the target is to be committed with.
    pub(crate) record: Record,
    pub(crate) location: Location,
    pub(crate) source: Original,
    /// `None` if the source is a snapshot, which needs no view.
    pub(crate) method: Option<Method>,
    /// The view shows its instant and the target is allocated, so the copy can go on from `cursor`.
    pub(crate) is_open: bool,
    /// When an idle volume's image last changed, in nanoseconds.
    pub(crate) stamp: Option<i128>,
    pub(crate) pause: Duration,
    pub(crate) cursor: Cursor,
    /// The bytes in the map.
    pub(crate) total: u64,
}

/// What is being copied.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Original {
    pub(crate) id: String,
    pub(crate) location: Location,
    pub(crate) size: u64,
    pub(crate) filesystem: Filesystem,
    pub(crate) sector_size: Option<u32>,
    /// Its filesystem says truly which blocks are in use.
    pub(crate) is_clean: bool,
    /// What a snapshot's record says that its blocks add up to.
    pub(crate) checksum: Option<String>,
}

impl Original {
    /// A pod that has had the device may have put anything on it, so a source counts as raw if anything says so.
    pub(crate) fn of(source: &Source, stored: &Stored) -> Self {
        let record = stored.record.as_ref();
        let snapshot = record.and_then(|record| record.snapshot.as_ref());
        let recorded = record.and_then(Record::filesystem).filter(|_| source.filesystem != Filesystem::Raw);
        Self {
            id: source.id.to_string(),
            location: source.pool.location.clone(),
            size: stored.size.0,
            filesystem: recorded.unwrap_or(source.filesystem),
            sector_size: record.and_then(|record| record.sector_size),
            is_clean: snapshot.is_some_and(|snapshot| snapshot.clean),
            checksum: snapshot.and_then(|snapshot| snapshot.checksum.clone()),
        }
    }

    pub(super) fn blocks_in_use(&self, view: &File) -> host::Result<BlockMap> {
        let mut map = BlockMap::whole(self.size);
        if self.is_clean {
            map.leave_out_free_space(view)?;
        }
        Ok(map)
    }

    /// More blocks do no harm, unless a checksum would then take in what a thick volume has in its free ones.
    pub(crate) fn blocks_of_snapshot(&self, storage: &File) -> host::Result<BlockMap> {
        let may_take_all = matches!(self.location, Location::Directory(_)) || self.checksum.is_none();
        self.blocks_in_use(storage)
            .or_else(|error| if may_take_all { Ok(BlockMap::whole(self.size)) } else { Err(error) })
    }

    /// True if it has none on record.
    pub(crate) fn has_checksum(&self, checksum: u64) -> bool {
        self.checksum.as_ref().is_none_or(|recorded| *recorded == format!("{checksum:016x}"))
    }
}

impl Note {
    /// Whether no later change of the source can reach the copy.
    pub(crate) fn has_instant(&self) -> bool {
        self.is_open && self.method != Some(Method::Idle)
    }
}

pub(crate) struct Notes {
    directory: Dir,
    /// Reading the map of a large filesystem takes longer than a slice.
    maps: Mutex<HashMap<VolumeId, Arc<BlockMap>>>,
}

impl Notes {
    pub(crate) fn new(directory: Dir) -> Self {
        Self { directory, maps: Mutex::default() }
    }

    /// A note that cannot be understood is a copy that cannot go on.
    pub(crate) fn read(&self, id: &VolumeId) -> host::Result<Option<Note>> {
        let read = |name: &str| self.directory.read(name).map(|text| serde_json::from_slice::<Note>(&text?).ok());
        match read(id.as_str())? {
            Some(note) => Ok(Some(note)),
            None => Ok(read(&format!("{id}{CLOSED}"))?.map(|note| Note { is_open: false, ..note })),
        }
    }

    pub(crate) fn all(&self) -> host::Result<Vec<(VolumeId, Note)>> {
        let mut notes = Vec::new();
        for id in
            self.directory.names()?.iter().filter_map(|name| name.trim_end_matches(CLOSED).parse::<VolumeId>().ok())
        {
            notes.extend(self.read(&id)?.map(|note| (id, note)));
        }
        Ok(notes)
    }

    /// The copies that read this volume or snapshot.
    pub(crate) fn reading(&self, source: &VolumeId) -> host::Result<Vec<VolumeId>> {
        Ok(self.all()?.into_iter().filter(|(_, note)| note.source.id == source.as_str()).map(|(id, _)| id).collect())
    }

    pub(crate) fn write(&self, id: &VolumeId, note: &Note) -> host::Result<()> {
        self.directory.replace(id.as_str(), &records::encode(note))?;
        self.directory.sync()
    }

    /// It needs no free space, because closing a view is how a full disk gets some back.
    pub(crate) fn mark_closed(&self, id: &VolumeId) -> host::Result<()> {
        let closed = format!("{id}{CLOSED}");
        self.directory.remove_file(&closed)?;
        self.directory.rename(id.as_str(), &closed)?;
        self.directory.sync()
    }

    pub(crate) fn remove(&self, id: &VolumeId) -> host::Result<()> {
        self.maps.lock().remove(id);
        self.directory.remove_file(&Dir::draft_of(id.as_str()))?;
        let was_closed = self.directory.remove_file(&format!("{id}{CLOSED}"))?;
        if self.directory.remove_file(id.as_str())? || was_closed {
            self.directory.sync()?;
        }
        Ok(())
    }

    pub(crate) fn map(&self, id: &VolumeId) -> Option<Arc<BlockMap>> {
        self.maps.lock().get(id).cloned()
    }

    pub(crate) fn keep_map(&self, id: &VolumeId, map: BlockMap) -> Arc<BlockMap> {
        let map = Arc::new(map);
        self.maps.lock().insert(id.clone(), map.clone());
        map
    }
}
