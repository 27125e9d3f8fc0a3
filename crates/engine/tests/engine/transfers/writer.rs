//! A writer that seldom comes back to a block, so that a write which a move misses is not made good by a later one.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread::JoinHandle,
    time::Duration,
};

use rustix::fs::{FallocateFlags, fallocate};

/// It writes within this many bytes from the start of the device, or of the file `data`.
pub const AREA: u64 = 4 << 20;
const PAGE: u64 = 4096;
/// In a directory it also replaces so many small files in turn, which takes and frees blocks.
const FILES: u64 = 20;

/// Numbers the writes of all writers, so that no two have the same bytes.
static WRITES: AtomicU64 = AtomicU64::new(1);

/// Dropping it stops the writer, and fails if a write has.
pub struct Writer {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

pub fn data_in(path: &str) -> PathBuf {
    if Path::new(path).is_dir() { Path::new(path).join("data") } else { path.into() }
}

fn write_once(path: &Path, data: &File) {
    let number = WRITES.fetch_add(1, SeqCst);
    let bytes = number.to_le_bytes().repeat(PAGE as usize / 8);
    // A prime stride comes to every page before it comes to one again.
    let offset = number * 389 * PAGE % AREA;
    match number % 8 {
        0 => data.sync_all().unwrap(),
        1 => data.write_all_at(&[0; PAGE as usize], offset).unwrap(),
        2 if path.is_dir() => {
            let file = path.join(format!("small-{}", number / 8 % FILES));
            let _ = fs::remove_file(&file);
            fs::write(file, &bytes).unwrap();
        }
        2 => fallocate(data, FallocateFlags::ZERO_RANGE | FallocateFlags::KEEP_SIZE, offset, PAGE).unwrap(),
        _ => data.write_all_at(&bytes, offset).unwrap(),
    }
}

impl Writer {
    /// `path` is a directory or a device.
    pub fn start(path: &str) -> Self {
        let data = File::options().write(true).create(true).truncate(false).open(data_in(path)).unwrap();
        let path = PathBuf::from(path);
        let stop = Arc::new(AtomicBool::new(false));
        let must_stop = stop.clone();
        let thread = std::thread::spawn(move || {
            while !must_stop.load(SeqCst) {
                write_once(&path, &data);
                // A pace, so that the writer leaves the machine to the other tests.
                std::thread::sleep(Duration::from_millis(2));
            }
        });
        Self { stop, thread: Some(thread) }
    }

    /// Waits until it has done each kind of write once more.
    #[track_caller]
    pub fn await_writes(&self) {
        let before = WRITES.load(SeqCst);
        let has_failed = || self.thread.as_ref().is_some_and(JoinHandle::is_finished);
        lab::wait_until("the writer to go on", || Ok(WRITES.load(SeqCst) > before + 9 || has_failed())).unwrap();
        assert!(!has_failed(), "a write has failed");
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.stop.store(true, SeqCst);
        if let Some(thread) = self.thread.take().filter(|_| !std::thread::panicking()) {
            thread.join().unwrap();
        }
    }
}
