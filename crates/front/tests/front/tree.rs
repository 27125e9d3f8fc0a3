//! All that a directory holds, as a value that can be compared.
//! The backend changes while it is read, so a failure to read is an ordinary result.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    path::{Path, PathBuf},
};

#[derive(Debug, PartialEq)]
enum Entry {
    Directory,
    File { size: usize, hash: u64 },
    Symlink(PathBuf),
}

pub struct Tree(BTreeMap<PathBuf, Entry>);

impl Tree {
    pub fn read(top: &Path) -> io::Result<Self> {
        let mut entries = BTreeMap::new();
        let mut unread = vec![top.to_owned()];
        while let Some(directory) = unread.pop() {
            for found in fs::read_dir(directory)? {
                let path = found?.path();
                let kind = fs::symlink_metadata(&path)?.file_type();
                let entry = if kind.is_dir() {
                    unread.push(path.clone());
                    Entry::Directory
                } else if kind.is_symlink() {
                    Entry::Symlink(fs::read_link(&path)?)
                } else {
                    let bytes = fs::read(&path)?;
                    Entry::File { size: bytes.len(), hash: xxhash_rust::xxh3::xxh3_64(&bytes) }
                };
                entries.insert(path.strip_prefix(top).unwrap().to_owned(), entry);
            }
        }
        Ok(Self(entries))
    }

    pub fn drop_directories(&mut self) {
        self.0.retain(|_, entry| *entry != Entry::Directory);
    }

    pub fn differences(&self, expected: &Self) -> Vec<String> {
        let paths = BTreeSet::from_iter(self.0.keys().chain(expected.0.keys()));
        let describe = |path: &PathBuf| {
            let found = self.0.get(path);
            let expected = expected.0.get(path);
            (found != expected).then(|| format!("{} is {found:?} and not {expected:?}", path.display()))
        };
        paths.into_iter().filter_map(describe).collect()
    }
}
