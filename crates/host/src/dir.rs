//! A directory held by descriptor. Its entries are reached by name, following no link, so a disk
//! that is mounted over it half-way through a job cannot redirect the rest of that job.

use std::{
    fs::File,
    io::{Read, Write},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, AtFlags, Mode, OFlags, RenameFlags, ResolveFlags},
    io::Errno,
};

use crate::{
    Context, DeviceNumber, Result,
    error::if_present,
    filesystem::{self, Usage},
};

const DIRECTORY: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);
const FILE: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC);
const PRIVATE_FILE: Mode = Mode::RUSR.union(Mode::WUSR);
/// The unit of `st_blocks`, whatever the filesystem's block size.
const STAT_BLOCK: u64 = 512;
/// A record has some 300 bytes, and the longest list of an export's clients fits into one API object.
const LARGEST_FILE: u64 = 4 << 20;

#[derive(Debug)]
pub struct Dir {
    fd: File,
    /// For messages only.
    path: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FileSize {
    pub length: u64,
    pub allocated: u64,
}

impl Dir {
    /// Opens the directory that stands for `/` in [`Dir::resolve`], such as `/proc/1/root`.
    pub fn root(path: &Path) -> Result<Self> {
        let fd = fs::open(path, DIRECTORY, Mode::empty()).context(|| format!("open {}", path.display()))?;
        Ok(Self { fd: fd.into(), path: "/".into() })
    }

    /// Opens `path` as a process whose root is this directory would. Links cannot lead out.
    pub fn resolve(&self, path: &Path) -> Result<Option<Self>> {
        Ok(self.open_in_root(path, DIRECTORY)?.map(|fd| self.child(path, fd)))
    }

    /// Reads the file at `path`, which is resolved in the same way.
    pub(crate) fn read_text(&self, path: &Path) -> Result<Option<String>> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let Some(fd) = self.open_in_root(path, flags)? else { return Ok(None) };
        let mut bytes = Vec::new();
        File::from(fd).take(LARGEST_FILE).read_to_end(&mut bytes).context(|| self.step("read", path))?;
        Ok(Some(String::from_utf8_lossy(&bytes).into_owned()))
    }

    fn open_in_root(&self, path: &Path, flags: OFlags) -> Result<Option<OwnedFd>> {
        loop {
            match fs::openat2(&self.fd, path, flags, Mode::empty(), ResolveFlags::IN_ROOT) {
                // The kernel asks for another try when any mount or rename races with a "..".
                Err(Errno::AGAIN) => {}
                result => return if_present(result).context(|| format!("open {}", path.display())),
            }
        }
    }

    /// Like [`Dir::resolve`], but makes what is missing, as `mkdir -p` does.
    pub fn resolve_or_create(&self, path: &Path) -> Result<Self> {
        if let Some(found) = self.resolve(path)? {
            return Ok(found);
        }
        let (parent, name) =
            path.parent().zip(path.file_name()).ok_or(Errno::NOENT).context(|| self.step("make", path))?;
        self.resolve_or_create(parent)?.create_dir(Path::new(name), 0o755)
    }

    pub fn open_dir(&self, name: impl AsRef<Path>) -> Result<Self> {
        let name = name.as_ref();
        let fd = fs::openat(&self.fd, name, DIRECTORY | OFlags::NOFOLLOW, Mode::empty());
        Ok(self.child(name, fd.context(|| self.step("open", name))?))
    }

    /// Opens the subdirectory, after making it durably if it is missing.
    pub fn create_dir(&self, name: impl AsRef<Path>, mode: u32) -> Result<Self> {
        match fs::mkdirat(&self.fd, name.as_ref(), Mode::from_raw_mode(mode)) {
            Ok(()) => self.sync()?,
            Err(Errno::EXIST) => {}
            Err(error) => return Err(error).context(|| self.step("make", &name)),
        }
        self.open_dir(name)
    }

