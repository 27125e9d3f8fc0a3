//! What lets `restic unlock` clear a killed attempt's lock at once, and never a live one's. restic takes a lock for dead
//! if it has the host name of this machine and its process is gone. All pods of one job have one host name, which no
//! other has, and run on one node. A file lock on that node keeps two of them from running together.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use api::{BackupJob, helper::RESTIC_CACHE_DIR};
use host::Context;
use kube::ResourceExt;

/// The file of a job that was killed and never tried again is removed after this.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);
/// More than the threads that a container's runtime and this program have started by now.
const SKIPPED_IDS: usize = 64;

pub(crate) struct SoleRun {
    path: PathBuf,
    _lock: File,
}

impl Drop for SoleRun {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Waits until no other pod of the job runs on this node.
pub(crate) fn begin(job: &BackupJob) -> host::Result<SoleRun> {
    let directory = Path::new(RESTIC_CACHE_DIR).join("running");
    let path = directory.join(job.uid().unwrap_or_default());
    let lock = || {
        fs::create_dir_all(&directory)?;
        remove_abandoned(&directory);
        loop {
            let file = File::create(&path)?;
            file.lock()?;
            // The pod that we have waited for may have removed this very file.
            if std::os::unix::fs::MetadataExt::nlink(&file.metadata()?) > 0 {
                return std::io::Result::Ok(file);
            }
        }
    };
    let lock = lock().context(|| "lock the job on its node")?;
    // Each pod counts its process ids from 1. After this, none of restic's can be that of a thread which a later
    // pod has for all its life, and which would make the lock look alive.
    for _ in 0..SKIPPED_IDS {
        let _ = thread::spawn(|| ()).join();
    }
    Ok(SoleRun { path, _lock: lock })
}

fn remove_abandoned(directory: &Path) {
    for path in fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()) {
        let Ok(file) = File::open(&path) else { continue };
        let age = file.metadata().and_then(|found| found.modified()).ok().and_then(|time| time.elapsed().ok());
        if age.is_some_and(|age| age > ABANDONED_AFTER) && file.try_lock().is_ok() {
            let _ = fs::remove_file(path);
        }
    }
}
