//! What two engines say to each other. Each message is a line of JSON, and some are followed by bytes. The agents of
//! two releases can meet during an upgrade, so a message only ever gains fields.

use std::{
    io::{self, BufRead, BufReader, BufWriter, Read, Write},
    ops::Range,
    os::unix::net::UnixStream,
    time::Duration,
};

use host::block_map::BlockMap;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use xxhash_rust::xxh3::xxh3_128;

use crate::{copy::Original, succession::Closing};

/// The most that one request may ask for.
pub(super) const LARGEST_READ: u64 = 1 << 20;
/// A sender that is at work says so this often.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(2);
const SILENCE: Duration = Duration::from_secs(20);
const LONGEST_LINE: u64 = 16 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Request {
    /// Begin a pass. It is answered with `Pass`, or with `NotYet` if only the last pass is asked for.
    Begin {
        source: String,
        /// What has changed since this tracker's instant is all that the receiver lacks.
        since: Option<String>,
        only_the_last: bool,
    },
    /// Send those blocks of the range whose hashes differ. With no hashes, send all. It is answered with `Blocks`.
    Read { range: Range<u64>, hashes: Vec<u128> },
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Reply {
    Working,
    NotYet,
    /// Its `PassMaps` follow.
    Pass(Pass),
    /// The bytes of each `Block::Data` follow.
    Blocks {
        blocks: Vec<Block>,
        /// The source took no new pods once these were read, so its present ones are being stopped.
        closing: Option<Closing>,
    },
    Failed {
        cause: String,
        cure: Option<String>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Pass {
    pub(super) source: Original,
    /// It will tell what this pass may miss.
    pub(super) tracker: Option<String>,
    /// Its blocks are only those that have changed, and not all that are in use.
    pub(super) has_only_changes: bool,
    /// Nothing writes to the source for as long as this lasts. Only the last pass has it.
    pub(super) closing: Option<Closing>,
}

impl Pass {
    pub(super) fn is_last(&self) -> bool {
        self.closing.is_some()
    }
}

pub(super) struct PassMaps {
    /// Those to go over.
    pub(super) blocks: BlockMap,
    /// Those that may have anything but zeros.
    pub(super) data: BlockMap,
    /// Those in which the tracker may have missed a write that was discarded again.
    pub(super) blank: BlockMap,
}

impl PassMaps {
    pub(super) fn write(&self, to: &mut impl Write) -> io::Result<()> {
        [&self.blocks, &self.data, &self.blank].into_iter().try_for_each(|map| to.write_all(&map.to_bytes()))
    }

    pub(super) fn read(size: u64, from: &mut impl Read) -> io::Result<Self> {
        let mut read = || BlockMap::read(size, &mut *from);
        Ok(Self { blocks: read()?, data: read()?, blank: read()? })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Block {
    Same,
    Zeros,
    /// With its hash, if the request had hashes.
    Data(Option<u128>),
}

pub(super) fn hash(block: &[u8]) -> u128 {
    xxh3_128(block)
}

pub(super) struct Link {
    pub(super) incoming: BufReader<UnixStream>,
    pub(super) outgoing: BufWriter<UnixStream>,
}

impl Link {
    pub(super) fn new(stream: UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(false)?;
        stream.set_read_timeout(Some(SILENCE))?;
        stream.set_write_timeout(Some(SILENCE))?;
        Ok(Self { incoming: BufReader::new(stream.try_clone()?), outgoing: BufWriter::new(stream) })
    }

    /// The message stays in a buffer until [`Self::flush`].
    pub(super) fn say(&mut self, message: &impl Serialize) -> io::Result<()> {
        serde_json::to_writer(&mut self.outgoing, message)?;
        self.outgoing.write_all(b"\n")
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        self.outgoing.flush()
    }

    /// `None` once the other side has hung up.
    pub(super) fn hear<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let mut line = Vec::new();
        if self.incoming.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)? == 0 {
            return Ok(None);
        }
        Ok(Some(serde_json::from_slice(&line)?))
    }
}

pub(super) fn unexpected() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the other side has said something unexpected")
}
