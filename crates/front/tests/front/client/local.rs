//! The manner of bindfs: each call goes straight to the backend, whose inode numbers the mount shows.
//! A file is held by descriptor for as long as the kernel knows it. Only then can its number be used again.

use std::{
    collections::HashMap,
    ffi::{OsStr, OsString},
    fs::{self, DirBuilder, File, Permissions},
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::{DirBuilderExt, DirEntryExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    },
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use fuser::{FileAttr, FileType};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, RenameFlags};

use super::{Store, attributes};

const ROOT: u64 = 1;

struct Node {
    file: File,
    lookups: u64,
}

pub struct Local(HashMap<u64, Node>);

fn hold(path: &Path) -> io::Result<File> {
    let held: OwnedFd = rustix::fs::open(path, OFlags::PATH | OFlags::NOFOLLOW, Mode::empty())?;
    Ok(held.into())
}

impl Local {
    pub fn new(backend: &Path) -> Self {
        Self(HashMap::from([(ROOT, Node { file: hold(backend).unwrap(), lookups: 1 })]))
    }

    fn path(&self, inode: u64) -> PathBuf {
        format!("/proc/self/fd/{}", self.0[&inode].file.as_raw_fd()).into()
    }

    fn writable(&self, inode: u64) -> io::Result<File> {
        File::options().write(true).open(self.path(inode))
    }
}

impl Store for Local {
    fn lookup(&mut self, parent: u64, name: &OsStr) -> io::Result<FileAttr> {
        let file = hold(&self.path(parent).join(name))?;
        let inode = file.metadata()?.ino();
        self.0.entry(inode).or_insert(Node { file, lookups: 0 }).lookups += 1;
        self.attributes(inode)
    }

    fn forget(&mut self, inode: u64, lookups: u64) {
        let node = self.0.get_mut(&inode).unwrap();
        node.lookups -= lookups;
        if node.lookups == 0 {
            self.0.remove(&inode);
        }
    }

    fn attributes(&mut self, inode: u64) -> io::Result<FileAttr> {
        let found = self.0[&inode].file.metadata()?;
        let kind = FileType::from_std(found.file_type()).unwrap();
        let ctime = SystemTime::UNIX_EPOCH + Duration::new(found.ctime() as u64, found.ctime_nsec() as u32);
        let common = attributes(inode, kind, found.mode(), found.len(), found.modified()?);
        Ok(FileAttr { nlink: found.nlink() as u32, ctime, ..common })
    }

    fn list(&mut self, inode: u64) -> io::Result<Vec<(OsString, u64, FileType)>> {
        let describe = |entry: io::Result<fs::DirEntry>| {
            let entry = entry?;
            Ok((entry.file_name(), entry.ino(), FileType::from_std(entry.file_type()?).unwrap()))
        };
        fs::read_dir(self.path(inode))?.map(describe).collect()
    }

    fn truncate(&mut self, inode: u64, size: u64) -> io::Result<()> {
        self.writable(inode)?.set_len(size)
    }

    fn set_mtime(&mut self, inode: u64, mtime: SystemTime) -> io::Result<()> {
        File::open(self.path(inode))?.set_modified(mtime)
    }

    fn set_mode(&mut self, inode: u64, mode: u32) -> io::Result<()> {
        fs::set_permissions(self.path(inode), Permissions::from_mode(mode))
    }

    fn create(&mut self, parent: u64, name: &OsStr, mode: u32) -> io::Result<()> {
        File::options().write(true).create_new(true).mode(mode).open(self.path(parent).join(name)).map(drop)
    }

    fn mkdir(&mut self, parent: u64, name: &OsStr, mode: u32) -> io::Result<()> {
        DirBuilder::new().mode(mode).create(self.path(parent).join(name))
    }

    fn unlink(&mut self, parent: u64, name: &OsStr) -> io::Result<()> {
        fs::remove_file(self.path(parent).join(name))
    }

    fn rmdir(&mut self, parent: u64, name: &OsStr) -> io::Result<()> {
        fs::remove_dir(self.path(parent).join(name))
    }

    fn rename(&mut self, from: (u64, &OsStr), to: (u64, &OsStr), flags: u32) -> io::Result<()> {
        let flags = RenameFlags::from_bits_retain(flags);
        Ok(rustix::fs::renameat_with(&self.0[&from.0].file, from.1, &self.0[&to.0].file, to.1, flags)?)
    }

    fn read(&mut self, inode: u64, offset: u64, size: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; size];
        let count = File::open(self.path(inode))?.read_at(&mut bytes, offset)?;
        bytes.truncate(count);
        Ok(bytes)
    }

    fn write(&mut self, inode: u64, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.writable(inode)?.write_all_at(bytes, offset)
    }

    fn link(&mut self, inode: u64, parent: u64, name: &OsStr) -> io::Result<()> {
        Ok(rustix::fs::linkat(CWD, self.path(inode), &self.0[&parent].file, name, AtFlags::SYMLINK_FOLLOW)?)
    }

    fn symlink(&mut self, parent: u64, name: &OsStr, target: &Path) -> io::Result<()> {
        std::os::unix::fs::symlink(target, self.path(parent).join(name))
    }

    fn readlink(&mut self, inode: u64) -> io::Result<Vec<u8>> {
        Ok(rustix::fs::readlinkat(&self.0[&inode].file, "", Vec::new())?.into_bytes())
    }
}
