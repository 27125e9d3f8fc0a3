//! A *tracker* is a view that is kept for what it tells of its volume: which blocks have been written since its
//! instant. It only saves a move time. So it is given up whenever it is in the way, and the next pass compares all.

use std::{
    fs::File,
    time::{Duration, SystemTime},
};

use host::{changes::Changes, dir::Dir};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use values::{Bytes, Location, VolumeId, snapshot::Method};

use crate::{
    Engine, Error, Source,
    copy::{CLOSED, stamp_of},
    pool::Pool,
    records,
    view::{self, Held, Purpose},
};

/// Longer than a tick of the clock that stamps files.
const TICK: Duration = Duration::from_millis(20);

/// It is written before the view is made, and removed after the view is gone.
#[derive(Clone, Serialize, Deserialize)]
struct Note {
    /// The volume that the move fills.
    target: String,
    source: String,
    location: Location,
    method: Method,
    /// When an idle volume's image last changed, in nanoseconds.
    stamp: Option<i128>,
}

pub(crate) struct Tracker {
    pub(crate) id: VolumeId,
    note: Note,
    /// A view that is half closed can look sound, and must not be read again.
    is_closing: bool,
}

pub(crate) struct Trackers {
    directory: Dir,
    /// Held while a note is written, so that any draft that is found without it is what a crash has left.
    writing: Mutex<()>,
}

impl Trackers {
    pub(crate) fn new(directory: Dir) -> Self {
        Self { directory, writing: Mutex::default() }
    }

    fn write(&self, id: &VolumeId, note: &Note) -> host::Result<()> {
        let _writing = self.writing.lock();
        self.directory.replace(id.as_str(), &records::encode(note))?;
        self.directory.sync()
    }

    fn remove_drafts(&self) -> host::Result<()> {
        let _writing = self.writing.lock();
        for draft in self.directory.names()?.iter().filter(|name| name.ends_with(&Dir::draft_of(""))) {
            self.directory.remove_file(draft)?;
        }
        Ok(())
    }

    fn all(&self) -> host::Result<Vec<Tracker>> {
        let mut found = Vec::new();
        for name in self.directory.names()? {
            let Ok(id) = name.trim_end_matches(CLOSED).parse() else { continue };
            let note = self.directory.read(&name)?.and_then(|text| serde_json::from_slice(&text).ok());
            found.extend(note.map(|note| Tracker { id, note, is_closing: name.ends_with(CLOSED) }));
        }
        Ok(found)
    }

    pub(crate) fn of(&self, source: &VolumeId) -> host::Result<Vec<Tracker>> {
        Ok(self.all()?.into_iter().filter(|tracker| tracker.note.source == source.as_str()).collect())
    }
}

impl Tracker {
    /// It tells only that nothing has written to its volume, and any mount may end it.
    pub(crate) fn is_idle(&self) -> bool {
        self.note.method == Method::Idle
    }

    /// Its volume as it was at its instant, or `None` if it is lost.
    pub(crate) fn view(&self, pool: &dyn Pool) -> Result<Option<File>, Error> {
        let Some(source) = self.note.source.parse().ok().filter(|_| !self.is_closing) else { return Ok(None) };
        match self.note.method {
            Method::Idle => Ok(Some(pool.read_storage(&source)?).filter(|image| stamp_of(image) == self.note.stamp)),
            method => pool.read_view(&self.id, method),
        }
    }

    /// `None` if it is lost.
    pub(crate) fn changes(&self, pool: &dyn Pool, source: &VolumeId, size: u64) -> Result<Option<Changes>, Error> {
        if self.view(pool)?.is_none() {
            return Ok(None);
        }
        let changes = match self.note.method {
            Method::Idle => Changes::none(size),
            method => pool.changes(&self.id, source, method, size)?,
        };
        Ok(self.view(pool)?.map(|_| changes))
    }
}

