//! What a copy's failed steps mean for its next one. It is kept in memory, and losing it costs a few more attempts.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use values::{Bytes, VolumeId};

use crate::{CopyFailure, Engine, Error};

/// A copy with a view is given up after so many failed steps in a row. The agent takes about three minutes for them.
pub const MOST_FAILURES: u32 = 15;
/// The volume's user may have deleted files by then.
const ROOM_IS_TRUE_FOR: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct Setbacks {
    /// How many steps in a row have failed with the view open.
    failures: Mutex<HashMap<VolumeId, u32>>,
    /// The room that a snapshot's blocks were found to need, and when.
    rooms: Mutex<HashMap<VolumeId, (Bytes, Instant)>>,
}

impl Setbacks {
    pub(super) fn note_room(&self, id: &VolumeId, room: Bytes) {
        self.rooms.lock().insert(id.clone(), (room, Instant::now()));
    }

    /// Zero if no recent attempt has got as far as the snapshot's blocks.
    pub(super) fn known_room(&self, id: &VolumeId) -> Bytes {
        let rooms = self.rooms.lock();
        rooms.get(id).filter(|(_, found)| found.elapsed() < ROOM_IS_TRUE_FOR).map_or(Bytes::ZERO, |(room, _)| *room)
    }

    pub(super) fn forget(&self, id: &VolumeId) {
        self.failures.lock().remove(id);
        self.rooms.lock().remove(id);
    }

    fn count_failure(&self, id: &VolumeId) -> u32 {
        let mut failures = self.failures.lock();
        let count = failures.entry(id.clone()).or_default();
        *count += 1;
        *count
    }
}

impl Engine {
    /// Passes on the outcome of a step towards `id`, whose lock the caller holds. A view slows its volume and holds
    /// up other copies, so a copy that has one is given up if its steps keep failing, whatever the cause.
    pub(crate) fn give_up_if_stalled<T>(&self, id: &VolumeId, outcome: Result<T, Error>) -> Result<T, Error> {
        let cause = match outcome {
            Err(cause) if !matches!(cause, Error::Unfinished { .. }) && self.has_view(id) => cause,
            outcome => {
                self.setbacks.failures.lock().remove(id);
                return outcome;
            }
        };
        if self.setbacks.count_failure(id) < MOST_FAILURES {
            return Err(cause);
        }
        // Without the view's own pool nothing can be freed, and the copy can go on when that is back.
        let Some(note) = self.notes.read(id)?.filter(|note| self.open_pool(&note.source.location).is_ok()) else {
            return Err(cause);
        };
        if let Err(error) = self.open_pool(&note.location).and_then(|pool| self.discard_copy(id, &*pool)) {
            tracing::warn!(copy = %id, error = %error.to_problem(), "a failed copy takes room until it is erased");
        }
        self.end_copy(id)?;
        // A view that was closed already may be that of a copy which is whole.
        Err(if note.is_open { CopyFailure::Stalled(Box::new(cause)).into() } else { cause })
    }
}
