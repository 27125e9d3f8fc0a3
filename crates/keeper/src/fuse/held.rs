//! The unsent files that the front writes again by itself. A dead client's copies of them must never be uploaded,
//! because pods may rename or remove those files meanwhile. The copies are held until the front has done, and kept
//! for a person if it could not.

use std::{
    ffi::OsString,
    fs::{self, File},
    io,
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use host::beneath;

use crate::rclone::{KEPT, if_present};

/// In a client's directory. It has a directory for each front, and in that one for each time that files were put there.
pub(super) const HELD: &str = "held";

pub(super) fn place(directory: &Path, front: &str, time: &str) -> PathBuf {
    directory.join(HELD).join(front).join(time)
}

/// Drops what was held for this front, except the files that have `failed`. What was held for any other is kept.
pub fn settle(directory: &Path, front: Option<&str>, failed: &[OsString]) -> io::Result<()> {
    let Some(fronts) = if_present(fs::read_dir(directory.join(HELD)))? else { return Ok(()) };
    for owner in fronts {
        let owner = owner?;
        for batch in fs::read_dir(owner.path())? {
            let batch = batch?;
            let kept = directory.join(KEPT).join(batch.file_name());
            let paths = match front.filter(|front| owner.file_name() == *front) {
                Some(_) => failed.iter().map(PathBuf::from).collect(),
                None => crate::rclone::files_in(&batch.path())?,
            };
            for path in paths.into_iter().filter(|path| batch.path().join(path).is_file()) {
                keep(&batch.path().join(&path), kept.join(path))?;
            }
        }
    }
    beneath::remove_tree(File::open(directory)?.as_fd(), HELD).map_err(io::Error::other)
}

/// Moves the file there, or to a free name beside that.
pub(super) fn put(file: &Path, mut target: PathBuf) -> io::Result<PathBuf> {
    if let Some(parent) = target.parent() {
        fs::create_dir_all(parent)?;
    }
    while target.exists() {
        target.as_mut_os_string().push("~");
    }
    fs::rename(file, &target).map(|()| target)
}

pub(super) fn keep(file: &Path, target: PathBuf) -> io::Result<()> {
    let target = put(file, target)?;
    tracing::warn!("a file that is not to be uploaded is kept as {}", target.display());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_dropped_only_when_its_own_front_has_written_the_file_again() {
        let directory = tempfile::tempdir().unwrap();
        for (front, file) in [("ours", "written"), ("ours", "failed"), ("dead", "orphan")] {
            let batch = place(directory.path(), front, "1");
            fs::create_dir_all(&batch).unwrap();
            fs::write(batch.join(file), "").unwrap();
        }
        settle(directory.path(), Some("ours"), &["failed".into(), "never held".into()]).unwrap();
        let mut left = crate::rclone::files_in(directory.path()).unwrap();
        left.sort();
        assert_eq!(left, ["kept/1/failed", "kept/1/orphan"].map(PathBuf::from));
    }
}
