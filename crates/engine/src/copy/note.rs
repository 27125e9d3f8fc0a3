//! A file in the engine's home for each copy that is under way. It is written before the view is made and removed
//! after the view is gone, and in between it says how far the target is durably filled.

use std::{collections::HashMap, sync::Arc, time::Duration};

use host::{block_map::BlockMap, dir::Dir};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use values::{Filesystem, Location, VolumeId, snapshot::Method};

use super::blocks::Cursor;
use crate::records::{self, Record};

/// Ends the name of a note whose view must not be read again.
const CLOSED: &str = ".closed";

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
