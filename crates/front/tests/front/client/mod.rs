//! A model of a FUSE client, in three manners, over a backend directory that outlives it.
//! It is a process of its own and kills itself at a planned step, so its crash is a real one.

mod bucket;
mod fate;
mod local;
mod requests;

use std::{
    ffi::{OsStr, OsString},
    io,
    path::{Path, PathBuf},
    process,
    sync::Arc,
    thread,
    time::{Duration, SystemTime},
};

use api::fuse_client::{Inodes, Storing, Traits};
use fuser::{Config, FileAttr, FileType, MountOption, Session, SessionACL};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use self::{bucket::Bucket, fate::Fate, local::Local, requests::Requests};
use crate::{journal::Journal, processes::Line};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Manner {
    /// Each call goes straight to the backend. It has links.
    Bindfs,
    /// A file is uploaded by `close`, `fsync` and `truncate`. A rename is a copy and a deletion.
    S3fs,
    /// A file is uploaded some time after its last `close`. The backend has no empty directories.
    Rclone,
}

impl Manner {
    pub const ALL: [Self; 3] = [Self::Bindfs, Self::S3fs, Self::Rclone];

    pub fn traits(self) -> Traits {
        let (storing, inodes) = match self {
            Self::Bindfs => (Storing::AtOnce, Inodes::Reused),
            Self::S3fs => (Storing::AtClose, Inodes::Invented),
            Self::Rclone => (Storing::Cached, Inodes::Invented),
        };
        Traits { storing, inodes, has_locks: false }
    }
}

/// What one client is to do.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub manner: Manner,
    /// Holds `backend` and the journal.
    pub dir: PathBuf,
    pub mount: PathBuf,
    pub generation: u64,
    pub seed: u64,
    /// How many steps it lives. See [`Fate`].
    pub life: Option<u64>,
}

/// What differs between the manners. Files are named by their inode numbers on the client's mount.
trait Store: Send {
    fn lookup(&mut self, parent: u64, name: &OsStr) -> io::Result<FileAttr>;
    fn forget(&mut self, _inode: u64, _lookups: u64) {}
    fn attributes(&mut self, inode: u64) -> io::Result<FileAttr>;
    fn list(&mut self, inode: u64) -> io::Result<Vec<(OsString, u64, FileType)>>;
    fn truncate(&mut self, inode: u64, size: u64) -> io::Result<()>;
    fn set_mtime(&mut self, inode: u64, mtime: SystemTime) -> io::Result<()>;
    fn set_mode(&mut self, inode: u64, mode: u32) -> io::Result<()>;
    fn create(&mut self, parent: u64, name: &OsStr, mode: u32) -> io::Result<()>;
    fn mkdir(&mut self, parent: u64, name: &OsStr, mode: u32) -> io::Result<()>;
    fn unlink(&mut self, parent: u64, name: &OsStr) -> io::Result<()>;
    fn rmdir(&mut self, parent: u64, name: &OsStr) -> io::Result<()>;
    fn rename(&mut self, from: (u64, &OsStr), to: (u64, &OsStr), flags: u32) -> io::Result<()>;
    fn read(&mut self, inode: u64, offset: u64, size: usize) -> io::Result<Vec<u8>>;
    fn write(&mut self, inode: u64, offset: u64, bytes: &[u8]) -> io::Result<()>;
    fn opened(&mut self, _inode: u64) {}
    fn released(&mut self, _inode: u64) {}

    /// For a `close` or an `fsync` of a handle that can write, or that has created the file.
    fn flush(&mut self, _inode: u64) -> io::Result<()> {
        Ok(())
    }

    fn link(&mut self, _inode: u64, _parent: u64, _name: &OsStr) -> io::Result<()> {
        fail(libc::EOPNOTSUPP)
    }

    fn symlink(&mut self, _parent: u64, _name: &OsStr, _target: &Path) -> io::Result<()> {
        fail(libc::EOPNOTSUPP)
    }

    fn readlink(&mut self, _inode: u64) -> io::Result<Vec<u8>> {
        fail(libc::EINVAL)
    }

    fn upload_what_is_due(&mut self) {}

    fn is_stored(&self, _path: &Path) -> bool {
        true
    }
}

/// Reads a [`Plan`], mounts, and sends its process id. Then it says for each list of paths which are stored.
pub fn serve(mut keeper: Line) {
    let plan: Plan = keeper.receive().unwrap();
    rustix::process::umask(rustix::fs::Mode::empty());
    let fate = Arc::new(Fate::new(Journal::open(&plan.dir), plan.life));
    let mut config = Config::default();
    config.acl = SessionACL::All;
    config.mount_options.push(MountOption::FSName("model".into()));
    let store: Arc<Mutex<dyn Store>> = if plan.manner == Manner::Bindfs {
        config.mount_options.push(MountOption::DefaultPermissions);
        Arc::new(Mutex::new(Local::new(&plan.dir.join("backend"))))
    } else {
        Arc::new(Mutex::new(Bucket::new(&plan, fate.clone())))
    };
    let session = Session::new(Requests::new(store.clone(), fate), &plan.mount, &config).unwrap();
    thread::spawn(move || session.run());
    if plan.manner == Manner::Rclone {
        let store = store.clone();
        thread::spawn(move || {
            loop {
                thread::sleep(Duration::from_millis(2));
                store.lock().upload_what_is_due();
            }
        });
    }
    keeper.send(&process::id()).unwrap();
    while let Some(paths) = keeper.receive::<Vec<PathBuf>>() {
        let is_stored = |path: &PathBuf| store.lock().is_stored(path.strip_prefix("/").unwrap_or(path));
        keeper.send(&Vec::from_iter(paths.iter().map(is_stored))).unwrap();
    }
}

fn fail<T>(errno: i32) -> io::Result<T> {
    Err(io::Error::from_raw_os_error(errno))
}

fn attributes(inode: u64, kind: FileType, mode: u32, size: u64, mtime: SystemTime) -> FileAttr {
    FileAttr {
        ino: fuser::INodeNo(inode),
        size,
        blocks: size.div_ceil(512),
        atime: mtime,
        mtime,
        ctime: mtime,
        crtime: mtime,
        kind,
        perm: (mode & 0o7777) as u16,
        nlink: 1,
        uid: 0,
        gid: 0,
        rdev: 0,
        blksize: 4096,
        flags: 0,
    }
}
