//! The front's socket, on which each client's keeper connects. The first client decides how the front is mounted.

use std::{
    io::BufReader,
    os::unix::net::{UnixListener, UnixStream},
    path::{Path, PathBuf},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use api::fuse_client::Traits;
use host::{Context, mountinfo};
use parking_lot::Mutex;

use crate::{
    client::Client,
    front::Front,
    protocol::{self, Listing, Notice, Request, Settings, Status},
    session,
    shape::Shape,
};

/// How often the keeper is asked about closed files, and told of losses.
const UPKEEP_INTERVAL: Duration = Duration::from_millis(250);
/// Going through very many files takes long, so the pause after that is this many times as long.
const PAUSE_FACTOR: u32 = 20;
/// How long a shared filesystem may have a write unstored. It is what JuiceFS allows itself.
const LONGEST_UNSTORED: Duration = Duration::from_secs(5);

pub(crate) struct Link {
    point: PathBuf,
    mounted: OnceLock<(&'static Front, Shape)>,
    /// How many have been attached. It is locked during each change of client, so that two changes never overlap.
    clients: Mutex<u32>,
}

/// One client's keeper.
struct Keeper {
    front: &'static Front,
    client: u32,
    stream: Mutex<UnixStream>,
    is_recovering: AtomicBool,
}

impl Link {
    pub(crate) fn new(point: &Path) -> Self {
        Self { point: point.into(), mounted: OnceLock::new(), clients: Mutex::default() }
    }

    pub(crate) fn serve(&'static self, listener: &UnixListener) -> ! {
        loop {
            let accepted = listener.accept().and_then(|(stream, _)| {
                thread::Builder::new().spawn(move || {
                    if let Err(error) = self.converse(&stream) {
                        tracing::warn!(%error, "cannot take a client");
                    }
                })
            });
            // Descriptors or threads have run out. The keeper connects again.
            if let Err(error) = accepted {
                tracing::warn!(%error, "cannot take a keeper");
                thread::sleep(UPKEEP_INTERVAL);
            }
        }
    }

    /// Ends the process. Callers that wait look their paths up again.
    pub(crate) fn exit(&self) -> ! {
        if let Some((front, _)) = self.mounted.get() {
            front.gate.send_callers_away();
        }
        std::process::exit(0)
    }

    fn name(&self) -> String {
        self.point.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    fn converse(&'static self, stream: &UnixStream) -> host::Result<()> {
        let mut requests = protocol::messages(BufReader::new(stream));
        match requests.next() {
            Some(Request::List { mount, traits }) => {
                let _no_new_client = self.clients.lock();
                // A client of another shape ends this front, which then writes nothing again.
                let shape = mountinfo::at(&mount)?.map(|mount| Shape::of(&mount, traits));
                let listing = self.mounted.get().filter(|(_, ours)| shape.is_none_or(|shape| shape == *ours)).map(
                    |(front, _)| {
                        front.gate.detach(None);
                        front.gate.await_last_calls();
                        front.listing()
                    },
                );
                let listing = Listing { front: self.name(), ..listing.unwrap_or_default() };
                protocol::send(stream, &Notice::Listed(listing)).context(|| "list the files")
            }
            Some(Request::Attach { mount, traits, settings, kept }) => {
                let stream = Mutex::new(stream.try_clone().context(|| "answer the keeper")?);
                let (front, client, status) = self.attach(&mount, traits, settings, kept)?;
                Arc::new(Keeper { front, client, stream, is_recovering: true.into() }).follow(requests, status);
                Ok(())
            }
            Some(Request::PauseTimeout(seconds)) => {
                if let Some((front, _)) = self.mounted.get() {
                    front.gate.set_timeout(Duration::from_secs(seconds));
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn attach(
        &'static self,
        point: &Path,
        traits: Traits,
        settings: Settings,
        kept: Vec<std::ffi::OsString>,
    ) -> host::Result<(&'static Front, u32, Status)> {
        let mut clients = self.clients.lock();
        let step = || format!("open {}", point.display());
        let mount = mountinfo::at(point)?.ok_or(std::io::Error::other("nothing is mounted there")).context(step)?;
        let client = Client::new(*clients + 1, point, mount.device).context(step)?;
        let shape = Shape::of(&mount, traits);
        let front = match self.mounted.get() {
            Some((front, ours)) if *ours == shape => *front,
            Some(_) => {
                tracing::warn!(
                    "the new client is of another kind or has other mount options, so the front starts again"
                );
                self.exit()
            }
            None => Box::leak(Box::new(Front::new(traits, settings))),
        };
        front.gate.detach(None);
        front.gate.await_last_calls();
        front.fail_kept(kept);
        configure(front, settings);
        *clients += 1;
        let pause = front.gate.attach(client).unwrap_or_default();
        if self.mounted.get().is_none() {
            // For the time without a client. If this one has died already, the next `statfs` gets the figures.
            let _ = front.usage();
            thread::spawn(|| front.gate.watch());
            let session = session::mount(front, &self.point, &shape, &mount.source);
            self.mounted.get_or_init(|| (front, shape));
            thread::spawn(move || {
                if let Err(error) = session.and_then(fuser::Session::run) {
                    tracing::error!(%error, "the front cannot serve its mount");
                    std::process::exit(1);
                }
                self.exit()
            });
        }
        let pause_milliseconds = pause.as_millis() as u64;
        let status = Status { front: self.name(), pauses: *clients - 1, pause_milliseconds, ..Status::default() };
        Ok((front, *clients, status))
    }
}

fn configure(front: &Front, settings: Settings) {
    front.gate.set_timeout(Duration::from_secs(settings.pause_timeout));
    *front.settings.lock() = settings;
}

impl Keeper {
    /// Returns when the connection, and with it the client, has ended.
    fn follow(self: Arc<Self>, requests: impl Iterator<Item = Request>, status: Status) {
        let (answers, inbox) = mpsc::channel();
        let name = status.front.clone();
        self.spawn(move |keeper| keeper.keep_reporting(status));
        self.spawn(move |keeper| keeper.keep_up(name, &inbox));
        for request in requests.take_while(|_| self.front.gate.is_attached(self.client)) {
            match request {
                Request::Configure(settings) => configure(self.front, settings),
                Request::Hung(is_hung) => self.front.gate.set_hung(is_hung),
                Request::Stored(stored) => drop(answers.send(stored)),
                Request::Hold => self.spawn(|keeper| {
                    if let Some(client) = keeper.front.gate.hold() {
                        keeper.front.prepare_for_successor(&client);
                        keeper.tell(&Notice::Flushed);
                    }
                }),
                Request::List { .. } | Request::Attach { .. } | Request::PauseTimeout(_) => {}
            }
        }
        self.front.gate.detach(Some(self.client));
    }

    /// Whatever calls the client gets a thread, so that this one always hears of the client's end.
    fn spawn(self: &Arc<Self>, work: impl FnOnce(&Self) + Send + 'static) {
        let keeper = self.clone();
        if thread::Builder::new().spawn(move || work(&keeper)).is_err() {
            // The keeper connects again.
            let _ = self.stream.lock().shutdown(std::net::Shutdown::Both);
        }
    }

    /// If this fails, the connection has ended, which `follow` sees.
    fn tell(&self, notice: &Notice) {
        let _ = protocol::send(&*self.stream.lock(), notice);
    }

    fn keep_reporting(&self, mut status: Status) {
        let mut told = None;
        while self.front.gate.is_attached(self.client) {
            status.is_recovering = self.is_recovering.load(Relaxed);
            let losses = self.front.losses.lock();
            status.lost_count = losses.count;
            status.lost = losses.listed(Instant::now());
            drop(losses);
            if told.as_ref() != Some(&status) {
                self.tell(&Notice::Status(told.insert(status.clone()).clone()));
            }
            thread::sleep(UPKEEP_INTERVAL);
        }
    }

    fn keep_up(&self, name: String, answers: &mpsc::Receiver<Vec<bool>>) {
        let front = self.front;
        let mut most_held = 0;
        while front.gate.is_attached(self.client) {
            let began = Instant::now();
            if self.is_recovering.load(Relaxed) && front.recover_all(self.client) {
                self.tell(&Notice::Recovered { front: name.clone(), failed: std::mem::take(&mut front.failed.lock()) });
                self.is_recovering.store(false, Relaxed);
            }
            let questions = front.questions(self.client);
            if !questions.is_empty() {
                self.tell(&Notice::Ask(questions.iter().map(|question| question.path.clone().into()).collect()));
                let Ok(stored) = answers.recv() else { return };
                questions
                    .into_iter()
                    .zip(stored)
                    .for_each(|(question, is_stored)| front.note_answer(question, is_stored));
            }
            for file in front.all_files() {
                front.store_shared(&file, LONGEST_UNSTORED);
                front.tidy(file);
            }
            let held = front.memory_held();
            most_held = held.max(most_held);
            if held < most_held / 2 {
                host::memory::give_back();
                most_held = held;
            }
            thread::sleep(UPKEEP_INTERVAL.max((began.elapsed() * PAUSE_FACTOR).min(UPKEEP_INTERVAL * 8)));
        }
    }
}
