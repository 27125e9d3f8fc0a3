//! Makes a NodeDirectory's directories, and corrects their owner and mode. Tenants may write below a
//! root, so each step down is by descriptor and follows no link, and only what was opened is changed.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::ErrorKind,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use api::node_directory::{DirectoryEntry, DirectoryReport, LISTED_FAILURES};
use host::{dir::Dir, fstab};
use parking_lot::Mutex;

use crate::{Agent, Job, JobError};

/// Nothing tells us of drift. A look costs a few system calls for each directory.
const SWEEP: Duration = Duration::from_secs(10);
const PATIENCE: Duration = Duration::from_secs(5);
const MOST_THREADS: usize = 64;
const DEFAULT_MODE: u32 = 0o755;

/// By the NodeDirectory's name.
pub(crate) type Reports = Mutex<BTreeMap<String, DirectoryReport>>;

pub(crate) async fn tend(agent: &Arc<Agent>, name: String) -> Result<(), JobError> {
    let set = agent.storage_node().and_then(|node| node.spec.directories.iter().find(|set| set.name == name).cloned());
    let Some(set) = set else {
        agent.directories.lock().remove(&name).inspect(|_| agent.queue.add(Job::Report));
        return Ok(());
    };
    let (digest, mut problems) = (set.digest(), Vec::new());
    for entry in set.entries {
        let path = entry.full_path();
        problems.extend(ensure_soon(agent, entry).await.err().map(|why| format!("{path}: {why}")));
    }
    let report =
        DirectoryReport { name: name.clone(), digest, problems: problems.into_iter().take(LISTED_FAILURES).collect() };
    if agent.directories.lock().insert(name.clone(), report.clone()) != Some(report) {
        agent.queue.add(Job::Report);
    }
    agent.queue.add_within(Job::Directories(name), SWEEP);
    Ok(())
}

/// A mount on the way may hang. Each path ties up one thread at most.
async fn ensure_soon(agent: &Agent, entry: DirectoryEntry) -> Result<(), String> {
    static UNDER_WAY: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let (host_root, path) = (agent.config.host_root.clone(), entry.full_path());
    let hangs = || "its filesystem does not answer; check the mounts on its path".to_owned();
    if UNDER_WAY.lock().len() >= MOST_THREADS || !UNDER_WAY.lock().insert(path.clone()) {
        return Err(hangs());
    }
    let work = tokio::task::spawn_blocking(move || (ensure(&host_root, &entry), UNDER_WAY.lock().remove(&path)).0);
    tokio::time::timeout(PATIENCE, work).await.ok().and_then(Result::ok).unwrap_or_else(|| Err(hangs()))
}

fn ensure(host_root: &Path, entry: &DirectoryEntry) -> Result<(), String> {
    let (access, names) = (&entry.access, Vec::from_iter(entry.path.split('/')));
    let mode =
        access.mode.as_ref().map(|text| u32::from_str_radix(text, 8)).transpose().map_err(|error| error.to_string())?;
    if names.iter().any(|name| ["", ".", ".."].contains(name)) {
        return Err("the path is not a plain one".into());
    }
    let host = Dir::root(host_root).map_err(|error| error.to_string())?;
    let path = PathBuf::from(entry.full_path());
    // Pods would write there, and mounting the disk would hide what they wrote.
    if matches!(host.resolve(&path), Ok(None))
        && let Ok(Some(point)) = fstab::missing_mount(&host, &path)
    {
        return Err(format!("it belongs on the disk at {}, which is not mounted; mount it", point.display()));
    }
    let mut dir = host.resolve_or_create(Path::new(&entry.root)).map_err(|error| error.to_string())?;
    for (depth, name) in names.iter().enumerate() {
        // It is never more open than it is meant to be.
        let born = if depth + 1 == names.len() && mode.is_some() { 0o700 } else { DEFAULT_MODE };
        dir = dir.open_dir(name).or_else(|_| dir.create_dir(name, born)).map_err(|error| match error.kind() {
            ErrorKind::NotADirectory => {
                format!("{name} is a symbolic link or a file, and neither is followed; remove it")
            }
            _ => error.to_string(),
        })?;
    }
    if dir.set_access(access.uid, access.gid, mode).map_err(|error| error.to_string())? {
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
        assert!(ensure(host.path(), &entry).unwrap_err().contains("/srv, which is not mounted"));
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
        let (done, mut outcomes) = (AtomicBool::new(false), [0; 2]);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    let (cwd, exchange) = (rustix::fs::CWD, rustix::fs::RenameFlags::EXCHANGE);
                    rustix::fs::renameat_with(cwd, at("root/tenant"), cwd, at("root/link"), exchange).unwrap();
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
