//! The kernel's forms of attributes and errors.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuser::{
    FileAttr, FileType as Kind, Generation, INodeNo, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyEmpty,
    ReplyEntry, ReplyLock, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr,
};
use rustix::{
    fs::{FileType, Statx, StatxTimestamp},
    io::Errno,
};

use crate::{
    client::kind_of,
    front::Front,
    gate::{NO_CLIENT, Reply},
    names::Found,
    tree::{Name, NodeId},
};

/// For how long the kernel trusts a name. It is the default of libfuse, rclone and JuiceFS.
pub(crate) const NAME_LIFE: Duration = Duration::from_secs(1);
/// A node's id is used again only after the kernel has forgotten it.
pub(crate) const GENERATION: Generation = Generation(0);

const KINDS: [(FileType, Kind); 7] = [
    (FileType::RegularFile, Kind::RegularFile),
    (FileType::Directory, Kind::Directory),
    (FileType::Symlink, Kind::Symlink),
    (FileType::Fifo, Kind::NamedPipe),
    (FileType::Socket, Kind::Socket),
    (FileType::CharacterDevice, Kind::CharDevice),
    (FileType::BlockDevice, Kind::BlockDevice),
];

pub(crate) fn to_kind(kind: FileType) -> Kind {
    KINDS.into_iter().find(|(ours, _)| *ours == kind).map_or(Kind::RegularFile, |(_, theirs)| theirs)
}

pub(crate) fn from_kind(kind: Kind) -> FileType {
    KINDS.into_iter().find(|(_, theirs)| *theirs == kind).map_or(FileType::Unknown, |(ours, _)| ours)
}

fn to_time(time: StatxTimestamp) -> SystemTime {
    let seconds = Duration::from_secs(time.tv_sec.unsigned_abs());
    let whole = if time.tv_sec < 0 { UNIX_EPOCH.checked_sub(seconds) } else { UNIX_EPOCH.checked_add(seconds) };
    whole.and_then(|whole| whole.checked_add(Duration::from_nanos(time.tv_nsec.into()))).unwrap_or(UNIX_EPOCH)
}

fn to_errno(errno: Errno) -> fuser::Errno {
    fuser::Errno::from_i32(if errno == NO_CLIENT { Errno::IO } else { errno }.raw_os_error())
}

fn blank(node: NodeId, kind: FileType) -> FileAttr {
    FileAttr {
        ino: INodeNo(node),
        kind: to_kind(kind),
        size: 0,
        blocks: 0,
        atime: UNIX_EPOCH,
        mtime: UNIX_EPOCH,
        ctime: UNIX_EPOCH,
        crtime: UNIX_EPOCH,
        perm: 0,
        nlink: 1,
        uid: 0,
        gid: 0,
        rdev: 0,
        blksize: 0,
        flags: 0,
    }
}

impl Front {
    /// A shared filesystem's client decides how long a file's length holds, so the front adds nothing to that.
    /// A directory's attributes are needed for each path that leads through it.
    pub(crate) fn attribute_life(&self, found: &Statx) -> Duration {
        if self.is_bucket() || kind_of(found).is_dir() { NAME_LIFE } else { Duration::ZERO }
    }

    pub(crate) fn to_attributes(&self, node: NodeId, found: &Statx) -> FileAttr {
        FileAttr {
            size: found.stx_size,
            blocks: found.stx_blocks,
            atime: to_time(found.stx_atime),
            mtime: to_time(found.stx_mtime),
            ctime: to_time(found.stx_ctime),
            perm: found.stx_mode & 0o7777,
            nlink: found.stx_nlink.saturating_sub(self.hidden_name_of(node).is_some().into()),
            uid: found.stx_uid,
            gid: found.stx_gid,
            rdev: rustix::fs::makedev(found.stx_rdev_major, found.stx_rdev_minor) as u32,
            blksize: found.stx_blksize,
            ..blank(node, kind_of(found))
        }
    }

    pub(crate) fn reply_entry(&self, reply: ReplyEntry, Found { node, attributes }: Found) {
        reply.entry_with_ttls(
            &self.attribute_life(&attributes),
            &NAME_LIFE,
            &self.to_attributes(node, &attributes),
            GENERATION,
        );
    }
}

macro_rules! fail_with_the_error {
    ($($reply:ty),*) => {$(
        impl Reply for $reply {
            fn fail(self: Box<Self>, errno: Errno) {
                self.error(to_errno(errno));
            }
        }
    )*};
}

fail_with_the_error!(ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry);
fail_with_the_error!(ReplyLock, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr);

pub(crate) struct LookupReply {
    pub(crate) front: &'static Front,
    pub(crate) name: Name,
    pub(crate) reply: ReplyEntry,
}

impl Reply for LookupReply {
    /// When the lookup of a name that the kernel knows fails, the kernel unmounts whatever is mounted there, in every
    /// container. So without a client such a name is confirmed, with attributes that expire at once.
    fn fail(self: Box<Self>, errno: Errno) {
        let Self { front, name, reply } = *self;
        // The kernel would cut the pages of an open file to the length that we give.
        let known = front.child(&name).filter(|node| errno == NO_CLIENT && front.file(*node).is_none());
        let mut tree = front.tree.lock();
        let Some((node, kind)) = known.and_then(|node| Some((node, tree.get(node)?.kind))) else {
            drop(tree);
            return reply.error(to_errno(errno));
        };
        tree.retain(node);
        drop(tree);
        reply.entry(&Duration::ZERO, &FileAttr { perm: 0o777, ..blank(node, kind) }, GENERATION);
    }
}
