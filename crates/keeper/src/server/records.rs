//! Ganesha's records of the clients that may take their locks back after a restart. Each is a directory,
//! or a chain of directories if the client's name is long.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

const CURRENT: &str = "v4recov";
/// A start moves the records here, and the next one forgets those of clients that have not come back.
const EARLIER: &str = "v4old";
/// Ganesha 9 lets a client of NFS 4.1 or later reclaim only if its record holds this file. Ganesha 4 wrote
/// none, a start does not move it along, and a power cut can lose it.
const MAY_RECLAIM: &str = "reclaim_complete";

/// Makes each client that the last server knew, or still waited for, one that the next server waits for.
pub(super) fn restore(root: &Path) -> io::Result<()> {
    merge(&root.join(EARLIER), &root.join(CURRENT))?;
    subdirectories(&root.join(CURRENT))?.iter().try_for_each(|record| allow_reclaim(record))
}

/// A client that is in both directories must end up in one, or the server would wait for it twice.
fn merge(from: &Path, to: &Path) -> io::Result<()> {
    for record in subdirectories(from)? {
        let twin = to.join(record.file_name().unwrap_or_default());
        match fs::rename(&record, &twin) {
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {
                merge(&record, &twin)?;
                fs::remove_dir(&record)?;
            }
            outcome => outcome?,
        }
    }
    Ok(())
}

fn allow_reclaim(record: &Path) -> io::Result<()> {
    let rest_of_name = subdirectories(record)?;
    if rest_of_name.is_empty() {
        File::create(record.join(MAY_RECLAIM))?;
    }
    rest_of_name.iter().try_for_each(|part| allow_reclaim(part))
}

fn subdirectories(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?.collect::<io::Result<Vec<_>>>()?,
    };
    let directories = entries.iter().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    Ok(directories.map(fs::DirEntry::path).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_known_client_may_reclaim_and_is_waited_for_once() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        for record in ["v4recov/plain", "v4recov/back", "v4old/back", "v4old/away", "v4recov/long/a", "v4old/long/b"] {
            fs::create_dir_all(root.join(record)).unwrap();
        }
        File::create(root.join("v4recov/back").join(MAY_RECLAIM)).unwrap();
        restore(root).unwrap();
        for client in ["plain", "back", "away", "long/a", "long/b"] {
            assert!(root.join(CURRENT).join(client).join(MAY_RECLAIM).is_file(), "{client}");
        }
        assert_eq!(fs::read_dir(root.join(EARLIER)).unwrap().count(), 0);
    }
}
