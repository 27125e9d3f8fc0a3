//! The changes to one file that its backend may lack. It holds their sum and not their order, so it can be applied to
//! any state that the file has had since, and a page that is written again and again is held once.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    ops::Range,
    time::{Instant, SystemTime},
};

use rustix::fs::Mode;

use crate::client::User;

/// Small appends are joined up to this length.
const LONGEST_JOINED: usize = 64 << 10;
/// What the map and the allocator take for each extent.
const EXTENT_OVERHEAD: u64 = 64;

#[derive(Default)]
pub(crate) struct Journal {
    /// By offset. No two overlap.
    extents: BTreeMap<u64, Vec<u8>>,
    bytes: u64,
    /// The shortest length that the file has been cut to.
    pub(crate) cut: Option<u64>,
    /// Who made the file, and with which mode.
    pub(crate) creation: Option<(User, Mode)>,
    pub(crate) attributes: Attributes,
    /// When the first of the changes was made.
    pub(crate) began: Option<Instant>,
    /// The extents have been dropped, to stay within the limit.
    pub(crate) is_forgotten: bool,
    /// There has been a change since the client last had the file closed.
    pub(crate) is_open: bool,
}

#[derive(Default)]
pub(crate) struct Attributes {
    pub(crate) mode: Option<Mode>,
    pub(crate) uid: Option<u32>,
    pub(crate) gid: Option<u32>,
    pub(crate) modified: Option<SystemTime>,
    /// A program has set that time, and has not written since.
    pub(crate) is_time_set: bool,
    /// `None` for one that was removed.
    pub(crate) extended: BTreeMap<OsString, Option<Vec<u8>>>,
}

impl Journal {
    /// The memory that it takes.
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Whether none of the file's bytes come from the backend.
    pub(crate) fn is_whole(&self) -> bool {
        self.cut == Some(0)
    }

    pub(crate) fn extents(&self) -> impl Iterator<Item = (u64, &[u8])> {
        self.extents.iter().map(|(offset, bytes)| (*offset, &bytes[..]))
    }

    pub(crate) fn write(&mut self, mut offset: u64, mut data: &[u8]) {
        self.touch();
        while !data.is_empty() && !self.is_forgotten {
            let taken = self.write_start(offset, data);
            offset += taken as u64;
            data = &data[taken..];
        }
    }

    /// Writes as far as the next edge of an extent, and returns how far that is.
    fn write_start(&mut self, offset: u64, data: &[u8]) -> usize {
        let gap = self.extents.range(offset + 1..).next().map_or(u64::MAX, |(next, _)| next - offset);
        let data = &data[..gap.min(data.len() as u64) as usize];
        if let Some((start, extent)) = self.extents.range_mut(..=offset).next_back() {
            let position = (offset - start) as usize;
            if position < extent.len() {
                let length = data.len().min(extent.len() - position);
                extent[position..position + length].copy_from_slice(&data[..length]);
                return length;
            }
            if position == extent.len() && position + data.len() <= LONGEST_JOINED {
                self.bytes -= cost(extent);
                extent.extend_from_slice(data);
                self.bytes += cost(extent);
                return data.len();
            }
        }
        let extent = data.to_vec();
        self.bytes += cost(&extent);
        self.extents.insert(offset, extent);
        data.len()
    }

    /// For a file that is whole.
    pub(crate) fn read(&self, offset: u64, length: usize) -> Vec<u8> {
        let byte_at = |position: u64| {
            let (start, extent) = self.extents.range(..=position).next_back()?;
            extent.get((position - start) as usize).copied()
        };
        (offset..offset + length as u64).map(|position| byte_at(position).unwrap_or(0)).collect()
    }

    /// More zeros than `limit` are not remembered.
    pub(crate) fn zero(&mut self, range: Range<u64>, limit: u64) {
        let length = range.end.saturating_sub(range.start);
        if self.bytes + length > limit {
            self.touch();
            return self.forget();
        }
        self.write(range.start, &vec![0; length as usize]);
    }

    /// `before` is the length that the file had.
    pub(crate) fn resize(&mut self, before: u64, length: u64) {
        self.touch();
        self.cut = Some(self.cut.unwrap_or(before).min(before).min(length));
        self.bytes -= self.extents.split_off(&length).values().map(cost).sum::<u64>();
        if let Some((start, last)) = self.extents.iter_mut().next_back() {
            last.truncate((length - start) as usize);
        }
        self.is_forgotten &= length > 0;
    }

    pub(crate) fn forget(&mut self) {
        self.extents.clear();
        self.bytes = 0;
        self.is_forgotten = true;
    }

    fn touch(&mut self) {
        self.is_open = true;
        self.began.get_or_insert_with(Instant::now);
        self.attributes.modified = Some(SystemTime::now());
        self.attributes.is_time_set = false;
    }
}

fn cost(extent: &Vec<u8>) -> u64 {
    extent.capacity() as u64 + EXTENT_OVERHEAD
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn write(file: &mut Vec<u8>, offset: usize, data: &[u8]) {
        file.resize(file.len().max(offset + data.len()), 0);
        file[offset..offset + data.len()].copy_from_slice(data);
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn it_turns_any_earlier_state_into_the_last(
            steps in prop::collection::vec((any::<bool>(), 0..60usize, 1..20usize), 1..30),
        ) {
            let mut file = vec![255; 40];
            let mut states = vec![file.clone()];
            let mut journal = Journal::default();
            for (number, (is_write, offset, length)) in steps.into_iter().enumerate() {
                if is_write {
                    let data = vec![number as u8 + 1; length];
                    journal.write(offset as u64, &data);
                    write(&mut file, offset, &data);
                } else {
                    journal.resize(file.len() as u64, offset as u64);
                    file.resize(offset, 0);
                }
                states.push(file.clone());
            }
            prop_assert_eq!(journal.bytes(), journal.extents.values().map(cost).sum::<u64>());
            for mut state in states {
                state.truncate(journal.cut.map_or(usize::MAX, |cut| cut as usize));
                journal.extents().for_each(|(offset, data)| write(&mut state, offset as usize, data));
                state.resize(file.len(), 0);
                prop_assert_eq!(&state, &file);
            }
        }
    }

    #[test]
    fn a_file_that_is_emptied_is_remembered_again() {
        let mut journal = Journal::default();
        journal.forget();
        journal.write(0, b"lost");
        journal.resize(4, 1);
        assert!(journal.is_forgotten && journal.bytes() == 0);
        journal.resize(1, 0);
        assert!(!journal.is_forgotten && journal.is_whole());
    }
}
