//! What a copy's failed steps mean for its next one. It is kept in memory, and losing it costs a few more attempts.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use values::{Bytes, VolumeId};

use super::Note;
use crate::{CopyFailure, Engine, Error};

/// A copy with a view is given up after so many failed steps in a row. The agent takes about three minutes for them.
pub const MOST_FAILURES: u32 = 15;
/// A copy whose instant is not published begins again when it loses its view, but is given up at this loss.
const MOST_LOSSES: u32 = 3;
/// The volume's user may have deleted files by then.
const ROOM_IS_TRUE_FOR: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct Setbacks {
    /// How many steps in a row have failed with the view open.
    failures: Mutex<HashMap<VolumeId, u32>>,
    /// How many views have been lost.
    losses: Mutex<HashMap<VolumeId, u32>>,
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
        self.losses.lock().remove(id);
        self.rooms.lock().remove(id);
    }
}

fn count_one_more(counts: &Mutex<HashMap<VolumeId, u32>>, id: &VolumeId) -> u32 {
    *counts.lock().entry(id.clone()).and_modify(|count| *count += 1).or_insert(1)
}

impl Engine {
    /// Passes on the outcome of a step towards `id`, whose lock the caller holds. A view slows its volume and holds
    /// up other copies, so a copy that has one is given up if its steps keep failing, whatever the cause. So is one
    /// that keeps losing its view.
    pub(crate) fn give_up_if_stalled<T>(&self, id: &VolumeId, outcome: Result<T, Error>) -> Result<T, Error> {
        let cause = match outcome {
            Err(Error::Copy(CopyFailure::ViewLost)) if count_one_more(&self.setbacks.losses, id) >= MOST_LOSSES => {
                self.end_copy(id)?;
                return Err(CopyFailure::ViewsLost(MOST_LOSSES).into());
            }
            Err(cause) if !matches!(cause, Error::Unfinished { .. }) && self.has_view(id) => cause,
            outcome => {
                self.setbacks.failures.lock().remove(id);
                return outcome;
            }
        };
        if count_one_more(&self.setbacks.failures, id) < MOST_FAILURES {
            return Err(cause);
        }
        // Without the view's own pool nothing can be freed, and the copy can go on when that is back.
        let Some(note) = self.notes.read(id)?.filter(|note| self.can_reach_source(note)) else {
            return Err(cause);
        };
        if let Err(error) = self.open_pool(&note.location).and_then(|pool| self.discard_copy(id, &*pool)) {
            tracing::warn!(copy = %id, error = %error.to_problem(), "a failed copy takes room until it is erased");
        }
        self.end_copy(id)?;
        // A view that was closed already may be that of a copy which is whole.
        Err(if note.is_open { CopyFailure::Stalled(Box::new(cause)).into() } else { cause })
    }

    /// An LVM pool opens even without its group, so this looks into the pool too.
    fn can_reach_source(&self, note: &Note) -> bool {
        let look = |source| self.open_pool(&note.source.location)?.find(&source);
        note.source.id.parse().is_ok_and(|source| look(source).is_ok())
    }
}