impl Engine {
    /// Starts to track the volume, whose lock the caller holds. `expected` is how much may change meanwhile.
    /// Returns `None` if its pool has no way to, or a copy has a view of it.
    pub(crate) fn open_tracker(
        &self,
        pool: &dyn Pool,
        held: &Held,
        source: &Source,
        target: &VolumeId,
        expected: Bytes,
    ) -> Result<Option<Tracker>, Error> {
        let method = match pool.method(held, source.max_pause) {
            Ok(Method::Freeze) | Err(Error::Copy(_)) => return Ok(None),
            _ if self.has_sole_view(&source.id) => return Ok(None),
            method => method?,
        };
        let room = view::admit_room(pool, held, method, source, expected)?;
        let stamp = if method == Method::Idle { stamp_of(&pool.read_storage(&source.id)?) } else { None };
        let id = VolumeId::for_tracker(&format!("{target} {:?}", SystemTime::now()));
        let location = source.pool.location.clone();
        let note = Note { target: target.to_string(), source: source.id.to_string(), location, method, stamp };
        self.trackers.write(&id, &note)?;
        let tracker = Tracker { id, note, is_closing: false };

        let opened = self.open_lasting_view(&tracker.id, pool, held, (method, Purpose::Tracking), room, source);
        if method == Method::Idle {
            std::thread::sleep(TICK);
        }
        match opened {
            Ok(true) => Ok(Some(tracker)),
            outcome => self.close_tracker(pool, &tracker).and(outcome).map(|_| None),
        }
    }

    /// The caller holds its volume's lock.
    pub(crate) fn close_tracker(&self, pool: &dyn Pool, tracker: &Tracker) -> Result<(), Error> {
        let notes = &self.trackers.directory;
        let closed = format!("{}{CLOSED}", tracker.id);
        if !tracker.is_closing {
            notes.rename(tracker.id.as_str(), &closed)?;
            notes.sync()?;
        }
        pool.close_view(&tracker.id)?;
        notes.remove_file(&closed)?;
        Ok(notes.sync()?)
    }

    /// Closes each tracker of a volume whose lock the caller holds.
    pub(crate) fn stop_tracking(&self, pool: &dyn Pool, source: &VolumeId) -> Result<(), Error> {
        self.trackers.of(source)?.iter().try_for_each(|tracker| self.close_tracker(pool, tracker))
    }

    /// Closes the trackers that are lost, and those of the moves that are not wanted. It takes the id of a move's
    /// new volume. Returns whether any tracker is left.
    pub fn tidy_trackers(&self, is_wanted: impl Fn(&str) -> bool) -> Result<bool, Error> {
        let tidy = |seen: &Tracker| {
            let Ok(source) = seen.note.source.parse() else { return Ok(()) };
            let _source = self.volume_locks.lock(&source)?;
            let pool = self.open_pool(&seen.note.location)?;
            match self.trackers.of(&source)?.iter().find(|tracker| tracker.id == seen.id) {
                Some(tracker) if !is_wanted(&tracker.note.target) || tracker.view(&*pool)?.is_none() => {
                    self.close_tracker(&*pool, tracker)
                }
                _ => Ok(()),
            }
        };
        // A pool that is away must not keep the others' trackers.
        let outcomes = Vec::from_iter(self.trackers.all()?.iter().map(tidy));
        outcomes.into_iter().collect::<Result<(), Error>>()?;
        self.trackers.remove_drafts()?;
        Ok(!self.trackers.all()?.is_empty())
    }

    /// Closes a tracker that a scan has found, if its note is lost.
    pub fn end_stray_tracker(&self, id: &VolumeId, location: &Location) -> Result<(), Error> {
        let has_note = |name: &str| self.trackers.directory.size_of(name).map(|size| size.is_some());
        if has_note(id.as_str())? || has_note(&format!("{id}{CLOSED}"))? {
            return Ok(());
        }
        self.open_pool(location)?.close_view(id)
    }
}
