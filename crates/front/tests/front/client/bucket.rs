//! The manners of s3fs and rclone. Each file on the backend is an object, which an upload replaces whole and at once.
//! A changed file is a draft in memory until then, and a crash loses the drafts.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ffi::{OsStr, OsString},
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::{FileExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use fuser::{FileAttr, FileType};

use super::{
    Manner, Plan, Store, attributes, fail,
    fate::{CHANGE, Fate, HALFWAY},
};

const ROOT: u64 = 1;
/// In milliseconds. It is as long as some dozens of random calls take, so that crashes meet files on both sides.
const LONGEST_UPLOAD_DELAY: u64 = 60;

struct Draft {
    bytes: Vec<u8>,
    mode: u32,
    mtime: SystemTime,
}

impl Draft {
    fn of(object: &Path) -> io::Result<Self> {
        let found = fs::metadata(object)?;
        Ok(Self { bytes: fs::read(object)?, mode: found.mode(), mtime: found.modified()? })
    }

    fn grow_to(&mut self, size: usize) {
        // `resize` is slow in a debug build.
        self.bytes.extend_from_slice(&vec![0; size.saturating_sub(self.bytes.len())]);
    }
}

#[derive(Default)]
struct Node {
    /// `None` once it is deleted.
    path: Option<PathBuf>,
    is_directory: bool,
    draft: Option<Draft>,
    handles: u32,
}

pub struct Bucket {
    manner: Manner,
    backend: PathBuf,
    /// Where an upload is until it is whole.
    partial: PathBuf,
    fate: Arc<Fate>,
    random: fastrand::Rng,
    nodes: HashMap<u64, Node>,
    inodes: BTreeMap<PathBuf, u64>,
    last_inode: u64,
    uploads: BTreeMap<u64, Instant>,
}

impl Bucket {
    pub fn new(plan: &Plan, fate: Arc<Fate>) -> Self {
        let root = Node { path: Some(PathBuf::new()), is_directory: true, ..Node::default() };
        Self {
            manner: plan.manner,
            backend: plan.dir.join("backend"),
            partial: plan.dir.join("partial"),
            fate,
            random: fastrand::Rng::with_seed(plan.seed),
            nodes: HashMap::from([(ROOT, root)]),
            inodes: BTreeMap::from([(PathBuf::new(), ROOT)]),
            // The ranges of two generations overlap, so one number can name different files.
            last_inode: ROOT + plan.generation % 7,
            uploads: BTreeMap::new(),
        }
    }

    fn node(&mut self, inode: u64) -> &mut Node {
        self.nodes.get_mut(&inode).unwrap()
    }

    fn path(&self, inode: u64) -> io::Result<PathBuf> {
        self.nodes[&inode].path.clone().map_or(fail(libc::ENOENT), Ok)
    }

    fn object(&self, inode: u64) -> io::Result<PathBuf> {
        Ok(self.backend.join(self.path(inode)?))
    }

    fn add(&mut self, path: PathBuf, is_directory: bool, draft: Option<Draft>) -> u64 {
        self.last_inode += 1;
        self.inodes.insert(path.clone(), self.last_inode);
        self.nodes.insert(self.last_inode, Node { path: Some(path), is_directory, draft, handles: 0 });
        self.last_inode
    }

    fn find(&mut self, path: &Path) -> io::Result<u64> {
        if let Some(inode) = self.inodes.get(path) {
            return Ok(*inode);
        }
        let is_directory = fs::symlink_metadata(self.backend.join(path))?.is_dir();
        Ok(self.add(path.into(), is_directory, None))
    }

    fn rounded(&self, time: SystemTime) -> SystemTime {
        if self.manner == Manner::Rclone {
            return time;
        }
        SystemTime::UNIX_EPOCH + Duration::from_secs(time.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs())
    }

    fn draft(&mut self, inode: u64) -> io::Result<&mut Draft> {
        if self.node(inode).draft.is_none() {
            self.node(inode).draft = Some(Draft::of(&self.object(inode)?)?);
        }
        Ok(self.node(inode).draft.as_mut().unwrap())
    }

    fn put(&self, path: &Path, draft: &Draft) -> io::Result<()> {
        let mut file = File::create(&self.partial)?;
        file.write_all(&draft.bytes)?;
        file.set_permissions(Permissions::from_mode(draft.mode))?;
        file.set_modified(draft.mtime)?;
        self.move_object(&self.partial, path)
    }

    fn move_object(&self, object: &Path, path: &Path) -> io::Result<()> {
        let target = self.backend.join(path);
        if self.manner == Manner::Rclone {
            fs::create_dir_all(target.parent().unwrap())?;
        }
        fs::rename(object, target)
    }

    /// Takes the directories above `path` off rclone's backend, if they are empty now.
    fn prune(&self, path: &Path) {
        if self.manner == Manner::Rclone {
            for parent in path.ancestors().skip(1).filter(|parent| *parent != Path::new("")) {
                let _ = fs::remove_dir(self.backend.join(parent));
            }
        }
    }

    fn upload(&mut self, inode: u64) -> io::Result<()> {
        if let Node { path: Some(path), draft: Some(draft), .. } = &self.nodes[&inode] {
            self.put(path, draft)?;
            self.fate.journal.note_detail(format_args!("uploaded {path:?}, {} bytes", draft.bytes.len()));
            self.node(inode).draft = None;
        }
        Ok(())
    }

    fn plan_upload(&mut self, inode: u64) {
        let node = &self.nodes[&inode];
        if self.manner == Manner::Rclone && node.handles == 0 && node.draft.is_some() {
            let delay = Duration::from_millis(self.random.u64(..=LONGEST_UPLOAD_DELAY));
            self.uploads.insert(inode, Instant::now() + delay);
        }
    }

    /// Takes the name from a file or directory. An open file lives on as a draft.
    fn drop_name(&mut self, inode: u64) -> io::Result<()> {
        if self.node(inode).handles > 0 {
            self.draft(inode)?;
        }
        let path = self.node(inode).path.take().unwrap();
        self.inodes.remove(&path);
        Ok(())
    }

    fn rename_on_backend(&self, from: &Path, to: &Path) -> io::Result<()> {
        let source = self.backend.join(from);
        if source.is_dir() {
            if self.manner == Manner::S3fs {
                fs::create_dir_all(self.backend.join(to))?;
            }
            for name in names_in(&source) {
                self.fate.pass(HALFWAY, format_args!("before moving {name:?} from {from:?} to {to:?}"));
                self.rename_on_backend(&from.join(&name), &to.join(&name))?;
            }
            if self.manner == Manner::S3fs {
                self.fate.pass(HALFWAY, format_args!("before removing {from:?}, which has moved to {to:?}"));
                fs::remove_dir(source)?;
            }
        } else if self.manner == Manner::S3fs {
            self.put(to, &Draft::of(&source)?)?;
            self.fate.pass(HALFWAY, format_args!("after copying {from:?} to {to:?}"));
            fs::remove_file(source)?;
        } else if source.exists() {
            self.move_object(&source, to)?;
            self.prune(from);
        }
        Ok(())
    }
}

fn names_in(directory: &Path) -> BTreeSet<OsString> {
    fs::read_dir(directory).into_iter().flatten().map(|entry| entry.unwrap().file_name()).collect()
}

impl Store for Bucket {
    fn lookup(&mut self, parent: u64, name: &OsStr) -> io::Result<FileAttr> {
        let inode = self.find(&self.path(parent)?.join(name))?;
        self.attributes(inode)
    }

    fn attributes(&mut self, inode: u64) -> io::Result<FileAttr> {
        let node = &self.nodes[&inode];
        if node.is_directory {
            return Ok(attributes(inode, FileType::Directory, 0o755, 0, SystemTime::UNIX_EPOCH));
        }
        if let Some(draft) = &node.draft {
            return Ok(attributes(inode, FileType::RegularFile, draft.mode, draft.bytes.len() as u64, draft.mtime));
        }
        let found = fs::metadata(self.object(inode)?)?;
        Ok(attributes(inode, FileType::RegularFile, found.mode(), found.len(), self.rounded(found.modified()?)))
    }

    fn list(&mut self, inode: u64) -> io::Result<Vec<(OsString, u64, FileType)>> {
        let directory = self.path(inode)?;
        for name in names_in(&self.backend.join(&directory)) {
            self.find(&directory.join(name))?;
        }
        let describe = |(path, inode): (&PathBuf, &u64)| {
            let kind = if self.nodes[inode].is_directory { FileType::Directory } else { FileType::RegularFile };
            (path.file_name().unwrap().to_owned(), *inode, kind)
        };
        Ok(self.inodes.iter().filter(|(path, _)| path.parent() == Some(&directory)).map(describe).collect())
    }

    fn truncate(&mut self, inode: u64, size: u64) -> io::Result<()> {
        let now = self.rounded(SystemTime::now());
        let draft = self.draft(inode)?;
        draft.bytes.truncate(size as usize);
        draft.grow_to(size as usize);
        draft.mtime = now;
        self.plan_upload(inode);
        self.flush(inode)
    }

    fn set_mtime(&mut self, inode: u64, mtime: SystemTime) -> io::Result<()> {
        let mtime = self.rounded(mtime);
        match self.node(inode) {
            Node { is_directory: true, .. } => {}
            Node { draft: Some(draft), .. } => draft.mtime = mtime,
            _ => File::open(self.object(inode)?)?.set_modified(mtime)?,
        }
        Ok(())
    }

    fn set_mode(&mut self, inode: u64, mode: u32) -> io::Result<()> {
        match self.node(inode) {
            Node { is_directory: true, .. } => {}
            Node { draft: Some(draft), .. } => draft.mode = mode,
            _ => fs::set_permissions(self.object(inode)?, Permissions::from_mode(mode))?,
        }
        Ok(())
    }

    fn create(&mut self, parent: u64, name: &OsStr, mode: u32) -> io::Result<()> {
        let path = self.path(parent)?.join(name);
        if self.find(&path).is_ok() {
            return fail(libc::EEXIST);
        }
        let draft = Draft { bytes: Vec::new(), mode, mtime: self.rounded(SystemTime::now()) };
        self.add(path, false, Some(draft));
        Ok(())
    }

    fn mkdir(&mut self, parent: u64, name: &OsStr, _mode: u32) -> io::Result<()> {
        let path = self.path(parent)?.join(name);
        if self.find(&path).is_ok() {
            return fail(libc::EEXIST);
        }
        if self.manner == Manner::S3fs {
            fs::create_dir(self.backend.join(&path))?;
        }
        self.add(path, true, None);
        Ok(())
    }

    fn unlink(&mut self, parent: u64, name: &OsStr) -> io::Result<()> {
        let path = self.path(parent)?.join(name);
        let inode = self.find(&path)?;
        self.drop_name(inode)?;
        if self.backend.join(&path).exists() {
            fs::remove_file(self.backend.join(&path))?;
            self.prune(&path);
        }
        Ok(())
    }

    fn rmdir(&mut self, parent: u64, name: &OsStr) -> io::Result<()> {
        let path = self.path(parent)?.join(name);
        let inode = self.find(&path)?;
        if !self.list(inode)?.is_empty() {
            return fail(libc::ENOTEMPTY);
        }
        if self.backend.join(&path).exists() {
            fs::remove_dir(self.backend.join(&path))?;
        }
        self.drop_name(inode)
    }

    fn rename(&mut self, from: (u64, &OsStr), to: (u64, &OsStr), flags: u32) -> io::Result<()> {
        if flags != 0 {
            return fail(libc::EINVAL);
        }
        let from = self.path(from.0)?.join(from.1);
        let to = self.path(to.0)?.join(to.1);
        let source = self.find(&from)?;
        if let Ok(target) = self.find(&to) {
            if self.node(target).is_directory && !self.list(target)?.is_empty() {
                return fail(libc::ENOTEMPTY);
            }
            self.drop_name(target)?;
        }
        // s3fs uploads an open file before it copies it.
        self.flush(source)?;
        self.rename_on_backend(&from, &to)?;
        let moved = Vec::from_iter(self.inodes.extract_if(.., |path, _| path.starts_with(&from)));
        for (old, inode) in moved {
            let new = PathBuf::from_iter(to.iter().chain(old.strip_prefix(&from).unwrap()));
            self.inodes.insert(new.clone(), inode);
            self.node(inode).path = Some(new);
        }
        Ok(())
    }

    fn read(&mut self, inode: u64, offset: u64, size: usize) -> io::Result<Vec<u8>> {
        if let Some(draft) = &self.nodes[&inode].draft {
            let rest = draft.bytes.get(offset as usize..).unwrap_or_default();
            return Ok(rest[..size.min(rest.len())].to_vec());
        }
        let mut bytes = vec![0; size];
        let count = File::open(self.object(inode)?)?.read_at(&mut bytes, offset)?;
        bytes.truncate(count);
        Ok(bytes)
    }

    fn write(&mut self, inode: u64, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let now = self.rounded(SystemTime::now());
        let draft = self.draft(inode)?;
        let end = offset as usize + bytes.len();
        draft.grow_to(end);
        draft.bytes[offset as usize..end].copy_from_slice(bytes);
        draft.mtime = now;
        Ok(())
    }

    fn opened(&mut self, inode: u64) {
        self.node(inode).handles += 1;
        self.uploads.remove(&inode);
    }

    fn released(&mut self, inode: u64) {
        self.node(inode).handles -= 1;
        self.plan_upload(inode);
    }

    fn flush(&mut self, inode: u64) -> io::Result<()> {
        if self.manner == Manner::S3fs { self.upload(inode) } else { Ok(()) }
    }

    fn upload_what_is_due(&mut self) {
        let now = Instant::now();
        for (inode, _) in Vec::from_iter(self.uploads.extract_if(.., |_, due| *due <= now)) {
            self.fate.pass(CHANGE, format_args!("before the upload of {:?}", self.nodes[&inode].path));
            self.upload(inode).unwrap();
            self.fate.pass(CHANGE, format_args!("after the upload of {:?}", self.nodes[&inode].path));
        }
    }

    fn is_stored(&self, path: &Path) -> bool {
        self.inodes.get(path).is_none_or(|inode| self.nodes[inode].draft.is_none())
    }
}
