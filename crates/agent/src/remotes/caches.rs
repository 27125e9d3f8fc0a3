//! Reads an rclone client's caches from the node. A client has a directory of caches: the current one, and
//! *leftovers* from earlier starts or from setting files aside, which wait for the client's next start.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use host::{DeviceNumber, mountinfo::Mount};
use keeper::rclone;

use crate::keepers::Keeper;

/// Where the keeper's caches are, among the node's `mounts`.
pub(super) fn directory_of(keeper: &Keeper, mounts: &[Mount]) -> Option<PathBuf> {
    let cache = keeper.report.cache.as_ref()?;
    let [major, minor] = cache.device;
    let of_disk = mounts.iter().filter(|mount| mount.device == DeviceNumber { major, minor });
    let paths = of_disk.filter_map(|mount| Some(mount.point.join(cache.directory.strip_prefix(&mount.root).ok()?)));
    paths.filter(|path| path.is_dir()).min_by_key(|path| path.as_os_str().len())
}

fn current_of(keeper: &Keeper, mounts: &[Mount]) -> Option<PathBuf> {
    Some(directory_of(keeper, mounts)?.join(keeper.report.cache.as_ref()?.current.as_ref()?))
}

/// Whether the keeper's current cache is known to hold nothing unsent.
pub(super) fn is_clean(keeper: &Keeper, mounts: &[Mount]) -> bool {
    current_of(keeper, mounts).is_some_and(|cache| rclone::unsent(&cache).is_ok_and(|files| files.is_empty()))
}

/// The unsent files in the keeper's current cache, by their paths in the filesystem.
pub(super) fn unsent_paths(keeper: &Keeper, mounts: &[Mount]) -> Vec<PathBuf> {
    current_of(keeper, mounts).and_then(|cache| rclone::unsent_paths(&cache).ok()).unwrap_or_default()
}

/// For each file in `directory` that the client still means to upload: the path where its cache keeps the data.
/// Nothing is at that path if the file has been set aside.
pub(super) fn queued_in(keeper: &Keeper, mounts: &[Mount], directory: &Path) -> io::Result<Vec<PathBuf>> {
    current_of(keeper, mounts).map_or(Ok(Vec::new()), |cache| rclone::dirty_in(&cache, directory))
}

/// Whether unsent files of `directory` wait for the next start of the keeper's client.
pub(super) fn has_leftovers_in(keeper: &Keeper, mounts: &[Mount], directory: &Path) -> io::Result<bool> {
    let Some(caches) = directory_of(keeper, mounts) else { return Ok(false) };
    let current = current_of(keeper, mounts);
    for entry in fs::read_dir(caches)? {
        let cache = entry?.path();
        if Some(&cache) != current.as_ref() && cache.is_dir() && !rclone::dirty_in(&cache, directory)?.is_empty() {
            return Ok(true);
        }
    }
    Ok(false)
}
