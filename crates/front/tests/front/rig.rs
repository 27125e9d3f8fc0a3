//! A front, a backend, and one model client after another between them.
//! A panic prints the journal and kills the front and the client, which ends each call that waits for them.

use std::{
    fs,
    os::{
        fd::OwnedFd,
        unix::net::{UnixListener, UnixStream},
    },
    panic,
    path::{Path, PathBuf},
    process::Stdio,
    sync::{
        Arc, Once,
        atomic::{AtomicU64, Ordering},
        mpsc::{self, RecvTimeoutError, Sender},
    },
    thread,
};

use api::{fuse_client::Traits, node_remotes::Loss};
use mountwright_front::protocol::{Notice, Settings};
use parking_lot::Mutex;
use rustix::{
    mount::{UnmountFlags, unmount},
    process::Signal,
};

use crate::{
    PATIENCE,
    client::{Manner, Plan},
    comes_true,
    journal::Journal,
    keeper::Client,
    processes::{self, Process, Role},
    wait_until,
};

pub struct Rig {
    pub manner: Manner,
    pub traits: Traits,
    pub settings: Settings,
    /// Where the front mounts.
    pub point: PathBuf,
    pub backend: PathBuf,
    pub dir: PathBuf,
    pub journal: Journal,
    seed: u64,
    generations: AtomicU64,
    client: Mutex<Option<Arc<Client>>>,
    front: Arc<Process>,
    starter: Arc<Process>,
    watchdog: Sender<()>,
}

impl Rig {
    /// It has no client yet, so `traits` and `settings` can still be changed.
    pub fn new(scratch: &Path, manner: Manner, seed: u64) -> Self {
        let dir = tempfile::tempdir_in(scratch).unwrap().keep();
        let point = dir.join("point");
        let backend = dir.join("backend");
        fs::create_dir(&point).unwrap();
        fs::create_dir(&backend).unwrap();
        let listener = UnixListener::bind(dir.join("starter.sock")).unwrap();
        let starter = Arc::new(processes::start(&Role::Starter, OwnedFd::from(listener)));
        let role = Role::Front { socket: dir.join("front.sock"), point: point.clone() };
        let front = Arc::new(processes::start(&role, Stdio::null()));
        explain_panics(format!("{manner:?}, seed {seed}"), Journal::open(&dir), [starter.clone(), front.clone()]);
        Self {
            manner,
            traits: manner.traits(),
            settings: Settings { pause_timeout: 600, most_remembered: 256 << 20, flush_period: 30 },
            point,
            backend,
            journal: Journal::open(&dir),
            dir,
            seed,
            generations: AtomicU64::new(0),
            client: Mutex::default(),
            front,
            starter,
            watchdog: start_watchdog(),
        }
    }

    /// With the front mounted over a first client.
    pub fn serving(scratch: &Path, manner: Manner) -> Self {
        let rig = Self::new(scratch, manner, 0);
        rig.resume();
        rig
    }

    /// Mounts a client that the front does not know yet. With a `life`, it crashes after so many steps.
    pub fn start_client(&self, life: Option<u64>) -> Arc<Client> {
        let generation = self.generations.fetch_add(1, Ordering::Relaxed);
        let mount = self.client_mount(generation);
        fs::create_dir(&mount).unwrap();
        let seed = self.seed << 32 | generation;
        let plan = Plan { manner: self.manner, dir: self.dir.clone(), mount, generation, seed, life };
        let client = Client::start(&self.dir.join("starter.sock"), &plan);
        *self.client.lock() = Some(client.clone());
        client
    }

    fn client_mount(&self, generation: u64) -> PathBuf {
        self.dir.join(format!("client-{generation}"))
    }

    /// The latest client.
    pub fn client(&self) -> Arc<Client> {
        self.client.lock().clone().expect("a client has started")
    }

    pub fn attach(&self) {
        let socket = self.dir.join("front.sock");
        if self.generations.load(Ordering::Relaxed) == 1 {
            wait_until("the front to listen", || UnixStream::connect(&socket).is_ok() || self.front.has_ended());
        }
        assert!(!self.front.has_ended(), "the front has ended");
        self.client().attach(&socket, self.traits, self.settings);
    }

    pub fn await_recovery(&self) {
        self.client().await_notice("a status", |notice| matches!(notice, Notice::Status(_)));
        self.client().await_notice("the recovery", |notice| matches!(notice, Notice::Recovered { .. }));
    }

    /// Attaches a new client that does not crash by itself, and waits until the front has recovered.
    pub fn resume(&self) {
        self.start_client(None);
        self.attach();
        self.await_recovery();
    }

    pub fn crash(&self) {
        self.client().kill();
    }

    pub fn crash_and_resume(&self) {
        self.crash();
        self.resume();
    }

    /// Tells the watchdog that the test is not stuck.
    pub fn made_progress(&self) {
        let _ = self.watchdog.send(());
    }

    #[track_caller]
    pub fn assert_nothing_lost(&self) {
        let status = self.client().status().expect("the front has sent a status");
        assert_eq!((status.lost_count, status.lost), (0, Vec::new()));
    }

    /// Waits until the front reports this file as lost, and no other.
    #[track_caller]
    pub fn await_loss(&self, path: &str, cause: Loss) {
        let lost = || self.client().status().unwrap_or_default().lost;
        assert!(comes_true(|| !lost().is_empty()), "the front reports no lost file");
        let lost = lost();
        assert_eq!(Vec::from_iter(lost.iter().map(|file| (file.path.as_str(), file.cause))), [(path, cause)]);
    }

    #[track_caller]
    pub fn await_stored(&self, path: &str, bytes: &[u8]) {
        let is_stored = || fs::read(self.backend.join(path)).is_ok_and(|stored| stored == bytes);
        wait_until(&format!("the backend to have the right bytes in {path}"), is_stored);
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.starter.signal(Signal::KILL);
        self.front.signal(Signal::KILL);
        let clients = (0..self.generations.load(Ordering::Relaxed)).map(|generation| self.client_mount(generation));
        for mount in clients.chain([self.point.clone()]) {
            let _ = unmount(&mount, UnmountFlags::DETACH);
        }
    }
}

/// Each test has a process of its own, and so the hook to itself.
fn explain_panics(title: String, journal: Journal, processes: [Arc<Process>; 2]) {
    let first = Once::new();
    panic::set_hook(Box::new(move |panic| {
        first.call_once(|| {
            journal.print_end();
            eprintln!("{title}: {panic}");
            for process in &processes {
                process.signal(Signal::KILL);
            }
        });
    }));
}

/// Panics if it gets no message for a long time, until the sender is dropped.
fn start_watchdog() -> Sender<()> {
    let (sender, progress) = mpsc::channel();
    thread::spawn(move || {
        loop {
            match progress.recv_timeout(PATIENCE + PATIENCE / 2) {
                Ok(()) => {}
                Err(RecvTimeoutError::Timeout) => panic!("the test is stuck"),
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    });
    sender
}
