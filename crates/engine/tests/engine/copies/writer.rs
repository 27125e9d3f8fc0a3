//! A writer whose data shows whether a copy is of one instant. Each step writes its number all over 2 MiB at the
//! start, syncs, and then does the same to 2 MiB further on. At any instant, one of the two is whole.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread::JoinHandle,
};

const PART: usize = 2 << 20;
const OFFSETS: [u64; 2] = [0, 6 << 20];
/// A raw volume has zeros from here on.
pub const RAW_MIB: u64 = 8;

/// Dropping it stops the writer, and fails if a write has.
pub struct Writer {
    steps: Arc<AtomicU64>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

fn data_in(path: &str) -> PathBuf {
    if Path::new(path).is_dir() { Path::new(path).join("data") } else { path.into() }
}

impl Writer {
    /// `path` is a directory or a device.
    pub fn start(path: &str) -> Self {
        let file = File::options().write(true).create(true).truncate(false).open(data_in(path)).unwrap();
        let mut writer = Self { steps: Arc::default(), stop: Arc::default(), thread: None };
        let steps = writer.steps.clone();
        let stop = writer.stop.clone();
        writer.thread = Some(std::thread::spawn(move || {
            while !stop.load(SeqCst) {
                let part = (steps.load(SeqCst) + 1).to_le_bytes().repeat(PART / 8);
                for offset in OFFSETS {
                    file.write_all_at(&part, offset).and_then(|()| file.sync_all()).unwrap();
                }
                steps.fetch_add(1, SeqCst);
                // A pace, so that the writer leaves the machine to the other tests.
                std::thread::sleep(std::time::Duration::from_millis(20));
            }
        }));
        writer.await_step();
        writer
    }

    pub fn steps(&self) -> u64 {
        self.steps.load(SeqCst)
    }

    /// Waits for a step that has begun after this call, and returns the number of steps by then.
    #[track_caller]
    pub fn await_step(&self) -> u64 {
        let before = self.steps();
        let has_failed = || self.thread.as_ref().is_some_and(JoinHandle::is_finished);
        lab::wait_until("the writer to go on", || Ok(self.steps() > before + 1 || has_failed())).unwrap();
        assert!(!has_failed(), "a write has failed");
        self.steps()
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

/// The last step that is whole in both parts. It fails unless the data is what one instant can have had.
#[track_caller]
pub fn judge(path: &str) -> u64 {
    let file = fs::File::open(data_in(path)).unwrap();
    let [first, second] = OFFSETS.map(|offset| {
        let mut part = vec![0; PART];
        file.read_exact_at(&mut part, offset).unwrap();
        // A sector is written whole.
        let numbers =
            Vec::from_iter(part.chunks(512).map(|sector| u64::from_le_bytes(sector[504..].try_into().unwrap())));
        (*numbers.iter().min().unwrap(), *numbers.iter().max().unwrap())
    });
    let step = second.0;
    let is_in_first_part = second.1 == step && first.0 >= step && first.1 <= step + 1;
    let is_in_second_part = first == (step + 1, step + 1) && second.1 <= step + 1;
    assert!(step > 0 && (is_in_first_part || is_in_second_part), "no instant had the steps {first:?} and {second:?}");
    step
}
