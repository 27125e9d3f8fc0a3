//! The kernel's requests, each passed to its function of the [`Front`].

use std::{ffi::OsStr, io, path::Path};

use fuser::{
    AccessFlags, FallocateFlags, FileHandle, FileType, Filesystem, FopenFlags, INodeNo, InitFlags, KernelConfig,
    LockOwner, LockType, Mode, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory,
    ReplyEmpty, ReplyEntry, ReplyLock, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr, Request, RequestId,
    SecurityContext, Session, SetAttr, Whence, WriteFlags, XattrFlags,
};
use rustix::fs::{self, OFlags, SeekFrom};

use crate::{
    dispatch::{OpenDirectory, Outcome, Requests, THREADS, complete},
    file::Handle,
    front::Front,
    lock_table::{Lock, Span, WHOLE_FILE},
    locks::Kind,
    replies::{GENERATION, LookupReply, NAME_LIFE, from_kind, to_kind},
    shape::Shape,
    tree::Name,
};

/// The kernel's limit, unless `fs.fuse.max_pages_limit` is raised.
const LARGEST_REQUEST: u32 = 1 << 20;
/// Read-ahead and releases that may be under way. With the default of 16, one slow file would hold up all others.
const MOST_IN_BACKGROUND: u16 = 256;

pub(crate) fn mount(front: &'static Front, point: &Path, shape: &Shape, source: &str) -> io::Result<Session<Requests>> {
    let mut config = shape.config(source);
    config.n_threads = Some(THREADS);
    Session::new(Requests::new(front), point, &config)
}

impl Requests {
    fn serve_extended(&self, request: &Request, node: INodeNo, name: Option<&OsStr>, room: u32, reply: ReplyXattr) {
        let name = name.map(OsStr::to_owned);
        let answer = move |_: &Front, reply: ReplyXattr, value: Vec<u8>| match room {
            0 => reply.size(value.len() as u32),
            _ if value.len() > room as usize => reply.error(fuser::Errno::ERANGE),
            _ => reply.data(&value),
        };
        self.serve(request, reply, move |front, call| front.extended(call, node.0, name.as_deref()), answer);
    }

    fn serve_lock(&self, request: &Request, reply: ReplyEmpty, kind: Kind, lock: Lock, wanted: LockType, waits: bool) {
        self.serve_empty(request, reply, move |front, call| {
            let handle = front.handle(lock.handle)?;
            if wanted != LockType::Unlock {
                return front.lock(call, &handle, kind, lock, waits);
            }
            front.unlock(&handle, kind, lock.owner, lock.span);
            Ok(())
        });
    }
}

fn name_in(directory: INodeNo, name: &OsStr) -> Name {
    (directory.0, name.into())
}

fn to_mode(mode: Mode) -> fs::Mode {
    fs::Mode::from_raw_mode(mode.bits().into())
}

fn to_flags(flags: OpenFlags) -> OFlags {
    OFlags::from_bits_retain(flags.0.cast_unsigned())
}

fn to_lock(handle: FileHandle, owner: LockOwner, span: Span, wanted: LockType) -> Lock {
    Lock { owner: owner.0, handle: handle.0, span, is_exclusive: wanted == LockType::Write }
}

/// The `close` of a handle that cannot write matters only for its locks.
fn open_flags(front: &Front, handle: &Handle) -> FopenFlags {
    if handle.can_write() || front.traits.has_locks { FopenFlags::empty() } else { FopenFlags::FOPEN_NOFLUSH }
}

