//! Owners, modes, times and extended attributes. A bucket's client keeps those of a changed file with its bytes, so
//! they go into the file's journal too.

use std::{
    ffi::OsStr,
    os::fd::OwnedFd,
    sync::atomic::Ordering::Relaxed,
    time::{SystemTime, UNIX_EPOCH},
};

use api::fuse_client::Storing;
use fuser::{SetAttr, TimeOrNow};
use rustix::{
    buffer::spare_capacity,
    fs::{
        self, Access, AtFlags, CWD, Gid, Mode, OFlags, Statx, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT, Uid,
        XattrFlags,
    },
    io::{Errno, Result},
};

use crate::{
    client::{self, Client, Doubt, path_to},
    front::Front,
    gate::Call,
    journal::Attributes,
    tree::{NodeId, ROOT},
};

/// XATTR_SIZE_MAX, which limits a list of names too.
const LONGEST_EXTENDED: usize = 64 << 10;

impl Front {
    pub(crate) fn attributes(&self, call: Call, node: NodeId) -> Result<Statx> {
        let _claim = self.claim(node);
        self.gate.run(call, |client| {
            if self.is_removed_directory(node) {
                // Its own attributes have gone with it.
                let (_, mut found) = self.locate(client, ROOT)?;
                found.stx_nlink = 0;
                found.stx_mode |= 0o555;
                return Ok(found);
            }
            let file = self.file(node);
            let changes = file.as_ref().map_or(0, |file| file.changes.load(Relaxed));
            let found = self.on_node(client, node, |_, found| Ok(found))?;
            // While the file is open, no other can have its inode number.
            if let Some(file) = file.filter(|_| !self.is_bucket()) {
                file.learn(changes, |identity| identity.settle((&found).into()));
            }
            Ok(found)
        })
    }

    /// A file that has been removed or replaced on the backend is still there for those who have it open.
    fn on_node<T>(&self, client: &Client, node: NodeId, work: impl FnOnce(&OwnedFd, Statx) -> Result<T>) -> Result<T> {
        match self.locate(client, node) {
            Ok((descriptor, found)) => work(&descriptor, found),
            Err(Errno::STALE) => {
                let file = self.file(node).ok_or(Errno::STALE)?;
                let open = file.state.lock().handles.iter().find_map(|handle| handle.descriptor(client));
                let open = open.ok_or(Errno::STALE)?;
                work(&open, client::stat(&open)?)
            }
            Err(errno) => Err(errno),
        }
    }

    fn read_node<T>(&self, call: Call, node: NodeId, read: impl Fn(&OwnedFd) -> Result<T>) -> Result<T> {
        let _claim = self.claim(node);
        self.gate.run(call, |client| self.on_node(client, node, |descriptor, _| read(descriptor)))
    }

    /// Makes a change that can be made twice. `remember` notes it, if the file may have to be written again.
    fn change_node(
        &self,
        call: Call,
        node: NodeId,
        mut change: impl FnMut(&OwnedFd) -> Result<()>,
        remember: impl Fn(&mut Attributes),
    ) -> Result<()> {
        let _claim = self.claim(node);
        self.gate.run(call, |client| {
            self.on_node(client, node, |descriptor, _| {
                let Some(file) = self.file(node) else { return change(descriptor) };
                let mut state = file.state.lock();
                state.identity.expect_new_time();
                change(descriptor)?;
                if self.is_bucket() && (state.journal.is_some() || state.writers().next().is_some()) {
                    remember(&mut state.journal.get_or_insert_default().attributes);
                } else if self.is_bucket() {
                    state.identity.note_stored(client::stat_afresh(descriptor).ok().as_ref().map(Into::into));
                }
                self.note_change(&file, &state);
                Ok(())
            })
        })
    }

    pub(crate) fn set_attributes(
        &self,
        call: Call,
        node: NodeId,
        handle: Option<u64>,
        mut changes: SetAttr,
    ) -> Result<Statx> {
        if let Some(size) = changes.size {
            self.set_size(call, node, handle, size)?;
            changes.mtime.take_if(|time| *time == TimeOrNow::Now);
        }
        let SetAttr { uid, gid, atime, mtime, .. } = changes;
        let mode = changes.mode.map(|mode| Mode::from_raw_mode(mode.bits().into()));
        let has_times = atime.is_some() || mtime.is_some();
        if uid.is_some() || gid.is_some() || mode.is_some() || has_times {
            let change = |descriptor: &OwnedFd| {
                set_owner_and_mode(descriptor, uid, gid, mode)?;
                if has_times { set_times(descriptor, atime, mtime) } else { Ok(()) }
            };
            self.change_node(call, node, change, |attributes| {
                attributes.uid = uid.or(attributes.uid);
                attributes.gid = gid.or(attributes.gid);
                attributes.mode = mode.or(attributes.mode);
                if let Some(time) = mtime {
                    attributes.modified =
                        Some(if let TimeOrNow::SpecificTime(time) = time { time } else { SystemTime::now() });
                    attributes.is_time_set = true;
                }
            })?;
        }
        self.attributes(call, node)
    }

