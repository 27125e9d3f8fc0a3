//! Which blocks of a volume have been written since a view of it was opened. Each kind of view keeps that for its
//! own use. An answer may have too many blocks, and in any doubt there is none.

use std::{fs::File, io, ops::Range, os::fd::AsFd, time::Duration};

use parking_lot::Mutex;

use crate::{
    Context, DeviceNumber, Result, block,
    block_map::BlockMap,
    command::{self, GIVEN_FILE},
    device_mapper::Mapped,
    direct::Reader,
    sys::{self, Extent},
};

const SECTOR: u64 = 512;
/// thin_delta walks the mappings of two volumes.
const DEADLINE: Duration = Duration::from_secs(1800);

/// What a view tells of its volume.
pub struct Changes {
    pub written: BlockMap,
    /// Where neither has storage, so that both read as zeros. A write there leaves no trace once it is discarded.
    pub blank: BlockMap,
}

impl Changes {
    pub fn none(size: u64) -> Self {
        Self { written: BlockMap::empty(size), blank: BlockMap::empty(size) }
    }
}

fn unexpected(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

/// From the store of a persistent dm-snapshot, whose layout is that of drivers/md/dm-snap-persistent.c. A write reaches
/// the volume only after its chunk is listed there.
pub fn in_snapshot_store(store: &File, size: u64) -> Result<Changes> {
    /// The magic number, "valid" and the version. The size of a chunk follows, in sectors.
    const HEADER: &[u8] = b"SnAp\x01\0\0\0\x01\0\0\0";
    /// The chunk's number in the volume, and then in the store.
    const ENTRY: u64 = 16;
    let number = |bytes: &[u8]| bytes.iter().rev().fold(0, |sum, byte| sum << 8 | u64::from(*byte));
    let mut reader = Reader::new(store)?;
    let header = reader.read(0..16)?.strip_prefix(HEADER).map(|sectors| number(sectors) * SECTOR);
    let chunk = header.filter(|chunk| (4 << 10..=1 << 20).contains(chunk));
    let chunk = chunk.ok_or_else(|| unexpected("it has no valid header")).context(|| "read a snapshot's store")?;

    let mut changes = Changes::none(size);
    // Each list of entries is followed by the chunks that it names.
    let mut list = chunk;
    loop {
        for entry in reader.read(list..list + chunk)?.chunks(ENTRY as usize) {
            let (in_volume, in_store) = entry.split_at(8);
            if number(in_store) == 0 {
                return Ok(changes);
            }
            let start = number(in_volume).saturating_mul(chunk);
            changes.written.add(start..start.saturating_add(chunk));
        }
        list += (chunk / ENTRY + 1) * chunk;
    }
}

/// From the extents of an image and of its reflink. A block that has been written lies elsewhere on the disk.
pub fn since_reflink(image: &File, reflink: &File, size: u64) -> Result<Changes> {
    differing(extents_of(image), extents_of(reflink), size).context(|| "examine the image's extents")
}

fn extents_of(file: &File) -> impl Iterator<Item = io::Result<Extent>> {
    let mut batch = Vec::new().into_iter();
    let mut next = 0;
    std::iter::from_fn(move || {
        if batch.len() == 0 {
            match sys::list_extents(file.as_fd(), next) {
                Ok(found) => batch = found.into_iter(),
                Err(error) => return Some(Err(error)),
            }
        }
        let extent = batch.next()?;
        next = extent.logical + extent.length;
        Some(Ok(extent))
    })
}

/// What a file has at one offset.
#[derive(PartialEq)]
enum Place {
    Zeros,
    Disk(u64),
    Unknown,
}

/// Walks along a file's extents, which are in ascending order.
struct Walk<Extents> {
    extents: Extents,
    current: Option<Extent>,
}

impl<Extents: Iterator<Item = io::Result<Extent>>> Walk<Extents> {
    fn new(mut extents: Extents) -> io::Result<Self> {
        Ok(Self { current: extents.next().transpose()?, extents })
    }

    /// Also returns the offset up to which the file goes on like that.
    fn at(&mut self, offset: u64) -> io::Result<(Place, u64)> {
        // From linux/fiemap.h. Any flag but these three says that the address is not a plain one.
        const LAST: u32 = 0x1;
        const UNWRITTEN: u32 = 0x800;
        const SHARED: u32 = 0x2000;
        while self.current.is_some_and(|extent| extent.logical + extent.length <= offset) {
            self.current = self.extents.next().transpose()?;
        }
        let Some(extent) = self.current else { return Ok((Place::Zeros, u64::MAX)) };
        if offset < extent.logical {
            return Ok((Place::Zeros, extent.logical));
        }
        let place = match extent.flags & !(LAST | SHARED) {
            0 => Place::Disk(extent.physical + (offset - extent.logical)),
            UNWRITTEN => Place::Zeros,
            _ => Place::Unknown,
        };
        Ok((place, extent.logical + extent.length))
    }
}

fn differing(
    one: impl Iterator<Item = io::Result<Extent>>,
    other: impl Iterator<Item = io::Result<Extent>>,
    size: u64,
) -> io::Result<Changes> {
    let mut one = Walk::new(one)?;
    let mut other = Walk::new(other)?;
    let mut changes = Changes::none(size);
    let mut offset = 0;
    while offset < size {
        let (place, end) = one.at(offset)?;
        let (other_place, other_end) = other.at(offset)?;
        let end = end.min(other_end);
        if place != other_place || place == Place::Unknown {
            changes.written.add(offset..end);
        } else if place == Place::Zeros {
            changes.blank.add(offset..end);
        }
        offset = end;
    }
    Ok(changes)
}

/// From the metadata of the thin pool that has both the volume and its snapshot.
pub fn since_thin_snapshot(volume: DeviceNumber, snapshot: DeviceNumber, size: u64) -> Result<Changes> {
    /// A pool has one snapshot of its metadata at a time.
    static TURN: Mutex<()> = Mutex::new(());
    let (pool, volume_id) = first_arguments(volume, "thin")?;
    let (_, snapshot_id) = first_arguments(snapshot, "thin")?;
    let (metadata, _) = first_arguments(pool, "thin-pool")?;
    let pool = open(pool)?;

    let _turn = TURN.lock();
    let reserve = || pool.message("reserve_metadata_snap");
    let release = || pool.message("release_metadata_snap");
    // One that is there already is what a killed agent has left.
    reserve().or_else(|_| release().and_then(|()| reserve()))?;
    let mut delta = ThinDelta::new(size);
    let args = ["--metadata-snap", "--thin1", &snapshot_id, "--thin2", &volume_id, GIVEN_FILE];
    let read = block::open(metadata)
        .and_then(|metadata| command::read_lines("thin_delta", &args, &metadata, DEADLINE, |line| delta.take(line)));
    read.and(release())?;
    delta.finish().context(|| "read what thin_delta prints")
}

fn open(device: DeviceNumber) -> Result<Mapped> {
    Mapped::open(device)?.ok_or(io::ErrorKind::NotFound).context(|| format!("open device {device}"))
}

/// The first two arguments in the table of a device with this target. The first is a device.
fn first_arguments(device: DeviceNumber, target: &str) -> Result<(DeviceNumber, String)> {
    let table = open(device)?.table()?;
    let found = match Vec::from_iter(table.split_whitespace())[..] {
        [_, _, kind, below, second, ..] if kind == target => DeviceNumber::parse(below).zip(Some(second.into())),
        _ => None,
    };
    found.ok_or_else(|| unexpected(&table)).context(|| format!("read the table of device {device}"))
}

/// Reads thin_delta's XML, which has one element on each line.
struct ThinDelta {
    changes: Changes,
    /// The pool's block, in bytes.
    block: Option<u64>,
    is_doubtful: bool,
    has_ended: bool,
}

impl ThinDelta {
    /// It lists every block that either has, so the rest is blank.
    fn new(size: u64) -> Self {
        let changes = Changes { written: BlockMap::empty(size), blank: BlockMap::whole(size) };
        Self { changes, block: None, is_doubtful: false, has_ended: false }
    }

    fn take(&mut self, line: &str) {
        let attribute = |name: &str| line.split_once(&format!(" {name}=\""))?.1.split('"').next()?.parse::<u64>().ok();
        let range = || -> Option<Range<u64>> {
            let start = attribute("begin")?.checked_mul(self.block?)?;
            Some(start..start.checked_add(attribute("length")?.checked_mul(self.block?)?)?)
        };
        match line.split_whitespace().next().unwrap_or_default() {
            "<superblock" => self.block = attribute("data_block_size").map(|sectors| sectors * SECTOR),
            "</superblock>" => self.has_ended = true,
            "<diff" | "</diff>" | "" => {}
            element => match range() {
                Some(range) => {
                    self.changes.blank.leave_out(range.clone());
                    if element != "<same" {
                        self.changes.written.add(range);
                    }
                }
                None => self.is_doubtful = true,
            },
        }
    }

    fn finish(self) -> io::Result<Changes> {
        if self.has_ended && !self.is_doubtful { Ok(self.changes) } else { Err(unexpected("it is not as expected")) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::block_map::BLOCK;

    fn blocks(map: &BlockMap) -> Vec<u64> {
        map.ranges().flat_map(|range| range.start / BLOCK..range.end / BLOCK).collect()
    }

    #[test]
    fn a_block_has_changed_unless_both_files_have_it_in_one_place_or_not_at_all() {
        let extents = |all: &[(u64, u64, u64, u32)]| {
            let extent = |&(logical, physical, length, flags): &(u64, u64, u64, u32)| {
                Ok(Extent::new(logical * BLOCK, physical * BLOCK, length * BLOCK, flags))
            };
            Vec::from_iter(all.iter().map(extent)).into_iter()
        };
        let reflink = [(0, 100, 4, 0x2000), (8, 200, 1, 0x8)];
        let cases: [(&[_], &[u64]); 5] = [
            (&[(0, 100, 2, 0x2000), (2, 102, 2, 0), (4, 500, 4, 0x801)], &[8]),
            (&[(0, 100, 1, 0), (1, 300, 1, 0), (2, 102, 2, 0)], &[1, 8]),
            (&[(0, 100, 4, 0), (5, 300, 2, 0)], &[5, 6, 8]),
            (&[(1, 101, 3, 0), (8, 200, 1, 0x8)], &[0, 8]),
            (&[(0, 101, 4, 0)], &[0, 1, 2, 3, 8]),
        ];
        for (image, wanted) in cases {
            let changes = differing(extents(image), extents(&reflink), 10 * BLOCK).unwrap();
            assert_eq!(blocks(&changes.written), wanted, "{image:?}");
            let blank = Vec::from_iter([4, 5, 6, 7, 9].into_iter().filter(|block| !wanted.contains(block)));
            assert_eq!(blocks(&changes.blank), blank, "{image:?}");
        }
    }

    #[test]
    fn only_a_whole_answer_of_thin_delta_counts() {
        let read = |text: &str| {
            let mut delta = ThinDelta::new(18 * BLOCK);
            text.lines().for_each(|line| delta.take(line));
            delta.finish().ok().map(|changes| (blocks(&changes.written), blocks(&changes.blank)))
        };
        let text = r#"<superblock uuid="" time="1" transaction="2" data_block_size="256" nr_data_blocks="9">
              <diff left="2" right="1">
                <same begin="0" length="2"/>
                <different begin="2" length="1"/>
                <left_only begin="4" length="1"/>
                <right_only begin="7" length="1"/>
              </diff>
            </superblock>"#;
        assert_eq!(read(text), Some((vec![4, 5, 8, 9, 14, 15], vec![6, 7, 10, 11, 12, 13, 16, 17])));
        assert_eq!(read(&text.replace("</superblock>", "")), None);
        assert_eq!(read(&text.replace("begin=\"4\"", "start=\"4\"")), None);
    }
}