impl Filesystem for Requests {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let mut wanted = InitFlags::FUSE_PARALLEL_DIROPS;
        // Some buckets' clients can replace a file, but not truncate it.
        wanted |= if self.front.is_bucket() { InitFlags::FUSE_ATOMIC_O_TRUNC } else { InitFlags::FUSE_AUTO_INVAL_DATA };
        if self.front.traits.has_locks {
            wanted |= InitFlags::FUSE_POSIX_LOCKS | InitFlags::FUSE_FLOCK_LOCKS;
        }
        let refused = |what| io::Error::other(format!("the kernel refuses {what}"));
        config.add_capabilities(wanted).map_err(|flags| refused(format!("{flags:?}")))?;
        // With it, the parts of one large write could arrive out of order, which a client that streams refuses.
        config.remove_capabilities(InitFlags::FUSE_ASYNC_DIO);
        config.set_max_write(LARGEST_REQUEST).map_err(|_| refused("large writes".into()))?;
        config.set_max_background(MOST_IN_BACKGROUND).map_err(|_| refused("background requests".into()))?;
        Ok(())
    }

    fn interrupt(&self, _: &Request, id: RequestId) -> Result<(), fuser::Errno> {
        if self.front.gate.interrupt(id.0) { Ok(()) } else { Err(fuser::Errno::EAGAIN) }
    }

    fn forget(&self, _: &Request, node: INodeNo, lookups: u64) {
        self.front.tree.lock().release(node.0, lookups);
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let name = name_in(parent, name);
        let reply = LookupReply { front: self.front, name: name.clone(), reply };
        let answer = |front: &Front, lookup: LookupReply, found| front.reply_entry(lookup.reply, found);
        self.serve(request, reply, move |front, call| front.look_up(call, &name), answer);
    }

    fn getattr(&self, request: &Request, node: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.serve(
            request,
            reply,
            move |front, call| front.attributes(call, node.0),
            move |front, reply, found| {
                reply.attr(&front.attribute_life(&found), &front.to_attributes(node.0, &found));
            },
        );
    }

    fn setattr(
        &self,
        request: &Request,
        node: INodeNo,
        changes: SetAttr,
        handle: Option<FileHandle>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let work =
            move |front: &Front, call| front.set_attributes(call, node.0, handle.map(|handle| handle.0), changes);
        self.serve(request, reply, work, move |front, reply, found| {
            reply.attr(&front.attribute_life(&found), &front.to_attributes(node.0, &found));
        });
    }

    fn readlink(&self, request: &Request, node: INodeNo, reply: ReplyData) {
        self.serve(
            request,
            reply,
            move |front, call| front.read_link(call, node.0),
            |_, reply, link| reply.data(&link),
        );
    }

    fn access(&self, request: &Request, node: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        let wanted = fs::Access::from_bits_retain(mask.bits() as _);
        self.serve_empty(request, reply, move |front, call| front.access(call, node.0, wanted));
    }

    fn statfs(&self, request: &Request, _: INodeNo, reply: ReplyStatfs) {
        self.serve(
            request,
            reply,
            |front, _| front.usage(),
            |_, reply, usage| {
                let fs::StatFs { f_blocks, f_bfree, f_bavail, f_files, f_ffree, f_bsize, f_namelen, f_frsize, .. } =
                    usage;
                reply.statfs(
                    f_blocks,
                    f_bfree,
                    f_bavail,
                    f_files,
                    f_ffree,
                    f_bsize as u32,
                    f_namelen as u32,
                    f_frsize as u32,
                );
            },
        );
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        kind: FileType,
        mode: Mode,
        _: Mode,
        device: u32,
        _: Owner,
        _: &[SecurityContext],
        reply: ReplyEntry,
    ) {
        let name = name_in(parent, name);
        self.serve_entry(request, reply, move |front, call| {
            front.make_node(call, &name, from_kind(kind), to_mode(mode), device)
        });
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: Mode,
        _: Mode,
        _: Owner,
        _: &[SecurityContext],
        reply: ReplyEntry,
    ) {
        let name = name_in(parent, name);
        self.serve_entry(request, reply, move |front, call| front.make_directory(call, &name, to_mode(mode)));
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        _: Owner,
        _: &[SecurityContext],
        reply: ReplyEntry,
    ) {
        let name = name_in(parent, name);
        let target = target.to_owned();
        self.serve_entry(request, reply, move |front, call| front.make_symlink(call, &name, &target));
    }

    fn link(&self, request: &Request, node: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let name = name_in(parent, name);
        self.serve_entry(request, reply, move |front, call| front.link(call, node.0, &name));
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = name_in(parent, name);
        self.serve_empty(request, reply, move |front, call| front.unlink(call, &name));
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = name_in(parent, name);
        self.serve_empty(request, reply, move |front, call| front.remove_directory(call, &name));
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let from = name_in(parent, name);
        let to = name_in(new_parent, new_name);
        let flags = fs::RenameFlags::from_bits_retain(flags.bits());
        self.serve_empty(request, reply, move |front, call| front.rename(call, &from, &to, flags));
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: Mode,
        _: Mode,
        flags: OpenFlags,
        _: bool,
        _: Owner,
        _: &[SecurityContext],
        reply: ReplyCreate,
    ) {
        let name = name_in(parent, name);
        let work = move |front: &Front, call| front.create(call, &name, to_flags(flags), to_mode(mode));
        self.serve(request, reply, work, |front, reply, (found, handle)| {
            let attributes = front.to_attributes(found.node, &found.attributes);
            let flags = open_flags(front, &handle);
            reply.created_with_ttls(
                &front.attribute_life(&found.attributes),
                &NAME_LIFE,
                &attributes,
                GENERATION,
                FileHandle(handle.id),
                flags,
            );
        });
    }

    fn open(&self, request: &Request, node: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        self.serve(
            request,
            reply,
            move |front, call| front.open(call, node.0, to_flags(flags)),
            |front, reply, handle| {
                reply.opened(FileHandle(handle.id), open_flags(front, &handle));
            },
        );
    }

    fn read(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        length: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let work = move |front: &Front, call| front.read(call, &*front.handle(handle.0)?, offset, length as usize);
        self.serve(request, reply, work, |_, reply, data| reply.data(&data));
    }

    fn write(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        origin: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let appends = to_flags(flags).contains(OFlags::APPEND) && !origin.contains(WriteFlags::FUSE_WRITE_CACHE);
        let (id, call) = self.begin(request, reply);
        let front = self.front;
        let write = move |data: &[u8]| {
            let outcome = front
                .handle(handle.0)
                .and_then(|handle| front.write(call, &handle, (!appends).then_some(offset), data));
            complete(front, id, outcome, |_, reply: ReplyWrite, length| reply.written(length as u32));
        };
        // Only another thread needs a copy of the bytes.
        if self.try_here(|| write(data)).is_some() {
            let data = data.to_vec();
            self.spawn::<ReplyWrite>(id, move || write(&data));
        }
    }

    fn fallocate(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        length: u64,
        mode: FallocateFlags,
        reply: ReplyEmpty,
    ) {
        let mode = fs::FallocateFlags::from_bits_retain(mode.bits() as _);
        self.serve_empty(request, reply, move |front, call| {
            front.allocate(call, &*front.handle(handle.0)?, mode, offset, length)
        });
    }

    fn lseek(&self, request: &Request, _: INodeNo, handle: FileHandle, offset: u64, whence: Whence, reply: ReplyLseek) {
        let to = if whence == Whence::Data { SeekFrom::Data(offset) } else { SeekFrom::Hole(offset) };
        let work = move |front: &Front, call| front.seek(call, &*front.handle(handle.0)?, to);
        self.serve(request, reply, work, |_, reply, offset| reply.offset(offset));
    }

    fn flush(&self, request: &Request, _: INodeNo, handle: FileHandle, owner: LockOwner, reply: ReplyEmpty) {
        self.serve_empty(request, reply, move |front, call| {
            let handle = front.handle(handle.0)?;
            let outcome = front.flush(call, &handle);
            if front.traits.has_locks {
                front.unlock(&handle, Kind::Fcntl, owner.0, WHOLE_FILE);
            }
            outcome
        });
    }

    fn fsync(&self, request: &Request, _: INodeNo, handle: FileHandle, only_data: bool, reply: ReplyEmpty) {
        self.serve_empty(request, reply, move |front, call| front.sync(call, &*front.handle(handle.0)?, only_data));
    }

    fn release(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.serve_empty(request, reply, move |front, _| {
            front.release(handle.0);
            Ok(())
        });
    }

    fn opendir(&self, request: &Request, node: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let work = move |front: &Front, call| front.open_directory(call, node.0).map(OpenDirectory);
        self.serve(request, reply, work, |_, reply, stream| reply.opened(FileHandle(stream.0), FopenFlags::empty()));
    }

    fn readdir(&self, request: &Request, node: INodeNo, stream: FileHandle, offset: u64, reply: ReplyDirectory) {
        let work = move |front: &Front, call| front.entries(call, node.0, stream.0, offset);
        self.serve(request, reply, work, move |_, mut reply, entries| {
            for (entry, next) in entries.iter().skip(offset as usize).zip(offset + 1..) {
                let is_full = reply.add(INodeNo(entry.inode), next, to_kind(entry.kind), &entry.name);
                if is_full {
                    break;
                }
            }
            reply.ok();
        });
    }

    fn fsyncdir(&self, request: &Request, node: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.serve_empty(request, reply, move |front, call| front.sync_directory(call, node.0));
    }

    fn releasedir(&self, _: &Request, _: INodeNo, stream: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        OpenDirectory(stream.0).undo(self.front);
        reply.ok();
    }

    fn getxattr(&self, request: &Request, node: INodeNo, name: &OsStr, room: u32, reply: ReplyXattr) {
        self.serve_extended(request, node, Some(name), room, reply);
    }

    fn listxattr(&self, request: &Request, node: INodeNo, room: u32, reply: ReplyXattr) {
        self.serve_extended(request, node, None, room, reply);
    }

    fn setxattr(
        &self,
        request: &Request,
        node: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: XattrFlags,
        _: u32,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let name = name.to_owned();
        let value = value.to_vec();
        let flags = fs::XattrFlags::from_bits_retain(flags.bits() as _);
        self.serve_empty(request, reply, move |front, call| {
            front.set_extended(call, node.0, &name, Some(&value), flags)
        });
    }

    fn removexattr(&self, request: &Request, node: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = name.to_owned();
        self.serve_empty(request, reply, move |front, call| {
            front.set_extended(call, node.0, &name, None, fs::XattrFlags::empty())
        });
    }

    fn getlk(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        wanted: LockType,
        reply: ReplyLock,
    ) {
        let lock = to_lock(handle, owner, (first, last), wanted);
        let work = move |front: &Front, call| front.test_lock(call, &*front.handle(handle.0)?, lock);
        // The holder is in another PID namespace, so it has no id here.
        self.serve(request, reply, work, |_, reply, held| match held {
            Some(Lock { span, is_exclusive: true, .. }) => reply.locked(span.0, span.1, LockType::Write, 0),
            Some(Lock { span, .. }) => reply.locked(span.0, span.1, LockType::Read, 0),
            None => reply.locked(0, 0, LockType::Unlock, 0),
        });
    }

    fn setlk(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        wanted: LockType,
        _: u32,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        self.serve_lock(request, reply, Kind::Fcntl, to_lock(handle, owner, (first, last), wanted), wanted, waits);
    }

    fn flock(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        wanted: LockType,
        _: u32,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        self.serve_lock(request, reply, Kind::Flock, to_lock(handle, owner, WHOLE_FILE, wanted), wanted, waits);
    }
}