    /// Gives the directory itself whichever of these are named, and returns whether that changed it.
    pub fn set_access(&self, uid: Option<u32>, gid: Option<u32>, mode: Option<u32>) -> Result<bool> {
        let set = || {
            let found = fs::fstat(&self.fd)?;
            let uid = uid.filter(|uid| *uid != found.st_uid);
            let gid = gid.filter(|gid| *gid != found.st_gid);
            let mode = mode.filter(|mode| *mode != found.st_mode & 0o7777);
            if uid.is_some() || gid.is_some() {
                fs::fchown(&self.fd, uid.map(fs::Uid::from_raw), gid.map(fs::Gid::from_raw))?;
            }
            if let Some(mode) = mode {
                fs::fchmod(&self.fd, Mode::from_raw_mode(mode))?;
            }
            rustix::io::Result::Ok(uid.is_some() || gid.is_some() || mode.is_some())
        };
        set().context(|| self.step("set the owner and mode of", ""))
    }

    pub fn names(&self) -> Result<Vec<String>> {
        let entries = fs::Dir::read_from(&self.fd).and_then(Iterator::collect::<rustix::io::Result<Vec<_>>>);
        let entries = entries.context(|| self.step("list", ""))?;
        let names = entries.iter().map(|entry| entry.file_name().to_string_lossy().into_owned());
        Ok(names.filter(|name| name != "." && name != "..").collect())
    }

    pub fn size_of(&self, name: &str) -> Result<Option<FileSize>> {
        let stat =
            if_present(fs::statat(&self.fd, name, AtFlags::SYMLINK_NOFOLLOW)).context(|| self.step("examine", name))?;
        Ok(stat.map(|stat| FileSize { length: stat.st_size as u64, allocated: stat.st_blocks as u64 * STAT_BLOCK }))
    }

    /// Opens a file for reading and writing.
    pub fn open_file(&self, name: &str) -> Result<Option<File>> {
        let fd = if_present(fs::openat(&self.fd, name, FILE | OFlags::RDWR, Mode::empty()));
        Ok(fd.context(|| self.step("open", name))?.map(File::from))
    }

    /// Fails if no file could be made here. It writes nothing, so it lets an idle disk sleep.
    pub fn ensure_writable(&self) -> Result<()> {
        fs::accessat(&self.fd, ".", fs::Access::WRITE_OK, AtFlags::empty()).context(|| self.step("write to", ""))
    }

    /// Makes a file that only its owner can open. Fails if the name is taken.
    pub fn create_file(&self, name: &str) -> Result<File> {
        let fd = fs::openat(&self.fd, name, FILE | OFlags::RDWR | OFlags::CREATE | OFlags::EXCL, PRIVATE_FILE);
        fd.map(File::from).context(|| self.step("make", name))
    }

    /// Makes a file that has no name, and goes when it is closed.
    pub fn unnamed_file(&self) -> Result<File> {
        let fd = fs::openat(&self.fd, ".", OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC, PRIVATE_FILE);
        fd.map(File::from).context(|| self.step("open a new file in", ""))
    }