    fn set_size(&self, call: Call, node: NodeId, handle: Option<u64>, size: u64) -> Result<()> {
        if let Some(handle) = handle.and_then(|id| self.handle(id).ok()).filter(|handle| handle.can_write()) {
            return self.truncate(call, &handle, size);
        }
        // Some clients can empty a file only as they open it.
        let is_emptied = size == 0 && self.is_bucket();
        let handle = self.open(call, node, if is_emptied { OFlags::WRONLY | OFlags::TRUNC } else { OFlags::WRONLY })?;
        let truncated = if is_emptied { Ok(()) } else { self.truncate(call, &handle, size) };
        let outcome = truncated.and_then(|()| self.flush(call, &handle));
        self.release(handle.id);
        outcome
    }

    pub(crate) fn read_link(&self, call: Call, node: NodeId) -> Result<Vec<u8>> {
        self.read_node(call, node, |descriptor| Ok(fs::readlinkat(descriptor, "", Vec::new())?.into_bytes()))
    }

    /// The kernel asks this only where it leaves permissions to the client.
    pub(crate) fn access(&self, call: Call, node: NodeId, wanted: Access) -> Result<()> {
        self.read_node(call, node, |descriptor| fs::accessat(CWD, path_to(descriptor), wanted, AtFlags::EACCESS))
    }

    /// Without a name, the list of names.
    pub(crate) fn extended(&self, call: Call, node: NodeId, name: Option<&OsStr>) -> Result<Vec<u8>> {
        // rclone has none, but some of its versions say so with EIO.
        if self.traits.storing == Storing::Cached {
            return Err(Errno::NOSYS);
        }
        let read = |descriptor: &OwnedFd, name: Option<&OsStr>| {
            let mut value = Vec::with_capacity(LONGEST_EXTENDED);
            match name {
                Some(name) => fs::getxattr(path_to(descriptor), name, spare_capacity(&mut value))?,
                None => fs::listxattr(path_to(descriptor), spare_capacity(&mut value))?,
            };
            Ok(value)
        };
        let outcome = self.read_node(call, node, |descriptor| read(descriptor, name));
        // The kernel asks for an attribute before each write, until it hears ENOSYS.
        let has_none =
            || self.read_node(call, ROOT, |root| read(root, Some("user.test".as_ref()))) == Err(Errno::OPNOTSUPP);
        if outcome == Err(Errno::OPNOTSUPP) && has_none() { Err(Errno::NOSYS) } else { outcome }
    }

    /// Without a value, it is removed.
    pub(crate) fn set_extended(
        &self,
        call: Call,
        node: NodeId,
        name: &OsStr,
        value: Option<&[u8]>,
        flags: XattrFlags,
    ) -> Result<()> {
        let mut doubt = Doubt::default();
        let change = |descriptor: &OwnedFd| {
            let is_repeated = doubt.is_raised;
            match doubt.note(set_extended(descriptor, name, value, flags)) {
                Err(Errno::EXIST | Errno::NODATA) if is_repeated => Ok(()),
                outcome => outcome,
            }
        };
        self.change_node(call, node, change, |attributes| {
            drop(attributes.extended.insert(name.into(), value.map(Into::into)))
        })
    }
}

/// An error is ignored, because the bytes matter more, and the first client may have ignored the attribute too.
pub(crate) fn apply_again(
    client: &Client,
    descriptor: &OwnedFd,
    attributes: &Attributes,
    stays_open: bool,
) -> Result<()> {
    client.unless_dead(set_owner_and_mode(descriptor, attributes.uid, attributes.gid, attributes.mode))?;
    for (name, value) in &attributes.extended {
        client.unless_dead(set_extended(descriptor, name, value.as_deref(), XattrFlags::empty()))?;
    }
    // rclone would keep a time that is set on an open file, whatever is written afterwards.
    if let Some(time) = attributes.modified.filter(|_| attributes.is_time_set || !stays_open) {
        client.unless_dead(set_times(descriptor, None, Some(TimeOrNow::SpecificTime(time))))?;
    }
    Ok(())
}

fn set_extended(descriptor: &OwnedFd, name: &OsStr, value: Option<&[u8]>, flags: XattrFlags) -> Result<()> {
    match value {
        Some(value) => fs::setxattr(path_to(descriptor), name, value, flags),
        None => fs::removexattr(path_to(descriptor), name),
    }
}

/// In this order, because a new owner clears the set-user-ID bit.
fn set_owner_and_mode(descriptor: &OwnedFd, uid: Option<u32>, gid: Option<u32>, mode: Option<Mode>) -> Result<()> {
    if uid.is_some() || gid.is_some() {
        fs::chownat(descriptor, "", uid.map(Uid::from_raw), gid.map(Gid::from_raw), AtFlags::EMPTY_PATH)?;
    }
    mode.map_or(Ok(()), |mode| fs::chmod(path_to(descriptor), mode))
}

fn set_times(descriptor: &OwnedFd, accessed: Option<TimeOrNow>, modified: Option<TimeOrNow>) -> Result<()> {
    let [last_access, last_modification] = [accessed, modified].map(|time| match time {
        None => Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        Some(TimeOrNow::Now) => Timespec { tv_sec: 0, tv_nsec: UTIME_NOW },
        Some(TimeOrNow::SpecificTime(time)) => to_timespec(time),
    });
    fs::utimensat(CWD, path_to(descriptor), &Timestamps { last_access, last_modification }, AtFlags::empty())
}

fn to_timespec(time: SystemTime) -> Timespec {
    let convert = |duration| Timespec::try_from(duration).unwrap_or_default();
    time.duration_since(UNIX_EPOCH).map_or_else(|earlier| -convert(earlier.duration()), convert)
}
