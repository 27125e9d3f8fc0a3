//! Files that have several names.

use std::{
    collections::HashSet,
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
};

use walkdir::WalkDir;

use crate::{Context, Result};

/// Leaves each file under `root` with one of its names. Nothing else may be using that directory.
pub fn keep_one_name(root: &File) -> Result<()> {
    let remove_others = || {
        let mut seen = HashSet::new();
        for entry in WalkDir::new(format!("/proc/self/fd/{}/", root.as_raw_fd())) {
            let entry = entry?;
            let metadata = entry.metadata()?;
            if seen.contains(&metadata.ino()) {
                fs::remove_file(entry.path())?;
            } else if metadata.nlink() > 1 && !metadata.is_dir() {
                seen.insert(metadata.ino());
            }
        }
        io::Result::Ok(())
    };
    remove_others().context(|| "part the hard links")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_file_keeps_one_name_and_no_link_is_followed() {
        let [inside, outside] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        for dir in [inside.path(), outside.path()] {
            fs::write(dir.join("a"), "data").unwrap();
            fs::write(dir.join("single"), "").unwrap();
            ["b", "c"].iter().for_each(|name| fs::hard_link(dir.join("a"), dir.join(name)).unwrap());
        }
        std::os::unix::fs::symlink(outside.path(), inside.path().join("link")).unwrap();
        keep_one_name(&File::open(inside.path()).unwrap()).unwrap();
        assert_eq!([inside, outside].map(|dir| fs::read_dir(dir.path()).unwrap().count()), [3, 4]);
    }
}
