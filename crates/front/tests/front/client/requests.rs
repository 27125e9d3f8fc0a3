//! The model client's side of FUSE. It passes each request to the [`Store`], and can crash before the request takes
//! effect or before the reply. It leaves locks to the kernel, so they belong to one mount and end with it.

use std::{
    collections::HashMap,
    ffi::{OsStr, OsString},
    io,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

use fuser::{
    FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, InitFlags, KernelConfig, LockOwner,
    Mode, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry,
    ReplyOpen, ReplyWrite, Request, SecurityContext, SetAttr, TimeOrNow, WriteFlags,
};
use parking_lot::Mutex;

use super::{
    Store,
    fate::{CHANGE, Fate, HALFWAY, LOOK},
};

/// libfuse's default.
const CACHED_FOR: Duration = Duration::from_secs(1);

type Listing = Vec<(OsString, u64, FileType)>;

/// A file's handle is the flags that it was opened with. A directory's is its key in `listings`.
pub struct Requests {
    store: Arc<Mutex<dyn Store>>,
    fate: Arc<Fate>,
    listings: Mutex<HashMap<u64, Listing>>,
    next_listing: AtomicU64,
}

impl Requests {
    pub fn new(store: Arc<Mutex<dyn Store>>, fate: Arc<Fate>) -> Self {
        Self { store, fate, listings: Mutex::default(), next_listing: AtomicU64::new(0) }
    }

    fn run<T>(&self, steps: u64, what: String, work: impl FnOnce(&mut dyn Store) -> io::Result<T>) -> io::Result<T> {
        let mut store = self.store.lock();
        self.fate.pass(steps, format_args!("before {what}"));
        let result = work(&mut *store);
        match &result {
            Ok(_) => self.fate.journal.note_detail(&what),
            Err(error) => self.fate.journal.note_detail(format_args!("{what}: {}", error.kind())),
        }
        self.fate.pass(steps, format_args!("after {what}"));
        result
    }

    fn entry(
        &self,
        steps: u64,
        verb: &str,
        (parent, name): (INodeNo, &OsStr),
        reply: ReplyEntry,
        make: impl FnOnce(&mut dyn Store) -> io::Result<()>,
    ) {
        let found = self.run(steps, format!("{verb} {parent}/{}", name.display()), |store| {
            make(store)?;
            self.look_up(store, parent, name)
        });
        match found {
            Ok(found) => reply.entry(&CACHED_FOR, &found, Generation(0)),
            Err(error) => reply.error(error.into()),
        }
    }

    fn look_up(&self, store: &mut dyn Store, parent: INodeNo, name: &OsStr) -> io::Result<FileAttr> {
        let found = store.lookup(parent.0, name)?;
        self.fate.journal.note_detail(format_args!("  {} is {}, {} bytes", name.display(), found.ino, found.size));
        Ok(found)
    }

    fn store_file(&self, verb: &str, inode: INodeNo, handle: FileHandle, reply: ReplyEmpty) {
        let can_write = handle.0 as i32 & (libc::O_WRONLY | libc::O_RDWR | libc::O_CREAT) != 0;
        let flush = |store: &mut dyn Store| if can_write { store.flush(inode.0) } else { Ok(()) };
        reply_empty(reply, self.run(CHANGE, format!("{verb} {inode}, flags {:o}", handle.0), flush));
    }
}

fn reply_empty(reply: ReplyEmpty, result: io::Result<()>) {
    match result {
        Ok(()) => reply.ok(),
        Err(error) => reply.error(error.into()),
    }
}

fn reply_attributes(reply: ReplyAttr, result: io::Result<FileAttr>) {
    match result {
        Ok(found) => reply.attr(&CACHED_FOR, &found),
        Err(error) => reply.error(error.into()),
    }
}

fn reply_data(reply: ReplyData, result: io::Result<Vec<u8>>) {
    match result {
        Ok(bytes) => reply.data(&bytes),
        Err(error) => reply.error(error.into()),
    }
}

impl Filesystem for Requests {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        config.add_capabilities(InitFlags::FUSE_ATOMIC_O_TRUNC).unwrap();
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.entry(LOOK, "lookup", (parent, name), reply, |_| Ok(()));
    }

    fn forget(&self, _: &Request, inode: INodeNo, lookups: u64) {
        self.store.lock().forget(inode.0, lookups);
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply_attributes(reply, self.run(LOOK, format!("getattr {inode}"), |store| store.attributes(inode.0)));
    }

    fn setattr(&self, _: &Request, inode: INodeNo, new: SetAttr, _: Option<FileHandle>, _: bool, reply: ReplyAttr) {
        let what = format!("setattr {inode}, size {:?}, mtime {:?}", new.size, new.mtime);
        let result = self.run(CHANGE, what, |store| {
            if let Some(mode) = new.mode {
                store.set_mode(inode.0, mode.bits().into())?;
            }
            if let Some(size) = new.size {
                store.truncate(inode.0, size)?;
            }
            match new.mtime {
                Some(TimeOrNow::SpecificTime(time)) => store.set_mtime(inode.0, time)?,
                Some(TimeOrNow::Now) => store.set_mtime(inode.0, SystemTime::now())?,
                None => {}
            }
            store.attributes(inode.0)
        });
        reply_attributes(reply, result);
    }

    fn readlink(&self, _: &Request, inode: INodeNo, reply: ReplyData) {
        reply_data(reply, self.run(LOOK, format!("readlink {inode}"), |store| store.readlink(inode.0)));
    }

    fn mkdir(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: Mode,
        _: Mode,
        _: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        self.entry(CHANGE, "mkdir", (parent, name), reply, |store| store.mkdir(parent.0, name, mode.bits().into()));
    }

    fn symlink(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        _: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        self.entry(CHANGE, "symlink", (parent, name), reply, |store| store.symlink(parent.0, name, target));
    }

    fn link(&self, _: &Request, inode: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.entry(CHANGE, "link", (parent, name), reply, |store| store.link(inode.0, parent.0, name));
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let what = format!("unlink {parent}/{}", name.display());
        reply_empty(reply, self.run(CHANGE, what, |store| store.unlink(parent.0, name)));
    }

    fn rmdir(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let what = format!("rmdir {parent}/{}", name.display());
        reply_empty(reply, self.run(CHANGE, what, |store| store.rmdir(parent.0, name)));
    }

    fn rename(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let what = format!("rename {parent}/{} to {new_parent}/{}", name.display(), new_name.display());
        let rename = |store: &mut dyn Store| store.rename((parent.0, name), (new_parent.0, new_name), flags.bits());
        reply_empty(reply, self.run(CHANGE, what, rename));
    }

    fn create(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: Mode,
        _: Mode,
        flags: OpenFlags,
        _: bool,
        _: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyCreate,
    ) {
        let created = self.run(CHANGE, format!("create {parent}/{}, flags {:o}", name.display(), flags.0), |store| {
            store.create(parent.0, name, mode.bits().into())?;
            let found = self.look_up(store, parent, name)?;
            store.opened(found.ino.0);
            Ok(found)
        });
        let handle = FileHandle(flags.0 as u64);
        match created {
            Ok(found) => reply.created(&CACHED_FOR, &found, Generation(0), handle, FopenFlags::empty()),
            Err(error) => reply.error(error.into()),
        }
    }

    fn open(&self, _: &Request, inode: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let opened = self.run(CHANGE, format!("open {inode}, flags {:o}", flags.0), |store| {
            if flags.0 & libc::O_TRUNC != 0 {
                store.truncate(inode.0, 0)?;
            }
            store.opened(inode.0);
            Ok(())
        });
        match opened {
            Ok(()) => reply.opened(FileHandle(flags.0 as u64), FopenFlags::empty()),
            Err(error) => reply.error(error.into()),
        }
    }

    fn read(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let what = format!("read {inode}, {size} at {offset}");
        reply_data(reply, self.run(LOOK, what, |store| store.read(inode.0, offset, size as usize)));
    }

    fn write(
        &self,
        _: &Request,
        inode: INodeNo,
        handle: FileHandle,
        offset: u64,
        bytes: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let what = format!("write {inode}, {} at {offset}, flags {:o}", bytes.len(), handle.0);
        let written = self.run(CHANGE, what.clone(), |store| {
            let appends = handle.0 as i32 & libc::O_APPEND != 0;
            let offset = if appends { store.attributes(inode.0)?.size } else { offset };
            let (first, second) = bytes.split_at(bytes.len().div_ceil(2));
            store.write(inode.0, offset, first)?;
            self.fate.pass(HALFWAY, format_args!("halfway through {what}"));
            store.write(inode.0, offset + first.len() as u64, second)
        });
        match written {
            Ok(()) => reply.written(bytes.len() as u32),
            Err(error) => reply.error(error.into()),
        }
    }

    fn flush(&self, _: &Request, inode: INodeNo, handle: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        self.store_file("flush", inode, handle, reply);
    }

    fn fsync(&self, _: &Request, inode: INodeNo, handle: FileHandle, _: bool, reply: ReplyEmpty) {
        self.store_file("fsync", inode, handle, reply);
    }

    fn release(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let released = self.run(LOOK, format!("release {inode}"), |store| {
            store.released(inode.0);
            Ok(())
        });
        reply_empty(reply, released);
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        reply.opened(FileHandle(self.next_listing.fetch_add(1, Ordering::Relaxed)), FopenFlags::empty());
    }

    fn readdir(&self, _: &Request, inode: INodeNo, handle: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let mut listings = self.listings.lock();
        let listed = self.run(LOOK, format!("readdir {inode} at {offset}"), |store| {
            if offset == 0 || !listings.contains_key(&handle.0) {
                let mut listing = Vec::from([".", ".."].map(|name| (name.into(), inode.0, FileType::Directory)));
                listing.extend(store.list(inode.0)?);
                listings.insert(handle.0, listing);
            }
            Ok(())
        });
        if let Err(error) = listed {
            return reply.error(error.into());
        }
        for (index, (name, inode, kind)) in listings[&handle.0].iter().enumerate().skip(offset as usize) {
            if reply.add(INodeNo(*inode), index as u64 + 1, *kind, name) {
                break;
            }
        }
        reply.ok();
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.listings.lock().remove(&handle.0);
        reply.ok();
    }
}
