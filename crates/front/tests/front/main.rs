//! The front on the real kernel, with no cluster. The tests play the keeper, and a model of a FUSE client crashes
//! behind the front. Each test has its own mount namespace, so they need root.

mod calls;
mod choice;
mod client;
mod journal;
mod keeper;
mod limits;
mod locker;
mod locks;
mod maps;
mod model;
mod pauses;
mod processes;
mod replaced;
mod rig;
mod streams;
mod tree;

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use rustix::fs::{Advice, fadvise};

/// Far more than any one step needs, even on a busy machine.
const PATIENCE: Duration = Duration::from_secs(20);

/// Polls more often than `lab::wait_until` and gives up sooner, because each condition here is cheap and comes soon.
#[track_caller]
fn wait_until(what: &str, is_met: impl FnMut() -> bool) {
    assert!(comes_true(is_met), "waited {PATIENCE:?} for {what}");
}

fn comes_true(mut is_met: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !is_met() {
        if start.elapsed() > PATIENCE {
            return false;
        }
        thread::sleep(Duration::from_millis(2));
    }
    true
}

/// Opens for reading and writing, and creates the file if it is missing.
fn open(path: &Path) -> File {
    File::options().read(true).write(true).create(true).truncate(false).open(path).unwrap()
}

/// Unlike a drop, this reports a failure.
fn close(file: File) -> io::Result<()> {
    Ok(nix::unistd::close(file)?)
}

/// The whole file, from the filesystem and not from the kernel's cache.
fn read_uncached(file: &File) -> io::Result<Vec<u8>> {
    fadvise(file, 0, None, Advice::DontNeed)?;
    let mut bytes = Vec::new();
    let mut piece = vec![0; 1 << 16];
    loop {
        match file.read_at(&mut piece, bytes.len() as u64)? {
            0 => return Ok(bytes),
            count => bytes.extend_from_slice(&piece[..count]),
        }
    }
}

fn errno<T>(result: io::Result<T>) -> Option<i32> {
    result.err()?.raw_os_error()
}

fn random_bytes(seed: u64, count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
