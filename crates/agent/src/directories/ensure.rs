//! Makes one directory, and corrects its owner and mode. Tenants may write below the root, so each step
//! down is by descriptor and follows no link, and only what was opened is changed.

use std::{
    io::ErrorKind,
    num::ParseIntError,
    path::{Path, PathBuf},
};

use api::{Explain, node_directory::DirectoryEntry};
use host::{dir::Dir, fstab};

const DEFAULT_MODE: u32 = 0o755;

#[derive(Debug, thiserror::Error)]
pub(super) enum DirectoryError {
    #[error("its mode is not an octal number: {0}")]
    Mode(#[from] ParseIntError),
    #[error("the path has a part that is empty, `.` or `..`")]
    NotPlain,
    #[error("it belongs on the disk at {}, which is not mounted", .0.display())]
    DiskNotMounted(PathBuf),
    #[error("{0} is a symbolic link or a file, and neither is followed")]
    NotADirectory(String),
    #[error("its filesystem does not answer")]
    Hangs,
    #[error(transparent)]
    Host(#[from] host::Error),
}

impl Explain for DirectoryError {
    fn cure(&self) -> Option<String> {
        let cure = match self {
            Self::DiskNotMounted(_) => "mount it",
            Self::NotADirectory(_) => "remove it",
            Self::Hangs => "check the mounts on its path",
            Self::Mode(_) | Self::NotPlain | Self::Host(_) => return None,
        };
        Some(cure.into())
    }
}

pub(super) fn ensure(host_root: &Path, entry: &DirectoryEntry) -> Result<(), DirectoryError> {
    let access = &entry.access;
    let mode = access.mode.as_ref().map(|text| u32::from_str_radix(text, 8)).transpose()?;
    let names: Vec<&str> = entry.path.split('/').collect();
    if names.iter().any(|name| ["", ".", ".."].contains(name)) {
        return Err(DirectoryError::NotPlain);
    }
    let host = Dir::root(host_root)?;
    let path = PathBuf::from(entry.full_path());
    // Pods would write there, and mounting the disk would hide what they wrote.
    if matches!(host.resolve(&path), Ok(None))
        && let Ok(Some(point)) = fstab::missing_mount(&host, &path)
    {
        return Err(DirectoryError::DiskNotMounted(point));
    }
    let mut dir = host.resolve_or_create(Path::new(&entry.root))?;
    for (depth, name) in names.iter().enumerate() {
        // Until it has its own mode, the directory must not be more open than it is meant to be.
        let is_last = depth + 1 == names.len();
        let first_mode = if is_last && mode.is_some() { 0o700 } else { DEFAULT_MODE };
        dir = dir.open_dir(name).or_else(|_| dir.create_dir(name, first_mode)).map_err(|error| match error.kind() {
            ErrorKind::NotADirectory => DirectoryError::NotADirectory(name.to_string()),
            _ => error.into(),
        })?;
    }
    if dir.set_access(access.uid, access.gid, mode)? {
        tracing::info!(path = entry.full_path(), "gave a directory its owner and mode");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::{
        fs,
        os::unix::fs::{MetadataExt, PermissionsExt, symlink},
        sync::atomic::{AtomicBool, Ordering::Relaxed},
    };

    use api::node_directory::Access;

    use super::*;

    #[test]
    fn no_directory_is_made_under_a_disk_that_is_not_mounted() {
        let host = tempfile::tempdir().unwrap();
        fs::create_dir(host.path().join("etc")).unwrap();
        fs::write(host.path().join("etc/fstab"), "/dev/sdb /srv ext4 nofail\n").unwrap();
        let entry = DirectoryEntry { root: "/srv".into(), path: "models".into(), access: Access::default() };
        let outcome = ensure(host.path(), &entry);
        assert!(matches!(outcome, Err(DirectoryError::DiskNotMounted(point)) if point == Path::new("/srv")));
        assert!(!host.path().join("srv").exists());
    }

    /// The cluster's agent looks every few seconds. This one looks as fast as the tenant swaps.
    #[test]
    fn a_directory_that_is_swapped_for_a_link_never_leads_outside() {
        let host = tempfile::tempdir().unwrap();
        let at = |path: &str| host.path().join(path);
        ["root/tenant/a", "outside/a"].iter().for_each(|path| fs::create_dir_all(at(path)).unwrap());
        fs::set_permissions(at("outside/a"), fs::Permissions::from_mode(0o711)).unwrap();
        symlink(at("outside"), at("root/link")).unwrap();
        let access = Access { mode: Some("0777".into()), ..Access::default() };
        let entry = DirectoryEntry { root: "/root".into(), path: "tenant/a".into(), access };
        let done = AtomicBool::new(false);
        let mut outcomes = [0; 2];
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    use rustix::fs::{CWD, RenameFlags, renameat_with};
                    renameat_with(CWD, at("root/tenant"), CWD, at("root/link"), RenameFlags::EXCHANGE).unwrap();
                }
            });
            let enough = (0..1_000_000).any(|_| {
                outcomes[usize::from(ensure(host.path(), &entry).is_ok())] += 1;
                outcomes.iter().all(|count| *count > 2000)
            });
            done.store(true, Relaxed);
            assert!(enough, "{outcomes:?}");
        });
        assert_eq!(fs::metadata(at("outside/a")).unwrap().mode() & 0o777, 0o711);
    }
}
