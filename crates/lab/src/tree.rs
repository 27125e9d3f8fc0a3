//! A tree with one of everything that a backup must keep, and a description by which two trees compare.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, chown, lchown, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use rustix::fs::{CWD, FileType, Mode, XattrFlags, lgetxattr, llistxattr, makedev, mknodat, setxattr};
use sha2::{Digest, Sha256};

use crate::files;

/// Of the file `sparse`, which has a few bytes in its middle. It is more than a test's volume has.
const SPARSE: u64 = 80 << 20;

/// The owner may do all, user 4242 may read, and nobody else anything. From include/uapi/linux/posix_acl_xattr.h.
fn acl() -> Vec<u8> {
    let entries: [(u16, u16, u32); 5] = [(1, 7, !0), (2, 4, 4242), (4, 0, !0), (0x10, 4, !0), (0x20, 0, !0)];
    let entry = |(tag, rights, id): (u16, u16, u32)| {
        [&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat()
    };
    2u32.to_le_bytes().into_iter().chain(entries.into_iter().flat_map(entry)).collect()
}

pub fn fill(root: &Path) -> Result<()> {
    let at = |name: &str| root.join(name);
    fs::create_dir_all(at("deep/er/empty"))?;
    fs::write(at("kept"), "precious\n")?;
    fs::write(at("deep/random"), Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(1 << 20)))?;
    for name in ["empty", "with space,\"quote\" and\nnewline", "--größe", "secret", "program", "listed", "deep/er/old"]
    {
        fs::write(at(name), name.trim_start_matches("empty"))?;
    }
    fs::write(root.join(OsStr::from_bytes(b"latin-\xe9")), "no UTF-8")?;
    let sparse = File::create(at("sparse"))?;
    sparse.set_len(SPARSE)?;
    sparse.write_all_at(b"middle", SPARSE / 2)?;

    fs::hard_link(at("deep/random"), at("same"))?;
    symlink("/etc/passwd", at("outward"))?;
    symlink("nowhere", at("dangling"))?;
    lchown(at("dangling"), Some(7), Some(8))?;
    mknodat(CWD, at("pipe"), FileType::Fifo, Mode::RUSR, 0)?;
    mknodat(CWD, at("null"), FileType::CharacterDevice, Mode::RUSR, makedev(1, 3))?;

    for (name, owner, mode) in
        [("secret", 70_000, 0), ("program", 1234, 0o4755), ("deep", 5, 0o3775), ("", 999, 0o2757)]
    {
        chown(at(name), Some(owner), Some(owner + 1))?;
        fs::set_permissions(at(name), Permissions::from_mode(mode))?;
    }
    // It is CAP_NET_RAW, which the kernel drops when the file's owner changes.
    let capability = [[1, 0, 0, 2], [0, 0x20, 0, 0], [0; 4], [0; 4], [0; 4]].concat();
    for (name, key, value) in [
        ("kept", "user.colour", b"blue\0\xff".to_vec()),
        ("deep", "trusted.mark", b"1".to_vec()),
        ("program", "security.capability", capability),
        ("listed", "system.posix_acl_access", acl()),
        // What is in it already must not inherit this.
        ("deep/er", "system.posix_acl_default", acl()),
    ] {
        setxattr(at(name), key, &value, XattrFlags::empty())?;
    }
    Ok(File::open(at("deep/er/old"))?.set_modified(SystemTime::UNIX_EPOCH + Duration::new(86_400, 123_456_789))?)
}

/// All that must come back of each entry, by its path.
pub fn describe(root: &Path) -> Result<BTreeMap<PathBuf, String>> {
    let mut all = BTreeMap::new();
    let mut left = vec![root.to_owned()];
    while let Some(path) = left.pop() {
        let found = fs::symlink_metadata(&path)?;
        let contents = if found.is_dir() {
            left.extend(files::list(&path).into_iter().filter(|entry| *entry != root.join("lost+found")));
            String::new()
        } else if found.is_file() {
            let has_holes = found.blocks() * 512 + SPARSE / 2 < found.len();
            format!("{:x?}, {} links, holes {has_holes}", &Sha256::digest(fs::read(&path)?)[..8], found.nlink())
        } else {
            format!("{:?}, device {}", fs::read_link(&path).ok(), found.rdev())
        };
        let owner = format!("{}:{} {:o}", found.uid(), found.gid(), found.mode());
        let text = format!("{owner} {}.{} {contents} {:?}", found.mtime(), found.mtime_nsec(), attributes(&path)?);
        all.insert(path.strip_prefix(root)?.into(), text);
    }
    Ok(all)
}

fn attributes(path: &Path) -> Result<BTreeMap<String, Vec<u8>>> {
    let (mut names, mut value) = ([0; 4096], [0; 4096]);
    let length = llistxattr(path, &mut names)?;
    let mut all = BTreeMap::new();
    for name in String::from_utf8_lossy(&names[..length]).split_terminator('\0') {
        let length = lgetxattr(path, name, &mut value)?;
        all.insert(name.to_owned(), value[..length].to_vec());
    }
    Ok(all)
}