    pub fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let read = || {
            let mut bytes = Vec::new();
            // Opening a pipe would wait for its writer.
            let file = File::from(fs::openat(&self.fd, name, FILE | OFlags::NONBLOCK, Mode::empty())?);
            match file.take(LARGEST_FILE + 1).read_to_end(&mut bytes)? as u64 {
                ..=LARGEST_FILE => Ok(bytes),
                _ => Err(std::io::Error::other("it has more than 4 MiB, so it is not ours; move it away")),
            }
        };
        if_present(read()).context(|| self.step("read", name))
    }

    /// Gives `name` this content, all or nothing. [`Dir::sync`] then makes the change durable.
    pub fn replace(&self, name: &str, content: &[u8]) -> Result<()> {
        let draft = Self::draft_of(name);
        self.remove_file(&draft)?;
        let mut file = self.create_file(&draft)?;
        let written = file.write_all(content).and_then(|()| file.sync_all());
        if written.is_err() {
            let _ = self.remove_file(&draft);
        }
        written.context(|| self.step("write", name))?;
        fs::renameat(&self.fd, &draft, &self.fd, name).context(|| self.step("replace", name))
    }

    /// The file that a crash in [`Dir::replace`] can leave behind.
    pub fn draft_of(name: &str) -> String {
        format!("{name}.new")
    }

    /// Renames a file. Fails if the new name is taken.
    pub fn rename(&self, from: &str, to: &str) -> Result<()> {
        match fs::renameat_with(&self.fd, from, &self.fd, to, RenameFlags::NOREPLACE) {
            // ZFS before 2.2 knows no flags.
            Err(Errno::INVAL) if self.size_of(to)?.is_none() => fs::renameat(&self.fd, from, &self.fd, to),
            result => result,
        }
        .context(|| self.step("rename", from))
    }

    /// Returns whether the file was there.
    pub fn remove_file(&self, name: &str) -> Result<bool> {
        let removed = if_present(fs::unlinkat(&self.fd, name, AtFlags::empty()));
        Ok(removed.context(|| self.step("remove", name))?.is_some())
    }

    /// Its path with no link in it, as the processes of its own mount namespace know it.
    pub fn real_path(&self) -> Result<PathBuf> {
        std::fs::read_link(format!("/proc/self/fd/{}", self.fd.as_raw_fd())).context(|| self.step("resolve", ""))
    }

    pub fn sync(&self) -> Result<()> {
        self.fd.sync_all().context(|| self.step("flush", ""))
    }

    /// The filesystem that holds the directory.
    pub fn device(&self) -> Result<DeviceNumber> {
        Ok(DeviceNumber::from_raw(self.fd.metadata().context(|| self.step("examine", ""))?.dev()))
    }

    pub(crate) fn is_mount_point(&self) -> Result<bool> {
        let stat = fs::statx(&self.fd, "", AtFlags::EMPTY_PATH, fs::StatxFlags::empty());
        Ok(stat.context(|| self.step("examine", ""))?.stx_attributes.contains(fs::StatxAttributes::MOUNT_ROOT))
    }

    /// The name of the directory's filesystem, if that cannot set space aside for a file.
    pub fn cannot_reserve(&self) -> Result<Option<&'static str>> {
        let stat = fs::fstatfs(&self.fd).context(|| self.step("examine", ""))?;
        Ok(filesystem::cannot_reserve(stat.f_type as u32))
    }

    /// Opens a file for appending, after making it if it is missing.
    pub(crate) fn append_to(&self, name: &str, mode: u32) -> Result<File> {
        let flags = FILE | OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE;
        fs::openat(&self.fd, name, flags, Mode::from_raw_mode(mode)).map(File::from).context(|| self.step("open", name))
    }

    /// How full the directory's filesystem is.
    pub fn usage(&self) -> Result<Usage> {
        fs::fstatvfs(&self.fd).map(Usage::from).context(|| self.step("measure", ""))
    }

    fn child(&self, name: &Path, fd: OwnedFd) -> Self {
        Self { fd: fd.into(), path: self.path.join(name) }
    }

    fn step(&self, verb: &str, name: impl AsRef<Path>) -> String {
        format!("{verb} {}", self.path.join(name).display())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn an_absolute_link_stays_beneath_the_root() {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir(root.path().join("disk")).unwrap();
        symlink("/disk", root.path().join("link")).unwrap();
        Dir::root(root.path()).unwrap().resolve_or_create(Path::new("/link/a/b")).unwrap();
        assert!(root.path().join("disk/a/b").is_dir());
    }

    #[test]
    fn a_link_in_place_of_a_file_is_an_error_not_an_absence() {
        let root = tempfile::tempdir().unwrap();
        symlink("elsewhere", root.path().join("file")).unwrap();
        let dir = Dir::root(root.path()).unwrap();
        assert!(dir.open_file("file").is_err());
        assert!(dir.open_file("other").unwrap().is_none());
    }

    #[test]
    fn a_huge_file_is_refused_unread() {
        let root = tempfile::tempdir().unwrap();
        File::create(root.path().join("huge")).unwrap().set_len(1 << 40).unwrap();
        assert!(Dir::root(root.path()).unwrap().read("huge").unwrap_err().to_string().contains("more than 4 MiB"));
    }

    #[test]
    fn a_rename_never_replaces_a_file() {
        let root = tempfile::tempdir().unwrap();
        let dir = Dir::root(root.path()).unwrap();
        dir.replace("a", b"new").unwrap();
        dir.replace("b", b"data").unwrap();
        assert!(dir.rename("a", "b").is_err());
        assert_eq!(dir.read("b").unwrap().unwrap(), b"data");
    }
}
