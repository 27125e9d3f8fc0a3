//! Whether the file that a new client has under a name is still the one that a pod has open. A bucket has no inode
//! numbers, and its times can be copied or have whole seconds. So the bytes count too, by samples of what has been
//! read and written.

use std::{collections::VecDeque, ops::Range};

use api::fuse_client::{Inodes, Storing, Traits};
use rustix::{fs::Statx, io::Result};
use xxhash_rust::xxh3::xxh3_64;

const SAMPLE_BYTES: usize = 4096;
/// Of a client that may store any part of a file at any time: the first write, and the latest ones.
const RECENT_WRITES: usize = 16;
/// A file that is closed so often without being uploaded forgets its second oldest state.
const MOST_STATES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Version {
    pub(crate) inode: u64,
    pub(crate) size: u64,
    modified: (i64, u32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Sample {
    pub(crate) offset: u64,
    pub(crate) length: usize,
    hash: u64,
}

/// Something that the backend may have.
#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Missing,
    /// With bytes of it that we have overwritten since.
    Seen(Version, Option<Sample>),
    /// We have changed the file, and do not know which time it got.
    Changed {
        size: u64,
        written: Option<Sample>,
    },
}

pub(crate) struct Identity {
    traits: Traits,
    inode: u64,
    /// The length that pods see.
    pub(crate) size: u64,
    /// Oldest first.
    states: VecDeque<State>,
    /// Bytes that every state has.
    unchanged: Option<Sample>,
    last_written: Option<Sample>,
    recent: VecDeque<Sample>,
    largest: u64,
}

impl From<&Statx> for Version {
    fn from(found: &Statx) -> Self {
        Self { inode: found.stx_ino, size: found.stx_size, modified: (found.stx_mtime.tv_sec, found.stx_mtime.tv_nsec) }
    }
}

impl Version {
    pub(crate) fn with_size(self, size: u64) -> Self {
        Self { size, ..self }
    }
}

impl Sample {
    fn of(offset: u64, data: &[u8]) -> Option<Self> {
        let data = &data[..data.len().min(SAMPLE_BYTES)];
        (!data.is_empty()).then(|| Self { offset, length: data.len(), hash: xxh3_64(data) })
    }

    pub(crate) fn is_of(&self, data: &[u8]) -> bool {
        Self::of(self.offset, data) == Some(*self)
    }

    fn overlaps(&self, range: &Range<u64>) -> bool {
        self.offset < range.end && range.start < self.offset + self.length as u64
    }
}

impl Identity {
    pub(crate) fn new(traits: Traits, version: Version) -> Self {
        Self {
            traits,
            inode: version.inode,
            size: version.size,
            states: [State::Seen(version, None)].into(),
            unchanged: None,
            last_written: None,
            recent: VecDeque::new(),
            largest: version.size,
        }
    }

    /// Of a file that a bucket's client has just made, and may not have stored.
    pub(crate) fn of_new_file(traits: Traits, version: Version) -> Self {
        Self {
            states: [State::Missing, State::Changed { size: 0, written: None }].into(),
            ..Self::new(traits, version)
        }
    }

    pub(crate) fn may_be_missing(&self) -> bool {
        self.states.contains(&State::Missing)
    }

    /// Whether someone else has changed a file that we had not.
    pub(crate) fn differs_from(&self, version: Version) -> bool {
        let differs = |seen: &Version| (seen.size, seen.modified) != (version.size, version.modified);
        self.states.iter().all(|state| matches!(state, State::Seen(seen, _) if differs(seen)))
    }

    /// The backend has all of our changes, and shows this version.
    pub(crate) fn settle(&mut self, version: Version) {
        let unchanged = self.last_written.or(self.unchanged).filter(|_| !self.differs_from(version));
        *self = Self { unchanged, ..Self::new(self.traits, version) };
    }

    /// The same, but a version of another length is not ours: another node has been quicker.
    pub(crate) fn note_stored(&mut self, found: Option<Version>) {
        self.states.clear();
        self.expect_storing();
        if let Some(version) = found.filter(|found| found.size == self.size) {
            self.settle(version);
        }
    }

    /// Only for a file whose changes are all stored.
    pub(crate) fn note_read(&mut self, offset: u64, data: &[u8]) {
        self.unchanged = Sample::of(offset, data).or(self.unchanged);
    }

    /// Call it before these bytes are changed, because the client may die in the middle.
    pub(crate) fn expect_change(&mut self, range: Range<u64>) {
        if let Some(overwritten) = self.unchanged.take_if(|sample| sample.overlaps(&range))
            && let Some(State::Seen(_, sample)) = self.states.front_mut()
        {
            *sample = Some(overwritten);
        }
        self.last_written.take_if(|sample| sample.overlaps(&range));
        if self.traits.inodes != Inodes::Invented {
            self.states.clear();
            self.expect_storing();
        }
    }

    pub(crate) fn expect_write(&mut self, offset: u64, data: &[u8]) {
        let end = offset + data.len() as u64;
        self.expect_change(offset..end);
        if self.traits.storing == Storing::Unknown {
            self.largest = self.largest.max(end);
            self.recent.extend(Sample::of(offset, data));
            if self.recent.len() > RECENT_WRITES {
                self.recent.remove(1);
            }
        }
    }

    pub(crate) fn note_write(&mut self, offset: u64, data: &[u8]) {
        self.size = self.size.max(offset + data.len() as u64);
        self.last_written = Sample::of(offset, data);
        if self.traits.inodes != Inodes::Invented {
            self.expect_change(0..0);
        }
    }

    /// s3fs stores a file as it truncates it, with or without the writes before that.
    pub(crate) fn expect_resize(&mut self, size: u64) {
        self.expect_change(size..u64::MAX);
        self.largest = self.largest.max(size);
        self.expect_length(size);
    }

    pub(crate) fn expect_length(&mut self, size: u64) {
        self.add(State::Changed { size, written: None });
    }

    /// From now on the backend may get the file as it is at this moment.
    pub(crate) fn expect_storing(&mut self) {
        self.add(State::Changed { size: self.size, written: self.last_written });
    }

    /// The backend's file may get another time.
    pub(crate) fn expect_new_time(&mut self) {
        for state in &mut self.states {
            if let State::Seen(version, written) = *state {
                *state = State::Changed { size: version.size, written };
            }
        }
    }

    /// The file is renamed over another, which the backend keeps until this one is uploaded.
    pub(crate) fn expect_in_place_of(&mut self, other: &Self) {
        for state in &other.states {
            self.add(*state);
        }
    }

    fn add(&mut self, state: State) {
        if self.states.back() != Some(&state) {
            self.states.push_back(state);
        }
        if self.states.len() > MOST_STATES {
            self.states.remove(2);
        }
    }

    /// Whether the backend's file is a state of ours. `has` says whether that file has a sample's bytes.
    pub(crate) fn includes(
        &self,
        found: Option<Version>,
        mut has: impl FnMut(&Sample) -> Result<bool>,
    ) -> Result<bool> {
        let Some(found) = found else { return Ok(self.may_be_missing()) };
        match self.traits.inodes {
            Inodes::Unique => return Ok(found.inode == self.inode),
            Inodes::Reused if found.inode != self.inode => return Ok(false),
            Inodes::Reused | Inodes::Invented => {}
        }
        if !self.unchanged.as_ref().map_or(Ok(true), &mut has)? {
            return Ok(false);
        }
        // Other nodes append to a shared filesystem's files, and a write of ours may have been cut short.
        let may_have_grown = |size| self.traits.inodes == Inodes::Reused && found.size > size;
        for state in self.states.iter().rev() {
            let is_it = match state {
                State::Missing => false,
                State::Seen(seen, _) if may_have_grown(seen.size) => self.unchanged.is_some() || seen.size == 0,
                State::Seen(seen, sample) => {
                    (seen.size, seen.modified) == (found.size, found.modified)
                        && sample.as_ref().map_or(Ok(true), &mut has)?
                }
                State::Changed { size, written } => {
                    (found.size == *size || may_have_grown(*size)) && written.as_ref().map_or(Ok(true), &mut has)?
                }
            };
            if is_it {
                return Ok(true);
            }
        }
        for sample in self.recent.iter().rev().filter(|_| found.size <= self.largest) {
            if has(sample)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether the backend's file is our last state.
    pub(crate) fn is_last(&self, found: Option<Version>, has: impl FnOnce(&Sample) -> Result<bool>) -> Result<bool> {
        Ok(found.is_some_and(|found| found.size == self.size) && self.last_written.as_ref().map_or(Ok(true), has)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn version(inode: u64, content: &str, time: i64) -> Version {
        Version { inode, size: content.len() as u64, modified: (time, 0) }
    }

    /// A file with the inode 1 and the time 10, of which the first two bytes have been read.
    fn opened(program: &str) -> Identity {
        let mut identity = Identity::new(Traits::of(&[program.into()]), version(1, "abcd", 10));
        identity.note_read(0, b"ab");
        identity
    }

    fn append(identity: &mut Identity, data: &str) {
        let offset = identity.size;
        identity.expect_write(offset, data.as_bytes());
        identity.note_write(offset, data.as_bytes());
    }

    fn includes(identity: &Identity, inode: u64, content: &str, time: i64) -> bool {
        let has = |sample: &Sample| {
            let part = content.as_bytes().get(sample.offset as usize..sample.offset as usize + sample.length);
            Ok(part.is_some_and(|part| sample.is_of(part)))
        };
        identity.includes(Some(version(inode, content, time)), has).unwrap()
    }

    #[test]
    fn a_file_that_was_only_read_is_the_same_by_what_its_client_can_tell() {
        for (case, inode, content, time, [s3fs, bindfs, juicefs]) in [
            ("untouched", 1, "abcd", 10, [true, true, true]),
            ("another inode number", 2, "abcd", 10, [true, false, false]),
            ("the same length and time, with other bytes", 1, "xxcd", 10, [false, false, true]),
            ("written again", 1, "abxx", 11, [false, false, true]),
            ("appended to", 1, "abcdef", 11, [false, true, true]),
            ("a longer file with the same inode number", 1, "xxxxxx", 11, [false, false, true]),
        ] {
            let verdicts =
                ["s3fs", "bindfs", "juicefs"].map(|program| includes(&opened(program), inode, content, time));
            assert_eq!(verdicts, [s3fs, bindfs, juicefs], "{case}");
        }
        assert!(!opened("s3fs").includes(None, |_| Ok(true)).unwrap());
    }

    #[test]
    fn a_bucket_may_have_the_file_as_it_was_at_any_close_and_an_unknown_client_at_any_write() {
        for (content, time, expected) in [
            ("abcd", 10, [true, true]),
            ("abcd11", 20, [true, true]),
            ("abcd1122", 20, [false, true]),
            ("abcd112233", 20, [true, true]),
            ("abcdxx", 20, [false, false]),
            ("abcd112233xx", 20, [false, false]),
        ] {
            let verdicts = ["rclone", "other"].map(|program| {
                let mut identity = opened(program);
                append(&mut identity, "11");
                identity.expect_storing();
                append(&mut identity, "22");
                append(&mut identity, "33");
                identity.expect_storing();
                includes(&identity, 5, content, time)
            });
            assert_eq!(verdicts, expected, "{content}");
        }
    }

    #[test]
    fn once_a_file_is_stored_its_earlier_states_are_no_longer_ours() {
        let mut identity = opened("s3fs");
        append(&mut identity, "11");
        identity.expect_storing();
        identity.settle(version(1, "abcd11", 20));
        assert!(includes(&identity, 1, "abcd11", 20));
        assert!(!includes(&identity, 1, "abcd", 10) && !includes(&identity, 1, "abcdxx", 20));
    }
}
