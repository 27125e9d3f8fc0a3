//! A file in the engine's home for each volume that a transfer or a restore fills. It is written before the volume is allocated,
//! and says how far that is durably filled.

use std::{
    io::{BufRead, Cursor as Bytes},
    time::{Duration, SystemTime},
};

use host::{block_map::BlockMap, dir::Dir};
use serde::{Deserialize, Serialize};
use values::{Location, VolumeId, transfer::TransferProgress};

use super::wire::Pass;
use crate::copy::Cursor;

/// A pass that is this short, or has sent this little, cannot be bettered.
const SHORT_PASS: Duration = Duration::from_secs(1);
const FEW_BYTES: u64 = 32 << 20;
/// Writers that keep ahead for so many passes always will.
const MOST_PASSES: u32 = 8;
/// Between two passes while the pods go on. A pass with no tracker reads all of the volume, so it rests for longer.
const REST: Duration = Duration::from_secs(10);
const REST_FOR_EACH_SECOND_OF_WORK: u32 = 4;

#[derive(Serialize, Deserialize)]
pub(crate) struct Note {
    pub(super) location: Location,
    /// The volume is allocated, and is zeroed or formatted if it needs that.
    pub(super) is_prepared: bool,
    pub(super) progress: TransferProgress,
    /// The present pass of blocks, or the last.
    pub(super) pass: Option<Pass>,
    /// `None` between two passes.
    pub(super) cursor: Option<Cursor>,
    /// The next pass must go over all of that pass's blocks again.
    pub(super) must_repeat: bool,
    /// These two are of that pass.
    pub(super) sent: u64,
    pub(super) took: Duration,
    previous_took: Duration,
    rests_until: SystemTime,
    /// What rsync said of the files that it could not copy in the last pass.
    pub(super) complaint: Option<String>,
    #[serde(skip)]
    pub(super) maps: Option<Maps>,
}

pub(super) struct Maps {
    pub(super) pass: BlockMap,
    /// What any pass has gone over. The volume has nothing of the source elsewhere.
    pub(super) ever: BlockMap,
    /// The blocks of the pass that the volume has anything but zeros in, as far as the pass has come.
    pub(super) filled: BlockMap,
}

impl Note {
    pub(super) fn new(location: &Location) -> Self {
        Self {
            location: location.clone(),
            is_prepared: false,
            progress: TransferProgress::default(),
            pass: None,
            cursor: None,
            must_repeat: false,
            sent: 0,
            took: Duration::ZERO,
            previous_took: Duration::ZERO,
            rests_until: SystemTime::UNIX_EPOCH,
            complaint: None,
            maps: None,
        }
    }

    pub(super) fn begin_pass(&mut self) {
        self.progress.pass += 1;
        self.progress.done = values::Bytes::ZERO;
        self.sent = 0;
        self.previous_took = std::mem::take(&mut self.took);
    }

    pub(super) fn end_pass(&mut self, now: SystemTime) {
        self.cursor = None;
        self.progress.caught_up |= self.has_caught_up();
        if self.progress.caught_up {
            let work = if self.progress.tracked { Duration::ZERO } else { self.took };
            self.rests_until = now + REST.max(work * REST_FOR_EACH_SECOND_OF_WORK);
        }
    }

    pub(super) fn abandon_pass(&mut self) {
        self.cursor = None;
        self.must_repeat = true;
    }

    /// How long the next pass should wait, unless it is the last.
    pub(super) fn rest(&self, now: SystemTime) -> Duration {
        self.rests_until.duration_since(now).unwrap_or_default()
    }

    /// The last pass has what was written during the one before, so that one should be short.
    fn has_caught_up(&self) -> bool {
        let TransferProgress { pass, tracked, .. } = self.progress;
        let is_short = if tracked { self.took <= SHORT_PASS } else { self.sent <= FEW_BYTES };
        let has_stopped_gaining = pass > 2 && self.took * 4 >= self.previous_took * 3;
        pass >= 2 && (is_short || has_stopped_gaining || pass >= MOST_PASSES)
    }
}

pub(crate) struct TransferNotes(pub(crate) Dir);

impl TransferNotes {
    /// A note that cannot be understood is a transfer that starts again.
    pub(super) fn read(&self, id: &VolumeId) -> host::Result<Option<Note>> {
        let parse = |text: Vec<u8>| {
            let mut rest = Bytes::new(text);
            let mut line = String::new();
            rest.read_line(&mut line).ok()?;
            let mut note: Note = serde_json::from_str(&line).ok()?;
            if let Some(Pass { source, .. }) = &note.pass {
                let mut read = || BlockMap::read(source.size, &mut rest).ok();
                note.maps = Some(Maps { pass: read()?, ever: read()?, filled: read()? });
            }
            Some(note)
        };
        Ok(self.0.read(id.as_str())?.and_then(parse))
    }

    pub(super) fn write(&self, id: &VolumeId, note: &Note) -> host::Result<()> {
        let mut text = serde_json::to_vec(note).expect("strings and numbers always encode");
        text.push(b'\n');
        if let Some(Maps { pass, ever, filled }) = &note.maps {
            text.extend([pass, ever, filled].into_iter().flat_map(BlockMap::to_bytes));
        }
        self.0.replace(id.as_str(), &text)?;
        self.0.sync()
    }

    /// The volume's next [`crate::Engine::resume`] prepares it again.
    pub(crate) fn reset(&self, id: &VolumeId, location: &Location) -> host::Result<()> {
        self.write(id, &Note::new(location))
    }

    pub(crate) fn has(&self, id: &VolumeId) -> host::Result<bool> {
        Ok(self.0.size_of(id.as_str())?.is_some())
    }

    /// Each volume with its location.
    pub(crate) fn all(&self) -> host::Result<Vec<(VolumeId, Location)>> {
        let mut found = Vec::new();
        for id in self.0.names()?.iter().filter_map(|name| name.parse::<VolumeId>().ok()) {
            found.extend(self.read(&id)?.map(|note| (id, note.location)));
        }
        Ok(found)
    }

    pub(crate) fn remove(&self, id: &VolumeId) -> host::Result<()> {
        self.0.remove_file(&Dir::draft_of(id.as_str()))?;
        if self.0.remove_file(id.as_str())? { self.0.sync() } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_move_has_caught_up_once_its_copy_is_checked_and_more_passes_would_gain_little() {
        // Whether it is tracked, each pass's seconds and mebibytes, and the pass after which it has caught up.
        let cases: [(_, &[_], _); 6] = [
            (true, &[(0, 1), (0, 0)], 2),
            (true, &[(100, 9000), (50, 0), (5, 100), (1, 10)], 4),
            (true, &[(100, 9000), (50, 900), (40, 900)], 3),
            (false, &[(100, 9000), (50, 10)], 2),
            (false, &[(100, 9000), (50, 900), (45, 500)], 3),
            (true, &[(512, 99), (256, 99), (128, 99), (64, 99), (32, 99), (16, 99), (8, 99), (4, 99)], 8),
        ];
        for (tracked, passes, wanted) in cases {
            let now = SystemTime::UNIX_EPOCH;
            let mut note = Note::new(&Location::directory("/p"));
            note.progress.tracked = tracked;
            for &(seconds, mib) in passes {
                note.begin_pass();
                (note.took, note.sent) = (Duration::from_secs(seconds), mib << 20);
                note.end_pass(now);
                assert_eq!(note.progress.caught_up, note.progress.pass == wanted, "{passes:?}");
                assert_eq!(note.rest(now).is_zero(), !note.progress.caught_up);
            }
        }
    }
}
